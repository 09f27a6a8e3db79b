"""Several sequences in one pass of a transformers model: end to end in one row, kept apart by the mask.

Sequences take different numbers of tokens at each step, so rows of equal length would be mostly padding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from bytegate.decoding.runtime import Feed


def can_pack(model: Any) -> bool:
    """Whether the model learns a token's place and neighbours only from `position_ids` and our mask."""
    config = model.config.get_text_config(decoder=True)
    return (
        model.is_backend_compatible()
        and config is model.config
        and config._attn_implementation in ("sdpa", "eager")  # Flash attention takes no mask.
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)
    )


def forward_packed(model: Any, feeds: Sequence[Feed], caches: Sequence[Any]) -> Any:
    """The wanted rows of logits of all `feeds`, in order. Each feed's cache grows by its tokens."""
    sizes = [len(feed.tokens) for feed in feeds]
    starts = [cache.get_seq_length() for cache in caches]
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    causal = (torch.ones(size, end).tril(end - size) for size, end in zip(sizes, ends, strict=True))
    mask = (1 - torch.block_diag(*causal)) * torch.finfo(model.dtype).min
    wanted = [
        first + i for feed, first in zip(feeds, accumulate([0, *sizes]), strict=False) for i in feed.outputs
    ]
    with _attending_in_blocks(model.config):
        output = model(
            input_ids=torch.tensor([[token for feed in feeds for token in feed.tokens]], device=model.device),
            position_ids=torch.cat(list(map(torch.arange, starts, ends)))[None].to(model.device),
            attention_mask=mask[None, None].to(model.device, model.dtype),
            cache=_JoinedCache(caches, sizes),
            use_cache=True,
            logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=model.device),
            return_dict=True,
            blocks=(sizes, ends),
        )
    return output.logits[0]


class _JoinedCache(Cache):  # type: ignore[misc]
    """Hands each sequence's new keys and values to its own cache, and shows attention all of them."""

    def __init__(self, caches: Sequence[Any], sizes: list[int]) -> None:
        super().__init__(layers=caches[0].layers)
        self._caches, self._sizes = caches, sizes

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        parts = zip(self._caches, keys.split(self._sizes, -2), values.split(self._sizes, -2), strict=True)
        keys, values = zip(*(cache.update(k, v, layer_idx) for cache, k, v in parts), strict=True)
        return torch.cat(keys, -2), torch.cat(values, -2)


@contextmanager
def _attending_in_blocks(config: Any) -> Iterator[None]:
    """Attention over the whole row would give the same result, and double the time of a pass."""
    if config._attn_implementation != "sdpa":
        yield
        return
    try:
        config._attn_implementation = _BLOCKWISE
        yield
    finally:
        config._attn_implementation = "sdpa"


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Any, None]:
    """sdpa, on just the blocks that the mask leaves open. A call by the model's owner has no `blocks`."""
    if "blocks" not in kwargs:
        return _sdpa(module, query, key, value, attention_mask, **kwargs)
    sizes, lengths = kwargs.pop("blocks")
    rows = zip(attention_mask.split(sizes, -2), accumulate(lengths), lengths, strict=True)
    masks = [mask[..., end - length : end] for mask, end, length in rows]
    parts = zip(query.split(sizes, -2), key.split(lengths, -2), value.split(lengths, -2), masks, strict=True)
    return torch.cat([_sdpa(module, *part, **kwargs)[0] for part in parts], dim=1), None


_BLOCKWISE = "bytegate_sdpa"
_sdpa: Callable[..., tuple[Any, None]] = AttentionInterface()["sdpa"]
AttentionInterface.register(_BLOCKWISE, _attend)
AttentionMaskInterface.register(_BLOCKWISE, AttentionMaskInterface()["sdpa"])
