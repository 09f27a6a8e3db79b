"""Opening a model of mlx-lm."""

import inspect
import os
from typing import Any

import mlx_lm
from huggingface_hub import snapshot_download
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from bytegate.checks import check_counts, check_names
from bytegate.decoding.runtime import Feed, Runtime
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import vocabulary_of
from bytegate.runtimes.mlx.runtime import MlxRuntime
from bytegate.runtimes.slots import context_size
from bytegate.vocab.files import take_hub_options
from bytegate_grammars.errors import UsageError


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
        theirs = inspect.signature(mlx_lm.load).parameters.keys() - {
            "path_or_hf_repo",
            "return_config",
            "lazy",
        }
        check_names(options, ["n_ctx", "n_batch", "parallel", *sorted(theirs)])
        try:
            folder = (
                source
                if os.path.isdir(source)
                else snapshot_download(source, allow_patterns=DEFAULT_ALLOW_PATTERNS, **where)
            )
            model, own, *_ = mlx_lm.load(folder, **options)
        except Exception as error:
            raise UsageError(f"Cannot load {source!r} with mlx-lm: {error}") from error
        tokenizer = own if tokenizer is None else tokenizer
    elif options:
        raise UsageError(
            f"This model is loaded already: drop {', '.join(options)}, or pass its folder instead."
        )
    vocab = vocabulary_of(model, tokenizer)
    settings = getattr(getattr(model, "language_model", model), "args", None)
    trained = getattr(settings, "max_position_embeddings", None) or getattr(settings, "n_positions", None)
    runtime = MlxRuntime(model, context_size(n_ctx, trained), n_batch, parallel)
    with runtime.using():  # This also computes what the model has left undone, on the thread that may.
        runtime.forward([Feed(0, [0], [0])])
        runtime.trim(0, 0)
    return runtime, vocab
