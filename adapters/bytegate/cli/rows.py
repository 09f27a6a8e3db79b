"""Files of prompts and of examples: JSON Lines, one list in JSON or YAML, or a table."""

import csv
import hashlib
import json
import os
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from bytegate.cli import files
from bytegate.cli.files import MOST_CHARACTERS, STDIN, name_of
from bytegate_grammars.errors import UsageError
from bytegate_grammars.json_text import load_json, load_json_at

_TABLES = (".csv", ".tsv")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESULT_KEYS = {"line", "digest", "value", "error", "text", "probabilities", "fields", "reasoning"}
_RESULT_KEYS |= {"tool_calls", "finish_reason", "usage", "trace"}


class Row(NamedTuple):
    """One prompt of a file. `labels` go into its result, to tell the two belong together."""

    prompt: str | list[Any] | None  # None if it is null or blank, as an export leaves a missing value.
    labels: dict[str, Any]


class _Record(NamedTuple):
    number: int
    value: Any
    unit: str = "line"


def read_rows(path: str, field: str | None, keep: Sequence[str] = ()) -> Iterator[Row]:
    """As they are asked for."""
    for number, given, unit in _records(path, field):
        prompt = _prompt(given, field, f"{name_of(path)}, {unit} {number}")
        # The NaN of a missing number is null in a result, which is JSON.
        kept = {_label(key): given[key] for key in ("id", *keep) if isinstance(given, dict) and key in given}
        kept = json.loads(json.dumps(kept), parse_constant=lambda _: None)
        digest = hashlib.sha256(json.dumps(prompt, sort_keys=True).encode()).hexdigest()[:12]
        yield Row(prompt, {"line": number, **kept, "digest": digest})


def count_rows(path: str, field: str | None, keep: Sequence[str]) -> int | None:
    """Also checks them, so that a bad one stops a job before it starts. None for a pipe."""
    if path == STDIN or (os.path.exists(path) and not os.path.isfile(path)):
        return None
    total, absent = 0, list(keep)
    for row in read_rows(path, field, keep):
        total, absent = total + 1, [key for key in absent if _label(key) not in row.labels]
    if total and absent:
        raise UsageError(f"No row of {path} has the key {absent[0]!r}: give --keep one key each time.")
    return total


def read_examples(path: str, field: str | None, are_json: bool) -> list[tuple[str, Any]]:
    examples = []
    for number, given, unit in _records(path, field):
        prompt = given.get(field, given.get("prompt")) if isinstance(given, dict) else None
        if not (isinstance(prompt, str) and "value" in given):
            raise UsageError(f'{name_of(path)}, {unit} {number}: write {{"prompt": "...", "value": ...}}.')
        value = given["value"]
        with suppress(ValueError):  # A cell holds JSON, or a string without its quotes.
            value = load_json(value) if are_json and path.lower().endswith(_TABLES) else value
        examples.append((prompt, value))
    return examples


def _label(key: str) -> str:
    return f"input_{key}" if key in _RESULT_KEYS else key


def _records(path: str, field: str | None) -> Iterator[_Record]:
    """A list that is all of its file holds the records, unless it is plainly one conversation."""
    if path.lower().endswith(files.YAML):
        records = iter([_Record(1, files.parse_document(files.read_text(path), path))])
    else:
        records = _table(path) if path.lower().endswith(_TABLES) else _values(path)
    firsts = [*islice(records, 1)]
    if firsts and isinstance(items := firsts[0].value, list) and (field or not _is_conversation(items)):
        firsts += islice(records, 1)
        if not firsts[1:]:
            firsts = [_Record(number, item, "item") for number, item in enumerate(items, 1)]
    return chain(firsts, records)


def _is_conversation(items: list[Any]) -> bool:
    are_messages = all(
        isinstance(i, dict) and i.keys().isdisjoint(("id", "prompt", "messages")) for i in items
    )
    roles = [item.get("role") for item in items] if are_messages else []
    return bool(roles) and all(role in _ROLES for role in roles) and ("user", "user") not in pairwise(roles)


def _values(path: str) -> Iterator[_Record]:
    """One JSON value after another. They may span lines only if the first does."""
    lines, line, may_span = files.read_lines(path), 1, None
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


def _table(path: str) -> Iterator[_Record]:
    lines, head = files.read_lines(path), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    csv.field_size_limit(MOST_CHARACTERS)
    delimiter = max(",;\t", key="".join(head).count)
    reader = csv.reader(chain(head, lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    names: list[str] = []
    number = 1
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass
            elif not names:
                names = [cell.strip() for cell in cells]
                if len({*names} - {""}) < len([*filter(None, names)]):
                    raise csv.Error("two columns have the same name")
            elif any(cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells under the heads {reprlib.repr(names)}")
            else:
                row = dict(zip(names, chain(cells, [None] * len(names)), strict=False))
                ours = {name.lower(): row[name] for name in row if name.lower() in ("id", "prompt", "value")}
                yield _Record(number, ours | row)
            number = reader.line_num + 1
    except csv.Error as error:
        fix = "Start with a row of names, and put each cell with a separator or a quote in double quotes"
        raise UsageError(f"{path}, line {number}: {error}. {fix}.") from None


def _prompt(given: Any, field: str | None, where: str) -> str | list[Any] | None:
    if isinstance(given, dict):
        names = [field] if field else ["prompt", "messages"]
        found = [name for name in names if name in given]
        found = [name for name in found if not _is_missing(given[name])] or found[:1]
        if len(found) != 1:
            fault = "both 'prompt' and 'messages'" if found else f"no {' or '.join(map(repr, names))}"
            fix = f"name one of its keys {reprlib.repr(list(given))} with --field"
            other = ', or write one conversation as {"messages": [...]}' * ("role" in given)
            raise UsageError(f"{where} has {fault}: {fix}{other}.")
        given = given[found[0]]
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
