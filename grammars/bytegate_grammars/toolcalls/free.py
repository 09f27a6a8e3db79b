"""Any text at all."""

from bytegate_grammars.constraint import HEADER, Constraint, Markers


class _FreeText(Constraint[str]):
    def grammar_for(self, vocab: Markers) -> str:
        return f"{HEADER}start: /(?s:.*)/\n"

    def parse(self, text: str) -> str:
        return text


FREE_TEXT = _FreeText()
