"""Working out what a source is, and calling its reader."""

import os
from typing import Any

from bytegate.vocab.table import Table


def read(source: Any, size: int | None, sha256: Any, options: dict[str, Any]) -> Table:
    from bytegate.vocab import llamacpp

    if isinstance(source, Table):
        return source
    if isinstance(source, int):
        return llamacpp.read_pointer(source)
    if isinstance(source, str | os.PathLike):
        return llamacpp.read_file(os.fspath(source))
    return llamacpp.read_model(getattr(source, "_model", source))
