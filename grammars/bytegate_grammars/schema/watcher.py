"""Following JSON as it grows, to refuse a repeated key and to run the deferred checks.

Where no check lies ahead, nothing is kept but keys. Where a union leaves several forms open, the grammar
may be following one that a check has ruled out, so each item and property is validated as it closes.
"""

import json
from collections.abc import Hashable
from enum import IntEnum
from typing import Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import Violation
from bytegate_grammars.escaping import excerpt, printable
from bytegate_grammars.json_text import BRACE, BRACKET, QUOTE, JsonScan, Rope, between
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


class JsonWatcher(JsonScan):
    __slots__ = ()
    open: Any  # A `_Watched`.

    @staticmethod
    def of(plan: Plan) -> "JsonWatcher":
        return JsonWatcher(_Watched(plan, None, 0, 0, 0, None))

    @property
    def settled(self) -> int:
        held: int | None = self.open.hold
        return self.offset if held is None else held

    def after(self, piece: bytes, marker: bool = False) -> "JsonWatcher":  # type: ignore[override]
        longer = JsonScan.after(self, piece)
        value = longer.open
        if value.forms and value.first == QUOTE and value.is_checked_early:
            before, now = self.offset - value.start, longer.offset - value.start
            rarity = now.bit_length() - 5
            if now < _SHORT or before >> rarity != now >> rarity:
                value.check_start(longer.text, longer.offset)
        return longer

    def finish(self) -> None:
        if self.open.parent:  # Nothing but the end closes a number at the top.
            self.open.close(self.text, self.offset)


class _Doubt(IntEnum):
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


class _Watched(NamedTuple):
    """Stands in a scan for an `OpenValue`, and checks it."""

    plan: Plan
    parent: Any
    first: int
    start: int
    depth: int
    held: int | None  # The start of the outermost value that may yet be refused, whatever its own forms say.
    forms: tuple[Form, ...] = ()  # What it may still be. Empty if nothing inside needs checking.
    doubt: _Doubt = _Doubt.NONE
    closed: int = 0
    key: str | None = None
    seen: _Seen = _Seen()  # Its keys, or the items of a set.

    @property
    def wants_key(self) -> bool:
        return self.first == BRACE and self.key is None

    @property
    def is_set(self) -> bool:
        return self.first == BRACKET and bool(self.forms) and all(map(_is_unique, self.forms))

    @property
    def is_checked_whole(self) -> bool:
        if self.doubt or not self.forms:
            return bool(self.doubt)
        return any(check.keyword not in _CHECKED_IN_PARTS for check in self.forms[0].deferred)

    @property
    def is_checked_early(self) -> bool:
        return all(form.deferred or isinstance(form.domain, Constants) for form in self.forms)

    @property
    def hold(self) -> int | None:
        return self.start if self.held is None and self.is_checked_whole else self.held

    @property
    def terms(self) -> list[Term]:
        """What each of its forms asks of the value that stands in it now."""
        if self.parent is None:
            return [self.plan.root]
        if self.key is None:
            return [form.domain.child(self.closed) for form in self.forms if isinstance(form.domain, Array)]
        return [form.domain.child(self.key) for form in self.forms if isinstance(form.domain, Object)]

    def begin(self, first: int, start: int) -> "_Watched":
        plan, held, is_member = self.plan, self.hold, self.is_set
        if self.depth >= limits.VALUE_NESTING and first in b"{[":
            raise Violation(f"Values may nest only {limits.VALUE_NESTING} deep.", start)
        if held is None and (is_member or self.wants_key):
            held = start
        place = plan, self, first, start, self.depth + 1, held
        if self.wants_key:
            keys = [form.keys for form in self.forms if form.keys]
            return _Watched(*place, tuple(keys) if len(keys) == len(self.forms) else ())
        if self.parent and not self.forms:
            return _Watched(*place)
        terms, doubt = self.terms, _Doubt.LASTING if self.doubt else _Doubt.NONE
        if any(term not in plan.forms for term in terms) or any(form.hit is not None for form in self.forms):
            return _Watched(*place, (), _Doubt.LASTING)  # Its forms are not known.
        is_checked = not plan.checked.isdisjoint(terms)
        if not is_checked and not (is_member and first == QUOTE):
            return _Watched(*place, (), doubt)
        forms = tuple(
            form for term in dict.fromkeys(terms) for form in plan.forms[term] if _may_begin(form, first)
        )
        return _Watched(*place, forms, doubt or _Doubt(is_checked and len(forms) > 1))

    def check_start(self, text: Rope, end: int) -> None:
        """Refuses a string as soon as no ending could save it."""
        try:
            start = json.loads(between(text, self.start, end) + '"')
        except ValueError:
            return  # It stops inside a character or an escape.
        seen = self.parent.seen if self.parent.is_set or self.parent.wants_key else _Seen()
        if not ("\ud800" <= start[-1:] <= "\udbff" or any(_may_go_on(f, start, seen) for f in self.forms)):
            raise Violation(f"No string that is allowed here starts with {excerpt(start)}.", self.start)

    def close(self, text: Rope, end: int) -> "_Watched":
        parent: _Watched = self.parent
        if parent.wants_key:
            key = between(text, self.start, end)
            return parent._with_key(json.loads(key) if "\\" in key else key[1:-1], self.start)
        seen, is_member, is_deciding = parent.seen, parent.is_set, parent.doubt and parent.forms
        if (is_checked := is_deciding or self.is_checked_whole) or is_member:
            content = json.loads(written := between(text, self.start, end))
        if is_checked:
            terms = parent.terms
            fits = [self.plan.validator.satisfies(term, content) for term in terms]
            if not any(fits):
                checks = {check for form in self.forms for check in form.deferred} or self.plan.deferred
                names = " or ".join(f"{keyword} at #{pointer}" for pointer, keyword in sorted(checks)[:4])
                raise Violation(printable(f"{excerpt(written)} fails {names}."), self.start)
            if is_deciding:
                parent = parent._narrowed(terms, fits)
        if is_member:
            if seen.has(mark := fingerprint(content)):
                message = f"{excerpt(written)} is in the array already, against uniqueItems."
                raise Violation(message, self.start)
            seen = seen.adding(mark)
        return _Watched(*parent[:8], parent.closed + 1, None, seen)

    def _with_key(self, key: str, start: int) -> "_Watched":
        if self.seen.has(key):
            raise Violation(f"The key {excerpt(key)} is in the object already.", start)
        value = _Watched(*self[:9], key, self.seen.adding(key))
        if not value.forms:
            return value
        terms, satisfies = value.terms, self.plan.validator.satisfies
        names = [form.domain.names for form in value.forms if isinstance(form.domain, Object)]
        fits = [term is not NOTHING and satisfies(names[i], key) for i, term in enumerate(terms)]
        if not any(fits):
            raise Violation(f"The key {excerpt(key)} is not allowed in this object.", start)
        return value._narrowed(terms, fits) if value.doubt else value

    def _narrowed(self, terms: list[Term], fits: list[bool]) -> "_Watched":
        plan, kept, doubt = self.plan, [], self.doubt
        for form, term, fit in zip(self.forms, terms, fits, strict=True):
            if fit:
                kept.append(form)
            elif form.deferred or term in plan.checked or (term is not NOTHING and term not in plan.forms):
                doubt = _Doubt.LASTING  # A check may be what ruled it out, and the grammar does not know.
        if doubt == _Doubt.UNDECIDED and len(kept) == 1 and _is_unique(kept[0]) == self.is_set:
            doubt = _Doubt.NONE
        return self._replace(forms=tuple(kept), doubt=doubt)


def _is_unique(form: Form) -> bool:
    return isinstance(form.domain, Array) and form.domain.unique


def _may_begin(form: Form, first: int) -> bool:
    if first in b"{[":
        return isinstance(form.domain, Object if first == BRACE else Array)
    if isinstance(form.domain, Constants):
        return True
    return bool(form.text) and isinstance(form.domain, String) == (first == QUOTE)


def _may_go_on(form: Form, start: str, seen: _Seen) -> bool:
    domain = form.domain
    if isinstance(domain, String):
        patterns = (translated(pattern) for pattern, wanted in domain.patterns if wanted)
        return len(start) <= domain.most and all(pattern.matches(start, partial=True) for pattern in patterns)
    options = domain.values if isinstance(domain, Constants) else ()
    return any(isinstance(text, str) and text.startswith(start) and not seen.has(text) for text in options)
