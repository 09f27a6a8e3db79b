"""`logprobs=True`: giving every step its odds, those that were not sampled too."""

from collections.abc import Sequence

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import FinishReason, Step

_MOST_ROWS = 64  # In one query. Each is as large as the vocabulary.


class Logprobs(Policy):
    """It comes last among the policies, so that it sees the output as they leave it."""

    def before_pass(self) -> Work[None]:
        yield from self._fill_in(goes_on=True)

    def on_choice(self, step: Step, logits: Logits) -> Step:
        return self.transcript.with_odds(step, logits)

    def on_finish(self, reason: FinishReason) -> Work[FinishReason]:
        yield from self._fill_in(goes_on=False)
        return reason

    def _fill_in(self, goes_on: bool) -> Work[None]:
        """The pass that the next token needs gives the logits before the forced steps too."""
        transcript, steps = self.transcript, self.transcript.steps
        lacking = [index for index in range(transcript.floor, len(steps)) if steps[index].logprob is None]
        while lacking:
            ids = transcript.ids_around(lacking[0])
            start = len(ids) - len(transcript.matcher.tokens)
            indexes = lacking[:1]
            rows: Sequence[Logits] = transcript.logits.known(ids, [start + lacking[0]])  # From a draft.
            if not rows:
                indexes = lacking[:_MOST_ROWS]
                places = [start + index for index in indexes]
                if is_last := goes_on and indexes == lacking:
                    places.append(len(ids))
                rows = yield from transcript.logits.at(ids, places, drafts=is_last)
            for index, row in zip(indexes, rows, strict=False):
                steps[index] = transcript.with_odds(steps[index], row)
            del lacking[: len(indexes)]
