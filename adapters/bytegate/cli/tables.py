"""CSV and TSV files: rows are read as people and programs save them, and results are written as rows.

To read, the caller says which columns it needs. The first line that names one is the header, and that settles
the separator too, and what is only a title above the table.

A cell holds text as it is, and any other value as JSON. Text that would pass for a formula, or for another
value that its column allows, has an apostrophe before it. So no spreadsheet runs it, and it reads back.
"""

import csv
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple, NoReturn

from bytegate.cli import files
from bytegate.labelled.table import REMARKS, Keys, confidence_column, flat_row, name_columns
from bytegate.requests.results import Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.json_text import dump_json, load_json
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.domains import Array, Constants, Object, String

_HEAD_LINES = 50  # Where the header must be. Reports put a few dozen lines of details above theirs.
_DEPTH = 3  # Objects below this stay JSON in one cell, which also ends a recursive schema.
_SEPARATORS = ",;\t|"
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *+"((?:[^"]|"")*+)"(?![^\t\n])')  # Between tabs.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # Spreadsheets may split at any of these separators.
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)(['\t\r\n]|[\s\0-\x1f]*[-=+@－＝＋＠])")
_HOW_TO_QUOTE = "Put each cell with a separator or a quote in double quotes, and double the quotes inside it"
_MISSING: Any = object()

csv.field_size_limit(2**31 - 1)  # The most that Windows takes. Lines have a limit of their own.


class _Header(NamedTuple):
    """A line, read as the header that it may be."""

    start: int  # How many lines are above it.
    separator: str
    names: list[str]
    is_spaced: bool  # A space follows a separator, as in a sentence or a table typed by hand.

    @property
    def width(self) -> int:
        return len(_folded(self.names))


def read_table(
    path: str, wanted: Collection[str], encoding: str | None, quoted: bool | None, note: Callable[[str], None]
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row's line, and its cells by name, with None for those that a short row lacks.

    `quoted` says whether quotes enclose cells, if the user did. `note` hears of lines that are left out.
    """
    lines = files.read_lines(path, encoding)
    head = list(islice(lines, _HEAD_LINES))
    if not "".join(head).strip():
        return
    start, separator, names, is_spaced = _find_header(path, head, wanted)
    # A table from a chat ends in a fence. Joined files keep their titles, which in one column may be rows.
    above = {"```", *(line.strip() for line in head[:start] if len(names) > 1 or line.startswith("sep="))}
    padded_quote = re.compile(f'(?:^|{re.escape(separator)}) +"(?!")')
    lines = chain(head, lines)
    if separator == "\t" and quoted is None:
        whole = list(lines)
        lines, quoted = iter(whole), _are_cells_quoted(whole[start:], len(names))
        if quoted is False and any(line.count('"') % 2 for line in whole):
            note(f"{path} has a row on each line, so quotes are read as text: add --quoted if they are not.")

    quoting: Any = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    last, header = 0, _folded(names)
    for line in lines:
        first = last = last + 1
        if not line.replace(separator, "").strip():
            continue
        if first <= start or line.strip() in above:
            if not line.startswith("sep="):
                note(f"{path}, line {first}: {excerpt(line.strip())} is no row, and is left out.")
            continue
        # Spaces that begin a cell are an indent, unless they only pad the separator.
        is_padded = is_spaced or (' "' in line and bool(padded_quote.search(line)))
        reader = csv.reader(
            chain([line], lines),
            delimiter=separator,
            quoting=quoting,
            skipinitialspace=is_padded,
            strict=True,
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            _refuse(path, first, str(error), f"{_HOW_TO_QUOTE}, or add --unquoted if quotes are only text")
        last += reader.line_num - 1
        if last > first and quoted is None and _could_be_rows(cells, separator, len(names), is_padded):
            fault = f"a quote opens here and closes in line {last}, so these lines are one row or several"
            _refuse(path, first, fault, "Add --quoted for one, or --unquoted for several")
        if first == start + 1:
            continue
        if _folded(cells) == header:  # Joined files keep their headers, and their orders of columns.
            names = [cell.strip() for cell in cells]
            note(f"{path}, line {first}: the header comes again, and is left out.")
        elif _overflows(cells, names):
            fault = f"it has {len(cells)} cells under the names {reprlib.repr([*filter(None, names)])}"
            _refuse(path, first, fault, f"{_HOW_TO_QUOTE}, or name every column")
        else:
            yield first, {name: cell for name, cell in zip_longest(names, cells) if name}


def _find_header(path: str, head: list[str], wanted: Collection[str]) -> _Header:
    def read(start: int, separator: str) -> _Header:
        cells = next(csv.reader(head[start:], delimiter=separator, skipinitialspace=True))
        is_spaced = f"{separator} " in re.sub('"[^"]*"', "x", head[start])
        return _Header(start, separator, [cell.strip() for cell in cells], is_spaced)

    declared = re.fullmatch(r'sep=([^"\n])\s*', head[0])
    separators = declared[1] if declared else files.separator_of(path) + _SEPARATORS
    readings = [read(start, separator) for start in range(len(head)) for separator in separators]
    found = [each for each in readings if {*_folded(each.names)} & {*_folded(wanted)}]
    if not found:
        guess = next((each for each in readings if each.width > 1), readings[0])
        fix = f"Name one of its keys {reprlib.repr(guess.names)} with --field, or start with a row of names"
        _refuse(path, guess.start + 1, f"there is no column {' or '.join(map(repr, wanted))}", fix)

    # A title may hold the column's name too, but the header under it is wider, or less like a sentence.
    starts = [n for n in range(found[0].start, len(head)) if head[n].strip(f"{_SEPARATORS} \n")][:2]
    header = max((each for each in found if each.start in starts), key=lambda h: (h.width, not h.is_spaced))
    start, named = header.start, [*filter(None, header.names)]
    if len({*named}) < len(named):
        _refuse(path, start + 1, "two columns have the same name", "Rename one")
    # So may a row. Then the real header, and any other rows, are right above it.
    needed = 2 if header.width == 1 else 1  # Over a single column, one line may well be a title.
    above = [read(n, header.separator) for n in range(start)[-needed:]]
    if len(above) == needed and all(h.width == header.width and not h.is_spaced for h in above):
        fix = "Put an empty line above it if it is the header, or else name a column with --field"
        _refuse(path, start + 1, f"{reprlib.repr(named)} looks like the header, but has rows above it", fix)
    return header


def _are_cells_quoted(lines: list[str], width: int) -> bool | None:
    """Between tabs, spreadsheets put quotes around cells, and dumps have them as text. None if in doubt."""
    text = "".join(lines)
    cells = _QUOTED_CELL.findall(text)
    has_loose_quote = '"' in _QUOTED_CELL.sub("", text)
    if not has_loose_quote and (_QUOTED_CELL.match(text) or any('""' in cell for cell in cells)):
        return True  # Only a writer of quotes doubles them, or puts them around the header.
    if any(line.count("\t") != width - 1 for line in lines if line.strip()):
        return None
    if any("\n\t" in cell or ("\n" in cell and width == 1) for cell in cells):
        return None  # Indented code, or any text in a single column, makes whole rows by chance.
    return False if has_loose_quote or any("\t" in cell for cell in cells) else None


def _could_be_rows(cells: list[str], separator: str, width: int, is_padded: bool) -> bool:
    """Whether a row that spans lines could be several rows, which two stray quotes have joined."""
    text = separator.join(cells)
    if separator == "\t":  # Text seldom has a tab, but as an indent.
        if len(cells) == 1 or any("\n" in cell and re.search(r"[^\n\t]\t", cell) for cell in cells):
            return True
    elif width == 1 or separator not in text:  # Any line is a row, so only an inch mark raises a doubt.
        return separator not in text and text[-1].isdigit()
    bare = re.escape(separator)
    if separator != "\t" and not is_padded:
        bare = rf"{bare}(?! \S)|(?<=\d){bare}"  # Between a word and a space, a comma is prose.
    first, *middle, last = text.split("\n")
    counts = [len(re.findall(bare, line)) for line in (first, *filter(str.strip, middle), last)]
    return all(counts) and counts[-1] >= min(len(cells), width) - 1


def _overflows(cells: list[str], names: list[str]) -> bool:
    """Whether a separator in some text has pushed its rest aside. An index may come first, with no name."""
    first = next(index for index, name in enumerate(names) if name)
    if any(cell and cell.strip() and not name for name, cell in zip_longest(names[first:], cells[first:])):
        return True
    return len(cells) > len(names) and any(cell.startswith(" ") and cell.strip() for cell in cells)


def _folded(names: Collection[str]) -> list[str]:
    return sorted(name.strip().casefold() for name in names if name.strip())


def _refuse(path: str, line: int, fault: str, fix: str) -> NoReturn:
    raise UsageError(f"{path}, line {line}: {fault}. {fix}.") from None


class Part:
    """A place in a value, with what a schema allows there. Without a schema it holds text."""

    def __init__(
        self,
        schema: Constraint[Any] | None = None,
        keys: Keys = (),
        is_required: bool = True,
        is_always_there: bool = True,  # It is required, in objects that are never missing or null.
    ) -> None:
        forms = schema.plan.forms_at(keys) if isinstance(schema, JsonConstraint) else []
        domains = [form.domain for form in forms]
        objects = [each for each in domains if isinstance(each, Object)]
        constants = [each for each in domains if isinstance(each, Constants)]
        listed = {type(value) for each in constants for value in each.values.values()}
        self.keys, self.is_json = keys, bool(forms)
        self._is_required, self._is_always_there = is_required, is_always_there
        self._may_be_null, self._may_be_bool = type(None) in listed, bool in listed
        self._may_be_list = any(isinstance(each, Array) for each in domains)
        is_text = listed <= {str, type(None)} and all(isinstance(d, Constants | String) for d in domains)
        self._may_be_json = not is_text
        is_object = is_always_there and len(objects) == len(forms)
        self._members: dict[str, Part] = {}
        for key in dict.fromkeys(key for each in objects if len(keys) < _DEPTH for key in each.keys):
            is_needed = all(key in each.required for each in objects)
            self._members[key] = Part(schema, (*keys, key), is_needed, is_object and is_needed)
        self.has_column = not (is_object and self._members) or any(form.extras for form in forms)

    def walk(self) -> Iterator["Part"]:
        yield self
        for member in self._members.values():
            yield from member.walk()

    def split(self, value: Any) -> Iterator[tuple[Keys, Any]]:
        """What goes in each column. Members that have none stay together, in that of their object."""
        if not isinstance(value, dict):
            yield self.keys, value
            return
        for key in value.keys() & self._members:
            yield from self._members[key].split(value[key])
        rest = {key: member for key, member in value.items() if key not in self._members}
        if rest or (not value and self.has_column):
            yield self.keys, rest

    def write(self, value: Any) -> str:
        if value is _MISSING or (value is None and self._is_always_there):
            return ""
        if not isinstance(value, str):
            return dump_json(value)
        return f"'{value}" if self._needs_apostrophe(value) else value

    def read(self, cells: Mapping[Keys, str]) -> Any:
        """The value in these cells, which `write` made or a person typed. An object may have one column."""
        own = cells.get(self.keys, "")
        if not any(cells.get(part.keys, "").strip() for part in self.walk()):
            if not self._is_required:
                return _MISSING
            if self._may_be_null:
                return None
            if self._may_be_list or not self._members:
                return [] if self._may_be_list else own
        if own.startswith("'") and self._needs_apostrophe(own[1:]):  # Others are text, as in 'Tis.
            return own[1:]
        rest = self._parse(own) if own.strip() else {}
        if not isinstance(rest, dict):
            return rest
        shown = (key for key, each in self._members.items() if any(p.keys in cells for p in each.walk()))
        members = {key: self._members[key].read(cells) for key in shown}
        return {key: value for key, value in members.items() if value is not _MISSING} | rest

    def lacking(self, cells: Mapping[Keys, str]) -> list[Keys]:
        """The fields that no column holds."""
        if self.keys in cells:
            return []
        if not self._members:
            return [self.keys]
        return [keys for member in self._members.values() for keys in member.lacking(cells)]

    def _needs_apostrophe(self, text: str) -> bool:
        if _FORMULA.match(text):
            return True
        if text.strip():
            return not isinstance(self._parse(text), str)
        return not self._is_always_there or self._may_be_null or self._may_be_list or bool(self._members)

    def _parse(self, cell: str) -> Any:
        if cell == "null" and self._may_be_null:
            return None
        if self._may_be_bool and cell.lower() in ("true", "false"):  # Excel writes TRUE.
            return cell.lower() == "true"
        with suppress(ValueError):
            if self._may_be_json and not isinstance(value := load_json(cell), str):
                return value
        return cell


class Table:
    """The format of results as rows: `labels`, a column for each part of the value, and `others`."""

    def __init__(
        self,
        separator: str,
        labels: Sequence[str],
        schema: Constraint[Any] | None,
        others: Sequence[str],
        has_confidence: bool,
    ) -> None:
        self._separator, self._root, self._text = separator, Part(schema), Part()
        self._recorded = [*labels, *others, "error", "finish_reason"]
        parts = {part.keys: part for part in self._root.walk() if part.has_column and schema is not None}
        self._names = name_columns(parts, self._recorded)
        self._parts = {name: parts[keys] for keys, name in self._names.items()}
        confidences = [confidence_column(name) for name in self._parts if has_confidence]
        self._columns = [*labels, *self._parts, *others, *confidences, *REMARKS, "finish_reason"]
        # Without the mark, Excel takes UTF-8 for the system's own encoding.
        self.header = "\ufeff" + self._join([self._text.write(name) for name in self._columns])

    def start(self, line: int) -> str:
        """How the result for this line of the input begins."""
        return f"{line}{self._separator}"

    def write(self, record: dict[str, Any], result: Result[Any]) -> str:
        row = {}
        if "value" in record:
            parts = dict(self._root.split(record["value"]))
            if not parts.keys() <= self._names.keys():
                raise UsageError("A value has keys that its schema lacks: give --output a .jsonl file.")
            row = flat_row(result, parts, self._names)
        row |= {name: record[name] for name in self._recorded if record.get(name, []) != []}
        return self._join([self._parts.get(n, self._text).write(row.get(n, _MISSING)) for n in self._columns])

    def read(self, text: str) -> dict[str, Any]:
        """The record that a row was made from, with its labels as cells. Raises `ValueError`."""
        try:
            cells = dict(zip(self._columns, next(csv.reader([text], delimiter=self._separator)), strict=True))
        except csv.Error as error:
            raise ValueError(error) from None
        record: dict[str, Any] = {name: cells[name] for name in self._recorded}
        if not cells["error"]:
            del record["error"]
        record["tool_calls"] = load_json(record.get("tool_calls") or "[]")
        if self._parts and not record["tool_calls"]:
            record["value"] = self._root.read({keys: cells[name] for keys, name in self._names.items()})
        return record

    def label(self, value: Any) -> Any:
        """A label as `read` gives it."""
        return self._text.write(value).encode(errors="backslashreplace").decode()

    def _join(self, cells: list[str]) -> str:
        quoted = ('"{}"'.format(c.replace('"', '""')) if _NEEDS_QUOTES.search(c) else c for c in cells)
        return self._separator.join(quoted) + "\n"
