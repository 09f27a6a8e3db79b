"""`bytegate serve` on loopback: under clients that misbehave, and beside llama.cpp's server."""

import asyncio
import json
import random
import subprocess
import sys
from collections import Counter
from statistics import median

import httpx2

from convert_model import cached_gguf
from llama_server import listening, llama_server
from timing import print_table, race, ratio, spread
from workloads import NAMES, TEXT, WHOLE, record, small_tasks

CLIENTS, REQUESTS, SLOTS, THREADS = 64, 1000, 16, 2
ROUNDS, ROUND_SIZE = 3, 64
MALFORMED = [b'{"messages": [', b"\xff", b"[]", b'{"messages": [{"role": "pilot"}], "input": [7]}']


def bytegate_server(path):
    return listening(
        [sys.executable, "-m", "bytegate", "serve", path, "--parallel", SLOTS, "--n-threads", THREADS]
    )


def chat(text, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    body = {"messages": [{"role": "user", "content": text}], "response_format": response_format}
    return "/v1/chat/completions", body | {"temperature": 0, "max_tokens": 200}


def response(text, schema):
    return "/v1/responses", {"input": text, "text": {"format": {"type": "json_schema", "schema": schema}}}


def text_of(answer):
    """Of either API, whole or streamed."""
    if not answer.text.startswith("{"):
        events = [json.loads(line[5:]) for line in answer.text.splitlines() if line.startswith("data: {")]
        deltas = (
            each["choices"][0]["delta"].get("content") if "choices" in each else each.get("delta")
            for each in events
        )
        return "".join(filter(None, deltas))
    whole = answer.json()
    return (
        whole["choices"][0]["message"]["content"]
        if "choices" in whole
        else whole["output"][0]["content"][0]["text"]
    )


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


async def misbehave(client, number):
    """Each prompt has a number of its own, so that an answer to another one would show."""
    dice = random.Random(number)
    person = {"name": dice.choice(NAMES), "ticket": 10_000 + number}
    text, api = f"{person['name']} has ticket {person['ticket']}.", dice.choice([chat, response])
    path, body = api(text, record(name=TEXT, ticket=WHOLE))
    if number % 20 == 1:
        return "Malformed", (await client.post(path, content=dice.choice(MALFORMED))).status_code == 400
    if number % 5:
        answer = await client.post(path, json=body | {"stream": dice.random() < 0.5})
        return "Whole", answer.status_code == 200 and json.loads(text_of(answer)) == person
    # If the server went on with these, they would hold up the rest for minutes.
    path, body = api(text, record(story={"type": "string", "minLength": 4000}))
    body |= {"allow_repeats": True, "max_tokens" if api is chat else "max_output_tokens": 4000}
    if dice.random() < 0.5:
        try:
            await client.post(path, json=body, timeout=dice.uniform(0.1, 5))
        except httpx2.TimeoutException:
            return "Dropped", True
        return "Dropped", False
    async with client.stream("POST", path, json=body | {"stream": True}) as answer:
        deltas = 0
        async for line in answer.aiter_lines():
            if (deltas := deltas + ('"delta"' in line)) == 5:
                return "Dropped", True
    return "Dropped", False


def under_load():
    megabytes = []

    def resident():
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)])) // 1024

    async def ask(client, number):
        if number and number % 200 == 0:
            megabytes.append(resident())
        return await misbehave(client, number)

    with bytegate_server(cached_gguf()) as (url, server):
        counts = Counter(from_clients(url, range(REQUESTS), ask))
        megabytes.append(resident())
    rows = (
        [kind, counts[kind, True] + counts[kind, False], counts[kind, True]]
        for kind in ("Whole", "Dropped", "Malformed")
    )
    print_table(
        f"{REQUESTS:,} requests from {CLIENTS} clients, SmolLM2-135M", ["Request", "Sent", "Right"], rows
    )
    print(f"\nResident MB after each 200 requests: {megabytes}. Exit status on SIGTERM: {server.returncode}.")


def throughput():
    """Both get the same prompts, so bytegate's sketch of the output is left out."""
    path, tokens = cached_gguf("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_0"), {}

    def rounds(name, url, **extra):
        seeds, tokens[name] = iter(range(ROUNDS + 1)), []

        async def ask(client, task):
            path, body = chat(f"Extract the person as JSON.\n\n{task[0]}", task[1])
            answer = (await client.post(path, json=body | extra)).raise_for_status()
            assert json.loads(text_of(answer)).keys() == task[1]["properties"].keys()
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
    under_load()
    throughput()
