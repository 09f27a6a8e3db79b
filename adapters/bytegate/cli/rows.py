"""Prompts and labelled rows come from JSON Lines, a list, a table, a folder or OpenAI's batch file."""

import hashlib
import json
import os
import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from bytegate.cli import files
from bytegate.cli.files import STDIN, name_of
from bytegate.cli.tables import Part, read_table
from bytegate.cli.terminal import say
from bytegate.labelled import written
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import BytegateError, UsageError
from bytegate_grammars.json_text import dump_json, load_json
from bytegate_grammars.schema import JsonConstraint

_ROLES = ("system", "developer", "user", "assistant", "tool")
# With some that the library cannot read, so that such a photo fails as an image, in its own row.
_IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".avif")
_PROMPT_KEYS = ("prompt", "messages")
_RESULT_KEYS = {"line", "digest", "value", "error", "text", "probabilities", "fields", "reasoning"}
_RESULT_KEYS |= {"tool_calls", "finish_reason", "usage", "trace", "prompt_text"}


class Settings(NamedTuple):
    """What a line of OpenAI's batch file asks for, besides its prompt."""

    output: Constraint[Any] | None
    options: dict[str, Any]
    comparable: dict[str, Any]  # Both, as plain data.


class Row(NamedTuple):
    """One prompt of a file. `labels` go into its result, to tell the two belong together."""

    prompt: str | list[Any] | None  # None if it is null or blank, as an export leaves a missing value.
    labels: dict[str, Any]
    settings: Settings | None = None


@dataclass
class Reader:
    """The options that say how to read rows, and what to add to each."""

    fields: Sequence[str] = ()
    keep: Sequence[str] = ()
    encoding: str | None = None
    quoted: bool | None = None
    question: str | None = None  # It follows each file of a folder, so that spans count from a text's start.
    images: Sequence[Path] = ()  # They come before each prompt.

    @property
    def labels(self) -> list[str]:
        """The names of all the labels that a row may have."""
        return list(dict.fromkeys(["line", "id", *map(_label, self.keep), "digest"]))

    def rows(self, path: str, note: Callable[[str], None] = say) -> Iterator[Row]:
        """Reads each row when it is asked for. `note` hears of lines that are left out."""
        settings, is_folder = None, os.path.isdir(path)
        for number, given, where in self._records(path, self.fields or _PROMPT_KEYS, note):
            if not self.fields and _is_request(given):
                messages, settings = _read_request(given, where, settings)
                given = given | {"id": given["custom_id"], "prompt": messages}
            elif settings:
                raise UsageError(f"{where} is no request, as those before it are: give it a file of its own.")
            file = Path(path, given["id"]) if is_folder else None
            prompt = self._completed(_prompt(given, self.fields, where), file, where)
            kept = {_label(name): given[key] for name in ("id", *self.keep) if (key := _key(given, name))}
            # The NaN of a missing number is null in a result, which is JSON.
            kept = json.loads(json.dumps(kept), parse_constant=lambda _: None)
            yield Row(prompt, {"line": number, **kept, "digest": digest_of(prompt)}, settings)

    def count(self, path: str) -> int | None:
        """Counts and checks the rows, so that a bad one stops a job before it starts. None for a pipe."""
        if path == STDIN or (os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))):
            return None
        total, absent = 0, list(self.keep)
        for row in self.rows(path, note=lambda _: None):
            total, absent = total + 1, [key for key in absent if _label(key) not in row.labels]
        if total and absent:
            raise UsageError(f"No row of {path} has the key {absent[0]!r}: give --keep one key each time.")
        return total

    def examples(self, path: str, output: Constraint[Any] | None) -> list[tuple[Any, Any]]:
        return [row for _, row in self.labelled(path, output)]

    def labelled(
        self, path: str, output: Constraint[Any] | None, folder: str | None = None
    ) -> list[tuple[int, tuple[Any, Any]]]:
        """Each row's line, with its prompt and a value that the output allows.

        With a `folder`, a row has no prompt but an `id`, which names a file there, as that of a result does.
        """
        rows, root, default = [], Part(output), "id" if folder else "prompt"
        for number, given, where in self._records(path, [*self.fields, default], say):
            fields = self.fields if all(_key(given, name) for name in self.fields) else ()
            asked = [_key(given, name) for name in fields or [default]]
            prompt = _prompt(given, fields or [default], where) if all(asked) else None
            is_table, value = files.separator_of(path), _key(given, "value")
            if not (isinstance(prompt, str) and (is_table or value)):
                wanted = 'an "id" that names a file' if folder else 'a "prompt" with some text'
                raise UsageError(f'{where} is no example: give it {wanted}, and a "value".')
            if folder:  # A table of results has an apostrophe before a name such as -1.png.
                prompt = self._named(folder, Part().read({(): prompt}) if is_table else prompt, where)
            if is_table:
                readings = _readings({name: given[name] for name in given if name not in asked}, root, where)
            else:
                readings = [given[value]]
            rows.append((number, (prompt, _first_allowed(readings, output, where))))
        if not rows:
            raise UsageError(f"{name_of(path)} has no examples: add some rows.")
        return rows

    def _records(
        self, path: str, columns: Sequence[str], note: Callable[[str], None]
    ) -> Iterator[tuple[int, Any, str]]:
        """Each record's number, the record, and its place for a message."""
        records: Iterator[tuple[int, Any]]
        if os.path.isdir(path):
            unit, records = "file", enumerate((self._document(path, name) for name in _walk(path)), 1)
        elif files.separator_of(path):
            unit, records = "line", read_table(path, columns, self.encoding, self.quoted, note)
        else:
            unit, records = self._values(path)
        return ((number, given, f"{name_of(path)}, {unit} {number}") for number, given in records)

    def _values(self, path: str) -> tuple[str, Iterator[tuple[int, Any]]]:
        """A list that is all of its file holds the records, unless it is plainly one conversation."""
        if path.lower().endswith(files.YAML):
            values = iter([(1, files.parse_document(files.read_text(path, self.encoding), path))])
        else:
            values = files.read_values(path, self.encoding)
        firsts = [*islice(values, 1)]
        items = firsts[0][1] if firsts else None
        if isinstance(items, list) and (self.fields or not _is_conversation(items)):
            firsts += islice(values, 1)
            if len(firsts) == 1:
                return "item", enumerate(items, 1)
        return "line", chain(firsts, values)

    def _document(self, folder: str, name: str) -> dict[str, str]:
        text = "" if _is_image(name) else files.read_text(os.path.join(folder, name), self.encoding)
        return {"id": name, "prompt": text.removesuffix("\n")}

    def _named(self, folder: str, name: str, where: str) -> str | list[Any]:
        """The prompt of the file that a labelled row names."""
        if not (file := Path(folder, name)).is_file():
            raise UsageError(f"{where} names {file}, which is no file: correct it, or --input.")
        if prompt := self._completed(_prompt(self._document(folder, name), (), where), file, where):
            return prompt
        raise UsageError(f"{where} names {file}, which is empty: leave that row out.")

    def _completed(self, prompt: Any, file: Path | None, where: str) -> str | list[Any] | None:
        """A row's prompt with the images and the question. `file` is the row, if that is in a folder."""
        own = [file] if file and _is_image(file.name) else []
        if isinstance(prompt, list) and self.images:
            raise UsageError(f"{where} is a list of messages, where --image has no place: give it text.")
        if isinstance(prompt, list) or not (prompt or own):
            return prompt
        text = "\n\n".join(filter(None, [prompt, self.question]))
        images = [*self.images, *own]
        if images and text:
            return [*images, text]
        return images or text


def has_images(path: str) -> bool:
    return os.path.isdir(path) and any(map(_is_image, _walk(path)))


def digest_of(prompt: Any) -> str:
    """Stored results hold this, so it may never change. An image counts by its bytes."""
    return hashlib.sha256(json.dumps(prompt, sort_keys=True, default=_file_digest).encode()).hexdigest()[:12]


def _file_digest(path: Path) -> dict[str, str | None]:
    try:
        with path.open("rb") as file:
            return {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    except OSError:  # The model will fail its row, with the reason.
        return {"sha256": None}


def _is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES)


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
    names = {part.keys: ".".join(part.keys) or "value" for part in root.walk()}
    columns = {keys: key for keys, n in names.items() if (key := _key(row, f"value.{n}") or _key(row, n))}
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
        return [*readings, root.read(cells), *([cells[()]] if () in cells else [])]
    if not readings:
        fault = f"it has no column for {reprlib.repr([names[keys] for keys in lacking])}"
        raise UsageError(f"{where} is no example: {fault}. Add one, even if it is empty.")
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
    if not all(isinstance(item, dict) and item.keys().isdisjoint(("id", *_PROMPT_KEYS)) for item in items):
        return False
    roles = [item.get("role") for item in items]
    return bool(roles) and all(role in _ROLES for role in roles) and ("user", "user") not in pairwise(roles)


def _is_request(record: Any) -> bool:
    return isinstance(record, dict) and "custom_id" in record and isinstance(record.get("body"), dict)


def _read_request(record: dict[str, Any], where: str, earlier: Settings | None) -> tuple[Any, Settings]:
    """Reads a line of a batch file as the server would. A job has one set of settings: the `earlier` ones."""
    from bytegate.serving.formats.responses import read_request
    from bytegate.serving.handler import check_messages
    from bytegate.serving.parameters import by_our_names, read_parameters

    url, body = str(record.get("url", "/v1/chat/completions")), record["body"]
    try:
        if url.endswith("/responses"):
            messages, body = read_request(body)
        elif url.endswith("/chat/completions"):
            messages, body = check_messages(body.get("messages")), body | {"messages": None}
        else:
            raise UsageError(f"its url is {url!r}: give requests for /v1/chat/completions or /v1/responses.")
        parameters = read_parameters(body, sys.maxsize)  # The model checks a bias's ids, once it is loaded.
        if parameters.n > 1:
            raise UsageError(f"n={parameters.n} asks for several results: repeat the line instead.")
    except BytegateError as error:
        raise UsageError(f"{where}: {error}") from None
    output = parameters.output
    form = output.schema if isinstance(output, JsonConstraint) else output and by_our_names(body)["output"]
    own = parameters.options | {"format": form}
    first = earlier.comparable if earlier else own
    if key := next((key for key in own | first if own.get(key) != first.get(key)), None):
        raise UsageError(f"{where} has another {key} than the first request: give each kind its own file.")
    return messages, earlier or Settings(output, parameters.options, own)


def _prompt(given: Any, fields: Sequence[str], where: str) -> str | list[Any] | None:
    prompt = _prompt_in(given, fields, where) if isinstance(given, dict) else given
    if _is_missing(prompt):
        return None
    is_messages = isinstance(prompt, list) and all(isinstance(m, dict) and "role" in m for m in prompt)
    if isinstance(prompt, str) or (prompt and is_messages):
        return prompt
    fix = "give a string or a list of messages, one prompt on each line"
    raise UsageError(f"{where} has the prompt {reprlib.repr(prompt)}: {fix}.")


def _prompt_in(record: dict[str, Any], fields: Sequence[str], where: str) -> Any:
    """Several fields make one text, in which each stands after its name."""
    names = fields or _PROMPT_KEYS
    found = {name: record[key] for name in names if (key := _key(record, name))}
    filled = {name: value for name, value in found.items() if not _is_missing(value)}
    absent = [repr(name) for name in names if name not in found]
    is_unclear = absent if fields else not found or len(filled) > 1
    if is_unclear:
        fault = f"no {' or '.join(absent)}" if absent else "both 'prompt' and 'messages'"
        fix = f"name one of its keys {reprlib.repr(list(record))} with --field"
        if "role" in record:
            fix += ', or write one conversation as {"messages": [...]}'
        raise UsageError(f"{where} has {fault}: {fix}.")
    if len(fields) > 1:
        return "\n".join(f"{name}: {v if isinstance(v, str) else dump_json(v)}" for name, v in filled.items())
    return next(iter(filled.values()), None)


def _is_missing(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())
