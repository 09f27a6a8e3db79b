"""Results as the rows of a CSV or TSV file, which no spreadsheet runs and which read back as they were.

The schema gives the columns. A cell holds text as it is, and anything else as JSON. Text that would pass for
a formula, or for another value that its column allows, has an apostrophe before it.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bytegate.labelled.table import REMARKS, Keys, confidence_column, flat_row, name_columns
from bytegate.results import Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.json_text import dump_json, load_json
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.domains import Constants, Object, String

_DEPTH = 3  # Objects below this stay JSON in one cell, which also ends a recursive schema.
_MISSING: Any = object()
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)(['\t\r\n]|[\s\0-\x1f]*[-=+@－＝＋＠])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # Spreadsheets may split at any of these separators.


class Part:
    """A place in a value, with what a schema allows there. Without a schema it holds text."""

    def __init__(
        self, schema: Constraint[Any] | None = None, keys: Keys = (), is_required: bool = True
    ) -> None:
        forms = schema.plan.forms_at(keys) if isinstance(schema, JsonConstraint) else []
        constants = [form.domain for form in forms if isinstance(form.domain, Constants)]
        listed = {type(value) for each in constants for value in each.values.values()}
        objects = [form.domain for form in forms if isinstance(form.domain, Object)]
        self.keys, self.is_required, self.may_be_null = keys, is_required, type(None) in listed
        self.may_be_json = bool(listed - {str, type(None)}) or any(
            not isinstance(form.domain, Constants | String) for form in forms
        )
        is_object = is_required and len(objects) == len(forms)
        self.members = {
            key: Part(schema, (*keys, key), is_object and all(key in each.required for each in objects))
            for key in dict.fromkeys(key for each in objects if len(keys) < _DEPTH for key in each.keys)
        }
        self.has_column = not (is_object and self.members) or any(form.extras for form in forms)

    def walk(self) -> Iterator["Part"]:
        yield self
        for member in self.members.values():
            yield from member.walk()

    def read(self, cell: str) -> Any:
        if not cell:
            return _MISSING if not self.is_required else None if self.may_be_null else ""
        if cell == "null" and self.may_be_null:
            return None
        with suppress(ValueError):
            if self.may_be_json and not isinstance(value := load_json(cell), str):
                return value
        return cell.removeprefix("'")

    def write(self, value: Any) -> str:
        if value is _MISSING or (value is None and self.is_required):
            return ""
        if not isinstance(value, str):
            return dump_json(value)
        return f"'{value}" if _FORMULA.match(value) or self.read(value) != value else value


class Table:
    """A row has its `labels`, a column for each part of its value, and the `others` of its record."""

    def __init__(
        self,
        separator: str,
        labels: Sequence[str],
        schema: Constraint[Any] | None,
        others: Sequence[str],
        has_confidence: bool,
    ) -> None:
        self._separator, self._labels, self._text = separator, labels, Part()
        self._root = Part(schema)
        self._recorded = [*labels, *others, "error", "finish_reason"]
        parts = {part.keys: part for part in self._root.walk() if part.has_column and schema is not None}
        self._names = name_columns(parts, self._recorded)
        self._parts = {name: parts[keys] for keys, name in self._names.items()}
        confidences = [confidence_column(name) for name in self._parts if has_confidence]
        self._columns = [*labels, *self._parts, *others, *confidences, *REMARKS, "finish_reason"]
        # Without the mark, Excel takes UTF-8 for the system's own encoding.
        self.header = "\ufeff" + self._join([self._text.write(name) for name in self._columns])

    def start(self, labels: dict[str, Any]) -> str:
        """How the row with these labels begins."""
        return f"{labels['line']}{self._separator}"

    def write(self, record: dict[str, Any], result: Result[Any]) -> str:
        row = {}
        if "value" in record:
            try:
                row = flat_row(replace(result, value=record["value"]), self._names)
            except KeyError:
                raise UsageError(
                    "A value has keys that its schema lacks: give --output a .jsonl file."
                ) from None
        row |= {name: record[name] for name in self._recorded if record.get(name) != [] and name in record}
        return self._join([self._parts.get(n, self._text).write(row.get(n, _MISSING)) for n in self._columns])

    def read(self, text: str) -> dict[str, Any]:
        """The record that a row was made from, with its labels as cells. Raises `ValueError`."""
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        try:
            cells = dict(zip(self._columns, next(csv.reader([text], delimiter=self._separator)), strict=True))
        except csv.Error as error:
            raise ValueError(error) from None
        record: dict[str, Any] = {name: cells[name] for name in self._recorded}
        if not cells["error"]:
            del record["error"]
        record["tool_calls"] = load_json(cells["tool_calls"] or "[]") if "tool_calls" in record else []
        if self._parts and not record["tool_calls"]:
            record["value"] = self._value(self._root, cells)
        return record

    def label(self, value: Any) -> Any:
        """A label as `read` gives it."""
        return self._text.write(value).encode(errors="backslashreplace").decode()

    def _value(self, part: Part, cells: dict[str, str]) -> Any:
        own = part.read(cells[self._names[part.keys]]) if part.has_column else {}
        members = {key: self._value(member, cells) for key, member in part.members.items()}
        members = {key: value for key, value in members.items() if value is not _MISSING}
        return members | (own if isinstance(own, dict) else {}) if members else own

    def _join(self, cells: list[str]) -> str:
        quoted = ('"{}"'.format(c.replace('"', '""')) if _NEEDS_QUOTES.search(c) else c for c in cells)
        return self._separator.join(quoted) + "\n"
