"""A `Quoted` value gets its standard spelling, so that the output's text satisfies the user's schema.

The model copies "28-01-18", and goes on from that. The output has "2018-01-28". Likewise a quote
gets the typography of the place that it means.
"""

from bytegate.decoding.policies import Policy
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate.matching.places import Place
from bytegate_grammars.json_text import JsonScan, Leaf, Listener, OpenValue, Rope
from bytegate_grammars.quotes import Quoting


class StandardSpelling(Policy):
    """It comes after `Logprobs`, since a value has the odds of the tokens that the model wrote."""

    def __init__(self, transcript: Transcript, quoting: Quoting) -> None:
        super().__init__(transcript)
        self._quoting = quoting
        self._done, self._scan = b"", JsonScan()  # The JSON whose closed values are all standard.

    def before_pass(self) -> Work[None]:
        yield from ()
        if (place := self._place()) and not _is_inside_set(place):  # There, a repeat shows only as printed.
            self._standardize(place.part.start)

    def on_finish(self, reason: FinishReason) -> Work[FinishReason]:
        yield from ()
        place = self._place()
        ending = b"" if reason == "length" else b" "  # It closes a bare number.
        fits = not place or self._standardize(place.part.start, ending)
        return reason if fits or reason == "closed" else "length"

    def settled(self, length: int) -> int:
        if (place := self._place()) is None:
            return length
        is_open = self._scan.inside in ("string", "scalar") and self._quoting.is_held(self._scan.path)
        held = self._scan.open.start if is_open else self._scan.offset
        return min(length, self.transcript.step_at(place.part.start + held))

    def _place(self) -> Place | None:
        place = self.transcript.json.at(self.transcript.text)
        return place if place and self._quoting.is_answer(place.part) else None

    def _standardize(self, origin: int, ending: bytes = b"") -> bool:
        """Rewrites the values that have closed in the JSON at byte `origin`. False if the tokens run out."""
        text, closed = self.transcript.text[origin:], list[Leaf]()

        def note(value: OpenValue, _: Rope, end: int) -> None:
            if not value.is_key and value.first not in b"{[":
                closed.append(Leaf(value.path, value.start, end))

        self._scan_of(text + ending, note)
        for path, start, end in closed:
            now = self.transcript.text[origin:]
            at, written = start + len(now) - len(text), text[start:end]
            own = self._quoting.standard(path, written.decode(), now[:at]).encode()
            fits = own == written or self._replace(origin + at, origin + at + len(written), own)
            if not fits and self._quoting.choices_at(path):  # A quote is valid as it is.
                return False
        text = self.transcript.text[origin:]
        self._scan, self._done = self._scan_of(text), text
        return True

    def _scan_of(self, text: bytes, listener: Listener | None = None) -> JsonScan:
        if text.startswith(self._done):
            return self._scan.after(text[len(self._done) :], listener=listener)
        return JsonScan().after(text, listener=listener)

    def _replace(self, start: int, end: int, value: bytes) -> bool:
        """Puts `value` between these bytes, and lets the model read its own. False if the tokens run out."""
        transcript, pieces = self.transcript, self.transcript.matcher.table.pieces
        first, last = transcript.step_at(start), transcript.step_at(end - 1) + 1
        old, later = transcript.steps[first:last], transcript.steps[last:]
        before = transcript.text[transcript.ends[first] : start]
        tokens = transcript.matcher.spell(before + value + transcript.text[end : transcript.ends[last]])
        whole = tokens + [step.token for step in later]
        if first + len(whole) > transcript.max_tokens:
            return False
        if not tokens or transcript.matcher_at(first).count_allowed(whole) < len(whole):
            return True  # A set has the value already, which `parse` will report.
        has_odds = transcript.top_logprobs is not None
        steps = [Step(token, "sampled", logprob=0.0 if has_odds else None) for token in tokens]
        # The value's first token takes over the odds and the marks of what the model wrote.
        index = 1 if len(pieces[tokens[0]]) <= len(before) else 0
        logprob = sum(step.logprob or 0 for step in old if not step.is_layout(pieces[step.token]))
        steps[index] = steps[index]._replace(
            source="repaired" if any(step.source == "repaired" for step in old) else "sampled",
            overruled=any(step.overruled for step in old),
            logprob=logprob if has_odds else None,
        )
        own = transcript.ids
        transcript.rewind(first)
        for step in steps + later:
            transcript.take(step)
        transcript.read_as(own)
        return True


def _is_inside_set(place: Place) -> bool:
    value = place.scan.open
    while value.parent is not None and not place.is_set(value):
        value = value.parent
    return value.parent is not None
