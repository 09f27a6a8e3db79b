import ctypes
import gc
import weakref

import llama_cpp
import numpy as np
import pytest
from pydantic import BaseModel

import bytegate
from bytegate import GenerationError, Truncated, UsageError, llama_sampler
from support import STOP, byte_vocab, run_python


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture
def chain_of():
    chains = []

    def make(*samplers):
        chains.append(llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params()))
        for sampler in samplers:
            llama_cpp.llama_sampler_chain_add(chains[-1], sampler)
        return chains[-1]

    yield make
    for chain in chains:
        llama_cpp.llama_sampler_free(chain)


def run(llm, chain, limit=30):
    llm.reset()
    tokens, fed = [], llm.tokenize(b'Bob is 45. {"name": "Bob", "age": 45}\nMaria is 31. ')
    for _ in range(limit):
        llm.eval(fed)
        fed = [llama_cpp.llama_sampler_sample(chain, llm.ctx, -1)]
        if llama_cpp.llama_vocab_is_eog(llama_cpp.llama_model_get_vocab(llm.model), fed[0]):
            break
        tokens += fed
    return llm.detokenize(tokens).decode()


def offered(sampler, ids=range(STOP + 1)):
    """The ids that survive when the sampler is applied to these candidates."""
    data = (llama_cpp.llama_token_data * len(ids))(*((token, 0, 0) for token in ids))
    array = llama_cpp.llama_token_data_array(data, len(ids), -1, False)
    llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
    return [candidate.id for candidate in data if candidate.logit > -np.inf]


def test_a_chain_writes_a_value_and_again_after_a_reset(llm, chain_of):
    with llama_sampler(llm, Person) as sampler:
        chain = chain_of(sampler, llama_cpp.llama_sampler_init_greedy())
        assert run(llm, chain) == '{"name": "Maria", "age": 31}'
        assert sampler.parse() == Person(name="Maria", age=31)
        llama_cpp.llama_sampler_reset(chain)
        assert run(llm, chain, limit=3) == '{"name":'
    with pytest.raises(Truncated):
        sampler.parse()
    assert llama_cpp.llama_sampler_name(sampler) == b"bytegate"


def test_top_k_after_it_chooses_among_allowed_tokens(llm, chain_of):
    with llama_sampler(llm, bytegate.choice(["zebra", "quokka"])) as sampler:
        chain = chain_of(sampler, llama_cpp.llama_sampler_init_top_k(1), llama_cpp.llama_sampler_init_dist(1))
        assert run(llm, chain) == sampler.parse()


def test_top_k_before_it_that_leaves_nothing_stops_and_raises(llm, chain_of):
    with pytest.raises(GenerationError, match="other filters"), llama_sampler(llm, bool) as sampler:
        chain = chain_of(llama_cpp.llama_sampler_init_top_k(1), sampler, llama_cpp.llama_sampler_init_dist(1))
        text = run(llm, chain)
    assert text == ""


def test_a_sampler_that_comes_after_the_choice_raises(llm, chain_of):
    with pytest.raises(GenerationError, match="banned"), llama_sampler(llm, bool) as sampler:
        run(llm, chain_of(llama_cpp.llama_sampler_init_greedy(), sampler), limit=2)


def test_candidates_may_come_in_any_order(chain_of):
    chain = chain_of(llama_sampler(byte_vocab(), bytegate.regex("[a-c]")))
    assert offered(chain, list(b"zcya")) == list(b"ca")
    assert offered(chain, range(STOP, -1, -1)) == list(b"cba")


def test_a_clone_goes_its_own_way(chain_of):
    chain = chain_of(llama_sampler(byte_vocab(), bytegate.choice(["1ax", "1by"])))
    llama_cpp.llama_sampler_accept(chain, ord("1"))
    twin = chain_of(llama_cpp.llama_sampler_clone(chain))
    llama_cpp.llama_sampler_accept(chain, ord("a"))
    assert offered(twin) == list(b"ab")
    llama_cpp.llama_sampler_accept(twin, ord("b"))
    assert (offered(chain), offered(twin)) == (list(b"x"), list(b"y"))


def test_a_clone_that_fails_is_reported_by_the_original(chain_of):
    sampler = llama_sampler(byte_vocab(), bool)
    chain = chain_of(sampler)
    twin = chain_of(llama_cpp.llama_sampler_clone(chain))
    llama_cpp.llama_sampler_accept(twin, ord("?"))
    assert (offered(twin), offered(chain)) == ([STOP], list(b"ft"))
    with pytest.raises(GenerationError, match="banned"):
        sampler.check()


def test_deferred_checks_narrow_the_candidates(chain_of):
    chain = chain_of(llama_sampler(byte_vocab(), bytegate.regex(r"([a-c])\1")))
    llama_cpp.llama_sampler_accept(chain, ord("b"))
    assert offered(chain) == list(b"b")


def test_the_vocabulary_of_another_model_is_refused(llm, chain_of):
    with pytest.raises(UsageError, match="257 tokens"), llama_sampler(byte_vocab(), bool) as sampler:
        run(llm, chain_of(sampler, llama_cpp.llama_sampler_init_greedy()), limit=1)


def test_a_sampler_that_was_never_applied_raises(chain_of):
    with pytest.raises(UsageError, match="never applied"), llama_sampler(byte_vocab(), bool) as sampler:
        chain_of(sampler)


def test_a_freed_sampler_is_refused_and_collected():
    sampler = llama_sampler(byte_vocab(), bool)
    llama_cpp.llama_sampler_free(sampler)
    with pytest.raises(ctypes.ArgumentError, match="freed"):
        llama_cpp.llama_sampler_free(sampler)
    gone = weakref.ref(sampler)
    del sampler
    gc.collect()
    assert gone() is None


def test_a_chain_outlives_the_python_object_and_may_be_freed_at_exit():
    printed = run_python("""
        import gc, bytegate, llama_cpp

        class Chain:
            pointer = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())

            def __del__(self, free=llama_cpp.llama_sampler_free, print=print):
                free(self.pointer)
                print("freed")

        chain = Chain()
        vocab = bytegate.Vocabulary.from_tokens([b"true", b"false", b"<stop>"], eos=2)
        llama_cpp.llama_sampler_chain_add(chain.pointer, bytegate.llama_sampler(vocab, bool))
        gc.collect()
        llama_cpp.llama_sampler_accept(chain.pointer, 0)
    """)
    assert printed == "freed"
