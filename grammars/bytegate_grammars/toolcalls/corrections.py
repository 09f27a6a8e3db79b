"""Correcting the evident mistakes in a tool's schema, since its user often cannot edit it.

    {"type": "int, str", "required": null}  is read as  {"type": ["integer", "string"]}

What has no evident meaning stays as it is, for the schema's own reader to refuse.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import printable
from bytegate_grammars.json_text import dump_json, load_json, members_of, pointer_to, steps_of
from bytegate_grammars.schema.document import TYPES, read
from bytegate_grammars.schema.intake import HOLDS_LIST, HOLDS_NAMED, HOLDS_ONE, with_subschemas

_DEFINED = {"$defs", "definitions"}
_NAMED = HOLDS_NAMED - {"dependencies"}  # That one may hold lists of keys.
# The keywords that hold a number or a flag.
_SCALAR = {end + what for end in ("min", "max") for what in ("imum", "Length", "Items", "Properties")}
_SCALAR |= {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SCALAR |= {"uniqueItems", "additionalProperties", "nullable", "required"}
_KEYWORDS = {*HOLDS_ONE, *HOLDS_LIST, *_NAMED, *_SCALAR, "type", "enum", "$ref", "pattern", "format"}
_OTHER_NAMES = {
    "integer": "int int32 int64 long",
    "number": "float double decimal",
    "string": "str text date datetime date-time time uuid email uri url",
    "boolean": "bool",
    "object": "dict map",
    "array": "list tuple set",
    "null": "none nil",
}
_TYPES = {name: kind for kind, names in _OTHER_NAMES.items() for name in [kind, *names.split()]}


def corrected(parameters: Any) -> tuple[Any, tuple[str, ...]]:
    """The schema that was meant, and a line for each correction."""
    corrector = _Corrector()
    if isinstance(parameters, str):
        with suppress(ValueError):
            parameters = corrector.read_as("", "parameters", parameters, load_json(parameters))
    if _is_table(parameters):
        wrapped = {"type": "object", "properties": parameters}
        parameters = corrector.read_as("", "parameters", parameters, wrapped)
    schema = corrector.schema(parameters, "")
    while '"$ref"' in dump_json(schema) and corrector.correct_references(schema):
        pass
    return schema, tuple(corrector.notes)


class _Corrector:
    def __init__(self) -> None:
        self.notes: list[str] = []

    def note(self, pointer: str, text: str) -> None:
        self.notes.append(printable(f"{pointer}: {text}"))

    def read_as(self, pointer: str, keyword: str, given: Any, meant: Any) -> Any:
        """Returns what was `meant`, with a note unless that is what was `given`."""
        if meant is None or meant is not given:
            reading = "ignored" if meant is None else f"read as {dump_json(meant):.80}"
            self.note(pointer, f"{keyword} {dump_json(given):.60} is {reading}")
        return meant

    def schema(self, node: Any, pointer: str) -> Any:
        if node is None or node == [] or isinstance(node, str):
            node = self.read_as(pointer, "the schema", node, _named_type(node) if node else {})
        if not isinstance(node, dict):
            return node
        meant = {}
        for key, value in node.items():
            if key in _KEYWORDS:
                value = self.read_as(pointer, key, value, _meant(key, value))
                if value is None:
                    continue
            meant[key] = value
        self._correct_type(meant, pointer)
        self._correct_required(meant, pointer)

        def child(each: Any, place: str) -> Any:
            return each if place.startswith("/dependencies/") else self.schema(each, pointer + place)

        meant = with_subschemas(meant, child)
        if isinstance(meant.get("enum"), list):
            self._correct_options(meant, pointer)
        return meant

    def _correct_options(self, node: dict[str, Any], pointer: str) -> None:
        """Options of which none has the stated type would leave the model nothing to write."""
        kind, options, items = node.get("type"), node["enum"], node.get("items", {})
        kinds = set(map(type, options))
        if kind == "array" and kinds.isdisjoint([list, type(None)]) and isinstance(items, dict):
            node["items"] = {"enum": node.pop("enum")} | items
            self.note(pointer, "enum is read as the items' options")
        elif kind == "string" and kinds <= {int, float, bool}:
            node["enum"] = self.read_as(pointer, "enum", options, [*map(dump_json, options)])
        elif kind in ("integer", "number", "boolean") and kinds == {str}:
            with suppress(ValueError):
                values = [load_json(option.lower()) for option in options]
                node["enum"] = self.read_as(pointer, "enum", options, values)

    def _correct_type(self, node: dict[str, Any], pointer: str) -> None:
        given = node.get("type", [])
        names = given if isinstance(given, list) else [given]
        if all(name in TYPES for name in names):
            return
        meant = self.schema(given, pointer) if isinstance(given, dict) else _type("|".join(map(str, names)))
        if meant is not None:
            del node["type"]
            node |= self.read_as(pointer, "type", given, meant) | node

    def _correct_required(self, node: dict[str, Any], pointer: str) -> None:
        """Its place is beside `properties`, and not among them or inside one of them."""
        if isinstance(node.get("required"), bool):
            self.read_as(pointer, "required", node.pop("required"), None)
        properties = node.get("properties")
        if not isinstance(properties, dict) or not isinstance(node.get("required", []), list):
            return
        if properties.get("type") == "object" and isinstance(properties.get("properties"), dict):
            self.note(pointer, "properties is read as the schema itself")
            node |= properties
        properties, required = node["properties"], []
        if isinstance(properties.get("required"), list):
            required = properties.pop("required")
            self.note(pointer, "required is read as standing beside the properties")
        for name, each in properties.items():
            if isinstance(each, dict) and isinstance(flag := _meant("required", each.get("required")), bool):
                del each["required"]
                required += [name] if flag else []
                meaning = "required" if flag or name in node.get("required", ()) else "optional"
                self.note(pointer + pointer_to("properties", name), f"required is read as: it is {meaning}")
        if required:
            node["required"] = [*node.get("required", ()), *required]

    def correct_references(self, root: Any) -> bool:
        """Whether any that leads nowhere was corrected. Leaving out a definition may break others."""
        try:
            read(root)
            return False
        except ConstraintError as error:
            broken = {problem.pointer for problem in error.problems if problem.keyword == "$ref"}
        places, count = dict(_objects(root, "")), len(self.notes)
        defined = defaultdict(list)
        for place in places:
            if place.count("/") > 1 and place.split("/")[-2] in _DEFINED:
                defined[place.rpartition("/")[2]].append(f"#{place}")
        for pointer in sorted(broken & places.keys()):
            given = str(places[pointer].get("$ref"))
            found = defined[given.rpartition("/")[2]]
            if len(found) == 1 and found != [given]:
                places[pointer]["$ref"] = self.read_as(pointer, "$ref", given, found[0])
            elif left_out := _leave_out(pointer, places):
                self.note(left_out, f"it is left out, since $ref {dump_json(given):.60} leads nowhere")
        return len(self.notes) > count


def _leave_out(pointer: str, places: dict[str, dict[str, Any]]) -> str | None:
    """Removes the optional property or the definition around a value of which nothing is known."""
    while pointer.count("/") > 1:
        node = places.get(pointer.rsplit("/", 2)[0], {})
        key, name = steps_of(pointer)[-2:]
        is_optional = key == "properties" and name not in node.get("required", ())
        if (is_optional or key in _DEFINED) and isinstance(node.get(key), dict):
            return pointer if node[key].pop(name, None) else None
        pointer = pointer.rpartition("/")[0]
    return None


def _meant(keyword: str, value: Any) -> Any:
    """`value` itself if it is sound, and None if it says nothing."""
    if keyword in _NAMED and isinstance(value, list):
        entries = [{"name": each} if isinstance(each, str) else each for each in value]
        if all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in entries):
            return {each["name"]: {k: v for k, v in each.items() if k != "name"} for each in entries}
    if value == "" and keyword != "pattern":
        return None
    if (value == [] and keyword in ("type", "enum", *HOLDS_LIST)) or (value == {} and keyword == "required"):
        return None
    if keyword in HOLDS_LIST and isinstance(value, dict):
        return [value]
    if isinstance(value, str) and keyword in _SCALAR:
        with suppress(ValueError):
            return load_json(value.lower())
    if isinstance(value, str) and keyword in ("required", "enum"):
        return re.split(r"\s*[,|]\s*", value)
    return value


def _named_type(text: str) -> dict[str, Any]:
    """A word in place of a schema is its type, and anything else describes it."""
    return {"description": text} if (meant := _type(text)) is None else meant


def _type(text: str) -> dict[str, Any] | None:
    """The schema for a type as programmers write it, such as `Optional[int]` or `str[]`."""
    text = re.sub(r"optional\[(.+)\]", r"\1|null", text.strip().lower())
    if listed := re.fullmatch(r"(\w+)\[\]|(?:list|array|set)(?:[\[<]| of )(\w+?)s?[\]>]?", text):
        items = _type(listed[1] or listed[2])
        return None if items is None else {"type": "array", "items": items}
    names = [word for word in re.findall(r"[\w\[\]<>-]+", text) if word not in ("or", "optional")]
    if "any" in names:
        return {}
    kinds = [*dict.fromkeys(map(_TYPES.get, names))]
    if not kinds or None in kinds:
        return None
    return {"type": kinds[0] if len(kinds) == 1 else kinds}


def _is_table(given: Any) -> bool:
    """Whether these are the properties alone, which as a schema would take no arguments."""
    if not isinstance(given, dict):
        return isinstance(given, list) and bool(given) and isinstance(_meant("properties", given), dict)
    is_typed = given.get("type") is not None and not isinstance(given["type"], dict)
    if is_typed or not given.keys().isdisjoint({"properties", "$ref", "additionalProperties", *HOLDS_LIST}):
        return False
    values = (given[key] for key in given if key not in _KEYWORDS and not key.startswith(("$", "x-")))
    return any("type" in value if isinstance(value, dict) else _type(str(value)) for value in values if value)


def _objects(node: Any, pointer: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object in some JSON, with its pointer."""
    if isinstance(node, dict):
        yield pointer, node
    for key, member in members_of(node):
        yield from _objects(member, pointer + pointer_to(key))
