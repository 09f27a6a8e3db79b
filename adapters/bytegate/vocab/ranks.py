"""Reading vocabularies in which a token's rank is its id and its place among the merges.

tiktoken has a live `Encoding`, and rank files whose lines are a token in base64 and its id (`IQ== 0`).
Mistral's Tekken and NeMo have JSON files, in which reserved control ids come before the ranks.
"""

import base64
import binascii
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tiktoken

from bytegate.vocab.encoder import missing_byte, text_ids
from bytegate.vocab.files import File, refusing
from bytegate.vocab.table import Table, Tokenizer, TokenKind, by_id, check_size
from bytegate_grammars.errors import VocabularyError

SpecialTokens = Mapping[str, int] | Sequence[str]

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
_TEKKEN_RESERVED, _TEKKEN_SIZE = 1_000, 131_072  # Mistral's and NeMo's, for a file that states none.
_FIRST_NAMES = ["<unk>", "<s>", "</s>"]
# Mistral's files of these versions list no names: the version stands for them.
_UNLISTED_VERSIONS = ("v1", "v2", "v3", "v7")
_UNLISTED_NAMES = """[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
    [/SYSTEM_PROMPT] [TOOL_CONTENT]"""


@dataclass(eq=False, repr=False)
class RankTokenizer(Tokenizer):
    """`native` is the pattern that splits text into words. tiktoken's encoding is built at its first use."""

    pieces: list[bytes]
    kinds: bytes

    @cached_property
    def encoding(self) -> tiktoken.Encoding:
        ranks = text_ids(self.pieces, self.kinds)
        return tiktoken.Encoding(self.name, pat_str=self.native, mergeable_ranks=ranks, special_tokens={})

    def run(self, text: str) -> list[int]:
        try:
            return self.encoding.encode(text, disallowed_special=())
        except ValueError:  # The pattern runs out of stack on a very long run of one kind of character.
            if len(text) < 2:
                raise
            return self.run(text[: len(text) // 2]) + self.run(text[len(text) // 2 :])


def _with_tokenizer(table: Table, pattern: str) -> Table:
    with refusing(f"{table.name} cannot use pattern={pattern!r}"):
        import regex

        tiktoken.Encoding("", pat_str=pattern, mergeable_ranks={b"a": 0}, special_tokens={})
        if any(not match[0] for match in regex.finditer(pattern, "a 1.\n\né", timeout=1)):
            raise ValueError("it matches the empty string")
    table.tokenizer = RankTokenizer(table.name, pattern, table.pieces, table.kinds)
    return table


def read_name(name: str) -> Table:
    with refusing(f"tiktoken cannot download {name!r}; load a copy of its rank file instead"):
        return read_encoding(tiktoken.get_encoding(name))


def read_encoding(encoding: tiktoken.Encoding) -> Table:
    ranks = encoding._mergeable_ranks
    table = _tiktoken_table(f"The tiktoken encoding {encoding.name!r}", ranks, encoding._special_tokens)
    if missing_byte(ranks) is None:  # Otherwise tiktoken panics.
        table.tokenizer = RankTokenizer(table.name, encoding._pat_str, table.pieces, table.kinds)
        table.tokenizer.encoding = encoding
    return table


def read_ranks(file: File, *, special_tokens: SpecialTokens = (), pattern: str | None = None) -> Table:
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
    table = _tiktoken_table(file.name, ranks, special_tokens)
    if (byte := missing_byte(ranks)) is not None:
        raise VocabularyError(
            f"{file.name} is cut off or incomplete: it has no token for the byte 0x{byte:02X}, "
            "and a rank file needs one for each."
        )
    if pattern is None:  # The pattern of OpenAI's and Meta's vocabularies of this size.
        count = len(ranks)
        pattern = R50K_PATTERN if count < 100_000 else CL100K_PATTERN if count < 199_000 else O200K_PATTERN
    return _with_tokenizer(table, pattern)


def write_ranks(table: Table, path: str | os.PathLike[str]) -> None:
    ranks = text_ids(table.pieces, table.kinds)
    lines = (b"%s %d\n" % (base64.b64encode(table.pieces[rank]), rank) for rank in sorted(ranks.values()))
    with refusing(f"Cannot write {path}"), open(path, "wb") as file:
        file.writelines(lines)


def _tiktoken_table(name: str, ranks: dict[bytes, int], special: Mapping[str, int]) -> Table:
    # Of two names for one id, the first is its spelling.
    names = {token: spelling.encode() for spelling, token in reversed([*special.items()])}
    pieces = by_id([*ranks, *names.values()], [*ranks.values(), *names], b"", name)
    kinds = bytearray(len(pieces))
    for token in names:
        kinds[token] = TokenKind.CONTROL
    stops = [special[stop] for stop in _STOPS if stop in special]
    eos_id = next(iter(stops), None)
    return Table(name, pieces, bytes(kinds), frozenset(stops), eos_id=eos_id, unread=dict(special))


def read_tekken(
    name: str,
    content: Any,
    size: int | None,
    *,
    special_tokens: SpecialTokens = (),
    pattern: str | None = None,
) -> Table:
    """A list of `special_tokens` names the reserved ids that follow `</s>`."""
    with refusing(f"{name} is not a whole Tekken or NeMo rank file"):
        content = {"vocab": content} if isinstance(content, list) else content
        config, entries = content.get("config") or {}, content["vocab"]
        reserved = config.get("default_num_special_tokens", _TEKKEN_RESERVED)
        stated = config.get("default_vocab_size")
        if stated is not None and stated > reserved + len(entries):
            raise ValueError(f"it states {stated} tokens and has {reserved + len(entries)}")
        # Past a stated size, the model's logits are padding and not further ranks.
        total = min(filter(None, (stated, size)), default=_TEKKEN_SIZE)
        check_size(total, name)
        if not 0 <= reserved <= total - 256:
            raise ValueError(f"a size of {total} has no room for {reserved} reserved ids and 256 bytes")
        texts = [_piece(entry, rank) for rank, entry in enumerate(entries[: total - reserved])]
        if len(texts) < 256 or len(set(texts)) < len(texts):
            raise ValueError("its tokens must be the 256 bytes and then others, none of them twice")

        listed = content.get("special_tokens") or []
        if not isinstance(special_tokens, Mapping):
            names = dict.fromkeys([*_FIRST_NAMES, *special_tokens]) if special_tokens else {}
            special_tokens = {spelling: rank for rank, spelling in enumerate(names)}
        if not listed:
            implied = _UNLISTED_NAMES.split() if config.get("version") in _UNLISTED_VERSIONS else []
            listed = _listing(dict(enumerate(_FIRST_NAMES + implied)))[:reserved]
        listed = listed + _listing({rank: spelling for spelling, rank in special_tokens.items()})
        pattern = pattern or config.get("pattern") or TEKKEN_PATTERN
        return _tekken_table(name, listed, reserved, texts, pattern)


def read_tekkenizer(tokenizer: Any) -> Table:
    """mistral-common's own object."""
    ranks = tokenizer._model._mergeable_ranks
    texts = sorted(ranks, key=ranks.__getitem__)
    listed, pattern = tokenizer._all_special_tokens, tokenizer._model._pat_str
    return _tekken_table("The Tekken tokenizer", listed, tokenizer.num_special_tokens, texts, pattern)


def _listing(names: dict[int, str]) -> list[dict[str, Any]]:
    return [{"rank": rank, "token_str": spelling} for rank, spelling in names.items()]


def _piece(entry: dict[str, Any], rank: int) -> bytes:
    if entry["rank"] != rank:
        raise ValueError(f"entry {rank} has the rank {entry['rank']!r}")
    try:
        piece = binascii.a2b_base64(entry["token_bytes"], strict_mode=True)
    except ValueError:
        raise ValueError(f"rank {rank}, {entry['token_bytes']!r}, is not base64") from None
    if rank < 256 and piece != bytes([rank]):
        raise ValueError(f"rank {rank} is {piece!r}, but the first 256 ranks must be the single bytes")
    return piece


def _tekken_table(name: str, listed: list[Any], reserved: int, texts: list[bytes], pattern: str) -> Table:
    """`listed` has the entries of the reserved ids that have names, as in a file's `special_tokens`."""
    numbered = {f"<SPECIAL_{rank}>": rank for rank in range(reserved)}
    names = list(numbered)
    kinds = bytearray([TokenKind.CONTROL]) * reserved + bytes(len(texts))
    for entry in listed:
        rank, spelling = entry["rank"], getattr(entry["token_str"], "value", entry["token_str"])
        if not 0 <= rank < reserved:
            raise VocabularyError(
                f"{name}: {spelling!r} has the id {rank}, not one of the {reserved} reserved."
            )
        names[rank] = spelling
        kinds[rank] = TokenKind.CONTROL if entry.get("is_control", True) else TokenKind.USER_DEFINED
    ids = {spelling: rank for rank, spelling in enumerate(names)}
    eos_id = ids.get("</s>")
    table = Table(
        name,
        [*map(str.encode, names), *texts],
        bytes(kinds),
        frozenset(() if eos_id is None else [eos_id]),
        bos_id=ids.get("<s>"),
        pad_id=ids.get("<pad>", eos_id),
        adds_bos=True,
        unread=ids | {alias: rank for alias, rank in numbered.items() if alias not in ids},
    )
    return _with_tokenizer(table, pattern)
