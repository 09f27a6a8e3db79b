"""A syntax's wire text as patterns over bytes, which can tell a mismatch from a match that is not over."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import regex

from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.syntax import Fields
from bytegate_grammars.toolcalls.values import KEY

Pattern = Any  # The regex module has no types.

_SLOTS = {
    wire.NAME: "(?P<name>[\\w./\\-\\x80-\\xf7]++)(?=[^\\w./\\-\\x80-\\xf7])",
    wire.ID: "(?P<id>[\\w-]++)",
}


@lru_cache(1024)
def one_of(**groups: tuple[str, ...]) -> Pattern:
    """Matches any of the texts, with any whitespace before and within it, as the group that lists it."""
    ways = (f"(?P<{group}>{'|'.join(map(_loose, texts))})" for group, texts in groups.items() if texts)
    return _compiled(rf"\s*+(?:{'|'.join(ways) or '(?!)'})")


@lru_cache(1024)
def until(text: str, space: bool = False) -> Pattern:
    """Finds the text, and with `space` the whitespace before it too. An empty text is never found."""
    return _compiled(r"\s{0,16}" * space + (re.escape(text) or "(?!)"))


@lru_cache(1024)
def field(syntax: Fields, keys: tuple[str, ...], first: bool) -> Pattern:
    """Matches up to the next value, or the `end` of the arguments."""
    joint, end = (syntax.first, syntax.empty) if first else (syntax.next, syntax.last)
    key = "|".join([*map(re.escape, sorted(keys, key=len, reverse=True)), KEY])
    before = f"(?P<text>{re.escape(syntax.before_text)})|{re.escape(syntax.before)}"
    return _compiled(rf"\s*+(?:(?P<end>{_loose(end)})|{_loose(joint)}\s*?(?P<key>{key})(?:{before}))")


@lru_cache(64)
def structure(quote: str) -> Pattern:
    """Finds the next bracket, or the start of a string."""
    return _compiled(rf"[\[\]{{}}]|{'|'.join(map(re.escape, _quotes(quote)))}")


@lru_cache(64)
def string_end(quote: bytes) -> Pattern:
    """Finds the closing quote, or an escape."""
    return regex.compile(regex.escape(quote) + (rb"|\\." if len(quote) == 1 else b""), regex.DOTALL)


SCALAR = regex.compile(rb"[\w.+-]++(?=[^\w.+-])")


def _quotes(quote: str) -> Iterable[str]:
    return "'\"" if quote == "'" else [quote]


def _loose(text: str) -> str:
    pattern = r"\s*+".join(map(re.escape, text.split()))
    for slot, group in _SLOTS.items():
        pattern = pattern.replace(slot, group)
    return pattern


def _compiled(pattern: str) -> Pattern:
    return regex.compile(wire.to_bytes(pattern))
