"""bytegate's own time for each token, through each interface, with a model that costs nothing."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import nullcontext
from statistics import median
from typing import Annotated

import numpy as np
from pydantic import Field

import bytegate
from convert_model import cached_gguf
from timing import print_table

LENGTHS = (100, 1_000, 10_000)


class Parrot:
    """A runtime whose best token is always the next of a given text."""

    n_ctx, n_batch, n_slots, can_trim, wants_even_passes = 10**6, 512, 16, True, False
    needs_checkpoints, packs, full_speed = False, True, 512

    def __init__(self, vocab, prompt_length, tokens):
        self.slots = [[] for _ in range(self.n_slots)]
        self.rows = np.random.default_rng(0).normal(size=(self.n_slots, 1, len(vocab))).astype(np.float32)
        self.wanted = [0] * prompt_length + tokens + [min(vocab.eos_ids)]
        self.best = [0] * self.n_slots

    def using(self):
        return nullcontext()

    def pass_costs(self):
        return None

    def held(self, slot):
        return self.slots[slot]

    def resumable(self, slot, length):
        return length

    def trim(self, slot, length):
        del self.slots[slot][length:]

    def copy(self, source, target, length):
        self.slots[target] = self.slots[source][:length]

    def forward(self, feeds):
        for slot, tokens, _ in feeds:
            self.slots[slot] += tokens
            self.rows[slot, 0, self.best[slot]] = 0
            self.best[slot] = self.wanted[len(self.slots[slot])]
            self.rows[slot, 0, self.best[slot]] = 30
        return [self.rows[feed.slot] for feed in feeds]


async def drain(stream):
    async for _ in stream:
        pass


PROMPT, WORDS, UNIQUE = "List words.", list[str], Annotated[set[str], Field(min_length=1)]
USES = {
    "generate": lambda model, n: model.generate(PROMPT, WORDS, describe=False),
    "generate, top-k and top-p": lambda model, n: model.generate(
        PROMPT, WORDS, describe=False, temperature=0.8, top_k=40, top_p=0.95
    ),
    "stream": lambda model, n: sum(1 for _ in model.stream(PROMPT, WORDS, describe=False)),
    "astream": lambda model, n: asyncio.run(drain(model.astream(PROMPT, WORDS, describe=False))),
    "chat, free text": lambda model, n: model.chat(PROMPT),
    "batch of 4": lambda model, n: [r.value for r in model.batch([PROMPT] * 4, WORDS, describe=False)],
    "deferred check": lambda model, n: model.generate(PROMPT, UNIQUE, describe=False),
    'on_limit="close"': lambda model, n: model.generate(
        PROMPT, WORDS, describe=False, max_tokens=n * 9 // 10, on_limit="close"
    ),
}


def microseconds(vocab, name, length):
    tokens = vocab.encode(json.dumps([f"word number {n:04}" for n in range(length // 9)]))
    prompt = bytegate.ChatFormat(vocab.chat_template, vocab).turn(PROMPT).prompt
    model, seconds = bytegate.Model(Parrot(vocab, len(prompt), tokens), vocab), []
    for _ in range(4):
        start = time.perf_counter()
        USES[name](model, len(tokens))
        seconds.append(time.perf_counter() - start)
    return f"{median(seconds[1:]) / len(tokens) / (4 if 'batch' in name else 1) * 1e6:.0f}"


def import_milliseconds(statement):
    source = (
        f"import numpy, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    )
    seconds = [float(subprocess.check_output([sys.executable, "-c", source])) for _ in range(7)]
    return f"{median(seconds) * 1e3:.1f}"


def main():
    vocab = bytegate.Vocabulary.load(cached_gguf())
    rows = ([name, *(microseconds(vocab, name, length) for length in LENGTHS)] for name in USES)
    print_table(
        "Microseconds for each token, at 49k", ["Interface", *(f"{n:,} tokens" for n in LENGTHS)], rows
    )
    statements = ["import bytegate", "from bytegate import Vocabulary", "from bytegate import load"]
    print_table(
        "Milliseconds to import, beyond numpy",
        ["Statement", "Time"],
        ([f"`{s}`", import_milliseconds(s)] for s in statements),
    )


if __name__ == "__main__":
    main()
