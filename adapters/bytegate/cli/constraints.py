"""Options and files become a constraint, or a list of tools."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any, Literal

import bytegate
from bytegate.cli.files import YAML, name_of, parse_document, read_text
from bytegate.cli.options import ConstraintFlags, InlineFlags, at_most_one, needs
from bytegate.cli.terminal import say
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, UsageError
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.document import unknown_keywords

_OPENS_JSON = re.compile(r"(?:\s|//.*)*+(?:[{\[]|/\*)")
_GBNF_RULE = re.compile(r"(?m)^[ \t]*[\w-]+\s*::=")


def chosen(flags: ConstraintFlags) -> tuple[Constraint[Any] | None, Any]:
    """The constraint that the flags name, if any, and its Python type if it was made from one."""
    path = flags.schema
    at_most_one(
        schema=path, regex=flags.regex, grammar=flags.grammar, choice=flags.choice or None, stock=flags.stock
    )
    needs("--whitespace", flags.whitespace != "spaced", "--schema", path)
    needs("--extra-keys", flags.extra_keys, "--schema", path)
    if flags.grammar is not None:
        return grammar(flags.grammar, read_text(flags.grammar)), None
    if path is None:
        return inline(flags), None
    if is_python(path):
        return python_type(path, whitespace=flags.whitespace, extra_keys=flags.extra_keys)
    constraint = schema(path, read_text(path), whitespace=flags.whitespace, extra_keys=flags.extra_keys)
    if typos := unknown_keys(constraint, only_typos=True):
        say("\n".join([f"These keys of {path} are not keywords, and are ignored:", *typos]))
    return constraint, None


def inline(flags: InlineFlags) -> Constraint[str] | None:
    if choice := flags.choice:
        if len(choice) == 1:
            fix = "repeat the option, as in --choice a --choice b"
            raise UsageError(f"{choice[0]!r} is the only choice: {fix}.")
        return bytegate.choice(choice)
    if flags.regex is not None:
        return bytegate.regex(flags.regex)
    return None if flags.stock is None else bytegate.stock(flags.stock)


def kind_of(path: str, text: str) -> Literal["JSON Schema", "tool list", "Lark grammar", "GBNF grammar"]:
    """What a file holds, by its ending or else by its content."""
    ending = os.path.splitext(path)[1].lower()
    if ending in (".lark", ".gbnf"):
        return "GBNF grammar" if ending == ".gbnf" else "Lark grammar"
    if ending == ".py":
        return "JSON Schema"
    if ending in (".json", *YAML) or _OPENS_JSON.match(text):
        return "JSON Schema" if _tools_in(parse_document(text, path)) is None else "tool list"
    return "GBNF grammar" if _GBNF_RULE.search(text) else "Lark grammar"


def is_python(path: str) -> bool:
    return not os.path.exists(path) and bool(re.fullmatch(r"(?s)(.+\.py|[\w.]{2,}):[\w.]+", path))


def python_type(path: str, **options: Any) -> tuple[Constraint[Any], Any]:
    """The constraint and the type for `models.py:Invoice` or `shop.models:Invoice`. The module is run."""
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
        return bytegate.json_schema(found, **options), found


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
        keys = [key for key in given if key != "$schema"] if isinstance(given, dict) else []
        anything = bytegate.json_schema({}, **options)
        if keys and not constraint.deferred and constraint.grammar == anything.grammar:
            raise UsageError(
                f"{name_of(path)} constrains nothing, with its keys {', '.join(map(repr, keys[:5]))}: "
                "give the JSON Schema itself, or use --stock json for any JSON."
            )
    return constraint


def grammar(path: str, text: str) -> Constraint[str]:
    kind = kind_of(path, text)
    if kind in ("JSON Schema", "tool list"):
        option = "--schema" if kind == "JSON Schema" else "--tools"
        raise UsageError(f"{name_of(path)} is a {kind}, not a grammar: give it to {option}.")
    with naming(path):
        return bytegate.gbnf(text) if kind == "GBNF grammar" else bytegate.lark(text)


def tools(path: str, text: str) -> tuple[Any, ...]:
    from bytegate_grammars.toolcalls.tools import as_tools

    listed = _tools_in(parse_document(text, path))
    if not listed:
        raise UsageError(f"{name_of(path)} holds no tools: give a JSON list of OpenAI or MCP tools.")
    with naming(path):
        return as_tools(listed)


def unknown_keys(constraint: Constraint[Any], tool: str = "", only_typos: bool = False) -> list[str]:
    """A line for each key of a schema that is ignored. JSON Schema allows any, so a typo goes unnoticed."""
    found = unknown_keywords(constraint.schema) if isinstance(constraint, JsonConstraint) else []
    return [f"  {key!r} at {located(tool, at)}{hint}" for at, key, hint in found if hint or not only_typos]


def located(tool: str, pointer: str) -> str:
    return f"{tool}#{pointer}" if tool else pointer or "the root"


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
