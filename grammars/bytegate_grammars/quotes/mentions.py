"""Patterns find the dates, times and numbers that a text prints, and Babel and dateparser read them.

    "Paid 1.250,00 € on 03.04.2021, due 28.04.2021"  ->  1250.00, 2021-04-03, 2021-04-28

`03.04.2021` has a reading for each convention. The locale settles it, or else the text's other values do.
"""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple
from unicodedata import normalize

import regex
from babel import Locale, UnknownLocaleError
from babel.numbers import NumberFormatError, get_decimal_symbol, parse_decimal
from dateparser.date import DateDataParser

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.quotes.source import Span

Readings = dict[str, str]  # By convention: a decimal mark, or an order such as "dmy".
Values = tuple[str, ...]

_LANGUAGES = ("en", "de", "es", "fr", "id", "it", "nl", "pl", "pt", "ru", "sv", "tr")  # Without a locale.
_PARSING = threading.Lock()  # dateparser keeps its state in shared objects.
_MAJORITY = 2  # A convention needs more than this many times the votes of any other.

_DIGITS = r"\d+(?:[.,'’٫٬\xa0\u202f\u2009]\d+)*|(?<![\w.])\.\d+"
_SPACED_DIGITS = r"(?<![\d.,])\d{1,3}(?: \d{3})+(?:[.,]\d+)?(?!\d)"
_SIGN = regex.compile(r"(?<![\w)%-])[-−–](?:[A-Z]{0,3}\p{Sc} ?|[A-Z]{2,3} ?)?\Z").search
_LONGEST_SIGN = len("-HKD$ ")
_MINUS_AFTER = regex.compile(r"[-−](?![\w-]| ?\p{Sc}?\d)").match
_IN_BRACKETS = regex.compile(r"(?<=(\((?:[A-Z]{0,3}\p{Sc} ?)?))\d+[.,][\d.,]+(?: ?\p{Sc})?\)").match
_CURRENCY = regex.compile(r"(?:\b[A-Z]{0,3}\p{Sc}|\p{Sc}|\b[A-Z]{2,3}) ?\Z").search
_UNIT = regex.compile(r"[ \xa0]?(?:[\p{Sc}%]|\p{L}{1,3}\b)").match
_SCALES = {"k": 3, "thousand": 3, "m": 6, "million": 6, "b": 9, "bn": 9, "billion": 9, "trillion": 12}
_SCALE = regex.compile(  # Only in a sum of money is "m" no metre.
    r"(?:[kKM]|(?<=\p{Sc} ?[\d.,]+)[mbB]|\s?(?:bn|[Tt]housand|(?:[MmBb]|[Tt]r)illion))\b"
).match
_POWERS = dict(zip("十百千万萬億亿백천만억", (1, 2, 3, 4, 4, 8, 8, 2, 3, 4, 8), strict=True))
_POWER = rf"(?!千[克米瓦卡])[{''.join(_POWERS)}兆]"  # 千克 is a kilogram. 兆 differs by country.
_WITH_POWER = re.compile(
    rf"(?<!\d)(?<!\d[.,])(?:(?a:(?<![\w.])\d[\d.,]*[eE][-+]?\d+\b)|(?:\d[\d.,]*(?:{_POWER})+)+\d*)"
)
_FULL_WIDTH = re.compile("－?[０-９](?:[，．：／－]?[０-９])*－?")
_NUMBER_LOCALES = {".": ("en_US", "en_IN"), ",": ("de_DE",)}  # India groups in twos.

_DAY, _YEAR = r"\d\d?(?:\p{L}{1,2}|[.º°])??", r"(?:\d{4}|\d\d)"
_MONTH = r"(?P<month>\p{L}[\p{L}\p{M}]{2,})\.?"
_GAP = r"(?:,?\s{1,3}(?:(?:of|del?)\s)?|[-/.])?"
_WORDED = rf"{_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?"
_WORDED_DATE = rf"(?:(?<!\d[:.]?)(?:{_WORDED})|\b{_MONTH}\s{{0,3}}{_DAY},?\s{{1,3}}{_YEAR})(?![.:]?\d)"
_NUMERIC_DATE = (
    r"(?<!\d[./]?)(?:\d{4}|\d\d?)(?P<mark>[-/]|\. ?)\d\d?(?P=mark)(?:\d{4}|\d\d?)(?![./]?\d)"
    r"|\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]|(?<!\w)(?:19|20)\d{6}(?!\d)"
)
_HALF = r"(?:[^\S\r\n]{0,3}[aA]|\s{0,3}[pP])(?:\.\s?[mM]\b\.?|[mM]\b)"  # "Am" may begin a German line.
_OFFSET = r"(?:0\d|1[0-4]):?[0-5]\d"
# A minus may make a range, as in 9:00-12:30, and so needs seconds or ISO's "T" before it.
_ZONE = (
    rf"Z\b|(?:\+|(?<=T\d\d:\d\d)-|(?<=:\d\d:[\d.]+)(?:-| \+| -(?=\d{{4}}))){_OFFSET}"
    r"|\s(?:UTC|GMT)(?:(?: ?\+|-)\d\d?(?::?\d\d)?)?"
)
# Each with the first of the twelve hours that it may mean.
_DAY_PARTS = {"中午": 10, "晚上": 17} | dict.fromkeys(("上午", "早上", "凌晨", "午前", "오전"), 0)
_DAY_PARTS |= dict.fromkeys(("下午", "傍晚", "午後", "오후"), 12)
_RANGE = regex.compile(r" ?(?:[-–—~～〜至到]|to|until|till|and|or) ?").fullmatch
_NOUN_AFTER_AM = regex.compile(r"(?<= am) (\p{Lu}\p{Ll}+|\d\d?\.(?=[ \d]))").match
_TIME = (
    rf"(?:(?P<part>{'|'.join(_DAY_PARTS)}) ?)?(?<!\d[:.]?)"
    rf"(?P<clock>\d\d?:\d\d(?::\d\d(?:\.\d{{1,9}})?)?(?:{_HALF})?(?:{_ZONE})?"
    rf"|\d\d?(?:\.\d\d)?{_HALF}|\d\d?h\d\d|\d\d?\.\d\d(?= ?(?:Uhr|uur|hrs?)\b))(?!:?\d)"
)
_BETWEEN_DATE_AND_TIME = regex.compile(r"[\s,@|-]{0,4}(?:\p{L}{1,4}:?\s{0,3}){0,2}").fullmatch


class Mention(NamedTuple):
    span: Span
    readings: Values  # As JSON has them, without quotes. Several if nothing settles it.
    wider: tuple[Span, ...] = ()  # It with its currency or unit, which a model may copy too.


def find_mentions(text: str, kind: str, locale_name: str | None) -> list[Mention]:
    """`kind` is "number", "date", "time" or "date-time"."""
    try:
        locale = Locale.parse(str(locale_name).replace("-", "_")) if locale_name is not None else None
    except (ValueError, UnknownLocaleError):
        raise ConstraintError(f"The locale {locale_name!r} is not known: use one such as 'en_GB'.") from None
    finder = {"number": _numbers, "date": _dates, "time": _times, "date-time": _dates_with_times}[kind]
    return sorted(finder(_FULL_WIDTH.sub(lambda wide: normalize("NFKC", wide[0]), text), locale))


def _settled(found: dict[Span, Readings], given: str | None) -> Iterator[Mention]:
    """A value with one reading votes for its convention, and so does a reading that is printed elsewhere."""
    certain = {value for each in found.values() for value in each.values() if len({*each.values()}) == 1}
    votes = Counter[str]()
    for readings in found.values():
        if len(backed := [convention for convention, value in readings.items() if value in certain]) == 1:
            votes[backed[0]] += 1
    for span, readings in found.items():
        ranked = sorted(readings, key=lambda convention: (convention != given, -votes[convention]))
        if ranked[1:] and (ranked[0] == given or votes[ranked[0]] > _MAJORITY * votes[ranked[1]]):
            ranked = ranked[:1]
        if ranked:
            yield Mention(span, (*dict.fromkeys(map(readings.__getitem__, ranked)),))


def _numbers(text: str, locale: Locale | None) -> Iterator[Mention]:
    found = {match.span(): _read_with_power(match[0]) for match in _WITH_POWER.finditer(text)}
    rest = _WITH_POWER.sub(lambda match: "_" * len(match[0]), text)  # 1e6 has neither a 1 nor a 6.
    for match in (*re.finditer(_DIGITS, rest), *re.finditer(_SPACED_DIGITS, rest)):
        found[match.span()] = _read_number(match[0])
        if not found[match.span()]:  # It may be a list, as in 1,2,3.
            parts = re.compile(r"\d+(?:\.\d+)*").finditer(text, *match.span())
            found |= {part.span(): _read_number(part[0]) for part in parts}
    for (start, end), readings, _ in _settled(found, get_decimal_symbol(locale) if locale else None):
        for (first, last), each in _with_scale_and_sign(text, start, end, readings).items():
            currency = _CURRENCY(text, max(start - _LONGEST_SIGN, 0), first)
            unit = None if _SCALE(text, end) else _UNIT(text, last)
            starts = (first, currency.start()) if currency else (first,)
            ends = (last, unit.end()) if unit else (last,)
            yield Mention((first, last), each, (*product(starts, ends),))


def _with_scale_and_sign(text: str, start: int, end: int, readings: Values) -> dict[Span, Values]:
    """The digits of "-$2 million" are 2, and with the text around them also 2000000, -2 and -2000000."""
    values = {(start, end): readings}
    if scale := _SCALE(text, end):
        power = _SCALES[scale[0].strip().casefold()]
        values[start, scale.end()] = (*(f"{Decimal(each).scaleb(power):f}" for each in readings),)
    negative = {span: (*(f"-{each}" for each in own),) for span, own in values.items()}
    if sign := _SIGN(text, max(start - _LONGEST_SIGN, 0), start):
        values |= {(sign.start(), last): own for (_, last), own in negative.items()}
    elif minus := _MINUS_AFTER(text, end) or _IN_BRACKETS(text, start):  # As tills and accounts print it.
        values[minus.start(1) if minus.groups() else start, minus.end()] = negative[start, end]
    return values


def _read_with_power(printed: str) -> Readings:
    """1e6 or 3万. One of several parts, such as 3万5, has no reading."""
    if not (match := re.fullmatch(rf"([\d.,]+)(?:[eE]([-+]?\d\d?)|([{''.join(_POWERS)}]+))", printed)):
        return {}
    power = int(match[2] or sum(map(_POWERS.__getitem__, match[3])))
    return {mark: f"{Decimal(f'{each}e{power}'):f}" for mark, each in _read_number(match[1]).items()}


@lru_cache(4096)
def _read_number(printed: str) -> Readings:
    if len(printed) > limits.NUMBER_DIGITS:
        return {}
    printed = re.sub(r"\d", lambda digit: str(int(digit[0])), printed).replace("٫", ".")
    readings = {}
    for mark, locales in _NUMBER_LOCALES.items():
        # Babel takes only a locale's own mark between groups.
        grouped = re.sub(r"[^\d.,]", ".,".replace(mark, ""), printed)
        for locale in locales:
            with suppress(NumberFormatError):
                readings[mark] = f"{parse_decimal(grouped, locale, strict=True):f}"
                break
    return readings


def _dates(text: str, locale: Locale | None) -> Iterator[Mention]:
    layout = locale.date_formats["short"].pattern.lower() if locale else ""
    order = "".join(dict.fromkeys(re.findall("[dmy]", layout)))
    languages = (locale.language, "en") if locale else _LANGUAGES
    found = {match.span(): _read_date(match[0], order) for match in regex.finditer(_NUMERIC_DATE, text)}
    for match in regex.finditer(_WORDED_DATE, text, overlapped=True):
        is_month = _parsed(f"15 {match['month']} 2001", languages)  # Cached, and most words are none.
        if is_month and (moment := _parsed(match[0], languages)):
            found[match.span()] = {"words": moment.date().isoformat()}
    return _settled(found, order)


def _read_date(printed: str, given: str) -> Readings:
    numbers = [printed[:4], printed[4:6], printed[6:]] if printed.isdigit() else re.findall(r"\d+", printed)
    readings: Readings = {}
    for order in ("dmy", "mdy", "ymd"):
        year = numbers[order.index("y")]
        # Few write a short year first, so that takes a locale, or a number that can be no day.
        if len(year) == 4 or (len(year) == 2 and (order != "ymd" or given == order or int(year) > 31)):
            layout = " ".join(f"%{part}" for part in order.replace("y", "Y" if len(year) == 4 else "y"))
            with suppress(ValueError):
                moment = datetime.strptime(" ".join(f"{int(each):02}" for each in numbers), layout)
                readings[order] = moment.date().isoformat()
    return readings


def _times(text: str, locale: Locale | None) -> Iterator[Mention]:
    clocks = [*_clocks(text, locale)]
    for index, (span, digits, moment, has_half) in enumerate(clocks):
        # In "2:00-3:00 pm", one end tells the other's half of the day.
        is_open = not has_half and 0 < moment.hour <= 12
        for other in clocks[max(index - 1, 0) : index + 2] if is_open else ():
            first, second = sorted((span, other.span))
            if other.has_half and _RANGE(text[first[1] : second[0]]):
                minute = other.moment.hour * 60 + other.moment.minute
                moment = _within_twelve_hours(moment, minute - 720 if span == first else minute + 1)
        yield Mention(span, (moment.timetz().isoformat(),), (digits,))


class _Clock(NamedTuple):
    span: Span
    digits: Span  # Without a word before them.
    moment: datetime
    has_half: bool  # Whether it says which half of the day it is in.


def _clocks(text: str, locale: Locale | None) -> Iterator[_Clock]:
    language = locale.language if locale else None
    for match in regex.finditer(_TIME, text):
        start, end = match.span("clock")
        if language != "en" and (noun := _NOUN_AFTER_AM(text, end)):  # In German, "am" is "on" or "at".
            is_english = noun[1].isalpha() and _parsed(noun[1], ("en",), is_date=False)
            if language == "de" or (not is_english and _parsed(noun[1], ("de",), is_date=False)):
                end -= len(" am")
            elif not is_english and match["clock"].startswith("12"):
                continue  # Noon or midnight.
        printed = re.sub(r"^(\d\d?)[.h](?=\d)", r"\1:", " ".join(text[start:end].split()))
        printed = re.sub(r"(?i)(?<=[ap])\. ?m\.?", "m", printed).replace(" +", "+")
        if not printed.isdigit() and (moment := _parsed(printed, ("en",), is_date=False)):
            if match["part"] and moment.hour <= 12:
                moment = _within_twelve_hours(moment, _DAY_PARTS[match["part"]] * 60)
            has_half = bool(match["part"] or re.search("(?i)[ap]m", printed))
            yield _Clock((match.start(), end), (start, end), moment, has_half)


def _within_twelve_hours(moment: datetime, first_minute: int) -> datetime:
    """What a clock's face means in the twelve hours from that minute of the day."""
    minutes_later = (moment.hour * 60 + moment.minute - first_minute) % 1440
    return moment if minutes_later < 720 else moment + timedelta(hours=12)


def _dates_with_times(text: str, locale: Locale | None) -> Iterator[Mention]:
    """A date and a time that stand side by side, in either order. Those on one line pair first."""
    dates, times = {*_dates(text, locale)}, {*_times(text, locale)}
    pairs, taken = pairwise(sorted(dates | times)), set[Mention]()
    for first, second in sorted(pairs, key=lambda pair: "\n" in text[pair[0].span[1] : pair[1].span[0]]):
        is_pair = taken.isdisjoint((first, second)) and (first in dates) != (second in dates)
        if is_pair and _BETWEEN_DATE_AND_TIME(text, first.span[1], second.span[0]):
            taken |= {first, second}
            day, time = (first, second) if first in dates else (second, first)
            readings = (f"{each}T{time.readings[0]}" for each in day.readings)
            yield Mention((first.span[0], second.span[1]), (*readings,))


@lru_cache(4096)
def _parsed(printed: str, languages: tuple[str, ...], is_date: bool = True) -> datetime | None:
    try:
        with _PARSING:
            moment: datetime | None = _parser(languages, is_date).get_date_data(printed).date_obj
    except ValueError:  # It does not know the locale's language.
        return _parsed(printed, languages[1:], is_date) if languages[1:] else None
    # Even when strict, it takes a word such as "a" for the first of a month, and "31 April 21" for 2031.
    is_printed = moment and (not is_date or moment.day == _day_in(printed))
    return moment if is_printed else None


def _day_in(printed: str) -> int | None:
    return next((int(each) for each in re.findall(r"\d+", printed) if len(each) <= 2), None)


@lru_cache(32)
def _parser(languages: tuple[str, ...], is_date: bool) -> DateDataParser:
    settings = {"STRICT_PARSING": is_date, "PARSERS": ["absolute-time"], "DATE_ORDER": "DMY"}
    return DateDataParser(list(languages), use_given_order=True, settings=settings)
