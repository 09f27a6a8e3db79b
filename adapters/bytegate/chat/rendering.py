"""A conversation and its tools through a template, in the first form that the template takes.

The template does all that it can. What it has no place for goes in as text, from `fallback`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from bytegate.chat import fallback, history, template_data
from bytegate.chat.messages import Message
from bytegate.chat.probe import Probe
from bytegate_grammars.errors import TemplateRefusal
from bytegate_grammars.toolcalls.tools import Tool, alias_of


@dataclass(frozen=True)
class Renderer:
    probe: Probe
    tools: Sequence[Tool]
    switches: Mapping[str, Any]
    asks: bool  # Whether the header of a reply comes last.
    in_words: bool  # Whether the answer is free text.
    may_call: bool

    def text(self, messages: list[Message]) -> str:
        """Marked text. If the template refuses every form, its first complaint is raised."""
        messages = history.in_order(template_data.renamed(messages, self._alias))
        # Some templates can print only the simplest schemas.
        listings = [[tool.declared for tool in self.tools], [tool.in_full for tool in self.tools]]
        listings = [*listings, []] if self.tools and self.probe.shows_tools else [[]]
        forms = [messages, history.taking_turns(messages)]
        if (self.tools or any(message.calls for message in messages)) and not history.is_usual(messages):
            forms.reverse()
        complaints = []
        for functions, form in product(listings, forms):
            try:
                return self._render(form, functions)
            except TemplateRefusal as complaint:
                complaints.append(complaint)
        raise complaints[0]

    def _alias(self, name: str) -> str:
        return next((tool.alias for tool in self.tools if tool.name == name), None) or alias_of(name)

    def _render(self, messages: list[Message], functions: list[dict[str, Any]]) -> str:
        probe, data = self.probe, self._data(messages)
        about = []
        if self.tools and not functions:
            about.append(fallback.about_tools(self.tools, probe.template.guard))
        if self.tools and not (functions and probe.native):
            about.append(fallback.about_syntax(probe.calls))
        if about:
            data.insert(data[0]["role"] == "system", {"role": "system", "content": "\n\n".join(about)})
        if any(message["role"] == "system" for message in data):
            data = template_data.fold_system(data, probe.takes_system)
        return probe.render(data, functions, self.switches, self.asks)

    def _data(self, messages: list[Message]) -> list[dict[str, Any]]:
        probe, guard = self.probe, self.probe.template.guard
        if not any(message.calls for message in messages):
            return [template_data.plain(message, guard) for message in messages]
        if probe.native and probe.native.style:
            return template_data.write(messages, probe.native.style, guard)
        if probe.native and probe.shows_results:
            return [fallback.with_calls_as_text(message, probe.calls, guard) for message in messages]
        return fallback.all_as_text(messages, probe.calls, guard, self.in_words, self.may_call)
