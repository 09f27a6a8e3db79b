"""Turning text into tokens that spell exactly that text, whatever the tokenizer would do to it.

A tokenizer may normalise, add a space, or read a marker. Its split is kept wherever it is true to the
text, and the words where it is not are spelled from the table.
"""

import re
import unicodedata
from collections.abc import Callable, Container
from functools import cached_property

from bytegate_grammars.errors import VocabularyError

# Roughly the words that byte-level tokenizers see. Their length is bounded, as merging takes its square.
_WORDS = re.compile(r" ?\w{1,64}| ?[^\w\s]{1,64}|\s{1,64}?(?= \S)|\s{1,64}")
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]  # The others never occur in text.
# The same forced text recurs in every request, so short texts are kept. These bounds make that a few MB.
_CACHED_TEXTS, _LONGEST_CACHED = 4096, 256


def utf8(text: str) -> bytes:
    if not isinstance(text, str):
        raise VocabularyError(f"Only a str can be encoded, not {type(text).__name__}.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise VocabularyError(
            f"The text has a lone surrogate, {text[error.start]!r}, at index {error.start}: "
            "no token can spell it, so remove or replace it."
        ) from None


def missing_byte(pieces: Container[bytes]) -> int | None:
    """The first byte that text may hold and that is no piece of its own."""
    return next((byte for byte in UTF8_BYTES if bytes([byte]) not in pieces), None)


def text_ids(pieces: list[bytes], kinds: bytes) -> dict[bytes, int]:
    """Of two tokens with the same bytes the later wins: the earlier is a rarely seen byte fallback."""
    return {piece: token for token, piece in enumerate(pieces) if not kinds[token]}


def merge_by_id(text: str, ids: dict[bytes, int]) -> list[int]:
    """Byte-pair encoding without the list of merges, which is usually in the order of the ids."""
    parts: list[bytes] = []
    for word in _WORDS.findall(text):
        start = len(parts)
        for character in map(str.encode, word):
            parts += [character] if character in ids else [bytes([byte]) for byte in character]
        while pairs := [
            (ids[pair], at)
            for at in range(start, len(parts) - 1)
            if (pair := parts[at] + parts[at + 1]) in ids
        ]:
            at = min(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [ids.get(part, -1) for part in parts]


class Encoder:
    """`kinds[id]` is zero for a text token. `split` is the tokenizer's own split, which is not trusted."""

    def __init__(
        self, name: str, pieces: list[bytes], kinds: bytes, split: Callable[[str], list[int]] | None
    ) -> None:
        self._name, self._pieces, self._kinds, self._split = name, pieces, kinds, split
        self._cache: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        if not (data := utf8(text)):
            return []
        if (ids := self._cache.get(text)) is None:
            ids = self._own_split(text) or self._fewest_tokens(data)
            if len(self._cache) >= _CACHED_TEXTS:
                self._cache.clear()
            if len(text) <= _LONGEST_CACHED:
                self._cache[text] = ids
        return ids.copy()

    def _own_split(self, text: str) -> list[int] | None:
        """The tokenizer's ids for as many of the words as it spells exactly, or None."""
        if self._split is None:
            return None
        ids = self._after(self._lead_in, text)
        if self._spells(ids, text.encode()):
            return ids
        words = _WORDS.findall(text)
        if len(words) == 1:
            return None
        # Halving finds one bad word quickly; a small step bounds the work when all of them are bad.
        step = min((len(words) + 1) // 2, 16)
        parts = ("".join(words[start : start + step]) for start in range(0, len(words), step))
        try:
            return [token for part in parts for token in self.encode(part)]
        except VocabularyError:
            return None  # A token that spans two words may still spell it.

    def _after(self, lead_in: str, text: str) -> list[int]:
        assert self._split is not None
        return self._split(lead_in + text)[len(self._split(lead_in)) :] if lead_in else self._split(text)

    @cached_property
    def _lead_in(self) -> str:
        """A character to put first and drop again, if the tokenizer puts a space before all text."""
        return next((lead for lead in ("", "\x02", "☺") if self._spells(self._after(lead, "a"), b"a")), "")

    def _spells(self, ids: list[int], data: bytes) -> bool:
        return (
            0 <= min(ids, default=0) <= max(ids, default=0) < len(self._pieces)
            and not any(map(self._kinds.__getitem__, ids))
            and b"".join(map(self._pieces.__getitem__, ids)) == data
        )

    def _fewest_tokens(self, data: bytes) -> list[int]:
        ids, longest = self._ids, self._longest
        # For each offset that tokens reach: how many it takes, and where the last of them starts.
        best = {0: (0, 0)}
        for start in range(len(data)):
            if start not in best:
                continue
            count = best[start][0] + 1
            last = min(start + longest.get(data[start : start + 2], 1), len(data))
            for end in range(start + 1, last + 1):
                if data[start:end] in ids and (end not in best or count <= best[end][0]):
                    best[end] = (count, start)
        if len(data) not in best:
            raise self._unspellable(data, max(best))
        found, end = [], len(data)
        while end:
            start = best[end][1]
            found.append(ids[data[start:end]])
            end = start
        return found[::-1]

    def _unspellable(self, data: bytes, offset: int) -> VocabularyError:
        text = data.decode()
        index = len(data[:offset].decode(errors="ignore"))
        character, context = text[index], text[max(index - 20, 0) : index + 20]
        label = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
        return VocabularyError(
            f"{self._name} cannot spell {character!r} ({label}) in {context!r}: "
            "avoid that character, or use a model whose vocabulary has it."
        )

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return text_ids(self._pieces, self._kinds)

    @cached_property
    def _longest(self) -> dict[bytes, int]:
        """The length of the longest piece that starts with each pair of bytes."""
        return {piece[:2]: len(piece) for piece in sorted(self._ids, key=len)}
