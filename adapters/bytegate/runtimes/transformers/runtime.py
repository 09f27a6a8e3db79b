"""A transformers model as a runtime."""

import copy
from typing import Any

import torch
import transformers
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from bytegate.decoding.runtime import Feed, Logits
from bytegate.runtimes.slots import SlotRuntime
from bytegate.runtimes.transformers.packing import can_pack, forward_packed
from bytegate_grammars.errors import UsageError


class TransformersRuntime(SlotRuntime):
    _TRAINING = "training"

    def __init__(self, model: Any, n_ctx: int, n_batch: int, n_slots: int) -> None:
        super().__init__(model, n_ctx, n_batch, n_slots)
        self.packs = can_pack(model)
        # transformers' Mamba 1 layers forget their state when given several tokens. So only a first pass may.
        self._steps = not self.can_trim and any("dt_proj" in name for name, _ in model.named_parameters())
        if self._steps:
            self.n_batch = n_ctx

    def _setup(self) -> object:
        weights = [(each.shape, each.dtype, each.device) for each in self._model.parameters()]
        versions = torch.__version__, transformers.__version__
        return weights, versions, torch.get_num_threads(), self._model.config._attn_implementation

    def _new_cache(self) -> Any:
        cache = DynamicCache(config=self._model.config)
        # The mask keeps the window. Keeping what slid out of it lets the cache be cut anywhere.
        cache.layers = [DynamicLayer() if type(x) is DynamicSlidingWindowLayer else x for x in cache.layers]
        return cache

    def _can_cut(self, cache: Any) -> bool:
        return all(type(layer) is DynamicLayer for layer in cache.layers)

    def _clone(self, cache: Any, cut: int) -> Any:
        twin = copy.copy(cache)
        with torch.inference_mode():
            # Attention layers never write into their tensors, so copies can share them.
            twin.layers = [(copy.copy if type(x) is DynamicLayer else copy.deepcopy)(x) for x in cache.layers]
            if cut:
                twin.crop(-cut)
        return twin

    def _batch_key(self, feed: Feed) -> str | None:
        return "packed" if self.packs else None

    def _run(self, feeds: list[Feed], caches: list[Any], starts: list[int]) -> Logits:
        with torch.inference_mode():
            if len(feeds) == 1:
                logits = self._forward_alone(feeds[0], caches[0], starts[0])
            else:
                logits = forward_packed(self._model, feeds, caches)
            rows: Logits = logits.to("cpu", torch.float32).numpy()
        return rows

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
