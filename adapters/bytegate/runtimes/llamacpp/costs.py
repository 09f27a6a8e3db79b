"""What llama.cpp's passes cost, by the kernels that these weights get. `benchmarks/passes.py` measures it."""

import math

import llama_cpp

from bytegate.decoding.runtime import PassCosts

_ATTENTION_TILE = 64  # Tokens. With fewer in a pass, attention on a CPU takes a slower kernel.
# The file types whose weights a CPU repacks, to take four tokens at once.
_REPACKED = (
    llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
    llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_S,
    llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M,
    llama_cpp.LLAMA_FTYPE_MOSTLY_IQ4_NL,
)


def is_on_cpu(llm: llama_cpp.Llama) -> bool:
    return not (llm.model_params.n_gpu_layers and llama_cpp.llama_supports_gpu_offload())


def enough_tokens(llm: llama_cpp.Llama) -> int | None:
    """The smallest pass that reads a prompt at full speed: a tile for every two threads."""
    return _ATTENTION_TILE * math.ceil(llm.n_threads_batch / 2) if is_on_cpu(llm) else None


def pass_costs(llm: llama_cpp.Llama) -> PassCosts:
    last_layer = llm.n_vocab() * llm.n_embd() / llama_cpp.llama_model_n_params(llm.model)
    if not is_on_cpu(llm):  # An estimate: reading the weights takes most of the time there.
        return PassCosts(0.15, 0.5, last_layer / 2)
    if int(llm.metadata.get("general.file_type", 0)) in _REPACKED:
        return PassCosts(0.57, 1.05, 1.5 * last_layer)
    return PassCosts(0.5, 0.75, 1.5 * last_layer, several=1.4)
