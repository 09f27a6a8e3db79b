"""Every runtime's contract: whatever a cache has been through, it gives the logits of a fresh run."""

import asyncio
import random
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama

import bytegate
from bytegate.decoding.runtime import CacheFull, Feed, common_length
from scripted import CHEAP
from tiny_gguf import CHATML
from tiny_models import SWITCH, LlamaCpp, Mlx, Transformers

# Like Qwen3.5's, it opens the reply with a block that the history does not have.
DROPPING = CHATML.replace("assistant\n{% endif %}", "assistant\n(thought)\n{% endif %}")
RULES = "Follow these rules with care. " * 20
WORD = bytegate.regex("[a-z]{12}")
PLAIN = {"describe": False, "logprobs": True, "allow_repeats": True, "repair": False}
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
    """A model that counts the tokens that it is fed, its `readings` of the hundredth, and its `drafted`."""
    options = {"n_ctx": 4096} | tiny.options | options
    model = bytegate.load(*sources) if sources else bytegate.load(*tiny.sources, **options)
    model.runtime, model.fed, model.readings, model.drafted = model.scheduler.runtime, 0, 0, 0
    forward = model.runtime.forward

    def counting(feeds):
        starts = [len(model.runtime.held(feed.slot)) for feed in feeds]
        rows = forward(feeds)
        model.readings += sum(a < 100 <= a + len(b.tokens) for a, b in zip(starts, feeds, strict=True))
        model.drafted += sum(len(feed.outputs[1:]) for feed in feeds)
        model.fed += sum(len(feed.tokens) for feed in feeds)
        return rows

    model.runtime.forward = counting
    return model


def assert_fresh(tiny, model, prompt, result):
    ids = model.chat_format.render(prompt) + result.tokens
    rows = Llama.logits_to_logprobs(tiny.logits(ids)[-len(result.tokens) - 1 : -1])
    expected = rows[range(len(rows)), result.tokens]
    np.testing.assert_allclose([step.logprob for step in result.steps], expected, atol=tiny.TOLERANCE)


def noise(count, dice=None):
    return (dice or random.Random(count)).choices(range(4, 260), k=count)


def forward(tiny, runtime, feeds):
    """One pass, whose logits must be those of a fresh run."""
    expected = [[*runtime.held(feed.slot), *feed.tokens] for feed in feeds]
    for (slot, tokens, wanted), ids, rows in zip(feeds, expected, runtime.forward(feeds), strict=True):
        assert list(runtime.held(slot)) == ids
        assert rows.dtype == np.float32 and len(rows) == len(wanted)
        if wanted:
            fresh = tiny.logits(ids)[[index - len(tokens) for index in wanted]]
            np.testing.assert_allclose(rows, fresh, atol=tiny.TOLERANCE)


def read(runtime, slot, tokens):
    for start in range(0, len(tokens), runtime.n_batch):
        runtime.forward([Feed(slot, tokens[start : start + runtime.n_batch], [])])


def run_history(tiny, runtime, dice, steps):
    """Random passes, checkpoints, cuts and copies on three slots. Gives how many passes found no room."""
    refused = 0
    for _ in range(steps):
        feeds = []
        for slot in dice.sample(range(3), dice.randint(1, 3)):
            size = dice.choice([1, 1, 2, 5, 9, 33])
            wanted = sorted(dice.sample(range(size), dice.randint(0, min(size, 3))))
            feeds.append(Feed(slot, noise(size, dice), wanted))
        held = [list(runtime.held(slot)) for slot in range(3)]
        try:
            forward(tiny, runtime, feeds)
        except CacheFull:
            refused += 1
            for slot, tokens, _ in feeds:
                assert common_length(runtime.held(slot), held[slot] + tokens) == len(runtime.held(slot))
                runtime.trim(slot, max(len(runtime.held(slot)) - 9, 0))
        for feed in feeds:
            if runtime.needs_checkpoints and runtime.held(feed.slot) and dice.random() < 0.3:
                runtime.checkpoint(feed.slot)

        held = [list(runtime.held(slot)) for slot in range(3)]
        source, target = dice.choices(range(3), k=2)
        length = max(len(held[source]) - dice.choice([0, 0, 1, 4, 30]), 0)
        kept = runtime.resumable(source, length)
        assert kept == length or (kept < length and (runtime.needs_checkpoints or tiny.kind == "longrope"))
        if dice.random() < 0.6:
            runtime.trim(source, length) if source == target else runtime.copy(source, target, length)
            was_lost = refused and runtime.needs_checkpoints and not runtime.held(target)
            held[target] = [] if was_lost else held[source][:kept]
        assert [list(runtime.held(slot)) for slot in range(3)] == held
    return refused


@pytest.mark.parametrize("name", ALL)
def test_any_run_of_calls(make, name):
    tiny, dice = make(name), random.Random(0)
    with counted(tiny, parallel=3, n_batch=1024) as model, (runtime := model.runtime).using():
        read(runtime, 0, noise(SWITCH - 24 if name in MAIN else 5, dice))
        runtime.checkpoint(0)
        runtime.copy(0, 1, len(runtime.held(0)))
        # LongRoPE's short context in llama.cpp has room for one such sequence.
        assert not run_history(tiny, runtime, dice, 15) or name == "llamacpp-longrope"


@pytest.mark.parametrize("name", ALL)
def test_any_run_of_calls_in_a_cache_that_is_nearly_full(make, name):
    tiny, dice = make(name), random.Random(name)
    with counted(tiny, parallel=4, n_ctx=256, n_batch=128) as model, (runtime := model.runtime).using():
        read(runtime, 3, noise(180, dice))
        refused = run_history(tiny, runtime, dice, 20)
        assert refused or name == "llamacpp-mamba"  # It has no cells to run out of.


@pytest.mark.parametrize("name", ALL)
def test_uneven_passes_after_even_ones_on_both_sides_of_a_window(make, name):
    tiny, dice = make(name), random.Random(0)
    with counted(tiny, parallel=3) as model, model.runtime.using():
        for sizes in [(9, 1, 20), (1, 1, 1), (3, 3, 3), (1, 4, 2), (1, 1, 1), (9, 1, 3), (1, 1, 1)]:
            feeds = [Feed(slot, noise(size, dice), [size - 1]) for slot, size in enumerate(sizes)]
            forward(tiny, model.runtime, feeds)


def test_a_lora_changes_the_logits(make):
    """Otherwise the tests above would pass without it."""
    for library in ("llamacpp", "mlx"):
        plain, adapted = (make(f"{library}-{kind}").logits([5, 6, 7]) for kind in ("dense", "lora"))
        assert abs(plain - adapted).max() > 1


def test_a_borrowed_llama_keeps_its_lora_in_a_batch(make):
    tiny = make("llamacpp-lora")
    model = bytegate.load(tiny.llama(512))
    for prompt, result in zip("ab", model.batch(["a", "b"], WORD, **PLAIN), strict=True):
        assert_fresh(tiny, model, prompt, result)


def slide_past_a_checkpoint(runtime):
    """Leaves slot 0 with a checkpoint at 40, and its window's cells there taken by others."""
    read(runtime, 1, noise(8))
    read(runtime, 0, noise(40))
    runtime.checkpoint(0)
    read(runtime, 0, noise(40))
    runtime.trim(1, 0)
    read(runtime, 1, noise(80))
    runtime.trim(1, 0)
    assert runtime.resumable(0, 45) == 40


def test_rows_share_one_restored_window(make):
    tiny, rows = make("llamacpp-window"), range(1, 32)
    with counted(tiny, n_ctx=256, n_batch=128) as model, (runtime := model.runtime).using():
        slide_past_a_checkpoint(runtime)
        for slot in rows:  # A window for each would take twice the cache.
            runtime.copy(0, slot, 40)
        assert {len(runtime.held(slot)) for slot in rows} == {40}
        forward(tiny, runtime, [Feed(slot, noise(2), [1]) for slot in rows])


def test_a_window_that_finds_no_room_is_read_again(make, capfd):
    tiny = make("llamacpp-ring")
    with counted(tiny, parallel=4, n_batch=128) as model, (runtime := model.runtime).using():
        slide_past_a_checkpoint(runtime)
        with pytest.raises(CacheFull):
            while True:  # Shared cells never slide out.
                read(runtime, 1, noise(4))
                runtime.copy(1, 2, len(runtime.held(1)))
        capfd.readouterr()
        runtime.copy(0, 3, 40)
        assert not runtime.held(3) and runtime.resumable(0, 40) == 0 and capfd.readouterr() == ("", "")
        runtime.trim(1, 0)
        runtime.trim(2, 0)
        forward(tiny, runtime, [Feed(0, noise(1), [0]), Feed(3, runtime.held(0)[:41], [40])])


@pytest.mark.parametrize("seed", range(2, 7))
@pytest.mark.parametrize("sizes", [(9, 25, 25), (9, 25, 90)], ids=["fits in parts", "does not fit"])
@pytest.mark.parametrize("name", ["llamacpp-ring", "llamacpp-hybridring"])
def test_windows_that_are_short_of_cells_get_no_holes(make, name, sizes, seed):
    tiny, dice = make(name), random.Random(seed)
    with counted(tiny, parallel=5, n_batch=128) as model, (runtime := model.runtime).using():
        for size in (100, 70):  # Shared cells never slide out.
            read(runtime, 3, noise(size, dice))
            runtime.copy(3, 4, len(runtime.held(3)))
        for _ in range(20):
            read(runtime, dice.randrange(3), noise(dice.randint(1, 9), dice))
        with suppress(CacheFull):
            for _ in range(10):
                forward(tiny, runtime, [Feed(slot, noise(sizes[slot], dice), [0]) for slot in range(3)])
        for slot in range(3):
            runtime.trim(slot, max(len(runtime.held(slot)) - dice.randint(1, 4), 0))
            forward(tiny, runtime, [Feed(slot, noise(1, dice), [0])])


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name in MAIN[:3] for seed in range(3)])
def test_any_history_of_requests_in_a_small_cache(make, name, seed):
    tiny, dice = make(name), random.Random(seed)
    systems = ["".join(dice.choices("abcdefgh", k=120)) for _ in range(3)]

    def prompt(system):
        question = "".join(dice.choices("abcdefgh", k=dice.choice([3, 20, 40])))
        return [{"role": "system", "content": system}, {"role": "user", "content": question}]

    with counted(tiny, n_ctx=512, n_batch=64, parallel=16) as model:
        for count in [*dice.choices([1, 1, 1, 3], k=10), 16]:
            system = dice.choice(systems)
            prompts = [prompt(system) for _ in range(count)]
            for each, result in zip(prompts, model.batch(prompts, WORD, **PLAIN), strict=True):
                assert_fresh(tiny, model, each, result)


@pytest.mark.parametrize("call", ["llama_state_seq_get_data_ext", "llama_state_seq_set_data_ext"])
def test_a_state_that_llama_cpp_cannot_save_or_restore_is_read_again(make, monkeypatch, call):
    tiny, refused = make("llamacpp-hybrid"), []
    monkeypatch.setattr(f"llama_cpp.{call}", lambda *_: refused.append(call) or 0)
    system = {"role": "system", "content": RULES[:200]}
    prompts = [[system, {"role": "user", "content": f"Question {n}, if you please?"}] for n in range(6)]
    with counted(tiny) as model:
        for prompt, result in zip(prompts, model.batch(prompts, WORD, **PLAIN), strict=True):
            assert_fresh(tiny, model, prompt, result)
    assert refused


@pytest.mark.parametrize("status", [2, -1, -2, -3])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_pass_that_llama_cpp_fails_leaves_no_trace(make, monkeypatch, kind, status):
    tiny, decode = make(f"llamacpp-{kind}"), llama_cpp.llama_decode
    with counted(tiny) as model:
        with (
            monkeypatch.context() as patch,
            pytest.raises(bytegate.GenerationError, match=f"status {status}"),
        ):
            patch.setattr("llama_cpp.llama_decode", lambda *arguments: decode(*arguments) or status)
            model(RULES[:50], WORD)
        assert_fresh(tiny, model, RULES[:60], model.generate(RULES[:60], WORD, **PLAIN))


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


@pytest.mark.parametrize("kind", LlamaCpp.KINDS)
@pytest.mark.parametrize("length", [200, SWITCH + 50])
def test_another_process_starts_from_the_saved_system_prompt(make, tmp_path, kind, length):
    tiny, system = make(f"llamacpp-{kind}"), {"role": "system", "content": (RULES * 2)[:length]}
    for count, questions in enumerate([["First?"], ["Second?", "And a third, if you please?"]]):
        prompts = [[system, {"role": "user", "content": text}] for text in questions]
        with counted(tiny, cache=tmp_path) as model:
            for prompt, result in zip(prompts, model.batch(prompts, WORD, **PLAIN), strict=True):
                assert_fresh(tiny, model, prompt, result)
                assert (result.usage.cached_tokens > length) == bool(count)
            assert model.readings == (not count)
    assert len(list(tmp_path.iterdir())) == 1


def test_drafts_leave_no_trace(tiny):
    fields = {key: {"type": "string", "pattern": "^[a-z]{1,3}$"} for key in "abcd"}
    prompt, output = (
        (RULES * 2)[: SWITCH - 50],
        {"type": "object", "properties": fields, "required": [*fields]},
    )
    with counted(tiny) as model:
        model.scheduler.costs = CHEAP
        results = [model.generate(prompt, output, **PLAIN), *model.batch([prompt, "a, b, "], output, **PLAIN)]
        assert model.drafted > 3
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
