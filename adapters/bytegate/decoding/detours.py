"""Where to go back to when a deferred check fails, and how not to walk the same path again.

In a set of `red | blue`, after `["red", "r` the duplicate is forced: only going back can mend it.
"""

from collections import Counter

import numpy as np

from bytegate.decoding.runtime import Logits
from bytegate_grammars import limits
from bytegate_grammars.constraint import Violation

_PATIENCE = 6  # Refusals within one value before it is begun again.
_TRIES_INSIDE = 8  # After these, the choices made before the value are suspect too.
_DISCOURAGEMENT = 100.0  # In logits. Not a ban, so that once all have failed the least tried goes next.


class Detours:
    def __init__(self, random: np.random.Generator) -> None:
        self.count = 0
        self._random = random
        self._start = 0  # Of the value that failed last.
        self._failed: dict[tuple[int, int], Counter[int]] = {}
        self._refusals: Counter[int] = Counter()

    @property
    def temperature(self) -> float:
        """A model that keeps failing has to leave its habits."""
        return min(1.5, 0.2 * (self.count - 1))

    def may_retry(self) -> bool:
        return self.count < limits.RETRIES

    def is_stuck(self, violation: Violation) -> bool:
        """Whether one value has been refused too often. Half the retries are kept for dead ends."""
        self._refusals[violation.start] += 1
        return self._refusals[violation.start] > _PATIENCE and self.count < limits.RETRIES // 2

    def choose(self, violation: Violation, inside: list[int], choices: list[int], tokens: list[int]) -> int:
        """The index of the token to choose again: at first the value's first, later any."""
        self.count += 1
        self._start = violation.start
        self._refusals.clear()
        suspects = inside if inside and (self.count <= _TRIES_INSIDE or self.count % 2) else choices
        index = suspects[0 if self.count <= 2 else self._random.integers(len(suspects))]
        self._failed.setdefault(_place(tokens[:index]), Counter())[tokens[index]] += 1
        return index

    def discourage(self, logits: Logits, tokens: list[int]) -> Logits:
        failed = self._failed.get(_place(tokens))
        if failed:
            logits = logits.copy()
            logits[list(failed)] -= _DISCOURAGEMENT * np.array(list(failed.values()), np.float32)
        return logits

    def forget_before(self, offset: int) -> None:
        """Once the value that failed is settled, the next one starts afresh."""
        if self.count and offset > self._start:
            self.count = 0
            self._failed.clear()


def _place(tokens: list[int]) -> tuple[int, int]:
    return len(tokens), hash(tuple(tokens[-64:]))
