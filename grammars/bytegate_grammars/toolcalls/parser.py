"""Parsing a reply as it grows: reasoning, then an answer or calls. Subclasses listen in `on_` methods."""

from typing import Any

from bytegate_grammars.toolcalls import patterns, wire
from bytegate_grammars.toolcalls.arguments import ArgumentsParser
from bytegate_grammars.toolcalls.plan import Plan
from bytegate_grammars.toolcalls.syntax import FALLBACK


class Parser(ArgumentsParser):
    def __init__(self, plan: Plan) -> None:
        super().__init__(Parser._open if plan.block == "open" else Parser._begin)
        self.plan, self.calls = plan, plan.calls or FALLBACK
        self.heads = self.calls.heads if plan.tools else ()
        trigger = plan.inline_trigger if self.heads else None
        self.answer_end = patterns.until(trigger or plan.frame.suffix, space=bool(trigger))
        self.thinking = self.has_thought = plan.block == "open"
        self.in_call = self.has_called = False

    def on_thought_start(self) -> None: ...
    def on_thought(self, data: bytes) -> None: ...
    def on_text(self, data: bytes) -> None: ...
    def on_call(self, written_id: bytes | None) -> None: ...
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
        if groups.get("call") and (
            self.plan.output is None or groups["name"].decode(errors="replace") in self.plan.by_name
        ):
            return self._start_call(found)
        if groups.get("think"):
            self.thinking = self.has_thought = True
            self._go(Parser._thought_start, found.end())
            self.on_thought_start()
            return True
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
            self.fail(f"The model called {name!r}, but the tools are {list(self.plan.by_name)}.")
        self.tool, self.in_call, self.has_called = self.plan.by_name[name], True, True
        self._go(self._start_arguments(self.calls.fields), head.end())
        self.on_call(head.groupdict().get("id"))
        return True

    def _arguments_read(self) -> bool:
        return self._go(Parser._call_end) if self.calls.end.strip() else self._end_call()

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
