"""How a model writes reasoning, answers and tool calls, as data. Every string is marked text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from bytegate_grammars.constraint import Constraint, Markers
from bytegate_grammars.json_text import dump_json
from bytegate_grammars.toolcalls.marked_text import ID, MARKER, NAME, TAG, mark_tags
from bytegate_grammars.toolcalls.tools import Tool


class Notation(NamedTuple):
    """How values are written. By default, as JSON."""

    quote: str = '"'  # Between quotes of one character, a backslash escapes. Between others, nothing does.
    bare_keys: bool = False
    words: tuple[str, str, str] = ("true", "false", "null")  # JSON's own are taken too.

    @property
    def is_json(self) -> bool:
        return self.quote == '"' and not self.bare_keys


class Fields(NamedTuple):
    """Arguments that are not one JSON object: `empty`, or `first` field (`next` field)... `last`.

    A field is its key, `before` or `before_text`, its value, and `after`. If `after` is not empty, a string
    stands there as it is, bare or inside one of the `wrappers`. Otherwise it is written in the notation, like
    any other value.
    """

    empty: str
    first: str
    next: str
    last: str
    before: str
    before_text: str
    after: str
    notation: Notation
    wrappers: tuple[tuple[str, str], ...] = ()  # Such as two line breaks, or the ends of a CDATA section.

    @property
    def declares_text(self) -> bool:
        """Whether a field says that its value is a string."""
        return self.before_text != self.before

    @property
    def paddings(self) -> list[tuple[str, str]]:
        """The white space that may stand around a value of any type. The template's own way comes first."""
        return [*(wrapper for wrapper in self.wrappers if wrapper[0].isspace()), ("", "")]

    def write(self, arguments: dict[str, Any]) -> str:
        notation, fields = self.notation, []
        opening, closing = self.paddings[0]
        for key, value in arguments.items():
            text = dump_json(value)
            text = dict(zip(Notation().words, notation.words, strict=True)).get(text, text)
            if isinstance(value, str) and (self.after or len(notation.quote) > 1):
                text = value if self.after else notation.quote + value + notation.quote
            before = self.before_text if isinstance(value, str) else self.before
            fields.append(key + before + opening + text + closing + self.after)
        return self.first + self.next.join(fields) + self.last if fields else self.empty


class Calls(NamedTuple):
    """One or more calls: a head, arguments and `end`; then `again`, arguments and `end`...; then `finish`."""

    heads: tuple[str, ...]  # All up to the first call's arguments. The template's own way comes first.
    again: str | None  # None if there is only one call in a turn.
    end: str
    finish: str = ""
    fields: Fields | None = None  # None for one JSON object.
    id_pattern: str = "[A-Za-z0-9]{9}"
    needs_finish: bool = True  # False if the template leaves it out after a single call.
    is_ours: bool = False  # The model knows it only from our prompt.
    after_answer: str = ""  # The head of a call that follows an answer with a prefix, if one may.

    @property
    def trigger(self) -> str:
        """The start of a call, after which free text is over."""
        return trigger_of(self.heads[0])

    @property
    def repeats_trigger(self) -> bool:
        """Whether each call stands alone, as against in a list or a block with the others."""
        return not self.finish.strip() and (self.again or "").strip() == self.heads[0].strip()

    @property
    def bare(self) -> bool:
        """Whether a call begins as any JSON might, and so counts only at the start of a reply."""
        return self.trigger.startswith(("{", "[")) and not TAG.match(self.trigger)

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """The text of calls, each given as its name and arguments."""
        text = ""
        for index, (name, arguments) in enumerate(calls):
            head = self.again if index and self.again else self.heads[0]
            written = self.fields.write(arguments) if self.fields else dump_json(arguments)
            text += head.replace(NAME, name).replace(ID, str(index)) + written + self.end
        return text + self.finish


class Thinking(NamedTuple):
    open: str
    close: str
    gap: str = "\n\n"  # Between `close` and the answer.


class Frame(NamedTuple):
    """What stands around an answer."""

    thinking: Thinking | None = None
    prefix: str = ""
    suffix: str = ""  # It begins with a marker, and closes the answer.
    wrapper: tuple[str, str] = ("", "")  # Tags that the model may put around the answer, or leave out.


_CALL = f'{{"name": "{NAME}", "arguments": '
FALLBACK = Calls((f"<tool_call>[{_CALL}",), f", {_CALL}", "}", "]</tool_call>", is_ours=True)


def fallback(vocab: Markers) -> Calls:
    """The syntax for a template that has none. Small models write a second call only inside one list."""
    if vocab.marker_id("<tool_call>") is None:
        return FALLBACK
    # A model that has this token has met it in the usual way, with one call inside.
    head, end = (mark_tags(text, vocab) for text in (f"<tool_call>\n{_CALL}", "}\n</tool_call>"))
    return Calls((head,), "\n" + head, end, is_ours=True)


def trigger_of(head: str) -> str:
    """The start of a head, through its first tag or else up to its first blank or name."""
    head = head.lstrip()
    opening = re.split(f"[{NAME}{ID} ]", head)[0]
    tag = TAG.match(head) or MARKER.search(opening)
    return head[: tag.end()] if tag else opening.rstrip()


@dataclass(frozen=True)
class ReplySpec:
    """All that decides what one reply may be."""

    frame: Frame
    block: Literal["open", "optional", "closed"] = "closed"  # Where the prompt leaves the reasoning.
    budget: int | None = None  # Tokens of reasoning.
    calls: Calls | None = None
    tools: tuple[Tool, ...] = ()  # Those that may be called.
    required: bool = False
    output: Constraint[Any] | None = None
    format: Literal["native", "fallback"] | None = None

    @cached_property
    def by_alias(self) -> dict[str, Tool]:
        return {tool.alias: tool for tool in self.tools}

    @property
    def parts(self) -> list[Constraint[Any]]:
        """The constraints on the answer and on each tool's arguments."""
        return [*filter(None, [self.output]), *(tool.json for tool in self.tools)]

    @property
    def is_plain(self) -> bool:
        """Whether the whole reply is the answer."""
        return not (self.thinking or self.calls or self.frame.prefix or self.frame.suffix)

    @property
    def thinking(self) -> Thinking | None:
        return None if self.block == "closed" else self.frame.thinking

    @property
    def inline_trigger(self) -> str | None:
        """What ends free text and begins a call, if a call may follow text."""
        if self.calls is None or self.calls.bare or self.output is not None:
            return None
        return (trigger_of(self.calls.after_answer) or None) if self.frame.prefix else self.calls.trigger

    @property
    def has_text_between_calls(self) -> bool:
        """Whether free text may also follow a call. In our own syntax, that would be a made-up result."""
        has_several = self.format == "native" and self.calls and self.calls.again
        return bool(has_several and self.inline_trigger and not (self.required or self.frame.prefix))

    @property
    def wrapper(self) -> tuple[str, str]:
        """The frame's, unless those tags could be part of the output itself."""
        return ("", "") if self.exact_start else self.frame.wrapper

    @property
    def exact_start(self) -> bool:
        """Whether whitespace before the answer could be the answer's own, as it never is with JSON."""
        return self.output is not None and not self.output.is_json

    def gap(self, has_thought: bool) -> str:
        """The whitespace before an answer whose start is exact."""
        prefix, thinking = self.frame.prefix, self.frame.thinking
        return thinking.gap if thinking and has_thought and not prefix else prefix[len(prefix.rstrip()) :]

    @property
    def skips_thought(self) -> bool:
        """Whether a call may begin a block that the prompt has opened, as some templates render it."""
        has_trigger = bool(self.tools and self.calls and not self.calls.bare)
        return has_trigger and self.block == "open" and not self.budget
