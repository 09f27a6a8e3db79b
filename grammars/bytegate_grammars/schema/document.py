"""Reading a schema of any draft into a graph of `Schema`s in the words of draft 2020-12."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, printable
from bytegate_grammars.json_text import pointer_to
from bytegate_grammars.schema.formats import PATTERNS, Format, local_format, standard_format
from bytegate_grammars.schema.intake import REFUSAL
from bytegate_grammars.schema.references import Place, References

QUOTED_KEY = "x-quoted"  # On a date, time or number that must come from a source.
OWN_FORMAT = "x-bytegate-format"  # In the schema of a Python type: which of its formats stands for `format`.
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}


class Schema:
    """One subschema. `keywords` holds only those that restrict values, with `Schema`s as their children."""

    __slots__ = ("keywords", "pointer", "raw")

    def __init__(self, keywords: dict[str, Any], pointer: str = "", raw: Any = None) -> None:
        self.keywords = keywords
        self.pointer = pointer
        self.raw = raw

    @property
    def is_quoted(self) -> bool:
        return isinstance(self.raw, dict) and self.raw.get(QUOTED_KEY, False) is not False

    def children(self) -> Iterator["Schema"]:
        for value in self.keywords.values():
            values = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            )
            yield from (each for each in values if isinstance(each, Schema))

    def as_written(self, keyword: str) -> str:
        """The name that the user gave one of `keywords`."""
        written = (old for old, new in _RENAMED.items() if new == keyword and old in (self.raw or ()))
        return next(written, keyword) if keyword == "dependentSchemas" else keyword

    def in_place(self) -> Iterator["Schema"]:
        """The subschemas that apply to the same value as this one."""
        for keyword, value in self.keywords.items():
            if keyword in _IN_PLACE:
                yield from (
                    [value]
                    if isinstance(value, Schema)
                    else value.values()
                    if isinstance(value, dict)
                    else value
                )


class _Malformed(Exception):
    """What is wrong with a keyword, and the fix."""


def read(root: Any, pointer: str = "", formats: Sequence[Format] = ()) -> Schema:
    """The subschema at `pointer`. Raises `ConstraintError` with every problem in all that it reaches."""
    return _SchemaParser(root, formats).read(pointer)


def unknown_keywords(root: Any) -> list[tuple[str, str, str]]:
    """Each key that is no keyword and no `x-` extension, after its pointer and before a hint."""
    parser = _SchemaParser(root, ())
    with suppress(ConstraintError):
        parser.read("")
    known = {name.lower(): name for name in (*_PARSERS, *_ANNOTATIONS, *_DOLLARS)}
    return [
        (pointer, key, "".join(f": did you mean {known[name]!r}?" for name in close))
        for pointer, schema in sorted(parser.schemas.items())
        for key in (schema.raw if isinstance(schema.raw, dict) else ())
        if not (key.startswith("x-") or key == known.get(key.lower()))
        for close in [get_close_matches(key.lower(), known, 1, 0.75)]
    ]


class _SchemaParser:
    def __init__(self, root: Any, formats: Sequence[Format]) -> None:
        self.formats = formats
        self.references = References(root)
        self.schemas: dict[str, Schema] = {}
        self.unread: list[tuple[Schema, str, int]] = []
        self.referrers: list[Schema] = []
        self.targets: set[str] = set()
        self.problems: list[Problem] = []
        self.base = ""  # These two belong to the schema being read.
        self.depth = 0

    def read(self, pointer: str) -> Schema:
        start = self.references.follow(self.references.root, pointer) if pointer[:1] in "/" else None
        if start is None:
            raise ConstraintError(f"The schema has nothing at the JSON pointer {pointer!r}.")
        root = self.schema_at(*start)
        while self.unread:
            self.fill(*self.unread.pop())
        self.check_references()
        if not pointer and not root.keywords:
            self.check_is_schema(root.raw)
        if self.problems:
            raise ConstraintError(REFUSAL, sorted(self.problems))
        return root

    def report(self, pointer: str, keyword: str, message: str, fix: str) -> None:
        self.problems.append(Problem(printable(pointer), keyword, message, fix))

    def schema_at(self, raw: Any, pointer: str, base: str) -> Schema:
        if (schema := self.schemas.get(pointer)) is None:
            schema = self.schemas[pointer] = Schema({}, pointer, raw)
            self.unread.append((schema, base, self.depth + 1))
        return schema

    def fill(self, schema: Schema, base: str, depth: int) -> None:
        raw, keywords = schema.raw, schema.keywords
        if not isinstance(raw, dict):
            if raw is False:
                keywords["enum"] = []
            elif raw is not True:
                self.report(schema.pointer, "schema", f"{_show(raw)} is not a schema", "write an object")
            return
        self.base, self.depth = self.references.base_inside(raw, base), depth
        if "$ref" in raw and self.references.ref_hides_siblings:
            raw = {key: raw[key] for key in ("$ref", "nullable") if key in raw}
        for keyword, value in raw.items():
            if parser := _PARSERS.get(keyword):
                try:
                    keywords[keyword] = parser(self, value, schema.pointer, keyword)
                except _Malformed as error:
                    self.report(schema.pointer, keyword, *error.args)
        if not _DIALECTAL.isdisjoint(keywords):
            _modernise(schema)
        if self.formats and OWN_FORMAT in raw:
            keywords["format"] = self.formats[raw[OWN_FORMAT]]
        if not _REFERENCES.isdisjoint(raw):
            self.referrers.append(schema)

    def check_is_schema(self, raw: Any) -> None:
        """A sample value or a bare table of fields is, by the letter, a schema that allows anything."""
        if not isinstance(raw, dict) or self.problems or any(key.startswith("$") for key in raw):
            return
        unknown = [
            key
            for key, value in raw.items()
            if not (key in _PARSERS or key in _ANNOTATIONS or key.startswith("x-"))
            or (key in ("title", "description", "format") and isinstance(value, dict))
        ]
        if unknown:
            message = f"it constrains nothing, and {excerpt(unknown[0])} is not used as a keyword"
            self.report(
                "", "schema", message, 'write {"type": "object", "properties": {...}}, or {} for any JSON'
            )

    def check_references(self) -> None:
        """A loop of references that never enters an object or array gives no value a meaning."""
        done: set[Schema] = set()
        for start in self.referrers:
            path = {start: start.in_place()}
            while path:
                schema = next(reversed(path))
                child = next(path[schema], None)
                if child is None:
                    done.add(path.popitem()[0])
                elif child in path:
                    fix = "put the recursion inside properties or items"
                    self.report(schema.pointer, "$ref", "it leads back to itself for the same value", fix)
                elif child not in done:
                    path[child] = child.in_place()

    def child(self, value: Any, pointer: str, keyword: str) -> Schema:
        return self.schema_at(value, f"{pointer}/{keyword}", self.base)

    def children(self, value: Any, pointer: str, keyword: str) -> list[Schema]:
        _expect(isinstance(value, list), value, "a list of schemas")
        _at_most(value, limits.BRANCHES)
        return [self.schema_at(item, f"{pointer}/{keyword}/{i}", self.base) for i, item in enumerate(value)]

    def items(self, value: Any, pointer: str, keyword: str) -> Schema | list[Schema]:
        return (self.children if isinstance(value, list) else self.child)(value, pointer, keyword)

    def named(self, value: Any, pointer: str, keyword: str) -> dict[str, Schema]:
        _expect(isinstance(value, dict), value, "an object of schemas")
        _at_most(value, limits.PROPERTIES)
        return {
            key: self.schema_at(raw, f"{pointer}/{keyword}{pointer_to(key)}", self.base)
            for key, raw in value.items()
        }

    def patterned(self, value: Any, pointer: str, keyword: str) -> dict[str, Schema]:
        schemas = self.named(value, pointer, keyword)
        for pattern in schemas:
            self.pattern(pattern, pointer, keyword)
        return schemas

    def dependencies(self, value: Any, pointer: str, keyword: str) -> dict[str, Schema]:
        _expect(isinstance(value, dict), value, "an object")
        schemas = {key: {"required": need} if isinstance(need, list) else need for key, need in value.items()}
        return self.named(schemas, pointer, keyword)

    def reference(self, value: Any, pointer: str, keyword: str) -> Schema:
        _expect(isinstance(value, str), value, "a string")
        if self.depth > limits.REF_DEPTH:
            raise _Malformed(f"references lead over {limits.REF_DEPTH} levels deep", "flatten the schema")
        place: Place | None
        if keyword == "$ref":
            place = self.references.find(value, self.base)
        else:
            place = self.references.find_dynamic(keyword, value, self.base)
        if place is None:
            message = f"{_show(value)} names no one part of this schema, and nothing is fetched"
            raise _Malformed(message, 'put its target in $defs, and write {"$ref": "#/$defs/NAME"}')
        self.targets.add(place.pointer)
        if len(self.targets) == limits.DEFINITIONS + 1:
            raise _Malformed(f"over {limits.DEFINITIONS:,} definitions are in use", "use fewer")
        return self.schema_at(*place)

    def pattern(self, value: Any, pointer: str, keyword: str) -> Any:
        from bytegate_grammars.regexes import from_schema, without_dialect

        _expect(isinstance(value, str), value, "a string")
        try:
            from_schema(value)
        except ConstraintError as error:
            for problem in error.problems:
                self.report(
                    pointer, keyword, f"in {_show(without_dialect(value))}, {problem.message}", problem.fix
                )
        return value

    def types(self, value: Any, pointer: str, keyword: str) -> Any:
        names = value if isinstance(value, list) else [value]
        for name in names:
            if name not in TYPES:
                raise _Malformed(f"{_show(name)} is not a JSON type", f"use one of {', '.join(TYPES)}")
        return tuple(dict.fromkeys(names))

    def required(self, value: Any, pointer: str, keyword: str) -> Any:
        if not isinstance(value, list) or not all(isinstance(key, str) for key in value):
            raise _Malformed(
                f"{_show(value)} is not a list of keys", "list the keys in the object's `required`"
            )
        _at_most(value, limits.PROPERTIES)
        return tuple(dict.fromkeys(value))

    def options(self, value: Any, pointer: str, keyword: str) -> Any:
        _expect(isinstance(value, list), value, "a list")
        _at_most(value, limits.OPTIONS)
        if len(value) > limits.BRANCHES:
            _at_most([option for option in value if isinstance(option, list | dict)], limits.BRANCHES)
        return value

    def number(self, value: Any, pointer: str, keyword: str) -> Any:
        if not (isinstance(value, bool) and keyword.startswith("exclusive")):
            _expect(
                type(value) in (int, float) and abs(value) <= sys.float_info.max, value, "a finite number"
            )
            _expect(keyword != "multipleOf" or value > 0, value, "a number above 0")
        return value

    def count(self, value: Any, pointer: str, keyword: str) -> int:
        _expect(type(value) in (int, float) and value >= 0 and value % 1 == 0, value, "a whole number from 0")
        _expect(
            keyword.startswith("max") or value <= limits.LENGTH, value, f"a number up to {limits.LENGTH:,}"
        )
        return int(value)

    def flag(self, value: Any, pointer: str, keyword: str) -> Any:
        _expect(isinstance(value, bool), value, "true or false")
        return value

    def anything(self, value: Any, pointer: str, keyword: str) -> Any:
        return value


_PARSERS: dict[str, Callable[[_SchemaParser, Any, str, str], Any]] = {
    keyword: parser
    for parser, keywords in {
        _SchemaParser.child: "additionalProperties propertyNames unevaluatedProperties additionalItems "
        "contains unevaluatedItems not if then else",
        _SchemaParser.children: "allOf anyOf oneOf prefixItems",
        _SchemaParser.items: "items",
        _SchemaParser.named: "properties",
        _SchemaParser.patterned: "patternProperties",
        _SchemaParser.dependencies: "dependencies dependentRequired dependentSchemas",
        _SchemaParser.reference: "$ref $dynamicRef $recursiveRef",
        _SchemaParser.pattern: "pattern",
        _SchemaParser.types: "type",
        _SchemaParser.required: "required",
        _SchemaParser.options: "enum",
        _SchemaParser.number: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        _SchemaParser.count: "minLength maxLength minItems maxItems minContains maxContains "
        "minProperties maxProperties",
        _SchemaParser.flag: "uniqueItems",
        _SchemaParser.anything: "const format nullable",
    }.items()
    for keyword in keywords.split()
}
_ANNOTATIONS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("id", "definitions", "contentEncoding", "contentMediaType", "contentSchema"),
}
_DOLLARS = (
    "$schema",
    "$id",
    "$defs",
    "$comment",
    "$vocabulary",
    "$anchor",
    "$dynamicAnchor",
    "$recursiveAnchor",
)
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_DIALECTAL = {
    *("format", "items", "additionalItems", "exclusiveMinimum", "exclusiveMaximum", "nullable"),
    *("dependencies", "dependentRequired", "$dynamicRef", "$recursiveRef"),
    *("unevaluatedProperties", "unevaluatedItems"),
}


def _modernise(schema: Schema) -> None:
    """Leaves one way to say each thing."""
    keywords = schema.keywords
    if (name := str(keywords.pop("format", ""))) in PATTERNS:
        keywords["format"] = local_format(name) if schema.is_quoted else standard_format(name)
    additional = keywords.pop("additionalItems", None)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if additional:
            keywords["items"] = additional
    for exclusive, inclusive in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and inclusive in keywords:
            keywords[exclusive] = keywords.pop(inclusive)
    for old, new in _RENAMED.items():
        if old in keywords and new in keywords:
            keywords.setdefault("allOf", []).append(Schema({new: keywords.pop(old)}, schema.pointer))
        elif old in keywords:
            keywords[new] = keywords.pop(old)
    if _IN_PLACE.isdisjoint(keywords) and "contains" not in keywords:
        for old, new in ("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items"):
            if old in keywords:
                keywords.setdefault(new, keywords.pop(old))
    if keywords.pop("nullable", None) is True:
        if "type" in keywords:
            keywords["type"] = tuple(dict.fromkeys([*keywords["type"], "null"]))
        else:
            schema.keywords = {"anyOf": [Schema(keywords, schema.pointer), Schema({"type": ("null",)})]}


_RENAMED = {
    "dependencies": "dependentSchemas",
    "dependentRequired": "dependentSchemas",
    "$dynamicRef": "$ref",
    "$recursiveRef": "$ref",
}


def _expect(holds: bool, value: Any, wanted: str) -> None:
    if not holds:
        raise _Malformed(f"{_show(value)} is not {wanted}", f"write {wanted}")


def _at_most(value: Any, limit: int) -> None:
    if len(value) > limit:
        raise _Malformed(f"it has {len(value):,} entries, and the limit is {limit:,}", "use fewer")


def _show(value: Any) -> str:
    text = printable(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= 60 else text[:60] + "..."
