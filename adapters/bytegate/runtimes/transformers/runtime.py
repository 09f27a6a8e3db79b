"""A transformers model as a runtime. Each slot has a cache of its own."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from bytegate.decoding.runtime import CacheFull, Checkpoints, Feed, Logits, PassCosts
from bytegate.runtimes.transformers.packing import can_pack, forward_packed
from bytegate_grammars.errors import UsageError

_LONGEST_PACKED = 32  # A longer feed keeps the processor busy alone.


class TransformersRuntime:
    wants_even_passes = False
    costs: PassCosts | None = None

    def __init__(self, model: Any, n_ctx: int, n_batch: int, n_slots: int) -> None:
        self.n_ctx, self.n_batch, self.n_slots = n_ctx, n_batch, n_slots
        self._model = model
        self._lock = threading.RLock()
        self._held: list[list[int]] = [[] for _ in range(n_slots)]
        self._caches: list[Any] = [None] * n_slots
        self.can_trim = all(type(layer) is DynamicLayer for layer in self._new_cache().layers)
        self.needs_checkpoints = not self.can_trim
        self._checkpoints = [Checkpoints()] * n_slots
        self._packs = can_pack(model)
        # transformers' Mamba 1 layers forget their state when given several tokens. So only a first pass may.
        self._steps = not self.can_trim and any("dt_proj" in name for name, _ in model.named_parameters())
        if self._steps:
            self.n_batch = n_ctx

    @contextmanager
    def using(self) -> Iterator[None]:
        with self._lock, torch.inference_mode():
            if self._model is None:
                raise UsageError("This model is closed: load it again.")
            # Dropout must be off, though the owner may be in the middle of training.
            training = (
                [module for module in self._model.modules() if module.training]
                if self._model.training
                else []
            )
            for module in training:
                module.training = False
            try:
                yield
            finally:
                for module in training:
                    module.training = True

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
        checkpoints = self._checkpoints[source].upto(length)
        self._take(target)
        self._checkpoints[target] = checkpoints
        if length:
            cache = self._clone(cache if self.can_trim or length >= len(held) else checkpoints[length])
            if self.can_trim and length < len(held):
                cache.crop(length - len(held))
            self._caches[target], self._held[target] = cache, held[:length]

    def checkpoint(self, slot: int) -> None:
        state = self._clone(self._caches[slot])
        self._checkpoints[slot] = self._checkpoints[slot].adding(len(self._held[slot]), state)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        if sum(map(len, self._held)) + sum(len(feed.tokens) for feed in feeds) > self.n_ctx:
            raise CacheFull
        short = [feed for feed in feeds if len(feed.tokens) <= _LONGEST_PACKED]
        packed = short if self._packs and len(short) > 1 else []
        passes = [[feed] for feed in feeds if feed not in packed] + [packed] * bool(packed)
        logits = {
            feed.slot: rows for group in passes for feed, rows in zip(group, self._run(group), strict=True)
        }
        return [logits[feed.slot] for feed in feeds]

    def close(self) -> None:
        with self._lock:
            self._model = None
            for slot in range(self.n_slots):
                self.copy(slot, slot, 0)

    def _run(self, feeds: list[Feed]) -> list[Logits]:
        held = [self._held[feed.slot] for feed in feeds]
        for feed, tokens in zip(feeds, held, strict=True):  # A failed pass empties a slot, and leaves these.
            self._checkpoints[feed.slot] = self._checkpoints[feed.slot].upto(len(tokens))
        caches = [self._take(feed.slot) or self._new_cache() for feed in feeds]
        if len(feeds) == 1:
            logits = self._forward_alone(feeds[0], caches[0], len(held[0]))
        else:
            logits = forward_packed(self._model, feeds, caches)
        for feed, cache, tokens in zip(feeds, caches, held, strict=True):
            self._caches[feed.slot], self._held[feed.slot] = cache, [*tokens, *feed.tokens]
        rows = logits.to("cpu", torch.float32).numpy()
        return np.split(rows, np.cumsum([len(feed.outputs) for feed in feeds[:-1]], dtype=np.intp))

    def _forward_alone(self, feed: Feed, cache: Any, start: int) -> Any:
        if self._steps and start and len(feed.tokens) > 1:
            singles = (
                Feed(feed.slot, [token], [0] * (i in feed.outputs)) for i, token in enumerate(feed.tokens)
            )
            return torch.cat([self._forward_alone(one, cache, start + i) for i, one in enumerate(singles)])
        device, size = self._model.device, len(feed.tokens)
        output = self._model(
            input_ids=torch.tensor([list(feed.tokens)], device=device),
            position_ids=torch.arange(start, start + size, device=device)[None],
            cache=cache,
            use_cache=True,
            logits_to_keep=size - min(feed.outputs, default=size - 1),
            return_dict=True,
        )
        if output.get("cache") is not cache:
            raise UsageError("it does not use transformers' standard cache")
        return output.logits[0, [index - size for index in feed.outputs]]

    def _take(self, slot: int) -> Any:
        """Empties a slot and gives its cache, so that an interrupted change leaves nothing half done."""
        cache = self._caches[slot]
        self._held[slot], self._caches[slot] = [], None
        return cache

    def _clone(self, cache: Any) -> Any:
        twin = copy.copy(cache)
        # Attention layers never write into their tensors, so copies can share them.
        twin.layers = [(copy.copy if type(x) is DynamicLayer else copy.deepcopy)(x) for x in cache.layers]
        return twin

    def _new_cache(self) -> Any:
        cache = DynamicCache(config=self._model.config)
        # The mask keeps the window. Keeping what slid out of it lets the cache be cut anywhere.
        cache.layers = [DynamicLayer() if type(x) is DynamicSlidingWindowLayer else x for x in cache.layers]
        return cache
