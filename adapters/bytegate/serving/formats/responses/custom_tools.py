"""OpenAI's custom tools, whose input is one text that may have to follow a grammar.

No model's syntax has a place for that. So the model calls a function of one string, and if the grammar
refuses that string, writes it again as an answer of its own, where nothing needs escaping.
"""

from typing import Any, NamedTuple

from bytegate.serving.errors import Json, invalid
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import GenerationError, blaming
from bytegate_grammars.lark import lark
from bytegate_grammars.text import Regex


class CustomTool(NamedTuple):
    name: str
    description: str
    rule: str  # What the model is told of `constraint`.
    constraint: Constraint[str]

    @property
    def as_function(self) -> Json:
        text = {"type": "string", "description": self.rule or "Plain text."}
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def accepts(self, text: str) -> bool:
        try:
            self.constraint.parse(text)
        except GenerationError:
            return False
        return True

    def correction(self, draft: str) -> list[Json]:
        """The messages that ask for `draft` again."""
        asked = f"That input for {self.name} has another form. Reply with only the corrected input."
        return [
            {"role": "assistant", "content": draft},
            {"role": "user", "content": f"{self.rule}\n\n{asked}"},
        ]


@blaming("tools")
def read_custom(tool: Any) -> CustomTool | None:
    """None for any other kind of tool."""
    if not isinstance(tool, dict) or tool.get("type") != "custom":
        return None
    constraint: Constraint[str]
    match tool.get("format"):
        case None | {"type": "text"}:
            rule, constraint = "", FREE_TEXT
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            rule, constraint = f"Text that follows this Lark grammar:\n{grammar}", lark(grammar)
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            constraint = Regex(pattern, 0, "regex")  # OpenAI's syntax is Rust's, which has \p{L} too.
            rule = f"Text that matches this regular expression: {pattern}"
        case other:
            raise invalid("tools", other, "give the format a definition, and the syntax lark or regex")
    return CustomTool(tool.get("name", ""), tool.get("description") or "", rule, constraint)
