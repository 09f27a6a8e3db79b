"""The nodes that a grammar adds to a pattern's tree, and finding the rules that are regular."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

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
    rebuilt,
    repeat,
    sequence,
)
from bytegate_grammars.rules import Marker

NAMED, IRREGULAR, CALLS, PARAMETRIC, OPAQUE = 16, 32, 64, 128, 256  # More features of a tree.
TOP = ""  # The rule that a grammar starts from. No user's rule has this name.

# A regular rule past either stays a rule: both the engine and this package expand terminals in place.
_DEEPEST_TERMINAL = 60
_LARGEST_TERMINAL = 200_000


@dataclass(eq=False)
class Rule(Node):
    name: str
    argument: str = ""  # For a parametric rule, such as `::set_bit(3)`.

    @property
    def own_features(self) -> int:  # type: ignore[override]
        return IRREGULAR | CALLS | AHEAD | PARAMETRIC * bool(self.argument)  # It may hold a look-ahead.


@dataclass(eq=False)
class Guarded(Wrapper):
    """An option of a parametric rule."""

    condition: str
    own_features = IRREGULAR | PARAMETRIC


@dataclass(eq=False)
class Token(Node):
    marker: Marker
    own_features = IRREGULAR


@dataclass(eq=False)
class Terminal(Wrapper):
    """Text that the grammar's author made one lexeme, `offset` characters into the grammar."""

    offset: int
    ignored: bool = False
    own_features = IRREGULAR


@dataclass(eq=False)
class Opaque(Branch):
    """Text that only the engine can read, written as `words` with `items` between them."""

    words: tuple[str, ...]
    outline: Node  # A plain tree that matches all of it, and perhaps more.
    unread_repeats: int = field(default=0, kw_only=True)
    own_features = OPAQUE


@dataclass(eq=False)
class Sealed(Opaque):
    """The same, where the engine also decides where it ends. It is a rule with these options."""

    options: str = ""
    own_features = OPAQUE | IRREGULAR


@dataclass(eq=False)
class Named(Wrapper):
    """A rule that leads to no recursion and no token, so that it can be part of a lexeme."""

    name: str
    own_features = NAMED


@dataclass(eq=False)
class Lexeme(Wrapper):
    """One place where the engine's lexer reads `body` in one go."""

    number: int
    own_features = IRREGULAR


def calls(tree: Node) -> list[Rule]:
    if isinstance(tree, Rule):
        return [tree]
    return [call for child in tree.children if child.features & CALLS for call in calls(child)]


def with_regular_rules_named(rules: Mapping[str, Node]) -> dict[str, Node]:
    """The same rules, in which a reference to a regular one holds its body."""
    named: dict[str, Node] = {}

    def resolved(tree: Node) -> Node:
        if isinstance(tree, Rule):
            return named.get(tree.name, tree)
        return rebuilt(tree, resolved) if tree.features & CALLS else tree

    looped = {name: _as_loop(Rule(name), body) for name, body in rules.items()}
    order = TopologicalSorter({name: [call.name for call in calls(body)] for name, body in looped.items()})
    with suppress(CycleError):  # It still yields each rule that leads to no cycle.
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            body = looped[name] = resolved(looped[name])
            if (
                not body.features & IRREGULAR
                and body.depth < _DEEPEST_TERMINAL
                and body.size < _LARGEST_TERMINAL
            ):
                named[name] = Named(body, name) if body.size > 1 else body
        order.done(*ready)
    return {name: body if name in named else resolved(body) for name, body in looped.items()}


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
