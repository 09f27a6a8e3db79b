"""The task of writing one output: take all that the grammar forces, ask the model, take a token, repeat."""

from typing import Literal

import numpy as np

from bytegate.decoding.backtracking import Backtracker
from bytegate.decoding.closing import Closer
from bytegate.decoding.healing import heal
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Query, Task, Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.matcher import Matcher
from bytegate.matching.sampling import Sampling
from bytegate_grammars.errors import TokenRejected

FinishReason = Literal["stop", "closed", "length"]

_MOST_UNREAD = 32


class Writing(Task):
    """One other thread may `take_steps`. It gets those that nothing can take back any more."""

    def __init__(
        self,
        prompt: list[int],
        matcher: Matcher,
        sampling: Sampling,
        *,
        max_tokens: int,
        seed: list[int] | None = None,
        close: bool = False,
        heals: bool = False,
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.stop_token = min(matcher.table.eos_ids)
        self._transcript = Transcript(prompt, matcher)
        self._prompt, self._sampling, self._max_tokens = prompt, sampling, max_tokens
        # Going back draws numbers too, and a greedy call must give the same each time.
        self._random = np.random.default_rng(seed if sampling.temperature else 0)
        self._backtracker = Backtracker(self._transcript, sampling, self._random)
        self._closer = Closer(self._transcript, max_tokens) if close else None
        self._released = 0
        self._taken: int | None = None  # None while nobody streams it.
        self._has_asked = False
        super().__init__(self._write(heals))

    @property
    def paused(self) -> bool:
        return self._taken is not None and self._released - self._taken > _MOST_UNREAD

    def take_steps(self) -> list[Step]:
        """Those that were released since the last call."""
        start, self._taken = self._taken or 0, self._released
        return self._transcript.steps[start : self._taken]

    def _write(self, heals: bool) -> Work[None]:
        if heals:
            yield from heal(self._transcript, self._read, self._sampling, self._random, self._max_tokens)
        reason = yield from self._write_freely()
        if reason == "length" and self._closer:
            yield from self._closer.close(self._sample)
            reason = "closed"
        self._released, self.finish_reason = len(self._transcript), reason

    def _write_freely(self) -> Work[FinishReason]:
        transcript, matcher, closer = self._transcript, self._transcript.matcher, self._closer
        while not matcher.must_stop:
            room = self._max_tokens - len(transcript)
            try:
                if not room and not matcher.can_stop:
                    return "length"
                if forced := matcher.forced()[:room]:
                    for token in forced:
                        transcript.take(Step(token, "forced"))
                    continue
                length = closer.settled() if closer else len(transcript)
                self._released = self._backtracker.settled(self._released, length)
                step = yield from self._sample()
                if step.token in matcher.table.eos_ids:
                    break
                if not room:
                    return "length"
                transcript.take(step)
            except (DeadEnd, TokenRejected) as dead_end:
                if self._backtracker.go_back(max(self._released, closer.floor if closer else 0)):
                    continue
                if not closer:
                    raise (matcher.dead_end() if matcher.violation else dead_end) from None
                closer.write_ending()
                return "closed"
        return "stop"

    def _sample(self) -> Work[Step]:
        logits = yield from self._read(self._transcript.ids)
        token, best = self._backtracker.choose(logits), int(logits.argmax())
        return Step(
            token, "sampled", None if best == token or self._transcript.matcher.allows(best) else best
        )

    def _read(self, ids: list[int]) -> Work[Logits]:
        """The logits that follow `ids`."""
        [answer] = yield [Query(ids, [len(ids)], is_opening=not self._has_asked)]
        self.cached_tokens = min(answer.reused, self.cached_tokens if self._has_asked else len(self._prompt))
        self._has_asked = True
        return answer.rows[0]
