"""Mending a raw prompt that ends inside a token.

After `http` a model expects the token `://`, which a prompt that ends in `http:` rules out. So the
last token is chosen again, among those that start with it, and what that adds opens the output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from bytegate.decoding.runtime import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.sampling import Sampling
from bytegate.vocab.table import TokenKind


@dataclass(frozen=True)
class Healing:
    matcher: Matcher
    tail: bytes
    ids: list[int]  # The prompt's own last token, then those that start with its bytes.

    @staticmethod
    def of(last: int, matcher: Matcher) -> "Healing | None":
        """None if no longer token could open a valid output."""
        pieces, kinds = matcher.table.pieces, matcher.table.kinds
        tail = pieces[last]
        if kinds[last] != TokenKind.TEXT:
            return None

        @cache
        def opens(byte: bytes) -> bool:
            return any(map(matcher.allows, matcher.grammar.tokenizer.tokenize_bytes(byte)))

        longer = [token for token, piece in enumerate(pieces) if piece.startswith(tail) and piece != tail]
        ids = [t for t in longer if kinds[t] == TokenKind.TEXT and opens(pieces[t][len(tail) :][:1])]
        return Healing(matcher, tail, [last, *ids]) if ids else None

    def choose(
        self,
        logits: Logits,
        sampling: Sampling,
        random: np.random.Generator,
        fits: Callable[[list[int]], bool],
    ) -> tuple[int, list[int]]:
        """The prompt's new last token, and the tokens that spell what it adds."""
        row = sampling.adjust(logits, ())[self.ids]
        while np.isfinite(row.max()):
            index = sampling.draw(row, random)
            added = self.matcher.table.pieces[self.ids[index]][len(self.tail) :]
            rest = self.matcher.grammar.tokenizer.tokenize_bytes(added)
            if b"".join(self.matcher.table.pieces[token] for token in rest) == added and fits(rest):
                return self.ids[index], rest
            row[index] = -np.inf
        return self.ids[0], []
