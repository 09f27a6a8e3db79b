"""The checks on a reply that its grammar cannot make."""

import codecs
from collections.abc import Callable, Container
from typing import Any

from bytegate_grammars.constraint import Constraint, Violation, Watcher
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.parser import Parser
from bytegate_grammars.toolcalls.plan import Plan
from bytegate_grammars.toolcalls.shapes import parameters_of
from bytegate_grammars.toolcalls.tools import Tool


class Checker(Parser):
    """A `Watcher` over the whole reply. It hands each value's bytes to that value's own watcher.

    `checked` holds (tool, key) for the fields to validate as they close, and (tool, None) for whole calls.
    """

    def __init__(
        self,
        plan: Plan,
        checked: Container[tuple[str, str | None]],
        as_json: Callable[[Tool], Constraint[Any]],
    ) -> None:
        super().__init__(plan)
        self._checked, self._as_json = checked, as_json
        self._inner: Watcher | None = None
        self._inner_start = 0
        self._answering = False
        self._call_start: int | None = None  # Set while a check waits for the end of the call, or of a value.
        self._value_start_at: int | None = None
        self._tokens_left = plan.budget
        self._overflow = b""  # Part of a character of the reasoning, or of its end once the budget is spent.

    @property
    def settled(self) -> int:
        if self._call_start is not None:
            return self._call_start
        if self._value_start_at is not None:
            return self._value_start_at
        return self.offset if self._inner is None else self._inner_start + self._inner.settled

    def after(self, piece: bytes, marker: bool = False) -> "Checker":
        twin = self._fork()
        if self.thinking and self._tokens_left is not None:
            twin._spend(piece, marker)
        try:
            twin.feed(piece, marker)
        except GenerationError as error:
            if error.text:  # A pattern ran out of time.
                raise
            raise Violation(str(error), self.settled) from None
        return twin

    def finish(self) -> None:
        twin = self._fork()
        twin.end()
        if not twin.has_called:
            twin.on_text(b"")
            twin._finish_inner()

    def on_text(self, data: bytes) -> None:
        if not self._answering:
            self._answering = True
            self._start_inner(self.plan.output)
        if self._inner is not None:
            for index, part in enumerate(data.replace(b"\xfe", b"\xff").split(b"\xff")):
                self._feed_inner(part, marker=bool(index % 2))

    def on_call(self, written_id: bytes | None) -> None:
        self._call_start = self.offset if (self.tool.name, None) in self._checked else None

    def on_value_start(self, is_json: bool) -> None:
        if not self.calls.fields:
            self._start_inner(self._as_json(self.tool))
        elif (self.tool.name, self.key) in self._checked or self.key not in parameters_of(self.tool).values:
            self._value_start_at = self.offset
            self._start_inner(
                self.value.constraints[0] if is_json and len(self.value.pointers) == 1 else None
            )

    def on_written(self, data: bytes) -> None:
        if self.calls.fields and not self.written and data[:1] in b"TFN":  # Python's words are no JSON.
            self._inner = None
        self._feed_inner(data)

    def on_value(self, text: str) -> None:
        self._finish_inner()
        if self._value_start_at is not None and (fault := self.value.fault(text)):
            raise Violation(
                f"the argument {self.key!r} of {self.tool.name!r} is not valid: {fault}", self._value_start_at
            )
        self._value_start_at = None

    def on_arguments_end(self) -> None:
        self._finish_inner()
        if self._call_start is not None:
            try:
                self.tool.arguments(self.arguments.decode())
            except GenerationError as error:
                raise Violation(str(error), self._call_start) from None
        self._call_start = None

    def _fork(self) -> "Checker":
        twin = object.__new__(Checker)
        twin.__dict__.update(self.__dict__)
        return twin

    def _spend(self, piece: bytes, marker: bool) -> None:
        """The engine counts tokens only as it consumes them, and would cut a character in half."""
        assert self.plan.thinking and self._tokens_left is not None
        self._overflow += piece
        if marker:
            self._tokens_left = None
        elif self._tokens_left:
            self._tokens_left -= 1
            self._overflow = part = self._overflow[codecs.utf_8_decode(self._overflow, "ignore", False)[1] :]
            if part and 2 + (part[0] >= 0xE0) + (part[0] >= 0xF0) - len(part) > self._tokens_left:
                raise Violation("the thinking budget would end inside this character", self.settled)
        else:
            close = wire.to_bytes(self.plan.thinking.close.strip())
            if not (close.startswith(self._overflow) or self._overflow.startswith(close)):
                raise Violation("the thinking budget is spent", self.settled)

    def _start_inner(self, constraint: Constraint[Any] | None) -> None:
        self._inner, self._inner_start = constraint.watcher() if constraint else None, self.offset

    def _feed_inner(self, data: bytes, marker: bool = False) -> None:
        if self._inner is not None and data:
            try:
                self._inner = self._inner.after(data, marker)
            except Violation as violation:
                raise Violation(str(violation), self._inner_start + violation.start) from None

    def _finish_inner(self) -> None:
        inner, self._inner = self._inner, None
        try:
            if inner is not None:
                inner.finish()
        except Violation as violation:
            raise Violation(str(violation), self._inner_start + violation.start) from None
