"""These are the strings that Pydantic reads as something else, in every ordinary spelling that it takes.

Most functions take a part of Pydantic's core schema. Where a pattern cannot say all, it allows more and the
format is deferred to Pydantic's own validator for that part, which runs no code of the user's.
"""

import ipaddress
import json
import math
import re
from collections.abc import Callable
from datetime import date
from fractions import Fraction
from functools import cache
from typing import Any
from zoneinfo import available_timezones

import pydantic
from pydantic_core import SchemaValidator

from bytegate_grammars import limits
from bytegate_grammars.json_text import dump_json
from bytegate_grammars.schema import formats
from bytegate_grammars.schema.document import OWN_FORMAT
from bytegate_grammars.schema.domains import Terminal, number_domain
from bytegate_grammars.schema.formats import ANY_IPV6, DATE, IPV4, MINUTE, PATTERNS, Format, matching
from bytegate_grammars.schema.numbers import digit_runs, integers, spellings, with_places, write_number

_LIMITS = {"ge": "from", "gt": "after", "le": "until", "lt": "before"}
_NOTHING = r"[^\x00-\x{10FFFF}]"
_DIGITS = f"[0-9]{{1,{limits.NUMBER_DIGITS}}}"
_UNSIGNED = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,3}})?"
_SECONDS = "(?::[0-5][0-9](?:[.,][0-9]{1,20})?)?"
_OFFSET = "(?:[Zz]|[+-](?:[01][0-9]|2[0-3]):?[0-5][0-9])"
_BASE64 = "(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"
_SCHEMES_WITH_HOSTS = {"http", "https", "ws", "wss", "ftp"}
_STRING = r'"(?:[^"\\\x00-\x1f]|\\(?:["\\/bfnrt]|u[0-9a-cefA-CEF][0-9a-fA-F]{{3}})){}"'
_NOT_IN_JSON = "cannot be enforced inside Json[...]; declare the type without Json"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", OWN_FORMAT}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def _accepted_by(validator: SchemaValidator | pydantic.TypeAdapter[Any]) -> Callable[[str], bool]:
    def allows(text: str) -> bool:
        try:
            validator.validate_json(json.dumps(text))
        except (ValueError, ArithmeticError):
            return False
        return True

    return allows


def _format(schema: Any, hint: str, *patterns: str, is_deferred: bool = False) -> Format:
    """It is deferred if the schema has limits or a fixed offset. Only a date's patterns say those exactly."""
    bounds = [f"{word} {schema[name]}" for name, word in _LIMITS.items() if name in schema]
    if "now_op" in schema:
        bounds.append(f"in the {schema['now_op']}")
    if bounds:
        hint = (f"{hint[:-1]}; " if hint.endswith(")") else f"{hint} (") + f"{', '.join(bounds)})"
    if (bounds and schema["type"] != "date") or isinstance(schema.get("tz_constraint"), int):
        is_deferred = True
    return Format(hint, matching(*patterns), _accepted_by(SchemaValidator(schema)), is_deferred, bool(bounds))


def of_date(schema: Any) -> Format:
    return _format(schema, PATTERNS["date"][0], DATE, *_days(schema, slack=0))


def of_datetime(schema: Any) -> Format:
    clock, note = _clock(schema)
    may_be_a_date = not note and not schema.get("strict")
    pattern = f"{DATE}(?:[Tt ]{clock})?" if may_be_a_date else f"{DATE}[Tt ]{clock}"
    return _format(schema, f"date-time string (YYYY-MM-DDThh:mm:ss{note})", pattern, *_days(schema, slack=1))


def of_time(schema: Any) -> Format:
    clock, note = _clock(schema)
    return _format(schema, f"time string (hh:mm:ss{note})", clock, *_minutes(schema))


def _clock(schema: Any) -> tuple[str, str]:
    """A pattern for a time of day, and a note for the sketch if it needs an offset."""
    if (zone := schema.get("tz_constraint")) is None:
        return f"{MINUTE}{_SECONDS}{_OFFSET}?", ""
    return (MINUTE + _SECONDS, "") if zone == "naive" else (MINUTE + _SECONDS + _OFFSET, ", then Z or +hh:mm")


def _minutes(schema: Any) -> list[str]:
    """A pattern for the minutes within the limits, if there are any and they have no time zone."""
    bounds = {name: schema[name] for name in _LIMITS if name in schema}
    if not bounds or any(bound.tzinfo for bound in bounds.values()):
        return []
    at = {name: t.hour * 60 + t.minute + (t.second + t.microsecond / 1e6) / 60 for name, t in bounds.items()}
    first = int(max(at.get("ge", 0), at.get("gt", 0)))
    last = min(int(at.get("le", 24 * 60 - 1)), math.ceil(at.get("lt", 24 * 60)) - 1)
    if first > last:
        return [_NOTHING]
    return [_between(*(f"{minute // 60:02}:{minute % 60:02}" for minute in (first, last)))]


def _days(schema: Any, slack: int) -> list[str]:
    """A pattern for the days within the limits, if there are any. A time zone can move one by a day."""
    now = {{"past": "lt", "future": "gt"}.get(schema.get("now_op"), ""): date.today()}
    days = {name: day.toordinal() for name, day in (schema | now).items() if name in _LIMITS}
    if not days:
        return []
    end = date.max.toordinal()
    first = max(days.get("ge", 0) - slack, days.get("gt", 0) + 1 - 2 * slack, 1)
    last = min(days.get("le", end) + slack, days.get("lt", end + 1) - 1 + 2 * slack, end)
    if first > last:
        return [_NOTHING]
    return [_between(date.fromordinal(first).isoformat(), date.fromordinal(last).isoformat())]


def _between(first: str, last: str) -> str:
    """A pattern for texts whose starts have one layout, and sort from `first` to `last`."""
    layout = re.sub("[0-9]", "{}", first)
    low, high = (
        int("1" + re.sub("[^0-9]", "", text)) for text in (first, last)
    )  # The 1 keeps leading zeros.
    starts = [
        layout.format(*str(prefix)[1:], f"[{least}-{most}]", *["[0-9]"] * free)
        for prefix, least, most, free in digit_runs(low, high)
    ]
    return f"(?:{'|'.join(starts)}).*"


def of_timedelta(schema: Any) -> Format:
    """No sum of these counts overflows."""

    def units(**digits: int) -> str:
        return "".join(f"(?:[0-9]{{1,{most}}}(?:[.,][0-9]{{1,12}})?{unit})?" for unit, most in digits.items())

    iso = f"P{units(Y=5, M=6, W=6, D=8)}(?:T{units(H=6, M=6, S=8)})?|P(?:T[0-9]{{9}}S|[0-9]{{9}}D)"
    clock = r":[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,20})?"
    days = f"[0-9]{{1,8}} days?(?:, (?:[01]?[0-9]|2[0-3]){clock})?"
    python = f"[0-9]{{1,6}}{clock}|[0-9]{{2}}:[0-5][0-9]|{days}"
    last_unit_alone_has_a_fraction = "-?(?:P[^.,]*[0-9](?:[.,][0-9]+)?[A-SU-Z]|[0-9].*)"
    return _format(schema, PATTERNS["duration"][0], f"-?(?:{iso}|{python})", last_unit_alone_has_a_fraction)


def of_uuid(schema: Any) -> Format:
    usual = formats.uuid(version := schema.get("version"))
    pattern = rf"(?:urn:uuid:)?{usual}|\{{{usual}\}}|" + re.sub(r"(?<=\})-", "", usual)
    return _format(schema, f"UUID{version or ''} string", pattern)


def of_complex(schema: Any) -> Format:
    number = f"[+-]?{_UNSIGNED}|(?:[+-]?{_UNSIGNED}[+-]|[+-])?(?:{_UNSIGNED})?[jJ]"
    return _format(schema, "complex number string (a+bj)", rf"{number}|\((?:{number})\)")


def of_fraction(schema: Any) -> Format:
    return _format(schema, "fraction string (n/d)", f"[+-]?(?:{_DIGITS}/[1-9](?:{_DIGITS})?|{_UNSIGNED})")


def of_url(schema: Any) -> Format:
    schemes = schema.get("allowed_schemes")
    plain = r'[^"\\\x00-\x20/?#@:{}]'
    name = plain.format(r"<>\[\]^|,")
    host = rf"(?:{name}+|\[[0-9a-fA-F:.]{{2,45}}\])(?::(?:{integers(0, 65535)}))?"
    hosts = f"{host}(?:,{host})*" if schema["type"] == "multi-host-url" else host
    needs_host = schema.get("host_required") or (schemes and _SCHEMES_WITH_HOSTS.issuperset(schemes))
    user = f"(?:(?:{plain.format('')}|:){{0,200}}@)?"
    rest = f"//{user}(?:{hosts}){'' if needs_host else '?'}" + r'(?:[/?#][^"\\\x00-\x1f]*)?'
    if schemes:
        names = "|".join(f"{re.escape(name)}|{re.escape(name.upper())}" for name in schemes)
        pattern = f"(?:{names}):{rest}"
    else:  # mailto: and the like have no slashes.
        pattern = rf'[a-zA-Z][a-zA-Z0-9+.-]{{0,40}}:(?:{rest}|/?[^"\\\x00-\x20/][^"\\\x00-\x1f]*)'
    return _format(schema, PATTERNS["uri"][0], pattern, is_deferred=True)


BY_TYPE = {
    "date": of_date,
    "datetime": of_datetime,
    "time": of_time,
    "timedelta": of_timedelta,
    "uuid": of_uuid,
    "complex": of_complex,
    "fraction": of_fraction,
    "url": of_url,
    "multi-host-url": of_url,
}


def of_bytes(schema: Any) -> Format:
    """Its limits count bytes, of which a character may have four."""
    return _format(schema, "string", is_deferred=True)


def of_decimal(schema: Any, bounds: dict[str, Any]) -> Format | None:
    """None if its step is one that only the engine's numbers can keep."""
    digits, places = schema.get("max_digits"), schema.get("decimal_places")
    parts = [matching(f"[+-]?{_UNSIGNED}")]
    if len(bounds) > 1:
        domain = number_domain(bounds, whole=False)
        terminal = domain and write_number(domain)
        if terminal and not _is_pattern(terminal):
            return None
        parts = [f"({terminal.text})" if terminal else matching(_NOTHING)]
    if (most := digits if places is None else places) is not None:
        parts.append(matching(with_places(most)))
    if digits is not None and (places is None or places < digits):
        parts.append(matching(rf"-?(?:0\.[0-9]{{1,{digits}}}|(?:\.?[0-9]){{1,{digits}}}(?:[eE].*)?)"))
    elif digits is not None:  # All of them stand after the point.
        parts.append(matching(r"-?(?:0\.[0-9]*|.*[eE]-.*)"))
    hint = "number" if places is None else f"number with up to {places} decimal places"
    allows, is_bounded = _accepted_by(SchemaValidator(schema)), len(parts) > 1 or len(bounds) > 1
    return Format(hint, " & ".join(parts), allows, is_bounded=is_bounded, is_number=True)


def of_number_key(schema: dict[str, Any]) -> Format:
    """The keys that spell the numbers of a JSON Schema."""
    hint = f"{schema['type']} string"
    domain = number_domain(schema | {"format": None}, schema["type"] == "integer")
    if not domain or not (terminal := write_number(domain)):
        return Format(hint, matching(_NOTHING), lambda text: False)
    is_deferred = not _is_pattern(terminal)
    if is_deferred:
        terminal = write_number(domain._replace(step=None)) or terminal

    def allows(text: str) -> bool:
        is_number = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", text, re.ASCII)
        return bool(is_number) and domain.allows(json.loads(text))

    return Format(hint, terminal.text, allows, is_deferred)


def _is_pattern(terminal: Terminal) -> bool:
    """Whether a number's terminal says all, and can stand inside a string's."""
    return not terminal.deferred and not terminal.is_rule


@cache
def named(name: str, is_text: bool) -> Format | None:
    """For the types that Pydantic tells only by a `format`. `is_text` if it decodes to a str."""
    if found := re.fullmatch("ipv(4|6|any)(address|interface|network|)", name):
        return _of_address(found[1], found[2] or "address")
    mailbox = rf"{formats.WORLD_MAILBOX}{formats.WORLD_LABEL}(?:\.{formats.WORLD_LABEL})+"
    match name:
        case "base64":
            kind = pydantic.Base64Str if is_text else pydantic.Base64Bytes
            return _of_type(kind, "base64 string", _BASE64.format("[A-Za-z0-9+/]"), is_deferred=is_text)
        case "base64url":
            kind = pydantic.Base64UrlStr if is_text else pydantic.Base64UrlBytes
            return _of_type(kind, "base64url string", _BASE64.format("[A-Za-z0-9_-]"), is_deferred=is_text)
        case "zoneinfo" if zones := available_timezones():
            pattern = "|".join(map(re.escape, sorted(zones)))
            return Format("IANA time zone string", matching(pattern), zones.__contains__)
        case "fraction":  # Before Pydantic 2.14.
            return of_fraction(pydantic.TypeAdapter(Fraction).core_schema)
        case "bytesize":
            unit = "[kKmMgGtTpPeE](?:[iI]?[bB](?:it)?)?|[bB](?:it)?"
            pattern = rf"(?:[0-9]{{1,20}}|[0-9]{{0,20}}\.[0-9]{{1,20}})(?: ?(?:{unit}))?"
            return _of_type(pydantic.ByteSize, "size string (with its unit)", pattern, is_deferred=False)
        case "email":
            return _of_type(pydantic.EmailStr, "email string", mailbox)
        case "name-email":
            return _of_type(pydantic.NameEmail, "email string", rf'{mailbox}|[^"\\\x00-\x1f<>]*<{mailbox}>')
        case "regex":
            return _of_type(re.Pattern, PATTERNS[name][0])
    return None


def _of_type(kind: Any, hint: str, *patterns: str, is_deferred: bool = True) -> Format:
    return Format(hint, matching(*patterns), _accepted_by(pydantic.TypeAdapter(kind)), is_deferred)


def _of_address(version: str, sort: str) -> Format:
    kind = getattr(pydantic if version == "any" else ipaddress, f"IPv{version.title()}{sort.title()}")
    hint = f"IP {sort} string" if version == "any" else f"IPv{version} {sort} string"
    v4, v6 = IPV4, f"{ANY_IPV6}(?:%[a-zA-Z0-9_.-]{{1,32}})?"
    if sort != "address":
        hint += " (address/bits)"
        v4 = "|".join([IPV4, *(_with_mask(length, sort == "network") for length in range(33))])
        v6 += f"(?:/(?:{integers(0, 128)}))?"
    pattern = {"4": v4, "6": v6}.get(version, f"{v4}|{v6}")
    return _of_type(kind, hint, pattern, is_deferred=sort == "network" and version != "4")


def _with_mask(length: int, is_network: bool) -> str:
    """An IPv4 address with a prefix of `length` bits. A network has no other bit set."""
    address, mask = IPV4, ipaddress.IPv4Network((0, length)).netmask
    if is_network and length < 32:
        whole, bits = divmod(length, 8)
        last = "|".join(map(str, range(0, 256, 256 >> bits)))
        address = rf"(?:(?:{integers(0, 255)})\.){{{whole}}}(?:{last})(?:\.0){{{3 - whole}}}"
    return f"{address}/(?:{length}|{re.escape(str(mask))})"


def json_pattern(
    schema: dict[str, Any], resolve: Callable[[Any], Any], formats: list[Format], depth: int = 0
) -> str:
    """A pattern for the text in a `Json[...]`, by its schema. Raises `TypeError` if none can say it."""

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
        kinds = ["string", "number", "boolean", "null", *(["array", "object"] if depth < 2 else [])]
        return "|".join(json_pattern({"type": name}, resolve, formats, depth) for name in kinds)
    if kind in ("integer", "number") and said.keys() <= _BOUNDS:
        return _number(said, kind == "integer")
    if kind in ("boolean", "null"):
        return "true|false" if kind == "boolean" else "null"
    if kind == "string" and OWN_FORMAT in resolve(schema):
        own = formats[resolve(schema)[OWN_FORMAT]]
        if own.is_deferred or own.is_bounded or " & " in own.terminal or said.keys() - {"format"}:
            raise TypeError(f"a {own.hint} {_NOT_IN_JSON}")
        return f'"(?:{own.terminal[1:-1]})"'
    if kind == "string" and said.keys() <= {"minLength", "maxLength"}:
        return _STRING.format(f"{{{said.get('minLength', 0)},{said.get('maxLength', '')}}}")
    if kind == "array" and said.keys() <= {"items"}:
        return rf"\[{several(inner(said.get('items')))}\]"
    if kind == "object" and said.keys() <= {"additionalProperties"}:
        member = f"{_STRING.format('*')}: ?{inner(said.get('additionalProperties'))}"
        return rf"\{{{several(member)}\}}"
    if kind == "object" and said.keys() - {"required", "additionalProperties"} == {"properties"}:
        members = [f"{re.escape(dump_json(key))}: ?{inner(each)}" for key, each in said["properties"].items()]
        return rf"\{{{', ?'.join(members)}\}}"
    keywords = ", ".join(sorted(said.keys() - {"items", "additionalProperties"}))
    raise TypeError(f"{keywords} {_NOT_IN_JSON}")


def _number(bounds: dict[str, Any], is_whole: bool) -> str:
    if not (domain := number_domain(bounds, is_whole)) or not (terminal := write_number(domain)):
        return "[]"
    options = [[terminal.text.strip("/")]] if is_whole else spellings(domain, exponents=not bounds)
    return "|".join(
        "".join(f"(?=(?:{test})(?![0-9.]))" for test in tests) + f"(?:{main})" for main, *tests in options
    )
