"""The file of a batch's results. They are added in the input's order, so a killed job leaves a prefix.

`--resume` goes on from that prefix, if it fits the input and this job could have given each result in it.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NoReturn

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

import bytegate
from bytegate.cli.files import separator_of
from bytegate.cli.rows import Row, digest_of
from bytegate.cli.tables import Table
from bytegate.cli.terminal import count, json_line, say
from bytegate.requests.results import Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, GenerationError, UsageError
from bytegate_grammars.json_text import Path, dump_json, members_of, pointer_to
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.toolcalls.tools import as_tools

Check = Callable[[dict[str, Any]], None]  # Raises `GenerationError` for a result that a job cannot give.

_OTHER_INPUT = "Give the --input and --field that it was made with"
_OTHER_CONSTRAINT = "Give the constraint and options that it was made with"


class JsonLines:
    """The format of results as lines of JSON, with the methods of a `Table`."""

    header = ""

    def start(self, line: int) -> str:
        return f'{{"line": {line}, '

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
        with self._opened("a+b") as file:
            self._size = file.tell()
            file.seek(0)
            is_json = file.read(1) == b"{"  # Release 0.2.0 wrote JSON Lines under any name.
        self._format = table if table and not is_json else JsonLines()

    def open(self, rows: Iterator[Row], resume: bool, check: Check) -> Iterator[Row]:
        """The rows that lack a result. A last result that was cut short is dropped, and its row is one."""
        if self._size and not resume:
            fix = "add --resume to go on with it, or delete it to start again"
            raise UsageError(f"{self.path} exists: {fix}.")
        whole, cut_short = self._read(rows, check)
        if whole < self._size:
            with self._appending() as file:
                self._size = file.truncate(whole)
        return chain([cut_short] if cut_short else [], rows)

    def write(self, record: dict[str, Any], result: Result[Any]) -> None:
        text = ("" if self._size else self._format.header) + self._format.write(record, result)
        with self._appending() as file:
            self._size += file.write(text.encode(errors="backslashreplace"))

    def _read(self, rows: Iterator[Row], check: Check) -> tuple[int, Row | None]:
        """The size of the whole results, and the row of one that follows them."""
        whole, header = 0, self._format.header.encode(errors="backslashreplace")
        for number, data, is_whole in self._entries():
            size, row = len(data), None
            data = data if is_whole else data.rstrip(b"\0")  # A crash can leave zeros.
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
        with self._opened("rb") as file:
            for line in file:
                lines.append(line)
                quotes += line.count(b'"') if self._format.header else 0
                if quotes % 2 == 0:
                    yield first, b"".join(lines), line.endswith(b"\n")
                    first, lines = first + len(lines), []
        if lines:
            yield first, b"".join(lines), False

    def _match(self, data: bytes, is_whole: bool, number: int, rows: Iterator[Row], check: Check) -> Row:
        """Takes the next row, and makes sure that `data` is its result, or the start of that."""
        try:
            record = self._format.read(data.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            for row in rows if not is_whole else ():
                start = self._format.start(row.labels["line"]).encode()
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
        expected = {key: [row.labels.get(key)] for key in ("line", "id", "digest") if key in record}
        if "digest" in record and isinstance(row.prompt, str) and row.prompt.startswith(" "):
            expected["digest"].append(digest_of(row.prompt.lstrip(" ")))  # Release 0.2.0 dropped an indent.
        for key, values in expected.items():
            if record[key] not in map(self._format.label, values):
                place = f"the row at line {row.labels['line']} of the input"
                self._refuse(number, f"has another {key} than {place}")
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
        with self._opened("ab") as file:
            if file.tell() != self._size:
                fix = "stop any other job, and use --resume"
                raise UsageError(f"Something else has changed {self.path}: {fix}.")
            yield file

    @contextmanager
    def _opened(self, mode: str) -> Iterator[Any]:
        try:
            with open(self.path, mode) as file:
                yield file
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
    """The file for a job's results, in the format that its name asks for, and the rows that it lacks."""
    if python_type is not None and isinstance(output, JsonConstraint):
        # Its values are stored as it writes them, which need not be as it reads them.
        with suppress(PydanticUserError, ConstraintError):
            written = TypeAdapter(python_type).json_schema(mode="serialization", schema_generator=_Written)
            output = bytegate.json_schema(written, extra_keys=output.extra_keys)
    tools, table = {tool.name: tool for tool in as_tools(options.get("tools", ()))}, None
    if separator := separator_of(path):
        texts = [] if output else ["text"]
        others = ["text", "tool_calls"] if tools else texts
        table = Table(separator, labels, output, others, options.get("logprobs", False))
    file = OutputFile(path, table)
    rows = file.open(rows, resume, partial(_check_result, output, tools))
    if file.done:
        unsure = f" {file.undigested:,} have no digest, and match by line and id alone."
        say(f"{path} has {count(file.done, 'result')} already.{unsure if file.undigested else ''}")
    return file, rows


class _Written(GenerateJsonSchema):
    """The schema of a validated value: defaults are filled in, and a validator may have left its bounds."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        is_always_there = field["type"] != "typed-dict-field" and not field.get("serialization_exclude_if")
        return is_always_there or super().field_is_required(field, total)

    def function_after_schema(self, schema: Any) -> Any:
        inner = super().function_after_schema(schema)
        if "$ref" in inner or "properties" in inner:
            return inner
        return {key: inner[key] for key in inner.keys() & {"type"}}

    function_wrap_schema = function_after_schema

    def generate_inner(self, schema: Any) -> Any:
        """Pydantic writes what JSON Schema's formats forbid, such as a time with no zone."""
        inner = super().generate_inner(schema)
        return {key: value for key, value in inner.items() if key != "format" or value == "date"}


def _check_result(output: Constraint[Any] | None, tools: dict[str, Any], record: dict[str, Any]) -> None:
    if "error" in record:
        return
    if calls := record.get("tool_calls"):
        for call in calls:
            if not (isinstance(call, dict) and call.get("name") in [*tools]):
                raise GenerationError("It calls a tool that the job lacks.")
            tools[call["name"]].arguments(dump_json(call.get("arguments")))
    elif output is None:
        if "value" in record:
            raise GenerationError("It is a value, and the job gives free text.")
    elif "value" not in record:
        raise GenerationError("It is free text, and the job gives a value.")
    elif isinstance(output, JsonConstraint):
        output.parse(dump_json(record["value"]))
        _refuse_unlisted(output, record["value"], ())
    elif isinstance(record["value"], str):
        output.parse(record["value"])
    else:
        raise GenerationError("It is JSON, and the job gives text.")


def _refuse_unlisted(schema: JsonConstraint, value: Any, path: Path) -> None:
    """A schema allows keys that it does not list, but a model may not write them."""
    if not _has_place(schema, path):
        raise GenerationError(f"The schema does not list {pointer_to(*path)}.")
    for key, member in members_of(value):
        _refuse_unlisted(schema, member, (*path, key))


@lru_cache(4096)  # Every row asks about the same few places.
def _has_place(schema: JsonConstraint, path: Path) -> bool:
    return bool(schema.plan.forms_at(path))
