"""What we tell the model where its template does not."""

import json
from collections.abc import Sequence

from bytegate.chat.dialect import Guard
from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.syntax import Calls
from bytegate_grammars.toolcalls.tools import Tool


def about_shape(shape: str) -> str:
    """It goes before the user's text, so that requests for one type share their first tokens."""
    return f"Answer in this form: {shape}\n\n"


def about_tools(tools: Sequence[Tool], calls: Calls, guard: Guard) -> str:
    """Guarded text, in which only the example's markers are real."""
    listed = "\n".join(json.dumps(guard(tool.declared), ensure_ascii=False) for tool in tools)
    fields, arguments = calls.fields, '{"argument": "value"}'
    if fields:
        quote = "" if fields.after else fields.notation.quote
        arguments = (
            f"{fields.first}argument{fields.before_text}{quote}value{quote}{fields.after}{fields.last}"
        )
    example = (calls.heads[0] + arguments + calls.end + calls.finish).strip()
    example = wire.spelled(example.replace(wire.NAME, "tool_name").replace(wire.ID, "0"))
    return (
        f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}\n"
        "Its result will be sent to you. If you need no tool, just answer."
    )
