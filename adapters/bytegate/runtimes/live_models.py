"""One Vocabulary for each live model, so that its table and compiled grammars serve every request."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from bytegate.checks import require_llama_cpp
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars.errors import UsageError

FOR_IMAGES = (
    "For images, load a GGUF file with its projector as mmproj=, or give bytegate.logits_processor to the "
    "generate() of a transformers vision model, as examples/image_extraction.py does."
)
_known: WeakKeyDictionary[object, dict[object, Vocabulary]] = WeakKeyDictionary()


def is_llama(model: object) -> bool:
    llama_cpp = sys.modules.get("llama_cpp")  # Nobody has a Llama before that is imported.
    if llama_cpp is None or not isinstance(model, llama_cpp.Llama):
        return False
    require_llama_cpp()
    return True


def is_mlx(model: object) -> bool:
    return "mlx.nn" in sys.modules and isinstance(model, sys.modules["mlx.nn"].Module)


def vocabulary_of(model: Any, tokenizer: Any = None) -> Vocabulary:
    """The vocabulary of a `Llama`, or of another model and its tokenizer, kept while they live."""
    if is_llama(model):
        if tokenizer is not None:
            raise UsageError("A Llama has its own tokenizer: drop the `tokenizer` argument.")
        known = _known.setdefault(model, {})
        return known.get(None) or known.setdefault(None, Vocabulary.load(model))

    if not (is_mlx(model) or hasattr(model, "generation_config")):
        raise UsageError(
            "Expected a llama_cpp.Llama, or a model of transformers or mlx-lm that generates, "
            f"not {type(model).__name__}."
        )
    if not hasattr(tokenizer, "eos_token_id"):
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A vision model's processor holds it.
    if not hasattr(tokenizer, "eos_token_id"):
        maker = (
            "the one from mlx_lm.load(...)"
            if is_mlx(model)
            else "tokenizer=AutoTokenizer.from_pretrained(...)"
        )
        raise UsageError(f"This model needs its tokenizer, not {tokenizer!r}: pass {maker}.")
    if is_mlx(model):
        from bytegate.runtimes.mlx import logits_width

        size, eos = logits_width(model), frozenset(vars(tokenizer).get("_eos_token_ids", ()))
    else:
        size, eos = model.config.get_text_config(decoder=True).vocab_size, stop_ids(model)
    eos |= {tokenizer.eos_token_id} - {None}
    # Owners add tokens and set templates on a tokenizer that is in use.
    state = (size, eos, len(tokenizer), repr(getattr(tokenizer, "chat_template", None)))
    known = _known.setdefault(tokenizer, {})
    return known.get(state) or known.setdefault(state, Vocabulary.load(tokenizer, size=size, eos=eos or None))


def stop_ids(model: Any) -> frozenset[int]:
    """The tokens at which a transformers model's `generate` stops, whatever its tokenizer says."""
    eos = model.generation_config.eos_token_id
    return frozenset([eos] if isinstance(eos, int) else eos or ())
