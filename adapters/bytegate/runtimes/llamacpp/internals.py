"""What hosts and `attach` need of llama-cpp-python, and no public name gives."""

from typing import Any

import llama_cpp


def seed_of(llm: Any) -> int:
    return int(llm._seed)


def root_of(grammar: Any) -> str:
    return str(grammar._root)


def sampler_of(llm: Any) -> Any:
    """That of the call which is running, or ran last."""
    return llm._sampler


def release_callbacks(sampler: Any) -> None:
    """A `Llama` keeps its last sampler, whose callbacks point back at it and so keep its weights alive."""
    for _, custom in sampler.custom_samplers:
        custom.apply_func = lambda _: None


def has_grammar(llm: Any) -> bool:
    """Whether the running call has a GBNF grammar in its sampler chain."""
    chain = sampler_of(llm) and sampler_of(llm).sampler
    count = llama_cpp.llama_sampler_chain_n(chain) if chain else 0
    samplers = (llama_cpp.llama_sampler_chain_get(chain, index) for index in range(count))
    # The host's own Python sampler has no name, and asking for it would crash.
    return any(
        s.contents.iface.contents.name and llama_cpp.llama_sampler_name(s) == b"grammar" for s in samplers
    )
