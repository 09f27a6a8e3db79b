"""The task of writing one output: take all that the grammar forces, ask the model, take a token, repeat."""

from collections.abc import Sequence

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Task, Work
from bytegate.decoding.transcript import FinishReason, Step, Transcript
from bytegate.matching.cursor import DeadEnd

_MOST_UNREAD = 32  # Steps. A stream that is this far behind is not being read, so its task waits.


class Writing(Task):
    """One other thread may `take_steps`. It gets those that no policy can take back any more."""

    def __init__(self, transcript: Transcript, policies: Sequence[Policy]) -> None:
        self.transcript = transcript
        self.finish_reason: FinishReason | None = None
        self._policies = policies
        # These hooks run for every token, and most policies leave most of them out.
        self._wants = _overriding(policies, "wants_logits")
        self._before_pass = _overriding(policies, "before_pass")
        self._on_logits = _overriding(policies, "on_logits")
        self._on_choice = _overriding(policies, "on_choice")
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
            except DeadEnd as dead_end:
                if not any(policy.on_dead_end(dead_end.violation) for policy in self._policies):
                    raise
            for policy in self._policies:
                if reason:  # A policy may take the ending back, and then the rest are not asked.
                    reason = yield from policy.on_finish(reason)
            if reason:
                self._released, self.finish_reason = len(self.transcript), reason
                return

    def _write_token(self) -> Work[FinishReason | None]:
        """Writes what is forced, and then the model's choice. Says why the output ends, if it does."""
        transcript = self.transcript
        forced = self._take_forced()
        text, matcher = transcript.text, transcript.matcher
        if matcher.stopped or (matcher.must_stop and not self._wants_logits()):
            return "stop"
        is_full = len(transcript.steps) >= transcript.max_tokens
        if is_full and not matcher.can_stop:
            return "length"

        for policy in self._before_pass:
            if reason := (yield from policy.before_pass()):
                return reason
            if text is not transcript.text or matcher is not transcript.matcher:
                return None  # The policy changed the output, so this step begins again.
        self._release()

        ids = transcript.ids
        places = [len(ids)]
        if forced and not transcript.logits.draft and not transcript.logits.known(ids, places):
            # The model may yet disagree with these, but most often it goes on from them.
            ids = (ids + forced)[: transcript.n_ctx]
            places = sorted({*places, len(ids)})
        logits = (yield from transcript.logits.at(ids, places, drafts=True))[0]
        for policy in self._on_logits:
            changed = yield from policy.on_logits(logits)
            if changed is None:
                return "length" if transcript.is_cut else None
            logits = changed

        step = self._choose(logits, forced)
        if is_full and step.token not in matcher.table.eos_ids:
            return "length"
        for policy in self._on_choice:
            step = policy.on_choice(step, logits)
        transcript.take(step)
        return None

    def _take_forced(self) -> list[int]:
        """Takes what the grammar forces, up to where the model has to be asked. Gives what is left of it."""
        transcript, matcher = self.transcript, self.transcript.matcher
        while (forced := matcher.forced()) and (room := transcript.max_tokens - len(transcript)) > 0:
            del forced[room:]
            for index, token in enumerate(forced):
                if self._wants_logits() or not matcher.allows(token):
                    return forced[index:]
                transcript.take(Step(token, "forced"))
        return []

    def _wants_logits(self) -> bool:
        return any(policy.wants_logits() for policy in self._wants)

    def _choose(self, logits: Logits, forced: list[int]) -> Step:
        transcript, matcher = self.transcript, self.transcript.matcher
        scores, best = transcript.ranked(logits)
        if scores is not logits:  # `refused` is the model's own favourite, whatever the bias.
            best = int(logits.argmax())
        token = forced[0] if forced else transcript.choose(logits)
        refused = None if best == token or matcher.allows(best) else best
        return Step(token, "forced" if forced else "sampled", refused)

    def _release(self) -> None:
        """Makes final the steps that no policy can take back any more."""
        transcript = self.transcript
        if self._taken is None and not transcript.matcher.watched:
            return  # Nobody needs to know. Under deferred checks, it bounds how far back a retry goes.
        length = len(transcript)
        for policy in self._policies:
            length = policy.settled(length)
        self._released = transcript.floor = max(length, transcript.floor)


def _overriding(policies: Sequence[Policy], hook: str) -> list[Policy]:
    return [policy for policy in policies if getattr(type(policy), hook) is not getattr(Policy, hook)]
