"""Marking the steps at which the mask changed a value that the model was sure of."""

import math

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.transcript import Step
from bytegate.matching.sampling import log_softmax, top
from bytegate_grammars.json_text import BRACKET

# The model was sure of a refused token if it was this likely, and this far ahead of any allowed one.
_SURE, _LEAD = math.log(0.3), math.log(3)


class Overruling(Policy):
    def wants_logits(self) -> bool:
        """Where a number, or the user's own bounds, force text, the model may have meant another."""
        transcript = self.transcript
        is_chosen = bool(transcript.steps) and transcript.steps[-1].source != "forced"
        if (place := transcript.json.at(transcript.text)) is None:
            return is_chosen and transcript.text[-1:].isdigit() and transcript.matcher.must_stop
        scan = place.scan
        if scan.inside == "scalar" and scan.open.first in b"-0123456789" and is_chosen:
            return True
        container = scan.open if scan.inside == "between" else scan.open.parent
        if (
            scan.inside in ("between", "scalar")
            and container.first == BRACKET
            and place.is_bounded(container.path)
        ):
            return True
        return scan.inside in ("string", "scalar") and place.is_bounded(scan.path)

    def on_choice(self, step: Step, logits: Logits) -> Step:
        if step.refused is None or not self._changes_value(step.refused):
            return step
        rivals = (token for token in top(logits, 8).tolist() if logits[token] > logits[step.refused] - _LEAD)
        has_rival = any(map(self.transcript.matcher.allows, rivals))
        return step._replace(overruled=not has_rival and bool(log_softmax(logits)[step.refused] >= _SURE))

    def _changes_value(self, token: int) -> bool:
        """As against its layout."""
        text, matcher = self.transcript.text, self.transcript.matcher
        place, piece = self.transcript.json.at(text), matcher.table.pieces[token]
        scan = place and place.scan
        if scan and scan.inside != "between":
            return scan.inside != "key"
        if not scan or scan.open.parent is None:
            # At the start a model wants to chat, and at the end to go on with its sentence.
            if not text:
                return bool(scan) and piece.strip().isdigit()
            return (not scan and piece[:1].isalnum()) or not matcher.can_stop
        if token in matcher.table.eos_ids or not (first := piece.strip()[:1]):
            return False
        if scan.open.key is not None or text.rstrip()[-1:] in b"[,":  # A value must come.
            return first not in b"\"'"
        return scan.open.first == BRACKET and first in b",]"
