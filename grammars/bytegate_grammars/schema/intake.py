"""A user's schema as plain JSON: taken in within the limits, out of its envelope, and searched for a `$ref`.

Nothing is ever fetched. A reference can name only a part of the one document.
"""

import gc
import json
import math
from collections.abc import Callable
from functools import cached_property
from operator import length_hint
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote, urljoin

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, printable
from bytegate_grammars.json_text import has_lone_surrogate, load_json, pointer_to, steps_of

REFUSAL = "The schema cannot be enforced."
ENVELOPE_KEYS = ("name", "description", "schema", "strict")

# The keywords that hold one subschema, a list of them, or an object of them. `items` may hold one or a list.
HOLDS_ONE = {"additionalProperties", "propertyNames", "unevaluatedProperties", "not", "if", "then", "else"}
HOLDS_ONE |= {"items", "additionalItems", "contains", "unevaluatedItems"}
HOLDS_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
HOLDS_NAMED = {"properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"}
_HOLDS_DATA = {"const", "enum", "default", "examples"}

_TOOL_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's.
_TRIM = "remove the definitions that are not used"
_NO_ADDRESS = "https://schema.invalid/"  # Relative ids need something to be relative to.
_dump_compactly = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode


def refuse(pointer: str, keyword: str, message: str, fix: str) -> NoReturn:
    raise ConstraintError(REFUSAL, [Problem(printable(pointer), keyword, message, fix)])


def to_text(schema: Any) -> str:
    """`schema` as JSON text, which is both its cache key and a copy that the caller cannot change."""
    if not isinstance(schema, str):
        if not _is_small(schema):
            _check_values(schema)
        try:
            schema = _dump_compactly(schema)
        except (TypeError, ValueError, RecursionError) as error:
            _check_values(schema)
            refuse("", "schema", f"it is not JSON ({error})", "use only dicts, lists, strings and numbers")
    size = len(schema) if schema.isascii() else len(schema.encode(errors="surrogatepass"))
    if size > limits.SCHEMA_BYTES:
        refuse("", "schema", f"it takes {size:,} bytes, and the limit is {limits.SCHEMA_BYTES:,}", _TRIM)
    return str(schema)


def to_document(text: str) -> Any:
    """The schema that a JSON text holds, perhaps in an envelope."""
    try:
        given = load_json(text, unique=False)
    except ValueError as error:
        refuse("", "schema", f"{excerpt(text)} is not JSON ({error})", "pass a dict, or its JSON text")
    if not _is_small(given) or has_lone_surrogate(text, given):
        _check_values(given)
    return _unwrap(given) if isinstance(given, dict) else given


def _is_small(schema: Any) -> bool:
    """Whether `schema` is plainly within the limits. Shared parts, such as YAML's aliases, may hide its size.

    This runs for every repeated schema, so it leaves the walking to C.
    """
    level, size = [schema], 0
    for _ in range(limits.SCHEMA_NESTING):
        size += sum(map(length_hint, level))
        if size > limits.SCHEMA_VALUES:
            break
        if not (level := gc.get_referents(*level)):
            return True
    return False


def _check_values(schema: Any) -> None:
    """Refuses a schema that is past a limit or is no JSON, and names the place."""
    level: list[tuple[Any, Any]] = [(schema, None)]  # A value, and the way back from it as (key, way).
    count = characters = 0
    for depth in range(limits.SCHEMA_NESTING + 1):
        deeper: list[tuple[Any, Any]] = []
        for value, way in level:
            if isinstance(value, str):
                characters += len(value)
                if characters > limits.SCHEMA_BYTES:
                    _refuse_at(None, f"it takes over {limits.SCHEMA_BYTES:,} bytes", _TRIM)
                if has_lone_surrogate(value, value):
                    _refuse_at(way, f"{excerpt(value)} holds a lone surrogate", "remove it")
            elif isinstance(value, dict | list | tuple):
                if depth == limits.SCHEMA_NESTING:
                    message = f"it nests over {limits.SCHEMA_NESTING} deep, or contains itself"
                    _refuse_at(way, message, "move parts to $defs, and use $ref")
                count += len(value)
                if count > limits.SCHEMA_VALUES:
                    _refuse_at(None, f"it holds over {limits.SCHEMA_VALUES:,} values", "split it up")
                if isinstance(value, dict):
                    deeper += [(item, (key, way)) for key, item in value.items()]
                    deeper += [(key, way) for key in value if not str(key).isascii()]
                else:
                    deeper += [(item, (index, way)) for index, item in enumerate(value)]
            elif not (math.isfinite(value) if isinstance(value, float) else isinstance(value, int | None)):
                _refuse_at(way, f"{excerpt(repr(value))} is not a JSON value", "replace or remove it")
        level = deeper


def _refuse_at(way: Any, message: str, fix: str) -> NoReturn:
    pointer = ""
    while way:
        key, way = way
        pointer = pointer_to(key) + pointer
    refuse(pointer, "schema", message, fix)


def envelope_of(given: Any) -> Any:
    """If `given` is one of OpenAI's envelopes for a schema, the part of it that has the `ENVELOPE_KEYS`."""
    if not isinstance(given, dict):
        return None
    if given.get("type") == "json_schema" and given.get("json_schema") is not None:
        return given["json_schema"]
    is_bare = "schema" in given and given.keys() <= {*ENVELOPE_KEYS}
    return given if is_bare or given.get("type") in ("json_schema", "json_object") else None


def _unwrap(given: dict[str, Any]) -> Any:
    """An envelope or a whole tool, if it were read as a schema, would allow anything."""
    if (envelope := envelope_of(given)) is None:
        for key in _TOOL_SCHEMA_KEYS:
            if key in given and given.keys().isdisjoint(("type", "properties", "$ref", "$schema")):
                refuse("", key, "this is a tool, not a schema", f'pass its "{key}", or use it in `tools`')
        return given
    if given.get("type") == "json_object" and given.get("schema") in (None, {}):
        return {"type": "object"}
    if not isinstance(envelope, dict) or "schema" not in envelope:
        fix = 'write {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}'
        refuse("", "json_schema", "the envelope holds no schema", fix)
    return envelope["schema"]


def with_subschemas(schema: dict[str, Any], change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """A copy of `schema`, with `change(subschema, its pointer from here)` for each that is directly in it."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLDS_NAMED and isinstance(value, dict):
            changed[keyword] = {key: change(each, pointer_to(keyword, key)) for key, each in value.items()}
        elif (keyword in HOLDS_LIST or keyword == "items") and isinstance(value, list):
            changed[keyword] = [change(each, pointer_to(keyword, i)) for i, each in enumerate(value)]
        elif keyword in HOLDS_ONE:
            changed[keyword] = change(value, pointer_to(keyword))
    return changed


class Target(NamedTuple):
    """A part of the document, with the base URI of what encloses it."""

    raw: Any
    pointer: str
    base: str


class References:
    """Finds the parts of one document by their pointers, ids and anchors."""

    def __init__(self, root: Any) -> None:
        self._dialect = str(root.get("$schema", "")) if isinstance(root, dict) else ""
        self._id = "id" if "draft-04" in self._dialect or "draft-03" in self._dialect else "$id"
        self.ref_hides_siblings = "draft-0" in self._dialect
        self.root = Target(root, "", _NO_ADDRESS)
        self._root_base = self.base_inside(root, _NO_ADDRESS)

    def base_inside(self, raw: Any, base: str) -> str:
        if not isinstance(raw, dict) or not isinstance(name := raw.get(self._id), str):
            return base
        return base if self.ref_hides_siblings and "$ref" in raw else _join(base, name).partition("#")[0]

    def find(self, keyword: str, reference: str, base: str) -> Target | None:
        """None if there is no target, or if that of a dynamic reference depends on the way there."""
        first = self._find_static(reference, base)
        if keyword == "$ref" or not first or not isinstance(first.raw, dict):
            return first
        anchor = keyword.replace("Ref", "Anchor")
        name = reference.partition("#")[2] if keyword == "$dynamicRef" else True
        if first.raw.get(anchor) != name:
            return first
        rivals = {each.pointer: each for each in self._index.values() if each.raw.get(anchor) == name}
        for rival in rivals.values():
            if self.base_inside(rival.raw, rival.base) == self._root_base:
                return rival
        return first if len(rivals) == 1 else None

    def _find_static(self, reference: str, base: str) -> Target | None:
        address, _, fragment = _join(base, reference).partition("#")
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return self._index.get(f"{address}#{fragment}")
        start = self.root if address == self._root_base else self._index.get(address)
        found = start and self.follow(start, fragment)
        # Many schemas give their parts ids and still point from the root.
        return found or (self.follow(self.root, fragment) if reference.startswith("#") else None)

    def follow(self, start: Target, pointer: str) -> Target | None:
        raw, base, steps = start.raw, start.base, steps_of(pointer)
        for key in steps:
            base = self.base_inside(raw, base)
            if isinstance(raw, dict) and key in raw:
                raw = raw[key]
            elif isinstance(raw, list) and key in map(str, range(len(raw))):
                raw = raw[int(key)]
            else:
                return None
        return Target(raw, start.pointer + pointer_to(*steps), base)

    @cached_property
    def _index(self) -> dict[str, Target]:
        """Every part that has an id or an anchor, by its URI. One may stand under an unknown keyword."""
        index = {self._root_base: self.root}
        parts = [self.root]
        for part in parts:
            raw, pointer, outer = part
            if isinstance(raw, list):
                parts += [Target(item, f"{pointer}/{i}", outer) for i, item in enumerate(raw)]
            elif isinstance(raw, dict):
                base = self.base_inside(raw, outer)
                name = raw.get(self._id) or (not self._dialect and raw.get("id"))
                if isinstance(name, str):
                    index.setdefault(_join(outer, name).removesuffix("#"), part)
                for anchor in raw.keys() & {"$anchor", "$dynamicAnchor"}:
                    index.setdefault(f"{base}#{raw[anchor]}", part)
                for key, value in raw.items():
                    if key in HOLDS_NAMED and isinstance(value, dict):
                        parts += [Target(v, pointer + pointer_to(key, k), base) for k, v in value.items()]
                    elif key not in _HOLDS_DATA and isinstance(value, dict | list):
                        parts.append(Target(value, pointer + pointer_to(key), base))
        return index


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin drops a base such as a URN.
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
