"""A pattern as a tree, with no dialect or flags left in it. Anchors and `\\b` are look-arounds here.

The lower-case functions build nodes and tidy as they go. They keep the order in which options are tried.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from bytegate_grammars.guards import check_deadline
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset

# What a tree holds beyond plain regular syntax, as bits.
AHEAD, BEHIND, ATOMIC, CAPTURES = 1, 2, 4, 8


class Node:
    """Never changed once made. Trees share subtrees, so whatever needs a walk is worked out once, here."""

    own_features = 0
    unread_repeats = 0  # In text that only the engine reads.

    def __post_init__(self) -> None:
        check_deadline()
        self.key: tuple[Any, ...] = (type(self), *vars(self).values())
        self.hash = hash(self.key)
        self.features: int = self.own_features
        self.size: int = 1
        self.depth: int = 0
        for child in self.children:
            self.features |= child.features
            self.size += child.size
            if child.depth >= self.depth:
                self.depth = child.depth + 1

    @property
    def children(self) -> tuple["Node", ...]:
        return ()

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (self.hash == other.hash and self.key == other.key)


@dataclass(eq=False)
class Chars(Node):
    charset: Charset

    def __post_init__(self) -> None:
        super().__post_init__()
        self.size += len(self.charset) // 16


@dataclass(eq=False)
class Branch(Node):
    items: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.items


class Sequence(Branch): ...


class Either(Branch): ...


@dataclass(eq=False)
class Wrapper(Node):
    body: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)


@dataclass(eq=False)
class Repeat(Wrapper):
    least: int
    most: int | None
    lazy: bool = False


@dataclass(eq=False)
class Look(Wrapper):
    behind: bool = False
    negated: bool = False

    @property
    def own_features(self) -> int:  # type: ignore[override]
        return BEHIND if self.behind else AHEAD


class Atomic(Wrapper):
    own_features = ATOMIC


@dataclass(eq=False)
class Capture(Wrapper):
    """A group that something refers to. Other groups leave no node."""

    group: int
    own_features = CAPTURES


@dataclass(eq=False)
class Reference(Node):
    group: int
    ignore_case: bool
    own_features = CAPTURES


@dataclass(eq=False)
class Conditional(Branch):
    """The first of two items if the group has matched, and else the second."""

    group: int
    own_features = CAPTURES


EMPTY: Node = Sequence(())
NEVER: Node = Chars(())
ANY = Chars(charsets.ANY)
ANYTHING = Repeat(ANY, 0, None)
START = Look(ANY, behind=True, negated=True)
END = Look(ANY, negated=True)


def chars(charset: Charset) -> Node:
    return Chars(charset) if charset else NEVER


def items_of(tree: Node) -> tuple[Node, ...]:
    return tree.items if type(tree) is Sequence else (tree,)


def options_of(tree: Node) -> tuple[Node, ...]:
    return tree.items if type(tree) is Either else (tree,)


def sequence(*parts: Node) -> Node:
    items: list[Node] = []
    for part in parts:
        if part is NEVER:
            return NEVER
        items += items_of(part)
    return Sequence(tuple(items)) if len(items) > 1 else items[0] if items else EMPTY


def either(*parts: Node) -> Node:
    options: list[Node] = []
    for option in dict.fromkeys(option for part in parts if part is not NEVER for option in options_of(part)):
        if type(option) is Chars and options and type(last := options[-1]) is Chars:
            options[-1] = Chars(charsets.union([last.charset, option.charset]))
        else:
            options.append(option)
    return Either(tuple(options)) if len(options) > 1 else options[0] if options else NEVER


def repeat(body: Node, least: int, most: int | None, lazy: bool = False) -> Node:
    if most == 0 or body is EMPTY or (body is NEVER and least == 0):
        return EMPTY
    return body if body is NEVER or least == most == 1 else Repeat(body, least, most, lazy)


def one_fewer(tree: Repeat) -> Node:
    """What is left of a repeat after one round."""
    return repeat(tree.body, max(tree.least - 1, 0), tree.most and tree.most - 1, tree.lazy)


def rebuilt(tree: Node, change: Callable[[Node], Node]) -> Node:
    """`tree` with `change` applied to each child."""
    match tree:
        case Sequence(items):
            return sequence(*map(change, items))
        case Either(items):
            return either(*map(change, items))
        case Repeat(body, least, most, lazy):
            return repeat(change(body), least, most, lazy)
        case Branch(items):
            return replace(tree, items=tuple(map(change, items)))
        case Wrapper(body):
            return replace(tree, body=change(body))
    return tree


def walk(trees: Iterable[Node]) -> Iterator[Node]:
    pending = list(trees)
    while pending:
        check_deadline()
        yield (tree := pending.pop())
        pending += tree.children
