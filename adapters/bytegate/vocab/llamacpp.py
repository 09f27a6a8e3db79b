"""Reading llama.cpp's vocabulary from a GGUF file, a `Llama` or a raw pointer, and calling its tokenizer.

A mistake here crashes the process, so a pointer is never used after its model is freed. `quiet` keeps
llama.cpp's log off the terminal meanwhile.
"""

import ctypes
import gc
import os
import re
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._internals import LlamaContext, LlamaModel

from bytegate.vocab.encoder import merge_by_id, missing_byte, text_ids
from bytegate.vocab.files import File, refusing
from bytegate.vocab.gguf import check_byte_fallback, check_gguf
from bytegate.vocab.table import PADDING, Table, Tokenizer, TokenKind, check_size, user_defined_kind
from bytegate_grammars import limits
from bytegate_grammars.errors import VocabularyError
from bytegate_grammars.guards import with_stack

_UNKNOWN, _NORMAL, _CONTROL, _USER_DEFINED, _BYTE = 1, 4, 8, 16, 32  # Bits of llama_token_attr.
_BRACKET = ord("[")
_ROLE_KEYS = {"unk": "unknown", "sep": "seperator", "cls": "cls", "mask": "mask"}  # As GGUF spells them.
_LONG_RUN = re.compile(rb"(?<!\S)\S{200,}|(?<!\s)\s{200,}")
_BYTES_PER_STACK_MEGABYTE = 512  # DeepSeek's patterns use a megabyte for about 2,300.
_LAST_DEFAULT_ID = 11  # Where a file names no BOS or EOS, llama.cpp assumes one of the first few ids.


def read_file(path: str) -> Table:
    weightless = check_gguf(path)
    return read_model(open_vocabulary(path), weightless)


def read_content(file: File) -> Table:
    with _as_file(file.data) as path:
        try:
            return replace(read_file(path), name=file.name)
        except VocabularyError as error:
            raise VocabularyError(str(error).replace(path, file.name)) from None


def read_model(model: Any, weightless: bytes | None = None) -> Table:
    """A `Llama`, or the `LlamaModel` in one. With `weightless`, the file without its weights, it is ours."""
    model = getattr(model, "_model", model)
    loan = Loan(model, keep=weightless is not None)
    with loan.vocab() as vocab:
        if vocab is None:
            raise VocabularyError(f"The model {model.path_model} is closed: load its file instead.")
        table = _read(vocab, model.path_model, model)
    source = weightless or os.path.abspath(model.path_model)
    table.tokenizer = LlamaTokenizer(table.name, source, table.pieces, table.kinds, loan)
    return table


def read_pointer(pointer: int | ctypes.c_void_p) -> Table:
    """The pointer must be live now. It is not used again, unless we can see its owner and so its closing."""
    address = pointer if isinstance(pointer, int) else pointer.value or 0
    if not limits.VOCABULARY_SIZE < address < 2**63 or address % ctypes.sizeof(ctypes.c_void_p):
        raise VocabularyError(f"{address} is not a pointer from llama_cpp.llama_model_get_vocab.")
    # All pointers are ints, so `llm.model` and `llm.ctx` are easy to pass instead, and would crash.
    owners = []
    for item in gc.get_referrers(LlamaModel, LlamaContext):
        if type(item) is LlamaModel and address in (vars(item).get("vocab"), vars(item).get("model")):
            owners.append(item)
        elif type(item) is LlamaContext and address == vars(item).get("ctx"):
            owners.append(item.model)
    if owners:
        return read_model(max(owners, key=lambda model: model.model is not None))
    table = _read(address, "The llama.cpp vocabulary", None)
    table.tokenizer = LlamaTokenizer(table.name, None, table.pieces, table.kinds)
    return table


def open_vocabulary(path: str) -> LlamaModel:
    """Call `check_gguf` first: llama.cpp aborts the process on some files."""
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    with quiet() as errors:
        try:
            return LlamaModel(path_model=path, params=params, verbose=True)  # False would close stderr.
        except ValueError as error:
            raise VocabularyError(f"llama.cpp cannot read {path}: {errors[0] if errors else error}") from None


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(path := os.path.join(folder, "vocabulary.gguf")).write_bytes(data)
        yield path


def _metadata(model: LlamaModel | None, key: str) -> str | None:
    if model is None:
        return None
    read = partial(llama_cpp.llama_model_meta_val_str, model.model, f"tokenizer.{key}".encode())
    if (length := read(ctypes.create_string_buffer(1), 1)) < 0:
        return None
    read(buffer := ctypes.create_string_buffer(length + 1), length + 1)
    return buffer.value.decode(errors="replace")


def _read(vocab: Any, name: str, model: LlamaModel | None) -> Table:
    family = llama_cpp.llama_vocab_type(vocab)
    if family == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
        raise VocabularyError(f"{name} holds no vocabulary: load the model's tokenizer files instead.")
    pieces = _read_pieces(vocab, name)
    ids, handle = range(len(pieces)), ctypes.c_void_p.from_param(vocab)
    attributes = list(map(_bare("llama_vocab_get_attr"), repeat(handle), ids))
    stops = set(compress(ids, map(_bare("llama_vocab_is_eog", ctypes.c_bool), repeat(handle), ids)))
    if family == llama_cpp.LLAMA_VOCAB_TYPE_SPM and attributes.count(_BYTE) < 256:
        check_byte_fallback({llama_cpp.llama_vocab_get_text(vocab, token) for token in ids}, name)

    if family == llama_cpp.LLAMA_VOCAB_TYPE_RWKV and (byte := missing_byte(set(pieces))) is not None:
        raise VocabularyError(
            f"{name} is an RWKV vocabulary without a token for the byte 0x{byte:02X}, and llama.cpp can hang "
            "on text that has it. Convert the model again."
        )

    kinds = bytearray(len(pieces))
    for token, piece, attribute in zip(ids, pieces, attributes, strict=True):
        if attribute != _NORMAL or _BRACKET in piece:  # The others, nearly all, are text.
            kinds[token] = _kind(piece, attribute)

    def named(role: str, token: int) -> int | None:
        """`token`, unless it is a word that llama.cpp has only assumed to have this role."""
        stated = _metadata(model, f"ggml.{role}_token_id") == str(token)
        if token not in ids or (token <= _LAST_DEFAULT_ID and not kinds[token] and not stated):
            return None
        return token

    assumed_eos = llama_cpp.llama_vocab_eos(vocab)
    eos_id = named("eos", assumed_eos)
    table = Table(
        name,
        pieces,
        bytes(kinds),
        frozenset(stops - {assumed_eos} if eos_id is None else stops),
        eos_id=eos_id,
        bos_id=named("bos", llama_cpp.llama_vocab_bos(vocab)),
        pad_id=named("padding", llama_cpp.llama_vocab_pad(vocab)),
        adds_bos=llama_cpp.llama_vocab_get_add_bos(vocab),
        chat_template=_metadata(model, "chat_template"),
        tool_template=_metadata(model, "chat_template.tool_use"),
    )
    for role, key in _ROLE_KEYS.items():
        given = _metadata(model, f"ggml.{key}_token_id") or ""
        if given.isdecimal() and int(given) in ids:
            table.role_tokens[f"{role}_token"] = pieces[int(given)].decode(errors="replace")
    roles = (token for token in (table.bos_id, table.pad_id) if token is not None and not kinds[token])
    return table.with_roles({token: pieces[token].decode(errors="ignore") for token in roles})


def _kind(piece: bytes, attribute: int) -> TokenKind:
    if attribute & _CONTROL:
        return TokenKind.CONTROL
    if attribute & _UNKNOWN:
        return TokenKind.UNUSED
    if attribute & _USER_DEFINED:
        return user_defined_kind(piece)
    # llama.cpp writes [UNK_BYTE_0x..] into a token that it cannot decode.
    is_text = attribute & (_NORMAL | _BYTE) and not PADDING.fullmatch(piece) and b"[UNK_BYTE_0x" not in piece
    return TokenKind.TEXT if is_text else TokenKind.UNUSED


def _bare(function: str, result: type = ctypes.c_int) -> Any:
    """A llama.cpp function without ctypes' argument checks, which cost more than the call itself."""
    call = ctypes.PYFUNCTYPE(result)((function, llama_cpp.llama_cpp._lib))
    call.argtypes = None  # type: ignore[assignment]
    return call


def _read_pieces(vocab: Any, name: str) -> list[bytes]:
    count = llama_cpp.llama_vocab_n_tokens(vocab)
    check_size(count, name)
    buffer = ctypes.create_string_buffer(limits.TOKEN_BYTES)
    handle = ctypes.c_void_p.from_param(vocab)
    others = map(
        repeat, (ctypes.byref(buffer), limits.TOKEN_BYTES, 0, True)
    )  # No space stripped; markers too.
    lengths = map(_bare("llama_token_to_piece"), repeat(handle), range(count), *others)
    # A piece that does not fit gives minus its length. A stand-in of that length lets the table refuse it.
    return [buffer[:length] if length >= 0 else bytes(-length) for length in lengths]  # type: ignore[misc]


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


@dataclass(eq=False, repr=False)
class LlamaTokenizer(Tokenizer):
    """Uses the loan while it lasts. `native` is for then: the model's path, or its file without weights."""

    native: str | bytes | None
    pieces: list[bytes]
    kinds: bytes
    loan: Loan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"loan": None, "native": self._weightless()}

    def split(self, text: str) -> list[int]:
        ids = self._call(text, markers=False)
        return merge_by_id(text, self._text_ids) if ids is None else ids

    def tokenize(self, text: str) -> list[int]:
        if (ids := self._call(text, markers=True)) is None:
            raise VocabularyError(
                f"{self.name} cannot tokenize a prompt: it came from a raw pointer, or from a model that is "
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
        if self.loan is not None:
            with self.loan.vocab() as vocab:
                if vocab is not None:
                    return _tokenize(vocab, text.encode(), markers)
        return None if self._copy is None else _tokenize(self._copy.vocab, text.encode(), markers)

    def _weightless(self) -> bytes | None:
        if not isinstance(self.native, str):
            return self.native
        with suppress(VocabularyError):
            return check_gguf(self.native)
        return None

    @cached_property
    def _copy(self) -> LlamaModel | None:
        """A vocabulary of our own, for when the loan has ended."""
        if (weightless := self._weightless()) is None:
            return None
        with _as_file(weightless) as path, suppress(VocabularyError):
            model = open_vocabulary(path)
            if _read_pieces(model.vocab, self.name) == self.pieces:  # The file may have been replaced.
                return model
        return None

    @cached_property
    def _text_ids(self) -> dict[bytes, int]:
        return text_ids(self.pieces, self.kinds)


def _tokenize(vocab: Any, data: bytes, markers: bool) -> list[int]:
    room = len(data) + 8
    while True:
        ids = (llama_cpp.llama_token * room)()
        count = llama_cpp.llama_tokenize(vocab, data, len(data), ids, room, False, markers)
        if count >= 0:
            return ids[:count]
        room = -count


_ERROR = 4  # ggml_log_level
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)

_lock = threading.Lock()
_listeners: dict[int, list[tuple[bool, list[str]]]] = {}  # By thread: each open `quiet`'s verbose and errors.
_usual_callback, _usual_data = ctypes.c_void_p(), ctypes.c_void_p()


def _hear(level: int, text: bytes, _: Any) -> None:
    blocks = _listeners.get(threading.get_ident(), [])
    if level == _ERROR:
        for _, errors in blocks:
            errors.append(text.decode(errors="replace").strip())
    if not blocks and _usual_callback.value:  # Someone else's thread.
        _Callback(_usual_callback.value)(level, text, _usual_data)
    elif blocks and blocks[-1][0]:
        print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)


_hearing = _Callback(_hear)
_LogSetting = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_set_log, _get_log = (_LogSetting((f"llama_log_{each}", llama_cpp.llama_cpp._lib)) for each in ("set", "get"))


@contextmanager
def quiet(verbose: bool = False) -> Iterator[list[str]]:
    """Silences this thread's log, or prints it all if `verbose`. Yields a list that collects its errors."""
    errors: list[str] = []
    thread = threading.get_ident()
    with _lock:
        if not _listeners:
            _get_log(ctypes.byref(_usual_callback), ctypes.byref(_usual_data))
            _set_log(_hearing, None)
        _listeners.setdefault(thread, []).append((verbose, errors))
    try:
        with _interrupt_deferred():
            yield errors
    finally:
        with _lock:
            _listeners[thread].pop()
            if not _listeners[thread]:
                del _listeners[thread]
            if not _listeners:
                _set_log(_usual_callback, _usual_data)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Holds Ctrl-C until the block ends: ctypes would swallow it if it were raised in the log's callback."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            usual(signal.SIGINT, held[0])
