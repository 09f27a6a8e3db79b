r"""What a model means by text that is no valid JSON, or no valid value.

    12,50  ->  12.50        7 July 2021  ->  2021-07-07        C:\Users  ->  C:\\Users

Some texts have two readings, such as 12,500 and 03/04/2021. These functions know no model and no mask.
"""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from typing import NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.json_text import dump_json
from bytegate_grammars.schema.domains import Constants, Domain, Number, exact

WINDOWS_PATH = re.compile(rb"(?<![\w\\])(?:[A-Za-z]:|\\\\[\w.$-]+)(?:\\[\w.$-]+)+\\?")

_SIGN = rb'"?(?:\$|\xc2\xa3|\xe2\x82\xac)?(?P<sign>[-+]?)'  # Perhaps after a dollar, pound or euro sign.
_MARK = rb"[.,'_ ]|\xc2\xa0|\xe2\x80\xaf"  # Between digits. The last two are no-break spaces.
_NUMBER = _SIGN + rb"(?P<digits>\.?\d+(?:(?:%s)\d+)*)(?P<exponent>(?:[eE][-+]?\d{1,3})?)"
_NUMBER_IN_ARRAY, _OTHER_NUMBER = re.compile(_NUMBER % rb"[.'_]"), re.compile(_NUMBER % _MARK)
_MAY_GO_ON = re.compile(rb"[eE][-+]?| ?[-/:^*]? ?|[\x80-\xff]{1,2}|" + _MARK)
_GOES_ON = re.compile(rb" ?(?:[-/:^*x] ?\d|[kKM]\b|thousand|[mb]illion)")
_WHOLE_PART = re.compile(r"\d*|[1-9]\d{0,2}(?:\D\d{2,3})*\D\d{3}")  # India groups in twos.
_DATES = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"]
_DATES += ["%d %m %y", "%m %d %y", "%y %m %d", "%d %B %y", "%d %b %y"]
_TIMES = ("%H %M", "%H %M %S", "%I %M %p", "%I %p")
_MOST_PLACES = 15  # A float holds no more digits.
_MOST_TRIED = 3 * _MOST_PLACES + 3  # All that one range offers.
_ESCAPE = re.compile(
    rb'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}|(?:u[0-9a-fA-F]{0,3})?\Z)|(?P<invalid>\\.?|[\x00-\x1f])', re.DOTALL
)


class WrittenNumber(NamedTuple):
    text: bytes = b""  # Empty if there is no number.
    after: bytes = b""
    may_go_on: bool = False  # What comes after `after` could still be part of it.
    sign: str = ""
    digits: str = ""
    exponent: str = ""

    @property
    def is_cut(self) -> bool:
        """Whether its readings leave some of it out, as of 1/2 or 3 million."""
        return not read_digits(self.digits) or bool(_GOES_ON.match(self.after))

    def readings(self, domains: list[Domain]) -> list[str]:
        found = read_digits(self.digits) or read_digits(re.split(r"(?<=\d)\D", self.digits)[0])
        if re.fullmatch(r"\d+\.\d+", self.digits):
            found = found[:1]  # JSON's own spelling has JSON's meaning.
        elif not any(isinstance(each, Number) and not each.whole for each in domains):
            found = [each for each in found if "." not in each] or found
        return [self.sign + each + self.exponent for each in found]


def find_number(text: bytes, in_array: bool) -> WrittenNumber:
    """The number that begins `text`, as people write one. In an array, a comma always parts two items."""
    text = text.lstrip()
    if not (found := (_NUMBER_IN_ARRAY if in_array else _OTHER_NUMBER).match(text)):
        return WrittenNumber(may_go_on=bool(re.fullmatch(_SIGN + rb"\.?", text)))
    after = text[found.end() :]
    may_go_on = bool(_MAY_GO_ON.fullmatch(after)) and not (in_array and after == b",")
    sign, digits, exponent = (part.decode() for part in found.groups())
    return WrittenNumber(found[0], after, may_go_on, sign.strip("+"), digits, exponent)


def read_digits(digits: str) -> list[str]:
    """JSON's spellings of digits that have marks between them: with a decimal point, then a decimal comma."""
    readings = []
    for mark in ".,":
        whole, _, fraction = digits.partition(mark)
        if _WHOLE_PART.fullmatch(whole) and re.fullmatch(r"\d*", fraction):
            plain = re.sub(r"\D", "", whole).lstrip("0") or "0"
            readings.append(f"{plain}.{fraction}" if fraction else plain)
    return [*dict.fromkeys(readings)]


def spellings(reading: str, domains: Iterable[Domain]) -> Iterator[tuple[bytes, bool]]:
    """A number as it is, then the nearest that the domains allow. Each says whether it is the same number."""
    yield reading.encode(), True
    number = json.loads(reading) if len(reading) < limits.NUMBER_DIGITS else float(reading)
    number = max(min(number, sys.float_info.max), -sys.float_info.max)
    nearby = {each for domain in domains for each in _around(number, domain)}
    for each in sorted(nearby, key=lambda each: (abs(exact(each) - exact(number)), -abs(each)))[:_MOST_TRIED]:
        yield json.dumps(each).encode(), each == number


def _around(number: float, domain: Domain) -> Iterator[float]:
    if isinstance(domain, Constants):
        yield from (value for value in domain.values.values() if type(value) in (int, float))
    elif isinstance(domain, Number):
        inside = min(max(number, domain.low[0]), domain.high[0])
        nearby = [inside, math.nextafter(inside, math.inf), math.nextafter(inside, -math.inf)]
        # A Decimal may limit its places in a way that only the grammar knows.
        places = range(_MOST_PLACES if domain.formats and not domain.whole else 1)
        for step in [domain.step] if domain.step else [Fraction(1, 10**count) for count in places]:
            nearby += (float((round(exact(inside) / step) + more) * step) for more in (-1, 0, 1))
        yield from filter(domain.allows, (int(each) if each % 1 == 0 else each for each in nearby))


def read_date_or_time(text: str) -> list[str]:
    """ISO spellings. Nothing is added, so a date without its year has none."""
    words = " ".join(re.findall(r"\d+|[^\W\d]+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", text)))
    is_time = ":" in text or words.lower().endswith((" am", " pm"))
    readings = []
    for layout in _TIMES if is_time else _DATES:
        with suppress(ValueError):
            moment = datetime.strptime(words, layout)
            readings.append((moment.time() if is_time else moment.date()).isoformat())
    return [*dict.fromkeys(readings)]


def escaped(text: bytes) -> bytes:
    """Bytes as they stand in a JSON string, even if they end inside a character."""
    return dump_json(text.decode("latin-1"))[1:-1].encode("latin-1")


def has_stray_backslash(text: bytes) -> bool:
    """Whether part of a JSON string has a backslash that begins no escape."""
    return any(
        found[0] != rb"\'" and (found["invalid"] or b"")[:1] == b"\\" for found in _ESCAPE.finditer(text)
    )


def with_valid_escapes(text: bytes) -> bytes:
    """Part of a JSON string, with each control character and stray backslash escaped."""

    def repair(found: re.Match[bytes]) -> bytes:
        if not found["invalid"]:
            return found[0]
        return b"'" if found[0] == rb"\'" else escaped(found[0])

    return _ESCAPE.sub(repair, text)
