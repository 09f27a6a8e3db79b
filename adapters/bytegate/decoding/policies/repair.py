"""Writing what the model means where the mask refuses its favourite token: the next best may be nonsense.

The model writes on with no mask until its meaning is clear. The output gets a valid spelling of that
lookahead, and the model goes on from its own. Nothing here runs while the favourite is allowed.
"""

import math
from collections import Counter

import numpy as np

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.repair import Repairer, follows_lone_space
from bytegate.matching.rewriting import Lookahead, Repair, Unclear, rewound
from bytegate.matching.sampling import log_softmax, top

_LONGEST_LOOKAHEAD = 64  # Tokens. One that is still unclear is left to the mask.
_FREE_LOOKAHEAD = 128  # Tokens of lookaheads that led to no repair. Beyond these, as many as the output has.
_UNLIKELY = 5.0  # In logits below the best: under a hundredth of its odds.
_MOST_TRIES = 80  # At one place. Leaving out repeats takes many, and beyond these the model is stuck.


class Repairing(Policy):
    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self._repairer = Repairer(transcript.json)
        self._tries = Counter[int]()  # By the length of the output.
        self._wasted = 0

    def wants_logits(self) -> bool:
        transcript = self.transcript
        if self._repairer.may_force_typography(transcript.text):
            return True
        if not transcript.steps or transcript.steps[-1].source == "forced":
            return False
        return (
            follows_lone_space(transcript.matcher) or transcript.json.unsure_end(transcript.text) is not None
        )

    def on_logits(self, logits: Logits) -> Work[Logits | None]:
        transcript, matcher = self.transcript, self.transcript.matcher
        if (wanted := self._refused_choice(logits)) is None:
            return None if self._takes_own_split(logits) else logits
        self._tries[len(transcript.text)] += 1
        if self._tries[len(transcript.text)] <= _MOST_TRIES:
            logits = logits.copy()  # Looking ahead runs passes, which overwrite it.
            if (yield from self._repair(wanted, logits)):
                return None
        return self._repairer.without_wrong_turns(matcher, transcript.text, wanted, logits)

    def _refused_choice(self, logits: Logits) -> int | None:
        """The token that the model takes with no mask, if it cannot have that.

        Otherwise the mask draws again, which gives each allowed token the odds that it has here.
        """
        transcript, sampling = self.transcript, self.transcript.sampling
        scores, token = transcript.ranked(logits)
        if not math.isfinite(scores[token]):
            return None
        if sampling.temperature:
            least = scores[token] - _UNLIKELY * sampling.temperature
            if all(self._may_take(each) for each in top(scores, 8).tolist() if scores[each] > least):
                return None  # A draw from all tokens is dear.
            token = transcript.draw(scores)
        return None if self._may_take(token) else token

    def _may_take(self, token: int) -> bool:
        matcher = self.transcript.matcher
        # A lone space may begin the forced text, but the model means a number to follow it.
        is_misread = matcher.table.pieces[token] == b" " and matcher.forced()[:1] not in ([], [token])
        return not is_misread and matcher.allows(token)

    def settled(self, length: int) -> int:
        return min(length, self.transcript.step_at(self._repairer.settled(self.transcript.text)))

    def _takes_own_split(self, logits: Logits) -> bool:
        """A forced token of a quote may reach beyond the model's own, into the source's typography."""
        transcript, matcher = self.transcript, self.transcript.matcher
        if not (self._repairer.may_force_typography(transcript.text) and matcher.forced()):
            return False
        step = Step(int(logits.argmax()), "sampled")
        if (
            step.token == matcher.forced()[0]
            or len(transcript) >= transcript.max_tokens
            or not matcher.allows(step.token)
        ):
            return False
        transcript.take(step if transcript.top_logprobs is None else transcript.with_odds(step, logits))
        return True

    def _repair(self, best: int, logits: Logits) -> Work[bool]:
        transcript, table = self.transcript, self.transcript.matcher.table
        ids, text, logprob = transcript.ids, b"", 0.0
        token, row = best, logits
        longest = min(_LONGEST_LOOKAHEAD, max(_FREE_LOOKAHEAD + len(transcript) - self._wasted, 1))
        for count in range(1, longest + 1):
            ids = [*ids, token]
            is_marker = bool(table.kinds[token])
            if not is_marker:
                text += table.pieces[token]
                logprob += 0 if transcript.top_logprobs is None else float(log_softmax(row)[token])
            is_final = is_marker or count == longest
            lookahead = Lookahead(text, token if is_marker else None, is_final)
            try:
                repairs = self._repairer.repairs(
                    transcript.matcher, transcript.text, lookahead, transcript.floor
                )
                break
            except Unclear:
                if len(ids) > transcript.n_ctx:
                    transcript.is_cut = True
                    return True
                row = yield from transcript.logits.after(ids)
                _, token = transcript.ranked(row)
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

    def _logprob(self, repair: Repair, first: Step) -> float | None:
        """For all of a repair's tokens together. None if the model is to be asked about them."""
        replaced = [step.logprob or 0 for step in self.transcript.steps[repair.kept :]]
        if first.logprob is None:
            return None
        if repair.leaves_out:  # Its first token may hold the end of the member before.
            return sum(replaced[:1], 0.0)
        if repair.overruled or not (repair.is_whole or repair.changed):
            return None
        return first.logprob + sum(replaced)  # The same value has the same odds in another spelling.

    def _write(self, repair: Repair, first: Step, own: list[int]) -> None:
        """`first` has the refused token, and the odds of the lookahead. `own` is the model's text with it."""
        transcript = self.transcript
        logprob = self._logprob(repair, first)
        transcript.rewind(repair.kept)
        for index, token in enumerate(repair.tokens):
            if len(transcript) == transcript.max_tokens and token not in transcript.matcher.table.eos_ids:
                transcript.is_cut = True
                return
            step = Step(token, "repaired" if index < repair.changed else "sampled")
            if index == 0:
                step = step._replace(refused=first.refused, overruled=repair.overruled)
                if logprob is not None:
                    step = step._replace(logprob=logprob, top=first.top)
            elif logprob is not None:
                step = step._replace(logprob=0.0, top=((token, 0.0),) if first.top else ())
            transcript.take(step)
        if repair.is_whole and not transcript.matcher.stopped:
            transcript.read_as(own)
