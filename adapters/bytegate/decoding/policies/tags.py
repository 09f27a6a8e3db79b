"""Choosing a set of tags by their odds, one round for each tag that the set gets.

    round 1    The best label for this is "spa | gym | wifi | none
    round 2    ... "spa". If another label applies, it is "gym | wifi | none

Where the reply is not begun for the model, the rounds follow its own list: `["spa", "gym`, or `["spa"]`.
"""

from collections.abc import Callable, Sequence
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
        self._phrasing, self._heals = phrasing or self._as_list, heals

    def on_start(self) -> Work[FinishReason | None]:
        return (yield from self._write_tags())

    def _write_tags(self) -> Work[FinishReason | None]:
        """Gives None if the tags cannot be scored, and so must be written token by token."""
        transcript, tags = self.transcript, self._tags
        try:
            odds, order = yield from self._odds()
        except (VocabularyError, _NoRoom):
            return None
        bounded = np.clip(odds, 1e-30, 1 - 1e-15)
        draws = [transcript.sampling.draw(np.log([each, 1 - each]), transcript.random) for each in bounded]
        ranked = sorted(range(len(odds)), key=lambda index: (draws[index], -odds[index]))
        count = min(max(draws.count(0), tags.least), tags.most)
        chosen = sorted(ranked[:count], key=[*order, *ranked].index)
        transcript.probabilities = dict(zip(self._texts, odds.tolist(), strict=True))
        text = tags.write([self._texts[index] for index in chosen])
        return take_scored(transcript, transcript.matcher.table.encode(text))

    def _odds(self) -> Work[tuple[Scores, list[int]]]:
        """Each tag's probability, and the tags that led a round, in order."""
        model, prompt, size = self.transcript.logits, self.transcript.ids, len(self._texts)
        weights = yield from self._weights()
        odds, order, reach = np.zeros(size), list[int](), 1.0  # The odds of all the leaders so far.
        shares = yield from self._round(model, prompt, order, weights)
        while reach >= 0.5:
            odds = np.maximum(odds, reach * shares[:size])
            if (leader := int(shares.argmax())) == size:
                break
            order.append(leader)
            later = np.eye(1, size + 1, size)[0]
            if len(order) < min(size, self._tags.most):
                later = yield from self._round(model, prompt, order, weights)
            # A tag that follows the leader might have come first, and the leader after it.
            reach *= shares[leader] + shares[:size] @ later[:size]
            odds[leader], shares = max(odds[leader], reach), later
        return odds, order

    def _weights(self) -> Work[Scores]:
        """What evens out the model's liking for some tags over others. That of none stays as it is."""
        weights = np.ones(len(self._texts) + 1)
        if baseline := self._baseline:
            if not baseline.likings:
                shares = yield from self._round(LogitsCache(), baseline.prompt, [], weights)
                baseline.likings.append(shares[:-1] + _LEAST_LIKING)
            weights[:-1] = baseline.likings[0].mean() / baseline.likings[0]
        return weights

    def _round(
        self, model: LogitsCache, prompt: list[int], order: list[int], weights: Scores
    ) -> Work[Scores]:
        """The odds that each tag follows those in `order`, and last the odds that none does."""
        before = [self._texts[index] for index in order]
        left = [index for index in range(len(weights)) if index not in order]
        stem, tail = split_tail(self.transcript.matcher.table, prompt) if self._heals else (prompt, "")
        tree = self._trees(tuple(self._phrasing(before, [*self._texts, None][index]) for index in left), tail)
        if len(stem) + tree.depth > self.transcript.n_ctx:
            raise _NoRoom
        scores, shares = (yield from tree.score(model, stem)), np.zeros(len(weights))
        shares[left] = np.exp(scores - scores.max()) * weights[left]
        return np.asarray(shares / shares.sum())

    def _as_list(self, before: Sequence[str], tag: str | None) -> str:
        """A tag stays open, since its closing mark is one token with whatever follows."""
        return (
            self._tags.write(before)
            if tag is None
            else self._tags.write([*before, tag])[:-1].removesuffix('"')
        )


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
        """In steps."""
        place = self.transcript.json.at(self.transcript.text)
        return self.transcript.step_at(place.part.start) if place else len(self.transcript)
