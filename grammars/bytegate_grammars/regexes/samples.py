"""A short text for each regex and string of a grammar. Within `/.*END/`, masks give no hint.

These are guesses: whoever uses one checks it against the grammar.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.dialects import RustParser
from bytegate_grammars.regexes.tree import Chars, Either, Node, Repeat, Sequence

_STRING_OR_REGEX = re.compile(r'("(?:[^"\\\n]|\\.)*")|/((?:[^/\\\n]|\\.)+)/')
_PLAIN = [*b"0aA", *range(0x21, 0x7F), 0x20]
_LONGEST = 4096


@lru_cache(limits.CACHED_GRAMMARS)
def sample_texts(grammar: str) -> list[str]:
    """Shortest first."""
    found = set()
    for literal, pattern in set(_STRING_OR_REGEX.findall(grammar)):
        with suppress(ConstraintError, ValueError, RecursionError):
            found.add(json.loads(literal).encode().decode() if literal else _sample(pattern))
    return sorted(filter(None, found), key=lambda text: (len(text), text))


@lru_cache(maxsize=1024)
def _sample(pattern: str) -> str:
    return _shortest(RustParser(pattern).read())


def _shortest(tree: Node) -> str:
    match tree:
        case Chars(charset) if charset:
            return chr(next((point for point in _PLAIN if charsets.holds(charset, point)), charset[0]))
        case Either(items):
            return min(map(_shortest, items), key=len)
        case Sequence(items):
            return "".join(map(_shortest, items))[:_LONGEST]
        case Repeat(body, least) if least:
            return (_shortest(body) * min(least, _LONGEST))[:_LONGEST]
    return ""
