"""A model's chat format: conversations to prompts, tools to constraints, and tokens to replies."""

import reprlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

from bytegate.chat import template_data
from bytegate.chat.asking import with_sketch
from bytegate.chat.messages import Message, read_messages
from bytegate.chat.probe import Probe
from bytegate.chat.reader import Reader, SpecReader, TextReader
from bytegate.chat.template import Template
from bytegate.vocabulary import Vocabulary
from bytegate_grammars import limits
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import Option, UsageError, blaming
from bytegate_grammars.toolcalls.reply import Reply
from bytegate_grammars.toolcalls.reply_constraint import ReplyConstraint
from bytegate_grammars.toolcalls.syntax import ReplySpec
from bytegate_grammars.toolcalls.tools import Tool, as_tools, name_of
from bytegate_grammars.types import as_constraint

Block = Literal["open", "optional", "closed"]
ThinkingOption = bool | int | None
Messages = str | Iterable[Any]
Tools = Iterable[Any] | None


@dataclass(frozen=True)
class Turn:
    """One request: feed `prompt`, sample under `constraint`, and hand the tokens to a `reader()`."""

    prompt: list[int]
    constraint: Constraint[Any]
    output: Constraint[Any] | None  # What the answer alone must satisfy.
    reader: Callable[[], Reader]


def plain_turn(vocab: Vocabulary, token_ids: Sequence[int], output: object = None) -> Turn:
    """A turn without a template: the whole reply is the answer."""
    answer = _as_output(output)
    return Turn(list(token_ids), answer or FREE_TEXT, answer, partial(TextReader, vocab.table, answer))


class ChatFormat:
    """A Jinja chat template over a vocabulary. Without a template, the messages' texts are simply joined.

    `turn` does all of a request at once. `render`, `constraint` and `parse` are its parts: give them the
    same options.
    """

    def __init__(self, template: str | None, vocab: Vocabulary) -> None:
        if not isinstance(template, str | None) or not isinstance(vocab, Vocabulary):
            raise UsageError(
                f"Got a {type(template).__name__} and a {type(vocab).__name__}: "
                "pass the template's text, such as vocab.chat_template, and a Vocabulary."
            )
        self.template, self.vocab = template, vocab
        self._constraint = lru_cache(limits.CACHED_GRAMMARS)(partial(ReplyConstraint, vocab=vocab.table))

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.template, self.vocab)

    @property
    def tool_format(self) -> Literal["native", "fallback"]:
        """Whether calls are in the template's own syntax, or in JSON that the system prompt describes."""
        return "native" if self._probe.native else "fallback"

    @property
    def reasons(self) -> bool:
        """Whether the template has a place for reasoning."""
        return self._probe.frame.thinking is not None

    def turn(
        self,
        messages: Messages,
        *,
        tools: Tools = (),
        tool_choice: Any = "auto",
        output: object = None,
        thinking: ThinkingOption = None,
        parallel_tool_calls: bool = True,
        describe: bool = True,
        n_ctx: int | None = None,
    ) -> Turn:
        """With `n_ctx`, the sketch of the output is as full as the context has room for."""
        _check_flag("describe", describe)
        conversation, listed, answer = read_messages(messages), as_tools(tools), _as_output(output)
        prompt, block = self._prompt(conversation, listed, answer if describe else None, thinking, n_ctx)
        spec = self._spec(block, listed, tool_choice, answer, thinking, parallel_tool_calls)
        if spec.is_plain:
            return plain_turn(self.vocab, prompt, answer)
        taken = {call.id for message in conversation for call in message.calls}
        return Turn(
            prompt, self._constraint(spec), answer, partial(SpecReader, self.vocab.table, spec, prompt, taken)
        )

    def render(
        self, messages: Messages, *, tools: Tools = (), output: object = None, thinking: ThinkingOption = None
    ) -> list[int]:
        """The prompt's token ids. With `output`, the prompt tells the model its shape."""
        return self._prompt(read_messages(messages), as_tools(tools), _as_output(output), thinking)[0]

    def constraint(
        self,
        *,
        tools: Tools = (),
        tool_choice: Any = "auto",
        output: object = None,
        thinking: ThinkingOption = None,
        parallel_tool_calls: bool = True,
    ) -> Constraint[Any]:
        """What the model may write after a prompt that ends with a user's message."""
        block, answer = self._usual_block(thinking), _as_output(output)
        spec = self._spec(block, as_tools(tools), tool_choice, answer, thinking, parallel_tool_calls)
        return answer or FREE_TEXT if spec.is_plain else self._constraint(spec)

    def parse(
        self,
        token_ids: Iterable[int],
        *,
        tools: Tools = (),
        output: object = None,
        thinking: ThinkingOption = None,
    ) -> Reply:
        """The reply in these tokens, with or without their stop token. A call that is cut off is left out."""
        if isinstance(token_ids, str) or not isinstance(token_ids, Iterable):
            raise UsageError(
                [Option("token_ids"), f" is {reprlib.repr(token_ids)}: pass the ids that the model wrote."]
            )
        ids = [self.vocab.table.resolve(token) for token in token_ids]
        spec = self._spec(
            self._usual_block(thinking), as_tools(tools), "auto", _as_output(output), thinking, True
        )
        reader = SpecReader(self.vocab.table, spec, [secrets.randbits(64)])
        stop = next((index for index, token in enumerate(ids) if token in self.vocab.eos_ids), None)
        reader.read(ids[:stop])
        return reader.reply(complete=True) if stop is not None else reader.reply_so_far()

    @cached_property
    @blaming("chat_template")
    def _probe(self) -> Probe:
        return Probe(Template(self.template, self.vocab))

    @blaming("messages")
    def _prompt(
        self,
        messages: list[Message],
        tools: tuple[Tool, ...],
        output: Constraint[Any] | None,
        thinking: ThinkingOption,
        n_ctx: int | None = None,
    ) -> tuple[list[int], Block]:
        probe, switch = self._probe, _switch(thinking)
        if output:
            messages = with_sketch(messages, output, n_ctx)
        native = probe.native if tools or any(message.calls for message in messages) else None

        def render(functions: list[dict[str, Any]]) -> str:
            data = template_data.write(messages, native.style if native else None, probe.template.guard)
            if tools and not functions:
                about = template_data.about_tools(tools, probe.calls, probe.template.guard)
                data.insert(data[0]["role"] == "system", {"role": "system", "content": about})
            if any(message["role"] == "system" for message in data):
                data = template_data.fold_system(data, *probe.takes_system)
            return probe.render(data, functions, switch)

        text = None
        if tools and native and native.shows_tools:  # Even so, some can print only the simplest schemas.
            for form in ("declared", "in_full"):
                with suppress(UsageError):
                    text = text or render([getattr(tool, form) for tool in tools])
        text = text or render([])
        text, block = self._settle(text, switch)
        return probe.template.tokenize(text), block

    def _settle(self, prompt: str, switch: bool | None) -> tuple[str, Block]:
        """Where the prompt leaves the reasoning, once a block that is not wanted has been closed."""
        thinking = self._probe.frame.thinking
        if thinking is None:
            return prompt, "closed"
        end = prompt[-200:].rstrip()
        # A close that ends in the reply's header, as on a channel, also ends every prompt.
        if end.endswith(thinking.close.strip()) and not self._probe.close_is_header:
            return prompt, "closed"
        if not end.endswith(thinking.open.strip()):
            return prompt, "closed" if switch is False else "optional"
        return (prompt + thinking.close + thinking.gap, "closed") if switch is False else (prompt, "open")

    def _usual_block(self, thinking: ThinkingOption) -> Block:
        switch = _switch(thinking)
        return self._settle(self._probe.ending(switch), switch)[1]

    def _spec(
        self,
        block: Block,
        tools: tuple[Tool, ...],
        tool_choice: Any,
        output: Constraint[Any] | None,
        thinking: ThinkingOption,
        parallel: bool,
    ) -> ReplySpec:
        _check_flag("parallel_tool_calls", parallel)
        budget = None if isinstance(thinking, bool) or block == "closed" else thinking
        allowed, named = _chosen(tools, tool_choice)
        if not tools:
            return ReplySpec(self._probe.frame, block, budget, output=output)
        calls = self._probe.calls if parallel and not named else self._probe.calls._replace(again=None)
        required = named or tool_choice == "required"
        return ReplySpec(self._probe.frame, block, budget, calls, allowed, required, output, self.tool_format)


@blaming("output")
def _as_output(output: object) -> Constraint[Any] | None:
    return None if output is None else as_constraint(output)


def _check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise UsageError([Option(name), f" is {reprlib.repr(value)}: pass True or False."])


def _switch(thinking: ThinkingOption) -> bool | None:
    if thinking is not None and (not isinstance(thinking, int) or not 0 <= thinking <= limits.LENGTH):
        raise UsageError(
            [Option("thinking"), f" is {reprlib.repr(thinking)}: pass True, False or a number of tokens."]
        )
    return None if thinking is None else bool(thinking)


def _chosen(tools: tuple[Tool, ...], choice: Any) -> tuple[tuple[Tool, ...], bool]:
    """The tools that may be called, and whether the choice names one."""
    if choice in (None, "auto", "none") or (choice == "required" and tools):
        return () if choice == "none" else tools, False
    name = choice if isinstance(choice, str) else name_of(choice)
    if chosen := tuple(tool for tool in tools if tool.name == name):
        return chosen, True
    names = reprlib.repr([tool.name for tool in tools])
    fix: list[str | Option]
    fix = [f'"auto", "required", "none" or one of {names}'] if tools else [Option("tools"), " too"]
    raise UsageError([Option("tool_choice"), f" is {reprlib.repr(choice)}: pass ", *fix, "."])
