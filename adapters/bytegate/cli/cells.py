"""A value as the cells of a table, by what its schema allows in each.

A cell holds text as it is, and anything else as JSON. Text that would pass for a formula, or for another
value that its column allows, has an apostrophe before it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from bytegate.labelled.table import Keys
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.json_text import dump_json, load_json
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.domains import Array, Constants, Object, String

MISSING: Any = object()

_DEPTH = 3  # Objects below this stay JSON in one cell, which also ends a recursive schema.
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)(['\t\r\n]|[\s\0-\x1f]*[-=+@－＝＋＠])")


class Part:
    """A place in a value, with what a schema allows there. Without a schema it holds text."""

    def __init__(
        self, schema: Constraint[Any] | None = None, keys: Keys = (), is_always_there: bool = True
    ) -> None:
        forms = schema.plan.forms_at(keys) if isinstance(schema, JsonConstraint) else []
        constants = [form.domain for form in forms if isinstance(form.domain, Constants)]
        listed = {type(value) for each in constants for value in each.values.values()}
        objects = [form.domain for form in forms if isinstance(form.domain, Object)]
        self.keys, self.is_always_there, self.is_json = keys, is_always_there, bool(forms)
        self.may_be_null, self.may_be_bool = type(None) in listed, bool in listed
        self.may_be_list = any(isinstance(form.domain, Array) for form in forms)
        self.may_be_json = bool(listed - {str, type(None)}) or any(
            not isinstance(form.domain, Constants | String) for form in forms
        )
        names = dict.fromkeys(key for each in objects if len(keys) < _DEPTH for key in each.keys)
        self.required = {key for key in names if all(key in each.required for each in objects)}
        is_object = is_always_there and len(objects) == len(forms)
        self.members = {key: Part(schema, (*keys, key), is_object and key in self.required) for key in names}
        self.has_column = not (is_object and self.members) or any(form.extras for form in forms)

    def walk(self) -> Iterator["Part"]:
        yield self
        for member in self.members.values():
            yield from member.walk()

    def split(self, value: Any) -> Iterator[tuple[Keys, Any]]:
        """What goes in each column. Members that have none stay together, in that of their object."""
        if not isinstance(value, dict):
            yield self.keys, value
            return
        for key in value.keys() & self.members:
            yield from self.members[key].split(value[key])
        rest = {key: member for key, member in value.items() if key not in self.members}
        if rest or (not value and self.has_column):
            yield self.keys, rest

    def write(self, value: Any) -> str:
        if value is MISSING or (value is None and self.is_always_there):
            return ""
        if not isinstance(value, str):
            return dump_json(value)
        return f"'{value}" if _FORMULA.match(value) or self.read(value) != value else value

    def read(self, cell: str) -> Any:
        if not cell:
            return MISSING if not self.is_always_there else None if self.may_be_null else ""
        if cell == "null" and self.may_be_null:
            return None
        with suppress(ValueError):
            if self.may_be_json and not isinstance(value := load_json(cell), str):
                return value
        return cell.removeprefix("'")

    def join(self, cells: Mapping[Keys, str]) -> Any:
        """The value that these cells were written from."""
        own = self.read(cells[self.keys]) if self.has_column else {}
        return _merged(own, {key: member.join(cells) for key, member in self.members.items()})

    def label(self, cells: Mapping[Keys, str], is_required: bool = True) -> Any:
        """Like `join`, of cells that a person may have typed, and where an object may have one column."""
        own = cells.get(self.keys, "")
        if not any(cells.get(part.keys, "").strip() for part in self.walk()):
            if not is_required or self.may_be_null:
                return None if is_required else MISSING
            if self.may_be_list or not self.members:
                return [] if self.may_be_list else own
        inner = {key: m for key, m in self.members.items() if any(part.keys in cells for part in m.walk())}
        members = {key: member.label(cells, key in self.required) for key, member in inner.items()}
        value = self._typed(own) if own.strip() else {}
        return _merged(value, members) if isinstance(value, dict) else value

    def lacking(self, cells: Mapping[Keys, str]) -> list[Keys]:
        """The fields that no column holds."""
        if self.keys in cells:
            return []
        return [keys for each in self.members.values() for keys in each.lacking(cells)] or (
            [] if self.members else [self.keys]
        )

    def _typed(self, cell: str) -> Any:
        if self.may_be_bool and cell.lower() in ("true", "false"):  # Excel writes TRUE.
            return cell.lower() == "true"
        value = self.read(cell)
        return cell if isinstance(value, str) and self.write(value) != cell else value  # As in 'Tis.


def _merged(own: Any, members: dict[str, Any]) -> Any:
    members = {key: value for key, value in members.items() if value is not MISSING}
    return members | (own if isinstance(own, dict) else {}) if members else own
