"""A tool's schema as a few plain shapes, for syntaxes that do not write arguments as JSON.

The shapes together admit every valid value. What they cannot say is listed, and checked when a value closes.
"""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint, Deferred
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.schema import json_schema
from bytegate_grammars.toolcalls.tools import Tool

ANYTHING = "*"  # In place of a pointer, where the schema says nothing.
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_PYTHON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_UNSAID = {
    *("not", "if", "oneOf", "$dynamicRef", "$recursiveRef", "uniqueItems", "contains", "unevaluatedItems"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "$comment"}
_MOST_SHAPES = 256
_DEEPEST = 32

Keywords = dict[str, Any]  # Of one schema, with a pointer in place of each subschema.


class Shape(NamedTuple):
    type: str
    keywords: Keywords
    options: list[Any] | None = None  # The only values, if they are listed.


class Value:
    """What may stand at one or more places in a tool's schema."""

    def __init__(self, root: dict[str, Any], pointers: tuple[str, ...]) -> None:
        self.root, self.pointers = root, pointers
        self.unsaid: list[Deferred] = []
        branches = [branch for pointer in pointers for branch in self._branches(pointer, ())]
        self.shapes = [shape for branch in branches for shape in _shapes(branch)]
        self.types = {shape.type for shape in self.shapes}

    @cached_property
    def constraints(self) -> list[Constraint[Any]]:
        whole = json_schema(self.root)
        return [json_schema({}) if pointer == ANYTHING else whole.at(pointer) for pointer in self.pointers]

    def fault(self, text: str) -> str | None:
        """What is wrong with this JSON text, if anything."""
        fault = "no value is allowed"
        for constraint in self.constraints:
            try:
                constraint.parse(text)
                return None
            except GenerationError as error:
                fault = str(error)
        return fault

    def _branches(self, pointer: str, path: tuple[str, ...]) -> list[Keywords]:
        node = True if pointer == ANYTHING else _at(self.root, pointer)
        if node is None or pointer in path or len(path) > _DEEPEST:
            self.unsaid.append(Deferred(path[-1], "$ref"))
            return [{}]
        if not isinstance(node, dict):
            return [{}] if node else []
        self.unsaid += [Deferred(pointer, keyword) for keyword in node if keyword in _UNSAID]
        path = (*path, pointer)
        groups = [("allOf", [f"{pointer}/allOf/{index}"]) for index in range(len(node.get("allOf", ())))]
        for key in ("anyOf", "oneOf"):
            groups += (
                [(key, [f"{pointer}/{key}/{index}" for index in range(len(node[key]))])]
                if key in node
                else []
            )
        if "$ref" in node:
            groups.append(("$ref", [unquote(node["$ref"]).removeprefix("#")]))
        branches = [_own_keywords(node, pointer)]
        for keyword, pointers in groups:
            others = [branch for other in pointers for branch in self._branches(other, path)]
            if any(branches):
                self.unsaid.append(Deferred(pointer, keyword))
            if len(branches) * len(others) <= max(_MOST_SHAPES, len(pointers)):
                branches = [_merged(branch, other) for branch in branches for other in others]
            else:
                self.unsaid.append(Deferred(pointer, keyword))
        if node.get("nullable") is True:
            branches.append({"type": "null"})
        return branches


class Parameters:
    """A tool's arguments, key by key."""

    def __init__(self, tool: Tool) -> None:
        whole = Value(tool.schema, ("",))
        objects = [shape.keywords for shape in whole.shapes if shape.type == "object"]
        pointers: dict[str, list[str]] = {}
        for keywords in objects:
            for key, pointer in properties(keywords).items():
                pointers.setdefault(key, []).append(pointer)
        self.values = {
            key: Value(tool.schema, tuple(dict.fromkeys(found))) for key, found in pointers.items()
        }
        self.required = [
            key for key in self.values if all(key in each.get("required", ()) for each in objects)
        ]
        extra = tuple({pointer: None for each in objects if (pointer := other_keys(each))})
        self.extra = Value(tool.schema, extra) if extra else None
        self.unsaid = whole.unsaid
        if len(objects) > 1 or any(shape.options for shape in whole.shapes):
            self.unsaid.append(Deferred("", "anyOf" if len(objects) > 1 else "enum"))

    def __getitem__(self, key: str) -> Value | None:
        return self.values.get(key, self.extra)


parameters_of = lru_cache(limits.BRANCHES)(Parameters)


def properties(keywords: Keywords) -> dict[str, str]:
    """The pointer for each key that an object's schema names."""
    unlisted = keywords.get("additionalProperties") or ANYTHING
    return dict.fromkeys(keywords.get("required", ()), unlisted) | keywords.get("properties", {})


def other_keys(keywords: Keywords) -> str | None:
    """The pointer for keys that it does not name, or None if it is closed."""
    if "patternProperties" in keywords:
        return ANYTHING
    other: str | None = keywords.get("additionalProperties", None if keywords.get("properties") else ANYTHING)
    return other


def _own_keywords(node: dict[str, Any], pointer: str) -> Keywords:
    left_out = _NOTES | {"allOf", "anyOf", "oneOf", "$ref"}
    keywords = {key: value for key, value in node.items() if key not in left_out}
    if isinstance(node.get("required"), bool):
        del keywords["required"]
    if "properties" in node:
        steps = {key: key.replace("~", "~0").replace("/", "~1") for key in node["properties"]}
        keywords["properties"] = {key: f"{pointer}/properties/{step}" for key, step in steps.items()}
    listed, rest = (
        ("items", "additionalItems") if isinstance(node.get("items"), list) else ("prefixItems", "items")
    )
    if listed in node:
        keywords["prefixItems"] = [f"{pointer}/{listed}/{index}" for index in range(len(node[listed]))]
        keywords.pop("items", None)
    for ours, theirs in (("items", rest), ("additionalProperties", "additionalProperties")):
        if theirs in node:
            keywords[ours] = None if node[theirs] is False else f"{pointer}/{theirs}"
    return keywords


def _merged(first: Keywords, second: Keywords) -> Keywords:
    merged = first | second
    if "properties" in merged:
        merged["properties"] = second.get("properties", {}) | first.get("properties", {})
    if "required" in merged:
        merged["required"] = [*first.get("required", ()), *second.get("required", ())]
    return merged


def _shapes(keywords: Keywords) -> list[Shape]:
    types = keywords.get("type", _TYPES)
    types = [types] if isinstance(types, str) else types
    if "const" not in keywords and "enum" not in keywords:
        return [Shape(name, keywords) for name in types]
    options: dict[str, list[Any]] = {}
    for option in [keywords["const"]] if "const" in keywords else keywords["enum"]:
        name = _PYTHON_TYPES.get(type(option), "null")
        if name in types or (name == "integer" and "number" in types):
            options.setdefault(name, []).append(option)
    return [Shape(name, keywords, listed) for name, listed in options.items()]


def _at(root: Any, pointer: str) -> Any:
    if pointer and not pointer.startswith("/"):
        return None
    try:
        for step in pointer.split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        return None
    return root
