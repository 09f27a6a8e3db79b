"""Writing a packed mask over logits. Bit `i % 8` of byte `i // 8` is set where token `i` is allowed."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Logits = NDArray[np.floating[Any]]
Ids = NDArray[np.intp]

# fmin(logit, NaN) is the logit and fmin(logit, -inf) is -inf, so one fmin applies a whole mask.
_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BYTE_BITS, np.nan, -np.inf).astype(np.float32)
_BANNED = np.array(-np.inf, np.float32)
_FEW = 16  # Listing tokens beats a sweep over all when they are under one in this many.


class Prepared(NamedTuple):
    """The tokens on one side of a mask, if either side has few, or else its bits."""

    allowed: Ids | None = None
    banned: Ids | None = None
    bits: bytes = b""
    only: int | None = None  # The allowed token, if there is just one.


def unpack(bits: bytes, size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(np.bool_)


@lru_cache(256)
def prepare(bits: bytes, width: int) -> Prepared:
    words = _words(bits, width)
    count = int(np.bitwise_count(words).sum())
    if count <= width // _FEW:
        allowed = _ids(words, width)
        return Prepared(allowed=allowed, only=allowed.item() if len(allowed) == 1 else None)
    if width - count <= width // _FEW:
        return Prepared(banned=_ids(~words, width))
    return Prepared(bits=bits)


def apply(bits: bytes, logits: Logits) -> float:
    """Sets each banned logit of a row to -inf. Returns the highest one left, or NaN if one is NaN."""
    mask = prepare(bits, len(logits))
    write(mask, logits, logits)
    return highest(mask, logits)


def write(mask: Prepared, logits: Logits, out: Logits) -> None:
    """Writes `logits` to `out`, with -inf for banned tokens. `out` may be `logits`."""
    allowed, banned, bits, only = mask
    if banned is not None:
        if out is not logits:
            out[...] = logits
        out[banned] = _BANNED
    elif allowed is not None:
        kept = allowed if only is None else only
        left = logits[kept]
        out[...] = _all_banned(len(out))
        out[kept] = left
    else:
        np.fmin(logits, _ceilings(bits, len(logits)), out=out)


def highest(mask: Prepared, masked: Logits) -> float:
    left = masked if mask.allowed is None else masked[mask.allowed]
    return left.item(argmax(left)) if len(left) else -np.inf


def argmax(logits: Logits) -> int:
    """The index of the highest logit, or of the first NaN. It takes less time than numpy's `max`."""
    if logits.strides == (12,) and logits.itemsize == 4:
        # numpy would copy llama.cpp's logits out of their records. The fields between them seldom win.
        index, field = divmod(int(as_strided(logits, (3 * len(logits) - 2,), (4,)).argmax()), 3)
        if not field:
            return index
    return int(logits.argmax())


def _words(bits: bytes, width: int) -> NDArray[np.uint64]:
    count = (width + 63) // 64
    return np.frombuffer(bits.ljust(8 * count, b"\0"), np.uint64, count)


def _ids(words: NDArray[np.uint64], width: int) -> Ids:
    """Where bits are set. Only the words that have any are unpacked."""
    used = (words != 0).nonzero()[0]
    found = np.unpackbits(words[used].view(np.uint8), bitorder="little").view(np.bool_).nonzero()[0]
    ids: Ids = used[found >> 6] << 6 | found & 63
    return ids[: ids.searchsorted(width)]


@lru_cache(4)
def _all_banned(width: int) -> NDArray[np.float32]:
    """Copying this row takes two thirds of the time of numpy's `fill`."""
    return np.full(width, _BANNED)


@lru_cache(16)  # Each is as large as a row of logits.
def _ceilings(bits: bytes, width: int) -> NDArray[np.float32]:
    return _CEILINGS.take(_words(bits, width).view(np.uint8), axis=0).reshape(-1)[:width]
