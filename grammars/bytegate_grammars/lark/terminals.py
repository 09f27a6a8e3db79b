"""What a string or a pattern of a Lark grammar matches."""

import re
from contextlib import suppress
from functools import lru_cache

from bytegate_grammars import limits
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.regexes import charsets, from_python, from_rust
from bytegate_grammars.regexes.dialects import PythonParser
from bytegate_grammars.regexes.reading import refuse
from bytegate_grammars.regexes.tree import (
    ANYTHING,
    CAPTURES,
    END,
    START,
    Node,
    chars,
    either,
    items_of,
    options_of,
    repeat,
    sequence,
)
from bytegate_grammars.regexes.writing import escape
from bytegate_grammars.rules.tree import Opaque

_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_DECIMAL}(?:{_EXPONENT})?|[0-9]+{_EXPONENT})"
_NUMBER = rf"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:{_EXPONENT})?"
LIBRARIES = {
    "common": {
        "DIGIT": "[0-9]",
        "HEXDIGIT": "[0-9A-Fa-f]",
        "INT": "[0-9]+",
        "DECIMAL": _DECIMAL,
        "FLOAT": _FLOAT,
        "NUMBER": _NUMBER,
        "SIGNED_INT": "[+-]?[0-9]+",
        "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
        "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
        "_EXP": _EXPONENT,
        "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
        "_STRING_INNER": ".*?",
        "_STRING_ESC_INNER": r"(?:[^\\\n]|\\.)*?",
        "LCASE_LETTER": "[a-z]",
        "UCASE_LETTER": "[A-Z]",
        "LETTER": "[A-Za-z]",
        "WORD": "[A-Za-z]+",
        "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
        "WS_INLINE": r"[ \t]+",
        "WS": r"[ \t\n\f\r]+",
        "CR": r"\r",
        "LF": r"\n",
        "NEWLINE": r"(?:\r?\n)+",
        "SH_COMMENT": "#.*",
        "CPP_COMMENT": "//.*",
        "SQL_COMMENT": "--.*",
        "C_COMMENT": r"/\*[^*]*\*+(?:[^*/][^*]*\*+)*/",
    },
    "unicode": {"WS_INLINE": r"[ \t\xa0]+", "WS": r"[ \t\n\f\r\xa0]+"},
}
_ESCAPE = re.compile(
    r'\\(?:[ntrf"\\]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U(?:000[0-9a-fA-F]|0010)[0-9a-fA-F]{4})'
)
# Python would take `[[:alpha:]]` and `[a-z&&[^x]]` for other classes.
_RUST_CLASS = re.compile(r"\[:\^?[a-z]+:\]|\[(?:\\.|[^\]\\]){1,200}?(?:&&|--|~~)")
_ENDS = (END,), (PythonParser("").dollar(),)


def unescaped(written: str) -> str:
    """A backslash before any other character is itself."""
    text = _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), written)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # As JSON writes 🌧.


def string(written: str, flags: str) -> Node:
    text = unescaped(written)
    if flags or len(text) > limits.PATTERN_LENGTH:
        return pattern(escape(text), flags)
    return sequence(*map(_character, text))


def span(first: str, last: str) -> Node:
    ends = [*map(unescaped, (first, last))]
    if {*map(len, ends)} != {1} or ends[1] < ends[0]:
        refuse("", 0, "this is no range", 'give two single characters in order, as in "a".."z"')
    return chars(charsets.span(*map(ord, ends)))


@lru_cache(maxsize=1024)
def pattern(written: str, flags: str) -> Node:
    """In Python's syntax, as `lark` reads it, or else in Rust's, as llguidance does."""
    source = f"(?{flags}){written}" if flags else written
    if len(source) > limits.PATTERN_LENGTH:
        if _repeats(source):
            message = f"this pattern has repeats and over {limits.PATTERN_LENGTH:,} characters"
            refuse("", 0, message, "split it into terminals")
        return unread(f"/{source}/")
    if _RUST_CLASS.search(source) and (tree := _as_rust(source)):
        return tree
    try:
        tree = from_python(source).tree
    except ConstraintError as error:
        if tree := _as_rust(source):
            return tree
        if "regex module" not in str(error):
            raise
        import regex

        tree = from_python(source, module=regex).tree  # As with lark's `regex=True`.
    if tree.features & CAPTURES:
        refuse("", 0, "no mask can enforce a back-reference", """list the cases, as in /"[^"]*"|'[^']*'/""")
    return _unanchored(tree)


def unread(expression: str) -> Node:
    """One of the engine's expressions, for it alone to read."""
    try:
        start = outline(f"start: {expression}\n", is_foreign=True)
    except ConstraintError as error:
        refuse("", 0, complaint(error), "correct it")
    return Opaque(
        (), (expression,), start, unread_repeats=_repeats(expression) if expression[0] == "/" else 0
    )


def _repeats(source: str) -> int:
    """How many parts of a pattern are repeated, or have an empty option."""
    return len(re.findall(r"[?*+{]|[(:|](?=\|)|\|\)", re.sub(r"\\.|\(\?", "x", source)))


def outline(grammar: str, is_foreign: bool = False) -> Node:
    """Any text that starts as one of the engine's grammars may."""
    matcher = compile_grammar(grammar, is_foreign=is_foreign)
    allowed = matcher.compute_logit_bias()
    firsts = [byte for byte in range(256) if allowed[byte]]
    spans = (charsets.span(byte, byte if byte < 128 else charsets.END - 1) for byte in firsts if byte < 128)
    charset = charsets.union([*spans, charsets.span(128, charsets.END - 1) * (max(firsts, default=0) > 127)])
    return repeat(sequence(chars(charset), ANYTHING), not matcher.is_accepting(), 1)


def complaint(error: ConstraintError) -> str:
    """The engine's words, without their place in a text that the user did not write."""
    words = re.sub(r"(?s)^.*?compile: (?:at )?(?:\d+\(\d+\): )?|\n +\d+ \|.*", "", str(error))
    return "".join(filter(str.isprintable, " ".join(words.split())))[:300]


def _as_rust(source: str) -> Node | None:
    with suppress(ConstraintError):
        tree = unread(f"/{source}/")
        with suppress(ConstraintError):
            tree = _unanchored(from_rust(source).tree)
        return tree
    return None


def _unanchored(tree: Node) -> Node:
    """`^` and `$` around a pattern stand for its own ends."""
    rows = map(items_of, options_of(tree))
    return either(*(sequence(*row[row[:1] == (START,) : len(row) - (row[-1:] in _ENDS)]) for row in rows))


@lru_cache(maxsize=4096)
def _character(character: str) -> Node:
    return chars(charsets.of(character))
