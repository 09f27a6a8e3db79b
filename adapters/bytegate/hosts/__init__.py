"""Hooks for other people's loops: logits processors, and a sampler for llama.cpp."""

from typing import TYPE_CHECKING, Any, TypeVar, overload

from typing_extensions import TypeForm

from bytegate.checks import require_llama_cpp
from bytegate.hosts.processor import Processor
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import is_llama, is_mlx, vocabulary_of
from bytegate_grammars.constraint import Output

if TYPE_CHECKING:
    from bytegate.hosts.llamacpp import LlamaSampler

T = TypeVar("T")


@overload
def logits_processor(model: object, constraint: Output[T], tokenizer: object = None) -> Processor[T]: ...
@overload
def logits_processor(model: object, constraint: TypeForm[T], tokenizer: object = None) -> Processor[T]: ...
@overload
def logits_processor(model: object, constraint: object, tokenizer: object = None) -> Processor[Any]: ...
def logits_processor(model: object, constraint: object, tokenizer: object = None) -> Processor[Any]:
    """A processor for one generation by a `Llama`, or by transformers or mlx-lm with a `tokenizer`.

    with bytegate.logits_processor(llm, Person) as processor:
        out = llm.create_completion(prompt, logits_processor=processor, max_tokens=None)
    person = processor.parse(out["choices"][0]["text"])
    """
    vocab = vocabulary_of(model, tokenizer)
    if is_llama(model):
        from bytegate.hosts.llamacpp import LlamaProcessor

        return LlamaProcessor(model, vocab, constraint)
    if is_mlx(model):
        from bytegate.hosts.mlx import MlxProcessor

        return MlxProcessor(vocab, constraint)
    from bytegate.hosts.transformers import TransformersProcessor

    return TransformersProcessor(model, vocab, constraint)


@overload
def llama_sampler(vocab: object, constraint: Output[T]) -> "LlamaSampler[T]": ...
@overload
def llama_sampler(vocab: object, constraint: TypeForm[T]) -> "LlamaSampler[T]": ...
@overload
def llama_sampler(vocab: object, constraint: object) -> "LlamaSampler[Any]": ...
def llama_sampler(vocab: object, constraint: object) -> "LlamaSampler[Any]":
    """A sampler for the start of a chain. `vocab` is a `Vocabulary`, or what `Vocabulary.load` takes.

    with bytegate.llama_sampler(vocab, Person) as sampler:
        llama_cpp.llama_sampler_chain_add(chain, sampler)
        ...
    person = sampler.parse()
    """
    require_llama_cpp()
    from bytegate.hosts.llamacpp import LlamaSampler

    if not isinstance(vocab, Vocabulary):
        vocab = vocabulary_of(vocab) if is_llama(vocab) else Vocabulary.load(vocab)
    return LlamaSampler(vocab, constraint)
