"""Prompts and examples, from JSON Lines, a list in JSON or YAML, a table, a folder or a batch file."""

import hashlib
import json
import os
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from bytegate.cli import batch_file, files
from bytegate.cli.cells import Part
from bytegate.cli.csv_input import read_table
from bytegate.cli.files import STDIN, name_of
from bytegate.cli.terminal import say
from bytegate.labelled.rows import written
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.json_text import dump_json, load_json, load_json_at

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROMPT_KEYS = ("prompt", "messages")
_RESULT_KEYS = {"line", "digest", "value", "error", "text", "probabilities", "fields", "reasoning"}
_RESULT_KEYS |= {"tool_calls", "finish_reason", "usage", "trace", "prompt_text"}


class Row(NamedTuple):
    """One prompt of a file. `labels` go into its result, to tell the two belong together."""

    prompt: str | list[Any] | None  # None if it is null or blank, as an export leaves a missing value.
    labels: dict[str, Any]
    request: batch_file.Request | None = None  # If the row is one of OpenAI's.


class _Record(NamedTuple):
    number: int
    value: Any
    unit: str = "line"


@dataclass
class Reader:
    """The options that say how to read rows."""

    fields: Sequence[str] = ()
    keep: Sequence[str] = ()
    encoding: str | None = None
    quoted: bool | None = None

    @property
    def labels(self) -> list[str]:
        """All that a row may have."""
        return list(dict.fromkeys(["line", "id", *map(_label, self.keep), "digest"]))

    def rows(self, path: str, note: Callable[[str], None] = say) -> Iterator[Row]:
        """As they are asked for. `note` hears of lines that are left out."""
        first = None
        for number, given, unit in self._records(path, self.fields or _PROMPT_KEYS, note):
            where, request = f"{name_of(path)}, {unit} {number}", None
            if not self.fields and batch_file.is_request(given):
                request = batch_file.read_request(given, where, first)
                first = first or request
                given = given | {"id": given["custom_id"], "prompt": request.prompt}
            elif first:
                raise UsageError(f"{where} is no request, as those before it are: give it a file of its own.")
            prompt = _prompt(given, self.fields, where)
            kept = {_label(name): given[key] for name in ("id", *self.keep) if (key := _key(given, name))}
            # The NaN of a missing number is null in a result, which is JSON.
            kept = json.loads(json.dumps(kept), parse_constant=lambda _: None)
            yield Row(prompt, {"line": number, **kept, "digest": digest_of(prompt)}, request)

    def count(self, path: str) -> int | None:
        """Also checks the rows, so that a bad one stops a job before it starts. None for a pipe."""
        if path == STDIN or (os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))):
            return None
        total, absent = 0, list(self.keep)
        for row in self.rows(path, note=lambda _: None):
            total, absent = total + 1, [key for key in absent if _label(key) not in row.labels]
        if total and absent:
            raise UsageError(f"No row of {path} has the key {absent[0]!r}: give --keep one key each time.")
        return total

    def examples(self, path: str, output: Constraint[Any] | None) -> list[tuple[str, Any]]:
        return [row for _, row in self.labelled(path, output)]

    def labelled(self, path: str, output: Constraint[Any] | None) -> list[tuple[int, tuple[str, Any]]]:
        """Each row's line, with its text and a value that the output allows."""
        rows, root = [], Part(output)
        for number, given, unit in self._records(path, [*self.fields, "prompt"], say):
            where = f"{name_of(path)}, {unit} {number}"
            fields = self.fields if all(_key(given, name) for name in self.fields) else ()
            prompt = _prompt(given, fields, where) if fields or _key(given, "prompt") else None
            if not isinstance(prompt, str):
                readings = []
            elif files.separator_of(path):
                asked = [_key(given, name) for name in fields or ["prompt"]]
                readings = _readings({name: given[name] for name in given if name not in asked}, root, where)
            else:
                readings = [given[key]] if (key := _key(given, "value")) else []
            if not (readings and isinstance(prompt, str)):
                raise UsageError(f'{where} is no example: give it a "prompt" with some text, and a "value".')
            rows.append((number, (prompt, _first_allowed(readings, output, where))))
        if not rows:
            raise UsageError(f"{name_of(path)} has no examples: add some rows.")
        return rows

    def _records(self, path: str, columns: Sequence[str], note: Callable[[str], None]) -> Iterator[_Record]:
        """A list that is all of its file holds the records, unless it is plainly one conversation."""
        if os.path.isdir(path):
            return (_Record(n, self._document(path, name), "file") for n, name in enumerate(_walk(path), 1))
        if files.separator_of(path):
            return (_Record(*row) for row in read_table(path, columns, self.encoding, self.quoted, note))
        if path.lower().endswith(files.YAML):
            text = files.read_text(path, encoding=self.encoding)
            records = iter([_Record(1, files.parse_document(text, path))])
        else:
            records = _values(path, self.encoding)
        firsts = [*islice(records, 1)]
        items = firsts[0].value if firsts else None
        if isinstance(items, list) and (self.fields or not _is_conversation(items)):
            firsts += islice(records, 1)
            if not firsts[1:]:
                firsts = [_Record(number, item, "item") for number, item in enumerate(items, 1)]
        return chain(firsts, records)

    def _document(self, folder: str, name: str) -> dict[str, str]:
        text = files.read_text(os.path.join(folder, name), encoding=self.encoding)
        return {"id": name, "prompt": text.removesuffix("\n")}


def digest_of(prompt: Any) -> str:
    return hashlib.sha256(json.dumps(prompt, sort_keys=True).encode()).hexdigest()[:12]


def _label(key: str) -> str:
    return f"input_{key}" if key in _RESULT_KEYS else key


def _key(record: Any, name: str) -> str | None:
    """The record's key for `name`: that very one, or else one in another letter case."""
    if not isinstance(record, dict):
        return None
    alike = (key for key in record if isinstance(key, str) and key.casefold() == name.casefold())
    return name if name in record else next(alike, None)


def _readings(row: dict[str, str | None], root: Part, where: str) -> list[Any]:
    """What a table's row may mean. It has a column for each field, or all its JSON under `value`."""
    columns = {}
    for part in root.walk():
        name = ".".join(part.keys) or "value"
        if key := _key(row, f"value.{name}") or _key(row, name):
            columns[part.keys] = key
    if short := [key for key in columns.values() if row[key] is None]:
        raise UsageError(f"{where} is no example: it ends before its {short[0]!r}. Give it every cell.")
    cells = {keys: row[key] or "" for keys, key in columns.items()}

    readings = []
    if len({*columns.values()}) == 1 and () in cells and root.is_json:
        with suppress(ValueError):
            readings.append(load_json(cells[()]))
    if () in columns and columns[()] == columns.get(("value",)):  # It is a field's own name.
        del cells[()]
    if not (lacking := root.lacking(cells)):
        return [*readings, root.label(cells), *([cells[()]] if () in cells else [])]
    if not readings:
        names = reprlib.repr([".".join(keys) or "value" for keys in lacking])
        raise UsageError(
            f"{where} is no example: it has no column for {names}. Add one, even if it is empty."
        )
    return readings


def _first_allowed(readings: list[Any], output: Constraint[Any] | None, where: str) -> Any:
    """A cell holds JSON or else text, and the constraint says which `90210` is."""
    faults = []
    for value in readings:
        try:
            written(value, output, where)
            return value
        except UsageError as error:
            faults.append(error)
    raise faults[0]


def _walk(folder: str) -> Iterator[str]:
    """The files in a folder and below it, by name, but for hidden ones."""
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
        if os.path.isdir(inner := os.path.join(folder, name)):
            yield from (f"{name}/{rest}" for rest in _walk(inner))
        else:
            yield name


def _is_conversation(items: list[Any]) -> bool:
    are_messages = all(
        isinstance(i, dict) and i.keys().isdisjoint(("id", "prompt", "messages")) for i in items
    )
    roles = [item.get("role") for item in items] if are_messages else []
    return bool(roles) and all(role in _ROLES for role in roles) and ("user", "user") not in pairwise(roles)


def _values(path: str, encoding: str | None) -> Iterator[_Record]:
    """One JSON value after another. They may span lines only if the first does."""
    lines, line, may_span = files.read_lines(path, encoding), 1, None
    for text in lines:
        while rest := text.lstrip():
            first = line + text.count("\n", 0, -len(rest))
            try:
                value, end = load_json_at(text, len(text) - len(rest), finite=False)
            except json.JSONDecodeError as error:
                is_cut = may_span is not False and not text[error.pos :].strip()
                if is_cut and (more := "".join(islice(lines, text.count("\n")))):
                    text, may_span = text + more, True
                    continue
                before = text[: error.pos].rstrip("\n" * (error.pos == len(text))).split("\n")
                where = f"line {line + len(before) - 1}, column {len(before[-1]) + 1}"
                reason, fix = error.msg.removesuffix(" at"), "Give JSON Lines, a JSON list, or a .csv file"
                files.refuse_json(path, where, reason, text[error.pos :], fix)
            except ValueError as error:
                raise UsageError(f"{name_of(path)}, from line {first}: {error}. Correct it.") from None
            yield _Record(first, value)
            text, line, may_span = text[end:], line + text.count("\n", 0, end), bool(may_span)
        line += text.count("\n")


def _prompt(given: Any, fields: Sequence[str], where: str) -> str | list[Any] | None:
    """Several fields make one text, in which each stands after its name."""
    if isinstance(given, dict):
        keys = {name: key for name in fields or _PROMPT_KEYS if (key := _key(given, name))}
        filled = {name: given[key] for name, key in keys.items() if not _is_missing(given[key])}
        absent = [name for name in fields or _PROMPT_KEYS if name not in keys]
        if absent if fields else (not keys or len(filled) > 1):
            fault = f"no {' or '.join(map(repr, absent))}" if absent else "both 'prompt' and 'messages'"
            fix = f"name one of its keys {reprlib.repr(list(given))} with --field"
            other = ', or write one conversation as {"messages": [...]}' * ("role" in given)
            raise UsageError(f"{where} has {fault}: {fix}{other}.")
        if len(fields) > 1:
            given = "\n".join(f"{n}: {v if isinstance(v, str) else dump_json(v)}" for n, v in filled.items())
        else:
            given = next(iter(filled.values()), None)
    if _is_missing(given):
        return None
    is_messages = isinstance(given, list) and all(isinstance(m, dict) and "role" in m for m in given)
    if not isinstance(given, str) and not (given and is_messages):
        raise UsageError(
            f"{where} has the prompt {reprlib.repr(given)}: "
            "give a string or a list of messages, one prompt on each line."
        )
    return given


def _is_missing(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())
