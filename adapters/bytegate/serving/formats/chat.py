"""This is OpenAI's Chat Completions API, `/v1/chat/completions`."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from bytegate.decoding.prompt_logprobs import Logprob
from bytegate.decoding.streams import Polls
from bytegate.serving.errors import Json
from bytegate.serving.handler import Choice, Handler, Service, Update, check_messages, logprob_entries


class ChoicesHandler(Handler):
    """What both of OpenAI's completion APIs share: a reply, and each chunk of one, is a list of `choices`."""

    has_n = True
    end_of_stream = b"data: [DONE]\n\n"
    chunk_object: str

    def __init__(self, service: Service, body: Json, prompts: list[Any], raw: bool = False) -> None:
        super().__init__(service, body, prompts, raw)
        self._head = {"id": self.id, "created": int(time.time()), "model": self.model_name}

    def chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self.parameters.include_usage else {}
        return {**self._head, "object": self.chunk_object, "choices": list(choices), **usage}

    def with_usage(self, *choices: Json) -> Json:
        counts = self.token_counts()
        usage = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
        }
        return self.chunk(*choices) | {"usage": usage}

    def last_events(self) -> list[Json]:
        return [self.with_usage()] if self.parameters.include_usage else []


class ChatHandler(ChoicesHandler):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body | {"messages": None}, [check_messages(body.get("messages"))])
        self._is_old_form = body.get("functions") is not None

    def events(self, choice: Choice) -> Polls[Json]:
        yield self.chunk(self._choice(choice, "delta", {"role": "assistant", "content": ""}))
        yield from self.run(choice, partial(self._chunks, choice))
        yield self.chunk(self._choice(choice, "delta", {}) | self._ending(choice))

    def whole(self) -> Json:
        choices = []
        for choice in self.choices:
            message = choice.result.message
            if not self.parameters.include_reasoning:
                message.pop("reasoning_content", None)
            logprobs = choice.logprobs if self.has_logprobs else None
            choices.append(self._choice(choice, "message", message, logprobs) | self._ending(choice))
        return self.with_usage(*choices) | {"object": "chat.completion"}

    def _chunks(self, choice: Choice, update: Update) -> Iterator[Json]:
        for delta in deltas(update) if self.parameters.stream else ():
            has_logprobs = self.has_logprobs and "content" in delta
            yield self.chunk(self._choice(choice, "delta", delta, update.logprobs if has_logprobs else None))

    def _choice(self, choice: Choice, key: str, said: Json, odds: Sequence[Logprob] | None = None) -> Json:
        if self._is_old_form and "tool_calls" in said:
            said["function_call"] = said.pop("tool_calls")[0]["function"]
        logprobs = None
        if odds is not None:
            logprobs = {"content": logprob_entries(self.model.vocab, odds), "refusal": None}
        return {"index": choice.index, key: said, "logprobs": logprobs, "finish_reason": None}

    def _ending(self, choice: Choice) -> Json:
        reason = "stop"
        if choice.is_cut:
            reason = "length"
        elif choice.result.tool_calls:
            reason = "function_call" if self._is_old_form else "tool_calls"
        return {"finish_reason": reason, **self.explanation(choice)}


ENDPOINTS = {"POST /chat/completions": ChatHandler}


def deltas(update: Update) -> Iterator[Json]:
    if update.reasoning:
        yield {"reasoning_content": update.reasoning}
    if update.text or update.logprobs:
        yield {"content": update.text}
    for call in update.tool_calls:
        if call.name is not None:
            function = {"name": call.name, "arguments": ""}
            opening = {"index": call.index, "id": call.id, "type": "function", "function": function}
            yield {"tool_calls": [opening]}
        if call.arguments:
            yield {"tool_calls": [{"index": call.index, "function": {"arguments": call.arguments}}]}
