"""Hugging Face's `tokenizers`, 0.23 and 1.x: a `tokenizer.json`, or a live tokenizer."""

import base64
import copy
import json
import re
from collections.abc import Container
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import tokenizers

from bytegate.vocab.readers import decoders
from bytegate.vocab.readers.files import File, refusing
from bytegate.vocab.readers.markers import Added, with_added
from bytegate.vocab.table import Table, TokenKind, by_id, check_ids
from bytegate_grammars.errors import VocabularyError

_MARKER_SHAPE = re.compile(r"<\|\w.*\|>|</?[a-z_]+>|\[[A-Z_]{2,}\]")
_CHARSMAP = re.compile(r'"precompiled_charsmap"\s*:\s*"([\w+/=]{8})')
_UNSEEN = "\U0002b739"  # A rare letter, to draw out the unknown token.


class HuggingFaceTokenizer:
    """Holds a tokenizer that is ours alone, with no padding, truncation or dropout."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self._name, self._tokenizer = name, tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {"_name": self._name, "_tokenizer": self._tokenizer}

    @cached_property
    def compiled(self) -> Any:
        return self._tokenizer.compile() if hasattr(self._tokenizer, "compile") else self._tokenizer

    def split(self, text: str) -> list[int]:
        try:
            return self.tokenize(text)
        except VocabularyError:  # It has no unknown token.
            return []

    def tokenize(self, text: str) -> list[int]:
        with refusing(f"{self._name} cannot tokenize {text[:40]!r}"):
            return list(self.compiled.encode(text, add_special_tokens=False).ids)


def read_json(file: File) -> Table:
    with refusing(f"{file.name} is cut off or is not a valid tokenizer.json"):
        text = file.data.decode("utf-8-sig")
        if found := _CHARSMAP.search(text):  # The library allocates what it states, and aborts if it cannot.
            stated = int.from_bytes(base64.b64decode(found[1])[:4], "little")
            if stated > len(text):
                raise ValueError(f"its precompiled_charsmap states {stated:,} bytes")
        table = _read(tokenizers.Tokenizer.from_str(text), file.name)
        # The library renumbers added tokens without a word.
        listed = _member(text, "added_tokens")
        assert isinstance(table.tokenizer, HuggingFaceTokenizer)
        for entry in listed:
            if (
                entry["content"]
                and (used := table.tokenizer.compiled.token_to_id(entry["content"])) != entry["id"]
            ):
                raise VocabularyError(
                    f"{file.name} is inconsistent: it gives {entry['content']!r} the id {entry['id']}, and "
                    f"tokenizers gives it {used}. Added tokens must follow the others without a gap."
                )
        return table


def read_tokenizer(tokenizer: Any, name: str = "The Hugging Face tokenizer") -> Table:
    with refusing(f"{name} cannot be read"):
        return _read(_private_copy(tokenizer), name)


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
    decode = _decoder(tokenizer, own, tokens, name)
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
    return replace(with_added(table, added, decode, tokens), bos_id=bos_id, adds_bos=adds_bos)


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


def _decoder(tokenizer: Any, own: HuggingFaceTokenizer, tokens: list[str], name: str) -> decoders.Decoder:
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
    bare = dict(
        zip(tokens, decoders.without_affixes(json.loads(tokenizer.to_str())["model"], tokens), strict=True)
    )
    words = tokenizer.pre_tokenizer
    if suffix and words is not None and re.search(rb'"(Removed|Whitespace\w*)"', words.__getstate__()):
        # Where spaces are dropped, as in CLIP, the end of a word stands for one.
        bare = {token: text + "Ġ" * (token.endswith(suffix) and text != "") for token, text in bare.items()}
    return lambda spellings: decode([bare.get(token, token) for token in spellings])
