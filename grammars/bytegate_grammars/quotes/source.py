"""A text to quote from: where a quote stands in it, and how it prints what was written in plain type.

The source "cystic ﬁbrosis" has "cystic fibrosis", and "hyper-⏎tension" has "hypertension".
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from bytegate_grammars import limits
from bytegate_grammars.errors import Option, UsageError

Span = tuple[int, int]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_ATTACHING = r"\p{Arabic}\p{Hebrew}"  # These write "and" or "to" as part of the next word.
_LETTER = rf"[\w--[\d_{_UNSPACED}{_ATTACHING}]]"
_UNIT = rf"(?V1)\d+|{_LETTER}+(?:_+{_LETTER}+)*|\X"  # A number, a word, or one character of anything else.
_SURROGATE = re.compile("[\ud800-\udfff]").search

_PLAIN = dict.fromkeys('"‘’‚‛“”„‟«»‹›′″´ʼ', "'") | dict.fromkeys("‐‑‒–—―−", "-") | {"æ": "ae", "œ": "oe"}
_UNSPOKEN = "*_`\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"  # Markdown's emphasis, and what has no width.
_BREAK = r"[-‐][ \t]*+[\r\n]\s*+|\xad\s*+|[\u200b-\u200d\u2060]"  # Inside a word.
_BROKEN_WORD = re.compile(rf"[^\W\d](?:{_BREAK})[^\W\d]|[ﬀ-ﬆæœĳÆŒĲ\u0300-\u036f]").search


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
        """Whether any word has other characters here than a model would give it."""
        return bool(_BROKEN_WORD(self.text))

    def places(self, quote: str) -> list[Span]:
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

    def spellings(self, written: str, is_whole: bool) -> dict[str, bool]:
        """The source's own texts for a quote or its start, the closest first.

        Each says whether it goes beyond `written`, which may end inside a ligature.
        """
        if not (query := _plain(written.strip() if is_whole else written.lstrip())):
            return {}
        (plain, offsets), found = self._in_plain_type, {}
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
        return "".join(parts) + r"\s++" * query[-1].isspace()

    @cached_property
    def _in_plain_type(self) -> tuple[str, Sequence[int]]:
        """The text, and where each of the source's characters begins in it."""
        if self.text.isascii():
            return _plain(self.text), range(len(self.text) + 1)
        characters = [*map(_plain_character, self.text)]
        return "".join(characters), [*accumulate(map(len, characters), initial=0)]

    @cached_property
    def _edges(self) -> set[int]:
        return set(accumulate(map(len, self.units), initial=0))


def _letters(text: str) -> list[str]:
    return re.findall(r"[^\W_]", unicodedata.normalize("NFKC", text))


def _plain(text: str) -> str:
    return "".join(map(_plain_character, text))


@lru_cache(8192)
def _plain_character(character: str) -> str:
    """In lower case and without accents. A ligature comes apart."""
    parts = unicodedata.normalize("NFKD", _PLAIN.get(character.lower(), character)).casefold()
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", parts))
