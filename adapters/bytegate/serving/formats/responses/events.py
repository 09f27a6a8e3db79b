"""OpenAI's Responses, `/v1/responses`. The last event has the whole response."""

import json
import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from bytegate.chat import CallDelta, ToolCall
from bytegate.decoding.prompt_logprobs import Logprob
from bytegate.decoding.streams import Polls, Wait
from bytegate.requests.results import Chunk
from bytegate.serving.errors import Json
from bytegate.serving.formats.responses.custom_tools import read_custom
from bytegate.serving.formats.responses.request import namespaces, read_request
from bytegate.serving.handler import Choice, Handler
from bytegate.serving.logprobs import as_entries
from bytegate.serving.parameters import Service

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
    "truncation": "disabled",
    "text": {"format": {"type": "text"}},
}
_AGAIN: Json = {"tools": (), "tool_choice": None, "thinking": False, "describe": False}
_AGAIN |= {"examples": None, "continue_final_message": False}


class ResponsesHandler(Handler):
    id_prefix = "resp_"

    def __init__(self, service: Service, body: Json) -> None:
        self._messages, rest = read_request(body)
        self._custom, self._in_namespace, functions = {}, namespaces(body.get("tools")), []
        for tool in rest["tools"] or ():
            if custom := read_custom(tool):
                self._custom[str(custom.name)] = custom
                service.model.vocab.matcher(custom.constraint)  # It may name a token that this model lacks.
            functions.append(custom.as_function if custom else tool)
        super().__init__(service, rest | {"tools": functions or None}, [self._messages])
        self._output, self._numbers = _Output(), count()
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            **{name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()},
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
        }

    def events(self, choice: Choice) -> Polls[Json]:
        for event in self._events(choice):
            yield event if isinstance(event, Wait) else self._numbered(event)

    def whole(self) -> Json:
        return self._response

    def failure_events(self, error: Json) -> list[Json]:
        """The SDK raises at the event that has an "error", so that one comes last."""
        failure = {"code": "server_error", "message": error["error"]["message"]}
        response = self._response | {"status": "failed", "output": self._output.done, "error": failure}
        events = [{"type": "response.failed", "response": response}, error["error"] | error]
        return [self._numbered(event) for event in events]

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}

    def _events(self, choice: Choice) -> Polls[Json]:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}
        yield from self.run(choice, self._item_events)
        assert choice.result
        output, calls = self._output, choice.result.tool_calls
        for call in calls if self._custom else ():
            yield from self._whole_call(call)
        is_cut = any(each.is_cut for each in self.choices)
        status = "incomplete" if is_cut else "completed"
        if not (output.kind or is_cut):
            yield from output.open("message")
        if output.call_id in (None, *(call.id for call in calls)):  # Nobody may run one that was cut off.
            yield from output.close("completed" if output.call_id else status)
        ending: Json = {"status": status, "output": output.done, "usage": self._usage()}
        ending["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        self._response = self._response | ending | self.explanation(choice)
        yield {"type": f"response.{status}", "response": self._response}

    def _item_events(self, chunk: Chunk[Any], logprobs: list[Logprob]) -> Iterator[Json]:
        output, entries = self._output, as_entries(self.model.vocab, logprobs)
        for kind, text, odds in (("reasoning", chunk.reasoning, []), ("message", chunk.text, entries)):
            if text or odds:
                yield from output.open(kind) if output.kind != kind else ()
                yield output.add(text, odds)
        # A custom tool's input may have to be written again, and calls keep their order.
        for call in () if self._custom else chunk.tool_calls:
            yield from self._call("function_call", call)

    def _call(self, kind: str, call: CallDelta) -> Iterator[Json]:
        if call.name is not None:
            named = self._in_namespace.get(call.name, {"name": call.name})
            yield from self._output.open(kind, call_id=call.id, **named)
        if call.arguments:
            yield self._output.add(call.arguments, [])

    def _whole_call(self, call: ToolCall) -> Polls[Json]:
        tool = self._custom.get(call.name)
        if tool is None:
            yield from self._call("function_call", CallDelta(0, call.id, call.name, call.json))
            return
        text = json.loads(call.json)["input"]
        if not tool.accepts(text):
            messages = [*self._messages, *tool.correction(text)]
            again = self.add_choice(messages, tool.constraint, self.options | _AGAIN)
            yield from self.run(again, lambda chunk, logprobs: ())
            if not again.result or again.is_cut:
                return
            text = again.result.text
        yield from self._call("custom_tool_call", CallDelta(0, call.id, call.name, text))

    def _usage(self) -> Json:
        counts = self.token_counts()
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.completion,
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
