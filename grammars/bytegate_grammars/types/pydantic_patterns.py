"""Patterns for the strings that Pydantic reads as something else. Each matches only what Pydantic accepts."""

import json
import math
import re
from collections.abc import Callable
from datetime import date, time
from functools import cache
from typing import Any

from bytegate_grammars.json_text import dump_json
from bytegate_grammars.schema.expansion import number_domain
from bytegate_grammars.schema.formats import FORMATS, IPV4, IPV6
from bytegate_grammars.schema.numbers import digit_runs, write_number

_BASE64 = "(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"
# Base64 of ASCII: in each group of four, the top bits of the three bytes are clear.
_BASE64_TEXT = "(?:{0}{1}[ABEFIJMNQRUVYZcdghklopstwx014589]{2})*(?:{0}[AQgw]==|{0}{1}[AEIMQUYcgkosw048]=)?"
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\nt]){}"'
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def for_format(name: str, is_text: bool) -> str | None:
    """For a format that Pydantic names and JSON Schema does not. `is_text` if it decodes to a str."""
    if name not in ("base64", "base64url"):
        return _format_patterns().get(name)
    letter = "[A-Za-z0-9+/]" if name == "base64" else "[A-Za-z0-9_-]"
    if is_text:
        return _BASE64_TEXT.format("[A-Za-f]", "[A-HQ-Xg-nw-z0-3]", letter)
    return _BASE64.format(letter)


@cache
def _format_patterns() -> dict[str, str]:
    interfaces = f"{IPV4}(?:/(?:{_whole(0, 32)}))?", f"{IPV6}(?:/(?:{_whole(0, 128)}))?"
    networks = _ipv4_networks(), _ipv6_networks()
    patterns = {"ipvanyaddress": f"{IPV4}|{IPV6}"}
    patterns["duration"] = "P(?:[0-9]{1,4}[YMWD])*(?:T(?:[0-9]{1,4}[HMS])+)?"
    for kind, (v4, v6) in ("interface", interfaces), ("network", networks):
        patterns |= {f"ipv4{kind}": v4, f"ipv6{kind}": v6, f"ipvany{kind}": f"{v4}|{v6}"}
    return patterns


def _ipv4_networks() -> str:
    """No host bit is set."""
    options = [r"0\.0\.0\.0/0", f"{IPV4}(?:/32)?"]
    for length in range(1, 32):
        whole, bits = divmod(length, 8)
        last = "|".join(map(str, range(0, 256, 256 >> bits)))
        options.append(rf"(?:(?:{_whole(0, 255)})\.){{{whole}}}(?:{last})(?:\.0){{{3 - whole}}}/{length}")
    return "|".join(options)


def _ipv6_networks() -> str:
    """The prefix covers every group that is written."""
    options = [f"(?:[0-9a-fA-F]{{1,4}}:){{{n}}}:/(?:{_whole(16 * n, 128)})" for n in range(1, 8)]
    return "|".join(
        [*options, f"::/(?:{_whole(0, 128)})", f"{IPV6}(?:/128)?", "f[cd]00::/8|fc00::/7|fe80::/10"]
    )


def _whole(low: int, high: int) -> str:
    return number({"type": "integer", "minimum": low, "maximum": high})


def number(schema: dict[str, Any]) -> str:
    """The spellings of the numbers within a schema's bounds."""
    domain = number_domain(schema, whole=schema["type"] == "integer")
    written = domain and write_number(domain._replace(step=None))
    return written.text.strip("/") if written else "[]"


def days(schema: Any, slack: int) -> str | None:
    """The days within a date's or datetime's limits. A time zone can move one by a day."""
    now = {{"past": "lt", "future": "gt"}.get(schema.get("now_op"), ""): date.today()}
    limits = {
        name: day.toordinal() for name, day in (schema | now).items() if name in ("ge", "gt", "le", "lt")
    }
    if not limits:
        return None
    end = date.max.toordinal()
    first = max(limits.get("ge", 0) - slack, limits.get("gt", 0) + 1 - 2 * slack, 1)
    last = min(limits.get("le", end) + slack, limits.get("lt", end + 1) - 1 + 2 * slack, end)
    if first > last:
        return "[]"
    return _between(date.fromordinal(first).isoformat(), date.fromordinal(last).isoformat())


def seconds(schema: Any) -> str | None:
    """The whole seconds within the limits of a time of day that has no zone."""
    limits = {name: value for name, value in schema.items() if name in ("ge", "gt", "le", "lt")}
    if not limits or any(value.tzinfo for value in limits.values()):
        return None
    at = {n: t.hour * 3600 + t.minute * 60 + t.second + t.microsecond / 1e6 for n, t in limits.items()}
    first = max(math.ceil(at.get("ge", 0)), math.floor(at.get("gt", -1)) + 1)
    last = min(math.floor(at.get("le", 86_399)), math.ceil(at.get("lt", 86_400)) - 1)
    if first > last:
        return "[]"
    return _between(*(time(n // 3600, n // 60 % 60, n % 60).isoformat() for n in (first, last)))


def _between(first: str, last: str) -> str:
    """Texts of one layout that sort from `first` to `last`."""
    layout = re.sub("[0-9]", "{}", first)
    runs = digit_runs(*(int("1" + re.sub("[^0-9]", "", text)) for text in (first, last)))
    return "|".join(
        layout.format(*str(prefix)[1:], f"[{least}-{most}]", *["[0-9]"] * free)
        for prefix, least, most, free in runs
    )


def json_text(schema: dict[str, Any], resolve: Callable[[Any], Any], depth: int = 0) -> str:
    """JSON that satisfies a schema of plain types. Raises `TypeError` if a pattern cannot say it."""

    def inner(child: Any) -> str:
        return f"(?:{json_text(child if isinstance(child, dict) else {}, resolve, depth + 1)})"

    def several(item: str) -> str:
        return f"(?:{item}(?:, {item})*)?"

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
        return "|".join(json_text({"type": name}, resolve, depth) for name in kinds)
    if kind in ("integer", "number") and said.keys() <= _BOUNDS:
        return number(said | {"type": kind})
    if kind in ("boolean", "null"):
        return "true|false" if kind == "boolean" else "null"
    if kind == "string" and said.keys() <= {"minLength", "maxLength"}:
        return _STRING.format(f"{{{said.get('minLength', 0)},{said.get('maxLength', '')}}}")
    if kind == "string" and said.keys() == {"format"} and len(parts := FORMATS.get(said["format"], ())) == 1:
        return f'"(?:{parts[0]})"'
    if kind == "array" and said.keys() <= {"items"}:
        return rf"\[{several(inner(said.get('items')))}\]"
    if kind == "object" and said.keys() <= {"additionalProperties"}:
        member = f"{_STRING.format('*')}: {inner(said.get('additionalProperties'))}"
        return rf"\{{{several(member)}\}}"
    if kind == "object" and said.keys() - {"required", "additionalProperties"} == {"properties"}:
        members = (
            f"{re.escape(dump_json(key))}: {inner(value)}" for key, value in said["properties"].items()
        )
        return rf"\{{{', '.join(members)}\}}"
    keywords = ", ".join(sorted(said.keys() - {"items", "additionalProperties"}))
    raise TypeError(f"{keywords} cannot be enforced inside Json[...]; declare the type without Json")
