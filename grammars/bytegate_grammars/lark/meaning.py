"""Definitions as rules: names looked up, templates filled in, and ignored text put before each terminal."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from math import inf
from typing import NoReturn

from bytegate_grammars import limits
from bytegate_grammars.lark.reading import Definition, LarkParser, Nested, Scope, Use
from bytegate_grammars.regexes.lookaround import Threader, TooComplex, met_at_end, mirror, without_lookaround
from bytegate_grammars.regexes.lowering import DEEPEST, without_atomic
from bytegate_grammars.regexes.tree import (
    EMPTY,
    NEVER,
    Atomic,
    Chars,
    Either,
    Look,
    Node,
    Repeat,
    Sequence,
    either,
    items_of,
    options_of,
    rebuilt,
    repeat,
    sequence,
    walk,
)
from bytegate_grammars.rules import MOST_ITEMS, Marker
from bytegate_grammars.rules.tree import OPAQUE, TOP, Guarded, Opaque, Rule, Sealed, Terminal, Token

_Arguments = Mapping[str, Node]  # By the names of a template's parameters.


class Meaning:
    """The `rules` that a scope's `start` needs. Each terminal stands in them whole, with no name inside."""

    def __init__(self, parser: LarkParser, scope: Scope, rules: dict[str, Node], top: str = TOP) -> None:
        self.parser, self.scope, self.rules = parser, scope, rules
        self._texts: dict[str, Node | None] = {}  # Of named terminals. None while one is being read.
        self._terminals: dict[Node, Node] = {}
        self._names: dict[object, str] = {}
        self._pending: list[tuple[str, Definition, _Arguments]] = []
        self._width = cache(self._width_of)
        if "start" not in scope.definitions:
            self.fail(scope.offset, "there is no rule 'start'", "define it, as in `start: ...`")
        ignored = either(*map(self._ignored, scope.ignored))
        gap = repeat(ignored, 0, 1 if scope.ignores_once else None)
        self._gap = Terminal(gap, scope.offset, ignored=True) if scope.ignored else EMPTY
        rules[top] = sequence(self._rule(Use((), "start", scope.offset), {}), self._gap)
        for name, definition, arguments in self._pending:
            assert definition.body
            if definition.is_lazy:
                text = self._alone(self._text(definition.body, definition.offset), definition.offset)
                lazy = sequence(self._gap, Sealed((text,), ("", ""), text, "[lazy]"))
                rules[name] = EMPTY if met_at_end(text) else lazy  # It ends at its first match.
            else:
                rules[name] = self._rule(definition.body, arguments)

    def fail(self, offset: int, message: str, fix: str) -> NoReturn:
        self.parser.fail(offset, message, fix)

    def _rule(self, tree: Node, arguments: _Arguments) -> Node:
        match tree := self._filled(tree, arguments):
            case Use(name=name, offset=offset, is_bracketed=True) if name not in self.scope.definitions:
                return sequence(self._gap, Token(Marker(f"[{name}]", self.parser.text, offset)))
            case Use(is_bracketed=True):
                return repeat(self._rule(replace(tree, is_bracketed=False), {}), 0, 1)
            case Use(name=name) if _is_terminal(name):
                return self._terminal(tree, self._definition(tree).offset)
            case Use():
                return self._call(tree)
            case Terminal(_, offset):
                return self._terminal(tree, offset)
            case Token() | Sealed():
                return sequence(self._gap, tree)
            case Opaque():
                uses = (part.offset for part in walk([tree]) if isinstance(part, Use | Terminal))
                return self._terminal(tree, min(uses, default=0))
            case Nested(scope):
                if (top := f"nested {scope.offset}") not in self.rules:
                    Meaning(self.parser, scope, self.rules, top)
                return sequence(self._gap, Rule(top))
        tree = rebuilt(tree, lambda part: self._rule(part, {}))
        rows = [*map(items_of, options_of(tree))]
        spaced = [sequence(*row[1:]) for row in rows if row[:1] == (self._gap,)]
        others = (sequence(*row) for row in rows if row[:1] != (self._gap,))
        return either(sequence(self._gap, either(*spaced)), *others) if spaced[1:] else tree

    def _filled(self, tree: Node, arguments: _Arguments) -> Node:
        if not arguments:
            return tree
        tree = rebuilt(tree, lambda part: self._filled(part, arguments))
        if not (isinstance(tree, Use) and (given := arguments.get(tree.name))):
            return tree
        return replace(given, items=tree.items) if tree.items and isinstance(given, Use) else given

    def _call(self, use: Use) -> Node:
        definition, key = self._definition(use), self._key(use)
        if key not in self._names:
            name = self._names[key] = f"{use.name} {len(self.rules)}"
            self.rules[name] = EMPTY
            self._pending.append((name, definition, dict(zip(definition.parameters, use.items, strict=True))))
            if use.depth > limits.LARK_NESTING or max(len(self.rules), use.size) > 2 * limits.LARK_RULES:
                self.fail(use.offset, f"the template {use.name!r} grows without end", "pass it plain names")
        return Rule(self._names[key], use.argument)

    def _key(self, tree: Node) -> object:
        """The same for equal arguments, wherever they are written."""
        if isinstance(tree, Use):
            return tree.name, tree.is_bracketed, *map(self._key, tree.items)
        return tree.body if isinstance(tree, Terminal) else tree

    def _definition(self, use: Use) -> Definition:
        if not (definition := self.scope.definitions.get(use.name)):
            fix = "define it, %import it, or quote it as text"
            self.fail(use.offset, f"there is no rule or terminal {use.name!r}", fix)
        if not definition.body:
            message = f"{use.name!r} is only declared, for a post-lexer such as an Indenter to make"
            self.fail(use.offset, message, "define it as the text that it stands for")
        if len(use.items) != len(definition.parameters):
            message = f"{use.name!r} takes {len(definition.parameters)} arguments, not {len(use.items)}"
            self.fail(use.offset, message, 'give one for each, as in list{item, ","}')
        return definition

    def _terminal(self, tree: Node, offset: int) -> Node:
        if (text := self._text(tree, offset)) not in self._terminals:
            matched = self._matched(text, offset)
            terminal = sequence(self._gap, Terminal(matched, offset))
            self._terminals[text] = matched if matched in (EMPTY, NEVER) else terminal
        return self._terminals[text]

    def _ignored(self, terminal: Terminal) -> Node:
        """It gives nothing back, or a comment could end in the middle of its line."""
        text = self._matched(self._text(terminal.body, terminal.offset), terminal.offset)
        return Terminal(either(*map(_to_its_end, options_of(text))), terminal.offset, ignored=True)

    def _text(self, tree: Node, offset: int) -> Node:
        """A terminal's tree, with the terminals that it names in their places."""
        try:
            text = self._inlined(tree, offset)
        except RecursionError:
            text = None
        if not text or text.depth >= DEEPEST or text.size > 2 * MOST_ITEMS:
            self.fail(
                offset, "this terminal is too large, or nests too deeply", "make parts of it into rules"
            )
        return text

    def _inlined(self, tree: Node, offset: int) -> Node:
        match tree:
            case Use(name=name, is_bracketed=is_bracketed) if _is_terminal(name):
                if name not in self._texts:
                    self._texts[name] = None
                    body, start, *_ = self._definition(tree)
                    self._texts[name] = self._text(body or EMPTY, start)
                if not (text := self._texts[name]):
                    self.fail(tree.offset, f"the terminal {name!r} is part of itself", "make it a rule")
                return repeat(text, 0, 1) if is_bracketed else text
            case Use() | Token() | Sealed() | Nested() | Guarded():
                message = "a terminal, or a lazy rule, may hold only strings, patterns and other terminals"
                self.fail(getattr(tree, "offset", offset), message, "make it a plain rule, in lower case")
            case Terminal(body):
                return body
            case Opaque(items) if items:
                parts = tuple(self._alone(self._inlined(item, offset), offset) for item in items)
                return replace(tree, items=parts, outline=tree.outline if tree.words[0] else parts[0])
            case Either(items):
                # As lark tries them, which matters to a lazy repeat.
                return either(
                    *sorted((self._inlined(i, offset) for i in items), key=self._width, reverse=True)
                )
        return rebuilt(tree, lambda part: self._inlined(part, offset))

    def _width_of(self, tree: Node) -> tuple[float, float]:
        """Of the longest match, and of the shortest."""
        widths = [*map(self._width, tree.children)]
        match tree:
            case Chars():
                return 1, 1
            case Sequence():
                return sum(most for most, _ in widths), sum(least for _, least in widths)
            case Repeat(_, least, most):
                return widths[0][0] and widths[0][0] * (most or inf), widths[0][1] * least
            case Look() | Opaque():
                return 0, 0
        return max(most for most, _ in widths), min(least for _, least in widths)

    def _matched(self, text: Node, offset: int) -> Node:
        """With look-arounds only at its ends. A lazy repeat ends it where backtracking would first."""
        is_lazy = any(isinstance(part, Repeat) and part.lazy for part in walk([text]))
        if not (is_lazy or text.features & ~OPAQUE):
            return text
        try:
            if text.features & OPAQUE:
                raise TooComplex
            thread = Threader(8 * text.size).thread
            asked = thread(text := without_atomic(text), EMPTY)
            ends = thread(without_atomic(Atomic(text)), EMPTY) if is_lazy else asked
            return either(
                *(
                    sequence(mirror(sequence(middle, before)), after if after in asked else EMPTY)
                    for after, path in ends.items()
                    if after in asked or met_at_end(after)
                    for before, middle in thread(mirror(path), EMPTY).items()
                )
            )
        except (TooComplex, RecursionError):
            self._too_complex(offset)

    def _alone(self, text: Node, offset: int) -> Node:
        """For the engine to read. A look-around in it sees nothing beyond it."""
        text = self._matched(text, offset)
        try:
            return without_lookaround(text)
        except (TooComplex, RecursionError):
            self._too_complex(offset)

    def _too_complex(self, offset: int) -> NoReturn:
        message = "a lazy or possessive repeat, or a look-around, makes this terminal too complex for a mask"
        self.fail(offset, message, 'say what may not occur with a class, as in /"[^"]*"/')


def _to_its_end(text: Node) -> Node:
    last = items_of(text)[-1] if text is not EMPTY else text
    is_open = isinstance(last, Repeat) and last.most is None and not last.features
    return sequence(text, Look(last.children[0], negated=True)) if is_open else text


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[0].isupper()
