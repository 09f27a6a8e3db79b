"""Look-arounds that see past the ends of their terminals, as `/if\\b/` does, rewritten as plain rules.

A rule gets one copy for each demand that it may be entered with and each that it may leave open.
"""

from dataclasses import replace
from functools import cache

from bytegate_grammars.regexes.lookaround import Paths, Threader, TooComplex, met_at_end, mirror
from bytegate_grammars.regexes.tree import AHEAD, BEHIND, EMPTY, NEVER, Look, Node, either
from bytegate_grammars.rules.tree import (
    CALLS,
    OPAQUE,
    PARAMETRIC,
    TOP,
    Guarded,
    Opaque,
    Rule,
    Terminal,
    Token,
)

_Entry = tuple[str, Node]  # A rule's name, and a demand.


def without_lookaround(rules: dict[str, Node]) -> dict[str, Node]:
    """The same language, less the rules that can never end. Raises `TooComplex`."""
    rules = _RuleThreader(rules).plain_rules()
    if any(body.features & BEHIND for body in rules.values()):
        if any(body.features & OPAQUE for body in rules.values()):
            raise TooComplex
        mirrored = _RuleThreader({name: mirror(body) for name, body in rules.items()}).plain_rules()
        return {name: mirror(body) for name, body in mirrored.items()}
    return rules


class _RuleThreader(Threader):
    def __init__(self, rules: dict[str, Node]) -> None:
        super().__init__(64 * sum(body.size for body in rules.values()))
        self.rules = rules
        self.paths: dict[_Entry, Paths] = {}  # As far as they are known.
        self.callers: dict[_Entry, dict[_Entry, None]] = {}
        self.names: dict[tuple[_Entry, Node], str] = {}
        self.parts: dict[Node, str] = {}
        self.pending: list[_Entry] = [(TOP, EMPTY)]
        self.is_asked = False  # Whether the user's own look-ahead has left a demand open.
        lasting, self.passing = self.thread, cache(self._thread)
        self.thread = lambda tree, demand: (self.passing if tree.features & CALLS else lasting)(tree, demand)

    def plain_rules(self) -> dict[str, Node]:
        while self.pending:
            self.entry = name, demand = self.pending.pop()
            self.passing.cache_clear()
            paths = self.thread(self.rules[name], demand)
            if paths.keys() != self.paths.get(self.entry, {}).keys():
                self.pending[:0] = (
                    each for each in self.callers.get(self.entry, ()) if each not in self.pending
                )
            self.paths[self.entry] = paths
        top = either(*(text for left, text in self.paths[TOP, EMPTY].items() if met_at_end(left)))
        copies = {name: self.paths[entry][left] for (entry, left), name in self.names.items()}
        return {TOP: top} | copies | {name: text for text, name in self.parts.items()}

    def _thread(self, tree: Node, demand: Node) -> Paths:
        if demand is EMPTY and not tree.features & AHEAD:
            return {} if tree is NEVER else {EMPTY: tree}
        match tree:
            case Rule(name):
                if (entry := (name, demand)) not in self.callers:
                    self.pending.append(entry)
                self.callers.setdefault(entry, {})[self.entry] = None
                return {
                    left: replace(
                        tree, name=self.names.setdefault((entry, left), f"{name} {len(self.names)}")
                    )
                    for left in self.paths.get(entry, ())
                }
            case Terminal(body) if not body.features and not self.thread(body, Look(demand, negated=True)):
                return {EMPTY: tree}
            case Terminal(body) | Guarded(body):
                paths = self.thread(body, demand)
                self.is_asked |= (
                    isinstance(tree, Terminal) and not tree.ignored and bool({*paths} - {EMPTY, demand})
                )
                return {left: replace(tree, body=text) for left, text in paths.items()}
            case Token():
                return {EMPTY: tree} if met_at_end(demand) else {}
            case Opaque(outline=outline):
                may_meet = self.thread(outline, demand)
                if may_meet and self.is_asked and self.thread(outline, Look(demand, negated=True)):
                    raise TooComplex
                return {EMPTY: tree} if may_meet else {}
        paths = super()._thread(tree, demand)
        return {left: self._named(text) for left, text in paths.items()} if len(paths) > 1 else paths

    def _named(self, text: Node) -> Node:
        """Each demand copies it, and so would each loop around it."""
        if not text.features & CALLS or text.features & PARAMETRIC or isinstance(text, Rule):
            return text
        return Rule(self.parts.setdefault(text, f"part {len(self.parts)}"))
