"""Writing what the model means where the mask refuses its favourite token: the next best may be nonsense.

The model drafts on with no mask until its meaning is clear. The output gets a valid spelling of the draft,
and the model goes on from its own. Nothing here runs while the favourite is allowed.
"""

from collections import Counter

import numpy as np

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.repair import Repairer, follows_lone_space
from bytegate.matching.rewriting import Draft, Repair, Unclear, rewound
from bytegate.matching.sampling import log_softmax

_LONGEST_DRAFT = 64  # Tokens. One that is still unclear is left to the mask.
_FREE_DRAFTS = 128  # Tokens of drafts that led to no repair. Beyond these, as many as the output has.
_MOST_TRIES = 80  # At one place. Leaving out repeats takes many, and beyond these the model is stuck.


class Repairing(Policy):
    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self._repairer = Repairer(transcript.json)
        self._tries = Counter[int]()  # By the length of the output.
        self._wasted = 0

    def wants_logits(self) -> bool:
        transcript = self.transcript
        if not transcript.steps or transcript.steps[-1].source == "forced":
            return False
        return (
            follows_lone_space(transcript.matcher) or transcript.json.unsure_end(transcript.text) is not None
        )

    def on_logits(self, logits: Logits) -> Work[Logits | None]:
        transcript, matcher = self.transcript, self.transcript.matcher
        scores = transcript.sampling.adjust(logits, matcher.tokens)
        best = int(scores.argmax())
        if matcher.allows(best) or not np.isfinite(scores[best]):
            return logits
        self._tries[len(transcript.text)] += 1
        is_stuck = self._tries[len(transcript.text)] > _MOST_TRIES
        if not is_stuck and transcript.sampling.draw(scores, transcript.random) == best:
            logits = logits.copy()  # Drafting runs passes, which overwrite it.
            if (yield from self._repair(best, logits)):
                return None
        return self._repairer.without_wrong_turns(matcher, transcript.text, best, logits)

    def settled(self, length: int) -> int:
        return min(length, self.transcript.step_at(self._repairer.settled(self.transcript.text)))

    def _repair(self, best: int, logits: Logits) -> Work[bool]:
        transcript, table = self.transcript, self.transcript.matcher.table
        ids, text, logprob = transcript.ids, b"", 0.0
        token, row = best, logits
        longest = min(_LONGEST_DRAFT, max(_FREE_DRAFTS + len(transcript) - self._wasted, 1))
        for count in range(1, longest + 1):
            ids = [*ids, token]
            is_marker = bool(table.kinds[token])
            if not is_marker:
                text += table.pieces[token]
                logprob += 0 if transcript.top_logprobs is None else float(log_softmax(row)[token])
            is_final = is_marker or count == longest or len(ids) >= transcript.n_ctx
            draft = Draft(text, token if is_marker else None, is_final)
            try:
                repairs = self._repairer.repairs(transcript.matcher, transcript.text, draft, transcript.floor)
                break
            except Unclear:
                row = yield from transcript.logits.after(ids)
                token = int(transcript.sampling.adjust(row, transcript.matcher.tokens).argmax())
        if not repairs:
            self._wasted += count - 1
            return False
        repair = repairs[0]
        if len(repairs) > 1:
            odds = []
            for each in repairs:
                odds.append((yield from self._odds(each.reading)))
            repair = repairs[int(np.argmax(odds))]
        first = Step(best, "sampled", best)
        if transcript.top_logprobs is not None:
            first = transcript.with_odds(first, logits)._replace(logprob=logprob)
        self._write(repair, first, ids[:-1] if token in table.eos_ids else ids)
        return True

    def _odds(self, reading: bytes) -> Work[float]:
        """The model's logprob for an output that begins with `reading`, from where its last value begins."""
        transcript, matcher = self.transcript, self.transcript.matcher
        start = min(max(reading.rfind(b" "), reading.rfind(b'"') + 1, 0), len(transcript.text))
        kept, _, before = rewound(matcher, len(transcript.text) - start)
        ids, tokens = transcript.ids_at(kept), matcher.spell(before + reading[start:])
        tokens = tokens[: transcript.n_ctx - len(ids)]
        rows = yield from transcript.logits.at(ids + tokens, [*range(len(ids), len(ids) + len(tokens))])
        return sum(float(log_softmax(row)[token]) for row, token in zip(rows, tokens, strict=True))

    def _write(self, repair: Repair, first: Step, own: list[int]) -> None:
        """`first` has the refused token, and the odds of the draft. `own` is the model's text with it."""
        transcript = self.transcript
        # The model's odds for what it wrote are the odds of the same value in another spelling.
        has_odds = first.logprob is not None and repair.is_whole and not repair.overruled
        taken_back = sum(step.logprob or 0 for step in transcript.steps[repair.kept :])
        transcript.rewind(repair.kept)
        for index, token in enumerate(repair.tokens):
            if len(transcript) == transcript.max_tokens and token not in transcript.matcher.table.eos_ids:
                return
            step = Step(
                token, "repaired" if index < repair.changed else "sampled", logprob=0.0 if has_odds else None
            )
            if not index:
                step = step._replace(refused=first.refused, overruled=repair.overruled)
                step = (
                    step._replace(logprob=(first.logprob or 0) + taken_back, top=first.top)
                    if has_odds
                    else step
                )
            transcript.take(step)
        if repair.is_whole and not transcript.matcher.stopped:
            transcript.read_as(own)
