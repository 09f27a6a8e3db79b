r"""Patterns of several dialects in the engine's syntax, which has no anchors, look-around or flags.

>>> from_schema(r"^(?!0)\d+$").engine
'^[1-9][0-9]*$'
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

import regex

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER
from bytegate_grammars.engine import Recognizer
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.escaping import excerpt, require_unicode
from bytegate_grammars.lark_writer import all_of
from bytegate_grammars.regexes import charsets, reading
from bytegate_grammars.regexes.lowering import conjuncts, lower
from bytegate_grammars.regexes.reading import refuse
from bytegate_grammars.regexes.tree import (
    ANYTHING,
    DEEPEST,
    EMPTY,
    START,
    Chars,
    Conditional,
    Either,
    Node,
    Reference,
    Repeat,
    Sequence,
    sequence,
    write,
    written_out,
)

USE_THE_REGEX_MODULE = "pass regex.compile(pattern), from the regex module"
SHORT = 10_000  # Characters of forced text, which the engine reads in a few milliseconds.

_FLAGS = {"a": "ASCII", "i": "IGNORECASE", "m": "MULTILINE", "s": "DOTALL", "x": "VERBOSE", "u": "UNICODE"}
_DIALECTS = {"": reading.EcmaParser, "(?#rust)": reading.RustParser, "(?#python)": reading.PythonParser}
# The `regex` module writes minimum counts out, with a copy of each class, in up to 1 kB a node.
_LIGHT, _HEAVIEST = 2_000, 120_000
_STRING_OR_PATTERN = re.compile(r'("(?:[^"\\\n]|\\.)*")|/((?:[^/\\\n]|\\.)+)/')
_PLAINEST = [*b"0aA", *range(0x21, 0x7F), 0x20]  # Characters for a sample, the best first.
_LONGEST_SAMPLE = 4096

# Writes one set of characters, given as sorted pairs of its first and last code points, as one atom.
Spell = Callable[[tuple[tuple[int, int], ...]], str]


class Translated:
    """A pattern's meaning, as a set of whole strings."""

    def __init__(self, pattern: str, tree: Node) -> None:
        self.pattern = pattern
        self.tree = tree
        self._weight = written_out(tree)
        self._may_backtrack = self._weight + 2 * tree.size <= _HEAVIEST  # It is also slow to read them.
        if not self._may_backtrack and not self.parts_exact:
            message = "it needs a deferred check, and its counts and Unicode classes are too many for one"
            refuse(pattern, 0, message, "lower the counts, or use ASCII classes")

    @property
    def engine(self) -> str:
        """A `pattern` for the engine that matches all the strings, and no others if `exact`."""
        return f"^{write(self._whole[0])}$"

    @property
    def exact(self) -> bool:
        return self._whole[1]

    @cached_property
    def suits_any_library(self) -> bool:
        """Whether `engine` is exact, and small even to a library that writes its counts out."""
        return self.exact and written_out(self._whole[0], to_the_most=True) <= _LIGHT

    def render_parts(self, spell: Spell | None = None) -> list[str]:
        """Patterns for Lark that a string must all match: smaller than `engine`, and more often exact."""

        def atom(charset: charsets.Charset) -> str:
            runs = ((start, stop - 1) for start, stop in charsets.spans(charset))
            return spell(tuple(runs)) if spell else charsets.write(charset)

        return [write(tree, atom) for tree, _ in self._parts]

    @property
    def parts_exact(self) -> bool:
        return all(exact for _, exact in self._parts)

    @property
    def forces_little(self) -> bool:
        """Forced text is never longer than the shortest way to finish a match, if that is known."""
        (tree, _), *others = self._parts
        return not others and tree.size <= SHORT and written_out(tree) <= SHORT

    @cached_property
    def recognizer(self) -> Recognizer:
        parts = all_of([f"/{part}/" for part in self.render_parts()])
        grammar = f"{HEADER}start: TEXT\nTEXT: {parts}\n"
        return Recognizer(grammar, f"the pattern {excerpt(self.pattern)}")

    def matches(self, text: str, partial: bool = False) -> bool:
        """Whether `text` is one of the strings or, if `partial`, may be the start of one."""
        if not self._may_backtrack:
            return self.recognizer.matches(text, partial)
        compiled = self._backtracking if self._weight <= _LIGHT else _compile_heavy(self.tree)
        try:
            return bool(compiled.fullmatch(text, partial=partial, timeout=limits.PATTERN_SECONDS))
        except (TimeoutError, MemoryError):
            raise GenerationError(
                f"The pattern {excerpt(self.pattern)} backtracks for over {limits.PATTERN_SECONDS:g} s on "
                f"{excerpt(text)}: rewrite it so that no two repeats can match the same text.",
                text,
            ) from None

    @cached_property
    def _whole(self) -> tuple[Node, bool]:
        return lower(self.tree)

    @cached_property
    def _parts(self) -> list[tuple[Node, bool]]:
        trees = conjuncts(self.tree)
        if len(trees) == 1:
            return [self._whole]
        parts = [*map(lower, trees)]
        return parts if all(exact for _, exact in parts) or not self.exact else [self._whole]

    @cached_property
    def _backtracking(self) -> Any:
        return _compile(self.tree)


def _compile(tree: Node) -> Any:
    # A group that can never match has left the tree, but something may still refer to it.
    groups = {part.group for part in tree.walk() if isinstance(part, Reference | Conditional)}
    unset = "".join(f"(?P<g{group}>){{0}}" for group in groups)
    return regex.compile(unset + write(tree), regex.V0, cache_pattern=False)


_compile_heavy = lru_cache(8)(_compile)


def without_dialect(pattern: str) -> str:
    return re.sub(r"^\(\?#(?:rust|python)\)", "", pattern)


@lru_cache(maxsize=1024)
def from_schema(pattern: str) -> Translated:
    """The strings in which a `pattern` is found. It is ECMAScript's, unless a comment before it says not."""
    bare = without_dialect(pattern)
    comment, pattern = pattern.removesuffix(bare), bare
    _check_text(pattern)
    if comment == "(?#python)":
        _check_syntax(pattern, 0)
    tree = _read(_DIALECTS[comment](pattern))
    # With text allowed in front, a partial match of an anchored pattern could never fail.
    anchored = all(START in option.parts for option in tree.options)
    return Translated(pattern, sequence(EMPTY if anchored else ANYTHING, tree, ANYTHING))


def from_rust(pattern: str) -> Translated:
    """The strings that one of the engine's own patterns matches."""
    return Translated(pattern, _read(reading.RustParser(pattern)))


@lru_cache(maxsize=limits.CACHED_GRAMMARS)
def from_python(pattern: str, flags: int = 0, module: ModuleType = re) -> Translated:
    """The strings that `module.fullmatch` accepts, where `module` is `re` or `regex`."""
    _check_text(pattern)
    letters = "".join(letter for letter, name in _FLAGS.items() if flags & getattr(module, name))
    parser = (reading.PythonParser if module is re else reading.RegexModuleParser)(pattern, letters)
    known = sum(getattr(module, name) for name in _FLAGS.values()) | getattr(module, "V0", 0)
    if flags & ~known:
        unknown = module.RegexFlag(flags & ~known)
        refuse(pattern, 0, f"the flag {unknown!r} is not supported", f"use only {', '.join(_FLAGS.values())}")
    if module is re:
        _check_syntax(pattern, flags)
    return Translated(pattern, _read(parser))


def _check_text(pattern: str) -> None:
    if len(pattern) > limits.PATTERN_LENGTH:
        message = f"it has {len(pattern):,} characters, and the limit is {limits.PATTERN_LENGTH:,}"
        refuse(pattern, 0, message, "use a choice or an enum for a list of words")
    require_unicode(pattern)


def _check_syntax(pattern: str, flags: int) -> None:
    try:
        re.compile(pattern, flags)
    except re.error as error:
        elsewhere = error.msg.startswith(("bad escape \\p", "bad escape \\P", "look-behind requires"))
        fix = USE_THE_REGEX_MODULE if elsewhere else "correct the syntax"
        refuse(pattern, error.pos or 0, error.msg, fix)
    except RecursionError:
        refuse(pattern, 0, f"groups nest over {limits.PATTERN_NESTING} deep", "flatten them")
    except (OverflowError, ValueError) as error:
        refuse(pattern, 0, str(error), "correct the counts and flags")


def _read(parser: reading.EcmaParser) -> Node:
    try:
        tree = parser.read()
    except RecursionError:
        parser.fail(parser.at, "its groups nest too deeply", "flatten them")
    if tree.depth >= DEEPEST:
        parser.fail(0, f"its options and repeats nest over {DEEPEST} deep", "flatten them")
    if _repeated_atoms(tree) > limits.PATTERN_REPEATS:
        parser.fail(0, f"its minimum counts come to over {limits.PATTERN_REPEATS:,}", "lower them")
    return tree


def _repeated_atoms(tree: Node, times: int = 1) -> int:
    """How many atoms the minimum counts make, once they are written out."""
    if not tree.children:
        return times if times > 1 else 0
    times *= max(tree.least, 1) if isinstance(tree, Repeat) else 1
    return sum(_repeated_atoms(child, times) for child in tree.children)


@lru_cache(limits.CACHED_GRAMMARS)
def sample_texts(grammar: str) -> list[str]:
    """A short text for each pattern and string of a grammar, shortest first. Check each before using it.

    They show the way out of a lexeme such as `/.*END/`, of which masks give no hint.
    """
    found = set()
    for string, pattern in set(_STRING_OR_PATTERN.findall(grammar)):
        with suppress(ConstraintError, ValueError, RecursionError):
            found.add(json.loads(string).encode().decode() if string else _sample(pattern))
    return sorted(filter(None, found), key=lambda text: (len(text), text))


@lru_cache(maxsize=1024)
def _sample(pattern: str) -> str:
    return _shortest(reading.RustParser(pattern).read())


def _shortest(tree: Node) -> str:
    match tree:
        case Chars(charset) if charset:
            return chr(next((point for point in _PLAINEST if charsets.holds(charset, point)), charset[0]))
        case Either(items):
            return min(map(_shortest, items), key=len)
        case Sequence(items):
            return "".join(map(_shortest, items))[:_LONGEST_SAMPLE]
        case Repeat(body, least) if least:
            return (_shortest(body) * min(least, _LONGEST_SAMPLE))[:_LONGEST_SAMPLE]
    return ""
