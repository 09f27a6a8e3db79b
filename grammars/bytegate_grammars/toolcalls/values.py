"""One argument's value, from the way a model wrote it to JSON text."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from functools import cache

from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.syntax import Notation

KEY = r"""[^\s{}\[\](),:<>='"][^\n{}\[\](),:<>='"]*"""  # One that can stand without quotes.

_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPED = r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'"


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(data: bytes) -> bytes:
    """Part of a string, even part of a character, as it stands between JSON's quotes."""
    return dumps(data.translate(None, b"\xff\xfe").decode("latin-1"))[1:-1].encode("latin-1")


def from_raw(text: str, notation: Notation, accepts: Callable[[str], bool]) -> str:
    """JSON for a value written without quotes. It is a string unless it reads as another valid value."""
    other = translate(text, notation)
    is_other = other == other.strip() and not other.startswith('"') and accepts(other)
    return other if is_other else dumps(wire.spelled(text))


def translate(text: str, notation: Notation) -> str:
    """JSON for wire text in a notation. It goes token by token, so digits and repeated keys are kept."""
    if notation.is_json:
        return _WORDS.get(text, text)
    width = len(notation.quote)

    def token(found: re.Match[str]) -> str:
        if found["string"]:
            return dumps(found[0][width:-width] if width > 1 else _unescaped(found[0]))
        return dumps(found["key"]) if found["key"] else _WORDS.get(found[0]) or found[0][0] + " "

    return _tokens(notation).sub(token, text)


def _unescaped(quoted: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(quoted.replace("\n", r"\n")))
    except (SyntaxError, ValueError):
        return quoted[1:-1]


@cache
def _tokens(notation: Notation) -> re.Pattern[str]:
    quote = re.escape(notation.quote)
    string = _ESCAPED if len(notation.quote) == 1 else f"{quote}.*?{quote}"
    key = f"{KEY}(?=:)" if notation.bare_keys else "(?!)"
    return re.compile(rf"(?P<string>{string})|(?P<key>{key})|True|False|None|[,:] ?", re.DOTALL)
