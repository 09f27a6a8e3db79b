"""Speculation saves passes, and changes no output."""

import json
import os
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

import bytegate
import tiny_gguf
from bytegate.decoding.batching import choose_drafts
from bytegate.decoding.task import DraftToken
from bytegate.runtimes import costs
from bytegate.runtimes.costs import measure
from chat_formats import chat_format, tokens
from scripted import CHEAP, DEAR, FOURS, ScriptedRuntime, meaning, random_model, scripted_model
from support import run_python
from tiny_gguf import CHATML
from tiny_models import LlamaCpp, Mlx, Transformers

TEXT = {"type": "string"}
RECORD = {"properties": {"name": TEXT, "age": {"type": "integer", "maximum": 120}, "ok": {"type": "boolean"}}}
RECORD |= {"type": "object", "required": [*RECORD["properties"]]}
PARAGRAPH = (
    "The old mill by the river was sold in 1921, and has since been a school, a shop and a small museum."
)


def copying_model(**options):
    """Unsure, but with a liking for what follows its last tokens in the prompt, and for closing."""

    def score(ids):
        logits = np.random.default_rng([len(ids), *ids[-3:]]).normal(size=257)
        logits[[*b'",]}', 256]] += 3.5
        logits[128:256] -= 9
        if (at := bytes(id % 256 for id in ids[:-1]).rfind(bytes(id % 256 for id in ids[-2:]))) >= 0:
            logits[ids[at + 2]] += 6
        return logits

    return scripted_model(score, **options)


def passes_and_tokens(model):
    passes = model.runtime.passes
    return len(passes), sum(len(feed.tokens) for feeds in passes for feed in feeds)


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("prices", [CHEAP, FOURS])
@pytest.mark.parametrize(
    "output",
    [RECORD, {"type": "array", "items": TEXT, "uniqueItems": True}, bytegate.regex(r"(\w)\w{9}\1"), None],
    ids=["record", "deferred", "regex", "free"],
)
def test_every_seed_gives_what_it_gives_without_speculation(output, prices, temperature):
    plain, speculating = copying_model(), copying_model(costs=prices)
    prompts = [f"{PARAGRAPH[n:]} {n}" for n in range(12)]
    for seed, prompt in enumerate(prompts):
        options = {"temperature": temperature, "seed": seed, "max_tokens": 90}
        expected, chunks = (
            plain.batch([prompt], output, **options)[0],
            list(speculating.start(prompt, output, **options)),
        )
        assert chunks[-1].result.steps == expected.steps
        assert "".join(chunk.text for chunk in chunks) == expected.text
    assert passes_and_tokens(speculating)[0] <= passes_and_tokens(plain)[0] - (
        prices == CHEAP and bool(output)
    )
    assert [r.steps for r in speculating.batch(prompts, output, **options)] == [
        r.steps for r in plain.batch(prompts, output, **options)
    ]


def test_a_copy_takes_few_passes(vocab):
    model = meaning(json.dumps({"text": PARAGRAPH}), vocab, costs=FOURS)
    result = model.generate(
        f"Copy: {PARAGRAPH}", {"properties": {"text": TEXT}, "required": ["text"], "type": "object"}
    )
    assert result.value == {"text": PARAGRAPH} and len(model.runtime.passes) < len(result.tokens) / 3


@pytest.mark.parametrize("output", [RECORD, None], ids=["record", "free"])
def test_logprobs_are_the_same_in_fewer_passes(output):
    plain, speculating = copying_model(), copying_model(costs=CHEAP)
    for n in range(12):
        expected, result = (
            model.batch([f"{PARAGRAPH[n:]} {n}"], output, max_tokens=90, top_logprobs=2)[0]
            for model in (plain, speculating)
        )
        assert result.steps == expected.steps and None not in {step.logprob for step in result.steps}
    assert len(speculating.runtime.passes) <= len(plain.runtime.passes) - bool(output)


def test_logprobs_cost_a_copy_one_more_pass_at_most(vocab):
    schema, passes = (
        {"properties": {"text": TEXT, "more": TEXT}, "required": ["text", "more"], "type": "object"},
        [],
    )
    for logprobs in (False, True):
        model = meaning(json.dumps({"text": PARAGRAPH, "more": "Copy"}), vocab, costs=CHEAP)
        model.generate(f"Copy: {PARAGRAPH}", schema, logprobs=logprobs)
        passes.append(len(model.runtime.passes))
    assert passes[1] <= passes[0] + 1 < 10


def timed(monkeypatch, seconds):
    """A runtime with a clock that only its passes move, by `seconds(tokens, rows)`."""
    runtime, clock = ScriptedRuntime(lambda ids: [0]), [0]
    forward = runtime.forward

    def timed_forward(feeds):
        clock[0] += seconds(len(feeds[0].tokens), len(feeds[0].outputs))
        return forward(feeds)

    runtime.forward = timed_forward
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: clock[0], time=time.time))
    return runtime, clock


def in_fours(tokens, rows):
    return 0.01 * (0.4 + tokens // 4 + 0.6 * (tokens % 4) + 0.1 * (rows - 1))


@pytest.fixture
def cache_home(monkeypatch, tmp_path):
    monkeypatch.setattr(costs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(costs, "measure", measure)  # The other tests have fixed costs.
    return tmp_path


def test_measured_costs_predict_every_size_despite_a_busy_spell(monkeypatch):
    spell = iter([1, 1, 3, 1, 1, 9, 1, 4])
    runtime, clock = timed(monkeypatch, lambda *size: in_fours(*size) * next(spell, 1))
    runtime.slots[0] = [5, 6]
    measured, _ = measure(runtime)
    for size in range(1, 40):
        assert measured.of(size, 3) == pytest.approx(in_fours(size, 3) / in_fours(1, 1))
    assert clock[0] < 1.3 and runtime.held(0) == [5, 6]


def test_a_slow_start_makes_no_pass_look_cheap(monkeypatch):
    """The model is so large that there is time for one round only."""
    spell = iter([2] * 5)
    measured, _ = measure(timed(monkeypatch, lambda *size: 10 * in_fours(*size) * next(spell, 1))[0])
    assert measured.sizes == pytest.approx([in_fours(size, 1) / in_fours(1, 1) for size in range(1, 9)])


def test_no_draft_is_read_whose_logits_cost_more_than_it_saves(monkeypatch):
    """As with a large vocabulary: each row reads the output layer again, but eight go at once."""

    def seconds(tokens, rows):
        return 0.01 * (0.9 + 0.1 * tokens + (1 if rows == 8 else 0.6 * (rows - 1)))

    measured, _ = measure(timed(monkeypatch, seconds)[0])
    assert [measured.of(8, rows) for rows in (1, 2, 7, 8)] == pytest.approx([1.7, 2.3, 5.3, 2.7])
    for odds, is_read in (0.6, False), (0.95, True):
        draft = [DraftToken(5, odds, saves_pass=True, needs_logits=True)]
        assert choose_drafts({0: draft.copy}, 1, 100, measured) == ({0: draft} if is_read else {})


def test_costs_are_measured_once_for_each_setup(monkeypatch, cache_home):
    first = costs.measured_costs(timed(monkeypatch, in_fours)[0], "two threads")
    runtime, _ = timed(monkeypatch, lambda tokens, rows: 0.01 * tokens)
    assert costs.measured_costs(runtime, "two threads") == first and not runtime.passes
    assert costs.measured_costs(runtime, "one thread").sizes == pytest.approx(range(1, 9))


@pytest.mark.parametrize("is_busy", [False, True])
def test_only_costs_from_a_busy_machine_are_measured_again_and_not_at_once(monkeypatch, cache_home, is_busy):
    dice = random.Random(0)
    first = costs.measured_costs(
        timed(monkeypatch, lambda *size: in_fours(*size) * (1 + is_busy * 4 * dice.random()))[0]
    )
    idle, _ = timed(monkeypatch, lambda tokens, rows: 0.001 * tokens)
    assert costs.measured_costs(idle) == first
    os.utime(next(cache_home.rglob("*.json")), (0, 0))
    assert (costs.measured_costs(idle) != first) == is_busy


@pytest.mark.parametrize("text", ["", "[[1, 2", "null", "[[1], 0, 0, 0]", '[[1,1,1,1,1,1,1,"x"], 0, 0, 0]'])
def test_a_torn_file_of_costs_is_made_anew(monkeypatch, cache_home, text):
    first = costs.measured_costs(timed(monkeypatch, in_fours)[0])
    [file] = cache_home.rglob("*.json")
    whole = file.read_text()
    file.write_text(text)
    assert costs.measured_costs(timed(monkeypatch, in_fours)[0]) == first and file.read_text() == whole


def test_costs_need_no_cache_folder_but_room_for_a_pass(monkeypatch, cache_home):
    (cache_home / "bytegate").write_text("A file is in the way.")
    assert costs.measured_costs(timed(monkeypatch, in_fours)[0]).token == pytest.approx(0.25)
    assert costs.measured_costs(ScriptedRuntime(lambda ids: [0], n_batch=8)) is None


def test_a_model_with_few_tokens_is_measured():
    assert measure(ScriptedRuntime(lambda ids: np.eye(30)[ids[-1]]))[0].sizes[0] == 1


def test_a_model_that_was_only_measured_runs_after_a_fork(tmp_path):
    source = """
        import os, signal, sys
        os.environ |= {"XDG_CACHE_HOME": sys.argv[1], "OMP_NUM_THREADS": "2"}
        import bytegate

        model = bytegate.load(sys.argv[2], n_threads=2)
        if not os.fork():
            signal.alarm(30)
            print(len(model("Hi", bytegate.regex("[a-z]{4}"))), flush=True)
            os._exit(0)
        os.wait()
    """
    assert (
        run_python(source, tmp_path, tiny_gguf.write(tmp_path / "a.gguf", "llama", tiny_gguf.CHATML)) == "4"
    )


def test_a_real_model_is_measured_once_for_each_setting_that_changes_its_speed(gguf_path, cache_home):
    found = []
    for options in [{}, {"n_ctx": 256}, {"n_threads_batch": 2, "speculate": False}, {"flash_attn": False}]:
        with bytegate.load(gguf_path, **{"n_threads": 1, "n_ctx": 512} | options) as model:
            found.append(model.scheduler.costs)
            assert not model.scheduler.runtime.held(0)
    assert found[0] == found[1] != found[3] and found[2] is None
    assert len(list(cache_home.rglob("*.json"))) == 2


def test_earlier_outputs_teach_it(vocab):
    model, counts = meaning('{"name": "unknown", "age": 7, "ok": false}', vocab, costs=FOURS), []
    for n in range(6):
        model(f"text number {'x' * n}", RECORD)
        counts.append(len(model.runtime.passes) - sum(counts))
    assert counts[-1] <= 2 < counts[0]


def test_reasoning_and_calls_are_drafted_too():
    def save(text: str): ...

    chat = chat_format("may think")
    vocab = chat.vocab
    call = json.dumps({"name": "save", "arguments": {"text": PARAGRAPH}})
    text = tokens(chat, f"<think>\n{PARAGRAPH}\n</think>\n\n<tool_call>\n{call}\n</tool_call>")
    start = len(chat.render(PARAGRAPH, tools=[save]))

    def score(ids):
        return np.eye(len(vocab))[text[min(len(ids) - start, len(text) - 1)]] * 20

    model = scripted_model(score, vocab, chat.template, costs=FOURS)
    result = model.chat(PARAGRAPH, tools=[save])
    assert (result.reasoning, result.tool_calls[0].arguments) == (PARAGRAPH, {"text": PARAGRAPH})
    assert len(model.runtime.passes) < len(text) / 3


def test_the_layout_and_keys_of_a_new_tools_call_are_drafted(granite_path):
    def book(city: str, nights: int, breakfast: bool, late_checkout: bool): ...

    vocab = bytegate.Vocabulary.load(granite_path)
    chat = bytegate.ChatFormat(vocab.chat_template, vocab)
    arguments = {"city": "Lisbon", "nights": 3, "breakfast": True, "late_checkout": False}
    call = json.dumps({"name": "book", "arguments": arguments})
    text = [*vocab.encode(f"<tool_call>\n{call}\n</tool_call>", special=True), vocab.eos_id]
    start, passes = len(chat.render("Book Lisbon for 3 nights.", tools=[book])), []

    def score(ids):
        return (np.arange(len(chat.vocab)) == text[min(len(ids) - start, len(text) - 1)]) * 20

    for prices in (None, CHEAP):
        model = scripted_model(score, vocab, vocab.chat_template, costs=prices)
        assert model.chat("Book Lisbon for 3 nights.", tools=[book]).tool_calls[0].arguments == arguments
        passes.append(len(model.runtime.passes))
    assert passes[1] < passes[0] / 2


def test_drafts_that_do_not_come_true_stop():
    plain, speculating = random_model(0), random_model(0, costs=FOURS)
    for n in range(5):
        for model in plain, speculating:
            model(f"{PARAGRAPH} {n}", bytegate.regex("[a-z ]{300}"))
    assert passes_and_tokens(speculating)[1] < 1.03 * passes_and_tokens(plain)[1]


def test_a_cache_that_cannot_be_cut_gets_no_drafts():
    plain, speculating = copying_model(can_trim=False), copying_model(can_trim=False, costs=CHEAP)
    for model in plain, speculating:
        model.batch([PARAGRAPH], max_tokens=50)
    assert plain.runtime.passes == speculating.runtime.passes


def test_the_same_call_again_runs_the_same_passes():
    model = copying_model(costs=FOURS)
    runs = []
    for _ in range(3):
        model.runtime.passes.clear()
        model.batch([PARAGRAPH], RECORD, max_tokens=90)
        runs.append([[feed.tokens for feed in feeds] for feeds in model.runtime.passes])
    assert runs[0][1:] == runs[1] == runs[2] != []


@pytest.mark.parametrize(
    ("prices", "tokens", "odds", "added"),
    [
        (FOURS, 3, [], 1),
        (FOURS, 1, [], 0),
        (FOURS, 1, [0.3], 0),
        (FOURS, 1, [0.9, 0.8, 0.7, 0.6], 3),
        (CHEAP, 1, [0.3, 0.2], 2),
        (DEAR, 1, [0.9, 0.8, 0.7], 0),
    ],
)
def test_a_pass_takes_the_drafts_that_pay(prices, tokens, odds, added):
    chosen = choose_drafts(
        {0: lambda: [DraftToken(5, each, True, True) for each in odds]}, tokens, 512, prices
    )
    assert len(chosen.get(0, [])) == added


@pytest.mark.parametrize(("context", "odds", "added"), [(0, 0.5, 3), (8000, 0.5, 0), (8000, 0.99, 3)])
def test_after_a_long_context_only_a_sure_draft_pays(context, odds, added):
    draft = [DraftToken(5, odds, saves_pass=True, needs_logits=True)] * 3
    assert len(choose_drafts({0: draft.copy}, 1, 512, FOURS, context).get(0, [])) == added


def test_a_real_model_copies_the_same_with_and_without(model, gguf_path):
    prompt, output = (
        "Copy this exactly: The quick brown fox jumps over the lazy dog.",
        {"properties": {"text": TEXT}, "required": ["text"], "type": "object"},
    )
    with bytegate.load(gguf_path, n_threads=1, n_ctx=512, speculate=False) as plain:
        assert plain(prompt, output) == model(prompt, output) == {"text": prompt.partition(": ")[2]}


@pytest.mark.parametrize("library", [LlamaCpp, Transformers, Mlx])
def test_every_runtime_is_measured_if_its_cache_can_be_cut(library, cache_home):
    for kind in ("dense", "hybrid"):
        (cache_home / kind).mkdir()
        tiny = library(kind, cache_home / kind, CHATML)
        with bytegate.load(*tiny.sources, **tiny.options) as model:
            assert (model.scheduler.costs is not None) == (kind == "dense")
    assert len(list(cache_home.rglob("pass-costs/*.json"))) == 1
