"""A term says what one value must satisfy: all of a few schemas. The empty term allows anything."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from bytegate_grammars.constraint import Deferred
from bytegate_grammars.schema.document import Schema


class Test(NamedTuple):
    """A term that must hold, or must fail, but has no say in which keys an object is closed to."""

    term: "Term"
    holds: bool
    origin: Deferred
    depth: int  # How many tests nest here. Recursive schemas could nest them without end.


Term = tuple[Schema | Test, ...]

ANYTHING: Term = ()
NOTHING: Term = (Schema({"enum": []}),)
_PLAIN: dict[tuple[str, ...], Term] = {}  # Most schemas say only a type: solve each of those once.


def term_of(schema: Schema | None) -> Term:
    while schema and len(keywords := schema.keywords) == 1:
        if "type" in keywords and len(types := keywords["type"]) == 1:
            return _PLAIN.get(types) or _PLAIN.setdefault(types, (Schema({"type": types}),))
        if "$ref" not in keywords:
            return NOTHING if keywords.get("enum") == [] else (schema,)
        schema = keywords["$ref"]
    return (schema,) if schema and schema.keywords else ANYTHING


def is_plain(term: Term) -> bool:
    return term in _PLAIN.values()


def both(first: Term, second: Term) -> Term:
    if not first or second is NOTHING:
        return second
    if not second or first is NOTHING:
        return first
    return first + tuple(part for part in second if part not in first)


def tested(term: Term, holds: bool, origin: Deferred) -> Term:
    if not term or term is NOTHING:
        return term if holds else ANYTHING if term else NOTHING
    if len(term) == 1 and isinstance(test := term[0], Test):
        return (test._replace(holds=test.holds == holds),)
    return (Test(term, holds, origin, depth(term) + 1),)


def depth(term: Term) -> int:
    return max((part.depth for part in term if isinstance(part, Test)), default=0)


def locate(term: Term, keyword: str, value: Any = None) -> list[Deferred]:
    """Where in the user's schema `term` gets `keyword` from."""
    found = []
    parts = list(term)
    seen = set(parts)
    for part in parts:
        if isinstance(part, Schema) and keyword in part.keywords and value in (None, part.keywords[keyword]):
            found.append(Deferred(part.pointer, keyword))
        for inner in part.term if isinstance(part, Test) else part.in_place():
            if inner not in seen:
                seen.add(inner)
                parts.append(inner)
    origins = [part.origin if isinstance(part, Test) else Deferred(part.pointer, keyword) for part in term]
    return found or origins[-1:] or [Deferred("", keyword)]


def fingerprint(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return tuple(map(fingerprint, value))
    if isinstance(value, dict):
        return frozenset((key, fingerprint(item)) for key, item in value.items())
    return (bool, value) if isinstance(value, bool) else value
