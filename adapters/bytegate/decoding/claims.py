"""Deciding which field a mention belongs to, where several that may be null quote it.

A small model would rather repeat a quote than leave a field empty: {"city": "Lima", "country": "Lima"}.
If the source has too few such mentions, the fields that it was surest of keep them, and the others are null.
"""

import json
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from functools import cache

from bytegate.decoding.runtime import Logits
from bytegate.decoding.transcript import Transcript
from bytegate.matching.sampling import log_softmax
from bytegate_grammars.json_text import BRACE, QUOTE, JsonScan, OpenValue, Rope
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
        """The odds of the step that comes next, if it may be part of such a field."""
        path = self._scan.path
        if self._scan.inside == "key" or (path and path[-1] in self._rivals(path[:-1])):
            self._odds[len(self._transcript)] = float(log_softmax(logits)[token])

    def settled(self) -> int:
        """How many steps it will never take back."""
        held = min((spans[0][0] for spans in self._quotes.values()), default=math.inf)
        if self._has_rivals(value := self._scan.open):
            held = min(held, self._start + value.start)
        return self._transcript.step_at(held)

    def decide(self) -> None:
        """For the objects that have ended since the last call."""
        self._follow()
        if self._losers:
            for span in sorted(self._losers, reverse=True):
                self._make_null(*span)
            self._follow()
            self._losers = []

    def _make_null(self, start: int, end: int) -> None:
        transcript, text = self._transcript, self._transcript.text
        later = range(transcript.step_at(end), len(transcript))
        overruled = [len(text) - transcript.ends[i] for i in later if transcript.steps[i].overruled]
        # The model goes on from what it wrote: after one null it would write no more values.
        if transcript.replace(start, b"null" + text[end:], own=transcript.ids):
            for distance in overruled:
                transcript.overrule(transcript.step_at(len(transcript.text) - distance))
            kept = transcript.step_at(start)
            self._odds = {index: odds for index, odds in self._odds.items() if index < kept}

    def _follow(self) -> None:
        text = self._transcript.text
        if not text.startswith(self._text) or not self._scan.open.parent:
            if (start := self._quoting.json_start(text)) is None:
                return
            self._start, self._scan, self._losers = start, JsonScan(), []
            self._quotes.clear()
        self._scan = self._scan.after(text[self._start + self._scan.offset :], listener=self._close)
        self._text = text

    def _close(self, value: OpenValue, _: Rope, end: int) -> None:
        if value.first == QUOTE and self._has_rivals(value):
            self._quotes[value.parent.start].append((self._start + value.start, self._start + end))
        elif value.first == BRACE:
            claims = Counter[str]()
            for span in sorted(self._quotes.pop(value.start, ()), key=self._logprob, reverse=True):
                quote = json.loads(self._transcript.text[slice(*span)])
                claims[quote] += 1
                if self._logprob(span) < _SURE and claims[quote] > max(len(self._quoting.places(quote)), 1):
                    self._losers.append(span)

    def _has_rivals(self, value: OpenValue) -> bool:
        return value.parent is not None and value.parent.key in self._rivals(value.parent.path)

    def _logprob(self, span: tuple[int, int]) -> float:
        steps = range(self._transcript.step_at(span[0]), bisect_left(self._transcript.ends, span[1]))
        return sum(self._odds.get(index, 0) for index in steps)
