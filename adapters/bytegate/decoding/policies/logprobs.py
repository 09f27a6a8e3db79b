"""`logprobs=True`: giving every step its odds, those that were not sampled too."""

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
            indexes, lacking = lacking[:_MOST_ROWS], lacking[_MOST_ROWS:]
            ids = transcript.ids_around(indexes[0])
            start = len(ids) - len(transcript.matcher.tokens)
            places = [start + index for index in indexes] + [len(ids)] * (goes_on and not lacking)
            rows = yield from transcript.logits.at(ids, places)
            for index, row in zip(indexes, rows, strict=False):
                steps[index] = transcript.with_odds(steps[index], row)
