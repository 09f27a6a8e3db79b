"""One error for each optional library that is missing, which says what to install."""

import re
from importlib import import_module
from importlib.util import find_spec

from bytegate_grammars.errors import UsageError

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
