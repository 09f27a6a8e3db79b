"""What one template does, learnt by rendering made-up conversations: once, and only when needed."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from bytegate.chat import derive, template_data
from bytegate.chat.derive import ANSWER, FIRST, IDS, QUESTION, SECOND, THOUGHT, Unreadable
from bytegate.chat.messages import Call, Message
from bytegate.chat.template import Template
from bytegate.chat.template_data import CallStyle, SystemPlaces
from bytegate_grammars.errors import ConstraintError, GenerationError, TemplateRefusal, VocabularyError
from bytegate_grammars.toolcalls import marked_text, syntax
from bytegate_grammars.toolcalls.collector import Collector
from bytegate_grammars.toolcalls.reply_constraint import ReplyConstraint
from bytegate_grammars.toolcalls.syntax import Calls, Frame, ReplySpec
from bytegate_grammars.toolcalls.tools import Tool, as_tools

_ASK = Message("user", QUESTION)
_NOTE, _RESULT, _DESCRIPTION = "Probenote", "Proberesult", "Probedescription"
_SWITCHES = ("enable_thinking", "thinking")
_DIALS = ("reasoning_effort", "thinking_effort")
# A derived syntax is trusted only if these arguments come back from the template unchanged.
_TRIAL = {
    "text": 'a "b" \\ é\n{c} <&',
    "count": -7,
    "flag": False,
    "items": [1.5, "x, y", {"deep": [True, None]}],
}

# Each with its budget in tokens.
EFFORTS = {"minimal": 128, "low": 512, "medium": 2048, "high": None, "xhigh": None, "max": None}
ThinkingOption = bool | int | str | None


def budget_of(thinking: ThinkingOption) -> int | None:
    return (
        EFFORTS[thinking] if isinstance(thinking, str) else None if isinstance(thinking, bool) else thinking
    )


class _Habits(NamedTuple):
    """What a template needs in order to render even a plain conversation."""

    as_parts: bool = False  # Content as a list of parts.
    as_list: bool = False  # No tools as a list, in place of None.
    with_reasoning: bool = False  # Empty reasoning in place of none.


class Native(NamedTuple):
    """A model's own syntax for calls."""

    calls: Calls
    style: CallStyle | None  # None if the template only asks for calls, and renders none.


class Probe:
    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self.template, self._variables = template, template.guard(dict(variables))
        self._stops = [
            marked_text.marked(template.vocab[token].decode(errors="replace"))
            for token in template.vocab.eos_ids
        ]
        self._wants_functions = not re.search(r"\btools\b", template.source)

    def render(
        self,
        data: list[dict[str, Any]],
        functions: Sequence[dict[str, Any]] = (),
        switches: Mapping[str, Any] = {},
        ask: bool = True,
    ) -> str:
        functions, variables = self.template.guard(functions), dict(switches)
        if self._wants_functions:
            variables["functions"] = json.dumps(functions, ensure_ascii=False)
        tools = [{"type": "function", "function": function} for function in functions]
        return self._render(data, tools, self._habits, variables | {"add_generation_prompt": ask})

    def _render(
        self, data: list[dict[str, Any]], tools: list[Any], habits: _Habits, variables: dict[str, Any]
    ) -> str:
        as_parts, as_list, with_reasoning = habits
        if with_reasoning:
            data = [
                {"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in data
            ]
        if as_parts:
            data = [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in data]
        return self.template.render(
            data, self._variables | variables | {"tools": tools if tools or as_list else None}
        )

    @cached_property
    def _habits(self) -> _Habits:
        def renders(habits: _Habits, *messages: Message) -> bool:
            with suppress(TemplateRefusal):
                data = template_data.write(list(messages), CallStyle(), self.template.guard)
                return QUESTION in self._render(data, [], habits, {"functions": ""})
            return False

        ways = itertools.starmap(_Habits, itertools.product((False, True), repeat=2))
        habits = next((each for each in ways if renders(each, _ASK)), _Habits())
        return habits._replace(with_reasoning=not renders(habits, _ASK, Message("assistant", ANSWER), _ASK))

    def switches(self, thinking: ThinkingOption) -> dict[str, Any]:
        """The variables that tell this template how much to think."""
        if thinking is None:
            return {}
        switches: dict[str, Any] = dict.fromkeys(_SWITCHES, bool(thinking))
        if not thinking or budget_of(thinking):
            switches["thinking_budget"] = budget_of(thinking) or 0
        off, on = self._dial_ends
        if not isinstance(thinking, str):
            return switches | (on if thinking else off)
        # Any template knows low, medium and high, unless it refuses one. It names the others that it knows.
        usual = "low" if thinking == "minimal" else thinking if EFFORTS[thinking] else "high"
        ways = (dict.fromkeys(_DIALS, each) for each in (*self._quoted(thinking), usual, "high"))
        return switches | next((way for way in ways if self._attempt([_ASK], switches=way, ask=True)), {})

    @cached_property
    def _dial_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """Where the only switch is an effort: what turns thinking off, and on if it is not by default."""
        lowest = self._quoted("no_think", "none", "minimal") if _DIALS[0] in self.template.source else []
        off = {_DIALS[0]: lowest[0]} if lowest else {}
        if not off or not (unthinking := self._attempt([_ASK], switches=off, ask=True)):
            return {}, {}
        is_off = self._attempt([_ASK], switches=dict.fromkeys(_SWITCHES, True), ask=True) == unthinking
        return off, {_DIALS[0]: "high"} if is_off else {}

    def _quoted(self, *words: str) -> list[str]:
        return [word for word in words if re.search(f"['\"]{word}['\"]", self.template.source)]

    def ending(self, thinking: ThinkingOption) -> str:
        """How a prompt ends."""
        return self._tail([_ASK], switches=self.switches(thinking), ask=True)

    @cached_property
    def takes_system(self) -> SystemPlaces:
        note, answer = Message("system", _NOTE), Message("assistant", ANSWER)
        later = self._attempt([Message("system", THOUGHT), _ASK, answer, note, _ASK])
        return SystemPlaces(
            first=_NOTE in self._attempt([note, _ASK]),
            first_in_any_turn=_NOTE in self._attempt([note, _ASK, answer]),
            later=_NOTE in later and THOUGHT in later,
        )

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template lists tools, and asks for no syntax that we cannot read."""
        is_listed = _DESCRIPTION in self._attempt([_ASK], tools=True)
        return is_listed and bool(self.native or FIRST not in self._calls(CallStyle(), {}))

    @cached_property
    def shows_results(self) -> bool:
        return _RESULT in self._attempt([_ASK, Message("assistant", ANSWER), Message("tool", _RESULT)])

    @cached_property
    def frame(self) -> Frame:
        answer = Message("assistant", ANSWER)
        reasoned = [answer._replace(reasoning=THOUGHT)]
        if re.search("think|thought|reasoning|tool_plan", self.template.source, re.IGNORECASE):
            reasoned.append(Message("assistant", "", THOUGHT, (Call(IDS[0], FIRST, {}),)))
        tails = [self._tail([_ASK, message], CallStyle()) for message in (answer, *reasoned)]
        template, prompt = self.template, self.ending(True)
        frame = derive.derive_frame(prompt, tails[0], tails[1:], template.source, template.vocab, self._stops)
        if prompt == self._tail([_ASK]) and marked_text.MARKER.sub("", frame.prefix):
            return Frame(frame.thinking)  # It never asks for a reply, so words before an answer are a header.
        wrapper = derive.asked_wrapper(self._attempt([_ASK], ask=True), template.vocab)
        ending = marked_text.MARKER.match(tails[0].partition(ANSWER)[2])
        if (
            ending and ending[0] not in self._stops and not frame.suffix
        ):  # The model writes it, and then stops.
            wrapper = "", ending[0]
        return frame._replace(wrapper=wrapper) if wrapper else frame

    @cached_property
    def close_is_header(self) -> bool:
        thinking = self.frame.thinking
        return bool(thinking and self.ending(True).strip() == thinking.close.strip())

    @cached_property
    def native(self) -> Native | None:
        """None if the template neither renders calls that come back as they went in, nor asks for any."""
        for text_arguments, no_text, ids in itertools.product((False, True), ("", None), ("short", "named")):
            style = CallStyle(text_arguments, no_text, ids)
            try:
                calls = derive.derive_calls(
                    lambda *each, style=style: self._calls(style, *each), self.template.vocab
                )
                self._check(calls, style)
                after_answer = self._head_after_answer(calls, style)
                return Native(calls._replace(after_answer=after_answer), self._refined(style, calls))
            except (Unreadable, ConstraintError, GenerationError, VocabularyError):
                continue
        prompt = self._attempt([_ASK], tools=True)
        asked = derive.asked_calls(prompt, self.template.vocab) if _DESCRIPTION in prompt else None
        return Native(asked, None) if asked else None

    @cached_property
    def calls(self) -> Calls:
        return self.native.calls if self.native else syntax.fallback(self.template.vocab)

    def _check(self, calls: Calls, style: CallStyle) -> None:
        """Raises unless the grammar accepts the template's own calls, and the parser reads them back."""
        if not calls.trigger and not self.frame.prefix:
            raise Unreadable  # Nothing would tell a call from an answer.
        if self.frame.prefix and calls.heads[0].startswith(self.frame.prefix):
            raise Unreadable  # That is an empty answer, which the model would not write.
        # Templates write Python's quotes around a string, but few of them escape it as Python does.
        trial = (
            _TRIAL | {"text": "a, é\n{c}"} if calls.fields and calls.fields.notation.quote == "'" else _TRIAL
        )
        expected = [trial, {}] if calls.again else [trial]
        spec = ReplySpec(self.frame, calls=calls, tools=_probe_tools(), required=True)
        vocab, tokens = self.template.vocab, self.template.encode(self._calls(style, *expected))
        collector = Collector(spec, lambda index, written: "")
        for token in tokens:
            collector.feed(vocab[token], bool(vocab.kind(token)))
        if [call.arguments for call in collector.reply(complete=True).tool_calls] != expected:
            raise Unreadable
        matcher = vocab.matcher(ReplyConstraint(spec, vocab))
        if matcher.count_allowed([*tokens, min(vocab.eos_ids)]) <= len(tokens):
            raise Unreadable

    def _head_after_answer(self, calls: Calls, style: CallStyle) -> str:
        """Where answers have a prefix, a call that follows one is a new message, begun by a marker."""
        both = Message("assistant", ANSWER, calls=(Call(IDS[0], FIRST, {}),))
        joint, found, _ = (
            self._tail([_ASK, both], style).partition(self.frame.prefix + ANSWER)[2].partition(FIRST)
        )
        is_next = self.frame.prefix and found and joint.startswith(marked_text.OPEN)
        is_next = is_next and derive.until_stop(joint, self._stops) == joint
        return joint + "".join(calls.heads[0].partition(marked_text.NAME)[1:]) if is_next else ""

    def _refined(self, style: CallStyle, calls: Calls) -> CallStyle:
        def after_result(style: CallStyle, text: str = "", call_id: str = IDS[0]) -> str:
            call = Call(call_id, FIRST, {})
            turn = [Message("assistant", text, THOUGHT, (call,)), Message("tool", _RESULT, answers=call)]
            return self._tail([_ASK, *turn], style, tools=True, ask=True)

        result = after_result(style)
        if _RESULT not in result:
            raise Unreadable
        if f"functions.{FIRST}:" in result:  # Its results name their calls that way too.
            style = style._replace(ids="named")
        elif style.ids == "short" and after_result(style._replace(ids="given"), call_id="call_0"):
            style = style._replace(ids="given")
        with_text = bool(re.search(f"{ANSWER}.*{FIRST}", after_result(style, ANSWER), re.DOTALL))
        return style._replace(parallel=calls.again is not None, with_text=with_text)

    def _calls(self, style: CallStyle, *arguments: dict[str, Any]) -> str:
        return self.written(tuple(map(Call, IDS, (FIRST, SECOND), arguments)), style)

    def written(self, calls: tuple[Call, ...], style: CallStyle) -> str:
        """The template's own text for these calls, without reasoning or a stop token."""
        whole = self._tail([_ASK, Message("assistant", "", calls=calls)], style, tools=True)
        prompt, answered = self._with_tools
        text = derive.without_block(derive.reply_part(prompt, whole), self.frame.thinking)
        if self.frame.suffix:  # This model closes what it opens, before it stops.
            return derive.until_stop(text, self._stops)
        ending = answered.partition(ANSWER)[2]
        text = text.removesuffix(derive.common_suffix(text, ending))
        # What ends an answer ends the calls too, even if this vocabulary does not stop at it.
        head, name, rest = derive.until_stop(text, self._stops).partition(calls[0].name)
        return head + name + derive.until_stop(rest, marked_text.TAG.findall(ending)[-1:])

    @cached_property
    def _with_tools(self) -> tuple[str, str]:
        return self._tail([_ASK], tools=True, ask=True), self._tail(
            [_ASK, Message("assistant", ANSWER)], tools=True
        )

    def _tail(self, *arguments: Any, **options: Any) -> str:
        return self._attempt(*arguments, **options).rpartition(QUESTION)[2]

    def _attempt(
        self,
        messages: list[Message],
        style: CallStyle | None = None,
        tools: bool = False,
        switches: Mapping[str, Any] | None = None,
        ask: bool = False,
    ) -> str:
        """The rendered conversation, or nothing if the template refuses it."""
        try:
            return self.render(
                template_data.write(messages, style or CallStyle(), self.template.guard),
                [tool.declared for tool in _probe_tools()] if tools else (),
                self.switches(True) if switches is None else switches,
                ask,
            )
        except TemplateRefusal:
            return ""


def _probe_tools() -> tuple[Tool, ...]:
    types = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
    properties = {key: {"type": name, "description": "A value."} for key, name in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return as_tools(
        {"name": name, "description": _DESCRIPTION, "parameters": parameters} for name in (FIRST, SECOND)
    )
