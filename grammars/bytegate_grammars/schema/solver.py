"""Taking one term's values out of another's: `not`, `oneOf` and `if` as plain unions, where they can be."""

from collections.abc import Iterator

from bytegate_grammars.constraint import Deferred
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
    both,
    depth,
    meet,
    tested,
)
from bytegate_grammars.schema.expansion import MOST_CASES, Case, Expander

_LOOK_DOWN = 4  # How many levels of items and properties are searched for a contradiction.
_MOST_NESTED_TESTS = 3
_MOST_PATTERNS = 8  # In one string.
_EFFORT = 60_000  # Roughly, in properties handled. Once it is spent, all that is left is deferred.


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
        if isinstance(domain, Object):
            return any(self.is_empty(domain.child(key)) for key in domain.required)
        if isinstance(domain, Array):
            return any(
                self.is_empty(domain.child(i)) for i in range(min(domain.least, len(domain.prefix) + 1))
            )
        return False

    def are_apart(self, first: Domain, second: Domain) -> bool:
        """True only if no value is in both."""
        self._effort -= 1
        if isinstance(first, Object) and isinstance(second, Object):
            keys = first.required + second.required
            return any(self.is_empty(both(first.child(key), second.child(key))) for key in keys)
        return (common := meet(first, second)) is None or self.has_none(common)

    def _exclude(self, cases: list[Case], terms: tuple[Term, ...], origin: Deferred) -> list[Case]:
        left = cases
        for term in terms:
            if self._effort < 0:
                return [case.deferring(origin) for case in cases]
            for unwanted in self.solve(term):
                try:
                    left = [
                        Case(domain, (), case.deferred)
                        for case in left
                        for domain in self._subtract(case.domain, unwanted, origin)
                    ]
                except _Inexact:
                    return [case.deferring(origin) for case in cases]
                if len(left) > MOST_CASES:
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
        if depth(other) >= _MOST_NESTED_TESTS:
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
    if other.step and (domain.step or (1 if domain.whole else other.step / 2)) % other.step:
        raise _Inexact
    (low, above), (high, below) = other.low, other.high
    if abs(low) != float("inf"):
        yield Number(high=(low, above - 1))
    if abs(high) != float("inf"):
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
    branches = objects if len(objects) <= MOST_CASES else []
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
    properties = {key: domain.child(key) for key in domain.keys}
    for branch in branches:
        # One value may satisfy several branches of a union, and then has the keys of each.
        if branch is not domain and not solver.are_apart(domain, branch):
            properties |= {key: branch.child(key) for key in branch.keys if key not in properties}
    if domain.least and domain.least > sum(not solver.is_empty(term) for term in properties.values()):
        return case
    if NOTHING in properties.values():
        properties = {key: term for key, term in properties.items() if term is not NOTHING}
    return Case(
        Object(properties, domain.required, (SEALED,), domain.names, domain.least, domain.most), *case[1:]
    )
