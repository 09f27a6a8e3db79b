"""From a conversation and its tools to a prompt, in the first form that the template takes.

OpenAI's API takes roles in almost any order, and clients trim, retry and interrupt. Templates pair results
with calls by position, and some insist that the user and the assistant take turns. So the messages are put in
order, the template does all that it can, and what it has no place for goes in as text.
"""

import json
import secrets
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from itertools import product
from typing import Any

from bytegate.chat import wording
from bytegate.chat.messages import Call, Message
from bytegate.chat.probe import Probe, Start, SystemPlaces, ThinkingOption
from bytegate.chat.template import Data
from bytegate_grammars.errors import Option, PromptTooLong, TemplateRefusal, UsageError, blaming
from bytegate_grammars.toolcalls.marked_text import spelled
from bytegate_grammars.toolcalls.syntax import Calls, Frame
from bytegate_grammars.toolcalls.tools import Tool, alias_of

_CUT = f"Cut{secrets.randbits(64)}"  # Where a message that is to be continued ends.
_CHUNK = 16_384  # Characters that are tokenized at a time, of a prompt that may be far too long.


@dataclass(frozen=True)
class Conversation:
    """Messages, with all else that their prompt depends on."""

    probe: Probe
    messages: list[Message]
    images: Mapping[str, list[int]]  # The ids of each, by its placeholder.
    tools: tuple[Tool, ...]
    thinking: ThinkingOption
    own_tags: tuple[str, ...]  # Those of the reasoning block that the output's grammar writes itself.
    goes_on: bool  # Whether the reply continues the last message.
    n_ctx: int | None
    in_words: bool = True  # Whether the answer is free text.
    may_call: bool = True

    @property
    def has_calls(self) -> bool:
        return any(message.calls for message in self.messages)

    @blaming("messages")
    def tokens(self) -> tuple[list[int], Start]:
        """The prompt, and where it leaves the reply."""
        probe, (*earlier, last) = self.probe, self.messages
        if self.goes_on:
            if last.role != "assistant" or last.calls:
                fix = " needs the assistant's text last: add that."
                raise UsageError([Option("continue_final_message"), fix])
            last = last._replace(text=last.text + _CUT)
        text = self._text([*earlier, last])
        check_fits(probe.template.vocab.tokenize, spelled(text), self.n_ctx)
        if not all(placeholder in text for placeholder in self.images):
            raise UsageError("The template drops a message that has an image: put it in the user's message.")
        if not self.goes_on:
            text, start = probe.settle(text, self.thinking, self.own_tags)
        elif _CUT in text:
            text, start = text.partition(_CUT)[0], (Frame(suffix=probe.frame.suffix), "closed")
        else:
            problem = "The template drops the last message: leave out "
            raise UsageError([problem, Option("continue_final_message"), "."])
        return probe.template.tokenize(text, self.images), start

    def _text(self, messages: list[Message]) -> str:
        """Marked text. If the template refuses every form, its first complaint is raised."""
        messages = _in_order([self._with_aliases(message) for message in messages])
        listings: list[list[dict[str, Any]]] = [[]]
        if (
            self.tools and self.probe.syntax.shows_tools
        ):  # Some templates can print only the simplest schemas.
            listings = [[tool.declared for tool in self.tools], [tool.in_full for tool in self.tools], []]
        forms = [messages, _taking_turns(messages)]
        if (self.tools or self.has_calls) and not _is_usual(messages):
            forms.reverse()
        complaints = []
        for functions, form in product(listings, forms):
            try:
                return self._render(form, functions)
            except TemplateRefusal as complaint:
                complaints.append(complaint)
        raise complaints[0]

    def _with_aliases(self, message: Message) -> Message:
        """With each tool under the name that the model knows."""

        def renamed(call: Call) -> Call:
            alias = next((tool.alias for tool in self.tools if tool.name == call.name), None)
            return call._replace(name=alias or alias_of(call.name))

        answers = message.answers and renamed(message.answers)
        return message._replace(calls=tuple(map(renamed, message.calls)), answers=answers)

    def _render(self, messages: list[Message], functions: list[dict[str, Any]]) -> str:
        probe, data = self.probe, self._data(messages)
        about = []
        if self.tools and not functions:
            about.append(wording.TOOLS.format("\n".join(self._json(tool.in_brief) for tool in self.tools)))
        if self.tools and not (functions and probe.syntax.is_native):
            about.append(_about_syntax(probe.syntax.calls))
        if about:
            data.insert(data[0]["role"] == "system", {"role": "system", "content": "\n\n".join(about)})
        if any(message["role"] == "system" for message in data):
            data = _fold_system(data, probe.takes_system)
        return probe.render(data, functions, probe.switches(self.thinking), ask=not self.goes_on)

    def _data(self, messages: list[Message]) -> Data:
        template = self.probe.template
        if not self.has_calls:
            return [template.plain(message) for message in messages]
        syntax = self.probe.syntax
        if style := syntax.style:
            return template.with_calls(messages if style.parallel else _one_call_each(messages), style)
        if syntax.is_native and syntax.shows_results:
            return [self._with_calls_as_text(message) for message in messages]
        return self._all_as_text(messages)

    def _with_calls_as_text(self, message: Message) -> dict[str, Any]:
        template = self.probe.template
        data = template.plain(message)
        if message.calls:
            guarded = (template.guard((call.name, call.arguments)) for call in message.calls)
            made = spelled(self.probe.syntax.calls.write(guarded))
            data["content"] = f"{data['content']}\n{made}" if message.text else made
        return data

    def _all_as_text(self, messages: list[Message]) -> Data:
        """With results as the user's, who then says what is to come next."""
        made: tuple[Call, ...] = ()
        written: Data = []
        for before, message, after in zip([None, *messages], messages, [*messages[1:], None], strict=False):
            data, made = self._with_calls_as_text(message), message.calls or made
            if call := message.answers:
                name = self.probe.template.guard(call.name)
                if sum(other.name == call.name for other in made) != 1:  # Its arguments tell it apart.
                    name += f"({self._json(call.arguments)})"
                data = {"role": "user", "content": wording.RESULT.format(name, data["content"])}
                if after is None or after.role == "assistant":
                    or_call = wording.OR_CALL if after or self.may_call else ""
                    request = wording.IN_WORDS if self.in_words else wording.AS_OUTPUT.format(or_call)
                    data["content"] += f"\n\n{request}"
            written.append(data)
            if before and (message.answers or before.answers):
                _join_users(written, len(written) - 1)
        return written

    def _json(self, value: Any) -> str:
        return json.dumps(self.probe.template.guard(value), ensure_ascii=False)


def check_fits(tokenize: Callable[[str], Sized], text: str, n_ctx: int | None) -> None:
    """Refuses a text that is far too long before it is all tokenized, which could take seconds."""
    if n_ctx is None or len(text) <= max(_CHUNK, 8 * n_ctx):  # A token has about four characters.
        return
    count = 0
    for end in range(_CHUNK, len(text), _CHUNK):
        count += len(tokenize(text[end - _CHUNK : end]))
        if count > 2 * n_ctx:  # Cutting the text into chunks adds far fewer tokens than that.
            raise PromptTooLong(count * len(text) // end, n_ctx, is_estimate=True)


def _about_syntax(calls: Calls) -> str:
    def example(*names: str) -> str:
        return spelled(calls.write((name, {"key": "value"}) for name in names)).strip()

    several = wording.SEVERAL + example("first_tool", "second_tool") if calls.again else ""
    return wording.SYNTAX.format(example("tool_name") + several)


def _fold_system(data: Data, places: SystemPlaces) -> Data:
    """Joins the opening system messages, and gives the user those that the template would drop or refuse."""
    folded: Data = []
    for message in data:
        if message["role"] == "system" and len(folded) == 1 and folded[0]["role"] == "system":
            folded[0]["content"] += "\n\n" + message["content"]
        else:
            folded.append(message)
    first = places.first if data[-1]["role"] == "user" else places.first_in_any_turn
    for index in reversed(range(len(folded))):
        if folded[index]["role"] == "system" and not (places.later if index else first):
            folded[index]["role"] = "user"
            _join_users(folded, index + 1)
            _join_users(folded, index)
    return folded


def _join_users(data: Data, index: int) -> None:
    """Some templates insist that the user and the assistant take turns."""
    if 0 < index < len(data) and data[index - 1]["role"] == data[index]["role"] == "user":
        later = data.pop(index)
        data[index - 1]["content"] += "\n\n" + later["content"]


def _in_order(messages: list[Message]) -> list[Message]:
    """The conversation as it would have been had nothing been split, trimmed or finished out of turn."""
    answered_at = {message.answers.id: index for index, message in enumerate(messages) if message.answers}
    whole: list[Message] = []
    for index, message in enumerate(messages):
        last = whole[-1] if whole else Message("", "")
        is_waiting = any(answered_at.get(call.id, -1) > index for call in last.calls)
        if message.answers and not message.answers.id:  # No template takes a result without its call.
            message = Message(
                "user", wording.RESULT.format(message.answers.name or wording.A_TOOL, message.text)
            )
        elif message.role == "assistant" and last.is_prefix and not last.calls:
            message = message._replace(text=whole.pop().text + message.text)
        elif message.role == "assistant" and is_waiting and not message.calls:
            message = whole.pop()._replace(text=_joined(last.text, message.text))
        whole.append(message)
    return _with_results_in_place(whole)


def _is_usual(messages: list[Message]) -> bool:
    """Whether the user speaks before any call, and no call comes last. If not, templates drop parts."""
    first = next((message for message in messages if message.role == "user" or message.calls), None)
    return first is not None and not first.calls and not messages[-1].calls


def _taking_turns(messages: list[Message]) -> list[Message]:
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
            message = message._replace(text=wording.NO_REPLY)
        if message.role == last_role != "tool":
            message = message._replace(text=_joined(turns.pop().text, message.text))
        elif (last_role, message.role) == ("tool", "user"):
            turns.append(Message("assistant", wording.NO_REPLY))
        turns.append(message)
    if not turns or turns[0].role != "user":
        turns.insert(0, Message("user", ""))
    return opening + turns


def _with_every_result(messages: list[Message]) -> list[Message]:
    answered = {message.answers.id for message in messages if message.answers}
    unanswered = [call for message in messages for call in message.calls if call.id not in answered]
    return _with_results_in_place(
        [*messages, *(Message("tool", wording.NO_RESULT, answers=call) for call in unanswered)]
    )


def _one_call_each(messages: list[Message]) -> list[Message]:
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
