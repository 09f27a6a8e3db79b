"""LongRoPE (Phi-3.5, Phi-4-mini) places every token of a sequence on another scale once it passes a length.

What was cached on one scale is wrong on the other, so each has a runtime. A sequence that outgrows the short
one is read again by the long one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np

from bytegate.decoding.batching import share_pass
from bytegate.decoding.prompt_cache import SavesState, State
from bytegate.decoding.runtime import CacheFull, Feed, Logits, PassCosts, Runtime


class LongRopeRuntime:
    def __init__(self, short: Runtime, long: Runtime, switch: int) -> None:
        """`short` is for sequences of up to `switch` tokens."""
        self._short, self._long, self._switch = short, long, switch
        self.n_ctx = self.n_batch = long.n_ctx  # Only a whole prompt shows which scale it needs.
        self.n_slots = min(short.n_slots, long.n_slots)
        self.can_trim, self.needs_checkpoints = long.can_trim, long.needs_checkpoints
        self.full_speed, self.packs, self.wants_even_passes = long.n_ctx, long.packs, long.wants_even_passes

    @property
    def closed(self) -> bool:
        return self._long.closed

    @contextmanager
    def using(self) -> Iterator[None]:
        with self._short.using(), self._long.using():
            for slot in range(self.n_slots):
                if self._long.held(slot):  # A move may have been interrupted.
                    self.trim(slot, len(self.held(slot)))
            yield

    def pass_costs(self) -> PassCosts | None:
        return self._short.pass_costs()

    def identity(self) -> object:
        return (self._long.identity(), self._switch) if isinstance(self._long, SavesState) else None

    def save(self, slot: int) -> State | None:
        return cast(SavesState, self._home(slot)).save(slot)

    def restore(self, slot: int, tokens: list[int], state: State) -> None:
        self.trim(slot, 0)
        home = self._long if len(tokens) > self._switch else self._short
        cast(SavesState, home).restore(slot, tokens, state)

    def held(self, slot: int) -> Sequence[int]:
        return self._home(slot).held(slot)

    def resumable(self, slot: int, length: int) -> int:
        home = self._home(slot)
        length = home.resumable(slot, length)
        return length if home is self._short or length > self._switch else 0

    def trim(self, slot: int, length: int) -> None:
        home, length = self._home(slot), self.resumable(slot, length)
        for side in (self._short, self._long):
            side.trim(slot, length if side is home else 0)

    def copy(self, source: int, target: int, length: int) -> None:
        self.trim(target, 0)
        self._home(source).copy(source, target, self.resumable(source, length))

    def checkpoint(self, slot: int) -> None:
        self._home(slot).checkpoint(slot)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        short: list[Feed] = []
        long: list[Feed] = []
        moving = []
        for slot, tokens, outputs in feeds:
            held = self.held(slot)
            room = self._switch - len(held)
            if not 0 <= room < len(tokens):
                (long if room < 0 else short).append(Feed(slot, tokens, outputs))
                continue
            if early := [index for index in outputs if index < room]:
                short.append(Feed(slot, tokens[: early[-1] + 1], early))
            long.append(Feed(slot, [*held, *tokens], [len(held) + index for index in outputs[len(early) :]]))
            moving.append(slot)
        load = sum(len(self._long.held(slot)) for slot in range(self.n_slots)) if moving else 0
        if load + sum(len(feed.tokens) for feed in long) > self.n_ctx:
            raise CacheFull  # Half a move would be lost.
        rows: dict[int, list[Logits]] = {feed.slot: [] for feed in feeds}
        _read(self._short, short, rows)
        _read(self._long, long, rows)
        for slot in moving:
            self._short.trim(slot, 0)
        return [np.concatenate(rows[feed.slot]) for feed in feeds]

    def close(self) -> None:
        self._short.close()
        self._long.close()

    def _home(self, slot: int) -> Runtime:
        return self._long if len(self._long.held(slot)) > self._switch else self._short


def _read(runtime: Runtime, feeds: list[Feed], rows: dict[int, list[Logits]]) -> None:
    """Runs `feeds` in as many passes as they take."""
    while feeds:
        sizes = share_pass({feed.slot: len(feed.tokens) for feed in feeds}, runtime)
        now, later = [], []
        for slot, tokens, outputs in feeds:
            if size := sizes.get(slot, 0):
                now.append(Feed(slot, tokens[:size], [index for index in outputs if index < size]))
            if size < len(tokens):
                later.append(Feed(slot, tokens[size:], [index - size for index in outputs if index >= size]))
        for feed, logits in zip(now, runtime.forward(now), strict=True):
            rows[feed.slot].append(logits.copy())
        feeds = later
