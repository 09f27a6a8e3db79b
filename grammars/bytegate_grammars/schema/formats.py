"""A format is a rule for strings that has a name, such as "date". An unknown one allows any string.

Unless it is deferred, a format's terminal matches only valid strings. Those of JSON Schema leave out a few
valid oddities: leap seconds, the year 0, quoted mailbox names and punycode.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache


@dataclass(frozen=True, eq=False)
class Format:
    hint: str  # What the sketch says of it.
    terminal: str  # Lark for the characters, of which JSON escapes none. Empty for any.
    allows: Callable[[str], bool]  # The validator's own verdict.
    is_deferred: bool = False
    is_bounded: bool = False  # By limits that the user has set.
    is_number: bool = False  # The same digits may stand without quotes, and mean the same.


def matching(*patterns: str) -> str:
    """A terminal for what matches them all."""
    return " & ".join("/" + pattern.replace("/", r"\/") + "/" for pattern in patterns)


# On an integer, one allows 12e3 and the other 12.0 too.
SCALED_INTEGER, LAX_INTEGER = Format("", "", bool), Format("", "", bool)

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{MINUTE}:[0-5][0-9](?:\.[0-9]{{1,20}})?(?:[Zz]|[+-]{MINUTE})"

_N = "[0-9]{1,9}"
_HOURS = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = _HEX + "{1,4}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


IPV6 = "(?:{})".format(
    "|".join(
        [f"{_GROUP}(?::{_GROUP}){{7}}", f"::(?:[fF]{{4}}:)?{IPV4}"]
        + [f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)]
    )
)
_BEFORE_IPV4 = "|".join(f"{_groups(before)}::(?:{_GROUP}:){{0,{5 - before}}}" for before in range(6))
ANY_IPV6 = f"(?:{IPV6}|(?:(?:{_GROUP}:){{6}}|{_BEFORE_IPV4}){IPV4})"

# Two hyphens as a label's third and fourth characters are kept for punycode.
_EDGE, _INNER = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
_LABEL = f"{_EDGE}(?:{_INNER}{{0,2}}{_EDGE}|{_INNER}(?:{_EDGE}{_INNER}|-{_EDGE}){_INNER}{{0,58}}{_EDGE})?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = (rf"{_ATOM}(?:\.{_ATOM})*@{_HOST}", "[^@]{1,64}@[^@]{1,189}")


def _uri(letters: str, relative: bool) -> str:
    def char(more: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    host = rf"(?:{char(':')}*@)?(?:{char('')}*|\[{IPV6}\])(?::[0-9]{{0,5}})?"
    rest = f"{char(':@/')}*"
    rooted = f"//{host}(?:/{rest})?|/(?:{char(':@')}{rest})?"
    scheme = "[a-zA-Z][a-zA-Z0-9+.-]*:"
    if relative:
        start = f"(?:(?:{scheme})?(?:{rooted})?|{scheme}{char(':@')}{rest}|{char('@')}+(?:/{rest})?)"
    else:
        start = f"{scheme}(?:{rooted}|{char(':@')}{rest})?"
    return rf"{start}(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


def uuid(version: object = None) -> str:
    version, variant = (version, "[89abAB]") if version else (_HEX, _HEX)
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_WORLD = "\u00a0-\ud7ff\uf900-\ufdcf\U00010000-\U0001fffd\U00020000-\U0002fffd"
WORLD_LABEL = f"[a-zA-Z0-9{_WORLD}-]{{1,63}}"
_WORLD_HOST = rf"{WORLD_LABEL}(?:\.{WORLD_LABEL})*"
WORLD_MAILBOX = rf"[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~.{_WORLD}-]{{1,64}}@"
_POINTER = r'(?:/(?:[^\x00-\x1f"\\/~]|~[01])*)*'
_VARIABLE = r"[a-zA-Z0-9_]+(?:\.[a-zA-Z0-9_]+)*(?:\*|:[1-9][0-9]{0,3})?"

_TEMPLATE = (
    rf"(?:[a-zA-Z0-9!#$&()*+,./:;=?@\[\]_~-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
)

# Stand-ins for the stretches of a source, with and without JSON's escapes. No user's text is spelled so.
QUOTE_MARK = r"(?:\x{51}){0}"
_ANY_QUOTE = rf'(?:[^"\\\x00-\x1f]|\\["\\bfnrt])+{QUOTE_MARK}'
QUOTED, RAW_QUOTED = matching(_ANY_QUOTE), matching(f"(?s:.+){QUOTE_MARK}")

# By name: the hint, and the patterns that a string must all match.
PATTERNS: dict[str, tuple[str, ...]] = {
    "quote": ("exact words from the text", _ANY_QUOTE),
    "date": ("date string (YYYY-MM-DD)", DATE),
    "time": ("time string (hh:mm:ss, then Z or +hh:mm)", _TIME),
    "date-time": ("date-time string (YYYY-MM-DDThh:mm:ss, then Z or +hh:mm)", f"{DATE}[Tt]{_TIME}"),
    "duration": ("duration string (PnDTnHnMnS)", f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)"),
    "email": ("email string", *_EMAIL),
    "idn-email": ("email string", WORLD_MAILBOX + _WORLD_HOST),
    "hostname": ("hostname string", _HOST, ".{1,253}"),
    "idn-hostname": ("hostname string", _WORLD_HOST),
    "ipv4": ("IPv4 address string", IPV4),
    "ipv6": ("IPv6 address string", ANY_IPV6),
    "uri": ("URL string", _uri("", relative=False)),
    "uri-reference": ("URL or path string", _uri("", relative=True)),
    "iri": ("URL string", _uri(_WORLD, relative=False)),
    "iri-reference": ("URL or path string", _uri(_WORLD, relative=True)),
    "uri-template": ("URI template string", _TEMPLATE),
    "json-pointer": ("JSON pointer string", _POINTER),
    "relative-json-pointer": ("relative JSON pointer string", f"(?:0|[1-9][0-9]{{0,8}})(?:#|{_POINTER})"),
    "regex": ("regular expression string",),
    "uuid": ("UUID string", uuid()),
    **{f"uuid{version}": (f"UUID{version} string", uuid(version)) for version in "1345678"},
}


@cache
def standard_format(name: str) -> Format:
    hint, *patterns = PATTERNS[name]

    @cache
    def validator() -> Callable[[str], object]:
        import jsonschema_rs

        if re.fullmatch("uuid.", name):  # Only Pydantic's schemas name these.
            return re.compile(patterns[0]).fullmatch
        return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid

    is_deferred = name in ("regex", "idn-email", "idn-hostname")
    return Format(hint, matching(*patterns), lambda text: bool(validator()(text)), is_deferred)


@cache
def local_format(name: str) -> Format:
    """In it a time needs no offset, since texts seldom print one."""
    standard = standard_format(name)
    if "time" not in name:
        return standard
    return replace(standard, allows=lambda text: standard.allows(text) or standard.allows(f"{text}Z"))
