"""Noticing a model that goes round in a loop: its last tokens are one stretch, over and over."""

import re

from bytegate.decoding.ending_search import find_ending
from bytegate.decoding.policies import Policy
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Transcript

_FEWEST_TOKENS = 1_000  # Repetition is often right, as in a grid of zeros, so it takes a lot.
_LONGEST_ROUND = 256
_TOKENS_BETWEEN_LOOKS = 16
_KEY_OR_WORD = re.compile(rb'"[^"]*":|true|false|null|([\w\x80-\xff]+)')


class Repetition(Policy):
    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self._next_look = _FEWEST_TOKENS

    def before_pass(self) -> Work[FinishReason | None]:
        yield from ()
        transcript, length = self.transcript, len(self.transcript)
        if length < self._next_look:
            return None
        self._next_look = length + _TOKENS_BETWEEN_LOOKS
        for size, run in self._count_runs().items():
            if run + size >= _FEWEST_TOKENS:
                first = range(length - run - size, length - run)
                if not self._is_copied(first) and not self._is_demanded(first):
                    transcript.repeated = transcript.text[
                        transcript.ends[first.start] : transcript.ends[first.stop]
                    ]
                    return "length"
                self._next_look += (run + size) // 4
                break
        return None

    def _count_runs(self) -> dict[int, int]:
        """By the size of a round, from 1 up, how many of the last tokens equal the one a round before."""
        tokens, runs = self.transcript.matcher.tokens, {}
        for size in range(1, min(len(tokens), _LONGEST_ROUND + 1)):
            if tokens[-1 - size] == tokens[-1]:
                end, stride = len(tokens) - 1, 64
                while stride:  # Comparing slices is many times faster than comparing tokens.
                    start = end - stride
                    if start >= size and tokens[start:end] == tokens[start - size : end - size]:
                        end = start
                    else:
                        stride //= 8
                runs[size] = len(tokens) - end
        return runs

    def _is_copied(self, first: range) -> bool:
        """Whether the prompt has each of a round's words as often as the output does."""
        transcript, ends = self.transcript, self.transcript.ends
        rounds = (len(transcript) - first.start) // len(first) - 2
        one = transcript.text[ends[first.start] : ends[first.stop]]
        words = set(_KEY_OR_WORD.findall(one * 4)[1:-1]) - {b""}  # The first and the last may be cut.
        parts = words or set(re.findall(rb"true|false|null", one * 2)) or {one.strip(b'", ') or one}
        return all(transcript.prompt_text.count(part) >= rounds for part in parts)

    def _is_demanded(self, first: range) -> bool:
        """Whether the last rounds were needed: without them, the output could not end as it can now."""
        transcript, matcher = self.transcript, self.transcript.matcher
        ending = find_ending(matcher, transcript.max_tokens)
        dropped = len(first) * max(1, _FEWEST_TOKENS // 2 // len(first))
        return ending is None or not transcript.matcher_at(len(transcript) - dropped).completes(ending)
