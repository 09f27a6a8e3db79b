"""Rewriting look-arounds, anchors among them, as plain syntax: `(?!-)[a-z-]+` is `[a-z][a-z-]*`.

A look-ahead leaves a *demand* on the text that follows, which each character read meets, breaks or shortens.
Threading demands through a tree splits it only for as long as one is open. A look-behind is a look-ahead in
the mirrored tree.
"""

from collections.abc import Callable
from functools import cache, reduce

from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.tree import (
    AHEAD,
    BEHIND,
    EMPTY,
    NEVER,
    Chars,
    Either,
    Look,
    Node,
    Repeat,
    Sequence,
    either,
    items_of,
    one_fewer,
    options_of,
    rebuilt,
    repeat,
    sequence,
    walk,
)

# By the demand left open, the text that leads to it. A demand is a tree that reads nothing; EMPTY is none.
Paths = dict[Node, Node]

_STEPS = 20_000
_DEMANDS_IN_A_LOOP = 48
_GROWTH = 4_000


class TooComplex(Exception):
    """The plain form would be too large."""


def without_lookaround(tree: Node) -> Node:
    """A plain tree that matches the same whole strings."""
    threader = Threader(tree.size)
    if tree.features & AHEAD:
        tree = threader.to_the_end(tree)
    if tree.features & BEHIND:
        tree = mirror(threader.to_the_end(mirror(tree)))
    return tree


class Threader:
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
                asked = frozenset(part.charset for part in walk([demand]) if isinstance(part, Chars))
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
                    if list(paths) == [EMPTY]:  # Pass over a plain stretch at once.
                        while (
                            end < len(items) and not (items[end - 1].features | items[end].features) & AHEAD
                        ):
                            end += 1
                    paths, done = self._then(paths, sequence(*items[done:end])), end
            case Repeat(body, least, most):
                rounds = self.thread(body, demand)
                if rounds.keys() <= {demand}:
                    self._add(paths, demand, repeat(rounds.get(demand, NEVER), least, most))
                elif least == 0 and most is None:
                    return self._loop(body, demand)
                else:
                    paths = self._then(rounds, one_fewer(tree))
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
                    return self._rest(sequence(body, one_fewer(tree)), point)
                return sequence(self._rest(body, point), one_fewer(tree))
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
    return sequence(*sorted({item for demand in demands for item in items_of(demand)}, key=hash))


def _any(*trees: Node) -> Node:
    options = {option for tree in trees for option in options_of(tree)}
    return EMPTY if EMPTY in options else either(*sorted(options, key=hash))


def _merge(one: Node, other: Node) -> Node:
    """Either of the two, with what they share at each end written once."""
    if one is NEVER:
        return other
    left, right = items_of(one), items_of(other)
    shorter = min(len(left), len(right))
    head = next((index for index in range(shorter) if left[index] != right[index]), shorter)
    tail = next((index for index in range(shorter - head) if left[~index] != right[~index]), shorter - head)
    middles = [sequence(*items[head : len(items) - tail]) for items in (left, right)]
    middle = repeat(sequence(*middles), 0, 1) if EMPTY in middles else either(*middles)
    return sequence(*left[:head], middle, *left[len(left) - tail :])


def mirror(tree: Node) -> Node:
    match tree:
        case Sequence(items):
            return sequence(*map(mirror, reversed(items)))
        case Look(body, behind, negated):
            return Look(mirror(body), not behind, negated)
    return rebuilt(tree, mirror)
