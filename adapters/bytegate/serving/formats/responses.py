"""This is OpenAI's Responses API, `/v1/responses`. The last event of a stream has the whole response.

A custom tool's input is one text that may have to follow a grammar. No model's syntax has a place for that.
So the model calls a function of one string, and if the grammar refuses that string, writes it again as an
answer of its own, where nothing needs escaping.
"""

import json
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from bytegate.chat import CallDelta, ToolCall
from bytegate.decoding.prompt_logprobs import Logprob
from bytegate.decoding.streams import Polls
from bytegate.serving.errors import SEND_ALL, Json, ParameterError, as_list, invalid
from bytegate.serving.handler import Block, BlockHandler, Choice, Service, Update, logprob_entries, new_id
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import GenerationError, blaming
from bytegate_grammars.lark import lark
from bytegate_grammars.text import Regex

_STORED = ("previous_response_id", "conversation", "prompt", "background", "context_management")
# For each kind of block: its item's type, how its id begins, what its events are named after, and its key.
_ITEMS = {
    "reasoning": ("reasoning", "rs_", "reasoning_text", "text"),
    "text": ("message", "msg_", "output_text", "text"),
    "call": ("function_call", "fc_", "function_call_arguments", "arguments"),
    "custom": ("custom_tool_call", "ctc_", "custom_tool_call_input", "input"),
}
# The parameters that a response repeats, with their defaults.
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
# The options with which the model writes a custom tool's input again, and nothing else.
_AGAIN: Json = {"tools": (), "tool_choice": None, "thinking": False, "describe": False}
_AGAIN |= {"examples": None, "continue_final_message": False}


class ResponsesHandler(BlockHandler):
    id_prefix = "resp_"

    def __init__(self, service: Service, body: Json) -> None:
        self._messages, rest = read_request(body)
        self._custom: dict[str | None, tuple[str, Constraint[str]]] = {}
        functions = [self._as_function(service, tool) for tool in rest["tools"] or ()]
        super().__init__(service, rest | {"tools": functions or None}, self._messages)
        self._namespaced = {
            _with_full_name(tool)["name"]: {"name": tool["name"], "namespace": tool["namespace"]}
            for tool in _unnested_tools(body.get("tools"))
            if _with_full_name(tool) is not tool
        }
        self._numbers = count()
        self._output: list[Json] = []  # The items that are done.
        self._item_status = "completed"  # Of the next item to close.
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
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        if self._custom:  # An input may have to be written again, and calls keep their order. So all wait.
            yield from self.run(choice, lambda update: self.write(update._replace(tool_calls=())))
            for call in choice.result.tool_calls:
                yield from self._write_whole_call(call)
        else:
            yield from self.run(choice, self.write)
        is_cut = any(each.is_cut for each in self.choices)
        status = self._item_status = "incomplete" if is_cut else "completed"
        yield from self.finish()
        ending: Json = {"status": status, "output": self._output, "usage": self._usage()}
        ending["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        self._response = self._response | ending | self.explanation(choice)
        yield self._event(status, response=self._response)

    def whole(self) -> Json:
        return self._response

    def failure_events(self, error: Json) -> list[Json]:
        """The SDK raises at the event that has an "error", so that one comes last."""
        failure = {"code": "server_error", "message": error["error"]["message"]}
        response = self._response | {"status": "failed", "output": self._output, "error": failure}
        return [self._event("failed", response=response), self._event("error", **error["error"] | error)]

    def opened(self, block: Block) -> Iterator[Json]:
        kind = "custom" if block.call.name in self._custom else block.kind
        item_type, prefix, self._event_name, self._text_key = _ITEMS[kind]
        self._item: Json = {"id": new_id(prefix), "type": item_type, "status": "in_progress"}
        self._place = {"item_id": self._item["id"], "output_index": block.index}
        if block.kind == "call":
            named = self._namespaced.get(block.call.name, {"name": block.call.name})
            self._item |= {"call_id": block.call.id, **named, self._text_key: ""}
        else:
            more: Json = {"role": "assistant"} if block.kind == "text" else {"summary": []}
            self._item |= more | {"content": []}
            self._place["content_index"] = 0
        yield self._event("output_item.added", output_index=block.index, item=self._item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place, part=self._part(block))

    def grown(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> Json:
        odds = self._odds(block, logprobs)
        return self._event(f"{self._event_name}.delta", **self._place, delta=text, **odds)

    def closed(self, block: Block) -> Iterator[Json]:
        written = {self._text_key: block.text} | self._odds(block, block.logprobs)
        yield self._event(f"{self._event_name}.done", **self._place, **written)
        if block.kind == "call":
            self._output.append(self._item | written | {"status": "completed"})
        else:
            yield self._event("content_part.done", **self._place, part=self._part(block))
            self._output.append(self._item | {"content": [self._part(block)], "status": self._item_status})
        yield self._event("output_item.done", output_index=block.index, item=self._output[-1])

    def _part(self, block: Block) -> Json:
        more: Json = {"annotations": []} if block.kind == "text" else {}
        return {"type": self._event_name, "text": block.text, **more, **self._odds(block, block.logprobs)}

    def _odds(self, block: Block, logprobs: Sequence[Logprob]) -> Json:
        return {"logprobs": logprob_entries(self.model.vocab, logprobs)} if block.kind == "text" else {}

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", **fields, "sequence_number": next(self._numbers)}

    def _usage(self) -> Json:
        counts = self.token_counts()
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.completion,
        }

    def _as_function(self, service: Service, tool: Any) -> Any:
        """Notes a custom tool's grammar, and gives the function that stands for it. Other tools pass."""
        if not isinstance(tool, dict) or tool.get("type") != "custom":
            return tool
        name = tool.get("name", "")
        rule, constraint = self._custom[str(name)] = _custom_format(tool.get("format"))
        service.model.vocab.matcher(constraint)  # It may name a token that this model lacks.
        text = {"type": "string", "description": rule or "Plain text."}
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"name": name, "description": tool.get("description") or "", "parameters": parameters}

    def _write_whole_call(self, call: ToolCall) -> Polls[Json]:
        text = call.json
        if call.name in self._custom:
            rule, constraint = self._custom[call.name]
            text = json.loads(call.json)["input"]
            try:
                constraint.parse(text)
            except GenerationError:
                asked = f"That input for {call.name} has another form. Reply with only the corrected input."
                draft = {"role": "assistant", "content": text}
                messages = [*self._messages, draft, {"role": "user", "content": f"{rule}\n\n{asked}"}]
                again = self.add_choice(messages, constraint, self.options | _AGAIN)
                yield from self.run(again, lambda update: ())
                if again.is_cut:
                    return
                text = again.result.text
        yield from self.write(Update(tool_calls=[CallDelta(0, call.id, call.name, text)]))


ENDPOINTS = {"POST /responses": ResponsesHandler}


@blaming("tools")
def _custom_format(given: Any) -> tuple[str, Constraint[str]]:
    """What the model is told of a custom tool's input, and the constraint on it."""
    match given:
        case None | {"type": "text"}:
            return "", FREE_TEXT
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            return f"Text that follows this Lark grammar:\n{grammar}", lark(grammar)
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            # OpenAI's syntax is Rust's, which has \p{L} too.
            return f"Text that matches this regular expression: {pattern}", Regex(pattern, 0, "regex")
    raise invalid("tools", given, "give the format a definition, and the syntax lark or regex")


def read_request(body: Json) -> tuple[list[Json], Json]:
    """The messages and the other parameters, which `read_parameters` takes but for custom tools."""
    rest = dict(body)
    for name in _STORED:
        if value := rest.pop(name, None):
            raise invalid(name, value, SEND_ALL, "unsupported_parameter")
    messages = _messages(rest.pop("input", None))
    if instructions := rest.pop("instructions", None):
        messages.insert(0, {"role": "system", "content": instructions})
    if "message.output_text.logprobs" in as_list("include", rest.get("include")):
        rest["logprobs"] = True
    tools = [_with_full_name(tool) for tool in _unnested_tools(rest.get("tools"))]
    return messages, rest | {"tools": tools or None, "tool_choice": _choice(rest.get("tool_choice"))}


def _unnested_tools(tools: Any) -> list[Any]:
    """The tools, with those of each namespace in its place, and marked with its name."""
    found = []
    for tool in as_list("tools", tools):
        match tool:
            case {"type": "namespace", "name": str(name), "tools": [*inner]}:
                found += [each | {"namespace": name} if isinstance(each, dict) else each for each in inner]
            case {"type": "namespace"}:
                raise invalid("tools", tool, "give a namespace its name and a list of tools")
            case _:
                found.append(tool)
    return found


def _with_full_name(named: Any) -> Any:
    """A tool, a call or a choice, with its namespace as part of its name. That is what the model sees."""
    match named:
        case {"namespace": str(namespace), "name": str(name), **rest}:
            return rest | {"name": f"{namespace}.{name}"}
    return named


def _messages(items: Any) -> list[Json]:
    """The `input` as messages. The items that the model wrote in a row make one."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not items:
        raise ParameterError("input needs a string, or a list of one or more items.", "input")
    messages: list[Json] = []

    def say(key: str, parts: Any) -> None:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        messages[-1].setdefault(key, []).extend(parts if isinstance(parts, list) else [parts])

    for index, item in enumerate(map(_with_full_name, as_list("input", items))):
        match item:
            case {"role": "assistant"}:
                say("content", item.get("content") or [])
                messages[-1]["prefix"] = item.get("prefix", False)
            case {"role": _, "content": _}:
                messages.append(item)
            case {"type": "reasoning"}:
                say("reasoning_content", item.get("content") or item.get("summary") or [])
            case {"type": "function_call" | "custom_tool_call", "call_id": call_id, "name": name}:
                arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
                say("tool_calls", {"id": call_id, "name": name, "arguments": arguments})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case {"id": _} if item.get("type") in (None, "item_reference"):
                raise invalid(f"input[{index}]", item, SEND_ALL, "unsupported_parameter")
            case _:
                fix = "pass a whole message, reasoning, call or call's output"
                raise invalid(f"input[{index}]", item, fix)
    return messages


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", **allowed} if "allowed_tools" not in allowed:
            if isinstance(tools := allowed.get("tools"), list):
                allowed["tools"] = [_choice(tool) for tool in tools]
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": "custom"}:
            choice = choice | {"type": "function"}
    return _with_full_name(choice)
