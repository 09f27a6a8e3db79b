"""What a model gives back: a whole `Result`, or `Chunk`s of one."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, TypeVar, cast

from bytegate.chat import CallDelta, Reply
from bytegate.decoding.transcript import Step
from bytegate.decoding.writing import FinishReason
from bytegate_grammars.json_text import Leaf, leaves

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
class Field:
    """One leaf of the value, as the JSON has it."""

    value: Any
    overruled: bool = False  # The constraint refused what the model was sure of, inside it.


@dataclass(frozen=True)
class Result(Reply, Generic[T_co]):
    """A reply, with the tokens that spell it and why it ended."""

    value: T_co = None  # type: ignore[assignment]
    finish_reason: FinishReason | None = None
    usage: Usage = Usage()
    steps: list[Step] = field(default_factory=list, repr=False)
    error: BaseException | None = None
    _pieces: list[bytes] | None = field(default=None, repr=False, compare=False)  # Of the steps, for a value.
    _is_json: bool = field(default=False, repr=False, compare=False)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """Each leaf of the value, by its JSON pointer. A bare value is at ""."""
        if self._pieces is None:
            return {}
        text, ends = self.text.encode(), list(accumulate(map(len, self._pieces)))
        origin = b"".join(self._pieces).rfind(text)
        found = leaves(text) if self._is_json else [Leaf("", 0, len(text))]
        fields, first = {}, bisect_right(ends, origin)
        for leaf, after in zip(found, [*found[1:], None], strict=True):
            # A leaf has the steps from the last comma to the next, so also those that end it.
            end = origin + (len(text) if after is None else text.index(b",", leaf.end) + 1)
            last = bisect_left(ends, end) + 1
            value = json.loads(text[leaf.start : leaf.end]) if leaf.pointer else self.value
            fields[leaf.pointer] = Field(value, any(step.overruled for step in self.steps[first:last]))
            first = last
        return fields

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
