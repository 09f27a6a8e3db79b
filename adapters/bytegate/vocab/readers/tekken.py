"""JSON rank files: Mistral's Tekken, and NeMo's bare list. Reserved control ids come before the text."""

import binascii
from collections.abc import Mapping, Sequence
from typing import Any

from bytegate.vocab.readers.files import refusing
from bytegate.vocab.readers.tiktoken import TEKKEN_PATTERN, RankTokenizer
from bytegate.vocab.table import Table, TokenKind, check_size
from bytegate_grammars.errors import VocabularyError

_RESERVED, _NEMO_SIZE = 1_000, 131_072
_FIRST_NAMES = ["<unk>", "<s>", "</s>"]
# Mistral's files of these versions list no names: the version stands for them.
_UNLISTED_VERSIONS = ("v1", "v2", "v3", "v7")
_UNLISTED_NAMES = """[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
    [/SYSTEM_PROMPT] [TOOL_CONTENT]"""


def read_json(
    name: str,
    content: Any,
    size: int | None,
    special_tokens: Mapping[str, int] | Sequence[str] = (),
    pattern: str | None = None,
) -> Table:
    """A list of `special_tokens` names the reserved ids that follow `</s>`."""
    with refusing(f"{name} is not a whole Tekken or NeMo rank file"):
        content = {"vocab": content} if isinstance(content, list) else content
        config, entries = content.get("config") or {}, content["vocab"]
        reserved = config.get("default_num_special_tokens", _RESERVED)
        stated = config.get("default_vocab_size")
        if stated is not None and stated > reserved + len(entries):
            raise ValueError(f"it states {stated} tokens and has {reserved + len(entries)}")
        # Past a stated size, the model's logits are padding and not further ranks.
        total = min(filter(None, (stated, size)), default=_NEMO_SIZE)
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
        return _table(name, listed, reserved, texts, pattern or config.get("pattern") or TEKKEN_PATTERN)


def read_tekkenizer(tokenizer: Any) -> Table:
    """mistral-common's own object."""
    ranks = tokenizer._model._mergeable_ranks
    texts = sorted(ranks, key=ranks.__getitem__)
    listed, pattern = tokenizer._all_special_tokens, tokenizer._model._pat_str
    return _table("The Tekken tokenizer", listed, tokenizer.num_special_tokens, texts, pattern)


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


def _table(name: str, listed: list[Any], reserved: int, texts: list[bytes], pattern: str) -> Table:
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
    table.tokenizer = RankTokenizer(table, pattern)
    return table
