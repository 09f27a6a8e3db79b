"""Choosing lexemes that keep a grammar's meaning.

The engine is a hundred times faster on whole words and strings than on characters, but its lexer reads on
while any lexeme can and never goes back: after the lexeme `[a-z]+`, `"s"` can never match. So each regular
stretch starts as one lexeme, and is cut wherever reading on could pass over another's end.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

from bytegate_grammars.guards import check_deadline
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset
from bytegate_grammars.regexes.tree import (
    EMPTY,
    Chars,
    Either,
    Node,
    Repeat,
    Sequence,
    Wrapper,
    either,
    items_of,
    repeat,
    sequence,
)
from bytegate_grammars.rules.tree import (
    IRREGULAR,
    TOP,
    Guarded,
    Lexeme,
    Named,
    Opaque,
    Rule,
    Sealed,
    Terminal,
    Token,
    with_regular_rules_named,
)

_STEPS = 50_000
_AFTER_A_TOKEN = object()
STOP = 0  # The number of the end of the text, and of any token. Both end any lexeme.

Cuts = dict[Terminal | None, dict[Node, int]]  # In each terminal, and outside them: where to cut each tree.


class GivenUp(Exception):
    """The steps ran out, or the lexemes would be too slow."""


class Piece(NamedTuple):
    """A lexeme, wherever it stands, and the terminal that it is all or part of."""

    tree: Node
    terminal: Terminal | None


class Clash(NamedTuple):
    """`long` may read on with the bytes `past`, where `short` ends and one of `followers` should begin."""

    short: Piece
    long: Piece
    past: int
    followers: frozenset[int]  # The numbers of lexemes, or `STOP`.
    follows: int  # The bytes that they may start with.
    places: tuple[int, ...]  # The numbers of `short`.


def split_into_lexemes(rules: dict[str, Node]) -> dict[str, Node]:
    """The rules that the top one needs, with a `Lexeme`, a `Rule` or a `Token` at each leaf."""
    cutter = Cutter(rules)
    try:
        return cutter.run()
    except GivenUp:
        return Split(cutter.rules, None).rules


class Cutter:
    def __init__(self, rules: dict[str, Node], effort: int = 1) -> None:
        self.lexer = _Lexer(effort * _STEPS + 3 * sum(body.size for body in rules.values()))
        self.rules = with_regular_rules_named(rules)
        self.cuts: Cuts = {}

    def run(self) -> dict[str, Node]:
        while True:
            split = Split(self.rules, self.cuts)
            self.lexer.spend(4 * (len(split.pieces) + len(split.rules)))
            self.order = _Order(split, self.lexer)
            if not self.settle([*self.order.clashes()]):
                return split.rules

    def settle(self, clashes: list[Clash]) -> bool:
        """Cuts what reads on too far, and says whether anything changed."""
        for clash in clashes:
            cuts = self.cuts.setdefault(clash.long.terminal, {})
            cuts.update(self.lexer.cut(clash.short.tree, clash.long.tree, clash.follows))
        return bool(clashes)


class Split:
    """The rules with lexemes as long as `cuts` lets them be. None makes them all characters."""

    def __init__(self, rules: dict[str, Node], cuts: Cuts | None) -> None:
        self.cuts = cuts
        self.pieces = [Piece(EMPTY, None)]  # By the numbers of the lexemes, after `STOP`.
        self.rules: dict[str, Node] = {}
        self.pending = [TOP]
        for name in self.pending:
            if name not in self.rules:
                self.rules[name] = self._split(rules[name], None)

    def _split(self, tree: Node, terminal: Terminal | None) -> Node:
        cuts = self.cuts and self.cuts.get(terminal, {})
        is_cut = cuts is None or tree in cuts
        if isinstance(tree, Chars | Opaque) or not (tree.features & IRREGULAR or is_cut or tree is EMPTY):
            self.pieces.append(Piece(tree, terminal))
            return Lexeme(tree, len(self.pieces) - 1)
        match tree:
            case Named(_, name) | Rule(name):
                self.pending.append(name)
                return tree if isinstance(tree, Rule) else Rule(name)
            case Wrapper(body):
                return replace(tree, body=self._split(body, tree if isinstance(tree, Terminal) else terminal))
            case Sequence(items) if cuts and is_cut:
                halves = items[: cuts[tree]], items[cuts[tree] :]
                return sequence(*(self._split(sequence(*half), terminal) for half in halves))
            case Sequence(items) | Either(items):
                join = sequence if isinstance(tree, Sequence) else either
                parts: list[Node] = []
                for apart, run in groupby(items, lambda item: item.features & IRREGULAR):
                    members = list(run)
                    parts += members if apart or is_cut else [join(*members)]
                return join(*(self._split(part, terminal) for part in parts))
        return tree


class _TerminalEnd: ...


class _Order:
    """Which lexemes may come first, and which after each. It may list too many: it keeps no stack."""

    def __init__(self, split: Split, lexer: "_Lexer") -> None:
        self.pieces = split.pieces
        self.lexer = lexer
        # A graph whose nodes are the lexemes' numbers, the ends of rules, and points between items.
        self.edges: defaultdict[object, list[object]] = defaultdict(list, {(TOP, "end"): [STOP]})
        for name, body in split.rules.items():
            self._link(body, (name, "start"), (name, "end"))
        self.row = cache(self._row)
        self.following = cache(self._following)

    def clashes(self) -> Iterator[Clash]:
        """Runs pairs of lexemes that may begin at the same place, and goes on where both may end."""
        lexer = self.lexer
        firsts = [self.reach([point]) for point in [(TOP, "start"), _AFTER_A_TOKEN]]
        rows = [(row, row) for row in firsts]
        seen: set[object] = set(rows)
        for left, right in rows:
            ones, others = self.row(left), self.row(right)
            lexer.spend(1 + len(ones) * len(others) // 16)
            for short, short_leads, shorts in ones:
                for long, long_leads, longs in others:
                    if not short_leads & long_leads or (pair := (shorts, longs)) in seen:
                        continue
                    seen.add(pair)
                    after, follows = self.following(shorts)
                    is_sealed = isinstance(long.tree, Sealed)  # Its own lexemes are not known.
                    if not (follows or is_sealed):
                        continue
                    same_end, past = lexer.compare(short.tree, long.tree)
                    if (past & follows or is_sealed) and not isinstance(short.tree, Sealed):
                        yield Clash(short, long, past, after, follows, shorts)
                    if same_end and (row := (after, self.following(longs)[0])) not in seen:
                        seen.add(row)
                        rows.append(row)

    def _link(self, tree: Node, before: object, after: object) -> None:
        match tree:
            case Lexeme(body, number):
                self.edges[before] += [number, after] if self.lexer.may_be_empty(body) else [number]
                self.edges[number].append(after)
            case Token():
                self.edges[before].append(STOP)
                self.edges[_AFTER_A_TOKEN].append(after)
            case Rule(name):
                self.edges[before].append((name, "start"))
                self.edges[name, "end"].append(after)
            case Terminal(body):
                self._link(body, before, last := _TerminalEnd())
                self.edges[last].append(after)
            case Either() | Guarded():
                for item in tree.children:
                    self._link(item, before, after)
            case Sequence(items):
                for item in items:
                    self._link(item, before, before := object())
                self.edges[before].append(after)
            case Repeat(body, least, most):
                self._link(body, start := object(), end := object())
                self.edges[before] += [start] if least else [start, after]
                self.edges[end] += [after] if most == 1 else [after, start]

    def _row(self, numbers: frozenset[int]) -> list[tuple[Piece, int, tuple[int, ...]]]:
        """Each piece among these lexemes, the bytes that it may start with, and its numbers."""
        places: dict[Piece, list[int]] = {}
        for number in sorted(numbers):
            places.setdefault(self.pieces[number], []).append(number)
        return [(piece, self.lexer.leads(piece.tree), tuple(found)) for piece, found in places.items()]

    def _following(self, numbers: tuple[int, ...]) -> tuple[frozenset[int], int]:
        after = self.reach(numbers)
        return after, _joined(leads for _, leads, _ in self.row(after))

    def reach(self, points: Iterable[object], inside: bool = False) -> frozenset[int]:
        """The lexemes that may come next: if `inside`, those of the same terminal."""
        seen: set[object] = set()
        pending = list(points)
        for point in pending:
            fresh = [target for target in self.edges[point] if target not in seen]
            seen.update(fresh)
            pending += (
                to for to in fresh if type(to) is not int and not (inside and type(to) is _TerminalEnd)
            )
        self.lexer.spend(len(seen) // 8)
        return frozenset(point for point in seen if isinstance(point, int))


class _Lexer:
    """Runs two lexemes over the same text. It takes counts for loops, so it may see false clashes."""

    def __init__(self, steps: int) -> None:
        self.steps_left = steps
        self.may_be_empty = cache(self._may_be_empty)
        self.moves = cache(self._moves)
        self.leads = cache(self._leads)
        self.taken = cache(self._taken)
        self.compare = cache(self._compare)

    def spend(self, steps: int) -> None:
        check_deadline()
        self.steps_left -= steps
        if self.steps_left < 0:
            raise GivenUp

    def cut(self, short: Node, long: Node, follows: int) -> Iterator[tuple[Node, int]]:
        """Where to cut `long`, so that it does not read on into `follows` at the end of `short`."""
        while isinstance(long, Named):
            yield long, 0
            long = long.body
        items = items_of(long)
        clash = bisect(range(1, len(items)), False, key=lambda end: self._passes(short, items[:end], follows))
        yield long, max(clash, 1)

    def _passes(self, short: Node, items: tuple[Node, ...], follows: int) -> bool:
        return bool(self.compare(short, sequence(*items))[1] & follows)

    def _compare(self, one: Node, other: Node, is_greedy: bool = False) -> tuple[bool, int]:
        """Whether the two may end together, and the bytes with which `other` may go on where `one` ends.

        If `one` is greedy, it does not end before a character that would make it a longer match.
        """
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
                            past_the_end |= self.leads(right_rest) & ~(is_greedy and self.taken(left_rest))
        return same_end, past_the_end

    def _moves(self, tree: Node) -> list[tuple[Charset, Node]]:
        """What `tree` may read first, each with what is then left of it."""
        moves: list[tuple[Charset, Node]] = []
        match tree:
            case Chars(charset):
                moves = [(charset, EMPTY)]
            case Named(body) | Repeat(body, _, 1) | Opaque(outline=body):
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

    def _taken(self, tree: Node) -> int:
        """The bytes that start only characters which `tree` matches on their own."""
        matched = charsets.union(first for first, rest in self.moves(tree) if self.may_be_empty(rest))
        return self.leads(tree) & ~_lead_bytes(charsets.inverse(matched))

    def _leads(self, tree: Node) -> int:
        return _joined(_lead_bytes(first) for first, _ in self.moves(tree))

    def _may_be_empty(self, tree: Node) -> bool:
        if isinstance(tree, Opaque):
            return self.may_be_empty(tree.outline)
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
