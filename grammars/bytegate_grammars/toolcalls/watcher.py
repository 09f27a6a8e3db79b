"""The checks on a reply that its grammar cannot make."""

import codecs
from collections.abc import Container
from typing import NoReturn

from bytegate_grammars.constraint import Violation, Watcher
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.parser import ReplyParser
from bytegate_grammars.toolcalls.syntax import ReplySpec


class ReplyWatcher(ReplyParser):
    """A `Watcher` over the whole reply. It hands the answer, or a call's JSON, to that constraint's watcher.

    `loose` holds (tool, key) for the fields to validate as they close, and (tool, None) for whole calls.
    """

    def __init__(self, spec: ReplySpec, loose: Container[tuple[str, str | None]]) -> None:
        super().__init__(spec)
        self._loose = loose
        self._inner: Watcher | None = None
        # Where stretches of the inner watcher's text start, there and here, and if their bytes are equal.
        self._places: tuple[tuple[int, int, bool], ...] = ()
        self._held_call: int | None = None  # Where a call or a value starts that is checked when it ends.
        self._held_value: int | None = None
        self._tokens_left = spec.budget
        self._overflow = b""  # Part of a character of the reasoning, or of its end once the budget is spent.

    @property
    def settled(self) -> int:
        held = [place for place in (self._held_call, self._held_value) if place is not None]
        if self._inner is not None and (not self.has_called or self._inner.settled < len(self.arguments)):
            held.append(self._place(self._inner.settled))
        return min(held, default=self.offset)

    def after(self, piece: bytes, marker: bool = False) -> "ReplyWatcher":
        twin = self._fork()
        if self.thinking and self._tokens_left is not None:
            twin._spend(piece, marker)
        twin.feed(piece, marker)
        return twin

    def finish(self) -> None:
        twin = self._fork()
        twin.end()
        if not twin.has_called:
            twin.on_text(b"")
            twin._finish_inner()

    def fail(self, message: str) -> NoReturn:
        raise Violation(message, self.settled)

    def on_thought_start(self) -> None:
        if self.unread and self._tokens_left is not None:  # The token that opened the block reaches into it.
            self._spend(self.unread, marker=False)

    def on_text(self, data: bytes) -> None:
        if self.spec.output is None:
            return
        if not self._places:
            self._inner, self._places = self.spec.output.watcher(), ((0, self.offset, True),)
        for index, part in enumerate(data.replace(b"\xfe", b"\xff").split(b"\xff")):
            self._feed_inner(part, marker=bool(index % 2))

    def on_call(self, written_id: bytes | None) -> None:
        self._inner, self._places = self.tool.json.watcher(), ((0, self.offset, False),)
        self._held_call = self.offset if (self.tool.name, None) in self._loose else None

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        self._places = (*self._places, (len(self.arguments), self.offset, is_json))
        is_loose = self.key is not None and (self.tool.name, self.key) in self._loose
        self._held_value = self.offset if is_loose or (self._inner and not is_streamed) else None

    def on_arguments(self, data: bytes) -> None:
        self._feed_inner(data)

    def on_value(self, text: bytes) -> None:
        if (self.tool.name, self.key) in self._loose and not self.value.accepts(text.decode()):
            message = f"{excerpt(text.decode())} is not a valid {self.key!r} for {self.tool.name!r}"
            raise Violation(message, self._held_value or 0)
        self._held_value = None

    def on_arguments_end(self) -> None:
        self._finish_inner()
        if self._held_call is not None:
            try:
                self.tool.arguments(self.arguments.decode())
            except GenerationError as error:
                raise Violation(str(error), self._held_call) from None
        self._held_call = self._held_value = None

    def _fork(self) -> "ReplyWatcher":
        twin = object.__new__(ReplyWatcher)
        twin.__dict__.update(self.__dict__)
        return twin

    def _spend(self, piece: bytes, marker: bool) -> None:
        """The engine counts tokens only as it consumes them, and would cut a character in half."""
        assert self.spec.thinking and self._tokens_left is not None
        self._overflow += piece
        if marker:
            self._tokens_left = None
        elif self._tokens_left:
            self._tokens_left -= 1
            self._overflow = part = self._overflow[codecs.utf_8_decode(self._overflow, "ignore", False)[1] :]
            if part and 2 + (part[0] >= 0xE0) + (part[0] >= 0xF0) - len(part) > self._tokens_left:
                self.fail("the thinking budget would end inside this character")
        else:
            close = marked_text.to_bytes(self.spec.thinking.close.strip())
            if not (close.startswith(self._overflow) or self._overflow.startswith(close)):
                self.fail("the thinking budget is spent")

    def _place(self, inner_offset: int) -> int:
        inner, outer, is_same = next(place for place in reversed(self._places) if place[0] <= inner_offset)
        return outer + (inner_offset - inner) * is_same

    def _feed_inner(self, data: bytes, marker: bool = False) -> None:
        if self._inner is not None and data:
            try:
                self._inner = self._inner.after(data, marker)
            except Violation as violation:
                raise Violation(str(violation), self._place(violation.start)) from None

    def _finish_inner(self) -> None:
        inner, self._inner = self._inner, None
        try:
            if inner is not None:
                inner.finish()
        except Violation as violation:
            raise Violation(str(violation), self._place(violation.start)) from None
