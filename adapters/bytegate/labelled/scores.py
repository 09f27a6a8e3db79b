"""How often one field was right, and how far its confidence can be trusted."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from bytegate_grammars.errors import UsageError

_Z = 1.96  # For intervals of 95%.


class Answer(NamedTuple):
    """One field of one row, beside its label. The counts are of values, or of a list's items."""

    row: int
    pointer: str
    expected: Any
    found: Any
    confidence: float | None
    is_right: bool
    matched: int = 0
    swapped: int = 0  # Found in the place of another.
    missed: int = 0
    invented: int = 0
    error: BaseException | None = None  # If the row has no value at all.


class Cut(NamedTuple):
    """The answers whose confidence is `threshold` or more."""

    threshold: float
    kept: int
    right: int


class Score:
    def __init__(self, answers: Iterable[Answer]) -> None:
        self.answers = list(answers)
        self.missed = sum(answer.missed for answer in self.answers)
        self.invented = sum(answer.invented for answer in self.answers)

    @property
    def accuracy(self) -> float:
        return sum(answer.is_right for answer in self.answers) / len(self.answers)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, in which the accuracy on more rows of this kind lies 19 times in 20."""
        size, share = len(self.answers), self.accuracy
        middle = share + _Z**2 / (2 * size)
        spread = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
        scale = 1 + _Z**2 / size
        return max((middle - spread) / scale, 0.0), min((middle + spread) / scale, 1.0)

    @property
    def f1(self) -> float | None:
        """Of the values that are not null, and the items of lists. None if there are none."""
        matched = sum(answer.matched for answer in self.answers)
        swapped = sum(answer.swapped for answer in self.answers)
        total = 2 * (matched + swapped) + self.missed + self.invented
        return 2 * matched / total if total else None

    @property
    def auroc(self) -> float | None:
        """The odds that a right answer has more confidence than a wrong one. None without both."""
        rated = [(each.confidence, each.is_right) for each in self.answers if each.confidence is not None]
        right = [confidence for confidence, is_right in rated if is_right]
        wrong = sorted(confidence for confidence, is_right in rated if not is_right)
        twice_the_wins = sum(bisect_left(wrong, each) + bisect_right(wrong, each) for each in right)
        return twice_the_wins / (2 * len(right) * len(wrong)) if right and wrong else None

    @cached_property
    def cuts(self) -> list[Cut]:
        """One for each confidence that an answer has, from the highest down."""
        rated = [(each.confidence, each.is_right) for each in self.answers if each.confidence is not None]
        cuts, kept, right = [], 0, 0
        for confidence, ties in groupby(sorted(rated, reverse=True), key=lambda pair: pair[0]):
            for _, is_right in ties:
                kept, right = kept + 1, right + is_right
            cuts.append(Cut(confidence, kept, right))
        return cuts

    def threshold(self, precision: float = 0.95) -> float | None:
        """The confidence from which that share of answers is right. None if these rows show none."""
        return cut.threshold if (cut := self.cut(precision)) else None

    def kept(self, precision: float = 0.95) -> int:
        """How many answers reach the `threshold`."""
        return cut.kept if (cut := self.cut(precision)) else 0

    def cut(self, precision: float, doubt: int = 1) -> Cut | None:
        """It counts `doubt` more mistakes than it saw, or else a few lucky rows would prove anything."""
        check_precision(precision)
        return next((c for c in reversed(self.cuts) if c.right / (c.kept + doubt) >= precision), None)

    def __repr__(self) -> str:
        return f"<Score: {self.accuracy:.0%} of {len(self.answers):,} right>"


def check_precision(precision: float) -> None:
    if not 0 < precision < 1:
        raise UsageError(f"No rows can show a precision of {precision}: give a share below 1, such as 0.95.")
