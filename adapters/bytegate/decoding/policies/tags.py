"""A set of tags is chosen by their odds, in one round for each tag that it gets.

    round 1    The best label for this is: spa | gym | wifi | none
    round 2    ... spa. If another label applies, it is: gym | wifi | none

Where the reply is not begun for the model, the rounds follow its own list: `["spa", "gym`, or `["spa"]`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bytegate.decoding.policies import Policy
from bytegate.decoding.policies.scoring import Scores, Trees, score_in_place, split_tail, take_scored
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, LogitsCache, Transcript
from bytegate_grammars.errors import VocabularyError
from bytegate_grammars.schema import TagSet

Phrasing = Callable[[Sequence[str], str | None], str]  # The reply with these tags, and then one more or none.

_LEAST_LIKING = 0.01  # Added to each tag's odds after no text, so that no sure answer is corrected away.
# Asked for the one best label, small models say none where a tag fits only part of the text. The first
# round weighs none by this. From 0.1 to 0.33 served alike on public data.
_WEIGHT_OF_NONE = 0.25
_MARGIN = 3.0  # In nats. Tags that are further behind the best have too little of a round to change the set.


class _NoRoom(Exception):
    """A round does not fit in the context."""


class Baseline(NamedTuple):
    """The prompt for a text that has no tag. Odds that a tag gets there are a liking for its name."""

    prompt: list[int]
    likings: list[Scores]  # The first task to measure them leaves them here for others.


class TagScoring(Policy):
    """Writes the tags that have half of the odds or more."""

    def __init__(
        self,
        transcript: Transcript,
        tags: TagSet,
        trees: Trees,
        heals: bool,
        phrasing: Phrasing | None = None,
        baseline: Baseline | None = None,
    ) -> None:
        """`heals` is as for `Scoring`. `phrasing` and `baseline` go with our lead-in."""
        super().__init__(transcript)
        self._tags, self._trees, self._baseline = tags, trees, baseline
        self._texts = [*tags.members]
        self._phrasing, self._heals = phrasing or partial(_as_list, tags), heals

    def on_start(self) -> Work[FinishReason | None]:
        return (yield from self._write_tags())

    def _write_tags(self) -> Work[FinishReason | None]:
        """Gives None if the tags cannot be scored, and so must be written token by token."""
        transcript, tags = self.transcript, self._tags
        try:
            odds, leaders = yield from self._odds()
        except (VocabularyError, _NoRoom):
            return None
        in_and_out = np.log(np.clip([odds, 1 - odds], 1e-30, 1)).T
        is_out = [transcript.draw(each) for each in in_and_out]
        ranked = sorted(range(len(odds)), key=lambda index: (is_out[index], -odds[index]))
        count = min(max(is_out.count(0), tags.least), tags.most)
        chosen = sorted(ranked[:count], key=[*leaders, *ranked].index)
        transcript.probabilities = dict(zip(self._texts, odds.tolist(), strict=True))
        text = tags.write([self._texts[index] for index in chosen])
        return take_scored(transcript, transcript.matcher.table.encode(text))

    def _odds(self) -> Work[tuple[Scores, list[int]]]:
        """Each tag's probability, and the tags that led a round, in order."""
        transcript, size = self.transcript, len(self._texts)
        is_exact = transcript.top_logprobs is not None or transcript.sampling.temperature
        score = partial(self._round, transcript.logits, transcript.ids, math.inf if is_exact else _MARGIN)
        weights = yield from self._weights()
        odds, leaders = np.zeros(size), list[int]()
        reach = 1.0  # The odds that the set has all the leaders.
        shares = yield from score(leaders, [*weights, _WEIGHT_OF_NONE if self._baseline else 1])
        while True:
            odds = np.maximum(odds, reach * shares)
            if reach * shares.sum() < 0.5:  # No tag that is left can win.
                return odds, leaders
            leaders.append(leader := int(shares.argmax()))
            has_room = len(leaders) < min(size, self._tags.most)
            later = (yield from score(leaders, [*weights, 1])) if has_room else np.zeros(size)
            # A tag that follows the leader might have come first, and the leader after it.
            reach *= shares[leader] + shares @ later
            odds[leader], shares = max(odds[leader], reach), later

    def _weights(self) -> Work[Scores]:
        """A factor for each tag, which evens out the model's liking for some names over others."""
        if not self._baseline:
            return np.ones(len(self._texts))
        prompt, likings = self._baseline
        if not likings:
            shares = yield from self._round(LogitsCache(), prompt, math.inf, [], [1] * (len(self._texts) + 1))
            likings.append(shares + _LEAST_LIKING)
        return np.asarray(likings[0].mean() / likings[0])

    def _round(
        self, model: LogitsCache, prompt: list[int], margin: float, leaders: list[int], weights: list[float]
    ) -> Work[Scores]:
        """The odds that each tag follows the `leaders`. The rest is that of none, whose weight comes last."""
        before, texts = [self._texts[index] for index in leaders], [*self._texts, None]
        left = [index for index in range(len(texts)) if index not in leaders]
        stem, tail = split_tail(self.transcript.matcher.table, prompt) if self._heals else (prompt, "")
        tree = self._trees(tuple(self._phrasing(before, texts[index]) for index in left), tail)
        if len(stem) + tree.depth > self.transcript.n_ctx:
            raise _NoRoom
        scores = yield from tree.score(model, stem, margin, np.log(weights)[left])
        shares = np.zeros(len(texts))
        shares[left] = np.exp(scores - np.logaddexp.reduce(scores))
        return shares[:-1]


def _as_list(tags: TagSet, before: Sequence[str], tag: str | None) -> str:
    if tag is None:
        return tags.write(before)
    # A tag stays open, since its closing mark is one token with whatever follows.
    return tags.write([*before, tag]).removesuffix("]").removesuffix('"')


class TagScoringAfterReasoning(TagScoring):
    """Lets the model reason and answer token by token, and then scores the tags in the answer's place."""

    def on_start(self) -> Work[None]:
        yield from ()

    def on_finish(self, reason: FinishReason) -> Work[FinishReason]:
        transcript, length = self.transcript, self._answer_start()
        if reason != "stop" or length < transcript.floor:
            return reason
        sample = self._tags.write(self._texts[: self._tags.least])
        if not transcript.matcher_at(length).completes(transcript.matcher.spell(sample.encode())):
            return reason
        return (yield from score_in_place(transcript, length, self._write_tags)) or reason

    def settled(self, length: int) -> int:
        return min(length, self._answer_start())

    def _answer_start(self) -> int:
        """The index of the step in which the list begins."""
        place = self.transcript.json.at(self.transcript.text)
        return self.transcript.step_at(place.part.start) if place else len(self.transcript)
