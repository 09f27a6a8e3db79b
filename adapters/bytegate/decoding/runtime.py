"""What the loop asks of a model: tokens in, logits out, with a cache for each of a few sequences."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from bytegate.matching.masks import Logits as Logits

DEFAULT_CONTEXT = 8192  # Tokens, unless the model was trained on fewer.


class Feed(NamedTuple):
    """Tokens to append to a slot, and the indexes of those after which logits are wanted."""

    slot: int
    tokens: Sequence[int]
    outputs: Sequence[int]


class PassCosts(NamedTuple):
    """What a pass takes, in passes of one token. They are fixed, so that no output follows timing noise."""

    token: float  # Each token that is in no group.
    group: float  # Each group of four, which some kernels take at once.
    row: float  # Each row of logits.

    def of(self, tokens: int, rows: int) -> float:
        return 1 + self.group * (tokens // 4) + self.token * (tokens % 4 - 1) + self.row * (rows - 1)


class CacheFull(Exception):
    """A pass found no room in the cache that the slots share. Nothing has changed."""


class Runtime(Protocol):
    n_ctx: int  # The tokens that all slots may hold together.
    n_batch: int  # The tokens that one pass may take.
    n_slots: int
    can_trim: bool  # False for a recurrent cache, which can only grow or start again.
    costs: PassCosts | None  # None turns guessing off.
    wants_even_passes: bool  # A pass is cheaper if every sequence adds as many tokens.

    def using(self) -> AbstractContextManager[None]:
        """Brackets each run of the calls below. Raises `UsageError` if the model is closed."""

    def held(self, slot: int) -> Sequence[int]:
        """The tokens in a slot's cache."""

    def trim(self, slot: int, length: int) -> None:
        """Keeps the first `length` tokens of a slot, or none if the cache cannot be cut there."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Makes `target` hold the first `length` tokens of `source`, or none if they cannot be shared."""

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """One pass. For each feed, a row of logits for each of its `outputs`, valid until the next pass.

        Raises `CacheFull`.
        """

    def close(self) -> None:
        """Frees what this runtime made, and nothing that it borrowed."""
