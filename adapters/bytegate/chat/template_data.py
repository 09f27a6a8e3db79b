"""What a template is given: the conversation in a form that it renders whole."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from bytegate.chat.history import one_call_each
from bytegate.chat.messages import Call, Message

Guard = Callable[[Any], Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")


class CallStyle(NamedTuple):
    """What a template needs in order to render calls."""

    text_arguments: bool = False  # JSON text in place of a dict.
    no_text: str | None = ""  # The content of a message that only calls.
    ids: str = "given"  # Or "short": nine letters and digits. Or "named": functions.NAME:0.
    parallel: bool = True
    with_text: bool = True  # Whether the message's own text comes before its calls.


class SystemPlaces(NamedTuple):
    """Where a template renders a system message."""

    first: bool
    first_in_any_turn: bool  # Some put it in the user's last message, and drop it if another comes last.
    later: bool


def write(messages: list[Message], style: CallStyle, guard: Guard) -> list[dict[str, Any]]:
    """The template's `messages`, for one that renders calls."""
    ids: dict[str, str] = {}
    count = 0
    written: list[dict[str, Any]] = []
    for message in messages if style.parallel else one_call_each(messages):
        data = plain(message, guard)
        if message.calls:
            ids |= {call.id: _id(call, style, count + index) for index, call in enumerate(message.calls)}
            count += len(message.calls)
            data["content"] = (data["content"] if style.with_text else "") or style.no_text
            data["tool_calls"] = [_call(guard(ids[call.id]), call, style, guard) for call in message.calls]
        if message.answers:
            data |= guard({"tool_call_id": ids[message.answers.id], "name": message.answers.name})
        written.append(data)
    return written


def renamed(messages: list[Message], alias: Callable[[str], str]) -> list[Message]:
    """With each tool under the name that the model knows."""

    def rename(call: Call) -> Call:
        return call._replace(name=alias(call.name))

    return [
        each._replace(calls=tuple(map(rename, each.calls)), answers=each.answers and rename(each.answers))
        for each in messages
    ]


def fold_system(data: list[dict[str, Any]], places: SystemPlaces) -> list[dict[str, Any]]:
    """Joins the opening system messages, and gives the user those that the template would drop or refuse."""
    folded: list[dict[str, Any]] = []
    for message in data:
        if message["role"] == "system" and len(folded) == 1 and folded[0]["role"] == "system":
            folded[0]["content"] += "\n\n" + message["content"]
        else:
            folded.append(message)
    first = places.first if data[-1]["role"] == "user" else places.first_in_any_turn
    for index in reversed(range(len(folded))):
        if folded[index]["role"] == "system" and not (places.later if index else first):
            folded[index]["role"] = "user"
            join_users(folded, index + 1)
            join_users(folded, index)
    return folded


def plain(message: Message, guard: Guard) -> dict[str, Any]:
    data = {"role": message.role, "content": guard(message.text)}
    return data | dict.fromkeys(_REASONING_KEYS, guard(message.reasoning)) if message.reasoning else data


def _call(call_id: str, call: Call, style: CallStyle, guard: Guard) -> dict[str, Any]:
    arguments = guard(call.arguments)
    arguments = json.dumps(arguments, ensure_ascii=False) if style.text_arguments else arguments
    return {"id": call_id, "type": "function", "function": {"name": guard(call.name), "arguments": arguments}}


def _id(call: Call, style: CallStyle, index: int) -> str:
    if style.ids == "named":
        return f"functions.{call.name}:{index}"
    if style.ids == "short" and not (len(call.id) == 9 and call.id.isascii() and call.id.isalnum()):
        return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]
    return call.id


def join_users(data: list[dict[str, Any]], index: int) -> None:
    """Some templates insist that the user and the assistant take turns."""
    if 0 < index < len(data) and data[index - 1]["role"] == data[index]["role"] == "user":
        later = data.pop(index)
        data[index - 1]["content"] += "\n\n" + later["content"]
