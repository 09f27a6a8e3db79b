"""Anthropic's Messages, `/v1/messages`, and its `count_tokens`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bytegate.decoding.prompt_logprobs import Logprob
from bytegate.decoding.streams import Polls
from bytegate.requests.results import Chunk
from bytegate.serving.errors import NO_THREADS, SEND_ALL, Json, as_list, invalid
from bytegate.serving.handler import Choice, Handler, check_messages
from bytegate.serving.parameters import Service
from bytegate_grammars.errors import PromptTooLong

_SIGNATURE = "unsigned"  # Clients send a thinking block back only if it has one.
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# For each type of block: the type of its deltas, and their key.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesHandler(Handler):
    id_prefix = "msg_"

    def __init__(self, service: Service, body: Json) -> None:
        if body.get("thread"):
            raise invalid("thread", body["thread"], SEND_ALL, NO_THREADS)
        messages = _messages(body.get("system"), check_messages(body.get("messages")))
        rest = body | {"messages": None, "system": None} | _tool_choice(body.get("tool_choice"))
        rest["tools"] = [_tool(tool) for tool in as_list("tools", body.get("tools"))] or None
        last = messages[-1]
        if last.get("role") == "assistant" and last.get("content") and not last.get("tool_calls"):
            rest["continue_final_message"] = True
        # As at Anthropic. A client that did not ask for thinking takes the first block for the text.
        config = body.get("output_config")
        if isinstance(config, dict) and not (body.get("thinking") or service.defaults.get("thinking")):
            rest["output_config"] = config | {"effort": None}
        super().__init__(replace(service, defaults={"thinking": False, **service.defaults}), rest, [messages])
        self._blocks: list[tuple[Json, list[str]]] = []  # Each as it began, with the texts of its deltas.

    def events(self, choice: Choice) -> Polls[Json]:
        yield {"type": "message_start", "message": self._message()}
        yield from self.run(choice, self._block_events)
        if not (self._blocks or choice.is_cut):
            yield from self._start(type="text", text="")
        if self._blocks and not self._is_cut_call(self._blocks[-1][0]):
            yield from self._stop()
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield ending | self.explanation(choice)
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        content = []
        for block, texts in self._blocks:
            if block["type"] == "thinking":
                content.append(block | {"thinking": "".join(texts), "signature": _SIGNATURE})
            elif block["type"] == "text":
                content.append(block | {"text": "".join(texts)})
            elif not self._is_cut_call(block):
                content.append(block | {"input": json.loads("".join(texts))})
        return self._message() | {"content": content} | self._ending() | self.explanation(self.choices[0])

    def _block_events(self, chunk: Chunk[Any], _: list[Logprob]) -> Iterator[Json]:
        if chunk.reasoning:
            yield from self._start(type="thinking", thinking="", signature="")
            yield self._add(chunk.reasoning)
        if chunk.text:
            yield from self._start(type="text", text="")
            yield self._add(chunk.text)
        for call in chunk.tool_calls:
            if call.name is not None:
                yield from self._start(type="tool_use", id=call.id, name=call.name, input={})
            if call.arguments:
                yield self._add(call.arguments)

    def _start(self, **block: Any) -> Iterator[Json]:
        """Opens `block`, unless that is the open one."""
        if self._blocks and self._blocks[-1][0] == block:
            return
        if self._blocks:
            yield from self._stop()
        self._blocks.append((block, []))
        yield self._event("start", content_block=block)

    def _add(self, text: str) -> Json:
        block, texts = self._blocks[-1]
        texts.append(text)
        kind, key = _DELTAS[block["type"]]
        return self._event("delta", delta={"type": kind, key: text})

    def _stop(self) -> Iterator[Json]:
        if self._blocks[-1][0]["type"] == "thinking":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _is_cut_call(self, block: Json) -> bool:
        """Nobody may run such a call, so its block is never finished."""
        result = self.choices[0].result
        assert result
        return block["type"] == "tool_use" and all(call.id != block["id"] for call in result.tool_calls)

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self) -> Json:
        [choice] = self.choices
        assert choice.result
        reason = "end_turn"
        if choice.is_cut:
            reason = "max_tokens"
        elif choice.result.tool_calls:
            reason = "tool_use"
        elif choice.result.stop_string:
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": choice.result.stop_string}

    def _usage(self) -> Json:
        counts = self.token_counts()
        return {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion,
            "output_tokens_details": {"thinking_tokens": counts.reasoning},
        }


def count_tokens(service: Service, body: Json) -> Json:
    """Past twice the context, it may be an estimate."""
    try:
        return {"input_tokens": MessagesHandler(service, body).token_counts().prompt}
    except PromptTooLong as error:
        return {"input_tokens": error.prompt_tokens}


def _messages(system: Any, given: list[Json]) -> list[Json]:
    """In OpenAI's shape, where each tool's result is a message of its own."""
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for message in given:
        if not isinstance(message.get("content"), list):
            messages.append(dict(message))
            continue
        parts, reasoning, calls, results = [], [], [], []
        for block in message["content"]:
            match block:
                case {"type": "thinking", "thinking": text}:
                    reasoning.append(text)
                case {"type": "redacted_thinking"}:
                    pass  # Only Anthropic can read it.
                case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                    calls.append({"id": call_id, "name": name, "arguments": arguments})
                case {"type": "tool_result", "tool_use_id": call_id}:
                    results.append({"role": "tool", "tool_call_id": call_id, "content": _result(block)})
                case _:
                    parts.append(block)
        messages += results
        if parts or calls or not results:
            messages.append(message | {"content": parts, "reasoning_content": reasoning, "tool_calls": calls})
    return messages


def _result(block: Json) -> Any:
    content = block.get("content") or []
    if not block.get("is_error"):
        return content
    return ["Error:", *content] if isinstance(content, list) else f"Error: {content}"


def _tool(tool: Any) -> Any:
    match tool:
        case {"name": name, "input_schema": schema}:
            function = {"name": name, "description": tool.get("description"), "parameters": schema}
            return {"type": "function", "function": function}
    return tool


def _tool_choice(choice: Any) -> Json:
    """The same, as OpenAI's parameters."""
    read: Json
    match choice:
        case None:
            return {}
        case {"type": "tool", "name": name}:
            read = {"tool_choice": {"type": "function", "function": {"name": name}}}
        case {"type": str(kind)} if kind in _TOOL_CHOICES:
            read = {"tool_choice": _TOOL_CHOICES[kind]}
        case _:
            raise invalid("tool_choice", choice, "use the type auto, any or none, or tool with a name")
    return read | {"parallel_tool_calls": not choice.get("disable_parallel_tool_use")}
