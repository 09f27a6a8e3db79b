"""One output in the making. Given logits, it takes a token and all that the grammar then forces."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from bytegate.decoding.detours import Detours
from bytegate.decoding.ending import find_ending
from bytegate.decoding.healing import Healing
from bytegate.decoding.runtime import Logits
from bytegate.matching.matcher import DeadEnd, Matcher
from bytegate.matching.sampling import Sampling
from bytegate_grammars.errors import TokenRejected, UsageError

Source = Literal["sampled", "forced", "closing"]
FinishReason = Literal["stop", "closed", "length"]

_TOKENS_BETWEEN_ENDINGS = 4
_MOST_UNREAD = 32


class Step(NamedTuple):
    """One token of the output. `refused` is the token that the model liked best, if that was not allowed."""

    token: int
    source: Source
    refused: int | None = None


class Job:
    """Other threads may read `done`, and then `steps[:released]`, which never changes."""

    def __init__(
        self,
        prompt: list[int],
        matcher: Matcher,
        sampling: Sampling,
        *,
        max_tokens: int,
        seed: list[int] | None = None,
        close: bool = False,
        heal: bool = False,
    ) -> None:
        self.prompt = prompt
        self.matcher = matcher
        self.max_tokens = max_tokens
        self.ids = prompt.copy()  # What the model has to read before it gives the next logits.
        self.fed = 0  # How many of them its cache holds.
        self.reused: int | None = None  # How many it held from the start.
        self.steps: list[Step] = []
        self.released = 0
        self.read: int | None = None  # How many steps a stream's consumer has taken.
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.cancelled = False
        self.has_begun = False  # It has had logits.

        self._sampling = sampling
        self._random = np.random.default_rng(seed)
        self._ends = [0]  # The length in bytes after each number of steps.
        self._detours = Detours(self._random)
        self._healing = Healing.of(prompt[-1], matcher) if heal and len(prompt) > 1 else None
        self._healed = 0  # How many steps the model sees as part of the prompt's last token.
        self._closing = False
        self._safe = 0  # With `close`: a number of steps after which `_ending` is known to fit.
        self._next_search = _TOKENS_BETWEEN_ENDINGS
        self._ending = find_ending(matcher, max_tokens) if close else None
        if close and self._ending is None:
            raise UsageError(
                f"on_limit='close' found no valid output within {max_tokens} tokens: "
                "raise max_tokens or n_ctx."
            )
        if self._healing is None:
            self.step(None)
        else:
            del self.ids[-1]

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None or self.cancelled

    @property
    def paused(self) -> bool:
        """Its stream is not being read, so it should not hold up others."""
        return self.read is not None and self.released - self.read > _MOST_UNREAD

    def step(self, logits: Logits | None) -> None:
        """Takes the logits that follow `ids`, and goes on until it needs the model again."""
        while True:
            try:
                if logits is not None:
                    self._sample(logits)
                self._take_forced()
                break
            except (DeadEnd, TokenRejected) as dead_end:
                self._go_back(dead_end)
                logits = None
        if not self.done:
            self._release()

    def _sample(self, logits: Logits) -> None:
        self.has_begun = True
        if self._healing is not None:
            healing, self._healing = self._healing, None
            last, rest = healing.choose(logits, self._sampling, self._random, self._heals)
            self.ids.append(last)
            for token in rest:
                self._take(Step(token, "sampled"))
            self._healed = len(rest)
            del self.ids[len(self.prompt) :]
            return

        matcher, sampling = self.matcher, self._sampling
        if self._detours.count:
            logits = self._detours.discourage(logits, matcher.tokens)
            sampling = replace(sampling, temperature=max(sampling.temperature, self._detours.temperature))
        matcher.violation = None
        token = matcher.choose(logits, sampling, self._random)
        if matcher.violation is not None and self._detours.is_stuck(matcher.violation):
            raise matcher.dead_end()
        if token in matcher.table.eos_ids:
            self._finish("stop")
        elif self._closing:
            self._take_if_it_fits(token)
        elif len(self.steps) == self.max_tokens:
            self._run_out()
        else:
            best = int(logits.argmax())
            self._take(Step(token, "sampled", None if best == token or matcher.allows(best) else best))

    def _take_forced(self) -> None:
        matcher = self.matcher
        while not self.done:
            if matcher.must_stop:
                self._finish("stop")
            elif len(self.steps) == self.max_tokens and (self._closing or not matcher.can_stop):
                self._run_out()
            elif not (forced := matcher.forced()):
                return
            elif self._closing:
                self._take_if_it_fits(forced[0], "forced")
            else:
                for token in forced[: self.max_tokens - len(self.steps)]:
                    self._take(Step(token, "forced"))

    def _take(self, step: Step) -> None:
        self.matcher.advance(step.token)
        self.steps.append(step)
        self.ids.append(step.token)
        self._ends.append(self._ends[-1] + len(self.matcher.table.pieces[step.token]))

    def _rewind(self, length: int) -> None:
        self.matcher.rollback(len(self.steps) - length)
        del self.steps[length:], self._ends[length + 1 :]
        if length < self._healed:
            self.ids[len(self.prompt) - 1 :] = [self.prompt[-1], *self.matcher.tokens]
            self.fed, self._healed = min(self.fed, len(self.prompt) - 1), 0
        del self.ids[len(self.prompt) + length - self._healed :]
        self.fed = min(self.fed, len(self.ids) - 1)

    def _release(self) -> None:
        """Lets go of the steps that neither a deferred check nor the token limit can take back."""
        length = len(self.steps)
        if self._ending is not None:
            if length >= self._next_search:
                self._has_ending(self.matcher)
                # A search costs as much as its ending is long, and one that fails costs more.
                gap = max(_TOKENS_BETWEEN_ENDINGS, len(self._ending) // 4, length - self._safe)
                self._next_search = length + gap
            length = self._safe
        if self.matcher.watched:
            # Keep one choice from before the open value: the mistake may be that it was begun at all.
            length = min(length, bisect_right(self._ends, self.matcher.settled) - 1)
            while length > self.released and self.steps[length - 1].source != "sampled":
                length -= 1
            length -= 1
        if length > self.released:
            self.released = length
            self._detours.forget_before(self._ends[length])

    def _finish(self, reason: FinishReason) -> None:
        self.released = len(self.steps)
        self.finish_reason = "closed" if self._closing else reason

    def _go_back(self, dead_end: Exception) -> None:
        """Takes another path through the value that a deferred check refused."""
        violation = self.matcher.violation
        floor = self.released if self._ending is None else max(self.released, self._safe)
        choices = [index for index in range(floor, len(self.steps)) if self.steps[index].source == "sampled"]
        if violation is not None and choices and not self._closing and self._detours.may_retry():
            inside = [index for index in choices if self._ends[index + 1] > violation.start]
            self._rewind(self._detours.choose(violation, inside, choices, self.matcher.tokens))
        elif self._ending is not None:
            self._rewind(self._safe)
            self._write_ending()
        else:
            raise self.matcher.dead_end() if violation else dead_end

    def _run_out(self) -> None:
        if self._ending is None:
            self._finish("length")
        elif self._closing:
            self._finish("closed")
        else:
            lengths = range(self._safe + 1, len(self.steps) + 1)
            # Each hit moves `_safe` forward, so this leaves it at the latest length found.
            bisect_left(lengths, True, key=lambda length: not self._has_ending(self._matcher_at(length)))
            self._rewind(self._safe)
            self._closing = True

    def _matcher_at(self, length: int) -> Matcher:
        earlier = self.matcher.fork()
        earlier.rollback(len(self.steps) - length)
        return earlier

    def _has_ending(self, matcher: Matcher) -> bool:
        """Whether an ending fits after `matcher`. If so, it becomes the one to fall back on."""
        ending = find_ending(matcher, self.max_tokens - len(matcher.tokens), like=self._ending)
        if ending is not None:
            self._safe, self._ending = len(matcher.tokens), ending
        return ending is not None

    def _take_if_it_fits(self, token: int, source: Source = "sampled") -> None:
        planned = self._ending[0] if self._ending else None
        if token != planned and self.matcher.allows(token):
            ahead = self.matcher.fork()
            ahead.advance(token)
            if self._has_ending(ahead):
                self._take(Step(token, source))
                return
        if not self._ending:
            self._finish("closed")
            return
        self._take(Step(token, source) if token == planned else Step(self._ending[0], "closing", token))
        self._safe, self._ending = self._safe + 1, self._ending[1:]

    def _write_ending(self) -> None:
        for token in self._ending or ():
            self._take(Step(token, "closing"))
        self._finish("closed")

    def _heals(self, rest: list[int]) -> bool:
        return len(rest) <= self.max_tokens and self.matcher.count_allowed(rest) == len(rest)
