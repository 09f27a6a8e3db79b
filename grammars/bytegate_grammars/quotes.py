"""Quotes: strings that are stretches of a source text.

A schema's grammar has a stand-in wherever a quote may come. `Quoting` puts the words of one source there.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint, JsonPart, Markers, Violation, Watcher
from bytegate_grammars.errors import GenerationError, Option, UsageError
from bytegate_grammars.json_text import (
    BRACKET,
    QUOTE,
    JsonScan,
    Leaf,
    OpenValue,
    Path,
    Rope,
    between,
    dump_json,
    leaves,
)
from bytegate_grammars.quoting import excerpt
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.formats import QUOTE_MARK, QUOTED, RAW_QUOTED

Span = tuple[int, int]

# A word, or one character of anything else, such as a script that has no spaces between its words.
_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = "".join(rf"\p{{{name}}}" for name in _SCRIPTS)
_UNIT = rf"(?V1)[\w--[{_UNSPACED}ー]]+|\X"
_ESCAPED_EDGE = r"(?:[^\s\\]|\\[^nrtf])"
_MAY_OPEN = re.compile(rb"[{\[]").search
_SURROGATE = re.compile("[\ud800-\udfff]").search


class _QuoteFormat:
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"format": "quote"}


Quote = Annotated[str, _QuoteFormat()]


def needs_source(grammar: str) -> bool:
    return QUOTE_MARK in grammar and (QUOTED in grammar or RAW_QUOTED in grammar)


class Source:
    """A text to quote from."""

    def __init__(self, text: str) -> None:
        if not (isinstance(text, str) and text.strip()) or _SURROGATE(text):
            raise UsageError([Option("source", text), " has no text to quote: pass the words as a str."])
        if len(text) > limits.SOURCE_CHARACTERS:
            fault = f" has {len(text):,} characters, and the limit is {limits.SOURCE_CHARACTERS:,}"
            raise UsageError([Option("source"), f"{fault}: split it, and quote from each part."])
        self.text = text

    @cached_property
    def units(self) -> list[str]:
        """A quote is a run of these."""
        import regex

        return list(regex.findall(_UNIT, self.text))

    def places(self, quote: str) -> list[Span]:
        found, at = [], self.text.find(quote) if quote else -1
        while at >= 0:
            if at in self._edges and at + len(quote) in self._edges:
                found.append((at, at + len(quote)))
            at = self.text.find(quote, at + 1)
        return found

    def continuations(self, known: str, more: str) -> list[str] | None:
        """What follows `known` in the source and reads as `more`. None if only more text could tell."""
        words = map(re.escape, more.split())
        found = re.findall(re.escape(known) + r"(\s*" + r"\s+".join(words) + ")", self.text, re.IGNORECASE)
        return [*dict.fromkeys(found)] if more.strip() else None

    @cached_property
    def _edges(self) -> set[int]:
        return set(accumulate(map(len, self.units), initial=0))


class Quoting(Constraint[Any]):
    """A constraint whose quotes come from `source`. In all else it is `inner`."""

    def __init__(self, inner: Constraint[Any], source: Source, output: Constraint[Any] | None = None) -> None:
        """`output` is the part of `inner` that describes the answer, if that is not all of it."""
        self.inner, self.source, self.deferred, self.shape = inner, source, inner.deferred, inner.shape
        self.call_openings = inner.call_openings
        output = output or inner
        self._json = output if isinstance(output, JsonConstraint) else None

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
            self.spans(text)
        return value

    def partial(self, text: str) -> Any:
        return self.inner.partial(text)

    def partial_reader(self) -> Callable[[str], Any]:
        return self.inner.partial_reader()

    def sketch(self, room: int) -> str | None:
        return self.inner.sketch(room)

    def write(self, value: Any) -> str:
        return self.inner.write(value)

    def json_at(self, output: bytes) -> JsonPart | None:
        return self.inner.json_at(output)

    def watcher(self) -> Watcher | None:
        inner = self.inner.watcher()
        if not (self._json and self._json.has_lists):
            return inner
        return _ListWatcher(self, inner, 0 if self.inner is self._json else None)

    def spans(self, answer: str) -> dict[str, Span]:
        """By JSON pointer. A quote that comes again in a list gets its next place."""
        spans, seen = {}, Counter[Any]()
        for leaf, quote in self._quotes(answer.encode(), ()):
            if places := self.source.places(quote):
                key = quote, tuple(step for step in leaf.path if isinstance(step, str))
                spans[leaf.pointer] = places[min(seen[key], len(places) - 1)]
                seen[key] += 1
            elif self._json and all(self._json.quotes_at(leaf.path)):
                message = f"The quote {excerpt(quote)} at {leaf.pointer or 'the root'} is not in the source."
                raise GenerationError(message, answer)
        return spans

    def is_used_up(self, item: OpenValue, text: Rope, end: int) -> bool:
        """Whether a list has this item already, as often as its quotes stand in the source."""
        items = item.parent
        if not (items.first == BRACKET and items.closed and self._json and self._json.is_list(items.path)):
            return False
        written = between(text, item.start, end)
        counts = [len(self.source.places(quote)) for _, quote in self._quotes(written.encode(), item.path)]
        return 0 < max(counts, default=0) <= between(text, items.start, item.start).count(written)

    def _quotes(self, data: bytes, path: Path) -> list[tuple[Leaf, str]]:
        return [
            (leaf, json.loads(data[leaf.start : leaf.end]))
            for leaf in (leaves(data) if self._json else ())
            if data[leaf.start] == QUOTE and self._json and any(self._json.quotes_at(path + leaf.path))
        ]


def _stretches(units: list[str], edge: str, character: str) -> str:
    """Lark for any run of `units` that neither begins nor ends with a blank, which `edge` rules out."""
    return f"%regex {dump_json({'substring_chunks': units})} & /{edge}(?:{character}*{edge})?/"


class _ListWatcher(NamedTuple):
    quoting: Quoting
    inner: Watcher | None
    start: int | None  # Of the JSON, once that is known.
    before: bytes = b""  # Until then the output, such as reasoning.
    scan: JsonScan = JsonScan()

    @property
    def settled(self) -> int:
        held, value = self.scan.offset, self.scan.open
        while value.parent is not None:
            held, value = value.start if value.parent.first == BRACKET else held, value.parent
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
