"""Writing a packed mask over logits. Bit `i % 8` of byte `i // 8` is set where token `i` is allowed."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.floating[Any]]

# fmin(logit, NaN) is the logit and fmin(logit, -inf) is -inf, so one fmin applies a whole mask.
_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BYTE_BITS, np.nan, -np.inf).astype(np.float32)


class _LastMask(threading.local):
    """Every token of a string has the same mask, so the last one is kept unpacked."""

    bits = b""
    ceilings = np.empty((0, 8), np.float32)


_last = _LastMask()


def unpack(bits: bytes, size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(np.bool_)


def few_allowed(bits: bytes, width: int) -> NDArray[np.intp] | None:
    """The allowed ids below `width`, if they are so few that listing them beats a sweep over all."""
    words = np.frombuffer(bits, np.uint32)
    used = (words != 0).nonzero()[0]
    if len(used) > len(words) // 16:
        return None
    places = np.unpackbits(words[used].view(np.uint8), bitorder="little").view(np.bool_).nonzero()[0]
    ids: NDArray[np.intp] = used[places >> 5] * 32 + (places & 31)
    return ids if len(bits) * 8 <= width else ids[ids < width]


def apply(bits: bytes, logits: Logits) -> float:
    """Sets each banned logit to -inf. Returns the highest one left, NaN first, in the worst row."""
    width = logits.shape[-1]
    if bits != _last.bits and (ids := few_allowed(bits, width)) is not None:
        left = logits[..., ids]
        logits.fill(-np.inf)
        logits[..., ids] = left
    else:
        left = logits[..., : len(bits) * 8]
        np.fmin(left, _ceilings(bits)[:width], out=left)
        if width > len(bits) * 8:
            logits[..., len(bits) * 8 :] = -np.inf
    if left.ndim == 1 and len(left):
        return float(left[left.argmax()])  # argmax finds a NaN too, and is faster than max.
    highest = left.max(axis=-1, initial=-np.inf)
    return float(highest.flat[np.isfinite(highest).argmin()])


def _ceilings(bits: bytes) -> NDArray[np.float32]:
    if bits != _last.bits:
        _last.bits = b""
        if len(_last.ceilings) != len(bits):
            _last.ceilings = np.empty((len(bits), 8), np.float32)
        _CEILINGS.take(np.frombuffer(bits, np.uint8), axis=0, out=_last.ceilings, mode="clip")
        _last.bits = bits
    return _last.ceilings.reshape(-1)
