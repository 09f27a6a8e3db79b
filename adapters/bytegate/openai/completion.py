"""One Chat Completions request in flight, answered whole or as chunks of plain data."""

import secrets
import time
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple

from bytegate.chat import CallDelta, Delta, Reply
from bytegate.generation import Generation
from bytegate.model import Model
from bytegate.openai.parameters import ParameterError, read_parameters
from bytegate.openai.stops import Stops
from bytegate.results import Chunk

Json = dict[str, Any]


class Finish(NamedTuple):
    reply: Reply
    reason: str


class Completion:
    """Making one checks the request and compiles its constraint. `whole` or `chunks` then runs it."""

    def __init__(self, model: Model, body: Mapping[str, Any]) -> None:
        self._parameters = parameters = read_parameters(body, len(model.vocab))
        self._legacy = body.get("functions") is not None
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.get("model") or model.vocab.table.name,
        }
        prompt, options = self._prompt(body), parameters.options
        seed = options.get("seed")
        self._choices = []
        for index in range(parameters.n):
            options["seed"] = None if seed is None else seed + (index << 64)
            self._choices.append(_Choice(model.start(prompt, parameters.output, **options), parameters.stops))

    def whole(self, deadline: float = float("inf")) -> Json:
        """Raises `TimeoutError` once `time.monotonic()` has passed `deadline`."""
        for _ in self._deltas():
            if time.monotonic() > deadline:
                self.cancel()
                raise TimeoutError
        choices = [
            self._choice(index, "message", choice.finish.reply.message, choice.finish.reason)
            for index, choice in enumerate(self._choices)
            if choice.finish
        ]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    def chunks(self) -> Generator[Json, None, None]:
        head = {**self._head, "object": "chat.completion.chunk"}
        if self._parameters.include_usage:
            head["usage"] = None
        for index in range(len(self._choices)):
            yield {**head, "choices": [self._choice(index, "delta", {"role": "assistant"})]}
        for index, delta in self._deltas():
            for part in self._parts(delta):
                yield {**head, "choices": [self._choice(index, "delta", part)]}
            if finish := self._choices[index].finish:
                yield {**head, "choices": [self._choice(index, "delta", {}, finish.reason)]}
        if self._parameters.include_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        for choice in self._choices:
            choice.job.cancelled = True

    def _prompt(self, body: Mapping[str, Any]) -> Any:
        messages = body.get("messages")
        if not messages or not all(isinstance(m, Mapping) or hasattr(m, "model_dump") for m in messages):
            raise ParameterError("messages", "messages needs one or more objects with a role and content.")
        return messages

    def _deltas(self) -> Generator[tuple[int, Delta], None, None]:
        """The choices take turns, so that they share the model's passes."""
        try:
            while running := [pair for pair in enumerate(self._choices) if not pair[1].finish]:
                for index, choice in running:
                    yield index, choice.advance()
        finally:
            self.cancel()

    def _parts(self, delta: Delta) -> Iterable[Json]:
        if delta.reasoning:
            yield {"reasoning_content": delta.reasoning}
        if delta.text:
            yield {"content": delta.text}
        for call in delta.tool_calls:
            if call.name is not None:
                function = {"name": call.name, "arguments": ""}
                yield {
                    "tool_calls": [
                        {"index": call.index, "id": call.id, "type": "function", "function": function}
                    ]
                }
            if call.arguments:
                yield {"tool_calls": [self._more_arguments(call)]}

    def _more_arguments(self, call: CallDelta) -> Json:
        return {"index": call.index, "function": {"arguments": call.arguments}}

    def _choice(self, index: int, key: str, said: Json, reason: str | None = None) -> Json:
        if self._legacy:
            reason = "function_call" if reason == "tool_calls" else reason
            if "tool_calls" in said:
                said["function_call"] = said.pop("tool_calls")[0]["function"]
        return {"index": index, key: said, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> Json:
        first = self._choices[0].job
        prompt, written = len(first.prompt), sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": first.reused or 0},
        }


class _Choice:
    """One generation, ended early by a stop string in its free text."""

    def __init__(self, generation: Generation, stops: list[str]) -> None:
        self.job = generation.job
        self.tokens = 0
        self.finish: Finish | None = None
        self._chunks = iter(generation)
        self._stops = Stops(stops)
        self._said: list[Delta] = []

    def advance(self) -> Delta:
        chunk: Chunk[Any] = next(self._chunks)
        result = chunk.result
        self.tokens += len(chunk.steps)
        if result and result.error and result.finish_reason != "length":
            raise result.error
        text = self._stops.feed(chunk.text)
        if self._stops.hit:
            self._chunks.close()
            self._said.append(Delta(text, chunk.reasoning))
            reply = Reply("".join(d.text for d in self._said), "".join(d.reasoning for d in self._said))
            self.finish = Finish(reply, "stop")
            return self._said[-1]
        if result or chunk.tool_calls:  # Once a call has begun, no stop string may end the reply.
            text += self._stops.release()
        if result:
            cut = result.finish_reason == "length"
            self.finish = Finish(result, "length" if cut else "tool_calls" if result.tool_calls else "stop")
        self._said.append(Delta(text, chunk.reasoning, chunk.tool_calls))
        return self._said[-1]
