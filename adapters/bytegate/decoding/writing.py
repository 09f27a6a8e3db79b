"""The task of writing one output: take all that the grammar forces, ask the model, take a token, repeat."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from bytegate.decoding.backtracking import Backtracker
from bytegate.decoding.claims import Claims
from bytegate.decoding.closing import Closer
from bytegate.decoding.guessing import Guesser, Habits
from bytegate.decoding.healing import heal
from bytegate.decoding.mending import Mender
from bytegate.decoding.repetition import LoopFinder
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Guess, Query, Task, Work
from bytegate.decoding.transcript import Source, Step, Transcript
from bytegate.decoding.weighing import CallDoubts, Weigher
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.sampling import Sampling
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import TokenRejected
from bytegate_grammars.quotes import Quoting
from bytegate_grammars.schema import JsonConstraint

FinishReason = Literal["stop", "closed", "length"]

_MOST_UNREAD = 32
_MOST_ROWS = 64


class Writing(Task):
    """One other thread may `take_steps`. It gets those that nothing can take back any more."""

    def __init__(
        self,
        transcript: Transcript,
        constraint: Constraint[Any],
        schema: JsonConstraint | None,
        sampling: Sampling,
        *,
        seed: list[int] | None = None,
        close: bool = False,
        heals: bool = False,
        doubts: CallDoubts | None = None,
        allow_repeats: bool = False,
        top_logprobs: int | None = None,
        habits: Habits | None = None,
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.repeated: bytes | None = None  # What the model went round in, if that ended it.
        self.cached_tokens = 0
        self.probabilities: dict[Any, float] | None = None  # Of the options, if they were scored.
        self.table = transcript.matcher.table
        self._transcript, self._matcher, self._sampling = transcript, transcript.matcher, sampling
        # Going back draws numbers too, and a greedy call must give the same each time.
        self._random = np.random.default_rng(seed if sampling.temperature else 0)
        self._backtracker = Backtracker(transcript, sampling, self._random)
        self._mender = Mender(transcript, constraint, schema, self._read, sampling, self._random)
        self._claims = Claims(transcript, constraint) if schema and isinstance(constraint, Quoting) else None
        self._weigher = Weigher(doubts, transcript, self._read) if doubts else None
        self._closer = Closer(transcript) if close else None
        self._loops = None if allow_repeats else LoopFinder(transcript)
        self._guesser = Guesser(transcript, habits) if habits and top_logprobs is None else None
        self._top_logprobs = top_logprobs  # None if steps get no odds.
        self._released = 0
        self._taken: int | None = None  # None while nobody streams it.
        self._last: tuple[list[int], dict[int, Logits]] | None = None  # What the last pass read, and gave.
        super().__init__(self._write(heals))

    @property
    def paused(self) -> bool:
        return self._taken is not None and self._released - self._taken > _MOST_UNREAD

    def take_steps(self) -> list[Step]:
        """Those that were released since the last call."""
        start, self._taken = self._taken or 0, self._released
        return self._transcript.steps[start : self._taken]

    def _write(self, heals: bool) -> Work[None]:
        transcript = self._transcript
        if heals:
            yield from heal(transcript, self._read, self._sampling, self._random)
        reason = yield from self._write_freely()
        if reason == "length" and self._closer:
            yield from self._closer.close(None if self.repeated else self._sample)
            reason = "closed"
        yield from self._note_odds(is_last=True)
        if self._guesser:
            self._guesser.finish()
        self._released, self.finish_reason = len(transcript), reason

    def _write_freely(self) -> Work[FinishReason]:
        transcript, matcher, closer = self._transcript, self._matcher, self._closer
        while not matcher.stopped:
            try:
                doubted = self._take_forced()
                if self._claims:
                    self._claims.decide(self._floor)
                if matcher.must_stop and not self._mender.doubts():
                    break
                is_full = len(transcript) == transcript.max_tokens
                if is_full and not matcher.can_stop:
                    return "length"
                if self._loops and (first := self._loops.find()):
                    self.repeated = transcript.text[
                        transcript.ends[first.start] : transcript.ends[first.stop]
                    ]
                    if closer:
                        transcript.rewind(max(first.stop, closer.floor))
                    return "length"
                yield from self._note_odds()
                self._release()
                if self._guesser and (doubted or matcher.must_stop):
                    self._guesser.note_doubt()
                logits = yield from self._read(transcript.ids, may_guess=True)
                if not self._backtracker.is_retrying:
                    if (yield from self._mender.mend(logits, self._floor)):
                        continue
                    logits = yield from self._read(transcript.ids)  # The mender may have read others.
                step = self._choose(logits, doubted)
                if self._weigher and self._weigher.doubts(step):
                    weighed = yield from self._weigher.weigh(step, logits := logits.copy())
                    step = step if weighed is None else self._choose(weighed, doubted)
                if is_full and step.token not in matcher.table.eos_ids:
                    return "length"
                if self._guesser and step.source == "sampled":
                    self._guesser.learn(step.token)
                if self._claims:
                    self._claims.note(logits, step.token)
                transcript.take(step)
                if self._top_logprobs is not None and not matcher.stopped:
                    transcript.note_odds(-1, logits, self._top_logprobs)
            except (DeadEnd, TokenRejected) as dead_end:
                if self._backtracker.go_back(self._floor):
                    continue
                if not closer:
                    raise (matcher.dead_end() if matcher.violation else dead_end) from None
                closer.write_ending()
                return "closed"
        return "stop"

    def _take_forced(self) -> list[int]:
        """Takes what the grammar forces, up to where the model may disagree. Gives the rest."""
        transcript, matcher = self._transcript, self._matcher
        while forced := matcher.forced()[: transcript.max_tokens - len(transcript)]:
            for index, token in enumerate(forced):
                if self._mender.doubts() or not matcher.allows(token):
                    return forced[index:]
                transcript.take(Step(token, "forced"))
        return []

    @property
    def _floor(self) -> int:
        """Nothing may go back to before this many steps."""
        return max(self._released, self._closer.floor if self._closer else 0)

    def _release(self) -> None:
        if self._taken is None and not (self._closer or self._matcher.watched):
            return  # Nobody needs to know.
        length = (
            min(self._mender.settled(), self._claims.settled()) if self._claims else self._mender.settled()
        )
        if self._closer:
            length = self._closer.settled(min(length, self._loops.settled()) if self._loops else length)
        self._released = self._backtracker.settled(self._released, length)

    def _sample(self) -> Work[Step]:
        return self._choose((yield from self._read(self._transcript.ids)), [])

    def _choose(self, logits: Logits, forced: list[int]) -> Step:
        token, best = forced[0] if forced else self._backtracker.choose(logits), int(logits.argmax())
        source: Source = "forced" if forced else "sampled"
        if best == token or self._matcher.allows(best):
            return Step(token, source)
        return Step(token, source, best, self._mender.overrules(logits, best))

    def _note_odds(self, is_last: bool = False) -> Work[None]:
        """For the steps that were not sampled. The pass that the next token needs gives their logits too."""
        if self._top_logprobs is None:
            return
        transcript, start = self._transcript, len(self._transcript.prompt)
        ids = transcript.prompt + self._matcher.tokens[: len(transcript)]
        lacking = [i for i in range(self._released, len(transcript)) if transcript.steps[i].logprob is None]
        for first in range(0, len(lacking), _MOST_ROWS):
            indexes = lacking[first : first + _MOST_ROWS]
            goes_on = not is_last and indexes[-1] == lacking[-1]
            rows = yield from self._ask(ids, [start + i for i in indexes] + [len(ids)] * goes_on)
            for index, row in zip(indexes, rows, strict=False):
                transcript.note_odds(index, row, self._top_logprobs)

    def _read(self, ids: list[int], may_guess: bool = False) -> Work[Logits]:
        """The logits that follow `ids`. The last pass may have given them already."""
        read, rows = self._last or ([], {})
        if len(ids) in rows and read[: len(ids)] == ids:
            return rows[len(ids)]
        guesser = self._guesser if may_guess else None
        return (yield from self._ask(ids, [len(ids)], guesser.guess if guesser else None))[0]

    def _ask(
        self, ids: list[int], places: list[int], guess: Callable[[], list[Guess]] | None = None
    ) -> Work[Sequence[Logits]]:
        ids = ids[: places[-1]]
        [answer] = yield [Query(ids, places, self._last is None, guess)]
        self.cached_tokens = min(
            answer.reused,
            self.cached_tokens if self._last or self.probabilities else len(self._transcript.prompt),
        )
        guessed = [len(ids) + i for i, each in enumerate(answer.guessed, 1) if each.needs_logits]
        self._last = (
            ids + [each.token for each in answer.guessed],
            dict(zip(places + guessed, answer.rows, strict=True)),
        )
        return answer.rows
