"""One error for each optional library that is missing, which says what to install."""

import re
from importlib.util import find_spec

from bytegate_grammars.errors import UsageError

LLAMA_CPP_RELEASES = ">=0.3.35,<0.4"


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise UsageError(f"This needs {' and '.join(missing)}: install bytegate's [{extra}] extra.")


def require_llama_cpp() -> None:
    found = "it is not installed"
    if find_spec("llama_cpp"):
        from llama_cpp import __version__

        lowest, beyond = map(_numbers, LLAMA_CPP_RELEASES.split(","))
        if lowest <= _numbers(__version__) < beyond:
            return
        found = f"{__version__} is installed"
    raise UsageError(
        f"GGUF files and llama.cpp need llama-cpp-python{LLAMA_CPP_RELEASES}, and {found}: "
        "install bytegate's [llamacpp] extra, or a build of your own in that range."
    )


def _numbers(release: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", release)))
