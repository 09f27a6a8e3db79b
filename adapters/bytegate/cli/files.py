"""Reading the user's files as editors save them. The name `-` is standard input."""

import json
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.errors import UsageError
from bytegate_grammars.json_text import load_json

STDIN = "-"
_MOST_CHARACTERS = 4 * limits.SCHEMA_BYTES  # Room for the indentation of the largest schema.


class Row(NamedTuple):
    """One line of a prompt file. `labels` go into its result, to tell the two belong together."""

    prompt: str | list[Any] | None  # None if it is null or blank, as an export leaves a missing value.
    labels: dict[str, Any]


def name_of(path: str) -> str:
    return "standard input" if path == STDIN else path


def read_text(path: str, newline: str | None = None) -> str:
    with _open(path, newline) as file:
        return _checked(file.read(_MOST_CHARACTERS + 1), path)


def parse_json(text: str, path: str, line: int = 1, fix: str = "Correct or remove it") -> Any:
    """`line` is where in its file the text begins."""
    if not text.strip():
        raise UsageError(f"{name_of(path)} is empty, and should hold JSON.")
    try:
        return load_json(text)
    except json.JSONDecodeError as error:
        found = repr(text[error.pos :][:20]) if text[error.pos :] else "the end"
        raise UsageError(
            f"{name_of(path)}, line {line + error.lineno - 1}, column {error.colno}: "
            f"this is not JSON ({error.msg.removesuffix(' at')}), at {found}. {fix}."
        ) from None
    except ValueError as error:
        raise UsageError(f"{name_of(path)}, from line {line}: {error}. {fix}.") from None


def read_rows(path: str, field: str | None) -> Iterator[Row]:
    """The prompts of a JSON Lines file, read as they are asked for."""
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MOST_CHARACTERS + 1), ""), 1):
            if (
                line := _checked(line, path, number).lstrip("\ufeff").rstrip()
            ):  # `cat` keeps each file's mark.
                yield _row(
                    parse_json(line, path, number, "Put one whole JSON value on each line"),
                    field,
                    path,
                    number,
                )


def read_examples(path: str) -> list[tuple[str, Any]]:
    examples = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        match line.strip() and parse_json(line, path, number, "Put one whole JSON value on each line"):
            case {"prompt": str(prompt), "value": value}:
                examples.append((prompt, value))
            case _ if line.strip():
                raise UsageError(f'{name_of(path)}, line {number}: write {{"prompt": "...", "value": ...}}.')
    return examples


def count_rows(path: str, field: str | None) -> int | None:
    """Also checks them, so that a bad line stops a job before it starts. None for a pipe."""
    if path == STDIN or (os.path.exists(path) and not os.path.isfile(path)):
        return None
    return sum(1 for _ in read_rows(path, field))


def _row(given: Any, field: str | None, path: str, number: int) -> Row:
    place = f"{name_of(path)}, line {number}"
    prompt, labels = given, {"line": number}
    if isinstance(given, dict):
        names = [field] if field else ["prompt", "messages"]
        found = [name for name in names if name in given]
        found = [name for name in found if given[name] is not None] or found[:1]
        if len(found) != 1:
            fault = "both 'prompt' and 'messages'" if found else f"no {' or '.join(map(repr, names))}"
            raise UsageError(
                f"{place} has {fault}: name one of its keys {reprlib.repr(list(given))} with --field."
            )
        prompt = given[found[0]]
        labels |= {"id": given["id"]} if "id" in given else {}
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        return Row(None, labels)
    is_messages = isinstance(prompt, list) and all(isinstance(m, dict) and "role" in m for m in prompt)
    if not isinstance(prompt, str) and not (prompt and is_messages):
        raise UsageError(
            f"{place} has the prompt {reprlib.repr(prompt)}: "
            "give a string or a list of messages, one prompt on each line."
        )
    return Row(prompt, labels)


@contextmanager
def _open(path: str, newline: str | None = None) -> Iterator[IO[str]]:
    source = 0 if path == STDIN else path
    try:
        with open(
            source, encoding="utf-8-sig", errors="surrogateescape", newline=newline, closefd=source != 0
        ) as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {name_of(path)}: {error.strerror}.") from None


def _checked(text: str, path: str, line: int = 1) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UsageError(
            f"{name_of(path)}, line {line}: the byte 0x{ord(text[error.start]) & 0xFF:02x} is not UTF-8. "
            "Save the file as UTF-8 text."
        ) from None
    if len(text) > _MOST_CHARACTERS:
        raise UsageError(
            f"{name_of(path)}, from line {line}: this is past the limit of {_MOST_CHARACTERS:,} characters."
        )
    return text
