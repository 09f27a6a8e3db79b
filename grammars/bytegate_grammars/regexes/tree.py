"""A pattern as a tree with no dialect or flags left in it, and a tree as pattern text.

Anchors and `\\b` are look-arounds here. A *plain* tree has only characters, sequences, options and repeats,
which is all that the engine reads. The functions `chars`, `sequence`, `either` and `repeat` build nodes and
tidy as they go, keeping the order in which options are tried.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, dataclass_transform

from bytegate_grammars.guards import check_deadline
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset

AHEAD, BEHIND, ATOMIC, CAPTURES = 1, 2, 4, 8  # The bits of `features`: what keeps a tree from being plain.
COUNTS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}
DEEPEST = 120  # The engine's parser allows 250 levels, and counts a group and its operator apart.

_COUNT_MARKS = {counts: mark for mark, counts in COUNTS.items()}


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class Node:
    """Each subclass is a dataclass. Nodes never change and are shared, so measures are worked out once."""

    own_features = 0
    unread_repeats = 0  # In text that only the engine reads.

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)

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

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (self.hash == other.hash and self.key == other.key)

    @property
    def children(self) -> tuple["Node", ...]:
        return ()

    @property
    def parts(self) -> tuple["Node", ...]:
        """The items of a sequence. Any other tree is a sequence of one."""
        return self.items if type(self) is Sequence else (self,)

    @property
    def options(self) -> tuple["Node", ...]:
        return self.items if type(self) is Either else (self,)

    @cached_property
    def may_be_empty(self) -> bool:
        match self:
            case Sequence(items):
                return all(item.may_be_empty for item in items)
            case Repeat(_, 0) | Look():
                return True
        return any(child.may_be_empty for child in self.children)

    def map(self, change: Callable[["Node"], "Node"]) -> "Node":
        """A tree like this one, with `change` applied to each child."""
        match self:
            case Sequence(items):
                return sequence(*map(change, items))
            case Either(items):
                return either(*map(change, items))
            case Repeat(body, least, most, lazy):
                return repeat(change(body), least, most, lazy)
            case Branch(items):
                return replace(self, items=tuple(map(change, items)))
            case Wrapper(body):
                return replace(self, body=change(body))
        return self

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            check_deadline()
            yield (tree := pending.pop())
            pending += tree.children


class Chars(Node):
    charset: Charset

    def __post_init__(self) -> None:
        super().__post_init__()
        self.size += len(self.charset) // 16


class Branch(Node):
    items: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.items


class Sequence(Branch): ...


class Either(Branch): ...


class Wrapper(Node):
    body: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)


class Repeat(Wrapper):
    least: int
    most: int | None
    lazy: bool = False

    def after_a_round(self) -> Node:
        return repeat(self.body, max(self.least - 1, 0), self.most and self.most - 1, self.lazy)


class Look(Wrapper):
    behind: bool = False
    negated: bool = False

    @property
    def own_features(self) -> int:  # type: ignore[override]
        return BEHIND if self.behind else AHEAD


class Atomic(Wrapper):
    own_features = ATOMIC


class Capture(Wrapper):
    """A group that something refers to. Other groups leave no node."""

    group: int
    own_features = CAPTURES


class Reference(Node):
    group: int
    ignore_case: bool
    own_features = CAPTURES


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


@lru_cache(maxsize=4096)
def character(point: int) -> Node:
    return chars(charsets.span(point, point))


def sequence(*trees: Node) -> Node:
    items: list[Node] = []
    for tree in trees:
        if tree is NEVER:
            return NEVER
        items += tree.parts
    if len(items) > 1:
        return Sequence(tuple(items))
    return items[0] if items else EMPTY


def either(*trees: Node) -> Node:
    options: list[Node] = []
    for option in dict.fromkeys(option for tree in trees if tree is not NEVER for option in tree.options):
        if type(option) is Chars and options and type(last := options[-1]) is Chars:
            options[-1] = Chars(charsets.union([last.charset, option.charset]))
        else:
            options.append(option)
    if len(options) > 1:
        return Either(tuple(options))
    return options[0] if options else NEVER


def repeat(body: Node, least: int, most: int | None, lazy: bool = False) -> Node:
    if most == 0 or body is EMPTY or (body is NEVER and least == 0):
        return EMPTY
    return body if body is NEVER or least == most == 1 else Repeat(body, least, most, lazy)


def written_out(tree: Node, to_the_most: bool = False) -> int:
    """The size of a tree once each repeat's body is copied: as often as it must come, or else as it may."""
    size = sum(written_out(child, to_the_most) for child in tree.children) or tree.size
    if not isinstance(tree, Repeat):
        return size
    return size * (tree.most if to_the_most and tree.most else max(tree.least, 1))


def write(tree: Node, spell: Callable[[Charset], str] = charsets.write) -> str:
    """Text that may be joined to other text as it is. The `regex` module reads that of any tree."""
    part = partial(write, spell=spell)
    match tree:
        case Chars(charset):
            return spell(charset)
        case Sequence(items):
            return "".join(map(part, items)) or "(?:)"
        case Either(items):
            return f"(?:{'|'.join(map(part, items))})"
        case Repeat(body, least, most, lazy):
            text = f"(?:{part(body)})" if isinstance(body, Sequence | Repeat | Look) else part(body)
            return text + write_count(least, most) + ("?" if lazy else "")
        case Look(body, behind, negated):
            return f"(?{'<' if behind else ''}{'!' if negated else '='}{part(body)})"
        case Atomic(body):
            return f"(?>{part(body)})"
        case Capture(body, group):
            return f"(?P<g{group}>{part(body)})"
        case Reference(group, ignore_case):
            return f"(?{'i' if ignore_case else ''}:(?P=g{group}))"
        case Conditional((yes, no), group):
            return f"(?(g{group}){part(yes)}|{part(no)})"
    raise TypeError(tree)


def write_count(least: int, most: int | None) -> str:
    return f"{{{least}}}" if least == most else _COUNT_MARKS.get((least, most), f"{{{least},{most or ''}}}")
