"""Pydantic's JSON Schema, tightened where Pydantic would refuse what its own schema allows."""

import json
import re
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any, cast
from zoneinfo import available_timezones

from pydantic import ByteSize, ImportString, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema as core

from bytegate_grammars.schema.formats import CLOCK, DATE, OFFSET
from bytegate_grammars.schema.numbers import FLOAT_DIGITS
from bytegate_grammars.types import pydantic_patterns as patterns

_INTEGER = "-?[1-9][0-9]{0,18}|0"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)*[a-z][a-z0-9]*(?:-[a-z0-9]+)*(?::[1-9][0-9]{0,3})?"
_BYTE_SIZE = r"[0-9]{1,15}(?:\.[0-9]{1,6})? ?(?:[kKmMgGtTpPeE]i?)?[bB]"
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_MAPPINGS = ("dict", "frozendict", "ordered-dict", "counter")
_IMPORTING = cast(Any, TypeAdapter(ImportString).core_schema)["function"]["function"]
_UNHASHABLE = ("list", "set", "dict", "typed-dict", "deque")

# The keys and indexes that lead to a field, its schema, and whether it is required.
_Placed = tuple[list[str | int], JsonSchemaValue, bool]


def _matching(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


def _starting(pattern: str | None) -> JsonSchemaValue:
    return {"pattern": f"^(?:{pattern})"} if pattern else {}


class WritableSchema(GenerateJsonSchema):
    """Raises `TypeError` for a type that Pydantic would refuse whatever was written."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.configs: list[core.CoreConfig] = [{}]  # Of the classes around the schema that is being written.

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value  # Sorting would reorder the keys of a constant.

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        function = schema.get("function", {}).get("function") if "function" in schema["type"] else None
        if function is _IMPORTING:
            raise TypeError("an ImportString would let the model run any module; use a Literal of names")
        if getattr(function, "__self__", None) is ByteSize:
            return {"anyOf": [{"type": "integer", "minimum": 0}, _matching(_BYTE_SIZE)]}
        self.configs.append(schema.get("config", self.configs[-1]))
        try:
            result = super().generate_inner(schema)
            if schema["type"] in ("model-fields", "typed-dict", "dataclass-args"):
                result = self._follow_paths(schema["fields"], result)
        finally:
            self.configs.pop()
        if schema["type"] in ("set", "frozenset"):
            _restrict_items(schema.get("items_schema", {"type": "any"}), self.resolve_ref_schema(result))
        if schema["type"] in _MAPPINGS:
            self._restrict_keys(schema, result)
        if isinstance(name := result.get("format"), str) and "pattern" not in result:
            if pattern := patterns.for_format(name, is_text=schema.get("schema", {}).get("type") == "str"):
                result = {"description": name} | result | _matching(pattern)
            elif name == "zoneinfo" and (zones := available_timezones()):
                result = {"description": "IANA time zone"} | result
                result |= _matching("|".join(map(re.escape, sorted(zones))))
            elif name == "binary" and "maxLength" in result:
                result["pattern"] = r"^[\x00-\x7f]*$"  # The limit counts bytes.
        # On a union, or after a validator, Pydantic leaves a bound under its Python name.
        for name, keyword in (*_BOUNDS.items(), ("multiple_of", "multipleOf")):
            if type(result.get(name)) in (int, float):
                result[keyword] = result.pop(name)
        for keyword in *_BOUNDS.values(), "default", "examples":
            try:
                json.dumps(result.get(keyword), allow_nan=False, default=str)
            except ValueError:  # Infinity is no bound, and JSON cannot hold it.
                del result[keyword]
        return result

    def str_schema(self, schema: core.StringSchema) -> JsonSchemaValue:
        result = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            flags = "".join(letter for letter in "imsx" if pattern.flags & re.RegexFlag[letter.upper()])
            result["pattern"] = f"(?{flags})" * bool(flags) + pattern.pattern
        return result

    def chain_schema(self, schema: core.ChainSchema) -> JsonSchemaValue:
        """A pattern on a union, or after a validator, is a later step, which Pydantic leaves out."""
        result = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            if "pattern" in step.get("schema", ()):
                result.setdefault("pattern", self.str_schema(step["schema"])["pattern"])
        return result

    def bytes_schema(self, schema: core.BytesSchema) -> JsonSchemaValue:
        encoding = self.configs[-1].get("val_json_bytes", "utf8")
        if encoding == "utf8":
            return super().bytes_schema(schema) | {"format": "binary"}
        if encoding == "base64":
            return {"type": "string", "format": "base64url"}
        count = f"{schema.get('min_length', 0)},{schema.get('max_length', '')}"
        return _matching(f"(?:[0-9a-fA-F]{{2}}){{{count}}}")

    def json_schema(self, schema: core.JsonSchema) -> JsonSchemaValue:
        result = super().json_schema(schema)
        try:
            pattern = patterns.json_text(result["contentSchema"], self.resolve_ref_schema)
        except RuntimeError:  # It refers to a type that is still being written.
            raise TypeError("a type cannot recur inside Json[...]; declare it without Json") from None
        return result | _matching(pattern) | {"description": "JSON text"}

    def literal_schema(self, schema: core.LiteralSchema) -> JsonSchemaValue:
        _require_plain(getattr(option, "value", option) for option in schema["expected"])
        return super().literal_schema(schema)

    def enum_schema(self, schema: core.EnumSchema) -> JsonSchemaValue:
        _require_plain(member.value for member in schema["members"])
        return super().enum_schema(schema)

    def is_subclass_schema(self, schema: core.IsSubclassSchema) -> JsonSchemaValue:
        raise TypeError(
            f"JSON cannot hold the class in type[{schema['cls'].__name__}]; use a Literal of names"
        )

    def _follow_paths(self, fields: Any, result: JsonSchemaValue) -> JsonSchemaValue:
        """Pydantic lists a field that has an `AliasPath` under its name, and then does not look there."""
        named = fields.items() if isinstance(fields, dict) else ((field["name"], field) for field in fields)
        paths = {
            name: alias[0] if isinstance(alias[0], list) else alias
            for name, field in named
            if isinstance(alias := field.get("validation_alias"), list) and [name] not in alias
        }
        if not paths or not self.configs[-1].get("validate_by_alias", True):
            return result
        own = self.resolve_ref_schema(result)
        required, properties = own.pop("required", ()), own.pop("properties").items()
        own |= _nested([(paths.get(key, [key]), value, key in required) for key, value in properties])
        return result

    def datetime_schema(self, schema: core.DatetimeSchema) -> JsonSchemaValue:
        days = _starting(patterns.days(schema, slack=1))
        if schema.get("tz_constraint") == "naive":
            return _matching(f"{DATE}T{CLOCK}") | {"allOf": [days], "description": "ISO 8601"}
        return super().datetime_schema(schema) | days

    def date_schema(self, schema: core.DateSchema) -> JsonSchemaValue:
        return super().date_schema(schema) | _starting(patterns.days(schema, slack=0))

    def fraction_schema(self, schema: Any) -> JsonSchemaValue:
        return _matching(f"(?:{_INTEGER})(?:/[1-9][0-9]{{0,18}})?")

    def tagged_union_schema(self, schema: core.TaggedUnionSchema) -> JsonSchemaValue:
        """Pydantic needs the tag to choose a model, even if the model gives it a default."""
        result = super().tagged_union_schema(schema)
        if tag := result.get("discriminator", {}).get("propertyName"):
            result["required"] = [tag]
        return result

    def time_schema(self, schema: core.TimeSchema) -> JsonSchemaValue:
        zone = {None: OFFSET + "?", "naive": ""}.get(schema.get("tz_constraint"), OFFSET)  # type: ignore[arg-type]
        result = _matching(CLOCK + zone) | {"description": "HH:MM:SS"}
        if seconds := patterns.seconds(schema):
            result["allOf"] = [_starting(f"(?:{seconds})(?:[^.]|$)")]
        return result

    def decimal_schema(self, schema: core.DecimalSchema) -> JsonSchemaValue:
        """Pydantic reads a JSON number through a float, so a decimal that may be long is a string."""
        options = super().decimal_schema(schema).get("anyOf", [{"type": "number"}])
        number: JsonSchemaValue = next(option for option in options if option["type"] == "number")
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is not None and places is not None:
            end = 10 ** (digits - places)
            number["exclusiveMaximum"] = min(number.get("exclusiveMaximum", end), end)
            number["exclusiveMinimum"] = max(number.get("exclusiveMinimum", -end), -end)
        if places is not None and max(places + 1, digits or 0) <= FLOAT_DIGITS:
            return {"multipleOf": float(Decimal(10) ** -places)} | number
        if "multipleOf" in number:
            return number
        fraction = rf"(\.\d{{1,{places or 30}}})?" * (places != 0)
        rules = [patterns.number(number)] * (len(number) > 1)
        rules += [rf"-?(?:0(?=\.))?(?:\.?[0-9]){{1,{digits}}}"] * bool(digits)
        text = {"type": "string", "pattern": rf"^-?\d{{1,30}}{fraction}$", "description": "decimal number"}
        return text | ({"allOf": [*map(_matching, rules)]} if rules else {})

    def complex_schema(self, schema: core.ComplexSchema) -> JsonSchemaValue:
        number = r"[0-9]{1,15}(?:\.[0-9]{1,15})?"
        return _matching(f"-?{number}(?:j|[+-]{number}j)?")

    def url_schema(self, schema: core.UrlSchema) -> JsonSchemaValue:
        schemes = "|".join(name.replace("+", r"\+") for name in schema.get("allowed_schemes") or ["[a-z]+"])
        host = "" if schemes == "file" else _HOST
        return super().url_schema(schema) | _matching(f"(?:{schemes})://{host}(?:[/?#].*)?")

    def multi_host_url_schema(self, schema: Any) -> JsonSchemaValue:
        return self.url_schema(schema)

    def _restrict_keys(self, schema: Any, result: JsonSchemaValue) -> None:
        """Pydantic says nothing of keys that are not strings, and lets others pass beside a pattern."""
        if "patternProperties" in result:
            result.setdefault("additionalProperties", False)
        if (keys := schema.get("keys_schema")) is None:
            return
        written = self.resolve_ref_schema(self.generate_inner(keys))
        if written.get("type") == "string" or not written:
            return
        if keys["type"] == "literal" or (keys["type"] == "enum" and "sub_type" not in keys):
            options = written.get("enum") or [written["const"]]
            raise TypeError(
                f"Pydantic cannot read the keys {options} from JSON, whose keys are strings; quote them"
            )
        result["propertyNames"] = self._as_key(written)

    def _as_key(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        schema = self.resolve_ref_schema(schema)
        kind = schema.get("type")
        if "anyOf" in schema:
            return {"anyOf": [*map(self._as_key, schema["anyOf"])]}
        if kind in ("array", "object"):
            raise TypeError(f"an {kind} cannot be a key in JSON, whose keys are strings; use a list of pairs")
        if kind == "boolean":
            return {"enum": ["true", "false"]}
        if kind in ("integer", "number"):
            options = schema.get("enum")
            return {"enum": [*map(str, options)]} if options else _matching(patterns.number(schema))
        return schema


def _restrict_items(items: Any, result: JsonSchemaValue) -> None:
    if items["type"] == "any":
        result["items"] = {"type": ["string", "number", "boolean", "null"]}
    elif items["type"] in _UNHASHABLE or not issubclass(items.get("cls", str), Hashable):
        raise TypeError("the items of a set must be hashable; use a list, tuples or a frozen model")


def _require_plain(values: Iterable[Any]) -> None:
    for value in values:
        if not isinstance(value, str | int | float | list | dict | None):
            raise TypeError(f"Pydantic cannot read the option {value!r} from JSON; use a string or a number")


def _nested(fields: list[_Placed]) -> JsonSchemaValue:
    """The value in which each field is found at the end of its path."""
    parts = [schema for path, schema, _ in fields if not path]
    below: dict[Any, list[_Placed]] = {}
    for path, schema, is_required in fields:
        if path:
            below.setdefault(path[0], []).append((path[1:], schema, is_required))
    if keys := [step for step in below if isinstance(step, str)]:
        required = [key for key in keys if any(is_required for _, _, is_required in below[key])]
        properties = {key: _nested(below[key]) for key in keys}
        parts.append({"type": "object", "properties": properties, "required": required})
    if indexes := [step for step in below if isinstance(step, int)]:
        places = [*range(max(indexes) + 1), *range(min(indexes), 0)]
        items = [_nested(below[i]) if i in below else {"type": "null"} for i in places]
        parts.append({"type": "array", "prefixItems": items, "minItems": len(items), "items": False})
    return parts[0] if len(parts) == 1 else {"allOf": parts}
