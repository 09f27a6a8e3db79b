"""A model of mlx-lm as a runtime, for Apple's machines. Sequences share a pass as the rows of a batch."""

import copy
import inspect
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx_lm
import numpy as np
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, ConcatenateKVCache, KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, maybe_set_recommended_wired_limit

from bytegate.checks import check_counts, check_names
from bytegate.decoding.runtime import Feed, Logits, Runtime
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import vocabulary_of
from bytegate.runtimes.slots import LONGEST_SHARED, SlotRuntime, context_size, loaded_already
from bytegate.vocab.files import take_hub_options
from bytegate_grammars.errors import UsageError

# MLX keeps freed buffers for reuse, and a growing cache never fits them again. mlx-lm clears them as often.
_PASSES_BETWEEN_CLEARS = 256
_NOT_FOR_CALLERS = {"path_or_hf_repo", "return_config", "lazy"}  # Among the parameters of `mlx_lm.load`.


def open_mlx(
    source: Any,
    tokenizer: Any = None,
    *,
    n_ctx: int | None = None,
    n_batch: int = 512,
    parallel: int = 16,
    **options: Any,
) -> tuple[Runtime, Vocabulary]:
    """Opens a folder or hub id, with `options` for `mlx_lm.load`, or borrows a live model."""
    check_counts(n_ctx=n_ctx, n_batch=n_batch, parallel=parallel)
    model = source
    if isinstance(source, str):
        where = {} if os.path.isdir(source) else take_hub_options(options)
        theirs = inspect.signature(mlx_lm.load).parameters.keys() - _NOT_FOR_CALLERS
        check_names(options, ["n_ctx", "n_batch", "parallel", *sorted(theirs)])
        try:
            folder = source
            if not os.path.isdir(source):
                folder = snapshot_download(source, allow_patterns=DEFAULT_ALLOW_PATTERNS, **where)
            model, own, *_ = mlx_lm.load(folder, **options)
        except Exception as error:
            raise UsageError(f"Cannot load {source!r} with mlx-lm: {error}") from error
        tokenizer = own if tokenizer is None else tokenizer
    elif options:
        raise loaded_already(options)
    vocab = vocabulary_of(model, tokenizer)
    settings = getattr(getattr(model, "language_model", model), "args", None)
    trained = getattr(settings, "max_position_embeddings", None) or getattr(settings, "n_positions", None)
    runtime = MlxRuntime(model, context_size(n_ctx, trained), n_batch, parallel)
    with runtime.using():  # This also computes what the model has left undone, on the thread that may.
        runtime.forward([Feed(0, [0], [0])])
        runtime.trim(0, 0)
    return runtime, vocab


class _Row(NamedTuple):
    """A slot's cache while it is in a batch. Joining caches copies them, so a batch is kept while it fits."""

    batch: list[Any]
    place: int
    size: int


class MlxRuntime(SlotRuntime):
    wants_even_passes = True
    _TRAINING = "_training"

    def __init__(self, model: Any, n_ctx: int, n_batch: int, n_slots: int) -> None:
        super().__init__(model, n_ctx, n_batch, n_slots)
        self._width = logits_width(model)
        self._joins = _can_join(model)
        # Attention masks padding. A recurrent state may take it in, though its cache is told the lengths.
        self._masks_padding = all(type(x) in (KVCache, RotatingKVCache) for x in _layers(self._new_cache()))
        self._passes = 0
        # Otherwise macOS pages a large model out between passes. The limit is the whole process's, and other
        # models may need it, so it stays, as in mlx-lm's server.
        maybe_set_recommended_wired_limit()

    def close(self) -> None:
        super().close()
        mx.clear_cache()

    def _setup(self) -> object:
        weights = [(each.shape, each.dtype) for _, each in tree_flatten(self._model.parameters())]
        return weights, mx.__version__, mx.default_device()

    def _new_cache(self) -> Any:
        return make_prompt_cache(self._model)

    def _can_cut(self, cache: Any) -> bool:
        return all(type(layer) in (KVCache, ConcatenateKVCache) for layer in _layers(cache))

    def _clone(self, cache: Any, cut: int) -> Any:
        twin = _apart(cache) if isinstance(cache, _Row) else copy.deepcopy(cache)  # Arrays copy on write.
        for layer in twin if cut else ():
            layer.trim(cut)
        _compute(twin)
        return twin

    def _batch_key(self, feed: Feed) -> Hashable | None:
        cache = self._caches[feed.slot]
        if not (self._joins and cache):
            return None
        if self._masks_padding:
            return "padded"
        # A state may be smaller for a sequence's first few tokens, and merging would stretch it.
        layers = _layers(cache.batch if isinstance(cache, _Row) else cache)
        states = [state for layer in layers if isinstance(layer, ArraysCache) for state in layer.cache]
        return len(feed.tokens), *(state.shape[1:] for state in states if state is not None)

    def _run(self, feeds: list[Feed], caches: list[Any], starts: list[int]) -> Logits:
        sizes = [len(feed.tokens) for feed in feeds]
        # Once a batch's sliding window has turned, mlx-lm masks it rightly for one token only.
        batch = self._join(caches, anew=max(sizes) > 1 and not self.can_trim)
        padding = [max(sizes) - size for size in sizes]
        tokens = mx.array([[*feed.tokens, *[0] * pad] for feed, pad in zip(feeds, padding, strict=True)])
        padded = batch if any(padding) else ()
        for layer in padded:
            layer.prepare(lengths=sizes, right_padding=padding)
        wanted = [(row, index) for row, feed in enumerate(feeds) for index in feed.outputs]
        # A model makes logits for all that it reads, unless nobody looks at them.
        first = min((index for _, index in wanted), default=tokens.shape[1])
        first = first if first > LONGEST_SHARED or not wanted else 0
        if first:
            self._model(tokens[:, :first], cache=batch)
        logits = mx.zeros((0, self._width))
        if wanted:
            rows, indexes = mx.array(wanted).T
            logits = self._model(tokens[:, first:], cache=batch)[rows, indexes - first].astype(mx.float32)
        for layer in padded:
            layer.finalize()
        _compute(batch, logits)
        self._passes += 1
        if max(sizes) > LONGEST_SHARED or self._passes % _PASSES_BETWEEN_CLEARS == 0:
            mx.clear_cache()
        count = len(feeds)
        caches[:] = [batch] if count == 1 else [_Row(batch, place, count) for place in range(count)]
        return np.array(logits)

    def _join(self, caches: list[Any], anew: bool) -> Any:
        """One cache for a batch of these. Unless `anew`, the last batch is kept if it has the same rows."""
        rows = [cache for cache in caches if isinstance(cache, _Row)]
        is_whole = len({id(row.batch) for row in rows}) == 1 and len(rows) == len(caches) == rows[0].size
        if is_whole and not anew:
            return rows[0].batch
        for slot, cache in enumerate(self._caches):
            if isinstance(cache, _Row) and len(caches) > 1:  # An idle one would keep its whole batch alive.
                self._caches[slot] = self._clone(cache, 0)
        apart = [_apart(cache) if isinstance(cache, _Row) else cache for cache in caches]
        if len(apart) == 1:
            return apart[0]
        return [layers[0].merge(layers) for layers in zip(*apart, strict=True)]


def logits_width(model: Any) -> int:
    """How many logits the model gives. No setting has this under one name, and a shape costs nothing."""
    return int(model(mx.array([[0]]), cache=make_prompt_cache(model)).shape[-1])


def _can_join(model: Any) -> bool:
    """Whether the model takes a batch of caches. MLX is lazy, so trying it computes next to nothing."""
    cache = make_prompt_cache(model)
    if any(getattr(layer, "keep", 0) for layer in _layers(cache)):  # A batch would drop the kept tokens.
        return False
    try:
        model(mx.array([[0]]), cache=cache)
        model(mx.array([[0], [0]]), cache=[layer.merge([layer, layer]) for layer in cache])
    except Exception:
        return False
    return True


def _layers(cache: Any) -> list[Any]:
    return [inner for layer in cache for inner in getattr(layer, "caches", [layer])]


def _apart(row: _Row) -> Any:
    return [layer.extract(row.place) for layer in row.batch]


def _compute(cache: Any, *more: Any) -> None:
    """MLX is lazy, and what one thread left undone no other can finish."""
    states = tree_flatten([layer.state for layer in cache])
    mx.eval(*more, [part for _, part in states if isinstance(part, mx.array)])
