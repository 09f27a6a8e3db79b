"""llama.cpp's tokenizer, called through a pointer that is never used after its model is freed."""

import ctypes
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._internals import LlamaModel

from bytegate.vocab.readers.files import refusing
from bytegate.vocab.readers.gguf import check_gguf
from bytegate.vocab.readers.llamacpp_log import quiet
from bytegate.vocab.spelling import merge_by_id, text_ids
from bytegate.vocab.table import Table, check_size
from bytegate_grammars import limits
from bytegate_grammars.errors import VocabularyError
from bytegate_grammars.guards import with_stack

_LONG_RUN = re.compile(rb"(?<!\S)\S{200,}|(?<!\s)\s{200,}")
_BYTES_PER_STACK_MEGABYTE = 512  # DeepSeek's patterns use a megabyte for about 2,300.


class Loan:
    """A model's vocab pointer. Closing the model waits for the call in progress, then ends the loan."""

    def __init__(self, model: LlamaModel, keep: bool) -> None:
        self._kept = model if keep else None
        self._model = weakref.ref(model)
        self._lock = threading.RLock()
        self._ended = threading.Event()
        model._exit_stack.callback(self._end, self._lock, self._ended)  # Runs before the model is freed.

    @staticmethod
    def _end(lock: threading.RLock, ended: threading.Event) -> None:
        with lock:
            ended.set()

    @contextmanager
    def vocab(self) -> Iterator[Any]:
        """The pointer, good until the block ends, or None."""
        with self._lock:
            model = self._model()
            yield None if model is None or model.model is None or self._ended.is_set() else model.vocab


class LlamaTokenizer:
    """Uses the loan while it lasts, and then `source`: the model's path, or its file without the weights."""

    def __init__(self, table: Table, loan: Loan | None, source: str | bytes | None) -> None:
        self._name, self._pieces, self._kinds = table.name, table.pieces, table.kinds
        self._loan = loan
        self._source = os.path.abspath(source) if isinstance(source, str) else source

    def __getstate__(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in ("_name", "_pieces", "_kinds")}
        return shared | {"_loan": None, "_source": self._weightless()}

    def split(self, text: str) -> list[int]:
        ids = self._call(text, markers=False)
        return merge_by_id(text, self._text_ids) if ids is None else ids

    def tokenize(self, text: str) -> list[int]:
        if (ids := self._call(text, markers=True)) is None:
            raise VocabularyError(
                f"{self._name} cannot tokenize a prompt: it came from a raw pointer, or from a model that is "
                "now closed and whose file is gone. Load the vocabulary from its GGUF file."
            )
        return ids

    def _call(self, text: str, markers: bool) -> list[int] | None:
        """Some of llama.cpp's patterns recurse once for each character of a word, so a long one gets room."""
        longest = max(map(len, _LONG_RUN.findall(text.encode())), default=0)
        if not longest:
            return self._call_here(text, markers)
        size = (1 + longest // _BYTES_PER_STACK_MEGABYTE) * 2**20
        with refusing(f"No memory to tokenize a word of {longest:,} bytes"):
            return with_stack(size, lambda: self._call_here(text, markers))

    def _call_here(self, text: str, markers: bool) -> list[int] | None:
        if self._loan is not None:
            with self._loan.vocab() as vocab:
                if vocab is not None:
                    return _tokenize(vocab, text.encode(), markers)
        return None if self._copy is None else _tokenize(self._copy.vocab, text.encode(), markers)

    def _weightless(self) -> bytes | None:
        if not isinstance(self._source, str):
            return self._source
        with suppress(VocabularyError):
            return check_gguf(self._source)
        return None

    @cached_property
    def _copy(self) -> LlamaModel | None:
        if (weightless := self._weightless()) is None:
            return None
        with tempfile.TemporaryDirectory() as folder, suppress(VocabularyError):
            path = Path(folder, "vocabulary.gguf")
            path.write_bytes(weightless)
            model = open_vocabulary(str(path))
            if read_pieces(model.vocab, self._name) == self._pieces:  # The file may have been replaced.
                return model
        return None

    @cached_property
    def _text_ids(self) -> dict[bytes, int]:
        return text_ids(self._pieces, self._kinds)


def open_vocabulary(path: str) -> LlamaModel:
    """Call `check_gguf` first."""
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    with quiet() as errors:
        try:
            return LlamaModel(path_model=path, params=params, verbose=True)  # False would close stderr.
        except ValueError as error:
            raise VocabularyError(f"llama.cpp cannot read {path}: {errors[0] if errors else error}") from None


def bare(function: str, result: type = ctypes.c_int) -> Any:
    """A llama.cpp function without ctypes' argument checks, which cost more than the call itself."""
    call = ctypes.PYFUNCTYPE(result)((function, llama_cpp.llama_cpp._lib))
    call.argtypes = None  # type: ignore[assignment]
    return call


def read_pieces(vocab: Any, name: str) -> list[bytes]:
    count = llama_cpp.llama_vocab_n_tokens(vocab)
    check_size(count, name)
    buffer = ctypes.create_string_buffer(limits.TOKEN_BYTES)
    arguments = (repeat(value) for value in (ctypes.byref(buffer), limits.TOKEN_BYTES, 0, 1))
    lengths = map(
        bare("llama_token_to_piece"), repeat(ctypes.c_void_p.from_param(vocab)), range(count), *arguments
    )
    # A piece that does not fit gives minus its length. A stand-in of that length lets the table refuse it.
    return [buffer[:length] if length >= 0 else bytes(-length) for length in lengths]  # type: ignore[misc]


def _tokenize(vocab: Any, data: bytes, markers: bool) -> list[int]:
    room = len(data) + 8
    while True:
        ids = (llama_cpp.llama_token * room)()
        count = llama_cpp.llama_tokenize(vocab, data, len(data), ids, room, False, markers)
        if count >= 0:
            return ids[:count]
        room = -count
