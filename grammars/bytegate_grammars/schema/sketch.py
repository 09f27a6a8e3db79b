"""A one-line sketch of a schema, for the prompt. Small models follow it better than the schema itself.

{"name": string (as on the passport), "age"?: integer 0..150, "pets": ["cat" | "dog", ...]}
"""

import json
import math
from functools import cache
from typing import Any

from bytegate_grammars.schema.document import Schema
from bytegate_grammars.schema.domains import (
    NOTHING,
    UNBOUNDED,
    Array,
    Constants,
    Domain,
    Number,
    Object,
    String,
    Term,
    term_of,
)
from bytegate_grammars.schema.expansion import Case, Expander

_MOST_OPTIONS = 50
_MOST_DEPTH = 8
_LONGEST_PATTERN = 48  # A longer one tells a model nothing.
_ROOM = 6_000  # Characters. A sketch that would be longer shows fewer levels.


class _TooLong(Exception):
    pass


def sketch(schema: Schema) -> str:
    expander = Expander()
    for depth in range(_MOST_DEPTH, 0, -1):
        try:
            return _Sketcher(expander, depth).term(term_of(schema))
        except _TooLong:
            pass
    return _Sketcher(expander, 1, room=math.inf).term(term_of(schema))[:_ROOM] + "..."


class _Sketcher:
    def __init__(self, expander: Expander, depth: int, room: float = _ROOM) -> None:
        self.expander = expander
        self.depth = depth
        self.room = room
        self.path: list[Term] = []
        self.descriptions = cache(_descriptions)

    def spend(self, text: str) -> str:
        self.room -= len(text)
        if self.room < 0:
            raise _TooLong
        return text

    def term(self, term: Term) -> str:
        if not term:
            return "any"
        is_deep = term in self.path or len(self.path) >= self.depth
        self.path.append(term)
        options = dict.fromkeys(self.domain(case.domain, is_deep) for case in self.meant(term))
        self.path.pop()
        return " | ".join(options) or "any"

    def meant(self, term: Term) -> list[Case]:
        """A schema with `properties` and no `type` allows numbers too, but does not mean them."""
        cases = self.expander.expand(term)
        containers = [case for case in cases if isinstance(case.domain, Object) and case.domain.properties]
        return containers if containers and len({type(case.domain) for case in cases}) == 5 else cases

    def domain(self, domain: Domain, is_deep: bool) -> str:
        if isinstance(domain, Object):
            return self.spend("{...}") if is_deep else self.object(domain)
        if isinstance(domain, Array):
            return self.spend("[...]") if is_deep else self.array(domain)
        if isinstance(domain, Constants):
            values = [*domain.values.values()]
            if values == [True, False] and values[0] is True:
                return self.spend("boolean")
            more = ["..."] * (len(values) > _MOST_OPTIONS)
            return self.spend(" | ".join([*map(_show, values[:_MOST_OPTIONS]), *more]))
        return self.spend(_string(domain) if isinstance(domain, String) else _number(domain))

    def array(self, domain: Array) -> str:
        items = [self.term(term) for term in domain.prefix]
        if domain.most <= len(items):
            return f"[{', '.join(items)}]"
        count = _range(domain.least or None, domain.most if domain.most < UNBOUNDED else None)
        note = " ".join(filter(None, [count, "distinct" * domain.unique]))
        return f"[{', '.join([*items, self.term(domain.rest), '...'])}]" + f" ({note} items)" * bool(note)

    def object(self, domain: Object) -> str:
        notes = self.descriptions(self.path[-1])
        members = []
        for key in domain.keys:
            if (term := domain.child(key)) is not NOTHING:
                label = self.spend(_show(key) + "?" * (key not in domain.required))
                note = next(filter(None, (notes.get(key), *map(_description, term))), "")
                members.append(f"{label}: {self.term(term)}" + self.spend(f" ({note})" * bool(note)))
        for pattern in domain.patterns:
            members.append(f"{self.spend(_pattern(pattern))}: {self.term(domain.extra([pattern]))}")
        rest = domain.extra(())
        if rest is not NOTHING and (rest or not members):
            members.append(f"{self.term(domain.names) if domain.names else 'string'}: {self.term(rest)}, ...")
        return f"{{{', '.join(members)}}}"


def _descriptions(term: Term) -> dict[str, str]:
    """By key. A property's term has lost its description if it says only a type or a reference."""
    notes: dict[str, str] = {}
    schemas = [part for part in term if isinstance(part, Schema)]
    seen = set(schemas)
    for schema in schemas:
        for key, child in schema.keywords.get("properties", {}).items():
            notes[key] = notes.get(key) or _description(child)
        more = [inner for inner in schema.in_place() if inner not in seen]
        seen.update(more)
        schemas += more
    return notes


def _description(schema: Any) -> str:
    raw = getattr(schema, "raw", None)
    text = raw.get("description") if isinstance(raw, dict) else None
    return " ".join(text.split()).removesuffix(".") if isinstance(text, str) else ""


def _string(domain: String) -> str:
    length = _range(domain.least or None, domain.most if domain.most < UNBOUNDED else None)
    patterns = [
        f"matching {_pattern(pattern)}"
        for pattern, wanted in domain.patterns
        if wanted and len(pattern) <= _LONGEST_PATTERN
    ]
    return " ".join([*domain.formats, "string", *patterns, *[f"of {length} characters"] * bool(length)])


def _number(domain: Number) -> str:
    (low, above), (high, below) = domain.low, domain.high
    words = ["integer" if domain.whole else "number"]
    if low != -math.inf and high != math.inf and not above and not below:
        words.append(_range(low, high))
    else:
        words += [f"{'>' if above else '>='} {low}"] * (low != -math.inf)
        words += [f"{'<' if below else '<='} {high}"] * (high != math.inf)
    return " ".join(words) + (f" in steps of {float(domain.step):g}" if domain.step else "")


def _range(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return f"{low} or more" if low else "" if high is None else f"up to {high}"
    return f"{low}" if low == high else f"{low}..{high}"


def _pattern(pattern: str) -> str:
    return f"/{pattern}/" if pattern.isprintable() else _show(pattern)


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
