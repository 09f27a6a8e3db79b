"""The grammar of arguments that are written field by field, as in `<parameter=city>Paris</parameter>`."""

import re
from typing import Any

from bytegate_grammars.constraint import Deferred
from bytegate_grammars.quoting import literal
from bytegate_grammars.regexes import from_ecma
from bytegate_grammars.schema import json_schema
from bytegate_grammars.toolcalls.rules import ANY, MOST_ENTRIES, Rules
from bytegate_grammars.toolcalls.shapes import (
    ANYTHING,
    NUMBER_KEYWORDS,
    Keywords,
    Shape,
    Value,
    other_keys,
    parameters_of,
    properties,
)
from bytegate_grammars.toolcalls.syntax import Fields
from bytegate_grammars.toolcalls.tools import Tool
from bytegate_grammars.toolcalls.values import KEY, WORD_TYPES, dumps

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# These keep a model on the right track. The value's own check has the last word.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P[0-9YMWDTHS]+",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
    "ipv4": r"[0-9]{1,3}(\.[0-9]{1,3}){3}",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:[!-~]*",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ESCAPE = r"""\\([\\'"nrt]|x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3})"""
_LONGEST = 10_000  # Longer bounds wear the lexer out.


class FieldsGrammar:
    """For one tool. `deferred` says what its rules leave unchecked: by key, and under None for the whole."""

    def __init__(self, tool: Tool, syntax: Fields, rules: Rules) -> None:
        self._root, self._syntax, self._notation, self._rules = tool.schema, syntax, syntax.notation, rules
        self._seen: dict[str, str] = {}
        self._unsaid: list[Deferred] = []
        parameters = parameters_of(tool)
        self.deferred: dict[str | None, list[Deferred]] = {}
        entries = {}
        for key, value in parameters.values.items():
            if value.shapes:
                entries[key] = self._field(key, value)
                self.deferred[key], self._unsaid, self._seen = self._unsaid, [], {}
        extra = None
        if parameters.extra and parameters.extra.shapes:
            extra = f"{self._other_key(parameters.values)} {self._field('', parameters.extra)}"
        joints = [rules.text(joint) for joint in (syntax.empty, syntax.first, syntax.next, syntax.last)]
        self.expression = self._entries(entries, parameters.required, extra, joints, "")
        self.deferred[None] = [*parameters.unsaid, *self._unsaid]

    def _field(self, key: str, value: Value) -> str:
        syntax, rules = self._syntax, self._rules
        self._unsaid += value.unsaid
        if not syntax.after:
            return f"{rules.text(key + syntax.before)} {self._written(value, value.shapes)}"
        ways = []
        for shape in value.shapes:
            if shape.type in WORD_TYPES:  # One lexeme with its end, or a string that begins alike would win.
                ends = [rules.text(word + syntax.after) for word in self._words(shape)]
                ways.append(f"{rules.text(key + syntax.before)} {rules.either(ends)}")
            elif shape.type == "string":
                body = self._characters(value, shape)
                if shape.options is None and body != ANY and value.types - {"string", *WORD_TYPES}:
                    body = self._loosened(value, "type", ANY)
                ways.append(f"{rules.text(key + syntax.before_text)} {rules.through(body, syntax.after)}")
        if others := [shape for shape in value.shapes if shape.type not in ("string", *WORD_TYPES)]:
            ways.append(
                f"{rules.text(key + syntax.before)} {self._written(value, others)} {rules.text(syntax.after)}"
            )
        return rules.either(ways)

    def _written(self, value: Value, shapes: list[Shape]) -> str:
        """These shapes of a value, in the notation."""
        if self._notation.is_json and any(shape.type in ("string", "array", "object") for shape in shapes):
            self._unsaid += [check for each in value.constraints for check in each.deferred]
            words = [
                literal(word) for shape in shapes if shape.type in WORD_TYPES for word in self._words(shape)
            ]
            return self._rules.either([*map(self._rules.nested, value.constraints), *words])
        return self._rules.either([self._shape(value, shape) for shape in shapes])

    def _at(self, pointer: str) -> str | None:
        """A value inside another, or None if there can be none."""
        if pointer not in self._seen:
            value = Value(self._root, (pointer,))
            if not value.shapes:
                return None
            self._unsaid += value.unsaid
            self._seen[pointer] = self._rules.reserve()
            self._rules.define(self._seen[pointer], self._written(value, value.shapes))
        return self._seen[pointer]

    def _shape(self, value: Value, shape: Shape) -> str:
        if shape.type in WORD_TYPES:
            return " | ".join(map(literal, self._words(shape)))
        if shape.options is not None:
            self._check_options(value, shape)
            return " | ".join(self._rules.text(self._spelled(option)) for option in shape.options)
        if shape.type == "string":
            return self._string(self._characters(value, shape))
        if shape.type == "array":
            return self._array(value, shape.keywords)
        if shape.type == "object":
            return self._object(value, shape.keywords)
        bounds = {key: shape.keywords[key] for key in NUMBER_KEYWORDS if key in shape.keywords}
        number = json_schema({"type": shape.type, **bounds})
        self._unsaid += [Deferred(value.pointers[0], check.keyword) for check in number.deferred]
        return self._rules.nested(number)

    def _words(self, shape: Shape) -> list[str]:
        values = shape.options or ([None] if shape.type == "null" else [True, False])
        theirs = dict(zip((True, False, None), self._notation.words, strict=True))
        return list(dict.fromkeys(word for value in values for word in (dumps(value), theirs[value])))

    def _characters(self, value: Value, shape: Shape) -> str:
        """A terminal for a string's own characters."""
        keywords = shape.keywords
        if shape.options is not None:
            self._check_options(value, shape)
            return " | ".join(map(literal, shape.options))
        parts = []
        least, most = int(keywords.get("minLength", 0)), keywords.get("maxLength")
        if most is not None and most > _LONGEST:
            most = self._loosened(value, "maxLength", None)
        if least or most is not None:
            parts.append(f"/(?s:.{{{least},{'' if most is None else int(most)}}})/")
        if "pattern" in keywords:
            pattern = from_ecma(keywords["pattern"])
            parts += [f"/{part}/" for part in pattern.render_parts() if part] or ['""']
            if not pattern.parts_exact:
                self._loosened(value, "pattern", None)
        if "format" in keywords and (
            known := self._loosened(value, "format", _FORMATS.get(keywords["format"]))
        ):
            parts.append(f"/{known}/")
        return " & ".join(parts) or ANY

    def _string(self, body: str) -> str:
        quote, rules = self._notation.quote, self._rules
        if len(quote) > 1:
            return f"{rules.text(quote)} {rules.through(body, quote)}"
        ways = []
        for mark in "'\"":
            plain = rf"[^{mark}\\\x00-\x1f]"
            inside = f"/({plain}|{_ESCAPE})*/" if body == ANY else f"({body} & /{plain}*/)"
            ways.append(f"{literal(mark)} {inside} {literal(mark)}")
        return rules.terminal(" | ".join(ways))

    def _array(self, value: Value, keywords: Keywords) -> str:
        comma = literal(self._notation.comma)
        least, most = int(keywords.get("minItems", 0)), keywords.get("maxItems")
        items = [self._at(pointer) for pointer in keywords.get("prefixItems", ())]
        other = keywords.get("items", ANYTHING)
        items += [other and self._at(other)] * (1 if items else 2)  # The last one repeats.
        repeated = items.pop()
        if None in items:
            items, repeated = items[: items.index(None)], None
        items = items[: None if most is None else int(most)]
        body = ""
        if repeated and (most is None or most > len(items)):
            body = f"({comma} {repeated}){{{max(least - len(items), 0)},{'' if most is None else int(most) - len(items)}}}"
        for index in reversed(range(len(items))):
            body = self._rules.rule(f"{comma if index else ''} {items[index]} {body}") + "?" * (
                index >= least
            )
        if least > len(items) and not repeated:
            self._loosened(value, "minItems", None)
        return f'"[" {body} "]"'

    def _object(self, value: Value, keywords: Keywords) -> str:
        colon, named = self._notation.colon, properties(keywords)
        rules = ((key, self._at(pointer)) for key, pointer in named.items())
        entries = {key: f"{self._rules.text(self._key(key) + colon)} {rule}" for key, rule in rules if rule}
        extra = None
        if (other := other_keys(keywords)) and (rule := self._at(other)):
            key = self._string(ANY)
            key = self._rules.either([key, self._other_key(named)]) if self._notation.bare_keys else key
            extra = f"{key} {literal(colon)} {rule}"
        joints = ['"}"', "", literal(self._notation.comma), '"}"']
        return '"{" ' + self._entries(entries, keywords.get("required", ()), extra, joints, value.pointers[0])

    def _entries(
        self, entries: dict[str, str], required: Any, extra: str | None, joints: list[str], at: str
    ) -> str:
        if extra or len(entries) > MOST_ENTRIES or not entries.keys() >= set(required):
            self._unsaid.append(Deferred(at, "additionalProperties" if extra else "properties"))
        needed = [entry for key, entry in entries.items() if key in required]
        optional = [entry for key, entry in entries.items() if key not in required]
        return self._rules.any_order(needed, optional, extra, joints)

    def _other_key(self, named: Any) -> str:
        return self._rules.terminal(" & ".join([f"/{KEY}/", *(f"~{literal(key)}" for key in named)]))

    def _key(self, key: str) -> str:
        return key if self._notation.bare_keys and re.fullmatch(KEY, key) else self._spelled(key)

    def _spelled(self, value: Any) -> str:
        notation = self._notation
        if isinstance(value, str):
            return notation.quote + value + notation.quote if len(notation.quote) > 1 else repr(value)
        if isinstance(value, list):
            return f"[{notation.comma.join(map(self._spelled, value))}]"
        if isinstance(value, dict):
            pairs = (self._key(key) + notation.colon + self._spelled(item) for key, item in value.items())
            return f"{{{notation.comma.join(pairs)}}}"
        return dumps(value)

    def _check_options(self, value: Value, shape: Shape) -> None:
        if shape.keywords.keys() - {"type", "enum" if "const" not in shape.keywords else "const"}:
            self._loosened(value, "enum", None)

    def _loosened(self, value: Value, keyword: str, result: Any) -> Any:
        """Notes that `result` does not enforce `keyword` in full."""
        self._unsaid.append(Deferred(value.pointers[0], keyword))
        return result
