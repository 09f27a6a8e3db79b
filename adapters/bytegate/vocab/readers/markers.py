"""The kind of a token that was added to a vocabulary by hand. Every reader asks here, so they all agree."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bytegate.vocab.readers.decoders import Decoder, replacing
from bytegate.vocab.table import Table, TokenKind, check_ids
from bytegate_grammars.errors import VocabularyError

_PADDING = re.compile(rb"\[PAD\d+\]|\[EMPTY_\d+\]")
_MARKER = re.compile(r"\s*(<.+>|\[.+\]|｜.+｜|◁.+▷)\s*".encode(), re.DOTALL)
_CONTROL = re.compile(r"<\|\w.*\|>|<｜.+｜>|<unused\d+>".encode())


class Added(NamedTuple):
    content: str
    special: bool


def is_padding(piece: bytes) -> bool:
    return _PADDING.fullmatch(piece) is not None


def user_defined_kind(piece: bytes) -> TokenKind:
    """`<think>` is a marker, `[PAD7]` is padding, and a run of spaces is text."""
    if is_padding(piece):
        return TokenKind.UNUSED
    return TokenKind.USER_DEFINED if _MARKER.fullmatch(piece) else TokenKind.TEXT


def added_kind(piece: bytes, special: bool) -> TokenKind:
    """As llama.cpp's converter does, this takes `<|name|>` for a control token even if it is not flagged."""
    return TokenKind.CONTROL if special or _CONTROL.fullmatch(piece) else user_defined_kind(piece)


def with_added(
    table: Table, added: Mapping[int, Added], decode: Decoder = replacing, tokens: Sequence[str] = ()
) -> Table:
    """The table with these tokens put in. `tokens` are the spellings of the ids that it has already."""
    if not added:
        return table
    check_ids(added, table.name)
    gap = max(added) + 1 - len(table)
    pieces, kinds = table.pieces + [b""] * gap, bytearray(table.kinds + bytes([TokenKind.UNUSED]) * gap)
    for token, (content, special) in added.items():
        piece = content.encode()
        if token < len(tokens) and tokens[token] not in ("", content):
            raise VocabularyError(
                f"{table.name}: {tokens[token]!r} and {content!r} both have the id {token}."
            )
        kind = added_kind(piece, special)
        if kind != TokenKind.TEXT:
            is_settled = pieces[token] and kinds[token] in (TokenKind.CONTROL, TokenKind.UNUSED)
            pieces[token], kinds[token] = piece, kinds[token] if is_settled else kind
        elif not pieces[token]:
            # An added token is plain text: `é` in it is that letter, not the byte of the same name.
            decoded = decode([content])[0]
            is_whole = decoded.decode(errors="ignore").encode() == decoded
            pieces[token], kinds[token] = decoded if is_whole else piece, kind
    return replace(table, pieces=pieces, kinds=bytes(kinds))


def with_roles(table: Table, roles: dict[int, str]) -> Table:
    """Makes a control token of each that has a role, such as padding, unless it is one character of text."""
    return with_added(table, {token: Added(text, True) for token, text in roles.items() if len(text) > 1})
