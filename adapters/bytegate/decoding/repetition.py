"""Noticing a model that goes round in a loop: its last tokens are one stretch, over and over."""

import re

import numpy as np
from numpy.typing import NDArray

from bytegate.decoding.ending_search import find_ending
from bytegate.decoding.transcript import Transcript

_LONGEST_ROUND = 256
_FEWEST_TOKENS, _FEWEST_ROUNDS = 160, 3
_TOKENS_BETWEEN_LOOKS = 16
_KEY_OR_WORD = re.compile(rb'"[^"]*":|true|false|null|([\w\x80-\xff]+)')


class LoopFinder:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._next_look = _FEWEST_TOKENS

    def settled(self) -> int:
        """How many steps are no repeat, whatever follows."""
        return len(self._transcript) - int(self._count_runs().max(initial=0))

    def find(self) -> range | None:
        """The steps of the first round, if the output is in a loop."""
        length = len(self._transcript)
        if length < self._next_look:
            return None
        self._next_look = length + _TOKENS_BETWEEN_LOOKS
        runs = self._count_runs()
        sizes = np.arange(1, len(runs) + 1)
        for size in sizes[runs + sizes >= np.maximum(_FEWEST_TOKENS, _FEWEST_ROUNDS * sizes)][:1].tolist():
            start = length - int(runs[size - 1]) - size
            first = range(start, start + size)
            if not self._is_copied(first) and not self._is_demanded(first):
                return first
            self._next_look += (length - start) // 4
        return None

    def _count_runs(self) -> NDArray[np.intp]:
        """For each size of a round from 1 up, how many of the last tokens equal the one a round before."""
        backwards = np.array(self._transcript.matcher.tokens[::-1])
        sizes = np.arange(1, min(len(backwards), _LONGEST_ROUND + 1))
        runs = np.zeros(len(sizes), np.intp)
        for size in sizes[backwards[sizes] == backwards[:1]]:
            differs = np.append(backwards[size:] != backwards[:-size], True)
            runs[size - 1] = differs.argmax()
        return runs

    def _is_copied(self, first: range) -> bool:
        """Whether the prompt has each of a round's words as often as the output does."""
        transcript, ends = self._transcript, self._transcript.ends
        rounds = (len(transcript) - first.start) // len(first) - 2
        one = transcript.text[ends[first.start] : ends[first.stop]]
        words = set(_KEY_OR_WORD.findall(one * 4)[1:-1]) - {b""}  # The first and the last may be cut.
        parts = words or set(re.findall(rb"true|false|null", one * 2)) or {one.strip(b'", ') or one}
        return all(transcript.prompt_text.count(part) >= rounds for part in parts)

    def _is_demanded(self, first: range) -> bool:
        """Whether the last rounds were needed: without them, the output could not end as it can now."""
        transcript, matcher = self._transcript, self._transcript.matcher
        ending = find_ending(matcher, transcript.max_tokens)
        dropped = len(first) * max(1, _FEWEST_TOKENS // 2 // len(first))
        return ending is None or not transcript.matcher_at(len(transcript) - dropped).completes(ending)
