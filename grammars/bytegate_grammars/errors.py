"""Every exception that bytegate raises."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple


class Option(NamedTuple):
    """An option that a message names, perhaps with a value, so that each interface can spell it its way."""

    name: str
    value: Any = ...

    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={reprlib.repr(self.value)}"


Wording = str | Sequence[str | Option]


class BytegateError(Exception):
    """The base of all our errors. `parameter` names the argument or option at fault, if one is."""

    def __init__(self, message: Wording = "", *, parameter: str | None = None) -> None:
        self._parts = [message] if isinstance(message, str) else list(message)
        named = (part.name for part in self._parts if isinstance(part, Option))
        self.parameter = parameter or next(named, None)
        super().__init__(self.spelled(str))

    def spelled(self, spell: Callable[[Option], str]) -> str:
        """The message, with each option as `spell` writes it."""
        return "".join(spell(part) if isinstance(part, Option) else part for part in self._parts)


@contextmanager
def blaming(parameter: str) -> Iterator[None]:
    """Errors that name no parameter of their own are this one's fault."""
    try:
        yield
    except BytegateError as error:
        error.parameter = error.parameter or parameter
        raise


class UsageError(BytegateError, ValueError):
    """An argument is wrong, or a model cannot be loaded or is closed."""


class PromptTooLong(UsageError):
    """The prompt leaves no room in the model's context."""

    def __init__(self, prompt_tokens: int, n_ctx: int, is_estimate: bool = False) -> None:
        self.prompt_tokens, self.n_ctx, self.is_estimate = prompt_tokens, n_ctx, is_estimate
        message = (
            f"The prompt has {'about ' * is_estimate}{prompt_tokens:,} tokens and the context holds "
            f"{n_ctx:,}. Cut at least {prompt_tokens + 1 - n_ctx:,} tokens, and more for the output, "
            "or load the model with a larger "
        )
        super().__init__([message, Option("n_ctx"), " if it was trained on more."], parameter="prompt")

    def __reduce__(self) -> tuple[Any, ...]:
        return PromptTooLong, (self.prompt_tokens, self.n_ctx, self.is_estimate)


class TemplateRefusal(UsageError):
    """A chat template failed within its limits, so another form of the conversation is worth a try."""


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

    def __init__(self, message: Wording, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class Truncated(BytegateError):
    """The tokens ran out before the value was whole. `partial` is as much of it as parses, as plain data."""

    def __init__(self, message: Wording, text: str = "", partial: Any = None) -> None:
        super().__init__(message)
        self.text = text
        self.partial = partial


class Repeating(Truncated):
    """The model was going round in a loop, so the output was ended before the tokens ran out."""


class TooManyTurns(BytegateError):
    """`model.run` reached `max_turns`. Each call in `messages` has its result, so a run can go on."""

    messages: list[Any]
