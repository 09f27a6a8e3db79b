"""Hooks for other people's loops: logits processors, and a sampler for llama.cpp."""

from typing import Any, TypeVar, overload

from bytegate.hosts.processor import Processor
from bytegate.runtimes.live_models import is_llama, vocabulary_of
from bytegate_grammars.constraint import Constraint

T = TypeVar("T")


@overload
def logits_processor(
    model: object, constraint: type[T] | Constraint[T], tokenizer: object = None
) -> Processor[T]: ...
@overload
def logits_processor(model: object, constraint: object, tokenizer: object = None) -> Processor[Any]: ...
def logits_processor(model: object, constraint: object, tokenizer: object = None) -> Processor[Any]:
    """A processor for one generation by a `Llama`, or by a transformers model with its `tokenizer`.

    with bytegate.logits_processor(llm, Person) as processor:
        out = llm.create_completion(prompt, logits_processor=processor, max_tokens=None)
    person = processor.parse(out["choices"][0]["text"])
    """
    vocab = vocabulary_of(model, tokenizer)
    if is_llama(model):
        from bytegate.hosts.llama_processor import LlamaProcessor

        return LlamaProcessor(model, vocab, constraint)

    from bytegate.hosts.transformers_processor import TransformersProcessor

    return TransformersProcessor(model, vocab, constraint)
