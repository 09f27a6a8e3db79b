"""The user's files are read as editors and shells save them. The name `-` is standard input."""

import io
import json
import os
import re
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any, NoReturn

from bytegate_grammars import limits
from bytegate_grammars.errors import UsageError
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.json_text import load_json_at, unique_members

STDIN = "-"
YAML = (".yaml", ".yml")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MOST_CHARACTERS = 4 * limits.SCHEMA_BYTES  # Room for the indentation of the largest schema.
_YAML_NUMBER = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+|[-+]?(\.?[0-9][-+.eE0-9]*|(?i:\.inf|\.nan))")
_OTHER_ENCODING = "Save it as UTF-8, or name the encoding of prompts, as in --encoding cp1252 for Windows"


def name_of(path: str) -> str:
    return "standard input" if path == STDIN else path


def separator_of(path: str) -> str:
    """What a table of this name has between its cells. Empty for any other name."""
    return _SEPARATORS.get(os.path.splitext(path)[1].lower(), "")


def one_stdin(*paths: str | None) -> None:
    if paths.count(STDIN) > 1:
        raise UsageError("Standard input can be read only once: put one of the inputs in a file.")


def read_text(path: str, encoding: str | None = None, newline: str | None = None) -> str:
    return "".join(_read(path, encoding, newline, by_line=False))


def read_lines(path: str, encoding: str | None) -> Iterator[str]:
    """Reads each line when it is asked for. Files that `cat` has joined keep their byte-order marks."""
    return (line.lstrip("\ufeff") for line in _read(path, encoding, None, by_line=True))


def _read(path: str, encoding: str | None, newline: str | None, by_line: bool) -> Iterator[str]:
    name, codec = name_of(path), encoding
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as raw:
            codec = encoding or json.detect_encoding(raw.peek(4))
            file = io.TextIOWrapper(raw, codec, "surrogateescape", newline)  # So that a bad byte has a line.
            read = file.readline if by_line else file.read
            for line, text in enumerate(iter(lambda: read(_MOST_CHARACTERS + 1), ""), 1):
                text.encode()
                if len(text) > _MOST_CHARACTERS:
                    limit = f"the limit of {_MOST_CHARACTERS:,} characters"
                    raise UsageError(f"{name}, from line {line}: this is past {limit}.")
                yield text
                if not by_line:
                    return  # A terminal would wait for a second end of input.
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        fault = f"the byte 0x{ord(text[error.start]) & 0xFF:02x} is not {encoding or 'UTF-8'}"
        raise UsageError(f"{name}, line {line}: {fault}. {_OTHER_ENCODING}.") from None
    except UnicodeError:
        raise UsageError(f"{name} is not {codec} throughout. {_OTHER_ENCODING}.") from None
    except LookupError:
        raise UsageError(f"--encoding {codec} is unknown: give a name such as cp1252 or shift_jis.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None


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


def read_values(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """One JSON value after another, each with its line. They may span lines only if the first does."""
    lines, line, may_span = read_lines(path, encoding), 1, None
    for text in lines:
        while rest := text.lstrip():
            first = line + text.count("\n", 0, -len(rest))
            try:
                value, end = load_json_at(text, len(text) - len(rest), finite=False)
            except json.JSONDecodeError as error:
                is_cut = may_span is not False and not text[error.pos :].strip()
                # Doubling the lines at each try keeps the time linear.
                if is_cut and (more := "".join(islice(lines, text.count("\n")))):
                    text, may_span = text + more, True
                    continue
                at = len(text.rstrip("\n")) if error.pos == len(text) else error.pos
                padded, fix = "\n" * (line - 1) + text, "Give JSON Lines, a JSON list, or a .csv file"
                _refuse_json(path, padded, line - 1 + at, error.msg.removesuffix(" at"), fix)
            except ValueError as error:
                raise UsageError(f"{name_of(path)}, from line {first}: {error}. Correct it.") from None
            yield first, value
            text, line, may_span = text[end:], line + text.count("\n", 0, end), bool(may_span)
        line += text.count("\n")


def _refuse_json(path: str, text: str, at: int, reason: str, fix: str) -> NoReturn:
    found = excerpt(text[at:], 20) if text[at:].strip() else "the end"
    message = f"{name_of(path)}, {place(text, at)}: this is not JSON ({reason}), at {found}. {fix}."
    raise UsageError(message) from None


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
        _refuse_json(path, text, at, reason, "Correct it, or end a YAML file's name in .yaml")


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
        sizes = accumulate(map(len, json.JSONEncoder().iterencode(value)))
        if any(size > _MOST_CHARACTERS for size in sizes):
            raise ValueError(f"with its aliases written out, it has over {_MOST_CHARACTERS:,} characters")
        return value
    except (KeyError, TypeError) as error:
        raise ValueError(f"it has a key or a tagged value that JSON cannot hold ({error})") from None
    except YAMLError as error:
        mark, reason = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f", {place(text, mark.index)}" if mark else ""
        raise UsageError(f"{name_of(path)}{where}: this is not plain YAML ({reason}). Correct it.") from None
