"""Masks for a batch, with a matcher for each row."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bytegate.matching.masks import Logits
from bytegate.matching.matcher import Matcher
from bytegate_grammars.errors import UsageError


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
