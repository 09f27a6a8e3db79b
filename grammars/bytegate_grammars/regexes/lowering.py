"""Rewriting any tree as plain trees, which the engine compiles: exactly, or else as a superset.

    (?!-)[a-z-]+  ->  [a-z][a-z-]*        a*+b  ->  a*(?!a)b  ->  a*b        (a|b)\\1  ->  [ab][ab]

A look-ahead leaves a *demand* on the text that follows, which each character read meets, breaks or shortens.
Threading demands through a tree splits it only for as long as one is open. A look-behind is a look-ahead in
the mirrored tree.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce
from typing import NamedTuple

from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.tree import (
    AHEAD,
    ANYTHING,
    ATOMIC,
    BEHIND,
    CAPTURES,
    DEEPEST,
    EMPTY,
    END,
    NEVER,
    START,
    Atomic,
    Capture,
    Chars,
    Conditional,
    Either,
    Look,
    Node,
    Reference,
    Repeat,
    Sequence,
    Wrapper,
    either,
    repeat,
    sequence,
)

# By the demand left open, the text that leads to it. A demand is a tree that reads nothing; EMPTY is none.
Paths = dict[Node, Node]

# Past one of these a rewrite is given up. It can grow exponentially, and real patterns need far less.
_STEPS = 20_000
_DEMANDS_IN_A_LOOP = 48
_GROWTH = 4_000  # Nodes, beyond eight times the size of the tree.
_MOST_LEXER_STEPS = 5_000_000  # A row of about 3,000 optional parts, on which the engine runs out of fuel.


class TooComplex(Exception):
    """The plain form would be too large."""


def lower(tree: Node) -> tuple[Node, bool]:
    """A plain tree that matches at least the whole strings that `tree` does, and whether no others."""
    attempts = [_needs_no_captures, _sees_one_character, _nothing]  # Which look-arounds each keeps.
    for keeps in attempts:
        is_exact = keeps is attempts[0] and not tree.features & CAPTURES
        groups = [] if is_exact else [part for part in tree.walk() if isinstance(part, Capture)]
        with suppress(TooComplex, RecursionError):
            plain = without_lookaround(without_atomic(tree) if is_exact else _loosened(keeps, groups, tree))
            if plain.depth <= DEEPEST and plain.size <= 10_000 + 8 * tree.size and not is_too_dear(plain):
                return plain, is_exact
    return ANYTHING, False


def conjuncts(tree: Node) -> list[Node]:
    """Trees that a string must all match. Leading look-aheads are far smaller apart than combined."""
    items = list(tree.parts)
    if items[:2] == [ANYTHING, START]:
        del items[0]
    leading = next((index for index, item in enumerate(items) if not isinstance(item, Look)), len(items))
    looks = [item for item in items[:leading] if isinstance(item, Look) and _stands_alone(item)]
    if not looks:
        return [tree]
    rest = sequence(*(item for item in items[:leading] if item not in looks), *items[leading:])
    return [rest, *(sequence(look if look.negated else look.body, ANYTHING) for look in looks)]


def _stands_alone(look: Look) -> bool:
    return not (look.behind or look.features & CAPTURES or _sees_one_character(look))


def _needs_no_captures(look: Look) -> bool:
    return not look.features & (CAPTURES | ATOMIC)


def _sees_one_character(look: Look) -> bool:
    return isinstance(look.body, Chars) or (look.size <= 5 and look.body.parts[-1:] == (END,))


def _nothing(look: Look) -> bool:
    return False


def _loosened(keeps: Callable[[Look], bool], groups: list[Capture], tree: Node) -> Node:
    """A superset of `tree` with no groups or references, and only the look-arounds that it `keeps`."""
    loosen = partial(_loosened, keeps, groups)
    match tree:
        case Look():
            return tree if _needs_no_captures(tree) and keeps(tree) else EMPTY
        case Atomic(body) | Capture(body):
            return loosen(body)
        case Conditional(items):
            return either(*map(loosen, items))
        case Reference(group, ignore_case):
            bodies = [capture.body for capture in groups if capture.group == group]
            is_simple = all(not body.features & CAPTURES and body.size <= 200 for body in bodies)
            if bodies and is_simple and not ignore_case:
                return _loosened(_nothing, [], either(*bodies))
            return ANYTHING
    return tree.map(loosen) if tree.features else tree


def without_atomic(tree: Node) -> Node:
    if not tree.features & ATOMIC:
        return tree
    if isinstance(tree, Look) and tree.behind:
        raise TooComplex
    if isinstance(tree, Atomic):
        return _first_match(tree.body, EMPTY)
    return tree.map(without_atomic)


def _first_match(tree: Node, then: Node) -> Node:
    """The match of `tree` that backtracking finds first, if `then` has to follow: `a*` is `a*(?!a)`."""
    if then.size > 1_000:
        raise TooComplex
    match tree:
        case Sequence(items):
            plain = [without_atomic(item) for item in items]
            rests = (sequence(*plain[index + 1 :], then) for index in range(len(items)))
            return sequence(*map(_first_match, items, rests))
        case Either((first, *others)):
            fails = Look(sequence(without_atomic(first), then), negated=True)
            return either(_first_match(first, then), sequence(fails, _first_match(either(*others), then)))
        case Repeat(Chars() as body, least, most, True):
            again = NEVER if then is EMPTY else sequence(Look(then, negated=True), body)
            return sequence(repeat(body, least, least), repeat(again, 0, most and most - least))
        case Repeat(Chars() as body, least, most) if then is EMPTY:
            if most is None:
                return sequence(tree, Look(body, negated=True))
            short = sequence(repeat(body, least, most - 1), Look(body, negated=True))
            return either(repeat(body, most, most), short) if least < most else tree
        case Repeat(body, least, most, lazy):
            if body.may_be_empty or (most or least) > 8:
                raise TooComplex
            rest = tree.after_a_round()
            again = _first_match(body, sequence(without_atomic(rest), then))
            if least:
                return sequence(again, _first_match(rest, then))
            again = sequence(Look(then, negated=True), again) if lazy else again
            done = EMPTY if lazy else Look(sequence(without_atomic(sequence(body, rest)), then), negated=True)
            if most is None:
                return sequence(repeat(again, 0, None), done)
            return either(sequence(again, _first_match(rest, then)), done)
    return without_atomic(tree)


def without_lookaround(tree: Node) -> Node:
    """A plain tree that matches the same whole strings."""
    threader = Threader(tree.size)
    if tree.features & AHEAD:
        tree = threader.to_the_end(tree)
    if tree.features & BEHIND:
        tree = mirror(threader.to_the_end(mirror(tree)))
    return tree


class Threader:
    """`thread(tree, demand)` gives the paths through a tree that is entered with that demand open."""

    def __init__(self, size: int) -> None:
        self.steps_left = _STEPS + size // 4
        self.largest = _GROWTH + 8 * size
        self.thread: Callable[[Node, Node], Paths] = cache(self._thread)
        self.after: Callable[[Node, int], Node] = cache(self._after)

    def to_the_end(self, tree: Node) -> Node:
        paths = self.thread(tree, EMPTY)
        return self._checked(reduce(_merge, (paths[key] for key in paths if met_at_end(key)), NEVER))

    def _checked(self, tree: Node) -> Node:
        self.steps_left -= 1 + len(tree.children) // 32
        if self.steps_left < 0 or tree.size > self.largest or tree.depth > 300:
            raise TooComplex
        return tree

    def _add(self, paths: Paths, demand: Node, text: Node) -> None:
        if demand is not NEVER and text is not NEVER:
            paths[demand] = self._checked(_merge(paths[demand], text) if demand in paths else text)

    def _thread(self, tree: Node, demand: Node) -> Paths:
        if demand is EMPTY and not tree.features & AHEAD:
            return {EMPTY: tree}
        paths: Paths = {}
        match tree:
            case Chars(charset):
                asked = frozenset(part.charset for part in demand.walk() if isinstance(part, Chars))
                for part in charsets.partition(charset, asked):
                    self._add(paths, self.after(demand, part[0]), Chars(part))
            case Look(body, behind, negated):
                if body.features & (AHEAD if behind else BEHIND):
                    return self.thread(self._untangled(tree), demand)
                if behind:
                    return {demand: tree}
                self._add(paths, _both(demand, _look(body, negated)), EMPTY)
            case Either(options):
                reached: dict[Node, list[Node]] = {}
                for option in options:
                    for left, text in self.thread(option, demand).items():
                        reached.setdefault(left, []).append(text)
                for left, texts in reached.items():
                    self._add(paths, left, either(*texts))
            case Sequence(items):
                paths, done = {demand: EMPTY}, 0
                while done < len(items):
                    end = done + 1
                    if list(paths) == [EMPTY] and not items[done].features & AHEAD:
                        while end < len(items) and not items[end].features & AHEAD:  # All of that at once.
                            end += 1
                    paths, done = self._then(paths, sequence(*items[done:end])), end
            case Repeat(body, least, most):
                rounds = self.thread(body, demand)
                if rounds.keys() <= {demand}:
                    self._add(paths, demand, repeat(rounds.get(demand, NEVER), least, most))
                elif least == 0 and most is None:
                    return self._loop(body, demand)
                else:
                    paths = self._then(rounds, tree.after_a_round())
                    self._add(paths, demand, NEVER if least else EMPTY)
        return paths

    def _then(self, paths: Paths, tree: Node) -> Paths:
        longer: Paths = {}
        for demand, text in paths.items():
            for left, more in self.thread(tree, demand).items():
                self._add(longer, left, sequence(text, more))
        return longer

    def _loop(self, body: Node, first: Node) -> Paths:
        """Any number of rounds: the demands are the states of an automaton, taken out one by one."""
        demands = [first]
        for demand in demands:
            demands += [left for left in self.thread(body, demand) if left not in demands]
            if len(demands) > _DEMANDS_IN_A_LOOP:
                raise TooComplex
        moves = {demand: dict(self.thread(body, demand)) for demand in demands}
        exits: dict[Node, Paths] = {demand: {demand: EMPTY} for demand in demands}
        for demand in reversed(demands):
            onward = moves.pop(demand)
            stay = repeat(onward.pop(demand, NEVER), 0, None)
            for source, edges in moves.items():
                if (arrival := edges.pop(demand, NEVER)) is not NEVER:
                    for known, more in (edges, onward), (exits[source], exits[demand]):
                        for left, text in more.items():
                            self._add(known, left, sequence(arrival, stay, text))
        return {left: sequence(stay, text) for left, text in exits[first].items()}

    def _untangled(self, look: Look) -> Node:
        """The same test, with what looks the other way moved out of it: `(?!^a)` is `(?!^)|(?!a)`."""
        if not look.behind:
            return mirror(self._untangled(Look(mirror(look.body), True, look.negated)))
        paths = self.thread(look.body, EMPTY).items()
        if look.negated:
            return sequence(*(either(_look(left, True), Look(text, True, True)) for left, text in paths))
        return either(*(sequence(left, Look(text, True)) for left, text in paths))

    def _after(self, demand: Node, point: int) -> Node:
        """What `demand` asks of the text after the character `point`."""
        match self._checked(demand):
            case Look(body, _, negated):
                return _look(_any(self.after(_if_empty(body), point), self._rest(body, point)), negated)
            case Sequence(items):
                return _both(*(self.after(item, point) for item in items))
            case Either(items):
                return _any(*(self.after(item, point) for item in items))
        return NEVER

    def _rest(self, tree: Node, point: int) -> Node:
        """What is left of `tree` once it has read `point`."""
        self._checked(tree)
        match tree:
            case Chars(charset) if charsets.holds(charset, point):
                return EMPTY
            case Either(items):
                return _any(*(self._rest(item, point) for item in items))
            case Sequence(items):
                options, skipped = [], [EMPTY]
                for index, item in enumerate(items):
                    options.append(sequence(_both(*skipped), self._rest(item, point), *items[index + 1 :]))
                    skipped.append(self.after(_if_empty(item), point))
                    if skipped[-1] is NEVER:
                        break
                return _any(*options)
            case Repeat(body, least):
                if least and body.features:
                    return self._rest(sequence(body, tree.after_a_round()), point)
                return sequence(self._rest(body, point), tree.after_a_round())
        return NEVER


def _if_empty(tree: Node) -> Node:
    """The demand under which `tree` matches without reading anything."""
    match tree:
        case Look(body, _, negated):
            return _look(body, negated)
        case Either(items):
            return _any(*map(_if_empty, items))
        case Sequence(items) if not any(type(item) is Chars for item in items):
            return _both(*map(_if_empty, items))
        case Repeat(body, least):
            return _if_empty(body) if least else EMPTY
    return NEVER


def met_at_end(tree: Node) -> bool:
    """Whether `tree` matches where the text is over."""
    match tree:
        case Look(body, _, negated):
            return met_at_end(body) != negated
        case Either(items):
            return any(map(met_at_end, items))
        case Sequence(items):
            return all(map(met_at_end, items))
        case Repeat(body, least):
            return least == 0 or met_at_end(body)
    return False


def _look(body: Node, negated: bool) -> Node:
    if body is NEVER or _if_empty(body) is EMPTY:
        return EMPTY if (body is NEVER) == negated else NEVER
    if type(body) is Look:
        return _look(body.body, body.negated != negated)
    return Look(body, negated=negated)


def _both(*demands: Node) -> Node:
    # Equal demands must look equal, or a loop would never run out of new ones.
    return sequence(*sorted({item for demand in demands for item in demand.parts}, key=hash))


def _any(*trees: Node) -> Node:
    options = {option for tree in trees for option in tree.options}
    return EMPTY if EMPTY in options else either(*sorted(options, key=hash))


def _merge(one: Node, other: Node) -> Node:
    """Either of the two, with what they share at each end written once."""
    if one is NEVER:
        return other
    left, right = one.parts, other.parts
    shorter = min(len(left), len(right))
    head = next((index for index in range(shorter) if left[index] != right[index]), shorter)
    tail = next((index for index in range(shorter - head) if left[~index] != right[~index]), shorter - head)
    middles = [sequence(*items[head : len(items) - tail]) for items in (left, right)]
    middle = repeat(sequence(*middles), 0, 1) if EMPTY in middles else either(*middles)
    return sequence(*left[:head], middle, *left[len(left) - tail :])


def mirror(tree: Node) -> Node:
    """A tree that matches the same texts, written backwards."""
    match tree:
        case Sequence(items):
            return sequence(*map(mirror, reversed(items)))
        case Look(body, behind, negated):
            return Look(mirror(body), not behind, negated)
    return tree.map(mirror)


class _Effort(NamedTuple):
    may_be_empty: bool
    firsts: int  # How many of its characters may be the first of a match.
    lasts: int  # How many parts in a row at its end may be empty.
    steps: int

    def then(self, tail: "_Effort") -> "_Effort":
        return _Effort(
            self.may_be_empty and tail.may_be_empty,
            self.firsts + (tail.firsts if self.may_be_empty else 0),
            tail.lasts + (self.lasts if tail.may_be_empty else 0),
            self.steps + tail.steps + self.lasts * tail.firsts,
        )


def is_too_dear(tree: Node) -> bool:
    """Whether one byte could take the engine's lexer too long.

    Before a part that may be empty, it lists all that could come first in it and after it. So a row of such
    parts, as in `a?b?c?`, takes time and memory as the square of its length.
    """
    if tree.size**2 < _MOST_LEXER_STEPS and not tree.features:
        return False

    @cache
    def effort(tree: Node) -> _Effort:
        parts = [*map(effort, tree.children)]
        match tree:
            case Chars():
                return _Effort(False, 1, 0, 0)
            case Sequence():
                return reduce(_Effort.then, parts, _Effort(True, 0, 0, 0))
            case Repeat(_, 0):
                may_be_empty = True
            case Wrapper():
                return parts[0]
            case _:  # What only the engine reads is taken at its worst.
                may_be_empty = not isinstance(tree, Either) or any(part.may_be_empty for part in parts)
        unread = tree.unread_repeats
        firsts, steps = sum(part.firsts for part in parts), sum(part.steps for part in parts)
        return _Effort(may_be_empty, firsts or 1 + unread, may_be_empty + unread, steps + unread**2 // 2)

    return effort(tree).steps > _MOST_LEXER_STEPS
