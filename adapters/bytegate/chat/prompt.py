"""From a conversation to its prompt, and to what that leaves for the reply."""

import secrets
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from bytegate.chat import fallback, template_data
from bytegate.chat.derive import opened_thinking
from bytegate.chat.messages import Message
from bytegate.chat.probe import Probe, ThinkingOption
from bytegate_grammars.errors import Option, PromptTooLong, UsageError, blaming
from bytegate_grammars.toolcalls.syntax import Frame
from bytegate_grammars.toolcalls.tools import Tool, alias_of

Start = tuple[Frame, Literal["open", "optional", "closed"]]  # The reply's frame, and where its reasoning is.

_CUT = f"Cut{secrets.randbits(64)}"  # Where a message that is to be continued ends.
_CHUNK = 16_384  # Characters that are tokenized at a time, of a prompt that may be far too long.


@dataclass(frozen=True)
class Prompt:
    probe: Probe
    messages: list[Message]
    tools: tuple[Tool, ...]
    thinking: ThinkingOption
    in_words: bool = True  # Whether the answer is free text.
    may_call: bool = True
    goes_on: bool = False  # Whether the reply continues the last message.
    n_ctx: int | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self.tools) or any(message.calls for message in self.messages)

    @blaming("messages")
    def tokens(self) -> tuple[list[int], Start]:
        probe, (*messages, last) = self.probe, template_data.renamed(self.messages, self._alias)
        if self.goes_on and (last.role != "assistant" or last.calls):
            raise UsageError(
                [Option("continue_final_message"), " needs the assistant's text last: add that."]
            )
        messages.append(last._replace(text=last.text + _CUT * self.goes_on))
        text = None
        if self.tools and probe.native and probe.native.shows_tools:
            for form in ("declared", "in_full"):  # Some templates can print only the simplest schemas.
                with suppress(UsageError):
                    text = text or self._render(messages, [getattr(tool, form) for tool in self.tools])
        text = text or self._render(messages, [])
        check_fits(probe.template.tokenize, text, self.n_ctx)
        if not self.goes_on:
            text, start = settle(probe, text, self.thinking)
            return probe.template.tokenize(text), start
        if _CUT not in text:
            raise UsageError(
                ["The template drops the last message: leave out ", Option("continue_final_message"), "."]
            )
        return probe.template.tokenize(text.partition(_CUT)[0]), (Frame(suffix=probe.frame.suffix), "closed")

    def _alias(self, name: str) -> str:
        return next((tool.alias for tool in self.tools if tool.name == name), None) or alias_of(name)

    def _render(self, messages: list[Message], functions: list[dict[str, Any]]) -> str:
        probe, guard = self.probe, self.probe.template.guard
        if not self.has_calls:
            data = [template_data.plain(message, guard) for message in messages]
        elif probe.native:
            data = template_data.write(messages, probe.native.style, guard)
        else:
            data = fallback.as_text(
                messages, probe.calls, guard, self.in_words, self.may_call and bool(self.tools)
            )
        if self.tools and not functions:
            about = fallback.about_tools(self.tools, probe.calls, guard)
            data.insert(data[0]["role"] == "system", {"role": "system", "content": about})
        if any(message["role"] == "system" for message in data):
            data = template_data.fold_system(data, *probe.takes_system)
        return probe.render(data, functions, probe.switches(self.thinking), ask=not self.goes_on)


def check_fits(tokenize: Callable[[str], Sized], text: str, n_ctx: int | None) -> None:
    """Refuses a text that is far too long before it is all tokenized, which could take seconds."""
    if n_ctx is None or len(text) <= max(_CHUNK, 8 * n_ctx):  # A token has about four characters.
        return
    count = 0
    for end in range(_CHUNK, len(text), _CHUNK):
        count += len(tokenize(text[end - _CHUNK : end]))
        if count > 2 * n_ctx:  # Cutting the text into chunks adds far fewer tokens than that.
            raise PromptTooLong(count * len(text) // end, n_ctx, is_estimate=True)


def settle(probe: Probe, prompt: str, option: ThinkingOption) -> tuple[str, Start]:
    """Where the prompt leaves the reasoning, once a block that is not wanted has been closed."""
    frame, end, is_off = probe.frame, prompt[-200:].rstrip(), option is not None and not option
    if not (
        frame.thinking and end.endswith(frame.thinking.open.strip())
    ):  # Each effort may have its own tag.
        frame = frame._replace(thinking=opened_thinking(end, probe.template.vocab) or frame.thinking)
    thinking = frame.thinking
    # A close that ends in the reply's header, as on a channel, also ends every prompt.
    if thinking is None or (end.endswith(thinking.close.strip()) and not probe.close_is_header):
        return prompt, (frame, "closed")
    if not end.endswith(thinking.open.strip()):
        return prompt, (frame, "closed" if is_off else "optional")
    return (
        (prompt + thinking.close + thinking.gap, (frame, "closed")) if is_off else (prompt, (frame, "open"))
    )
