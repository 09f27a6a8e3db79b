"""What a Lark grammar's definitions mean, as plain rules.

`Meaning` looks up names, fills in templates and puts ignored text before each terminal. `plain_rules` then
rewrites the look-arounds that see past the ends of their terminals, as the one in `/if\\b/` does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from math import inf

from bytegate_grammars import limits
from bytegate_grammars.lark.reading import Definition, LarkParser, Nested, Scope, Use
from bytegate_grammars.regexes.lowering import (
    Paths,
    Threader,
    TooComplex,
    met_at_end,
    mirror,
    without_atomic,
    without_lookaround,
)
from bytegate_grammars.regexes.tree import (
    AHEAD,
    BEHIND,
    DEEPEST,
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
    repeat,
    sequence,
)
from bytegate_grammars.rules import MOST_ITEMS
from bytegate_grammars.rules.tree import (
    CALLS,
    OPAQUE,
    PARAMETRIC,
    TOP,
    Guarded,
    Opaque,
    Rule,
    Rules,
    Sealed,
    Terminal,
    Token,
)

_Arguments = dict[str, Node]  # By the names of a template's parameters.
_Entry = tuple[str, Node]  # A rule's name, and the demand that it is entered with.


class Meaning:
    """The `rules` that a scope's `start` needs. Each terminal stands in them whole, with no name inside."""

    def __init__(self, parser: LarkParser, scope: Scope, rules: Rules, top: str = TOP) -> None:
        self.parser, self.scope, self.rules = parser, scope, rules
        self._texts: dict[str, Node | None] = {}  # Of named terminals. None while one is being read.
        self._terminals: dict[Node, Node] = {}
        self._names: dict[object, str] = {}
        self._pending: list[tuple[str, Definition, _Arguments]] = []
        self._width = cache(self._width_of)
        if "start" not in scope.definitions:
            self.parser.fail(scope.offset, "there is no rule 'start'", "define it, as in `start: ...`")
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

    def _rule(self, tree: Node, arguments: _Arguments) -> Node:
        match tree := self._filled(tree, arguments):
            case Use(name=name, offset=offset, is_bracketed=True) if name not in self.scope.definitions:
                return sequence(self._gap, Token(f"[{name}]", offset))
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
                uses = (part.offset for part in tree.walk() if isinstance(part, Use | Terminal))
                return self._terminal(tree, min(uses, default=0))
            case Nested(scope):
                if (top := f"nested {scope.offset}") not in self.rules:
                    Meaning(self.parser, scope, self.rules, top)
                return sequence(self._gap, Rule(top))
        tree = tree.map(lambda part: self._rule(part, {}))
        # Options that all begin with ignored text share it.
        rows = [option.parts for option in tree.options]
        spaced = [sequence(*row[1:]) for row in rows if row[:1] == (self._gap,)]
        others = (sequence(*row) for row in rows if row[:1] != (self._gap,))
        return either(sequence(self._gap, either(*spaced)), *others) if spaced[1:] else tree

    def _filled(self, tree: Node, arguments: _Arguments) -> Node:
        if not arguments:
            return tree
        tree = tree.map(lambda part: self._filled(part, arguments))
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
                self.parser.fail(
                    use.offset, f"the template {use.name!r} grows without end", "pass it plain names"
                )
        return Rule(self._names[key], use.argument)

    def _key(self, tree: Node) -> object:
        """The same for equal arguments, wherever they are written."""
        if isinstance(tree, Use):
            return tree.name, tree.is_bracketed, *map(self._key, tree.items)
        return tree.body if isinstance(tree, Terminal) else tree

    def _definition(self, use: Use) -> Definition:
        if not (definition := self.scope.definitions.get(use.name)):
            fix = "define it, %import it, or quote it as text"
            self.parser.fail(use.offset, f"there is no rule or terminal {use.name!r}", fix)
        if not definition.body:
            message = f"{use.name!r} is only declared, for a post-lexer such as an Indenter to make"
            self.parser.fail(use.offset, message, "define it as the text that it stands for")
        if len(use.items) != len(definition.parameters):
            message = f"{use.name!r} takes {len(definition.parameters)} arguments, not {len(use.items)}"
            self.parser.fail(use.offset, message, 'give one for each, as in list{item, ","}')
        return definition

    def _terminal(self, tree: Node, offset: int) -> Node:
        if (text := self._text(tree, offset)) not in self._terminals:
            matched = self._matched(text, offset)
            terminal = sequence(self._gap, Terminal(matched, offset))
            self._terminals[text] = matched if matched in (EMPTY, NEVER) else terminal
        return self._terminals[text]

    def _ignored(self, terminal: Terminal) -> Node:
        """Ignored text takes all that it can, or else a comment could end in the middle of its line."""
        text = self._matched(self._text(terminal.body, terminal.offset), terminal.offset)
        return Terminal(either(*map(_to_its_end, text.options)), terminal.offset, ignored=True)

    def _text(self, tree: Node, offset: int) -> Node:
        """A terminal's tree, with the terminals that it names in their places."""
        try:
            text = self._inlined(tree, offset)
        except RecursionError:
            text = None
        if not text or text.depth >= DEEPEST or text.size > 2 * MOST_ITEMS:
            message = "this terminal is too large, or nests too deeply"
            self.parser.fail(offset, message, "make parts of it into rules")
        return text

    def _inlined(self, tree: Node, offset: int) -> Node:
        match tree:
            case Use(name=name, is_bracketed=is_bracketed) if _is_terminal(name):
                if name not in self._texts:
                    self._texts[name] = None
                    body, start, *_ = self._definition(tree)
                    self._texts[name] = self._text(body or EMPTY, start)
                if not (text := self._texts[name]):
                    self.parser.fail(
                        tree.offset, f"the terminal {name!r} is part of itself", "make it a rule"
                    )
                return repeat(text, 0, 1) if is_bracketed else text
            case Use() | Token() | Sealed() | Nested() | Guarded():
                message = "a terminal, or a lazy rule, may hold only strings, patterns and other terminals"
                self.parser.fail(
                    getattr(tree, "offset", offset), message, "make it a plain rule, in lower case"
                )
            case Terminal(body):
                return body
            case Opaque(items) if items:
                parts = tuple(self._alone(self._inlined(item, offset), offset) for item in items)
                return replace(tree, items=parts, outline=tree.outline if tree.words[0] else parts[0])
            case Either(items):
                options = [self._inlined(item, offset) for item in items]
                return either(*sorted(options, key=self._width, reverse=True))  # As lark tries them.
        return tree.map(lambda part: self._inlined(part, offset))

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
        is_lazy = any(isinstance(part, Repeat) and part.lazy for part in text.walk())
        if not (is_lazy or text.features & ~OPAQUE):
            return text
        with self._rewriting(offset):
            if text.features & OPAQUE:
                raise TooComplex
            thread, text = Threader(8 * text.size).thread, without_atomic(text)
            asked = thread(text, EMPTY)
            ends = thread(without_atomic(Atomic(text)), EMPTY) if is_lazy else asked
            options = []
            for after, path in ends.items():
                if after in asked or met_at_end(after):
                    last = after if after in asked else EMPTY
                    starts = thread(mirror(path), EMPTY).items()
                    options += [sequence(mirror(sequence(middle, before)), last) for before, middle in starts]
            return either(*options)

    def _alone(self, text: Node, offset: int) -> Node:
        """Plain text for the engine to read. A look-around in it sees nothing beyond it."""
        with self._rewriting(offset):
            return without_lookaround(self._matched(text, offset))

    @contextmanager
    def _rewriting(self, offset: int) -> Iterator[None]:
        try:
            yield
        except (TooComplex, RecursionError):
            message = (
                "a lazy or possessive repeat, or a look-around, makes this terminal too complex for a mask"
            )
            self.parser.fail(offset, message, 'say what may not occur with a class, as in /"[^"]*"/')


def _to_its_end(text: Node) -> Node:
    last = text.parts[-1] if text is not EMPTY else text
    is_open = isinstance(last, Repeat) and last.most is None and not last.features
    return sequence(text, Look(last.children[0], negated=True)) if is_open else text


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[0].isupper()


def plain_rules(rules: Rules) -> Rules:
    """The same language, less the rules that can never end. Raises `TooComplex`."""
    rules = _RuleThreader(rules).run()
    if any(body.features & BEHIND for body in rules.values()):
        if any(body.features & OPAQUE for body in rules.values()):
            raise TooComplex
        mirrored = _RuleThreader({name: mirror(body) for name, body in rules.items()}).run()
        return {name: mirror(body) for name, body in mirrored.items()}
    return rules


class _RuleThreader(Threader):
    """A rule gets one copy for each demand that it may be entered with and each that it may leave open."""

    def __init__(self, rules: Rules) -> None:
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

    def run(self) -> Rules:
        while self.pending:
            self.entry = name, demand = self.pending.pop()
            self.passing.cache_clear()
            paths = self.thread(self.rules[name], demand)
            if paths.keys() != self.paths.get(self.entry, {}).keys():
                callers = self.callers.get(self.entry, ())
                self.pending[:0] = [caller for caller in callers if caller not in self.pending]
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
                lefts = self.paths.get(entry, {})
                for left in lefts:
                    self.names.setdefault((entry, left), f"{name} {len(self.names)}")
                return {left: replace(tree, name=self.names[entry, left]) for left in lefts}
            case Terminal(body) if not body.features and not self.thread(body, Look(demand, negated=True)):
                return {EMPTY: tree}
            case Terminal(body) | Guarded(body):
                paths = self.thread(body, demand)
                if isinstance(tree, Terminal) and not tree.ignored and {*paths} - {EMPTY, demand}:
                    self.is_asked = True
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
        """`text` as a rule of its own, since each demand copies it, and so would each loop around it."""
        if not text.features & CALLS or text.features & PARAMETRIC or isinstance(text, Rule):
            return text
        return Rule(self.parts.setdefault(text, f"part {len(self.parts)}"))
