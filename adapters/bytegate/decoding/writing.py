"""The task of writing one output: take all that the grammar forces, ask the model, take a token, repeat."""

from collections.abc import Sequence

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Task, Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate.matching.cursor import DeadEnd
from bytegate_grammars.errors import TokenRejected

_MOST_UNREAD = 32  # Steps. A stream that is this far behind is not being read, so its task waits.


class Writing(Task):
    """One other thread may `take_steps`. It gets those that no policy can take back any more."""

    def __init__(self, transcript: Transcript, policies: Sequence[Policy]) -> None:
        self.transcript = transcript
        self.finish_reason: FinishReason | None = None
        self._policies = policies
        self._taken: int | None = None  # None while nobody streams it.
        self._released = 0
        super().__init__(self._run())

    @property
    def paused(self) -> bool:
        return self._taken is not None and self._released - self._taken > _MOST_UNREAD

    def take_steps(self) -> list[Step]:
        """The steps that have become final since the last call."""
        start, self._taken = self._taken or 0, self._released
        return self.transcript.steps[start : self._taken]

    def _run(self) -> Work[None]:
        try:
            yield from self._write()
        finally:
            self.transcript.logits.draft = None  # It holds the transcript, and so all its logits, in a cycle.

    def _write(self) -> Work[None]:
        reason: FinishReason | None = None
        for policy in self._policies:
            reason = reason or (yield from policy.on_start())
        while True:
            try:
                reason = reason or (yield from self._write_token())
            except (DeadEnd, TokenRejected) as dead_end:
                matcher = self.transcript.matcher
                error = matcher.dead_end() if matcher.violation else dead_end
                if not any(policy.on_dead_end() for policy in self._policies):
                    raise error from None
            for policy in self._policies if reason else ():
                reason = reason and (yield from policy.on_finish(reason))
            if reason:
                self._released, self.finish_reason = len(self.transcript), reason
                return

    def _write_token(self) -> Work[FinishReason | None]:
        """Writes what is forced, and then the model's choice. Says why the output ends, if it does."""
        transcript = self.transcript
        forced = self._take_forced()
        if transcript.matcher.stopped or (transcript.matcher.must_stop and not self._wants_logits()):
            return "stop"
        if len(transcript) >= transcript.max_tokens and not transcript.matcher.can_stop:
            return "length"

        before = transcript.text, transcript.matcher
        for policy in self._policies:
            if reason := (yield from policy.before_pass()):
                return reason
            if before[0] is not transcript.text or before[1] is not transcript.matcher:
                return None
        self._release()

        logits: Logits | None = yield from self._next_logits(forced)
        for policy in self._policies:
            assert logits is not None
            if (logits := (yield from policy.on_logits(logits))) is None:
                return "length" if transcript.is_cut else None
        assert logits is not None

        step = self._choose(logits, forced)
        if len(transcript) >= transcript.max_tokens and step.token not in transcript.matcher.table.eos_ids:
            return "length"
        for policy in self._policies:
            step = policy.on_choice(step, logits)
        transcript.take(step)
        return None

    def _take_forced(self) -> list[int]:
        """Takes what the grammar forces, up to where the model has to be asked. Gives what is left of it."""
        transcript, matcher = self.transcript, self.transcript.matcher
        while forced := matcher.forced()[: max(transcript.max_tokens - len(transcript), 0)]:
            for index, token in enumerate(forced):
                if self._wants_logits() or not matcher.allows(token):
                    return forced[index:]
                transcript.take(Step(token, "forced"))
        return []

    def _wants_logits(self) -> bool:
        return any(policy.wants_logits() for policy in self._policies)

    def _next_logits(self, forced: list[int]) -> Work[Logits]:
        """Forced tokens that the model may yet disagree with ride along, in a draft if there is one."""
        transcript, ids = self.transcript, self.transcript.ids
        places = [len(ids)]
        if forced and not transcript.logits.draft and not transcript.logits.known(ids, places):
            ids = (ids + forced)[: transcript.n_ctx]
            places = sorted({*places, len(ids)})
        return (yield from transcript.logits.at(ids, places, drafts=True))[0]

    def _choose(self, logits: Logits, forced: list[int]) -> Step:
        transcript, best = self.transcript, int(logits.argmax())
        matcher = transcript.matcher
        token = forced[0] if forced else matcher.choose(logits, transcript.sampling, transcript.random)
        refused = None if best == token or matcher.allows(best) else best
        return Step(token, "forced" if forced else "sampled", refused)

    def _release(self) -> None:
        transcript = self.transcript
        if self._taken is None and not transcript.matcher.watched:
            return  # Nobody needs to know. Under deferred checks, it bounds how far back a retry goes.
        length = len(transcript)
        for policy in self._policies:
            length = policy.settled(length)
        self._released = transcript.floor = max(length, transcript.floor)
