"""The constraint on a whole reply (reasoning, then an answer or calls): its grammar, and its watcher."""

import codecs
import re
import secrets
from collections.abc import Callable, Container
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

from bytegate_grammars.constraint import Constraint, Deferred, JsonPart, Markers, Violation, Watcher
from bytegate_grammars.errors import GenerationError, blaming
from bytegate_grammars.escaping import excerpt, literal
from bytegate_grammars.guards import compiling
from bytegate_grammars.json_text import pointer_to
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.arguments import FieldsGrammar, object_grammar
from bytegate_grammars.toolcalls.marked_text import ANY, ANY_SPACE, GAP, SPACE, MarkedWriter, with_gaps
from bytegate_grammars.toolcalls.parser import Collector, ReplyParser
from bytegate_grammars.toolcalls.reply import Reply
from bytegate_grammars.toolcalls.syntax import Calls, ReplySpec, Thinking, trigger_of
from bytegate_grammars.toolcalls.tools import Tool

_WITHOUT_OUR_TAGS = f"{ANY} & ~({ANY} /<\\/?tool_(call|response)/ {ANY})"
_JSON_LEXEME = re.compile(r'"[^"]*"(?:: ?)?|, ?|\S')


class ReplyConstraint(Constraint[Reply]):
    """Its markers are those of one vocabulary, whose grammar it writes once."""

    def __init__(self, spec: ReplySpec, vocab: Markers) -> None:
        self.spec = spec
        self.shape = spec.output.shape if spec.output else None
        made = _ReplyGrammar(spec, vocab)
        self._grammar, self._token_ids = made.grammar, made.writer.token_ids
        self._loose, self.deferred = made.loose, tuple(dict.fromkeys(made.deferred))
        self._is_watched = bool(self.deferred) or any(part.watcher() for part in spec.parts)
        self.forces_little = all(part.forces_little for part in spec.parts)
        self.needs_source = any(part.needs_source for part in spec.parts)
        self.holds_source = any(part.holds_source for part in spec.parts)
        may_answer = spec.output and not (spec.required or spec.frame.prefix)
        if may_answer and spec.tools and spec.calls and not spec.calls.bare:
            self.call_openings = [marked_text.spelled(trigger_of(head)).encode() for head in spec.calls.heads]

    def grammar_for(self, vocab: Markers) -> str:
        same = all(vocab.marker_id(name) == token for name, token in self._token_ids.items())
        return self._grammar if same else _ReplyGrammar(self.spec, vocab).grammar

    def parse(self, text: str) -> Reply:
        """From text in which markers are spelled out. `ChatFormat.parse` is exact where that is ambiguous."""
        return self._collect(text).reply(complete=True)

    def partial(self, text: str) -> Reply:
        return self._collect(text).reply(complete=False)

    def json_at(self, output: bytes) -> JsonPart | None:
        finder = _JsonFinder(self._spelled_spec)
        try:
            finder.feed(output)
        except GenerationError:  # Text that spells a marker misled it.
            return None
        if finder.start is not None and finder.has_called:
            plan, calls = finder.tool.json.plan, finder.calls
            if finder.key is not None:
                return JsonPart(finder.start, plan, (finder.key,))
            return JsonPart(finder.start, plan, closing=(calls.end + calls.finish).encode())
        if finder.start is None or self.spec.output is None:
            return None
        inner = self.spec.output.json_at(output[finder.start :])
        return inner and inner._replace(start=finder.start + inner.start)

    def watcher(self) -> Watcher | None:
        return _ReplyWatcher(self.spec, self._loose) if self._is_watched else None

    def _collect(self, text: str) -> Collector:
        collector = Collector(self._spelled_spec, lambda index, written: written or secrets.token_hex(5)[:9])
        collector.feed(text.encode())
        return collector

    @cached_property
    def _spelled_spec(self) -> ReplySpec:
        return replace(self.spec, frame=_spelled(self.spec.frame), calls=_spelled(self.spec.calls))


class _ReplyGrammar:
    """The `grammar` of a reply, and the checks that it leaves to the watcher."""

    @compiling()
    def __init__(self, spec: ReplySpec, vocab: Markers) -> None:
        self.spec = spec
        self.writer = writer = MarkedWriter(vocab, spec.calls.id_pattern if spec.calls else "")
        self.deferred = list(spec.output.deferred if spec.output else ())
        self.loose: set[tuple[str, str | None]] = set()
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
        lead, rest = marked_text.lead_text(close)
        unclosed = f"/(?s:.+)/ & ~({ANY} {literal(lead)} {ANY})" if lead else ANY
        # At the limit the engine ends the first lexeme that is still alive, so that one must lack the close.
        cut_off = writer.rule(writer.terminal(unclosed), options=f"[max_tokens={budget}]")
        ways = [f"{cut_off} {writer.text(close)}"]
        if lead:
            text = writer.terminal(f"{ANY} {literal(lead)}")
            closed = writer.rule(text, options=f"[max_tokens={budget}, lazy]")
            ways.append(f"{closed} {writer.text(rest)}")
        return writer.either(ways)

    def _answer(self, has_thought: bool) -> str:
        spec, writer = self.spec, self.writer
        output = spec.output
        body = writer.inline(output.grammar_for(writer)) if output else writer.terminal(self._text())
        body += f" ({writer.text(spec.frame.suffix)})?" if spec.frame.suffix else ""
        if prefix := spec.frame.prefix:
            is_exact = prefix.startswith(marked_text.OPEN) and not has_thought
            return f"{writer.text(prefix) if is_exact else writer.through(SPACE, prefix)} {body}"
        if spec.exact_start:
            return f"{writer.text(spec.gap(has_thought))} {body}"
        # Whitespace must commit the model neither to reasoning nor to a call.
        return self._wrapped(f"{writer.terminal(SPACE)} {body}" if spec.output else body)

    def _text(self) -> str:
        """A terminal for free text, which may not spell the start of a call that cannot be made."""
        calls = self.spec.calls
        if calls and calls.is_ours:
            return _WITHOUT_OUR_TAGS
        if not calls or self.spec.tools or self.spec.frame.prefix or marked_text.OPEN in calls.trigger:
            return ANY  # A call's trigger, where there is one, wins over this as soon as it is whole.
        if calls.bare:
            return f"{ANY} & ~({ANY_SPACE} {_in_any_layout(calls.trigger)} {ANY})"
        return f"{ANY} & ~({ANY} {literal(calls.trigger)} {ANY})"

    def _wrapped(self, body: str) -> str:
        """`body`, with or without each tag of the frame's wrapper."""
        writer, (opening, closing) = self.writer, self.spec.wrapper
        if opening:
            body = f"({writer.through(SPACE, opening)})? {body}"
        return f"{body} ({writer.text(closing + GAP)})?" if closing else body

    def _calls(self, calls: Calls, at_once: bool = False) -> str:
        """All the calls of a reply, with any text around them. `at_once` allows none before the first."""
        writer, spec = self.writer, self.spec
        has_text_before = spec.inline_trigger and not spec.required and not at_once
        if has_text_before and spec.frame.prefix:
            later = self._block(calls._replace(heads=(calls.after_answer,)), ANY)
            alone = self._block(calls, self.space)
            first = writer.either([alone, f"{writer.through(SPACE, spec.frame.prefix)} {later}"])
        elif has_text_before:
            first = self._block(calls, self._text())
        else:
            first = self._block(calls, ANY_SPACE if at_once else self.space)
        if spec.has_text_between_calls:
            return writer.rule(f"{first} {self._block(calls, ANY)}* {self._wrapped(writer.terminal(ANY))}")
        return writer.rule(f"{first} {writer.text(GAP)}")

    def _block(self, calls: Calls, before: str) -> str:
        """The terminal `before`, a trigger, and the calls that follow from that one trigger."""
        writer, spec = self.writer, self.spec
        firsts = []
        for head in calls.heads:
            if calls.bare and spec.output and not spec.required:
                firsts.append(f"{writer.terminal(SPACE)} {self._each_tool(calls, head, self._like_json)}")
                continue
            trigger = trigger_of(head)
            if calls.bare:
                start = writer.rule(writer.terminal(f"{before} {_in_any_layout(trigger)}"), options="[lazy]")
            else:
                start = writer.through(before, trigger) if trigger else ""
            rest = with_gaps(head).removeprefix(with_gaps(trigger) or GAP)
            firsts.append(f"{start} {self._named(calls, rest + GAP)}")
        more = ""
        if calls.again and not (spec.has_text_between_calls and calls.repeats_trigger):
            more = f"({self._named(calls, with_gaps(calls.again) + GAP)})*"
        finish = writer.loosely(calls.finish)
        finish = finish if calls.needs_finish else f"({finish})?"
        return writer.rule(f"{writer.either(firsts)} {more} {finish}")

    def _named(self, calls: Calls, head: str) -> str:
        before, name, after = head.partition(marked_text.NAME)
        return f"{self.writer.text(before)} {self._each_tool(calls, name + after, self.writer.text)}"

    def _each_tool(self, calls: Calls, head: str, write: Callable[[str], str]) -> str:
        rules = self._arguments.items()
        ways = [f"{write(head.replace(marked_text.NAME, tool.alias))} {rule}" for tool, rule in rules]
        return f"{self.writer.either(ways)} {self.writer.loosely(calls.end)}"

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
                for keyword in keywords:
                    self.loose.add((tool.name, key))
                    checks.append(Deferred("" if key is None else pointer_to("properties", key), keyword))
            rule = fields.expression
        else:
            rule = self.writer.inline(object_grammar(tool))
        self.deferred += [Deferred(f"{tool.name}#{check.pointer}", check.keyword) for check in checks]
        return rule


class _JsonFinder(ReplyParser):
    start: int | None = None  # Of the answer, or of the JSON in a call that is being written.

    def on_text(self, data: bytes) -> None:
        self.start = self.offset if self.start is None else self.start

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        is_number = self.key is not None and self.unread[:1].isdigit()
        self.start = self.offset if is_json or (is_number and not is_streamed) else None

    def on_value(self, text: object = None) -> None:
        self.start = None

    on_call = on_arguments_end = on_value  # type: ignore[assignment]


class _ReplyWatcher(ReplyParser):
    """A `Watcher` over the whole reply. It hands the answer, or a call's JSON, to that constraint's watcher.

    `loose` holds (tool, key) for the fields to validate as they close, and (tool, None) for whole calls.
    """

    def __init__(self, spec: ReplySpec, loose: Container[tuple[str, str | None]]) -> None:
        super().__init__(spec)
        self._loose = loose
        self._inner: Watcher | None = None
        # Where stretches of the inner watcher's text start, there and here, and if their bytes are equal.
        self._places: tuple[tuple[int, int, bool], ...] = ()
        self._held_call: int | None = None  # Where a call or a value starts that is checked when it ends.
        self._held_value: int | None = None
        self._tokens_left = spec.budget
        self._overflow = b""  # Part of a character of the reasoning, or of its end once the budget is spent.

    @property
    def settled(self) -> int:
        held = [place for place in (self._held_call, self._held_value) if place is not None]
        if self._inner is not None and (not self.has_called or self._inner.settled < len(self.arguments)):
            held.append(self._place(self._inner.settled))
        return min(held, default=self.offset)

    def after(self, piece: bytes, marker: bool = False) -> "_ReplyWatcher":
        twin = self._fork()
        if self.thinking and self._tokens_left is not None:
            twin._spend(piece, marker)
        twin.feed(piece, marker)
        return twin

    def finish(self) -> None:
        twin = self._fork()
        twin.end()
        if not twin.has_called:
            twin.on_text(b"")
            twin._feed_inner(None)

    def fail(self, message: str) -> NoReturn:
        raise Violation(message, self.settled)

    def on_thought_start(self) -> None:
        if self.unread and self._tokens_left is not None:  # The token that opened the block reaches into it.
            self._spend(self.unread, marker=False)

    def on_text(self, data: bytes) -> None:
        if self.spec.output is None:
            return
        if not self._places:
            self._inner, self._places = self.spec.output.watcher(), ((0, self.offset, True),)
        for index, part in enumerate(data.replace(b"\xfe", b"\xff").split(b"\xff")):
            self._feed_inner(part, marker=bool(index % 2))

    def on_call(self, written_id: bytes | None) -> None:
        self._inner, self._places = self.tool.json.watcher(), ((0, self.offset, False),)
        self._held_call = self.offset if (self.tool.name, None) in self._loose else None

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        self._places = (*self._places, (len(self.arguments), self.offset, is_json))
        is_loose = self.key is not None and (self.tool.name, self.key) in self._loose
        self._held_value = self.offset if is_loose or (self._inner and not is_streamed) else None

    def on_arguments(self, data: bytes) -> None:
        self._feed_inner(data)

    def on_value(self, text: bytes) -> None:
        if (self.tool.name, self.key) in self._loose and not self.value.accepts(text.decode()):
            message = f"{excerpt(text.decode())} is not a valid {self.key!r} for {self.tool.name!r}"
            raise Violation(message, self._held_value or 0)
        self._held_value = None

    def on_arguments_end(self) -> None:
        self._feed_inner(None)
        if self._held_call is not None:
            try:
                self.tool.arguments(self.arguments.decode())
            except GenerationError as error:
                raise Violation(str(error), self._held_call) from None
        self._held_call = self._held_value = None

    def _fork(self) -> "_ReplyWatcher":
        twin = object.__new__(_ReplyWatcher)
        twin.__dict__.update(self.__dict__)
        return twin

    def _spend(self, piece: bytes, marker: bool) -> None:
        """The engine counts tokens only as it consumes them, and would cut a character in half."""
        assert self.spec.thinking and self._tokens_left is not None
        self._overflow += piece
        if marker:
            self._tokens_left = None
        elif self._tokens_left:
            self._tokens_left -= 1
            _, whole = codecs.utf_8_decode(self._overflow, "ignore", False)
            self._overflow = part = self._overflow[whole:]
            size = (
                f"{part[0]:b}".index("0") if part else 0
            )  # The ones that begin a character count its bytes.
            if size - len(part) > self._tokens_left:
                self.fail("the thinking budget would end inside this character")
        else:
            close = marked_text.to_bytes(self.spec.thinking.close.strip())
            if not (close.startswith(self._overflow) or self._overflow.startswith(close)):
                self.fail("the thinking budget is spent")

    def _place(self, inner_offset: int) -> int:
        """Where an offset of the inner watcher lies in the output."""
        inner, outer, is_same = next(place for place in reversed(self._places) if place[0] <= inner_offset)
        return outer + inner_offset - inner if is_same else outer

    def _feed_inner(self, data: bytes | None, marker: bool = False) -> None:
        """None ends the inner watcher's text."""
        try:
            if self._inner is not None and data is None:
                self._inner.finish()
                self._inner = None
            elif self._inner is not None and data:
                self._inner = self._inner.after(data, marker)
        except Violation as violation:
            raise Violation(str(violation), self._place(violation.start)) from None


def _in_any_layout(json: str) -> str:
    """A terminal for the start of some JSON."""
    return f" {ANY_SPACE} ".join(map(literal, with_gaps(json).lstrip(GAP).split(GAP)))


def _spelled(syntax: Any) -> Any:
    """Nested tuples of marked text, with each marker as its spelling."""
    if not isinstance(syntax, tuple):
        return marked_text.spelled(syntax) if isinstance(syntax, str) else syntax
    return getattr(type(syntax), "_make", tuple)(map(_spelled, syntax))
