"""`nearest` chooses examples for each prompt: the labelled rows that are most like it, by spelling alone.

A text is the set of its runs of four bytes, so " card " has " car", "card" and "ard ". Two texts are as
similar as the cosine of those sets, in which a rare run weighs more (TF-IDF). Bytes suit every script: four
of them are most of an English word, and little more than one Chinese character.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from copy import copy
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bytegate.checks import check_counts
from bytegate.labelled import Row, checked_rows, written
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import GenerationError, UsageError
from bytegate_grammars.quotes import example_answer
from bytegate_grammars.quotes.source import in_plain_type
from bytegate_grammars.schema import JsonConstraint

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]

_MOST_ENTRIES = 100_000  # Read for one text, in about a millisecond. Its commonest runs say least, and go.

_VOTERS = 8
_ABSTENTION = 0.1**2  # The weight of a voter for nothing. It prevails where no row is like the text.
_TRIAL_ROWS = 256  # Each is voted on by the others, to see how far votes can be trusted.
_TRUSTS = np.linspace(0, 20, 41)  # Those that are tried: the nats that a unanimous vote is worth.
_USUAL_TRUST = 3.0  # Taken where too few rows tell, and give or take as much.
_POWER = 2  # Models are surer than they are right, so votes count twice.


def nearest(rows: Iterable[Row], k: int = 4) -> "Nearest":
    """For `examples=`: each prompt is shown its `k` most similar rows. Among options, rows vote instead."""
    return Nearest(rows, k)


class Nearest:
    def __init__(self, rows: Iterable[Row], k: int) -> None:
        check_counts(k=k or 0)
        self.rows, self.k = checked_rows(rows), k
        for index, (text, _) in enumerate(self.rows):
            if not isinstance(text, str):
                fix = "nearest compares texts, so pass such rows as they are, in examples="
                raise UsageError(f"rows[{index}] has an image or messages for its text: {fix}.")
        self._texts = [folded(text) for text, _ in self.rows]
        self._index = _Index(self._texts)
        self._by_text: dict[str, list[int]] = {}
        for index, text in enumerate(self._texts):
            self._by_text.setdefault(text, []).append(index)
        self._leaves_own_out = False
        self._has_its_quotes: dict[tuple[str, int], bool] = {}  # By a grammar and a row.
        self._polls: dict[tuple[str, ...], tuple[Indexes, float]] = {}  # By a list of options.

    def without_own(self) -> Self:
        """A copy that never gives a prompt a row with its own text."""
        other = copy(self)
        other._leaves_own_out = True
        return other

    def rows_for(self, text: str, output: Constraint[Any] | None) -> list[Row]:
        """The examples for a prompt. The most similar comes last, next to it."""
        ranked, _ = self._ranked(folded(text), self._leaves_own_out)
        shown = [*islice((index for index in map(int, ranked) if self._can_be_shown(index, output)), self.k)]
        if len(ranked) and not shown:
            raise UsageError(
                f"Neither rows[{ranked[0]}] nor any other has all its quotes in its text: "
                "copy each quote as it stands there, or use str for that field."
            )
        return [self.rows[index] for index in reversed(shown)]

    def _ranked(self, text: str, leaves_own_out: bool) -> tuple[Indexes, Floats]:
        """The rows' indexes, from the most like a folded text down, and their similarities."""
        similarities = self._index.similarities(text)
        own = self._by_text.get(text, []) if leaves_own_out else []
        similarities[own] = -1
        order = np.argsort(-similarities, kind="stable")[: len(self.rows) - len(own)]
        return order, similarities[order]

    def _can_be_shown(self, index: int, output: Constraint[Any] | None) -> bool:
        """A label may be right and yet not in its text, as after poor OCR. The model could not write it."""
        text, value = self.rows[index]
        if not isinstance(output, JsonConstraint):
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

    def votes_for(self, text: str, output: Constraint[Any]) -> Mapping[str, float]:
        """A factor on each option's odds. It rises with its share of the vote, as far as votes are right."""
        options = tuple(output.labels)
        if options not in self._polls:
            choices = self._choices(output)
            self._polls[options] = choices, self._trust(choices, len(options))
        choices, trust = self._polls[options]
        shares = self._shares(folded(text), self._leaves_own_out, choices, len(options))
        return dict(zip(options, np.exp(_POWER * trust * shares).tolist(), strict=True))

    def _choices(self, output: Constraint[Any]) -> Indexes:
        """For each row, the index of its option."""
        indexes = {option: index for index, option in enumerate(output.labels)}
        texts = [written(value, output, f"rows[{index}]") for index, (_, value) in enumerate(self.rows)]
        for text in {*texts} - {*indexes}:  # Another spelling, such as 1 for 1.0.
            value = output.parse(text)
            indexes[text] = next(indexes[each] for each in output.labels if output.parse(each) == value)
        return np.array([indexes[text] for text in texts])

    def _shares(self, text: str, leaves_own_out: bool, choices: Indexes, size: int) -> Floats:
        """The share of the vote that each of `size` options gets from the rows most like a folded text."""
        order, similarities = self._ranked(text, leaves_own_out)
        voters, weights = order[:_VOTERS], np.square(similarities[:_VOTERS])
        return np.asarray(np.bincount(choices[voters], weights, size) / (weights.sum() + _ABSTENTION))

    def _trust(self, choices: Indexes, size: int) -> float:
        """The factor on the shares with which the rows best predict each other's options."""
        likelihoods = -0.5 * np.square(_TRUSTS / _USUAL_TRUST - 1)
        trials = np.flatnonzero(np.bincount(choices)[choices] > 1)  # No other row could predict the rest.
        for index in np.random.default_rng(0).permutation(trials)[:_TRIAL_ROWS]:
            scores = np.outer(_TRUSTS, self._shares(self._texts[index], True, choices, size))
            likelihoods += scores[:, choices[index]] - np.logaddexp.reduce(scores, axis=1)
        return float(_TRUSTS[likelihoods.argmax()])

    def __repr__(self) -> str:
        return f"<the nearest {self.k} of {len(self.rows):,} rows>"


class _Index:
    """An inverted index of folded texts. An entry is one run of one text, and entries are sorted by run."""

    def __init__(self, texts: list[str]) -> None:
        runs = [_runs(text) for text in texts]
        owners = np.repeat(np.arange(len(texts), dtype=np.uint64), [len(each) for each in runs])
        entries = np.sort(np.concatenate(runs).astype(np.uint64) << np.uint64(32) | owners)
        self._size, self._owners = len(texts), entries.astype(np.uint32)
        self._runs, self._counts = np.unique((entries >> np.uint64(32)).astype(np.uint32), return_counts=True)
        self._starts = np.cumsum(self._counts) - self._counts
        squares = np.repeat(self._squared_weights(self._counts), self._counts)
        self._lengths = np.sqrt(np.bincount(self._owners, squares))

    def similarities(self, text: str) -> Floats:
        """From 0 to 1, in the order of the texts."""
        runs = _runs(text)
        at = np.searchsorted(self._runs, runs).clip(max=len(self._runs) - 1)
        counts = np.where(self._runs[at] == runs, self._counts[at], 0)
        squares = self._squared_weights(counts)
        rarest = np.argsort(counts, kind="stable")
        rarest = rarest[np.cumsum(counts[rarest]) <= max(_MOST_ENTRIES, self._size)]
        starts, sizes = self._starts[at[rarest]], counts[rarest]
        entries = np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        shared = np.bincount(self._owners[entries], np.repeat(squares[rarest], sizes), self._size)
        return np.asarray(shared / (self._lengths * np.sqrt(squares.sum())))

    def _squared_weights(self, counts: Indexes) -> Floats:
        return np.asarray(np.square(1 + np.log((1 + self._size) / (1 + counts))))


def folded(text: str) -> str:
    """A text without its letter case, accents, typography and layout."""
    return " ".join(in_plain_type(unicodedata.normalize("NFC", text)).split())


def _runs(text: str) -> NDArray[np.uint32]:
    data = f" {text} ".encode(errors="replace").ljust(4)
    return np.unique(np.ndarray(len(data) - 3, "<u4", data, strides=1))
