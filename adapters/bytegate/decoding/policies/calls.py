"""Keeping the mask from turning prose into a tool call.

Where prose is not allowed, the next best token most often opens a call, which the model never meant.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

from bytegate.decoding.policies import Policy
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Transcript
from bytegate.matching.matcher import Matcher
from bytegate_grammars.toolcalls.reply import Reader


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
        """As against a slip in the layout or the punctuation of a call."""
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
