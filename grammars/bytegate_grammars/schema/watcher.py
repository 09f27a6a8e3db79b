"""Following JSON as it grows, to refuse a repeated key and to run the deferred checks.

The grammar has vouched for the text, so the scanner only finds where values begin and end. Where no check
lies ahead it keeps nothing but keys. Where a union leaves several forms open, the grammar may be following
one that a check has since ruled out, so each item and property is validated as it closes.
"""

import json
import re
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import Violation
from bytegate_grammars.quoting import excerpt
from bytegate_grammars.schema.forms import Form
from bytegate_grammars.schema.intake import printable
from bytegate_grammars.schema.plan import Plan
from bytegate_grammars.schema.shapes import Array, Constants, Object, String, translated
from bytegate_grammars.schema.terms import NOTHING, Term, fingerprint

_STRING_BODY = re.compile(rb'(?:[^"\\]|\\.)*+', re.DOTALL)
_BARE_BODY = re.compile(rb"[^,\]}\s]*")
_QUOTE, _COMMA, _OPEN_OBJECT, _OPEN_ARRAY = b'",{['
_SHORT = 256  # Bytes of a string that are checked at every token. A longer one is checked ever more rarely.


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


_NONE_SEEN = _Seen()
_Text = tuple[Any, int, bytes]  # The text before, where this piece starts, and the piece.


class _Value(NamedTuple):
    """A value or key that has begun and not ended."""

    parent: "_Value | None"
    first: int  # Its first byte,
    start: int  # and where that is.
    depth: int
    held: int | None  # Where the outermost value around it starts that may yet be refused.
    forms: tuple[Form, ...] = ()  # What it may still be. Empty if nothing inside needs checking.
    doubt: int = 0
    count: int = 0  # type: ignore[assignment]
    key: str | None = None  # In an object, the key whose value comes next.
    seen: _Seen = _NONE_SEEN  # Its keys, or the items of a set.


# How far a value's `forms` can be trusted.
_SURE = 0  # The grammar follows its one form.
_UNDECIDED = 1  # The grammar follows one or more of its forms.
_UNSURE = 2  # The grammar may be following a form that is ruled out, or one that we know nothing of.


class JsonWatcher:
    __slots__ = ("_end", "_escaped", "_open", "_plan", "_text")

    def __init__(
        self, plan: Plan, inner: _Value | None = None, text: Any = None, end: int = 0, escaped: bool = False
    ) -> None:
        self._plan = plan
        self._open = inner
        self._text = text
        self._end = end
        self._escaped = escaped

    @property
    def settled(self) -> int:
        held = self._open and _held(self._open)
        return self._end if held is None else held

    def after(self, piece: bytes, marker: bool = False) -> "JsonWatcher":
        plan, value, offset, escaped = self._plan, self._open, self._end, self._escaped
        text = (self._text, offset, piece)
        at, size = 0, len(piece)
        while at < size:
            if value is None or value.first in b"{[":
                byte = piece[at]
                if value is None or byte not in b" \t\r\n:,]}":
                    value = value if byte in b" \t\r\n" else _begin(plan, value, byte, offset + at)
                elif byte in b"]}":
                    value = _end(plan, value, text, offset + at + 1)
                at += 1
            elif value.first == _QUOTE:
                at = _STRING_BODY.match(piece, at + escaped).end()  # type: ignore[union-attr]
                escaped = at < size and piece[at] != _QUOTE
                at += 1
                if at <= size and not escaped:
                    value = _end(plan, value, text, offset + at)
            elif (at := _BARE_BODY.match(piece, at).end()) < size:  # type: ignore[union-attr]
                value = _end(plan, value, text, offset + at)
        if value is not None and value.first == _QUOTE and value.forms:
            _check_start(value, text, offset + size)
        return JsonWatcher(plan, value, text, offset + size, escaped)

    def finish(self) -> None:
        if self._open is not None:  # Nothing but the end closes a number at the top.
            _end(self._plan, self._open, self._text, self._end)


def _is_key(value: _Value) -> bool:
    return value.parent is not None and value.parent.first == _OPEN_OBJECT and value.parent.key is None


def _is_set(value: _Value) -> bool:
    return value.first == _OPEN_ARRAY and bool(value.forms) and all(form.shape.unique for form in value.forms)  # type: ignore[union-attr]


def _is_checked_whole(value: _Value) -> bool:
    if value.doubt or not value.forms:
        return bool(value.doubt)
    return any(check.keyword not in ("uniqueItems", "propertyNames") for check in value.forms[0].deferred)


def _held(value: _Value) -> int | None:
    return value.start if value.held is None and _is_checked_whole(value) else value.held


def _terms(plan: Plan, parent: _Value | None) -> list[Term]:
    """What each of the parent's forms asks of the value that stands in it now."""
    if parent is None:
        return [plan.root]
    place = parent.count if parent.key is None else parent.key
    return [form.shape.child(place) for form in parent.forms]  # type: ignore[union-attr, arg-type]


def _begin(plan: Plan, parent: _Value | None, first: int, start: int) -> _Value:
    depth, held = (parent.depth + 1, _held(parent)) if parent else (0, None)
    if depth > limits.VALUE_NESTING:
        raise Violation(f"Values may nest only {limits.VALUE_NESTING} deep.", start)
    if parent is not None:
        if parent.first == _OPEN_OBJECT and parent.key is None:
            return _Value(parent, first, start, depth, start if held is None else held)
        if not parent.forms:
            return _Value(parent, first, start, depth, held)
        if held is None and _is_set(parent):
            held = start
    terms = _terms(plan, parent)
    doubt = _UNSURE if parent and parent.doubt else _SURE
    if any(term not in plan.forms for term in terms) or (
        parent and any(f.hit is not None for f in parent.forms)
    ):
        return _Value(parent, first, start, depth, held, (), _UNSURE)
    is_member = first == _QUOTE and parent is not None and _is_set(parent)
    if plan.checked.isdisjoint(terms) and not is_member:
        return _Value(parent, first, start, depth, held, (), doubt)
    forms = tuple(
        form for term in dict.fromkeys(terms) for form in plan.forms[term] if _may_begin(form, first)
    )
    if len(forms) > 1 and not plan.checked.isdisjoint(terms):
        doubt = doubt or _UNDECIDED
    return _Value(parent, first, start, depth, held, forms, doubt)


def _may_begin(form: Form, first: int) -> bool:
    if first in b"{[":
        return isinstance(form.shape, Object if first == _OPEN_OBJECT else Array)
    return isinstance(form.shape, Constants) or (
        bool(form.text) and isinstance(form.shape, String) == (first == _QUOTE)
    )


def _end(plan: Plan, value: _Value, text: _Text, end: int) -> _Value | None:
    """The parent, once `value` has closed inside it."""
    parent = value.parent
    if parent is not None and _is_key(value):
        return _end_key(plan, parent, json.loads(_between(text, value.start, end)), value.start)
    is_member = parent is not None and _is_set(parent)
    is_deciding = parent is not None and bool(parent.doubt and parent.forms)
    is_checked = is_deciding or _is_checked_whole(value)
    if not (is_checked or is_member):
        return parent and _Value(*parent[:7], parent.count + 1, None, parent.seen)
    spelling = _between(text, value.start, end).decode()
    content = json.loads(spelling)
    terms = _terms(plan, parent)
    fits = [not is_checked or plan.validator.satisfies(term, content) for term in terms]
    if not any(fits):
        checks = {check for form in value.forms for check in form.deferred} or plan.deferred
        names = " or ".join(f"{keyword} at #{pointer}" for pointer, keyword in sorted(checks)[:4])
        raise Violation(printable(f"{excerpt(spelling)} fails {names}."), value.start)
    if parent is None:
        return None
    seen = parent.seen
    if is_member:
        if seen.has(mark := fingerprint(content)):
            raise Violation(
                f"{excerpt(spelling)} is in the array already, which has uniqueItems.", value.start
            )
        seen = seen.adding(mark)
    if is_deciding:
        parent = _narrow(plan, parent, terms, fits)
    return _Value(*parent[:7], parent.count + 1, None, seen)


def _end_key(plan: Plan, parent: _Value, key: str, start: int) -> _Value:
    if parent.seen.has(key):
        raise Violation(f"The key {excerpt(key)} is in the object already.", start)
    parent = _Value(*parent[:8], key, parent.seen.adding(key))
    if not parent.forms:
        return parent
    terms = _terms(plan, parent)
    names = [form.shape.names for form in parent.forms]  # type: ignore[union-attr]
    fits = [
        term is not NOTHING and plan.validator.satisfies(name, key)
        for term, name in zip(terms, names, strict=True)
    ]
    if not any(fits):
        raise Violation(f"The key {excerpt(key)} is not allowed in this object.", start)
    return _narrow(plan, parent, terms, fits) if parent.doubt else parent


def _narrow(plan: Plan, value: _Value, terms: list[Term], fits: list[bool]) -> _Value:
    kept = tuple(form for form, fit in zip(value.forms, fits, strict=True) if fit)
    doubt = value.doubt
    for form, term, fit in zip(value.forms, terms, fits, strict=True):
        if not fit and (term in plan.checked or form.deferred):
            doubt = _UNSURE  # A check ruled this form out, and the grammar does not know.
    if (
        doubt == _UNDECIDED
        and len(kept) == 1
        and (value.first == _OPEN_OBJECT or _is_set(value) or not kept[0].shape.unique)
    ):  # type: ignore[union-attr]
        doubt = _SURE
    return value._replace(forms=kept, doubt=doubt)


def _check_start(value: _Value, text: _Text, end: int) -> None:
    """Refuses a string as soon as no ending could save it."""
    parent = value.parent
    seen = parent.seen if parent is not None and _is_set(parent) else _NONE_SEEN
    if not all(form.deferred or isinstance(form.shape, Constants) for form in value.forms):
        return
    stride = max((end - value.start) // _SHORT, 0).bit_length()
    if stride and (text[1] - value.start) >> (stride + 3) == (end - value.start) >> (stride + 3):
        return
    with suppress(ValueError):  # It stops inside a character or an escape.
        start = json.loads(_between(text, value.start, end).decode() + '"')
        if (
            not any(_may_continue(form, start, seen) for form in value.forms)
            and not "\ud800" <= start[-1:] <= "\udbff"
        ):
            raise Violation(f"No allowed string starts with {excerpt(start)}.", value.start)


def _may_continue(form: Form, start: str, seen: _Seen) -> bool:
    shape = form.shape
    if isinstance(shape, Constants):
        return any(
            isinstance(text, str) and text.startswith(start) and not seen.has(text) for text in shape.values
        )
    assert isinstance(shape, String)
    patterns = (translated(pattern) for pattern, wanted in shape.patterns if wanted)
    return len(start) <= shape.most and all(pattern.matches(start, partial=True) for pattern in patterns)


def _between(text: _Text, start: int, end: int) -> bytes:
    pieces = [text[2]]
    while text[1] > start:
        text = text[0]
        pieces.append(text[2])
    return b"".join(reversed(pieces))[start - text[1] : end - text[1]]
