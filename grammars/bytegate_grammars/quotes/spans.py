"""Which occurrence each quote means, where the source has its text more than once.

In "Paris Hilton met Tom in Paris", the quote "Paris" means the last word.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial

from bytegate_grammars.json_text import Path
from bytegate_grammars.quotes.source import Source, Span

# Each matches at an offset that is inside one.
_IN_NUMBER = re.compile(r"(?<=\d)[.,:/'’-]\d|(?<=\d[.,:/'’-])\d|(?<=[-−.])(?<![\w.-].)\d").match
_IN_WORD = re.compile(r"(?<=\w)-?\w|(?<=\w[-'’])\w").match
_WORD_BEFORE = re.compile(r"(?:(?P<opens_sentence>[.!?:\n])\s*)?(?P<word>\w+) \Z").search
_WORD_AFTER = re.compile(r" (\w+)").match
_LOOK_BACK = 40  # Characters. Longer than a name's words.


def choose_spans(text: str, places: Mapping[Path, list[Span]]) -> dict[Path, Span]:
    """One of its `places` for each leaf. Those with the fewest go first, and so guide the others."""
    breaks = [found.start() for found in re.finditer("\n", text)]
    wholeness = cache(partial(_wholeness, text))
    is_used = bytearray(len(text))
    in_list = set[tuple[Path, Span]]()
    in_object = defaultdict[Path, list[Span]](list)
    chosen = {}

    def rank(path: Path, span: Span) -> tuple[int, ...]:
        in_number, in_word, in_name, may_be_in_name = wholeness(span)
        others = in_object[_object_of(path)]
        lines = sum(abs(bisect_left(breaks, span[0]) - bisect_left(breaks, start)) for start, _ in others)
        gap = sum(max(start - span[1], span[0] - end, 0) for start, end in others)
        is_repeat = (_keys_of(path), span) in in_list
        return in_number, is_repeat, in_word, in_name, 1 in is_used[slice(*span)], may_be_in_name, lines, gap

    for path in sorted(places, key=lambda path: len(places[path])):
        start, end = chosen[path] = min(places[path], key=partial(rank, path))
        is_used[start:end] = b"\1" * (end - start)
        in_list.add((_keys_of(path), (start, end)))
        if path and isinstance(path[-1], str):
            in_object[path[:-1]].append((start, end))
    return chosen


def choose_variant(source: Source, quote: str, uses: Callable[[str], int]) -> str:
    """The text at its best place, in whatever typography. `uses` counts a text's earlier quotes."""

    def rank(own: str) -> tuple[bool, ...]:
        places, used = sorted(_wholeness(source.text, span) for span in source.places(own)), uses(own)
        ranks = ((each[0], index < used, *each[1:3], own != quote) for index, each in enumerate(places))
        return min(ranks, default=(True,) * 5)

    variants = source.variants(quote)
    return min(variants, key=rank) if variants[1:] else quote


def _wholeness(text: str, span: Span) -> tuple[bool, bool, bool, bool]:
    """Whether it is part of a number, a word or a name. A sentence's first word may be a name's or not."""
    start, end = span
    before = _WORD_BEFORE("\n" * (start < _LOOK_BACK) + text[max(start - _LOOK_BACK, 0) : start])
    after, words = _WORD_AFTER(text, end), text[start:end].split()
    follows_name = bool(before and before["word"].istitle() and words[0].istitle())
    leads_name = bool(after and after[1].istitle() and len(after[1]) > 1 and words[-1].istitle())
    return (
        any(_IN_NUMBER(text, at) for at in span),
        any(_IN_WORD(text, at) for at in span),
        leads_name or bool(follows_name and before and not before["opens_sentence"]),
        follows_name,
    )


def _keys_of(path: Path) -> Path:
    """The same for all the items of a list."""
    return tuple(step for step in path if isinstance(step, str))


def _object_of(path: Path) -> Path:
    """The innermost one around a leaf."""
    return path[: max((index for index, step in enumerate(path) if isinstance(step, str)), default=0)]
