"""Checks on keyword options and on optional libraries, with errors that say what to pass or install."""

import re
from collections.abc import Collection, Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from bytegate_grammars.errors import Option, UsageError


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            from difflib import get_close_matches

            close = get_close_matches(name, known, 1, cutoff=0.75)
            close = close or [each for each in known if each.startswith(name)]
            raise UsageError(
                f"There is no option {name!r}: use {' or '.join(close or known)}.", parameter=name
            )


def check_counts(lowest: int = 1, /, **counts: Any) -> None:
    """Each is None or a whole number."""
    for name, value in counts.items():
        if value is not None and not (hasattr(value, "__index__") and value >= lowest):
            raise out_of_range(name, value, f"a whole number from {lowest} up")


def out_of_range(name: str, value: object, wanted: str) -> UsageError:
    return UsageError([Option(name, value), f" is out of range: use {wanted}."])


RELEASES = {"llamacpp": ">=0.3.35,<0.4", "transformers": ">=5.24,<6"}  # As in pyproject.toml.


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise UsageError(f"This needs {' and '.join(missing)}: install bytegate's [{extra}] extra.")


def require_llama_cpp() -> None:
    require_release("llamacpp", "llama_cpp", "llama-cpp-python")


def require_release(extra: str, module: str, package: str) -> None:
    """For a library that users install on their own, and whose insides we depend on."""
    found = "it is not installed"
    if find_spec(module):
        release = import_module(module).__version__
        lowest, beyond = map(_numbers, RELEASES[extra].split(","))
        if lowest <= _numbers(release) < beyond:
            return
        found = f"{release} is installed"
    raise UsageError(
        f"This needs {package}{RELEASES[extra]}, and {found}: "
        f"install bytegate's [{extra}] extra, or a build of your own in that range."
    )


def _numbers(release: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", release)))
