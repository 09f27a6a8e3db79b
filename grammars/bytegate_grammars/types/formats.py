"""The strings that Pydantic reads as something else, in every ordinary spelling that it takes.

Each function takes a part of Pydantic's core schema. Where a pattern cannot say all, it allows more and the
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
from bytegate_grammars.schema.domains import number_domain
from bytegate_grammars.schema.formats import ANY_IPV6, DATE, IPV4, MINUTE, PATTERNS, Format, matching
from bytegate_grammars.schema.numbers import digit_runs, integers, spellings, with_places, write_number

_LIMITS = {"ge": "from", "gt": "after", "le": "until", "lt": "before"}
_NOTHING = r"[^\x00-\x{10FFFF}]"
_DIGITS = f"[0-9]{{1,{limits.NUMBER_DIGITS}}}"
_UNSIGNED = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,3}})?"
_SECONDS = "(?::[0-5][0-9](?:[.,][0-9]{1,20})?)?"
_OFFSET = "(?:[Zz]|[+-](?:[01][0-9]|2[0-3]):?[0-5][0-9])"
_BASE64 = "(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"
_STRING = r'"(?:[^"\\\x00-\x1f]|\\(?:["\\/bfnrt]|u[0-9a-cefA-CEF][0-9a-fA-F]{{3}})){}"'
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", OWN_FORMAT}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def _verdict(validate: Callable[[str], object]) -> Callable[[str], bool]:
    def allows(text: str) -> bool:
        try:
            validate(json.dumps(text))
        except (ValueError, ArithmeticError):
            return False
        return True

    return allows


def _format(
    schema: Any, hint: str, *patterns: str, is_exact: bool = False, is_deferred: bool = False
) -> Format:
    """It is deferred if the schema has limits, unless the patterns say those exactly."""
    bounds = [f"{word} {schema[name]}" for name, word in _LIMITS.items() if name in schema]
    bounds += [f"in the {schema['now_op']}"] if "now_op" in schema else []
    allows = _verdict(SchemaValidator(schema).validate_json)
    is_deferred |= bool(bounds) and not is_exact
    if bounds:
        hint = (f"{hint[:-1]}; " if hint.endswith(")") else f"{hint} (") + f"{', '.join(bounds)})"
    return Format(hint, matching(*patterns), allows, is_deferred, bool(bounds))


def of_date(schema: Any) -> Format:
    return _format(schema, PATTERNS["date"][0], DATE, *_days(schema, slack=0), is_exact=True)


def of_datetime(schema: Any) -> Format:
    zone = schema.get("tz_constraint")
    may_be_a_date = zone in (None, "naive") and not schema.get("strict")
    pattern = f"{DATE}(?:[Tt ]{_clock(zone)})" + "?" * may_be_a_date
    hint = f"date-time string (YYYY-MM-DDThh:mm:ss{_about(zone)})"
    return _format(schema, hint, pattern, *_days(schema, slack=1), is_deferred=isinstance(zone, int))


def of_time(schema: Any) -> Format:
    zone, bounds = schema.get("tz_constraint"), {name: schema[name] for name in _LIMITS if name in schema}
    patterns = [_clock(zone)]
    if bounds and not any(bound.tzinfo for bound in bounds.values()):
        at = {
            name: t.hour * 60 + t.minute + (t.second + t.microsecond / 1e6) / 60 for name, t in bounds.items()
        }
        first = int(max(at.get("ge", 0), at.get("gt", 0)))
        last = min(int(at.get("le", 1439)), math.ceil(at.get("lt", 1440)) - 1)
        patterns.append(
            _between(*(f"{n // 60:02}:{n % 60:02}" for n in (first, last))) if last >= 0 else _NOTHING
        )
    return _format(
        schema, f"time string (hh:mm:ss{_about(zone)})", *patterns, is_deferred=isinstance(zone, int)
    )


def _clock(zone: object) -> str:
    return MINUTE + _SECONDS + ("" if zone == "naive" else _OFFSET + "?" * (zone is None))


def _about(zone: object) -> str:
    return "" if zone in (None, "naive") else ", then Z or +hh:mm"


def _days(schema: Any, slack: int) -> list[str]:
    """The days within the limits, if there are any. A time zone can move one by a day."""
    now = {{"past": "lt", "future": "gt"}.get(schema.get("now_op"), ""): date.today()}
    days = {name: day.toordinal() for name, day in (schema | now).items() if name in _LIMITS}
    if not days:
        return []
    end = date.max.toordinal()
    first = max(days.get("ge", 0) - slack, days.get("gt", 0) + 1 - 2 * slack, 1)
    last = min(days.get("le", end) + slack, days.get("lt", end + 1) - 1 + 2 * slack, end)
    return [
        _between(*(date.fromordinal(day).isoformat() for day in (first, last))) if first <= last else _NOTHING
    ]


def _between(first: str, last: str) -> str:
    """Texts whose starts have one layout, and sort from `first` to `last`."""
    layout = re.sub("[0-9]", "{}", first)
    runs = digit_runs(*(int("1" + re.sub("[^0-9]", "", text)) for text in (first, last)))
    starts = (
        layout.format(*str(p)[1:], f"[{least}-{most}]", *["[0-9]"] * free) for p, least, most, free in runs
    )
    return f"(?:{'|'.join(starts) or _NOTHING}).*"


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
    needs_host = schema.get("host_required") or (
        schemes and {*schemes} <= {"http", "https", "ws", "wss", "ftp"}
    )
    user = f"(?:(?:{plain.format('')}|:){{0,200}}@)?"
    rest = f"//{user}(?:{hosts}){'' if needs_host else '?'}" + r'(?:[/?#][^"\\\x00-\x1f]*)?'
    if not schemes:  # mailto: and the like have no slashes.
        pattern = rf'[a-zA-Z][a-zA-Z0-9+.-]{{0,40}}:(?:{rest}|/?[^"\\\x00-\x20/][^"\\\x00-\x1f]*)'
        return _format(schema, PATTERNS["uri"][0], pattern, is_deferred=True)
    names = "|".join(f"{re.escape(name)}|{re.escape(name.upper())}" for name in schemes)
    return _format(
        schema,
        PATTERNS["uri"][0],
        f"(?:{names}):{rest}",
        is_deferred=True,
    )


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
        if terminal and (terminal.deferred or terminal.text[0] == "%"):
            return None
        parts = [f"({terminal.text})" if terminal else matching(_NOTHING)]
    if (most := digits if places is None else places) is not None:
        parts.append(matching(with_places(most)))
    if digits is not None:
        parts.append(
            matching(
                rf"-?(?:0\.[0-9]{{1,{digits}}}|(?:\.?[0-9]){{1,{digits}}}(?:[eE].*)?)"
                if places is None or places < digits
                else r"-?(?:0\.[0-9]*|.*[eE]-.*)"
            )
        )
    allows = _verdict(SchemaValidator(schema).validate_json)
    hint = "number" if places is None else f"number with up to {places} decimal places"
    return Format(
        hint, " & ".join(parts), allows, is_bounded=len(parts) > 1 or len(bounds) > 1, is_number=True
    )


def of_number_key(schema: dict[str, Any]) -> Format:
    """From a JSON Schema for numbers."""
    domain = number_domain(
        {key: schema[key] for key in schema if key != "format"}, schema["type"] == "integer"
    )
    terminal = domain and write_number(domain)
    is_deferred = bool(domain and terminal and (terminal.deferred or terminal.text[0] == "%"))
    if domain and is_deferred:
        terminal = write_number(domain._replace(step=None))

    def allows(text: str) -> bool:
        return bool(
            domain
            and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", text, re.ASCII)
            and domain.allows(json.loads(text))
        )

    return Format(
        f"{schema['type']} string", terminal.text if terminal else matching(_NOTHING), allows, is_deferred
    )


@cache
def named(name: str, is_text: bool) -> Format | None:
    """For the types that Pydantic tells only by a `format`. `is_text` if it decodes to a str."""
    kind: Any
    if found := re.fullmatch("ipv(4|6|any)(address|interface|network|)", name):
        version, sort = found[1], found[2] or "address"
        kind = getattr(pydantic if version == "any" else ipaddress, f"IPv{version.title()}{sort.title()}")
        v4, v6 = _addresses(sort)
        hint = f"IP{'' if version == 'any' else 'v' + version} {sort} string" + " (address/bits)" * (
            sort != "address"
        )
        pattern = {"4": v4, "6": v6}.get(version, f"{v4}|{v6}")
        is_deferred = sort == "network" and version != "4"
    elif name in ("base64", "base64url"):
        pattern, hint = (
            _BASE64.format("[A-Za-z0-9+/]" if name == "base64" else "[A-Za-z0-9_-]"),
            f"{name} string",
        )
        kind = getattr(pydantic, f"Base64{'Url' * (name != 'base64')}{'Str' if is_text else 'Bytes'}")
        is_deferred = is_text
    elif name == "zoneinfo" and (zones := available_timezones()):
        return Format(
            "IANA time zone string", matching("|".join(map(re.escape, sorted(zones)))), zones.__contains__
        )
    elif name == "fraction":  # Before Pydantic 2.14.
        return of_fraction(pydantic.TypeAdapter(Fraction).core_schema)
    elif name == "bytesize":
        unit = "[kKmMgGtTpPeE](?:[iI]?[bB](?:it)?)?|[bB](?:it)?"
        pattern = rf"(?:[0-9]{{1,20}}|[0-9]{{0,20}}\.[0-9]{{1,20}})(?: ?(?:{unit}))?"
        kind, hint, is_deferred = pydantic.ByteSize, "size string (with its unit)", False
    elif name in ("email", "name-email"):
        pattern = rf"{formats.WORLD_MAILBOX}{formats.WORLD_LABEL}(?:\.{formats.WORLD_LABEL})+"
        kind, hint, is_deferred = pydantic.EmailStr, PATTERNS["email"][0], True
        if name == "name-email":
            kind, pattern = pydantic.NameEmail, rf'{pattern}|[^"\\\x00-\x1f<>]*<{pattern}>'
    elif name == "regex":
        kind, hint, pattern, is_deferred = re.Pattern, PATTERNS[name][0], "", True
    else:
        return None
    allows = _verdict(pydantic.TypeAdapter(kind).validate_json)
    return Format(hint, pattern and matching(pattern), allows, is_deferred)


def _addresses(sort: str) -> tuple[str, str]:
    v6 = f"{ANY_IPV6}(?:%[a-zA-Z0-9_.-]{{1,32}})?"
    if sort == "address":
        return IPV4, v6
    options = [IPV4]
    for length in range(33):
        whole, bits = divmod(length, 8)
        address, mask = IPV4, ipaddress.IPv4Network((0, length)).netmask
        if sort == "network" and length < 32:  # No host bit is set.
            last = "|".join(map(str, range(0, 256, 256 >> bits)))
            address = rf"(?:(?:{integers(0, 255)})\.){{{whole}}}(?:{last})(?:\.0){{{3 - whole}}}"
        options.append(f"{address}/(?:{length}|{re.escape(str(mask))})")
    return "|".join(options), f"{v6}(?:/(?:{integers(0, 128)}))?"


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
