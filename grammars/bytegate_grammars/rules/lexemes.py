"""Choosing lexemes that keep a grammar's meaning.

The engine is a hundred times faster on whole words and strings than on characters, but its lexer reads on
while any lexeme can and never goes back: after the lexeme `[a-z]+`, `"s"` can never match. So each regular
stretch starts as one lexeme, and is cut wherever reading on could pass over another's end: a *clash*.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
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
    chars,
    either,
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
    Rules,
    Sealed,
    Terminal,
    Token,
    terminals_of,
    with_regular_rules_named,
)

_STEPS = 50_000  # Of analysis, beyond those for the grammar's size. Then every character is a lexeme.
_STEPS_WITH_TERMINALS = 15 * _STEPS  # There, giving up loses texts, and not just speed.
_WIDE = 26  # First bytes of a loop that would be slow as characters. With fewer, few tokens are made of them.
_LONG = 8  # Rounds of a loop.
_AFTER_A_TOKEN = object()
_STOP = 0  # The number of the end of the text, and of any token. Both end any lexeme.

_Cuts = dict[Terminal | None, dict[Node, int]]  # In each terminal, and outside them: where to cut each tree.


class _GivenUp(Exception):
    """The steps ran out, or the lexemes would be too slow."""


class Endless(Exception):
    """The terminal that is its argument takes in all that may follow it, and cannot be cut."""


class _Piece(NamedTuple):
    """A lexeme, wherever it stands, and the terminal that it is all or part of."""

    tree: Node
    terminal: Terminal | None


class _Clash(NamedTuple):
    """`long` may read on with the bytes `past`, where `short` ends and one of `followers` should begin."""

    short: _Piece
    long: _Piece
    past: int
    followers: frozenset[int]  # The numbers of lexemes, or `_STOP`.
    follows: int  # The bytes that they may start with.
    places: tuple[int, ...]  # The numbers of `short`.


def split_into_lexemes(rules: Rules) -> Rules:
    """The rules that the top one needs, with a `Lexeme`, a `Rule` or a `Token` at each leaf."""
    cutter = _Cutter(rules, _STEPS)
    try:
        return cutter.run()
    except _GivenUp:
        return _Split(cutter.rules, None).rules


def split_terminals(rules: Rules) -> tuple[Rules, bool]:
    """The same for a grammar whose author has chosen terminals, and whether the lexer loses no text.

    Terminals are cut or joined where they clash. If that would cut a wide loop, harmless clashes are left.
    """
    sparing = _Sparing(rules)
    try:
        split = sparing.run()
        if sparing.is_ideal:
            return split, True
    except _GivenUp:
        split = _Split(sparing.rules, {}).rules
    with suppress(_GivenUp):
        return _Joining({name: _without_terminals(body) for name, body in rules.items()}, _STEPS).run(), True
    if sparing.endless:
        raise Endless(sparing.endless)
    return split, False


class _Cutter:
    """Splits the rules, finds the clashes and cuts there, until none is left."""

    def __init__(self, rules: Rules, steps: int) -> None:
        self.lexer = _Lexer(steps + 3 * sum(body.size for body in rules.values()))
        self.rules = with_regular_rules_named(rules)
        self.cuts: _Cuts = {}

    def run(self) -> Rules:
        while True:
            split = _Split(self.rules, self.cuts)
            self.lexer.spend(4 * (len(split.pieces) + len(split.rules)))
            self.order = _Order(split, self.lexer)
            if not self.settle([*self.order.clashes()]):
                return split.rules

    def settle(self, clashes: list[_Clash]) -> bool:
        """Cuts what reads on too far, and says whether anything changed."""
        for clash in clashes:
            cuts = self.cuts.setdefault(clash.long.terminal, {})
            cuts.update(self.lexer.cut(clash.short.tree, clash.long.tree, clash.follows))
        return bool(clashes)


class _Joining(_Cutter):
    """Keeps the language exactly, with no wide loop cut, or gives up."""

    def settle(self, clashes: list[_Clash]) -> bool:
        for clash in clashes:
            tree = clash.long.tree
            while isinstance(tree, Named):
                tree = tree.body
            if isinstance(tree, Opaque) or self.is_wide(tree):
                raise _GivenUp
        return super().settle(clashes)

    def is_wide(self, tree: Node) -> bool:
        is_long = isinstance(tree, Repeat) and (tree.most or _LONG + 1) > _LONG
        return is_long and self.lexer.leads(tree).bit_count() >= _WIDE


class _Sparing(_Joining):
    """Leaves a terminal whole, if cutting it would cut a wide loop and the clash is harmless."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules, _STEPS_WITH_TERMINALS)
        self.blamed: set[Terminal | None] = set()  # Their pieces would have a wide loop cut.
        self.kept: set[Terminal | None] = set()  # Their pieces would lose to what only the engine reads.
        self.endless: Terminal | None = None
        self.is_ideal = True  # No wide loop is cut, and no clash is left.
        self.has_wide = cache(lambda terminal: terminal and any(map(self.is_wide, terminal.walk())))
        self.terminals = terminals_of(rules)
        ignored = (each.body for each in self.terminals if each.ignored and not each.body.features)
        self.separators = self.lexer.taken(either(*ignored))
        self.hurry_at = self.lexer.steps_left * 3 // 4

    def settle(self, clashes: list[_Clash]) -> bool:
        """Each clash is left, or cut, or blamed on a terminal: then the cuts begin anew, sparing that one."""
        to_cut = []
        blamed: set[Terminal | None] = set()
        if self.lexer.steps_left < self.hurry_at:  # A large grammar has no rounds to try each terminal.
            blamed |= self.terminals - self.blamed
        self.is_ideal = not any(map(self.has_wide, self.cuts))
        self.endless = None
        if not self.cuts:  # Such as keywords beside a name. It saves rounds to blame them at once.
            self.blamed |= {clash.short.terminal for clash in clashes if self.has_wide(clash.long.terminal)}
        for clash in clashes:
            short, long = clash.short.terminal, clash.long.terminal
            if isinstance(clash.long.tree, Opaque) or long in self.kept:
                self.is_ideal &= isinstance(clash.long.tree, Sealed) and short not in self.kept
                if short in self.cuts:
                    self.kept.add(short)
                    blamed.add(short)
                elif self._is_endless(clash):
                    self.endless = short
            elif self._is_spared(long) and self._is_harmless(clash):
                self.is_ideal = False
            elif self._is_spared(long) and short in self.cuts and not self._is_spared(short):
                blamed.add(short)
            else:
                to_cut.append(clash)
        if blamed:
            self.blamed |= blamed
            self.cuts.clear()
        return bool(blamed) or _Cutter.settle(self, to_cut)

    def _is_spared(self, terminal: Terminal | None) -> bool:
        return terminal in self.blamed or self.has_wide(terminal)

    def _is_harmless(self, clash: _Clash) -> bool:
        """Whether it loses only texts that lark's default lexer would not read either."""
        short, long, past, order = clash.short.tree, clash.long.tree, clash.past, self.order
        is_ignored = clash.short.terminal and clash.short.terminal.ignored
        if is_ignored and clash.long.terminal not in self.cuts and self._is_one_run(clash, past):
            return True
        if any(leads & past for _, leads, _ in order.row(order.reach(clash.places, inside=True))):
            return False
        if self.separators and not past & self.separators:
            return True  # A blank sets the two apart.
        # Else `short` may give nothing back, as with lark's default lexer, nor end at an escaped quote.
        if clash.short == clash.long:
            short = long = _without_backslash(short)
        past = self.lexer.compare(short, long, True)[1] & clash.follows
        return not self._is_endless(clash) and (not past or self._is_one_run(clash, past))

    def _is_one_run(self, clash: _Clash, past: int) -> bool:
        """Whether the long lexeme's loop takes only ignored text, or what is more of the same terminal."""
        overrun = (piece for piece, leads, _ in self.order.row(clash.followers) if leads & past)
        others = {each.offset for _, each in (clash.short, *overrun) if each and not each.ignored}
        is_own = clash.long.terminal is not None and others <= {clash.long.terminal.offset}
        return is_own and not past & clash.follows & ~self.lexer.leads(_last_loop(clash.long.tree))

    def _is_endless(self, clash: _Clash) -> bool:
        taken = self.lexer.taken(_last_loop(clash.short.tree))
        return _STOP not in clash.followers and not clash.follows & ~taken


def _last_loop(tree: Node) -> Node:
    last = tree.parts[-1]
    return last if isinstance(last, Repeat) and last.most is None else EMPTY


def _without_terminals(tree: Node) -> Node:
    """Without the ends of terminals, unless a count would make the lexer keep track of too much."""
    if isinstance(tree, Terminal):
        return _without_terminals(tree.body)
    if not tree.features & IRREGULAR or (isinstance(tree, Repeat) and (tree.most or tree.least) > _LONG):
        return tree
    return tree.map(_without_terminals)


def _without_backslash(tree: Node) -> Node:
    if isinstance(tree, Chars):
        return chars(charsets.without(tree.charset, charsets.of("\\")))
    return tree.map(_without_backslash)


class _Split:
    """The rules with lexemes as long as `cuts` lets them be. None makes them all characters."""

    def __init__(self, rules: Rules, cuts: _Cuts | None) -> None:
        self.cuts = cuts
        self.pieces = [_Piece(EMPTY, None)]  # By the numbers of the lexemes, after `_STOP`.
        self.rules: Rules = {}
        self.pending = [TOP]
        for name in self.pending:
            if name not in self.rules:
                self.rules[name] = self._split(rules[name], None)

    def _split(self, tree: Node, terminal: Terminal | None) -> Node:
        cuts = self.cuts and self.cuts.get(terminal, {})
        is_cut = cuts is None or tree in cuts
        if isinstance(tree, Chars | Opaque) or not (tree.features & IRREGULAR or is_cut or tree is EMPTY):
            self.pieces.append(_Piece(tree, terminal))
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

    def __init__(self, split: _Split, lexer: "_Lexer") -> None:
        self.pieces = split.pieces
        self.lexer = lexer
        # A graph whose nodes are the lexemes' numbers, the ends of rules, and points between items.
        self.edges: defaultdict[object, list[object]] = defaultdict(list, {(TOP, "end"): [_STOP]})
        for name, body in split.rules.items():
            self._link(body, (name, "start"), (name, "end"))
        self.row = cache(self._row)
        self.following = cache(self._following)

    def clashes(self) -> Iterator[_Clash]:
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
                        yield _Clash(short, long, past, after, follows, shorts)
                    if same_end and (row := (after, self.following(longs)[0])) not in seen:
                        seen.add(row)
                        rows.append(row)

    def _link(self, tree: Node, before: object, after: object) -> None:
        match tree:
            case Lexeme(body, number):
                self.edges[before] += [number, after] if body.may_be_empty else [number]
                self.edges[number].append(after)
            case Token():
                self.edges[before].append(_STOP)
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
                    between = object()
                    self._link(item, before, between)
                    before = between
                self.edges[before].append(after)
            case Repeat(body, least, most):
                self._link(body, start := object(), end := object())
                self.edges[before] += [start] if least else [start, after]
                self.edges[end] += [after] if most == 1 else [after, start]

    def _row(self, numbers: frozenset[int]) -> list[tuple[_Piece, int, tuple[int, ...]]]:
        """Each piece among these lexemes, the bytes that it may start with, and its numbers."""
        places: dict[_Piece, list[int]] = {}
        for number in sorted(numbers):
            places.setdefault(self.pieces[number], []).append(number)
        return [(piece, self.lexer.leads(piece.tree), tuple(found)) for piece, found in places.items()]

    def _following(self, numbers: tuple[int, ...]) -> tuple[frozenset[int], int]:
        after = self.reach(numbers)
        return after, _union(leads for _, leads, _ in self.row(after))

    def reach(self, points: Iterable[object], inside: bool = False) -> frozenset[int]:
        """The lexemes that may come next: if `inside`, those of the same terminal."""
        seen: set[object] = set()
        pending, last_points = list(points), (int, _TerminalEnd) if inside else (int,)
        for point in pending:
            for target in self.edges[point]:
                if target not in seen:
                    seen.add(target)
                    if type(target) not in last_points:
                        pending.append(target)
        self.lexer.spend(len(seen) // 8)
        return frozenset(point for point in seen if isinstance(point, int))


class _Lexer:
    """Runs two lexemes over the same text. It takes counts for loops, so it may see false clashes."""

    def __init__(self, steps: int) -> None:
        self.steps_left = steps
        self.moves = cache(self._moves)
        self.leads = cache(self._leads)
        self.taken = cache(self._taken)
        self.compare = cache(self._compare)

    def spend(self, steps: int) -> None:
        check_deadline()
        self.steps_left -= steps
        if self.steps_left < 0:
            raise _GivenUp

    def cut(self, short: Node, long: Node, follows: int) -> Iterator[tuple[Node, int]]:
        """Where to cut `long`, so that it does not read on into `follows` at the end of `short`."""
        while isinstance(long, Named):
            yield long, 0
            long = long.body
        items = long.parts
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
                        if left_rest.may_be_empty:
                            same_end |= right_rest.may_be_empty
                            taken = self.taken(left_rest) if is_greedy else 0
                            past_the_end |= self.leads(right_rest) & ~taken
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
                    later = items[index + 1 :]
                    moves += ((first, sequence(rest, *later)) for first, rest in self.moves(item))
                    if not item.may_be_empty:
                        break
        self.spend(1 + len(moves))
        return moves

    def _taken(self, tree: Node) -> int:
        """The bytes that start only characters which `tree` matches on their own."""
        matched = charsets.union(first for first, rest in self.moves(tree) if rest.may_be_empty)
        return self.leads(tree) & ~_lead_bytes(charsets.inverse(matched))

    def _leads(self, tree: Node) -> int:
        """The bytes that `tree` may start with, as bits."""
        return _union(_lead_bytes(first) for first, _ in self.moves(tree))


def _union(masks: Iterator[int]) -> int:
    return reduce(or_, masks, 0)


@lru_cache(maxsize=4096)
def _lead_bytes(charset: Charset) -> int:
    """One bit for each byte that a member may start with. To the lexer, `é` starts like `è`."""
    ends = ((chr(start).encode()[0], chr(stop - 1).encode()[0]) for start, stop in charsets.spans(charset))
    return _union((2 << last) - (1 << first) for first, last in ends)


@lru_cache(maxsize=16_384)
def _overlap(one: Charset, other: Charset) -> bool:
    return any(charsets.holds(a, start) for a, b in [(one, other), (other, one)] for start in b[::2])
