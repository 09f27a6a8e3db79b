"""`truncation="auto"`: dropping the oldest turns of a conversation that does not fit."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from bytegate_grammars.errors import PromptTooLong


def truncated(messages: list[Any], count_tokens: Callable[[list[Any]], int], room: int) -> list[Any]:
    """The longest end of `messages` whose prompt has at most `room` tokens, or else the shortest end.

    System messages stay, and so does the request that the oldest turn left is working on. A call and its
    results go together.
    """
    roles = [message.get("role") for message in messages]

    def starting_at(start: int) -> list[Any]:
        kept = [index for index in range(start) if roles[index] in ("system", "developer")]
        if roles[start] == "assistant":
            kept += [index for index in range(start) if roles[index] == "user"][-1:]
        return [messages[index] for index in sorted(kept)] + messages[start:]

    def fits(start: int) -> bool:
        try:
            return count_tokens(starting_at(start)) <= room
        except PromptTooLong:
            return False

    if len(messages) <= room and fits(0):  # Each takes a token at least.
        return messages
    starts = [index for index, role in enumerate(roles) if role in ("user", "assistant")][-room:] or [0]
    return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
