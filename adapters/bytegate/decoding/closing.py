"""`on_limit="close"`: keeping an ending that fits the budget, and writing it if the tokens run out."""

from bisect import bisect_left
from collections.abc import Callable

from bytegate.decoding.ending_search import find_ending
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.matcher import Matcher
from bytegate_grammars.errors import Option, UsageError

_TOKENS_BETWEEN_SEARCHES = 4


class Closer:
    def __init__(self, transcript: Transcript) -> None:
        max_tokens = transcript.max_tokens
        ending = find_ending(transcript.matcher, max_tokens)
        if ending is None:
            raise UsageError(
                [
                    Option("on_limit", "close"),
                    f" found no valid output within {max_tokens} tokens: raise ",
                    *(Option("max_tokens"), " or ", Option("n_ctx"), "."),
                ]
            )
        self._transcript, self._max_tokens = transcript, max_tokens
        self._safe, self._ending = 0, ending  # After this many steps, this ending fits.
        self._next_search = _TOKENS_BETWEEN_SEARCHES

    @property
    def is_due(self) -> bool:
        return len(self._transcript) >= self._next_search

    def advance(self, length: int) -> None:
        """Keeps the first `length` steps for good, if it is time to look for an ending and one fits."""
        if length < self._next_search:
            return
        transcript = self._transcript
        self._has_ending(transcript.matcher if length == len(transcript) else transcript.matcher_at(length))
        transcript.keep(self._safe)
        # A search costs as much as the output and its ending are long, and one that fails costs more.
        cost = max(len(self._ending) // 4, length // 64, length - self._safe)
        self._next_search = length + max(_TOKENS_BETWEEN_SEARCHES, cost)

    def close(self, sample: Callable[[], Work[Step]] | None) -> Work[None]:
        """Goes back to where an ending fits, and from there takes the model's tokens while one still does.

        Without `sample`, it writes the ending at once.
        """
        transcript, matcher = self._transcript, self._transcript.matcher
        # Each hit moves `_safe` forward, so this leaves it at the latest length found.
        lengths = range(self._safe + 1, len(transcript) + 1)
        bisect_left(lengths, True, key=lambda length: not self._has_ending(transcript.matcher_at(length)))
        transcript.rewind(self._safe)
        while sample and not matcher.must_stop and len(transcript) < self._max_tokens:
            forced = matcher.forced()
            try:
                step = Step(forced[0], "forced") if forced else (yield from sample())
            except DeadEnd:
                break
            if step.token in matcher.table.eos_ids:
                return
            if self._ending[:1] != [step.token] and self._fits(step.token):
                transcript.take(step)
            elif self._ending:
                planned = self._ending.pop(0)
                transcript.take(step if step.token == planned else Step(planned, "closing", step.token))
                self._safe += 1
            else:
                return
        self.write_ending()

    def write_ending(self) -> None:
        self._transcript.rewind(self._safe)
        for token in self._ending:
            self._transcript.take(Step(token, "closing"))

    def _fits(self, token: int) -> bool:
        matcher = self._transcript.matcher
        if not matcher.allows(token):
            return False
        ahead = matcher.fork()
        ahead.advance(token)
        return self._has_ending(ahead)

    def _has_ending(self, matcher: Matcher) -> bool:
        """Whether an ending fits after `matcher`. If so, it becomes the one to fall back on."""
        ending = find_ending(matcher, self._max_tokens - len(matcher.tokens), like=self._ending)
        if ending is not None:
            self._safe, self._ending = len(matcher.tokens), ending
        return ending is not None
