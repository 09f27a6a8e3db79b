"""A table as llguidance wants it."""

from collections.abc import Sequence

from llguidance import LLTokenizer

from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars import limits
from bytegate_grammars.engine import make_tokenizer
from bytegate_grammars.errors import VocabularyError


def to_llguidance(table: Table, slices: Sequence[str] | None = None) -> LLTokenizer:
    """`slices` are regexes that speed up masks: None for the engine's own, `[]` for none."""
    if not table.eos_ids:
        known = ", ".join(map(repr, list(table.markers)[:8]))
        raise VocabularyError(
            f"{table.name} names no stop token. Load it with eos=, the id or spelling of each token "
            f"that ends the model's output.{f' Its markers include {known}.' if known else ''}"
        )
    # To the engine, the byte 0xFF starts a marker and an empty token is never allowed. No text has 0xFF.
    tokens = [b"" if 0xFF in piece else piece for piece in table.pieces]
    for token in table.non_text_ids:
        spelling = (table.pieces[token] or b"<[%d]>" % token)[: limits.TOKEN_BYTES - 1]
        tokens[token] = b"" if table.kinds[token] == TokenKind.UNUSED else b"\xff" + spelling
    try:
        return make_tokenizer(
            tokens, sorted(table.eos_ids), table.encode, None if slices is None else [*slices]
        )
    except ValueError as error:
        raise VocabularyError(f"llguidance refuses {table.name} with slices={slices!r}: {error}") from None
