"""One Vocabulary for each live model, so that its table and compiled grammars serve every request."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from bytegate.vocabulary import Vocabulary
from bytegate_grammars.errors import UsageError

_known: WeakKeyDictionary[object, dict[object, Vocabulary]] = WeakKeyDictionary()


def is_llama(model: object) -> bool:
    llama_cpp = sys.modules.get("llama_cpp")  # Nobody has a Llama before that is imported.
    return llama_cpp is not None and isinstance(model, llama_cpp.Llama)


def vocabulary_of(model: Any, tokenizer: Any = None) -> Vocabulary:
    """The vocabulary of a `Llama`, or of a transformers model and its tokenizer, kept while they live."""
    if is_llama(model):
        if tokenizer is not None:
            raise UsageError("A Llama has its own tokenizer: drop the `tokenizer` argument.")
        known = _known.setdefault(model, {})
        return known.get(None) or known.setdefault(None, Vocabulary.load(model))

    if not hasattr(model, "generation_config"):
        raise UsageError(
            f"Expected a llama_cpp.Llama or a transformers model that generates, not {type(model).__name__}."
        )
    if not hasattr(tokenizer, "eos_token_id"):
        raise UsageError(
            f"A transformers model needs its tokenizer, not {tokenizer!r}: "
            "pass tokenizer=AutoTokenizer.from_pretrained(...)."
        )
    size = model.config.get_text_config(decoder=True).vocab_size
    eos = stop_ids(model) | ({tokenizer.eos_token_id} - {None})
    # Owners add tokens and set templates on a tokenizer that is in use.
    state = (size, eos, len(tokenizer), repr(getattr(tokenizer, "chat_template", None)))
    known = _known.setdefault(tokenizer, {})
    return known.get(state) or known.setdefault(state, Vocabulary.load(tokenizer, size=size, eos=eos or None))


def stop_ids(model: Any) -> frozenset[int]:
    """The tokens at which a transformers model's `generate` stops, whatever its tokenizer says."""
    eos = model.generation_config.eos_token_id
    return frozenset([eos] if isinstance(eos, int) else eos or ())
