"""String formats as regular expressions, all of which a string must match. Other formats are plain strings.

Each matches only valid strings, and none that JSON would have to escape. A few valid oddities are left
out: leap seconds, the year 0, quoted mailbox names and punycode.
"""

import re
from collections.abc import Callable
from functools import cache

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
CLOCK = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?"
OFFSET = f"(?:[Zz]|[+-]{_MINUTE})"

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

# Two hyphens as a label's third and fourth characters are kept for punycode.
_EDGE, _INNER = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
_LABEL = f"{_EDGE}(?:{_INNER}{{0,2}}{_EDGE}|{_INNER}(?:{_EDGE}{_INNER}|-{_EDGE}){_INNER}{{0,58}}{_EDGE})?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = (rf"{_ATOM}(?:\.{_ATOM})*@{_HOST}", "[^@]{1,64}@[^@]{1,189}")


def _uri(letters: str, relative: bool) -> tuple[str]:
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
    return (rf"{start}(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?",)


def _uuid(version: str = _HEX, variant: str = _HEX) -> tuple[str]:
    return (f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}",)


_WORLD = "\u00a0-\ud7ff\uf900-\ufdcf"
_POINTER = r'(?:/(?:[^\x00-\x1f"\\/~]|~[01])*)*'
_VARIABLE = r"[a-zA-Z0-9_]+(?:\.[a-zA-Z0-9_]+)*(?:\*|:[1-9][0-9]{0,3})?"

# Formats that only Pydantic names, which the validator must be taught.
OWN_FORMATS = {f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"}

FORMATS: dict[str, tuple[str, ...]] = {
    "date": (DATE,),
    "time": (CLOCK + OFFSET,),
    "date-time": (f"{DATE}[Tt]{CLOCK}{OFFSET}",),
    "duration": (f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",),
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": (_HOST, ".{1,253}"),
    "idn-hostname": (_HOST, ".{1,253}"),
    "ipv4": (IPV4,),
    "ipv6": (IPV6,),
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_WORLD, relative=False),
    "iri-reference": _uri(_WORLD, relative=True),
    "uri-template": (
        rf"(?:[a-zA-Z0-9!#$&()*+,./:;=?@\[\]_~-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    ),
    "json-pointer": (_POINTER,),
    "relative-json-pointer": (f"(?:0|[1-9][0-9]{{0,8}})(?:#|{_POINTER})",),
    "regex": (),  # Not a regular language, so deferred.
    "uuid": _uuid(),
    **OWN_FORMATS,
}


@cache
def format_check(name: str) -> Callable[[str], bool]:
    """The validator's own idea of a format."""
    import jsonschema_rs

    if name in OWN_FORMATS:
        return lambda text: all(re.fullmatch(part, text) for part in OWN_FORMATS[name])
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid
