"""Reading a tokenizer of Hugging Face's `tokenizers`, 0.23 or 1.x.

It may be live, a `tokenizer.json`, or a byte-level BPE as a pair of files: `vocab.json` and `merges.txt`, or
GPT-2's `encoder.json` and `vocab.bpe`.
"""

import base64
import copy
import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import tokenizers

from bytegate.vocab import decoders
from bytegate.vocab.files import File, refusing
from bytegate.vocab.table import Added, Table, Tokenizer, TokenKind, by_id, check_ids, user_defined_kind
from bytegate_grammars.errors import VocabularyError

_MARKER_SHAPE = re.compile(r"<\|\w.*\|>|</?[a-z_]+>|\[[A-Z_]{2,}\]")
_CHARSMAP = re.compile(r'"precompiled_charsmap"\s*:\s*"([\w+/=]{8})')
_UNSEEN = "\U0002b739"  # A rare letter, to draw out the unknown token.
_NORMALIZERS = ("nfc", "nfd", "nfkc", "nfkd")
_STRAYS = 8  # Real vocabularies have a few text tokens that no merge makes.
_GPT2_STOP = 50_256


class HuggingFaceTokenizer(Tokenizer):
    """`native` is ours alone, and has no padding, truncation or dropout."""

    @cached_property
    def compiled(self) -> Any:
        return self.native.compile() if hasattr(self.native, "compile") else self.native

    def run(self, text: str) -> list[int]:
        return list(self.compiled.encode(text, add_special_tokens=False).ids)


def read_json(file: File) -> Table:
    with refusing(f"{file.name} is cut off or is not a valid tokenizer.json"):
        text = file.data.decode("utf-8-sig")
        if found := _CHARSMAP.search(text):  # The library allocates what it states, and aborts if it cannot.
            stated = int.from_bytes(base64.b64decode(found[1])[:4], "little")
            if stated > len(text):
                raise ValueError(f"its precompiled_charsmap states {stated:,} bytes")
        table = _read(tokenizers.Tokenizer.from_str(text), file.name)
        assert isinstance(table.tokenizer, HuggingFaceTokenizer)
        for entry in _member(text, "added_tokens"):  # The library renumbers them without a word.
            used = table.tokenizer.compiled.token_to_id(entry["content"])
            if entry["content"] and used != entry["id"]:
                raise VocabularyError(
                    f"{file.name} is inconsistent: it gives {entry['content']!r} the id {entry['id']}, and "
                    f"tokenizers gives it {used}. Added tokens must follow the others without a gap."
                )
        return table


def read_tokenizer(tokenizer: Any, name: str = "The Hugging Face tokenizer") -> Table:
    """A live one, or a wrapper of one such as `ByteLevelBPETokenizer`."""
    with refusing(f"{name} cannot be read"):
        return _read(_private_copy(getattr(tokenizer, "_tokenizer", tokenizer)), name)


def _member(text: str, key: str) -> Any:
    """One list or object from the text of a tokenizer.json. Parsing the merges too would take far longer."""
    found = re.search(rf'"{key}"\s*:\s*(?=[\[{{])', text)
    return json.JSONDecoder().raw_decode(text, found.end())[0] if found else []


def _private_copy(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, tokenizers.Tokenizer):  # A CompiledTokenizer.
        return tokenizers.Tokenizer.from_str(tokenizer.__reduce__()[1][0].decode())
    if hasattr(tokenizer, "compile"):
        return copy.copy(tokenizer)
    # In 0.23 a copy goes through JSON, so share the parts instead.
    twin = tokenizers.Tokenizer(tokenizer.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(twin, part, getattr(tokenizer, part))
    added = tokenizer.get_added_tokens_decoder()
    twin.add_tokens([added[token] for token in sorted(added)])
    return twin if twin.get_added_tokens_decoder() == added else copy.copy(tokenizer)


def _prepared(tokenizer: Any, name: str) -> tuple[Any, dict[str, int]]:
    """The tokenizer without padding, truncation and dropout, and the ids of its model's tokens."""
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        # Compiling hides a repeated id and aborts on a huge one, so take the ids from the text.
        text = tokenizer.to_str()
        check_ids([0, *(entry["id"] for entry in _member(text, "added_tokens"))], name)
        ids = _member(text, "vocab")
        if isinstance(ids, list):
            ids = {spelling: token for token, (spelling, _) in enumerate(ids)}
        has_dropout = re.search(r'"dropout":\s*(0\.|1\.)', text)
    else:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        ids = tokenizer.get_vocab(with_added_tokens=False)
        has_dropout = getattr(tokenizer.model, "dropout", None)
    if has_dropout:
        config = json.loads(tokenizer.to_str())
        config["model"]["dropout"] = None
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(config))
    return tokenizer, ids


def _read(tokenizer: Any, name: str) -> Table:
    tokenizer, ids = _prepared(tokenizer, name)
    if not ids:
        raise VocabularyError(f"{name} has no tokens: train it first.")
    tokens = by_id(list(ids), list(ids.values()), "", name)
    own = HuggingFaceTokenizer(name, tokenizer)
    compiled = own.compiled
    decode = _decoder(own, tokens)
    pieces, kinds = decode(tokens), bytearray(len(tokens))

    listed = compiled.get_added_tokens_decoder() if compiled is tokenizer else compiled.added_tokens
    added = {
        token: Added(entry.content, entry.special or getattr(entry, "control", False))
        for token, entry in listed.items()
    }
    unread = _unflagged_controls(own, ids, added)
    added |= {token: Added(spelling, True) for spelling, token in unread.items()}

    unknown = {token for token, entry in added.items() if entry.content == "<unk>"}
    unknown.add(ids.get(getattr(tokenizer.model, "unk_token", None) or "", len(tokens)))
    unknown.update(own.split(_UNSEEN))
    for token in unknown:
        if token < len(pieces) and pieces[token].strip() not in _UNSEEN.encode():
            pieces[token], kinds[token] = tokens[token].encode(), TokenKind.UNUSED

    around = list(compiled.encode("").ids)[:1]  # The first of the tokens that it puts around every text.
    adds_bos = bool(around) and list(compiled.encode("a").ids)[:1] == around
    bos_id = around[0] if adds_bos else None
    table = Table(name, pieces, bytes(kinds), tokenizer=own, unread=unread)
    return replace(table.with_added(added, decode, tokens), bos_id=bos_id, adds_bos=adds_bos)


def _unflagged_controls(
    own: HuggingFaceTokenizer, ids: dict[str, int], added: Container[int]
) -> dict[str, int]:
    """Control tokens that are only in the model's vocabulary. No merge makes one, and no text leads to it."""
    return {
        spelling: ids[spelling]
        for spelling in filter(_MARKER_SHAPE.fullmatch, ids)
        if ids[spelling] not in added
        and not any(spelling[:cut] in ids and spelling[cut:] in ids for cut in range(1, len(spelling)))
        and ids[spelling] not in own.split(f"{spelling} {spelling}\n{spelling}")
    }


def _decoder(own: HuggingFaceTokenizer, tokens: list[str]) -> decoders.Decoder:
    tokenizer, name = own.native, own.name
    model, decoder = tokenizer.model, tokenizer.decoder
    family = type(model).__name__
    if decoder is not None:
        falls_back = any(token < len(tokens) and tokens[token] == "<0xF0>" for token in own.split(_UNSEEN))
        decode = decoders.from_json(json.loads(decoder.__getstate__()), falls_back, name)
    elif family == "WordLevel":
        decode = partial(decoders.word_piece, prefix="\0")
    else:
        decode = decoders.by_trial(tokens, own.split, name)
    if family != "BPE" or decode is not decoders.byte_level:
        return decode
    suffix = model.end_of_word_suffix
    if not model.continuing_subword_prefix and not suffix:
        return decode
    # The byte-level decoder leaves these affixes in the text, though they stand for no bytes.
    bare = decoders.without_affixes(json.loads(tokenizer.to_str())["model"], tokens)
    words = tokenizer.pre_tokenizer
    if suffix and words is not None and re.search(rb'"(Removed|Whitespace\w*)"', words.__getstate__()):
        # Where spaces are dropped, as in CLIP, the end of a word stands for one.
        bare |= {token: text + "Ġ" for token, text in bare.items() if text and token.endswith(suffix)}
    return lambda spellings: decode([bare.get(token, token) for token in spellings])


def read_pair(
    first: File,
    second: File,
    *,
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
        tokens = by_id(list(ids), list(ids.values()), "", ids_file.name)
        # ByteLevelBPETokenizer takes both options and then trains without them, so see if the files do.
        prefix, suffix = continuing_subword_prefix or "", end_of_word_suffix or ""
        lines = merges_file.data.decode().splitlines()
        prefix = prefix if all(f" {prefix}" in line for line in lines[1:] if line) else ""
        suffix = suffix if any(token.endswith(suffix) for token in ids) else ""
        merges = _read_merges(lines, ids, prefix)
    markers = _unmade_markers(ids, merges, prefix, suffix, (ids_file.name, merges_file.name))
    forms = [unicode_normalizer.upper()] if unicode_normalizer else []
    forms += ["Lowercase"] if lowercase else []
    level = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": False}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    patterned = {"type": "Sequence", "pretokenizers": [split, level | {"use_regex": False}]}
    affixes = {"continuing_subword_prefix": prefix or None, "end_of_word_suffix": suffix or None}
    config = {  # JSON is the one way to build a tokenizer that both 0.23 and 1.x have.
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": form} for form in forms]},
        "pre_tokenizer": level | {"use_regex": True} if pattern is None else patterned,
        "decoder": level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, **affixes},
    }
    table = read_json(File(name, json.dumps(config).encode()))
    if not isinstance(special_tokens, Mapping):
        new = [token for token in special_tokens if token not in ids]
        known = ids | {token: number for number, token in enumerate(new, len(table))}
        special_tokens = {token: known[token] for token in special_tokens}
    markers |= special_tokens
    table = table.with_added({token: Added(text, True) for text, token in markers.items()}, tokens=tokens)
    is_gpt2 = ids.get("<|endoftext|>") == _GPT2_STOP == len(ids) - 1
    return replace(table, unread=table.unread | markers, eos_ids=frozenset([_GPT2_STOP] if is_gpt2 else []))


def _unmade_markers(
    ids: dict[str, int], merges: list[list[str]], prefix: str, suffix: str, names: tuple[str, str]
) -> dict[str, int]:
    """A pair of files does not say which tokens are special. They are among those that no merge makes."""
    made = {left + right[len(prefix) :] for left, right in merges}
    letters = {token for token in ids if len(token.removesuffix(suffix).removeprefix(prefix)) < 2}
    # A trainer puts its special tokens before the letters; elsewhere only their shape tells.
    start = min((ids[token] for token in letters), default=0)
    unmade = [token for token in ids if token not in made and token not in letters]
    markers = {each: ids[each] for each in unmade if ids[each] < start or user_defined_kind(each.encode())}
    if len(strays := [token for token in unmade if token not in markers]) > _STRAYS:
        raise VocabularyError(
            f"{names[1]} is cut off or belongs to another vocabulary: no merge makes {strays[0]!r} "
            f"or {len(strays) - 1} other tokens of {names[0]}. If they have a subword prefix or word "
            "suffix, pass continuing_subword_prefix= or end_of_word_suffix=."
        )
    return markers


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
