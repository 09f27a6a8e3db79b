"""How a model writes reasoning, answers and tool calls, as data. Every string is wire text."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from bytegate_grammars.constraint import Markers
from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.wire import ID, NAME, OPEN


class Notation(NamedTuple):
    """How values are written. By default, as JSON."""

    quote: str = '"'  # Between quotes of one character, a backslash escapes. Between others, nothing does.
    bare_keys: bool = False
    comma: str = ", "
    colon: str = ": "
    words: tuple[str, str, str] = ("true", "false", "null")  # JSON's own are taken too.

    @property
    def is_json(self) -> bool:
        return self.quote == '"' and not self.bare_keys


class Fields(NamedTuple):
    """Arguments that are not one JSON object: `empty`, or `first` field (`next` field)... `last`.

    A field is its key, `before` or `before_text`, its value, and `after`. If `after` is not empty, a string
    stands there as it is. Otherwise it is written in the notation, like any other value.
    """

    empty: str
    first: str
    next: str
    last: str
    before: str
    before_text: str
    after: str
    notation: Notation


class Calls(NamedTuple):
    """One or more calls: a head, arguments and `end`; then `again`, arguments and `end`...; then `finish`."""

    heads: tuple[str, ...]  # All up to the first call's arguments. The template's own way comes first.
    again: str | None  # None if there is only one call in a turn.
    end: str
    finish: str = ""
    fields: Fields | None = None  # None for one JSON object.
    whitespace: str = "spaced"
    id_pattern: str = "[A-Za-z0-9]{9}"
    needs_finish: bool = True  # False if the template leaves it out after a single call.

    @property
    def trigger(self) -> str:
        """The start of a call, after which free text is over."""
        return trigger_of(self.heads[0])

    @property
    def bare(self) -> bool:
        """Whether a call begins as any JSON might, and so counts only at the start of a reply."""
        return self.trigger.startswith(("{", "[")) and not wire.TAG.match(self.trigger)

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """Calls whose arguments are one JSON object, by name and arguments."""
        text = ""
        for index, (name, arguments) in enumerate(calls):
            head = self.again if index and self.again else self.heads[0]
            text += head.replace(NAME, name) + json.dumps(arguments, ensure_ascii=False) + self.end
        return text + self.finish


class Thinking(NamedTuple):
    open: str
    close: str
    gap: str = "\n\n"  # Between `close` and the answer.


class Frame(NamedTuple):
    """What stands around an answer."""

    thinking: Thinking | None = None
    prefix: str = ""
    suffix: str = ""  # A marker that closes what `prefix` opened.


_FALLBACK_HEAD = f'<tool_call>\n{{"name": "{NAME}", "arguments": '
FALLBACK = Calls((_FALLBACK_HEAD,), "\n" + _FALLBACK_HEAD, "}\n</tool_call>")


def fallback(vocab: Markers) -> Calls:
    """The syntax for a template that has none. A model that has tokens for its tags may well know it."""
    head, end = (wire.mark_tags(text, vocab) for text in (_FALLBACK_HEAD, FALLBACK.end))
    return Calls((head,), "\n" + head, end)


def trigger_of(head: str) -> str:
    head = head.lstrip()
    opening = re.split(f"[{NAME}{ID} ]", head)[0]
    tag = wire.TAG.match(head) or wire.MARKER.search(opening)
    return head[: tag.end()] if tag else opening.rstrip()


def lead_text(text: str) -> tuple[str, str]:
    """Splits before the first marker."""
    lead = text.partition(OPEN)[0]
    return lead, text[len(lead) :]
