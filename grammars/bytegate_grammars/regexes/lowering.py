"""Any tree as plain trees, which the engine compiles: exactly if that can be done, and else as a superset."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from bytegate_grammars.regexes.effort import is_too_dear
from bytegate_grammars.regexes.lookaround import TooComplex, without_lookaround
from bytegate_grammars.regexes.tree import (
    ANYTHING,
    ATOMIC,
    CAPTURES,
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
    either,
    items_of,
    one_fewer,
    rebuilt,
    repeat,
    sequence,
    walk,
)

# The engine's parser allows 250 levels, and counts a group and its operator apart.
DEEPEST = 120


def lower(tree: Node) -> tuple[Node, bool]:
    """A plain tree that matches at least the whole strings that `tree` does, and whether no others."""
    for attempt, keeps in enumerate([_needs_no_captures, _sees_one_character, _nothing]):
        with suppress(TooComplex, RecursionError):
            exact = attempt == 0 and not tree.features & CAPTURES
            groups = [part for part in walk([tree]) if isinstance(part, Capture)] if not exact else []
            plain = without_lookaround(without_atomic(tree) if exact else _loosened(keeps, groups, tree))
            if plain.depth <= DEEPEST and plain.size <= 10_000 + 8 * tree.size and not is_too_dear(plain):
                return plain, exact
    return ANYTHING, False


def conjuncts(tree: Node) -> list[Node]:
    """Trees that a string must all match. Leading look-aheads are far smaller apart than combined."""
    items = list(items_of(tree))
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
    return isinstance(look.body, Chars) or (look.size <= 5 and items_of(look.body)[-1:] == (END,))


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
            if (
                ignore_case
                or not bodies
                or any(body.features & CAPTURES or body.size > 200 for body in bodies)
            ):
                return ANYTHING
            return _loosened(_nothing, [], either(*bodies))
    return rebuilt(tree, loosen) if tree.features else tree


def without_atomic(tree: Node) -> Node:
    if not tree.features & ATOMIC:
        return tree
    if isinstance(tree, Look) and tree.behind:
        raise TooComplex
    if isinstance(tree, Atomic):
        return _first_match(tree.body, EMPTY)
    return rebuilt(tree, without_atomic)


def _first_match(tree: Node, then: Node) -> Node:
    """The match of `tree` that backtracking finds first, if `then` has to follow: `a*` is `a*(?!a)`."""
    if then.size > 1_000:
        raise TooComplex
    match tree:
        case Sequence(items):
            plain = [without_atomic(item) for item in items]
            return sequence(
                *(_first_match(item, sequence(*plain[i + 1 :], then)) for i, item in enumerate(items))
            )
        case Either((first, *others)):
            fails = Look(sequence(without_atomic(first), then), negated=True)
            return either(_first_match(first, then), sequence(fails, _first_match(either(*others), then)))
        case Repeat(Chars() as body, least, most, True):
            again = NEVER if then is EMPTY else sequence(Look(then, negated=True), body)
            return sequence(repeat(body, least, least), repeat(again, 0, most and most - least))
        case Repeat(body, least, most, lazy):
            if _may_be_empty(body) or (
                (most or least) > 8 and not (isinstance(body, Chars) and then is EMPTY)
            ):
                raise TooComplex
            rest = one_fewer(tree)
            if isinstance(body, Chars) and then is EMPTY and most is not None:
                short = sequence(repeat(body, least, most - 1), Look(body, negated=True))
                return either(repeat(body, most, most), short) if least < most else tree
            if isinstance(body, Chars) and then is EMPTY:
                return sequence(tree, Look(body, negated=True))
            again = _first_match(body, sequence(without_atomic(rest), then))
            if least:
                return sequence(again, _first_match(rest, then))
            again = sequence(Look(then, negated=True), again) if lazy else again
            done = EMPTY if lazy else Look(sequence(without_atomic(sequence(body, rest)), then), negated=True)
            if most is None:
                return sequence(repeat(again, 0, None), done)
            return either(sequence(again, _first_match(rest, then)), done)
    return without_atomic(tree)


def _may_be_empty(tree: Node) -> bool:
    match tree:
        case Sequence(items):
            return all(map(_may_be_empty, items))
        case Repeat(_, 0) | Look():
            return True
    return any(map(_may_be_empty, tree.children))
