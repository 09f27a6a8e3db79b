"""This is Anthropic's Messages API: `/v1/messages`, and its `count_tokens`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bytegate.decoding.prompt_logprobs import Logprob
from bytegate.decoding.streams import Polls
from bytegate.serving.errors import NO_THREADS, SEND_ALL, Json, as_list, invalid
from bytegate.serving.handler import Block, BlockHandler, Choice, Service, check_messages
from bytegate_grammars.errors import PromptTooLong

_SIGNATURE = "unsigned"  # Clients send a thinking block back only if it has one.
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesHandler(BlockHandler):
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
        super().__init__(replace(service, defaults={"thinking": False, **service.defaults}), rest, messages)
        self.has_logprobs = False  # This API has no place for them.

    def events(self, choice: Choice) -> Polls[Json]:
        yield {"type": "message_start", "message": self._message()}
        yield from self.run(choice, self.write)
        yield from self.finish()
        ending = {"type": "message_delta", "delta": _ending(choice), "usage": self._usage()}
        yield ending | self.explanation(choice)
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        [choice] = self.choices
        content = [_content(block) for block in self.blocks if block.is_closed]
        return self._message() | {"content": content} | _ending(choice) | self.explanation(choice)

    def opened(self, block: Block) -> Iterator[Json]:
        yield _event("start", block, content_block=_content(block))

    def grown(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> Json:
        delta_type, key = _DELTAS[block.kind]
        return _event("delta", block, delta={"type": delta_type, key: text})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _event("delta", block, delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield _event("stop", block)

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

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
    """Counts the tokens of a request's prompt. Past twice the context, that may be an estimate."""
    try:
        return {"input_tokens": MessagesHandler(service, body).token_counts().prompt}
    except PromptTooLong as error:
        return {"input_tokens": error.prompt_tokens}


ENDPOINTS = {"POST /messages": MessagesHandler, "POST /messages/count_tokens": count_tokens}


def _event(name: str, block: Block, **fields: Any) -> Json:
    return {"type": f"content_block_{name}", "index": block.index, **fields}


def _content(block: Block) -> Json:
    """A block that has just opened or is closed, in this API's shape."""
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.is_closed else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = json.loads(block.text or "{}")
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _ending(choice: Choice) -> Json:
    reason = "end_turn"
    if choice.is_cut:
        reason = "max_tokens"
    elif choice.result.tool_calls:
        reason = "tool_use"
    elif choice.result.stop_string:
        reason = "stop_sequence"
    return {"stop_reason": reason, "stop_sequence": choice.result.stop_string}


def _messages(system: Any, given: list[Json]) -> list[Json]:
    """The messages in OpenAI's shape, where each tool's result is a message of its own."""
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
            return {"name": name, "description": tool.get("description"), "parameters": schema}
    return tool


def _tool_choice(choice: Any) -> Json:
    """Anthropic's `tool_choice` as OpenAI's parameters."""
    match choice:
        case None:
            return {}
        case {"type": "tool", "name": name}:
            chosen: Any = {"name": name}
        case {"type": str(kind)} if kind in _TOOL_CHOICES:
            chosen = _TOOL_CHOICES[kind]
        case _:
            raise invalid("tool_choice", choice, "use the type auto, any or none, or tool with a name")
    return {"tool_choice": chosen, "parallel_tool_calls": not choice.get("disable_parallel_tool_use")}
