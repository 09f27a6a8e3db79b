"""The task of writing one output: take all that the grammar forces, ask the model, take a token, repeat."""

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
from bytegate.decoding.task import Oracle, Task, Work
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
        self.probabilities: dict[Any, float] | None = None  # Of the options, if they were scored.
        self.table = transcript.matcher.table
        self._transcript, self._matcher, self._sampling = transcript, transcript.matcher, sampling
        self._oracle = Oracle()
        # Going back draws numbers too, and a greedy call must give the same each time.
        self._random = np.random.default_rng(seed if sampling.temperature else 0)
        self._backtracker = Backtracker(transcript, sampling, self._random)
        self._mender = Mender(transcript, constraint, schema, self._oracle, sampling, self._random)
        self._claims = Claims(transcript, constraint) if schema and isinstance(constraint, Quoting) else None
        self._weigher = Weigher(doubts, transcript, self._oracle.after) if doubts else None
        self._closer = Closer(transcript) if close else None
        self._loops = None if allow_repeats else LoopFinder(transcript)
        self._guesser = Guesser(transcript, habits) if habits and top_logprobs is None else None
        self._top_logprobs = top_logprobs  # None if steps get no odds.
        self._released = 0
        self._taken: int | None = None  # None while nobody streams it.
        super().__init__(self._write(heals))

    @property
    def paused(self) -> bool:
        return self._taken is not None and self._released - self._taken > _MOST_UNREAD

    @property
    def cached_tokens(self) -> int:
        return min(self._oracle.reused or 0, len(self._transcript.prompt))

    def take_steps(self) -> list[Step]:
        """Those that were released since the last call."""
        start, self._taken = self._taken or 0, self._released
        return self._transcript.steps[start : self._taken]

    def _write(self, heals: bool) -> Work[None]:
        if heals:
            yield from heal(self._transcript, self._oracle, self._sampling, self._random, self._top_logprobs)
        reason = yield from self._write_freely()
        if reason == "length" and self._closer:
            yield from self._closer.close(None if self.repeated else self._sample)
            reason = "closed"
        yield from self._note_odds(goes_on=False)
        if self._guesser:
            self._guesser.finish()
        self._released, self.finish_reason = len(self._transcript), reason

    def _write_freely(self) -> Work[FinishReason]:
        while not self._matcher.stopped:
            try:
                if reason := (yield from self._write_token()):
                    return reason
            except (DeadEnd, TokenRejected) as dead_end:
                if self._backtracker.go_back():
                    continue
                if not self._closer:
                    raise (self._matcher.dead_end() if self._matcher.violation else dead_end) from None
                self._closer.write_ending()
                return "closed"
        return "stop"

    def _write_token(self) -> Work[FinishReason | None]:
        """What is forced, and then the model's choice. Says why the output ends, if it does."""
        transcript, matcher, guesser = self._transcript, self._matcher, self._guesser
        doubted = self._take_forced()
        if self._claims:
            self._claims.decide()
        if (is_over := matcher.must_stop) and not self._mender.doubts():
            return "stop"
        is_full = len(transcript) == transcript.max_tokens
        if (is_full and not matcher.can_stop) or self._ends_in_loop():
            return "length"
        yield from self._note_odds(goes_on=True)
        self._release()

        if guesser and (doubted is not None or is_over):
            guesser.note_doubt()
        logits = yield from self._oracle.after(ids := transcript.ids, guesser.guess if guesser else None)
        if not self._backtracker.is_retrying and (slip := self._mender.find_slip(logits)):
            if (yield from self._mender.mend(slip, logits)):
                return None
            logits = yield from self._oracle.after(ids)  # The mender may have asked for others.
        step = self._choose(logits, doubted)
        if self._weigher and self._weigher.doubts(step):
            weighed = yield from self._weigher.weigh(step, logits := logits.copy())
            step = step if weighed is None else self._choose(weighed, doubted)
        if is_full and step.token not in self.table.eos_ids:
            return "length"

        if guesser and step.source == "sampled":
            guesser.learn(step.token)
        if self._claims:
            self._claims.note(logits, step.token)
        transcript.take(step)
        if self._top_logprobs is not None and not matcher.stopped:
            transcript.note_odds(-1, logits, self._top_logprobs)
        return None

    def _take_forced(self) -> int | None:
        """Takes what the grammar forces, up to a token that the model may disagree with. Gives that one."""
        transcript, matcher = self._transcript, self._matcher
        while forced := matcher.forced()[: transcript.max_tokens - len(transcript)]:
            for token in forced:
                if self._mender.doubts() or not matcher.allows(token):
                    return token
                transcript.take(Step(token, "forced"))
        return None

    def _ends_in_loop(self) -> bool:
        transcript = self._transcript
        if not self._loops or not (first := self._loops.find()):
            return False
        self.repeated = transcript.text[transcript.ends[first.start] : transcript.ends[first.stop]]
        if self._closer:
            transcript.rewind(max(first.stop, transcript.floor))
        return True

    def _release(self) -> None:
        closer = self._closer
        if self._taken is None and not (closer or self._matcher.watched):
            return  # Nobody needs to know.
        if closer and closer.is_due:
            closer.advance(min(self._settled(), self._loops.settled()) if self._loops else self._settled())
        length = self._transcript.floor if closer else self._settled()
        self._released = self._backtracker.settled(self._released, length)
        self._transcript.keep(self._released)

    def _settled(self) -> int:
        """How many steps will never be written in another way."""
        length = self._mender.settled()
        return min(length, self._claims.settled()) if self._claims else length

    def _sample(self) -> Work[Step]:
        return self._choose((yield from self._oracle.after(self._transcript.ids)))

    def _choose(self, logits: Logits, forced: int | None = None) -> Step:
        token, best = self._backtracker.choose(logits) if forced is None else forced, int(logits.argmax())
        source: Source = "sampled" if forced is None else "forced"
        if best == token or self._matcher.allows(best):
            return Step(token, source)
        return Step(token, source, best, self._mender.overrules(logits, best))

    def _note_odds(self, goes_on: bool) -> Work[None]:
        """For the steps that were not sampled. The pass that the next token needs gives their logits too."""
        if self._top_logprobs is None:
            return
        transcript = self._transcript
        lacking = [i for i in range(self._released, len(transcript)) if transcript.steps[i].logprob is None]
        while lacking:
            indexes, lacking = lacking[:_MOST_ROWS], lacking[_MOST_ROWS:]
            ids = transcript.ids_around(indexes[0])
            start = len(ids) - len(self._matcher.tokens)
            places = [start + index for index in indexes] + [len(ids)] * (goes_on and not lacking)
            rows = yield from self._oracle.at(ids, places)
            for index, row in zip(indexes, rows, strict=False):
                transcript.note_odds(index, row, self._top_logprobs)
