"""The sampling options, and drawing one of the allowed tokens with them.

Asking the constraint about a few likely tokens is far cheaper than masking them all, so that is tried first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import make_dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from bytegate.checks import check_names, out_of_range
from bytegate.matching.masks import Logits

_REPEAT_WINDOW = 64  # Tokens, as in llama.cpp. The other penalties count the whole output, as at OpenAI.
_SPARE_CANDIDATES = 24  # Beyond top-k, to stand in for likely tokens that the constraint refuses.
_BLOCK = 512  # Logits. A vocabulary has a few hundred such blocks, so both levels of a search are short.


class Setting(NamedTuple):
    """A sampling option that is a number. It has the type of `off`, its default, at which it does nothing."""

    off: float
    lowest: float
    highest: float
    wanted: str  # The range, for an error.


class SamplingOptions(TypedDict, total=False):
    """The one list of the sampling options. Calls and the server derive theirs from it."""

    temperature: Annotated[float, Setting(0.0, 0, 1e6, "a number from 0 up")]
    top_k: Annotated[int, Setting(0, 0, math.inf, "a whole number from 0 up")]
    top_p: Annotated[float, Setting(1.0, 0, 1, "a number from 0 to 1")]
    min_p: Annotated[float, Setting(0.0, 0, 1, "a number from 0 to 1")]
    repeat_penalty: Annotated[float, Setting(1.0, 1e-6, 1e6, "a number above 0")]
    presence_penalty: Annotated[float, Setting(0.0, -1e6, 1e6, "a number")]
    frequency_penalty: Annotated[float, Setting(0.0, -1e6, 1e6, "a number")]
    logit_bias: Mapping[int, float] | None


SETTINGS: dict[str, Setting] = {
    name: hint.__metadata__[0]
    for name, hint in SamplingOptions.__annotations__.items()
    if name != "logit_bias"
}
_FIELDS = [(name, float, setting.off) for name, setting in SETTINGS.items()]
_Options: Any = make_dataclass("_Options", [*_FIELDS, ("logit_bias", Any, None)], frozen=True)


class Sampling(_Options):  # type: ignore[misc]
    """Checked `SamplingOptions`, each as a field.

    The steps run in llama.cpp's order: bias and penalties, top-k, top-p, min-p, temperature.
    """

    def __init__(self, **options: Unpack[SamplingOptions]) -> None:
        check_names(options, SamplingOptions.__annotations__)
        super().__init__(**options)
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            kind = Integral if isinstance(setting.off, int) else Real
            if not (isinstance(value, kind) and not value < setting.lowest and value <= setting.highest):
                effect = "takes the likeliest token" if name == "temperature" else "turns it off"
                raise out_of_range(name, value, f"{setting.wanted}; {setting.off:g} {effect}")
        bias = self.logit_bias
        if bias is not None and not (isinstance(bias, Mapping) and all(map(_is_bias, bias.items()))):
            raise out_of_range("logit_bias", bias, "a dict from int ids to numbers")

    @cached_property
    def _bias(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Ids and amounts. A client may ban most of the vocabulary, and a loop would slow every pass."""
        bias = self.logit_bias or {}
        return np.array(list(bias)), np.array(list(bias.values()), np.float64)

    def adjust(self, logits: Logits, history: Sequence[int]) -> Logits:
        """`logits`, or a copy of them with the bias and the penalties for the tokens of `history`."""
        penalized = self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty
        if not (penalized or self.logit_bias):
            return logits
        logits = logits.copy()
        if self.logit_bias:
            tokens, amounts = self._bias
            for token in int(tokens.min()), int(tokens.max()):
                if not 0 <= token < len(logits):
                    wanted = f"ids from 0 to {len(logits) - 1}"
                    raise out_of_range("logit_bias", {token: self.logit_bias[token]}, wanted)
            logits[tokens] += amounts
        if self.repeat_penalty != 1:
            recent = [token for token in set(history[-_REPEAT_WINDOW:]) if token < len(logits)]
            seen = logits[recent]
            logits[recent] = np.where(seen > 0, seen / self.repeat_penalty, seen * self.repeat_penalty)
        if self.presence_penalty or self.frequency_penalty:
            written = np.array(history, np.intp)
            tokens, counts = np.unique(written[written < len(logits)], return_counts=True)
            logits[tokens] -= self.presence_penalty + self.frequency_penalty * counts
        return logits

    def check_first(
        self, logits: Logits, allows: Callable[[int], bool], random: "np.random.Generator | None"
    ) -> int | None:
        """A draw among the allowed tokens, or None if it takes a mask. Either way the odds are the same."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            return None
        if not self.temperature:
            return best if allows(best) else None
        if not (self.top_k or self.min_p or self.top_p < 1):
            token = self.draw(logits, random)
            return token if allows(token) else None
        if not (0 < self.top_k <= _BLOCK or (self.min_p and self.top_p == 1)):
            return None  # Top-p needs the weight of all that is allowed.

        kept: list[int] = []
        floor = -math.inf
        for token in top(logits, min(self.top_k, _BLOCK) + _SPARE_CANDIDATES).tolist():
            if logits[token] >= floor and allows(token):
                kept.append(token)
                if len(kept) == 1 and self.min_p and self.top_p == 1:
                    floor = logits[token] + math.log(self.min_p)
            if kept and (len(kept) == self.top_k or logits[token] < floor):
                return kept[self.draw(logits[kept], random)]
        return None

    def draw(self, logits: Logits, random: "np.random.Generator | None") -> int:
        """An index into `logits`, whose maximum is finite. `random` may be None at temperature 0."""
        best = int(logits.argmax())
        if not self.temperature:
            return best
        assert random is not None
        scores = np.subtract(logits, logits[best], dtype=np.float32)
        ids = top(scores, self.top_k) if self.top_k else None
        if self.top_p < 1:
            ids = _nucleus(scores, self.top_p) if ids is None else ids[_nucleus(scores[ids], self.top_p)]
        if self.min_p:
            floor = math.log(self.min_p)
            ids = np.flatnonzero(scores >= floor) if ids is None else ids[scores[ids] >= floor]
        with np.errstate(over="ignore"):
            weights = np.exp((scores if ids is None else scores[ids]) / max(self.temperature, 1e-30))
        index = _weighted(weights, random)
        return index if ids is None else int(ids[index])


def _is_bias(item: tuple[Any, Any]) -> bool:
    return isinstance(item[0], Integral) and isinstance(item[1], Real) and item[1] < 1e30


def top(logits: Logits, count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest logits above -inf, best first."""
    floor = np.finfo(logits.dtype).min
    if count <= _BLOCK <= len(logits) // 4:
        # The maxima of a few columns bound the answer from below, at a tenth of the cost of partitioning.
        maxima = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(axis=0)
        floor = max(floor, np.partition(maxima, -count)[-count])
    ids = np.flatnonzero(logits >= floor)
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _nucleus(scores: Logits, share: float) -> NDArray[np.intp]:
    """The fewest ids that hold `share` of the weight."""
    weights = np.exp(scores)
    total = float(weights.sum())
    # All that lie below this floor cannot make up the rest, so they need no sorting.
    ids = np.flatnonzero(weights >= min(1.0, (1 - share) * total / len(weights)))
    ids = ids[np.argsort(-weights[ids], kind="stable")]
    return ids[: int(np.searchsorted(weights[ids].cumsum(dtype=np.float64), share * total)) + 1]


def _weighted(weights: Logits, random: "np.random.Generator") -> int:
    if len(weights) > _BLOCK:  # A running sum is slow, so choose a block first.
        start = _BLOCK * _weighted(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), random)
        return start + _weighted(weights[start : start + _BLOCK], random)
    bounds = weights.cumsum(dtype=np.float64)
    return int(bounds.searchsorted(random.random() * bounds[-1], side="right"))


def log_softmax(logits: Logits) -> Logits:
    scores: Logits = np.subtract(logits, logits.max(), dtype=np.float32)
    scores -= np.log(np.exp(scores).sum())
    return scores
