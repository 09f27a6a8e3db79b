"""Reading the user's files as editors and shells save them. The name `-` is standard input."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import IO, Any, NoReturn

from bytegate_grammars import limits
from bytegate_grammars.errors import UsageError
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.json_text import unique_members

STDIN = "-"
YAML = (".yaml", ".yml")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
MOST_CHARACTERS = 4 * limits.SCHEMA_BYTES  # Room for the indentation of the largest schema.
_YAML_NUMBER = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+|[-+]?(\.?[0-9][-+.eE0-9]*|(?i:\.inf|\.nan))")
_OTHER_ENCODING = "Save it as UTF-8, or name the encoding of prompts, as in --encoding cp1252 for Windows"


def name_of(path: str) -> str:
    return "standard input" if path == STDIN else path


def separator_of(path: str) -> str:
    """What a table of this name has between its cells. Empty for any other name."""
    return _SEPARATORS.get(os.path.splitext(path)[1].lower(), "")


def read_text(path: str, newline: str | None = None, encoding: str | None = None) -> str:
    with _open(path, newline, encoding) as file:
        return _checked(file.read(MOST_CHARACTERS + 1), path, 1, encoding)


def read_lines(path: str, encoding: str | None) -> Iterator[str]:
    """As they are asked for."""
    with _open(path, None, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
            yield _checked(line, path, number, encoding).lstrip("\ufeff")  # `cat` keeps each file's mark.


def parse_document(text: str, path: str) -> Any:
    """YAML if the name says so, and else JSON, with comments and trailing commas."""
    if not text.strip():
        raise UsageError(f"{name_of(path)} is empty, and should hold JSON or YAML.")
    try:
        return _parse_yaml(text, path) if path.lower().endswith(YAML) else _parse_json(text, path)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else "it nests too deeply"
        raise UsageError(f"{name_of(path)}: {reason}. Correct it.") from None


def refuse_json(path: str, where: str, reason: str, rest: str, fix: str) -> NoReturn:
    found = excerpt(rest, 20) if rest.strip() else "the end"
    raise UsageError(f"{name_of(path)}, {where}: this is not JSON ({reason}), at {found}. {fix}.") from None


def _parse_json(text: str, path: str) -> Any:
    import rapidjson

    class Decoder(rapidjson.Decoder):
        start_object = list[Any]  # Of pairs, so that a repeated key shows.
        end_object = staticmethod(unique_members)

    lenient = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    try:
        return Decoder(parse_mode=lenient)(text)
    except rapidjson.JSONDecodeError as error:
        offset, reason = re.findall(r"(\d+): (.*?)\.?$", str(error))[0]
        at = len(text.encode()[: int(offset)].decode(errors="ignore"))
        refuse_json(
            path, place(text, at), reason, text[at:], "Correct it, or end a YAML file's name in .yaml"
        )


def _parse_yaml(text: str, path: str) -> Any:
    from ruamel import yaml  # Version 1.2, in which `no` is a word.
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError

    class Constructor(SafeConstructor): ...

    def number(constructor: Any, node: Any) -> Any:
        """ruamel.yaml also takes `0b11` and `1_000` for numbers, as version 1.1 did."""
        if _YAML_NUMBER.fullmatch(str(node.value)):
            return SafeConstructor.yaml_constructors[node.tag](constructor, node)
        return constructor.construct_scalar(node)

    for kind in "timestamp", "value":  # To JSON, `2024-01-31` and `=` are strings.
        Constructor.add_constructor(f"tag:yaml.org,2002:{kind}", Constructor.construct_yaml_str)
    for kind in "int", "float":
        Constructor.add_constructor(f"tag:yaml.org,2002:{kind}", number)
    for kind in "binary", "set", "omap", "pairs":  # JSON has none of these.
        Constructor.add_constructor(f"tag:yaml.org,2002:{kind}", Constructor.construct_undefined)
    reader = yaml.YAML(typ="safe", pure=True)
    reader.Constructor = Constructor
    try:
        value = reader.load(text)
        # Aliases can make a value hold itself, or a small file a vast one.
        if any(size > MOST_CHARACTERS for size in accumulate(map(len, json.JSONEncoder().iterencode(value)))):
            raise ValueError(f"with its aliases written out, it has over {MOST_CHARACTERS:,} characters")
        return value
    except (KeyError, TypeError) as error:
        raise ValueError(f"it has a key or a tagged value that JSON cannot hold ({error})") from None
    except YAMLError as error:
        mark, reason = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f", {place(text, mark.index)}" if mark else ""
        raise UsageError(f"{name_of(path)}{where}: this is not plain YAML ({reason}). Correct it.") from None


@contextmanager
def _open(path: str, newline: str | None, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
            encoding = encoding or json.detect_encoding(file.peek(4))
            yield io.TextIOWrapper(file, encoding, "surrogateescape", newline)
    except OSError as error:
        raise UsageError(f"Cannot read {name_of(path)}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{name_of(path)} is not {encoding} throughout. {_OTHER_ENCODING}.") from None
    except LookupError:
        raise UsageError(
            f"--encoding {encoding} is unknown: give a name such as cp1252 or shift_jis."
        ) from None


def _checked(text: str, path: str, line: int, encoding: str | None) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UsageError(
            f"{name_of(path)}, line {line}: the byte 0x{ord(text[error.start]) & 0xFF:02x} is not "
            f"{encoding or 'UTF-8'}. {_OTHER_ENCODING}."
        ) from None
    if len(text) > MOST_CHARACTERS:
        raise UsageError(
            f"{name_of(path)}, from line {line}: this is past the limit of {MOST_CHARACTERS:,} characters."
        )
    return text
