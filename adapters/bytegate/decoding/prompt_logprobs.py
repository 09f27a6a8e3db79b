"""The task of scoring a prompt: how likely the model finds each of its tokens, given those before."""

from collections.abc import Collection
from typing import NamedTuple

from bytegate.decoding.runtime import Logits, common_length
from bytegate.decoding.task import Query, Task, Work
from bytegate.matching.sampling import log_softmax, top

_ROWS = 32  # Of logits in one pass. Each is as wide as the vocabulary, and other requests wait for the pass.


class Logprob(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts.
    top: tuple[tuple[int, float], ...] = ()  # The likeliest ids in its place, with theirs.


class PromptLogprobs(Task):
    """Once it is done, `logprobs` has an entry for each id, and `stop` one for ending the text there.

    The cache keeps no logits, so the start that it shares with an `earlier` one is taken from that. The
    options of a question, and the questions after the same examples, come one after another.
    """

    alternatives: int
    stop: Logprob

    def __init__(
        self, ids: list[int], eos_ids: Collection[int], alternatives: int, earlier: "PromptLogprobs | None"
    ) -> None:
        known = earlier.logprobs if earlier and earlier.alternatives == alternatives else []
        self.logprobs: list[Logprob] = known[: common_length([each.token for each in known], ids)]
        self.logprobs[:1] = [Logprob(ids[0], None)]
        self.alternatives = alternatives
        super().__init__(self._score(ids, eos_ids))

    def _score(self, ids: list[int], eos_ids: Collection[int]) -> Work[None]:
        for start in range(len(self.logprobs), len(ids) + 1, _ROWS):
            places = range(start, min(start + _ROWS, len(ids) + 1))
            [answer] = yield [Query(ids[: places[-1]], list(places))]
            for place, logits in zip(places, answer.rows, strict=True):
                if place < len(ids):
                    self.logprobs.append(self._logprob(ids[place], logits))
                else:
                    self.stop = self._logprob(max(eos_ids, key=logits.item), logits)

    def _logprob(self, token: int, logits: Logits) -> Logprob:
        odds = log_softmax(logits)
        likeliest = top(odds, self.alternatives).tolist() if self.alternatives else []
        return Logprob(token, float(odds[token]), tuple((each, float(odds[each])) for each in likeliest))
