"""What the loop asks of a model: tokens in, logits out, with a cache for each of a few sequences."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from bytegate.matching.masks import Logits as Logits

CLOSED = "This model is closed: load it again."
DEFAULT_CONTEXT = 8192  # Tokens, unless the model was trained on fewer.


class Feed(NamedTuple):
    """Tokens to append to a slot, and the indexes of those after which logits are wanted."""

    slot: int
    tokens: Sequence[int]
    outputs: Sequence[int]


class PassCosts(NamedTuple):
    """How long passes take, as multiples of a pass of one token."""

    sizes: Sequence[float]  # Of one to eight tokens. Kernels often take four at once, so three can cost more.
    token: float  # For each further token.
    rows: Sequence[float]  # What one to eight rows of logits add. The second often adds the most.

    def of(self, tokens: int, rows: int) -> float:
        further = 4 * max((tokens - 5) // 4, 0)
        logits = self.rows[min(rows, 8) - 1] * max(rows / 8, 1)
        return self.sizes[tokens - further - 1] + self.token * further + logits


class CacheFull(Exception):
    """A pass found no room in the cache that the slots share. They may hold part of what it read."""


class Checkpoints(dict[int, Any]):
    """One slot's saved states, by length. Never changed, so that slots can share it."""

    def adding(self, length: int, state: Any) -> "Checkpoints":
        """A state can take 100 MB. Other prompts most often share the first, and go on from the last."""
        lengths = sorted(self)
        return Checkpoints({each: self[each] for each in lengths[:1] + lengths[-1:]} | {length: state})

    def upto(self, length: int) -> "Checkpoints":
        return Checkpoints({each: state for each, state in self.items() if each <= length})

    def without(self, state: Any) -> "Checkpoints":
        return Checkpoints({length: each for length, each in self.items() if each is not state})


class Runtime(Protocol):
    n_ctx: int  # The tokens that all slots may hold together.
    n_batch: int  # The tokens that one pass may take.
    n_slots: int
    can_trim: bool  # False for a recurrent cache, which can be cut only at its checkpoints.
    needs_checkpoints: bool  # For that, or because a sliding window forgets.
    full_speed: int  # The tokens from which a larger pass is no cheaper for each.
    packs: bool  # Sequences lie end to end in a pass, so that it costs by their total.
    wants_even_passes: bool  # A pass is cheaper if every sequence adds as many tokens.

    @property
    def closed(self) -> bool:
        """Any thread may ask, even during a pass."""

    def using(self) -> AbstractContextManager[None]:
        """Brackets each run of the calls below. Raises `UsageError` if the model is closed."""

    def pass_costs(self) -> PassCosts | None:
        """None turns speculation off."""

    def held(self, slot: int) -> Sequence[int]:
        """The tokens in a slot's cache."""

    def resumable(self, slot: int, length: int) -> int:
        """The most tokens, up to `length`, that `trim` could leave in a slot."""

    def trim(self, slot: int, length: int) -> None:
        """Keeps as many of the first `length` tokens of a slot as it can."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Makes `target` hold as many of the first `length` tokens of `source` as it can."""

    def checkpoint(self, slot: int) -> None:
        """Makes a slot's present length one that it can be cut back to."""

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """One pass. For each feed, a row of logits for each of its `outputs`, valid until the next pass.

        Raises `CacheFull`.
        """

    def close(self) -> None:
        """Frees what this runtime made, and nothing that it borrowed."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the start that both share."""
    if second[: len(first)] == first:
        return len(first)
    length, stride = 0, 256
    while stride:  # Comparing slices is many times faster than comparing tokens.
        part = first[length : length + stride]
        if len(part) == stride and part == second[length : length + stride]:
            length += stride
        else:
            stride //= 4
    return length
