"""What a model gives back: a whole `Result`, or `Chunk`s of one."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Generic, NamedTuple, TypeVar, cast

from bytegate.chat import CallDelta, Reply
from bytegate.decoding.transcript import FinishReason, Step
from bytegate_grammars.escaping import printable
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
    span: tuple[int, int] | None = None  # Of a quote, in characters of the source.
    confidence: float | None = None  # With logprobs=True.
    overruled: bool = False  # The constraint refused what the model was sure of, inside it.
    repaired: bool = False  # The model's own text for it was not valid, and was repaired.


class Written(NamedTuple):
    """What `Result.fields` is made from. That takes a parse, so it waits until someone asks."""

    pieces: list[bytes]  # Of the steps.
    is_json: bool
    spans: dict[str, tuple[int, int]]
    odds: dict[str, float]  # Of the options or tags by their text, if they were scored.


@dataclass(frozen=True)
class Result(Reply, Generic[T_co]):
    """A reply, with the tokens that spell it and why it ended."""

    value: T_co = None  # type: ignore[assignment]
    finish_reason: FinishReason | None = None
    usage: Usage = Usage()
    steps: list[Step] = field(default_factory=list, repr=False)
    error: BaseException | None = None
    probabilities: dict[Any, float] | None = field(default=None, repr=False)  # Of options, likeliest first.
    source: str | None = field(default=None, repr=False)  # What the quotes come from.
    prompt: list[int] = field(default_factory=list, repr=False)  # What the model read, with our words.
    prompt_text: str = field(default="", repr=False)
    stop_string: str | None = field(default=None, repr=False)  # The one that ended the text.
    _written: Written | None = field(default=None, repr=False, compare=False)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """Each leaf of the value, by its JSON pointer. A bare value is at ""."""
        if self._written is None:
            return {}
        pieces, is_json, spans, odds = self._written
        text = self.text.encode()
        origin = b"".join(pieces).rfind(text)  # Reasoning may come before it.
        ends = [end - origin for end in accumulate(map(len, pieces))]  # Of each step, in bytes of the text.
        found = leaves(text) if is_json else [Leaf((), 0, len(text))]
        fields, first = {}, bisect_right(ends, 0)
        for leaf in found:
            # A refusal counts for a leaf from the last comma to the next, so also where it ends the leaf.
            last = len(ends)
            if leaf is not found[-1]:
                after_comma = text.index(b",", leaf.end) + 1
                last = bisect_left(ends, after_comma) + 1
            # The steps that spell the leaf itself.
            own = range(bisect_right(ends, leaf.start), min(bisect_left(ends, leaf.end) + 1, len(ends)))
            written = text[leaf.start : leaf.end].decode()
            fields[leaf.pointer] = Field(
                json.loads(written) if is_json else self.value,
                spans.get(leaf.pointer),
                self._confidence(own, pieces, odds.get(self.text.strip(), odds.get(written))),
                any(step.overruled for step in self.steps[first:last]),
                any(step.source == "repaired" for step in self.steps[min(first, own.start) : last]),
            )
            first = last
        return fields

    def _confidence(self, indexes: range, pieces: list[bytes], probability: float | None) -> float | None:
        """A scored option's `probability`, or else the product of the odds of the steps at `indexes`."""
        if self.steps and self.steps[0].logprob is None:  # Without logprobs=True.
            return None
        if probability is not None:
            return probability
        own = (self.steps[i] for i in indexes if not self.steps[i].is_layout(pieces[i]))
        return math.exp(sum(step.logprob or 0 for step in own))

    def _repr_html_(self) -> str:
        """A notebook shows the source with its quotes marked, and the fields."""
        return _as_html(self)

    def __rich__(self) -> Any:
        """`rich.print(result)` shows it in a terminal."""
        return _as_rich(self)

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
    # None in all but the last. `Any` stands for None, so that `last.result.value` passes a type checker.
    result: Result[T_co] | Any
    _partial: Callable[[], Any] = field(repr=False, compare=False)

    @property
    def partial(self) -> Any:
        """The value so far, as plain data. Later chunks share its finished parts, so copy it to change it."""
        return self._partial()


_CONTEXT = 200  # Characters kept on each side of a quote.
_MOST_OPTIONS = 5  # Shown with their odds. A list may have thousands.


def _as_html(result: Result[Any]) -> str:
    import html

    parts = (
        f'<mark title="{html.escape(pointers)}">{html.escape(text)}</mark>' if pointers else html.escape(text)
        for text, pointers in _stretches(result)
    )
    rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in _rows(result))
    table = "".join(f'<tr style="text-align: left">{row}</tr>' for row in rows)
    body = f'<pre style="white-space: pre-wrap">{"".join(parts)}</pre><table>{table}</table>'
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # Or dollar signs would be typeset.


def _as_rich(result: Result[Any]) -> Any:
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in _rows(result):
        table.add_row(*(Text(printable(cell)) for cell in row))
    parts = [
        ("\n".join(map(printable, text.split("\n"))), "reverse" if pointers else "")
        for text, pointers in _stretches(result)
    ]
    return Group(Text.assemble(*parts), table) if parts else table


def _stretches(result: Any) -> Iterator[tuple[str, str]]:
    """The source in pieces, each with the fields that quote it. Without fields, the text."""
    if not result.fields:
        yield result.text, ""
    spans = {pointer: leaf.span for pointer, leaf in result.fields.items() if leaf.span}
    edges = {0, len(result.source or "")}.union(*spans.values())
    for start, end in pairwise(sorted(edges)):
        pointers = " ".join(
            pointer or "value" for pointer, span in spans.items() if span[0] <= start < span[1]
        )
        text = result.source[start:end]
        is_long = not pointers and len(text) > 3 * _CONTEXT
        yield f"{text[:_CONTEXT]} [...] {text[-_CONTEXT:]}" if is_long else text, pointers


def _rows(result: Any) -> Iterator[list[str]]:
    if result.error:
        yield ["error", str(result.error)]
    for call in result.tool_calls:
        yield [call.name, call.json]
    for option, odds in list((result.probabilities or {}).items())[:_MOST_OPTIONS]:
        yield [str(option), f"{odds:.0%}"]
    if result.probabilities:
        return
    for pointer, leaf in result.fields.items():
        value = json.dumps(leaf.value, ensure_ascii=False) if pointer else result.text
        confidence = "" if leaf.confidence is None else f"{leaf.confidence:.0%}"
        remark = "repaired" if leaf.repaired else ""
        yield [pointer or "value", value, confidence, "overruled" if leaf.overruled else remark]
