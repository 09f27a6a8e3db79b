"""The nodes that a grammar adds to a pattern's tree, and what can be told of its rules as a whole."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from math import inf

from bytegate_grammars.regexes import SHORT
from bytegate_grammars.regexes.tree import (
    AHEAD,
    EMPTY,
    NEVER,
    Branch,
    Either,
    Node,
    Repeat,
    Sequence,
    Wrapper,
    either,
    repeat,
    sequence,
)

Rules = dict[str, Node]  # The body of each, by its name.

# More bits of `features`. An irregular tree cannot be part of one lexeme.
NAMED, IRREGULAR, CALLS, PARAMETRIC, OPAQUE = 16, 32, 64, 128, 256
TOP = ""  # The rule that a grammar starts from. No user's rule has this name.

# A regular rule past either stays a rule: both the engine and this package expand terminals in place.
_DEEPEST_TERMINAL = 60
_LARGEST_TERMINAL = 200_000
_SHORT_IF_RECURSIVE = 64  # Characters, of which each byte of output may add as many again. JSON fits.


class Rule(Node):
    name: str
    argument: str = ""  # For a parametric rule, such as `::set_bit(3)`.

    @property
    def own_features(self) -> int:  # type: ignore[override]
        features = IRREGULAR | CALLS | AHEAD  # It may hold a look-ahead.
        return features | PARAMETRIC if self.argument else features


class Guarded(Wrapper):
    """An option of a parametric rule."""

    condition: str
    own_features = IRREGULAR | PARAMETRIC


class Token(Node):
    """A token that the grammar names, by its spelling or by its id, `offset` characters into its text."""

    name: str | int
    offset: int
    own_features = IRREGULAR


class Terminal(Wrapper):
    """Text that the grammar's author made one lexeme, `offset` characters into the grammar."""

    offset: int
    ignored: bool = False
    own_features = IRREGULAR


class Opaque(Branch):
    """Text that only the engine can read, written as `words` with `items` between them."""

    words: tuple[str, ...]
    outline: Node  # A plain tree that matches all of it, and perhaps more.
    unread_repeats: int = field(default=0, kw_only=True)
    own_features = OPAQUE

    @cached_property
    def may_be_empty(self) -> bool:
        return self.outline.may_be_empty


class Sealed(Opaque):
    """Opaque text of which the engine also decides the end. It is a rule with attributes such as `[lazy]`."""

    attributes: str = ""
    own_features = OPAQUE | IRREGULAR


class Named(Wrapper):
    """A rule that leads to no recursion and no token, so that it can be part of a lexeme."""

    name: str
    own_features = NAMED


class Lexeme(Wrapper):
    """One place where the engine's lexer reads `body` in one go."""

    number: int
    own_features = IRREGULAR


def calls(tree: Node) -> list[Rule]:
    if isinstance(tree, Rule):
        return [tree]
    return [call for child in tree.children if child.features & CALLS for call in calls(child)]


def terminals_of(rules: Rules) -> set[Terminal]:
    return {part for body in rules.values() for part in body.walk() if isinstance(part, Terminal)}


def with_regular_rules_named(rules: Rules) -> Rules:
    """The same rules, in which a reference to a regular one holds its body."""
    named: Rules = {}

    def resolved(tree: Node) -> Node:
        if isinstance(tree, Rule):
            return named.get(tree.name, tree)
        return tree.map(resolved) if tree.features & CALLS else tree

    looped = {name: _as_loop(Rule(name), body) for name, body in rules.items()}
    for name in _without_cycles(_callees(looped)):
        body = looped[name] = resolved(looped[name])
        fits = body.depth < _DEEPEST_TERMINAL and body.size < _LARGEST_TERMINAL
        if fits and not body.features & IRREGULAR:
            named[name] = Named(body, name) if body.size > 1 else body
    return {name: body if name in named else resolved(body) for name, body in looped.items()}


def _callees(rules: Rules) -> dict[str, list[str]]:
    return {name: [call.name for call in calls(body)] for name, body in rules.items()}


def _without_cycles(graph: dict[str, list[str]]) -> Iterator[str]:
    """The names that lead to no cycle, each after all that it leads to."""
    order = TopologicalSorter(graph)
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _as_loop(rule: Rule, body: Node) -> Node:
    """`ws ::= (" " ws)?` as `" "*`, which is regular, and which costs the engine no memory as it goes on."""
    if not body.features & CALLS:
        return body
    before, others = _ending_in(rule, body)
    return body if before is NEVER or others is NEVER else sequence(repeat(before, 0, None), others)


def _ending_in(rule: Rule, tree: Node) -> tuple[Node, Node]:
    """What comes before `rule` in the options that end in it, and the other options."""
    match tree:
        case Rule() if tree == rule:
            return EMPTY, NEVER
        case Either(items):
            befores, others = zip(*(_ending_in(rule, item) for item in items), strict=True)
            return either(*befores), either(*others)
        case Sequence((*head, last)) if (split := _ending_in(rule, last))[0] is not NEVER:
            return sequence(*head, split[0]), sequence(*head, split[1])
        case Repeat(body, 0, 1):
            before, other = _ending_in(rule, body)
            return before, repeat(other, 0, 1)
    return NEVER, tree


def forces_little(rules: Rules) -> bool:
    """Whether all forced text is short, provided that the lexer loses no text. False means no proof.

    Forced text is never longer than the shortest way to finish each rule that is open.
    """
    bodies = rules.values()
    if any(body.features & (OPAQUE | PARAMETRIC) for body in bodies) or sum(b.size for b in bodies) > SHORT:
        return False
    shortest = dict.fromkeys(rules, inf)

    def length(tree: Node, choose: Callable[..., float]) -> float:
        """With `min`, of the shortest text. With `max`, of the shortest ending from the worst place."""
        match tree:
            case Rule(name):
                return shortest[name]
            case Either(items):
                return choose([length(item, choose) for item in items])
            case Repeat(body, least):
                return length(body, choose) * max(least, 1) if least or choose is max else 0
        return sum([length(child, choose) for child in tree.children]) if tree.children else 1

    callees, callers = _callees(rules), {name: list[str]() for name in rules}
    for name in rules:
        for callee in callees[name]:
            callers[callee].append(name)
    callees_first = list(_without_cycles(callees))
    recursive = rules.keys() - {*callees_first, *_without_cycles(callers)}
    # Rules that lead to a cycle get three rounds. If a length is still unknown, the proof fails.
    for name in callees_first + 3 * list(reversed(rules)):
        if shortest[name] == inf:
            shortest[name] = length(rules[name], min)
    longest = {name: length(body, max) for name, body in rules.items()}
    return sum(longest.values()) <= SHORT and sum(longest[name] for name in recursive) <= _SHORT_IF_RECURSIVE
