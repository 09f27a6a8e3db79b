"""A model's chat format: conversations to prompts, tools to constraints, and tokens to replies."""

import codecs
import hashlib
import json
import reprlib
import secrets
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from bytegate.chat.images import ImageReader
from bytegate.chat.messages import Message, read_messages
from bytegate.chat.probe import EFFORTS, Probe, Start, ThinkingOption, budget_of
from bytegate.chat.rendering import Conversation
from bytegate.chat.template import Template
from bytegate.chat.wording import Wording, sketch_of, with_lead_in, with_request
from bytegate.matching.vocabulary import Vocabulary
from bytegate.vocab.table import Table
from bytegate_grammars import limits
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import (
    GenerationError,
    Option,
    PromptTooLong,
    UsageError,
    VocabularyError,
    blaming,
)
from bytegate_grammars.toolcalls.marked_text import NAME, TAG, spelled
from bytegate_grammars.toolcalls.reply import Delta, Reader, Reply, to_json
from bytegate_grammars.toolcalls.syntax import ReplySpec
from bytegate_grammars.toolcalls.tools import Tool, as_tools, name_of, with_distinct_aliases
from bytegate_grammars.types import as_constraint

Tools = Iterable[Any] | None

_LEAST_ROOM = 32  # Tokens that a lead-in must leave for the output.
_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class EarlierCalls(NamedTuple):
    """The calls that the model has made since the user last spoke."""

    made: list[tuple[str, Any]]  # Each is a name and arguments.
    others: Constraint[Any]  # For a call of any other tool.


class OptionalCalls(NamedTuple):
    """What it takes to withdraw a call."""

    spec: ReplySpec
    finish: list[int]  # The tokens that close a block of calls.
    without: Callable[[], Constraint[Any]]  # For the same reply with no call.


@dataclass(frozen=True)
class Turn:
    """One turn: feed `prompt`, sample under `constraint`, and hand the tokens to a `reader()`."""

    prompt: list[int]
    constraint: Constraint[Any]
    output: Constraint[Any] | None  # What the answer alone must satisfy.
    reader: Callable[[], Reader]
    ends_inside_reply: bool = False  # The prompt has begun the reply, perhaps in the middle of a token.
    has_lead_in: bool = False  # It has done so with our words.
    # Where the model may call or give an output, `prompt` has no sketch, which would sway its choice.
    without_output: "Turn | None" = None  # The same prompt with free text,
    answer: "Turn | None" = None  # and the turn to take instead once it has begun no call.
    earlier_calls: EarlierCalls | None = None  # Where a call is required.
    optional_calls: OptionalCalls | None = None  # Where none is.


def plain_turn(vocab: Vocabulary, token_ids: Sequence[int], output: object = None) -> Turn:
    """A turn without a template: the whole reply is the answer."""
    answer = _as_output(output)
    return Turn(list(token_ids), answer or FREE_TEXT, answer, partial(TextReader, vocab.table, answer))


class ChatFormat:
    """A Jinja chat template over a vocabulary. Without a template, the messages' texts are simply joined.

    `turn` does all of a request at once. `render`, `constraint` and `parse` are its parts: give them the
    same options.
    """

    def __init__(
        self,
        template: str | None,
        vocab: Vocabulary,
        vision: ImageReader | None = None,
    ) -> None:
        if not isinstance(template, str | None) or not isinstance(vocab, Vocabulary):
            raise UsageError(
                f"Got a {type(template).__name__} and a {type(vocab).__name__}: "
                "pass the template's text, such as vocab.chat_template, and a Vocabulary."
            )
        self.template, self.vocab, self._vision = template, vocab, vision
        self._constraint = lru_cache(limits.CACHED_GRAMMARS)(partial(_reply_constraint, vocab.table))
        self._probes = lru_cache(8)(partial(_new_probe, vocab))

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.template, self.vocab)

    @property
    def tool_format(self) -> Literal["native", "fallback"]:
        """Whether calls are in the template's own syntax, or in JSON that the system prompt describes."""
        return "native" if self._probe(with_tools=True).syntax.is_native else "fallback"

    @property
    def reasons(self) -> bool:
        """Whether the template has a place for reasoning."""
        return self._probe().frame.thinking is not None

    def turn(
        self,
        messages: Any,
        *,
        tools: Tools = (),
        tool_choice: Any = "auto",
        output: object = None,
        thinking: ThinkingOption = None,
        parallel_tool_calls: bool = True,
        describe: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        n_ctx: int | None = None,
        lead_in: bool = True,
    ) -> Turn:
        """With `n_ctx`, the sketch of the output is as full as the context has room for."""
        _check_flag("describe", describe)
        _check_flag("continue_final_message", continue_final_message)
        _check_flag("parallel_tool_calls", parallel_tool_calls)
        read = read_messages(messages)
        answer = _as_output(output)
        probe, listed = self._for_tools(tools, thinking, chat_template_kwargs)
        own_tags = _own_tags(probe, answer)
        goes_on = continue_final_message or read[-1].is_prefix
        if own_tags and not thinking:
            thinking = True
        asked = Conversation(
            probe, read, self._images(read, n_ctx), listed, thinking, own_tags, goes_on, n_ctx
        )
        render, make = partial(_render, asked, parallel_tool_calls), partial(self._turn, asked)
        sketch = sketch_of(answer, n_ctx) if answer and describe else Wording()
        if (
            asked.images
            and self._vision
            and answer
            and answer.is_json
            and not self._vision.follows_sketches()
        ):
            sketch = Wording()

        if answer and listed and tool_choice in (None, "auto") and not (goes_on or own_tags):
            ids, spec = render("auto", None, Wording())
            either = make(ids, replace(spec, output=answer))
            # A bare call begins as a JSON answer may, so only a grammar of both can tell them apart.
            free = either if spec.calls and spec.calls.bare else make(ids, spec)
            return replace(either, without_output=free, answer=make(*render("none", answer, sketch)))

        may_lead_in = lead_in and describe and self.template and not (listed or own_tags)
        if answer and may_lead_in and read[-1].role == "user" and (wording := with_lead_in(answer, n_ctx)):
            with suppress(VocabularyError):  # It cannot spell our words.
                ids, spec = render(tool_choice, answer, wording)
                ids += self.vocab.encode(wording.lead_in)
                if spec.is_plain and (n_ctx is None or len(ids) + _LEAST_ROOM < n_ctx):
                    return replace(make(ids, spec), ends_inside_reply=True, has_lead_in=True)
        return make(*render(tool_choice, answer, sketch))

    def render(
        self, messages: Any, *, tools: Tools = (), output: object = None, thinking: ThinkingOption = None
    ) -> list[int]:
        """The prompt's token ids. With `output`, the prompt tells the model its shape."""
        return self.turn(messages, tools=tools, output=output, thinking=thinking).prompt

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
        _check_flag("parallel_tool_calls", parallel_tool_calls)
        spec = self._usual_spec(tools, tool_choice, output, thinking, parallel_tool_calls)
        return spec.output or FREE_TEXT if spec.is_plain else self._constraint(spec)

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
        spec = self._usual_spec(tools, "auto", output, thinking, True)
        reader = SpecReader(self.vocab.table, spec, [secrets.randbits(64)])
        stop = next((index for index, token in enumerate(ids) if token in self.vocab.eos_ids), None)
        reader.read(ids[:stop])
        return reader.reply(complete=True) if stop is not None else reader.reply_so_far()

    @blaming("messages")
    def _images(self, messages: list[Message], n_ctx: int | None) -> dict[str, list[int]]:
        """The ids of each image, by its placeholder."""
        images = [image for message in messages for image in message.images]
        found: dict[str, list[int]] = {}
        for image in images:
            if self._vision is None:
                problem = f"{image.place} is an image, and this model reads only text: "
                fix = "give bytegate.load a GGUF file's path, and its projector as "
                or_else = ". An attached Llama needs a chat_handler instead."
                raise UsageError([problem, fix, Option("mmproj"), or_else], parameter="messages")
            found[image.placeholder] = self._vision.tokenize(image)
            count = sum(map(len, found.values()))
            if n_ctx is not None and count >= n_ctx:  # The others need not be decoded.
                raise PromptTooLong(count * len(images) // len(found), n_ctx, is_estimate=True)
        return found

    def _turn(self, asked: Conversation, ids: list[int], spec: ReplySpec) -> Turn:
        if spec.is_plain:
            return replace(plain_turn(self.vocab, ids, spec.output), ends_inside_reply=asked.goes_on)
        taken = {call.id for message in asked.messages for call in message.calls}
        reader = partial(SpecReader, self.vocab.table, spec, ids, taken)
        turn = Turn(ids, self._constraint(spec), spec.output, reader, asked.goes_on)
        if spec.calls and spec.tools and not spec.required:
            without = partial(self._constraint, replace(spec, tools=()))
            finish = asked.probe.template.encode(spec.calls.finish)
            return replace(turn, optional_calls=OptionalCalls(spec, finish, without))
        if spec.required and (made := _calls_since_user(asked.messages)):
            others = tuple(tool for tool in spec.tools if tool.name not in dict(made))
            if others:
                constraint = self._constraint(replace(spec, tools=others))
                return replace(turn, earlier_calls=EarlierCalls(made, constraint))
        return turn

    def _probe(self, with_tools: bool = False, variables: str = "{}") -> Probe:
        is_own = with_tools and self.template == self.vocab.chat_template
        return self._probes((is_own and self.vocab.table.tool_template) or self.template, variables)

    def _for_tools(
        self, tools: Tools, thinking: ThinkingOption, variables: Any = None
    ) -> tuple[Probe, tuple[Tool, ...]]:
        """A template's variables may change its syntax, so each set of them is probed apart."""
        _check_thinking(thinking)
        listed = as_tools(tools)
        probe = self._probe(bool(listed), _as_json(variables))
        if not listed:
            return probe, ()
        before, _, after = (
            probe.syntax.calls.heads[0].strip().partition(NAME)
        )  # An answer may begin like a call.
        reserved = probe.frame.prefix.strip().removeprefix(before).removesuffix(after)
        return probe, with_distinct_aliases(listed, reserved)

    def _usual_spec(
        self, tools: Tools, tool_choice: Any, output: object, thinking: ThinkingOption, parallel: bool
    ) -> ReplySpec:
        probe, listed = self._for_tools(tools, thinking)
        answer = _as_output(output)
        start = probe.settle(probe.ending(thinking), thinking, _own_tags(probe, answer))[1]
        return _spec(probe, start, listed, tool_choice, answer, thinking, parallel)


@blaming("chat_template")
def _new_probe(vocab: Vocabulary, template: str | None, variables: str) -> Probe:
    return Probe(Template(template, vocab), json.loads(variables))


def _reply_constraint(table: Table, spec: ReplySpec) -> Constraint[Any]:
    from bytegate_grammars.toolcalls.reply_constraint import ReplyConstraint  # A plain answer needs none.

    return ReplyConstraint(spec, table)


def _render(
    asked: Conversation, parallel: bool, tool_choice: Any, output: Constraint[Any] | None, wording: Wording
) -> tuple[list[int], ReplySpec]:
    """The prompt with our wording, and what may follow it."""
    probe, tools = asked.probe, asked.tools
    messages, may_call = with_request(asked.messages, wording.request), bool(tools) and tool_choice != "none"
    ids, start = replace(asked, messages=messages, in_words=not output, may_call=may_call).tokens()
    spec = _spec(probe, start, tools, tool_choice, output, asked.thinking, parallel)
    if asked.has_calls and not (tools or output or probe.syntax.is_native):
        spec = replace(spec, calls=probe.syntax.calls)  # The model would copy our tags from the history.
    if asked.goes_on and (probe.frame.prefix or (spec.calls and spec.calls.bare)):
        spec = replace(spec, tools=(), required=False)  # Here a call could only have come first.
    return ids, spec


def _spec(
    probe: Probe,
    start: Start,
    tools: tuple[Tool, ...],
    tool_choice: Any,
    output: Constraint[Any] | None,
    thinking: ThinkingOption,
    parallel: bool,
) -> ReplySpec:
    (frame, block), (allowed, named) = start, _chosen(tools, tool_choice)
    budget = None if block == "closed" else budget_of(thinking)
    if not tools:
        return ReplySpec(frame, block, budget, output=output)
    syntax, required = probe.syntax, named or tool_choice == "required"
    calls = syntax.calls if parallel and not named else syntax.calls._replace(again=None)
    kind: Any = "native" if syntax.is_native else "fallback"
    return ReplySpec(frame, block, budget, calls, allowed, required, output, kind)


@blaming("output")
def _own_tags(probe: Probe, output: Constraint[Any] | None) -> tuple[str, ...]:
    """The tags of the template's reasoning that `output` writes itself, if the closing one is among them."""
    if output is None or output.labels or output.is_json or not (thinking := probe.frame.thinking):
        return ()

    def is_named(text: str) -> bool:
        return output.names(spelled(next(iter(TAG.findall(text)), text)), probe.template.vocab.table)

    return tuple(filter(is_named, (thinking.open, thinking.close))) if is_named(thinking.close) else ()


def _calls_since_user(messages: list[Message]) -> list[tuple[str, Any]]:
    since = takewhile(lambda message: message.role != "user", reversed(messages))
    return [(call.name, call.arguments) for message in since for call in message.calls]


@blaming("chat_template_kwargs")
def _as_json(variables: Any) -> str:
    if variables is None:
        return "{}"
    if not isinstance(variables, Mapping) or variables.keys() & _OUR_VARIABLES:
        fix = "pass a dict of variables other than messages, tools and add_generation_prompt"
        raise UsageError([Option("chat_template_kwargs"), f" is {reprlib.repr(variables)}: {fix}."])
    return to_json(dict(variables))


@blaming("output")
def _as_output(output: object) -> Constraint[Any] | None:
    return None if output is None else as_constraint(output)


def _check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise UsageError([Option(name), f" is {reprlib.repr(value)}: pass True or False."])


def _check_thinking(thinking: ThinkingOption) -> None:
    is_count = isinstance(thinking, int) and 0 <= thinking <= limits.LENGTH
    if not (is_count or thinking in (None, *EFFORTS)):
        fix = f"pass True, False, a number of tokens or one of {', '.join(EFFORTS)}"
        raise UsageError([Option("thinking"), f" is {reprlib.repr(thinking)}: {fix}."])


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


class TextReader:
    """For a reply that is all answer."""

    def __init__(self, table: Table, output: Constraint[Any] | None) -> None:
        self._table, self._output = table, output
        self._texts: list[str] = []
        self._rest = b""

    def read(self, token_ids: Iterable[int]) -> Delta:
        table, data = self._table, self._rest
        for token in _checked(table, token_ids):
            if token not in table.eos_ids:
                data += table.pieces[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._rest = data[used:]
        self._texts.append(text)
        return Delta(text)

    def reply(self, complete: bool = True) -> Reply:
        text = "".join(self._texts)
        value = self._output.parse(text) if complete and self._output is not None else None
        return Reply(text, value=value, complete=complete)


class SpecReader:
    """For a reply that may hold reasoning or calls. Ids follow from `seed`, so a run can be repeated."""

    def __init__(
        self, table: Table, spec: ReplySpec, seed: Sequence[int], taken: Container[str] = ()
    ) -> None:
        from bytegate_grammars.toolcalls.parser import Collector  # A plain answer needs none.

        self._table, self._seed, self._taken = table, seed, taken
        self._collector = Collector(spec, self._call_id)

    def read(self, token_ids: Iterable[int]) -> Delta:
        table, collector = self._table, self._collector
        for token in _checked(table, token_ids):
            if token in table.eos_ids:
                collector.end()
            else:
                collector.feed(table.pieces[token], table.kinds[token] != 0)
        return collector.delta()

    def reply(self, complete: bool = True) -> Reply:
        return self._collector.reply(complete)

    def reply_so_far(self) -> Reply:
        """For tokens without a stop token, which may or may not be the whole reply."""
        collector = self._collector
        if collector.thinking or collector.in_call:
            return collector.reply(complete=False)
        try:
            return collector.reply(complete=True)
        except GenerationError:
            if collector.has_called:
                raise
            return collector.reply(complete=False)

    def _call_id(self, index: int, written: str | None) -> str:
        """The model's own id where it can be kept, so that the next prompt repeats its tokens."""
        if written and not written.isdigit() and written not in self._taken:
            return written
        return hashlib.sha256(repr((index, self._seed)).encode()).hexdigest()[:9]


def _checked(table: Table, token_ids: Iterable[int]) -> list[int]:
    size = len(table.pieces)
    return [
        token if type(token) is int and 0 <= token < size else table.resolve(token) for token in token_ids
    ]
