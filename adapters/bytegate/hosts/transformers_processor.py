"""The logits processor for transformers' `generate`."""

from typing import Any, TypeVar

import numpy as np
import torch

from bytegate.hosts.guide import Steering
from bytegate.hosts.row_processor import RowProcessor
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import stop_ids
from bytegate.runtimes.transformers.internals import running_beam_count
from bytegate.vocab.table import TokenKind
from bytegate_grammars.errors import GenerationError

T = TypeVar("T")


class TransformersProcessor(RowProcessor[T]):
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

    def _step(self, input_ids: Any, scores: Any) -> Any:
        ids = input_ids.numpy(force=True).copy()
        if ids.shape[1] == 1 and self._is_forced_start(scores):
            return scores
        mask = self._mask_with_numpy if scores.is_cpu or self._start.watched else self._mask_on_device
        masked = mask(self._catch_up(ids), scores)
        if any(row.error for row in self._rows):
            self._raise_unless_dead_beams()
        return masked

    def _is_forced_start(self, scores: Any) -> bool:
        """`forced_bos_token_id`, as in BART and NLLB, leaves one marker, which belongs to the prompt."""
        left = scores.isfinite().any(dim=0).nonzero()[:2, 0].tolist()
        return len(left) == 1 and left[0] not in self._pads and self.vocab.kind(left[0]) == TokenKind.CONTROL

    def _mask_with_numpy(self, outputs: list[Steering | None], scores: Any) -> Any:
        return torch.from_numpy(self._masked(outputs, scores.float().numpy(force=True))).to(scores)

    def _mask_on_device(self, outputs: list[Steering | None], scores: Any) -> Any:
        for output, best in zip(outputs, scores.argmax(-1).tolist(), strict=True):
            if output and not output.needs_only_mask(best):
                return self._mask_with_numpy(outputs, scores)
        packed = np.zeros((len(outputs), (len(self.vocab) + 31) // 32), np.int32)
        for output, row in zip(outputs, packed, strict=True):
            if output is not None:
                row[:] = output.matcher.bitmask()
        words = torch.from_numpy(packed).to(scores.device)
        bits = words[..., None] >> torch.arange(32, dtype=torch.int32, device=scores.device) & 1
        masked = scores.masked_fill(bits.flatten(1)[:, : len(self.vocab)] == 0, -np.inf)
        masked[[index for index, output in enumerate(outputs) if output is None], self._stop] = 0
        if masked.amax(dim=-1).isfinite().all():
            return masked
        return self._mask_with_numpy(outputs, scores)  # Which finds out what is wrong.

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
