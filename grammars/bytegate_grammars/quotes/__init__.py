"""A quote is a string that is a stretch of a source text, or a date or a number that it prints.

A schema's grammar has a stand-in wherever a quote may come. `Quoting` puts the words of one source there.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from bytegate_grammars.constraint import Constraint, JsonPart, Markers, Violation, Watcher
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.json_text import (
    BRACKET,
    JsonScan,
    Leaf,
    OpenValue,
    Path,
    Rope,
    between,
    dump_json,
    leaves,
    pointer_to,
    with_leaves,
)
from bytegate_grammars.quotes.source import Source, Span
from bytegate_grammars.quotes.values import Choices, QuotedValues, Unsettled
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.document import QUOTED_KEY
from bytegate_grammars.schema.formats import QUOTED, RAW_QUOTED

__all__ = ["Quote", "Quoted", "Quoting", "Source", "example_answer", "quoting"]

_ESCAPED_EDGE = r"(?:[^\s\\]|\\[^nrtf])"
_MAY_OPEN = re.compile(rb"[{\[]").search


class _QuoteFormat:
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"format": "quote"}


Quote = Annotated[str, _QuoteFormat()]


@dataclass(frozen=True)
class Quoted:
    """In `Annotated`, it holds a date, time or number to those that the source prints.

    `locale`, such as "en_GB", settles how to read 03/04/2021 and 1,250.
    """

    locale: str | None = None

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {QUOTED_KEY: True if self.locale is None else {"locale": str(self.locale)}}


def quoting(output: JsonConstraint, source: Source) -> "Quoting":
    """`output`, with its quotes and its `Quoted` values held to `source`."""
    return Quoting(QuotedValues(output, source) if output.quoted else output, source)


def example_answer(output: Constraint[Any], text: str, value: Any) -> str:
    """What a model would write for `value`, with quotes as `text` has them. Raises if it could not."""
    if isinstance(output, JsonConstraint) and output.needs_source and text.strip():
        output = quoting(output, Source(text))
    answer = output.write(value)
    with suppress(Unsettled):  # The value tells which reading is meant.
        output.parse(answer)
    return answer


class Quoting(Constraint[Any]):
    """A constraint whose quotes come from `source`. In all else it is `inner`."""

    holds_source = True

    def __init__(self, inner: Constraint[Any], source: Source, output: Constraint[Any] | None = None) -> None:
        """`output` is the part of `inner` that describes the answer, if that is not all of it."""
        self.inner, self.source, self.deferred, self.shape = inner, source, inner.deferred, inner.shape
        self.call_openings, self.is_json = inner.call_openings, inner.is_json
        self.forces_little = inner.forces_little
        output = output or inner
        self._json = output if isinstance(output, JsonConstraint) else None

    @property
    def unbound(self) -> Constraint[Any]:
        """`inner`, free of this source."""
        return self.inner.unbound if isinstance(self.inner, QuotedValues) else self.inner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def grammar_for(self, vocab: Markers) -> str:
        grammar = self.inner.grammar_for(vocab)
        if QUOTED in grammar:
            escaped = dump_json("\udcff".join(self.source.units))[1:-1].split("\udcff")
            grammar = grammar.replace(QUOTED, _stretches(escaped, _ESCAPED_EDGE, r"(?:[^\\]|\\.)"))
        if RAW_QUOTED in grammar:
            grammar = grammar.replace(RAW_QUOTED, _stretches(self.source.units, r"\S", "(?s:.)"))
        return grammar

    def parse(self, text: str) -> Any:
        value = self.inner.parse(text)
        if self.inner is self._json:
            self._places(text)
        return value

    def partial(self, text: str) -> Any:
        return self.inner.partial(text)

    def partial_reader(self) -> Callable[[str], Any]:
        return self.inner.partial_reader()

    def sketch(self, room: int) -> str | None:
        return self.inner.sketch(room)

    def write(self, value: Any) -> str:
        """The JSON has each quote as the source has it, where only typography differs."""

        def as_in_source(leaf: Leaf, written: str) -> str:
            is_quote = self._is_quote(leaf.path, written)
            return dump_json(self.source.own_text(json.loads(written))) if is_quote else written

        text = self.inner.write(value)
        return with_leaves(text, as_in_source) if self.inner is self._json else text

    def json_at(self, output: bytes) -> JsonPart | None:
        return self.inner.json_at(output)

    def watcher(self) -> Watcher | None:
        inner = self.inner.watcher()
        if not (self._json and self._json.has_lists):
            return inner
        return _ListWatcher(self, inner, 0 if self.inner is self._json else None)

    def spans(self, answer: str) -> dict[str, Span]:
        """Where each quoted leaf of an answer stands in the source, by its JSON pointer."""
        chosen = self.source.best_places(self._places(answer))
        return {pointer_to(*path): span for path, span in chosen.items()}

    def _places(self, answer: str) -> dict[Path, list[Span]]:
        """Where each quote and each `Quoted` value may stand."""
        output, found = self._json, {}
        for leaf, written in _written_leaves(answer) if output else ():
            if (choices := self.choices_at(leaf.path)) and (readings := choices.readings(written)):
                found[leaf.path] = sorted(choices.spans[readings[0]])
            elif self._is_quote(leaf.path, written):
                if places := self.source.places(quote := json.loads(written)):
                    found[leaf.path] = places
                elif output and all(output.quotes_at(leaf.path)):
                    where = leaf.pointer or "the root"
                    raise GenerationError(
                        f"The quote {excerpt(quote)} at {where} is not in the source.", answer
                    )
        return found

    def choices_at(self, path: Path) -> Choices | None:
        return self._json.choices_at(path) if isinstance(self._json, QuotedValues) else None

    def is_answer(self, part: JsonPart) -> bool:
        """Whether this JSON is the answer, and not a tool's arguments."""
        return self._json is not None and part.plan is self._json.plan

    def is_held(self, path: Path) -> bool:
        """Whether the source decides what may stand there."""
        return bool(self.choices_at(path)) or self._is_quote(path, '"')

    def standard(self, path: Path, written: str, before: bytes) -> str:
        """A `Quoted` value in its standard spelling, or a quote as its best place has it."""
        if (choices := self.choices_at(path)) and len(readings := choices.readings(written)) == 1:
            return choices.standard(readings[0])
        if not self._is_quote(path, written):
            return written
        quote = json.loads(written)
        own = self.source.best_variant(quote, lambda own: before.count(dump_json(own).encode()))
        return written if own == quote else dump_json(own)

    def is_used_up(self, item: OpenValue, text: Rope, end: int) -> bool:
        """Whether a list has this item as often as the source has its quotes, or a set has its values."""
        items = item.parent
        if not (items.first == BRACKET and items.closed and self._json and self._json.is_list(items.path)):
            return False
        written, earlier = between(text, item.start, end), between(text, items.start, item.start)
        own = {item.path + leaf.path: each for leaf, each in _written_leaves(written)}
        if self._json.is_set(items.path) and any(map(self.choices_at, own)):
            return self.repeats(items.path, earlier, written) > 0
        most_places, has_variants = 0, False
        for quote in (json.loads(each) for path, each in own.items() if self._is_quote(path, each)):
            variants = self.source.variants(quote)
            most_places = max(most_places, sum(len(self.source.places(each)) for each in variants))
            has_variants |= len(variants) > 1
        repeats = self.repeats(items.path, earlier, written) if has_variants else earlier.count(written)
        return 0 < most_places <= repeats

    def repeats(self, path: Path, earlier: str, written: str) -> int:
        """How often the list that begins with `earlier` has that item, in any spelling."""
        items = defaultdict[object, dict[Path, object]](dict)
        for leaf, each in _written_leaves(f"{earlier}{written}]"):
            meaning: object = each
            if choices := self.choices_at(path + leaf.path):
                meaning = choices.meaning(each) or each
            elif self._is_quote(path + leaf.path, each):
                meaning = self.source.variants(json.loads(each))
            items[leaf.path[0]][leaf.path[1:]] = meaning
        *others, last = items.values()
        return others.count(last)

    def _is_quote(self, path: Path, written: str) -> bool:
        return written.startswith('"') and self._json is not None and any(self._json.quotes_at(path))


def _written_leaves(text: str) -> list[tuple[Leaf, str]]:
    data = text.encode()
    return [(leaf, data[leaf.start : leaf.end].decode()) for leaf in leaves(data)]


def _stretches(units: list[str], edge: str, character: str) -> str:
    """Lark for any run of `units` that neither begins nor ends with a blank, which `edge` rules out."""
    return f"%regex {dump_json({'substring_chunks': units})} & /{edge}(?:{character}*{edge})?/"


class _ListWatcher(NamedTuple):
    """Refuses an item that a list has more often than the source does."""

    quoting: Quoting
    inner: Watcher | None
    start: int | None  # Of the JSON, once that is known.
    before: bytes = b""  # Until then the output, such as reasoning.
    scan: JsonScan = JsonScan()

    @property
    def settled(self) -> int:
        held, value = self.scan.offset, self.scan.open
        while value.parent is not None:
            if value.parent.first == BRACKET:
                held = value.start
            value = value.parent
        held += len(self.before) if self.start is None else self.start
        return min(held, self.inner.settled) if self.inner else held

    def after(self, piece: bytes, marker: bool = False) -> Watcher:
        inner, start = self.inner and self.inner.after(piece, marker), self.start
        if start is None:
            before = self.before + piece
            if not _MAY_OPEN(piece) or (part := self.quoting.json_at(before)) is None:
                return _ListWatcher(self.quoting, inner, None, before)
            start, piece = part.start, before[part.start :]

        def check(item: OpenValue, text: Rope, end: int) -> None:
            if self.quoting.is_used_up(item, text, end):
                written = excerpt(between(text, item.start, end))
                raise Violation(f"{written} is not in the source again.", start + item.start)

        return _ListWatcher(self.quoting, inner, start, b"", self.scan.after(piece, listener=check))

    def finish(self) -> None:
        if self.inner:
            self.inner.finish()
