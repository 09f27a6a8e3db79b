"""Reading a live tokenizer of transformers, mlx-lm or mistral-common, whichever library is behind it."""

import pickle
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bytegate.vocab import decoders, huggingface, ranks, sentencepiece
from bytegate.vocab.files import refusing
from bytegate.vocab.table import Added, Table, Tokenizer, TokenKind, check_size

_SAMPLE = 'A text, with {"n": 1}\n and é雨.'


class PythonTokenizer(Tokenizer):
    """A tokenizer written in Python. Its class, or a file that it reopens, may be missing after a pickle.

    So `native` travels as a pickle of its own, and stays one until it can be loaded.
    """

    def __getstate__(self) -> dict[str, Any]:
        pickled = b""
        with suppress(Exception):
            pickled = self.native if isinstance(self.native, bytes) else pickle.dumps(self.native)
        return {"name": self.name, "native": pickled}

    def run(self, text: str) -> list[int]:
        if isinstance(native := self.native, bytes):
            with refusing(f"{self.name} cannot be rebuilt in this process, so load it here to tokenize"):
                self.native = native = pickle.loads(native)
        return list(native.convert_tokens_to_ids(native.tokenize(text)))


def read_mlx(wrapper: Any) -> Table:
    return read_tokenizer(wrapper._tokenizer).adjusted(None, sorted(wrapper.eos_token_ids) or None)


def read_tokenizer(tokenizer: Any) -> Table:
    name = getattr(tokenizer, "name_or_path", "") or f"The {type(tokenizer).__name__}"
    with refusing(f"{name} cannot be read"):
        if hasattr(tokenizer, "backend_tokenizer"):
            table = huggingface.read_tokenizer(tokenizer.backend_tokenizer, name)
        elif hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
            return replace(read_mistral(tokenizer.tokenizer), name=name)
        else:
            table = _read_python(tokenizer, name)
        special = zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
        roles = {token: text for token, text in special if token is not None}
        eos_id, bos_id, template = tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.chat_template
        start, named = tokenizer.encode("a")[:1], tokenizer.special_tokens_map
        return replace(
            table.with_roles(roles),
            eos_ids=frozenset(() if eos_id is None else [eos_id]),
            eos_id=eos_id,
            bos_id=table.bos_id if bos_id is None else bos_id,
            pad_id=tokenizer.pad_token_id,
            adds_bos=table.adds_bos if bos_id is None else start == [bos_id],
            chat_template=template.get("default") if isinstance(template, dict) else template,
            tool_template=template.get("tool_use") if isinstance(template, dict) else None,
            role_tokens={key: text for key, text in named.items() if isinstance(text, str)},
        )


def read_mistral(tokenizer: Any) -> Table:
    """Any of mistral-common's nested tokenizer objects."""
    with refusing(f"This {type(tokenizer).__name__} is not one of mistral-common's tokenizers"):
        tokenizer = getattr(tokenizer, "instruct_tokenizer", tokenizer)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if hasattr(tokenizer._model, "serialized_model_proto"):
            return sentencepiece.read_processor(tokenizer._model)
        return ranks.read_tekkenizer(tokenizer)


def _read_python(tokenizer: Any, name: str) -> Table:
    own = PythonTokenizer(name, tokenizer)
    listed = tokenizer.added_tokens_decoder
    added = {token: Added(entry.content, entry.special) for token, entry in listed.items()}
    for part in vars(tokenizer).values():  # It may only wrap an encoding of tiktoken.
        if hasattr(part, "_mergeable_ranks") and part.encode_ordinary(_SAMPLE) == own.split(_SAMPLE):
            table = replace(ranks.read_encoding(part), name=name).with_added(added)
            unread = {entry.content: token for token, entry in added.items()}
            return replace(table, unread=table.unread | unread)

    ids = tokenizer.get_vocab()
    check_size(size := max(ids.values(), default=-1) + 1, name)
    known = set(ids.values())
    tokens = [tokenizer.convert_ids_to_tokens(token) if token in known else "" for token in range(size)]
    decode = decoders.by_trial(tokens, own.split, name)
    pieces, kinds = decode(tokens), bytearray(size)
    if (model := getattr(tokenizer, "sp_model", None)) is not None:
        # The wrapper may renumber the pieces.
        inner = sentencepiece.read_processor(model)
        for token in inner.non_text_ids:
            if (outer := ids.get(model.id_to_piece(token))) is not None:
                pieces[outer], kinds[outer] = inner.pieces[token], inner.kinds[token]
    if (unknown := tokenizer.unk_token_id) is not None and unknown < size:
        pieces[unknown], kinds[unknown] = tokens[unknown].encode(), TokenKind.UNUSED
    return Table(name, pieces, bytes(kinds), tokenizer=own).with_added(added, decode)
