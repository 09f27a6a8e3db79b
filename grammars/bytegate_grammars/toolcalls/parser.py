"""Parsing a reply as it grows.

Each `_step` method looks at the unread bytes, and returns False if it needs more. All state is in immutable
attributes, so a shallow copy is a fork. A subclass listens through the `on_` methods.
"""

from collections.abc import Callable
from typing import Any

from bytegate_grammars.errors import GenerationError
from bytegate_grammars.quoting import excerpt
from bytegate_grammars.toolcalls import patterns, wire
from bytegate_grammars.toolcalls.patterns import Pattern
from bytegate_grammars.toolcalls.plan import Plan
from bytegate_grammars.toolcalls.shapes import Value, parameters_of
from bytegate_grammars.toolcalls.syntax import Calls, Fields
from bytegate_grammars.toolcalls.tools import Tool
from bytegate_grammars.toolcalls.values import WORD_TYPES, escaped, from_raw, translate

Step = Callable[[Any], bool]

_LONGEST_WORD = len("false")


class Parser:
    tool: Tool
    calls: Calls
    fields: Fields
    value: Value

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        if plan.calls:
            self.calls = plan.calls
        if plan.calls and plan.calls.fields:
            self.fields = plan.calls.fields
        self.heads = plan.calls.heads if plan.calls and plan.tools else ()
        trigger = plan.inline_trigger if self.heads else None
        self.answer_end = patterns.until(trigger or plan.frame.suffix, space=bool(trigger))
        self.unread = b""
        self.offset = 0  # Of `unread` in the output, where a marker counts as its spelling.
        self.final = False
        self.thinking = self.has_thought = plan.block == "open"
        self.in_call = self.has_called = False
        self.key: str | None = None
        self.arguments = self.written = b""  # The call's JSON so far, and its last value as it was written.
        self.depth, self.quote, self.closer, self.is_text = 0, b"", "", False
        self.step: Step = Parser._open if self.thinking else Parser._begin

    def feed(self, piece: bytes, marker: bool = False) -> None:
        self.unread += b"\xff" + piece + b"\xfe" if marker else piece
        while self.unread and self.step(self):
            pass

    def end(self) -> None:
        """Reads what was held back because it might have been the start of something else."""
        self.final = True
        self.feed(b"")

    def on_thought(self, data: bytes) -> None: ...
    def on_text(self, data: bytes) -> None: ...
    def on_call(self, written_id: bytes | None) -> None: ...
    def on_value_start(self, is_json: bool) -> None: ...
    def on_written(self, data: bytes) -> None: ...
    def on_arguments(self, data: bytes) -> None: ...
    def on_value(self, text: str) -> None: ...
    def on_arguments_end(self) -> None: ...
    def on_call_end(self) -> None: ...

    # Reasoning and the answer

    def _begin(self) -> bool:
        block, prefix = self.plan.thinking, self.plan.frame.prefix
        opening = (block.open,) if block and not self.has_thought else ()
        starts = patterns.one_of(think=opening, call=self.heads, answer=(prefix,) if prefix else ())
        found = starts.match(self.unread, partial=not self.final)
        if found and found.partial:
            return False
        groups = found.groupdict() if found else {}
        # An answer in JSON may begin like a call.
        if groups.get("call") and (self.plan.output is None or groups["name"].decode() in self.plan.by_name):
            return self._start_call(found)
        if groups.get("think"):
            self.thinking = self.has_thought = True
            return self._go(Parser._thought_start, found.end())
        if groups.get("answer"):
            return self._go(Parser._answer_start, found.end())
        return self._go(Parser._answer_start)

    def _open(self) -> bool:
        trigger = (self.calls.trigger,) if self.plan.skips_thought else ()
        found = patterns.one_of(call=trigger).match(self.unread, partial=not self.final)
        if found and not found.partial:
            self.thinking = False
            return self._go(Parser._head)
        return not found and self._go(Parser._thought_start)

    def _thought_start(self) -> bool:
        return self._skip_space() and self._go(Parser._thought)

    def _thought(self) -> bool:
        assert self.plan.thinking
        found = self._pass_until(
            patterns.until(self.plan.thinking.close.strip(), space=True), self.on_thought
        )
        self.thinking = not found
        return bool(found) and self._go(Parser._begin, len(found))

    def _answer_start(self) -> bool:
        plan = self.plan
        if plan.exact_start:
            gap = wire.to_bytes(plan.gap(self.has_thought))
            if len(self.unread) < len(gap) and not self.final:
                return False
            return self._go(Parser._answer, len(gap) if self.unread.startswith(gap) else 0)
        follows = self.has_thought or plan.output or plan.frame.prefix
        return (not follows or self._skip_space()) and self._go(Parser._answer)

    def _answer(self) -> bool:
        found = self._pass_until(self.answer_end, self.on_text)
        return bool(found) and (
            self._go(Parser._over, len(found)) if self.plan.frame.suffix else self._go(Parser._head)
        )

    def _over(self) -> bool:
        return self._skip_space() and bool(self._expect(patterns.one_of(), "the end of the reply"))

    # Calls

    def _head(self) -> bool:
        self.in_call = True
        found = self._expect(patterns.one_of(call=self.heads), "a call")
        return bool(found) and self._start_call(found)

    def _start_call(self, head: Any) -> bool:
        name = head["name"].decode(errors="replace")
        if name not in self.plan.by_name:
            raise GenerationError(f"The model called {name!r}, but the tools are {list(self.plan.by_name)}.")
        self.tool, self.in_call, self.has_called = self.plan.by_name[name], True, True
        self.key, self.arguments = None, b""
        self.on_call(head.groupdict().get("id"))
        return self._go(Parser._field if self.calls.fields else Parser._value_start, head.end())

    def _call_end(self) -> bool:
        found = self._expect(patterns.one_of(end=(self.calls.end,)), "the end of the call")
        return bool(found) and self._end_call(found.end())

    def _end_call(self, length: int = 0) -> bool:
        self.in_call = False
        self.on_call_end()
        return self._go(Parser._between_calls, length)

    def _between_calls(self) -> bool:
        again, finish = self.calls.again, self.calls.finish.strip()
        ways = patterns.one_of(call=(again,) if again else (), finish=(finish,) if finish else ())
        found = self._expect(ways, "another call or the end of the reply")
        if not found:
            self.in_call = bool(self.unread.strip())
            return False
        self.in_call = False
        return (
            self._start_call(found) if found.groupdict().get("call") else self._go(Parser._over, found.end())
        )

    # Arguments

    def _field(self) -> bool:
        parameters, first = parameters_of(self.tool), self.key is None
        found = self._expect(patterns.field(self.fields, tuple(parameters.values), first), "an argument")
        if not found:
            return False
        if found["end"]:
            self._add(b"{}" if first else b"}")
            self.on_arguments_end()
            return self._end_call(found.end())
        self.key = found["key"].decode(errors="replace")
        value = parameters[self.key]
        if value is None:
            raise GenerationError(f"The model gave {self.tool.name!r} the unknown argument {self.key!r}.")
        self.value = value
        self._add(b'%s"%s": ' % (b"{" if first else b", ", escaped(found["key"])))
        self._take(found.end())
        declared = self.fields.before_text != self.fields.before
        if self.fields.after and found["text"] and (declared or "string" in value.types):
            return self._start_raw(self.fields.after, declared or value.types == {"string"})
        return self._go(Parser._value_start)

    def _value_start(self) -> bool:
        if not self._skip_space():
            return False
        quote = self.fields.notation.quote if self.calls.fields else '"'
        if len(quote) > 1 and (found := patterns.until(quote).match(self.unread, partial=True)):
            return not found.partial and self._take(found.end()) != b"" and self._start_raw(quote, True)
        self.written, self.depth, self.quote = b"", 0, b""
        self.on_value_start(quote == '"')
        return self._go(Parser._nested if self.unread[:1] in b"[{\"'" else Parser._scalar)

    def _scalar(self) -> bool:
        found = self._expect(patterns.SCALAR, "a value")
        return bool(found) and self._keep(found.end()) and self._value_end()

    def _nested(self) -> bool:
        quote = self.fields.notation.quote if self.calls.fields else '"'
        pattern = patterns.string_end(self.quote) if self.quote else patterns.structure(quote)
        found = pattern.search(self.unread, partial=True)
        if not found or found.partial:
            self._keep(found.start() if found else len(self.unread))
            return False
        if self.quote:
            self.quote = b"" if found[0] == self.quote else self.quote
        elif found[0] in b"[]{}":
            self.depth += 1 if found[0] in b"[{" else -1
        else:
            self.quote = found[0]
        return self._keep(found.end()) and (bool(self.depth or self.quote) or self._value_end())

    def _keep(self, length: int) -> bool:
        self.on_written(self.unread[:length])
        data = self._take(length)
        self.written += data
        if not self.calls.fields:
            self._add(data)
        return True

    def _value_end(self) -> bool:
        if not self.calls.fields:
            self.on_arguments_end()
            return self._go(Parser._call_end) if self.calls.end.strip() else self._end_call()
        text = translate(wire.from_bytes(self.written), self.fields.notation)
        self._add(wire.to_bytes(text))
        self.on_value(text)
        return self._go(Parser._field_end if self.fields.after else Parser._field)

    def _field_end(self) -> bool:
        found = self._expect(patterns.one_of(end=(self.fields.after,)), "the end of the argument")
        return bool(found) and self._go(Parser._field, found.end())

    def _start_raw(self, closer: str, is_text: bool) -> bool:
        self.written, self.closer, self.is_text = b"", closer, is_text
        self.on_value_start(False)
        self._add(b'"' * is_text)
        return self._go(Parser._raw)

    def _raw(self) -> bool:
        found = self._pass_until(patterns.until(self.closer), self._keep_raw)
        if not found:
            return False
        if self.is_text:
            self._add(b'"')
            self.on_value(f'"{wire.from_bytes(escaped(self.written))}"')
        else:
            text = from_raw(wire.from_bytes(self.written), self.fields.notation, self.value.fault)
            self._add(wire.to_bytes(text))
            self.on_value(text)
        return self._go(Parser._field, len(found))

    def _keep_raw(self, data: bytes) -> None:
        self.written += data
        if self.is_text:
            self._add(escaped(data))
        elif len(self.written) > _LONGEST_WORD and self.value.types <= {"string", *WORD_TYPES}:
            self.is_text = True
            self._add(b'"' + escaped(self.written))

    def _add(self, json: bytes) -> None:
        self.arguments += json
        self.on_arguments(json)

    # Moving on

    def _go(self, step: Step, length: int = 0) -> bool:
        self._take(length)
        self.step = step
        return True

    def _take(self, length: int) -> bytes:
        data, self.unread = self.unread[:length], self.unread[length:]
        self.offset += length - 2 * data.count(0xFF)
        return data

    def _skip_space(self) -> bool:
        self._take(len(self.unread) - len(self.unread.lstrip()))
        return bool(self.unread)

    def _pass_until(self, pattern: Pattern, listener: Callable[[bytes], None]) -> bytes:
        """Hands over all that comes before a match, or before what may become one. Returns the match."""
        found = pattern.search(self.unread, partial=not self.final)
        if length := found.start() if found else len(self.unread):
            listener(self.unread[:length])
            self._take(length)
        return found[0] if found and not found.partial else b""

    def _expect(self, pattern: Pattern, what: str) -> Any:
        found = pattern.match(self.unread, partial=True)
        if found is None:
            seen = excerpt(wire.spelled(wire.from_bytes(self.unread)))
            raise GenerationError(f"Expected {what} at byte {self.offset} of the reply, but found {seen}.")
        return None if found.partial else found
