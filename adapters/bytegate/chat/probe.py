"""What one chat template does, learnt by rendering made-up conversations: once, and only when needed.

What a template puts between the made-up words is its syntax. This file finds what surrounds an answer and its
reasoning, and `call_syntax.py` does the same for tool calls.

    <think>\\nProbethought\\n</think>\\n\\nProbeanswer<|im_end|>
    '- open -'            '- close -'
"""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from bytegate.chat.messages import Call, Message
from bytegate.chat.template import CallStyle, Data, Template
from bytegate_grammars.constraint import Markers
from bytegate_grammars.errors import TemplateRefusal
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.marked_text import TAG
from bytegate_grammars.toolcalls.syntax import Frame, Thinking

if TYPE_CHECKING:
    from bytegate.chat.call_syntax import CallSyntax

QUESTION, ANSWER, THOUGHT, _NOTE = "Probequestion", "Probeanswer", "Probethought", "Probenote"
ASK, REPLY = Message("user", QUESTION), Message("assistant", ANSWER)
CALL = Call("probeid01", "probe_first", {})

# Each with its budget in tokens.
EFFORTS = {"minimal": 128, "low": 512, "medium": 2048, "high": None, "xhigh": None, "max": None}
ThinkingOption = bool | int | str | None
Start = tuple[Frame, Literal["open", "optional", "closed"]]  # The reply's frame, and where its reasoning is.

_SWITCHES = ("enable_thinking", "thinking")
_DIALS = ("reasoning_effort", "thinking_effort")
_THINKING_TAG = re.compile(
    r"[<\[][\w:|/]*(?:think|thought|reasoning|inner)[\w:|]*[>\]]|<channel\|>", re.IGNORECASE
)
# What turns a closing tag into its opening one.
_OPENINGS = (
    ("/", ""),
    ("<channel|>", "<|channel>"),
    ("suffix", "prefix"),
    ("END", "START"),
    ("end", "begin"),
    ("end", "start"),
)
# Some templates build a tag from parts: <|open|>think<|sep|>.
_BUILT_TAG = re.compile(rf"(?:{TAG.pattern})think(?:{TAG.pattern})")
_ANY_TAG = re.compile(f"{_BUILT_TAG.pattern}|{TAG.pattern}")
_LONGEST_PREFIX = 100  # Characters. More before an answer is a message, and no header.
_UNIT = re.compile(rf"{TAG.pattern}|</|\w+|.", re.DOTALL)


def budget_of(thinking: ThinkingOption) -> int | None:
    """The most tokens of reasoning."""
    if isinstance(thinking, str):
        return EFFORTS[thinking]
    return None if isinstance(thinking, bool) else thinking


class _InputForm(NamedTuple):
    """What a template needs in order to render even a plain conversation."""

    as_parts: bool = False  # Content as a list of parts.
    as_list: bool = False  # No tools as a list, in place of None.
    with_reasoning: bool = False  # Empty reasoning in place of none.


class SystemPlaces(NamedTuple):
    """Where a template renders a system message."""

    first: bool
    first_in_any_turn: bool  # Some put it in the user's last message, and drop it if another comes last.
    later: bool


class Probe:
    """A template with one set of the user's variables, which may change its syntax."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self.template, self._variables = template, template.guard(dict(variables))
        vocab = template.vocab
        self.stops = [marked_text.marked(vocab[token].decode(errors="replace")) for token in vocab.eos_ids]
        self._wants_functions = not re.search(r"\btools\b", template.source)

    @cached_property
    def syntax(self) -> "CallSyntax":
        from bytegate.chat.call_syntax import CallSyntax  # Only requests with tools or calls pay for it.

        return CallSyntax(self)

    def render(
        self, data: Data, functions: Sequence[dict[str, Any]], switches: Mapping[str, Any], ask: bool
    ) -> str:
        """Marked text. With `ask`, it ends in the header of a reply."""
        functions, variables = self.template.guard(functions), dict(switches)
        if self._wants_functions:
            variables["functions"] = json.dumps(functions, ensure_ascii=False)
        tools = [{"type": "function", "function": function} for function in functions]
        return self._render(data, tools, self._form, variables | {"add_generation_prompt": ask})

    def attempt(
        self,
        messages: list[Message],
        style: CallStyle | None = None,
        functions: Sequence[dict[str, Any]] = (),
        switches: Mapping[str, Any] | None = None,
        ask: bool = False,
    ) -> str:
        """The rendered conversation, or nothing if the template refuses it."""
        data = self.template.with_calls(messages, style or CallStyle())
        try:
            return self.render(data, functions, self.switches(True) if switches is None else switches, ask)
        except TemplateRefusal:
            return ""

    def tail(self, *arguments: Any, **options: Any) -> str:
        """What `attempt` has after the question."""
        return self.attempt(*arguments, **options).rpartition(QUESTION)[2]

    def _render(self, data: Data, tools: list[Any], form: _InputForm, variables: dict[str, Any]) -> str:
        if form.with_reasoning:
            data = [
                {"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in data
            ]
        if form.as_parts:
            data = [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in data]
        listed = tools if tools or form.as_list else None
        return self.template.render(data, self._variables | variables | {"tools": listed})

    @cached_property
    def _form(self) -> _InputForm:
        def renders(form: _InputForm, *messages: Message) -> bool:
            with suppress(TemplateRefusal):
                return QUESTION in self._render(
                    [*map(self.template.plain, messages)], [], form, {"functions": ""}
                )
            return False

        forms = itertools.starmap(_InputForm, itertools.product((False, True), repeat=2))
        form = next((each for each in forms if renders(each, ASK)), _InputForm())
        return form._replace(with_reasoning=not renders(form, ASK, REPLY, ASK))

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
        return switches | next((way for way in ways if self.attempt([ASK], switches=way, ask=True)), {})

    @cached_property
    def _dial_ends(self) -> tuple[dict[str, str], dict[str, str]]:
        """Where the only switch is an effort: what turns thinking off, and on if it is not by default."""
        lowest = self._quoted("no_think", "none", "minimal") if _DIALS[0] in self.template.source else []
        off = {_DIALS[0]: lowest[0]} if lowest else {}
        if not off or not (unthinking := self.attempt([ASK], switches=off, ask=True)):
            return {}, {}
        is_off = self.attempt([ASK], switches=dict.fromkeys(_SWITCHES, True), ask=True) == unthinking
        return off, {_DIALS[0]: "high"} if is_off else {}

    def _quoted(self, *words: str) -> list[str]:
        return [word for word in words if re.search(f"['\"]{word}['\"]", self.template.source)]

    def ending(self, thinking: ThinkingOption) -> str:
        """How a prompt ends."""
        return self.tail([ASK], switches=self.switches(thinking), ask=True)

    @cached_property
    def takes_system(self) -> SystemPlaces:
        note = Message("system", _NOTE)
        later = self.attempt([Message("system", THOUGHT), ASK, REPLY, note, ASK])
        return SystemPlaces(
            first=_NOTE in self.attempt([note, ASK]),
            first_in_any_turn=_NOTE in self.attempt([note, ASK, REPLY]),
            later=_NOTE in later and THOUGHT in later,
        )

    @cached_property
    def frame(self) -> Frame:
        """What the template writes around an answer, and around reasoning."""
        prompt, answered = self.ending(True), self.tail([ASK, REPLY])
        frame = self._rendered_frame(prompt, answered)
        if prompt == self.tail([ASK]) and marked_text.MARKER.sub("", frame.prefix):
            return Frame(frame.thinking)  # It never asks for a reply, so words before an answer are a header.
        ending = marked_text.MARKER.match(answered.partition(ANSWER)[2])
        if ending and ending[0] not in self.stops and not frame.suffix:
            return frame._replace(wrapper=("", ending[0]))  # The model writes it, and then stops.
        # A prompt may ask the model to put tags around its answer.
        asked = re.search(
            r"(<(response|answer)>)\W*(</\2>)", marked_text.spelled(self.attempt([ASK], ask=True))
        )
        if asked:
            opening, closing = (marked_text.mark_tags(tag, self.template.vocab) for tag in asked.group(1, 3))
            return frame._replace(wrapper=(opening, closing))
        return frame

    def _rendered_frame(self, prompt: str, answered: str) -> Frame:
        source, stops = self.template.source, self.stops
        lead, found, tail = reply_part(prompt, answered).partition(ANSWER)
        if not found:
            return Frame()
        reasoned = [REPLY._replace(reasoning=THOUGHT)]
        if re.search("think|thought|reasoning|tool_plan", source, re.IGNORECASE):
            reasoned.append(Message("assistant", "", THOUGHT, (CALL,)))
        shown = (_shown_thinking(prompt, answered, lead, self.tail([ASK, each])) for each in reasoned)
        thinking = next(filter(None, shown), None) or _mentioned_thinking(prompt, source, self.template.vocab)
        if thinking and any(stop in thinking.open + thinking.close for stop in stops):
            thinking = None
        prefix, suffix = without_block(lead, thinking), until_stop(tail, stops)
        if not prefix.strip() or len(prefix) > _LONGEST_PREFIX or until_stop(prefix, stops) != prefix:
            prefix = ""
        is_closer = suffix.startswith(marked_text.OPEN) and suffix.endswith(marked_text.CLOSE)
        is_opened = prefix or (thinking and _BUILT_TAG.match(thinking.close))
        return Frame(thinking, prefix.lstrip(), suffix if is_opened and is_closer else "")

    def settle(self, prompt: str, option: ThinkingOption, own_tags: tuple[str, ...]) -> tuple[str, Start]:
        """The prompt with any reasoning block that is not wanted closed, and where that leaves the reply.

        `own_tags` are those of the block that the output's grammar writes itself.
        """
        frame, end, is_off = self.frame, prompt[-200:].rstrip(), option is not None and not option
        if own_tags:  # The output is the whole reply. If it opens the block, the prompt must not.
            opening = own_tags[0].strip()
            if len(own_tags) == 2 and end.endswith(opening):
                prompt = prompt.rstrip().removesuffix(opening)
            return prompt, (Frame(), "closed")
        if not (
            frame.thinking and end.endswith(frame.thinking.open.strip())
        ):  # An effort may have its own tag.
            frame = frame._replace(thinking=_opened_thinking(end, self.template.vocab) or frame.thinking)
        thinking = frame.thinking
        if thinking is None or (end.endswith(thinking.close.strip()) and not self._close_is_header):
            return prompt, (frame, "closed")
        if not end.endswith(thinking.open.strip()):
            return prompt, (frame, "closed" if is_off else "optional")
        if is_off:
            return prompt + thinking.close + thinking.gap, (frame, "closed")
        return prompt, (frame, "open")

    @cached_property
    def _close_is_header(self) -> bool:
        """Where reasoning is a message on a channel, what closes it also ends every prompt."""
        thinking = self.frame.thinking
        return bool(thinking and self.ending(True).strip() == thinking.close.strip())


def _shown_thinking(prompt: str, answered: str, lead: str, reasoned: str) -> Thinking | None:
    before, found, after = reply_part(prompt, reasoned).partition(THOUGHT)
    after = after.partition(ANSWER)[0]
    tag = _ANY_TAG.search(after)
    if not found or not tag:
        return None
    if ANSWER not in reasoned:
        after = after[: tag.end()] + re.split(r"\S", after[tag.end() :])[0]
    elif not _BUILT_TAG.match(after):  # What also precedes an answer without reasoning is the answer's.
        prefix = common_suffix(lead, after[tag.end() :]).lstrip()
        after = after.removesuffix(prefix)
    # Either the model opens the block, or the prompt has, perhaps in a way that history repeats.
    header = common_prefix(prompt, answered)
    last_tag = [prompt[tag.start() :] for tag in _ANY_TAG.finditer(prompt)][-1:]
    opening = next((text for text in (before, prompt[len(header) :], *last_tag) if text.strip()), None)
    return Thinking(opening, after.rstrip(), after[len(after.rstrip()) :]) if opening else None


def _mentioned_thinking(prompt: str, source: str, vocab: Markers) -> Thinking | None:
    """Many templates never render reasoning, but name its tags to cut a block out or to open one."""
    pairs = [
        (tag.replace(old, new), tag)
        for tag in _THINKING_TAG.findall(source)
        for old, new in _OPENINGS
        if old in tag
    ]
    if not pairs:
        return _opened_thinking(prompt, vocab)
    return Thinking(*(marked_text.mark_tags(tag, vocab) for tag in pairs[0]))


def _opened_thinking(prompt: str, vocab: Markers) -> Thinking | None:
    """The block of a prompt that ends with a tag such as <think>."""
    end = marked_text.spelled(prompt[-100:]).rstrip()
    for tag in _THINKING_TAG.findall(end)[-1:]:
        if end.endswith(tag) and not any(closing in tag for closing, _ in _OPENINGS):
            return Thinking(*(marked_text.mark_tags(each, vocab) for each in (tag, f"{tag[0]}/{tag[1:]}")))
    return None


def reply_part(prompt: str, whole: str) -> str:
    """What `whole` has in place of the reply that `prompt` asks for. Both start after the question."""
    shared = common_prefix(prompt, whole)
    tags = TAG.findall(prompt[len(shared) :])
    if len(tags) > 1 and tags[-1] in whole:  # The prompt has a message of its own before the reply's header.
        return whole.partition(tags[-1])[2].removeprefix(prompt.rpartition(tags[-1])[2])
    return whole[len(shared) :]


def without_block(text: str, thinking: Thinking | None) -> str:
    """`text` without the empty reasoning block, or half of one, that it may begin with."""
    for tag in (thinking.open, thinking.close) if thinking else ():
        if text.lstrip().startswith(tag.strip()):
            text = text.lstrip().removeprefix(tag.strip())
    return text


def until_stop(text: str, stops: Collection[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def common_prefix(first: str, second: str) -> str:
    """What both begin with, splitting no tag or word."""
    return "".join(_shared(_UNIT.findall(first), _UNIT.findall(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, min(len(first), len(second)))]
