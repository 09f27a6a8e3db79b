"""The solver works with sets of JSON values, of which there are two kinds.

A *term* is the values that satisfy all of a few schemas; the empty term allows anything. A *domain* is values
of one JSON type, simple enough to intersect and to write as a grammar. Its items and properties are terms.
"""

import math
from collections.abc import Container, Hashable, Iterable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from bytegate_grammars.constraint import Deferred
from bytegate_grammars.guards import check_deadline
from bytegate_grammars.schema.document import LARGEST_COUNT, Schema, reached
from bytegate_grammars.schema.formats import LAX_INTEGER, QUOTED, SCALED_INTEGER, Format

if TYPE_CHECKING:
    from bytegate_grammars.regexes import Translated

UNBOUNDED = LARGEST_COUNT  # The `most` of a length or a count that has no limit.


class Test(NamedTuple):
    """A term that must hold, or must fail, but has no say in which keys an object is sealed with."""

    term: "Term"
    holds: bool
    origin: Deferred
    depth: int  # How many tests nest here. Recursive schemas could nest them without end.


Term = tuple[Schema | Test, ...]

ANYTHING: Term = ()
NOTHING: Term = (Schema({"enum": []}),)
_PLAIN: dict[tuple[str, ...], Term] = {}  # Most schemas say only a type: solve each of those once.


def term_of(schema: Schema | None) -> Term:
    """The values of `schema`, past any bare `$ref`. A keyword that is missing allows anything."""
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
    check_deadline()
    return first + tuple(part for part in second if part not in first)


def tested(term: Term, holds: bool, origin: Deferred) -> Term:
    """The values for which `term` holds, or else fails."""
    if not term or term is NOTHING:
        is_always_true = not term
        return ANYTHING if holds == is_always_true else NOTHING
    if len(term) == 1 and isinstance(test := term[0], Test):
        return (test._replace(holds=test.holds == holds),)
    return (Test(term, holds, origin, depth(term) + 1),)


def depth(term: Term) -> int:
    return max((part.depth for part in term if isinstance(part, Test)), default=0)


def origin_of(part: Schema | Test, keyword: str) -> Deferred:
    return part.origin if isinstance(part, Test) else Deferred(part.pointer, keyword)


def locate(term: Term, keyword: str, value: Any = None) -> tuple[Deferred, ...]:
    """Where in the user's schema `term` gets `keyword` from."""
    parts = reached(term, lambda part: part.term if isinstance(part, Test) else part.in_place())
    schemas = [part for part in parts if isinstance(part, Schema) and keyword in part.keywords]
    found = [each for each in schemas if value in (None, each.keywords[keyword])] or term[-1:]
    return tuple(origin_of(each, keyword) for each in found) or (Deferred("", keyword),)


def fingerprint(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return tuple(map(fingerprint, value))
    if isinstance(value, dict):
        return frozenset((key, fingerprint(item)) for key, item in value.items())
    return (bool, value) if isinstance(value, bool) else value


def translated(pattern: str) -> "Translated":
    from bytegate_grammars.regexes import from_schema  # Slow to import, and most schemas have no pattern.

    check_deadline()
    return from_schema(pattern)


def exact(number: float) -> Fraction:
    """The number as it was written: 0.1 is one tenth."""
    return Fraction(repr(number))


class Constants(NamedTuple):
    """Listed scalars, by their fingerprints."""

    values: Mapping[Hashable, Any]

    @staticmethod
    def of(values: Iterable[Any]) -> "Constants | None":
        listed = {fingerprint(value): value for value in values}
        return Constants(listed) if listed else None

    def allows(self, value: Any) -> bool:
        return fingerprint(value) in self.values


class String(NamedTuple):
    least: int = 0
    most: int = UNBOUNDED
    patterns: tuple[tuple[str, bool], ...] = ()  # Each with whether it must be found, or must not.
    formats: tuple[Format, ...] = ()
    banned: tuple[str, ...] = ()

    @property
    def is_quote(self) -> bool:
        return any(each.terminal == QUOTED for each in self.formats)

    def allows(self, value: Any) -> bool:
        return (
            isinstance(value, str)
            and self.least <= len(value) <= self.most
            and value not in self.banned
            and all(translated(pattern).matches(value) == wanted for pattern, wanted in self.patterns)
            and all(each.allows(value) for each in self.formats)
        )

    def meet(self, other: "String") -> "String | None":
        least, most = max(self.least, other.least), min(self.most, other.most)
        patterns = union(self.patterns, other.patterns)
        if least > most or len(dict(patterns)) < len(patterns):
            return None
        formats, banned = union(self.formats, other.formats), union(self.banned, other.banned)
        return String(least, most, patterns, formats, banned)


def string_domain(keywords: Mapping[str, Any]) -> String | None:
    patterns = ((keywords["pattern"], True),) if "pattern" in keywords else ()
    formats = (keywords["format"],) if "format" in keywords else ()
    least, most = keywords.get("minLength", 0), keywords.get("maxLength", UNBOUNDED)
    return String(least, most, patterns, formats) if least <= most else None


class Number(NamedTuple):
    """A bound is a number and a nudge: (3, 1) lies just above 3, and (3, -1) just below."""

    low: tuple[float, int] = (-math.inf, 0)
    high: tuple[float, int] = (math.inf, 0)
    whole: bool | None = None
    step: Fraction | None = None
    formats: tuple[Format, ...] = ()  # These bear only on how it is spelled.

    def allows(self, value: Any) -> bool:
        return (
            type(value) in (int, float)
            and self.low <= (value, 0) <= self.high
            and self.whole in (None, value % 1 == 0)
            and (self.step is None or exact(value) % self.step == 0)
        )

    def meet(self, other: "Number") -> "Number | None":
        low, high = max(self.low, other.low), min(self.high, other.high)
        if low > high or (low == high and low[1]) or {self.whole, other.whole} == {True, False}:
            return None
        a, b = self.step, other.step
        step = a * (a / b).denominator if a and b else a or b  # Their least common multiple.
        whole = other.whole if self.whole is None else self.whole
        return Number(low, high, whole, step, union(self.formats, other.formats))


def number_domain(keywords: Mapping[str, Any], whole: bool) -> Number | None:
    low = max((keywords.get("minimum", -math.inf), 0), (keywords.get("exclusiveMinimum", -math.inf), 1))
    high = min((keywords.get("maximum", math.inf), 0), (keywords.get("exclusiveMaximum", math.inf), -1))
    step = exact(keywords["multipleOf"]) if "multipleOf" in keywords else None
    own = keywords.get("format")
    formats = (own,) if own and (own.is_number or own in (LAX_INTEGER, SCALED_INTEGER)) else ()
    return Number(low, high, whole or None, step, formats) if low <= high else None


class Array(NamedTuple):
    prefix: tuple[Term, ...] = ()
    rest: Term = ANYTHING
    least: int = 0
    most: int = UNBOUNDED
    unique: bool = False
    contains: tuple[tuple[Term, int, int], ...] = ()  # Each with how many items at least and at most.

    def child(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def meet(self, other: "Array") -> "Array | None":
        least, most = max(self.least, other.least), min(self.most, other.most)
        if least > most:
            return None
        length = max(len(self.prefix), len(other.prefix))
        prefix = tuple(both(self.child(i), other.child(i)) for i in range(length))
        contains = union(self.contains, other.contains)
        return Array(prefix, both(self.rest, other.rest), least, most, self.unique or other.unique, contains)


def array_domain(keywords: Mapping[str, Any]) -> Array | None:
    prefix, rest = tuple(map(term_of, keywords.get("prefixItems", ()))), term_of(keywords.get("items"))
    least = keywords.get("minItems", 0)
    most = min(keywords.get("maxItems", UNBOUNDED), len(prefix) if rest is NOTHING else UNBOUNDED)
    counts, contains = (keywords.get("minContains", 1), keywords.get("maxContains", UNBOUNDED)), []
    if "contains" in keywords and counts != (0, UNBOUNDED):
        least = max(least, counts[0])
        contains.append((term_of(keywords["contains"]), *counts))
    is_set = keywords.get("uniqueItems", False)
    return Array(prefix, rest, least, most, is_set, tuple(contains)) if least <= most else None


class Extras(NamedTuple):
    """One schema's `patternProperties` and `additionalProperties`."""

    patterns: tuple[tuple[str, Term], ...]
    otherwise: Term


SEALED = Extras((), NOTHING)


class Object(NamedTuple):
    """The terms in `properties` are complete, so `extras` concern only other keys."""

    properties: Mapping[str, Term] = {}
    required: tuple[str, ...] = ()
    extras: tuple[Extras, ...] = ()
    names: Term = ANYTHING
    least: int = 0
    most: int = UNBOUNDED
    lists_keys: bool = False  # It may be sealed by default,
    is_map: bool = False  # unless it also speaks of other keys.

    @property
    def members(self) -> dict[str, Term]:
        """A copy of `properties`, with the keys that are only required too."""
        members = dict(self.properties)
        for key in self.required:
            if key not in members:
                members[key] = self.child(key)
        return members

    @property
    def keys(self) -> list[str]:
        return list(self.members)

    @property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for extras in self.extras for pattern, _ in extras.patterns))

    def child(self, key: str) -> Term:
        if (term := self.properties.get(key)) is not None:
            return term
        if not self.extras:
            return ANYTHING
        return self.extra([pattern for pattern in self.patterns if translated(pattern).matches(key)])

    def extra(self, matched: Container[str]) -> Term:
        """The term for an unlisted key in which just these patterns are found."""
        term = ANYTHING
        for extras in self.extras:
            parts = [part for pattern, part in extras.patterns if pattern in matched]
            for part in parts or [extras.otherwise]:
                term = both(term, part)
        return term

    def meet(self, other: "Object") -> "Object | None":
        least, most = max(self.least, other.least), min(self.most, other.most)
        required = union(self.required, other.required)
        properties = {**self.properties, **other.properties}
        shared = properties if self.extras or other.extras else self.properties.keys() & other.properties
        for key in shared:
            properties[key] = both(self.child(key), other.child(key))
        if max(least, len(required)) > most or any(properties.get(key) is NOTHING for key in required):
            return None
        extras, names = union(self.extras, other.extras), both(self.names, other.names)
        lists_keys, is_map = self.lists_keys or other.lists_keys, self.is_map or other.is_map
        return Object(properties, required, extras, names, least, most, lists_keys, is_map)


def object_domain(keywords: Mapping[str, Any]) -> Object:
    properties = {key: term_of(value) for key, value in keywords.get("properties", {}).items()}
    patterns = [(pattern, term_of(value)) for pattern, value in keywords.get("patternProperties", {}).items()]
    otherwise = term_of(keywords.get("additionalProperties"))
    for pattern, term in patterns:
        for key in filter(translated(pattern).matches, properties):
            properties[key] = both(properties[key], term)
    extras = (Extras(tuple(patterns), otherwise),) if patterns or otherwise else ()
    required, names = keywords.get("required", ()), term_of(keywords.get("propertyNames"))
    least, most = keywords.get("minProperties", 0), keywords.get("maxProperties", UNBOUNDED)
    is_map = not keywords.keys().isdisjoint(("additionalProperties", "patternProperties", "propertyNames"))
    return Object(properties, required, extras, names, least, most, bool(properties), is_map)


Domain = Constants | String | Number | Array | Object


def meet(first: Domain, second: Domain) -> Domain | None:
    """The values in both, or None if there are plainly none."""
    check_deadline()
    if isinstance(second, Constants) and not isinstance(first, Constants):
        first, second = second, first
    if isinstance(first, Constants):
        if isinstance(second, Array | Object):
            return None
        return Constants.of(filter(second.allows, first.values.values()))
    return first.meet(second) if type(first) is type(second) else None  # type: ignore[arg-type]


def union(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


class Terminal(NamedTuple):
    """A scalar domain in Lark."""

    text: str
    deferred: tuple[tuple[str, Any], ...] = ()  # The keywords that it leaves out, with their values if known.
    is_rule: bool = False  # It calls on the engine's own JSON compiler, which no terminal may.
