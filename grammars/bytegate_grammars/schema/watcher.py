"""The watcher of a JSON output. It refuses a repeated key, and runs the deferred checks as the text grows.

Where no check lies ahead, it keeps nothing but keys. Where a union leaves several forms open, the grammar
may be following one that a check has ruled out, so each item and property is validated as it closes.
"""

import json
from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import Violation
from bytegate_grammars.escaping import excerpt, printable
from bytegate_grammars.json_text import BRACE, QUOTE, JsonScan, OpenValue, Rope, between
from bytegate_grammars.schema.domains import (
    NOTHING,
    Array,
    Constants,
    Object,
    String,
    Term,
    fingerprint,
    translated,
)
from bytegate_grammars.schema.grammar_plan import Form, Plan

_CHECKED_IN_PARTS = ("uniqueItems", "propertyNames", "properties")
_SHORT = 256  # A string is checked at every token for this many bytes, and then ever more rarely.


class _Ambiguity(IntEnum):
    NONE = 0  # The grammar follows the value's one form, so only what that defers needs checking.
    UNDECIDED = 1  # It follows one or more of the forms.
    LASTING = 2  # It may be following a form that is ruled out.


class _Seen(NamedTuple):
    """An immutable set that grows without being copied whole each time."""

    old: frozenset[Hashable] = frozenset()
    new: frozenset[Hashable] = frozenset()

    def has(self, item: Hashable) -> bool:
        return item in self.old or item in self.new

    def adding(self, item: Hashable) -> "_Seen":
        if len(self.new) ** 2 > len(self.old) + 64:
            return _Seen(self.old | self.new, frozenset([item]))
        return _Seen(self.old, self.new | {item})


class _Checks(NamedTuple):
    """What the watcher keeps as the `state` of an open value."""

    forms: tuple[Form, ...] = ()  # What it may still be. Empty if nothing inside needs checking.
    ambiguity: _Ambiguity = _Ambiguity.NONE
    seen: _Seen = _Seen()  # Its keys, or the items of a set.

    @property
    def is_set(self) -> bool:
        return bool(self.forms) and all(form.is_set for form in self.forms)

    @property
    def is_checked_whole(self) -> bool:
        if self.ambiguity or not self.forms:
            return bool(self.ambiguity)
        return any(check.keyword not in _CHECKED_IN_PARTS for check in self.forms[0].deferred)


_UNCHECKED = _Checks()
_START = OpenValue(state=_UNCHECKED)


class JsonWatcher(JsonScan):
    __slots__ = ("plan",)

    def __init__(
        self, plan: Plan, innermost: OpenValue = _START, text: Rope = (None, 0, b""), escaped: bool = False
    ) -> None:
        self.plan, self.open, self.text, self.escaped = plan, innermost, text, escaped

    @property
    def settled(self) -> int:
        start, value = self.offset, self.open
        while value.parent is not None:
            if value.is_key or value.state.is_checked_whole or value.parent.state.is_set:
                start = value.start
            value = value.parent
        return start

    def after(self, piece: bytes, marker: bool = False) -> "JsonWatcher":  # type: ignore[override]
        longer = JsonWatcher(self.plan, *self._read(piece))
        if longer.open.state.forms and longer.open.first == QUOTE:
            longer._check_open_string(self.offset)
        return longer

    def finish(self) -> None:
        if self.open.parent:  # Nothing but the end closes a number at the top.
            self._on_close(self.open, self.text, self.offset)

    def _on_begin(self, parent: OpenValue, first: int, start: int) -> _Checks:
        plan, outer = self.plan, parent.state
        if parent.depth >= limits.VALUE_NESTING and first in b"{[":
            raise Violation(f"Values may nest only {limits.VALUE_NESTING} deep.", start)
        if parent.depth and not outer.forms:
            return _UNCHECKED
        if parent.wants_key:
            keys = tuple(form.keys for form in outer.forms if form.keys)
            return _Checks(keys) if len(keys) == len(outer.forms) else _UNCHECKED
        terms = self._terms_in(parent)
        if any(term not in plan.forms for term in terms) or any(form.hit is not None for form in outer.forms):
            return _Checks((), _Ambiguity.LASTING)  # Its forms are not known.
        is_checked, forms = not plan.checked.isdisjoint(terms), []
        if is_checked or (outer.is_set and first == QUOTE):
            forms = [
                form for term in dict.fromkeys(terms) for form in plan.forms[term] if _opens(form, first)
            ]
        if outer.ambiguity:
            return _Checks(tuple(forms), _Ambiguity.LASTING)
        return _Checks(tuple(forms), _Ambiguity.UNDECIDED if is_checked and forms[1:] else _Ambiguity.NONE)

    def _on_key(self, parent: OpenValue, key: str, start: int) -> _Checks:
        forms, ambiguity, seen = parent.state
        if seen.has(key):
            raise Violation(f"The key {excerpt(key)} is in the object already.", start)
        checks = _Checks(forms, ambiguity, seen.adding(key))
        if not forms:
            return checks
        terms, satisfies = [form.domain.child(key) for form in forms], self.plan.validator.satisfies
        fits = [term is not NOTHING and satisfies(forms[i].domain.names, key) for i, term in enumerate(terms)]
        if not any(fits):
            raise Violation(f"The key {excerpt(key)} is not allowed in this object.", start)
        return self._narrowed(checks, terms, fits) if ambiguity else checks

    def _on_close(self, value: OpenValue, text: Rope, end: int) -> _Checks:
        outer: _Checks = value.parent.state
        if not outer.forms and not value.state.is_checked_whole:
            return outer
        is_member, is_deciding = outer.is_set, outer.ambiguity and outer.forms
        is_checked = is_deciding or value.state.is_checked_whole
        if not (is_member or is_checked):
            return outer
        written = between(text, value.start, end)
        content = json.loads(written)
        if is_checked:
            terms = self._terms_in(value.parent)
            fits = [self.plan.validator.satisfies(term, content) for term in terms]
            if not any(fits):
                checks = {each for form in value.state.forms for each in form.deferred} or self.plan.deferred
                names = " or ".join(f"{keyword} at #{pointer}" for pointer, keyword in sorted(checks)[:4])
                raise Violation(printable(f"{excerpt(written)} fails {names}."), value.start)
            if is_deciding:
                outer = self._narrowed(outer, terms, fits)
        if not is_member:
            return outer
        if outer.seen.has(mark := fingerprint(content)):
            raise Violation(f"{excerpt(written)} is in the array already, against uniqueItems.", value.start)
        return _Checks(outer.forms, outer.ambiguity, outer.seen.adding(mark))

    def _terms_in(self, container: OpenValue) -> list[Term]:
        """What each form of a container asks of the value that stands in it now."""
        if not container.depth:
            return [self.plan.root]
        return [form.domain.child(*container.next_place) for form in container.state.forms]

    def _narrowed(self, checks: _Checks, terms: list[Term], fits: list[bool]) -> _Checks:
        """Drops the forms of a container that its last key or value does not fit."""
        plan, kept, ambiguity = self.plan, [], checks.ambiguity
        for form, term, fit in zip(checks.forms, terms, fits, strict=True):
            if fit:
                kept.append(form)
            elif form.deferred or term in plan.checked or (term is not NOTHING and term not in plan.forms):
                ambiguity = _Ambiguity.LASTING  # A check may have ruled it out, unknown to the grammar.
        if ambiguity == _Ambiguity.UNDECIDED and len(kept) == 1 and kept[0].is_set == checks.is_set:
            ambiguity = _Ambiguity.NONE
        return _Checks(tuple(kept), ambiguity, checks.seen)

    def _check_open_string(self, last_offset: int) -> None:
        """Refuses a string as soon as no ending could save it."""
        string, forms = self.open, self.open.state.forms
        if not all(form.deferred or isinstance(form.domain, Constants) for form in forms):
            return
        before, now = last_offset - string.start, self.offset - string.start
        rarity = now.bit_length() - 5
        if now >= _SHORT and before >> rarity == now >> rarity:
            return
        try:
            start = json.loads(between(self.text, string.start, self.offset) + '"')
        except ValueError:
            return  # It stops inside a character or an escape.
        outer = string.parent.state
        taken = outer.seen if outer.is_set or string.is_key else _Seen()
        is_half_a_pair = "\ud800" <= start[-1:] <= "\udbff"
        if not (is_half_a_pair or any(_may_go_on(form, start, taken) for form in forms)):
            raise Violation(f"No string that is allowed here starts with {excerpt(start)}.", string.start)


def _opens(form: Form, first: int) -> bool:
    """Whether a value of this form may begin with the byte `first`."""
    if first in b"{[":
        return isinstance(form.domain, Object if first == BRACE else Array)
    if isinstance(form.domain, Constants):
        return True
    return bool(form.text) and isinstance(form.domain, String) == (first == QUOTE)


def _may_go_on(form: Form, start: str, taken: _Seen) -> bool:
    domain = form.domain
    if isinstance(domain, String):
        patterns = (translated(pattern) for pattern, wanted in domain.patterns if wanted)
        return len(start) <= domain.most and all(pattern.matches(start, partial=True) for pattern in patterns)
    options = domain.values if isinstance(domain, Constants) else ()
    return any(isinstance(text, str) and text.startswith(start) and not taken.has(text) for text in options)
