"""Finding the tokens that a grammar forces, a bounded stretch at a time.

The engine can do this itself, but reads to the end of the forced text in one call that nothing can stop. That
end may be gigabytes away, or never come. So unless a grammar is known to force little, we read ahead through
the engine's masks: where a mask allows just one byte, that byte is forced.
"""

import ctypes
from collections.abc import Collection, Iterator
from functools import cache
from time import thread_time
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from bytegate.vocab.table import Table
from bytegate_grammars import limits

# The words at the end of a full stretch may go on, and split in another way. The next stretch has them.
_UNSURE_TOKENS = 4
_STEPS_PER_CLOCK = 32  # Reading the clock costs as much as a step.


class _Step(NamedTuple):
    token: int  # Of one byte, or one that the grammar names.
    mask: Any  # All that may come in its place.


class ForcedFinder:
    """Reads ahead in any grammar of one table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._lengths = np.fromiter(map(len, table.pieces), np.int16)
        singles = (token for token in (self._lengths == 1).nonzero()[0].tolist() if not table.kinds[token])
        by_byte = {table.pieces[token]: token for token in singles}
        # A mask's bits for single bytes lie close together, and are read as one number.
        self._first = min(by_byte.values(), default=0) // 8 * 8
        self._window = slice(self._first // 8, max(by_byte.values(), default=0) // 8 + 1)
        self._byte_bits = sum(1 << token - self._first for token in by_byte.values())
        self._mask_type = ctypes.c_char * ((len(table.pieces) + 31) // 32 * 4)
        self._longer_than = cache(self._tokens_longer_than)
        # Two tokens that begin differently show that nothing is forced, far more cheaply than a mask.
        # Masks are dearest in free text, which allows these letters.
        self._letters = [[by_byte[letter]] for letter in (b"z", b"q") if letter in by_byte]
        self._last_choice: list[list[int]] = []  # Two bytes of the last mask that had several.

    def find(
        self, engine: LLMatcher, tokenizer: LLTokenizer, named: Collection[int], previous: list[int]
    ) -> list[int]:
        """The ids that must come next, split as after the token in `previous`. `engine` stays where it is."""
        if not self._table.spells_every_prefix:
            return []  # The bytes that a mask allows would not show all that may come.
        steps = list(self._read_ahead(engine, named))
        if not steps:
            return []
        pieces = self._table.pieces
        text = b"".join([b"\xff[%d]" % token if token in named else pieces[token] for token, _ in steps])
        ids, tail = tokenizer.tokenize_partial(text, previous)
        if len(steps) == limits.FORCED_BYTES:
            return ids[:-_UNSURE_TOKENS]
        return ids + self._closed_tokens(tokenizer.tokenize_bytes(tail), steps[-len(tail) :]) if tail else ids

    def has_choice(self, engine: LLMatcher) -> bool:
        """A quick test. If it is true, nothing is forced."""
        return _allows_both(engine, self._last_choice)

    def _read_ahead(self, engine: LLMatcher, named: Collection[int]) -> Iterator[_Step]:
        """Goes on for as long as there is just one way to."""
        size, deadline = ctypes.sizeof(self._mask_type), thread_time() + limits.STEP_SECONDS
        for count in range(limits.FORCED_BYTES):
            if _allows_both(engine, self._letters):
                self._last_choice = self._letters
                return
            if engine.is_accepting():
                return
            mask: Any = self._mask_type()
            engine.unsafe_compute_mask_ptr(ctypes.addressof(mask), size)
            bits = int.from_bytes(mask[self._window], "little") & self._byte_bits
            highest = self._first + bits.bit_length() - 1
            if bits & (bits - 1):
                self._last_choice = [[highest], [self._first + (bits & -bits).bit_length() - 1]]
                return
            ways = [token for token in named if mask[token >> 3][0] >> (token & 7) & 1]
            if bits:
                ways.append(highest)
            if len(ways) != 1 or ways[0] in self._table.eos_ids:
                return
            if not count:
                engine = engine.deep_copy()
            engine.consume_token(ways[0])
            yield _Step(ways[0], mask)
            if count % _STEPS_PER_CLOCK == _STEPS_PER_CLOCK - 1 and thread_time() > deadline:
                return

    def _closed_tokens(self, tokens: list[int], steps: list[_Step]) -> list[int]:
        """The last `tokens` of the forced text, up to where an allowed token could run on past its end.

        In `"age": ` the space is left to the model, if ` -` is a token and the number may be negative.
        """
        start = 0
        for index, token in enumerate(tokens):
            end = start + len(self._table.pieces[token])
            for offset in range(start, end):
                allowed = np.frombuffer(steps[offset].mask, np.uint32)
                if np.count_nonzero(allowed & self._longer_than(len(steps) - offset)):
                    return tokens[:index]
            start = end
        return tokens

    def _tokens_longer_than(self, length: int) -> NDArray[np.uint32]:
        bits = np.packbits(self._lengths > length, bitorder="little")
        return np.pad(bits, (0, -len(bits) % 4)).view(np.uint32)


def _allows_both(engine: LLMatcher, drafts: list[list[int]]) -> bool:
    return len(drafts) == 2 and bool(engine.validate_tokens(drafts[0]) and engine.validate_tokens(drafts[1]))
