"""A table in the engine's form, and the grammars compiled for it.

They are kept, because a lexer that has run before computes masks about twice as fast.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from bytegate.matching.forcing import ForcedFinder
from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars import limits
from bytegate_grammars.engine import compile_grammar, make_tokenizer
from bytegate_grammars.errors import ConstraintError, VocabularyError

# Slices make masks inside strings many times cheaper, but take about this long to build for each token.
_SLICING_SECONDS = 1e-6
# The engine's usual ones, without that for white space: it slows each compile by 7%, and speeds up little.
_SLICES = [rf'[^"\\\x00-\x1F\x7F]{count}' for count in ("{1,10}", "{1,30}", "+")]
_PASSING = 4  # Grammars that hold a source of quotes are large and seldom come again, so few are kept.
_RECENT_MASKS = 32  # About as many as a schema has. Comparing with them all is quicker than hashing one.


class CompiledGrammar:
    """A grammar at its start. It never advances: matchers work on copies."""

    def __init__(self, cache: "GrammarCache", text: str, forces_little: bool, holds_source: bool) -> None:
        self.cache, self.text, self.holds_source = cache, text, holds_source
        self.tokenizer = cache.tokenizer()
        self.named_ids = [*map(int, dict.fromkeys(re.findall(r"<\[(\d+)\]>", text)))]
        self.names_stop = not cache.table.eos_ids.isdisjoint(self.named_ids)
        # The engine finds forced text faster than `ForcedFinder`, but is safe only where there is little.
        self.engine_forces = forces_little and cache.table.spells_every_prefix
        try:
            self.start: LLMatcher = compile_grammar(text, self.tokenizer, self.engine_forces)
        except ConstraintError as error:
            if is_stuck(str(error)):
                refuse_unspellable(cache.table, text, [])
            raise


class GrammarCache:
    """The engine's handle on one table, and the grammars last compiled for it."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._grammars: OrderedDict[str, CompiledGrammar] = OrderedDict()
        self._passing: OrderedDict[str, CompiledGrammar] = OrderedDict()
        self._masks: list[Any] = []
        self._seconds_until_slices = len(table.pieces) * _SLICING_SECONDS

    @cached_property
    def forced_finder(self) -> ForcedFinder:
        return ForcedFinder(self.table)

    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = to_llguidance(self.table, slices=[])
            return self._tokenizer

    def compile(
        self,
        text: str,
        forces_little: bool = False,
        holds_source: bool = False,
        unlike: CompiledGrammar | None = None,
    ) -> CompiledGrammar:
        """The cached grammar, or a new one if there is none or it is `unlike`, which has worn out.

        The two flags are those of its `Constraint`, or else of `unlike`.
        """
        if unlike is not None:
            forces_little, holds_source = unlike.engine_forces, unlike.holds_source
        kept = self._passing if holds_source else self._grammars
        grammar = kept.get(text)
        if grammar is None or grammar is unlike:
            grammar = CompiledGrammar(self, text, forces_little, holds_source)
        with self._lock:
            kept[text] = grammar
            kept.move_to_end(text)
            if len(kept) > (_PASSING if holds_source else limits.CACHED_GRAMMARS):
                kept.popitem(last=False)
        return grammar

    def interned(self, mask: bytearray) -> bytes:
        """`mask` as bytes: the same object as before if it came lately, so that it is not hashed again."""
        recent = self._masks  # Another thread may replace the list, but never changes it.
        try:
            found: bytes = recent[recent.index(mask)]
        except ValueError:
            found = bytes(mask)
            self._masks = [found, *recent[: _RECENT_MASKS - 1]]
        return found

    def note_slow_mask(self, seconds: float, grammar: CompiledGrammar) -> bool:
        """Adds slices once going without has cost as much as building them. True if `grammar` lacks them."""
        with self._lock:
            due = 0 < self._seconds_until_slices <= seconds
            self._seconds_until_slices -= seconds
            if due:
                self._tokenizer = grammar.tokenizer.with_slices(_SLICES)
                self._grammars.clear()
                self._passing.clear()
        return grammar.tokenizer is not self._tokenizer


def to_llguidance(table: Table, slices: Sequence[str] | None = None) -> LLTokenizer:
    """`slices` are regexes that speed up masks: None for the engine's own, `[]` for none."""
    if not table.eos_ids:
        known = ", ".join(map(repr, list(table.markers)[:8]))
        raise VocabularyError(
            f"{table.name} names no stop token. Load it with eos=, the id or spelling of each token "
            f"that ends the model's output.{f' Its markers include {known}.' if known else ''}"
        )
    # To the engine, the byte 0xFF starts a marker and an empty token is never allowed. No text has 0xFF.
    tokens = [b"" if 0xFF in piece else piece for piece in table.pieces]
    for token in table.non_text_ids:
        spelling = (table.pieces[token] or b"<[%d]>" % token)[: limits.TOKEN_BYTES - 1]
        tokens[token] = b"" if table.kinds[token] == TokenKind.UNUSED else b"\xff" + spelling
    try:
        return make_tokenizer(
            tokens, sorted(table.eos_ids), table.encode, None if slices is None else [*slices]
        )
    except ValueError as error:
        raise VocabularyError(f"llguidance refuses {table.name} with slices={slices!r}: {error}") from None


def is_stuck(engine_error: str) -> bool:
    """Whether the engine found no token to allow, or our encoder none to spell its forced text."""
    return "NoExtension" in engine_error or VocabularyError.__name__ in engine_error


def refuse_unspellable(table: Table, grammar: str, tokens: list[int]) -> None:
    """Call when stuck. Raises `VocabularyError` if the grammar needs a character that no token has."""
    if not table.missing_bytes or any(table.kinds[token] != TokenKind.TEXT for token in tokens):
        return
    try:
        engine = compile_grammar(grammar)  # On single bytes.
    except ConstraintError:
        return
    text = b"".join(table.pieces[token] for token in tokens)
    engine.consume_tokens(list(text))
    for _ in range(limits.FORCED_BYTES):  # A word may be spelled only as a whole.
        mask = np.frombuffer(engine.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little")[:255].nonzero()[0].tolist()
        if engine.is_error() or not allowed:
            break
        engine.consume_token(allowed[0])
        text += bytes(allowed[:1])
    try:
        table.encode(text.decode(errors="ignore"))
    except VocabularyError as error:
        raise VocabularyError(f"The constraint needs text that the model cannot write. {error}") from None
