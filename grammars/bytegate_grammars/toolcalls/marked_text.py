"""Marked text: a string that tells a marker token from its spelling.

Marks are lone surrogates, which valid text never holds. As bytes they are 0xFB to 0xFF, unused by UTF-8.
"""

import re

from bytegate_grammars.constraint import Markers

OPEN, CLOSE = "\udcff", "\udcfe"  # Around a marker's spelling.
NAME, ID = "\udcfd", "\udcfc"  # Where a call has its tool's name, and an id or number of its own.
GAP = "\udcfb"  # Where any white space may stand, or none.

MARKER = re.compile(f"{OPEN}([^{CLOSE}]*){CLOSE}")
# A marker, or text that looks like one: the same template serves vocabularies with and without the token.
TAG = re.compile(rf"{OPEN}[^{CLOSE}]*{CLOSE}|<[^\s<>{OPEN}{NAME}{ID}]+>|\[/?[A-Z_ ]+\]")
_JOINT = re.compile(rf'\s*((?<![</])(?:{TAG.pattern})|[{{}}\[\],]|(?<="):)\s*|{MARKER.pattern}|\s*\n\s*')


def marked(spelling: str) -> str:
    return OPEN + spelling + CLOSE


def mark_tags(text: str, vocab: Markers) -> str:
    """Our own text, with each tag that `vocab` has a token for as that token."""
    return TAG.sub(lambda tag: tag[0] if vocab.marker_id(tag[0]) is None else marked(tag[0]), text)


def with_gaps(text: str) -> str:
    """The text with a gap before it, for each line break, and around each tag and JSON punctuation mark.

    A template shows one layout, and its model may write another: `{"a":1}` for `{"a": 1}`.
    """

    def gapped(joint: re.Match[str]) -> str:
        is_inside_a_tag = joint[2] is not None
        return joint[0] if is_inside_a_tag else f"{GAP}{joint[1] or ''}{GAP}"

    # The lexer never goes back, so a space after the name must be apart from it, as a gap there is.
    text = _JOINT.sub(gapped, text.strip()).replace(f"{NAME} ", f"{NAME}{GAP} ")
    return re.sub(f"{GAP}+", GAP, GAP + text).rstrip(GAP)


def spelled(text: str) -> str:
    """The text with each marker as its spelling."""
    return text.replace(OPEN, "").replace(CLOSE, "")


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
