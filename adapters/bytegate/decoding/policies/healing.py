"""Token healing, for a prompt that ends inside a token.

After `http` a model expects the token `://`, which a prompt that ends in `http:` rules out. So the
last token is chosen again, among those that start with it, and what that adds opens the output.
"""

import numpy as np

from bytegate.decoding.policies import Policy
from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.rewriting import spell_exactly
from bytegate.matching.sampling import log_softmax
from bytegate.vocab.table import TokenKind


class Healing(Policy):
    def on_start(self) -> Work[None]:
        transcript = self.transcript
        matcher, sampling, (*before, last) = transcript.matcher, transcript.sampling, transcript.ids
        table = matcher.table
        if not before or table.kinds[last] != TokenKind.TEXT:
            return
        ids, next_bytes = table.extensions(last)
        if len(ids) == 1:
            return
        logits, after_last = yield from transcript.logits.at([*before, last], [len(before), len(before) + 1])
        row, allowed = sampling.adjust(logits, ())[ids], matcher.mask()[: len(logits)]
        # A lone space may be likely only as the start of a number, which the constraint may not allow.
        row[0] += np.log(np.exp(log_softmax(after_last)[: len(allowed)][allowed]).sum() + 1e-30)
        while np.isfinite(row.max()) and ids[index := transcript.draw(row)] != last:
            token = int(ids[index])
            added = table.pieces[token][len(table.pieces[last]) :]
            if (tokens := spell_exactly(matcher, added)) is not None:
                take_healed(transcript, token, tokens, logits)
                return
            opens = any(map(matcher.allows, matcher.spell(added[:1])))
            row[index if opens else next_bytes == added[0]] = -np.inf


def take_healed(transcript: Transcript, token: int, added: list[int], logits: Logits | None) -> None:
    """Has the model read `token` as its prompt's last, and writes the tokens for what that `added`."""
    before, steps = transcript.ids[:-1], [Step(each, "sampled") for each in added]
    if transcript.top_logprobs is not None and logits is not None:
        first = transcript.with_odds(steps[0], logits, token)
        steps = [first, *(step._replace(logprob=0.0) for step in steps[1:])]
    for step in steps[: transcript.max_tokens]:
        transcript.take(step)
    if len(transcript) == len(steps):
        transcript.read_as([*before, token])
