"""Taking one term's values out of another's: `not`, `oneOf` and `if` as plain unions, where they can be."""

from collections.abc import Iterator

from bytegate_grammars.constraint import Deferred
from bytegate_grammars.schema.expansion import MOST_CASES, Case, Expander
from bytegate_grammars.schema.shapes import (
    CLOSED,
    UNBOUNDED,
    Array,
    Constants,
    Number,
    Object,
    Shape,
    String,
    meet,
)
from bytegate_grammars.schema.terms import ANYTHING, NOTHING, Term, both, depth, tested

_LOOK_DOWN = 4  # How many levels of items and properties are searched for a contradiction.
_MOST_NESTED_TESTS = 3
_MOST_PATTERNS = 8  # In one string.
_EFFORT = 60_000  # Roughly, in properties handled. Once it is spent, all that is left is deferred.


class _Inexact(Exception):
    """The difference is no small union of shapes."""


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
            left = [] if self.has_none(case.shape) else [Case(case.shape, (), case.deferred)]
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
                self._empty[term] = all(self.has_none(case.shape) for case in self.solve(term))
            except _Circular:
                return False
            finally:
                self._looking -= 1
        return self._empty[term]

    def has_none(self, shape: Shape) -> bool:
        if isinstance(shape, Object):
            return any(self.is_empty(shape.child(key)) for key in shape.required)
        if isinstance(shape, Array):
            return any(self.is_empty(shape.child(i)) for i in range(min(shape.least, len(shape.prefix) + 1)))
        return False

    def are_apart(self, first: Shape, second: Shape) -> bool:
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
                        Case(shape, (), case.deferred)
                        for case in left
                        for shape in self._subtract(case.shape, unwanted, origin)
                    ]
                except _Inexact:
                    return [case.deferring(origin) for case in cases]
                if len(left) > MOST_CASES:
                    return [case.deferring(origin) for case in cases]
        return left

    def _subtract(self, shape: Shape, unwanted: Case, origin: Deferred) -> list[Shape]:
        other = unwanted.shape
        if self.are_apart(shape, other):
            return [shape]
        if unwanted.deferred or self._effort < 0:
            raise _Inexact
        ways: Iterator[Shape]
        match shape, other:
            case Constants(), Constants() | String() | Number():
                kept = Constants.of(value for value in shape.values.values() if not other.allows(value))
                return [kept] if kept else []
            case String(), Constants():
                ways = iter([String(banned=tuple(filter(shape.allows, other.values.values())))])
            case Number(), Constants():
                ways = _between(sorted(filter(shape.allows, other.values.values())))
            case String(), String():
                ways = _string_faults(shape, other)
            case Number(), Number():
                ways = _number_faults(shape, other)
            case Array(), Array():
                ways = self._array_faults(shape, other, origin)
            case Object(), Object():
                ways = self._object_faults(shape, other, origin)
        found = []
        for way in ways:
            self._effort -= 1 + (len(shape.properties) // 4 if isinstance(shape, Object) else 0)
            if (part := meet(shape, way)) is not None and not self.has_none(part):
                if part == shape:
                    return [shape]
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

    def _array_faults(self, shape: Array, other: Array, origin: Deferred) -> Iterator[Shape]:
        """Each way in which an array can fail to be `other`."""
        yield from _count_faults(Array(), other)
        if other.unique and not shape.unique and shape.most > 1:
            raise _Inexact
        places = max(len(shape.prefix), len(other.prefix))
        for i in range(places):
            if (failing := self._failing(shape.child(i), other.child(i), origin)) is not NOTHING:
                yield Array((*[ANYTHING] * i, failing), least=i + 1)
        more = min(shape.most, other.most) > places
        if more and (failing := self._failing(shape.rest, other.rest, origin)) is not NOTHING:
            if other.prefix:
                raise _Inexact
            yield Array(least=1, contains=((failing, 1, UNBOUNDED),))
        for term, least, most in other.contains:
            if (least, most) != (1, UNBOUNDED):
                raise _Inexact
            yield Array(rest=self._failing(ANYTHING, term, origin))

    def _object_faults(self, shape: Object, other: Object, origin: Deferred) -> Iterator[Shape]:
        yield from _count_faults(Object(), other)
        has_extras = CLOSED not in shape.extras
        if not set(other.names) <= set(shape.names):
            raise _Inexact
        for extras in other.extras:
            if has_extras and extras not in shape.extras:
                widest = ANYTHING if shape.patterns else shape.extra(())
                for term in (extras.otherwise, *(term for _, term in extras.patterns)):
                    if self._failing(widest, term, origin) is not NOTHING:
                        raise _Inexact
        present: list[str] = []  # Ways that do not overlap stay fewer when more is subtracted.
        for key in other.required:
            if key not in shape.required:
                yield Object({key: NOTHING}, tuple(present))
                present.append(key)
        for key in dict.fromkeys([*shape.keys, *other.properties]):
            if (failing := self._failing(shape.child(key), other.child(key), origin)) is not NOTHING:
                yield Object({key: failing}, tuple(dict.fromkeys([*present, key])))


def _count_faults(free: String | Array | Object, other: String | Array | Object) -> Iterator[Shape]:
    if other.least:
        yield free._replace(most=other.least - 1)
    if other.most < UNBOUNDED:
        yield free._replace(least=other.most + 1)


def _string_faults(shape: String, other: String) -> Iterator[Shape]:
    if not set(other.formats) <= set(shape.formats):
        raise _Inexact  # Our patterns for formats leave out some valid strings.
    if other.patterns and len(shape.patterns) >= _MOST_PATTERNS:
        raise _Inexact
    yield from _count_faults(String(), other)
    yield from (String(patterns=((pattern, not wanted),)) for pattern, wanted in other.patterns)
    if banned := Constants.of(other.banned):
        yield banned


def _number_faults(shape: Number, other: Number) -> Iterator[Shape]:
    if other.step and (shape.step or (1 if shape.whole else other.step / 2)) % other.step:
        raise _Inexact
    (low, above), (high, below) = other.low, other.high
    if abs(low) != float("inf"):
        yield Number(high=(low, above - 1))
    if abs(high) != float("inf"):
        yield Number(low=(high, below + 1))
    if other.whole is not None:
        yield Number(whole=not other.whole)


def _between(numbers: list[float]) -> Iterator[Shape]:
    low = Number().low
    for number in numbers:
        yield Number(low, (number, -1))
        low = (number, 1)
    yield Number(low)
