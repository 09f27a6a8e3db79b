"""What a job's stored results may hold, so that `--resume` adds only to results of its own kind."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

import bytegate
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.json_text import Path, dump_json, pointer_to
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.toolcalls.tools import as_tools


class Stored:
    def __init__(self, output: Constraint[Any] | None, python_type: Any, tools: Iterable[Any]) -> None:
        """The values of a `python_type` are stored as it writes them, which need not be as it reads them."""
        self.schema = output
        self._tools = {tool.name: tool for tool in as_tools(tools)}
        if python_type is not None and isinstance(output, JsonConstraint):
            with suppress(PydanticUserError, ConstraintError):
                written = TypeAdapter(python_type).json_schema(
                    mode="serialization", schema_generator=_Written
                )
                self.schema = bytegate.json_schema(written, extra_keys=output.extra_keys)

    def check(self, record: dict[str, Any]) -> None:
        """Raises `GenerationError` unless the job could have given this result."""
        if "error" in record:
            return
        for call in record.get("tool_calls") or ():
            if not (isinstance(call, dict) and call.get("name") in [*self._tools]):
                raise GenerationError("It calls a tool that the job lacks.", "")
            self._tools[call["name"]].arguments(dump_json(call.get("arguments")))
        if record.get("tool_calls"):
            return
        if ("value" in record) != (self.schema is not None):
            kinds = ("a value", "free text") if "value" in record else ("free text", "a value")
            raise GenerationError("It is {}, and the job gives {}.".format(*kinds), "")
        if isinstance(self.schema, JsonConstraint):
            self.schema.parse(dump_json(record["value"]))
            _refuse_unlisted(self.schema, record["value"], ())
        elif self.schema is not None:
            if not isinstance(record["value"], str):
                raise GenerationError("It is JSON, and the job gives text.", "")
            self.schema.parse(record["value"])


class _Written(GenerateJsonSchema):
    """The schema of a validated value: defaults are filled in, and a validator may have left its bounds."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        is_always_there = field["type"] != "typed-dict-field" and not field.get("serialization_exclude_if")
        return is_always_there or super().field_is_required(field, total)

    def function_after_schema(self, schema: Any) -> Any:
        inner = super().function_after_schema(schema)
        if "$ref" in inner or "properties" in inner:
            return inner
        return {key: inner[key] for key in inner.keys() & {"type"}}

    function_wrap_schema = function_after_schema

    def generate_inner(self, schema: Any) -> Any:
        """Pydantic writes what JSON Schema's formats forbid, such as a time with no zone."""
        inner = super().generate_inner(schema)
        return (
            inner if inner.get("format") == "date" else {key: inner[key] for key in inner if key != "format"}
        )


def _refuse_unlisted(schema: JsonConstraint, value: Any, path: Path) -> None:
    """A schema allows keys that it does not list, but a model may not write them."""
    if not _has_place(schema, path):
        raise GenerationError(f"The schema does not list {pointer_to(*path)}.", "")
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, member in members:
        _refuse_unlisted(schema, member, (*path, key))


@lru_cache(4096)  # Every row asks about the same few places.
def _has_place(schema: JsonConstraint, path: Path) -> bool:
    return bool(schema.plan.forms_at(path))
