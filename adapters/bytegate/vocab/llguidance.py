"""A table as llguidance wants it, even one that cannot spell every text, such as T5's."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLTokenizer

from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars import limits
from bytegate_grammars.engine import compile_grammar, make_tokenizer
from bytegate_grammars.errors import ConstraintError, VocabularyError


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


def is_stuck(engine_error: str) -> bool:
    """Whether the engine found no token to allow, or our encoder none to spell its forced text."""
    return "NoExtension" in engine_error or VocabularyError.__name__ in engine_error


def refuse_unspellable(table: Table, grammar: str, tokens: list[int]) -> None:
    """Call when stuck. Raises `VocabularyError` if the grammar needs a character that no token has."""
    if not table.missing_bytes or any(table.kinds[token] != TokenKind.TEXT for token in tokens):
        return
    try:
        engine = compile_grammar(grammar)  # On single bytes.
    except ConstraintError:
        return
    text = b"".join(table.pieces[token] for token in tokens)
    engine.consume_tokens(list(text))
    for _ in range(limits.FORCED_BYTES):  # A word may be spelled only as a whole.
        mask = np.frombuffer(engine.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little")[:255].nonzero()[0].tolist()
        if engine.is_error() or not allowed:
            break
        engine.consume_token(allowed[0])
        text += bytes(allowed[:1])
    try:
        table.encode(text.decode(errors="ignore"))
    except VocabularyError as error:
        raise VocabularyError(f"The constraint needs text that the model cannot write. {error}") from None
