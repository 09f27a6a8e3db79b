"""Lark grammars, with the `lark` package's meaning and llguidance's additions.

The text goes through `reading` and `meaning`, is cut into lexemes, and is written again for the engine.
"""

import os
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint, Deferred, Violation, Watcher
from bytegate_grammars.engine import CompileError
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.guards import compiling
from bytegate_grammars.lark.meaning import Meaning, plain_rules
from bytegate_grammars.lark.reading import Embedded, LarkParser, complaint
from bytegate_grammars.regexes.lowering import TooComplex
from bytegate_grammars.regexes.tree import AHEAD, BEHIND
from bytegate_grammars.rules import Grammar, as_lark, source_text
from bytegate_grammars.rules.lexemes import Endless, split_terminals
from bytegate_grammars.rules.tree import forces_little, terminals_of


def lark(grammar: str | os.PathLike[str]) -> Constraint[str]:
    """Text that a Lark grammar derives from its rule `start`. Takes text or a path."""
    return _lark(source_text(grammar, "Lark"))


class Lark(Grammar):
    @compiling()
    def __init__(self, text: str) -> None:
        parser = LarkParser(text)
        rules = Meaning(parser, parser.read(), {}).rules
        try:
            split, is_exact = split_terminals(plain_rules(rules))
            is_short = is_exact and forces_little(split)
            # Only the engine works out an intersection, and no parser of ours can tell how long that takes.
            super().__init__((lark, text), as_lark(split), is_short, is_foreign="&" in text)
        except (TooComplex, RecursionError):
            terminals = terminals_of(rules)
            first = min(terminals, key=lambda t: (not t.features & (AHEAD | BEHIND), t.ignored, t.offset))
            message = "the grammar's look-arounds are too complex for a mask, or see into %json, lazy, & or ~"
            parser.fail(first.offset, message, "say what may not occur with a class, such as [^a-z]")
        except Endless as error:
            message = "this terminal takes in the %json, lazy rule, & or ~ that should end it"
            parser.fail(error.args[0].offset, message, "leave that one's first character out, as in /[^{]*/")
        except CompileError as error:
            if "fuel" in error.reason or "too big" in error.reason:
                fix = "lower its counts, or make terminals into rules"
                parser.fail(0, "it is too large for the engine", fix)
            if "is_self_ref" in error.reason:
                message = "a call that changes its parameter is in a group or repeat, or after a look-around"
                parser.fail(0, message, "write each case as an option of the rule itself")
            parser.fail(0, complaint(error), "correct the parametric rule that this names")
        self._show("Lark grammar")
        self._schemas = parser.schemas
        self.needs_source = any(schema.needs_source for _, schema in self._schemas.values())
        self.deferred = tuple(
            Deferred(f"{place}: {check.pointer}", check.keyword)
            for place, schema in self._schemas.values()
            for check in schema.deferred
        )

    def parse(self, text: str) -> str:
        for name, value in self._recognizer.read(text).get_captures():
            if name in self._schemas and (fault := _fault(self._schemas[name], value)):
                raise GenerationError(fault, text)
        return text

    def watcher(self) -> Watcher | None:
        if any(schema.watcher() for _, schema in self._schemas.values()):
            return _SchemaWatcher(self, self._recognizer.start())
        return None

    def advance(self, matcher: LLMatcher, piece: bytes, marker: bool) -> None:
        """Moves the recognizer past one of the model's tokens."""
        for name, stand_in in self._stand_ins.items() if marker else ():
            may_be_named = isinstance(name, int) or name.encode() == piece
            if may_be_named and matcher.try_consume_tokens([stand_in]):
                return
        matcher.try_consume_tokens(list(piece))


class _SchemaWatcher(NamedTuple):
    """Checks each embedded value as it closes. Only a parse can tell where those are, so it keeps its own."""

    grammar: Lark
    matcher: LLMatcher
    output: bytes = b""
    checked: int = 0
    settled: int = 0

    def after(self, piece: bytes, marker: bool = False) -> Watcher:
        matcher, output = self.matcher.deep_copy(), self.output + piece
        self.grammar.advance(matcher, piece, marker)
        captures = matcher.get_captures()
        ended = self.settled
        for name, value in captures[self.checked :]:
            if embedded := self.grammar._schemas.get(name):
                start = max(output.rfind(value), 0)
                if fault := _fault(embedded, value):
                    raise Violation(fault, max(start + _fault_offset(embedded, value), self.settled))
                ended = max(ended, start + len(value))
        if self.grammar.deferred:
            settled = 0
        elif (settled := output.find(b"{", ended)) < 0:  # Only an object can repeat a key.
            settled = len(output)
        return _SchemaWatcher(self.grammar, matcher, output, len(captures), settled)

    def finish(self) -> None:
        try:
            self.grammar.parse(self.output.decode())
        except GenerationError as error:
            raise Violation(str(error), self.settled) from None


def _fault(embedded: Embedded, value: bytes) -> str | None:
    try:
        embedded.schema.parse(value.decode(errors="replace").strip())
    except GenerationError as error:
        return f"The schema at {embedded.place} of the grammar is not met. {error}"
    return None


def _fault_offset(embedded: Embedded, value: bytes) -> int:
    """Where the repeated key or item begins, so that what comes before it is not written again."""
    try:
        if watcher := embedded.schema.watcher():
            watcher.after(value).finish()
    except Violation as violation:
        return violation.start
    return 0


_lark = lru_cache(maxsize=limits.CACHED_GRAMMARS)(Lark)
