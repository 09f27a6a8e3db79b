"""A loop on llama.cpp's low-level API, with the constraint as the first sampler of a chain."""

import os

import llama_cpp
from pydantic import BaseModel

import bytegate
from convert_model import cached_gguf


class Person(BaseModel):
    name: str
    age: int


llm = llama_cpp.Llama(os.environ.get("MODEL") or str(cached_gguf()), verbose=False)
chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())

with bytegate.llama_sampler(llm, Person) as sampler:
    llama_cpp.llama_sampler_chain_add(chain, sampler)
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(40))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_temp(0.2))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_dist(1))

    pending = llm.tokenize(b'Bob is 45. {"name": "Bob", "age": 45}\nMaria is 31. ')
    for _ in range(100):
        # Tokens that the constraint forces need no sampling, and share a pass with the one before.
        for token in sampler.matcher.forced():
            llama_cpp.llama_sampler_accept(chain, token)
            pending.append(token)
        if sampler.matcher.must_stop:
            break
        llm.eval(pending)
        pending = [llama_cpp.llama_sampler_sample(chain, llm.ctx, -1)]  # This accepts the token too.
        if pending[0] in sampler.vocab.eos_ids:
            break

llama_cpp.llama_sampler_free(chain)  # And with it, every sampler in it.
print(repr(sampler.parse()))
