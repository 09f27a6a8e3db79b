"""The table that every reader makes: the bytes and the kind of each token id.

The rules for the kind of a token that was added by hand are here too, so that all readers agree on them.
"""

import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from itertools import compress
from typing import Any, AnyStr, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from bytegate.vocab.decoders import Decoder, replacing
from bytegate.vocab.encoder import UTF8_BYTES, Encoder, utf8
from bytegate.vocab.files import refusing
from bytegate_grammars import limits
from bytegate_grammars.errors import VocabularyError

TokenName = SupportsIndex | str | bytes  # An id, or a spelling.

PADDING = re.compile(rb"\[PAD\d+\]|\[EMPTY_\d+\]")
_MARKER = re.compile(r"\s*(<.+>|\[.+\]|｜.+｜|◁.+▷)\s*".encode(), re.DOTALL)
_CONTROL = re.compile(r"<\|\w.*\|>|<｜.+｜>|<unused\d+>".encode())


class TokenKind(IntEnum):
    """What a token is for. Only `TEXT` matches text."""

    TEXT = 0
    CONTROL = 1
    USER_DEFINED = 2  # A marker such as <tool_call>.
    UNUSED = 3  # Padding, holes and the unknown token.


class Added(NamedTuple):
    """A token that was added to a trained vocabulary."""

    content: str
    special: bool


@dataclass(eq=False, repr=False)
class Tokenizer:
    """A source's own way from text to ids. It pickles without its files, and without what it has cached."""

    name: str
    native: Any  # A library's object, as far as a subclass does not say otherwise.

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def tokenize(self, text: str) -> list[int]:
        """The ids of a prompt: normalised, with its markers read and no BOS added."""
        with refusing(f"{self.name} cannot tokenize {text[:40]!r}"):
            return self.run(text)

    def split(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a document, as nearly as it can. The table checks them."""
        try:
            return self.tokenize(text)
        except VocabularyError:  # For example, it has no unknown token.
            return []

    def run(self, text: str) -> list[int]:
        return list(self.native.encode(text))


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
    role_tokens: dict[str, str] = field(default_factory=dict)  # For templates: "unk_token" and so on.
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
        for role in ("eos_id", "bos_id", "pad_id"):
            if not 0 <= (getattr(self, role) or 0) < len(self):  # Libraries write -1 for none.
                setattr(self, role, None)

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

    def with_added(
        self, added: Mapping[int, Added], decode: Decoder = replacing, tokens: Sequence[str] = ()
    ) -> "Table":
        """This table with these tokens put in. `tokens` are the spellings of the ids that it has already."""
        if not added:
            return self
        check_ids(added, self.name)
        gap = max(added) + 1 - len(self)
        pieces, kinds = self.pieces + [b""] * gap, bytearray(self.kinds + bytes([TokenKind.UNUSED]) * gap)
        for token, (content, special) in added.items():
            if token < len(tokens) and tokens[token] not in ("", content):
                raise VocabularyError(
                    f"{self.name}: {tokens[token]!r} and {content!r} both have the id {token}."
                )
            piece = content.encode()
            # As llama.cpp's converter does, take `<|name|>` for a control token even if it is not flagged.
            kind = TokenKind.CONTROL if special or _CONTROL.fullmatch(piece) else user_defined_kind(piece)
            if kind != TokenKind.TEXT:
                is_settled = pieces[token] and kinds[token] in (TokenKind.CONTROL, TokenKind.UNUSED)
                pieces[token], kinds[token] = piece, kinds[token] if is_settled else kind
            elif not pieces[token]:
                # An added token is plain text: `é` in it is that letter, not the byte of the same name.
                decoded = decode([content])[0]
                pieces[token], kinds[token] = decoded if _is_utf8(decoded) else piece, kind
        return replace(self, pieces=pieces, kinds=bytes(kinds))

    def with_roles(self, roles: dict[int, str]) -> "Table":
        """Makes a control token of each that has a role, such as padding, unless it is one character."""
        return self.with_added({token: Added(text, True) for token, text in roles.items() if len(text) > 1})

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
        """Gives a text token's id and those of the longer ones that start with it, and the byte each adds."""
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
            return self._encoder.encode(text)
        return _around(text, self._marker_pattern, self.markers, self._encoder.encode)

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
            return ids == tokenize("11") or not _is_utf8(read)  # It drops the character, or a byte of it.

        return is_lost

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.name, self.pieces, self.kinds, self.tokenizer.split if self.tokenizer else None)

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return _any_of(self.markers)

    @cached_property
    def _unread_pattern(self) -> re.Pattern[str]:
        return _any_of(self.unread)


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _around(
    text: str, pattern: re.Pattern[str], named: dict[str, int], encode: Callable[[str], list[int]]
) -> list[int]:
    """The ids of `text`: from `named` for what `pattern` finds, and from `encode` for what lies between."""
    utf8(text)
    ids = []
    for index, part in enumerate(pattern.split(text) if named else [text]):
        if part:
            ids += [named[part]] if index % 2 else encode(part)
    return ids


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def user_defined_kind(piece: bytes) -> TokenKind:
    """`<think>` is a marker, `[PAD7]` is padding, and a run of spaces is text."""
    if PADDING.fullmatch(piece):
        return TokenKind.UNUSED
    return TokenKind.USER_DEFINED if _MARKER.fullmatch(piece) else TokenKind.TEXT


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
