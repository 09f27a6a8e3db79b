"""What a logits processor costs for each token, beside one made from llguidance's own helpers.

No model runs. Each processor is led through the same JSON text, with the arrays that its host passes. The
favourite among the logits is either the token that comes next, or a word that the grammar often refuses.
Both sides get the same compiled grammar and table; the peer keeps its matcher and mask buffer.
The peer's torch kernel is compiled at its first call, which is timed apart.
"""

import json
from functools import partial
from importlib.resources import files
from types import SimpleNamespace

import llguidance.numpy
import llguidance.torch
import numpy as np
import torch
from llguidance import LLMatcher

import bytegate
from bytegate.hosts.llamacpp import LlamaProcessor
from bytegate.hosts.transformers import TransformersProcessor
from convert_model import cached_gguf
from timing import print_table, race, ratio, spread

PROMPT = list(range(1000, 1300))
REQUESTS = 5
RECORD = {
    "title": "Quarterly review of the harbour ferry timetable",
    "year": 2026,
    "approved": True,
    "tags": ["transport", "planning", "budget"],
    "summary": "Ridership rose on weekday mornings, so two crossings move earlier and one is added at dusk.",
}
KINDS = {str: {"type": "string"}, int: {"type": "integer"}, bool: {"type": "boolean"}}
SCHEMA = {
    "type": "object",
    "properties": {k: KINDS.get(type(v), {"type": "array", "items": KINDS[str]}) for k, v in RECORD.items()},
    "required": list(RECORD),
}


def peer_processor(start, helpers, rows, size):
    """The least that a processor on llguidance's helpers must do. It follows no beams and checks nothing."""
    matchers = [start.deep_copy() for _ in range(rows)]
    bitmask = helpers.allocate_token_bitmask(rows, size)

    def process(input_ids, scores):
        if input_ids.shape[-1] > len(PROMPT):
            for matcher, token in zip(matchers, input_ids[..., -1:].reshape(-1).tolist(), strict=True):
                matcher.consume_token(token)
        for index, matcher in enumerate(matchers):
            helpers.fill_next_token_bitmask(matcher, bitmask, index)
        masked = scores.clone() if helpers is llguidance.torch else scores  # transformers keeps its scores.
        helpers.apply_token_bitmask_inplace(masked, bitmask)
        return masked

    return process


def llama_steps(logits, tokens, lead):
    """llama-cpp-python passes a field of an array of 12-byte records, which it fills for each token."""
    scores = np.zeros((len(logits), 3), np.float32)[:, 1]
    ids = np.array(PROMPT + tokens, np.intc)
    for length in range(len(PROMPT), len(ids)):
        scores[:] = logits
        scores[ids[length]] += lead
        yield ids[:length], scores


def transformers_steps(logits, outputs, lead):
    scores, ids = np.tile(logits, (len(outputs), 1)), np.array([PROMPT + output for output in outputs])
    for length in range(len(PROMPT), ids.shape[1]):
        coming = range(len(ids)), ids[:, length]
        scores[coming] += lead
        yield torch.from_numpy(ids[:, :length].copy()), torch.from_numpy(scores)
        scores[coming] -= lead


def serve(make_processor, steps):
    for _ in range(REQUESTS):
        process = make_processor()
        for input_ids, scores in steps():
            process(input_ids, scores)


def compare(name, vocab, lead):
    def spell(record):
        return [*vocab.encode(json.dumps(record)), min(vocab.eos_ids)]

    constraint = bytegate.json_schema(SCHEMA)
    start = LLMatcher(vocab.to_llguidance(), constraint.grammar)
    tokens = spell(RECORD)
    logits = np.random.default_rng(0).normal(size=len(vocab)).astype(np.float32)
    llm = SimpleNamespace(draft_model=None, _sampler=None)
    model = SimpleNamespace(generation_config=SimpleNamespace(eos_token_id=tokens[-1], pad_token_id=None))

    cases = [
        (
            "llama-cpp-python",
            1,
            llguidance.numpy,
            LlamaProcessor,
            llm,
            partial(llama_steps, logits, tokens, lead),
        )
    ]
    for rows in (1, 8):
        # Longer titles put the rows of a batch out of step with each other.
        records = [RECORD | {"title": RECORD["title"] + " again" * row} for row in range(rows)]
        steps = partial(
            transformers_steps, logits, [spell(record)[: len(tokens)] for record in records], lead
        )
        cases.append(("transformers", rows, llguidance.torch, TransformersProcessor, model, steps))

    for host, rows, helpers, kind, owner, steps in cases:
        ours = partial(kind, owner, vocab, constraint)
        theirs = partial(peer_processor, start, helpers, rows, len(vocab))
        for mine, peers in zip(finite(ours(), steps()), finite(theirs(), steps()), strict=True):
            assert mine == peers, "The two processors must leave the same tokens."
        contenders = {"ours": ours, "theirs": theirs, "nothing": lambda: lambda input_ids, scores: scores}
        runs = {key: partial(serve, make, steps) for key, make in contenders.items()}
        race(runs, rounds=8)  # Warms both lexers, and lets our table gain its slices.
        seconds = race(runs, rounds=7)
        idle = min(seconds["nothing"])
        mine, peers = ([(s - idle) / REQUESTS / len(tokens) for s in seconds[k]] for k in ("ours", "theirs"))
        yield (
            host,
            name,
            rows,
            "next token" if lead else "any word",
            spread(peers),
            spread(mine),
            ratio(peers, mine),
        )


def finite(process, steps):
    """The short tokens left at each step. For llama-cpp-python we also ban those it cannot print."""
    return [np.isfinite(np.asarray(process(*step)))[..., :1000].tobytes() for step in steps]


def main():
    torch.set_num_threads(1)
    logits, bitmask = torch.zeros(1, 49_152), llguidance.torch.allocate_token_bitmask(1, 49_152)
    first = race({"call": lambda: llguidance.torch.apply_token_bitmask_inplace(logits, bitmask)}, rounds=1)
    llama_3 = files("llama_models") / "llama3/tokenizer.model"
    vocabs = {
        "SmolLM2, 49k": bytegate.Vocabulary.load(cached_gguf()),
        "Llama 3, 128k": bytegate.Vocabulary.load(llama_3, size=128_256, eos=128_009),
    }
    rows = (row for name, vocab in vocabs.items() for lead in (10, 0) for row in compare(name, vocab, lead))
    header = ["Host", "Vocabulary", "Rows", "Favourite", "llguidance's helpers", "bytegate", "Ratio"]
    print_table("A logits processor's time for each token", header, rows)
    print(f"\nNot counted: llguidance's torch helper took {first['call'][0]:.1f} s at its first call.")


if __name__ == "__main__":
    main()
