"""Mending a raw prompt that ends inside a token.

After `http` a model expects the token `://`, which a prompt that ends in `http:` rules out. So the
last token is chosen again, among those that start with it, and what that adds opens the output.
"""

from functools import cache

import numpy as np

from bytegate.decoding.task import Oracle, Work
from bytegate.decoding.transcript import Step, Transcript
from bytegate.matching.respelling import spell_exactly
from bytegate.matching.sampling import Sampling
from bytegate.vocab.table import TokenKind


def heal(
    transcript: Transcript, oracle: Oracle, sampling: Sampling, random: np.random.Generator
) -> Work[None]:
    matcher, (*before, last) = transcript.matcher, transcript.ids
    pieces, kinds, spell = matcher.table.pieces, matcher.table.kinds, matcher.spell
    if not before or kinds[last] != TokenKind.TEXT:
        return
    tail, opens = pieces[last], cache(lambda byte: any(map(matcher.allows, spell(byte))))
    longer = [token for token, piece in enumerate(pieces) if piece.startswith(tail) and piece != tail]
    ids = [last, *(t for t in longer if kinds[t] == TokenKind.TEXT and opens(pieces[t][len(tail) :][:1]))]
    if len(ids) == 1:
        return
    row = sampling.adjust((yield from oracle.after(before)), ())[ids]
    while np.isfinite(row.max()):
        index = sampling.draw(row, random)
        added = pieces[ids[index]][len(tail) :]
        if (rest := spell_exactly(matcher, added)) is not None and transcript.has_room(len(rest)):
            for token in rest:
                transcript.take(Step(token, "sampled"))
            transcript.read_as([*before, ids[index]])
            return
        row[index] = -np.inf
