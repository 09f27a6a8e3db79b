"""tiktoken: an `Encoding`, or a rank file, whose lines are a token in base64 and its id (`IQ== 0`)."""

import base64
import binascii
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tiktoken

from bytegate.vocab.readers.files import File, refusing
from bytegate.vocab.spelling import missing_byte, text_ids
from bytegate.vocab.table import Table, TokenKind, by_id
from bytegate_grammars.errors import VocabularyError

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SIGNS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
R50K_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CL100K_PATTERN = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
O200K_PATTERN = rf"{_WORDS[0]}{_ENDINGS}?|{_WORDS[1]}{_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
TEKKEN_PATTERN = rf"{_WORDS[0]}|{_WORDS[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"

# tiktoken's own end of text, and the two that end a turn in its o200k_harmony.
_STOPS = ("<|endoftext|>", "<|return|>", "<|call|>")


class RankTokenizer:
    """Byte-pair encoding in which a text token's id is its rank. It uses `encoding` if there is one yet."""

    def __init__(self, table: Table, pattern: str, encoding: tiktoken.Encoding | None = None) -> None:
        self._name, self._pieces, self._kinds, self._pattern = table.name, table.pieces, table.kinds, pattern
        if encoding is not None:
            self._encoding = encoding
            return
        with refusing(f"{table.name} cannot use pattern={pattern!r}"):
            import regex

            tiktoken.Encoding("", pat_str=pattern, mergeable_ranks={b"a": 0}, special_tokens={})
            if any(not match[0] for match in regex.finditer(pattern, "a 1.\n\né", timeout=1)):
                raise ValueError("it matches the empty string")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_name", "_pieces", "_kinds", "_pattern")}

    def split(self, text: str) -> list[int]:
        with refusing(f"{self._name} cannot tokenize {text[:40]!r}"):
            try:
                return self._encoding.encode(text, disallowed_special=())
            except ValueError:  # The pattern runs out of stack on a very long run of one kind of character.
                if len(text) < 2:
                    raise
                return self.split(text[: len(text) // 2]) + self.split(text[len(text) // 2 :])

    tokenize = split

    @cached_property
    def _encoding(self) -> tiktoken.Encoding:
        ranks = text_ids(self._pieces, self._kinds)
        return tiktoken.Encoding(self._name, pat_str=self._pattern, mergeable_ranks=ranks, special_tokens={})


def read_name(name: str) -> Table:
    with refusing(f"tiktoken cannot download {name!r}; load a copy of its rank file instead"):
        return read_encoding(tiktoken.get_encoding(name))


def read_encoding(encoding: tiktoken.Encoding) -> Table:
    ranks = encoding._mergeable_ranks
    table = _table(
        f"The tiktoken encoding {encoding.name!r}", ranks, ranks.values(), encoding._special_tokens
    )
    if missing_byte(ranks) is None:  # Otherwise tiktoken panics.
        table.tokenizer = RankTokenizer(table, encoding._pat_str, encoding)
    return table


def read_ranks(
    file: File, special_tokens: Mapping[str, int] | Sequence[str] = (), pattern: str | None = None
) -> Table:
    """A list of `special_tokens` takes the ids after the last rank."""
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(file.data.splitlines(), 1):
        if not (words := line.split()):
            continue
        try:
            spelling, rank = words
            piece = b"" if spelling == b"=" else binascii.a2b_base64(spelling, strict_mode=True)
            if piece in ranks:
                raise VocabularyError(f"{file.name}: line {number} repeats the token {piece!r}.")
            ranks[piece] = int(rank)
        except ValueError:
            raise VocabularyError(
                f"{file.name} is cut off or damaged: line {number}, {line[:60]!r}, "
                "is not a token in base64 and its rank."
            ) from None
    if not isinstance(special_tokens, Mapping):
        special_tokens = {name: token for token, name in enumerate(special_tokens, max(ranks.values()) + 1)}
    table = _table(file.name, ranks, ranks.values(), special_tokens)
    if (byte := missing_byte(ranks)) is not None:
        raise VocabularyError(
            f"{file.name} is cut off or incomplete: it has no token for the byte 0x{byte:02X}, "
            "and a rank file needs one for each."
        )
    if pattern is None:  # The pattern of OpenAI's and Meta's vocabularies of this size.
        count = len(ranks)
        pattern = R50K_PATTERN if count < 100_000 else CL100K_PATTERN if count < 199_000 else O200K_PATTERN
    table.tokenizer = RankTokenizer(table, pattern)
    return table


def write_ranks(table: Table, path: str | os.PathLike[str]) -> None:
    ranks = text_ids(table.pieces, table.kinds)
    lines = (b"%s %d\n" % (base64.b64encode(table.pieces[rank]), rank) for rank in sorted(ranks.values()))
    with refusing(f"Cannot write {path}"), open(path, "wb") as file:
        file.writelines(lines)


def _table(name: str, tokens: Iterable[bytes], ranks: Iterable[int], special: Mapping[str, int]) -> Table:
    names = {token: spelling.encode() for spelling, token in reversed([*special.items()])}
    pieces = by_id([*tokens, *names.values()], [*ranks, *names], b"", name)
    kinds = bytearray(len(pieces))
    for token in names:
        kinds[token] = TokenKind.CONTROL
    stops = [special[stop] for stop in _STOPS if stop in special]
    return Table(
        name,
        pieces,
        bytes(kinds),
        frozenset(stops),
        eos_id=next(iter(stops), None),
        unread=dict(special),
    )
