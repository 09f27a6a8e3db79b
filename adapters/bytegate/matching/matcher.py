"""Choosing a token that a constraint allows, and masking the others."""

import math
import reprlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bytegate.checks import check_counts
from bytegate.matching import masks
from bytegate.matching.cursor import Cursor
from bytegate.matching.masks import Logits
from bytegate.matching.sampling import Sampling, top
from bytegate_grammars.constraint import Violation
from bytegate_grammars.errors import UsageError

_GREEDY = Sampling()


class Matcher(Cursor):
    """Made by `Vocabulary.matcher`. Use one from one thread at a time; `fork` gives an independent copy."""

    def apply(self, logits: Logits) -> None:
        """Sets the logits of banned tokens to -inf, in place, in one row or in each row of a batch."""
        if not (isinstance(logits, np.ndarray) and logits.dtype.kind == "f" and logits.flags.writeable):
            raise UsageError(f"apply() needs a writable numpy array of floats, not {reprlib.repr(logits)}.")
        bits = self._bits()
        for row in [logits] if logits.ndim == 1 else map(logits.__getitem__, np.ndindex(logits.shape[:-1])):
            self.check_logit(masks.apply(bits, row))

    def prepared(self, width: int) -> masks.Prepared:
        return masks.prepare(self._bits(), width)

    def pick(self, logits: Logits, *, seed: "int | np.random.Generator | None" = None, **options: Any) -> int:
        """The best allowed id, or with `temperature` and other `Sampling` options, a drawn one.

        Changes neither the matcher nor the logits. To reproduce a run, pass one `Generator` to every call.
        """
        row = np.asarray(logits)
        if row.ndim != 1 or row.dtype.kind != "f" or not len(row):
            raise UsageError(f"pick() takes one row of floats, not {row.dtype} of shape {row.shape}.")
        sampling = Sampling(**options) if options else _GREEDY
        if forced := self.forced():
            if not self.allows(forced[0]):
                raise self.dead_end(self.violation_in(forced[:1]))
            self.check_logit(row[forced[0]] if forced[0] < len(row) else -math.inf)
            return forced[0]
        if not (seed is None or isinstance(seed, np.random.Generator)):
            check_counts(0, seed=seed)
            seed = np.random.default_rng([seed, len(self.tokens)])  # Not the same draw at every place.
        random = (seed or _unseeded()) if sampling.temperature else None
        return self.choose(sampling.adjust(row, self.tokens), sampling, random)

    def choose(self, logits: Logits, sampling: Sampling, random: "np.random.Generator | None") -> int:
        """`pick`, for a caller that has taken the forced tokens, and adjusted the logits by `sampling`."""
        token = sampling.check_first(logits, self.allows, random)
        if token is not None:
            return token
        bits = self._bits()
        ids = masks.prepare(bits, len(logits)).allowed
        if ids is None:
            row = logits.copy()
            self.check_logit(masks.apply(bits, row))
        else:
            row = logits[ids]
            self.check_logit(row.max(initial=-np.inf))
        # Only deferred checks can refuse a draw now. Each time they do, weed out more.
        violation = None
        for weeded in (16, 256, 4096, len(row), 0):
            token = sampling.draw(row, random)
            token = token if ids is None else int(ids[token])
            if self._watcher is None or self.allows(token):
                return token
            violation = violation or self.violation_in([token])
            likely = top(row, weeded)
            row[likely[self._refused((likely if ids is None else ids[likely]).tolist())]] = -np.inf
            if row.max() == -np.inf:
                break
        raise self.dead_end(violation)

    def _refused(self, tokens: list[int]) -> list[bool]:
        """Which of these fail a deferred check. One look at a first byte often settles thousands."""

        @cache
        def may_start(byte: bytes) -> bool:
            try:
                return self._watcher is None or bool(self._watcher.after(byte))
            except Violation:
                return False

        pieces, kinds = self.table.pieces, self.table.kinds
        return [
            not ((kinds[token] or may_start(pieces[token][:1])) and self.allows(token)) for token in tokens
        ]

    def check_logit(self, highest: float) -> None:
        """Raises unless a token can be drawn, given the highest logit that is allowed."""
        if math.isfinite(highest):
            return
        if highest != -math.inf:
            raise self._error(f"an allowed token has the logit {highest}. Check the model and its precision")
        if not self.mask().any():
            raise self.dead_end()
        raise self._error(
            "every allowed token is at -inf or past the end of the logits. "
            "Drop the other filters (minimum length, banned words), or pass the whole row"
        )


@cache
def _unseeded() -> "np.random.Generator":
    """numpy.random is slow to import, and a greedy choice does not need it."""
    return np.random.default_rng()


def bitmasks(matchers: Sequence[Matcher], out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
    """One packed mask for each matcher, in the layout of vLLM and xgrammar. `out` may be wider or taller."""
    rows = [matcher.bitmask() for matcher in matchers]
    width = max(map(len, rows), default=0)
    if out is None:
        out = np.empty((len(rows), width), np.int32)
    elif out.dtype != np.int32 or out.ndim != 2 or len(out) < len(rows) or out.shape[1] < width:
        raise UsageError(f"`out` is {out.dtype} {out.shape}: pass int32 of at least {(len(rows), width)}.")
    for target, row in zip(out, rows, strict=False):
        target[: len(row)] = row
        target[len(row) :] = 0
    return out


def apply_masks(matchers: Sequence[Matcher], logits: Logits) -> None:
    """Masks each row of `logits`, in place, by its own matcher."""
    if len(matchers) != len(logits):
        raise UsageError(f"Got {len(matchers)} matchers and {len(logits)} rows of logits: pass one for each.")
    for matcher, row in zip(matchers, logits, strict=True):
        matcher.apply(row)
