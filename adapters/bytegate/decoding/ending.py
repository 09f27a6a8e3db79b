"""Finding a short way to finish an output, for `on_limit="close"`.

The engine cannot say how far the end is. So we walk towards it byte by byte, trying closers first and
stepping out of loops, then cut out what the walk did not need. After `{"a": [1` that gives `], "b": ""}`.
"""

import random
import string
from functools import lru_cache
from itertools import groupby

from bytegate.matching.matcher import Matcher
from bytegate.vocab.table import Table, TokenKind

_LIKELY = '}])0"1' + "'>;," + string.digits + ":=" + string.ascii_letters + string.punctuation + " \n"
_BYTE_ORDER = list(dict.fromkeys([*_LIKELY.encode(), *range(256)]))
_LAPS = 16  # A stretch that may repeat this often is taken for a loop.
_LONGEST_LAP = 64
_QUICK_PROBES, _THOROUGH_PROBES = 4_000, 400_000


def find_ending(
    matcher: Matcher, room: int, *, like: list[int] | None = None, thorough: bool = False
) -> list[int] | None:
    """At most `room` tokens after which `matcher` can stop, or None. `like` ended an earlier state."""
    if room < 0:
        return None
    search = _Search(matcher, _THOROUGH_PROBES if thorough else _QUICK_PROBES + 100 * len(like or ()))
    if matcher.can_stop:
        return []
    for start in range(len(like or ())):
        if like and len(like) - start <= room and search.ends(matcher, like[start:]):
            return like[start:]
    return search.within(room)


class _Search:
    def __init__(self, matcher: Matcher, probes: int) -> None:
        self.start = matcher
        self.probes = probes  # What is left of the questions that we may put to the engine.
        self.stop = min(matcher.table.eos_ids)
        named = [token for token in matcher.grammar.named_ids if token not in matcher.table.eos_ids]
        self.order = [*dict.fromkeys(named), *_single_bytes(matcher.table)]
        self.random = random.Random(0)

    def within(self, room: int) -> list[int] | None:
        best: list[int] = []
        best_length = None
        order, kept = self.order, []
        patience = self.probes // 8  # One walk into an endless branch must not use up the rest.
        while self.probes > 0:
            moves = self.walk(kept, order, until=self.probes - patience)
            patience += patience // 4 if moves is None else 0
            for shorten in (False, True) if moves is not None else ():
                moves = self.shorten(moves or []) if shorten else moves or []
                tokens = self.respell(moves)
                if len(tokens) <= room:
                    return tokens
                if best_length is None or len(tokens) <= best_length:
                    best, best_length = moves, len(tokens)
            # Try again from some point of the best ending so far, with a few other bytes in front.
            kept = best[: self.random.randrange(len(best) + 1)]
            common = self.order[: len(self.order) - 160]
            order = [
                *self.random.sample(common, min(len(common), self.random.choice((2, 8, 64)))),
                *self.order,
            ]
            self.probes -= 50
        return None

    def walk(self, kept: list[int], first_order: list[int], until: int) -> list[int] | None:
        """`kept`, and then moves up to a place where the output may stop."""
        matcher, moves = self.start.fork(), kept.copy()
        for token in kept:
            matcher.advance(token)
        order = first_order
        while not matcher.can_stop:
            forced = matcher.forced()
            if not forced:
                forced = self.next_move(matcher, moves, order)
                order = first_order if self.random.random() < 0.3 else self.order
            self.probes -= len(forced)
            if not forced or self.probes < until or matcher.count_allowed(forced) < len(forced):
                return None
            for token in forced:
                matcher.advance(token)
            moves += forced
        return moves

    def next_move(self, matcher: Matcher, moves: list[int], order: list[int]) -> list[int]:
        """The first allowed token that closes no loop. If all do, one of them must lead on."""
        recent = moves[-_LONGEST_LAP:][::-1]
        looping: list[int] = []
        for token in order:
            self.probes -= 1
            if not matcher.allows(token):
                continue
            laps = [[token]] + ([[token, *recent[: recent.index(token)][::-1]]] if token in recent else [])
            if not any(matcher.count_allowed(lap * _LAPS) == len(lap) * _LAPS for lap in laps):
                return [token]
            self.probes -= 4
            looping.append(token)
        return [self.random.choice(looping[: self.random.choice((1, 4, 256))])] if looping else []

    def shorten(self, moves: list[int]) -> list[int]:
        """`moves` without the stretches that can be skipped."""
        matcher, kept, at = self.start.fork(), [], 0
        while at < len(moves) and not matcher.can_stop:
            if not matcher.forced() and self.probes > 0:
                allowed = {token for token in set(moves[at:]) if matcher.allows(token)}
                later = (index for index in range(len(moves) - 1, at, -1) if moves[index] in allowed)
                at = next((index for index in later if self.ends(matcher, moves[index:])), at)
            matcher.advance(moves[at])
            kept.append(moves[at])
            at += 1
        return kept

    def respell(self, moves: list[int]) -> list[int]:
        """The same text in the tokenizer's own, longer tokens."""
        table, tokens = self.start.table, []
        for is_text, group in groupby(moves, lambda token: table.kinds[token] == TokenKind.TEXT):
            run = list(group)
            text = b"".join(table.pieces[token] for token in run)
            tokens += self.start.grammar.tokenizer.tokenize_bytes(text) if is_text else run
        return tokens if len(tokens) < len(moves) and self.ends(self.start, tokens) else moves

    def ends(self, matcher: Matcher, tokens: list[int]) -> bool:
        self.probes -= 1
        if matcher.count_allowed(tokens[:4]) < len(tokens[:4]):
            return False
        self.probes -= len(tokens) // 8
        return matcher.count_allowed([*tokens, self.stop]) > len(tokens)


@lru_cache(maxsize=4)
def _single_bytes(table: Table) -> list[int]:
    ids = {p[0]: i for i, p in enumerate(table.pieces) if len(p) == 1 and table.kinds[i] == TokenKind.TEXT}
    return [ids[byte] for byte in _BYTE_ORDER if byte in ids]
