"""A form is a case cut down to what a grammar can say, with the rest deferred."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from bytegate_grammars.constraint import Deferred
from bytegate_grammars.json_text import spelled
from bytegate_grammars.quoting import literal
from bytegate_grammars.schema.expansion import Case
from bytegate_grammars.schema.numbers import write_number
from bytegate_grammars.schema.shapes import (
    CLOSED,
    UNBOUNDED,
    Array,
    Constants,
    Number,
    Object,
    Shape,
    String,
)
from bytegate_grammars.schema.solver import Solver
from bytegate_grammars.schema.strings import write_string
from bytegate_grammars.schema.terms import ANYTHING, NOTHING, Term, both, locate, tested
from bytegate_grammars.schema.validator import Validator

_SMALL_SET = 7  # The grammar for a set has a rule for each subset.
_MOST_COUNTING_RULES = 4_000
_MOST_LISTED = 1_000


@dataclass(slots=True)
class Form:
    shape: Shape
    deferred: tuple[Deferred, ...] = ()
    text: str = ""  # A scalar's Lark expression.
    children: tuple[Term, ...] = ()  # Every term that may stand directly inside.
    needs: tuple[Term, ...] = ()  # Those that must.
    extras: tuple[tuple[str, Term], ...] = ()  # An object's unlisted keys, as Lark expressions.
    hit: Term | None = None  # The item that an array must contain.
    members: tuple[Any, ...] = ()  # What a small set is drawn from.

    @property
    def is_bounded(self) -> bool:
        shape = self.shape
        if isinstance(shape, Number):
            return bool(shape.step) or math.isfinite(shape.low[0]) or math.isfinite(shape.high[0])
        if isinstance(shape, Constants):
            return False
        has_pattern = isinstance(shape, String) and bool(shape.patterns)
        return has_pattern or shape.least > 0 or shape.most < UNBOUNDED


def form_of(case: Case, term: Term, solver: Solver, validator: Validator) -> Form | None:
    """None if no value fits."""
    shape, _, deferred = case
    if isinstance(shape, String):
        if (string := write_string(shape)) is None:
            return None
        for keyword, value in string.deferred:
            deferred += (*locate(term, keyword, value),)
        return Form(shape, deferred, string.text)
    if isinstance(shape, Number):
        if (number := write_number(shape)) is None:
            return None
        return Form(
            shape, deferred if number.exact else (*deferred, *locate(term, "multipleOf")), number.text
        )
    if isinstance(shape, Constants):
        return Form(shape, deferred, " | ".join(map(write_constant, shape.values.values())))
    if isinstance(shape, Array):
        return _array(shape, deferred, term, solver)
    return _object(shape, deferred, term, solver, validator)


def write_constant(value: Any) -> str:
    if isinstance(value, str) and value.isidentifier():
        return f'"\\"{value}\\""'  # Most keys and options have nothing to escape.
    if isinstance(value, float) and value % 1 == 0 and abs(value) < 1e15:
        return f'"{int(value)}" | "{value}"'
    return literal(spelled(value))


def _array(shape: Array, deferred: tuple[Deferred, ...], term: Term, solver: Solver) -> Form | None:
    hit, members = None, None
    if shape.unique and shape.most > 1:
        members = None if shape.prefix else _list_values(solver.solve(shape.rest))
        if members is not None:
            shape = shape._replace(most=min(shape.most, len(members)))
            if shape.least > shape.most:
                return None
        if members is None or len(members) > _SMALL_SET:
            members, deferred = None, (*deferred, *locate(term, "uniqueItems"))
    for wanted, least, most in shape.contains:
        origins = locate(term, "contains")
        item = both(shape.rest, tested(wanted, True, origins[0]))
        if least > most or (least and not shape.prefix and solver.is_empty(item)):
            return None
        if hit is None and not shape.prefix and (least, most, shape.least, shape.most) == (1, UNBOUNDED) * 2:
            hit = item
        else:
            deferred += (*origins,)
    items = (*shape.prefix, shape.rest)
    hits = () if hit is None else (hit,)
    children, needs = items[: shape.most] + hits, items[: shape.least] + hits
    return Form(shape, deferred, children=children, needs=needs, hit=hit, members=tuple(members or ()))


def _list_values(cases: list[Case]) -> list[Any] | None:
    """All the values of these cases, if they are few enough to list."""
    values: list[Any] = []
    for shape, _, deferred in cases:
        if isinstance(shape, Constants) and not deferred:
            values += shape.values.values()
        elif (
            isinstance(shape, Number)
            and shape.whole
            and shape.high[0] - shape.low[0] < _MOST_LISTED
            and not deferred
        ):
            values += filter(shape.allows, range(math.floor(shape.low[0]), math.ceil(shape.high[0]) + 1))
        else:
            return None
    listed = Constants.of(values)
    return [*listed.values.values()] if listed else []


def _object(
    shape: Object, deferred: tuple[Deferred, ...], term: Term, solver: Solver, validator: Validator
) -> Form | None:
    properties = {key: shape.child(key) for key in shape.keys}
    extras: list[tuple[str, Term]] = []
    if CLOSED not in shape.extras:
        for case in solver.solve(shape.names) if shape.names else [Case(String())]:
            if isinstance(case.shape, Constants):
                keys = [key for key in case.shape.values.values() if isinstance(key, str)]
                properties |= {key: shape.child(key) for key in keys}
            elif isinstance(case.shape, String):
                banned = (*case.shape.banned, *properties)
                for names, child in _key_classes(shape, case.shape._replace(banned=banned)):
                    if key := write_string(names, is_key=True):
                        extras.append((key.text, child))
                        if key.deferred or case.deferred:
                            deferred += (
                                *locate(term, "propertyNames" if shape.names else "patternProperties"),
                            )
    if shape.names:
        properties |= {key: NOTHING for key in properties if not validator.satisfies(shape.names, key)}
    least, most = shape.least, shape.most
    if least <= len(shape.required):
        least = 0
    if not extras and most >= len(properties):
        most = UNBOUNDED
    if most < max(shape.least, len(shape.required)):
        return None
    if len(properties) * min(len(properties), most if most < UNBOUNDED else least) > _MOST_COUNTING_RULES:
        deferred += (*locate(term, "maxProperties" if most < UNBOUNDED else "minProperties"),)
        least, most = 0, UNBOUNDED
    shape = Object(properties, shape.required, shape.extras, shape.names, least, most)
    children = (*properties.values(), *(child for _, child in extras))
    needs = tuple(properties[key] for key in shape.required)
    return Form(shape, deferred, children=children, needs=needs, extras=tuple(extras))


def _key_classes(shape: Object, names: String) -> list[tuple[String, Term]]:
    """Unlisted keys, grouped by the patterns that are found in them."""
    patterns = shape.patterns
    if not patterns:
        return [(names, shape.extra(()) if shape.extras else ANYTHING)]
    # With many patterns there are too many groups, and keys that match several are left out.
    most_at_once = 3 if len(patterns) <= 3 else 2 if len(patterns) <= 5 else 1
    classes: list[tuple[String, Term]] = []
    for count in range(most_at_once + 1):
        for matched in combinations(patterns, count):
            child = shape.extra(matched)
            if child is NOTHING or (count > 1 and any(shape.extra([one]) == child for one in matched)):
                continue
            others = [
                p for p in patterns if p not in matched and (not count or shape.extra([*matched, p]) != child)
            ]
            found = String(patterns=(*((p, True) for p in matched), *((p, False) for p in others)))
            if keys := names.meet(found):
                classes.append((keys, child))
    return classes
