"""llama.cpp's vocabularies: a GGUF file, a `Llama`, or a raw vocab pointer."""

import ctypes
import gc
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._internals import LlamaContext, LlamaModel

from bytegate.vocab.readers.files import File
from bytegate.vocab.readers.gguf import check_byte_fallback, check_gguf
from bytegate.vocab.readers.llamacpp_tokenizer import LlamaTokenizer, Loan, bare, open_vocabulary, read_pieces
from bytegate.vocab.readers.markers import is_padding, user_defined_kind, with_roles
from bytegate.vocab.spelling import missing_byte
from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars import limits
from bytegate_grammars.errors import VocabularyError

_UNKNOWN, _NORMAL, _CONTROL, _USER_DEFINED, _BYTE = 1, 4, 8, 16, 32  # Bits of llama_token_attr.
_BRACKET = ord("[")
_LAST_DEFAULT_ID = 11  # Where a file names no BOS or EOS, llama.cpp assumes one of the first few ids.


def read_file(path: str) -> Table:
    weightless = check_gguf(path)
    return read_model(open_vocabulary(path), weightless)


def read_content(file: File) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocabulary.gguf")
        path.write_bytes(file.data)
        try:
            return replace(read_file(str(path)), name=file.name)
        except VocabularyError as error:
            raise VocabularyError(str(error).replace(str(path), file.name)) from None


def read_model(model: LlamaModel, weightless: bytes | None = None) -> Table:
    """With `weightless`, the model is ours to keep. Otherwise its owner may close it at any time."""
    loan = Loan(model, keep=weightless is not None)
    with loan.vocab() as vocab:
        if vocab is None:
            raise VocabularyError(f"The model {model.path_model} is closed: load its file instead.")
        table = _read(vocab, model.path_model, _metadata(model))
    table.tokenizer = LlamaTokenizer(table, loan, weightless or model.path_model)
    return table


def read_pointer(address: int) -> Table:
    """The pointer must be live now. It is not used again, unless we can see its owner and so its closing."""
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
    table = _read(address, "The llama.cpp vocabulary", lambda key: None)
    table.tokenizer = LlamaTokenizer(table, None, None)
    return table


def _metadata(model: LlamaModel) -> Callable[[str], str | None]:
    def value(key: str) -> str | None:
        buffer = ctypes.create_string_buffer(1)
        length = llama_cpp.llama_model_meta_val_str(model.model, key.encode(), buffer, 1)
        if length < 0:
            return None
        buffer = ctypes.create_string_buffer(length + 1)
        llama_cpp.llama_model_meta_val_str(model.model, key.encode(), buffer, length + 1)
        return buffer.value.decode(errors="replace")

    return value


def _read(vocab: Any, name: str, metadata: Callable[[str], str | None]) -> Table:
    family = llama_cpp.llama_vocab_type(vocab)
    if family == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
        raise VocabularyError(f"{name} holds no vocabulary: load the model's tokenizer files instead.")
    pieces = read_pieces(vocab, name)
    ids, handle = range(len(pieces)), ctypes.c_void_p.from_param(vocab)
    attributes = list(map(bare("llama_vocab_get_attr"), repeat(handle), ids))
    stops = set(compress(ids, map(bare("llama_vocab_is_eog", ctypes.c_bool), repeat(handle), ids)))
    if family == llama_cpp.LLAMA_VOCAB_TYPE_SPM and attributes.count(_BYTE) < 256:
        check_byte_fallback({llama_cpp.llama_vocab_get_text(vocab, token) for token in ids}, name)

    if family == llama_cpp.LLAMA_VOCAB_TYPE_RWKV and (byte := missing_byte(set(pieces))) is not None:
        raise VocabularyError(
            f"{name} is an RWKV vocabulary without a token for the byte 0x{byte:02X}, and llama.cpp can hang "
            "on text that has it. Convert the model again."
        )

    kinds = bytearray(len(pieces))
    for token, piece, attribute in zip(ids, pieces, attributes, strict=True):
        if attribute != _NORMAL or _BRACKET in piece:
            kinds[token] = _kind(piece, attribute)

    def named(role: str, token: int) -> int | None:
        stated = metadata(f"tokenizer.ggml.{role}_token_id") == str(token)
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
        chat_template=metadata("tokenizer.chat_template"),
        tool_template=metadata("tokenizer.chat_template.tool_use"),
        role_tokens={
            f"{role}_token": pieces[int(given)].decode(errors="replace")
            for role, key in {"unk": "unknown", "sep": "seperator", "cls": "cls", "mask": "mask"}.items()
            if (given := metadata(f"tokenizer.ggml.{key}_token_id") or "").isdecimal() and int(given) in ids
        },
    )
    roles = (token for token in (table.bos_id, table.pad_id) if token is not None and not kinds[token])
    return with_roles(table, {token: pieces[token].decode(errors="ignore") for token in roles})


def _kind(piece: bytes, attribute: int) -> TokenKind:
    if attribute & _CONTROL:
        return TokenKind.CONTROL
    if attribute & _UNKNOWN:
        return TokenKind.UNUSED
    if attribute & _USER_DEFINED:
        return user_defined_kind(piece)
    # llama.cpp writes [UNK_BYTE_0x..] into a token that it cannot decode.
    is_text = attribute & (_NORMAL | _BYTE) and not is_padding(piece) and b"[UNK_BYTE_0x" not in piece
    return TokenKind.TEXT if is_text else TokenKind.UNUSED
