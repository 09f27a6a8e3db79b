"""The table that every reader makes: the bytes and the kind of each token id."""

import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from itertools import compress
from typing import Any, AnyStr, Protocol, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from bytegate.vocab.spelling import UTF8_BYTES, Speller, utf8
from bytegate_grammars import limits
from bytegate_grammars.errors import VocabularyError

TokenName = SupportsIndex | str | bytes  # An id, or a spelling.


class TokenKind(IntEnum):
    """What a token is for. Only `TEXT` matches text."""

    TEXT = 0
    CONTROL = 1
    USER_DEFINED = 2  # A marker such as <tool_call>.
    UNUSED = 3  # Padding, holes and the unknown token.


class Tokenizer(Protocol):
    """A source's own way from text to ids. It pickles whole, without its files."""

    def split(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a document, as nearly as it can. The table checks them."""

    def tokenize(self, text: str) -> list[int]:
        """The ids of a prompt: normalised, with its markers read and no BOS added."""


@dataclass(eq=False, repr=False)
class Table:
    """Treat it as immutable. A marker's piece is its spelling; `kinds` holds one `TokenKind` per id."""

    name: str
    pieces: list[bytes]
    kinds: bytes
    eos_ids: frozenset[int] = field(default_factory=frozenset)
    tokenizer: Tokenizer | None = None
    eos_id: int | None = None  # The stop token that the source calls its own.
    bos_id: int | None = None
    pad_id: int | None = None
    adds_bos: bool = False
    chat_template: str | None = None
    tool_template: str | None = None  # The one named "tool_use", for a conversation with tools.
    role_tokens: dict[str, str] = field(
        default_factory=dict
    )  # As templates name them: "unk_token" and so on.
    # Tokens that a prompt may spell and `tokenizer` would not find. A marker may have further names here.
    unread: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_size(len(self.pieces), self.name)
        if TokenKind.TEXT not in self.kinds:
            raise VocabularyError(f"{self.name} has no text tokens.")
        if max(map(len, self.pieces)) > limits.TOKEN_BYTES:
            longest = max(self.pieces, key=len)
            raise VocabularyError(
                f"{self.name}: token {self.pieces.index(longest)} has {len(longest):,} bytes, "
                f"and the limit is {limits.TOKEN_BYTES:,}."
            )
        kinds = bytearray(self.kinds)
        if not all(self.pieces):
            for token, piece in enumerate(self.pieces):
                if not piece and kinds[token] == TokenKind.TEXT:
                    kinds[token] = TokenKind.UNUSED
        for token in self.eos_ids:
            kinds[self.resolve(token, "The stop token")] = TokenKind.CONTROL
        self.kinds = bytes(kinds)
        if self.eos_id is None:
            self.eos_id = min(self.eos_ids, default=None)
        self.eos_id, self.bos_id, self.pad_id = (
            token if token is not None and 0 <= token < len(self) else None
            for token in (self.eos_id, self.bos_id, self.pad_id)
        )

    def __len__(self) -> int:
        return len(self.pieces)

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def adjusted(self, size: int | None, eos: list[TokenName] | None) -> "Table":
        """This table, cut or padded to `size` ids, with `eos` as its stop tokens."""
        table = self
        if size is not None and size != len(self):
            check_size(size, f"{self.name}, at the size asked for,")
            stops = frozenset(token for token in self.eos_ids if token < size)
            if self.eos_ids and not stops and eos is None:
                raise VocabularyError(
                    f"size={size} cuts off the stop token of {self.name}: "
                    f"pass a size of at least {min(self.eos_ids) + 1}."
                )
            pieces = self.pieces[:size] + [b""] * (size - len(self))
            kinds = self.kinds[:size].ljust(size, bytes([TokenKind.UNUSED]))
            table = replace(self, pieces=pieces, kinds=kinds, eos_ids=stops)
        if eos is not None:
            ids = [table.resolve(name, "The stop token") for name in eos]
            own = next(iter(ids), None) if table.eos_id is None else table.eos_id
            table = replace(table, eos_ids=frozenset(ids), eos_id=own)
        return table

    def resolve(self, token: Any, role: str = "Token") -> int:
        """The id of a token given by id or by spelling."""
        if isinstance(token, str | bytes):
            piece = utf8(token) if isinstance(token, str) else token
            if (marker := self.marker_id(piece.decode(errors="replace"))) is not None:
                return marker
            if piece and piece in self.pieces:
                return self.pieces.index(piece)
            known = ", ".join(map(repr, list(self.markers)[:8])) or "none"
            raise VocabularyError(f"{role} {token!r} is not one token of {self.name}. Its markers: {known}.")
        if not isinstance(token, SupportsIndex) or not 0 <= operator.index(token) < len(self):
            raise VocabularyError(
                f"{role} {token!r} is no id of {self.name}: ids run from 0 to {len(self) - 1}."
            )
        return operator.index(token)

    @cached_property
    def non_text_ids(self) -> list[int]:
        ids: list[int] = np.frombuffer(self.kinds, np.uint8).nonzero()[0].tolist()
        return ids

    @cached_property
    def extensions(self) -> Callable[[int], tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """For a text token: itself and the longer ones that start with it, and the byte that each adds."""
        pieces, kinds = self.pieces, self.kinds

        @lru_cache(64)
        def find(token: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
            start = pieces[token]
            ids = [i for i, each in enumerate(pieces) if each.startswith(start) and each != start]
            ids = [i for i in ids if kinds[i] == TokenKind.TEXT]
            return np.array([token, *ids]), np.array([-1, *(pieces[i][len(start)] for i in ids)])

        return find

    @cached_property
    def markers(self) -> dict[str, int]:
        """The id of every control and user-defined token, by its spelling."""
        found: dict[str, int] = {}
        for token in self.non_text_ids:
            if self.kinds[token] != TokenKind.UNUSED and self.pieces[token]:
                found.setdefault(self.pieces[token].decode(errors="replace"), token)
        named = set(found.values())
        return {name: token for name, token in self.unread.items() if token in named} | found

    def marker_id(self, name: str) -> int | None:
        return self.markers.get(name)

    @cached_property
    def missing_bytes(self) -> frozenset[int]:
        """The bytes that have no text token of their own."""
        singles = zip(self.pieces, self.kinds, strict=True)
        return frozenset(range(256)) - {piece[0] for piece, kind in singles if len(piece) == 1 and not kind}

    @cached_property
    def spells_every_prefix(self) -> bool:
        """False if some byte comes only inside longer tokens, as `é`'s two do in T5."""
        missing = self.missing_bytes.intersection(UTF8_BYTES)
        text = b"".join(compress(self.pieces, map(operator.not_, self.kinds))) if missing else b""
        return not any(byte in text for byte in missing)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Text tokens that spell exactly `text`. With `special`, a marker's spelling becomes the marker."""
        if not special:
            return self._speller.encode(text)
        return _around(text, self._marker_pattern, self.markers, self._speller.encode)

    def tokenize(self, text: str) -> list[int]:
        """The model's own tokenization of a prompt."""
        if self.tokenizer is None:
            return self.encode(text, special=True)
        ids = _around(self.spaced(text), self._unread_pattern, self.unread, self.tokenizer.tokenize)
        if ids and max(ids) >= len(self):
            raise VocabularyError(
                f"The text needs token {max(ids)}, but {self.name} was cut to {len(self)} ids."
            )
        return ids

    def spaced(self, text: str) -> str:
        """`text` with a space for each character that the tokenizer drops, which would join 12 and 34."""
        utf8(text)
        lost = [character for character in set(text) if self._is_lost(character)] if self.tokenizer else ()
        return text.translate(dict.fromkeys(map(ord, lost), " ")) if lost else text

    @cached_property
    def _is_lost(self) -> Callable[[str], bool]:
        assert self.tokenizer
        tokenize, missing, pieces = self.tokenizer.tokenize, self.missing_bytes, self.pieces

        @cache
        def is_lost(character: str) -> bool:
            if character.isprintable() and missing.isdisjoint(character.encode()):
                return False
            if unicodedata.combining(character):  # Without its accent, a word is still that word.
                return False
            ids = tokenize(f"1{character}1")
            read = b"".join(pieces[token] for token in ids if token < len(pieces))
            return ids == tokenize("11") or read.decode(errors="ignore").encode() != read  # All, or a byte.

        return is_lost

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.name, self.pieces, self.kinds, self.tokenizer.split if self.tokenizer else None)

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return _any_of(self.markers)

    @cached_property
    def _unread_pattern(self) -> re.Pattern[str]:
        return _any_of(self.unread)


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")


def _around(
    text: str, pattern: re.Pattern[str], named: dict[str, int], encode: Callable[[str], list[int]]
) -> list[int]:
    utf8(text)
    ids = []
    for index, part in enumerate(pattern.split(text) if named else [text]):
        if part:
            ids += [named[part]] if index % 2 else encode(part)
    return ids


def by_id(tokens: list[AnyStr], ids: list[int], hole: AnyStr, name: str) -> list[AnyStr]:
    """The tokens in the order of their ids, with `hole` for each id that has none."""
    check_ids(ids, name)
    placed = [hole] * (max(ids) + 1)
    for token, at in zip(tokens, ids, strict=True):
        if placed[at] is not hole:
            raise VocabularyError(
                f"{name} is inconsistent: {placed[at]!r} and {token!r} both have the id {at}."
            )
        placed[at] = token
    return placed


def check_ids(ids: Collection[int], name: str) -> None:
    if not set(map(type, ids)) <= {int} or min(ids, default=0) < 0:
        wrong = next(token for token in ids if type(token) is not int or token < 0)
        raise VocabularyError(f"{name} has the token id {wrong!r}: an id is a whole number from 0 up.")
    check_size(max(ids, default=-1) + 1, name)


def check_size(size: object, name: str) -> None:
    if not isinstance(size, SupportsIndex) or not 0 < operator.index(size) <= limits.VOCABULARY_SIZE:
        raise VocabularyError(
            f"{name} has {size!r} token ids, and must have 1 to {limits.VOCABULARY_SIZE:,}."
        )
