"""`bytegate serve` on loopback, beside llama.cpp's server."""

import asyncio
import json
import sys
from statistics import median

import httpx2

from convert_model import cached_gguf
from llama_server import listening, llama_server
from timing import print_table, race, ratio, spread
from workloads import small_tasks

CLIENTS, SLOTS, THREADS = 64, 16, 2
ROUNDS, ROUND_SIZE = 3, 64


def bytegate_server(path, threads=THREADS):
    return listening(
        [sys.executable, "-m", "bytegate", "serve", path, "--parallel", SLOTS, "--n-threads", threads]
    )


def chat(text, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    body = {"messages": [{"role": "user", "content": text}], "response_format": response_format}
    return "/v1/chat/completions", body | {"temperature": 0, "max_tokens": 200}


def from_clients(url, jobs, ask):
    """What `ask(client, job)` gives for each job. Each client takes the next job once it is free."""
    jobs, outcomes = iter(jobs), []

    async def work():
        async with httpx2.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            for job in jobs:
                outcomes.append(await ask(client, job))

    async def run():
        await asyncio.gather(*(work() for _ in range(CLIENTS)))

    asyncio.run(run())
    return outcomes


def throughput():
    """Both get the same prompts, so bytegate's sketch of the output is left out."""
    path, tokens = cached_gguf("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_0"), {}

    def rounds(name, url, **extra):
        seeds, tokens[name] = iter(range(ROUNDS + 1)), []

        async def ask(client, task):
            path, body = chat(f"Extract the person as JSON.\n\n{task[0]}", task[1])
            answer = (await client.post(path, json=body | extra)).raise_for_status()
            assert (
                json.loads(answer.json()["choices"][0]["message"]["content"]).keys()
                == task[1]["properties"].keys()
            )
            tokens[name].append(answer.json()["usage"]["completion_tokens"])

        from_clients(url, small_tasks(SLOTS, next(seeds)), ask)
        return lambda: from_clients(url, small_tasks(ROUND_SIZE, next(seeds)), ask)

    with bytegate_server(path) as (ours, _), llama_server(path, slots=SLOTS, threads=THREADS) as theirs:
        runs = {
            "bytegate": rounds("bytegate", ours, describe=False),
            "llama-server": rounds("llama-server", theirs),
        }
        seconds = race(runs, ROUNDS)
    print_table(
        f"{ROUND_SIZE} records at once, SmolLM2-1.7B, {SLOTS} slots",
        ["Server", "Time", "Requests a second", "Tokens an answer", "Time against ours"],
        (
            [
                name,
                spread(each),
                f"{ROUND_SIZE / median(each):.2f}",
                median(tokens[name]),
                ratio(each, seconds["bytegate"]),
            ]
            for name, each in seconds.items()
        ),
    )


if __name__ == "__main__":
    throughput()
