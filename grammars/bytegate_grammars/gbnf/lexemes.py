"""Choosing lexemes that keep a grammar's meaning.

GBNF is read one character at a time. The engine is a hundred times faster on whole words and strings, but its
lexer reads on while any lexeme can and never goes back: after the lexeme `[a-z]+`, `"s"` can never match. So
each regular stretch starts as one lexeme, and is cut wherever reading on could pass over another's end.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache, reduce
from itertools import groupby
from operator import or_

from bytegate_grammars.gbnf.rules import IRREGULAR, TOP, Lexeme, Named, Rule, Token, with_regular_rules_named
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset
from bytegate_grammars.regexes.tree import (
    EMPTY,
    Chars,
    Either,
    Node,
    Repeat,
    Sequence,
    either,
    items_of,
    repeat,
    sequence,
)

_STEPS = 50_000
_AFTER_A_TOKEN = object()


class _OutOfSteps(Exception):
    pass


def split_into_lexemes(rules: dict[str, Node]) -> dict[str, Node]:
    """The rules that the top one needs, with a `Lexeme`, a `Rule` or a `Token` at each leaf."""
    lexer = _Lexer(_STEPS + 3 * sum(body.size for body in rules.values()))
    rules = with_regular_rules_named(rules)
    cuts: dict[Node, int] = {}
    try:
        while True:
            split = _Split(rules, cuts)
            lexer.spend(4 * (len(split.lexemes) + len(split.rules)))
            more = dict(lexer.cuts_needed(_Order(split, lexer)))
            if not more:
                return split.rules
            cuts |= more
    except _OutOfSteps:
        return _Split(rules, None).rules


class _Split:
    """The rules with lexemes as long as `cuts` lets them be. None makes them all characters."""

    def __init__(self, rules: dict[str, Node], cuts: dict[Node, int] | None) -> None:
        self.cuts = cuts
        self.lexemes: list[Node] = []
        self.rules: dict[str, Node] = {}
        self.pending = [TOP]
        for name in self.pending:
            if name not in self.rules:
                self.rules[name] = self._split(rules[name])

    def _split(self, tree: Node) -> Node:
        cuts = self.cuts
        if isinstance(tree, Chars) or not (
            tree.features & IRREGULAR or cuts is None or tree in cuts or tree is EMPTY
        ):
            self.lexemes.append(tree)
            return Lexeme(tree, len(self.lexemes) - 1)
        match tree:
            case Named(_, name) | Rule(name):
                self.pending.append(name)
                return Rule(name)
            case Repeat(body, least, most):
                return repeat(self._split(body), least, most)
            case Sequence(items) if cuts and tree in cuts:
                return sequence(
                    *(self._split(sequence(*part)) for part in (items[: cuts[tree]], items[cuts[tree] :]))
                )
            case Sequence(items) | Either(items):
                join = sequence if isinstance(tree, Sequence) else either
                parts: list[Node] = []
                for apart, run in groupby(items, lambda item: bool(item.features & IRREGULAR)):
                    members = list(run)
                    parts += members if apart or cuts is None or tree in cuts else [join(*members)]
                return join(*map(self._split, parts))
        return tree


class _Order:
    """Which lexemes may come first, and which after each. It may list too many: it keeps no stack."""

    def __init__(self, split: _Split, lexer: "_Lexer") -> None:
        self.lexemes = split.lexemes
        self.lexer = lexer
        # A graph whose nodes are the lexemes' numbers, the ends of rules, and points between items.
        self.edges: defaultdict[object, list[object]] = defaultdict(list)
        for name, body in split.rules.items():
            self._link(body, (name, "start"), (name, "end"))
        self.reach = cache(self._reach)

    def _link(self, tree: Node, before: object, after: object) -> None:
        match tree:
            case Lexeme(body, number):
                self.edges[before] += [number, after] if self.lexer.may_be_empty(body) else [number]
                self.edges[number].append(after)
            case Token():
                self.edges[_AFTER_A_TOKEN].append(after)
            case Rule(name):
                self.edges[before].append((name, "start"))
                self.edges[name, "end"].append(after)
            case Either(items):
                for item in items:
                    self._link(item, before, after)
            case Sequence(items):
                for item in items:
                    self._link(item, before, before := object())
                self.edges[before].append(after)
            case Repeat(body, least, most):
                self._link(body, start := object(), end := object())
                self.edges[before] += [start] if least else [start, after]
                self.edges[end] += [after] if most == 1 else [after, start]

    def following(self, number: int) -> frozenset[int]:
        return self.reach(self.edges[number][0])

    def _reach(self, point: object) -> frozenset[int]:
        seen, pending = {point}, [point]
        for point in pending:
            fresh = [target for target in self.edges[point] if target not in seen]
            seen.update(fresh)
            pending += (target for target in fresh if not isinstance(target, int))
        self.lexer.spend(len(seen) // 8)
        return frozenset(point for point in seen if isinstance(point, int))


class _Lexer:
    """Runs two lexemes over the same text. It takes counts for loops, so it may see false clashes."""

    def __init__(self, steps: int) -> None:
        self.steps_left = steps
        self.may_be_empty = cache(self._may_be_empty)
        self.moves = cache(self._moves)
        self.leads = cache(self._leads)
        self.compare = cache(self._compare)

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise _OutOfSteps

    def cuts_needed(self, order: _Order) -> Iterator[tuple[Node, int]]:
        """Each lexeme that could read on past the end of one that began with it, and where to cut it."""
        lexemes = order.lexemes
        leads = [*map(self.leads, lexemes)]
        next_leads = cache(lambda number: _joined(leads[other] for other in order.following(number)))
        rows = [(row, row) for row in map(order.reach, [(TOP, "start"), _AFTER_A_TOKEN])]
        seen_rows = set(rows)
        seen_pairs: set[tuple[int, int]] = set()
        for left, right in rows:
            self.spend(1 + len(left) * len(right) // 16)
            pairs = {
                (one, other) for one in left for other in right if leads[one] & leads[other]
            } - seen_pairs
            seen_pairs |= pairs
            for one, other in sorted(pairs):
                if not (follows := next_leads(one)):
                    continue
                same_end, past_the_end = self.compare(lexemes[one], lexemes[other])
                if past_the_end & follows:
                    yield from self._cut(lexemes[one], lexemes[other], follows)
                if same_end and (row := (order.following(one), order.following(other))) not in seen_rows:
                    seen_rows.add(row)
                    rows.append(row)

    def _cut(self, short: Node, long: Node, follows: int) -> Iterator[tuple[Node, int]]:
        while isinstance(long, Named):
            yield long, 0
            long = long.body
        items = items_of(long)
        clash = bisect(range(1, len(items)), False, key=lambda end: self._passes(short, items[:end], follows))
        yield long, max(clash, 1)

    def _passes(self, short: Node, items: tuple[Node, ...], follows: int) -> bool:
        return bool(self.compare(short, sequence(*items))[1] & follows)

    def _compare(self, one: Node, other: Node) -> tuple[bool, int]:
        """Whether the two may end together, and the bytes with which `other` may go on where `one` ends."""
        same_end, past_the_end = False, 0
        seen, pending = set(), [(one, other)]
        for left, right in pending:
            self.spend(1 + len(self.moves(left)) * len(self.moves(right)) // 8)
            for left_chars, left_rest in self.moves(left):
                for right_chars, right_rest in self.moves(right):
                    if _overlap(left_chars, right_chars) and (pair := (left_rest, right_rest)) not in seen:
                        seen.add(pair)
                        pending.append(pair)
                        if self.may_be_empty(left_rest):
                            same_end |= self.may_be_empty(right_rest)
                            past_the_end |= self.leads(right_rest)
        return same_end, past_the_end

    def _moves(self, tree: Node) -> list[tuple[Charset, Node]]:
        """What `tree` may read first, each with what is then left of it."""
        moves: list[tuple[Charset, Node]] = []
        match tree:
            case Chars(charset):
                moves = [(charset, EMPTY)]
            case Named(body) | Repeat(body, _, 1):
                moves = self.moves(body)
            case Repeat(body):
                moves = [(first, sequence(rest, repeat(body, 0, None))) for first, rest in self.moves(body)]
            case Either(items):
                moves = [move for item in items for move in self.moves(item)]
            case Sequence(items):
                for index, item in enumerate(items):
                    self.spend(1 + len(self.moves(item)) * len(items) // 32)
                    moves += (
                        (first, sequence(rest, *items[index + 1 :])) for first, rest in self.moves(item)
                    )
                    if not self.may_be_empty(item):
                        break
        self.spend(1 + len(moves))
        return moves

    def _leads(self, tree: Node) -> int:
        return _joined(_lead_bytes(first) for first, _ in self.moves(tree))

    def _may_be_empty(self, tree: Node) -> bool:
        if isinstance(tree, Sequence):
            return all(map(self.may_be_empty, tree.items))
        return (isinstance(tree, Repeat) and not tree.least) or any(map(self.may_be_empty, tree.children))


def _joined(masks: Iterator[int]) -> int:
    return reduce(or_, masks, 0)


@lru_cache(maxsize=4096)
def _lead_bytes(charset: Charset) -> int:
    """One bit for each byte that a member may start with. To the lexer, `é` starts like `è`."""
    ends = ((chr(start).encode()[0], chr(stop - 1).encode()[0]) for start, stop in charsets.spans(charset))
    return _joined((2 << last) - (1 << first) for first, last in ends)


@lru_cache(maxsize=16_384)
def _overlap(one: Charset, other: Charset) -> bool:
    return any(charsets.holds(a, start) for a, b in [(one, other), (other, one)] for start in b[::2])
