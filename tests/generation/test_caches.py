"""Every runtime's contract: whatever a cache has been through, it gives the logits of a fresh run."""

import asyncio
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from llama_cpp import Llama

import bytegate
from bytegate.decoding.runtime import CacheFull, Feed, PassCosts
from tiny_gguf import CHATML
from tiny_models import SWITCH, LlamaCpp, Mlx, Transformers

# Like Qwen3.5's, it opens the reply with a block that the history does not have.
DROPPING = CHATML.replace("assistant\n{% endif %}", "assistant\n(thought)\n{% endif %}")
RULES = "Follow these rules with care. " * 20
WORD = bytegate.regex("[a-z]{12}")
PLAIN = {"describe": False, "logprobs": True, "allow_repeats": True}
LIBRARIES = {"llamacpp": LlamaCpp, "transformers": Transformers, "mlx": Mlx}
KINDS = ["dense", "window", "hybrid", "longrope"]
MAIN = [f"{library}-{kind}" for library in LIBRARIES for kind in KINDS]
ALL = [f"{name}-{kind}" for name, library in LIBRARIES.items() for kind in library.KINDS]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @cache
    def make(name):
        library, kind = name.split("-")
        return LIBRARIES[library](kind, tmp_path_factory.mktemp("tiny"), DROPPING)

    return make


@pytest.fixture(params=MAIN)
def tiny(request, make):
    return make(request.param)


def counted(tiny, *sources, **options):
    """A model that counts the tokens that it is fed, its `readings` of the hundredth, and its `guesses`."""
    threads = {"n_threads": 1} if isinstance(tiny, LlamaCpp) else {}
    model = (
        bytegate.load(*sources)
        if sources
        else bytegate.load(*tiny.sources, **threads, **{"n_ctx": 4096} | options)
    )
    model.runtime, model.fed, model.readings, model.guesses = model._desks[0].scheduler.runtime, 0, 0, 0
    forward = model.runtime.forward

    def counting(feeds):
        starts = [len(model.runtime.held(feed.slot)) for feed in feeds]
        rows = forward(feeds)
        model.readings += sum(a < 100 <= a + len(b.tokens) for a, b in zip(starts, feeds, strict=True))
        model.guesses += sum(len(feed.outputs[1:]) for feed in feeds)
        model.fed += sum(len(feed.tokens) for feed in feeds)
        return rows

    model.runtime.forward = counting
    return model


def assert_fresh(tiny, model, prompt, result):
    ids = model.chat_format.render(prompt) + result.tokens
    rows = Llama.logits_to_logprobs(tiny.logits(ids)[-len(result.tokens) - 1 : -1])
    expected = rows[range(len(rows)), result.tokens]
    np.testing.assert_allclose([step.logprob for step in result.steps], expected, atol=tiny.TOLERANCE)


@pytest.mark.parametrize("name", ALL)
def test_any_run_of_calls(make, name):
    tiny, dice = make(name), random.Random(0)
    lead = dice.choices(range(4, 260), k=SWITCH - 24 if name in MAIN else 5)
    with counted(tiny, parallel=3, n_batch=1024) as model, (runtime := model.runtime).using():
        runtime.forward([Feed(0, lead, [])])
        runtime.checkpoint(0)
        runtime.copy(0, 1, len(lead))
        held = [lead, lead, []]
        for _ in range(15):
            feeds = []
            for slot in dice.sample(range(3), dice.randint(1, 3)):
                size = dice.choice([1, 1, 2, 5, 9, 33])
                wanted = sorted(dice.sample(range(size), dice.randint(0, min(size, 3))))
                feeds.append(Feed(slot, dice.choices(range(4, 260), k=size), wanted))
            try:
                outputs = runtime.forward(feeds)
            except CacheFull:  # LongRoPE's short context in llama.cpp has room for one such sequence.
                assert name == "llamacpp-longrope"
                for feed in feeds:
                    runtime.trim(feed.slot, len(held[feed.slot]))
                feeds, outputs = [], []
            for (slot, tokens, wanted), rows in zip(feeds, outputs, strict=True):
                held[slot] = held[slot] + tokens
                assert rows.dtype == np.float32 and len(rows) == len(wanted)
                expected = tiny.logits(held[slot])[[index - len(tokens) for index in wanted]]
                np.testing.assert_allclose(rows, expected, atol=tiny.TOLERANCE)
                if runtime.needs_checkpoints and dice.random() < 0.3:
                    runtime.checkpoint(slot)

            source, target = dice.choices(range(3), k=2)
            length = max(len(held[source]) - dice.choice([0, 0, 1, 4, 30]), 0)
            kept = runtime.resumable(source, length)
            assert kept == length or (
                kept < length and (runtime.needs_checkpoints or tiny.kind == "longrope")
            )
            if dice.random() < 0.6:
                runtime.trim(source, length) if source == target else runtime.copy(source, target, length)
                held[target] = held[source][:kept]
            assert [list(runtime.held(slot)) for slot in range(3)] == held


def chat(tiny, model):
    messages, sent = [{"role": "system", "content": RULES}], []
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question number {turn}, please."})
        before, result = model.fed, model.generate(messages, WORD, **PLAIN)
        assert result.usage.cached_tokens >= len(RULES) * bool(turn)
        assert result.usage.prompt_tokens - result.usage.cached_tokens <= model.fed - before
        assert_fresh(tiny, model, messages, result)
        messages.append(result.message)
        sent.append(result.usage.total_tokens)
    assert sent[0] < SWITCH < sent[-1] and model.readings == 1


def test_a_chat_reuses_its_earlier_turns(tiny):
    with counted(tiny) as model:
        chat(tiny, model)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_borrowed_llama_does_too(make, kind):
    tiny = make(f"llamacpp-{kind}")
    chat(tiny, counted(tiny, tiny.llama(2048)))


def test_a_batch_reads_its_shared_start_once(tiny):
    system = {"role": "system", "content": RULES[:200]}
    prompts = [[system, {"role": "user", "content": f"{n}?" + "!" * (n % 3)}] for n in range(20)]
    with counted(tiny, parallel=10) as model:
        results = model.batch(prompts, WORD, **PLAIN)
        assert sum(each.usage.prompt_tokens - each.usage.cached_tokens for each in results) <= model.fed
        assert model.readings <= 1 + model.runtime.needs_checkpoints
        for index in (0, 1, 5, 19):
            assert_fresh(tiny, model, prompts[index], results[index])


def test_long_and_short_prompts_with_one_start_take_turns_in_a_full_cache(tiny):
    """The third one's output passes the switch. They run on a thread that did not load the model."""
    prompts = [(RULES * 2)[:length] for length in (900, 300, SWITCH - 40, 1000, 40)]

    async def together():
        return await asyncio.gather(*(model.agenerate(prompt, WORD, **PLAIN) for prompt in prompts))

    with counted(tiny, n_ctx=1280, n_batch=128) as model:
        for results in ([model.generate(each, WORD, **PLAIN) for each in prompts], asyncio.run(together())):
            assert results[2].usage.prompt_tokens < SWITCH < results[2].usage.total_tokens
            for prompt, result in zip(prompts, results, strict=True):
                assert_fresh(tiny, model, prompt, result)


def test_going_back_does_not_compute_the_prompt_again(tiny):
    with counted(tiny) as model:
        result = model.generate(
            RULES, bytegate.regex("[a-z]{5}[a-z]*!!"), max_tokens=9, on_limit="close", **PLAIN
        )
        assert model.readings == 1
        assert_fresh(tiny, model, RULES, result)


def test_guesses_leave_no_trace(tiny):
    fields = {key: {"type": "string", "pattern": "^[a-z]{1,3}$"} for key in "abcd"}
    prompt, output = (
        (RULES * 2)[: SWITCH - 50],
        {"type": "object", "properties": fields, "required": [*fields]},
    )
    with counted(tiny) as model:
        scheduler = model._desks[0].scheduler
        model.runtime.costs, scheduler.speculates = PassCosts(0.01, 0.01, 0), True
        results = [model.generate(prompt, output, **PLAIN), *model.batch([prompt, "a, b, "], output, **PLAIN)]
        assert model.guesses > 3
        for each, result in zip([prompt, prompt, "a, b, "], results, strict=True):
            assert_fresh(tiny, model, each, result)


@pytest.mark.parametrize("n_ctx", [512, SWITCH, 2048])
def test_a_borrowed_long_rope_llama_has_its_owners_scale_in_a_batch_too(make, n_ctx):
    llm = make("llamacpp-longrope").llama(n_ctx, logits_all=True)
    model, prompts = bytegate.load(llm), [RULES[:200], RULES[9:300]]

    def logits(ids):
        llm.reset()
        llm.eval(ids)
        return llm.scores[: len(ids)]

    owner = SimpleNamespace(logits=logits, TOLERANCE=LlamaCpp.TOLERANCE)
    for prompt, result in zip(prompts, model.batch(prompts, WORD, **PLAIN), strict=True):
        assert_fresh(owner, model, prompt, result)
        assert_fresh(owner, model, prompt, model.generate(prompt, WORD, **PLAIN))
