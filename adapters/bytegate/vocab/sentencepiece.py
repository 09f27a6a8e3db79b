"""Reading a SentencePiece `.model` file, or a live processor."""

from collections.abc import Iterator
from typing import Any

from bytegate.vocab.files import File, refusing
from bytegate.vocab.table import Table, Tokenizer, TokenKind, user_defined_kind
from bytegate_grammars.errors import VocabularyError

# Numbers from sentencepiece_model.proto: the fields of a model, those of a piece, and the types of piece.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _TYPE = 1, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_KINDS = {_UNKNOWN: TokenKind.UNUSED, _CONTROL: TokenKind.CONTROL, _UNUSED: TokenKind.UNUSED}


def read_model(file: File) -> Table:
    try:
        from sentencepiece import SentencePieceProcessor
    except ImportError:
        raise VocabularyError(f"{file.name} is a SentencePiece model: pip install sentencepiece.") from None
    with refusing(f"{file.name} is cut off or is not a SentencePiece model"):
        # The library reads what it can of a cut-off file, and does not tell which pieces are user-defined.
        fields = list(_fields(file.data))
        if not {_TRAINER, _NORMALIZER} <= {number for number, _ in fields}:
            raise ValueError("its settings, which follow the pieces, are missing")
        processor = SentencePieceProcessor(model_proto=file.data)
        entries = [dict(_fields(entry)) for number, entry in fields if number == _PIECES]

    pieces, kinds = [], bytearray()
    for entry in entries:
        piece, family = entry[_TEXT], entry.get(_TYPE, _NORMAL)
        kind = user_defined_kind(piece) if family == _USER_DEFINED else _KINDS.get(family, TokenKind.TEXT)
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
        Tokenizer(file.name, processor),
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
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, offset = _varint(message, offset)
            yield number, value
            continue
        length = 4 if wire_type == 5 else 8
        if wire_type == 2:
            length, offset = _varint(message, offset)
        if offset + length > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[offset : offset + length]
        offset += length


def _varint(message: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, offset + count + 1
    raise ValueError("a number runs past the end")
