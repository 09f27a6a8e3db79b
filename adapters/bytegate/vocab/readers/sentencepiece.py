"""SentencePiece: a `.model` file or a live processor."""

from collections.abc import Iterator
from typing import Any

from bytegate.vocab.readers.files import File, refusing
from bytegate.vocab.readers.markers import user_defined_kind
from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars.errors import VocabularyError

_USER_DEFINED, _BYTE = 4, 6
_KINDS = {2: TokenKind.UNUSED, 3: TokenKind.CONTROL, 5: TokenKind.UNUSED}  # Unknown, control and unused.


class SentencePieceTokenizer:
    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def split(self, text: str) -> list[int]:
        ids: list[int] = self._processor.encode(text)
        return ids

    tokenize = split


def read_model(file: File) -> Table:
    try:
        from sentencepiece import SentencePieceProcessor
    except ImportError:
        raise VocabularyError(f"{file.name} is a SentencePiece model: pip install sentencepiece.") from None
    with refusing(f"{file.name} is cut off or is not a SentencePiece model"):
        # The library reads what it can of a cut-off file, and does not tell which pieces are user-defined.
        fields = list(_fields(file.data))
        if not {2, 3} <= {number for number, _ in fields}:
            raise ValueError("its settings, which follow the pieces, are missing")
        processor = SentencePieceProcessor(model_proto=file.data)
        entries = [dict(_fields(entry)) for number, entry in fields if number == 1]

    pieces, kinds = [], bytearray()
    for entry in entries:
        piece, family = entry[1], entry.get(3)
        kind = (
            user_defined_kind(piece) if family == _USER_DEFINED else _KINDS.get(family or 1, TokenKind.TEXT)
        )
        if family == _BYTE:
            piece = bytes([int(piece[3:5], 16)])
        elif kind == TokenKind.TEXT:
            piece = piece.replace("▁".encode(), b" ")
        pieces.append(piece)
        kinds.append(kind)
    controls = (token for token, kind in enumerate(kinds) if kind == TokenKind.CONTROL)
    return Table(
        file.name,
        pieces,
        bytes(kinds),
        frozenset({processor.eos_id()} - {-1}),
        SentencePieceTokenizer(processor),
        bos_id=processor.bos_id(),
        pad_id=processor.pad_id(),
        adds_bos=True,
        unread={pieces[token].decode(errors="replace"): token for token in controls},
    )


def read_processor(processor: Any) -> Table:
    return read_model(File("The SentencePiece processor", processor.serialized_model_proto()))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a Protocol Buffers message."""
    offset = 0
    while offset < len(message):
        tag, offset = _varint(message, offset)
        if tag & 7 == 0:
            value, offset = _varint(message, offset)
            yield tag >> 3, value
            continue
        length, offset = _varint(message, offset) if tag & 7 == 2 else (4 if tag & 7 == 5 else 8, offset)
        if offset + length > len(message):
            raise ValueError("a field runs past the end")
        yield tag >> 3, message[offset : offset + length]
        offset += length


def _varint(message: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, offset + count + 1
    raise ValueError("a number runs past the end")
