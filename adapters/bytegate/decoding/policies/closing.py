"""`on_limit="close"`: keeping an ending that fits the budget, and writing it if the tokens run out."""

import re
from bisect import bisect_left

from bytegate.decoding.ending_search import find_ending
from bytegate.decoding.policies import Policy
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.matcher import Matcher
from bytegate.matching.rewriting import before_comma, rewound, spell_exactly
from bytegate_grammars.constraint import Violation
from bytegate_grammars.errors import Option, UsageError
from bytegate_grammars.json_text import BRACKET, JsonScan, OpenValue, Rope

_TOKENS_BETWEEN_SEARCHES = 4
_CONTENT = re.compile(rb'[^\s"\[\]{},:]').search  # As against JSON's punctuation.


class Closing(Policy):
    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        ending = find_ending(transcript.matcher, transcript.max_tokens)
        if ending is None:
            fault = f" found no valid output within {transcript.max_tokens} tokens: raise "
            raise UsageError(
                [Option("on_limit", "close"), fault, Option("max_tokens"), " or ", Option("n_ctx"), "."]
            )
        self._safe, self._ending = 0, ending  # After this many steps, this ending fits.
        self._next_search = _TOKENS_BETWEEN_SEARCHES
        self._has_closed = False

    def settled(self, length: int) -> int:
        """Of the steps that the other policies leave, those after which an ending is known to fit."""
        transcript = self.transcript
        if length >= self._next_search:
            last = length
            if transcript.json.at(transcript.text):  # An item that has only begun may have to go.
                while last > self._safe and not self._has_content(last - 1):
                    last -= 1
            self._has_ending(transcript.matcher if last == len(transcript) else transcript.matcher_at(last))
            # A search costs as much as the output and its ending are long, and one that fails costs more.
            cost = max(len(self._ending) // 4, length // 64, length - self._safe)
            self._next_search = length + max(_TOKENS_BETWEEN_SEARCHES, cost)
        return min(length, self._safe)

    def on_dead_end(self, violation: Violation | None) -> bool:
        self._write_ending()
        self.transcript.take(Step(min(self.transcript.matcher.table.eos_ids), "closing"))
        return True

    def on_finish(self, reason: FinishReason) -> Work[FinishReason]:
        if reason == "length":
            transcript = self.transcript
            # Each hit moves `_safe` forward, so this leaves it at the latest length found.
            lengths = range(self._safe + 1, len(transcript) + 1)
            bisect_left(lengths, True, key=lambda length: not self._has_ending(transcript.matcher_at(length)))
            transcript.rewind(self._safe)
            if not transcript.repeated:
                yield from self._use_up_budget()
            self._write_ending()
        return "closed" if self._has_closed else reason

    def _use_up_budget(self) -> Work[None]:
        """Takes the model's tokens wherever an ending still fits after them, and else the ending's."""
        transcript, matcher = self.transcript, self.transcript.matcher
        while not matcher.must_stop and len(transcript) < transcript.max_tokens:
            if forced := matcher.forced():
                step = Step(forced[0], "forced")
            else:
                logits = yield from transcript.logits.after(transcript.ids)
                try:
                    step = Step(transcript.choose(logits), "sampled")
                except DeadEnd:
                    return
            if step.token in matcher.table.eos_ids:
                self._ending = []
                return
            if self._ending[:1] != [step.token] and self._fits(step.token):
                transcript.take(step)
            elif self._shortest_ending():
                planned = self._ending.pop(0)
                transcript.take(step if step.token == planned else Step(planned, "closing", step.token))
                self._safe += 1
            else:
                return

    def _shortest_ending(self) -> list[int]:
        """One that was found earlier may fit and yet go on with the model's value, as `0}` after `1`."""
        transcript = self.transcript
        if transcript.steps and transcript.steps[-1].source != "closing":
            found = find_ending(transcript.matcher, len(self._ending))
            self._ending = self._ending if found is None else found
        return self._ending

    def _write_ending(self) -> None:
        self.transcript.rewind(self._safe)
        for token in self._shortest_ending():
            self.transcript.take(Step(token, "closing"))
        unchanged = len(self.transcript.text)
        for start, end in self._invented_members():
            if end <= unchanged and self._leave_out(start, end):
                unchanged = start
        self._has_closed = True

    def _invented_members(self) -> list[tuple[int, int]]:
        """The spans of the members whose key or whole value is the ending's, the last first."""
        transcript, steps = self.transcript, self.transcript.steps
        closing = (index for index in range(transcript.floor, len(steps)) if steps[index].source == "closing")
        first = next(closing, None)
        if first is None or (place := transcript.json.at(transcript.text[: transcript.ends[first]])) is None:
            return []
        spans, origin, keys = [], place.part.start, dict[int, tuple[int, int]]()

        def steps_of(start: int, end: int) -> range:
            return range(transcript.step_at(origin + start), transcript.step_at(origin + end - 1) + 1)

        def is_closed(start: int, end: int) -> bool:
            return any(steps[index].source == "closing" for index in steps_of(start, end))

        def note(value: OpenValue, _: Rope, end: int) -> None:
            if value.is_key:
                keys[value.depth] = value.start, end
            elif (key := keys.pop(value.depth, None)) or value.parent.first == BRACKET:
                is_empty = is_closed(value.start, end) and not any(
                    map(self._has_content, steps_of(value.start, end))
                )
                if is_empty or (key and is_closed(*key)):
                    spans.append((origin + (key[0] if key else value.start), origin + end))

        JsonScan().after(transcript.text[origin:], listener=note)
        return spans[::-1]

    def _leave_out(self, start: int, end: int) -> bool:
        """Whether the output is valid without this member, and so now lacks it."""
        transcript, text = self.transcript, self.transcript.text
        kept, matcher, before = rewound(transcript.matcher, len(text) - before_comma(text, start))
        tokens = spell_exactly(matcher, before + text[end:])
        fits = tokens is not None and transcript.floor <= kept <= transcript.max_tokens - len(tokens)
        if not (tokens and fits and matcher.completes(tokens)):
            return False
        has_content = bool(_CONTENT(before))
        transcript.rewind(kept)
        for index, token in enumerate(tokens):
            transcript.take(Step(token, "sampled" if has_content and not index else "closing"))
        return True

    def _has_content(self, index: int) -> bool:
        """Whether the model wrote some of a value in this step."""
        transcript, step = self.transcript, self.transcript.steps[index]
        found = step.source in ("sampled", "repaired") and _CONTENT(
            transcript.matcher.table.pieces[step.token]
        )
        place = found and transcript.json.at(transcript.text[: transcript.ends[index] + found.end()])
        return bool(found) and not (place and place.scan.inside == "key")

    def _fits(self, token: int) -> bool:
        matcher = self.transcript.matcher
        if not matcher.allows(token):
            return False
        ahead = matcher.fork()
        ahead.advance(token)
        return self._has_ending(ahead)

    def _has_ending(self, matcher: Matcher) -> bool:
        """Whether an ending fits after `matcher`. If so, it becomes the one to fall back on."""
        ending = find_ending(matcher, self.transcript.max_tokens - len(matcher.tokens), like=self._ending)
        if ending is not None:
            self._safe, self._ending = len(matcher.tokens), ending
        return ending is not None
