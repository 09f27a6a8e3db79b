"""Pydantic's JSON Schema, tightened where Pydantic would refuse what its own schema allows."""

from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema as core

from bytegate_grammars.schema.formats import CLOCK, DATE, IPV4, IPV6, OFFSET

_INTEGER = "-?[1-9][0-9]{0,18}|0"
_KEY_PATTERNS = {
    "integer": _INTEGER,
    "number": r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,15})?",
    "boolean": "true|false",
}
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)*[a-z][a-z0-9]*(?:-[a-z0-9]+)*(?::[1-9][0-9]{0,3})?"
_BASE64 = "(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"
_FORMAT_PATTERNS = {
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4interface": f"{IPV4}(?:/(?:[12]?[0-9]|3[0-2]))?",
    "ipv4network": f"{IPV4}(?:/(?:[12]?[0-9]|3[0-2]))?",
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "fraction": f"(?:{_INTEGER})(?:/[1-9][0-9]{{0,18}})?",
    "duration": "P(?:[0-9]{1,4}[YMWD])*(?:T(?:[0-9]{1,4}[HMS])+)?",
}


def _matching(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


class WritableSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value  # Sorting would reorder the keys of a constant.

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        result = super().generate_inner(schema)
        if "pattern" not in result and (pattern := _FORMAT_PATTERNS.get(result.get("format", ""))):
            result |= _matching(pattern)
        if result.get("format") == "binary" and "maxLength" in result:
            result.setdefault("pattern", r"^[\x00-\x7f]*$")  # The limit counts bytes.
        for keyword in "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "default":
            if result.get(keyword) in (float("inf"), float("-inf")) or result.get(keyword) != result.get(
                keyword
            ):
                del result[keyword]
        return result

    def datetime_schema(self, schema: core.DatetimeSchema) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":
            return _matching(f"{DATE}T{CLOCK}")
        return super().datetime_schema(schema)

    def time_schema(self, schema: core.TimeSchema) -> JsonSchemaValue:
        zone = {None: OFFSET + "?", "naive": ""}.get(schema.get("tz_constraint"), OFFSET)  # type: ignore[arg-type]
        return _matching(CLOCK + zone) | {"description": "HH:MM:SS"}

    def decimal_schema(self, schema: core.DecimalSchema) -> JsonSchemaValue:
        options = super().decimal_schema(schema).get("anyOf", [{"type": "number"}])
        number: JsonSchemaValue = next(option for option in options if option["type"] == "number")
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        is_bounded = len(number) > 1
        if digits is not None:
            places = min(digits, 2) if places is None and digits > 2 else places or 0
            number["exclusiveMaximum"] = min(number.get("exclusiveMaximum", 1e300), 10 ** (digits - places))
            number["exclusiveMinimum"] = max(
                number.get("exclusiveMinimum", -1e300), -(10 ** (digits - places))
            )
        if places is not None:
            number.setdefault("multipleOf", float(Decimal(10) ** -places))
        if is_bounded or places is not None:
            return number  # A pattern cannot say the bounds.
        return {"anyOf": [number, _matching(r"-?(?:0|[1-9][0-9]{0,29})(?:\.[0-9]{1,30})?")]}

    def complex_schema(self, schema: core.ComplexSchema) -> JsonSchemaValue:
        number = r"[0-9]{1,15}(?:\.[0-9]{1,15})?"
        return _matching(f"-?{number}(?:j|[+-]{number}j)?")

    def url_schema(self, schema: core.UrlSchema) -> JsonSchemaValue:
        schemes = "|".join(name.replace("+", r"\+") for name in schema.get("allowed_schemes") or ["[a-z]+"])
        host = "" if schemes == "file" else _HOST
        return super().url_schema(schema) | _matching(f"(?:{schemes})://{host}(?:[/?#].*)?")

    def dict_schema(self, schema: core.DictSchema) -> JsonSchemaValue:
        """Pydantic says nothing of keys that are not strings, and lets others pass beside a pattern."""
        result = super().dict_schema(schema)
        if "patternProperties" in result:
            result.setdefault("additionalProperties", False)
        if "keys_schema" in schema:
            keys = self.resolve_ref_schema(self.generate_inner(schema["keys_schema"]))
            if options := keys.get("enum", [keys["const"]] if "const" in keys else None):
                result["propertyNames"] = {"enum": [_key(option) for option in options]}
            elif keys.get("type") == "integer":
                result["propertyNames"] = _integer_keys(keys)
            elif pattern := _KEY_PATTERNS.get(str(keys.get("type"))):
                result["propertyNames"] = _matching(pattern)
        return result


def _key(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _integer_keys(keys: JsonSchemaValue) -> JsonSchemaValue:
    from bytegate_grammars.schema.numbers import write_number
    from bytegate_grammars.schema.shapes import Number

    low = max((keys.get("minimum", -(10**19)), 0), (keys.get("exclusiveMinimum", -(10**19)), 1))
    high = min((keys.get("maximum", 10**19), 0), (keys.get("exclusiveMaximum", 10**19), -1))
    written = write_number(Number(low, high, whole=True))
    return _matching(written.text.strip("/")) if written else {"enum": []}
