"""Grammars that ship with the package, one Lark file each."""

from functools import cache
from pathlib import Path

from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.lark import Lark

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


@cache
def _stock(name: str) -> Lark:
    text = Path(__file__).with_name(f"{name}.lark").read_text(encoding="utf-8")
    constraint = Lark(text, (stock, (name,)))
    constraint.shape = _SHAPES[name]
    return constraint
