"""A plan lists, for every place where a value can stand, the forms that it may take there.

A *form* is a case cut down to what a grammar can say, with the rest deferred.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import combinations
from json.encoder import encode_basestring, encode_basestring_ascii
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.constraint import Deferred
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import literal, printable
from bytegate_grammars.guards import check_deadline
from bytegate_grammars.json_text import Path, dump_json, pointer_to
from bytegate_grammars.lark_writer import Shuffle
from bytegate_grammars.schema.document import Schema, reached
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
    is_plain,
    locate,
    origin_of,
    term_of,
    tested,
)
from bytegate_grammars.schema.intake import refuse
from bytegate_grammars.schema.numbers import write_number
from bytegate_grammars.schema.solver import Case, Solver, solve_sealed
from bytegate_grammars.schema.strings import after_any_text, may_start_anyhow, write_string
from bytegate_grammars.schema.validator import Validator

_SMALL_SET = 7  # The grammar for a set has a rule for each subset.
_MOST_COUNTING_RULES = 4_000  # For one object. The engine has room for 65,000 in all.
_MOST_LISTED = 1_000  # Integers in a range. More would not make a set's length run out.
_MOST_PARTS = 100_000  # Forms and their children: more than the engine could compile.
_PLAIN_SCALARS: dict[Term, list["Form"]] = {}  # A bare "type": "string" and the like, shared by all plans.


@dataclass(slots=True)
class Form:
    domain: Domain
    deferred: tuple[Deferred, ...] = ()
    text: str = ""  # A scalar's Lark expression.
    children: tuple[Term, ...] = ()  # Every term that may stand directly inside.
    needs: tuple[Term, ...] = ()  # Those that must.
    extras: tuple[tuple[str, Term], ...] = ()  # An object's unlisted keys, as Lark expressions.
    names: tuple[String, ...] = ()  # What those keys are drawn from.
    hit: Term | None = None  # The item that an array must contain.
    members: tuple[Any, ...] = ()  # What a small set is drawn from.
    shuffle: Shuffle | None = None  # For an object whose keys do not all keep their places.
    keys: "Form | None" = None  # All of its keys, if the grammar lets one repeat.

    @property
    def is_set(self) -> bool:
        return isinstance(self.domain, Array) and self.domain.unique

    @property
    def is_decimal(self) -> bool:
        """Whether it is one of a pair, a string and a number, that have the same digits and mean the same."""
        formats = self.domain.formats if isinstance(self.domain, String | Number) else ()
        return any(each.is_number for each in formats)

    @property
    def is_bounded(self) -> bool:
        domain = self.domain
        if isinstance(domain, Number):
            return bool(domain.step) or math.isfinite(domain.low[0]) or math.isfinite(domain.high[0])
        if isinstance(domain, Constants):
            return False
        if isinstance(domain, String) and (
            domain.patterns or any(each.is_bounded for each in domain.formats)
        ):
            return True
        return domain.least > 0 or domain.most < UNBOUNDED


def _form_of(case: Case, term: Term, solver: Solver, plan: "Plan") -> Form | None:
    """What a grammar can say of one case of `term`. None if no value fits."""
    check_deadline()
    domain, _, deferred = case
    if isinstance(domain, String | Number):
        if not (terminal := write_string(domain) if isinstance(domain, String) else write_number(domain)):
            return None
        for keyword, value in terminal.deferred:
            deferred += locate(term, keyword, value)
        return Form(domain, deferred, terminal.text)
    if isinstance(domain, Constants):
        return Form(domain, deferred, " | ".join(map(write_constant, domain.values.values())))
    if isinstance(domain, Array):
        return _array(domain, deferred, term, solver)
    return _object(domain, deferred, term, solver, plan)


def write_text(text: str) -> str:
    """Lark for a string in JSON, with its quotes."""
    return literal(encode_basestring(text))


def write_constant(value: Any) -> str:
    """Lark for each usual spelling of a scalar."""
    if isinstance(value, str):
        plain = write_text(value)
        return plain if value.isascii() else f"{plain} | {literal(encode_basestring_ascii(value))}"
    texts = [dump_json(value)]
    if isinstance(value, float) and 1e-20 < abs(value) < 1e15:
        texts.append(f"{Decimal(repr(value)):f}")
    if isinstance(value, float) and value % 1 == 0 and abs(value) < 1e15:
        texts.append(str(int(value)))
    return " | ".join(map(literal, dict.fromkeys(texts)))


def _array(domain: Array, deferred: tuple[Deferred, ...], term: Term, solver: Solver) -> Form | None:
    hit, members = None, None
    if domain.unique and domain.most > 1:
        members = None if domain.prefix else _list_values(solver.solve(domain.rest))
        if members is not None:
            domain = domain._replace(most=min(domain.most, len(members)))
            if domain.least > domain.most:
                return None
        if members is None or len(members) > _SMALL_SET:
            members, deferred = None, (*deferred, *locate(term, "uniqueItems"))
    for wanted, least, most in domain.contains:
        origins = locate(term, "contains")
        item = both(domain.rest, tested(wanted, True, origins[0]))
        if least > most or (least and not domain.prefix and solver.is_empty(item)):
            return None
        is_uncounted = (least, most) == (domain.least, domain.most) == (1, UNBOUNDED)
        if hit is None and is_uncounted and not domain.prefix:
            hit = item
        else:
            deferred += origins
    items = (*domain.prefix, domain.rest)
    hits = () if hit is None else (hit,)
    children, needs = items[: domain.most] + hits, items[: domain.least] + hits
    return Form(domain, deferred, children=children, needs=needs, hit=hit, members=tuple(members or ()))


def _list_values(cases: list[Case]) -> list[Any] | None:
    """All the values of these cases, if they are few enough to list."""
    values: list[Any] = []
    for domain, _, deferred in cases:
        if deferred:
            return None
        if isinstance(domain, Constants):
            values += domain.values.values()
        elif isinstance(domain, Number) and domain.whole and domain.high[0] - domain.low[0] < _MOST_LISTED:
            values += filter(domain.allows, range(math.floor(domain.low[0]), math.ceil(domain.high[0]) + 1))
        else:
            return None
    listed = Constants.of(values)
    return [*listed.values.values()] if listed else []


def _object(
    domain: Object, deferred: tuple[Deferred, ...], term: Term, solver: Solver, plan: "Plan"
) -> Form | None:
    properties = domain.members
    extras: list[tuple[str, Term]] = []
    kinds: list[String] = []
    if SEALED not in domain.extras:
        for case in solver.solve(domain.names) if domain.names else [Case(String())]:
            if isinstance(case.domain, Constants):
                keys = [key for key in case.domain.values.values() if isinstance(key, str)]
                properties |= {key: domain.child(key) for key in keys}
            elif isinstance(case.domain, String):
                banned = (*case.domain.banned, *properties)
                for names, child in _key_classes(domain, case.domain._replace(banned=banned)):
                    if key := write_string(names):
                        extras.append((key.text, child))
                        kinds.append(names)
                        if may_start_anyhow(names):
                            extras.append((after_any_text(key.text), child))
                        if key.deferred or case.deferred:
                            keyword = "propertyNames" if domain.names else "patternProperties"
                            deferred += locate(term, keyword)
    if domain.names:
        properties |= {key: NOTHING for key in properties if not plan.validator.satisfies(domain.names, key)}
    least, most = domain.least, domain.most
    if least <= len(domain.required):
        least = 0
    if not extras and most >= len(properties):
        most = UNBOUNDED
    if most < max(domain.least, len(domain.required)):
        return None
    shuffle = _shuffle(properties, domain.required, bool(extras), least, most, plan.any_order)
    counting = len(properties) * min(len(properties), most if most < UNBOUNDED else least)
    if not shuffle and counting > _MOST_COUNTING_RULES:
        deferred += locate(term, "maxProperties" if most < UNBOUNDED else "minProperties")
        least, most = 0, UNBOUNDED
    repeatable = None
    if shuffle and shuffle.may_repeat(len(properties)):
        deferred += locate(term, "properties")
        listed = Constants.of(key for key, child in properties.items() if child is not NOTHING)
        repeatable = Form(listed) if listed and not extras else None
    domain = Object(properties, domain.required, domain.extras, domain.names, least, most)
    children = (*properties.values(), *(child for _, child in extras))
    needs = tuple(properties[key] for key in domain.required)
    return Form(
        domain, deferred, "", children, needs, tuple(extras), tuple(kinds), shuffle=shuffle, keys=repeatable
    )


def _shuffle(
    keys: Collection[str],
    required: Collection[str],
    is_open: bool,
    least: int,
    most: int,
    any_order: bool | None,
) -> Shuffle | None:
    """How an object's keys may be ordered. None if each keeps its place."""
    not_last = list(keys) if is_open else list(keys)[:-1]
    if any_order is False or not not_last or not most:
        return None
    if any_order is None and set(required).issuperset(not_last):
        return None  # No key can be passed over.
    room = most - len(required) if most < limits.LENGTH else None  # No output is that long.
    return Shuffle(len(required), not any_order, max(least - len(required), 0), room)


def _key_classes(domain: Object, names: String) -> list[tuple[String, Term]]:
    """Unlisted keys, grouped by the patterns that are found in them."""
    patterns = domain.patterns
    if not patterns:
        return [(names, domain.extra(()) if domain.extras else ANYTHING)]
    # With many patterns there are too many groups, and keys that match several are left out.
    most_at_once = {1: 1, 2: 2, 3: 3, 4: 2, 5: 2}.get(len(patterns), 1)
    classes: list[tuple[String, Term]] = []
    for count in range(most_at_once + 1):
        for matched in combinations(patterns, count):
            child = domain.extra(matched)
            if child is NOTHING or (count > 1 and any(domain.extra([one]) == child for one in matched)):
                continue
            others = [each for each in patterns if each not in matched]
            if matched:  # One that would change nothing may be found or not.
                others = [each for each in others if domain.extra([*matched, each]) != child]
            found = String(patterns=(*((p, True) for p in matched), *((p, False) for p in others)))
            if keys := names.meet(found):
                classes.append((keys, child))
    return classes


class Plan:
    """Holds only forms that some finite value has. Raises `ConstraintError` if the root has none."""

    def __init__(self, schema: Schema, extra_keys: bool, any_order: bool | None) -> None:
        self.root, self.any_order = term_of(schema), any_order
        self.validator = Validator()
        try:
            found = self._explore(extra_keys)
            self.forms = _finite(found)
            if self.root not in self.forms and not extra_keys:
                # Sealing sees a few levels down, and can miss that a key it counts on is endless.
                self.forms = _finite(found := self._explore(extra_keys=True))
        except RecursionError:
            refuse(schema.pointer, "$ref", "allOf, anyOf and $ref nest too deeply", "flatten the schema")
        if self.root not in self.forms:
            problems = _contradictions(schema, found, self.forms)
            raise ConstraintError("No value satisfies the schema.", problems)
        if any(self.forms.get(term, []) != forms for term, forms in found.items()):  # Some went out of reach.
            self.forms = {term: self.forms[term] for term in reached([self.root], self._children)}
        self.all_forms = [form for forms in self.forms.values() for form in forms]
        self.checked = self._checked_terms()
        self.deferred = self._deferred_checks()
        self._bounded: dict[Path, bool] = {}

    def forms_at(self, path: Path) -> list[Form]:
        """All that a value there may have, whichever way the unions around it go."""
        forms = self.forms[self.root]
        for place in path:
            kind: Any = Array if isinstance(place, int) else Object
            terms = dict.fromkeys(form.domain.child(place) for form in forms if isinstance(form.domain, kind))
            forms = [form for term in terms for form in self.forms.get(term, ())]
        return forms

    def domains_at(self, path: Path) -> list[Domain]:
        return [form.domain for form in self.forms_at(path)]

    def is_set(self, path: Path) -> bool:
        """Whether an array there must have distinct items."""
        arrays = [form for form in self.forms_at(path) if isinstance(form.domain, Array)]
        return bool(arrays) and all(form.is_set for form in arrays)

    def is_bounded(self, path: Path) -> bool:
        """Whether the user's own bounds may end or steer a value. Types, formats and options do not count."""
        if (known := self._bounded.get(path)) is None:
            # What is left of a set's options dictates its next item.
            sets = [form for form in self.forms_at(path[:-1]) if form.is_set] if path else []
            known = any(form.is_bounded for form in self.forms_at(path) + sets)
            if len(self._bounded) < _MOST_PARTS:
                self._bounded[path] = known
        return known

    @cached_property
    def has_free_keys(self) -> bool:
        """Whether an object may have keys that the schema does not list."""
        return any(child in self.forms for form in self.all_forms for _, child in form.extras)

    def _explore(self, extra_keys: bool) -> dict[Term, list[Form]]:
        """The forms of the root, and of every term that may stand inside it."""
        solver = Solver()
        found: dict[Term, list[Form]] = {}
        size = 0
        terms = [self.root]
        for term in terms:
            if term in found:
                continue
            if (forms := _PLAIN_SCALARS.get(term)) is None:
                cases = solver.solve(term) if extra_keys else solve_sealed(solver, term)
                forms = [form for case in cases if (form := _form_of(case, term, solver, self))]
                for form in forms:
                    terms += form.children
                    size += 1 + len(form.children)
                if size > _MOST_PARTS:
                    message = f"with its unions written out, it has over {_MOST_PARTS:,} parts"
                    refuse("", "schema", message, "share repeated parts through $defs, or use fewer unions")
                if is_plain(term) and all(form.text for form in forms):
                    _PLAIN_SCALARS[term] = forms
            found[term] = forms
        return found

    def _children(self, term: Term) -> list[Term]:
        return [child for form in self.forms[term] for child in form.children if child in self.forms]

    def _checked_terms(self) -> set[Term]:
        """The terms with a deferred check in them, at any depth."""
        direct = [term for term, forms in self.forms.items() for form in forms if form.deferred]
        parents = defaultdict(list)
        for term in self.forms if direct else ():
            for child in self._children(term):
                parents[child].append(term)
        return set(reached(direct, parents.__getitem__))

    def _deferred_checks(self) -> tuple[Deferred, ...]:
        checks: set[Deferred] = set()
        for term in self.checked:
            for form in self.forms[term]:
                if form.hit is not None and not self.checked.isdisjoint(form.children):
                    form.deferred += locate(term, "contains")  # The watcher cannot tell which item hits.
                checks.update(form.deferred)
        return tuple(sorted(checks))


def _finite(found: dict[Term, list[Form]]) -> dict[Term, list[Form]]:
    """Drops the forms that need a value which nothing satisfies, or need themselves."""
    finite: set[Term] = set()

    def is_finite(form: Form) -> bool:
        domain = form.domain
        if not finite.issuperset(form.needs):
            return False
        if not (isinstance(domain, Object) and domain.least):
            return True
        is_open = any(child in finite for _, child in form.extras)
        return is_open or domain.least <= sum(child in finite for child in domain.properties.values())

    unknown = list(reversed(found))  # Children mostly come first, so few rounds are needed.
    while unknown:
        check_deadline()
        before = len(finite)
        for term in unknown:
            if any(map(is_finite, found[term])):
                finite.add(term)
        if len(finite) == before:
            break
        unknown = [term for term in unknown if term not in finite]
    kept = {term: forms for term, forms in found.items() if term in finite}
    return kept | {term: [*filter(is_finite, forms)] for term, forms in kept.items() if len(forms) > 1}


def _contradictions(
    root: Schema, found: dict[Term, list[Form]], finite: dict[Term, list[Form]]
) -> list[Problem]:
    """Follows what is required down to where it cannot be had."""
    if term_of(root) is NOTHING:
        return [Problem(root.pointer, "false", "it allows no value", "allow one")]
    problems = set()
    terms, pointers = [term_of(root)], {term_of(root): root.pointer}
    for term in terms:
        # A schema that says only a type is shared, and does not know its place.
        own = (origin_of(part, "").pointer for part in term)
        pointer = pointers[term] = next(filter(None, own), pointers[term])
        lacking: dict[Term, str] = {}  # Each with its pointer from here.
        for form in found[term]:
            keys = form.domain.required if isinstance(form.domain, Object) else ()
            for i, need in enumerate(form.needs):
                if need not in finite and need is not NOTHING:
                    lacking.setdefault(need, pointer_to("properties", keys[i]) if keys else "/items")
        for need, inner in lacking.items():
            if need not in pointers:
                pointers[need] = pointer + inner
                terms.append(need)
        if not lacking:
            names = ([part.origin.keyword] if isinstance(part, Test) else part.keywords for part in term)
            keywords = ", ".join(dict.fromkeys(name for group in names for name in group))
            message = "no value satisfies all of this"
            problems.add(Problem(printable(pointer), keywords, message, "loosen or remove a keyword"))
    message = "each value must hold another like it, without end"
    fix = "make the recursive part optional or nullable"
    return sorted(problems) or [Problem(printable(pointers[terms[-1]]), "$ref", message, fix)]
