"""Pydantic's JSON Schema, tightened where Pydantic would refuse what its own schema allows."""

from datetime import date
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema as core

from bytegate_grammars.schema.formats import CLOCK, DATE, IPV4, IPV6, OFFSET
from bytegate_grammars.schema.numbers import digit_runs, write_number
from bytegate_grammars.schema.shapes import Number

_INTEGER = "-?[1-9][0-9]{0,18}|0"
_NUMBER = r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,15})?"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)*[a-z][a-z0-9]*(?:-[a-z0-9]+)*(?::[1-9][0-9]{0,3})?"
_BASE64 = "(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"
_FORMAT_PATTERNS = {
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4interface": f"{IPV4}(?:/(?:[12]?[0-9]|3[0-2]))?",
    "ipv4network": f"{IPV4}(?:/(?:[12]?[0-9]|3[0-2]))?",
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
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
            return _matching(f"{DATE}T{CLOCK}") | {
                "allOf": [_days(schema, slack=1)],
                "description": "ISO 8601",
            }
        return super().datetime_schema(schema) | _days(schema, slack=1)

    def date_schema(self, schema: core.DateSchema) -> JsonSchemaValue:
        return super().date_schema(schema) | _days(schema, slack=0)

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

    def multi_host_url_schema(self, schema: Any) -> JsonSchemaValue:
        return self.url_schema(schema)

    def dict_schema(self, schema: core.DictSchema) -> JsonSchemaValue:
        """Pydantic says nothing of keys that are not strings, and lets others pass beside a pattern."""
        result = super().dict_schema(schema)
        if "patternProperties" in result:
            result.setdefault("additionalProperties", False)
        if "keys_schema" not in schema:
            return result
        inner = schema["keys_schema"]
        keys = self.resolve_ref_schema(self.generate_inner(inner))
        options = keys.get("enum", [keys["const"]] if "const" in keys else None)
        if options and not all(isinstance(option, str) for option in options):
            if inner["type"] == "literal" or (inner["type"] == "enum" and "sub_type" not in inner):
                raise TypeError(f"Pydantic cannot read the keys {options} from JSON, whose keys are strings.")
            result["propertyNames"] = {"enum": [*map(str, options)]}
        elif keys.get("type") == "boolean":
            result["propertyNames"] = {"enum": ["true", "false"]}
        elif keys.get("type") in ("integer", "number"):
            result["propertyNames"] = _integer_keys(keys) if keys["type"] == "integer" else _matching(_NUMBER)
        return result


def _days(schema: Any, slack: int) -> JsonSchemaValue:
    """A pattern for the days within a date's or datetime's limits. A time zone can move one by a day."""
    now = {{"past": "lt", "future": "gt"}.get(schema.get("now_op"), ""): date.today()}
    limits = {
        name: day.toordinal() for name, day in (schema | now).items() if name in ("ge", "gt", "le", "lt")
    }
    if not limits:
        return {}
    first = max(limits.get("ge", 0) - slack, limits.get("gt", 0) + 1 - 2 * slack, 1)
    end = date.max.toordinal()
    last = min(limits.get("le", end) + slack, limits.get("lt", end + 1) - 1 + 2 * slack, end)
    low, high = (10**8 + int(date.fromordinal(day).isoformat().replace("-", "")) for day in (first, last))
    options = []
    for prefix, least, most, free in digit_runs(low, high):
        digits = [*str(prefix)[1:], f"[{least}-{most}]", *["[0-9]"] * free]
        options.append("{}{}{}{}-{}{}-{}{}".format(*digits))
    return {"pattern": f"^(?:{'|'.join(options) or '[]'})"}


def _integer_keys(keys: JsonSchemaValue) -> JsonSchemaValue:
    low = max((keys.get("minimum", -(10**19)), 0), (keys.get("exclusiveMinimum", -(10**19)), 1))
    high = min((keys.get("maximum", 10**19), 0), (keys.get("exclusiveMaximum", 10**19), -1))
    written = write_number(Number(low, high, whole=True))
    return _matching(written.text.strip("/")) if written else {"enum": []}
