"""The deferred checks, on values that have begun and not yet ended.

Where no check lies ahead, nothing is kept but keys. Where a union leaves several forms open, the grammar
may be following one that a check has ruled out, so each item and property is validated as it closes.
"""

import json
from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import Violation
from bytegate_grammars.quoting import excerpt
from bytegate_grammars.schema.forms import Form
from bytegate_grammars.schema.intake import printable
from bytegate_grammars.schema.plan import Plan
from bytegate_grammars.schema.shapes import Array, Constants, Object, String, translated
from bytegate_grammars.schema.terms import NOTHING, Term, fingerprint

QUOTE, _BRACE, _BRACKET = b'"{['
_CHECKED_IN_PARTS = ("uniqueItems", "propertyNames")


class Doubt(IntEnum):
    NONE = 0  # The grammar follows the value's one form, so only what that defers needs checking.
    UNDECIDED = 1  # It follows one or more of the forms.
    LASTING = 2  # It may be following a form that is ruled out.


class Seen(NamedTuple):
    """An immutable set that grows without being copied whole each time."""

    old: frozenset[Hashable] = frozenset()
    new: frozenset[Hashable] = frozenset()

    def has(self, item: Hashable) -> bool:
        return item in self.old or item in self.new

    def adding(self, item: Hashable) -> "Seen":
        if len(self.new) ** 2 > len(self.old) + 64:
            return Seen(self.old | self.new, frozenset([item]))
        return Seen(self.old, self.new | {item})


class OpenValue(NamedTuple):
    """A value, or a key."""

    parent: "OpenValue | None"
    first: int  # Its first byte,
    start: int  # and where that is.
    depth: int
    held: int | None  # The start of the outermost value that may yet be refused, whatever its own forms say.
    forms: tuple[Form, ...] = ()  # What it may still be. Empty if nothing inside needs checking.
    doubt: Doubt = Doubt.NONE
    closed: int = 0  # How many values have closed inside it.
    key: str | None = None  # In an object, the key whose value comes next.
    seen: Seen = Seen()  # Its keys, or the items of a set.

    @property
    def wants_key(self) -> bool:
        return self.first == _BRACE and self.key is None

    @property
    def is_set(self) -> bool:
        return self.first == _BRACKET and bool(self.forms) and all(map(_is_unique, self.forms))

    @property
    def is_deciding(self) -> bool:
        return bool(self.doubt and self.forms)

    @property
    def is_checked_whole(self) -> bool:
        if self.doubt or not self.forms:
            return bool(self.doubt)
        return any(check.keyword not in _CHECKED_IN_PARTS for check in self.forms[0].deferred)

    @property
    def is_checked_early(self) -> bool:
        return all(form.deferred or isinstance(form.shape, Constants) for form in self.forms)

    @property
    def is_read(self) -> bool:
        """Whether `close` needs the text."""
        parent = self.parent
        return (
            bool(parent and (parent.wants_key or parent.is_set or parent.is_deciding))
            or self.is_checked_whole
        )

    @property
    def hold(self) -> int | None:
        return self.start if self.held is None and self.is_checked_whole else self.held

    def check_start(self, start: str) -> None:
        """Refuses a string as soon as no ending could save it."""
        seen = self.parent.seen if self.parent and self.parent.is_set else Seen()
        if not any(_may_go_on(form, start, seen) for form in self.forms):
            raise Violation(f"No string that is allowed here starts with {excerpt(start)}.", self.start)

    def close(self, plan: Plan, text: str) -> "OpenValue | None":
        """The parent, with this closed inside it."""
        parent = self.parent
        if not text:
            return parent and OpenValue(*parent[:7], parent.closed + 1, None, parent.seen)
        if parent and parent.wants_key:
            return parent._with_key(plan, json.loads(text) if "\\" in text else text[1:-1], self.start)
        content = json.loads(text)
        if self.is_checked_whole or (parent and parent.is_deciding):
            terms = _terms(plan, parent)
            fits = [plan.validator.satisfies(term, content) for term in terms]
            if not any(fits):
                checks = sorted({check for form in self.forms for check in form.deferred} or plan.deferred)
                names = " or ".join(f"{keyword} at #{pointer}" for pointer, keyword in checks[:4])
                raise Violation(printable(f"{excerpt(text)} fails {names}."), self.start)
            if parent and parent.is_deciding:
                parent = parent._narrowed(plan, terms, fits)
        if parent is None:
            return None
        seen = parent.seen
        if self.parent and self.parent.is_set:
            if seen.has(mark := fingerprint(content)):
                raise Violation(f"{excerpt(text)} is in the array already, against uniqueItems.", self.start)
            seen = seen.adding(mark)
        return OpenValue(*parent[:7], parent.closed + 1, None, seen)

    def _with_key(self, plan: Plan, key: str, start: int) -> "OpenValue":
        if self.seen.has(key):
            raise Violation(f"The key {excerpt(key)} is in the object already.", start)
        value = OpenValue(*self[:8], key, self.seen.adding(key))
        if not value.forms:
            return value
        terms = _terms(plan, value)
        names = [form.shape.names for form in value.forms if isinstance(form.shape, Object)]
        fits = [
            term is not NOTHING and plan.validator.satisfies(names[i], key) for i, term in enumerate(terms)
        ]
        if not any(fits):
            raise Violation(f"The key {excerpt(key)} is not allowed in this object.", start)
        return value._narrowed(plan, terms, fits) if value.doubt else value

    def _narrowed(self, plan: Plan, terms: list[Term], fits: list[bool]) -> "OpenValue":
        kept, doubt = [], self.doubt
        for form, term, fit in zip(self.forms, terms, fits, strict=True):
            if fit:
                kept.append(form)
            elif form.deferred or term in plan.checked or (term is not NOTHING and term not in plan.forms):
                doubt = Doubt.LASTING  # A check may be what ruled it out, and the grammar does not know.
        if doubt == Doubt.UNDECIDED and len(kept) == 1 and _is_unique(kept[0]) == self.is_set:
            doubt = Doubt.NONE
        return self._replace(forms=tuple(kept), doubt=doubt)


def begin(plan: Plan, parent: OpenValue | None, first: int, start: int) -> OpenValue:
    depth, held, doubt, is_member = 0, None, Doubt.NONE, False
    if parent:
        depth, held, is_member = parent.depth + 1, parent.hold, parent.is_set
        if depth > limits.VALUE_NESTING:
            raise Violation(f"Values may nest only {limits.VALUE_NESTING} deep.", start)
        if held is None and (is_member or parent.wants_key):
            held = start
        if parent.wants_key or not parent.forms:
            return OpenValue(parent, first, start, depth, held)
        if parent.doubt:
            doubt = Doubt.LASTING
    terms = _terms(plan, parent)
    if any(term not in plan.forms for term in terms) or (
        parent and any(f.hit is not None for f in parent.forms)
    ):
        return OpenValue(parent, first, start, depth, held, (), Doubt.LASTING)  # Its forms are not known.
    is_checked = not plan.checked.isdisjoint(terms)
    if not is_checked and not (is_member and first == QUOTE):
        return OpenValue(parent, first, start, depth, held, (), doubt)
    forms = tuple(
        form for term in dict.fromkeys(terms) for form in plan.forms[term] if _may_begin(form, first)
    )
    if is_checked and len(forms) > 1:
        doubt = doubt or Doubt.UNDECIDED
    return OpenValue(parent, first, start, depth, held, forms, doubt)


def _terms(plan: Plan, parent: OpenValue | None) -> list[Term]:
    """What each of the parent's forms asks of the value that stands in it now."""
    if parent is None:
        return [plan.root]
    if parent.key is None:
        return [form.shape.child(parent.closed) for form in parent.forms if isinstance(form.shape, Array)]
    return [form.shape.child(parent.key) for form in parent.forms if isinstance(form.shape, Object)]


def _is_unique(form: Form) -> bool:
    return isinstance(form.shape, Array) and form.shape.unique


def _may_begin(form: Form, first: int) -> bool:
    if first in b"{[":
        return isinstance(form.shape, Object if first == _BRACE else Array)
    if isinstance(form.shape, Constants):
        return True
    return bool(form.text) and isinstance(form.shape, String) == (first == QUOTE)


def _may_go_on(form: Form, start: str, seen: Seen) -> bool:
    shape = form.shape
    if isinstance(shape, String):
        patterns = (translated(pattern) for pattern, wanted in shape.patterns if wanted)
        return len(start) <= shape.most and all(pattern.matches(start, partial=True) for pattern in patterns)
    options = shape.values if isinstance(shape, Constants) else ()
    return any(isinstance(text, str) and text.startswith(start) and not seen.has(text) for text in options)
