"""Checks on keyword options, so that a slip is an error and is never ignored."""

from collections.abc import Collection, Iterable
from typing import Any

from bytegate_grammars.errors import Option, UsageError


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            from difflib import get_close_matches

            guess = get_close_matches(name, known, 1, cutoff=0.75)
            raise UsageError(
                f"There is no option {name!r}: use {' or '.join(guess or known)}.", parameter=name
            )


def check_counts(lowest: int = 1, /, **counts: Any) -> None:
    """Each is None or a whole number."""
    for name, value in counts.items():
        if value is not None and not (hasattr(value, "__index__") and value >= lowest):
            raise out_of_range(name, value, f"a whole number from {lowest} up")


def out_of_range(name: str, value: object, wanted: str) -> UsageError:
    return UsageError([Option(name, value), f" is out of range: use {wanted}."])
