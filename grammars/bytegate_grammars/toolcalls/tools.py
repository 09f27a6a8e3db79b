"""Tools as users give them: functions, Pydantic models, LangChain's tools, and OpenAI or MCP dicts."""

import inspect
import json
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import count, islice
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, GenerationError, Problem, blaming
from bytegate_grammars.escaping import printable, require_unicode
from bytegate_grammars.guards import compiling
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.schema.intake import with_subschemas
from bytegate_grammars.toolcalls.corrections import corrected
from bytegate_grammars.types import as_constraint, json_schema

_LONGEST_ALIAS = 128  # As MCP allows for a name.
_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}
_KEYS |= {"inputSchema": "parameters", "input_schema": "parameters"}
_MOST_INLINED = 100  # Definitions that each use the next twice would double the prompt each time.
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
    corrections: tuple[str, ...] = field(default=(), repr=False)  # A line for each mistake in its schema.

    @property
    def alias(self) -> str:
        """The name that the model knows it by."""
        return str(self.declared["name"])

    @property
    def in_full(self) -> dict[str, Any]:
        """`declared`, with the parts that a user may leave out and some templates cannot do without."""
        parameters = {"type": "object", "properties": {}} | self.declared.get("parameters", {})
        return self.declared | {"description": self.declared.get("description", ""), "parameters": parameters}

    @cached_property
    def in_brief(self) -> dict[str, Any]:
        """`declared`, without what frameworks add for OpenAI's sake."""

        def brief(schema: Any) -> Any:
            if not isinstance(schema, dict):
                return schema
            kept = (item for item in schema.items() if item != ("additionalProperties", False))
            return {key: value for key, value in kept if key not in ("title", "$schema")}

        parameters = brief(self.in_full["parameters"])
        parameters["properties"] = {key: brief(each) for key, each in parameters["properties"].items()}
        return {"name": self.alias, "description": self.in_full["description"], "parameters": parameters}

    def arguments(self, text: str) -> dict[str, Any]:
        """The arguments that JSON `text` spells. Raises `GenerationError` unless they are valid."""
        try:
            value = (self.typed or self.json).parse(text)
        except GenerationError as error:
            raise GenerationError(f"The call to {self.name!r} is not valid. {error}", text) from error
        arguments: dict[str, Any] = json.loads(text) if self.typed and not self.function else value
        return arguments


@blaming("tools")
@compiling()
def as_tools(tools: Iterable[Any] | None) -> tuple[Tool, ...]:
    """Checks a list of tools, without a model. One `ConstraintError` lists the problems of them all."""
    if tools is None:
        return ()
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ConstraintError(f"tools is {reprlib.repr(tools)}: pass a list of tools.")
    tools = list(islice(tools, limits.BRANCHES + 1))
    if len(tools) > (most := limits.BRANCHES):
        raise ConstraintError(f"There are more than {most:,} tools, which is the limit: pass fewer.")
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
            label = printable(name[:_LONGEST_ALIAS]) if _is_name(name) else f"tools[{index}]"
            problems += [problem._replace(pointer=f"{label}#{problem.pointer}") for problem in listed]
    if problems:
        raise ConstraintError("These tools cannot be used:", problems)
    return tuple(found.values())


def alias_of(name: str) -> str:
    """The name with only the characters that every syntax can carry."""
    kept = (c if c in "./-" or unicodedata.category(c)[0] in "LMN" else "_" for c in name[:_LONGEST_ALIAS])
    return "".join(kept)


def with_distinct_aliases(tools: tuple[Tool, ...], reserved: str) -> tuple[Tool, ...]:
    """Numbers the aliases that are alike. A name that needs no alias stays, unless it is `reserved`."""
    taken, distinct = {reserved}, {}
    for tool in sorted(tools, key=lambda tool: tool.alias != tool.name or tool.alias == reserved):
        aliases = (f"{tool.alias}_{number}" if number > 1 else tool.alias for number in count(1))
        alias = next(alias for alias in aliases if alias not in taken)
        taken.add(alias)
        distinct[tool] = tool if alias == tool.alias else _with_alias(tool, alias)
    return tuple(map(distinct.__getitem__, tools))


@lru_cache(limits.BRANCHES)  # Grammars are cached by their tools' identity.
def _with_alias(tool: Tool, alias: str) -> Tool:
    return replace(tool, declared=tool.declared | {"name": alias})


def _as_tool(given: Any) -> Tool:
    if isinstance(given, Tool):
        return given
    if hasattr(given, "tool_call_schema"):
        return _from_langchain(given)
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
        fix = "pass its function, a Pydantic model, or a dict with its name, description and parameters"
        raise _refusal("tool", f"{reprlib.repr(given)} is no tool", fix)
    if given.get("type") not in (None, "function"):
        raise _refusal("type", f"{given['type']!r} is not supported", 'use the type "function"')
    return given["function"] if isinstance(given.get("function"), Mapping) else given


def name_of(given: Any) -> Any:
    """The name of a tool in any form, or None."""
    if isinstance(given, Tool) or hasattr(given, "tool_call_schema"):
        return given.name
    try:
        inner = given.func if isinstance(given, partial) else given
        return getattr(inner, "__name__", None) if callable(given) else _declared(given).get("name")
    except ConstraintError:
        return None


@lru_cache(limits.BRANCHES)
def _from_json(text: str) -> Tool:
    given = json.loads(text)
    declared = {_KEYS[key]: value for key, value in given.items() if key in _KEYS and value is not None}
    name = _checked(declared.get("name"))
    notes: tuple[str, ...] = ()
    if "parameters" not in declared and (key := _misplaced_parameters(given)) is not None:
        beside = {"properties": given[key], "required": given.get("required", [])}
        declared["parameters"] = beside if key == "properties" else given[key]
        notes = (f": {printable(key)} is read as the parameters",)
    if "parameters" in declared:
        declared["parameters"], more = corrected(declared["parameters"])
        notes += more
    if not isinstance(description := declared.get("description", ""), str):
        raise _refusal("description", f"{reprlib.repr(description)} is no text", "pass a string")
    require_unicode(description)
    enforced = _enforced(declared.get("parameters", {}))
    return Tool(name, declared | {"name": alias_of(name)}, enforced, corrections=notes)


def _misplaced_parameters(given: dict[str, Any]) -> str | None:
    schemas = {key for key, value in given.items() if isinstance(value, dict) and "properties" in value}
    keys = [key for key in given if key == "properties" or (key in schemas and "output" not in key)]
    if len(keys) > 1:
        fix = 'put their schema under "parameters"'
        raise _refusal(keys[0], "it is unclear what holds the arguments", fix)
    return keys[0] if keys else None


@lru_cache(limits.BRANCHES)
def _from_python(source: Callable[..., Any]) -> Tool:
    name, constraint = _checked(name_of(source)), as_constraint(source)
    schema = constraint.schema if isinstance(constraint, JsonConstraint) else {}
    root = schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"), schema)
    takes_arguments = root.get("properties") or root.get("additionalProperties")
    if takes_arguments and isinstance(constraint, JsonConstraint):
        enforced = constraint.at(any_order=True)  # A type allows more spellings than its schema tells.
    else:
        enforced = _enforced(schema)
    shown = _readable(schema)
    declared = {"name": alias_of(name), "description": shown.pop("description", ""), "parameters": shown}
    return Tool(name, declared, enforced, constraint, None if inspect.isclass(source) else source)


def _from_langchain(given: Any) -> Tool:
    schema = given.tool_call_schema
    shown = {**schema} if isinstance(schema, dict) else _readable(schema.model_json_schema())
    shown.pop("description", None)
    tool = _as_tool({"name": given.name, "description": given.description, "parameters": shown})

    async def ainvoke(**arguments: Any) -> Any:
        return await given.ainvoke(arguments)

    is_async = getattr(given, "coroutine", None) and not given.func
    return replace(tool, function=ainvoke if is_async else lambda **arguments: given.invoke(arguments))


def _readable(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic's schema without titles, and with definitions in place: many templates follow no `$ref`."""
    definitions, kept = schema.get("$defs", {}), set()
    room = _MOST_INLINED

    def show(node: Any, path: tuple[str, ...]) -> Any:
        nonlocal room
        if not isinstance(node, dict):
            return node
        if (name := node.get("$ref", "").removeprefix("#/$defs/")) in definitions:
            if name not in path and room > 0:
                room -= 1
                siblings = {key: value for key, value in node.items() if key != "$ref"}
                return show(definitions[name] | siblings, (*path, name))
            kept.add(name)
        shown = {key: value for key, value in node.items() if key not in ("title", "$defs", "discriminator")}
        return with_subschemas(shown, lambda child, _: show(child, path))

    shown: dict[str, Any] = show(schema, ())
    return shown | {"$defs": definitions} if kept else shown


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name.strip() not in ("", "<lambda>")


def _checked(name: Any) -> str:
    if not _is_name(name):
        raise _refusal("name", f"{reprlib.repr(name)} is no name", "name the tool after what it does")
    require_unicode(name)
    return str(name)


def _enforced(schema: Any) -> JsonConstraint:
    kind = schema.get("type", "object") if isinstance(schema, dict) else None
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        fix = "make each value a property of an object"
        raise _refusal("type", f"the parameters {reprlib.repr(schema)} are no object schema", fix)
    schema = schema | {"type": "object"}
    if not (schema.get("properties") or schema.get("required") or _OPENING & schema.keys()):
        schema["additionalProperties"] = False
    return json_schema(schema, any_order=True)


def _refusal(keyword: str, message: str, fix: str) -> ConstraintError:
    return ConstraintError("The tool cannot be used:", [Problem("", keyword, message, fix)])
