"""The file of a batch's results. They are added in the input's order, so a killed job leaves a prefix."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

from bytegate.cli.csv_output import Table
from bytegate.cli.files import separator_of
from bytegate.cli.rows import Row, digest_of
from bytegate.cli.terminal import count, json_line, say
from bytegate.requests.results import Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import GenerationError, UsageError

_OTHER_INPUT = "Give the --input and --field that it was made with"
_OTHER_CONSTRAINT = "Give the constraint and options that it was made with"


class JsonLines:
    """The same methods as a `Table` has, for a line of JSON."""

    header = ""

    def start(self, labels: dict[str, Any]) -> str:
        return f'{{"line": {labels["line"]}, '

    def write(self, record: dict[str, Any], result: Result[Any]) -> str:
        return json_line(record)

    def read(self, text: str) -> Any:
        return json.loads(text)

    def label(self, value: Any) -> Any:
        return value


class OutputFile:
    def __init__(self, path: str, table: Table | None = None) -> None:
        self.path = path
        self.done = self.failed = self.undigested = 0  # Of the results that it held already.
        if os.path.exists(path) and not os.path.isfile(path):
            raise UsageError(f"{path} is no plain file: name one, or leave out --output and redirect stdout.")
        with self._failing(), open(path, "a+b") as file:
            self._size = file.tell()
            file.seek(0)
            is_json = file.read(1) == b"{"  # Release 0.2.0 wrote JSON Lines under any name.
        self._format = table if table and not is_json else JsonLines()

    def open(
        self, rows: Iterator[Row], resume: bool, check: Callable[[dict[str, Any]], None]
    ) -> Iterator[Row]:
        """The rows that lack a result. A last result that was cut short is dropped, and its row is one.

        `check` raises `GenerationError` for an earlier result that this job could not have given.
        """
        if self._size and not resume:
            raise UsageError(
                f"{self.path} exists: add --resume to go on with it, or delete it to start again."
            )
        with self._failing():
            whole, cut_short = self._read(rows, check)
            if whole < self._size:
                with self._appending() as file:
                    self._size = file.truncate(whole)
        return chain([cut_short] if cut_short else [], rows)

    def write(self, record: dict[str, Any], result: Result[Any]) -> None:
        text = ("" if self._size else self._format.header) + self._format.write(record, result)
        with self._failing(), self._appending() as file:
            self._size += file.write(text.encode(errors="backslashreplace"))

    def _read(self, rows: Iterator[Row], check: Callable[[dict[str, Any]], None]) -> tuple[int, Row | None]:
        """The size of the whole results, and the row of one that follows them."""
        whole, header = 0, self._format.header.encode(errors="backslashreplace")
        for number, data, is_whole in self._entries():
            data, size = data if is_whole else data.rstrip(b"\0"), len(data)  # A crash can leave zeros.
            row = None
            if header and not whole:
                if not header.startswith(data):
                    self._refuse(number, "has other columns than this job writes", _OTHER_CONSTRAINT)
            elif data.strip(b"\0").strip():
                row = self._match(data.lstrip(b"\0"), is_whole, number, rows, check)
            if not is_whole:
                return whole, row
            whole += size
        return whole, None

    def _entries(self) -> Iterator[tuple[int, bytes, bool]]:
        """Each result's line, its bytes, and whether all are there. A table's cell may span lines."""
        first, lines, quotes = 1, [], 0
        with open(self.path, "rb") as file:
            for line in file:
                lines.append(line)
                quotes += line.count(b'"') if self._format.header else 0
                if quotes % 2 == 0:
                    yield first, b"".join(lines), line.endswith(b"\n")
                    first, lines = first + len(lines), []
        if lines:
            yield first, b"".join(lines), False

    def _match(
        self, data: bytes, is_whole: bool, number: int, rows: Iterator[Row], check: Callable[[Any], None]
    ) -> Row:
        """Takes the next row, and makes sure that `data` is its result, or the start of that."""
        try:
            record = self._format.read(data.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            for row in rows if not is_whole else ():
                start = self._format.start(row.labels).encode()
                if start.startswith(data) or data.startswith(start):
                    return row
                if row.prompt is not None:
                    break
            self._refuse(number, "is not the next result, in UTF-8")
        if not (isinstance(record, dict) and {"line", "finish_reason"} <= record.keys()):
            self._refuse(number, "is not a result")
        for row in rows:
            # An empty row may lack a result, as release 0.2.0 gave an empty cell none.
            if row.prompt is not None or record["line"] == self._format.label(row.labels["line"]):
                break
        else:
            self._refuse(number, "is a result after the input's last row")
        for key in ("line", "id", "digest"):
            if key in record and record[key] != self._format.label(row.labels.get(key)):
                # Release 0.2.0 took the indent off a cell.
                if key == "digest" and record[key] == digest_of(str(row.prompt).lstrip(" ")):
                    continue
                self._refuse(
                    number, f"has another {key} than the row at line {row.labels['line']} of the input"
                )
        try:
            check(record)
        except GenerationError as error:
            fault = f"has a result that this job does not allow. {str(error).removesuffix('.')}"
            self._refuse(number, fault, _OTHER_CONSTRAINT)
        if is_whole:
            self.done += 1
            self.failed += "error" in record
            self.undigested += "digest" not in record
        return row

    def _refuse(self, number: int, fault: str, fix: str = _OTHER_INPUT) -> NoReturn:
        message = f"Cannot resume {self.path}: its line {number} {fault}. {fix}, or another --output."
        raise UsageError(message) from None

    @contextmanager
    def _appending(self) -> Iterator[Any]:
        with open(self.path, "ab") as file:
            if file.tell() != self._size:
                raise UsageError(
                    f"Something else has changed {self.path}: stop any other job, and use --resume."
                )
            yield file

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}.") from None


def open_output(
    path: str,
    rows: Iterator[Row],
    resume: bool,
    labels: list[str],
    output: Constraint[Any] | None,
    python_type: Any,
    options: dict[str, Any],
) -> tuple[OutputFile, Iterator[Row]]:
    """The file for a job's results, in the form that its name asks for, and the rows that it lacks."""
    from bytegate.cli.stored import Stored  # It imports Pydantic, which is slow and which few runs need.

    stored, table = Stored(output, python_type, options.get("tools", ())), None
    if separator := separator_of(path):
        others = ["text", "tool_calls"] if options.get("tools") else [] if output else ["text"]
        table = Table(separator, labels, stored.schema, others, options.get("logprobs", False))
    file = OutputFile(path, table)
    rows = file.open(rows, resume, stored.check)
    if file.done:
        unsure = f" {file.undigested:,} have no digest, and match by line and id alone."
        say(f"{path} has {count(file.done, 'result')} already.{unsure if file.undigested else ''}")
    return file, rows
