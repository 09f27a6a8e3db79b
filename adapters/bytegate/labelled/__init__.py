"""Labelled rows are pairs of a prompt and the value that it should give. This file checks them.

With them `nearest` chooses examples, and `evaluation` measures a model. `table` flattens results.
"""

import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bytegate.chat.messages import is_content
from bytegate_grammars.constraint import FREE_TEXT, Constraint
from bytegate_grammars.errors import GenerationError, UsageError

Row = tuple[Any, Any]  # The prompt is a text, or else images or a list of messages.


def checked_rows(given: Iterable[Row]) -> list[Row]:
    """The rows as a list of tuples, with Python's own types in the place of NumPy's."""
    if hasattr(given, "columns") or hasattr(given, "keys") or not isinstance(given, Iterable):
        fix = "pass pairs of a text and its value, as in zip(texts, values)"
        raise UsageError(f"The rows are one {type(given).__name__}: {fix}.")
    rows = list(given)
    for index, row in enumerate(rows):
        is_pair = isinstance(row, tuple | list) and len(row) == 2
        if not (is_pair and (is_content(row[0]) or isinstance(row[0], list))):
            raise UsageError(f"rows[{index}] is {reprlib.repr(row)}: pass a pair of a text and its value.")
    if not rows:
        raise UsageError("There are no rows: pass some pairs of a text and its value.")
    return [(prompt, with_scalars(value, _native)) for prompt, value in rows]


def with_scalars(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of plain data, with `change` made to all that is no container."""
    if type(value) is dict:
        return {key: with_scalars(member, change) for key, member in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(with_scalars(item, change) for item in value)
    return change(value)


def _native(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.ndim:
        return [with_scalars(item, _native) for item in np.asarray(value)]
    return float(str(value)) if value.dtype.kind == "f" else value.item()  # A float32 of 0.1 is 0.1.


def written(value: Any, output: Constraint[Any] | None, where: str) -> str:
    """A row's value as the model would have to write it. Raises `UsageError` if the output refuses it."""
    output = output or FREE_TEXT
    try:
        output.parse(text := output.write(value))
    except (GenerationError, ValueError, TypeError) as error:
        raise UsageError(f"{where} has a value that the output does not allow. {error}") from None
    return text
