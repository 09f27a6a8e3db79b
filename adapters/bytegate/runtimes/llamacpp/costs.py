"""What llama.cpp's passes cost, by the kernels that these weights get. `benchmarks/passes.py` measures it."""

import llama_cpp

from bytegate.decoding.runtime import PassCosts


def pass_costs(llm: llama_cpp.Llama) -> PassCosts:
    return PassCosts(0.6, 1.05, 0.1)
