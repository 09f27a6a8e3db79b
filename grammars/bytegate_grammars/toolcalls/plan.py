"""All that decides what one reply may be."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from bytegate_grammars.constraint import Constraint
from bytegate_grammars.toolcalls.syntax import Calls, Frame, Thinking
from bytegate_grammars.toolcalls.tools import Tool


@dataclass(frozen=True)
class Plan:
    frame: Frame
    block: Literal["open", "optional", "closed"] = "closed"  # Where the prompt leaves the reasoning.
    budget: int | None = None  # Tokens of reasoning.
    calls: Calls | None = None
    tools: tuple[Tool, ...] = ()  # Those that may be called.
    required: bool = False
    output: Constraint[Any] | None = None
    format: Literal["native", "fallback"] | None = None

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @property
    def is_plain(self) -> bool:
        """Whether the whole reply is the answer."""
        return not (self.thinking or self.calls or self.frame.prefix)

    @property
    def thinking(self) -> Thinking | None:
        return None if self.block == "closed" else self.frame.thinking

    @property
    def inline_trigger(self) -> str | None:
        """What ends free text and begins a call, if a call may follow text."""
        if self.calls is None or self.calls.bare or self.frame.prefix or self.output is not None:
            return None
        return self.calls.trigger

    @property
    def exact_start(self) -> bool:
        """Whether whitespace before the answer could be the answer's own, as it never is with JSON."""
        return self.output is not None and not hasattr(self.output, "schema")

    def gap(self, has_thought: bool) -> str:
        """The whitespace before an answer whose start is exact."""
        prefix, thinking = self.frame.prefix, self.frame.thinking
        return thinking.gap if thinking and has_thought and not prefix else prefix[len(prefix.rstrip()) :]

    @property
    def skips_thought(self) -> bool:
        """Whether a call may begin a block that the prompt has opened, as some templates render it."""
        return (
            self.block == "open"
            and not self.budget
            and bool(self.tools and self.calls and not self.calls.bare)
        )
