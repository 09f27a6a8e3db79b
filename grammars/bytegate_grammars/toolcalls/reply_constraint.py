"""The constraint on a whole reply: reasoning, then an answer or calls."""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from bytegate_grammars.constraint import Constraint, Deferred, Markers, Watcher
from bytegate_grammars.errors import GenerationError, blaming
from bytegate_grammars.json_text import pointer_to
from bytegate_grammars.quoting import literal
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.argument_grammar import FieldsGrammar
from bytegate_grammars.toolcalls.collector import Collector
from bytegate_grammars.toolcalls.marked_writer import ANY, ANY_SPACE, SPACE, MarkedWriter
from bytegate_grammars.toolcalls.parser import ReplyParser
from bytegate_grammars.toolcalls.reply import Reply
from bytegate_grammars.toolcalls.syntax import Calls, ReplySpec, Thinking, lead_text, trigger_of
from bytegate_grammars.toolcalls.tools import Tool
from bytegate_grammars.toolcalls.watcher import ReplyWatcher

_WITHOUT_OUR_TAGS = f"{ANY} & ~({ANY} /<\\/?tool_(call|response)/ {ANY})"
_JSON_LEXEME = re.compile(r'"[^"]*"(?:: ?)?|, ?|\S')


class ReplyConstraint(Constraint[Reply]):
    """Its markers are those of one vocabulary, whose grammar it writes once."""

    def __init__(self, spec: ReplySpec, vocab: Markers) -> None:
        self.spec = spec
        self.shape = spec.output.shape if spec.output else None
        made = _ReplyGrammar(spec, vocab)
        self._grammar, self._token_ids = made.grammar, made.writer.token_ids
        self._loose, self._is_watched = made.loose, made.is_watched or bool(made.deferred)
        self.deferred = tuple(dict.fromkeys(made.deferred))

    def grammar_for(self, vocab: Markers) -> str:
        same = all(vocab.marker_id(name) == token for name, token in self._token_ids.items())
        return self._grammar if same else _ReplyGrammar(self.spec, vocab).grammar

    def parse(self, text: str) -> Reply:
        """From text in which markers are spelled out. `ChatFormat.parse` is exact where that is ambiguous."""
        return self._collect(text).reply(complete=True)

    def partial(self, text: str) -> Reply:
        return self._collect(text).reply(complete=False)

    def json_start(self, output: bytes) -> int | None:
        finder = _JsonFinder(self._spelled_spec)
        try:
            finder.feed(output)
        except GenerationError:  # Text that spells a marker misled it.
            return None
        if finder.has_called or finder.start is None or self.spec.output is None:
            return finder.start if finder.has_called else None
        inner = self.spec.output.json_start(output[finder.start :])
        return None if inner is None else finder.start + inner

    def watcher(self) -> Watcher | None:
        return ReplyWatcher(self.spec, self._loose) if self._is_watched else None

    def _collect(self, text: str) -> Collector:
        collector = Collector(self._spelled_spec, lambda index, written: written or secrets.token_hex(5)[:9])
        collector.feed(text.encode())
        return collector

    @cached_property
    def _spelled_spec(self) -> ReplySpec:
        return replace(self.spec, frame=_spelled(self.spec.frame), calls=_spelled(self.spec.calls))


class _JsonFinder(ReplyParser):
    start: int | None = None  # Of the answer, or of the JSON in a call that is being written.

    def on_text(self, data: bytes) -> None:
        self.start = self.offset if self.start is None else self.start

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        self.start = self.offset if is_json else None

    def on_value(self, text: object = None) -> None:
        self.start = None

    on_call = on_arguments_end = on_value  # type: ignore[assignment]


class _ReplyGrammar:
    def __init__(self, spec: ReplySpec, vocab: Markers) -> None:
        self.spec = spec
        self.writer = writer = MarkedWriter(vocab, spec.calls.id_pattern if spec.calls else "")
        self.deferred = list(spec.output.deferred if spec.output else ())
        self.loose: set[tuple[str, str | None]] = set()
        self.is_watched = any(
            each and each.watcher() for each in (spec.output, *(tool.json for tool in spec.tools))
        )
        free = spec.output is None and not spec.required and not spec.frame.prefix
        self.space = ANY_SPACE if free else SPACE  # Where text is free, all whitespace is the text's too.
        calls = [self._calls(spec.calls)] if spec.calls and spec.tools else []

        def body(has_thought: bool) -> str:
            return writer.either(calls + ([] if spec.required else [self._answer(has_thought)]))

        if not (thinking := spec.thinking):
            ways = [body(False)]
        elif spec.block == "open":
            ways = [f"{self._thought(thinking)} {body(True)}"]
            ways += [self._calls(spec.calls, at_once=True)] if spec.calls and spec.skips_thought else []
        else:
            opening = writer.through(self.space, thinking.open.strip())
            ways = [f"{opening} {self._thought(thinking)} {body(True)}", body(False)]
        self.grammar = writer.grammar(" | ".join(ways))

    def _thought(self, thinking: Thinking) -> str:
        writer, close, budget = self.writer, thinking.close.strip(), self.spec.budget
        if budget is None:
            return writer.through(ANY, close)
        self.deferred.append(Deferred("", "thinking"))
        lead, rest = lead_text(close)
        unclosed = f"/(?s:.+)/ & ~({ANY} {literal(lead)} {ANY})" if lead else ANY
        # At the limit the engine ends the first lexeme that is still alive, so that one must lack the close.
        ways = [
            f"{writer.rule(writer.terminal(unclosed), options=f'[max_tokens={budget}]')} {writer.text(close)}"
        ]
        if lead:
            closed = writer.rule(
                writer.terminal(f"{ANY} {literal(lead)}"), options=f"[max_tokens={budget}, lazy]"
            )
            ways.append(f"{closed} {writer.text(rest)}")
        return writer.either(ways)

    def _answer(self, has_thought: bool) -> str:
        spec, writer = self.spec, self.writer
        body = (
            writer.inline(spec.output.grammar_for(writer)) if spec.output else writer.terminal(self._text())
        )
        body += f" ({writer.text(spec.frame.suffix)})?" if spec.frame.suffix else ""
        if prefix := spec.frame.prefix:
            return f"{writer.through(SPACE, prefix) if has_thought else writer.text(prefix)} {body}"
        if spec.exact_start:
            return f"{writer.text(spec.gap(has_thought))} {body}"
        # Whitespace must commit the model neither to reasoning nor to a call.
        return f"{writer.terminal(SPACE)} {body}" if spec.output else body

    def _text(self) -> str:
        calls = self.spec.calls
        if calls and calls.is_ours:
            return _WITHOUT_OUR_TAGS
        if not calls or self.spec.tools or self.spec.frame.prefix or marked_text.OPEN in calls.trigger:
            return ANY  # A call's trigger, where there is one, wins over this as soon as it is whole.
        return f"{ANY} & ~({ANY_SPACE if calls.bare else ANY} {literal(calls.trigger)} {ANY})"

    def _calls(self, calls: Calls, at_once: bool = False) -> str:
        writer, spec = self.writer, self.spec
        before = self._text() if spec.inline_trigger and not spec.required and not at_once else self.space
        firsts = []
        for head in calls.heads:
            if calls.bare and spec.output and not spec.required:
                firsts.append(f"{writer.terminal(SPACE)} {self._each_tool(calls, head, self._like_json)}")
                continue
            trigger = trigger_of(head)
            start = writer.through(ANY_SPACE if at_once else before, trigger) if trigger else ""
            firsts.append(f"{start} {self._named(calls, head.lstrip().removeprefix(trigger))}")
        more = f"({self._named(calls, calls.again)})*" if calls.again else ""
        finish = calls.finish.rstrip()
        space = writer.terminal(SPACE) if finish != calls.finish or (more and not finish) else ""
        ending = writer.text(finish) if calls.needs_finish else f"({writer.text(finish)})?"
        return writer.rule(f"{writer.either(firsts)} {more} {ending} {space}")

    def _named(self, calls: Calls, head: str) -> str:
        before, name, after = head.partition(marked_text.NAME)
        return f"{self.writer.text(before)} {self._each_tool(calls, name + after, self.writer.text)}"

    def _each_tool(self, calls: Calls, head: str, write: Callable[[str], str]) -> str:
        ways = [
            f"{write(head.replace(marked_text.NAME, tool.alias))} {rule}"
            for tool, rule in self._arguments.items()
        ]
        return f"{self.writer.either(ways)} {self.writer.text(calls.end)}"

    def _like_json(self, text: str) -> str:
        """The lexer never goes back, so a call that begins like the answer must split as the answer does."""
        return " ".join(map(self.writer.text, _JSON_LEXEME.findall(text)))

    @cached_property
    def _arguments(self) -> dict[Tool, str]:
        return {tool: self._arguments_of(tool) for tool in self.spec.tools}

    @blaming("tools")
    def _arguments_of(self, tool: Tool) -> str:
        calls, checks = self.spec.calls, list(tool.json.deferred)
        assert calls
        if calls.fields:
            fields = FieldsGrammar(tool, calls.fields, self.writer)
            for key, keywords in fields.loose.items():
                self.loose.update((tool.name, key) for _ in keywords)
                checks += [
                    Deferred("" if key is None else f"/properties{pointer_to(key)}", word)
                    for word in keywords
                ]
            rule = fields.expression
        else:
            spaced = tool.json if calls.whitespace == "spaced" else tool.json.at(whitespace=calls.whitespace)
            rule = self.writer.inline(spaced.grammar)
        self.deferred += [Deferred(f"{tool.name}#{check.pointer}", check.keyword) for check in checks]
        return rule


def _spelled(syntax: Any) -> Any:
    if not isinstance(syntax, tuple):
        return marked_text.spelled(syntax) if isinstance(syntax, str) else syntax
    return getattr(type(syntax), "_make", tuple)(map(_spelled, syntax))
