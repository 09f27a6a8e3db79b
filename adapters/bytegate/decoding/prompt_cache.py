"""The prompt cache on disk: the model's state after a system prompt, examples or tools, for later processes.

A file is named for the model and the tokens. It holds a header, the tokens, and then the runtime's state.
"""

import hashlib
import os
import struct
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from bytegate.decoding.runtime import Runtime, common_length
from bytegate_grammars import limits
from bytegate_grammars.errors import Option, UsageError

State = NDArray[np.uint8]

_HEADER = struct.Struct("<II")  # The number of tokens, and a checksum of all that follows.
_SUFFIX = ".bytegate-prompt"  # No other file in the folder is ever read or deleted.
_TORN = OSError, ValueError, struct.error
_WORTH_A_FILE = 32  # Tokens. The model reads fewer about as fast as the disk.


@runtime_checkable
class SavesState(Protocol):
    """A runtime whose slots can leave the process."""

    def identity(self) -> object:
        """All that a state depends on besides its tokens: the weights, the settings and the library."""

    def save(self, slot: int) -> State | None: ...

    def restore(self, slot: int, tokens: list[int], state: State) -> None:
        """Makes a slot hold `tokens`, or nothing if there is no room."""


class PromptCache:
    """It only ever saves time: a file that cannot be written, or read whole, is passed over."""

    def __init__(self, folder: str | os.PathLike[str], runtime: Runtime) -> None:
        option = Option("cache", str(folder))
        if not isinstance(runtime, SavesState) or (identity := runtime.identity()) is None:
            raise UsageError([option, " saves only llama.cpp's state: load a GGUF file, or leave it out."])
        self._runtime, self._states, self._model = runtime, runtime, _digest(identity)
        try:
            self._folder = Path(folder).expanduser().absolute()
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, TypeError) as error:
            raise UsageError(
                [option, f" is no folder, and none can be made ({error}): name another."]
            ) from None

    def wanted(self, prefix: Sequence[int], known: int) -> list[int]:
        """As much of `prefix` as is worth a file, if its first `known` tokens are in memory."""
        text = list(takewhile(lambda token: token >= 0, prefix))  # An image's cells have negative ids.
        return text if len(text) >= known + _WORTH_A_FILE else []

    def restore(self, slot: int, prefix: list[int], known: int, make_room: Callable[[], bool]) -> None:
        """Gives `slot` the most of `prefix` that any file has, if that is well over `known` tokens.

        `make_room` frees some of the runtime's cache, or says that it cannot.
        """
        for length, path in sorted(self._matches(prefix), reverse=True):
            if length < known + _WORTH_A_FILE:
                return
            with suppress(*_TORN), path.open("rb") as file:
                tokens, checksum = _read_start(file)
                state = np.fromfile(file, np.uint8)
                if _checksum(tokens, state) != checksum:
                    path.unlink()
                    continue
                self._states.restore(slot, tokens, state)
                while not self._runtime.held(slot) and make_room():
                    self._states.restore(slot, tokens, state)
                with suppress(OSError):
                    os.utime(path)
                return

    def save(self, slot: int) -> None:
        """Writes a slot's state, in place of the files that were used longest ago."""
        tokens = list(self._runtime.held(slot))
        path = self._folder / f"{self._model}-{_digest(tokens)}{_SUFFIX}"
        state = self._states.save(slot)
        if state is None:
            return
        start = _HEADER.pack(len(tokens), _checksum(tokens, state)) + array("i", tokens).tobytes()
        room = limits.PROMPT_CACHE_BYTES - len(start) - len(state)
        if room < 0:
            return
        with suppress(OSError):
            self._shrink(room)
            # Only its owner can read it. It gets its name once it is whole.
            handle, unnamed = tempfile.mkstemp(_SUFFIX, dir=self._folder)
            try:
                with open(handle, "wb") as file:
                    file.writelines([start, state.data])
                os.replace(unnamed, path)
            finally:
                Path(unnamed).unlink(missing_ok=True)
            self._shrink(limits.PROMPT_CACHE_BYTES)  # Another process may have written one meanwhile.

    def _matches(self, prefix: list[int]) -> Iterator[tuple[int, Path]]:
        """This model's files, each with how many tokens of `prefix` it can give."""
        for path, _ in self._files(f"{self._model}-"):
            with suppress(*_TORN), path.open("rb") as file:
                tokens, _ = _read_start(file)
                length = common_length(tokens, prefix)
                if length == len(tokens) or not self._runtime.needs_checkpoints:
                    yield length, path

    def _shrink(self, size: int) -> None:
        for path, status in sorted(self._files(), key=lambda each: -each[1].st_mtime_ns):
            size -= status.st_size
            if size < 0:
                with suppress(OSError):
                    path.unlink()

    def _files(self, start: str = "") -> Iterator[tuple[Path, os.stat_result]]:
        """Another user's file could make the model say anything, so only our own count."""
        for path in self._folder.glob(f"{start}*{_SUFFIX}"):
            with suppress(OSError):
                status = path.stat()
                if os.name == "nt" or status.st_uid == os.getuid():
                    yield path, status


def _read_start(file: BinaryIO) -> tuple[list[int], int]:
    """A file's tokens and checksum. Raises one of `_TORN` if it ends among them."""
    count, checksum = _HEADER.unpack(file.read(_HEADER.size))
    return array("i", file.read(4 * min(count, limits.CONTEXT))).tolist(), checksum


def _checksum(tokens: list[int], state: State) -> int:
    return zlib.crc32(state.data, zlib.crc32(array("i", [len(tokens), *tokens])))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
