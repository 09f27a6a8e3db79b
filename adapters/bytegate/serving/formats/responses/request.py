"""A Responses request's input and tools, in the shape that Chat Completions has for them."""

from collections.abc import Mapping
from typing import Any

from bytegate.serving.errors import SEND_ALL, Json, ParameterError, as_list, invalid

_STORED = ("previous_response_id", "conversation", "prompt", "background", "context_management")


def read_request(body: Json) -> tuple[list[Json], Json]:
    """The messages, and the other parameters. Only custom tools are still in this API's shape."""
    rest = dict(body)
    for name in _STORED:
        if value := rest.pop(name, None):
            raise invalid(name, value, SEND_ALL, "unsupported_parameter")
    messages = _messages(rest.pop("input", None))
    if instructions := rest.pop("instructions", None):
        messages.insert(0, {"role": "system", "content": instructions})
    if "message.output_text.logprobs" in as_list("include", rest.get("include")):
        rest["logprobs"] = True
    tools = [_nested(_with_full_name(tool), "function") for tool in _unnested_tools(rest.get("tools"))]
    return messages, rest | {"tools": tools or None, "tool_choice": _choice(rest.get("tool_choice"))}


def namespaces(tools: Any) -> dict[str, Json]:
    """For the full name of each tool that is in a namespace, its two parts."""
    return {
        full["name"]: {"name": tool["name"], "namespace": tool["namespace"]}
        for tool in _unnested_tools(tools)
        if (full := _with_full_name(tool)) is not tool
    }


def _unnested_tools(tools: Any) -> list[Any]:
    """With the tools of each namespace in its place, and marked with its name."""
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


def _nested(given: Any, *kinds: str) -> Any:
    """Where Responses has {"type": "function", "name": ...}, Chat Completions has that under "function"."""
    if not isinstance(given, Mapping) or (kind := given.get("type")) not in kinds or kind in given:
        return given
    return {"type": kind, kind: {key: value for key, value in given.items() if key != "type"}}


def _messages(items: Any) -> list[Json]:
    """The items that the model wrote in a row are one message."""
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
                raise invalid(f"input[{index}]", item, SEND_ALL, "unsupported_parameter")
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
    return _nested(_with_full_name(choice), "allowed_tools", "function")
