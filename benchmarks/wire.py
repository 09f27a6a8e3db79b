"""The time that `attach`, the OpenAI clients and the server add to `model.generate`, on one `Llama`.

The model's own time is the same for all and would drown the differences, so it is taken out of
the CPU time of each request. The server runs in a thread, so its time includes its client's.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import httpx2
import llama_cpp
import openai
import uvicorn

import bytegate
from bytegate.serving.listening import listen
from convert_model import cached_gguf
from timing import print_table, race, spread

ROUNDS = 3
SIZES = {"2 messages, 2 fields": 1, "20 messages, 20 fields": 10}


def served(model: bytegate.Model) -> openai.OpenAI:
    """A client of a server on loopback, which runs until this process ends."""
    door = listen("127.0.0.1", 0)
    server = uvicorn.Server(uvicorn.Config(bytegate.asgi_app(model), log_level="warning"))
    threading.Thread(target=server.run, args=[[door]], daemon=True).start()
    url = f"http://127.0.0.1:{door.getsockname()[1]}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", http_client=httpx2.Client(trust_env=False))


def contenders(llm: Any, scale: int, runner: asyncio.Runner) -> dict[str, Callable[[], object]]:
    turn = [
        {"role": "assistant", "content": "What is the order?"},
        {"role": "user", "content": "Two teas and a soup, to take away."},
    ]
    fields = {f"item{n}": {"enum": ["tea", "soup", "bread"]} for n in range(2 * scale)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    messages = turn * scale
    response_format = {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}
    request = {"model": "local", "messages": messages, "response_format": response_format, "temperature": 0}

    model = bytegate.load(llm)
    create = bytegate.openai_client(model).chat.completions.create
    async_create = bytegate.async_openai_client(model).chat.completions.create
    server_create = served(model).chat.completions.create

    async def async_stream() -> list[Any]:
        return [chunk async for chunk in await async_create(**request, stream=True)]

    return {
        "model.generate": lambda: model.generate(messages, schema),
        "attach": lambda: llm.create_chat_completion(**request),
        "attach, streamed": lambda: list(llm.create_chat_completion(**request, stream=True)),
        "client": lambda: create(**request),
        "client, streamed": lambda: list(create(**request, stream=True)),
        "async client": lambda: runner.run(async_create(**request)),
        "async client, streamed": lambda: runner.run(async_stream()),
        "server": lambda: server_create(**request),
        "server, streamed": lambda: list(server_create(**request, stream=True)),
    }


def measure(runs: dict[str, Callable[[], object]]) -> tuple[list[float], dict[str, list[float]]]:
    """The times of a whole `model.generate`, and each run's CPU times outside the model."""
    decode, passes = llama_cpp.llama_decode, []
    outside: dict[str, list[float]] = {name: [] for name in runs}

    def timed_decode(*args: Any) -> int:
        start = time.process_time()
        status = decode(*args)
        passes.append(time.process_time() - start)
        return status

    def timed(name: str) -> None:
        passes.clear()
        start = time.process_time()
        runs[name]()
        outside[name].append(time.process_time() - start - sum(passes))

    runs["model.generate"]()  # It compiles the schema and caches the prompt, for all.
    with patch.object(llama_cpp, "llama_decode", timed_decode):
        return race({name: partial(timed, name) for name in runs}, ROUNDS)["model.generate"], outside


def main() -> None:
    llm = llama_cpp.Llama(str(cached_gguf()), n_ctx=2048, n_threads=1, n_threads_batch=1, verbose=False)
    bytegate.attach(llm)
    with asyncio.Runner() as runner:
        for run in contenders(llm, 1, runner).values():
            run()  # The SDK imports and builds much on first use.
        for size, scale in SIZES.items():
            whole, outside = measure(contenders(llm, scale, runner))
            added = {
                name: median(seconds) - median(outside["model.generate"]) for name, seconds in outside.items()
            }
            print_table(
                f"{size}: a whole request takes {spread(whole)}",
                ["Interface", "Outside the model", "Added", "Share of the request"],
                (
                    [
                        name,
                        spread(seconds),
                        f"{added[name] * 1e3:+.2f} ms",
                        f"{added[name] / median(whole):+.2%}",
                    ]
                    for name, seconds in outside.items()
                ),
            )


if __name__ == "__main__":
    main()
