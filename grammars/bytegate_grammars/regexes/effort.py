"""How much work a pattern makes for native code, which we cannot interrupt."""

from functools import cache, reduce
from typing import NamedTuple

from bytegate_grammars.regexes.tree import Chars, Either, Node, Repeat, Sequence, Wrapper

_MOST_STEPS = 5_000_000  # A row of about 3,000, on which the engine would run out of fuel anyway.
_SHORT = 10_000


class _Effort(NamedTuple):
    may_be_empty: bool
    firsts: int  # How many of its characters may be the first of a match.
    lasts: int  # How many parts in a row at its end may be empty.
    steps: int


def written_out(tree: Node, to_the_most: bool) -> int:
    """Its size with each repeat's body copied: as often as it must come, or else as it may."""
    size = sum(written_out(child, to_the_most) for child in tree.children) or tree.size
    return size * ((to_the_most and tree.most) or tree.least or 1) if isinstance(tree, Repeat) else size


def forces_little(plain: Node) -> bool:
    """Forced text is never longer than the shortest way to finish a match."""
    return plain.size <= _SHORT and written_out(plain, to_the_most=False) <= _SHORT


def is_too_dear(tree: Node) -> bool:
    """Whether one byte could take the engine's lexer too long.

    Before a part that may be empty, it lists all that could come first in it and after it. So a row of such
    parts, as in `a?b?c?`, takes time and memory as the square of its length.
    """
    if tree.size**2 < _MOST_STEPS and not tree.features:
        return False

    @cache
    def effort(tree: Node) -> _Effort:
        parts = [*map(effort, tree.children)]
        match tree:
            case Chars():
                return _Effort(False, 1, 0, 0)
            case Sequence():
                return reduce(_joined, parts, _Effort(True, 0, 0, 0))
            case Repeat(_, 0):
                may_be_empty = True
            case Wrapper():
                return parts[0]
            case _:  # What only the engine reads is taken at its worst.
                may_be_empty = not isinstance(tree, Either) or any(part.may_be_empty for part in parts)
        unread = tree.unread_repeats
        firsts, steps = sum(part.firsts for part in parts), sum(part.steps for part in parts)
        return _Effort(may_be_empty, firsts or 1 + unread, may_be_empty + unread, steps + unread**2 // 2)

    return effort(tree).steps > _MOST_STEPS


def _joined(head: _Effort, tail: _Effort) -> _Effort:
    return _Effort(
        head.may_be_empty and tail.may_be_empty,
        head.firsts + tail.firsts * head.may_be_empty,
        tail.lasts + head.lasts * tail.may_be_empty,
        head.steps + tail.steps + head.lasts * tail.firsts,
    )
