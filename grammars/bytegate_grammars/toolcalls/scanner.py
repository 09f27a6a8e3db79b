"""Reading bytes that come a few at a time."""

from collections.abc import Callable
from typing import Any, NoReturn

from bytegate_grammars.errors import GenerationError
from bytegate_grammars.quoting import excerpt
from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.patterns import Pattern

Step = Callable[[Any], bool]


class Scanner:
    """Runs `step`, a method that looks at the unread bytes and returns False if it needs more.

    All state is in immutable attributes, so a shallow copy is a fork.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.unread = b""
        self.offset = 0  # Of `unread` in the output, where a marker counts as its spelling.
        self.final = False

    def feed(self, piece: bytes, marker: bool = False) -> None:
        self.unread += b"\xff" + piece + b"\xfe" if marker else piece
        while self.unread and self.step(self):
            pass

    def end(self) -> None:
        """Reads what was held back because it might have been the start of something else."""
        self.final = True
        self.feed(b"")

    def fail(self, message: str) -> NoReturn:
        raise GenerationError(message)

    def _go(self, step: Step, length: int = 0) -> bool:
        self._take(length)
        self.step = step
        return True

    def _take(self, length: int) -> bytes:
        data, self.unread = self.unread[:length], self.unread[length:]
        self.offset += length - 2 * data.count(0xFF)
        return data

    def _skip_space(self) -> bool:
        self._take(len(self.unread) - len(self.unread.lstrip()))
        return bool(self.unread)

    def _pass_until(self, pattern: Pattern, listener: Callable[[bytes], None]) -> bytes:
        """Hands over all that comes before a match, or before what may become one. Returns the match."""
        found = pattern.search(self.unread, partial=not self.final)
        if length := found.start() if found else len(self.unread):
            listener(self.unread[:length])
            self._take(length)
        return found[0] if found and not found.partial else b""

    def _expect(self, pattern: Pattern, what: str) -> Any:
        """The match, or None if it is not over yet."""
        found = pattern.match(self.unread, partial=True)
        if found is None:
            seen = excerpt(wire.spelled(wire.from_bytes(self.unread)))
            self.fail(f"Expected {what} at byte {self.offset} of the reply, but found {seen}.")
        return None if found.partial else found
