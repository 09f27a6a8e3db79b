"""Doubting a call before it is written, for a model that only our prompt tells about tools.

Such a model begins a call whenever it sees a tool. Unless it is sure, it answers instead if it would only
repeat a call that has its result, or wants the call much less than for a request that the tool is made for.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.sampling import top
from bytegate_grammars.errors import TokenRejected

Read = Callable[[list[int]], Work[Logits]]

_SURE = np.log(99)  # These two are log-odds.
_MARGIN = 2.0  # A smaller one stops more needless calls, but also some that were plainly asked for.
_OUT_OF_REACH = 1e4  # But finite, since an output may leave no other way.


class CallDoubts(NamedTuple):
    opening: list[int]  # How a call begins.
    made: Collection[bytes]  # The calls since the user's last message.
    # By the head of a call: the prompt with that tool's own description as the request.
    fitting: Mapping[bytes, Callable[[], list[int]]]


class Weigher:
    def __init__(self, doubts: CallDoubts, transcript: Transcript, read: Read) -> None:
        self._doubts, self._transcript, self._read = doubts, transcript, read
        self._may_call: bool | None = None  # Decided once, when the model first begins a call.

    def doubts(self, step: Step) -> bool:
        return not self._may_call and step.token == self._doubts.opening[0]

    def weigh(self, step: Step, logits: Logits) -> Work[Logits | None]:
        """The logits to choose from again, unless the step stands. Passes run meanwhile, so give a copy."""
        opening, transcript, table = self._doubts.opening, self._transcript, self._transcript.matcher.table
        if not transcript.has_room(len(transcript), begun := transcript.ids + opening[:1]):
            return None
        if len(opening) > 1 and (yield from self._read(begun)).argmax() != opening[1]:
            return None  # That "<" begins something else.
        if self._may_call is None and transcript.matcher.count_allowed(opening) == len(opening):
            # After a result, words that the output refused were meant as the answer.
            meant_to_answer = step.refused is not None and bool(self._doubts.made)
            self._may_call = not (meant_to_answer or (yield from self._is_idle(self._odds(logits))))
        if self._may_call:
            return None
        logits, spelled = logits.copy(), b"".join(table.pieces[token] for token in opening)
        for token in top(logits, 16).tolist():
            if spelled.startswith(table.pieces[token].strip()) or (
                token in table.eos_ids and not transcript.steps
            ):
                logits[token] -= _OUT_OF_REACH
        return logits

    def _is_idle(self, odds: float) -> Work[bool]:
        if odds >= _SURE or not (meant := (yield from self._draft())):
            return False
        if meant in self._doubts.made:
            return True
        if self._transcript.steps or not self._transcript.has_room(
            0, fitting := self._doubts.fitting[meant]()
        ):
            return False
        return odds < self._odds((yield from self._read(fitting))) - _MARGIN

    def _odds(self, logits: Logits) -> float:
        first = self._doubts.opening[0]
        return float(logits[first] - np.logaddexp.reduce(np.delete(logits, first)))

    def _draft(self) -> Work[bytes | None]:
        """The call or the head that the model would write, if it is one of those in doubt."""
        transcript, matcher = self._transcript, self._transcript.matcher.fork()
        texts, token, written = [*self._doubts.made, *self._doubts.fitting], self._doubts.opening[0], b""
        with suppress(DeadEnd, TokenRejected):  # Only the output itself can go back from there.
            while texts and transcript.has_room(
                len(matcher.tokens), ids := transcript.prompt + matcher.tokens + [token]
            ):
                matcher.advance(token)
                written += matcher.table.pieces[token]
                texts = [text for text in texts if text[: len(written)] == written[: len(text)]]
                if texts and len(texts[0]) <= len(written):
                    return texts[0]
                forced = matcher.forced()
                token = forced[0] if forced else matcher.pick((yield from self._read(ids)))
        return None
