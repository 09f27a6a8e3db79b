"""A model's chat format: conversations to prompts, tools to constraints, and tokens to replies."""

import json
import reprlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from bytegate.chat.messages import Message, read_messages
from bytegate.chat.probe import EFFORTS, Probe, ThinkingOption, budget_of
from bytegate.chat.prompt import Prompt, Start, reasoning_tags, settle
from bytegate.chat.reader import SpecReader, TextReader
from bytegate.chat.template import Template
from bytegate.chat.wording import Wording, sketch_of, with_lead_in, with_request
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars import limits
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import Option, UsageError, VocabularyError, blaming
from bytegate_grammars.toolcalls.marked_text import NAME
from bytegate_grammars.toolcalls.reply import Reader, Reply, to_json
from bytegate_grammars.toolcalls.reply_constraint import ReplyConstraint
from bytegate_grammars.toolcalls.syntax import ReplySpec
from bytegate_grammars.toolcalls.tools import Tool, as_tools, name_of, with_distinct_aliases
from bytegate_grammars.types import as_constraint

Messages = str | Iterable[Any]
Tools = Iterable[Any] | None

_LEAST_ROOM = 32  # Tokens that a lead-in must leave for the output.


class EarlierCalls(NamedTuple):
    """Those that have had their results since the user last spoke."""

    made: list[tuple[str, Any]]  # Each is a name and arguments.
    others: Constraint[Any]  # For a call of any other tool.


class OptionalCalls(NamedTuple):
    """What it takes to withdraw a call."""

    spec: ReplySpec
    finish: list[int]  # The tokens that close a block of calls.
    without: Callable[[], Constraint[Any]]  # For the same reply with no call.


@dataclass(frozen=True)
class Turn:
    """One request: feed `prompt`, sample under `constraint`, and hand the tokens to a `reader()`."""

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

    def __init__(self, template: str | None, vocab: Vocabulary) -> None:
        if not isinstance(template, str | None) or not isinstance(vocab, Vocabulary):
            raise UsageError(
                f"Got a {type(template).__name__} and a {type(vocab).__name__}: "
                "pass the template's text, such as vocab.chat_template, and a Vocabulary."
            )
        self.template, self.vocab = template, vocab
        self._constraint = lru_cache(limits.CACHED_GRAMMARS)(partial(ReplyConstraint, vocab=vocab.table))
        self._probes = lru_cache(8)(partial(_new_probe, vocab))

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.template, self.vocab)

    @property
    def tool_format(self) -> Literal["native", "fallback"]:
        """Whether calls are in the template's own syntax, or in JSON that the system prompt describes."""
        return "native" if self._probe(with_tools=True).native else "fallback"

    @property
    def reasons(self) -> bool:
        """Whether the template has a place for reasoning."""
        return self._probe().frame.thinking is not None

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
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        n_ctx: int | None = None,
        lead_in: bool = True,
    ) -> Turn:
        """With `n_ctx`, the sketch of the output is as full as the context has room for."""
        _check_flag("describe", describe)
        _check_flag("continue_final_message", continue_final_message)
        conversation, answer = read_messages(messages), _as_output(output)
        for image in (image for message in conversation for image in message.images):
            fix = "load a vision model with its projector, as in load(path, mmproj=...), or leave it out"
            raise UsageError(f"{image.place} is an image, and this model reads only text: {fix}.", parameter="messages")
        probe, listed = self._for_tools(tools, thinking, chat_template_kwargs)
        goes_on, own_tags = (
            continue_final_message or conversation[-1].is_prefix,
            reasoning_tags(probe, answer),
        )
        thinking = (thinking or True) if own_tags else thinking
        asked = Prompt(probe, conversation, listed, thinking, goes_on=goes_on, n_ctx=n_ctx, own_tags=own_tags)

        def render(
            choice: Any, answer: Constraint[Any] | None, wording: Wording
        ) -> tuple[list[int], ReplySpec]:
            messages = with_request(conversation, wording.request)
            prompt = replace(asked, messages=messages, in_words=not answer, may_call=choice != "none")
            ids, start = prompt.tokens()
            spec = _spec(probe, start, listed, choice, answer, thinking, parallel_tool_calls)
            if asked.has_calls and not (listed or answer or probe.native):
                spec = replace(spec, calls=probe.calls)  # It would copy our tags from the history.
            if goes_on and (probe.frame.prefix or (spec.calls and spec.calls.bare)):
                spec = replace(spec, tools=(), required=False)  # Here a call could only have come first.
            return ids, spec

        make = partial(self._turn, asked)
        sketch = sketch_of(answer, n_ctx) if answer and describe else Wording()
        if answer and listed and tool_choice in (None, "auto") and not (goes_on or own_tags):
            ids, spec = render("auto", None, Wording())
            either = make(ids, replace(spec, output=answer))
            # A bare call begins as a JSON answer may, so only a grammar of both can tell them apart.
            free = either if spec.calls and spec.calls.bare else make(ids, spec)
            return replace(either, without_output=free, answer=make(*render("none", answer, sketch)))

        may_lead_in = (
            lead_in and describe and self.template and not listed and conversation[-1].role == "user"
        )
        if answer and may_lead_in and not own_tags and (wording := with_lead_in(answer, n_ctx)):
            with suppress(VocabularyError):  # It cannot spell our words.
                ids, spec = render(tool_choice, answer, wording)
                ids += self.vocab.encode(wording.lead_in)
                if spec.is_plain and (n_ctx is None or len(ids) + _LEAST_ROOM < n_ctx):
                    return replace(make(ids, spec), ends_inside_reply=True, has_lead_in=True)
        return make(*render(tool_choice, answer, sketch))

    def render(
        self, messages: Messages, *, tools: Tools = (), output: object = None, thinking: ThinkingOption = None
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

    def _turn(self, asked: Prompt, ids: list[int], spec: ReplySpec) -> Turn:
        if spec.is_plain:
            return replace(plain_turn(self.vocab, ids, spec.output), ends_inside_reply=asked.goes_on)
        taken = {call.id for message in asked.messages for call in message.calls}
        reader = partial(SpecReader, self.vocab.table, spec, ids, taken)
        turn = Turn(ids, self._constraint(spec), spec.output, reader, asked.goes_on)
        if spec.calls and spec.tools and not spec.required:
            without = partial(self._constraint, replace(spec, tools=()))
            return replace(
                turn,
                optional_calls=OptionalCalls(spec, asked.probe.template.encode(spec.calls.finish), without),
            )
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
        before, _, after = probe.calls.heads[0].strip().partition(NAME)  # An answer may begin like a call.
        reserved = probe.frame.prefix.strip().removeprefix(before).removesuffix(after)
        return probe, with_distinct_aliases(listed, reserved)

    def _usual_spec(
        self, tools: Tools, tool_choice: Any, output: object, thinking: ThinkingOption, parallel: bool
    ) -> ReplySpec:
        probe, listed = self._for_tools(tools, thinking)
        answer = _as_output(output)
        start = settle(probe, probe.ending(thinking), thinking, reasoning_tags(probe, answer))[1]
        return _spec(probe, start, listed, tool_choice, answer, thinking, parallel)


@blaming("chat_template")
def _new_probe(vocab: Vocabulary, template: str | None, variables: str) -> Probe:
    return Probe(Template(template, vocab), json.loads(variables))


def _spec(
    probe: Probe,
    start: Start,
    tools: tuple[Tool, ...],
    tool_choice: Any,
    output: Constraint[Any] | None,
    thinking: ThinkingOption,
    parallel: bool,
) -> ReplySpec:
    _check_flag("parallel_tool_calls", parallel)
    (frame, block), (allowed, named) = start, _chosen(tools, tool_choice)
    budget = None if block == "closed" else budget_of(thinking)
    if not tools:
        return ReplySpec(frame, block, budget, output=output)
    calls = probe.calls if parallel and not named else probe.calls._replace(again=None)
    required = named or tool_choice == "required"
    return ReplySpec(
        frame, block, budget, calls, allowed, required, output, "native" if probe.native else "fallback"
    )


def _calls_since_user(messages: list[Message]) -> list[tuple[str, Any]]:
    since = takewhile(lambda message: message.role != "user", reversed(messages))
    return [(call.name, call.arguments) for message in since for call in message.calls]


@blaming("chat_template_kwargs")
def _as_json(variables: Any) -> str:
    if variables is None:
        return "{}"
    if not isinstance(variables, Mapping) or variables.keys() & {
        "messages",
        "tools",
        "add_generation_prompt",
    }:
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
