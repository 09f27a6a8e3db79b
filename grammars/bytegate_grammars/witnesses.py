"""A short text for each regex and string of a grammar. Within `/.*END/`, masks give no hint.

These are guesses: whoever uses one checks it against the grammar.
"""

import json
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

from bytegate_grammars import limits

_STRING_OR_REGEX = re.compile(r'("(?:[^"\\\n]|\\.)*")|/((?:[^/\\\n]|\\.)+)/')
_PLAIN = [*b"0aA", *range(0x21, 0x7F), 0x20]
_LONGEST = 4096


@lru_cache(limits.CACHED_GRAMMARS)
def witnesses(grammar: str) -> list[str]:
    """Shortest first."""
    found = set()
    for literal, pattern in set(_STRING_OR_REGEX.findall(grammar)):
        python = re.sub(r"\\x\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", pattern)
        with (
            suppress(re.error, ValueError, RecursionError, OverflowError),
            warnings.catch_warnings(action="ignore"),
        ):
            found.add(
                json.loads(literal) if literal else _shortest(import_module("re._parser").parse(python))
            )
    return sorted(
        (text for text in found if text and not re.search("[\ud800-\udfff]", text)),
        key=lambda text: (len(text), text),
    )


def _shortest(nodes: Any) -> str:
    text = ""
    for operation, value in nodes:
        if operation.name == "LITERAL":
            text += chr(value)
        elif operation.name in ("ANY", "NOT_LITERAL"):
            text += "0" if value != ord("0") else "a"
        elif operation.name == "IN":
            text += _member(value)
        elif operation.name == "BRANCH":
            text += min(map(_shortest, value[1]), key=len)
        elif operation.name == "SUBPATTERN":
            text += _shortest(value[-1])
        elif operation.name.endswith("REPEAT") and value[0]:
            text += _shortest(value[-1]) * min(value[0], _LONGEST)
    return text[:_LONGEST]


def _member(items: Any) -> str:
    spans = [(v, v) if op.name == "LITERAL" else v for op, v in items if op.name in ("LITERAL", "RANGE")]
    negated = items[0][0].name == "NEGATE"
    candidates = [*_PLAIN, *(low for low, _ in spans)]
    return chr(next((c for c in candidates if any(low <= c <= high for low, high in spans) != negated), 0x30))
