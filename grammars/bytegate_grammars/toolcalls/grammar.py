"""The constraint on a whole reply: reasoning, then an answer or calls."""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from bytegate_grammars.constraint import Constraint, Deferred, Markers, Watcher
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.json_text import pointer_to
from bytegate_grammars.quoting import literal
from bytegate_grammars.toolcalls import wire
from bytegate_grammars.toolcalls.checker import Checker
from bytegate_grammars.toolcalls.collector import Collector
from bytegate_grammars.toolcalls.fields import FieldsGrammar
from bytegate_grammars.toolcalls.parser import Parser
from bytegate_grammars.toolcalls.plan import Plan
from bytegate_grammars.toolcalls.reply import Reply
from bytegate_grammars.toolcalls.rules import ANY, ANY_SPACE, SPACE, Rules
from bytegate_grammars.toolcalls.syntax import Calls, Thinking, lead_text, trigger_of
from bytegate_grammars.toolcalls.tools import Tool

_JSON_LEXEME = re.compile(r'"[^"]*"(?:: ?)?|, ?|\S')


class ReplyConstraint(Constraint[Reply]):
    """Its markers are those of one vocabulary, whose grammar it writes once."""

    def __init__(self, plan: Plan, vocab: Markers) -> None:
        self.plan = plan
        self.shape = plan.output.shape if plan.output else None
        writer = _Writer(plan, vocab)
        self._grammar, self._token_ids = writer.grammar, writer.rules.token_ids
        self._loose, self._is_watched = writer.loose, writer.is_watched or bool(writer.deferred)
        self.deferred = tuple(dict.fromkeys(writer.deferred))

    def grammar_for(self, vocab: Markers) -> str:
        same = all(vocab.marker_id(name) == token for name, token in self._token_ids.items())
        return self._grammar if same else _Writer(self.plan, vocab).grammar

    def parse(self, text: str) -> Reply:
        """From text in which markers are spelled out. `ChatFormat.parse` is exact where that is ambiguous."""
        return self._collect(text).reply(complete=True)

    def partial(self, text: str) -> Reply:
        return self._collect(text).reply(complete=False)

    def json_start(self, output: bytes) -> int | None:
        finder = _JsonFinder(self._spelled_plan)
        try:
            finder.feed(output)
        except GenerationError:  # Text that spells a marker misled it.
            return None
        if finder.has_called or finder.start is None or self.plan.output is None:
            return finder.start if finder.has_called else None
        inner = self.plan.output.json_start(output[finder.start :])
        return None if inner is None else finder.start + inner

    def watcher(self) -> Watcher | None:
        return Checker(self.plan, self._loose) if self._is_watched else None

    def _collect(self, text: str) -> Collector:
        collector = Collector(self._spelled_plan, lambda index, written: written or secrets.token_hex(5)[:9])
        collector.feed(text.encode())
        return collector

    @cached_property
    def _spelled_plan(self) -> Plan:
        return replace(self.plan, frame=_spelled(self.plan.frame), calls=_spelled(self.plan.calls))


class _JsonFinder(Parser):
    start: int | None = None  # Of the answer, or of the JSON in a call that is being written.

    def on_text(self, data: bytes) -> None:
        self.start = self.offset if self.start is None else self.start

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        self.start = self.offset if is_json else None

    def on_value(self, text: object = None) -> None:
        self.start = None

    on_call = on_arguments_end = on_value  # type: ignore[assignment]


class _Writer:
    def __init__(self, plan: Plan, vocab: Markers) -> None:
        self.plan = plan
        self.rules = rules = Rules(vocab, plan.calls.id_pattern if plan.calls else "")
        self.deferred = list(plan.output.deferred if plan.output else ())
        self.loose: set[tuple[str, str | None]] = set()
        self.is_watched = any(
            each and each.watcher() for each in (plan.output, *(tool.json for tool in plan.tools))
        )
        free = plan.output is None and not plan.required and not plan.frame.prefix
        self.space = ANY_SPACE if free else SPACE  # Where text is free, all whitespace is the text's too.
        calls = [self._calls(plan.calls)] if plan.calls and plan.tools else []

        def body(has_thought: bool) -> str:
            return rules.either(calls + ([] if plan.required else [self._answer(has_thought)]))

        if not (thinking := plan.thinking):
            ways = [body(False)]
        elif plan.block == "open":
            ways = [f"{self._thought(thinking)} {body(True)}"]
            ways += [self._calls(plan.calls, at_once=True)] if plan.calls and plan.skips_thought else []
        else:
            opening = rules.through(self.space, thinking.open.strip())
            ways = [f"{opening} {self._thought(thinking)} {body(True)}", body(False)]
        self.grammar = rules.grammar(" | ".join(ways))

    def _thought(self, thinking: Thinking) -> str:
        rules, close, budget = self.rules, thinking.close.strip(), self.plan.budget
        if budget is None:
            return rules.through(ANY, close)
        self.deferred.append(Deferred("", "thinking"))
        lead, rest = lead_text(close)
        unclosed = f"/(?s:.+)/ & ~({ANY} {literal(lead)} {ANY})" if lead else ANY
        # At the limit the engine ends the first lexeme that is still alive, so that one must lack the close.
        ways = [f"{rules.rule(rules.terminal(unclosed), f'[max_tokens={budget}]')} {rules.text(close)}"]
        if lead:
            closed = rules.rule(rules.terminal(f"{ANY} {literal(lead)}"), f"[max_tokens={budget}, lazy]")
            ways.append(f"{closed} {rules.text(rest)}")
        return rules.either(ways)

    def _answer(self, has_thought: bool) -> str:
        plan, rules = self.plan, self.rules
        body = rules.inline(plan.output.grammar_for(rules)) if plan.output else rules.terminal(self._text())
        if prefix := plan.frame.prefix:
            suffix = f"{rules.text(plan.frame.suffix)}?" if plan.frame.suffix else ""
            return f"{rules.through(SPACE, prefix) if has_thought else rules.text(prefix)} {body} {suffix}"
        if plan.exact_start:
            return f"{rules.text(plan.gap(has_thought))} {body}"
        # Whitespace must commit the model neither to reasoning nor to a call.
        return f"{rules.terminal(SPACE)} {body}" if plan.output else body

    def _text(self) -> str:
        calls = self.plan.calls
        if not calls or self.plan.tools or self.plan.frame.prefix or wire.OPEN in calls.trigger:
            return ANY  # A call's trigger, where there is one, wins over this as soon as it is whole.
        return f"{ANY} & ~({ANY_SPACE if calls.bare else ANY} {literal(calls.trigger)} {ANY})"

    def _calls(self, calls: Calls, at_once: bool = False) -> str:
        rules, plan = self.rules, self.plan
        before = ANY if plan.inline_trigger and not plan.required and not at_once else self.space
        firsts = []
        for head in calls.heads:
            if calls.bare and plan.output and not plan.required:
                firsts.append(f"{rules.terminal(SPACE)} {self._each_tool(calls, head, self._like_json)}")
                continue
            trigger = trigger_of(head)
            start = rules.through(ANY_SPACE if at_once else before, trigger) if trigger else ""
            firsts.append(f"{start} {self._named(calls, head.lstrip().removeprefix(trigger))}")
        more = f"({self._named(calls, calls.again)})*" if calls.again else ""
        finish = calls.finish.rstrip()
        space = rules.terminal(SPACE) if finish != calls.finish or (more and not finish) else ""
        ending = rules.text(finish) if calls.needs_finish else f"({rules.text(finish)})?"
        return rules.rule(f"{rules.either(firsts)} {more} {ending} {space}")

    def _named(self, calls: Calls, head: str) -> str:
        before, name, after = head.partition(wire.NAME)
        return f"{self.rules.text(before)} {self._each_tool(calls, name + after, self.rules.text)}"

    def _each_tool(self, calls: Calls, head: str, write: Callable[[str], str]) -> str:
        ways = [
            f"{write(head.replace(wire.NAME, tool.name))} {rule}" for tool, rule in self._arguments.items()
        ]
        return f"{self.rules.either(ways)} {self.rules.text(calls.end)}"

    def _like_json(self, text: str) -> str:
        """The lexer never goes back, so a call that begins like the answer must split as the answer does."""
        return " ".join(map(self.rules.text, _JSON_LEXEME.findall(text)))

    @cached_property
    def _arguments(self) -> dict[Tool, str]:
        return {tool: self._arguments_of(tool) for tool in self.plan.tools}

    def _arguments_of(self, tool: Tool) -> str:
        calls, checks = self.plan.calls, list(tool.json.deferred)
        assert calls
        if calls.heads[0].replace(wire.NAME, tool.name).strip() == self.plan.frame.prefix.strip():
            raise ConstraintError(f"This model begins its answers with {tool.name!r}: rename that tool.")
        if calls.fields:
            fields = FieldsGrammar(tool, calls.fields, self.rules)
            for key, keywords in fields.loose.items():
                self.loose.update((tool.name, key) for _ in keywords)
                checks += [
                    Deferred("" if key is None else f"/properties{pointer_to(key)}", word)
                    for word in keywords
                ]
            rule = fields.expression
        else:
            spaced = tool.json if calls.whitespace == "spaced" else tool.json.at(whitespace=calls.whitespace)
            rule = self.rules.inline(spaced.grammar)
        self.deferred += [Deferred(f"{tool.name}#{check.pointer}", check.keyword) for check in checks]
        return rule


def _spelled(syntax: Any) -> Any:
    if not isinstance(syntax, tuple):
        return wire.spelled(syntax) if isinstance(syntax, str) else syntax
    return getattr(type(syntax), "_make", tuple)(map(_spelled, syntax))
