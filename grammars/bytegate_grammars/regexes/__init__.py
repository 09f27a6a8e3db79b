r"""Patterns of several dialects in the engine's syntax, which has no anchors, look-around or flags.

>>> from_schema(r"^(?!0)\d+$").engine
'^[1-9][0-9]*$'
"""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

import regex

from bytegate_grammars import limits
from bytegate_grammars.constraint import FORCES_LITTLE, HEADER
from bytegate_grammars.engine import Recognizer
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.escaping import excerpt, require_unicode
from bytegate_grammars.lark_writer import all_of
from bytegate_grammars.regexes.charsets import spans
from bytegate_grammars.regexes.dialects import EcmaParser, PythonParser, RegexModuleParser, RustParser
from bytegate_grammars.regexes.effort import forces_little, written_out
from bytegate_grammars.regexes.lowering import DEEPEST, conjuncts, lower
from bytegate_grammars.regexes.reading import PatternParser, refuse
from bytegate_grammars.regexes.tree import (
    ANYTHING,
    EMPTY,
    START,
    Conditional,
    Node,
    Reference,
    Repeat,
    items_of,
    options_of,
    sequence,
    walk,
)
from bytegate_grammars.regexes.writing import write

_FLAGS = {"a": "ASCII", "i": "IGNORECASE", "m": "MULTILINE", "s": "DOTALL", "x": "VERBOSE", "u": "UNICODE"}
_LIGHT, _HEAVIEST = 2_000, 120_000  # Nodes of a tree, with its counts written out.


# Writes one set of characters, given as sorted pairs of its first and last code points, as one atom.
Spell = Callable[[tuple[tuple[int, int], ...]], str]


class Translated:
    """A pattern's meaning, as a set of whole strings."""

    def __init__(self, pattern: str, tree: Node) -> None:
        self.pattern = pattern
        self.tree = tree
        # The `regex` module writes minimum counts out, with a copy of each class, in up to 1 kB a node.
        self._weight = written_out(tree, to_the_most=False)
        self._may_backtrack = self._weight + 2 * tree.size <= _HEAVIEST  # It is also slow to read them.
        if not self._may_backtrack and not self.parts_exact:
            message = "it needs a deferred check, and its counts and Unicode classes are too many for one"
            refuse(pattern, 0, message, "lower the counts, or use ASCII classes")

    @property
    def engine(self) -> str:
        """A `pattern` for the engine that matches all the strings, and no others if `exact`."""
        return f"^{self.render()}$"

    @property
    def exact(self) -> bool:
        return self._whole[1]

    @cached_property
    def suits_any_library(self) -> bool:
        """Whether `engine` is exact, and small even to a library that writes its counts out."""
        return self.exact and written_out(self._whole[0], to_the_most=True) <= _LIGHT

    def render(self, spell: Spell | None = None) -> str:
        """`engine` without its anchors, to stand between slashes in Lark."""
        return _rendered(self._whole[0], spell)

    def render_parts(self, spell: Spell | None = None) -> list[str]:
        """Like `render`, as patterns to join with `&`. Smaller, and exact more often: see `parts_exact`."""
        return [_rendered(tree, spell) for tree, _ in self._parts]

    @property
    def parts_exact(self) -> bool:
        return all(exact for _, exact in self._parts)

    @cached_property
    def recognizer(self) -> Recognizer:
        """Of the parts, with their grammar."""
        parts = all_of([f"/{part}/" for part in self.render_parts()])
        is_short = len(self._parts) == 1 and forces_little(self._parts[0][0])
        grammar = f"{HEADER}start: TEXT\nTEXT: {parts}\n{FORCES_LITTLE * is_short}"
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
    groups = {part.group for part in walk([tree]) if isinstance(part, Reference | Conditional)}
    unset = "".join(f"(?P<g{group}>){{0}}" for group in groups)
    return regex.compile(unset + write(tree), regex.V0, cache_pattern=False)


_compile_heavy = lru_cache(8)(_compile)


def without_dialect(pattern: str) -> str:
    return re.sub(r"^\(\?#(?:rust|python)\)", "", pattern)


@lru_cache(maxsize=1024)
def from_schema(pattern: str) -> Translated:
    """The strings in which a `pattern` is found. It is ECMAScript's, unless a comment before it says not."""
    comment, pattern = pattern.removesuffix(bare := without_dialect(pattern)), bare
    _check_text(pattern)
    if comment == "(?#python)":
        _check_syntax(pattern, 0)
    tree = _read({"": EcmaParser, "(?#rust)": RustParser, "(?#python)": PythonParser}[comment](pattern))
    # With text allowed in front, a partial match of an anchored pattern could never fail.
    anchored = all(START in items_of(option) for option in options_of(tree))
    return Translated(pattern, sequence(EMPTY if anchored else ANYTHING, tree, ANYTHING))


def from_rust(pattern: str) -> Translated:
    """The strings that one of the engine's own patterns matches."""
    return Translated(pattern, _read(RustParser(pattern)))


@lru_cache(maxsize=limits.CACHED_GRAMMARS)
def from_python(pattern: str, flags: int = 0, module: ModuleType = re) -> Translated:
    """The strings that `module.fullmatch` accepts, where `module` is `re` or `regex`."""
    _check_text(pattern)
    letters = "".join(letter for letter, name in _FLAGS.items() if flags & getattr(module, name))
    parser = (PythonParser if module is re else RegexModuleParser)(pattern, letters)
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
        fix = "pass regex.compile(pattern), from the regex module" if elsewhere else "correct the syntax"
        refuse(pattern, error.pos or 0, error.msg, fix)
    except RecursionError:
        refuse(pattern, 0, f"groups nest over {limits.PATTERN_NESTING} deep", "flatten them")
    except (OverflowError, ValueError) as error:
        refuse(pattern, 0, str(error), "correct the counts and flags")


def _read(parser: PatternParser) -> Node:
    try:
        tree = parser.read()
    except RecursionError:
        refuse(parser.pattern, parser.at, "its groups nest too deeply", "flatten them")
    if tree.depth >= DEEPEST:
        refuse(parser.pattern, 0, f"its options and repeats nest over {DEEPEST} deep", "flatten them")
    if _unrolled(tree) > limits.PATTERN_REPEATS:
        message = f"its minimum counts come to over {limits.PATTERN_REPEATS:,}"
        refuse(parser.pattern, 0, message, "lower them")
    return tree


def _unrolled(tree: Node, times: int = 1) -> int:
    """How many atoms the minimum counts make, once they are written out."""
    times *= max(tree.least, 1) if isinstance(tree, Repeat) else 1
    return sum(_unrolled(child, times) for child in tree.children) if tree.children else times * (times > 1)


def _rendered(tree: Node, spell: Spell | None) -> str:
    if spell is None:
        return write(tree)
    return write(tree, lambda charset: spell(tuple((start, stop - 1) for start, stop in spans(charset))))
