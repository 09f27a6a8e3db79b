"""Ranges of numbers as regular expressions, with a bounded number of digits.

Whatever these match is still in range once it is read as a float.
"""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.schema.domains import Number, Terminal, exact

DIGITS = 20  # Before the point, and after it, unless the bounds need more.
FLOAT_DIGITS = 15  # A decimal this short survives being read as a float.
_STEP = (("multipleOf", None),)
_LARGEST = Fraction(10**309)
_FRACTIONAL = r"/-?[0-9]+\.[0-9]*[1-9]0*/ & /[-0-9.]{1,16}/"


@lru_cache(maxsize=1024)
def write_number(domain: Number) -> Terminal | None:
    """None if no number fits."""
    step = domain.step
    if domain.whole:
        step = Fraction(step.numerator if step else 1)
    if step is None:
        return _free(domain)
    low, high = _bound(domain.low, -1), _bound(domain.high, 1)
    first = math.floor(low / step) + 1 if domain.low[1] else math.ceil(low / step)
    last = math.ceil(high / step) - 1 if domain.high[1] else math.floor(high / step)
    if first > last or (domain.whole is False and step.denominator == 1):
        return None
    low, high = first * step, last * step
    if step == 1 and domain.whole:
        return Terminal(f"/{_signed(low, high, 0)}/")
    places = next(places for places in range(400) if (step * 10**places).denominator == 1)
    units = int(step * 10**places)
    reach = Fraction(10**FLOAT_DIGITS - 1, 10**places) // step * step
    low, high = max(low, -reach), min(high, reach)
    if low <= high and domain.whole is not False and places < FLOAT_DIGITS:
        if units == 1 and places:
            return Terminal(f"/{_signed(low, high, places)}/")
        if step.numerator == 1 and step.denominator <= 100:
            digits = (f"{i * units:0{places}}".rstrip("0") for i in range(1, step.denominator))
            endings = "|".join(["0", *digits])
            return Terminal(rf"/{_signed(low, high, places + 1)}/ & /-?[0-9]+(?:\.(?:{endings})0*)?/")
        if units <= limits.MULTIPLE_OF and (text := _engine_multiples(low, high, step, domain.whole)):
            return Terminal(text)
        return Terminal(f"/{_signed(low, high, places)}/", _STEP)
    wider = write_number(domain._replace(step=None))
    return wider and Terminal(wider.text, _STEP)


def _engine_multiples(low: Fraction, high: Fraction, step: Fraction, whole: bool | None) -> str | None:
    """Only the engine's own JSON compiler can say "divisible by"."""
    numbers = {"minimum": low, "maximum": high, "multipleOf": step}
    schema = {key: int(number) if number % 1 == 0 else float(number) for key, number in numbers.items()}
    options = {"type": "integer" if whole else "number", "x-guidance": {"whitespace_flexible": False}}
    text = f"%json {json.dumps(schema | options)}"
    try:
        if step % 1 or step > 1_000:  # It refuses some steps, such as 0.07.
            compile_grammar(f"{HEADER}start: {text}\n")
    except ConstraintError:
        return None
    return text


def _free(domain: Number) -> Terminal | None:
    low, high = _float_bound(domain.low, -1), _float_bound(domain.high, 1)
    if low > high:
        return None
    if domain.whole is False:
        plain = _signed(low, high, FLOAT_DIGITS - 1)
        halves = math.floor(2 * high) - math.ceil(2 * low) + 1
        return (
            Terminal(f"/{plain}/ & {_FRACTIONAL}") if plain and (halves > 1 or low % 1 or high % 1) else None
        )
    for places in DIGITS, 350:
        if plain := _signed(low, high, places, exponents=True):
            return Terminal(f"/{plain}/")
    return None


def _bound(bound: tuple[float, int], side: int) -> Fraction:
    number = bound[0]
    if isinstance(number, float) and math.isinf(number):
        return side * _LARGEST
    if abs(number) < limits.EXACT_INTEGER:
        return exact(number)
    return side * min(side * exact(number), side * Fraction(number))  # Validators differ on what 1e23 means.


def _float_bound(bound: tuple[float, int], side: int) -> Fraction:
    """An inclusive bound. 0.99999999999999999 is not below 1 once it is a float."""
    number, nudge = bound
    if nudge and not (isinstance(number, float) and math.isinf(number)):
        number = math.nextafter(number, -side * math.inf)
        if math.isinf(number):
            return -2 * side * _LARGEST
    return _bound((number, 0), side)


def _signed(low: Fraction, high: Fraction, places: int, exponents: bool = False) -> str:
    def magnitudes(low: Fraction, high: Fraction) -> str:
        options = [*_plain(low, high, places), *(_scientific(low, high) if exponents else ())]
        return "|".join(options)

    zero = Fraction(0)
    positive = magnitudes(max(low, zero), high) if high >= 0 else ""
    negative = magnitudes(max(-high, zero if places else Fraction(1)), -low) if low < 0 else ""
    if positive and positive == negative:
        return f"-?(?:{positive})"
    return "|".join(filter(None, [positive, negative and f"-(?:{negative})"]))


def _plain(low: Fraction, high: Fraction, places: int) -> Iterator[str]:
    """Non-negative numbers with no exponent."""
    first = math.ceil(low)
    last = min(math.floor(high), 10 ** max(DIGITS, len(str(first)) + 1) - 1)
    if places:
        scale = 10**places
        start, end = math.ceil(low * scale), min(math.floor(high * scale), 10**FLOAT_DIGITS * scale - 1)
        first = max(first, 10**FLOAT_DIGITS)
        while start <= end:
            whole, part = divmod(start, scale)
            if part == 0 and end - start >= scale - 1:
                stop = (end + 1) // scale
                yield rf"(?:{_integers(whole, stop - 1)})(?:\.[0-9]{{1,{places}}})?"
            else:
                stop = whole + 1
                digits = _fractions(part, min(end - whole * scale, scale - 1), places)
                yield rf"{whole}(?:\.(?:{digits})){'' if part else '?'}"
            start = stop * scale
    if first <= last:
        yield _integers(first, last)


def _scientific(low: Fraction, high: Fraction) -> Iterator[str]:
    """Each power of ten that lies well inside the range."""
    first = max(-307, math.ceil(_log(2 * low))) if low else -307
    last = min(307, math.floor(_log(high / 2)) - 1) if high else -308
    signs = [(r"\+?", max(first, 0), last), ("-", max(-last, 1), -first)]
    if first == -last:  # The usual case, in half the text: the engine is slow to read a pattern.
        signs = [("[+-]?", 0, last)]
    if options := [f"{sign}0?(?:{_integers(a, b)})" for sign, a, b in signs if a <= b]:
        yield rf"[1-9](?:\.[0-9]{{1,{DIGITS}}})?[eE](?:{'|'.join(options)})"


def _log(number: Fraction) -> float:
    return math.log10(number.numerator) - math.log10(number.denominator)


def _integers(low: int, high: int) -> str:
    options = [] if low else ["0"]
    lengths = []
    for prefix, first, last, free in digit_runs(max(low, 1), high):
        if (prefix, first, last) == (0, 1, 9):
            lengths.append(free)
        else:
            options.append(f"{prefix or ''}[{first}-{last}]" + f"[0-9]{{{free}}}" * bool(free))
    if lengths:
        options.append(f"[1-9][0-9]{{{lengths[0]},{lengths[-1]}}}")
    return "|".join(options)


def _fractions(low: int, high: int, places: int) -> str:
    """The digits after the point, which read as `places` digits once zeros are added."""
    options = []
    for prefix, first, last, free in digit_runs(10**places + low, 10**places + high):
        digits = str(prefix)[1:]
        options.append(f"{digits}[{first}-{last}][0-9]{{0,{free}}}")
        if first == 0 and digits:
            stem = digits.rstrip("0")
            options.append(f"{stem}0{{{int(not stem)},{len(digits) - len(stem)}}}")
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
