"""Labelled rows: pairs of a text and the value that it should give."""

import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import GenerationError, UsageError

Row = tuple[str, Any]


def checked_rows(given: Iterable[Row]) -> list[Row]:
    if hasattr(given, "columns") or hasattr(given, "keys") or not isinstance(given, Iterable):
        fix = "pass pairs of a text and its value, as in zip(texts, values)"
        raise UsageError(f"The rows are one {type(given).__name__}: {fix}.")
    rows = list(given)
    for index, row in enumerate(rows):
        if not (isinstance(row, tuple | list) and len(row) == 2 and isinstance(row[0], str)):
            raise UsageError(f"rows[{index}] is {reprlib.repr(row)}: pass a pair of a text and its value.")
    if not rows:
        raise UsageError("There are no rows: pass some pairs of a text and its value.")
    return [(text, with_scalars(value, _native)) for text, value in rows]


def with_scalars(value: Any, change: Callable[[Any], Any]) -> Any:
    """Plain data, with `change` made to all that is no container."""
    if type(value) is dict:
        return {key: with_scalars(member, change) for key, member in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(with_scalars(item, change) for item in value)
    return change(value)


def _native(value: Any) -> Any:
    """NumPy's as Python's. A float32 of 0.1 is 0.1."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.ndim:
        return [with_scalars(item, _native) for item in np.asarray(value)]
    return float(str(value)) if value.dtype.kind == "f" else value.item()


def written(value: Any, output: Constraint[Any] | None, where: str) -> str:
    """A row's value as the model would have to write it."""
    try:
        text = (output or FREE_TEXT).write(value)
        (output or FREE_TEXT).parse(text)
    except (GenerationError, ValueError, TypeError) as error:
        raise UsageError(f"{where} has a value that the output does not allow. {error}") from None
    return text
