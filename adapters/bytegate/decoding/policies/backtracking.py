"""Going back when a deferred check fails, and not walking the same path again.

In a set of `red | blue`, after `["red", "r` the duplicate is forced: only going back can fix that.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.sampling import top
from bytegate_grammars import limits
from bytegate_grammars.constraint import Violation

_PATIENCE = 6  # Refusals within one value before it is begun again.
_RIVALS = 16  # Of the tokens that the model liked better than the one taken, so many are checked.
_TRIES_INSIDE = 8  # After these, the choices made before the value are suspect too.
_DISCOURAGEMENT = 100.0  # In logits. Not a ban, so that once all have failed the least tried goes next.


class Backtracking(Policy):
    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self._count = 0  # How often it has gone back
        self._start = 0  # for the value that begins at this byte.
        self._failed: dict[tuple[int, int], Counter[int]] = {}
        self._refusals: Counter[int] = Counter()

    def on_logits(self, logits: Logits) -> Work[Logits | None]:
        """While it retries, it chooses by itself, off the paths that have failed."""
        yield from ()
        transcript, matcher = self.transcript, self.transcript.matcher
        if not self._count or matcher.forced() or len(transcript) >= transcript.max_tokens:
            return logits
        if failed := self._failed.get(_place(matcher.tokens)):
            logits = logits.copy()
            logits[list(failed)] -= _DISCOURAGEMENT * np.array(list(failed.values()), np.float32)
        heat = min(
            1.5, 0.2 * (self._count - 1)
        )  # A model that keeps failing has to leave its likeliest paths.
        sampling = replace(transcript.sampling, temperature=max(transcript.sampling.temperature, heat))
        step = Step(transcript.choose(logits, sampling), "sampled")
        transcript.take(self.on_choice(step, logits))
        return None

    def on_choice(self, step: Step, logits: Logits) -> Step:
        """Raises `DeadEnd` if one value is refused too often."""
        matcher = self.transcript.matcher
        if not (matcher.watched and step.source == "sampled"):
            return step
        if step.token == self.transcript.ranked(logits)[1]:
            return step
        likelier = (token for token in top(logits, _RIVALS).tolist() if logits[token] > logits[step.token])
        if violation := next(filter(None, (matcher.violation_in([token]) for token in likelier)), None):
            self._refusals[violation.start] += 1
            # Half the retries are kept for true dead ends.
            if self._refusals[violation.start] > _PATIENCE and self._count < limits.RETRIES // 2:
                raise matcher.dead_end(violation)
        return step

    def on_dead_end(self, violation: Violation | None) -> bool:
        """Rewinds to a choice: at first the refused value's first, later any."""
        transcript = self.transcript
        choices = [
            i for i in range(transcript.floor, len(transcript)) if transcript.steps[i].source != "forced"
        ]
        if violation is None or not choices or self._count >= limits.RETRIES:
            return False
        self._count, self._start = self._count + 1, violation.start
        self._refusals.clear()
        inside = [index for index in choices if transcript.ends[index + 1] > violation.start]
        suspects = inside if inside and (self._count <= _TRIES_INSIDE or self._count % 2) else choices
        index = suspects[0 if self._count <= 2 else transcript.random.integers(len(suspects))]
        tokens = transcript.matcher.tokens
        self._failed.setdefault(_place(tokens[:index]), Counter())[tokens[index]] += 1
        transcript.rewind(index)
        return True

    def settled(self, length: int) -> int:
        transcript = self.transcript
        if not transcript.matcher.watched:
            return length
        # Keep one choice from before the open value: the mistake may be that it was begun at all.
        length = min(length, transcript.step_at(transcript.matcher.settled))
        while length > transcript.floor and transcript.steps[length - 1].source == "forced":
            length -= 1
        length -= 1
        if length > transcript.floor and self._count and transcript.ends[length] > self._start:
            self._count = 0  # The next value that fails starts afresh.
            self._failed.clear()
        return max(length, 0)


def _place(tokens: list[int]) -> tuple[int, int]:
    return len(tokens), hash(tuple(tokens[-64:]))
