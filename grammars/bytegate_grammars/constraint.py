"""A constraint: a grammar for the engine, the checks a grammar cannot make, and a way to read the output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from bytegate_grammars.errors import ConstraintError

T_co = TypeVar("T_co", covariant=True)

# llama.cpp's server tells a Lark grammar from GBNF by this first line.
HEADER = "%llguidance {}\n"


class Markers(Protocol):
    """All that a grammar may ask of a vocabulary."""

    def marker_id(self, name: str) -> int | None:
        """The id of the control or user-defined token spelled `name`, if there is one."""


class Deferred(NamedTuple):
    """A check that masks alone cannot enforce."""

    pointer: str
    keyword: str


class Violation(Exception):
    """A deferred check failed on the value that begins `start` bytes into the output."""

    def __init__(self, message: str, start: int) -> None:
        super().__init__(message)
        self.start = start


class Watcher(Protocol):
    """Runs deferred checks as the output grows. Immutable, so that matchers fork and probe for free.

    It sees only text that the grammar accepts. Offsets count bytes, and a marker counts as its spelling.
    """

    @property
    def settled(self) -> int:
        """No later `Violation` starts before this offset, so the text up to it may be streamed."""

    def after(self, piece: bytes, marker: bool = False) -> "Watcher":
        """The state after one more token, which may hold part of a character. Raises `Violation`."""

    def finish(self) -> None:
        """Raises `Violation` if the output may not end here."""


class JsonPart(NamedTuple):
    """The JSON value that an unfinished output is inside."""

    start: int  # In bytes of the output.
    plan: Any = None  # Of the schema that governs it, if one does,
    path: tuple[str | int, ...] = ()  # and its place in that schema.
    closing: bytes = b""  # What ends the tool call whose arguments it is, such as `}\n</tool_call>`.


class Constraint(ABC, Generic[T_co]):
    """What a model may write. Immutable, picklable, and independent of any vocabulary."""

    deferred: tuple[Deferred, ...] = ()
    shape: str | None = None  # A short sketch of the output, to put in the prompt.
    forces_little: bool = False  # All forced text is known to be short, so the engine may look for it.
    is_json: bool = False  # The output is one JSON value.
    needs_source: bool = False  # It has quotes or `Quoted` values, and no source holds them yet.
    holds_source: bool = False  # Its grammar has the words of one source, so it seldom comes again.
    call_openings: Sequence[bytes] = ()  # How a tool call begins, where an answer may come in its place.

    @property
    def grammar(self) -> str:
        """Lark text that any llguidance host accepts."""
        return self.grammar_for(_NoVocabulary())

    @property
    def labels(self) -> dict[str, Any]:
        """If the whole output is one of a list: each option, by its text. No validator has seen them."""
        return {}

    def listing(self, room: int) -> str | None:
        """The `labels`, with what the user wrote of them, in at most `room` characters."""
        return self.sketch(room)

    def write(self, value: Any) -> str:
        """The text that the grammar would have for `value`. `parse` tells whether it is allowed."""
        if not isinstance(value, str):
            raise TypeError(f"This output is text, and {type(value).__name__} is not.")
        return value

    def sketch(self, room: int) -> str | None:
        """Like `shape`, the fullest that has at most `room` characters."""
        return self.shape if self.shape and len(self.shape) <= room else None

    @abstractmethod
    def grammar_for(self, vocab: Markers) -> str:
        """Like `grammar`, with each named token replaced by its id in `vocab`. Starts with `HEADER`."""

    def names(self, tag: str, vocab: Markers) -> bool:
        """Whether the output may write a tag such as `</think>` itself, as text or as a token."""
        grammar = self.grammar_for(vocab).replace("\\", "")  # A regex may escape the slash.
        return tag in grammar or f"<[{vocab.marker_id(tag)}]>" in grammar

    @abstractmethod
    def parse(self, text: str) -> T_co:
        """The value that `text` spells. Raises `GenerationError` unless it satisfies the whole constraint."""

    def partial(self, text: str) -> Any:
        """As much of the value as an unfinished `text` holds, as plain data."""
        return text

    def partial_reader(self) -> Callable[[str], Any]:
        """A function that is given an output piece by piece, and returns the `partial` of all that so far."""
        text = ""

        def read(more: str) -> Any:
            nonlocal text
            return self.partial(text := text + more)

        return read

    def json_at(self, output: bytes) -> JsonPart | None:
        """The JSON value that an unfinished `output` ends inside, if any. Markers count as their spelling."""
        return None

    def watcher(self) -> Watcher | None:
        """The deferred checks at the start of the output, or None if the grammar says it all."""
        return None


class _NoVocabulary:
    def marker_id(self, name: str) -> int | None:
        raise ConstraintError(
            f"This grammar names the token {name!r}, whose id depends on the model: "
            "use constraint.grammar_for(vocab)."
        )


class _FreeText(Constraint[str]):
    def grammar_for(self, vocab: Markers) -> str:
        return f"{HEADER}start: /(?s:.*)/\n"

    def parse(self, text: str) -> str:
        return text


FREE_TEXT = _FreeText()


# A `TypeForm`, such as a Literal, needs an overload of its own: mypy does not read one inside a union.
Output = type[T_co] | Constraint[T_co]
