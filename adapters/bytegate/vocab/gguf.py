"""The metadata of a GGUF file, read far enough to catch what would make llama.cpp abort the process."""

import mmap
import os
import struct
from collections import Counter
from collections.abc import Collection
from typing import Any

from bytegate.vocab.encoder import UTF8_BYTES
from bytegate.vocab.files import refuse_placeholder
from bytegate.vocab.table import check_size
from bytegate_grammars.errors import VocabularyError

MAGIC = b"GGUF"
# GGUF's codes for types, with `struct`'s letter for each kind of number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_BYTE_TOKEN = 6  # Among token types.
_TOKENS, _TYPES, _MODEL = b"tokenizer.ggml.tokens", b"tokenizer.ggml.token_type", b"tokenizer.ggml.model"


def check_gguf(path: str | os.PathLike[str]) -> bytes:
    """Raises `VocabularyError` unless llama.cpp can safely open the file. Returns it without its weights."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            refuse_placeholder(file.read(64), name)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                values, entries = _read_metadata(data, name)
    except OSError as error:
        raise VocabularyError(f"Cannot read {name}: {error.strerror}.") from None
    except (struct.error, OverflowError):
        raise VocabularyError(f"{name} is cut off or damaged in its metadata: download it again.") from None
    _check_tokens(values, name)
    return b"".join([MAGIC, struct.pack("<IQQ", 3, 0, len(entries)), *entries, bytes(64)])


def check_byte_fallback(tokens: Collection[bytes], name: str) -> None:
    for byte in UTF8_BYTES:
        if b"<0x%02X>" % byte not in tokens and bytes([byte]) not in tokens:
            raise VocabularyError(
                f"{name} is a SentencePiece vocabulary without the byte token <0x{byte:02X}>, and llama.cpp "
                "aborts on text that needs one. Convert it from a tokenizer trained with byte fallback."
            )


def _read_metadata(data: mmap.mmap, name: str) -> tuple[dict[bytes, Any], list[bytes]]:
    """The values that `_check_tokens` needs, and the bytes of the entries for a file without weights."""
    if data[:4] != MAGIC:
        raise VocabularyError(f"{name} is not a GGUF file: it starts with {data[:8]!r}.")
    version, _, count = struct.unpack_from("<IQQ", data, 4)
    if version not in (2, 3):
        raise VocabularyError(f"{name} is GGUF version {version}, not 2 or 3: convert the model again.")
    values: dict[bytes, Any] = {}
    entries, offset = [], 24
    for _ in range(count):
        start = offset
        (key,), offset = _strings(data, offset, 1)
        kind, inner, length = struct.unpack_from("<IIQ", data[offset : offset + 16].ljust(16))
        kind, length, offset = (inner, length, offset + 16) if kind == _ARRAY else (kind, 1, offset + 4)
        if not key or length > len(data) or (kind != _STRING and kind not in _NUMBERS):
            raise struct.error
        if kind == _STRING:
            values[key], offset = _strings(data, offset, length, keep=key in (_TOKENS, _MODEL))
        else:
            layout = struct.Struct(f"<{length}{_NUMBERS[kind]}")
            values[key] = layout.unpack_from(data, offset) if key == _TYPES else ()
            offset += layout.size
        if not key.startswith(b"split."):
            entries.append(data[start:offset])
    if offset > len(data):
        raise struct.error
    return values, entries


def _strings(data: mmap.mmap, offset: int, count: int, keep: bool = True) -> tuple[list[bytes], int]:
    length_at, found = struct.Struct("<Q").unpack_from, []
    for _ in range(count):
        start = offset + 8
        offset = start + length_at(data, offset)[0]
        if keep:
            found.append(data[start:offset])
    return found, offset


def _check_tokens(values: dict[bytes, Any], name: str) -> None:
    tokens, types, model = (values.get(key, ()) for key in (_TOKENS, _TYPES, _MODEL))
    if not tokens:
        raise VocabularyError(
            f"{name} holds no vocabulary. If it is one part of a split model, give the first part."
        )
    check_size(len(tokens), name)
    # llama.cpp reads a token up to its first NUL, and names an empty one after its id.
    if b"" in tokens or 0 in b"".join(tokens):
        tokens = [token.partition(b"\0")[0] or b"[EMPTY_%d]" % index for index, token in enumerate(tokens)]
    distinct = set(tokens)
    if len(distinct) < len(tokens):
        repeated = Counter(tokens).most_common(1)[0][0]
        first = tokens.index(repeated)
        raise VocabularyError(
            f"{name}: tokens {first} and {tokens.index(repeated, first + 1)} are both "
            f"{repeated.decode(errors='replace')!r}, and llama.cpp aborts on that. Convert the model again."
        )
    if _TYPES in values and len(types) < len(tokens):
        raise VocabularyError(
            f"{name} has {len(tokens)} tokens and {len(types)} token types: convert it again."
        )
    if model == [b"llama"]:
        check_byte_fallback(distinct, name)
    if model == [b"bert"] and _BYTE_TOKEN in types:
        raise VocabularyError(
            f"{name}: token {types.index(_BYTE_TOKEN)} is a byte token in a WordPiece vocabulary, "
            "and llama.cpp aborts on that. Convert the model again."
        )
