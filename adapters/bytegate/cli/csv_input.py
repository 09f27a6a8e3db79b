"""The rows of a CSV or TSV file, as people and programs save one.

The caller says which columns it needs. The first line that names one is the header, and that settles the
separator too, and what is only a title above the table.
"""

import csv
import re
import reprlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple, NoReturn

from bytegate.cli import files
from bytegate_grammars.errors import UsageError
from bytegate_grammars.escaping import excerpt

_HEAD_LINES = 50  # Where the header must be. Reports put a few dozen lines of details above theirs.
_SEPARATORS = ",;\t|"
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *+"((?:[^"]|"")*+)"(?![^\t\n])')  # Between tabs.
_HOW_TO_QUOTE = "Put each cell with a separator or a quote in double quotes, and double the quotes inside it"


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
    csv.field_size_limit(2**31 - 1)  # The most that Windows takes. Lines have a limit of their own.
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
        lines, quoted = iter(whole), _has_quoted_cells(path, whole[start:], start, len(names))
        if not quoted and any(line.count('"') % 2 for line in whole):
            note(f"{path} has a row on each line, so quotes are read as text: add --quoted if they are not.")

    number, header = 0, _folded(names)
    for line in lines:
        first = number = number + 1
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
            quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
            skipinitialspace=is_padded,
            strict=True,
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            _refuse(path, first, str(error), f"{_HOW_TO_QUOTE}, or add --unquoted if quotes are only text")
        number += reader.line_num - 1
        if first == start + 1:
            continue
        if quoted is None and _could_be_rows(cells, separator):
            quoted = True  # So that it is said once.
            note(f"{path}, lines {first} to {number} are one row: add --unquoted if their quotes are text.")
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
    above = [read(n, header.separator) for n in range(start)[-2 if header.width == 1 else -1 :]]
    if len(above) > (header.width == 1) and all(h.width == header.width and not h.is_spaced for h in above):
        fix = "Put an empty line above it if it is the header, or else name a column with --field"
        _refuse(path, start + 1, f"{reprlib.repr(named)} looks like the header, but has rows above it", fix)
    return header


def _has_quoted_cells(path: str, lines: list[str], skipped: int, width: int) -> bool:
    """Whether quotes between tabs enclose cells, as spreadsheets write them, or are text, as in a dump."""
    text = "".join(lines)
    cells = list(_QUOTED_CELL.finditer(text))
    has_loose_quote = '"' in _QUOTED_CELL.sub("", text)
    if not has_loose_quote and any('""' in cell[1] or cell.start() == 0 for cell in cells):
        return True  # Only a writer of quotes doubles them, or puts them around the header.
    lines_are_rows = all(line.count("\t") == width - 1 for line in lines if line.strip())
    for cell in cells:
        is_alone = "\t" not in text[cell.start() - 1] + text[cell.end() : cell.end() + 1]
        if "\n" not in cell[1] or not (lines_are_rows or is_alone or re.search(r"[^\n\t]\t", cell[1])):
            continue  # It cannot have swallowed whole rows.
        if lines_are_rows and width > 1 and "\n\t" not in cell[1]:
            return False
        first, last = (skipped + 1 + text.count("\n", 0, at) for at in cell.span())
        fault = f"a quote opens here and closes in line {last}, so these lines are one row or several"
        _refuse(path, first, fault, "Add --quoted for one, or --unquoted for several")
    return not (lines_are_rows and (has_loose_quote or any("\t" in cell[1] for cell in cells)))


def _could_be_rows(cells: list[str], separator: str) -> bool:
    """Whether each line of this row has the separators of a whole row, as between two stray quotes."""
    lines = separator.join(cells).split("\n")
    return len(lines) > 1 and all(line.count(separator) == len(cells) - 1 > 0 for line in lines)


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
