"""The logits processor for transformers' `generate`.

Beam search reorders and copies rows, and assisted decoding goes back, with no word to a processor. So each
call finds every row's state from the row's own tokens, starting from the nearest row of the last call.
"""

import zlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from bytegate.hosts.guide import follow, force
from bytegate.hosts.processor import REUSED, Processor
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.matcher import Matcher
from bytegate.runtimes.live_models import stop_ids
from bytegate.runtimes.transformers.internals import running_beam_count
from bytegate.vocab.table import TokenKind
from bytegate.vocabulary import Vocabulary
from bytegate_grammars.errors import GenerationError, UsageError

T = TypeVar("T")
Ids = NDArray[np.int64]


@dataclass
class _Row:
    matcher: Matcher  # It has taken as many of the row's tokens as are valid.
    checksums: list[int] = field(default_factory=lambda: [0])  # Of its text, before and after each token.
    error: GenerationError | None = None

    def is_open_at(self, length: int) -> bool:
        return len(self.matcher.tokens) == length and not self.matcher.stopped

    def fork(self) -> "_Row":
        return _Row(self.matcher.fork(), self.checksums.copy(), self.error)


class TransformersProcessor(Processor[T]):
    _RETURNS_STOP_TOKEN = True
    _NEVER_CALLED = (
        "`generate` never called the processor. Pass it as `logits_processor=processor`, run `generate` "
        "inside the `with` block, and do not use continuous batching (a paged cache), which drops it."
    )

    def __init__(self, model: Any, vocab: Vocabulary, constraint: object) -> None:
        super().__init__(vocab, constraint)
        self._stop = min(stop_ids(model) or vocab.eos_ids)
        pads = (vocab.pad_id, model.generation_config.pad_token_id)
        self._pads = vocab.eos_ids | {token for token in pads if token is not None}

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
            ids = input_ids.numpy(force=True).copy()
            if ids.shape[1] == 1 and self._is_forced_start(scores):
                return scores
            self._catch_up(ids)
            length = ids.shape[1] - len(self._prompts[0])
            live = [row.matcher if row.is_open_at(length) else None for row in self._rows]
            # The host keeps the scores that it passes, so both ways make a new tensor.
            mask = self._mask_with_numpy if scores.is_cpu or self._start.watched else self._mask_on_device
            masked = mask(live, scores)
            if any(row.error for row in self._rows):
                self._raise_unless_dead_beams()
            return masked
        except BaseException as error:
            self._error = error
            raise

    def _is_forced_start(self, scores: Any) -> bool:
        """`forced_bos_token_id`, as in BART and NLLB, leaves one marker, which belongs to the prompt."""
        left = scores.isfinite().any(dim=0).nonzero()[:2, 0].tolist()
        return len(left) == 1 and left[0] not in self._pads and self.vocab.kind(left[0]) == TokenKind.CONTROL

    def _mask_with_numpy(self, matchers: list[Matcher | None], scores: Any) -> Any:
        rows = scores.float().numpy(force=True)
        masked = np.empty_like(rows)
        for index, matcher in enumerate(matchers):
            try:
                if matcher is None:
                    force(self._stop, masked[index])
                else:
                    masked[index] = rows[index]  # Row by row, so that it is masked while still in cache.
                    self._steer(matcher, masked[index], index)
            except DeadEnd as error:
                self._rows[index].error = error
                masked[index] = -np.inf
        return torch.from_numpy(masked).to(scores)

    def _mask_on_device(self, matchers: list[Matcher | None], scores: Any) -> Any:
        for index, (matcher, best) in enumerate(zip(matchers, scores.argmax(-1).tolist(), strict=True)):
            if matcher and (self._owes(matcher) or self._respellings(matcher, best, index)):
                return self._mask_with_numpy(matchers, scores)
        packed = np.zeros((len(matchers), (len(self.vocab) + 31) // 32), np.int32)
        for matcher, row in zip(matchers, packed, strict=True):
            if matcher is not None:
                row[:] = matcher.bitmask()
        words = torch.from_numpy(packed).to(scores.device)
        bits = words[..., None] >> torch.arange(32, dtype=torch.int32, device=scores.device) & 1
        masked = scores.masked_fill(bits.flatten(1)[:, : len(self.vocab)] == 0, -np.inf)
        masked[[index for index, matcher in enumerate(matchers) if matcher is None], self._stop] = 0
        if masked.amax(dim=-1).isfinite().all():
            return masked
        return self._mask_with_numpy(matchers, scores)  # Which finds out what is wrong.

    def _catch_up(self, ids: Ids) -> None:
        parents = self._parents(ids) if self._called else None
        if parents is None:
            if self._called and self._in_block:
                raise UsageError(REUSED)
            self._restart()
            self._called = True
            self._prompts = ids.tolist()
            self._rows = [_Row(self._start.fork()) for _ in ids]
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
        self._ids = ids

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
        matcher = row.matcher
        if len(matcher.tokens) < kept:
            return  # The row ended, or left the constraint, before this.
        if len(matcher.tokens) > kept:
            matcher.rollback(len(matcher.tokens) - kept)
            del row.checksums[kept + 1 :]
        row.error = None
        for token in added:
            if matcher.stopped or (token in self._pads and not matcher.allows(token)):
                return
            try:
                follow(matcher, token)
            except GenerationError as error:
                row.error = error
                return
            row.checksums.append(zlib.crc32(matcher.table.pieces[token], row.checksums[-1]))
            self._visited.add(row.checksums[-1])

    def _raise_unless_dead_beams(self) -> None:
        """Beam search fills spare beams with banned tokens, and drops a dead beam for any valid one."""
        failed = [row.error for row in self._rows if row.error]
        beams = len(failed) if len(failed) == len(self._rows) else running_beam_count()
        if beams is None:
            raise GenerationError(
                f"{failed[0]} Beam search could go on without this row, but the caller is no `generate` "
                "of transformers that says how many beams it has.",
                failed[0].text,
            )
        for start in range(0, len(self._rows), beams):
            errors = [row.error for row in self._rows[start : start + beams] if row.error]
            if len(errors) == beams:
                raise next((error for error in errors if isinstance(error, DeadEnd)), errors[0])

    def _padding(self) -> frozenset[int]:
        return self._pads

    def _was_at(self, text: bytes) -> bool:
        return zlib.crc32(text) in self._visited
