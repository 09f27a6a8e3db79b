"""Messages as users write them, checked and brought to one shape."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from bytegate_grammars.errors import UsageError, blaming
from bytegate_grammars.json_text import load_json
from bytegate_grammars.toolcalls.reply import Reply, to_json

ROLES = ("system", "developer", "user", "assistant", "tool", "function")  # The last is OpenAI's older "tool".


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class Message(NamedTuple):
    role: str  # Never "developer", which few templates know.
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # For a tool's result.
    name: str = ""  # Of the speaker.


@blaming("messages")
def read_messages(messages: str | Iterable[Any]) -> list[Message]:
    """Takes a string (one user message), or dicts in OpenAI's shape, the SDK's objects and replies."""
    if isinstance(messages, str):
        return [Message("user", _text(messages, "The prompt"))]
    if isinstance(messages, Mapping | bytes) or not isinstance(messages, Iterable):
        raise UsageError(f"messages is {reprlib.repr(messages)}: pass a string or a list of messages.")
    found: list[Message] = []
    waiting: list[Call] = []
    for index, given in enumerate(messages):
        found.append(_message(given, f"messages[{index}]", waiting))
        waiting = list(found[-1].calls) or waiting
    if not found:
        raise UsageError("messages is empty: pass at least one message.")
    return _with_names(found)


def check_text(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.start + 1]
        raise UsageError(
            f"{place} has a lone surrogate, which is no character, at the end of {near!r}: remove it."
        ) from None


def _with_names(messages: list[Message]) -> list[Message]:
    """Hardly any template shows names. A sole assistant is the model, which would copy its label."""
    is_alone = len({each.name for each in messages if each.role == "assistant"} - {""}) < 2
    return [
        each._replace(text=f"{each.name}: {each.text}")
        if each.name and each.text and not (each.role == "assistant" and is_alone)
        else each
        for each in messages
    ]


def _message(given: Any, place: str, waiting: list[Call]) -> Message:
    given = _fields(given.message if isinstance(given, Reply) else given, place)
    role = given.get("role")
    if role not in ROLES:
        raise UsageError(f"{place} has the role {reprlib.repr(role)}: use one of {', '.join(ROLES)}.")
    if role != "assistant" and "content" not in given:
        raise UsageError(f"{place} has only the keys {reprlib.repr([*given])}: put its text under 'content'.")
    content, name = given.get("content"), _text(given.get("name"), f"{place}.name")
    if role in ("tool", "function"):
        text = _text(to_json(content) if isinstance(content, dict) else content, f"{place}.content")
        return Message("tool", text, answers=_answered(given.get("tool_call_id"), name, waiting, place))
    text = _text(content, f"{place}.content") or _text(given.get("refusal"), f"{place}.refusal")
    if role != "assistant":
        return Message("system" if role == "developer" else role, text, name=name)
    reasoning = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
    calls = given.get("tool_calls") or [*filter(None, [given.get("function_call")])]
    if not isinstance(calls, list | tuple):
        raise UsageError(f"{place}.tool_calls is {reprlib.repr(calls)}: pass a list of calls.")
    return Message(
        role,
        text,
        _text(reasoning, f"{place}.reasoning_content"),
        tuple(_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)),
        name=name,
    )


def _fields(given: Any, place: str) -> Mapping[str, Any]:
    given = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping):
        raise UsageError(f"{place} is {reprlib.repr(given)}: pass a dict in OpenAI's shape.")
    return given


def _text(content: Any, place: str) -> str:
    if content is None or isinstance(content, str):
        check_text(content or "", place)
        return content or ""
    if not isinstance(content, list | tuple):
        raise UsageError(f"{place} is {reprlib.repr(content)}: pass a string or a list of text parts.")
    texts = []
    for index, part in enumerate(content):
        fields = {"text": part} if isinstance(part, str) else _fields(part, f"{place}[{index}]")
        text = fields.get("text", fields.get("refusal"))
        if not isinstance(text, str):
            raise UsageError(
                f"{place}[{index}] is {reprlib.repr(part)}, and only text is supported: "
                'pass {"type": "text", "text": ...}.'
            )
        texts.append(_text(text, f"{place}[{index}]"))
    return "\n".join(texts)


def _call(given: Any, place: str) -> Call:
    given = _fields(given, place)
    function = _fields(given.get("function") or given.get("custom") or given, f"{place}.function")
    name, arguments = function.get("name"), function.get("arguments") or {}
    arguments = {"input": function["input"]} if "input" in function else arguments
    if not isinstance(name, str) or not name:
        raise UsageError(f"{place} has the name {reprlib.repr(name)}: give the name of the tool.")
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    try:
        parsed = load_json(text, finite=False, unique=False)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):  # Another model may have written anything, and templates need a dict.
        parsed = {"arguments": text}
    return Call(str(given.get("id") or place), name, parsed)


def _answered(call_id: Any, name: str, waiting: list[Call], place: str) -> Call:
    """Takes from `waiting` the call that a result belongs to. Without an id, the first of its name."""
    for call in sorted(waiting, key=lambda call: call_id is None and call.name != name):
        if call_id is None or call.id == str(call_id):
            waiting.remove(call)
            return call
    raise UsageError(
        f"{place} answers the call {reprlib.repr(call_id)}, but the calls that wait for a result are "
        f"{[call.id for call in waiting]}: append the assistant's message first, and answer each call once."
    )
