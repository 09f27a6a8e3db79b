"""One Responses request in flight: its generation's chunks, as OpenAI's events. The last has the response."""

import json
import secrets
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from bytegate.chat import CallDelta, ToolCall
from bytegate.decoding.streams import Polls, Stream, Wait
from bytegate.model import Model
from bytegate.results import Chunk, Result
from bytegate.serving.formats.chat import Json, checked, name_of
from bytegate.serving.formats.responses.custom_tools import read_custom
from bytegate.serving.formats.responses.request import as_chat_body
from bytegate.serving.logprobs import Logprobs
from bytegate.serving.parameters import read_parameters

# For each type of item: how its id begins, what its events are named after, and the key of its text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_ECHOED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "metadata", "reasoning"]),
    "parallel_tool_calls": True,
    "temperature": 0,
    "top_p": 1,
    "tool_choice": "auto",
    "tools": [],
    "text": {"format": {"type": "text"}},
}
_AGAIN: Json = {"tools": (), "tool_choice": None, "thinking": False, "describe": False}
_AGAIN |= {"examples": None, "continue_final_message": False}


class Response(Stream[Json]):
    """Making one checks the request and compiles its constraint."""

    def __init__(self, model: Model, body: Mapping[str, Any]) -> None:
        asked = as_chat_body(body)
        self._custom = {}
        for index, tool in enumerate(asked["tools"] or ()):
            if custom := read_custom(tool):
                asked["tools"][index] = custom.as_function
                self._custom[str(custom.name)] = custom
                model.vocab.matcher(custom.constraint)  # It may name a token that this model lacks.
        self._model, self._parameters = model, (parameters := read_parameters(asked, len(model.vocab)))
        self._generation = model.start(parameters.prompt, parameters.output, **parameters.options)
        self._logprobs = Logprobs(model.vocab, self._generation.reader()) if parameters.logprobs else None
        self._output = _Output()
        self._response = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.get("model") or name_of(model),
            **{name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()},
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
        }

    def polls(self) -> Polls[Json]:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}
        with closing(self._generation.polls(whole=not self._parameters.stream)) as polls:
            for event in polls:
                if isinstance(event, Wait):
                    yield event
                    continue
                yield from self._events(checked(event))
                results = [event.result] if event.result else []
        for call in results[0].tool_calls if self._custom else ():
            results += yield from self._whole_call(call)
        is_cut = any(result.finish_reason == "length" for result in results)
        status = "incomplete" if is_cut else "completed"
        output, whole_calls = self._output, [call.id for call in results[0].tool_calls]
        yield from () if output.kind or is_cut else output.open("message")
        if output.call_id is None or output.call_id in whole_calls:  # Nobody may run one that was cut off.
            yield from output.close("completed" if output.call_id else status)
        ending: Json = {"status": status, "output": output.done, "usage": self._usage(results)}
        ending["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        yield {"type": f"response.{status}", "response": self._response | ending}

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        self._generation.cancel()

    def _events(self, chunk: Chunk[Any]) -> Iterator[Json]:
        output, logprobs = self._output, self._logprobs.of(chunk) if self._logprobs else []
        for kind, text in (("reasoning", chunk.reasoning), ("message", chunk.text)):
            if text:
                yield from output.open(kind) if output.kind != kind else ()
                yield output.add(text, logprobs)
        # A custom tool's input may have to be written again, and calls keep their order.
        for call in () if self._custom else chunk.tool_calls:
            yield from self._call("function_call", call)

    def _call(self, kind: str, call: CallDelta) -> Iterator[Json]:
        if call.name is not None:
            yield from self._output.open(kind, call_id=call.id, name=call.name)
        if call.arguments:
            yield self._output.add(call.arguments, [])

    def _whole_call(self, call: ToolCall) -> Generator[Json | Wait, None, list[Result[Any]]]:
        """Gives the result of writing its input again, if that was needed."""
        tool, again = self._custom.get(call.name), []
        if tool is None:
            yield from self._call("function_call", CallDelta(0, call.id, call.name, call.json))
            return []
        text = json.loads(call.json)["input"]
        if not tool.accepts(text):
            options: Json = self._parameters.options | _AGAIN
            messages = [*self._parameters.prompt, *tool.correction(text)]
            self._generation = self._model.start(messages, tool.constraint, **options)
            with closing(self._generation.polls(whole=True)) as polls:
                for event in polls:
                    if isinstance(event, Wait):
                        yield event
                    elif result := checked(event).result:
                        again, text = [result], result.text
        if all(result.complete for result in again):
            yield from self._call("custom_tool_call", CallDelta(0, call.id, call.name, text))
        return again

    def _usage(self, results: list[Result[Any]]) -> Json:
        usages = [result.usage for result in results]
        thought = min(len(self._model.vocab.encode(results[0].reasoning)), usages[0].completion_tokens)
        cached = sum(usage.cached_tokens for usage in usages)
        return {
            "input_tokens": sum(usage.prompt_tokens for usage in usages),
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": sum(usage.completion_tokens for usage in usages),
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": sum(usage.total_tokens for usage in usages),
        }


class _Output:
    """A response's items. One is open at a time, and each change to it is an event."""

    def __init__(self) -> None:
        self.done: list[Json] = []
        self.kind = ""  # Of the open item.
        self.call_id: str | None = None

    def open(self, kind: str, **call: Any) -> Iterator[Json]:
        yield from self.close("completed")
        prefix, _, key = _ITEMS[kind]
        self.kind, self.call_id = kind, call.get("call_id")
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._item: Json = {"id": f"{prefix}_{secrets.token_hex(12)}", "type": kind, "status": "in_progress"}
        self._place = {"item_id": self._item["id"], "output_index": len(self.done)}
        if call:
            self._item |= call | {key: ""}
        else:
            more: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._item |= more | {"content": []}
            self._place["content_index"] = 0
        yield {"type": "response.output_item.added", "output_index": len(self.done), "item": self._item}
        if not call:
            yield self._event("content_part.added", part=self._part(""))

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self._texts.append(text)
        self._logprobs += logprobs
        return self._event(f"{_ITEMS[self.kind][1]}.delta", delta=text, **self._odds(logprobs))

    def close(self, status: str) -> Iterator[Json]:
        if not self.kind:
            return
        (_, name, key), text = _ITEMS[self.kind], "".join(self._texts)
        yield self._event(f"{name}.done", **{key: text}, **self._odds(self._logprobs))
        if "content" in self._item:
            yield self._event("content_part.done", part=self._part(text))
        item = self._item | ({"content": [self._part(text)]} if "content" in self._item else {key: text})
        self.done.append(item | {"status": status})
        self.kind = ""
        yield {"type": "response.output_item.done", "output_index": len(self.done) - 1, "item": self.done[-1]}

    def _part(self, text: str) -> Json:
        more = {"annotations": [], "logprobs": [*self._logprobs]} if self.kind == "message" else {}
        return {"type": _ITEMS[self.kind][1], "text": text, **more}

    def _odds(self, logprobs: list[Json]) -> Json:
        return {"logprobs": logprobs} if self.kind == "message" else {}

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", **self._place, **fields}
