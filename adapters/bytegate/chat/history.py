"""Putting a conversation in an order that templates take.

OpenAI's API takes roles in almost any order, and clients trim, retry and interrupt. Templates pair results
with calls by position, and some insist that the user and the assistant take turns.
"""

from bytegate.chat.messages import Message
from bytegate.chat.wording import A_TOOL, NO_REPLY, NO_RESULT, RESULT


def in_order(messages: list[Message]) -> list[Message]:
    """The conversation as it would have been had nothing been split, trimmed or finished out of turn."""
    answered_at = {message.answers.id: index for index, message in enumerate(messages) if message.answers}
    whole: list[Message] = []
    for index, message in enumerate(messages):
        last = whole[-1] if whole else Message("", "")
        is_waiting = any(answered_at.get(call.id, -1) > index for call in last.calls)
        if message.answers and not message.answers.id:  # No template takes a result without its call.
            message = Message("user", RESULT.format(message.answers.name or A_TOOL, message.text))
        elif message.role == "assistant" and last.is_prefix and not last.calls:
            message = message._replace(text=whole.pop().text + message.text)
        elif message.role == "assistant" and is_waiting and not message.calls:
            message = whole.pop()._replace(text=_joined(last.text, message.text))
        whole.append(message)
    return _with_results_in_place(whole)


def is_usual(messages: list[Message]) -> bool:
    """Whether the user speaks before any call, and no call comes last. If not, templates drop parts."""
    first = next((message for message in messages if message.role == "user" or message.calls), None)
    return first is not None and not first.calls and not messages[-1].calls


def taking_turns(messages: list[Message]) -> list[Message]:
    """The strictest form: the user begins, turns alternate, each call has a result and each result a reply.

    The results must be in place. A system message after the first becomes the user's.
    """
    opening = messages[:1] if messages[0].role == "system" else []
    turns: list[Message] = []
    for message in _with_every_result(messages[len(opening) :]):
        last_role = turns[-1].role if turns else None
        if message.role == "system":
            message = message._replace(role="user")
        if message.role == "assistant" and not (message.text or message.calls):
            message = message._replace(text=NO_REPLY)
        if message.role == last_role != "tool":
            message = message._replace(text=_joined(turns.pop().text, message.text))
        elif (last_role, message.role) == ("tool", "user"):
            turns.append(Message("assistant", NO_REPLY))
        turns.append(message)
    if not turns or turns[0].role != "user":
        turns.insert(0, Message("user", ""))
    return opening + turns


def _with_every_result(messages: list[Message]) -> list[Message]:
    answered = {message.answers.id for message in messages if message.answers}
    unanswered = [call for message in messages for call in message.calls if call.id not in answered]
    return _with_results_in_place(
        [*messages, *(Message("tool", NO_RESULT, answers=call) for call in unanswered)]
    )


def one_call_each(messages: list[Message]) -> list[Message]:
    """As if each call had waited for the result of the one before. The results must be in place."""
    split = []
    for message in messages:
        split.append(message._replace(calls=message.calls[:1]))
        split += [Message("assistant", "", calls=(call,)) for call in message.calls[1:]]
    return _with_results_in_place(split)


def _with_results_in_place(messages: list[Message]) -> list[Message]:
    """Each result goes right after the message that made its call, in the order of the calls."""
    results = {message.answers.id: message for message in messages if message.answers}
    placed = []
    for message in messages:
        if not message.answers:
            placed += [message, *(results[call.id] for call in message.calls if call.id in results)]
    return placed


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
