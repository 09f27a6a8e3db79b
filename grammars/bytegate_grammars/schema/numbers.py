"""Ranges of numbers as Lark terminals, with a bounded number of digits.

Whatever these match is still in range once it is read as a float. A number's *decade* is the power of ten of
its first digit. In the decades between two bounds any digits will do, and in theirs the digits are compared.
"""

import json
import math
import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.schema.domains import Number, Terminal, exact
from bytegate_grammars.schema.formats import LAX_INTEGER

Options = list[list[str]]  # A text must match all the patterns of one.

FLOAT_DIGITS = 15  # A decimal this short survives being read as a float.
_DIGITS = limits.NUMBER_DIGITS
_STEP = (("multipleOf", None),)
_LARGEST = Fraction(10**309)
_LARGEST_FLOAT = exact(sys.float_info.max)
_NO_EXPONENT_IS_LOWER = -999
_MANTISSAS = range(-2, 4)  # The decades of what may stand before an exponent, as in 0.05e2 and 1500e-3.
_MANTISSA_DIGITS = 20  # A model that means a number out of range fills these before it turns to an exponent.
_POINT = rf"(?:\.[0-9]{{1,{_DIGITS}}})"
_ZERO = rf"0(?:\.0{{1,{_DIGITS}}})?"
_ANY_EXPONENT = "(?:[eE][+-]?[0-9]{1,3})?"


@lru_cache(maxsize=1024)
def write_number(domain: Number) -> Terminal | None:
    """None if no number fits."""
    step = domain.step
    if domain.whole:
        step = Fraction(step.numerator if step else 1)
    if step is None:
        text = _lark(spellings(domain) if domain.whole is None else _fractional(domain))
        narrower = [each.terminal for each in domain.formats if each.terminal]
        return Terminal(" & ".join([f"({text})", *narrower]) if narrower else text) if text else None
    low, high = _bound(domain.low, -1), _bound(domain.high, 1)
    first = math.floor(low / step) + 1 if domain.low[1] else math.ceil(low / step)
    last = math.ceil(high / step) - 1 if domain.high[1] else math.floor(high / step)
    if first > last or (domain.whole is False and step.denominator == 1):
        return None
    low, high = first * step, last * step
    if step == 1 and domain.whole:
        lax = _like_floats(first, last, LAX_INTEGER in domain.formats) if domain.formats else []
        return Terminal(_lark([[integers(first, last)], *lax]))
    places = next(places for places in range(400) if (step * 10**places).denominator == 1)
    units = int(step * 10**places)
    # Rounding to a float adds no places, but it may change the last digit.
    reach = Fraction(10**FLOAT_DIGITS - 1, 10**places if units > 1 else 1) // step * step
    low, high = max(low, -reach), min(high, reach)
    if low <= high and domain.whole is not False and places < FLOAT_DIGITS:
        is_power, endings = units == 1, f"[0-9]{{1,{places}}}" if places else "0"
        if units > 1 and step.numerator == 1 and step.denominator <= 100:
            digits = (f"{i * units:0{places}}".rstrip("0") for i in range(1, step.denominator))
            endings, units = "|".join(["0", *digits]), 1
        if 1 < units <= limits.MULTIPLE_OF and (own := _engine_multiples(low, high, step, domain.whole)):
            return Terminal(own)
        point = "" if domain.whole else rf"(?:\.(?:{endings})0*)?"
        digits_kept = with_places(places) if is_power else f"-?[0-9]+{point}"
        least, most = _float_bounds(domain)
        if options := _within(max(least, exact(float(low))), min(most, exact(float(high))), is_power):
            return Terminal(_lark([[*each, digits_kept] for each in options]), _STEP * (units > 1))
    wider = write_number(domain._replace(step=None))
    return wider and Terminal(wider.text, _STEP)


def _engine_multiples(low: Fraction, high: Fraction, step: Fraction, whole: bool | None) -> str | None:
    """Only the engine's own JSON compiler can say "divisible by"."""
    options = {"type": "integer" if whole else "number", "x-guidance": {"whitespace_flexible": False}}
    texts = []
    # Before llguidance 1.8 that takes no minus sign, so the second way writes it apart.
    for sign, least, most in ("", low, high), ('"-" ', max(-high, step), -low):
        numbers = {"minimum": least, "maximum": most, "multipleOf": step}
        schema = {key: int(number) if number % 1 == 0 else float(number) for key, number in numbers.items()}
        texts += [f"{sign}%json {json.dumps(schema | options)}"] * (least <= most)
    text = " | ".join(texts)
    try:
        if step % 1 or step > 1_000:  # It refuses some steps, such as 0.07.
            compile_grammar(f"{HEADER}start: {text}\n")
    except ConstraintError:
        return None
    return text


def _lark(options: Options) -> str:
    return " | ".join(" & ".join(f"/{pattern}/" for pattern in option) for option in options)


def spellings(domain: Number, exponents: bool = True) -> Options:
    """Of every number within the bounds."""
    options = _within(*_float_bounds(domain), exponents)
    if not any(limits.EXACT_INTEGER <= abs(bound) < math.inf for bound, _ in (domain.low, domain.high)):
        return options
    # Here an integer is compared exactly, and any other number once it is rounded.
    first, last = (
        math.ceil(_bound(_inclusive(domain.low, -1), -1)),
        math.floor(_bound(_inclusive(domain.high, 1), 1)),
    )
    return [[*option, ".*[.eE].*"] for option in options] + [[integers(first, last)]] * (first <= last)


def _fractional(domain: Number) -> Options:
    """Those that are plainly no integers."""
    scale = 10 ** (FLOAT_DIGITS - 1)
    low, high = _float_bounds(domain)
    low, high = max(low, Fraction(1 - scale)), min(high, Fraction(scale - 1))
    first, last = math.ceil(low * scale), math.floor(high * scale)
    if first > last or (first == last and first % scale == 0):
        return []
    return [[*option, r"-?[0-9]+\.[0-9]*[1-9]0*", "[-0-9.]{1,16}"] for option in _within(low, high, False)]


def _like_floats(first: int, last: int, with_point: bool) -> Options:
    """12.0 and 12e3, where a float holds them exactly."""
    first, last = max(first, 1 - 10**FLOAT_DIGITS), min(last, 10**FLOAT_DIGITS - 1)
    if first > last:
        return []
    scaled = r"-?[1-9][0-9]{0,5}[eE]\+?0?[0-9]"
    if last - first < 1000:
        options = []
    elif first == -last == 1 - 10**FLOAT_DIGITS:
        options = [[scaled]]
    else:
        options = [[*option, scaled] for option in _within(Fraction(first), Fraction(last), exponents=True)]
    return [[rf"(?:{integers(first, last)})\.00?"]] * with_point + options


def _bound(bound: tuple[float, int], side: int) -> Fraction:
    number = bound[0]
    if isinstance(number, float) and math.isinf(number):
        return _LARGEST if number > 0 else -_LARGEST
    if abs(number) < limits.EXACT_INTEGER:
        return exact(number)
    return side * min(side * exact(number), side * Fraction(number))  # Validators differ on what 1e23 means.


def _inclusive(bound: tuple[float, int], side: int) -> tuple[float, int]:
    """0.99999999999999999 is not below 1 once it is a float."""
    number, nudge = bound
    return math.nextafter(number, -side * math.inf) if nudge and abs(number) < math.inf else number, 0


def _float_bounds(domain: Number) -> tuple[Fraction, Fraction]:
    """The least float in the domain and the greatest."""
    ends = []
    for bound, side in (domain.low, -1), (domain.high, 1):
        number = _inclusive(bound, side)[0]
        if side * (nearest := float(number)) > side * number and isinstance(number, int):
            nearest = math.nextafter(nearest, -side * math.inf)
        ends.append(exact(nearest) if math.isfinite(nearest) else _LARGEST * (1 if nearest > 0 else -1))
    return max(ends[0], -_LARGEST_FLOAT), min(ends[1], _LARGEST_FLOAT)


def _within(low: Fraction, high: Fraction, exponents: bool) -> Options:
    if low == -high:
        signs = [("-?", Fraction(0), high)]
    else:
        signs = [("", max(low, Fraction(0)), high), *[("-", max(-high, Fraction(0)), -low)] * (low < 0)]
    return [
        [f"{sign}(?:{pattern})" for pattern in option]
        for sign, least, most in signs
        if least <= most
        for option in _magnitudes(least, most, exponents)
    ]


def _magnitudes(low: Fraction, high: Fraction, exponents: bool) -> Options:
    if (
        exponents and not low and high == _LARGEST_FLOAT
    ):  # The usual case, in less text for the engine to read.
        small = (
            rf"(?:0|[1-9][0-9]{{0,{_DIGITS - 1}}}){_POINT}?(?:[eE](?:-[0-9]{{1,3}}|\+?[01]?[0-9]{{1,2}}))?"
        )
        large = rf"(?:0|[1-9][0-9]{{0,5}}){_POINT}?[eE]\+?2[0-9]{{2}}|[0-9]{_POINT}?[eE]\+?30[0-7]"
        # Of what lies within a thousandth of the largest float, only that float and its neighbours.
        largest = r"1(?:\.(?:(?:[0-6]|7[0-8]|79[0-6])[0-9]{0,20}|7(?:9(?:7(?:693134862315[0-7]?)?)?)?))?"
        return [[rf"{small}|{large}|{largest}[eE]\+?308"]]
    inner = [] if low else [_ZERO + _ANY_EXPONENT * exponents]
    options: Options = []
    if high:
        (first, least), (last, most) = _digits(low) if low else (_NO_EXPONENT_IS_LOWER, "1"), _digits(high)
        above = [f"[0.]*{_at_least(least)}(?:[eE].*)?"] * (least != "1")
        below = [f"[0.]*{_at_most(most, 1)}(?:[eE].*)?"]
        if high == _LARGEST_FLOAT and first < last:  # No bound of the user's, so not worth its length.
            below = [r"[0.]*1(?:\.?[0-6][0-9.]*)?(?:[eE].*)?|1\.7976931348623157[eE].*"]
        edges = {last: below} | ({first: above + below * (first == last)} if above else {})
        options = [[text, *tests] for at, tests in edges.items() if (text := _decades(at, at, exponents))]
        inner.append(_decades(first + bool(above), last - 1, exponents))
    return [["|".join(filter(None, inner))]] * any(inner) + options


def _digits(number: Fraction) -> tuple[int, str]:
    """Its decade, and its digits from the first that is not 0 to the last."""
    decimal = Decimal(repr(float(number)))
    return decimal.adjusted(), "".join(map(str, decimal.as_tuple().digits)).strip("0")


def _at_most(digits: str, lowest: int = 0) -> str:
    """One or more digits that sort no later than these, with a point anywhere."""
    lower = f"[{lowest}-{int(digits[0]) - 1}][0-9.]*|" * (int(digits[0]) > lowest)
    return f"(?:{lower}{digits[0]}" + (rf"(?:\.?{_at_most(digits[1:])})?)" if digits[1:] else "[0.]*)")


def _at_least(digits: str) -> str:
    higher = f"[{int(digits[0]) + 1}-9][0-9.]*|" * (digits[0] != "9")
    return f"(?:{higher}{digits[0]}" + (rf"\.?{_at_least(digits[1:])})" if digits[1:] else "[0-9.]*)")


def _decades(first: int, last: int, exponents: bool) -> str:
    """Every spelling of the positive numbers in these decades."""
    options = [_plain(first, last)]
    spans = [(decade, decade) for decade in _MANTISSAS] + [(_MANTISSAS.stop, 20)] * (last > 300)
    for least, most in spans if exponents else ():
        if powers := _exponent(first - least, last - most):
            options.append(f"(?:{_plain(least, most, _MANTISSA_DIGITS)}){powers}")
    return "|".join(filter(None, options))


def _plain(first: int, last: int, places: int = _DIGITS) -> str:
    options = []
    if (least := max(first, 0)) <= (most := min(last, _DIGITS - 1)):
        options.append(rf"[1-9][0-9]{{{least},{most}}}(?:\.[0-9]{{1,{places}}})?")
    if (least := max(-last, 1)) <= (most := min(-first, _DIGITS)):
        options.append(rf"0\.0{{{least - 1},{most - 1}}}[1-9][0-9]{{0,{places}}}")
    return "|".join(options)


def with_places(most: int) -> str:
    """A pattern for decimals. An exponent brings no further places, or 1.234 could go on to 1.234e1."""
    scaled = (
        "[0-9]" + rf"\.[0-9]{{{n}}}" * bool(n) + _exponent(n - most, 999) for n in range(min(most, 16) + 1)
    )
    return rf"[+-]?(?:[0-9]*(?:\.[0-9]{{0,{most}}}0*)?|{'|'.join(scaled)})"


def _exponent(low: int, high: int) -> str:
    low = max(low, _NO_EXPONENT_IS_LOWER)
    signs = (r"\+?", max(low, 0), high), ("-", max(-high, 1), -low)
    options = [f"{sign}0?0?(?:{_naturals(least, most)})" for sign, least, most in signs if least <= most]
    return f"[eE](?:{'|'.join(options)})" if options else ""


def integers(low: int, high: int) -> str:
    """A pattern for a range that is not empty."""
    if low == -high < 0:
        return f"0|-?(?:{_naturals(1, high)})"
    positive = _naturals(max(low, 0), high) if high >= 0 else ""
    return "|".join(filter(None, [positive, f"-(?:{_naturals(max(-high, 1), -low)})" * (low < 0)]))


def _naturals(low: int, high: int) -> str:
    options, low = [] if low else ["0"], max(low, 1)
    high = min(high, 10 ** max(_DIGITS, len(str(low)) + 1) - 1)
    shortest, longest = (
        len(str(low - 1).lstrip("0")),
        len(str(high + 1)) - 2,
    )  # Digits after the first, if all fit.
    ranges = [(low, high)]
    if shortest <= longest:
        options.append(f"[1-9][0-9]{{{shortest},{longest}}}")
        ranges = [(low, 10**shortest - 1), (10 ** (longest + 1), high)]
    for prefix, first, last, free in (run for ends in ranges for run in digit_runs(*ends)):
        options.append(f"{prefix or ''}[{first}-{last}]" + f"[0-9]{{{free}}}" * bool(free))
    return "|".join(options)


def digit_runs(low: int, high: int) -> Iterator[tuple[int, int, int, int]]:
    """Splits a range into runs: a prefix, one digit from first to last, and so many free digits."""
    while low <= high:
        free, size = 0, 1
        while low % (size * 10) == 0 and low + size * 10 - 1 <= high:
            free, size = free + 1, size * 10
        prefix, first = divmod(low // size, 10)
        last = min(9, (high + 1) // size - 1 - prefix * 10)
        yield prefix, first, last, free
        low = (prefix * 10 + last + 1) * size
