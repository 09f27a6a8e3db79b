"""A live transformers tokenizer, whichever library is behind it."""

import pickle
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from bytegate.vocab.readers import decoders
from bytegate.vocab.readers.files import refusing
from bytegate.vocab.readers.markers import Added, with_added, with_roles
from bytegate.vocab.table import Table, TokenKind, check_size
from bytegate_grammars.errors import VocabularyError

_SAMPLE = 'A text, with {"n": 1}\n and é雨.'


class PythonTokenizer:
    """A tokenizer written in Python. Its class, or a file that it reopens, may be missing after a pickle."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._pickled = b""

    def __getstate__(self) -> dict[str, Any]:
        with suppress(Exception):
            self._pickled = self._pickled or pickle.dumps(self._tokenizer)
        return {"_name": self._name, "_pickled": self._pickled}

    @cached_property
    def _tokenizer(self) -> Any:
        with suppress(Exception):
            return pickle.loads(self._pickled)
        return None

    def split(self, text: str) -> list[int]:
        with suppress(VocabularyError):
            return self.tokenize(text)
        return []

    def tokenize(self, text: str) -> list[int]:
        if self._tokenizer is None:
            raise VocabularyError(
                f"{self._name} cannot be rebuilt in this process: load it here to tokenize."
            )
        with refusing(f"{self._name} cannot tokenize {text[:40]!r}"):
            return list(self._tokenizer.convert_tokens_to_ids(self._tokenizer.tokenize(text)))


def read_tokenizer(tokenizer: Any) -> Table:
    name = getattr(tokenizer, "name_or_path", "") or f"The {type(tokenizer).__name__}"
    with refusing(f"{name} cannot be read"):
        if hasattr(tokenizer, "backend_tokenizer"):
            from bytegate.vocab.readers import huggingface

            table = huggingface.read_tokenizer(tokenizer.backend_tokenizer, name)
        elif hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
            return replace(read_mistral(tokenizer.tokenizer), name=name)
        else:
            table = _read_python(tokenizer, name)
        special = zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
        roles = {token: text for token, text in special if token is not None}
        eos_id, bos_id, template = tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.chat_template
        start = tokenizer.encode("a")[:1]
        return replace(
            with_roles(table, roles),
            eos_ids=frozenset(() if eos_id is None else [eos_id]),
            eos_id=eos_id,
            bos_id=table.bos_id if bos_id is None else bos_id,
            pad_id=tokenizer.pad_token_id,
            adds_bos=table.adds_bos if bos_id is None else start == [bos_id],
            chat_template=template.get("default") if isinstance(template, dict) else template,
            tool_template=template.get("tool_use") if isinstance(template, dict) else None,
            role_tokens={
                key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
            },
        )


def read_mistral(tokenizer: Any) -> Table:
    """Any of mistral-common's nested tokenizer objects."""
    tokenizer = getattr(tokenizer, "instruct_tokenizer", tokenizer)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if hasattr(tokenizer._model, "serialized_model_proto"):
        from bytegate.vocab.readers import sentencepiece

        return sentencepiece.read_processor(tokenizer._model)
    from bytegate.vocab.readers import tekken

    return tekken.read_tekkenizer(tokenizer)


def _read_python(tokenizer: Any, name: str) -> Table:
    own = PythonTokenizer(name, tokenizer)
    added = {
        token: Added(entry.content, entry.special) for token, entry in tokenizer.added_tokens_decoder.items()
    }
    for part in vars(tokenizer).values():
        if hasattr(part, "_mergeable_ranks") and part.encode_ordinary(_SAMPLE) == own.split(_SAMPLE):
            from bytegate.vocab.readers import tiktoken

            table = with_added(replace(tiktoken.read_encoding(part), name=name), added)
            return replace(
                table, unread=table.unread | {entry.content: token for token, entry in added.items()}
            )

    ids = tokenizer.get_vocab()
    check_size(size := max(ids.values(), default=-1) + 1, name)
    known = set(ids.values())
    tokens = [tokenizer.convert_ids_to_tokens(token) if token in known else "" for token in range(size)]
    decode = decoders.by_trial(tokens, own.split, name)
    pieces, kinds = decode(tokens), bytearray(size)
    if (model := getattr(tokenizer, "sp_model", None)) is not None:
        from bytegate.vocab.readers import sentencepiece

        # The wrapper may renumber the pieces.
        inner = sentencepiece.read_processor(model)
        for token in inner.non_text_ids:
            if (outer := ids.get(model.id_to_piece(token))) is not None:
                pieces[outer], kinds[outer] = inner.pieces[token], inner.kinds[token]
    if (unknown := tokenizer.unk_token_id) is not None and unknown < size:
        pieces[unknown], kinds[unknown] = tokens[unknown].encode(), TokenKind.UNUSED
    return with_added(Table(name, pieces, bytes(kinds), tokenizer=own), added, decode)
