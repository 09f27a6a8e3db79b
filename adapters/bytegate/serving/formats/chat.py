"""One Chat Completions request in flight: its generations' chunks, in OpenAI's form."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

from bytegate.chat import Delta
from bytegate.decoding.streams import Polls, Stream, Wait
from bytegate.model import Model
from bytegate.results import Chunk, Result
from bytegate.serving.logprobs import Logprobs
from bytegate.serving.parameters import read_parameters

Json = dict[str, Any]


class Completion(Stream[Json]):
    """Making one checks the request and compiles its constraint. It streams chunks, or one reply."""

    def __init__(self, model: Model, body: Mapping[str, Any], raw_prompt: Any = None) -> None:
        self._parameters = parameters = read_parameters(body, len(model.vocab), raw_prompt)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.get("model") or name_of(model),
        }
        options, seed = parameters.options, parameters.options.get("seed")
        self._generations = []
        for index in range(parameters.n):
            options["seed"] = None if seed is None else seed + (index << 64)
            self._generations.append(model.start(parameters.prompt, parameters.output, **options))
        self._logprobs = [
            Logprobs(model.vocab, each.reader()) for each in self._generations if parameters.logprobs
        ]

    def polls(self) -> Polls[Json]:
        streams, results = self._parameters.stream, {}
        odds: list[list[Json] | None] = [[] if self._logprobs else None for _ in self._generations]
        head = {**self._head, "object": "chat.completion.chunk"}
        if self._parameters.include_usage:
            head["usage"] = None
        for index in range(len(self._generations) * streams):
            yield {**head, "choices": [_choice(index, "delta", {"role": "assistant"})]}
        for event in self._chunks():
            if isinstance(event, Wait):
                yield event
                continue
            index, chunk = event
            new = self._logprobs[index].of(chunk) if self._logprobs else None
            if new and not streams:
                odds[index] = [*(odds[index] or ()), *new]
            for delta in deltas(chunk) if streams else ():
                yield {
                    **head,
                    "choices": [_choice(index, "delta", delta, None, new if "content" in delta else None)],
                }
            if chunk.result:
                results[index] = chunk.result
                if streams:
                    yield {**head, "choices": [_choice(index, "delta", {}, chunk.result)]}
        ordered = [results[index] for index in sorted(results)]
        if not streams:
            choices = [
                _choice(index, "message", each.message, each, odds[index])
                for index, each in enumerate(ordered)
            ]
            yield {**self._head, "object": "chat.completion", "choices": choices, "usage": _usage(ordered)}
        elif self._parameters.include_usage:
            yield {**head, "choices": [], "usage": _usage(ordered)}

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        for generation in self._generations:
            generation.cancel()

    def _chunks(self) -> Polls[tuple[int, Chunk[Any]]]:
        """The choices take turns, so that they share the model's passes."""
        running = dict(enumerate(each.polls(whole=not self._parameters.stream) for each in self._generations))
        try:
            while events := {index: next(polls) for index, polls in running.items()}:
                chunks = {index: event for index, event in events.items() if not isinstance(event, Wait)}
                for index, chunk in chunks.items():
                    if checked(chunk).result:
                        del running[index]
                    yield index, chunk
                if not chunks:
                    yield next(event for event in events.values() if isinstance(event, Wait))
        finally:
            self.cancel()


def name_of(model: Model) -> str:
    """Without its folder, which is not the clients' business."""
    return os.path.basename(model.vocab.table.name)


def checked(chunk: Chunk[Any]) -> Chunk[Any]:
    """On the wire, running out of tokens is no error."""
    if chunk.result and chunk.result.error and chunk.result.finish_reason != "length":
        raise chunk.result.error
    return chunk


def deltas(said: Delta | Chunk[Any]) -> Iterator[Json]:
    if said.reasoning:
        yield {"reasoning_content": said.reasoning}
    if said.text:
        yield {"content": said.text}
    for call in said.tool_calls:
        if call.name is not None:
            function = {"name": call.name, "arguments": ""}
            yield {
                "tool_calls": [{"index": call.index, "id": call.id, "type": "function", "function": function}]
            }
        if call.arguments:
            yield {"tool_calls": [{"index": call.index, "function": {"arguments": call.arguments}}]}


def _choice(
    index: int, key: str, said: Json, result: Result[Any] | None = None, odds: list[Json] | None = None
) -> Json:
    is_cut = result and result.finish_reason == "length"
    reason = result and ("length" if is_cut else "tool_calls" if result.tool_calls else "stop")
    logprobs = None if odds is None else {"content": odds, "refusal": None}
    return {"index": index, key: said, "logprobs": logprobs, "finish_reason": reason}


def _usage(results: list[Result[Any]]) -> Json:
    first, written = results[0].usage, sum(result.usage.completion_tokens for result in results)
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": first.prompt_tokens + written,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }


def with_function_call(reply: Json) -> Json:
    """OpenAI's older form, for a request with `functions`."""
    for choice in reply["choices"]:
        said = choice.get("message") or choice["delta"]
        if "tool_calls" in said:
            said["function_call"] = said.pop("tool_calls")[0]["function"]
        if choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "function_call"
    return reply
