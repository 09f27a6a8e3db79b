"""Mending a prompt that ends inside a token.

After `http` a model expects the token `://`, which a prompt that ends in `http:` rules out. So the
last token is chosen again, among those that start with it, and what that adds opens the output.
"""

import numpy as np

from bytegate.decoding.task import Oracle, Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.respelling import spell_exactly
from bytegate.matching.sampling import Sampling, log_softmax
from bytegate.vocab.table import TokenKind


def heal(
    transcript: Transcript,
    oracle: Oracle,
    sampling: Sampling,
    random: np.random.Generator,
    top_logprobs: int | None,
) -> Work[None]:
    matcher, (*before, last) = transcript.matcher, transcript.ids
    table = matcher.table
    if not before or table.kinds[last] != TokenKind.TEXT:
        return
    ids, next_bytes = table.extensions(last)
    if len(ids) == 1:
        return
    logits, after_last = yield from oracle.at([*before, last], [len(before), len(before) + 1])
    row, allowed = sampling.adjust(logits, ())[ids], matcher.mask()[: len(logits)]
    # A lone space may be likely only as the start of a number, which the constraint may not allow.
    row[0] += np.log(np.exp(log_softmax(after_last)[: len(allowed)][allowed]).sum() + 1e-30)
    while np.isfinite(row.max()) and ids[index := sampling.draw(row, random)] != last:
        token = int(ids[index])
        added = table.pieces[token][len(table.pieces[last]) :]
        if (rest := spell_exactly(matcher, added)) is not None:
            for each in rest[: transcript.max_tokens]:
                transcript.take(Step(each, "sampled", logprob=None if top_logprobs is None else 0.0))
            if top_logprobs is not None:
                transcript.note_odds(0, logits, top_logprobs, token)
            if len(transcript) == len(rest):
                transcript.read_as([*before, token])
            return
        opens = any(map(matcher.allows, matcher.spell(added[:1])))
        row[index if opens else next_bytes == added[0]] = -np.inf
