"""A transformers model as a runtime, on any device of torch.

Sequences take different numbers of tokens at each step, so rows of equal length would be mostly padding.
Where the model allows it they are packed instead: end to end in one row, kept apart by the attention mask.
"""

import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    Cache,
    DynamicCache,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from bytegate.checks import check_counts
from bytegate.decoding.runtime import Feed, Logits, Runtime
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import FOR_IMAGES, vocabulary_of
from bytegate.runtimes.long_rope import LongRopeRuntime
from bytegate.runtimes.slots import SlotRuntime, context_size, loaded_already
from bytegate_grammars.errors import UsageError

_MOST_WIDENED = 2_000_000_000  # Parameters. For more, twice the memory is too high a price.
_WHERE = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "trust_remote_code")
_OTHER_WAY = "Use bytegate.logits_processor with the model's own generate()."


def open_transformers(
    source: Any,
    tokenizer: Any = None,
    *,
    n_ctx: int | None = None,
    n_batch: int = 512,
    parallel: int = 16,
    n_threads: int | None = None,
    device: Any = None,
    **options: Any,
) -> tuple[Runtime, Vocabulary]:
    """Opens a folder or hub id, with `options` for `from_pretrained`, or borrows a live model."""
    check_counts(n_ctx=n_ctx, n_batch=n_batch, parallel=parallel, n_threads=n_threads)
    if isinstance(source, str | os.PathLike):
        model, tokenizer = _load(os.fspath(source), tokenizer, device, options)
    elif options or device is not None:
        raise loaded_already(options or ["device"])
    else:
        model = source
    vocab = vocabulary_of(model, tokenizer)
    _refuse_encoder(model.config)
    config = model.config.get_text_config(decoder=True)
    n_ctx = context_size(n_ctx, getattr(config, "max_position_embeddings", None))
    if model is not source and not n_threads:  # torch's own default ignores a container's quota.
        import loky

        n_threads = min(torch.get_num_threads(), loky.cpu_count())
    if n_threads:
        torch.set_num_threads(n_threads)
    _try_out(model, vocab)
    runtime: Runtime = TransformersRuntime(model, n_ctx, n_batch, parallel)
    if (switch := _long_rope_switch(config)) and switch < n_ctx:
        # A pass takes the scale of its last position, so a long sequence has to begin with one long pass.
        runtime = LongRopeRuntime(runtime, TransformersRuntime(model, n_ctx, n_ctx, parallel), switch)
    return runtime, vocab


def _long_rope_switch(config: Any) -> int | None:
    """The length from which a LongRoPE model scales its positions in another way."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]  # Layers may differ.
    longs = (kind for kind in kinds if kind.get("rope_type") == "longrope")
    return next((int(kind["original_max_position_embeddings"]) for kind in longs), None)


def _load(name: str, tokenizer: Any, device: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    options = {"trust_remote_code": False, **options}  # Otherwise transformers asks at the terminal.
    where = {key: options[key] for key in _WHERE if key in options}
    config = None
    with suppress(Exception):  # An adapter has none, and the load below reports any other trouble.
        config = AutoConfig.from_pretrained(name, **where)
    _refuse_encoder(config)  # Of BART and its like, transformers would load the decoder alone.
    try:
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(name, **where)
        model = AutoModelForCausalLM.from_pretrained(name, **options)
        if device is not None:
            model.to(device)
    except Exception as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown and unknown[1] in options:
            raise UsageError(
                f"A transformers model has no option {unknown[1]!r}: use n_ctx, n_batch, parallel, "
                "n_threads, device (such as 'cuda'), or a keyword of from_pretrained."
            ) from None
        if hasattr(config, "vision_config") and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UsageError(f"{name} is a vision model. {FOR_IMAGES}") from None
        raise UsageError(f"Cannot load {name!r} with transformers: {error}") from error
    # Most CPUs read a prompt several times faster in float32 than in a checkpoint's 16 bits.
    chosen = options.keys() & {"dtype", "torch_dtype"} or getattr(model, "is_quantized", False)
    if not chosen and model.device.type == "cpu" and model.num_parameters() <= _MOST_WIDENED:
        model.float()
    return model, tokenizer


def _refuse_encoder(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise UsageError(
            f"This {config.model_type} model has an encoder, and bytegate's loop runs none. {_OTHER_WAY}"
        )


def _try_out(model: Any, vocab: Vocabulary) -> None:
    """No flag tells whether a model works with a cache of ours, or whether it looks ahead as BERT does."""
    name, runtime = type(model).__name__, TransformersRuntime(model, n_ctx=8, n_batch=8, n_slots=2)
    first, one, other = (len(vocab) * quarter // 4 for quarter in (1, 2, 3))
    try:
        with runtime.using():
            [rows] = runtime.forward([Feed(0, [first, one], [0, 1])])
            [other_rows] = runtime.forward([Feed(1, [first, other], [0, 1])])
            runtime.forward([Feed(0, [other, one], [1]), Feed(1, [one], [0])])
    except Exception as error:
        raise UsageError(f"bytegate's loop cannot run this {name}: {error}. {_OTHER_WAY}") from error
    noise = max(16 * torch.finfo(model.dtype).eps, 0.005) * abs(rows[0]).max()
    if abs(rows[0] - other_rows[0]).max() > noise:
        raise UsageError(
            f"This {name} lets a token see those after it, so it cannot write text: load a causal "
            "language model. A BERT-like one needs to be trained and loaded with is_decoder=True."
        )


class TransformersRuntime(SlotRuntime):
    _TRAINING = "training"

    def __init__(self, model: Any, n_ctx: int, n_batch: int, n_slots: int) -> None:
        super().__init__(model, n_ctx, n_batch, n_slots)
        self.packs = _can_pack(model)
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
                logits = _forward_packed(self._model, feeds, caches)
            rows: Logits = logits.to("cpu", torch.float32).numpy()
        return rows

    def _forward_alone(self, feed: Feed, cache: Any, start: int) -> Any:
        if self._steps and start and len(feed.tokens) > 1:
            wanted = [[0] if index in feed.outputs else [] for index in range(len(feed.tokens))]
            singles = [
                Feed(feed.slot, [token], rows) for token, rows in zip(feed.tokens, wanted, strict=True)
            ]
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


def _can_pack(model: Any) -> bool:
    """Whether the model learns a token's place and neighbours only from `position_ids` and our mask."""
    config = model.config.get_text_config(decoder=True)
    return (
        model.is_backend_compatible()
        and config is model.config
        and config._attn_implementation in ("sdpa", "eager")  # Flash attention takes no mask.
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)
    )


def _forward_packed(model: Any, feeds: Sequence[Feed], caches: Sequence[Any]) -> Any:
    """The wanted rows of logits of all `feeds`, in order. Each feed's cache grows by its tokens."""
    sizes = [len(feed.tokens) for feed in feeds]
    starts = [cache.get_seq_length() for cache in caches]
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    causal = (torch.ones(size, end).tril(end - size) for size, end in zip(sizes, ends, strict=True))
    mask = (1 - torch.block_diag(*causal)) * torch.finfo(model.dtype).min
    firsts = accumulate([0, *sizes[:-1]])
    wanted = [first + index for feed, first in zip(feeds, firsts, strict=True) for index in feed.outputs]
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
