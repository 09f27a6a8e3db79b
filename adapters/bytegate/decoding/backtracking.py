"""Going back when a deferred check fails, and not walking the same path again.

In a set of `red | blue`, after `["red", "r` the duplicate is forced: only going back can mend it.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from bytegate.decoding.runtime import Logits
from bytegate.decoding.transcript import Transcript
from bytegate.matching.sampling import Sampling
from bytegate_grammars import limits

_PATIENCE = 6  # Refusals within one value before it is begun again.
_TRIES_INSIDE = 8  # After these, the choices made before the value are suspect too.
_DISCOURAGEMENT = 100.0  # In logits. Not a ban, so that once all have failed the least tried goes next.


class Backtracker:
    def __init__(self, transcript: Transcript, sampling: Sampling, random: np.random.Generator) -> None:
        self._transcript, self._sampling, self._random = transcript, sampling, random
        self._count = 0  # How often it has gone back
        self._start = 0  # for the value that begins at this byte.
        self._failed: dict[tuple[int, int], Counter[int]] = {}
        self._refusals: Counter[int] = Counter()

    @property
    def is_retrying(self) -> bool:
        return self._count > 0

    def choose(self, logits: Logits) -> int:
        """A token, off the paths that have failed. Raises `DeadEnd` if one value is refused too often."""
        matcher, sampling = self._transcript.matcher, self._sampling
        if self._count:
            if failed := self._failed.get(_place(matcher.tokens)):
                logits = logits.copy()
                logits[list(failed)] -= _DISCOURAGEMENT * np.array(list(failed.values()), np.float32)
            # A model that keeps failing has to leave its habits.
            heat = min(1.5, 0.2 * (self._count - 1))
            sampling = replace(sampling, temperature=max(sampling.temperature, heat))
        token = matcher.choose(logits, sampling, self._random)
        if matcher.violation is not None:
            self._refusals[matcher.violation.start] += 1
            # Half the retries are kept for true dead ends.
            if self._refusals[matcher.violation.start] > _PATIENCE and self._count < limits.RETRIES // 2:
                raise matcher.dead_end()
        return token

    def go_back(self) -> bool:
        """Rewinds to a choice: at first the refused value's first, later any."""
        transcript, violation = self._transcript, self._transcript.matcher.violation
        choices = [
            i for i in range(transcript.floor, len(transcript)) if transcript.steps[i].source == "sampled"
        ]
        if violation is None or not choices or self._count >= limits.RETRIES:
            return False
        self._count, self._start = self._count + 1, violation.start
        self._refusals.clear()
        inside = [index for index in choices if transcript.ends[index + 1] > violation.start]
        suspects = inside if inside and (self._count <= _TRIES_INSIDE or self._count % 2) else choices
        index = suspects[0 if self._count <= 2 else self._random.integers(len(suspects))]
        tokens = transcript.matcher.tokens
        self._failed.setdefault(_place(tokens[:index]), Counter())[tokens[index]] += 1
        transcript.rewind(index)
        return True

    def settled(self, floor: int, length: int) -> int:
        """How many of the first `length` steps it will never take back, of which `floor` are known."""
        transcript = self._transcript
        if transcript.matcher.watched:
            # Keep one choice from before the open value: the mistake may be that it was begun at all.
            length = min(length, transcript.step_at(transcript.matcher.settled))
            while length > floor and transcript.steps[length - 1].source != "sampled":
                length -= 1
            length -= 1
        if length > floor and self._count and transcript.ends[length] > self._start:
            self._count = 0  # The next value that fails starts afresh.
            self._failed.clear()
        return max(length, floor)


def _place(tokens: list[int]) -> tuple[int, int]:
    return len(tokens), hash(tuple(tokens[-64:]))
