"""The file of a batch's results. Each is one line, in the input's order, so a killed job leaves a prefix."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

from bytegate.cli.rows import Row
from bytegate.cli.terminal import json_line
from bytegate_grammars.errors import UsageError


class OutputFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.done = self.failed = self.undigested = 0  # Of the results that it held already.
        if os.path.exists(path) and not os.path.isfile(path):
            raise UsageError(f"{path} is no plain file: name one, or leave out --output and redirect stdout.")
        self._size = os.path.getsize(path) if os.path.isfile(path) else 0

    def open(self, rows: Iterator[Row], resume: bool) -> Iterator[Row]:
        """The rows that lack a result. A last line that was cut short is dropped, and its row is one."""
        if self._size and not resume:
            raise UsageError(
                f"{self.path} exists: add --resume to go on with it, or delete it to start again."
            )
        with self._failing():
            whole, cut_short = self._read(rows) if self._size else (0, None)
            with open(self.path, "ab") as file:
                if whole < self._size:
                    self._require_size(file.tell())
                    self._size = file.truncate(whole)
        return chain([cut_short] if cut_short else [], rows)

    def _read(self, rows: Iterator[Row]) -> tuple[int, Row | None]:
        """The size of the whole lines, and the row of a line that follows them."""
        whole = 0
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                text = line.strip(b"\0").strip()  # A crash of the machine can leave zeros.
                row = next(rows, None) if text else None
                record = self._record(text, row, number, line.endswith(b"\n")) if text else {}
                if not line.endswith(b"\n"):
                    return whole, row
                whole += len(line)
                self.done += bool(record)
                self.failed += "error" in record
                self.undigested += bool(record) and "digest" not in record
        return whole, None

    def write(self, record: dict[str, Any]) -> None:
        with self._failing(), open(self.path, "ab") as file:
            self._require_size(file.tell())
            self._size += file.write(json_line(record).encode())

    def _record(self, text: bytes, row: Row | None, number: int, is_whole: bool) -> dict[str, Any]:
        try:
            record = json.loads(text.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            start = b'{"line": %d, ' % row.labels["line"] if row else b"\n"
            if is_whole or not (start.startswith(text) or text.startswith(start)):
                self._refuse(number, "is not the next result, in UTF-8")
            return {}
        if not (isinstance(record, dict) and {"line", "finish_reason"} <= record.keys()):
            self._refuse(number, "is not a result")
        if row is None:
            self._refuse(number, "is a result after the input's last row")
        for key in "line", "id", *["digest"] * ("digest" in record):
            if record.get(key) != row.labels.get(key):
                self._refuse(
                    number, f"has another {key} than the row at line {row.labels['line']} of the input"
                )
        return record

    def _refuse(self, number: int, fault: str) -> NoReturn:
        fix = "Give the --input and --field that it was made with, or another --output"
        raise UsageError(f"Cannot resume {self.path}: its line {number} {fault}. {fix}.") from None

    def _require_size(self, size: int) -> None:
        if size != self._size:
            raise UsageError(f"Something else has changed {self.path}: stop any other job, and use --resume.")

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}.") from None
