"""How like each of many texts a new one is, by spelling alone.

A text is the set of its runs of four bytes, so " card " has " car", "card" and "ard ". Two texts are as
similar as the cosine of those sets, in which a rare run weighs more (TF-IDF). Bytes suit every script: four
of them are most of an English word, and little more than one Chinese character.
"""

import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MOST_ENTRIES = 100_000  # Read for one text. Past that its commonest runs, which say least, are left out.


class Index:
    """For each run, the texts that have it."""

    def __init__(self, texts: Sequence[str]) -> None:
        runs = [_runs(text) for text in texts]
        owners = np.repeat(np.arange(len(texts), dtype=np.uint64), [len(each) for each in runs])
        entries = np.sort(np.concatenate(runs).astype(np.uint64) << np.uint64(32) | owners)
        self._owners = entries.astype(np.uint32)
        self._runs, self._counts = np.unique((entries >> np.uint64(32)).astype(np.uint32), return_counts=True)
        self._starts = np.cumsum(self._counts) - self._counts
        self._size = len(texts)
        squares = np.bincount(self._owners, np.repeat(self._squared_weight(self._counts), self._counts))
        self._lengths = np.sqrt(squares)

    def similarities(self, text: str) -> NDArray[np.float64]:
        """From 0 to 1, in the order of the texts."""
        runs = _runs(text)
        at = np.searchsorted(self._runs, runs).clip(max=len(self._runs) - 1)
        counts = np.where(self._runs[at] == runs, self._counts[at], 0)
        squares = self._squared_weight(counts)

        rarest = np.argsort(counts, kind="stable")
        rarest = rarest[np.cumsum(counts[rarest]) <= max(_MOST_ENTRIES, self._size)]
        starts, sizes = self._starts[at[rarest]], counts[rarest]
        entries = np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        shared = np.bincount(self._owners[entries], np.repeat(squares[rarest], sizes), self._size)
        return np.asarray(shared / (self._lengths * np.sqrt(squares.sum())))

    def _squared_weight(self, counts: NDArray[np.intp]) -> NDArray[np.float64]:
        return np.asarray(np.square(1 + np.log((1 + self._size) / (1 + counts))))


def folded(text: str) -> str:
    """Without letter case, typography and layout."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _runs(text: str) -> NDArray[np.uint32]:
    data = f" {folded(text)} ".encode(errors="replace").ljust(4)
    return np.unique(np.ndarray(len(data) - 3, "<u4", data, strides=1))
