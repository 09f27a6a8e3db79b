"""Finding a short way to finish an output, for `on_limit="close"`.

The engine cannot say how far the end is. So we walk towards it byte by byte, trying closers first and
stepping out of loops, then cut out what the walk did not need. After `{"a": [1` that gives `], "b": ""}`.
"""

import random
import string
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, islice
from time import thread_time

from bytegate.matching.matcher import Matcher
from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars import limits

_PLAIN = (string.digits + ":=" + string.ascii_letters + string.punctuation + " \n").encode()
_CLOSERS = b"}])"
_IN_STRUCTURE = _CLOSERS + b"0\"'>;," + _PLAIN
_IN_TEXT = b"\"0'@" + _PLAIN  # Where even "#" is allowed, a bracket would close nothing.

_LONGEST_LAP = 64
_LAPS, _CLOSER_LAPS = 16, 256  # A stretch that may repeat this often is taken for a loop.

# In questions put to the engine, of a microsecond or two each.
_QUICK_EFFORT = 2_000
_THOROUGH_EFFORT = 400_000
_EFFORT_TO_SHORTEN = 30_000


def find_ending(matcher: Matcher, room: int, like: list[int] | None = None) -> list[int] | None:
    """At most `room` tokens after which `matcher` can stop, or None.

    `like` ended an earlier state of the same output. With it the search is quick, and without it thorough.
    """
    if room < 0:
        return None
    if matcher.can_stop:
        return []
    search = _Search(matcher, like)
    if like and len(like) <= room and search.ends(matcher, like):
        return like
    return search.within(room)


class _Search:
    def __init__(self, matcher: Matcher, like: list[int] | None) -> None:
        self.start, self.table = matcher, matcher.table
        self.bytes = _byte_tokens(self.table)
        self.stop = min(self.table.eos_ids)
        self.named = [token for token in matcher.grammar.named_ids if token not in self.table.eos_ids]
        self.like = self.spell_out(like or [])
        self.effort = _THOROUGH_EFFORT if like is None else _QUICK_EFFORT + 10 * len(self.like)
        self.deadline = thread_time() + limits.ENDING_SECONDS
        self.random = random.Random(len(matcher.tokens))
        self.daring = 0.0  # How often a walk tries its moves in a random order.

    def within(self, room: int) -> list[int] | None:
        best: list[int] = []
        best_length, start, allowance = None, 0, self.effort
        until = allowance // 2  # One walk into an endless branch must not use up all.
        while self.effort > 0:
            moves = self.walk(best[:start], best[start : start + 1], until)
            if moves is not None:
                if best_length is None:
                    self.effort = min(self.effort, _EFFORT_TO_SHORTEN + 8 * (allowance - self.effort))
                tokens = self.retokenize(moves)
                if len(tokens) > room:
                    moves = self.shorten(moves)
                    tokens = self.retokenize(moves)
                if len(tokens) <= room:
                    return tokens
                if best_length is None or len(tokens) <= best_length:
                    best, best_length = moves, len(tokens)
            # Leave the best ending so far at some point, most often an early one.
            start = int(len(best) * self.random.random() ** 3)
            self.daring = self.random.choice((0.0, 0.0, 0.1, 0.5))
            self.effort -= 50 + start
            until = self.effort - max(500, allowance // self.random.choice((4, 16, 64)))
        return None

    def walk(self, moves: list[int], avoid: list[int], until: int) -> list[int] | None:
        """`moves`, and then more up to a place where the output may stop. Its first choice is not `avoid`."""
        matcher = self.start.fork()
        for token in moves:
            matcher.advance(token)
        while not matcher.can_stop:
            step = self.spell_out(matcher.forced())
            if not step:
                if not avoid and (rest := self.rejoin(matcher)):
                    return moves + rest
                step = self.next_step(matcher, moves, self.order(matcher, avoid))
                avoid = []
            self.effort -= 5 + len(step)
            if thread_time() > self.deadline:  # Deferred checks can make each question dear.
                self.effort = 0
                return None
            if not step or self.effort < until or matcher.count_allowed(step) < len(step):
                return None
            for token in step:
                matcher.advance(token)
            moves += step
        return moves

    def order(self, matcher: Matcher, avoid: list[int]) -> list[int]:
        likely = _IN_TEXT if matcher.allows(self.bytes.get(ord("#"), -1)) else _IN_STRUCTURE
        order = list(dict.fromkeys([*self.named, *(self.bytes[b] for b in likely if b in self.bytes)]))
        if avoid or self.random.random() < self.daring:
            order = [*self.named, *self.bytes.values()] if self.random.random() < 0.2 else order
            order = [token for token in self.random.sample(order, len(order)) if token not in avoid] + avoid
            self.effort -= 30
        return order

    def rejoin(self, matcher: Matcher) -> list[int] | None:
        """The shortest tail of the earlier ending that works from here, if one from near its start does."""
        allowed = set(self.allowed(matcher, list(set(self.like[:64]))))
        starts = [index for index, token in enumerate(self.like[:64]) if token in allowed]
        return next((self.like[i:] for i in reversed(starts) if self.ends(matcher, self.like[i:])), None)

    def next_step(self, matcher: Matcher, moves: list[int], order: list[int]) -> list[int]:
        """The first allowed move that closes no loop. If all do, one of them must lead on."""
        recent = moves[-_LONGEST_LAP:][::-1]
        looping: list[int] = []
        for token in self.allowed(matcher, order):
            laps = [[token]] + ([[token, *recent[: recent.index(token)][::-1]]] if token in recent else [])
            times = _CLOSER_LAPS if self.table.pieces[token] in _CLOSERS else _LAPS
            if not any(matcher.count_allowed(lap * times) == len(lap) * times for lap in laps):
                return [token]
            self.effort -= 8
            looping.append(token)
            if len(looping) == 8 and (step := self.witness(matcher, looping[0])):
                return step
        if 0 < len(looping) < 8 and (step := self.witness(matcher, looping[0])):
            return step
        looping = looping or list(islice(self.allowed(matcher, list(self.bytes.values())), 8))
        return [self.random.choice(looping[: self.random.choice((1, 4, 99))])] if looping else []

    def witness(self, matcher: Matcher, looping: int) -> list[int] | None:
        """A text of the grammar's own that ends the loop, or after which a quote or the end is allowed."""
        from bytegate_grammars.regexes import sample_texts  # Slow to import, and seldom needed.

        closers = [self.stop, *(self.bytes[byte] for byte in b'"\n' if byte in self.bytes)]
        closers = [closer for closer in closers if not matcher.allows(closer)]
        for text in sample_texts(matcher.grammar.text):
            whole = [self.bytes.get(byte, -1) for byte in text.encode()]
            self.effort -= 2
            for step in (whole[skipped:] for skipped in range(min(len(whole), 3))):
                beyond = matcher.count_allowed([*step, looping]) - len(step)
                if beyond == 0 or (
                    beyond > 0 and any(matcher.count_allowed([*step, c]) > len(step) for c in closers)
                ):
                    return step
        return None

    def allowed(self, matcher: Matcher, tokens: list[int]) -> Iterator[int]:
        for token in tokens:
            self.effort -= 1
            if matcher.allows(token):
                yield token

    def shorten(self, moves: list[int]) -> list[int]:
        """`moves` without the stretches that can be skipped."""
        matcher, kept, at = self.start.fork(), [], 0
        while at < len(moves) and not matcher.can_stop:
            if self.effort > 0 and not matcher.forced():
                allowed = set(self.allowed(matcher, list(set(moves[at:]))))
                later = (index for index in range(len(moves) - 1, at, -1) if moves[index] in allowed)
                at = next((index for index in later if self.ends(matcher, moves[index:])), at)
            matcher.advance(moves[at])
            kept.append(moves[at])
            at += 1
        return kept

    def spell_out(self, tokens: list[int]) -> list[int]:
        """The same text, a byte to a token."""
        moves = []
        for token in tokens:
            piece = self.table.pieces[token]
            splits = self.table.kinds[token] == TokenKind.TEXT and all(byte in self.bytes for byte in piece)
            moves += [self.bytes[byte] for byte in piece] if splits else [token]
        return moves

    def retokenize(self, moves: list[int]) -> list[int]:
        """The same text in the tokenizer's own, longer tokens."""
        tokens = []
        for is_text, group in groupby(moves, lambda token: self.table.kinds[token] == TokenKind.TEXT):
            run = list(group)
            text = b"".join(self.table.pieces[token] for token in run)
            tokens += self.start.grammar.tokenizer.tokenize_bytes(text) if is_text else run
        return tokens if len(tokens) < len(moves) and self.ends(self.start, tokens) else moves

    def ends(self, matcher: Matcher, tokens: list[int]) -> bool:
        self.effort -= 2 + len(tokens) // 16
        return matcher.completes(tokens)


@lru_cache(maxsize=4)
def _byte_tokens(table: Table) -> dict[int, int]:
    """The token of each single byte, printable ones first."""
    ids = {p[0]: i for i, p in enumerate(table.pieces) if len(p) == 1 and table.kinds[i] == TokenKind.TEXT}
    return dict(sorted(ids.items(), key=lambda item: (item[0] < 0x20, item[0])))
