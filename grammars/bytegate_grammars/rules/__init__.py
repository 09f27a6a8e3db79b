"""What Lark and GBNF constraints share: grammar text with gaps for the ids of the tokens that it names.

In either syntax, a grammar becomes a `tree` for each rule, is cut into `lexemes`, and goes through `writing`.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from textwrap import dedent
from typing import Any, NamedTuple, NoReturn

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER, Constraint, Markers
from bytegate_grammars.engine import FIRST_MARKER, Recognizer, try_if_large
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, literal, place, require_unicode

MOST_ITEMS = limits.GRAMMAR_BYTES // 16
MOST_REPEATS = limits.PATTERN_LENGTH // 2  # In one rule. The engine's memory grows as their square.

# An id tells nothing of its token's spelling, so in finished text anything shaped like a marker may be it.
_ANY_MARKER = rb"<[^<>\s]+>|\[[^\[\]\s]+\]"


class Marker(NamedTuple):
    """A token that a grammar gives by its spelling or by its id, and where it does so."""

    token: str | int
    source: str
    offset: int


Pieces = Sequence[str | Marker]
Remake = tuple[Callable[..., Any], tuple[Any, ...]]  # The call that made a constraint.


class Grammar(Constraint[str]):
    def __init__(self, pieces: Pieces, remake: Remake, is_foreign: bool = False) -> None:
        self._pieces = pieces
        self._remake = remake
        tokens = dict.fromkeys(piece.token for piece in pieces if isinstance(piece, Marker))
        self._stand_ins = ids = {token: number for number, token in enumerate(tokens, FIRST_MARKER)}
        self._fixed = None if self._stand_ins else "".join([HEADER, *map(str, pieces)])
        spellings = [re.escape(t.encode()) if isinstance(t, str) else _ANY_MARKER for t in self._stand_ins]
        text = "".join(piece if isinstance(piece, str) else f"<[{ids[piece.token]}]>" for piece in pieces)
        if is_foreign:
            try_if_large(text, is_foreign)
        self._recognizer = Recognizer(text, "the grammar", spellings)

    def _show(self, syntax: str, text: str) -> None:
        """Makes the user's text the `shape`, unless it is long or names tokens, which a prompt cannot."""
        text = dedent(text.replace("\r\n", "\n")).strip()
        is_plain = "".join(text.split()).isprintable()
        if len(text) <= limits.SHOWN_CHARACTERS and not self._stand_ins and is_plain:
            self.shape = f"text that matches this {syntax}:\n{text}"

    def grammar_for(self, vocab: Markers) -> str:
        return self._fixed or HEADER + "".join(
            piece if isinstance(piece, str) else f"<[{_id_of(piece, vocab)}]>" for piece in self._pieces
        )

    def parse(self, text: str) -> str:
        self._recognizer.read(text)
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake

    def __repr__(self) -> str:
        make, arguments = self._remake
        return f"{make.__name__}({excerpt(arguments[0])})"


def refuse(syntax: str, text: str, offset: int, message: str, fix: str) -> NoReturn:
    problem = Problem(place(text, offset), syntax, message, fix)
    raise ConstraintError("The grammar cannot be used.", [problem]) from None


def source_text(source: object, kind: str) -> str:
    """The text of a grammar that is given as text or as a path."""
    if isinstance(source, os.PathLike):
        try:
            source = Path(source).read_text(encoding=json.detect_encoding(Path(source).read_bytes()))
        except (OSError, UnicodeDecodeError) as error:
            raise ConstraintError(
                f"Cannot read a {kind} grammar from {os.fspath(source)!r}: {error}."
            ) from None
    if not isinstance(source, str):
        raise ConstraintError(f"A {kind} grammar is a str or a pathlib.Path, not {type(source).__name__}.")
    if len(source) > limits.GRAMMAR_BYTES:
        raise ConstraintError(
            f"The grammar has {len(source):,} characters; the limit is {limits.GRAMMAR_BYTES:,}."
        )
    if re.fullmatch(r"[^\n\"]{1,500}\.(?:gbnf|lark)", source):
        raise ConstraintError(f"{excerpt(source)} looks like a file's name: pass it as a pathlib.Path.")
    require_unicode(source)
    return source


def _id_of(marker: Marker, vocab: Markers) -> int:
    if isinstance(marker.token, int):
        return marker.token
    found = vocab.marker_id(marker.token)
    if found is None:
        message = f"the vocabulary has no control or user-defined token {excerpt(marker.token)}"
        fix = f"name one of vocab.markers, or write {literal(marker.token)} to match it as text"
        raise ConstraintError(
            "The grammar does not fit this model.",
            [Problem(place(marker.source, marker.offset), "token", message, fix)],
        )
    return found
