"""A term is solved here into a union of cases, one level deep: items and properties stay terms.

`Expander` multiplies out `allOf`, `anyOf` and the like. `Solver` then subtracts what `not`, `oneOf` and `if`
exclude. Where either would take too many cases, the keyword becomes a deferred check.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import Deferred
from bytegate_grammars.schema import domains
from bytegate_grammars.schema.document import Schema
from bytegate_grammars.schema.domains import (
    ANYTHING,
    NOTHING,
    SEALED,
    UNBOUNDED,
    Array,
    Constants,
    Domain,
    Number,
    Object,
    String,
    Term,
    Test,
    both,
    meet,
    term_of,
    tested,
    union,
)

_MOST_CASES = 64  # Combining unions multiplies them. Past this, a keyword is deferred.
_MOST_BRANCHES = limits.BRANCHES + 6  # Of unions in unions, with room for one branch to allow any type.
_MOST_KEY_PATTERNS = 64  # The terminal for each must rule out all the others.
_LOOK_DOWN = 4  # How many levels of items and properties are searched for a contradiction.
_MOST_NESTED_TESTS = 3  # A recursive schema would nest them without end.
_MOST_PATTERNS = 8  # In one string. Each that is subtracted may double the cases.
_EFFORT = 60_000  # Roughly, in properties handled. Once it is spent, all that is left is deferred.


class Case(NamedTuple):
    """The values of `domain` that satisfy none of the `excluded` terms and pass the `deferred` checks."""

    domain: Domain
    excluded: tuple[tuple[tuple[Term, ...], Deferred], ...] = ()
    deferred: tuple[Deferred, ...] = ()

    def deferring(self, *checks: Deferred) -> "Case":
        return Case(self.domain, self.excluded, union(self.deferred, checks))


_WORDS = {"boolean": Constants({(bool, True): True, (bool, False): False}), "null": Constants({None: None})}
_EVERY_TYPE = ("object", "array", "string", "number", "boolean", "null")
_EVERYTHING = [Case(Object()), Case(Array()), Case(String()), Case(Number()), *map(Case, _WORDS.values())]
_NO_OBJECTS = _EVERYTHING[1:]
_CONDITIONS = {"if", "not", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}
_NOT_OWN = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const", *_CONDITIONS}


class Expander:
    def __init__(self) -> None:
        self._known: dict[Schema | Test, list[Case]] = {}

    def expand(self, term: Term) -> list[Case]:
        cases = _EVERYTHING
        for part in term:
            if (more := self._known.get(part)) is None:
                more = self._known[part] = self._test(part) if isinstance(part, Test) else self._schema(part)
            cases = _combine(cases, more, domains.origin_of(part, "allOf"))
        return cases

    def _test(self, test: Test) -> list[Case]:
        if not test.holds:
            return _excluding(_EVERYTHING, (test.term,), test.origin)
        return [case._replace(domain=_as_test(case.domain, test.origin)) for case in self.expand(test.term)]

    def _schema(self, schema: Schema) -> list[Case]:
        keywords = schema.keywords
        if _NOT_OWN.isdisjoint(keywords):
            return _own_cases(schema)
        # Keys are written in the order in which the schema names them, conditions last.
        first_own = next((keyword for keyword in keywords if keyword not in _NOT_OWN), "")
        own_at = "properties" if "properties" in keywords else first_own
        cases = _EVERYTHING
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
                    for i, cases in enumerate(branches):
                        branches[i] = _excluding(cases, terms[:i] + terms[i + 1 :], origin)
                yield [case for cases in branches for case in cases]
            case "enum" | "const":
                yield _listed(value if keyword == "enum" else [value], schema.pointer)
            case "not":
                yield _excluding(_EVERYTHING, (term_of(value),), origin)
            case "if" if schema.keywords.keys() & {"then", "else"}:
                then, otherwise = (self.expand(term_of(schema.keywords.get(key))) for key in ("then", "else"))
                holds = self.expand(tested(term_of(value), True, origin))
                keys = [key for case in holds if isinstance(case.domain, Object) for key in case.domain.keys]
                named = [Case(Object(dict.fromkeys(keys, ANYTHING))), *_NO_OBJECTS]
                fails = _excluding(_combine(otherwise, named, origin), (term_of(value),), origin)
                yield _combine(then, holds, origin) + fails
            case "dependentSchemas":
                for key, need in value.items():
                    present = _combine([Case(Object(required=(key,)))], self.expand(term_of(need)), origin)
                    yield [Case(Object({key: NOTHING})), *present, *_NO_OBJECTS]
            case "unevaluatedProperties":
                unevaluated = Case(Object(is_map=term_of(value) is not NOTHING))
                yield [unevaluated.deferring(origin) if term_of(value) else unevaluated, *_NO_OBJECTS]
            case "unevaluatedItems" if term_of(value):
                objects, arrays, *scalars = _EVERYTHING
                yield [objects, arrays.deferring(origin), *scalars]


def _combine(first: list[Case], second: list[Case], origin: Deferred) -> list[Case]:
    """The values that are in both unions. If that takes too many cases, the second is deferred."""
    if len(second) > _MOST_BRANCHES:
        return _without(first, origin)
    if first is _EVERYTHING or second is _EVERYTHING:
        return second if first is _EVERYTHING else first
    cases = []
    for a in first:
        for b in second:
            if (domain := meet(a.domain, b.domain)) is not None:
                cases.append(Case(domain, union(a.excluded, b.excluded), union(a.deferred, b.deferred)))
        if len(cases) > max(_MOST_CASES, len(first), len(second)):
            return _without(first, origin)
    return cases


def _without(cases: list[Case], origin: Deferred) -> list[Case]:
    """Defers a union. Which keys it needs is then not known, so no object may be sealed."""
    deferred = []
    for domain, excluded, checks in cases:
        opened = domain._replace(is_map=True) if isinstance(domain, Object) else domain
        deferred.append(Case(opened, excluded, checks).deferring(origin))
    return deferred


def _are_distinct_constants(branches: list[list[Case]]) -> bool:
    """Whether this is the usual long `oneOf`, which only gives each constant a title."""
    found = [case.domain for cases in branches for case in cases]
    values = [value for domain in found if isinstance(domain, Constants) for value in domain.values]
    return all(isinstance(domain, Constants) for domain in found) and len(set(values)) == len(values)


def _excluding(cases: list[Case], terms: tuple[Term, ...], origin: Deferred) -> list[Case]:
    return [Case(domain, (*excluded, (terms, origin)), deferred) for domain, excluded, deferred in cases]


def _as_test(domain: Domain, origin: Deferred) -> Domain:
    """The same values, with no say in sealing, at any depth."""

    def test(term: Term) -> Term:
        return tested(term, True, origin)

    if isinstance(domain, Array):
        return domain._replace(prefix=tuple(map(test, domain.prefix)), rest=test(domain.rest))
    if isinstance(domain, Object):
        properties = {key: test(term) for key, term in domain.properties.items()}
        return domain._replace(properties=properties, lists_keys=False)
    return domain


def _listed(values: list[Any], pointer: str) -> list[Case]:
    """The cases of an `enum`."""

    def only(value: Any) -> Term:
        return (Schema({"const": value}, pointer),)

    scalars = Constants.of(value for value in values if not isinstance(value, list | dict))
    found: list[Domain] = [scalars] if scalars else []
    for value in values:
        if isinstance(value, list):
            found.append(Array(tuple(map(only, value)), NOTHING, len(value), len(value)))
        elif isinstance(value, dict):
            found.append(Object({key: only(item) for key, item in value.items()}, tuple(value), (SEALED,)))
    return [Case(domain) for domain in found]


def _own_cases(schema: Schema) -> list[Case]:
    """What a schema says by itself, without the subschemas that apply to the same value."""
    keywords, cases = schema.keywords, []
    types = keywords.get("type", _EVERY_TYPE)
    for name in types:
        domain: Domain | None = _WORDS.get(name)
        if name == "object":
            cases.append(_object_case(schema))
        elif name == "array":
            domain = domains.array_domain(keywords)
        elif name == "string":
            domain = domains.string_domain(keywords)
        elif name == "number" or (name == "integer" and "number" not in types):
            domain = domains.number_domain(keywords, whole=name == "integer")
        if domain is not None:
            cases.append(Case(domain))
    return cases


def _object_case(schema: Schema) -> Case:
    patterns = schema.keywords.get("patternProperties", ())
    if len(patterns) <= _MOST_KEY_PATTERNS and all(domains.translated(each).parts_exact for each in patterns):
        return Case(domains.object_domain(schema.keywords))
    wider = domains.object_domain(schema.keywords | {"patternProperties": {}, "additionalProperties": None})
    return Case(wider, (), (Deferred(schema.pointer, "patternProperties"),))


class _Inexact(Exception):
    """The difference is no small union of domains."""


class _Circular(Exception):
    """The answer depends on the term that is being solved."""


class Solver:
    def __init__(self) -> None:
        self.expand = Expander().expand
        self._solved: dict[Term, list[Case]] = {}
        self._solving: set[Term] = set()
        self._empty: dict[Term, bool] = {}
        self._looking = 0
        self._effort = _EFFORT

    def solve(self, term: Term) -> list[Case]:
        """The cases of `term`, with nothing left `excluded`."""
        if (cases := self._solved.get(term)) is None:
            if term in self._solving:
                raise _Circular
            self._solving.add(term)
            try:
                cases = self._solved[term] = self.settle(self.expand(term))
            finally:
                self._solving.remove(term)
        return cases

    def settle(self, cases: list[Case]) -> list[Case]:
        settled = []
        for case in cases:
            if not case.excluded:
                settled.append(case)
                continue
            left = [] if self.has_none(case.domain) else [Case(case.domain, (), case.deferred)]
            for terms, origin in case.excluded:
                left = self._exclude(left, terms, origin)
            settled += left
        return settled

    def is_empty(self, term: Term) -> bool:
        """True only if no value satisfies `term`. False may mean that we cannot tell."""
        if term is NOTHING or not term:
            return bool(term)
        if term not in self._empty:
            if self._looking >= _LOOK_DOWN:
                return False
            self._looking += 1
            try:
                self._empty[term] = all(self.has_none(case.domain) for case in self.solve(term))
            except _Circular:
                return False
            finally:
                self._looking -= 1
        return self._empty[term]

    def has_none(self, domain: Domain) -> bool:
        """True only if `domain` needs an item or a property that no value satisfies."""
        if isinstance(domain, Object):
            return any(self.is_empty(domain.child(key)) for key in domain.required)
        if isinstance(domain, Array):
            return any(map(self.is_empty, (*domain.prefix, domain.rest)[: domain.least]))
        return False

    def are_apart(self, first: Domain, second: Domain) -> bool:
        """True only if no value is in both."""
        self._effort -= 1
        if isinstance(first, Object) and isinstance(second, Object):
            keys = first.required + second.required
            return any(self.is_empty(both(first.child(key), second.child(key))) for key in keys)
        return (common := meet(first, second)) is None or self.has_none(common)

    def _exclude(self, cases: list[Case], terms: tuple[Term, ...], origin: Deferred) -> list[Case]:
        """`cases` without the values of `terms`, or else with `origin` deferred."""
        left = cases
        try:
            for term in terms:
                if self._effort < 0:
                    raise _Inexact
                for unwanted in self.solve(term):
                    left = [
                        Case(domain, (), case.deferred)
                        for case in left
                        for domain in self._subtract(case.domain, unwanted, origin)
                    ]
                    if len(left) > _MOST_CASES:
                        raise _Inexact
        except _Inexact:
            return [case.deferring(origin) for case in cases]
        return left

    def _subtract(self, domain: Domain, unwanted: Case, origin: Deferred) -> list[Domain]:
        other = unwanted.domain
        if self.are_apart(domain, other):
            return [domain]
        if unwanted.deferred or self._effort < 0:
            raise _Inexact
        ways: Iterator[Domain]
        match domain, other:
            case Constants(), Constants() | String() | Number():
                kept = Constants.of(value for value in domain.values.values() if not other.allows(value))
                return [kept] if kept else []
            case String(), Constants():
                ways = iter([String(banned=tuple(filter(domain.allows, other.values.values())))])
            case Number(), Constants():
                ways = _between(sorted(filter(domain.allows, other.values.values())))
            case String(), String():
                ways = _string_faults(domain, other)
            case Number(), Number():
                ways = _number_faults(domain, other)
            case Array(), Array():
                ways = self._array_faults(domain, other, origin)
            case Object(), Object():
                ways = self._object_faults(domain, other, origin)
        found = []
        for way in ways:
            self._effort -= 1 + (len(domain.properties) // 4 if isinstance(domain, Object) else 0)
            if (part := meet(domain, way)) is not None and not self.has_none(part):
                if part == domain:
                    return [domain]
                found.append(part)
        return found

    def _failing(self, term: Term, other: Term, origin: Deferred) -> Term:
        """The term that fails `other`, or NOTHING if no value of `term` does."""
        if all(part in term for part in other):
            return NOTHING
        if domains.depth(other) >= _MOST_NESTED_TESTS:
            raise _Inexact
        failing = tested(other, False, origin)
        return NOTHING if self.is_empty(both(term, failing)) else failing

    def _array_faults(self, domain: Array, other: Array, origin: Deferred) -> Iterator[Domain]:
        """Each way in which an array can fail to be `other`."""
        yield from _count_faults(Array(), other)
        if other.unique and not domain.unique and domain.most > 1:
            raise _Inexact
        places = max(len(domain.prefix), len(other.prefix))
        for i in range(places):
            if (failing := self._failing(domain.child(i), other.child(i), origin)) is not NOTHING:
                yield Array((*[ANYTHING] * i, failing), least=i + 1)
        more = min(domain.most, other.most) > places
        if more and (failing := self._failing(domain.rest, other.rest, origin)) is not NOTHING:
            if other.prefix:
                raise _Inexact
            yield Array(least=1, contains=((failing, 1, UNBOUNDED),))
        for term, least, most in other.contains:
            if (least, most) != (1, UNBOUNDED):
                raise _Inexact
            yield Array(rest=self._failing(ANYTHING, term, origin))

    def _object_faults(self, domain: Object, other: Object, origin: Deferred) -> Iterator[Domain]:
        yield from _count_faults(Object(), other)
        has_extras = SEALED not in domain.extras
        if not set(other.names) <= set(domain.names):
            raise _Inexact
        for extras in other.extras:
            if has_extras and extras not in domain.extras:
                widest = ANYTHING if domain.patterns else domain.extra(())
                for term in (extras.otherwise, *(term for _, term in extras.patterns)):
                    if self._failing(widest, term, origin) is not NOTHING:
                        raise _Inexact
        present: list[str] = []  # Ways that do not overlap stay fewer when more is subtracted.
        for key in other.required:
            if key not in domain.required:
                yield Object({key: NOTHING}, tuple(present))
                present.append(key)
        for key in dict.fromkeys([*domain.keys, *other.properties]):
            if (failing := self._failing(domain.child(key), other.child(key), origin)) is not NOTHING:
                yield Object({key: failing}, tuple(dict.fromkeys([*present, key])))


def _count_faults(free: String | Array | Object, other: String | Array | Object) -> Iterator[Domain]:
    if other.least:
        yield free._replace(most=other.least - 1)
    if other.most < UNBOUNDED:
        yield free._replace(least=other.most + 1)


def _string_faults(domain: String, other: String) -> Iterator[Domain]:
    if not set(other.formats) <= set(domain.formats):
        raise _Inexact  # Our patterns for formats leave out some valid strings.
    if other.patterns and len(domain.patterns) >= _MOST_PATTERNS:
        raise _Inexact
    yield from _count_faults(String(), other)
    yield from (String(patterns=((pattern, not wanted),)) for pattern, wanted in other.patterns)
    if banned := Constants.of(other.banned):
        yield banned


def _number_faults(domain: Number, other: Number) -> Iterator[Domain]:
    own_step = domain.step or (1 if domain.whole else None)
    if other.step and (own_step is None or own_step % other.step):
        raise _Inexact
    (low, above), (high, below) = other.low, other.high
    if abs(low) != math.inf:
        yield Number(high=(low, above - 1))
    if abs(high) != math.inf:
        yield Number(low=(high, below + 1))
    if other.whole is not None:
        yield Number(whole=not other.whole)


def _between(numbers: list[float]) -> Iterator[Domain]:
    low = Number().low
    for number in numbers:
        yield Number(low, (number, -1))
        low = (number, 1)
    yield Number(low)


def solve_sealed(solver: Solver, term: Term) -> list[Case]:
    """The cases of `term`, with no keys but those listed, unless that would leave no object.

    A model is not to invent keys where a schema lists its own and says nothing of others.
    """
    cases = solver.expand(term)
    objects = [case.domain for case in cases if isinstance(case.domain, Object)]
    if not objects:
        return solver.solve(term)
    branches = objects if len(objects) <= _MOST_CASES else []
    sealed = solver.settle([_sealed(solver, case, branches) for case in cases])
    if any(isinstance(case.domain, Object) for case in sealed):
        return sealed
    return [_sealed(solver, case, []) for case in solver.solve(term)]


def _sealed(solver: Solver, case: Case, branches: list[Object]) -> Case:
    domain = case.domain
    if not isinstance(domain, Object) or not domain.lists_keys or domain.is_map:
        return case
    if any(check.keyword in ("not", "if") for check in case.deferred):
        return case  # The check may need a key that nothing lists.
    properties = domain.members
    for branch in branches:
        # One value may satisfy several branches of a union, and then has the keys of each.
        if branch is not domain and not solver.are_apart(domain, branch):
            properties |= {key: term for key, term in branch.members.items() if key not in properties}
    if domain.least and domain.least > sum(not solver.is_empty(term) for term in properties.values()):
        return case
    if NOTHING in properties.values():
        properties = {key: term for key, term in properties.items() if term is not NOTHING}
    sealed = Object(properties, domain.required, (SEALED,), domain.names, domain.least, domain.most)
    return Case(sealed, case.excluded, case.deferred)
