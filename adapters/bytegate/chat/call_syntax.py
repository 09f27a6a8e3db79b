"""How a model writes tool calls, worked out from how its template renders made-up ones.

<tool_call>\\n{"name": "probe_first", "arguments": {}}\\n</tool_call>
'-------------- head -------------------------'  '--- end ---'
"""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from bytegate.chat.messages import Call, Message
from bytegate.chat.probe import (
    ANSWER,
    ASK,
    CALL,
    REPLY,
    THOUGHT,
    Probe,
    common_prefix,
    common_suffix,
    reply_part,
    until_stop,
    without_block,
)
from bytegate.chat.template import CallStyle
from bytegate_grammars.constraint import Markers
from bytegate_grammars.errors import ConstraintError, GenerationError, VocabularyError
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.marked_text import ID, NAME, TAG
from bytegate_grammars.toolcalls.parser import Collector
from bytegate_grammars.toolcalls.reply_constraint import ReplyConstraint
from bytegate_grammars.toolcalls.syntax import Calls, Fields, Notation, ReplySpec, fallback
from bytegate_grammars.toolcalls.tools import as_tools

FIRST, SECOND = CALL.name, "probe_second"
IDS = (CALL.id, "probeid02")
_RESULT, _DESCRIPTION = "Proberesult", "Probedescription"
# Keys are in alphabetical order, since some templates sort them.
_SCALARS = {"keya": "texta", "keyb": "textb", "keyc": 70001, "keyd": 70002}
# A derived syntax is trusted only if these arguments come back from the template unchanged.
_TRIAL = {
    "text": 'a "b" \\ é\n{c} <&',
    "count": -7,
    "flag": False,
    "items": [1.5, "x, y", {"deep": [True, None]}],
}
_CALL_EXAMPLE = re.compile(
    rf'(?P<open>(?:{TAG.pattern})\s*\[?)\{{"name": [^\n]*?"(?P<key>arguments|parameters)": [^\n]*?\}}'
    rf"(?P<close>\]?\s*(?:{TAG.pattern}))"
)
_LIST_AFTER_TAG = re.compile(rf"({TAG.pattern}) followed by a JSON list")

Arguments = dict[str, Any]
# The assistant's part of a rendered conversation in which it calls FIRST, or FIRST and SECOND.
RenderCalls = Callable[..., str]


class Unreadable(Exception):
    """The template's calls follow no pattern that we know."""


class CallSyntax:
    """A model's own syntax, if its template renders calls that come back as they went in, or asks for any.

    Otherwise `calls` is our fallback.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe, self._vocab = probe, probe.template.vocab
        types = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
        properties = {key: {"type": name, "description": "A value."} for key, name in types.items()}
        parameters = {"type": "object", "properties": properties, "required": []}
        self._tools = as_tools(
            {"name": name, "description": _DESCRIPTION, "parameters": parameters} for name in (FIRST, SECOND)
        )
        functions = [tool.declared for tool in self._tools]
        self._tail = partial(probe.tail, functions=functions)
        self._prompt, self._answered = self._tail([ASK], ask=True), self._tail([ASK, REPLY])

        listing = probe.attempt([ASK], functions=functions)
        is_listed = _DESCRIPTION in listing
        calls, self.style = self._rendered_syntax()  # The style is None unless the template renders calls.
        if calls is None and is_listed:
            calls = _asked_calls(listing, self._vocab)
        self.is_native, self.calls = calls is not None, calls or fallback(self._vocab)
        # Its list of tools is of no use if it comes with a syntax that we cannot read.
        self.shows_tools = is_listed and (self.is_native or FIRST not in self._calls(CallStyle(), {}))
        self.shows_results = _RESULT in probe.attempt([ASK, REPLY, Message("tool", _RESULT)])

    def written(self, calls: tuple[Call, ...], style: CallStyle) -> str:
        """The template's own text for these calls, without reasoning or a stop token."""
        frame, stops = self._probe.frame, self._probe.stops
        whole = self._tail([ASK, Message("assistant", "", calls=calls)], style)
        text = without_block(reply_part(self._prompt, whole), frame.thinking)
        if frame.suffix:  # This model closes what it opens, before it stops.
            return until_stop(text, stops)
        ending = self._answered.partition(ANSWER)[2]
        text = text.removesuffix(common_suffix(text, ending))
        # What ends an answer ends the calls too, even if this vocabulary does not stop at it.
        head, name, rest = until_stop(text, stops).partition(calls[0].name)
        return head + name + until_stop(rest, TAG.findall(ending)[-1:])

    def _calls(self, style: CallStyle, *arguments: Arguments) -> str:
        return self.written(tuple(map(Call, IDS, (FIRST, SECOND), arguments)), style)

    def _rendered_syntax(self) -> tuple[Calls | None, CallStyle | None]:
        for each in itertools.product((False, True), ("", None), ("short", "named")):
            style = CallStyle(*each)
            try:
                calls = _derive_calls(partial(self._calls, style), self._vocab)
                self._check(calls, style)
                after_answer = self._head_after_answer(calls, style)
                return calls._replace(after_answer=after_answer), self._refined(style, calls)
            except (Unreadable, ConstraintError, GenerationError, VocabularyError):
                continue
        return None, None

    def _check(self, calls: Calls, style: CallStyle) -> None:
        """Raises unless the grammar accepts the template's own calls, and the parser reads them back."""
        frame, vocab = self._probe.frame, self._vocab
        if not calls.trigger and not frame.prefix:
            raise Unreadable  # Nothing would tell a call from an answer.
        if frame.prefix and calls.heads[0].startswith(frame.prefix):
            raise Unreadable  # That is an empty answer, which the model would not write.
        trial = _TRIAL
        if calls.fields and calls.fields.notation.quote == "'":  # Few templates escape it as Python does.
            trial = _TRIAL | {"text": "a, é\n{c}"}
        expected = [trial, {}] if calls.again else [trial]
        spec = ReplySpec(frame, calls=calls, tools=self._tools, required=True)
        tokens = self._probe.template.encode(self._calls(style, *expected))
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
        prefix = self._probe.frame.prefix
        both = self._probe.tail([ASK, REPLY._replace(calls=(CALL,))], style)
        joint, found, _ = both.partition(prefix + ANSWER)[2].partition(FIRST)
        is_next = prefix and found and joint.startswith(marked_text.OPEN)
        if not is_next or until_stop(joint, self._probe.stops) != joint:
            return ""
        return joint + "".join(calls.heads[0].partition(NAME)[1:])

    def _refined(self, style: CallStyle, calls: Calls) -> CallStyle:
        def after_result(style: CallStyle, text: str = "", call_id: str = IDS[0]) -> str:
            call = Call(call_id, FIRST, {})
            turn = [Message("assistant", text, THOUGHT, (call,)), Message("tool", _RESULT, answers=call)]
            return self._tail([ASK, *turn], style, ask=True)

        result = after_result(style)
        if _RESULT not in result:
            raise Unreadable
        if f"functions.{FIRST}:" in result:  # Its results name their calls that way too.
            style = style._replace(ids="named")
        elif style.ids == "short" and after_result(style._replace(ids="given"), call_id="call_0"):
            style = style._replace(ids="given")
        with_text = bool(re.search(f"{ANSWER}.*{FIRST}", after_result(style, ANSWER), re.DOTALL))
        return style._replace(parallel=calls.again is not None, with_text=with_text)


def _derive_calls(render: RenderCalls, vocab: Markers) -> Calls:
    """`render(arguments)` gives one call and `render(arguments, more)` two, if the template can."""
    two = _slotted(render(_SCALARS, _SCALARS))
    opening, start, *rest = _split(_slotted(render(_SCALARS)), FIRST, *_words(_SCALARS))
    last, again, finish = rest[-1], None, ""
    if SECOND in two:
        between, *_, closing = _split(two, *_words(_SCALARS), SECOND, *_words(_SCALARS))[8:]
        last = common_prefix(between, closing).rstrip()
        again, finish = between[len(last) :], closing[len(last) :]
        empty = _split(_slotted(render(_SCALARS, {})), SECOND)[1].removesuffix(finish)
    else:
        last = last.rstrip()
        empty = _split(_slotted(render({})), FIRST)[1].rstrip()
    start, empty = (text.replace(FIRST, NAME).replace(SECOND, NAME) for text in (start, empty))

    as_json = re.fullmatch(r'(.*)\{\s*"', start, re.DOTALL)
    fields, end = None, ""
    if as_json and re.fullmatch(r'": ?"', rest[0]) and last.lstrip().startswith("}"):
        named, end = as_json[1], last.lstrip()[1:]
    else:
        named = common_prefix(start, empty)
        fields = _fields(render, empty[len(named) :], start[len(named) :], last, rest)
    head = opening + NAME + named
    again = None if again is None else again + NAME + named
    numbered = not any(call_id in render(_SCALARS) for call_id in IDS)
    calls = Calls((head, *_channel_heads(head, vocab)), again, end, finish, fields)
    calls = calls._replace(needs_finish=finish.strip() in rest[-1])
    return calls._replace(id_pattern="[0-9]{1,4}") if numbered else calls


def _asked_calls(prompt: str, vocab: Markers) -> Calls | None:
    """The syntax of a template that lists tools and renders no calls, from how its prompt asks for them."""
    examples = (
        found for found in _CALL_EXAMPLE.finditer(prompt) if FIRST not in found[0] and SECOND not in found[0]
    )
    if example := next(examples, None):
        head = f'{example["open"]}{{"name": "{NAME}", "{example["key"]}": '
        if example["open"].rstrip().endswith("["):
            return Calls((head,), ", " + head.removeprefix(example["open"]), "}", example["close"])
        return Calls((head,), "\n" + head, "}" + example["close"])
    if described := _LIST_AFTER_TAG.search(prompt):
        call = f'{{"name": "{NAME}", "arguments": '
        return Calls((f"{described[1]}[{call}",), f", {call}", "}", "]")
    # LFM2's prompt does not ask at all, and its vocabulary has these.
    start, end = "<|tool_call_start|>", "<|tool_call_end|>"
    if vocab.marker_id(start) is None or vocab.marker_id(end) is None:
        return None
    keywords = Fields(")", "", ", ", ")", "=", "=", "", Notation("'", words=("True", "False", "None")))
    head, finish = f"{marked_text.marked(start)}[{NAME}(", f"]{marked_text.marked(end)}"
    return Calls((head,), f", {NAME}(", "", finish, keywords)


def _fields(render: RenderCalls, empty: str, first: str, last: str, between: list[str]) -> Fields:
    before_text, after_text, _, _, before, following, _, _ = between
    if not after_text.endswith(following) or not before or not empty.strip():
        raise Unreadable
    quote = after_text.removesuffix(following)
    after = "" if quote else common_prefix(following, last).removesuffix("<").removesuffix("</").rstrip()
    if (quote and before_text != before + quote) or not (quote or after):
        raise Unreadable

    def written(value: Any, before: str = before) -> str:
        rest = _split(render({"keya": value, "keyb": 70001}), "keya" + before, following + "keyb")
        return rest[1]

    nested = written({"inner": ["texta", 70001]})
    form = re.fullmatch(r"\{\s*(.*)inner.*?: ?\[\s*(.+)texta.+?, ?\s*70001\s*\]\s*\}", nested, re.DOTALL)
    if not form:
        raise Unreadable
    words = (written(True), written(False), written(None))
    true, false, null = (word if word.isalpha() else "null" for word in words)
    is_python = "'" in quote + written(["texta"])  # It takes either kind of quotation mark.
    notation = Notation("'" if is_python else form[2], not form[1], (true, false, null))
    joints = empty, first, following[len(after) :], last[len(after) :]
    if quote:
        return Fields(*joints, before, before, "", notation)

    padding = before[len(before.rstrip()) :], after.removesuffix(after.lstrip())
    opening, closing = _split(written("text<a", before_text), "text<a")
    wrappers = tuple(wrapper for wrapper in (padding, (opening, closing)) if wrapper[0])
    return Fields(*joints, before.rstrip(), before_text.rstrip(), after.lstrip(), notation, wrappers)


def _channel_heads(head: str, vocab: Markers) -> list[str]:
    """Where a call is a message on a channel, the recipient may also follow the channel, as models prefer."""
    form = re.fullmatch(rf"( to=\S*{NAME})(\S*<\|channel\|>\S+) json(\S+)", head)
    if not form:
        return []
    recipient, channel, message = form.groups()
    constrain = marked_text.mark_tags("<|constrain|>", vocab)
    kinds = (f" {constrain}json", f"{constrain}json", " json", "")
    heads = (start + kind + message for start in (channel + recipient, recipient + channel) for kind in kinds)
    return [other for other in heads if other != head]


def _slotted(text: str) -> str:
    """The text with each call's id, or the number that counts it, as a slot."""
    return re.sub(rf"{'|'.join(IDS)}|(?<=[\":_.=])[012](?![\w.])", ID, text)


def _words(arguments: Arguments) -> list[str]:
    return [str(word) for pair in arguments.items() for word in pair]


def _split(text: str, *words: str) -> list[str]:
    """What stands before, between and after these words, which must come in this order."""
    parts = []
    for word in words:
        part, found, text = text.partition(word)
        if not found:
            raise Unreadable
        parts.append(part)
    return [*parts, text]
