"""A term as a union of cases, one level deep: items and properties stay terms."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import Deferred
from bytegate_grammars.schema.document import Schema
from bytegate_grammars.schema.domains import (
    ANYTHING,
    NOTHING,
    SEALED,
    UNBOUNDED,
    Array,
    Constants,
    Domain,
    Extras,
    Number,
    Object,
    String,
    Term,
    Test,
    both,
    exact,
    meet,
    term_of,
    tested,
    translated,
    union,
)
from bytegate_grammars.schema.formats import LAX_INTEGER, SCALED_INTEGER

MOST_CASES = 64  # Combining unions multiplies them. Past this, a keyword is deferred.
_MOST_BRANCHES = limits.BRANCHES + 6  # Of unions in unions, with room for one branch to allow any type.
_MOST_KEY_PATTERNS = 64  # The terminal for each must rule out all the others.


class Case(NamedTuple):
    """The values of `domain` that satisfy none of the `excluded` terms and pass the `deferred` checks."""

    domain: Domain
    excluded: tuple[tuple[tuple[Term, ...], Deferred], ...] = ()
    deferred: tuple[Deferred, ...] = ()

    def deferring(self, *checks: Deferred) -> "Case":
        return Case(self.domain, self.excluded, union(self.deferred, checks))


_NULL, _BOOLEAN = Constants({None: None}), Constants({(bool, True): True, (bool, False): False})
_EVERY_TYPE = ("object", "array", "string", "number", "boolean", "null")
EVERYTHING = [Case(domain) for domain in (Object(), Array(), String(), Number(), _BOOLEAN, _NULL)]
_UNIONS = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const"}
_CONDITIONS = {"if", "not", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}
_OTHER_KEYS = {"additionalProperties", "patternProperties", "propertyNames"}
_NOT_OWN = _UNIONS | _CONDITIONS


class Expander:
    def __init__(self) -> None:
        self._known: dict[Schema | Test, list[Case]] = {}

    def expand(self, term: Term) -> list[Case]:
        cases = EVERYTHING
        for part in term:
            if (more := self._known.get(part)) is None:
                more = self._known[part] = self._test(part) if isinstance(part, Test) else self._schema(part)
            origin = part.origin if isinstance(part, Test) else Deferred(part.pointer, "allOf")
            cases = _combine(cases, more, origin)
        return cases

    def _test(self, test: Test) -> list[Case]:
        if not test.holds:
            return _excluding(EVERYTHING, (test.term,), test.origin)
        return [case._replace(domain=_as_test(case.domain, test.origin)) for case in self.expand(test.term)]

    def _schema(self, schema: Schema) -> list[Case]:
        keywords = schema.keywords
        if _NOT_OWN.isdisjoint(keywords):
            return _own_cases(schema)
        # Keys are written in the order in which the schema names them, conditions last.
        own_at = (
            "properties" if "properties" in keywords else next((k for k in keywords if k not in _NOT_OWN), "")
        )
        cases = EVERYTHING
        for keyword in sorted(keywords, key=_CONDITIONS.__contains__):
            origin = Deferred(schema.pointer, schema.as_written(keyword))
            if keyword == own_at:
                cases = _combine(cases, _own_cases(schema), origin)
            elif keyword in _NOT_OWN:
                for options in self._unions(schema, keyword, origin):
                    cases = _combine(cases, options, origin)
        return cases

    def _unions(self, schema: Schema, keyword: str, origin: Deferred) -> Iterator[list[Case]]:
        """The unions that one keyword asks a value to be in."""
        value = schema.keywords[keyword]
        match keyword:
            case "$ref":
                yield self.expand(term_of(value))
            case "allOf":
                yield from (self.expand(term_of(part)) for part in value)
            case "anyOf":
                yield [case for term in dict.fromkeys(map(term_of, value)) for case in self.expand(term)]
            case "oneOf":
                terms = tuple(map(term_of, value))
                branches = [self.expand(term) for term in terms]
                if not _are_distinct_constants(branches):
                    branches = [
                        _excluding(b, terms[:i] + terms[i + 1 :], origin) for i, b in enumerate(branches)
                    ]
                yield [case for cases in branches for case in cases]
            case "enum" | "const":
                yield _listed(value if keyword == "enum" else [value], schema.pointer)
            case "not":
                yield _excluding(EVERYTHING, (term_of(value),), origin)
            case "if" if schema.keywords.keys() & {"then", "else"}:
                then, otherwise = (self.expand(term_of(schema.keywords.get(key))) for key in ("then", "else"))
                holds = self.expand(tested(term_of(value), True, origin))
                named = _naming(
                    [key for case in holds if isinstance(case.domain, Object) for key in case.domain.keys]
                )
                fails = _excluding(_combine(otherwise, named, origin), (term_of(value),), origin)
                yield _combine(then, holds, origin) + fails
            case "dependentSchemas":
                for key, need in value.items():
                    present = _combine([Case(Object(required=(key,)))], self.expand(term_of(need)), origin)
                    yield [Case(Object({key: NOTHING})), *present, *EVERYTHING[1:]]
            case "unevaluatedProperties":
                unevaluated = Case(Object(is_map=term_of(value) is not NOTHING))
                yield [unevaluated.deferring(origin) if term_of(value) else unevaluated, *EVERYTHING[1:]]
            case "unevaluatedItems" if term_of(value):
                yield [
                    case.deferring(origin) if isinstance(case.domain, Array) else case for case in EVERYTHING
                ]


def _combine(first: list[Case], second: list[Case], origin: Deferred) -> list[Case]:
    if len(second) > _MOST_BRANCHES:
        return _without(first, origin)
    if first is EVERYTHING or second is EVERYTHING:
        return second if first is EVERYTHING else first
    cases = []
    for a in first:
        for b in second:
            if (domain := meet(a.domain, b.domain)) is not None:
                cases.append(Case(domain, union(a.excluded, b.excluded), union(a.deferred, b.deferred)))
        if len(cases) > max(MOST_CASES, len(first), len(second)):
            return _without(first, origin)
    return cases


def _without(cases: list[Case], origin: Deferred) -> list[Case]:
    """Defers a union. Which keys it needs is then not known, so no object may be sealed."""
    return [
        Case(
            domain._replace(is_map=True) if isinstance(domain, Object) else domain,
            excluded,
            union(deferred, (origin,)),
        )
        for domain, excluded, deferred in cases
    ]


def _are_distinct_constants(branches: list[list[Case]]) -> bool:
    """The usual long `oneOf`, which gives each constant a title."""
    domains = [case.domain for cases in branches for case in cases]
    values = [value for domain in domains if isinstance(domain, Constants) for value in domain.values]
    return all(isinstance(domain, Constants) for domain in domains) and len(set(values)) == len(values)


def _excluding(cases: list[Case], terms: tuple[Term, ...], origin: Deferred) -> list[Case]:
    return [Case(domain, (*excluded, (terms, origin)), deferred) for domain, excluded, deferred in cases]


def _naming(keys: list[str]) -> list[Case]:
    return [Case(Object(dict.fromkeys(keys, ANYTHING))), *EVERYTHING[1:]]


def _as_test(domain: Domain, origin: Deferred) -> Domain:
    def test(term: Term) -> Term:
        return tested(term, True, origin)

    if isinstance(domain, Array):
        return domain._replace(prefix=tuple(map(test, domain.prefix)), rest=test(domain.rest))
    if isinstance(domain, Object):
        properties = {key: test(term) for key, term in domain.properties.items()}
        return domain._replace(properties=properties, lists_keys=False)
    return domain


def _listed(values: list[Any], pointer: str) -> list[Case]:
    def only(value: Any) -> Term:
        return (Schema({"const": value}, pointer),)

    scalars = Constants.of(value for value in values if not isinstance(value, list | dict))
    domains: list[Domain] = [scalars] if scalars else []
    for value in values:
        if isinstance(value, list):
            domains.append(Array(tuple(map(only, value)), NOTHING, len(value), len(value)))
        elif isinstance(value, dict):
            domains.append(Object({key: only(item) for key, item in value.items()}, tuple(value), (SEALED,)))
    return [Case(domain) for domain in domains]


def _own_cases(schema: Schema) -> list[Case]:
    """What a schema says by itself, without the subschemas that apply to the same value."""
    keywords = schema.keywords
    types = keywords.get("type", _EVERY_TYPE)
    cases = []
    for name in types:
        domain: Domain | None = None
        if name == "string":
            domain = _string(keywords)
        elif name == "object":
            cases.append(_object(schema))
        elif name == "array":
            domain = _array(keywords)
        elif name == "number" or (name == "integer" and "number" not in types):
            domain = number_domain(keywords, name == "integer")
        elif name != "integer":
            domain = _BOOLEAN if name == "boolean" else _NULL
        if domain is not None:
            cases.append(Case(domain))
    return cases


def _string(keywords: dict[str, Any]) -> String | None:
    patterns = ((keywords["pattern"], True),) if "pattern" in keywords else ()
    formats = (keywords["format"],) if "format" in keywords else ()
    least, most = keywords.get("minLength", 0), keywords.get("maxLength", UNBOUNDED)
    return String(least, min(most, UNBOUNDED), patterns, formats) if least <= most else None


def number_domain(keywords: dict[str, Any], whole: bool) -> Number | None:
    low = max((keywords.get("minimum", -math.inf), 0), (keywords.get("exclusiveMinimum", -math.inf), 1))
    high = min((keywords.get("maximum", math.inf), 0), (keywords.get("exclusiveMaximum", math.inf), -1))
    step = exact(keywords["multipleOf"]) if "multipleOf" in keywords else None
    formats = (
        (own,)
        if (own := keywords.get("format")) and (own.is_number or own in (LAX_INTEGER, SCALED_INTEGER))
        else ()
    )
    return Number(low, high, whole or None, step, formats) if low <= high else None


def _array(keywords: dict[str, Any]) -> Array | None:
    prefix, rest = tuple(map(term_of, keywords.get("prefixItems", ()))), term_of(keywords.get("items"))
    least = keywords.get("minItems", 0)
    most = min(keywords.get("maxItems", UNBOUNDED), len(prefix) if rest is NOTHING else UNBOUNDED)
    contains = []
    if "contains" in keywords:
        counts = keywords.get("minContains", 1), min(keywords.get("maxContains", UNBOUNDED), UNBOUNDED)
        least = max(least, counts[0])
        if counts != (0, UNBOUNDED):
            contains.append((term_of(keywords["contains"]), *counts))
    return (
        Array(prefix, rest, least, most, keywords.get("uniqueItems", False), (*contains,))
        if least <= most
        else None
    )


def _object(schema: Schema) -> Case:
    keywords = schema.keywords
    properties = {key: term_of(value) for key, value in keywords.get("properties", {}).items()}
    patterns = tuple(
        (pattern, term_of(value)) for pattern, value in keywords.get("patternProperties", {}).items()
    )
    otherwise = term_of(keywords.get("additionalProperties"))
    deferred: tuple[Deferred, ...] = ()
    if len(patterns) > _MOST_KEY_PATTERNS or not all(
        translated(pattern).parts_exact for pattern, _ in patterns
    ):
        patterns, otherwise, deferred = (), ANYTHING, (Deferred(schema.pointer, "patternProperties"),)
    for pattern, term in patterns:
        for key in filter(translated(pattern).matches, properties):
            properties[key] = both(properties[key], term)
    domain = Object(
        properties,
        keywords.get("required", ()),
        (Extras(patterns, otherwise),) if patterns or otherwise else (),
        term_of(keywords.get("propertyNames")),
        keywords.get("minProperties", 0),
        min(keywords.get("maxProperties", UNBOUNDED), UNBOUNDED),
        lists_keys=bool(properties),
        is_map=not _OTHER_KEYS.isdisjoint(keywords),
    )
    return Case(domain, (), deferred)
