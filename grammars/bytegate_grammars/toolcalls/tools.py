"""Tools as users give them: functions, Pydantic models, and OpenAI or MCP dicts."""

import inspect
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, GenerationError, Problem, blaming
from bytegate_grammars.quoting import require_unicode
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.types import as_constraint, json_schema

_NAME = re.compile(r"[\w./-]{1,128}")
_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}
_KEYS |= {"inputSchema": "parameters", "input_schema": "parameters"}
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_MOST_INLINED = 100
# With one of these, an object's keys are not simply its `properties`.
_OPENING = {"additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"}
_OPENING |= {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    declared: dict[str, Any] = field(repr=False)  # As the model is shown it: OpenAI's `function` object.
    json: JsonConstraint = field(repr=False)  # The parameters as they are enforced.
    typed: Constraint[Any] | None = field(default=None, repr=False)  # For a Python function or model.
    function: Callable[..., Any] | None = None

    @property
    def in_full(self) -> dict[str, Any]:
        """`declared`, with the parts that a user may leave out and some templates cannot do without."""
        parameters = {"type": "object", "properties": {}} | self.declared.get("parameters", {})
        return self.declared | {"description": self.declared.get("description", ""), "parameters": parameters}

    def arguments(self, text: str) -> dict[str, Any]:
        """The arguments that JSON `text` spells. Raises `GenerationError` unless they are valid."""
        try:
            value = (self.typed or self.json).parse(text)
        except GenerationError as error:
            raise GenerationError(f"The call to {self.name!r} is not valid. {error}", text) from error
        arguments: dict[str, Any] = json.loads(text) if self.typed and not self.function else value
        return arguments


@blaming("tools")
def as_tools(tools: Iterable[Any] | None) -> tuple[Tool, ...]:
    """Checks a list of tools, without a model. One `ConstraintError` lists the problems of them all."""
    if tools is None:
        return ()
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ConstraintError(f"tools is {reprlib.repr(tools)}: pass a list of tools.")
    tools = list(islice(tools, limits.BRANCHES + 1))
    if len(tools) > limits.BRANCHES:
        raise ConstraintError(
            f"There are more than {limits.BRANCHES:,} tools, which is the limit: pass fewer."
        )
    found: dict[str, Tool] = {}
    problems: list[Problem] = []
    for index, given in enumerate(tools):
        try:
            tool = _as_tool(given)
            if found.setdefault(tool.name, tool) is not tool:
                raise _refusal("name", "another tool has this name", "rename one of them")
        except ConstraintError as error:
            listed = error.problems or [Problem("", "parameters", str(error).rstrip("."), "correct the tool")]
            name = name_of(given)
            label = name if isinstance(name, str) and _NAME.fullmatch(name) else f"tools[{index}]"
            problems += [problem._replace(pointer=f"{label}#{problem.pointer}") for problem in listed]
    if problems:
        raise ConstraintError("These tools cannot be used:", problems)
    return tuple(found.values())


def _as_tool(given: Any) -> Tool:
    if isinstance(given, Tool):
        return given
    if callable(given):
        try:
            hash(given)
        except TypeError:
            return _from_python.__wrapped__(given)
        return _from_python(given)
    try:
        return _from_json(json.dumps(_declared(given), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal("tool", f"it is not JSON ({error})", "use only JSON's types in it") from None


def _declared(given: Any) -> Mapping[str, Any]:
    given = given.model_dump(by_alias=True) if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping):
        fix = "pass a function, a Pydantic model, or an OpenAI or MCP tool dict"
        raise _refusal("tool", f"{reprlib.repr(given)} is no tool", fix)
    if given.get("type") not in (None, "function"):
        raise _refusal("type", f"{given['type']!r} is not supported", 'use the type "function"')
    return given["function"] if isinstance(given.get("function"), Mapping) else given


def name_of(given: Any) -> Any:
    """The name of a tool in any form, or None."""
    if isinstance(given, Tool):
        return given.name
    try:
        inner = given.func if isinstance(given, partial) else given
        return getattr(inner, "__name__", None) if callable(given) else _declared(given).get("name")
    except ConstraintError:
        return None


@lru_cache(limits.BRANCHES)
def _from_json(text: str) -> Tool:
    given = json.loads(text).items()
    declared = {_KEYS[key]: value for key, value in given if key in _KEYS and value is not None}
    name = _checked(declared.get("name"))
    for key, value in () if "parameters" in declared else given:
        if key == "properties" or (
            isinstance(value, dict) and "properties" in value and key != "outputSchema"
        ):
            raise _refusal(key, "the tool would take no arguments", 'put their schema under "parameters"')
    if not isinstance(declared.get("description", ""), str):
        raise _refusal("description", f"{reprlib.repr(declared['description'])} is no text", "pass a string")
    require_unicode(declared.get("description", ""))
    return Tool(name, declared, _enforced(declared.get("parameters", {})))


@lru_cache(limits.BRANCHES)
def _from_python(source: Callable[..., Any]) -> Tool:
    name, constraint = _checked(name_of(source)), as_constraint(source)
    schema = getattr(constraint, "schema", {})
    enforced, shown = _enforced(schema), _readable(schema)
    declared = {"name": name, "description": shown.pop("description", ""), "parameters": shown}
    return Tool(name, declared, enforced, constraint, None if inspect.isclass(source) else source)


def _readable(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic's schema without titles, and with definitions in place: many templates follow no `$ref`."""
    definitions, kept = schema.get("$defs", {}), set()
    room = _MOST_INLINED

    def show(node: Any, path: tuple[str, ...]) -> Any:
        nonlocal room
        if not isinstance(node, dict):
            return [show(item, path) for item in node] if isinstance(node, list) else node
        if (name := node.get("$ref", "").removeprefix("#/$defs/")) in definitions:
            if name not in path and (room := room - 1) >= 0:
                siblings = {key: value for key, value in node.items() if key != "$ref"}
                return show(definitions[name] | siblings, (*path, name))
            kept.add(name)
        shown = {key: value for key, value in node.items() if key not in ("title", "$defs", "discriminator")}
        if "properties" in shown:
            shown["properties"] = {key: show(value, path) for key, value in shown["properties"].items()}
        return shown | {key: show(shown[key], path) for key in _SUBSCHEMAS if key in shown}

    shown: dict[str, Any] = show(schema, ())
    return shown | {"$defs": definitions} if kept else shown


def _checked(name: Any) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        fix = "give it 1 to 128 letters, digits and any of _ . / -"
        raise _refusal("name", f"{reprlib.repr(name)} cannot be a tool's name", fix)
    return name


def _enforced(schema: Any) -> JsonConstraint:
    if not isinstance(schema, dict) or schema.get("type", "object") not in ("object", ["object"]):
        fix = "make each value a property of an object"
        raise _refusal("type", f"the parameters {reprlib.repr(schema)} are no object schema", fix)
    schema = schema | {"type": "object"}
    if not (schema.get("properties") or schema.get("required") or _OPENING & schema.keys()):
        schema["additionalProperties"] = False
    return json_schema(schema, any_order=True)


def _refusal(keyword: str, message: str, fix: str) -> ConstraintError:
    return ConstraintError("The tool cannot be used:", [Problem("", keyword, message, fix)])
