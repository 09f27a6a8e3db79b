"""Pydantic's JSON Schema for a type is changed here to allow what Pydantic itself does, and nothing else."""

import json
import re
from collections.abc import Hashable, Iterable
from enum import Flag
from typing import Any, cast

from pydantic import ByteSize, EmailStr, ImportString, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema as core

from bytegate_grammars import limits
from bytegate_grammars.schema.document import OWN_FORMAT
from bytegate_grammars.schema.formats import LAX_INTEGER, SCALED_INTEGER, Format
from bytegate_grammars.types import formats

_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_MAPPINGS = ("dict", "frozendict", "ordered-dict", "counter")
_IMPORTING = cast(Any, TypeAdapter(ImportString).core_schema)["function"]["function"]
_UNHASHABLE = ("list", "set", "dict", "typed-dict", "deque")

# The keys and indexes that lead to a field, its schema, and whether it is required.
_Placed = tuple[list[str | int], JsonSchemaValue, bool]


def _matching(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


class WritableSchema(GenerateJsonSchema):
    """Raises `TypeError` for a type that Pydantic would refuse whatever was written."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def __init__(self, own_formats: list[Format], members: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.formats, self.members = own_formats, members  # It fills these in for the caller.
        self.names: dict[int, str] = {}  # The standard format that one of our own stands for.
        self.configs: list[core.CoreConfig] = [{}]  # Of the classes around the schema that is being written.

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value  # Sorting would reorder the keys of a constant.

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        result = super().generate(schema, mode)
        for part in result, *result.get("anyOf", ()):
            # A model ends a bare number with a full stop, which would make 1945 into 1945.0.
            if OWN_FORMAT in part and self.formats[part[OWN_FORMAT]] is LAX_INTEGER:
                part |= self._marked(SCALED_INTEGER)
        return result

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        function = schema.get("function", {}).get("function") if "function" in schema["type"] else None
        if function is _IMPORTING:
            raise TypeError("an ImportString would let the model run any module; use a Literal of names")
        if (owner := getattr(function, "__self__", None)) is ByteSize:
            count = {"type": "integer", "minimum": 0, "description": "bytes"}
            return {"anyOf": [self._string(formats.named("bytesize", False)), count]}
        self.configs.append(schema.get("config", self.configs[-1]))
        try:
            result = super().generate_inner(schema)
            if schema["type"] in ("model-fields", "typed-dict", "dataclass-args"):
                result = self._follow_paths(schema["fields"], result)
                if not schema["fields"]:
                    # A schema without properties is open, and would take the place of any other in a union.
                    self.resolve_ref_schema(result).setdefault("additionalProperties", False)
        finally:
            self.configs.pop()
        if schema["type"] in ("set", "frozenset"):
            _restrict_items(schema.get("items_schema", {"type": "any"}), self.resolve_ref_schema(result))
        elif schema["type"] in _MAPPINGS:
            self._restrict_keys(schema, result)
        elif schema["type"] == "enum" and issubclass(schema["cls"], Flag):
            _describe_flags(schema["members"], self.resolve_ref_schema(result))
        self._settle_format(schema, result, is_email=owner is EmailStr)
        _settle_bounds(result)
        return result

    def _settle_format(self, schema: Any, result: JsonSchemaValue, is_email: bool) -> None:
        """Marks `result` with a format of our own, unless its `format` is the user's."""
        standard, name = self.names.get(result.get(OWN_FORMAT, -1)), result.get("format")
        if standard and name is not None and not str(name).startswith(standard):
            del result[OWN_FORMAT]
        # On a plain str, a format is the user's own, with the meaning that JSON Schema gives it.
        elif OWN_FORMAT not in result and isinstance(name, str) and schema["type"] != "str":
            is_text = schema.get("schema", {}).get("type") == "str"
            result |= self._marked(formats.named(name, is_text) if name != "email" or is_email else None)

    def _marked(self, own: Format | None) -> JsonSchemaValue:
        if own and own not in self.formats:
            self.formats.append(own)
        return {OWN_FORMAT: self.formats.index(own)} if own else {}

    def _string(self, own: Format | None) -> JsonSchemaValue:
        return {"type": "string"} | self._marked(own)

    def _bare(self, schema: Any) -> Any:
        """Enough of a core schema to validate with."""
        kept = {key: schema[key] for key in schema.keys() - {"ref", "metadata", "serialization"}}
        return {"strict": self.configs[-1].get("strict", False)} | kept

    def _formatted(self, schema: Any) -> JsonSchemaValue:
        standard = getattr(super(), schema["type"].replace("-", "_") + "_schema")(schema).get("format")
        is_named = standard and schema.get("tz_constraint") != "naive"
        own = formats.BY_TYPE[schema["type"]](self._bare(schema))
        result = self._string(own)
        self.names[result[OWN_FORMAT]] = standard
        return result | ({"format": standard} if is_named else {})

    date_schema = datetime_schema = time_schema = timedelta_schema = uuid_schema = _formatted
    complex_schema = fraction_schema = url_schema = multi_host_url_schema = _formatted

    def int_schema(self, schema: core.IntSchema) -> JsonSchemaValue:
        is_strict = self._bare(schema)["strict"]
        return super().int_schema(schema) | self._marked(None if is_strict else LAX_INTEGER)

    def str_schema(self, schema: core.StringSchema) -> JsonSchemaValue:
        result = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            flags = "".join(letter for letter in "aimsx" if pattern.flags & re.RegexFlag[letter.upper()])
            result["pattern"] = "(?#python)" + (f"(?{flags})" if flags else "") + pattern.pattern
        elif pattern is not None:
            engine = schema.get("regex_engine") or self.configs[-1].get("regex_engine")
            result["pattern"] = ("(?#python)" if engine == "python-re" else "(?#rust)") + pattern
        if schema.get("ascii_only"):
            result["allOf"] = [_matching(r"[\x00-\x7f]*")]
        return result

    def function_plain_schema(self, schema: core.PlainValidatorFunctionSchema) -> JsonSchemaValue:
        check: Any = schema["function"]["function"]
        if (getattr(check, "__module__", None) or "").startswith("pydantic.v1."):
            raise TypeError(
                f"{getattr(check, '__self__', check).__name__} is from pydantic.v1. Port it to Pydantic 2, "
                "or pass the model's schema() and give the value to its parse_obj()"
            )
        return super().function_plain_schema(schema)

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
            result = super().bytes_schema(schema) | {"format": "binary"}
            if "minLength" in result:
                result["minLength"] = (schema["min_length"] + 3) // 4
            is_counted = "maxLength" in result or schema.get("min_length", 0) > 1
            return result | self._marked(formats.of_bytes(self._bare(schema)) if is_counted else None)
        if encoding == "base64":
            return self._string(formats.named("base64url", False)) | {"format": "base64url"}
        count = f"{schema.get('min_length', 0)},{schema.get('max_length', '')}"
        return _matching(f"(?:[0-9a-fA-F]{{2}}){{{count}}}")

    def json_schema(self, schema: core.JsonSchema) -> JsonSchemaValue:
        result = super().json_schema(schema)
        try:
            pattern = formats.json_pattern(result["contentSchema"], self.resolve_ref_schema, self.formats)
        except RuntimeError:  # It refers to a type that is still being written.
            raise TypeError("a type cannot recur inside Json[...]; declare it without Json") from None
        return result | _matching(pattern) | {"description": "JSON text"}

    def literal_schema(self, schema: core.LiteralSchema) -> JsonSchemaValue:
        self._note_options(schema["expected"])
        return super().literal_schema(schema)

    def enum_schema(self, schema: core.EnumSchema) -> JsonSchemaValue:
        self._note_options(schema["members"])
        result, members = super().enum_schema(schema), schema["members"]
        if issubclass(schema["cls"], Flag):
            return _flags(result, members)
        # A number says nothing without its name.
        names = ["" if isinstance(each.value, str) else each.name for each in members]
        notes = [vars(each).get("__doc__") or name for each, name in zip(members, names, strict=True)]
        return result | ({"x-enum-descriptions": notes} if any(notes) else {})

    def _note_options(self, options: Iterable[Any]) -> None:
        for option in options:
            value = getattr(option, "value", option)
            if not isinstance(value, str | int | float | list | dict | None):
                raise TypeError(
                    f"Pydantic cannot read the option {value!r} from JSON; use a string or a number"
                )
            self.members.setdefault(json.dumps(value, ensure_ascii=False, default=str), option)

    def is_subclass_schema(self, schema: core.IsSubclassSchema) -> JsonSchemaValue:
        name = schema["cls"].__name__
        raise TypeError(f"JSON cannot hold the class in type[{name}]; use a Literal of names")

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

    def tagged_union_schema(self, schema: core.TaggedUnionSchema) -> JsonSchemaValue:
        """Pydantic needs the tag to choose a model, even if the model gives it a default."""
        result = super().tagged_union_schema(schema)
        if tag := result.get("discriminator", {}).get("propertyName"):
            result["required"] = [tag]
        return result

    def decimal_schema(self, schema: core.DecimalSchema) -> JsonSchemaValue:
        options = super().decimal_schema(schema).get("anyOf", [{"type": "number"}])
        number: JsonSchemaValue = next(option for option in options if option["type"] == "number")
        bounds, places = dict(number), schema.get("decimal_places")
        if (digits := schema.get("max_digits")) is not None:
            end = 10 ** (digits - (places or 0))
            bounds["exclusiveMaximum"] = min(number.get("exclusiveMaximum", end), end)
            bounds["exclusiveMinimum"] = max(number.get("exclusiveMinimum", -end), -end)
        if not (own := formats.of_decimal(self._bare(schema), bounds)):
            return bounds
        return {"anyOf": [number | self._marked(own), self._string(own)]}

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
            # A Decimal's string says all that its number does.
            options = [
                each for each in schema["anyOf"] if each.get("type") != "number" or OWN_FORMAT not in each
            ]
            return {"anyOf": [*map(self._as_key, options)]}
        if kind in ("array", "object"):
            raise TypeError(f"an {kind} cannot be a key in JSON, whose keys are strings; use a list of pairs")
        if kind == "boolean":
            return {"enum": ["true", "false"]}
        if kind in ("integer", "number"):
            listed = schema.get("enum")
            return {"enum": [*map(str, listed)]} if listed else self._string(formats.of_number_key(schema))
        return schema


def _settle_bounds(result: JsonSchemaValue) -> None:
    """On a union, or after a validator, Pydantic leaves a bound under its Python name."""
    for name, keyword in (*_BOUNDS.items(), ("multiple_of", "multipleOf")):
        if type(result.get(name)) in (int, float):
            result[keyword] = result.pop(name)
    for keyword in result.keys() & {*_BOUNDS.values(), "default", "examples"}:
        try:
            json.dumps(result[keyword], allow_nan=False, default=str)
        except ValueError:  # Infinity is no bound, and JSON cannot hold it.
            del result[keyword]


def _describe_flags(members: list[Any], result: JsonSchemaValue) -> None:
    note = "the sum of any of " + ", ".join(f"{each.value} for {each.name}" for each in members)
    if not result.setdefault("description", note).endswith(note):
        result["description"] += f" ({note})"


def _flags(result: JsonSchemaValue, members: list[Any]) -> JsonSchemaValue:
    """Any sum of `members`. If there are too many to list, any number up to the largest."""
    sums = {0}
    for member in members:
        totals = sums if len(sums) <= limits.OPTIONS // 2 else {max(sums)}
        sums |= {total | member.value for total in totals}
    result = {key: value for key, value in result.items() if key not in ("enum", "const")}
    is_range = len(sums) == max(sums) + 1 or len(sums) > limits.OPTIONS // 2
    values = {"minimum": 0, "maximum": max(sums)} if is_range else {"enum": sorted(sums)}
    return result | values | {"type": "integer"}


def _restrict_items(items: Any, result: JsonSchemaValue) -> None:
    if items["type"] == "any":
        result["items"] = {"type": ["string", "number", "boolean", "null"]}
    elif items["type"] in _UNHASHABLE or not issubclass(items.get("cls", str), Hashable):
        raise TypeError("the items of a set must be hashable; use a list, tuples or a frozen model")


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
