"""Guessing ahead saves passes, and changes no output."""

import json

import numpy as np
import pytest

import bytegate
from bytegate.decoding.batching import choose_drafts
from bytegate.decoding.task import DraftToken
from chat_formats import chat_format, tokens
from scripted import CHEAP, DEAR, FOURS, meaning, random_model, scripted_model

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
@pytest.mark.parametrize("costs", [CHEAP, FOURS])
@pytest.mark.parametrize(
    "output",
    [RECORD, {"type": "array", "items": TEXT, "uniqueItems": True}, bytegate.regex(r"(\w)\w{9}\1"), None],
    ids=["record", "deferred", "regex", "free"],
)
def test_every_seed_gives_what_it_gives_without_guessing(output, costs, temperature):
    plain, guessing = copying_model(), copying_model(costs=costs)
    prompts = [f"{PARAGRAPH[n:]} {n}" for n in range(12)]
    for seed, prompt in enumerate(prompts):
        options = {"temperature": temperature, "seed": seed, "max_tokens": 90}
        expected, chunks = (
            plain.batch([prompt], output, **options)[0],
            list(guessing.start(prompt, output, **options)),
        )
        assert chunks[-1].result.steps == expected.steps
        assert "".join(chunk.text for chunk in chunks) == expected.text
    assert passes_and_tokens(guessing)[0] <= passes_and_tokens(plain)[0] - (costs == CHEAP and bool(output))
    assert [r.steps for r in guessing.batch(prompts, output, **options)] == [
        r.steps for r in plain.batch(prompts, output, **options)
    ]


def test_a_copy_takes_few_passes(vocab):
    model = meaning(json.dumps({"text": PARAGRAPH}), vocab, costs=FOURS)
    result = model.generate(
        f"Copy: {PARAGRAPH}", {"properties": {"text": TEXT}, "required": ["text"], "type": "object"}
    )
    assert result.value == {"text": PARAGRAPH} and len(model.runtime.passes) < len(result.tokens) / 3


def test_earlier_outputs_teach_it(vocab):
    model, counts = meaning('{"name": "unknown", "age": 7, "ok": false}', vocab, costs=FOURS), []
    for n in range(6):
        model(f"text number {'x' * n}", RECORD)
        counts.append(len(model.runtime.passes) - sum(counts))
    assert counts[-1] <= 2 < counts[0]


def test_reasoning_and_calls_are_guessed_too():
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


def test_guesses_that_do_not_come_true_stop():
    plain, guessing = random_model(0), random_model(0, costs=FOURS)
    for n in range(5):
        for model in plain, guessing:
            model(f"{PARAGRAPH} {n}", bytegate.regex("[a-z ]{300}"))
    assert passes_and_tokens(guessing)[1] < 1.03 * passes_and_tokens(plain)[1]


def test_a_cache_that_cannot_be_cut_gets_no_guesses():
    plain, guessing = copying_model(can_trim=False), copying_model(can_trim=False, costs=CHEAP)
    for model in plain, guessing:
        model.batch([PARAGRAPH], max_tokens=50)
    assert plain.runtime.passes == guessing.runtime.passes


def test_the_same_call_again_runs_the_same_passes():
    model = copying_model(costs=FOURS)
    runs = []
    for _ in range(3):
        model.runtime.passes.clear()
        model.batch([PARAGRAPH], RECORD, max_tokens=90)
        runs.append([[feed.tokens for feed in feeds] for feeds in model.runtime.passes])
    assert runs[0][1:] == runs[1] == runs[2] != []


@pytest.mark.parametrize(
    ("costs", "tokens", "odds", "added"),
    [
        (FOURS, 3, [], 1),
        (FOURS, 1, [], 0),
        (FOURS, 1, [0.3], 0),
        (FOURS, 1, [0.9, 0.8, 0.7, 0.6], 3),
        (CHEAP, 1, [0.3, 0.2], 2),
        (DEAR, 1, [0.9, 0.8, 0.7], 0),
    ],
)
def test_a_pass_takes_the_guesses_that_pay(costs, tokens, odds, added):
    chosen = choose_drafts(
        {0: lambda: [DraftToken(5, each, True, True) for each in odds]}, tokens, 512, costs
    )
    assert len(chosen.get(0, [])) == added


def test_a_real_model_copies_the_same_with_and_without(model, gguf_path):
    prompt, output = (
        "Copy this exactly: The quick brown fox jumps over the lazy dog.",
        {"properties": {"text": TEXT}, "required": ["text"], "type": "object"},
    )
    with bytegate.load(gguf_path, n_threads=1, n_ctx=512, speculate=False) as plain:
        assert plain(prompt, output) == model(prompt, output) == {"text": prompt.partition(": ")[2]}
