"""Strings are written here as Lark terminals, which match their JSON spelling, or their bare characters.

A string that is compared with anything (a key, a pattern, a list) has no needless escape of an ASCII
character, so that none can get around the comparison. Beyond ASCII, `\\u00e9` is as usual as `é`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from json.encoder import encode_basestring
from typing import TYPE_CHECKING, Any, NamedTuple

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import literal
from bytegate_grammars.lark_writer import all_of
from bytegate_grammars.schema.domains import UNBOUNDED, String, Terminal, translated
from bytegate_grammars.schema.formats import QUOTED, RAW_QUOTED

if TYPE_CHECKING:
    from bytegate_grammars.regexes import Spell

_MOST_PATTERNS = 16  # The engine's search for a string that has them all grows exponentially.
_UNREACHABLE = 2**24  # No context holds a string this long, so only `parse` checks such a limit.
_UNESCAPED = r'[^"\\\x00-\x1f]'
_CONTROLS = r"[bfnrt]|u00(?:0[0-7bef]|1[0-9a-f])"
_CHARACTER = rf'(?:{_UNESCAPED}|\\(?:["\\]|{_CONTROLS}))'
_HEX = "[0-9a-fA-F]"
_ANY_CODE = rf"(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_ANY_SPELLING = rf'(?:{_UNESCAPED}|\\(?:["\\\/bfnrt]|u{_ANY_CODE}))'
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_WIDE = rf"(?:0(?:0[89a-fA-F]|[1-9a-fA-F]{_HEX})|[1-9a-cefA-CEF]{_HEX}{{2}}|[dD][0-7]{_HEX}){_HEX}|{_PAIR}"
_FREE_CHARACTER = rf"(?:{_CHARACTER}|\\u(?:{_WIDE}))"
ANY_TEXT = f"/{_FREE_CHARACTER}*/"  # The terminals for unlisted keys all have this part.
_NO_CHARACTER = r"[^\x00-\U0010FFFF]"
_COUNTED_GROUP = re.compile(r"[*+].*\)\{[0-9]+,[0-9]{2,}\}")
_QUOTE = r'"\""'
LAST_QUOTE = r'"\u0022"'  # Marks where a key's colon goes. No user's text is spelled so.


class Alphabet(NamedTuple):
    """How the characters of a string are written."""

    character: str  # Any one of them, in its one spelling.
    free: str  # The same in a string that is compared with nothing.
    quote: str = '"'  # Without quotes there are no escapes.
    longest_counted: int = 65_536  # The engine spends a state on each character that it counts.


JSON = Alphabet(_CHARACTER, _ANY_SPELLING)
RAW = Alphabet("(?s:.)", "(?s:.)", "", 10_000)


@lru_cache(maxsize=1024)
def write_string(domain: String, alphabet: Alphabet = JSON) -> Terminal | None:
    """None if no string fits."""
    count, deferred = _count(domain, alphabet.longest_counted)
    quote, patterns = alphabet.quote, domain.patterns
    # Counting two things at once takes the engine 100 ms a token.
    counts_twice = count != "*" and any(_COUNTED_GROUP.search(pattern) for pattern, _ in patterns)
    if counts_twice or len(patterns) > _MOST_PATTERNS:
        return _simpler(domain, alphabet)
    spell: Spell | None = _spell if quote else None
    character = alphabet.character
    # What must not match would have to be ruled out in every spelling, so then there is only one.
    if quote and all(wanted for _, wanted in patterns) and all(map(str.isascii, domain.banned)):
        spell, character = _spell_freely, _FREE_CHARACTER
    wanted, unwanted = [], []
    for pattern, is_wanted in patterns:
        parts, exact = _pattern(pattern, spell)
        if not exact:
            deferred.append(("pattern", pattern))
        if is_wanted:
            wanted += parts
        elif exact:
            unwanted.append(all_of(parts))
    wanted = [all_of(wanted)] if wanted else []
    for each in domain.formats:
        if each.terminal:
            wanted.append(f"({RAW_QUOTED if each.terminal == QUOTED and not quote else each.terminal})")
        if each.is_deferred:
            deferred.append(("format", each))
    unwanted += [literal(encode_basestring(text)[1:-1] if quote else text) for text in domain.banned]
    if not wanted and not unwanted:
        return Terminal(f"/{quote}{alphabet.free}{count}{quote}/", tuple(deferred))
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
            return None if "NoExtensionBias" in str(error) else _simpler(domain, alphabet)
    return Terminal(text if quote else body, tuple(deferred))


def _count(domain: String, longest: int) -> tuple[str, list[tuple[str, Any]]]:
    """The quantifier for a string's characters, and the keywords that it leaves out."""
    deferred: list[tuple[str, Any]] = []
    if longest < domain.most < _UNREACHABLE:
        deferred.append(("maxLength", None))
    if domain.least > longest:
        deferred.append(("minLength", None))
    count = f"{{{min(domain.least, longest)},{domain.most if domain.most <= longest else ''}}}"
    return "*" if count == "{0,}" else count, deferred


def may_start_anyhow(domain: String) -> bool:
    """Whether it has patterns, and any text may be put before a string that its terminal matches."""
    if not domain.patterns or domain.formats or domain.banned or domain.most < UNBOUNDED:
        return False
    return all(
        wanted and all(part.startswith(ANY_TEXT[:-1]) for part in _pattern(pattern, _spell_freely)[0])
        for pattern, wanted in domain.patterns
    )


def after_any_text(terminal: str) -> str:
    """For a string that `may_start_anyhow`: a second terminal, which makes its masks many times cheaper.

    The engine cannot tell that any token may come there, and would try each. This one shows it, and adds no
    string: the backslash makes text of the other's opening quote.
    """
    return rf'{_QUOTE} {ANY_TEXT} "\\" ({terminal})'


def _may_be_empty(domain: String, text: str) -> bool:
    """Whether only the engine can tell that some string fits."""
    if _NO_CHARACTER in text or domain.most == 0:
        return True
    conditions = len(domain.formats)
    for pattern, is_wanted in domain.patterns:
        conditions += len(_pattern(pattern, _spell_freely)[0]) if is_wanted else 2
    is_limited = domain.least or domain.banned or domain.most < UNBOUNDED
    return conditions > (0 if is_limited else 1)


def _simpler(domain: String, alphabet: Alphabet) -> Terminal | None:
    """For a combination that the engine gives up on: drops the lengths, or else all."""
    dropped: list[tuple[str, Any]]
    if domain.least or domain.most < UNBOUNDED:
        wider = write_string(domain._replace(least=0, most=UNBOUNDED), alphabet)
        dropped = [("maxLength" if domain.most < UNBOUNDED else "minLength", None)]
    else:
        wider = write_string(String(), alphabet)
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
        _character(low) if low == high else f"{_character(low)}-{_character(high)}"
        for low, high in _within(ranges, (0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
    )
    runs = _within(ranges, (0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
    escaped = [code for low, high in runs for code in range(low, high + 1)]
    if not escaped:
        return f"[{plain}]" if plain else _NO_CHARACTER
    escapes = "|".join(encode_basestring(chr(code))[2:-1].replace("\\", r"\\") for code in escaped)
    escapes = escapes.replace("u0000|u0001|u0002|u0003|u0004|u0005|u0006|u0007", "u000[0-7]")
    escapes = escapes.replace("|".join(f"u{code:04x}" for code in range(0x10, 0x20)), "u001[0-9a-f]")
    return rf"(?:{f'[{plain}]|' if plain else ''}\\(?:{escapes}))"


@lru_cache(maxsize=1024)
def _spell_freely(ranges: tuple[tuple[int, int], ...]) -> str:
    """The same, with `\\u` for what is beyond ASCII."""
    if ranges == ((0, 0xD7FF), (0xE000, 0x10FFFF)):
        return _FREE_CHARACTER
    wide = _within(ranges, (0x80, 0xD7FF), (0xE000, 0xFFFF))
    codes = [_hexadecimal(wide, 4)] if wide else []
    if any(low <= 0x10000 and high == 0x10FFFF for low, high in ranges):
        codes.append(_PAIR)
    return rf"(?:{_spell(ranges)}|\\u(?:{'|'.join(codes)}))" if codes else _spell(ranges)


def _hexadecimal(ranges: list[tuple[int, int]], width: int) -> str:
    """A pattern for the numbers in `ranges`, with `width` digits each."""
    if ranges == [(0, 16**width - 1)]:
        return f"{_HEX}{{{width}}}" if width else ""
    size = 16 ** (width - 1)
    leads: dict[str, str] = defaultdict(str)  # The first digits, by what may follow them.
    for digit in range(16):
        start = digit * size
        if rest := [(low - start, high - start) for low, high in _within(ranges, (start, start + size - 1))]:
            leads[_hexadecimal(rest, width - 1)] += f"{digit:x}{digit:X}" if digit > 9 else str(digit)
    return f"(?:{'|'.join(f'[{digits}]{rest}' for rest, digits in leads.items())})"


def _within(ranges: Iterable[tuple[int, int]], *windows: tuple[int, int]) -> list[tuple[int, int]]:
    """The parts of `ranges` that lie in one of the `windows`."""
    pairs = product(ranges, windows)
    return [
        (max(low, first), min(high, last))
        for (low, high), (first, last) in pairs
        if low <= last and first <= high
    ]


def _character(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:x}}}"
