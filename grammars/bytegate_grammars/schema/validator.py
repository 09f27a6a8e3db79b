"""Values are validated here with jsonschema-rs, which knows nothing of how the grammar was made.

It is given the user's schema keyword for keyword, in one draft and with its references resolved, so that
it has nothing to fetch.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from bytegate_grammars.errors import GenerationError
from bytegate_grammars.escaping import pattern_for, printable, shortened
from bytegate_grammars.json_text import dump_json, members_of, pointer_to
from bytegate_grammars.schema.document import Schema
from bytegate_grammars.schema.domains import Term, Test, translated

Predicate = Callable[[Any], bool]

# Alone, these keywords would mean something else.
_NEED_SIBLINGS = {"additionalProperties", "items", "if", "contains"}
_NEED_SIBLINGS |= {"unevaluatedProperties", "unevaluatedItems"}


class Validator:
    """Builds a subschema's validator when it is first needed."""

    def __init__(self) -> None:
        self._checks: dict[Schema, Predicate] = {}

    def satisfies(self, term: Term, value: Any) -> bool:
        return all(
            self.satisfies(part.term, value) == part.holds
            if isinstance(part, Test)
            else self.accepts(part, value)
            for part in term
        )

    def accepts(self, schema: Schema, value: Any) -> bool:
        if schema not in self._checks:
            self._checks[schema] = _build(schema)
        return self._checks[schema](value)

    def explain(self, schema: Schema, value: Any) -> str:
        """Where an invalid value fails. The library's own reports take exponential time on nested unions."""
        place = ""
        while part := next((part for part in _parts(schema, value) if not self.accepts(*part[1:])), None):
            place, schema, value = place + part[0], part[1], part[2]
        separable = [key for key in schema.keywords if key not in _NEED_SIBLINGS]
        failing = (key for key in separable if not _build(Schema({key: schema.keywords[key]}))(value))
        keyword = next(failing, None) or " or ".join(key for key in schema.keywords if key in _NEED_SIBLINGS)
        keyword = "false" if schema.raw is False else keyword
        shown = shortened(dump_json(value), 83)
        return printable(f"{shown} at {place or 'the root'} fails {keyword} at #{schema.pointer}")


def _parts(schema: Schema, value: Any) -> Iterator[tuple[str, Schema, Any]]:
    """The subschemas that must plainly hold, each between a pointer into `value` and what stands there."""
    for part in schema.children({"allOf", "$ref"}):
        yield "", part, value
    keywords = schema.keywords
    if isinstance(value, dict):
        listed = keywords.get("properties", {})
        other = None if "patternProperties" in keywords else keywords.get("additionalProperties")
    else:
        listed, other = dict(enumerate(keywords.get("prefixItems", ()))), keywords.get("items")
    for step, item in members_of(value):
        if inner := listed.get(step, other):
            yield pointer_to(step), inner, item


def _build(root: Schema) -> Predicate:
    export = _Export({})
    check = export.compile(root)
    if not export.odd_patterns:
        return check

    # The library cannot call us for a key's pattern. So it is given the value's keys that the pattern finds.
    @lru_cache(8)
    def check_for(*found: frozenset[str]) -> Predicate:
        return _Export(dict(zip(export.odd_patterns, found, strict=True))).compile(root)

    def check_with_keys(value: Any) -> bool:
        keys = set(_keys(value))
        found = (frozenset(filter(translated(pattern).matches, keys)) for pattern in export.odd_patterns)
        return check_for(*found)(value)

    return check_with_keys


def _keys(value: Any) -> Iterator[str]:
    values = [value]
    for each in values:
        yield from each if isinstance(each, dict) else ()
        values += [item for _, item in members_of(each)]


class _Export:
    """Writes `Schema`s as a document for the library."""

    def __init__(self, found_keys: Mapping[str, frozenset[str]]) -> None:
        self.found_keys = found_keys
        self.odd_patterns: dict[str, None] = {}  # Of keys. The library would refuse or misread them.
        self.targets: list[Schema] = []
        self.formats: dict[str, Callable[..., bool]] = {}
        self._numbers: dict[Schema, int] = {}

    def compile(self, root: Schema) -> Predicate:
        import jsonschema_rs

        document = self.inline(root)
        if self.targets:
            # Each target may add more.
            document["$defs"] = {str(i): self.inline(target) for i, target in enumerate(self.targets)}
        try:
            return jsonschema_rs.Draft202012Validator(
                document,
                formats=self.formats,
                validate_formats=True,
                offline=True,
                pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine", size_limit=2**28),
            ).is_valid
        except ValueError as error:
            raise GenerationError(f"The output cannot be validated: {str(error)[:300]}") from None

    def inline(self, schema: Schema) -> dict[str, Any]:
        plain: dict[str, Any] = {}
        also: list[Any] = []
        for keyword, value in schema.keywords.items():
            if keyword == "$ref":
                if value not in self._numbers:
                    self._numbers[value] = len(self.targets)
                    self.targets.append(value)
                plain[keyword] = f"#/$defs/{self._numbers[value]}"
            elif keyword in ("enum", "anyOf", "oneOf", "type") and not value:
                also.append(False)
            elif keyword == "pattern":
                # Posing as a format gives it the meaning that it has in the grammar, and a time limit.
                also.append(self._format(translated(value).matches))
            elif keyword == "format":
                also.append(self._format(value.allows))
            elif keyword == "patternProperties":
                # Two may translate alike, so each gets its own number of empty groups.
                patterns = [self._key_pattern(pattern) + "(?:)" * i for i, pattern in enumerate(value)]
                plain[keyword] = dict(zip(patterns, map(self.inline, value.values()), strict=True))
            elif keyword in ("properties", "dependentSchemas"):
                plain[keyword] = {key: self.inline(child) for key, child in value.items()}
            elif keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
                plain[keyword] = [*map(self.inline, value)] or [True]
            else:
                plain[keyword] = self.inline(value) if isinstance(value, Schema) else value
        if also:
            plain["allOf"] = plain.get("allOf", []) + also
        return plain

    def _format(self, allows: Callable[..., bool]) -> dict[str, str]:
        self.formats[name := f"own {len(self.formats)}"] = allows
        return {"format": name}

    def _key_pattern(self, pattern: str) -> str:
        if (meaning := translated(pattern)).suits_any_library:
            return meaning.engine
        self.odd_patterns[pattern] = None
        keys = self.found_keys.get(pattern)
        return f"^(?:{'|'.join(map(pattern_for, keys))})$" if keys else r"[^\s\S]"
