"""Putting other text at the end of an output: finding the tokens for it that the constraint allows.

White space is laid out as the grammar wants it, so `","b` becomes `", "b`.
"""

import re
from os.path import commonprefix
from typing import NamedTuple

from bytegate.matching.matcher import Matcher

BLANKS = b" \t\r\n"

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*"?|[\w\x80-\xff]+|\s+|.', re.DOTALL)
_TWO_LETTERS = re.compile(rb"[\w\x80-\xff]{2}")
_LONGEST_SEPARATOR = 90  # Bytes. Flexible white space has up to 40 blanks on each side of a comma.


class Lookahead(NamedTuple):
    """What the model would write with no mask, from a token that the mask refused."""

    text: bytes
    marker: int | None = None  # The stop token or other marker that follows it.
    is_final: bool = True  # No more of it can be had.

    def read_on_if(self, is_unclear: object) -> None:
        if is_unclear and not self.is_final:
            raise Unclear


class Unclear(Exception):
    """Only more of the lookahead can tell what it means."""


class Repair(NamedTuple):
    kept: int  # How many tokens of the output stay,
    tokens: list[int]  # and those that follow them.
    changed: int = 0  # How many of these spell a value anew. The others are the model's text in our layout.
    is_whole: bool = False  # It stands for all of the lookahead, so the model can go on from its own text.
    overruled: bool = False  # The value is no longer the model's.
    leaves_out: bool = False  # It drops a member, so the lookahead's odds are those of no value.
    reading: bytes = b""  # Of two readings: the output, as far as tells this one from the other.


class Rewriter(NamedTuple):
    """Each method gives a list of one repair, or an empty list if the constraint does not allow it."""

    matcher: Matcher
    text: bytes  # All that the matcher has taken.
    lookahead: Lookahead
    floor: int  # This many tokens must stay.

    def write(
        self, start: int, value: bytes, rest: bytes = b"", *, is_changed: bool = True, is_number: bool = False
    ) -> list[Repair]:
        """Puts `value` at byte `start`, and after it as much of the model's own `rest` as fits."""
        same = len(commonprefix([self.text[start:], value]))  # noqa: RUF071
        kept, matcher, before = rewound(self.matcher, len(self.text) - start - same)
        begun = (before + gap + value[same:] for gap in ([b""] if same else [b"", b" "]))
        head = next((each for each in begun if spell_exactly(matcher, each) is not None), None)
        if head is None or kept < self.floor:
            return []
        earlier = self.text[: start + same - len(before)]
        text, left = _laid_out(matcher, earlier, head, rest)
        changed = max(len(matcher.spell(head)), 1) if is_changed else 0
        repair = Repair(kept, matcher.spell(text), changed, is_whole=not left)
        if self.lookahead.marker is not None and not left:
            tokens = [*repair.tokens, self.lookahead.marker]
            if matcher.count_allowed(tokens) == len(tokens):
                return [repair._replace(tokens=tokens)]
        if is_number and text == head:
            return self._with_end(repair, matcher, head, left)
        adds_nothing = text == head and self.text.startswith(earlier + text)
        return [] if adds_nothing and not is_changed else [repair]

    def lay_out(self, start: int, rest: bytes) -> list[Repair]:
        """Puts as much of the model's own `rest` as fits at byte `start`."""
        return self.write(start, b"", rest, is_changed=False)

    def _with_end(self, repair: Repair, matcher: Matcher, number: bytes, left: bytes) -> list[Repair]:
        """Left open, a number could get a digit that the model never meant. `left` is what it wanted next."""
        ways = {end: tokens for end in (b"}", b"]", b",") if (tokens := spell_exactly(matcher, number + end))}
        if matcher.completes(repair.tokens):
            ways[b""] = [*repair.tokens, min(matcher.table.eos_ids)]
        self.lookahead.read_on_if(len(ways) > 1 and not left)
        for end, tokens in ways.items():
            changes_length = {end, left[:1]} == {b",", b"]"}
            return [repair._replace(tokens=tokens, is_whole=False, overruled=changes_length)]
        return []


def spell_exactly(matcher: Matcher, text: bytes) -> list[int] | None:
    """The tokenizer's own tokens for `text`, if `matcher` would take them."""
    tokens = matcher.spell(text)
    is_exact = b"".join(matcher.table.pieces[token] for token in tokens) == text
    return tokens if is_exact and matcher.count_allowed(tokens) == len(tokens) else None


def rewound(matcher: Matcher, size: int) -> tuple[int, Matcher, bytes]:
    """Goes back `size` bytes: the tokens wholly before there, a matcher after them, and the bytes between."""
    kept, taken = len(matcher.tokens), b""
    while len(taken) < size:
        kept -= 1
        taken = matcher.table.pieces[matcher.tokens[kept]] + taken
    if taken:
        matcher = matcher.fork()
        matcher.rollback(len(matcher.tokens) - kept)
    return kept, matcher, taken[: len(taken) - size]


def before_comma(text: bytes, offset: int) -> int:
    """Where the comma and the blanks begin that end at `offset`."""
    last = text[max(offset - _LONGEST_SEPARATOR, 0) : offset]
    return offset - len(last) + len(last.rstrip(b"," + BLANKS))


def _laid_out(matcher: Matcher, earlier: bytes, text: bytes, rest: bytes) -> tuple[bytes, bytes]:
    """`text` with as much of `rest` as fits once blanks are added or dropped, and what is left of `rest`."""
    blank = b""
    for found in _LEXEME.finditer(rest):
        if found[0].isspace():
            blank = found[0]
            continue
        # Between two letters, a blank or its absence is part of what they say.
        is_telling = _TWO_LETTERS.match((text or earlier)[-1:] + found[0][:1])
        gaps = [blank, blank and b" "] if is_telling else [blank, b"", b" "]
        gap = next(
            (gap for gap in dict.fromkeys(gaps) if spell_exactly(matcher, text + gap + found[0])), None
        )
        if gap is None:
            return text, rest[found.start() :]
        text, blank = text + gap + found[0], b""
    return text, b""
