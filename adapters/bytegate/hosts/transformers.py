"""The logits processor for transformers' `generate`."""

import inspect
from typing import Any, TypeVar
from zlib import crc32

import numpy as np
import torch
from transformers import GenerationConfig

from bytegate.hosts.processor import Processor
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.live_models import stop_ids
from bytegate.vocab.table import TokenKind
from bytegate_grammars.errors import GenerationError

T = TypeVar("T")


class TransformersProcessor(Processor[T]):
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
        self._check_width(scores.shape[-1])
        ids = input_ids.numpy(force=True)
        if ids.shape[1] == 1 and self._is_forced_start(scores):
            return scores
        self._catch_up(ids)
        mask = self._mask_with_numpy if scores.is_cpu or self._start.watched else self._mask_on_device
        masked = mask(scores)
        if errors := [row.error for row in self._rows if row.error]:
            self._raise_unless_dead_beams(errors)
        return masked

    def _stopped_after(self, text: str, is_text: bool) -> bool:
        """A row of ids has its stop token. After a text, we were asked for a token only if it stopped."""
        return is_text and crc32(text.encode()) in self._visited

    def _is_forced_start(self, scores: Any) -> bool:
        """`forced_bos_token_id`, as in BART and NLLB, leaves one marker, which belongs to the prompt."""
        left = scores.isfinite().any(dim=0).nonzero()[:2, 0].tolist()
        return len(left) == 1 and left[0] not in self._pads and self.vocab.kind(left[0]) == TokenKind.CONTROL

    def _mask_with_numpy(self, scores: Any) -> Any:
        """A new tensor, because the host keeps the scores that it passes."""
        logits = scores.float().numpy(force=True)
        masked = torch.empty(logits.shape, dtype=torch.float32, device="cpu")  # Better aligned than numpy's.
        self._steer(logits, masked.numpy())
        return masked.to(scores)

    def _mask_on_device(self, scores: Any) -> Any:
        """Sends the masks to the accelerator, unless a row needs its logits looked at."""
        packed = np.zeros((len(self._rows), (len(self.vocab) + 31) // 32), np.int32)
        for row, best, bitmask in zip(self._rows, scores.argmax(-1).tolist(), packed, strict=True):
            if row.is_open and not row.needs_only_mask(best):
                return self._mask_with_numpy(scores)
            if row.is_open:
                bitmask[:] = row.matcher.bitmask()
        words = torch.from_numpy(packed).to(scores.device)
        bits = words[..., None] >> torch.arange(32, dtype=torch.int32, device=scores.device) & 1
        masked = scores.masked_fill(bits.flatten(1)[:, : len(self.vocab)] == 0, -np.inf)
        masked[[index for index, row in enumerate(self._rows) if not row.is_open], self._stop] = 0
        if masked.amax(dim=-1).isfinite().all():
            return masked
        return self._mask_with_numpy(scores)  # Which finds out what is wrong.

    def _raise_unless_dead_beams(self, failed: list[GenerationError]) -> None:
        """Beam search fills spare beams with banned tokens, and drops a dead beam for any valid one."""
        beams = len(failed) if len(failed) == len(self._rows) else _running_beam_count()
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


def _running_beam_count() -> int | None:
    """`num_beams` of the `generate` that is calling us, if any. Neither the ids nor the scores tell it."""
    frame = inspect.currentframe()
    while frame is not None:
        config = frame.f_locals.get("generation_config")
        if isinstance(config, GenerationConfig) and frame.f_globals["__name__"].startswith("transformers"):
            return config.num_beams or 1
        frame = frame.f_back
    return None
