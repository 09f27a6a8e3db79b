"""What a model gives back: a whole `Result`, or `Chunk`s of one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from bytegate.chat import CallDelta, Reply
from bytegate.decoding.transcript import Step
from bytegate.decoding.writing import FinishReason

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # Of the prompt: already computed by an earlier call.
    forced_tokens: int = 0  # Of the completion: written by the grammar, without sampling.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Result(Reply, Generic[T_co]):
    """A reply, with the tokens that spell it and why it ended."""

    value: T_co = None  # type: ignore[assignment]
    finish_reason: FinishReason | None = None
    usage: Usage = Usage()
    steps: list[Step] = field(default_factory=list, repr=False)
    error: BaseException | None = None

    @property
    def tokens(self) -> list[int]:
        """The ids that were generated, without the stop token."""
        return [step.token for step in self.steps]


class Failure(Result[Any]):
    """A result whose `value` raises its `error`, so that a failure in a batch cannot pass for a None."""

    @property
    def value(self) -> Any:
        raise cast(BaseException, self.error)

    @value.setter
    def value(self, _: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"Failure(error={self.error!r}, text={self.text!r})"

    __eq__ = object.__eq__


@dataclass(frozen=True)
class Chunk(Generic[T_co]):
    """What was added since the last chunk. The last one has the `result`."""

    text: str
    reasoning: str
    tool_calls: list[CallDelta]
    steps: list[Step] = field(repr=False)
    result: Result[T_co] | None
    _partial: Callable[[], Any] = field(repr=False, compare=False)

    @property
    def partial(self) -> Any:
        """The value so far, as plain data. Later chunks share its finished parts, so copy it to change it."""
        return self._partial()
