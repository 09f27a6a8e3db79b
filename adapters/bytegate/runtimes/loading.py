"""Telling what a source is, and pairing its runtime with its vocabulary."""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bytegate.checks import require_extra, require_llama_cpp, require_release
from bytegate.decoding.runtime import Runtime
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import FOR_IMAGES, is_llama, is_mlx, vocabulary_of
from bytegate.vocab.readers.sources import HUB_ID, take_hub_options
from bytegate_grammars.errors import UsageError

Opened = tuple[Runtime, Vocabulary, Callable[[], Runtime] | None]  # The last makes a runtime for batches.
_VISION_OPTION = re.compile("clip_model|mmproj|image|pixel|^vision|^processor")


def open_model(source: Any, tokenizer: Any, options: dict[str, Any]) -> Opened:
    for name in filter(_VISION_OPTION.search, options):
        raise UsageError(f"{name}= is for a vision model. {FOR_IMAGES}")
    if is_llama(source):
        return _borrow_llama(source, tokenizer, **options)
    if isinstance(source, str | os.PathLike):
        source = _locate(source, options)
        if os.path.isfile(source):
            from bytegate.runtimes.llamacpp.opening import open_gguf

            llm, runtime = open_gguf(source, **options)
            return runtime, vocabulary_of(llm, tokenizer), None
    elif not (is_mlx(source) or hasattr(source, "generation_config")):
        raise UsageError(
            f"Cannot load a {type(source).__name__}: "
            "pass a path, a hub id, a llama_cpp.Llama, or a model of transformers or mlx-lm."
        )
    if _is_for_mlx(source):
        require_extra("mlx", "mlx_lm")
        from bytegate.runtimes.mlx.opening import open_mlx

        return *open_mlx(source, tokenizer, **options), None
    if not (find_spec("torch") and find_spec("transformers")):
        raise UsageError(
            f"{source} is no GGUF file, so it needs transformers and torch: install bytegate's "
            "[transformers] extra, or name a file, as in 'org/repo:file.gguf'."
        )
    require_release("transformers", "transformers", "transformers")
    from bytegate.runtimes.transformers.opening import open_transformers

    return *open_transformers(source, tokenizer, **options), None


def _is_for_mlx(source: Any) -> bool:
    """mlx-lm reads transformers' files too, but not the other way round."""
    if not isinstance(source, str):
        return is_mlx(source)
    if find_spec("mlx_lm") and not find_spec("torch"):
        return True
    if not os.path.isdir(source):
        return "mlx" in re.split(r"[\W_]", source.lower())
    for path in sorted(Path(source).glob("*.safetensors"))[:1]:
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), 2**24))
        return b'"format":"mlx"' in header
    return False


def _borrow_llama(llm: Any, tokenizer: Any, parallel: int | None = None, **options: Any) -> Opened:
    from bytegate.runtimes.llamacpp.opening import second_runtime
    from bytegate.runtimes.llamacpp.runtime import BorrowedRuntime

    if options:
        raise UsageError(f"This Llama is open already: pass {', '.join(options)} to Llama(...) instead.")
    runtime = BorrowedRuntime(llm)
    batch_runtime = None if parallel == 1 else lambda: second_runtime(llm, parallel)
    return runtime, vocabulary_of(llm, tokenizer), batch_runtime


def _locate(source: str | os.PathLike[str], options: dict[str, Any]) -> str:
    """A path, or the hub id of a whole repository. A download takes its `options`."""
    path = os.path.expanduser(source)
    if os.path.isdir(path) and not Path(path, "config.json").exists():
        files = sorted(file.name for file in Path(path).glob("*.gguf"))
        if len(files) != 1:
            raise UsageError(
                f"{path} holds no transformers model, and these GGUF files: {files}. Name one file."
            )
        return os.path.join(path, files[0])
    if os.path.exists(path):
        return path
    hub = HUB_ID.fullmatch(path) if isinstance(source, str) else None
    if hub is None or hub["repo"].lower().endswith(".gguf"):
        raise UsageError(
            f"There is no file {path!r}: check the path, or use 'org/repo:file.gguf' for the hub."
        )
    if not hub["file"]:
        return path
    require_llama_cpp()  # Before gigabytes are downloaded.
    from huggingface_hub import hf_hub_download

    # A large model comes in parts, and llama.cpp looks for the others beside the first.
    split = re.fullmatch(r"(.+)-\d{5}-of-(\d{5})\.gguf", hub["file"])
    parts = (
        [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
        if split
        else [hub["file"]]
    )
    where = take_hub_options(options)
    try:
        return str(min(hf_hub_download(hub["repo"], part, **where) for part in parts))
    except Exception as error:
        raise UsageError(f"Cannot download {hub['file']} from {hub['repo']}: {error}") from error
