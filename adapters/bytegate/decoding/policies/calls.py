"""Keeping the mask from making a tool call that the model never meant.

Where prose is not allowed, the next best token most often opens a call. And a model that has only
`delete_file` may write `rename_file`, which the mask would turn into `delete_file`.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate.matching.matcher import Matcher
from bytegate_grammars.toolcalls.parser import ReplyParser
from bytegate_grammars.toolcalls.reply import Reader
from bytegate_grammars.toolcalls.syntax import ReplySpec


class _ReplyPolicy(Policy):
    """Reads the reply as it is written, until a call has its name."""

    def __init__(self, transcript: Transcript, reader: Callable[[], Reader]) -> None:
        super().__init__(transcript)
        self._reader = reader()
        self._read = 0
        self.reasoning = 0  # How many steps are reasoning, which stays if the reply is begun again.
        self.has_text = self.has_call = False
        self.wanted_prose = False

    def wants_logits(self) -> bool:
        return not self.transcript.steps

    def catch_up(self) -> None:
        steps = self.transcript.steps
        while self._read < len(steps) and not (self.has_text or self.has_call):
            step, self._read = steps[self._read], self._read + 1
            delta = self._reader.read([step.token])
            self.reasoning = self._read if delta.reasoning else self.reasoning
            self.has_text, self.has_call = bool(delta.text.strip()), bool(delta.tool_calls)
            self.wanted_prose |= self._refused_prose(self._read - 1)

    def _refused_prose(self, index: int) -> bool:
        """As against a mistake in the layout or the punctuation of a call."""
        transcript, step, ends = self.transcript, self.transcript.steps[index], self.transcript.ends
        if step.refused is None:
            return False
        wanted, taken = (
            transcript.matcher.table.pieces[each].strip()[:1] for each in (step.refused, step.token)
        )
        is_first = not transcript.text[ends[self.reasoning] : ends[index]].strip()
        return wanted not in (b"", taken) and (is_first or wanted not in b'{}[]":,')


class CallOrAnswer(_ReplyPolicy):
    """For tools beside an `output`. The model decides on a prompt that does not tell it of the output.

    Unless it begins a call, it goes on with `prompt`, which does, and under `matcher`, which allows no call.
    """

    def __init__(
        self,
        transcript: Transcript,
        reader: Callable[[], Reader],
        prompt: list[int],
        matcher: Callable[[], Matcher],
    ) -> None:
        super().__init__(transcript, reader)
        self._prompt, self._matcher = prompt, matcher
        self._has_switched = False

    def before_pass(self) -> Work[None]:
        yield from ()
        self._decide(has_ended=False)

    def on_finish(self, reason: FinishReason) -> Work[FinishReason | None]:
        yield from ()
        return None if self._decide(has_ended=reason == "stop") else reason

    def settled(self, length: int) -> int:
        return length if self._has_switched or self.has_call else min(length, self.reasoning)

    def _decide(self, has_ended: bool) -> bool:
        """Whether it has just turned to the answer."""
        if self._has_switched:
            return False
        self.catch_up()
        if self.has_text or self.wanted_prose or (has_ended and not self.has_call):
            self.transcript.switch(self.reasoning, self._prompt, self._matcher())
            self._has_switched = True
        return self._has_switched


class NewCall(_ReplyPolicy):
    """For a required call after results. A model that wanted prose may not repeat a call that has had one.

    If it does, it writes again under `matcher`, which allows only the tools that were not called.
    """

    def __init__(
        self,
        transcript: Transcript,
        reader: Callable[[], Reader],
        made: Collection[tuple[str, Any]],
        matcher: Callable[[], Matcher],
    ) -> None:
        super().__init__(transcript, reader)
        self._new_reader, self._made, self._matcher = reader, made, matcher
        self._has_switched = False

    def on_finish(self, reason: FinishReason) -> Work[FinishReason | None]:
        yield from ()
        self.catch_up()
        if self._has_switched or not self.wanted_prose or reason != "stop":
            return reason
        reader = self._new_reader()
        reader.read(self.transcript.matcher.tokens)
        if not any(
            (call.name, json.loads(call.json)) in self._made for call in reader.reply(False).tool_calls
        ):
            return reason
        self.transcript.switch(self.reasoning, self.transcript.prompt, self._matcher())
        self._has_switched = True
        return None

    def settled(self, length: int) -> int:
        self.catch_up()
        is_decided = self._has_switched or (self.has_call and not self.wanted_prose)
        return length if is_decided else min(length, self.reasoning)


_LONGEST_NAME = 32  # Tokens.
_NAME = re.compile(rb"[\w./\-\x80-\xff]*")
_WORD = re.compile(rb"[A-Z]?[a-z\x80-\xff]+|[A-Z]+(?![a-z])|\d+")


class _Head(NamedTuple):
    """Where a call and its name begin in the output."""

    start: int
    name_start: int
    name: bytes
    is_first: bool
    is_in_block: bool  # Earlier calls share a list or a tag with it, which is still open.


class _HeadFinder(ReplyParser):
    head: _Head | None = None  # The last one.

    def on_head(self, name: bytes, name_offset: int, is_in_block: bool) -> None:
        self.head = _Head(self.offset, name_offset, name, not self.has_called, is_in_block)


class UnknownTool(Policy):
    """Takes such a call back. After other calls the reply ends there, and otherwise it goes on with none."""

    def __init__(
        self,
        transcript: Transcript,
        spec: ReplySpec,
        finish: list[int],
        prompt: list[int],
        matcher: Callable[[], Matcher],
    ) -> None:
        """`finish` closes a block of calls. `prompt` and `matcher` are for a reply without any."""
        super().__init__(transcript)
        self._finish, self._prompt, self._without_calls = finish, prompt, matcher
        self._matcher = transcript.matcher  # Under another, no call can come.
        self._parser = _HeadFinder(spec)
        self._read: list[Step] = []
        self._checked: _Head | None = None
        self._opening: tuple[int, int] | None = None  # Where the withdrawn call began, and its token.

    def wants_logits(self) -> bool:
        """A name is often forced, and then nobody would know that the model meant another."""
        parser = self._catch_up()
        return parser is not None and parser.is_in_head

    def before_pass(self) -> Work[FinishReason | None]:
        return (yield from self._take_back())

    def on_logits(self, logits: Logits) -> Work[Logits | None]:
        """Where a call begins with plain text, the model would write as much of it again as it may."""
        yield from ()
        if self._opening and len(self.transcript) <= self._opening[0]:
            logits = logits.copy()
            logits[self._opening[1]] = logits.min()
        return logits

    def on_finish(self, reason: FinishReason) -> Work[FinishReason | None]:
        return (yield from self._take_back(reason))

    def settled(self, length: int) -> int:
        parser = self._catch_up()
        if parser is None or parser.thinking:
            return length
        return min(length, self.transcript.step_at(parser.offset))

    def _catch_up(self) -> _HeadFinder | None:
        steps, table, count = self.transcript.steps, self._matcher.table, len(self._read)
        if self.transcript.matcher is not self._matcher:
            return None
        if count > len(steps) or (count and self._read[-1] is not steps[count - 1]):  # Some were taken back.
            self._parser, self._read = _HeadFinder(self._parser.spec), []
        for step in steps[len(self._read) :]:
            self._parser.feed(table.pieces[step.token], table.kinds[step.token] != 0)
            self._read.append(step)
        return self._parser

    def _take_back(self, reason: FinishReason | None = None) -> Work[FinishReason | None]:
        """`reason` if the last call may stay. Otherwise "stop", or None if the reply goes on."""
        transcript, parser = self.transcript, self._catch_up()
        if parser is None or parser.head is None or parser.head == self._checked:
            return reason
        head = self._checked = parser.head
        if _is_name_for((yield from self._meant_name(head)), head.name):
            return reason
        length, text = transcript.step_at(head.start), transcript.text
        if head.is_first:
            index = transcript.step_at(len(text) - len(text[head.start :].lstrip()))
            self._opening = index, transcript.steps[index].token
            transcript.switch(length, self._prompt, self._without_calls())
            return None
        transcript.rewind(length)
        # One token may have ended the call before and begun this one.
        rest = self._matcher.table.encode(text[len(transcript.text) : head.start].decode(errors="ignore"))
        for token in rest + self._finish * head.is_in_block:
            transcript.take(Step(token, "forced"))
        return "stop"

    def _meant_name(self, head: _Head) -> Work[bytes]:
        """What the model writes with no mask, from the first place in the name where the mask stepped in."""
        transcript, steps = self.transcript, self.transcript.steps
        first, last = map(transcript.step_at, (head.name_start, head.name_start + len(head.name) - 1))
        index = next((index for index in range(first, last) if steps[index].refused is not None), last)
        if (token := steps[index].refused) is None:
            return head.name
        ids, text = transcript.ids_at(index), transcript.text[: transcript.ends[index]]
        for _ in range(min(_LONGEST_NAME, transcript.n_ctx - len(ids) - 1)):
            ids, text = [*ids, token], text + self._matcher.table.pieces[token]
            if not _NAME.fullmatch(text[head.name_start :]):
                break
            token = int((yield from transcript.logits.after(ids)).argmax())
        return bytes(_NAME.findall(text[head.name_start :])[0])


def _is_name_for(meant: bytes, name: bytes) -> bool:
    """As `weather`, `getweather` and `functions.get_weather` are for `get_weather`. One more word is not."""
    wanted = _words(name)
    spellings = [_words(each) for each in (meant, meant.removeprefix(b"functions."))]
    return any({*words} <= {*wanted} or b"".join(words) == b"".join(wanted) for words in spellings)


def _words(name: bytes) -> list[bytes]:
    return [word.lower().removesuffix(b"s") for word in _WORD.findall(name)]
