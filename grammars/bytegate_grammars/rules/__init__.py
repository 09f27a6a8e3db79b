"""What Lark and GBNF constraints share: grammar text with gaps for the ids of the tokens that it names.

In either syntax, a grammar becomes a `tree` for each rule, is cut into `lexemes`, and is written here.
"""

import json
import os
import re
from collections.abc import Callable
from functools import cache
from itertools import groupby
from pathlib import Path
from textwrap import dedent
from typing import Any, NoReturn

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint, Markers
from bytegate_grammars.engine import FIRST_MARKER, Recognizer
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, literal, place, require_unicode
from bytegate_grammars.lark_writer import LarkWriter, all_of
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.lowering import is_too_dear
from bytegate_grammars.regexes.reading import TextParser
from bytegate_grammars.regexes.tree import Chars, Either, Node, Repeat, Sequence, sequence, write, write_count
from bytegate_grammars.rules.tree import (
    IRREGULAR,
    PARAMETRIC,
    TOP,
    Guarded,
    Lexeme,
    Named,
    Opaque,
    Rule,
    Rules,
    Sealed,
    Terminal,
    Token,
    calls,
)

MOST_ITEMS = limits.GRAMMAR_BYTES // 16  # Each becomes a node, which takes far more memory than its text.
MOST_REPEATS = limits.PATTERN_LENGTH // 2  # In one rule. The engine's memory grows as their square.

# An id tells nothing of its token's spelling, so in finished text anything shaped like a marker may be it.
_ANY_MARKER = rb"<[^<>\s]+>|\[[^\[\]\s]+\]"
_LONGEST_UNNAMED = 60  # Characters of a lexeme that reads well where it is used.


class Grammar(Constraint[str]):
    """`call` is the function that made it, and its arguments, of which the first is the user's text."""

    def __init__(
        self, call: tuple[Any, ...], pieces: list[str | Token], forces_little: bool, is_foreign: bool = False
    ) -> None:
        self._call, self._pieces, self.forces_little = call, pieces, forces_little
        names = dict.fromkeys(piece.name for piece in pieces if isinstance(piece, Token))
        # The recognizer reads bytes, and has ids of its own for the tokens.
        self._stand_ins = {name: number for number, name in enumerate(names, FIRST_MARKER)}
        spellings = [re.escape(name.encode()) if isinstance(name, str) else _ANY_MARKER for name in names]
        text = self._with_ids(lambda token: self._stand_ins[token.name])
        self._recognizer = Recognizer(text, "the grammar", spellings, is_foreign)

    def grammar_for(self, vocab: Markers) -> str:
        if not self._stand_ins:
            return self._recognizer.grammar
        return self._with_ids(lambda token: self._id_of(token, vocab))

    def parse(self, text: str) -> str:
        self._recognizer.read(text)
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call[0], self._call[1:]

    def __repr__(self) -> str:
        return f"{self._call[0].__name__}({excerpt(self._call[1])})"

    def _show(self, syntax: str) -> None:
        """Makes the user's text the `shape`, unless it is long or names tokens, which a prompt cannot."""
        text = dedent(self._call[1].replace("\r\n", "\n")).strip()
        is_plain = "".join(text.split()).isprintable()
        if len(text) <= limits.SHOWN_CHARACTERS and not self._stand_ins and is_plain:
            self.shape = f"text that matches this {syntax}:\n{text}"

    def _with_ids(self, id_of: Callable[[Token], int]) -> str:
        return "".join(piece if isinstance(piece, str) else f"<[{id_of(piece)}]>" for piece in self._pieces)

    def _id_of(self, token: Token, vocab: Markers) -> int:
        if isinstance(token.name, int):
            return token.name
        if (found := vocab.marker_id(token.name)) is None:
            message = f"the vocabulary has no control or user-defined token {excerpt(token.name)}"
            fix = f"name one of vocab.markers, or write {literal(token.name)} to match it as text"
            problem = Problem(place(self._call[1], token.offset), "token", message, fix)
            raise ConstraintError("The grammar does not fit this model.", [problem])
        return found


class GrammarParser(TextParser):
    syntax: str

    def fail(self, offset: int, message: str, fix: str) -> NoReturn:
        problem = Problem(place(self.text, offset), self.syntax, message, fix)
        raise ConstraintError("The grammar cannot be used.", [problem]) from None


def source_text(source: object, kind: str) -> str:
    """The text of a grammar that is given as text or as a path."""
    if isinstance(source, os.PathLike):
        path = Path(source)
        try:
            source = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
        except (OSError, UnicodeDecodeError) as error:
            raise ConstraintError(f"Cannot read a {kind} grammar from {str(path)!r}: {error}.") from None
    if not isinstance(source, str):
        raise ConstraintError(f"A {kind} grammar is a str or a pathlib.Path, not {type(source).__name__}.")
    if len(source) > (most := limits.GRAMMAR_BYTES):
        raise ConstraintError(f"The grammar has {len(source):,} characters; the limit is {most:,}.")
    if re.fullmatch(r"[^\n\"]{1,500}\.(?:gbnf|lark)", source):
        raise ConstraintError(f"{excerpt(source)} looks like a file's name: pass it as a pathlib.Path.")
    require_unicode(source)
    return source


def as_lark(rules: Rules) -> list[str | Token]:
    """Rules whose leaves are lexemes, as the engine's Lark: text, and between it the tokens that it names."""
    writer = LarkWriter()
    names = {name: writer.reserve(_kind(name)) for name in rules}
    tokens: list[Token] = []

    @cache
    def written(tree: Node) -> str:
        match tree:
            case _ if not tree.features:
                return _plain(tree)
            case Rule(name, argument):
                return names[name] + argument
            case Guarded(body, condition):
                return f"{grouped(body) if isinstance(body, Either) else written(body)} %if {condition}"
            case Token():
                tokens.append(tree)
                return f"\0{len(tokens) - 1}\0"
            case Opaque(items, ("", " & ", *_)) if sum(not _is_negation(item) for item in items) > 1:
                return writer.rule(all_of([*map(grouped, items)]), "TEXT")
            case Opaque(items, words):
                text = words[0] + "".join(map(str.__add__, map(grouped, items), words[1:]))
                if isinstance(tree, Sealed):
                    return writer.rule(text, options=tree.attributes)
                return writer.rule(text, "TEXT")
            case Terminal(body):
                return grouped(body)
            case Lexeme(body) if is_too_dear(body):
                raise ConstraintError(
                    "The grammar has thousands of optional parts in a row, once its names are filled in, "
                    "which is too many for the engine: use a count such as {0,100}."
                )
            case Lexeme(body) if isinstance(body, Named | Opaque):
                return written(body)
            case Lexeme(body):
                is_short = not body.features and len(written(body)) <= _LONGEST_UNNAMED
                return written(body) if is_short else writer.rule(written(body), "TEXT")
            case Named(body, name):
                return writer.rule(written(body), _kind(name).upper())
            case Repeat(body, least, most):
                return grouped(body) + write_count(least, most)
            case Either(items):
                return " | ".join(map(written, items))
        runs = groupby(tree.children, lambda item: not item.features)
        parts = [part for plain, run in runs for part in ([sequence(*run)] if plain else run)]
        return " ".join(written(part) if isinstance(part, Repeat) else grouped(part) for part in parts)

    def grouped(tree: Node) -> str:
        text = written(tree)
        if not (tree.features and isinstance(tree, Sequence | Either | Repeat | Guarded)):
            return text
        if tree.features & PARAMETRIC:
            return f"({text})"
        return writer.rule(text, "group" if tree.features & IRREGULAR else "TEXT")

    parametric = {call.name for body in rules.values() for call in calls(body) if call.argument}
    for name, body in rules.items():
        writer.define(f"{names[name]}::_" if name in parametric else names[name], written(body))
    pieces = writer.grammar(names[TOP]).split("\0")
    return [tokens[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]


def _is_negation(tree: Node) -> bool:
    return isinstance(tree, Opaque) and tree.words[0].endswith("~")


def _kind(name: str) -> str:
    """The user's name for a rule, in the letters that the engine takes."""
    return "_".join(re.findall("[a-z][a-z0-9]*", name.lower())) or "rule"


def _plain(tree: Node) -> str:
    sets = [item.charset if isinstance(item, Chars) else () for item in tree.parts]
    if all(map(charsets.is_single, sets)):
        return literal("".join(chr(charset[0]) for charset in sets))
    return f"/{write(tree)}/"
