"""Deciding which field a mention belongs to, where several that may be null quote it.

A small model would rather repeat a quote than leave a field empty: {"city": "Lima", "country": "Lima"}.
If the source has too few such mentions, the fields that it was surest of keep them, and the others are null.
"""

import json
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache

from bytegate.decoding.runtime import Logits
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.sampling import log_softmax
from bytegate_grammars.json_text import BRACE, JsonScan, OpenValue, Rope
from bytegate_grammars.quotes import Quoting

_SURE = math.log(0.9)  # A field keeps a quote that is this likely, whatever the others have.


class Claims:
    def __init__(self, transcript: Transcript, quoting: Quoting) -> None:
        self._transcript, self._quoting, self._rivals = transcript, quoting, cache(quoting.optional_quotes)
        self._odds: dict[int, float] = {}  # By step.
        self._text, self._start, self._scan = b"", 0, JsonScan()
        self._quotes: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # By their object's start.
        self._losers: list[tuple[int, int]] = []

    def note(self, logits: Logits, token: int) -> None:
        """The odds of the step that comes next."""
        self._odds[len(self._transcript)] = float(log_softmax(logits)[token])

    def settled(self) -> int:
        """How many steps it will never take back."""
        held = min((spans[0][0] for spans in self._quotes.values()), default=math.inf)
        value = self._scan.open
        if value.parent and value.parent.key in self._rivals(value.parent.path):
            held = min(held, self._start + value.start)
        return bisect_right(self._transcript.ends, held) - 1

    def decide(self, floor: int) -> None:
        """For the objects that have ended since the last call."""
        transcript = self._transcript
        self._follow()
        if self._losers:
            text, first = transcript.text, min(self._losers)[0]
            for start, end in sorted(self._losers, reverse=True):
                text = text[:start] + b"null" + text[end:]
            # The model goes on from what it wrote: after one null it would write no more values.
            transcript.replace(first, text[first:], floor, Step(0, "sampled"), transcript.ids)
            kept = bisect_right(transcript.ends, first) - 1
            self._odds = {index: odds for index, odds in self._odds.items() if index < kept}
            self._follow()
            self._losers = []

    def _follow(self) -> None:
        text = self._transcript.text
        if not text.startswith(self._text) or not self._scan.open.parent:
            if (start := self._quoting.json_start(text)) is None:
                return
            self._start, self._scan, self._losers = start, JsonScan(), []
            self._quotes.clear()
        self._text, self._scan = (
            text,
            self._scan.after(text[self._start + self._scan.offset :], listener=self._close),
        )

    def _close(self, value: OpenValue, _: Rope, end: int) -> None:
        if value.first == BRACE and (spans := self._quotes.pop(value.start, None)):
            ranked, text = sorted(spans, key=self._logprob, reverse=True), self._transcript.text
            for index, span in enumerate(ranked):
                quote = text[slice(*span)]
                before = sum(text[slice(*other)] == quote for other in ranked[:index])
                if (
                    before
                    and self._logprob(span) < _SURE
                    and before >= len(self._quoting.places(json.loads(quote)))
                ):
                    self._losers.append(span)
        elif value.first == ord('"') and value.parent.key in self._rivals(value.parent.path):
            self._quotes[value.parent.start].append((self._start + value.start, self._start + end))

    def _logprob(self, span: tuple[int, int]) -> float:
        ends = self._transcript.ends
        return sum(
            self._odds.get(index, 0)
            for index in range(bisect_right(ends, span[0]) - 1, bisect_left(ends, span[1]))
        )
