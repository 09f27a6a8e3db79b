"""A request's constraint, in any of the forms that servers take one."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from bytegate.serving.errors import ParameterError, as_list, invalid
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import blaming
from bytegate_grammars.gbnf import gbnf
from bytegate_grammars.json_text import load_json
from bytegate_grammars.lark import lark
from bytegate_grammars.text import choice, regex
from bytegate_grammars.types import as_constraint, json_schema

ANY_OBJECT = json_schema({"type": "object"})
_WRAPPER_KEYS = ("name", "description", "schema", "strict")
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def read_output(**given: Any) -> Constraint[Any] | None:
    """What the answer must satisfy, from parameters under their names on the wire."""
    found = {}
    for name, value in given.items():
        with blaming(name):
            if value not in (None, "") and (output := _read(name, value)) is not None:
                found[name] = output
    if len(found) > 1:
        first, second, *_ = found
        raise ParameterError(f"{first} and {second} both constrain the answer: drop one.", second)
    return next(iter(found.values()), None)


def check_keys(parameter: str, value: Any, *known: str) -> None:
    """For the objects in which a key that was ignored could be a constraint that was dropped."""
    if not isinstance(value, Mapping):
        raise invalid(parameter, value, f"pass an object with the keys {', '.join(known)}", "invalid_type")
    for key in value:
        if key not in known and value[key] is not None:
            message = f"{parameter} has no key {key!r}: its keys are {', '.join(known)}."
            raise ParameterError(message, f"{parameter}.{key}", "unknown_parameter")


def _read(name: str, value: Any) -> Constraint[Any] | None:
    match name.removeprefix("guided_").removeprefix("structured_outputs."):
        case "json_object":
            return ANY_OBJECT if value else None
        case "format" if value == "json":
            return ANY_OBJECT
        case "json" | "json_schema" | "format":
            return _schema(name, value)
        case "grammar" | "ebnf":
            return _grammar(value)
        case "regex":
            return regex(value)
        case "choice":
            return choice(as_list(name, value))
    return _response_format(name, value)


def _response_format(parameter: str, given: Any) -> Constraint[Any] | None:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind == "text":
        check_keys(parameter, given, "type")
        return None
    if kind not in ("json_object", "json_schema"):
        raise invalid(parameter, given, "pass an object whose type is text, json_object or json_schema")
    if given.get("json_schema") is None:
        check_keys(parameter, given, "type", *_WRAPPER_KEYS)
    else:
        check_keys(parameter, given, "type", "json_schema", "strict")
        parameter, given = f"{parameter}.json_schema", given["json_schema"]
        check_keys(parameter, given, *_WRAPPER_KEYS)

    schema = given.get("schema")
    return ANY_OBJECT if schema is None else _schema(f"{parameter}.schema", schema, given.get("description"))


def _schema(parameter: str, schema: Any, description: Any = None) -> Constraint[Any]:
    if isinstance(schema, str):  # As SGLang and vLLM take it.
        try:
            schema = load_json(schema)
        except ValueError as error:
            raise invalid(parameter, schema, f"pass a JSON Schema; this is no JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise invalid(parameter, schema, "pass a JSON Schema, as an object")
    if isinstance(schema, dict):
        # As a schema, OpenAI's wrapper would be all unknown keywords, and allow anything.
        if "schema" in schema and schema.keys() <= {*_WRAPPER_KEYS, "type"}:
            raise invalid(parameter, schema, "pass the schema that is inside this wrapper")
        if description:
            schema = {"description": description, **schema}
    return json_schema(schema)


def _grammar(grammar: Any) -> Constraint[Any]:
    """GBNF or Lark as text. Through `attach`, also a `LlamaGrammar` or any constraint."""
    llama_cpp = sys.modules.get("llama_cpp")  # Nobody has a LlamaGrammar before that is imported.
    if llama_cpp is not None and isinstance(grammar, llama_cpp.LlamaGrammar):
        from bytegate.runtimes.llamacpp.internals import root_of

        return gbnf(grammar, root_of(grammar))
    if not isinstance(grammar, str):
        return as_constraint(grammar)
    return gbnf(grammar) if _GBNF_RULE.search(grammar) else lark(grammar)
