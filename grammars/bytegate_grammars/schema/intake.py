"""Taking in a user's schema: plain JSON within the limits, out of its envelope."""

import gc
import json
import math
from operator import length_hint
from typing import Any, NoReturn

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, printable
from bytegate_grammars.json_text import load_json, pointer_to

REFUSAL = "The schema cannot be enforced."
_ENVELOPE_KEYS = {"name", "schema", "strict", "description"}
_TOOL_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's.
_TRIM = "remove the definitions that are not used"


def refuse(pointer: str, keyword: str, message: str, fix: str) -> NoReturn:
    raise ConstraintError(REFUSAL, [Problem(printable(pointer), keyword, message, fix)])


def to_text(schema: Any) -> str:
    """`schema` as JSON text, which is both its cache key and a copy that the caller cannot change."""
    if not isinstance(schema, str):
        if not _is_small(schema):
            _check_values(schema)
        try:
            schema = json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            _check_values(schema)
            refuse("", "schema", f"it is not JSON ({error})", "use only dicts, lists, strings and numbers")
    size = len(schema) if schema.isascii() else len(schema.encode(errors="surrogatepass"))
    if size > limits.SCHEMA_BYTES:
        message = f"it takes {size:,} bytes, and the limit is {limits.SCHEMA_BYTES:,}"
        refuse("", "schema", message, _TRIM)
    return str(schema)


def _is_small(schema: Any) -> bool:
    """Parts that are shared, as YAML's aliases are, can make a few bytes unfold without end.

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


def to_document(text: str) -> Any:
    try:
        schema = load_json(text, unique=False)
        text.encode()
    except UnicodeEncodeError:
        pass
    except ValueError as error:
        refuse("", "schema", f"{excerpt(text)} is not JSON ({error})", "pass a dict, or its JSON text")
    else:
        brackets = text.count("{") + text.count("[")
        if (
            brackets <= limits.SCHEMA_NESTING
            and len(text) <= limits.SCHEMA_VALUES
            and "\\ud" not in text.lower()
        ):
            return _unwrap(schema)  # Too small to break a limit.
    _check_values(schema)
    return _unwrap(schema)


def _check_values(schema: Any) -> None:
    level: list[tuple[Any, Any]] = [(schema, None)]  # A value, and the way back from it as (key, way).
    count = characters = 0
    for depth in range(limits.SCHEMA_NESTING + 1):
        deeper: list[tuple[Any, Any]] = []
        for value, way in level:
            if isinstance(value, str):
                characters += len(value)
                if characters > limits.SCHEMA_BYTES:
                    _refuse_at(None, f"it takes over {limits.SCHEMA_BYTES:,} bytes", _TRIM)
                if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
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
            elif not (
                value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
            ):
                _refuse_at(way, f"{excerpt(repr(value))} is not a JSON value", "replace or remove it")
        level = deeper


def _refuse_at(way: Any, message: str, fix: str) -> NoReturn:
    pointer = ""
    while way:
        key, way = way
        pointer = pointer_to(key) + pointer
    refuse(pointer, "schema", message, fix)


def _unwrap(schema: Any) -> Any:
    """The schema in one of OpenAI's envelopes, which read as a schema would allow anything."""
    if not isinstance(schema, dict):
        return schema
    kind = schema.get("type")
    if kind == "json_object":
        return {"type": "object"} if schema.get("schema") in (None, {}) else schema["schema"]
    if kind == "json_schema":
        envelope = schema.get("json_schema", schema)
        if not isinstance(envelope, dict) or "schema" not in envelope:
            fix = 'write {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}'
            refuse("", "json_schema", "the envelope holds no schema", fix)
        return envelope["schema"]
    if "schema" in schema and schema.keys() <= _ENVELOPE_KEYS:
        return schema["schema"]
    for key in _TOOL_SCHEMA_KEYS:
        if key in schema and schema.keys().isdisjoint(("type", "properties", "$ref", "$schema")):
            refuse("", key, "this is a tool, not a schema", f'pass its "{key}", or use it in `tools`')
    return schema
