"""Every kind of cache computes a token about once, and gives the logits of a fresh run."""

import numpy as np
import pytest
from llama_cpp import Llama

import bytegate
from tiny_gguf import CHATML, write

# Like Qwen3.5's, it opens the reply with a block that the history does not have.
DROPPING = CHATML.replace("assistant\n{% endif %}", "assistant\n(thought)\n{% endif %}")
KINDS = {"llama": {}, "qwen35": {}, "lfm2": {}, "gemma3": {"window": 16}}
RULES = "Follow these rules with care. " * 20
WORD = bytegate.regex("[a-z]{12}")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return {kind: write(folder / f"{kind}.gguf", kind, DROPPING, **more) for kind, more in KINDS.items()}


def counted(source, **options):
    model = bytegate.load(source, **options)
    runtime, model.fed = model._desks[0].scheduler.runtime, 0
    forward = runtime.forward

    def counting(feeds):
        rows = forward(feeds)
        model.fed += sum(len(feed.tokens) for feed in feeds)
        return rows

    runtime.forward = counting
    return model


def assert_fresh(path, model, messages, result):
    ids = model.chat_format.render(messages) + result.tokens
    llm = Llama(str(path), n_ctx=2048, n_threads=1, logits_all=True, verbose=False)
    llm.eval(ids)
    rows = Llama.logits_to_logprobs(llm.scores[len(ids) - len(result.tokens) - 1 : len(ids) - 1])
    expected = rows[range(len(rows)), result.tokens]
    np.testing.assert_allclose([step.logprob for step in result.steps], expected, atol=0.03)


def chat(model, path):
    messages = [{"role": "system", "content": RULES}]
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question number {turn}, please."})
        before, result = model.fed, model.generate(messages, WORD, describe=False, logprobs=True)
        assert result.usage.cached_tokens >= len(RULES) * bool(turn)
        assert result.usage.prompt_tokens - result.usage.cached_tokens <= model.fed - before
        assert_fresh(path, model, messages, result)
        messages.append(result.message)


def batch(model, path):
    prompts = [
        [{"role": "system", "content": RULES}, {"role": "user", "content": f"{n}?"}] for n in range(32)
    ]
    results = model.batch(prompts, WORD, describe=False, logprobs=True)
    assert sum(result.usage.prompt_tokens - result.usage.cached_tokens for result in results) <= model.fed
    for index in (0, 1, 5, 31):
        assert_fresh(path, model, prompts[index], results[index])


@pytest.mark.parametrize("job", [chat, batch])
def test_no_kind_of_cache_decodes_over_twice_what_a_dense_one_does(paths, job):
    fed = {}
    for kind, path in paths.items():
        with counted(path, n_ctx=2048, n_threads=1) as model:
            job(model, path)
            fed[kind] = model.fed
    assert max(fed.values()) <= 2 * fed["llama"], fed


@pytest.mark.parametrize("kind", KINDS)
def test_a_borrowed_llama_keeps_checkpoints_too(paths, kind):
    llm = Llama(str(paths[kind]), n_ctx=2048, n_threads=1, verbose=False)
    chat(counted(llm), paths[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_going_back_does_not_compute_the_prompt_again(paths, kind):
    with counted(paths[kind], n_ctx=2048, n_threads=1) as model:
        options = {"describe": False, "logprobs": True, "max_tokens": 9, "on_limit": "close"}
        result = model.generate(RULES, bytegate.regex("[a-z]{5}[a-z]*!!"), **options)
        assert model.fed < 1.3 * result.usage.prompt_tokens
        assert_fresh(paths[kind], model, RULES, result)
