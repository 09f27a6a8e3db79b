"""Keeping the mask from turning the call of a tool that is not there into the call of one that is.

A model that has only `delete_file` may write `rename_file`, and the mask would make that `delete_file`.
"""

import copy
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

_LONGEST_NAME = 12  # Tokens.
_NAME = re.compile(rb"[\w./\-\x80-\xff]*")
_WORD = re.compile(rb"[A-Z]?[a-z\x80-\xff]+|[A-Z]+(?![a-z])|\d+")


class _Head(NamedTuple):
    """Where a call and its name begin in the output."""

    start: int
    name_start: int
    name: bytes
    is_in_block: bool  # Earlier calls share a list or a tag with it, which is still open.


class _HeadFinder(ReplyParser):
    head: _Head | None = None  # The last one.

    def on_head(self, name: bytes, name_offset: int, is_in_block: bool) -> None:
        self.head = _Head(self.offset, name_offset, name, is_in_block)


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
        self._read: list[tuple[Step | None, _HeadFinder]] = [(None, _HeadFinder(spec))]  # After each step.
        self._checked: _Head | None = None
        self._opening: tuple[int, int] | None = (
            None  # The index and the token that began the call that is gone.
        )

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
        return (
            min(length, self.transcript.step_at(parser.offset)) if parser and not parser.thinking else length
        )

    def _catch_up(self) -> _HeadFinder | None:
        steps, table, read = self.transcript.steps, self._matcher.table, self._read
        if self.transcript.matcher is not self._matcher:
            return None
        while len(read) > len(steps) + 1 or (len(read) > 1 and read[-1][0] is not steps[len(read) - 2]):
            read.pop()  # It was taken back.
        for step in steps[len(read) - 1 :]:
            parser = copy.copy(read[-1][1])
            parser.feed(table.pieces[step.token], table.kinds[step.token] != 0)
            read.append((step, parser))
        return read[-1][1]

    def _take_back(self, reason: FinishReason | None = None) -> Work[FinishReason | None]:
        """`reason` if the last call may stay. Otherwise "stop", or None if the reply goes on."""
        transcript, parser = self.transcript, self._catch_up()
        if parser is None or parser.head is None or parser.head is self._checked:
            return reason
        head = self._checked = parser.head
        meant, given = _words((yield from self._meant_name(head))), _words(head.name)
        if meant <= given or given <= meant:  # As in `weather`, `getWeather` and `functions.get_weather`.
            return reason
        length = transcript.step_at(head.start)
        if self._read[length][1].head is None:
            index = transcript.step_at(len(transcript.text) - len(transcript.text[head.start :].lstrip()))
            self._opening = index, transcript.steps[index].token
            transcript.switch(length, self._prompt, self._without_calls())
            return None
        rest = transcript.text[
            transcript.ends[length] : head.start
        ]  # A token may end one call and begin one.
        transcript.rewind(length)
        for token in [
            *self._matcher.table.encode(rest.decode(errors="ignore")),
            *self._finish * head.is_in_block,
        ]:
            transcript.take(Step(token, "forced"))
        return "stop"

    def _meant_name(self, head: _Head) -> Work[bytes]:
        """What the model writes with no mask, from the first place in the name where the mask stepped in."""
        transcript, pieces = self.transcript, self._matcher.table.pieces
        places = range(
            transcript.step_at(head.name_start), transcript.step_at(head.name_start + len(head.name) - 1) + 1
        )
        index = next((index for index in places if transcript.steps[index].refused is not None), None)
        if index is None:
            return head.name
        ids, text, token = (
            transcript.ids_at(index),
            transcript.text[: transcript.ends[index]],
            transcript.steps[index].refused,
        )
        for _ in range(min(_LONGEST_NAME, transcript.n_ctx - len(ids) - 1)):
            assert token is not None
            ids, text = [*ids, token], text + pieces[token]
            if not _NAME.fullmatch(text[head.name_start :]):
                break
            token = int((yield from transcript.logits.after(ids)).argmax())
        return bytes(_NAME.findall(text[head.name_start :])[0])


def _words(name: bytes) -> set[bytes]:
    return {word.lower() for word in _WORD.findall(name)}
