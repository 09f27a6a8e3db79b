"""A tree as pattern text. The `regex` module reads any; the engine reads those of plain trees."""

from collections.abc import Callable
from functools import lru_cache, partial

from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset
from bytegate_grammars.regexes.tree import (
    Atomic,
    Capture,
    Chars,
    Conditional,
    Either,
    Look,
    Node,
    Reference,
    Repeat,
    Sequence,
)

_ESCAPES = {
    **{point: f"\\x{point:02X}" for point in [*range(32), 127]},
    **{ord(mark): "\\" + mark for mark in "\\.+*?()|[]{}^$&-~/"},
    **str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"}),
}
_COUNTS: dict[tuple[int, int | None], str] = {(0, None): "*", (1, None): "+", (0, 1): "?"}


def escape(text: str) -> str:
    """A pattern that matches just `text`, fit to stand between slashes in Lark."""
    return text.translate(_ESCAPES)


def write_count(least: int, most: int | None) -> str:
    return _COUNTS.get((least, most)) or (f"{{{least}}}" if least == most else f"{{{least},{most or ''}}}")


@lru_cache(maxsize=4096)
def write_charset(charset: Charset) -> str:
    if len(charset) == 2 and charset[1] - charset[0] == 1:
        return _character(charset[0])
    if charset == charsets.ANY:
        return "(?s:.)"
    if not charset:
        return "[^\\x00-\\U0010FFFF]"
    if charset[-1] == charsets.END:
        return f"[^{_ranges(charsets.inverse(charset))}]"
    return f"[{_ranges(charset)}]"


def write(tree: Node, spell: Callable[[Charset], str] = write_charset) -> str:
    """The text of `tree`, which may be joined to other text as it is."""
    part = partial(write, spell=spell)
    match tree:
        case Chars(charset):
            return spell(charset)
        case Sequence(items):
            return "".join(map(part, items)) or "(?:)"
        case Either(items):
            return f"(?:{'|'.join(map(part, items))})"
        case Repeat(body, least, most, lazy):
            text = f"(?:{part(body)})" if isinstance(body, Sequence | Repeat | Look) else part(body)
            return text + write_count(least, most) + "?" * lazy
        case Look(body, behind, negated):
            return f"(?{'<' * behind}{'!' if negated else '='}{part(body)})"
        case Atomic(body):
            return f"(?>{part(body)})"
        case Capture(body, group):
            return f"(?P<g{group}>{part(body)})"
        case Reference(group, ignore_case):
            return f"(?{'i' * ignore_case}:(?P=g{group}))"
        case Conditional((yes, no), group):
            return f"(?(g{group}){part(yes)}|{part(no)})"
    raise TypeError(tree)


def _ranges(charset: Charset) -> str:
    return "".join(
        _character(start) + "-" * (stop - start > 2) + _character(stop - 1) * (stop - start > 1)
        for start, stop in charsets.spans(charset)
    )


def _character(point: int) -> str:
    if point < 128 or chr(point).isalnum():
        return escape(chr(point))
    return f"\\u{point:04X}" if point < 0x10000 else f"\\U{point:08X}"
