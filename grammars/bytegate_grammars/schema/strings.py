"""Strings as Lark terminals that match their JSON spelling.

A string that is compared with anything (a key, a pattern, a list) has one spelling only, that of
`json.dumps(ensure_ascii=False)`, so that no escape can get around the comparison.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.json_text import spelled
from bytegate_grammars.quoting import literal
from bytegate_grammars.schema.formats import FORMATS
from bytegate_grammars.schema.shapes import UNBOUNDED, String, translated

_LONGEST_COUNTED = 65_536  # The engine spends a state on each character that it counts.
_MOST_PATTERNS = 16  # The engine's search for a string that has them all grows exponentially.
_UNREACHABLE = 2**24  # No context holds a string this long, so only `parse` checks such a limit.
_UNESCAPED = r'[^"\\\x00-\x1f]'
_CONTROLS = r"[bfnrt]|u00(?:0[0-7bef]|1[0-9a-f])"
_CHARACTER = rf'(?:{_UNESCAPED}|\\(?:["\\]|{_CONTROLS}))'
_HEX = "[0-9a-fA-F]"
_ANY_SPELLING = (
    rf'(?:{_UNESCAPED}|\\(?:["\\\/bfnrt]|u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|'
    rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}))"
)
_NO_CHARACTER = r"[^\x00-\U0010FFFF]"
_COUNTED_GROUP = re.compile(r"[*+].*\)\{[0-9]+,[0-9]{2,}\}")
_QUOTE = r'"\""'


class Written(NamedTuple):
    """A Lark expression, and the keywords (with their values, if known) that it does not enforce."""

    text: str
    deferred: tuple[tuple[str, Any], ...] = ()


@lru_cache(maxsize=1024)
def write_string(shape: String, is_key: bool = False) -> Written | None:
    """None if no string fits."""
    deferred: list[tuple[str, Any]] = []
    least, most = shape.least, shape.most
    if _LONGEST_COUNTED < most < UNBOUNDED:
        deferred += [("maxLength", None)] * (most < _UNREACHABLE)
        most = UNBOUNDED
    if least > _LONGEST_COUNTED:
        least = _LONGEST_COUNTED
        deferred.append(("minLength", None))
    count = f"{{{least},{most if most < UNBOUNDED else ''}}}" if least or most < UNBOUNDED else "*"
    if len(shape.patterns) > _MOST_PATTERNS:
        return _simpler(shape, is_key)
    if count != "*" and any(_COUNTED_GROUP.search(pattern) for pattern, _ in shape.patterns):
        return _simpler(shape, is_key)  # Counting two things at once takes the engine 100 ms a token.
    wanted, unwanted = [], []
    for pattern, is_wanted in shape.patterns:
        parts, exact = _pattern(pattern)
        if not exact:
            deferred.append(("pattern", pattern))
        if is_wanted:
            wanted += parts
        elif exact:
            unwanted.append(f"~({' & '.join(parts)})")
    for name in shape.formats:
        wanted += ["/" + part.replace("/", r"\/") + "/" for part in FORMATS[name]]
        if not FORMATS[name]:
            deferred.append(("format", name))
    if shape.banned:
        unwanted.append(f"~({' | '.join(map(_unquoted, shape.banned))})")
    if not wanted and not unwanted:
        return Written(f'/"{_CHARACTER if is_key else _ANY_SPELLING}{count}"/', tuple(deferred))
    if count != "*" or not wanted:
        wanted.append(f"/{_CHARACTER}{count}/")
    text = f"{_QUOTE} ({' & '.join(wanted + unwanted)}) {_QUOTE}"
    if _may_be_empty(shape, text):
        try:
            compile_grammar(f"{HEADER}start: STRING\nSTRING: {text}\n")
        except ConstraintError as error:
            return None if "NoExtensionBias" in str(error) else _simpler(shape, is_key)
    return Written(text, tuple(deferred))


def _unquoted(text: str) -> str:
    return f'"{text}"' if text.isidentifier() else literal(spelled(text)[1:-1])


def _may_be_empty(shape: String, text: str) -> bool:
    if _NO_CHARACTER in text:
        return True
    if len(shape.patterns) + len(shape.formats) == 1 and not (shape.least or shape.banned):
        is_simple = not shape.patterns or (
            shape.patterns[0][1] and len(_pattern(shape.patterns[0][0])[0]) == 1
        )
        if is_simple and shape.most == UNBOUNDED:
            return False
    return bool(shape.patterns or shape.formats) or shape.most == 0


def _simpler(shape: String, is_key: bool) -> Written | None:
    """For a combination that the engine gives up on: drops the lengths, or else all."""
    dropped: list[tuple[str, Any]]
    if shape.least or shape.most < UNBOUNDED:
        wider = write_string(shape._replace(least=0, most=UNBOUNDED), is_key)
        dropped = [("maxLength" if shape.most < UNBOUNDED else "minLength", None)]
    else:
        wider = write_string(String(), is_key)
        dropped = [("pattern", pattern) for pattern, _ in shape.patterns]
        dropped += [("format", name) for name in shape.formats]
    return wider and Written(wider.text, (*wider.deferred, *dropped))


@lru_cache(maxsize=limits.CACHED_GRAMMARS * 8)
def _pattern(pattern: str) -> tuple[list[str], bool]:
    translation = translated(pattern)
    return [
        f"/{part}/" if part else '""' for part in translation.render_parts(_spell)
    ], translation.parts_exact


@lru_cache(maxsize=1024)
def _spell(ranges: tuple[tuple[int, int], ...]) -> str:
    """One of a set of characters, as JSON spells it."""
    plain = "".join(
        _character(max(low, first)) + f"-{_character(min(high, last))}" * (max(low, first) < min(high, last))
        for low, high in ranges
        for first, last in ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
        if low <= last and first <= high
    )
    escaped = [
        code for code in (*range(0x20), 0x22, 0x5C) if any(low <= code <= high for low, high in ranges)
    ]
    if not escaped:
        return f"[{plain}]" if plain else _NO_CHARACTER
    escapes = "|".join(spelled(chr(code))[2:-1].replace("\\", r"\\") for code in escaped)
    escapes = escapes.replace("u0000|u0001|u0002|u0003|u0004|u0005|u0006|u0007", "u000[0-7]")
    escapes = escapes.replace("|".join(f"u{code:04x}" for code in range(0x10, 0x20)), "u001[0-9a-f]")
    return rf"(?:{f'[{plain}]|' if plain else ''}\\(?:{escapes}))"


def _character(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:x}}}"
