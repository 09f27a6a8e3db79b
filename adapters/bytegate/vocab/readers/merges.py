"""A byte-level BPE as two files: `vocab.json` and `merges.txt`, or GPT-2's `encoder.json` and `vocab.bpe`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bytegate.vocab.readers import huggingface
from bytegate.vocab.readers.files import File, refusing
from bytegate.vocab.readers.markers import Added, user_defined_kind, with_added
from bytegate.vocab.table import Table, by_id
from bytegate_grammars.errors import VocabularyError

_NORMALIZERS = ("nfc", "nfd", "nfkc", "nfkd")
_STRAYS = 8  # Real vocabularies have a few text tokens that no merge makes.
_GPT2_STOP = 50_256


def read_pair(
    first: File,
    second: File,
    special_tokens: Mapping[str, int] | Sequence[str] = (),
    pattern: str | None = None,
    add_prefix_space: bool = False,
    lowercase: bool = False,
    unicode_normalizer: str | None = None,
    continuing_subword_prefix: str | None = None,
    end_of_word_suffix: str | None = None,
    dropout: float | None = None,
    trim_offsets: bool = False,
) -> Table:
    """The files come in either order. `dropout` and `trim_offsets` change no bytes, so are unused."""
    ids_file, merges_file = (first, second) if _is_json(first) else (second, first)
    name = f"{ids_file.name} with {merges_file.name}"
    if unicode_normalizer not in (None, *_NORMALIZERS):
        raise VocabularyError(f"unicode_normalizer is {unicode_normalizer!r}: use one of {_NORMALIZERS}.")
    ids = ids_file.json()
    with refusing(f"{name} is not a vocabulary with its merges"):
        by_id(list(ids), list(ids.values()), "", ids_file.name)
        # ByteLevelBPETokenizer takes both options and then trains without them, so see if the files do.
        prefix, suffix = continuing_subword_prefix or "", end_of_word_suffix or ""
        lines = merges_file.data.decode().splitlines()
        prefix = prefix if all(f" {prefix}" in line for line in lines[1:] if line) else ""
        suffix = suffix if any(token.endswith(suffix) for token in ids) else ""
        merges = _read_merges(lines, ids, prefix)
    made = {left + right[len(prefix) :] for left, right in merges}
    letters = {token for token in ids if len(token.removesuffix(suffix).removeprefix(prefix)) < 2}
    # A trainer puts its special tokens before the letters; elsewhere only their shape tells.
    start = min(map(ids.get, letters), default=0)
    unmade = [token for token in ids if token not in made and token not in letters]
    markers = {
        token: ids[token] for token in unmade if ids[token] < start or user_defined_kind(token.encode())
    }
    if len(strays := [token for token in unmade if token not in markers]) > _STRAYS:
        raise VocabularyError(
            f"{merges_file.name} is cut off or belongs to another vocabulary: no merge makes {strays[0]!r} "
            f"or {len(strays) - 1} other tokens of {ids_file.name}. If they have a subword prefix or word "
            "suffix, pass continuing_subword_prefix= or end_of_word_suffix=."
        )

    forms = [(unicode_normalizer or "").upper(), "Lowercase" * lowercase]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": True,
    }
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    patterned = {"type": "Sequence", "pretokenizers": [split, level | {"use_regex": False}]}
    config = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": form} for form in forms if form]},
        "pre_tokenizer": level if pattern is None else patterned,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "continuing_subword_prefix": prefix or None,
            "end_of_word_suffix": suffix or None,
        },
    }
    table = huggingface.read_json(File(name, json.dumps(config).encode()))
    if not isinstance(special_tokens, Mapping):
        new = [token for token in special_tokens if token not in ids]
        known = ids | {token: number for number, token in enumerate(new, len(table))}
        special_tokens = {token: known[token] for token in special_tokens}
    markers |= special_tokens
    added = {token: Added(spelling, True) for spelling, token in markers.items()}
    table = with_added(table, added, tokens=by_id(list(ids), list(ids.values()), "", name))
    is_gpt2 = ids.get("<|endoftext|>") == _GPT2_STOP == len(ids) - 1
    return replace(table, unread=table.unread | markers, eos_ids=frozenset([_GPT2_STOP] if is_gpt2 else []))


def _is_json(file: File) -> bool:
    return file.data.lstrip().startswith(b"{") and b'":' in file.data[:200].replace(b'" :', b'":')


def _read_merges(lines: list[str], ids: dict[str, Any], prefix: str) -> list[list[str]]:
    merges = []
    for number, line in enumerate(lines, 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        pair = line.split(" ")
        if len(pair) != 2 or not pair[1].startswith(prefix) or pair[0] + pair[1][len(prefix) :] not in ids:
            raise ValueError(
                f"line {number} of the merges, {line[:60]!r}, makes no token with "
                f"continuing_subword_prefix={prefix or None!r}"
            )
        merges.append(pair)
    return merges
