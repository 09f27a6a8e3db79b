"""Getting the bytes of a tokenizer file, and turning a library's failure on them into our own."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from bytegate_grammars.errors import VocabularyError

HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<file>\w[\w./-]*))?")  # org/repo:file


class File(NamedTuple):
    name: str
    data: bytes

    def json(self) -> Any:
        with refusing(f"{self.name} is cut off or is not JSON"):
            return json.loads(self.data)


def fetch(location: str, sha256: str | None = None, cached: bool = True) -> File:
    """A path is read afresh. A URL goes through tiktoken's cache, and through blobfile if it is not HTTP."""
    with refusing(f"Cannot read {location}"):
        if "://" in location:
            from tiktoken.load import read_file, read_file_cached

            data = read_file_cached(location, sha256 and sha256.lower()) if cached else read_file(location)
        else:
            with open(location, "rb") as file:
                data = file.read()
    refuse_placeholder(data[:4096], location)
    check_hash(io.BytesIO(data), sha256, location)
    return File(location, data)


def take_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the options that say how to download from the hub, and returns them."""
    names = ("revision", "token", "cache_dir", "local_files_only", "force_download")
    return {name: options.pop(name) for name in names if name in options}


def check_hash(file: io.BufferedIOBase, expected: str | None, name: str) -> None:
    if (
        expected is not None
        and (found := hashlib.file_digest(file, "sha256").hexdigest()) != expected.lower()
    ):
        raise VocabularyError(
            f"The sha256 hash of {name} is {found}, not {expected}: download it again, or correct sha256=."
        )


def refuse_placeholder(start: bytes, name: str) -> None:
    if not start.strip():
        raise VocabularyError(f"{name} is empty: download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise VocabularyError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`.")


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Any failure in the block becomes a `VocabularyError` that starts with `what`."""
    try:
        yield
    except VocabularyError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # From Rust.
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).strip()[:300]
        raise VocabularyError(f"{what}: {cause}") from error
