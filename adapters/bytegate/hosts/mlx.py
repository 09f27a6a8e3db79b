"""The logits processor for mlx-lm."""

from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeVar

import mlx.core as mx
import numpy as np

from bytegate.hosts.processor import Processor

T = TypeVar("T")


class MlxProcessor(Processor[T]):
    _NEVER_CALLED = (
        "mlx-lm never called the processor. Pass it as `logits_processors=processor`, and read a stream "
        "inside the `with` block."
    )

    def _restart(self) -> None:
        super()._restart()
        self._is_drafted = False

    def _step(self, input_ids: Any, scores: Any) -> Any:
        self._check_width(scores.shape[-1])
        has_grown = self._catch_up(np.array(input_ids, np.int64).reshape(1, -1))
        self._is_drafted |= not has_grown and len(self._visited) > 1
        logits = np.asarray(scores.astype(mx.float32)).reshape(1, -1)
        self._steer(logits, masked := np.empty_like(logits))
        if error := self._rows[0].error:
            raise error
        return mx.array(masked).reshape(scores.shape).astype(scores.dtype)

    def parse(self, output: str | Iterable[SupportsIndex]) -> T:
        """mlx-lm's text lacks the output's first space, which is put back."""
        written = self._rows[0].matcher.text if self._rows else ""
        if isinstance(output, str) and written != output and written.startswith(f" {output}"):
            output = f" {output}"
        return super().parse(output)

    def _stopped_after(self, text: str, is_text: bool) -> bool:
        """mlx-lm works a token ahead: it asks past a cut, but shows us a stop. A draft's may not be kept."""
        matcher = self._rows[0].matcher
        return matcher.stopped and not self._is_drafted and text == matcher.text
