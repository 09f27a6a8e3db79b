"""Sets of characters, as the sorted code points at which membership flips: `[a-c]` is `(97, 100)`."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from types import ModuleType

import regex

from bytegate_grammars.escaping import pattern_for
from bytegate_grammars.guards import check_deadline

Charset = tuple[int, ...]

END = 0x110000
ANY: Charset = (0, 0xD800, 0xE000, END)  # UTF-8 has no surrogates, so no set holds one.


def span(first: int, last: int) -> Charset:
    if last < 0xD800 or first >= 0xE000:
        return (first, last + 1)
    return without(ANY, (0, first, last + 1, END))


def of(characters: str) -> Charset:
    return union(span(point, point) for point in map(ord, characters))


def spans(charset: Charset) -> Iterator[tuple[int, int]]:
    """Each run of members, as its start and the point after its end."""
    return zip(charset[::2], charset[1::2], strict=True)


def holds(charset: Charset, point: int) -> bool:
    return bisect_right(charset, point) % 2 == 1


def is_single(charset: Charset) -> bool:
    return len(charset) == 2 and charset[1] - charset[0] == 1


def union(charsets: Iterable[Charset]) -> Charset:
    check_deadline()
    flips: list[int] = []
    for start, stop in sorted(run for charset in charsets for run in spans(charset)):
        if flips and start <= flips[-1]:
            flips[-1] = max(flips[-1], stop)
        elif start < stop:
            flips += start, stop
    return tuple(flips)


def without(charset: Charset, removed: Charset) -> Charset:
    outside = union([(0, *charset, END), removed])
    return union([(0, *outside, END)])


def inverse(charset: Charset) -> Charset:
    return without(ANY, charset)


@lru_cache(maxsize=1024)
def partition(charset: Charset, others: frozenset[Charset]) -> tuple[Charset, ...]:
    """`charset` in parts that each lie wholly inside or wholly outside each of `others`."""
    parts = [charset]
    for other in sorted(others):
        outside = [without(part, other) for part in parts]
        inside = map(without, parts, outside)
        parts = [part for part in (*inside, *outside) if part]
    return tuple(parts)


@lru_cache(maxsize=256)
def matched_by(module: ModuleType, atom: str) -> Charset:
    """What a one-character pattern matches. Asking is exact; the engine's Unicode tables are not Python's."""
    runs = module.finditer(f"(?:{atom})+", _every_character())
    return union(span(run.start(), run.end() - 1) for run in runs)


@lru_cache(maxsize=1024)
def ignoring_case(module: ModuleType, atom: str, is_ascii: bool, charset: Charset) -> Charset:
    """What `atom` matches when case is ignored, given that it matches `charset` when case counts."""
    letters, cased = _cased()
    if is_single(charset) and not holds(cased, charset[0]):
        return charset
    matched = module.findall(("(?ai)" if is_ascii else "(?i)") + atom, letters)
    return union([without(charset, cased), of("".join(matched))])


@lru_cache(maxsize=4096)
def write(charset: Charset) -> str:
    """One atom of a pattern, which the engine and the `regex` module read alike."""
    if is_single(charset):
        return _write_point(charset[0])
    if charset == ANY:
        return "(?s:.)"
    if not charset:
        return "[^\\x00-\\U0010FFFF]"
    text = "["
    if charset[-1] == END:
        text, charset = "[^", inverse(charset)
    for start, stop in spans(charset):
        ends = map(_write_point, sorted({start, stop - 1}))
        text += ("-" if stop - start > 2 else "").join(ends)
    return text + "]"


def _write_point(point: int) -> str:
    if point < 128 or chr(point).isalnum():
        return pattern_for(chr(point))
    return f"\\u{point:04X}" if point < 0x10000 else f"\\U{point:08X}"


@cache
def _every_character() -> str:
    import numpy as np

    return np.arange(END, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _cased() -> tuple[str, Charset]:
    letters = "".join(regex.findall(r"\p{Cased}+", _every_character()[:0x20000]))
    return letters, of(letters)
