"""Strings as Lark terminals that match their JSON spelling, or their bare characters.

A string that is compared with anything (a key, a pattern, a list) has no needless escape of an ASCII
character, so that none can get around the comparison. Beyond ASCII, `\\u00e9` is as usual as `é`.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import literal
from bytegate_grammars.json_text import dump_json
from bytegate_grammars.lark_writer import all_of
from bytegate_grammars.schema.domains import UNBOUNDED, String, Terminal, translated

if TYPE_CHECKING:
    from bytegate_grammars.regexes import Spell
from bytegate_grammars.schema.formats import QUOTED, RAW_QUOTED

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
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_WIDE = rf"(?:0(?:0[89a-fA-F]|[1-9a-fA-F]{_HEX})|[1-9a-cefA-CEF]{_HEX}{{2}}|[dD][0-7]{_HEX}){_HEX}|{_PAIR}"
_FREE_CHARACTER = rf"(?:{_CHARACTER}|\\u(?:{_WIDE}))"
ANY_TEXT = f"/{_FREE_CHARACTER}*/"  # The terminals for unlisted keys all have this part.
_NO_CHARACTER = r"[^\x00-\U0010FFFF]"
_COUNTED_GROUP = re.compile(r"[*+].*\)\{[0-9]+,[0-9]{2,}\}")
_QUOTE = r'"\""'
LAST_QUOTE = r'"\u0022"'  # Marks where a key's colon goes. No user's text is spelled so.


class Spelling(NamedTuple):
    """How the characters of a string are written."""

    character: str  # Any one of them, in its one spelling.
    free: str  # The same in a string that is compared with nothing.
    quote: str = '"'  # Without quotes there are no escapes.
    longest_counted: int = 65_536  # The engine spends a state on each character that it counts.


JSON = Spelling(_CHARACTER, _ANY_SPELLING)
RAW = Spelling("(?s:.)", "(?s:.)", "", 10_000)


@lru_cache(maxsize=1024)
def write_string(domain: String, spelling: Spelling = JSON) -> Terminal | None:
    """None if no string fits."""
    deferred: list[tuple[str, Any]] = []
    least, most, quote = domain.least, domain.most, spelling.quote
    if spelling.longest_counted < most < UNBOUNDED:
        deferred += [("maxLength", None)] * (most < _UNREACHABLE)
        most = UNBOUNDED
    if least > spelling.longest_counted:
        least = spelling.longest_counted
        deferred.append(("minLength", None))
    count = f"{{{least},{most if most < UNBOUNDED else ''}}}" if least or most < UNBOUNDED else "*"
    if len(domain.patterns) > _MOST_PATTERNS:
        return _simpler(domain, spelling)
    if count != "*" and any(_COUNTED_GROUP.search(pattern) for pattern, _ in domain.patterns):
        return _simpler(domain, spelling)  # Counting two things at once takes the engine 100 ms a token.
    # What must not match would have to be ruled out in every spelling.
    is_positive = all(wanted for _, wanted in domain.patterns) and all(map(str.isascii, domain.banned))
    spell = (_spell_freely if is_positive else _spell) if quote else None
    character = _FREE_CHARACTER if spell is _spell_freely else spelling.character
    wanted, unwanted = [], []
    for pattern, is_wanted in domain.patterns:
        parts, exact = _pattern(pattern, spell)
        if not exact:
            deferred.append(("pattern", pattern))
        if is_wanted:
            wanted += parts
        elif exact:
            unwanted.append(all_of(parts))
    wanted = wanted and [all_of(wanted)]
    terminals = (
        RAW_QUOTED if each.terminal == QUOTED and not quote else each.terminal for each in domain.formats
    )
    wanted += [f"({terminal})" for terminal in terminals if terminal]
    deferred += [("format", each) for each in domain.formats if each.is_deferred]
    unwanted += map(_unquoted if quote else literal, domain.banned)
    if not wanted and not unwanted:
        return Terminal(f"/{quote}{spelling.free}{count}{quote}/", tuple(deferred))
    if count != "*" or not wanted:
        wanted.append(f"/{character}{count}/")
    body, others = " & ".join(wanted), " | ".join(unwanted)
    text = f"{_QUOTE} ({body}) {_QUOTE}"
    if unwanted:  # The engine's slices see through one exclusion, if nothing stands after it.
        text = f"{_QUOTE} (({body}) {LAST_QUOTE} & ~(({others}) {LAST_QUOTE}))"
        body += f" & ~({others})"
    if _may_be_empty(domain, text):
        try:
            compile_grammar(f"{HEADER}start: STRING\nSTRING: {text}\n")
        except ConstraintError as error:
            return None if "NoExtensionBias" in str(error) else _simpler(domain, spelling)
    return Terminal(text if quote else body, tuple(deferred))


def may_start_anyhow(domain: String) -> bool:
    """Whether it has patterns, and any text may be put before a string that its terminal matches."""
    if not domain.patterns or domain.formats or domain.banned or domain.most < UNBOUNDED:
        return False
    return all(
        wanted and all(part.startswith(ANY_TEXT[:-1]) for part in _pattern(pattern, _spell_freely)[0])
        for pattern, wanted in domain.patterns
    )


def _unquoted(text: str) -> str:
    return f'"{text}"' if text.isidentifier() else literal(dump_json(text)[1:-1])


def _may_be_empty(domain: String, text: str) -> bool:
    if _NO_CHARACTER in text:
        return True
    if len(domain.patterns) + len(domain.formats) == 1 and not (domain.least or domain.banned):
        is_simple = not domain.patterns or (
            domain.patterns[0][1] and len(_pattern(domain.patterns[0][0], _spell_freely)[0]) == 1
        )
        if is_simple and domain.most == UNBOUNDED:
            return False
    return bool(domain.patterns or domain.formats) or domain.most == 0


def _simpler(domain: String, spelling: Spelling) -> Terminal | None:
    """For a combination that the engine gives up on: drops the lengths, or else all."""
    dropped: list[tuple[str, Any]]
    if domain.least or domain.most < UNBOUNDED:
        wider = write_string(domain._replace(least=0, most=UNBOUNDED), spelling)
        dropped = [("maxLength" if domain.most < UNBOUNDED else "minLength", None)]
    else:
        wider = write_string(String(), spelling)
        dropped = [("pattern", pattern) for pattern, _ in domain.patterns]
        dropped += [("format", each) for each in domain.formats]
    return wider and Terminal(wider.text, (*wider.deferred, *dropped))


@lru_cache(maxsize=limits.CACHED_GRAMMARS * 8)
def _pattern(pattern: str, spell: "Spell | None") -> tuple[list[str], bool]:
    meaning = translated(pattern)
    return [f"/{part}/" for part in meaning.render_parts(spell)], meaning.parts_exact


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
    escapes = "|".join(dump_json(chr(code))[2:-1].replace("\\", r"\\") for code in escaped)
    escapes = escapes.replace("u0000|u0001|u0002|u0003|u0004|u0005|u0006|u0007", "u000[0-7]")
    escapes = escapes.replace("|".join(f"u{code:04x}" for code in range(0x10, 0x20)), "u001[0-9a-f]")
    return rf"(?:{f'[{plain}]|' if plain else ''}\\(?:{escapes}))"


@lru_cache(maxsize=1024)
def _spell_freely(ranges: tuple[tuple[int, int], ...]) -> str:
    """The same, with `\\u` for what is beyond ASCII."""
    if ranges == ((0, 0xD7FF), (0xE000, 0x10FFFF)):
        return _FREE_CHARACTER
    wide = [(max(low, 0x80), min(high, 0xFFFF)) for low, high in ranges if high >= 0x80 and low <= 0xFFFF]
    wide = [
        (a, b)
        for low, high in wide
        for a, b in [(low, min(high, 0xD7FF)), (max(low, 0xE000), high)]
        if a <= b
    ]
    codes = [_hexadecimal(wide, 4)] * bool(wide)
    codes += [_PAIR] * any(low <= 0x10000 and high == 0x10FFFF for low, high in ranges)
    return rf"(?:{_spell(ranges)}|\\u(?:{'|'.join(codes)}))" if codes else _spell(ranges)


def _hexadecimal(ranges: list[tuple[int, int]], width: int) -> str:
    if ranges == [(0, 16**width - 1)]:
        return f"{_HEX}{{{width}}}" * bool(width)
    size = 16 ** (width - 1)
    leads: dict[str, str] = defaultdict(str)  # The first digits, by what may follow them.
    for digit in range(16):
        start, end = digit * size, digit * size + size - 1
        if rest := [
            (max(a, start) - start, min(b, end) - start) for a, b in ranges if a <= end and b >= start
        ]:
            leads[_hexadecimal(rest, width - 1)] += f"{digit:x}" + f"{digit:X}" * (digit > 9)
    return f"(?:{'|'.join(f'[{digits}]{rest}' for rest, digits in leads.items())})"


def _character(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:x}}}"
