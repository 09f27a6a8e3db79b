"""Tools as users give them: functions, Pydantic models, and OpenAI or MCP dicts."""

import inspect
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.coerce import as_constraint
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, GenerationError, Problem
from bytegate_grammars.schema import JsonConstraint, json_schema

_NAME = re.compile(r"[\w./-]{1,128}")
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")
# With one of these, an object's keys are not simply its `properties`.
_OPENING = {"additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"}
_OPENING |= {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    description: str
    shown: dict[str, Any] = field(repr=False)  # The parameters as the model is shown them.
    json: JsonConstraint = field(repr=False)  # And as they are enforced: an object with keys in any order.
    typed: Constraint[Any] | None = field(default=None, repr=False)  # For a Python function or model.
    function: Callable[..., Any] | None = None

    @property
    def declaration(self) -> dict[str, Any]:
        """The tool in OpenAI's shape, which templates expect."""
        function = {"name": self.name, "description": self.description, "parameters": self.shown}
        return {"type": "function", "function": function}

    def arguments(self, text: str) -> dict[str, Any]:
        """The arguments that JSON `text` spells. Raises `GenerationError` unless they are valid."""
        try:
            value = (self.typed or self.json).parse(text)
        except GenerationError as error:
            raise GenerationError(f"The call to {self.name!r} is not valid. {error}", text) from error
        arguments: dict[str, Any] = json.loads(text) if self.typed and not self.function else value
        return arguments


def as_tools(tools: Iterable[Any] | None) -> tuple[Tool, ...]:
    """Checks a list of tools, without a model. One `ConstraintError` lists the problems of them all."""
    if tools is None:
        return ()
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ConstraintError(f"tools is {reprlib.repr(tools)}: pass a list of tools.")
    found: dict[str, Tool] = {}
    problems: list[Problem] = []
    for index, given in enumerate(tools):
        try:
            tool = _as_tool(given)
            if found.setdefault(tool.name, tool) is not tool:
                raise _refusal("name", "another tool has this name", "rename one of them")
        except ConstraintError as error:
            listed = error.problems or [Problem("", "parameters", str(error).rstrip("."), "correct the tool")]
            name = _name(given)
            label = name if isinstance(name, str) and _NAME.fullmatch(name) else f"tools[{index}]"
            problems += [problem._replace(pointer=f"{label}#{problem.pointer}") for problem in listed]
    if len(found) > limits.BRANCHES:
        raise ConstraintError(f"There are {len(found):,} tools, and the limit is {limits.BRANCHES:,}.")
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


def _name(given: Any) -> Any:
    try:
        return getattr(given, "__name__", None) if callable(given) else _declared(given).get("name")
    except ConstraintError:
        return None


@lru_cache(4 * limits.BRANCHES)
def _from_json(text: str) -> Tool:
    declared = json.loads(text)
    name = _checked(declared.get("name"))
    shown = next((declared[key] for key in _SCHEMA_KEYS if declared.get(key) is not None), {})
    constraint = _enforced(shown)
    return Tool(name, str(declared.get("description") or ""), _as_object(shown), constraint)


@lru_cache(4 * limits.BRANCHES)
def _from_python(source: Callable[..., Any]) -> Tool:
    name = _checked(getattr(source, "__name__", None))
    constraint = as_constraint(source)
    shown = dict(getattr(constraint, "schema", {}))
    description = shown.pop("description", None) or ""
    shown.pop("title", None)
    function = None if inspect.isclass(source) else source
    return Tool(name, description, _as_object(shown), _enforced(shown), constraint, function)


def _checked(name: Any) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        fix = "give it 1 to 128 letters, digits and any of _ . / -"
        raise _refusal("name", f"{reprlib.repr(name)} cannot be a tool's name", fix)
    return name


def _as_object(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {
        key: value for key, value in {"type": "object", "properties": {}}.items() if key not in schema
    }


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
