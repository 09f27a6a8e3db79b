"""From the command's options and files to a constraint or a list of tools."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import bytegate
from bytegate.cli.files import STDIN, YAML, name_of, parse_document, read_text
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, UsageError

if TYPE_CHECKING:
    from bytegate_grammars.toolcalls.tools import Tool

Kind = Literal["JSON Schema", "tool list", "Lark grammar", "GBNF grammar"]
_OPENS_JSON = re.compile(r"(?:\s|//.*)*+(?:[{\[]|/\*)")

Regex = Annotated[str | None, Option(metavar="PATTERN", help="A regular expression, in Python's syntax.")]
Choice = Annotated[list[str] | None, Option(metavar="TEXT", help="One possible answer; repeat it for each.")]
Stock = Annotated[
    str | None, Option(metavar="NAME", help="A built-in grammar: arithmetic, csv, json, jsonl or sqlite.")
]
ExtraKeys = Annotated[bool, Option("--extra-keys", help="Allow keys that the schema does not list.")]


def at_most_one(**options: object) -> None:
    given = [name if name.isupper() else f"--{name}" for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise UsageError(f"{' and '.join(given)} do not go together: give one of them.")


def one_stdin(*paths: str | None) -> None:
    if paths.count(STDIN) > 1:
        raise UsageError("Standard input can be read only once: put one of the inputs in a file.")


def inline(regex: str | None, choice: list[str] | None, stock: str | None) -> Constraint[str] | None:
    """The constraint that is given on the command line itself, if one is."""
    if choice and len(choice) == 1:
        raise UsageError(f"{choice[0]!r} is the only choice: repeat the option, as in --choice a --choice b.")
    if choice:
        return bytegate.choice(choice)
    if regex is not None:
        return bytegate.regex(regex)
    return None if stock is None else bytegate.stock(stock)


def kind_of(path: str, text: str) -> Kind:
    """By the file's ending, or else by its content."""
    if (ending := os.path.splitext(path)[1].lower()) == ".py":
        return "JSON Schema"
    if ending in (".json", *YAML) or (ending not in (".lark", ".gbnf") and _OPENS_JSON.match(text)):
        return "tool list" if _tools_in(parse_document(text, path)) is not None else "JSON Schema"
    is_gbnf = ending == ".gbnf" or (ending != ".lark" and re.search(r"(?m)^[ \t]*[\w-]+\s*::=", text))
    return "GBNF grammar" if is_gbnf else "Lark grammar"


def is_python(path: str) -> bool:
    return not os.path.exists(path) and bool(re.fullmatch(r"(?s)(.+\.py|[\w.]{2,}):[\w.]+", path))


def python_type(path: str, **options: Any) -> tuple[Any, Constraint[Any]]:
    """The type `models.py:Invoice` or `shop.models:Invoice`, and its constraint. The module is run."""
    source, _, name = path.rpartition(":")
    is_file = source.endswith(".py")
    sys.path.insert(0, os.path.abspath(os.path.dirname(source)))
    try:
        with redirect_stdout(sys.stderr):
            if is_file and (spec := spec_from_file_location("__schema__", source)) and spec.loader:
                sys.modules[spec.name] = module = module_from_spec(spec)  # Annotations are looked up there.
                spec.loader.exec_module(module)
            found = pkgutil.resolve_name(f"{'__schema__' if is_file else source}:{name}")
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}".replace("__schema__", source)
        raise UsageError(f"Cannot load {path} ({reason}). Give FILE.py:NAME or MODULE:NAME.") from None
    with naming(path):
        return found, bytegate.json_schema(found, **options)


def schema(path: str, text: str, **options: Any) -> Constraint[Any]:
    if path.endswith(".py"):
        raise UsageError(f"Name the type in {path}, as in {path}:Invoice.")
    given = parse_document(text, path)
    if _tools_in(given) is not None:
        raise UsageError(f"{name_of(path)} is a list of tools, not a JSON Schema: give it to --tools.")
    if isinstance(given, str):  # The library would read it as JSON a second time.
        raise UsageError(f"{name_of(path)} holds a string: a JSON Schema is an object.")
    with naming(path):
        constraint = bytegate.json_schema(given, **options)
        # A sample of the data, given by mistake, is a legal schema that allows anything.
        keys = (
            [key for key in constraint.schema if key != "$schema"]
            if isinstance(constraint.schema, dict)
            else []
        )
        anything = bytegate.json_schema({}, **options)
        if keys and not constraint.deferred and constraint.grammar == anything.grammar:
            raise UsageError(
                f"{name_of(path)} constrains nothing, with its keys {', '.join(map(repr, keys[:5]))}: "
                "give the JSON Schema itself, or use --stock json for any JSON."
            )
    return constraint


def grammar(path: str, text: str) -> Constraint[str]:
    kind = kind_of(path, text)
    if kind not in ("Lark grammar", "GBNF grammar"):
        option = "--schema" if kind == "JSON Schema" else "--tools"
        raise UsageError(f"{name_of(path)} is a {kind}, not a grammar: give it to {option}.")
    with naming(path):
        return bytegate.gbnf(text) if kind == "GBNF grammar" else bytegate.lark(text)


def tools(path: str, text: str | None = None) -> tuple["Tool", ...]:
    from bytegate_grammars.toolcalls.tools import as_tools

    listed = _tools_in(parse_document(read_text(path) if text is None else text, path))
    if not listed:
        raise UsageError(f"{name_of(path)} holds no tools: give a JSON list of OpenAI or MCP tools.")
    with naming(path):
        return as_tools(listed)


def unknown_keys(constraint: Constraint[Any], label: str = "") -> list[str]:
    """A line for each key of a schema that is ignored. JSON Schema allows any, so a slip goes unnoticed."""
    from bytegate_grammars.schema import JsonConstraint
    from bytegate_grammars.schema.document import unknown_keywords

    found = unknown_keywords(constraint.schema) if isinstance(constraint, JsonConstraint) else []
    return [f"  {key!r} at {located(label, pointer)}{hint}" for pointer, key, hint in found]


def located(label: str, pointer: str) -> str:
    return f"{label}#{pointer}" if label else pointer or "the root"


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the file's name before a constraint's error."""
    try:
        yield
    except ConstraintError as error:
        raise ConstraintError(f"{name_of(path)}: {error}") from None


def _tools_in(given: Any) -> list[Any] | None:
    """A list as it is, or the `tools` of an OpenAI request or of an MCP server's answer."""
    if isinstance(given, dict) and "type" not in given:
        given = given.get("tools")
    return given if isinstance(given, list) else None
