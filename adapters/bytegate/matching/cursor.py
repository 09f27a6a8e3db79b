"""One output's place in a constraint: what may come next, and whether it may end.

It wraps the engine's matcher, which fails quietly, keeps stale masks and mishandles stop tokens.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from bytegate.matching import masks
from bytegate.matching.compiled import CompiledGrammar, is_stuck, refuse_unspellable
from bytegate_grammars import limits
from bytegate_grammars.constraint import Violation, Watcher
from bytegate_grammars.engine import failure
from bytegate_grammars.errors import GenerationError, TokenRejected, UsageError, VocabularyError

T = TypeVar("T")

_SLOW_MASK_SECONDS = 2e-4  # With slices, a mask inside a string takes a tenth of this.
_SNAPSHOT_GAP = 32  # Tokens. Most rollbacks are shorter, and replaying as many takes microseconds.
_UNASKED: tuple[int | None, Watcher | None] = (None, None)


class DeadEnd(GenerationError):
    """No token may come next."""

    violation: Violation | None = None  # The deferred check that is the cause, if one is.

    def __reduce__(self) -> tuple[Any, ...]:
        """A violation does not pickle, and only the process that wrote the output can go back."""
        return DeadEnd, self.args, vars(self) | {"violation": None}


class _Snapshot(NamedTuple):
    length: int
    engine: LLMatcher
    watcher: Watcher | None


class Cursor:
    def __init__(self, grammar: CompiledGrammar, watcher: Watcher | None) -> None:
        self.grammar = grammar
        self.table = grammar.cache.table
        self.tokens: list[int] = []  # All that were advanced. Read it; do not change it.
        self.stopped = False  # A stop token was advanced. The engine never sees those.
        self._engine = grammar.start.deep_copy()
        self._watcher = watcher
        self._next = _UNASKED  # The token that `allows` passed last, and the watcher after it.
        self._forced: list[int] | None = None  # None until it is asked for. Forks share the list.
        self._start = self._snapshot = _Snapshot(0, grammar.start, watcher)
        self._size = len(self.table.pieces)
        self._stops = self.table.eos_ids
        self._buffer: tuple[bytearray, int] | None = None  # For the engine's masks, with its address.
        self._was_slow = True  # Of the last mask.
        self._last_bits = b""  # A string's tokens all have one mask, and the same object is hashed only once.

    @property
    def watched(self) -> bool:
        """Whether `allows` runs checks that the mask does not cover."""
        return self._watcher is not None

    @property
    def text(self) -> str:
        """The output so far, without its stop token."""
        return self._text(self.tokens)

    @property
    def settled(self) -> float:
        """How many bytes of the output no deferred check can undo."""
        return math.inf if self._watcher is None else self._watcher.settled

    @property
    def can_stop(self) -> bool:
        """The text so far is a whole valid output."""
        return self.completes([])

    @property
    def must_stop(self) -> bool:
        """The text so far is a whole valid output, and nothing but a stop token may follow."""
        if not self.tokens:  # The engine notices that nothing can follow only as it takes a token.
            return self.can_stop and int(self.mask().sum()) <= len(self._stops)
        return self.stopped or (self._engine.is_stopped() and self.can_stop)

    def allows(self, token_id: int) -> bool:
        if token_id == self._next[0]:
            return True
        if self.stopped or token_id in self._stops or not 0 <= token_id < self._size:
            return self.count_allowed((token_id,)) == 1
        if not (self._engine.validate_tokens([token_id]) or self._validate_again([token_id])):
            return False
        try:
            self._next = token_id, self._watcher and self._watch(self._watcher, token_id)
        except Violation:
            return False
        return True

    def count_allowed(self, draft: Iterable[int]) -> int:
        """How many of these ids, in turn, could be advanced."""
        return self._check(list(draft))[0]

    def violation_in(self, draft: Iterable[int]) -> Violation | None:
        """The deferred check that keeps these ids from being advanced, if it is one that does."""
        return self._check(list(draft))[1] if self._watcher else None

    def _check(self, ids: list[int]) -> tuple[int, Violation | None]:
        text: list[int] = []
        for token in ids:
            if self.stopped or token in self._stops or not 0 <= token < self._size:
                break
            text.append(operator.index(token))
        count = self._engine.validate_tokens(text) or self._validate_again(text)
        ends = count == len(text) < len(ids) and self._may_end(text, int(ids[count]))
        if self._watcher is not None and not self.stopped:
            watcher, passed = self._watcher, 0
            try:
                for token in text[:count]:
                    watcher = self._watch(watcher, token)
                    passed += 1
                if ends:
                    watcher.finish()
            except Violation as violation:
                return passed, violation.with_traceback(None)  # It would hold its caller, in a cycle.
        while ends and count < len(ids) and ids[count] in self._stops:
            count += 1
        return count, None

    def completes(self, text: list[int]) -> bool:
        """Whether the output may stop after these ids. Unlike `count_allowed`, it is quick to say no."""
        if self._engine.validate_tokens(text) < len(text):
            return False
        stops = self._stops if self.grammar.names_stop else [min(self._stops)]
        return any(self._may_end(text, s) and self.count_allowed([*text, s]) > len(text) for s in stops)

    def advance(self, token_id: int) -> None:
        """Moves past one token, or raises `TokenRejected` and changes nothing."""
        token = operator.index(token_id)
        if not self.allows(token):
            piece = repr(self.table.pieces[token]) if 0 <= token < self._size else "not in the vocabulary"
            reason = self.violation_in([token]) or "choose one that matcher.mask() allows"
            raise TokenRejected(f"Token {token} ({piece}) may not come {self._place()}: {reason}.")
        start = thread_time() if len(self.tokens) % 8 == 7 else None  # The clock costs as much as a token.
        if token in self._stops:
            self.stopped = True
        else:
            if not self._engine.consume_token(token):
                self._again(LLMatcher.consume_token, token)
            self._watcher = self._next[1]
        self._next = _UNASKED
        self._forced = (self._forced[1:] or None) if self._forced and self._forced[0] == token else None
        self.tokens.append(token)
        if start is not None:
            self._seconds_since(start)

    def forced(self) -> list[int]:
        """Ids that must come next, in the tokenizer's own split. Long text comes a stretch at a time."""
        if self._forced is None:
            self._forced = self._find_forced()
        return self._forced.copy()

    def _find_forced(self) -> list[int]:
        grammar = self.grammar
        if self.stopped or self._engine.is_stopped():
            return []
        if grammar.engine_forces:
            ids = self._engine.compute_ff_tokens()
            return self._again(LLMatcher.compute_ff_tokens) if self._engine.is_error() else ids
        finder = grammar.cache.forced_finder
        if finder.has_choice(self._engine):
            return []
        start = thread_time()
        ids = finder.find(self._engine, grammar.tokenizer, grammar.named_ids, self.tokens[-1:])
        self._seconds_since(start)
        return ids

    def spell(self, text: bytes) -> list[int]:
        """The tokenizer's own tokens for `text`, which may end inside a character, if it has any."""
        try:  # The engine would call this too, and turn any error in it, even Ctrl-C, into a panic.
            return self.table.encode(text.decode())
        except VocabularyError:
            return []
        except UnicodeDecodeError:
            has_bytes = self.table.missing_bytes.isdisjoint(text)
            return self.grammar.tokenizer.tokenize_bytes(text) if has_bytes else []

    def mask(self) -> NDArray[np.bool_]:
        """One bool for each id: whether the grammar allows it next."""
        return masks.unpack(self._bits(), self._size)

    def bitmask(self) -> NDArray[np.int32]:
        """The mask, packed: token `i` is bit `i % 32` of word `i // 32`."""
        return np.frombuffer(self._bits(), np.int32).copy()

    def fork(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin.tokens = self.tokens.copy()
        twin._engine, twin._buffer = self._engine.deep_copy(), None
        return twin

    __copy__ = fork

    def __deepcopy__(self, _: object) -> Self:
        return self.fork()

    def rollback(self, n: int) -> None:
        """Takes back the last `n` tokens, from a snapshot: the engine's own way keeps stale masks."""
        if not 0 <= n <= len(self.tokens):
            raise UsageError(f"Cannot roll back {n} tokens: {len(self.tokens)} have been advanced.")
        del self.tokens[len(self.tokens) - n :]
        self.stopped = bool(self.tokens) and self.tokens[-1] in self._stops
        self._next, self._forced = _UNASKED, None
        if self._snapshot.length > len(self.tokens):
            self._snapshot = self._start
        if len(self.tokens) - self._snapshot.length > 2 * _SNAPSHOT_GAP:
            self._snapshot = self._replay(len(self.tokens) - _SNAPSHOT_GAP)
        _, self._engine, self._watcher = self._replay(len(self.tokens))
        if self._engine.is_error():
            self._again(LLMatcher.is_error)

    def _replay(self, length: int) -> _Snapshot:
        start, engine, watcher = self._snapshot
        tokens = [token for token in self.tokens[start:length] if token not in self._stops]
        engine = engine.deep_copy()
        if tokens:
            engine.consume_tokens(tokens)
        if watcher is not None:
            for token in tokens:
                watcher = self._watch(watcher, token)
        return _Snapshot(length, engine, watcher)

    def _recompile(self) -> None:
        self.grammar = self.grammar.cache.compile(self.grammar.text, unlike=self.grammar)
        self._start = self._snapshot = self._start._replace(engine=self.grammar.start)
        self._engine = self._replay(len(self.tokens)).engine

    def _again(self, call: Callable[..., T], *arguments: Any) -> T:
        """Retries a failed call. Copies of a grammar share one lexer, which another may have worn out."""
        self._recompile()
        outcome = call(self._engine, *arguments)
        if not self._engine.is_error():
            return outcome
        reason = failure(self._engine)
        self._recompile()  # An engine never leaves its error state.
        if is_stuck(reason):
            refuse_unspellable(self.table, self.grammar.text, self.tokens)
            raise self.dead_end()
        raise self._error(f"the engine gave up ({reason}). Simplify the constraint")

    def _validate_again(self, tokens: list[int]) -> int:
        """The engine counts no token as valid once it has failed."""
        return self._again(LLMatcher.validate_tokens, tokens) if self._engine.is_error() else 0

    def _watch(self, watcher: Watcher, token: int) -> Watcher:
        return watcher.after(self.table.pieces[token], bool(self.table.kinds[token]))

    def _may_end(self, draft: list[int], token: int) -> bool:
        """Whether `token` is a stop token that the grammar lets follow `draft`."""
        if token not in self._stops or self.stopped:
            return token in self._stops
        engine = self._engine
        if draft:
            engine = engine.deep_copy()
            engine.consume_tokens(draft)
        if engine.is_accepting():
            return True
        if self._engine.is_error():
            self._again(LLMatcher.is_accepting)
            return self._may_end(draft, token)
        if not self.grammar.names_stop:
            return False
        engine = engine.deep_copy()  # A grammar may name a stop token as its last.
        return engine.consume_token(token) and engine.is_accepting()

    def _bits(self) -> bytes:
        if self.stopped:
            return _only(tuple(self._stops), self._size)
        if forced := self.forced():
            return _only((forced[0],), self._size)
        if self._buffer is None:  # `compute_bitmask` would spend 5 µs on copying.
            bits = bytearray((self._size + 31) // 32 * 4)
            self._buffer = bits, ctypes.addressof(ctypes.c_char.from_buffer(bits))
        bits, address = self._buffer
        # Processor time takes a system call, so it is read only once the wall clock has seen a slow mask.
        began, start = perf_counter(), thread_time() if self._was_slow else None
        self._engine.unsafe_compute_mask_ptr(address, len(bits))
        seconds = perf_counter() - began if start is None else self._seconds_since(start)
        self._was_slow = seconds > _SLOW_MASK_SECONDS
        if self._engine.is_error():
            self._again(LLMatcher.unsafe_compute_mask_ptr, address, len(bits))
        elif self._was_slow and self.grammar.cache.note_slow_mask(seconds, self.grammar):
            self._recompile()
        for token in self._stops if self.grammar.names_stop else ():
            if bits[token >> 3] >> (token & 7) & 1 and not self._may_end([], token):
                bits[token >> 3] ^= 1 << (token & 7)
        if bits != self._last_bits:
            self._last_bits = self.grammar.cache.interned(bits)
        return self._last_bits

    def _seconds_since(self, start: float) -> float:
        """An ambiguous grammar gets slower with every token, and the engine's own limits never fire."""
        seconds = thread_time() - start
        if seconds > limits.STEP_SECONDS:
            raise self._error(f"one token took the engine {seconds:.1f} s. Make the grammar less ambiguous")
        return seconds

    def dead_end(self, violation: Violation | None = None) -> DeadEnd:
        """The error to raise when no token may come next."""
        error = DeadEnd(self._message(str(violation or "the constraint allows no token here")), self.text)
        error.violation = violation
        return error

    def _error(self, reason: str) -> GenerationError:
        return GenerationError(self._message(reason), self.text)

    def _message(self, reason: str) -> str:
        return f"Generation cannot go on {self._place()}: {reason}."

    def _place(self) -> str:
        return f"after {self._text(self.tokens[-12:])!r}" if self.tokens else "at the start"

    def _text(self, tokens: list[int]) -> str:
        pieces = (self.table.pieces[token] for token in tokens if token not in self._stops)
        return b"".join(pieces).decode(errors="replace")


@lru_cache(256)  # The same object is hashed only once.
def _only(tokens: tuple[int, ...], size: int) -> bytes:
    """The mask that allows just these of `size` tokens."""
    bits = bytearray((size + 31) // 32 * 4)
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return bytes(bits)
