"""Opening a transformers model, and finding out at once whether our loop can run it."""

import os
import re
from contextlib import suppress
from typing import Any

import loky
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from bytegate.checks import check_counts
from bytegate.decoding.runtime import Feed, Runtime
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import FOR_IMAGES, vocabulary_of
from bytegate.runtimes.long_rope import LongRopeRuntime
from bytegate.runtimes.slots import context_size
from bytegate.runtimes.transformers.runtime import TransformersRuntime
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
        names = ", ".join(options) or "device"
        raise UsageError(f"This model is loaded already: drop {names}, or pass its folder or hub id instead.")
    else:
        model = source
    vocab = vocabulary_of(model, tokenizer)
    _refuse_encoder(model.config)
    config = model.config.get_text_config(decoder=True)
    n_ctx = context_size(n_ctx, getattr(config, "max_position_embeddings", None))
    if model is not source:  # torch's own default ignores a container's quota.
        n_threads = n_threads or min(torch.get_num_threads(), loky.cpu_count())
    if n_threads:
        torch.set_num_threads(n_threads)
    _try_out(model, vocab)
    runtime: Runtime = TransformersRuntime(model, n_ctx, n_batch, parallel)
    if (switch := _long_rope_switch(config)) and switch < n_ctx:
        # A pass takes the scale of its last position, so a long sequence has to begin with one long pass.
        runtime = LongRopeRuntime(runtime, TransformersRuntime(model, n_ctx, n_ctx, parallel), switch)
    return runtime, vocab


def _long_rope_switch(config: Any) -> int | None:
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
