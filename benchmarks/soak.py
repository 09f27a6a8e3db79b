"""`bytegate serve` on loopback, with hostile requests among ordinary ones.

    python benchmarks/soak.py [SECONDS]

It fails if an ordinary request is answered wrongly, `/health` fails, memory still grows in the last
third, or SIGTERM does not end the server cleanly.
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count, cycle, pairwise
from statistics import median

import httpx2
import psutil

from convert_model import cached_gguf
from serving import bytegate_server, chat
from timing import print_table
from workloads import NAMES, TEXT, WHOLE, record

ORDINARY_CLIENTS = 4
PATIENCE = 4  # Seconds. Then a hostile client leaves, and the server must drop its work.
SAMPLES = 12
GROWTH = 1.1  # Of the last third's memory over the middle third's, which counts as level.
MOST_MEGABYTES = 4000  # The soak stops there, before the machine suffers.


def ordinary(number):
    """A path, a body and the right answer. Each has its own number, so that another's answer would show."""
    dice = random.Random(number)
    person = {"name": dice.choice(NAMES), "ticket": dice.randrange(10_000, 100_000)}
    text, schema = f"{person['name']} has ticket {person['ticket']}.", record(name=TEXT, ticket=WHOLE)
    form, messages = {"type": "json_schema", "schema": schema}, [{"role": "user", "content": text}]
    example = 'Text: Bo Li has ticket 42.\nJSON: {"name": "Bo Li", "ticket": 42}'
    path, body = [
        chat(text, schema),
        ("/v1/responses", {"input": text, "text": {"format": form}}),
        ("/v1/messages", {"messages": messages, "max_tokens": 200, "output_config": {"format": form}}),
        ("/v1/completions", {"prompt": f"{example}\n\nText: {text}\nJSON:", "json_schema": schema}),
    ][number % 4]
    return path, body | {"stream": dice.random() < 0.5}, person


def text_of(answer):
    """In any of the APIs, whole or streamed."""
    lines = [line.removeprefix("data: ") for line in answer.text.splitlines()]
    texts = []
    for event in (json.loads(line) for line in lines if line.startswith("{")):
        match event:
            case (
                {"choices": [{"text": text} | {"message": {"content": text}} | {"delta": {"content": text}}]}
                | {"output": [{"content": [{"text": text}]}]}
                | {"content": [{"text": text}]}
                | {"delta": {"text": text} | str(text)}
            ):
                texts.append(text)
    return "".join(texts)


async def is_answered_rightly(client, number):
    path, body, person = ordinary(number)
    answer = await client.post(path, json=body)
    with suppress(ValueError):
        if answer.status_code == 200 and json.loads(text_of(answer)) == person:
            return True
    print(f"Wrong: {body} got {answer.status_code} {answer.text[:500]}")
    return False


def posting(body, path="/v1/chat/completions", times=1):
    """A hostile client. It gives the last status that it got, or "left"."""
    if isinstance(body, dict):
        messages = {"messages": [{"role": "user", "content": "Go."}]} if "chat" in path else {}
        body = json.dumps(messages | body).encode()

    async def post(client):
        try:
            async with asyncio.timeout(PATIENCE):
                for _ in range(times):
                    answer = await client.post(path, content=body)
                return answer.status_code
        except TimeoutError:
            return "left"

    return post


async def stalled_uploads(client):
    head = b"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{"
    writers = [(await asyncio.open_connection("127.0.0.1", client.base_url.port))[1] for _ in range(256)]
    for writer in writers:
        writer.write(head)
    await asyncio.sleep(PATIENCE)
    for writer in writers:
        writer.close()
    return "left"


def hostile():
    def custom_tool(grammar):
        form = {"type": "grammar", "syntax": "lark", "definition": grammar}
        tool = {"type": "custom", "name": "f", "format": form}
        body = {"input": "Go.", "tools": [tool], "tool_choice": "required", "max_output_tokens": 50}
        return posting(body, "/v1/responses")

    ones = {"type": "array", "items": {"const": 1}, "minItems": 2_000_000_000}
    doubling = {
        f"r{n}": record(a={"$ref": f"#/$defs/r{n + 1}"}, b={"$ref": f"#/$defs/r{n + 1}"}) for n in range(40)
    }
    doubling = {"$defs": doubling | {"r40": {"const": 1}}, "$ref": "#/$defs/r0"}
    endless = {"regex": "[a-z ]{4000}", "allow_repeats": True}
    words = " ".join(f"w{n}" for n in range(900_000))  # 7 MB.
    turns = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    return {
        "An endless Lark grammar": custom_tool('start: A r\nA: /a+/ & /[a-z]+/\nr: "a" r "b" | "a"'),
        "Lazy regexes before JSON": custom_tool('start: /(?U)a+/ /(?U)a+/ %json {"type": "integer"}'),
        "2,000,000,000 forced items": posting(
            {"json_schema": record(a={"type": "boolean"}, b=ones), "max_tokens": 20}
        ),
        "40 doubling definitions": posting({"json_schema": doubling, "max_tokens": 20}),
        "n=128": posting(endless | {"n": 128, "temperature": 1}),
        "600,000 stop strings": posting({"stop": [f"s{n}" for n in range(600_000)]}),
        "A bias for every token": posting(endless | {"logit_bias": dict.fromkeys(range(49_152), 0.5)}),
        "200,000 turns to truncate": posting({"messages": turns * 100_000, "truncation": "auto"}),
        "A prompt of 7 MB": posting({"messages": [{"role": "user", "content": words}]}),
        "A quote source of 7 MB": posting(
            {"json_schema": {"type": "string", "format": "quote"}, "source": words}
        ),
        "256 stalled uploads": stalled_uploads,
        "Forced outputs, without pause": posting({"regex": "yes"}, times=8000),
        "A long prompt": posting({"messages": [{"role": "user", "content": words[:6000]}], "max_tokens": 1}),
        "A long prompt's logprobs": posting(
            {"prompt": words[:6000], "echo": True, "logprobs": 20}, "/v1/completions"
        ),
        "An endless stream": posting(endless | {"stream": True}),
        "No JSON": posting(b'{"messages": [\xff'),
    }


def connect(url):
    return httpx2.AsyncClient(base_url=url, timeout=120, trust_env=False)


async def soak(url, server, seconds):
    end, numbers, kinds = time.monotonic() + seconds, count(), cycle(hostile().items())
    outcomes, times, megabytes = defaultdict(Counter), defaultdict(list), []
    process, work = psutil.Process(server.pid), []

    async def repeat(next_job):
        async with connect(url) as client:
            while time.monotonic() < end:
                (kind, job), start = next_job(), time.monotonic()
                outcomes[kind][await job(client)] += 1
                times[kind].append(time.monotonic() - start)

    async def ask(client):
        return "right" if await is_answered_rightly(client, next(numbers)) else "wrong"

    async def watch():
        async with connect(url) as client:
            for _ in range(SAMPLES):
                await asyncio.sleep(seconds / SAMPLES)
                start = time.monotonic()
                outcomes["/health"][(await client.get("/health")).status_code] += 1
                times["/health"].append(time.monotonic() - start)
                megabytes.append(process.memory_info().rss // 2**20)
                work.append((sum(process.cpu_times()[:2]), len(times["Ordinary"])))
                assert megabytes[-1] < MOST_MEGABYTES, megabytes

    clients = [repeat(lambda: ("Ordinary", ask)) for _ in range(ORDINARY_CLIENTS)]
    await asyncio.gather(watch(), repeat(kinds.__next__), *clients)
    print_table(
        f"{seconds} s of {ORDINARY_CLIENTS} ordinary clients and a hostile one, SmolLM2-135M",
        ["Request", "Outcomes", "Median time", "Longest"],
        (
            [
                kind,
                ", ".join(f"{n} x {what}" for what, n in outcomes[kind].items()),
                f"{median(each):.2f} s",
                f"{max(each):.2f} s",
            ]
            for kind, each in times.items()
        ),
    )
    print(f"\nResident MB, every {seconds / SAMPLES:g} s: {megabytes}")
    costs = [round((new[0] - old[0]) / max(new[1] - old[1], 1), 2) for old, new in pairwise(work)]
    print(f"The server's CPU seconds for each ordinary answer, between those samples: {costs}")
    assert outcomes["Ordinary"].keys() == {"right"} and outcomes["/health"].keys() == {200}
    third = SAMPLES // 3
    assert median(megabytes[-third:]) <= GROWTH * max(megabytes[third:-third]), "Memory has not levelled off."


if __name__ == "__main__":
    [seconds] = sys.argv[1:] or ["600"]
    with bytegate_server(cached_gguf(), threads=1) as (url, server):
        asyncio.run(soak(url, server, int(seconds)))
    print(f"Exit status on SIGTERM: {server.returncode}")
    sys.exit(server.returncode)
