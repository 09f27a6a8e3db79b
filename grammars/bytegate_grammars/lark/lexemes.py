"""Choosing lexemes for a grammar whose author has chosen some already.

Terminals stay whole where the engine's lexer reads them rightly. Where it does not, they are cut or joined as
any rules are. Only a loop as wide as `[a-z]+` is spared if it can be, as its characters would be slow.
"""

from contextlib import suppress
from functools import cache

from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.tree import (
    EMPTY,
    Chars,
    Node,
    Repeat,
    chars,
    either,
    items_of,
    rebuilt,
    walk,
)
from bytegate_grammars.rules.lexemes import STOP, Clash, Cutter, GivenUp, Split
from bytegate_grammars.rules.tree import IRREGULAR, Named, Opaque, Sealed, Terminal

_WIDE = 26  # First bytes of a loop. With fewer, few tokens are made of them.
_EFFORT = 15  # Times the usual steps, since giving up loses texts here, and not just speed.
_LONG = 8  # Rounds of a loop.


class Endless(Exception):
    """The terminal that is its argument takes in all that may follow it, and cannot be cut."""


def split_terminals(rules: dict[str, Node]) -> dict[str, Node]:
    """Exact and fast if cutting or joining can make it so, and else with the harmless clashes left."""
    sparing = _Sparing(rules)
    try:
        split = sparing.run()
    except GivenUp:
        split = Split(sparing.rules, {}).rules
    else:
        if sparing.is_ideal:
            return split
    with suppress(GivenUp):
        return _Joining({name: _joined(body) for name, body in rules.items()}).run()
    if sparing.endless:
        raise Endless(sparing.endless)
    return split


def _joined(tree: Node) -> Node:
    """Without the ends of terminals, unless a count would make the lexer keep track of too much."""
    if isinstance(tree, Terminal):
        return _joined(tree.body)
    if not tree.features & IRREGULAR or (isinstance(tree, Repeat) and (tree.most or tree.least) > _LONG):
        return tree
    return rebuilt(tree, _joined)


def _without_backslash(tree: Node) -> Node:
    if isinstance(tree, Chars):
        return chars(charsets.without(tree.charset, charsets.of("\\")))
    return rebuilt(tree, _without_backslash)


class _Joining(Cutter):
    """Keeps the language exactly, with no wide loop cut, or gives up."""

    def settle(self, clashes: list[Clash]) -> bool:
        for clash in clashes:
            tree = clash.long.tree
            while isinstance(tree, Named):
                tree = tree.body
            if isinstance(tree, Opaque) or self.is_wide(tree):
                raise GivenUp
        return super().settle(clashes)

    def is_wide(self, tree: Node) -> bool:
        is_long = isinstance(tree, Repeat) and (tree.most or _LONG + 1) > _LONG
        return is_long and self.lexer.leads(tree).bit_count() >= _WIDE


class _Sparing(_Joining):
    """Leaves a terminal whole, if cutting it would cut a wide loop and the clash is harmless."""

    def __init__(self, rules: dict[str, Node]) -> None:
        super().__init__(rules, effort=_EFFORT)
        self.blamed: set[Terminal | None] = set()  # Their pieces would have a wide loop cut.
        self.kept: set[Terminal | None] = set()  # Their pieces would lose to what only the engine reads.
        self.endless: Terminal | None = None
        self.is_ideal = True
        self.has_wide = cache(lambda terminal: terminal and any(map(self.is_wide, walk([terminal]))))
        self.terminals = {part for part in walk(rules.values()) if isinstance(part, Terminal)}
        ignored = (each.body for each in self.terminals if each.ignored and not each.body.features)
        self.separators = self.lexer.taken(either(*ignored))
        self.hurry_at = self.lexer.steps_left * 3 // 4

    def settle(self, clashes: list[Clash]) -> bool:
        to_cut = []
        blamed: set[Terminal | None] = set()
        if self.lexer.steps_left < self.hurry_at:  # A large grammar has no rounds to try each terminal.
            blamed |= self.terminals - self.blamed
        self.is_ideal, self.endless = not any(map(self.has_wide, self.cuts)), None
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
        return bool(blamed) or Cutter.settle(self, to_cut)

    def _is_spared(self, terminal: Terminal | None) -> bool:
        return terminal in self.blamed or self.has_wide(terminal)

    def _is_harmless(self, clash: Clash) -> bool:
        (short, own), (long, other), past, _, follows, places = clash
        lexer, order = self.lexer, self.order
        if other not in self.cuts and own and own.ignored and self._is_one_run(clash, past):
            return True
        if any(leads & past for _, leads, _ in order.row(order.reach(places, inside=True))):
            return False
        if self.separators and not past & self.separators:
            return True  # A blank sets the two apart.
        # Else `short` may give nothing back, as with lark's default lexer, nor end at an escaped quote.
        if clash.short == clash.long:
            short = long = _without_backslash(short)
        past = lexer.compare(short, long, True)[1] & follows
        return not self._is_endless(clash) and (not past or self._is_one_run(clash, past))

    def _is_one_run(self, clash: Clash, past: int) -> bool:
        """Whether the long lexeme's loop takes only ignored text, or what is more of the same terminal."""
        overrun = (piece for piece, leads, _ in self.order.row(clash.followers) if leads & past)
        others = {each.offset for _, each in (clash.short, *overrun) if each and not each.ignored}
        is_own = clash.long.terminal is not None and others <= {clash.long.terminal.offset}
        return is_own and not past & clash.follows & ~self.lexer.leads(_last_loop(clash.long.tree))

    def _is_endless(self, clash: Clash) -> bool:
        taken = self.lexer.taken(_last_loop(clash.short.tree))
        return STOP not in clash.followers and not clash.follows & ~taken


def _last_loop(tree: Node) -> Node:
    last = items_of(tree)[-1]
    return last if isinstance(last, Repeat) and last.most is None else EMPTY
