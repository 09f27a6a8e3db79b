"""Compiled grammars, kept because a lexer that has run before computes masks about twice as fast."""

import re
import threading
from collections import OrderedDict
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from bytegate.matching.forcing import ForcedFinder
from bytegate.vocab.llguidance import is_stuck, refuse_unspellable, to_llguidance
from bytegate.vocab.table import Table
from bytegate_grammars import limits
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.errors import ConstraintError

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
