"""Keeping the mask from turning the call of a tool that is not there into the call of one that is.

A model that has only `delete_file` may write `rename_file`, and the mask would make that `delete_file`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate.matching.matcher import Matcher
from bytegate_grammars.toolcalls.parser import ReplyParser
from bytegate_grammars.toolcalls.syntax import ReplySpec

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
