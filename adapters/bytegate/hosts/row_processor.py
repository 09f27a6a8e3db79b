"""A logits processor for hosts that pass rows of ids, as transformers and mlx-lm do.

Beam search reorders and copies rows, and drafting goes back, with no word to a processor. So each call
finds every row's state from the row's own tokens, starting from the nearest row of the last call.
"""

import zlib
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bytegate.hosts.guide import Steering, force
from bytegate.hosts.processor import REUSED, Processor
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.masks import Logits
from bytegate_grammars.errors import GenerationError, UsageError

T = TypeVar("T")
Ids = NDArray[np.int64]


@dataclass
class _Row:
    output: Steering  # It has taken as many of the row's tokens as are valid.
    checksums: list[int] = field(default_factory=lambda: [0])  # Of its text, before and after each token.
    error: GenerationError | None = None

    def is_open_at(self, length: int) -> bool:
        return len(self.output.matcher.tokens) == length and not self.output.matcher.stopped

    def fork(self) -> "_Row":
        return _Row(self.output.fork(), self.checksums.copy(), self.error)


class RowProcessor(Processor[T]):
    def _restart(self) -> None:
        super()._restart()
        self._rows: list[_Row] = []
        self._ids: Ids = np.empty((0, 0), np.int64)
        self._visited = {0}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        try:
            if scores.shape[-1] != len(self.vocab):
                raise UsageError(
                    f"The processor got {scores.shape[-1]:,} logits, but its model has {len(self.vocab):,} "
                    "tokens. An assistant must have the same tokenizer: drop it, or choose one that has."
                )
            return self._step(input_ids, scores)
        except BaseException as error:
            self._error = error
            raise

    @abstractmethod
    def _step(self, input_ids: Any, scores: Any) -> Any: ...

    def _masked(self, outputs: list[Steering | None], rows: Logits) -> Logits:
        """A copy, because the host keeps the scores that it passes."""
        masked = np.empty_like(rows)
        for index, output in enumerate(outputs):
            try:
                if output is None:
                    force(self._stop, masked[index])
                else:
                    output.steer(rows[index], masked[index])
            except DeadEnd as error:
                self._rows[index].error = error
                masked[index] = -np.inf
        return masked

    def _catch_up(self, ids: Ids) -> list[Steering | None]:
        """For each row its output, unless it has ended."""
        parents = self._parents(ids) if self._called else None
        if parents is None:
            if self._called and self._in_block:
                raise UsageError(REUSED)
            self._restart()
            self._called = True
            self._prompts = ids.tolist()
            self._rows = [_Row(self._new_output()) for _ in ids]
        else:
            # A row's last heir takes its state, and the others copy it.
            heirs = {parent: index for index, parent in enumerate(parents)}
            self._rows = rows = [
                self._rows[parent] if heirs[parent] == index else self._rows[parent].fork()
                for index, parent in enumerate(parents)
            ]
            length = ids.shape[1] - len(self._prompts[0])
            for row, last in zip(rows, ids[:, -1:].tolist(), strict=True):
                self._move(row, max(length - 1, 0), last if length else [])
        self._ids, length = ids, ids.shape[1] - len(self._prompts[0])
        return [row.output if row.is_open_at(length) else None for row in self._rows]

    def _parents(self, ids: Ids) -> list[int] | None:
        """For each row, a row of the last call that starts with all but its last token."""
        prompt = len(self._prompts[0])
        if len(ids) != len(self._ids) or ids.shape[1] < prompt:
            return None
        shared = max(ids.shape[1] - 1, prompt)
        before, now = self._ids[:, :shared], ids[:, :shared]
        if before.tobytes() == now.tobytes():
            return list(range(len(ids)))
        places = {row.tobytes(): index for index, row in enumerate(before)}
        parents = [places.get(row.tobytes(), -1) for row in now]
        return None if -1 in parents else parents

    def _move(self, row: _Row, kept: int, added: list[int]) -> None:
        matcher = row.output.matcher
        if len(matcher.tokens) < kept:
            return  # The row ended, or left the constraint, before this.
        if len(matcher.tokens) > kept:
            matcher.rollback(len(matcher.tokens) - kept)
            del row.checksums[kept + 1 :]
        row.error = None
        for token in added:
            if matcher.stopped or (token in self._padding() and not matcher.allows(token)):
                return
            try:
                row.output.follow(token)
            except GenerationError as error:
                row.error = error
                return
            row.checksums.append(zlib.crc32(matcher.table.pieces[token], row.checksums[-1]))
            self._visited.add(row.checksums[-1])

    def _was_at(self, text: bytes) -> bool:
        return zlib.crc32(text) in self._visited
