"""Writing a packed mask over logits. Bit `i % 8` of byte `i // 8` is set where token `i` is allowed."""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.floating[Any]]
Ids = NDArray[np.intp]

# fmin(logit, NaN) is the logit and fmin(logit, -inf) is -inf, so one fmin applies a whole mask.
_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BYTE_BITS, np.nan, -np.inf).astype(np.float32)
_FEW = 16  # Listing tokens beats a sweep over all when they are under one in this many.
_KEPT = 32


class Prepared(NamedTuple):
    """A mask in the form that is quickest to apply. One field is set."""

    allowed: Ids | None = None
    banned: Ids | None = None
    ceilings: NDArray[np.float32] | None = None


class _Recent(threading.local):
    """Every token of a string has the same mask. Comparing masks is far quicker than hashing them."""

    def __init__(self) -> None:
        self.masks: list[tuple[bytes, int, Prepared]] = []


_recent = _Recent()


def unpack(bits: bytes, size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(np.bool_)


def prepare(bits: bytes, width: int) -> Prepared:
    masks = _recent.masks
    for index, (known_bits, known_width, known) in enumerate(masks):
        if known_bits == bits and known_width == width:
            masks.insert(0, masks.pop(index))
            return known
    mask = unpack(bits, width)
    count = np.count_nonzero(mask)
    if count <= width // _FEW:
        made = Prepared(allowed=mask.nonzero()[0])
    elif width - count <= width // _FEW:
        made = Prepared(banned=(~mask).nonzero()[0])
    else:
        padded = np.frombuffer(bits.ljust((width + 7) // 8, b"\0"), np.uint8)
        made = Prepared(ceilings=_CEILINGS.take(padded, axis=0).reshape(-1)[:width])
    masks[:] = [(bits, width, made), *masks[: _KEPT - 1]]
    return made


def apply(bits: bytes, logits: Logits) -> float:
    """Sets each banned logit of a row to -inf. Returns the highest one left, or NaN if one is NaN."""
    allowed, banned, ceilings = prepare(bits, len(logits))
    left = logits
    if allowed is not None:
        left = logits[allowed]
        logits.fill(-np.inf)
        logits[allowed] = left
    elif ceilings is not None:
        np.fmin(logits, ceilings, out=logits)
    else:
        logits[banned] = -np.inf
    return float(left[left.argmax()]) if len(left) else -np.inf  # argmax finds a NaN, and beats max.
