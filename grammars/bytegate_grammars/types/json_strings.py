"""A pattern for the text in a `Json[...]`, which is JSON inside a JSON string."""

import json
import re
from collections.abc import Callable
from typing import Any

from bytegate_grammars.json_text import dump_json
from bytegate_grammars.schema.document import OWN_FORMAT
from bytegate_grammars.schema.expansion import number_domain
from bytegate_grammars.schema.formats import Format
from bytegate_grammars.schema.numbers import spellings, write_number

_STRING = r'"(?:[^"\\\x00-\x1f]|\\(?:["\\/bfnrt]|u[0-9a-cefA-CEF][0-9a-fA-F]{{3}})){}"'
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", OWN_FORMAT}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def json_pattern(
    schema: dict[str, Any], resolve: Callable[[Any], Any], formats: list[Format], depth: int = 0
) -> str:
    """JSON that satisfies a schema of plain types. Raises `TypeError` if a pattern cannot say it."""

    def inner(child: Any) -> str:
        return f"(?:{json_pattern(child if isinstance(child, dict) else {}, resolve, formats, depth + 1)})"

    def several(item: str) -> str:
        return f"(?:{item}(?:, ?{item})*)?"

    if depth > 8:
        raise TypeError("the type inside Json[...] nests too deeply; declare it without Json")
    said = {key: value for key, value in resolve(schema).items() if key not in _ANNOTATIONS}
    kind = said.pop("type", None)
    if "enum" in said or "const" in said:
        options = said["enum"] if "enum" in said else [said["const"]]
        return "|".join(re.escape(json.dumps(option)) for option in options)
    if said.keys() == {"anyOf"}:
        return "|".join(map(inner, said["anyOf"]))
    if kind is None and not said:
        kinds = ["string", "number", "boolean", "null", *["array", "object"] * (depth < 2)]
        return "|".join(json_pattern({"type": name}, resolve, formats, depth) for name in kinds)
    if kind in ("integer", "number") and said.keys() <= _BOUNDS:
        return _number(said, kind == "integer")
    if kind in ("boolean", "null"):
        return "true|false" if kind == "boolean" else "null"
    if kind == "string" and OWN_FORMAT in resolve(schema):
        own = formats[resolve(schema)[OWN_FORMAT]]
        if own.is_deferred or own.is_bounded or " & " in own.terminal or said.keys() - {"format"}:
            raise TypeError(
                f"a {own.hint} cannot be enforced inside Json[...]; declare the type without Json"
            )
        return f'"(?:{own.terminal[1:-1]})"'
    if kind == "string" and said.keys() <= {"minLength", "maxLength"}:
        return _STRING.format(f"{{{said.get('minLength', 0)},{said.get('maxLength', '')}}}")
    if kind == "array" and said.keys() <= {"items"}:
        return rf"\[{several(inner(said.get('items')))}\]"
    if kind == "object" and said.keys() <= {"additionalProperties"}:
        member = f"{_STRING.format('*')}: ?{inner(said.get('additionalProperties'))}"
        return rf"\{{{several(member)}\}}"
    if kind == "object" and said.keys() - {"required", "additionalProperties"} == {"properties"}:
        members = (
            f"{re.escape(dump_json(key))}: ?{inner(value)}" for key, value in said["properties"].items()
        )
        return rf"\{{{', ?'.join(members)}\}}"
    keywords = ", ".join(sorted(said.keys() - {"items", "additionalProperties"}))
    raise TypeError(f"{keywords} cannot be enforced inside Json[...]; declare the type without Json")


def _number(bounds: dict[str, Any], is_whole: bool) -> str:
    if not (domain := number_domain(bounds, is_whole)) or not (terminal := write_number(domain)):
        return "[]"
    options = [[terminal.text.strip("/")]] if is_whole else spellings(domain, exponents=not bounds)
    return "|".join(
        "".join(f"(?=(?:{test})(?![0-9.]))" for test in tests) + f"(?:{main})" for main, *tests in options
    )
