"""What a template has no place for, as text: the tools, how to call them, past calls and their results."""

import json
from collections.abc import Sequence
from typing import Any

from bytegate.chat import wording
from bytegate.chat.messages import Call, Message
from bytegate.chat.template_data import Guard, join_users, plain
from bytegate_grammars.toolcalls.marked_text import spelled
from bytegate_grammars.toolcalls.syntax import Calls
from bytegate_grammars.toolcalls.tools import Tool


def about_tools(tools: Sequence[Tool], guard: Guard) -> str:
    return wording.TOOLS.format(
        "\n".join(json.dumps(guard(tool.in_brief), ensure_ascii=False) for tool in tools)
    )


def about_syntax(calls: Calls) -> str:
    def example(*names: str) -> str:
        return spelled(calls.write((name, {"key": "value"}) for name in names)).strip()

    several = wording.SEVERAL + example("first_tool", "second_tool") if calls.again else ""
    return wording.SYNTAX.format(example("tool_name") + several)


def with_calls_as_text(message: Message, calls: Calls, guard: Guard) -> dict[str, Any]:
    """One of the template's `messages`."""
    data = plain(message, guard)
    if message.calls:
        made = spelled(calls.write((guard(call.name), guard(call.arguments)) for call in message.calls))
        data["content"] = f"{data['content']}\n{made}" if message.text else made
    return data


def all_as_text(
    messages: list[Message], calls: Calls, guard: Guard, in_words: bool, may_call: bool
) -> list[dict[str, Any]]:
    """The template's `messages`, with results as the user's, who then says what is to come next."""
    made: tuple[Call, ...] = ()
    written: list[dict[str, Any]] = []
    for before, message, after in zip([None, *messages], messages, [*messages[1:], None], strict=False):
        data, made = with_calls_as_text(message, calls, guard), message.calls or made
        if message.answers:
            result = wording.RESULT.format(_told_apart(message.answers, made, guard), data["content"])
            data = {"role": "user", "content": result}
            if after is None or after.role == "assistant":
                as_output = wording.AS_OUTPUT.format(wording.OR_CALL * bool(after or may_call))
                data["content"] += f"\n\n{wording.IN_WORDS if in_words else as_output}"
        written.append(data)
        if before and (message.answers or before.answers):
            join_users(written, len(written) - 1)
    return written


def _told_apart(call: Call, made: tuple[Call, ...], guard: Guard) -> str:
    """The tool's name, and the arguments too if the same turn called it more than once."""
    name = str(guard(call.name))
    if sum(other.name == call.name for other in made) == 1:
        return name
    return f"{name}({json.dumps(guard(call.arguments), ensure_ascii=False)})"
