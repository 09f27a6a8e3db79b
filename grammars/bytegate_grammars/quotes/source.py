"""A `Source` is a text to quote from. It finds where a quote stands, whatever its typography.

The source "cystic ﬁbrosis" has "cystic fibrosis", and "hyper-⏎tension" has "hypertension". Of several places
it chooses the best: in "Paris Hilton met Tom in Paris", the quote "Paris" means the last word.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.errors import Option, UsageError
from bytegate_grammars.json_text import Path

Span = tuple[int, int]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_ATTACHING = r"\p{Arabic}\p{Hebrew}"  # These write "and" or "to" as part of the next word.
_LETTER = rf"[\w--[\d_{_UNSPACED}{_ATTACHING}]]"
_UNIT = rf"(?V1)\d+|{_LETTER}+(?:_+{_LETTER}+)*|\X"  # A number, a word, or one character of anything else.
_SURROGATE = re.compile("[\ud800-\udfff]").search

PLAIN_MARKS = str.maketrans("‘’‚‛‹›´ʼ“”„‟«»‐‑‒–—―−", "'" * 8 + '"' * 6 + "-" * 7)
# A model that avoids an escape writes a single quotation mark for a double one.
_PLAIN = dict.fromkeys('"′″', "'") | {"æ": "ae", "œ": "oe", "ı": "i"}
_UNSPOKEN = "*_`\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"  # Markdown's emphasis, and what has no width.
_BREAK = r"[-‐][ \t]*+[\r\n]\s*+|\xad\s*+|[\u200b-\u200d\u2060]"  # Inside a word.
_BROKEN_WORD = re.compile(rf"[^\W\d](?:{_BREAK})[^\W\d]|[ﬀ-ﬆÀ-ÖØ-öø-ɏḀ-ỿ\u0300-\u036f]").search

_REACH = 40  # Characters around a span that may show it to be part of more. Longer than a word or a number.
# These two match at an offset that is inside a number or a word.
_IN_NUMBER = re.compile(r"(?<=\d)[.,:/'’-]\d|(?<=\d[.,:/'’-])\d|(?<=[-−.])(?<![\w.-].)\d").match
_IN_WORD = re.compile(r"(?<=\w)-?\w|(?<=\w[-'’])\w").match
_OVER_BREAK = re.compile(rf"[^\W\d]+(?:{_BREAK})[^\W\d]+")
_IN_GROUPS = re.compile(r"(?<![\d.,])\d{1,3}(?:[^\S\r\n\t]\d{3})+(?:,\d+|(?P<decimals>\.\d+))?(?!\d)")
_GAP = r"(?:[^\S\r\n\t]|(?P<line>[ \t]*\r?\n[ \t]*))"  # Between two words of a name.
_WORD_BEFORE = re.compile(rf"(?P<opens_sentence>[.!?:\n]\s*)?\b(?P<word>\w+){_GAP}\Z").search
_WORD_AFTER = re.compile(rf"{_GAP}(?P<word>\w\w+)(?P<colon>:)?").match


class _Part(NamedTuple):
    """What a span is only a part of. Each is a reason to prefer another, the strongest first."""

    of_number: bool
    of_word: bool  # Also of a number in groups, such as "1 250".
    of_name: bool
    maybe_of_name: bool  # Its neighbour opens a sentence or is on another line, and so has a capital anyway.
    maybe_of_number: bool  # "2 100.00" may as well be a count and a price.


class Source:
    def __init__(self, text: str) -> None:
        if not (isinstance(text, str) and text.strip()) or _SURROGATE(text):
            raise UsageError([Option("source", text), " has no text to quote: pass the words as a str."])
        if len(text) > limits.SOURCE_CHARACTERS:
            fault = f" has {len(text):,} characters, and the limit is {limits.SOURCE_CHARACTERS:,}"
            raise UsageError([Option("source"), f"{fault}: split it, and quote from each part."])
        self.text = text
        self._variants: dict[str, list[str]] = {}

    @cached_property
    def units(self) -> list[str]:
        """A quote is a run of these."""
        import regex

        return list(regex.findall(_UNIT, self.text))

    @cached_property
    def has_broken_words(self) -> bool:
        """Whether any word has a break, a ligature or an accent, which a model may not give it."""
        return bool(_BROKEN_WORD(self.text))

    def places(self, quote: str) -> list[Span]:
        """Where it stands letter for letter, as a run of units."""
        found, at = [], self.text.find(quote) if quote else -1
        while at >= 0:
            if at in self._edges and at + len(quote) in self._edges:
                found.append((at, at + len(quote)))
            at = self.text.find(quote, at + 1)
        return found

    def variants(self, quote: str) -> list[str]:
        """The source's texts that differ from it only in typography. "Will" and "will" are two words."""
        if quote not in self._variants:
            found, letters = self.spellings(quote, is_whole=True), _letters(quote)
            self._variants[quote] = sorted({quote, *(own for own in found if _letters(own) == letters)})
        return [own for own in self._variants[quote] if own in self.text]

    def own_text(self, quote: str) -> str:
        """A quote as the source has it, where only typography differs. Otherwise it stays as it is."""
        return quote if self.places(quote) else next(iter(self.spellings(quote, is_whole=True)), quote)

    def best_variant(self, quote: str, uses: Callable[[str], int]) -> str:
        """The quote as its best place has it. `uses` counts the earlier quotes of a text."""
        if len(variants := self.variants(quote)) < 2:
            return quote
        ranks = []
        for own in variants:
            parts, used = sorted(map(self._part, self.places(own))), uses(own)
            for index, part in enumerate(parts):
                ranks.append((part.of_number, index < used, part.of_word, part.of_name, own != quote, own))
        return min(ranks)[-1] if ranks else quote

    def best_places(self, places: Mapping[Path, list[Span]]) -> dict[Path, Span]:
        """One of its `places` for each leaf. Those with the fewest go first, and so guide the others."""
        line_of = partial(bisect_left, [found.start() for found in re.finditer("\n", self.text)])
        part_at, is_used = cache(self._part), bytearray(len(self.text))
        in_list = set[tuple[Path, Span]]()
        in_object = defaultdict[Path, list[Span]](list)
        chosen = {}

        def rank(path: Path, span: Span) -> tuple[int, ...]:
            (start, end), part, others = span, part_at(span), in_object[_object_of(path)]
            is_repeat = (_keys_of(path), span) in in_list
            lines = sum(abs(line_of(start) - line_of(first)) for first, _ in others)
            gap = sum(max(first - end, start - last, 0) for first, last in others)
            sure = part.of_number, is_repeat, part.of_word, part.of_name, any(is_used[start:end])
            return *sure, part.maybe_of_name, lines, part.maybe_of_number, gap

        for path in sorted(places, key=lambda path: len(places[path])):
            start, end = chosen[path] = min(places[path], key=partial(rank, path))
            is_used[start:end] = b"\1" * (end - start)
            in_list.add((_keys_of(path), (start, end)))
            if path and isinstance(path[-1], str):
                in_object[path[:-1]].append((start, end))
        return chosen

    def _part(self, span: Span) -> _Part:
        text, (start, end) = self.text, span
        near, words = max(start - _REACH, 0), text[start:end].split()

        def cut(whole: re.Pattern[str]) -> list[re.Match[str]]:
            found = whole.finditer(text, near, end + _REACH)
            return [each for each in found if any(each.start() < at < each.end() for at in span)]

        are_groups_sure = [not (each["decimals"] and " " in each[0]) for each in cut(_IN_GROUPS)]
        is_in_word = any(_IN_WORD(text, at) for at in span) or bool(cut(_OVER_BREAK))
        are_names_sure = []
        before = _WORD_BEFORE(text[near:start] if near else f"\n{text[:start]}")
        if before and before["word"][0].isupper() and words[0][0].isupper():
            are_names_sure.append(not (before["line"] or before["opens_sentence"]))
        after = _WORD_AFTER(text, end)
        is_label = after and after["line"] and after["colon"]
        if after and not is_label and after["word"][0].isupper() and words[-1][0].isupper():
            are_names_sure.append(not after["line"])
        return _Part(
            of_number=any(_IN_NUMBER(text, at) for at in span),
            of_word=is_in_word or any(are_groups_sure),
            of_name=any(are_names_sure),
            maybe_of_name=bool(are_names_sure),
            maybe_of_number=bool(are_groups_sure),
        )

    def spellings(self, written: str, is_whole: bool) -> dict[str, bool]:
        """The source's own texts for a quote or its start, the closest first.

        Each says whether it goes beyond `written`, which may end inside a ligature.
        """
        if not (query := in_plain_type(written.strip() if is_whole else written.lstrip())):
            return {}
        (plain, offsets), found = self._plain, {}
        for match in re.finditer(f"(?=({self._pattern(query)}))", plain):
            first, last = match.span(1)
            start, beyond = bisect_right(offsets, first) - 1, offsets[bisect_left(offsets, last)]
            end = bisect_right(offsets, beyond) - 1
            may_end = not is_whole or (beyond == last and end in self._edges)
            if offsets[start] == first and start in self._edges and may_end:
                found[self.text[start:end]] = beyond > last
        words = written.split()
        return {own: found[own] for own in sorted(found, key=lambda own: own.split() != words)}

    def _pattern(self, query: str) -> str:
        """White space may come or go, unless that would join or part two words or two numbers."""
        import regex

        is_letter = regex.compile(rf"(?V1)[\p{{L}}--[{_UNSPACED}]]").match
        parts = [re.escape(query[0])]
        for (_, last), (blank, character) in pairwise(re.findall(r"(\s*)(-+|\S)", query)):
            are_letters = is_letter(last) and is_letter(character)
            if not (are_letters or (last + character).isdigit()):
                parts.append(r"\s*+" if character in _UNSPOKEN else rf"[\s{_UNSPOKEN}]*+")
            elif blank:
                parts.append(rf"[\s{_UNSPOKEN}]++")
            elif are_letters and self.has_broken_words:
                parts.append(f"(?:{_BREAK})?")
            parts.append("-++" if character[0] == "-" else re.escape(character))
        return "".join(parts) + (r"\s++" if query[-1].isspace() else "")

    @cached_property
    def _plain(self) -> tuple[str, Sequence[int]]:
        """The text, and where each of the source's characters begins in it."""
        if self.text.isascii():
            return in_plain_type(self.text), range(len(self.text) + 1)
        characters = [*map(_plain_character, self.text)]
        return "".join(characters), [*accumulate(map(len, characters), initial=0)]

    @cached_property
    def _edges(self) -> set[int]:
        return set(accumulate(map(len, self.units), initial=0))


def _letters(text: str) -> list[str]:
    return re.findall(r"[^\W_]", unicodedata.normalize("NFKC", text))


def in_plain_type(text: str) -> str:
    """In lower case, with plain marks and without accents. A ligature comes apart."""
    return text.lower().replace('"', "'") if text.isascii() else "".join(map(_plain_character, text))


@lru_cache(8192)
def _plain_character(character: str) -> str:
    character = character.translate(PLAIN_MARKS).lower()
    # The stroke of "ł" or "ø" is no accent that could come off, and only the letter's name tells of it.
    if letter := re.match("LATIN SMALL LETTER (.) WITH ", unicodedata.name(character[0], "")):
        return letter[1].lower()
    parts = unicodedata.normalize("NFKD", _PLAIN.get(character, character)).casefold()
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", parts))


def _keys_of(path: Path) -> Path:
    """A path without its indexes, which is the same for all the items of a list."""
    return tuple(step for step in path if isinstance(step, str))


def _object_of(path: Path) -> Path:
    """The path of the innermost object around a leaf."""
    return path[: max((index for index, step in enumerate(path) if isinstance(step, str)), default=0)]
