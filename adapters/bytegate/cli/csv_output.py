"""Results as the rows of a CSV or TSV file, which no spreadsheet runs and which read back as they were."""

import csv
import re
from collections.abc import Sequence
from typing import Any

from bytegate.cli.cells import MISSING, Part
from bytegate.labelled.table import REMARKS, confidence_column, flat_row, name_columns
from bytegate.requests.results import Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.json_text import load_json

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # Spreadsheets may split at any of these separators.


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
            parts = dict(self._root.split(record["value"]))
            if not parts.keys() <= self._names.keys():
                raise UsageError("A value has keys that its schema lacks: give --output a .jsonl file.")
            row = flat_row(result, parts, self._names)
        row |= {name: record[name] for name in self._recorded if record.get(name) != [] and name in record}
        return self._join([self._parts.get(n, self._text).write(row.get(n, MISSING)) for n in self._columns])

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
            record["value"] = self._root.join({keys: cells[name] for keys, name in self._names.items()})
        return record

    def label(self, value: Any) -> Any:
        """A label as `read` gives it."""
        return self._text.write(value).encode(errors="backslashreplace").decode()

    def _join(self, cells: list[str]) -> str:
        quoted = ('"{}"'.format(c.replace('"', '""')) if _NEEDS_QUOTES.search(c) else c for c in cells)
        return self._separator.join(quoted) + "\n"
