"""The kind of a token that was added to a vocabulary by hand. Every reader asks here, so they all agree."""

import re

from bytegate.vocab.table import TokenKind

_PADDING = re.compile(rb"\[PAD\d+\]|\[EMPTY_\d+\]")
_MARKER = re.compile(r"\s*(<.+>|\[.+\]|｜.+｜|◁.+▷)\s*".encode(), re.DOTALL)
_CONTROL = re.compile(r"<\|\w.*\|>|<｜.+｜>|<unused\d+>".encode())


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
