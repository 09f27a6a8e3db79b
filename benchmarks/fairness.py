"""How long a small request to `bytegate serve` takes beside one large request, against its time alone."""

import asyncio
import random
import sys
import time
from statistics import median

import httpx2

from convert_model import cached_gguf
from llama_server import listening
from serving import chat
from timing import print_table, spread
from workloads import TEXT, WHOLE, record, small_tasks

PAUSE = 0.3  # Seconds between small requests, on average.
SMALL = small_tasks(10_000)
AMBIGUOUS = 'root ::= s "!"\ns ::= s s | s s s | [a-z ]'


def large_requests():
    """Each is within the limits. It comes with the seconds after which its client leaves."""
    dice = random.Random(0)

    def words(count):
        return " ".join(dice.choices(["red", "fox", "runs", "over", "the", "old", "hill", "and"], k=count))

    def free(text, **options):
        body = {"messages": [{"role": "user", "content": text}], "allow_repeats": True}
        return "/v1/chat/completions", body | options

    def long(text, schema):
        path, body = chat(text, schema)
        return path, body | {"max_tokens": 4000, "allow_repeats": True}

    prompts = {"prompt": [words(200) for _ in range(128)], "max_tokens": 20}
    return {
        "128 choices": (*free("Tell a story.", n=128, temperature=1, max_tokens=100), 7),
        "128 prompts of 200 tokens": ("/v1/completions", prompts, 7),
        "An output of 4,000 characters": (*long("Tell a story.", record(a=TEXT | {"minLength": 4000})), 5),
        "20,000 options": (*long("Pick one.", {"enum": [f"{words(2)} {n}" for n in range(20_000)]}), 7),
        "2,000 properties": (*long("Count.", record(**{f"key{n}": WHOLE for n in range(2000)})), 7),
        "An ambiguous grammar": (*free("Tell a story.", grammar=AMBIGUOUS, max_tokens=1000), 10),
        "A prompt of 7,500 tokens": (*free(words(7500), max_tokens=1), 30),
    }


async def measure(url, path, body, patience):
    dice = random.Random(0)
    async with httpx2.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:

        async def small():
            (path, body), began = chat(*next(SMALL)), time.perf_counter()
            (await client.post(path, json=body)).raise_for_status()
            return time.perf_counter() - began

        await small()  # What the last large one left is over after this.
        alone, beside = [await small() for _ in range(3)], []
        large = asyncio.create_task(client.post(path, json=body))
        deadline = time.perf_counter() + patience
        while not beside or (not large.done() and time.perf_counter() < deadline):
            await asyncio.sleep(dice.uniform(0, 2 * PAUSE))
            beside.append(await small())
        if not large.cancel():
            large.result().raise_for_status()
    ratios = (f"{seconds / median(alone):.1f}x" for seconds in (median(beside), max(beside)))
    return spread(alone), len(beside), *ratios


if __name__ == "__main__":
    # One thread leaves a core to the client.
    with listening([sys.executable, "-m", "bytegate", "serve", cached_gguf(), "--n-threads", 1]) as (url, _):
        print_table(
            "A small record beside one large request, SmolLM2-135M",
            ["Large request", "The small one alone", "Times sent beside it", "Median", "Slowest"],
            ([name, *asyncio.run(measure(url, *large))] for name, large in large_requests().items()),
        )
