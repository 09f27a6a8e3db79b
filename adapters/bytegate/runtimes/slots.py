"""What transformers and MLX have in common: a runtime in which each slot has a cache of its own."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from bytegate.checks import out_of_range
from bytegate.decoding.runtime import CLOSED, DEFAULT_CONTEXT, CacheFull, Checkpoints, Feed, Logits, PassCosts
from bytegate.runtimes.costs import measured_costs
from bytegate_grammars.errors import UsageError

LONGEST_SHARED = 32  # Tokens. A longer feed keeps the hardware busy alone, so it gets a pass of its own.


class SlotRuntime(ABC):
    wants_even_passes = False
    packs = False
    _TRAINING: str  # The attribute behind a module's `training`.

    def __init__(self, model: Any, n_ctx: int, n_batch: int, n_slots: int) -> None:
        self.n_ctx, self.n_batch, self.n_slots = n_ctx, n_batch, n_slots
        self.full_speed = n_ctx
        self._model = model
        self._lock = threading.RLock()
        self._held: list[list[int]] = [[] for _ in range(n_slots)]
        self._caches: list[Any] = [None] * n_slots
        self._checkpoints = [Checkpoints()] * n_slots
        self.can_trim = self._can_cut(self._new_cache())
        self.needs_checkpoints = not self.can_trim

    @property
    def closed(self) -> bool:
        return self._model is None

    @contextmanager
    def using(self) -> Iterator[None]:
        with self._lock:
            if self.closed:
                raise UsageError(CLOSED)
            # Dropout must be off, though the owner may be in the middle of training.
            modules = self._model.modules() if self._model.training else ()
            training = [module for module in modules if module.training]
            for module in training:
                setattr(module, self._TRAINING, False)
            try:
                yield
            finally:
                for module in training:
                    setattr(module, self._TRAINING, True)

    def pass_costs(self) -> PassCosts | None:
        return measured_costs(self, type(self._model).__name__, self._setup())

    def held(self, slot: int) -> Sequence[int]:
        return self._held[slot]

    def resumable(self, slot: int, length: int) -> int:
        if self.can_trim or length >= len(self._held[slot]):
            return length
        return max(self._checkpoints[slot].upto(length), default=0)

    def trim(self, slot: int, length: int) -> None:
        if length < len(self._held[slot]):
            self.copy(slot, slot, length)

    def copy(self, source: int, target: int, length: int) -> None:
        held, cache, length = self._held[source], self._caches[source], self.resumable(source, length)
        checkpoints, extra = self._checkpoints[source].upto(length), max(len(held) - length, 0)
        self._take(target)
        self._checkpoints[target] = checkpoints
        if held[:length]:
            if extra and not self.can_trim:
                cache, extra = checkpoints[length], 0
            self._caches[target], self._held[target] = self._clone(cache, extra), held[:length]

    def checkpoint(self, slot: int) -> None:
        state = self._clone(self._caches[slot], 0)
        self._checkpoints[slot] = self._checkpoints[slot].adding(len(self._held[slot]), state)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        if sum(map(len, self._held)) + sum(len(feed.tokens) for feed in feeds) > self.n_ctx:
            raise CacheFull
        logits: dict[int, Logits] = {}
        for group in self._groups(feeds):
            slots = [feed.slot for feed in group]
            held = [self._held[slot] for slot in slots]
            for slot, tokens in zip(slots, held, strict=True):  # A failed pass leaves these behind.
                self._checkpoints[slot] = self._checkpoints[slot].upto(len(tokens))
            caches = [self._take(slot) or self._new_cache() for slot in slots]
            rows = self._run(group, caches, list(map(len, held)))
            for feed, cache, tokens in zip(group, caches, held, strict=True):
                self._caches[feed.slot], self._held[feed.slot] = cache, [*tokens, *feed.tokens]
            ends = np.cumsum([len(feed.outputs) for feed in group[:-1]], dtype=np.intp)
            logits |= dict(zip(slots, np.split(rows, ends), strict=True))
        return [logits[feed.slot] for feed in feeds]

    def close(self) -> None:
        with self._lock:
            self._model = None
            for slot in range(self.n_slots):
                self._take(slot)
                self._checkpoints[slot] = Checkpoints()

    def _groups(self, feeds: Sequence[Feed]) -> list[list[Feed]]:
        """The feeds of each call of the model."""
        alone, shared = [], defaultdict(list)
        for feed in sorted(feeds):
            if len(feed.tokens) <= LONGEST_SHARED and (key := self._batch_key(feed)) is not None:
                shared[key].append(feed)
            else:
                alone.append([feed])
        return [*alone, *shared.values()]

    def _take(self, slot: int) -> Any:
        """Empties a slot and gives its cache, so that an interrupted change leaves nothing half done."""
        cache = self._caches[slot]
        self._held[slot], self._caches[slot] = [], None
        return cache

    @abstractmethod
    def _setup(self) -> object:
        """All that decides how long a pass takes on a given machine."""

    @abstractmethod
    def _new_cache(self) -> Any: ...

    @abstractmethod
    def _can_cut(self, cache: Any) -> bool: ...

    @abstractmethod
    def _clone(self, cache: Any, cut: int) -> Any:
        """A copy without the last `cut` tokens."""

    @abstractmethod
    def _batch_key(self, feed: Feed) -> Hashable | None:
        """Feeds with the same one can share a call of the model. None if it must go alone."""

    @abstractmethod
    def _run(self, feeds: list[Feed], caches: list[Any], starts: list[int]) -> Logits:
        """The rows that a group wants, in order. Leaves the grown caches in `caches`."""


def loaded_already(options: Iterable[str]) -> UsageError:
    names = ", ".join(options)
    return UsageError(f"This model is loaded already: drop {names}, or pass its folder or hub id instead.")


def context_size(n_ctx: int | None, trained: int | None) -> int:
    if n_ctx and trained and n_ctx > trained:
        raise out_of_range("n_ctx", n_ctx, f"at most the model's {trained} positions")
    return n_ctx or min(trained or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
