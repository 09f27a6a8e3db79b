"""The logits processor for mlx-lm."""

from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from bytegate.hosts.row_processor import RowProcessor

T = TypeVar("T")


class MlxProcessor(RowProcessor[T]):
    _NEVER_CALLED = (
        "mlx-lm never called the processor. Pass it as `logits_processors=processor`, and read a stream "
        "inside the `with` block."
    )

    def _restart(self) -> None:
        super()._restart()
        self._is_drafted = False

    def _step(self, input_ids: Any, scores: Any) -> Any:
        ids, before = np.array(input_ids, np.int64).reshape(1, -1), self._ids.shape[1]
        masked = self._masked(self._catch_up(ids), np.asarray(scores.astype(mx.float32)).reshape(1, -1))
        self._is_drafted |= ids.shape[1] <= before and len(self._visited) > 1
        if error := self._rows[0].error:
            raise error
        return mx.array(masked).reshape(scores.shape).astype(scores.dtype)

    def _ended_at(self, text: bytes) -> bool:
        """mlx-lm works a token ahead: it asks past a cut, but shows us a stop. A draft's may not be kept."""
        matcher = self._rows[0].output.matcher
        return matcher.stopped and not self._is_drafted and text == matcher.text.encode()
