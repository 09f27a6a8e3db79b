"""Tools in our own words, for a template that has no place for them."""

import json
from collections.abc import Sequence
from typing import Any

from bytegate.chat.messages import Message
from bytegate.chat.template_data import Guard, in_call_order, join_users, plain
from bytegate_grammars.toolcalls.marked_text import spelled
from bytegate_grammars.toolcalls.syntax import Calls
from bytegate_grammars.toolcalls.tools import Tool

LONGEST_REQUEST = 1_000  # Characters. A longer message holds a document.

_ABOUT = """\
You are given a request and some tools. If the tools can do what is asked, make one or more calls. \
If none of the tools can be used, say so and answer in plain words.

You have these tools:
{}

Write your calls in this format:
{}

When you get the results of your calls, use them to answer in plain words."""
_SEVERAL = "\nIf the request needs several calls:\n"  # Shown only this, a small model always makes two.
_RESULT = "You called {}, and it returned: {}"
_IN_WORDS = "I asked: {}\nTell me the answer in plain words"
_AS_OUTPUT = "Give only the answer"  # Repeated here, the request's sketch would outweigh the result.
_OR_CALL = ", or take the next step if one is left"


def about_tools(tools: Sequence[Tool], calls: Calls, guard: Guard) -> str:
    """Guarded text, in which only the example's markers are real."""

    def example(*names: str) -> str:
        return spelled(calls.write((name, {"key": "value"}) for name in names)).strip()

    several = _SEVERAL + example("first_tool", "second_tool") if calls.again else ""
    listed = "\n".join(json.dumps(guard(tool.in_brief), ensure_ascii=False) for tool in tools)
    return _ABOUT.format(listed, example("tool_name") + several)


def as_text(
    messages: list[Message], calls: Calls, guard: Guard, in_words: bool, may_call: bool
) -> list[dict[str, Any]]:
    """The template's `messages`. After results, a small model must be reminded of what it was asked."""
    messages, request = in_call_order(messages), "for these calls."
    written: list[dict[str, Any]] = []
    for before, message, after in zip([None, *messages], messages, [*messages[1:], None], strict=False):
        data = plain(message, guard)
        if message.role == "user":
            request = data["content"] if len(message.text) <= LONGEST_REQUEST else "what stands above."
        if message.calls:
            made = spelled(calls.write((guard(call.name), guard(call.arguments)) for call in message.calls))
            data["content"] = f"{data['content']}\n{made}" if message.text else made
        if message.answers:
            data = {"role": "user", "content": _RESULT.format(guard(message.answers.name), data["content"])}
            if after is None or after.role == "assistant":
                ask = _IN_WORDS.format(request) if in_words else _AS_OUTPUT
                data["content"] += f"\n\n{ask}{_OR_CALL * bool(after or may_call)}."
        written.append(data)
        if before and (message.answers or before.answers):
            join_users(written, len(written) - 1)
    return written
