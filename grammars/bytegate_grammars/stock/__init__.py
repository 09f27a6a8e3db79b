"""Grammars that ship with the package. Each file suits the engine's lexer, and goes to it as it is."""

from functools import cache
from pathlib import Path

from bytegate_grammars.constraint import HEADER, Constraint, JsonPart
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.rules import Grammar

_SHAPES = {
    "arithmetic": "an arithmetic expression",
    "csv": "CSV rows and nothing else",
    "json": "JSON",
    "jsonl": "JSON Lines, one value on each line",
    "sqlite": "one SQLite SELECT statement",
}


def stock(name: str) -> Constraint[str]:
    """Text in a well-known format: "arithmetic", "csv", "json", "jsonl" or "sqlite"."""
    if not isinstance(name, str) or name not in _SHAPES:
        raise ConstraintError(f"There is no stock grammar {name!r}: choose from {', '.join(_SHAPES)}.")
    return _stock(name)


class _Stock(Grammar):
    def __init__(self, name: str) -> None:
        text = Path(__file__).with_name(f"{name}.lark").read_text(encoding="utf-8")
        super().__init__((stock, name), [HEADER, text], forces_little=True)
        self._name, self.shape = name, _SHAPES[name]

    def json_at(self, output: bytes) -> JsonPart | None:
        start = {"json": 0, "jsonl": output.rfind(b"\n") + 1}.get(self._name)
        return None if start is None else JsonPart(start)


_stock = cache(_Stock)
