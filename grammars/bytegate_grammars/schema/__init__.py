"""JSON Schema as a constraint."""

import json
from functools import cached_property, lru_cache
from typing import Any

from bytegate_grammars.constraint import HEADER, Constraint, Markers
from bytegate_grammars.errors import GenerationError


def _close(node: Any) -> Any:
    if isinstance(node, list):
        return [_close(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _close(value) for key, value in node.items()}
    if node.get("properties") and node.get("type") == "object":
        node.setdefault("additionalProperties", False)
    return node


class JsonConstraint(Constraint[Any]):
    def __init__(self, schema: Any, whitespace: str = "spaced", extra_keys: bool = False) -> None:
        self.schema, self.whitespace, self.extra_keys = schema, whitespace, extra_keys
        self.shape = json.dumps(schema)

    def __reduce__(self) -> Any:
        return JsonConstraint, (self.schema, self.whitespace, self.extra_keys)

    def grammar_for(self, vocab: Markers) -> str:
        space = " " * (self.whitespace == "spaced")
        options = {"item_separator": "," + space, "key_separator": ":" + space}
        flexible = {"whitespace_flexible": self.whitespace == "flexible"}
        schema = {} if self.schema is True else self.schema if self.extra_keys else _close(self.schema)
        return f"{HEADER}start: %json {json.dumps(schema | {'x-guidance': options | flexible})}\n"

    def at(self, pointer: str) -> "JsonConstraint":
        node = self.schema
        for step in pointer.split("/")[1:]:
            node = node[step.replace("~1", "/").replace("~0", "~")]
        return JsonConstraint({"$defs": self.schema.get("$defs", {}), **node}, self.whitespace, self.extra_keys)

    @cached_property
    def _validator(self) -> Any:
        import jsonschema_rs

        return jsonschema_rs.validator_for(self.schema, offline=True)

    def parse(self, text: str) -> Any:
        try:
            value = json.loads(text)
        except ValueError as error:
            raise GenerationError(f"The output is not JSON: {error}", text) from None
        if not self._validator.is_valid(value):
            raise GenerationError("The output does not satisfy the schema.", text)
        return value

    def partial(self, text: str) -> Any:
        from pydantic_core import from_json

        try:
            return from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return None


@lru_cache(128)
def _cached(text: str, whitespace: str, extra_keys: bool) -> JsonConstraint:
    return JsonConstraint(json.loads(text), whitespace, extra_keys)


def json_schema(schema: Any, whitespace: str = "spaced", extra_keys: bool = False) -> JsonConstraint:
    return _cached(json.dumps(schema), whitespace, extra_keys)
