"""How we ask a model for an output."""

from typing import Any

from bytegate.chat.messages import Message
from bytegate_grammars.constraint import Constraint


def with_sketch(messages: list[Message], output: Constraint[Any], n_ctx: int | None) -> list[Message]:
    """The conversation with a sketch of the output at the user's last words."""
    if not output.shape:
        return messages
    text = f"Answer in this form: {output.shape}\n\n"
    for index in reversed(range(len(messages))):
        if messages[index].role == "user":
            return [*messages[:index], Message("user", text + messages[index].text), *messages[index + 1 :]]
    if messages[0].role == "system":
        return [Message("system", f"{messages[0].text}\n\n{text.rstrip()}"), *messages[1:]]
    return [Message("system", text.rstrip()), *messages]
