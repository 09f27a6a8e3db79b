"""Every exception that bytegate raises."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class BytegateError(Exception):
    """The base of all our errors."""


class UsageError(BytegateError, ValueError):
    """An argument is wrong, or a model cannot be loaded or is closed."""


class PromptTooLong(UsageError):
    """The prompt leaves no room in the model's context."""


class VocabularyError(BytegateError):
    """A vocabulary cannot be read exactly, or cannot spell what is asked of it."""


class Problem(NamedTuple):
    """One thing wrong with a constraint. `pointer` is a JSON pointer, or a line and column."""

    pointer: str
    keyword: str
    message: str
    fix: str

    def __str__(self) -> str:
        return f"at {self.pointer or 'the root'}, {self.keyword}: {self.message}. Fix: {self.fix}."


class ConstraintError(BytegateError):
    """A constraint cannot be enforced. Raised before any token is generated."""

    def __init__(self, message: str, problems: Iterable[Problem] = ()) -> None:
        self.problems = tuple(problems)
        super().__init__("\n  ".join([message, *map(str, self.problems)]))


class TokenRejected(BytegateError):
    """The constraint does not allow this token here. The matcher is unchanged."""


class GenerationError(BytegateError):
    """Generation cannot go on, or its output was refused. `text` is the output so far."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class Truncated(BytegateError):
    """The tokens ran out before the value was whole. `partial` is as much of it as parses, as plain data."""

    def __init__(self, message: str, text: str = "", partial: Any = None) -> None:
        super().__init__(message)
        self.text = text
        self.partial = partial
