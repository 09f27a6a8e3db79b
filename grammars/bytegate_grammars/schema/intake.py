"""Taking in a user's schema: plain JSON within the limits, out of its envelope."""

import json
import math
from typing import Any, NoReturn

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.quoting import excerpt

REFUSAL = "The schema cannot be enforced."
_ENVELOPE_KEYS = {"name", "schema", "strict", "description"}


def refuse(pointer: str, keyword: str, message: str, fix: str) -> NoReturn:
    raise ConstraintError(REFUSAL, [Problem(printable(pointer), keyword, message, fix)])


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def step(key: object) -> str:
    """One step of a JSON pointer."""
    return "/" + str(key).replace("~", "~0").replace("/", "~1")


def to_text(schema: Any) -> str:
    """`schema` as JSON text, which is both its cache key and a copy that the caller cannot change."""
    if not isinstance(schema, str):
        try:
            schema = json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            _check_values(schema)
            refuse("", "schema", f"it is not JSON ({error})", "use only dicts, lists, strings and numbers")
    if len(schema) > limits.SCHEMA_BYTES:
        message = f"it takes {len(schema):,} bytes, and the limit is {limits.SCHEMA_BYTES:,}"
        refuse("", "schema", message, "remove the definitions that are not used")
    return str(schema)


def from_text(text: str) -> Any:
    try:
        schema = json.loads(text, parse_float=_finite, parse_constant=_finite)
        text.encode()
    except UnicodeEncodeError:
        pass
    except (ValueError, RecursionError) as error:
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


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _check_values(schema: Any) -> None:
    level: list[tuple[Any, Any]] = [(schema, None)]  # A value, and the way back from it as (key, way).
    count = 0
    for _ in range(limits.SCHEMA_NESTING + 1):
        deeper: list[tuple[Any, Any]] = []
        for value, way in level:
            if isinstance(value, str):
                if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
                    _refuse_at(way, f"{excerpt(value)} holds a lone surrogate", "remove it")
            elif isinstance(value, dict | list | tuple):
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
        if not deeper:
            return
        level = deeper
    message = f"it nests over {limits.SCHEMA_NESTING} deep, or contains itself"
    _refuse_at(level[0][1], message, "move parts to $defs, and use $ref")


def _refuse_at(way: Any, message: str, fix: str) -> NoReturn:
    pointer = ""
    while way:
        key, way = way
        pointer = step(key) + pointer
    refuse(pointer, "schema", message, fix)


def _unwrap(schema: Any) -> Any:
    """The schema in one of OpenAI's envelopes, which read as a schema would allow anything."""
    if not isinstance(schema, dict):
        return schema
    kind = schema.get("type")
    if kind == "json_object":
        return schema.get("schema") or {"type": "object"}
    if kind == "json_schema":
        envelope = schema.get("json_schema", schema)
        if not isinstance(envelope, dict) or "schema" not in envelope:
            fix = 'write {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}'
            refuse("", "json_schema", "the envelope holds no schema", fix)
        return envelope["schema"]
    if "schema" in schema and schema.keys() <= _ENVELOPE_KEYS:
        return schema["schema"]
    if "parameters" in schema and schema.keys() <= _ENVELOPE_KEYS | {"parameters"}:
        refuse(
            "", "parameters", "this is a tool, not a schema", 'pass its "parameters", or use it in `tools`'
        )
    return schema
