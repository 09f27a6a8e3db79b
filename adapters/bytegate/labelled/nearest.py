"""Examples that are chosen for each prompt: the labelled rows that are most like it."""

from collections.abc import Iterable, Mapping
from copy import copy
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bytegate.checks import check_counts
from bytegate.labelled.rows import Row, checked_rows, written
from bytegate.labelled.similarity import Index, folded
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import GenerationError, UsageError
from bytegate_grammars.quotes import example_answer
from bytegate_grammars.schema import JsonConstraint

_VOTERS = 8
_ABSTENTION = 0.1**2  # The weight of a voter for nothing. It prevails where no row is like the text.
_TRIAL_ROWS = 256  # Each is voted on by the others, to see how far votes can be trusted.
_TRUSTS = np.linspace(0, 20, 41)
_USUAL_TRUST = 3.0  # Taken where too few rows tell, and give or take as much.
_POWER = 2  # Models are surer than they are right, so votes count twice.


def nearest(rows: Iterable[Row], k: int = 4) -> "Nearest":
    """For `examples=`: each prompt is shown its `k` most similar rows. Among options, rows vote instead."""
    return Nearest(rows, k)


class Nearest:
    def __init__(self, rows: Iterable[Row], k: int) -> None:
        check_counts(k=k or 0)
        self.rows, self.k = checked_rows(rows), k
        self._index = Index([text for text, _ in self.rows])
        self._by_text: dict[str, list[int]] = {}
        for index, (text, _) in enumerate(self.rows):
            self._by_text.setdefault(folded(text), []).append(index)
        self._shuns_own = False
        self._has_its_quotes: dict[tuple[str, int], bool] = {}  # By a grammar and a row.
        self._polls: dict[tuple[str, ...], tuple[NDArray[np.intp], float]] = {}  # By a list of options.

    def without_own(self) -> Self:
        """The same, but that a prompt never gets a row with its own text."""
        other = copy(self)
        other._shuns_own = True
        return other

    def rows_for(self, text: str, output: Constraint[Any] | None) -> list[Row]:
        """The most similar comes last, next to the prompt."""
        ranked, _ = self._ranked(text, self._shuns_own)
        shown = [*islice((index for index in map(int, ranked) if self._can_be_shown(index, output)), self.k)]
        if len(ranked) and not shown:
            raise UsageError(
                f"Neither rows[{ranked[0]}] nor any other has all its quotes in its text: "
                "copy each quote as it stands there, or use str for that field."
            )
        return [self.rows[index] for index in reversed(shown)]

    def votes_for(self, text: str, output: Constraint[Any]) -> Mapping[str, float]:
        """An option's log-odds rise with its share of the vote, by as much as such votes prove right."""
        options = tuple(output.labels)
        if options not in self._polls:
            choices = self._choices(output)
            self._polls[options] = choices, self._trust(choices, len(options))
        choices, trust = self._polls[options]
        shares = self._shares(text, self._shuns_own, choices, len(options))
        return dict(zip(options, np.exp(_POWER * trust * shares).tolist(), strict=True))

    def _choices(self, output: Constraint[Any]) -> NDArray[np.intp]:
        """For each row, the index of its option."""
        indexes = {option: index for index, option in enumerate(output.labels)}
        texts = [written(value, output, f"rows[{index}]") for index, (_, value) in enumerate(self.rows)]
        for text in {*texts} - {*indexes}:  # Another spelling, such as 1 for 1.0.
            value = output.parse(text)
            indexes[text] = next(indexes[each] for each in output.labels if output.parse(each) == value)
        return np.array([indexes[text] for text in texts])

    def _shares(
        self, text: str, shuns_own: bool, choices: NDArray[np.intp], size: int
    ) -> NDArray[np.float64]:
        order, similarities = self._ranked(text, shuns_own)
        weights = np.square(similarities[:_VOTERS])
        return np.asarray(
            np.bincount(choices[order[:_VOTERS]], weights, size) / (weights.sum() + _ABSTENTION)
        )

    def _trust(self, choices: NDArray[np.intp], size: int) -> float:
        """The factor on the shares with which the rows best predict each other's options."""
        likelihoods = -0.5 * np.square(_TRUSTS / _USUAL_TRUST - 1)
        trials = np.flatnonzero(np.bincount(choices)[choices] > 1)  # No other row could predict the rest.
        for index in np.random.default_rng(0).permutation(trials)[:_TRIAL_ROWS]:
            scores = np.outer(_TRUSTS, self._shares(self.rows[index][0], True, choices, size))
            likelihoods += scores[:, choices[index]] - np.logaddexp.reduce(scores, axis=1)
        return float(_TRUSTS[likelihoods.argmax()])

    def _ranked(self, text: str, shuns_own: bool) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The rows' indexes, from the most similar down, and their similarities."""
        similarities = self._index.similarities(text)
        own = self._by_text.get(folded(text), []) if shuns_own else []
        similarities[own] = -1
        order = np.argsort(-similarities, kind="stable")[: len(self.rows) - len(own)]
        return order, similarities[order]

    def _can_be_shown(self, index: int, output: Constraint[Any] | None) -> bool:
        """A label may be right and yet not in its text, as after poor OCR. The model could not write it."""
        text, value = self.rows[index]
        if not (isinstance(output, JsonConstraint) and text.strip()):
            written(value, output, f"rows[{index}]")
            return True
        if (key := (output.grammar, index)) not in self._has_its_quotes:
            written(value, output, f"rows[{index}]")
            try:
                example_answer(output, text, value)
                self._has_its_quotes[key] = True
            except GenerationError:
                self._has_its_quotes[key] = False
        return self._has_its_quotes[key]

    def __repr__(self) -> str:
        return f"<the nearest {self.k} of {len(self.rows):,} rows>"
