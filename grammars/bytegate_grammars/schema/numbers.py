"""Ranges of numbers are written here as Lark terminals, with a bounded number of digits.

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
# The usual case, in less text for the engine to read than decades would take. Of what lies within a
# thousandth of the largest float, it has only that float and its neighbours.
_ANY_MAGNITUDE = (
    rf"(?:0|[1-9][0-9]{{0,{_DIGITS - 1}}}){_POINT}?(?:[eE](?:-[0-9]{{1,3}}|\+?[01]?[0-9]{{1,2}}))?"
    rf"|(?:0|[1-9][0-9]{{0,5}}){_POINT}?[eE]\+?2[0-9]{{2}}|[0-9]{_POINT}?[eE]\+?30[0-7]"
    r"|1(?:\.(?:(?:[0-6]|7[0-8]|79[0-6])[0-9]{0,20}|7(?:9(?:7(?:693134862315[0-7]?)?)?)?))?[eE]\+?308"
)


@lru_cache(maxsize=1024)
def write_number(domain: Number) -> Terminal | None:
    """None if no number fits."""
    if domain.whole:
        return _multiples(domain, Fraction(domain.step.numerator if domain.step else 1))
    if domain.step:
        return _multiples(domain, domain.step)
    if not (text := _lark(spellings(domain) if domain.whole is None else _fractional(domain))):
        return None
    narrower = [each.terminal for each in domain.formats if each.terminal]
    return Terminal(" & ".join([f"({text})", *narrower]) if narrower else text)


def _multiples(domain: Number, step: Fraction) -> Terminal | None:
    low, high = _bound(domain.low, -1), _bound(domain.high, 1)
    first = math.floor(low / step) + 1 if domain.low[1] else math.ceil(low / step)
    last = math.ceil(high / step) - 1 if domain.high[1] else math.floor(high / step)
    if first > last or (domain.whole is False and step.denominator == 1):
        return None
    if step == 1 and domain.whole:
        lax = _like_floats(first, last, LAX_INTEGER in domain.formats) if domain.formats else []
        return Terminal(_lark([[integers(first, last)], *lax]))
    places = next(places for places in range(400) if (step * 10**places).denominator == 1)
    units = int(step * 10**places)  # The step, in its last decimal place.
    # Rounding to a float adds no places, but it may change the last digit.
    reach = Fraction(10**FLOAT_DIGITS - 1, 10**places if units > 1 else 1) // step * step
    low, high = max(first * step, -reach), min(last * step, reach)
    if low <= high and domain.whole is not False and places < FLOAT_DIGITS:
        digits, is_exact = _digits_of_multiples(step, places, bool(domain.whole))
        can_divide = not is_exact and units <= limits.MULTIPLE_OF
        if can_divide and (own := _engine_multiples(low, high, step, domain.whole)):
            return Terminal(own, is_rule=True)
        least, most = _float_bounds(domain)
        if options := _within(max(least, exact(float(low))), min(most, exact(float(high))), units == 1):
            return Terminal(_lark([[*each, digits] for each in options]), () if is_exact else _STEP)
    wider = write_number(domain._replace(step=None))
    return wider and Terminal(wider.text, _STEP)


def _digits_of_multiples(step: Fraction, places: int, whole: bool) -> tuple[str, bool]:
    """A pattern that the multiples of `step` match, and whether no other number does."""
    if step * 10**places == 1:
        return with_places(places), True
    is_listed = step.numerator == 1 and step.denominator <= 100  # As 0.25 has the endings 25, 5 and 75.
    if is_listed:
        digits = (f"{int(i * step * 10**places):0{places}}".rstrip("0") for i in range(1, step.denominator))
        endings = "|".join(["0", *digits])
    else:
        endings = f"[0-9]{{1,{places}}}" if places else "0"
    return "-?[0-9]+" if whole else rf"-?[0-9]+(?:\.(?:{endings})0*)?", is_listed


def _engine_multiples(low: Fraction, high: Fraction, step: Fraction, whole: bool | None) -> str | None:
    """Only the engine's own JSON compiler can say "divisible by"."""
    options = {"type": "integer" if whole else "number", "x-guidance": {"whitespace_flexible": False}}
    texts = []
    # Before llguidance 1.8 that takes no minus sign, so the second way writes it apart.
    for sign, least, most in ("", low, high), ('"-" ', max(-high, step), -low):
        numbers = {"minimum": least, "maximum": most, "multipleOf": step}
        schema = {key: int(number) if number % 1 == 0 else float(number) for key, number in numbers.items()}
        if least <= most:
            texts.append(f"{sign}%json {json.dumps(schema | options)}")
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
    """The spellings of every number within the bounds."""
    options = _within(*_float_bounds(domain), exponents)
    if not any(limits.EXACT_INTEGER <= abs(bound) < math.inf for bound, _ in (domain.low, domain.high)):
        return options
    # Here an integer is compared exactly, and any other number once it is rounded.
    first = math.ceil(_bound(_inclusive(domain.low, -1), -1))
    last = math.floor(_bound(_inclusive(domain.high, 1), 1))
    rounded = [[*option, ".*[.eE].*"] for option in options]
    return [*rounded, [integers(first, last)]] if first <= last else rounded


def _fractional(domain: Number) -> Options:
    """The spellings within the bounds that are plainly no integers."""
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
    return [[rf"(?:{integers(first, last)})\.00?"], *options] if with_point else options


def _bound(bound: tuple[float, int], side: int) -> Fraction:
    """The number of a lower bound (`side` -1) or an upper one (1), exactly."""
    number = bound[0]
    if isinstance(number, float) and math.isinf(number):
        return _LARGEST if number > 0 else -_LARGEST
    if abs(number) < limits.EXACT_INTEGER:
        return exact(number)
    return side * min(side * exact(number), side * Fraction(number))  # Validators differ on what 1e23 means.


def _inclusive(bound: tuple[float, int], side: int) -> tuple[float, int]:
    """Moves an exclusive bound to the next float inside: as a float, 0.99999999999999999 is not below 1."""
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
    """The spellings of the numbers from `low` to `high`."""
    signs = [("-?" if low == -high else "", max(low, Fraction(0)), high)]
    if low < 0 and low != -high:
        signs.append(("-", max(-high, Fraction(0)), -low))
    return [
        [f"{sign}(?:{pattern})" for pattern in option]
        for sign, least, most in signs
        if least <= most
        for option in _magnitudes(least, most, exponents)
    ]


def _magnitudes(low: Fraction, high: Fraction, exponents: bool) -> Options:
    """The same for numbers from 0 up."""
    if exponents and not low and high == _LARGEST_FLOAT:
        return [[_ANY_MAGNITUDE]]
    zero = "" if low else _ZERO + (_ANY_EXPONENT if exponents else "")
    if not high:
        return [[zero]]
    first, least = _digits(low) if low else (_NO_EXPONENT_IS_LOWER, "1")
    last, most = _digits(high)
    tests = {last: [f"[0.]*{_at_most(most, 1)}(?:[eE].*)?"]}  # For the decades in which digits are compared.
    if high == _LARGEST_FLOAT and first < last:  # No bound of the user's, so not worth its length.
        tests[last] = [r"[0.]*1(?:\.?[0-6][0-9.]*)?(?:[eE].*)?|1\.7976931348623157[eE].*"]
    if least != "1":
        tests.setdefault(first, []).insert(0, f"[0.]*{_at_least(least)}(?:[eE].*)?")
        first += 1
    edges = [[text, *tests[decade]] for decade in tests if (text := _decades(decade, decade, exponents))]
    inner = _either(zero, _decades(first, last - 1, exponents))
    return [[inner], *edges] if inner else edges


def _either(*patterns: str) -> str:
    return "|".join(filter(None, patterns))


def _digits(number: Fraction) -> tuple[int, str]:
    """The decade of `number`, and its digits from the first that is not 0 to the last."""
    decimal = Decimal(repr(float(number)))
    return decimal.adjusted(), "".join(map(str, decimal.as_tuple().digits)).strip("0")


def _at_most(digits: str, lowest: int = 0) -> str:
    """One or more digits that sort no later than these, with a point anywhere."""
    lower = f"[{lowest}-{int(digits[0]) - 1}][0-9.]*|" if int(digits[0]) > lowest else ""
    return f"(?:{lower}{digits[0]}" + (rf"(?:\.?{_at_most(digits[1:])})?)" if digits[1:] else "[0.]*)")


def _at_least(digits: str) -> str:
    higher = f"[{int(digits[0]) + 1}-9][0-9.]*|" if digits[0] != "9" else ""
    return f"(?:{higher}{digits[0]}" + (rf"\.?{_at_least(digits[1:])})" if digits[1:] else "[0-9.]*)")


def _decades(first: int, last: int, exponents: bool) -> str:
    """Every spelling of the positive numbers in these decades."""
    options = [_plain(first, last)]
    spans = [(decade, decade) for decade in _MANTISSAS]
    if last > 300:  # With no upper bound to speak of, longer mantissas can share one pattern.
        spans.append((_MANTISSAS.stop, 20))
    for least, most in spans if exponents else ():
        if powers := _exponent(first - least, last - most):
            options.append(f"(?:{_plain(least, most, _MANTISSA_DIGITS)}){powers}")
    return _either(*options)


def _plain(first: int, last: int, places: int = _DIGITS) -> str:
    """The same without an exponent."""
    options = []
    if (least := max(first, 0)) <= (most := min(last, _DIGITS - 1)):
        options.append(rf"[1-9][0-9]{{{least},{most}}}(?:\.[0-9]{{1,{places}}})?")
    if (least := max(-last, 1)) <= (most := min(-first, _DIGITS)):
        options.append(rf"0\.0{{{least - 1},{most - 1}}}[1-9][0-9]{{0,{places}}}")
    return "|".join(options)


def with_places(most: int) -> str:
    """A pattern for decimals. An exponent brings no further places, or 1.234 could go on to 1.234e1."""
    mantissas = ["[0-9]", *(rf"[0-9]\.[0-9]{{{places}}}" for places in range(1, min(most, 16) + 1))]
    scaled = (mantissa + _exponent(places - most, 999) for places, mantissa in enumerate(mantissas))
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
    return _either(positive, f"-(?:{_naturals(max(-high, 1), -low)})" if low < 0 else "")


def _naturals(low: int, high: int) -> str:
    options, low = [] if low else ["0"], max(low, 1)
    high = min(high, 10 ** max(_DIGITS, len(str(low)) + 1) - 1)
    # The counts of digits after the first with which every number is in range.
    shortest, longest = len(str(low - 1).lstrip("0")), len(str(high + 1)) - 2
    ranges = [(low, high)]
    if shortest <= longest:
        options.append(f"[1-9][0-9]{{{shortest},{longest}}}")
        ranges = [(low, 10**shortest - 1), (10 ** (longest + 1), high)]
    for prefix, first, last, free in (run for ends in ranges for run in digit_runs(*ends)):
        options.append(f"{prefix or ''}[{first}-{last}]" + (f"[0-9]{{{free}}}" if free else ""))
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
