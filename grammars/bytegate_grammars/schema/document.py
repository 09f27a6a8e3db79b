"""A schema of any draft is read here into a graph of `Schema`s, in the words of draft 2020-12."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, printable
from bytegate_grammars.json_text import dump_json, pointer_to
from bytegate_grammars.schema.formats import PATTERNS, Format, local_format, standard_format
from bytegate_grammars.schema.intake import HOLDS_LIST, HOLDS_ONE, REFUSAL, References

Node = TypeVar("Node", bound=Hashable)

QUOTED_KEY = "x-quoted"  # On a date, time or number that must come from a source.
OWN_FORMAT = "x-bytegate-format"  # In the schema of a Python type: which of its formats stands for `format`.
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
LARGEST_COUNT = 2**53  # The validator takes no larger one, and no value is that long.

_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties")}
_PLAIN = {"type", "required", "enum", "const", "format", "nullable", "uniqueItems", *_NUMBERS, *_COUNTS}
_KEYWORDS = {*_PLAIN, *HOLDS_ONE, *HOLDS_LIST, *_REFERENCES, *_DEPENDENCIES}
_KEYWORDS |= {"properties", "patternProperties", "pattern"}
_ANNOTATIONS = {"title", "description", "default", "example", "examples", "deprecated", "readOnly"}
_ANNOTATIONS |= {"writeOnly", "id", "definitions", "contentEncoding", "contentMediaType", "contentSchema"}
_ANNOTATIONS |= {"$schema", "$id", "$defs", "$comment", "$vocabulary"}
_ANNOTATIONS |= {"$anchor", "$dynamicAnchor", "$recursiveAnchor"}
_RENAMED = dict.fromkeys(("dependencies", "dependentRequired"), "dependentSchemas")
_RENAMED |= dict.fromkeys(("$dynamicRef", "$recursiveRef"), "$ref")
_DIALECTAL = {"format", "items", "additionalItems", "exclusiveMinimum", "exclusiveMaximum", "nullable"}
_DIALECTAL |= {"unevaluatedProperties", "unevaluatedItems", *_RENAMED}


class Schema:
    """One subschema. `keywords` holds only those that restrict values, with `Schema`s as their children."""

    __slots__ = ("keywords", "pointer", "raw")

    def __init__(self, keywords: dict[str, Any], pointer: str = "", raw: Any = None) -> None:
        self.keywords = keywords
        self.pointer = pointer
        self.raw = raw  # As the user wrote it.

    def annotation(self, key: str, default: Any = None) -> Any:
        return self.raw.get(key, default) if isinstance(self.raw, dict) else default

    @property
    def is_quoted(self) -> bool:
        return self.annotation(QUOTED_KEY, False) is not False

    def children(self, under: set[str] = _KEYWORDS) -> Iterator["Schema"]:
        for keyword, value in self.keywords.items():
            if keyword not in under or keyword in _PLAIN:
                continue
            if isinstance(value, Schema):
                yield value
            elif isinstance(value, dict | list):
                yield from value.values() if isinstance(value, dict) else value

    def in_place(self) -> Iterator["Schema"]:
        """The subschemas that apply to the same value as this one."""
        return self.children(_IN_PLACE)

    def as_written(self, keyword: str) -> str:
        """The name that the user gave one of `keywords`."""
        written = (name for name in _DEPENDENCIES if name in (self.raw or ()))
        return next(written, keyword) if keyword == "dependentSchemas" else keyword


def reached(starts: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The nodes of a graph that can be reached from `starts`, nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        for each in onward(node):
            if each not in seen:
                seen.add(each)
                found.append(each)
    return found


def read(root: Any, pointer: str = "", formats: Sequence[Format] = ()) -> Schema:
    """The subschema at `pointer`. Raises `ConstraintError` with every problem in all that it reaches."""
    return _SchemaParser(root, formats).read(pointer)


def unknown_keywords(root: Any) -> Iterator[tuple[str, str, str]]:
    """Each key that is no keyword and no `x-` extension, after its pointer and before a hint."""
    from difflib import get_close_matches

    parser = _SchemaParser(root, ())
    with suppress(ConstraintError):
        parser.read("")
    known = {name.lower(): name for name in _KEYWORDS | _ANNOTATIONS}
    for pointer, schema in sorted(parser.schemas.items()):
        for key in filter(_is_unknown, schema.raw if isinstance(schema.raw, dict) else ()):
            close = get_close_matches(key.lower(), known, n=1, cutoff=0.75)
            yield pointer, key, f": did you mean {known[close[0]]!r}?" if close else ""


def _is_unknown(key: str) -> bool:
    return not (key in _KEYWORDS or key in _ANNOTATIONS or key.startswith("x-"))


class _Malformed(Exception):
    """Its arguments are what is wrong with a keyword, and the fix."""


class _SchemaParser:
    def __init__(self, root: Any, formats: Sequence[Format]) -> None:
        self.formats = formats
        self.references = References(root)
        self.schemas: dict[str, Schema] = {}  # By pointer.
        self.unread: list[tuple[Schema, str, int]] = []  # Each with its base URI and its depth.
        self.referrers: list[Schema] = []
        self.targets: set[str] = set()
        self.problems: list[Problem] = []
        self.pointer, self.base, self.depth = "", "", 0  # Of the schema that is being read.

    def read(self, pointer: str) -> Schema:
        start = self.references.follow(self.references.root, pointer) if pointer[:1] in "/" else None
        if start is None:
            raise ConstraintError(f"The schema has nothing at the JSON pointer {pointer!r}.")
        root = self.schema_at(*start)
        while self.unread:
            self.fill(*self.unread.pop())
        self.check_loops()
        if not (pointer or root.keywords or self.problems) and isinstance(root.raw, dict):
            self.check_is_schema(root.raw)
        if self.problems:
            raise ConstraintError(REFUSAL, sorted(self.problems))
        return root

    def report(self, pointer: str, keyword: str, message: str, fix: str) -> None:
        self.problems.append(Problem(printable(pointer), keyword, message, fix))

    def schema_at(self, raw: Any, pointer: str, base: str) -> Schema:
        """The one `Schema` for this part of the document. Its keywords are filled in later."""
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
        self.pointer, self.base, self.depth = schema.pointer, self.references.base_inside(raw, base), depth
        if "$ref" in raw and self.references.ref_hides_siblings:
            raw = {key: raw[key] for key in ("$ref", "nullable") if key in raw}
        for keyword, value in raw.items():
            try:
                if keyword in _PLAIN:
                    keywords[keyword] = _checked(keyword, value)
                elif keyword in _KEYWORDS:
                    keywords[keyword] = self.parse(keyword, value)
            except _Malformed as error:
                self.report(schema.pointer, keyword, *error.args)
        if not _DIALECTAL.isdisjoint(keywords):
            _modernise(schema)
        if self.formats and OWN_FORMAT in raw:
            keywords["format"] = self.formats[raw[OWN_FORMAT]]

    def parse(self, keyword: str, value: Any) -> Any:
        """The value of a keyword that holds patterns or subschemas."""
        pointer, base = f"{self.pointer}/{keyword}", self.base
        if keyword in _REFERENCES:
            return self.follow(keyword, value)
        if keyword == "pattern":
            return self.pattern(keyword, value)
        if keyword in HOLDS_LIST or (keyword == "items" and isinstance(value, list)):
            _expect(isinstance(value, list), value, "a list of schemas")
            _at_most(value, limits.BRANCHES)
            return [self.schema_at(item, f"{pointer}/{i}", base) for i, item in enumerate(value)]
        if keyword in HOLDS_ONE:
            return self.schema_at(value, pointer, base)
        if keyword in _DEPENDENCIES:
            _expect(isinstance(value, dict), value, "an object")
            value = {key: {"required": v} if isinstance(v, list) else v for key, v in value.items()}
        _expect(isinstance(value, dict), value, "an object of schemas")
        _at_most(value, limits.PROPERTIES)
        if keyword == "patternProperties":
            value = {self.pattern(keyword, pattern): raw for pattern, raw in value.items()}
        return {key: self.schema_at(raw, pointer + pointer_to(key), base) for key, raw in value.items()}

    def follow(self, keyword: str, reference: Any) -> Schema:
        _expect(isinstance(reference, str), reference, "a string")
        if self.depth > limits.REF_DEPTH:
            raise _Malformed(f"references lead over {limits.REF_DEPTH} levels deep", "flatten the schema")
        if (target := self.references.find(keyword, reference, self.base)) is None:
            message = f"{_show(reference)} names no one part of this schema, and nothing is fetched"
            raise _Malformed(message, 'put its target in $defs, and write {"$ref": "#/$defs/NAME"}')
        self.referrers.append(self.schemas[self.pointer])
        self.targets.add(target.pointer)
        if len(self.targets) == limits.DEFINITIONS + 1:
            raise _Malformed(f"over {limits.DEFINITIONS:,} definitions are in use", "use fewer")
        return self.schema_at(*target)

    def pattern(self, keyword: str, pattern: Any) -> str:
        from bytegate_grammars.regexes import from_schema, without_dialect

        _expect(isinstance(pattern, str), pattern, "a string")
        try:
            from_schema(pattern)
        except ConstraintError as error:
            for problem in error.problems:
                message = f"in {_show(without_dialect(pattern))}, {problem.message}"
                self.report(self.pointer, keyword, message, problem.fix)
        return str(pattern)

    def check_is_schema(self, raw: dict[str, Any]) -> None:
        """A sample value or a bare table of fields is, by the letter, a schema that allows anything."""
        unknown = [
            key
            for key, value in raw.items()
            if _is_unknown(key) or (key in ("title", "description", "format") and isinstance(value, dict))
        ]
        if unknown and not any(key.startswith("$") for key in raw):
            message = f"it constrains nothing, and {excerpt(unknown[0])} is not used as a keyword"
            fix = 'write {"type": "object", "properties": {...}}, or {} for any JSON'
            self.report("", "schema", message, fix)

    def check_loops(self) -> None:
        """A loop of references that never enters an object or array gives no value a meaning."""
        done: set[Schema] = set()
        for start in dict.fromkeys(self.referrers):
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


def _checked(keyword: str, value: Any) -> Any:
    """The value of a keyword that holds plain data."""
    if keyword == "type":
        names = value if isinstance(value, list) else [value]
        for name in names:
            if name not in TYPES:
                raise _Malformed(f"{_show(name)} is not a JSON type", f"use one of {', '.join(TYPES)}")
        return tuple(dict.fromkeys(names))
    if keyword == "required":
        if not isinstance(value, list) or not all(isinstance(key, str) for key in value):
            fix = "list the keys in the object's `required`"
            raise _Malformed(f"{_show(value)} is not a list of keys", fix)
        _at_most(value, limits.PROPERTIES)
        return tuple(dict.fromkeys(value))
    if keyword in _COUNTS:
        _expect(type(value) in (int, float) and value >= 0 and value % 1 == 0, value, "a whole number from 0")
        if keyword.startswith("min"):
            _expect(value <= limits.LENGTH, value, f"a number up to {limits.LENGTH:,}")
        return min(int(value), LARGEST_COUNT)
    if keyword == "enum":
        _expect(isinstance(value, list), value, "a list")
        _at_most(value, limits.OPTIONS)
        if len(value) > limits.BRANCHES:
            _at_most([option for option in value if isinstance(option, list | dict)], limits.BRANCHES)
    elif keyword == "uniqueItems":
        _expect(isinstance(value, bool), value, "true or false")
    elif keyword in _NUMBERS and not (keyword.startswith("exclusive") and isinstance(value, bool)):
        _expect(type(value) in (int, float) and abs(value) <= sys.float_info.max, value, "a finite number")
        _expect(keyword != "multipleOf" or value > 0, value, "a number above 0")
    return value


def _modernise(schema: Schema) -> None:
    """Rewrites what older drafts and OpenAPI say, so that there is one way to say each thing."""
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


def _expect(holds: bool, value: Any, wanted: str) -> None:
    if not holds:
        raise _Malformed(f"{_show(value)} is not {wanted}", f"write {wanted}")


def _at_most(value: Any, limit: int) -> None:
    if len(value) > limit:
        raise _Malformed(f"it has {len(value):,} entries, and the limit is {limit:,}", "use fewer")


def _show(value: Any) -> str:
    text = printable(dump_json(value))
    return text if len(text) <= 60 else text[:60] + "..."
