"""From a conversation to its prompt, and to what that leaves for the reply."""

import secrets
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, Literal

from bytegate.chat.derive import opened_thinking
from bytegate.chat.messages import Message
from bytegate.chat.probe import Probe, ThinkingOption
from bytegate.chat.rendering import Renderer
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import Option, PromptTooLong, UsageError, blaming
from bytegate_grammars.toolcalls.marked_text import TAG, spelled
from bytegate_grammars.toolcalls.syntax import Frame
from bytegate_grammars.toolcalls.tools import Tool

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
    own_tags: tuple[str, ...] = ()  # From `reasoning_tags`.

    @property
    def has_calls(self) -> bool:
        return bool(self.tools) or any(message.calls for message in self.messages)

    @blaming("messages")
    def tokens(self) -> tuple[list[int], Start]:
        probe, (*messages, last) = self.probe, self.messages
        if self.goes_on and (last.role != "assistant" or last.calls):
            raise UsageError(
                [Option("continue_final_message"), " needs the assistant's text last: add that."]
            )
        messages.append(last._replace(text=last.text + _CUT * self.goes_on))
        may_call = self.may_call and bool(self.tools)
        switches = probe.switches(self.thinking)
        text = Renderer(probe, self.tools, switches, not self.goes_on, self.in_words, may_call).text(messages)
        check_fits(probe.template.vocab.tokenize, spelled(text), self.n_ctx)  # It must not cut a mark off.
        if not self.goes_on:
            text, start = settle(probe, text, self.thinking, self.own_tags)
            return probe.template.tokenize(text), start
        if _CUT not in text:
            raise UsageError(
                ["The template drops the last message: leave out ", Option("continue_final_message"), "."]
            )
        return probe.template.tokenize(text.partition(_CUT)[0]), (Frame(suffix=probe.frame.suffix), "closed")


def check_fits(tokenize: Callable[[str], Sized], text: str, n_ctx: int | None) -> None:
    """Refuses a text that is far too long before it is all tokenized, which could take seconds."""
    if n_ctx is None or len(text) <= max(_CHUNK, 8 * n_ctx):  # A token has about four characters.
        return
    count = 0
    for end in range(_CHUNK, len(text), _CHUNK):
        count += len(tokenize(text[end - _CHUNK : end]))
        if count > 2 * n_ctx:  # Cutting the text into chunks adds far fewer tokens than that.
            raise PromptTooLong(count * len(text) // end, n_ctx, is_estimate=True)


@blaming("output")
def reasoning_tags(probe: Probe, output: Constraint[Any] | None) -> tuple[str, ...]:
    """The tags of the template's reasoning that `output` writes itself, if the closing one is among them."""
    if output is None or output.labels or hasattr(output, "schema") or not (thinking := probe.frame.thinking):
        return ()
    table = probe.template.vocab.table
    grammar = output.grammar_for(table).replace("\\", "")  # A regex may escape the slash.

    def is_named(text: str) -> bool:
        tag = spelled(next(iter(TAG.findall(text)), text))
        return tag in grammar or f"<[{table.marker_id(tag)}]>" in grammar

    return tuple(filter(is_named, (thinking.open, thinking.close))) if is_named(thinking.close) else ()


def settle(probe: Probe, prompt: str, option: ThinkingOption, own_tags: tuple[str, ...]) -> tuple[str, Start]:
    """Where the prompt leaves the reasoning, once a block that is not wanted has been closed."""
    frame, end, is_off = probe.frame, prompt[-200:].rstrip(), option is not None and not option
    if not (
        frame.thinking and end.endswith(frame.thinking.open.strip())
    ):  # Each effort may have its own tag.
        frame = frame._replace(thinking=opened_thinking(end, probe.template.vocab) or frame.thinking)
    thinking = frame.thinking
    if own_tags:  # The output is the whole reply. If it opens the block, the prompt must not.
        is_twice = len(own_tags) == 2 and end.endswith(opening := own_tags[0].strip())
        return prompt.rstrip().removesuffix(opening) if is_twice else prompt, (Frame(), "closed")
    # A close that ends in the reply's header, as on a channel, also ends every prompt.
    if thinking is None or (end.endswith(thinking.close.strip()) and not probe.close_is_header):
        return prompt, (frame, "closed")
    if not end.endswith(thinking.open.strip()):
        return prompt, (frame, "closed" if is_off else "optional")
    return (
        (prompt + thinking.close + thinking.gap, (frame, "closed")) if is_off else (prompt, (frame, "open"))
    )
