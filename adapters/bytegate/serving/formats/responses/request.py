"""The body of a Responses request, as the Chat Completions request that asks for the same."""

from collections.abc import Mapping
from typing import Any

from bytegate.serving.formats.chat import Json
from bytegate.serving.parameters import ParameterError, check_keys, invalid

# The names here of what `read_parameters` may blame.
NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
    "response_format.json_schema": "text.format",
    "response_format": "text.format",
    "tool_choice.allowed_tools": "tool_choice",
}
_STORED = ("previous_response_id", "conversation", "prompt", "background", "store", "context_management")
_ONLY_IN_CHAT = ("n", "functions", "function_call", "max_completion_tokens", "logprobs", *NAMES)
_SEND_ALL = "bytegate stores nothing, so leave it out and send the whole conversation as input"


def as_chat_body(body: Mapping[str, Any]) -> Json:
    given = {name: value for name, value in body.items() if value is not None}
    for name in _STORED:
        if value := given.pop(name, None):
            raise invalid(name, value, _SEND_ALL, "unsupported_parameter")
    for name in given.keys() & _ONLY_IN_CHAT:
        fix = f"use {NAMES[name]}" if name in NAMES else "leave it out"
        raise ParameterError(name, f"{name} is a parameter of Chat Completions: {fix}.", "unknown_parameter")
    if (truncation := given.pop("truncation", "disabled")) != "disabled":
        raise invalid("truncation", truncation, "bytegate drops no input, so leave it out")
    given.pop("max_tool_calls", None)  # It counts only the tools that OpenAI runs.

    text, reasoning = given.pop("text", {}), given.pop("reasoning", {})
    check_keys("text", text, "format", "verbosity")
    check_keys("reasoning", reasoning, "effort", "summary", "generate_summary", "context")
    messages = _messages(given.pop("input", None))
    if instructions := given.pop("instructions", None):
        messages.insert(0, {"role": "system", "content": instructions})
    return given | {
        "messages": messages,
        "max_tokens": given.pop("max_output_tokens", None),
        "reasoning_effort": reasoning.get("effort"),
        "verbosity": text.get("verbosity"),
        "response_format": _nested(text.get("format"), "json_schema"),
        "logprobs": "message.output_text.logprobs" in _list("include", given.pop("include", [])) or None,
        "tool_choice": _choice(given.get("tool_choice")),
        "tools": [_nested(tool, "function") for tool in _list("tools", given.get("tools", []))] or None,
    }


def _messages(items: Any) -> list[Json]:
    """The items that the model wrote in a row are one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not items:
        raise ParameterError("input", "input needs a string, or a list of one or more items.")
    messages: list[Json] = []

    def say(key: str, parts: Any) -> None:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        messages[-1].setdefault(key, []).extend(parts if isinstance(parts, list) else [parts])

    for index, item in enumerate(_list("input", items)):
        match item:
            case {"role": "assistant"}:
                say("content", item.get("content") or [])
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                say("reasoning_content", item.get("content") or item.get("summary") or [])
            case {"type": "function_call" | "custom_tool_call", "call_id": call_id, "name": name}:
                arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
                say("tool_calls", {"id": call_id, "name": name, "arguments": arguments})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case {"id": _} if item.get("type") in (None, "item_reference"):
                raise invalid(f"input[{index}]", item, _SEND_ALL, "unsupported_parameter")
            case _:
                raise invalid(
                    f"input[{index}]", item, "pass a whole message, reasoning, call or call's output"
                )
    return messages


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", "tools": [*tools]}:
            choice = choice | {"tools": [_choice(tool) for tool in tools]}
        case {"type": "custom"}:
            choice = choice | {"type": "function"}
    return _nested(choice, "allowed_tools", "function")


def _nested(given: Any, *kinds: str) -> Any:
    """Where Responses has {"type": "function", "name": ...}, Chat Completions has that under "function"."""
    if not isinstance(given, Mapping) or (kind := given.get("type")) not in kinds or kind in given:
        return given
    return {"type": kind, kind: {key: value for key, value in given.items() if key != "type"}}


def _list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise invalid(name, value, "pass a list", "invalid_type")
    return value
