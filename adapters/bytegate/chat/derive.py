"""Working out a syntax from the way a template renders probes.

A probe is a conversation of made-up words. What a template puts between those words is its syntax:

    <tool_call>\\n{"name": "probe_first", "arguments": {}}\\n</tool_call>
    '-------------- head -------------------------'  '--- end ---'
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from bytegate_grammars.constraint import Markers
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.marked_text import ID, NAME, TAG
from bytegate_grammars.toolcalls.syntax import Calls, Fields, Frame, Notation, Thinking

QUESTION, ANSWER, THOUGHT = "Probequestion", "Probeanswer", "Probethought"
FIRST, SECOND = "probe_first", "probe_second"
IDS = ("probeid01", "probeid02")

# Keys are in alphabetical order, since some templates sort them.
_SCALARS = {"keya": "texta", "keyb": "textb", "keyc": 70001, "keyd": 70002}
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
_LONGEST_PREFIX = 100
_UNIT = re.compile(rf"{TAG.pattern}|</|\w+|.", re.DOTALL)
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


def reply_part(prompt: str, whole: str) -> str:
    """What `whole` has in place of the reply that `prompt` asks for. Both start after the question."""
    shared = common_prefix(prompt, whole)
    tags = TAG.findall(prompt[len(shared) :])
    if len(tags) > 1 and tags[-1] in whole:  # The prompt has a message of its own before the reply's header.
        return whole.partition(tags[-1])[2].removeprefix(prompt.rpartition(tags[-1])[2])
    return whole[len(shared) :]


def derive_frame(
    prompt: str, answered: str, reasoned: list[str], source: str, vocab: Markers, stops: Collection[str]
) -> Frame:
    """From a prompt, the same with ANSWER, and some with THOUGHT before ANSWER or before a call."""
    lead, found, tail = reply_part(prompt, answered).partition(ANSWER)
    if not found:
        return Frame()
    shown = (_shown_thinking(prompt, answered, lead, text) for text in reasoned)
    thinking = next(filter(None, shown), None) or _mentioned_thinking(prompt, source, vocab)
    if thinking and any(stop in thinking.open + thinking.close for stop in stops):
        thinking = None
    prefix, suffix = without_block(lead, thinking), until_stop(tail, stops)
    if not prefix.strip() or len(prefix) > _LONGEST_PREFIX or until_stop(prefix, stops) != prefix:
        prefix = ""
    is_closer = suffix.startswith(marked_text.OPEN) and suffix.endswith(marked_text.CLOSE)
    is_opened = prefix or (thinking and _BUILT_TAG.match(thinking.close))
    return Frame(thinking, prefix.lstrip(), suffix if is_opened and is_closer else "")


def without_block(text: str, thinking: Thinking | None) -> str:
    """`text` without the empty reasoning block, or half of one, that it may begin with."""
    for tag in (thinking.open, thinking.close) if thinking else ():
        if text.lstrip().startswith(tag.strip()):
            text = text.lstrip().removeprefix(tag.strip())
    return text


def until_stop(text: str, stops: Collection[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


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
        return opened_thinking(prompt, vocab)
    return Thinking(*(marked_text.mark_tags(tag, vocab) for tag in pairs[0]))


def opened_thinking(prompt: str, vocab: Markers) -> Thinking | None:
    """The block of a prompt that ends with a tag such as <think>."""
    end = marked_text.spelled(prompt[-100:]).rstrip()
    for tag in _THINKING_TAG.findall(end)[-1:]:
        if end.endswith(tag) and not any(closing in tag for closing, _ in _OPENINGS):
            return Thinking(*(marked_text.mark_tags(each, vocab) for each in (tag, f"{tag[0]}/{tag[1:]}")))
    return None


def derive_calls(render: RenderCalls, vocab: Markers) -> Calls:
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


def asked_calls(prompt: str, vocab: Markers) -> Calls | None:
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


def asked_wrapper(prompt: str, vocab: Markers) -> tuple[str, str] | None:
    """The tags that a prompt asks the model to put around its answer."""
    found = re.search(r"(<(response|answer)>)\W*(</\2>)", marked_text.spelled(prompt))
    return (marked_text.mark_tags(found[1], vocab), marked_text.mark_tags(found[3], vocab)) if found else None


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


def common_prefix(first: str, second: str) -> str:
    """What both begin with, splitting no tag or word."""
    return "".join(_shared(_UNIT.findall(first), _UNIT.findall(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, min(len(first), len(second)))]
