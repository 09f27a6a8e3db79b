"""Telling what a source is, from its type or its content, and calling its reader.

A model's folder adds its configuration to what the reader finds in its tokenizer files.
"""

import inspect
import operator
import os
import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from bytegate.checks import require_llama_cpp
from bytegate.vocab import gguf
from bytegate.vocab.files import (
    HUB_ID,
    File,
    check_hash,
    fetch,
    refuse_placeholder,
    refusing,
    take_hub_options,
)
from bytegate.vocab.table import Added, Table, TokenName, check_size
from bytegate_grammars.errors import VocabularyError

# The reader of a live object, by the library and name of one of its classes. No library need be imported.
_READERS = {
    "llama_cpp.Llama": "llamacpp.read_model",
    "llama_cpp.LlamaModel": "llamacpp.read_model",
    "ctypes.c_void_p": "llamacpp.read_pointer",
    "tiktoken.Encoding": "ranks.read_encoding",
    "tokenizers.Tokenizer": "huggingface.read_tokenizer",
    "tokenizers.CompiledTokenizer": "huggingface.read_tokenizer",
    "tokenizers.BaseTokenizer": "huggingface.read_tokenizer",
    "sentencepiece.SentencePieceProcessor": "sentencepiece.read_processor",
    "transformers.PreTrainedTokenizerBase": "transformers.read_tokenizer",
    "mlx_lm.TokenizerWrapper": "transformers.read_mlx",
}
_FILE_ENDING = re.compile(r".*\.(gguf|json|model|tiktoken|txt|bpe)")  # Such a name is no hub id.
_SENTENCEPIECE_START = re.compile(rb"\n[\x05-\x7f]\n[\x01-\x7f][^\x15]+\x15")  # A piece, and its score.
_RANK_LINE = re.compile(rb"\s*[A-Za-z0-9+/=]+ +-?\d+\s")
_SOURCES = (
    "a GGUF file, tokenizer.json, a tiktoken, Tekken or NeMo rank file, a SentencePiece model, "
    "or a pair such as ('vocab.json', 'merges.txt')"
)
# The files of a tokenizer in a folder. The first set that it has is read.
_LAYOUTS = [
    ("tokenizer.json",),
    ("tekken.json",),
    ("vocab.json", "merges.txt"),
    ("vocab.bpe", "encoder.json"),
    ("*-vocab.json", "*-merges.txt"),
    ("tokenizer.model*",),
    ("tiktoken.model",),
    ("*.tiktoken",),
    ("spiece.model",),
    ("*.gguf",),
]
_SETTINGS = ["config", "generation_config", "tokenizer_config", "special_tokens_map", "added_tokens"]
_ROLES = ["bos", "eos", "pad", "unk", "sep", "cls", "mask"]
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def read(
    source: Any, size: int | None, eos: list[TokenName] | None, sha256: Any, options: dict[str, Any]
) -> Table:
    """The table for the arguments of `Vocabulary.load`."""
    if size is not None:
        check_size(size, "The vocabulary asked for")
    if not _is_list_of_text(special := options.get("special_tokens", ())):
        raise VocabularyError(f"special_tokens is {special!r}: give a list of names, or a dict of their ids.")
    hashes = [sha256] if isinstance(sha256, str) else sha256
    if hashes is not None and not _is_list_of_text(hashes):
        raise VocabularyError(f"sha256 is {sha256!r}: give a hash in hexadecimal, or a list of them.")
    return _Loader(size, eos or [], list(hashes or ()), options).read(source).adjusted(size, eos)


@dataclass
class _Loader:
    """One call of `Vocabulary.load`. `options` are the keywords that go to a reader as they are."""

    size: int | None
    eos: list[Any]
    hashes: list[str]
    options: dict[str, Any]

    def read(self, source: Any) -> Table:
        if isinstance(source, str | os.PathLike):
            return self._read_location(source)
        is_pair = isinstance(source, tuple | list) and len(source) == 2
        if is_pair and all(isinstance(part, str | os.PathLike) for part in source):
            return self._read_files([_location(part) for part in source])
        self._hashes_for([])
        if isinstance(source, bytes):
            refuse_placeholder(source[:4096], "The data")
            return self._read_content(File("The data", source))
        if isinstance(source, Table):
            self._check_options([])
            return source
        return self._call(_reader_of(source), source)

    def _read_location(self, source: str | os.PathLike[str]) -> Table:
        location = _location(source)
        if os.path.isdir(location):
            table = self._read_files([str(path) for path in _tokenizer_files(Path(location))])
            with refusing(f"The configuration in {location} cannot be read"):
                return _configured(table, Path(location), self.size)
        hub = HUB_ID.fullmatch(location) if isinstance(source, str) and not os.path.exists(location) else None
        if hub is None or _FILE_ENDING.fullmatch(hub["repo"]):
            return self._read_files([location])

        from tiktoken import list_encoding_names

        if location in (names := list_encoding_names()):
            self._hashes_for([])
            return self._call("ranks.read_name", location)
        unknown = f"{location!r} is no file, folder or tiktoken encoding ({', '.join(names)})"
        with refusing(f"{unknown}, and the hub says"):
            path = _download(hub["repo"], hub["file"], take_hub_options(self.options))
        return self._read_location(path)

    def _read_files(self, locations: list[str]) -> Table:
        hashes = self._hashes_for(locations)
        if len(locations) == 1 and _is_gguf(locations[0], hashes[0]):  # It may be too big to read whole.
            return self._call("llamacpp.read_file", locations[0])

        def attempt(cached: bool) -> Table:
            files = [fetch(*each, cached) for each in zip(locations, hashes, strict=True)]
            return self._call("huggingface.read_pair", *files) if files[1:] else self._read_content(files[0])

        try:
            return attempt(cached=True)
        except VocabularyError:
            if self.hashes or not any("://" in location for location in locations):
                raise
        return attempt(cached=False)  # The cache may hold a bad download.

    def _read_content(self, file: File) -> Table:
        start = file.data[:4096].removeprefix(b"\xef\xbb\xbf")
        if start.startswith(gguf.MAGIC):
            return self._call("llamacpp.read_content", file)
        if _SENTENCEPIECE_START.match(start):
            return self._call("sentencepiece.read_model", file)
        if _RANK_LINE.match(start + b"\n"):
            table = self._call("ranks.read_ranks", file)
            # A rank file ends before its stop token.
            sizes = [operator.index(token) + 1 for token in self.eos if hasattr(token, "__index__")]
            return table.adjusted(max([len(table), *sizes]), None)
        if not start.lstrip().startswith((b"{", b"[")):
            raise VocabularyError(
                f"{file.name} starts with {start[:24]!r} and is no vocabulary: expected {_SOURCES}."
            )
        if re.search(rb'"model"\s*:\s*\{', file.data):
            return self._call("huggingface.read_json", file)
        content = file.json()
        if isinstance(content, list) or isinstance(content.get("vocab"), list):
            return self._call("ranks.read_tekken", file.name, content, self.size)
        raise VocabularyError(f"{file.name} is JSON, but not a whole tokenizer: expected {_SOURCES}.")

    def _call(self, reader: str, *arguments: Any) -> Table:
        """Calls a reader such as "ranks.read_name". Each is imported late, because it imports its library."""
        module, _, name = reader.partition(".")
        if module == "llamacpp":
            require_llama_cpp()
        function = getattr(import_module(f"bytegate.vocab.{module}"), name)
        parameters = inspect.signature(function).parameters.values()
        self._check_options([each.name for each in parameters if each.kind == each.KEYWORD_ONLY])
        table: Table = function(*arguments, **self.options)
        return table

    def _check_options(self, accepted: list[str]) -> None:
        if unknown := [option for option in self.options if option not in accepted]:
            takes = ", ".join(["size", "eos", *accepted])
            raise VocabularyError(f"{unknown[0]}= does not apply to this source, which takes {takes}.")

    def _hashes_for(self, locations: list[str]) -> Sequence[str | None]:
        if self.hashes and len(self.hashes) != len(locations):
            raise VocabularyError(f"sha256= needs one hash for each file read, and those are {locations}.")
        return self.hashes or [None] * len(locations)


def _is_list_of_text(value: object) -> bool:
    if not isinstance(value, Collection) or isinstance(value, str):
        return False
    return all(isinstance(item, str) and item for item in value)


def _reader_of(source: object) -> str:
    if type(source) is int:
        return "llamacpp.read_pointer"
    classes = [f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(source).__mro__]
    for name in classes:
        if name in _READERS:
            return _READERS[name]
    if any(name.startswith("mistral_common.") for name in classes):
        return "transformers.read_mistral"
    raise VocabularyError(
        f"Cannot read a vocabulary from the {type(source).__name__} {reprlib.repr(source)}. Pass a path, "
        "URL or hub id, a Llama, or a tokenizer of tiktoken, tokenizers, transformers, sentencepiece or "
        "mistral-common. For a list of bytes, use Vocabulary.from_tokens."
    )


def _location(source: Any) -> str:
    location = os.fsdecode(source)
    if not location.startswith("file://"):
        return os.path.expanduser(location)
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    return url2pathname(urlsplit(location).path)


def _is_gguf(path: str, sha256: str | None) -> bool:
    """Whether this is a local GGUF file. If it is, it must have that hash."""
    if not os.path.isfile(path):
        return False
    with refusing(f"Cannot read {path}"), open(path, "rb") as file:
        if file.read(4) != gguf.MAGIC:
            return False
        file.seek(0)
        check_hash(file, sha256, path)
    return True


def _download(repo: str, file: str | None, where: dict[str, Any]) -> Path:
    """One file of a hub model, or else the folder of its tokenizer and configuration files."""
    from huggingface_hub import hf_hub_download, snapshot_download

    if file:
        return Path(hf_hub_download(repo, file, **where))
    names = [name for layout in _LAYOUTS[:-1] for name in layout]
    names += [f"{name}.json" for name in _SETTINGS] + [*_TEMPLATES.values()]
    nested = [f"*/{name}" for name in names]  # A star also matches folders, which hold other models.
    return Path(snapshot_download(repo, allow_patterns=names, ignore_patterns=nested, **where))


def _tokenizer_files(folder: Path) -> list[Path]:
    for layout in _LAYOUTS:
        found = [list(folder.glob(name)) for name in layout]
        # Apart from T5's, transformers' classes renumber the pieces of a spiece.model.
        if layout == ("spiece.model",):
            model_type = _settings(folder, "config").get("model_type", "t5")
            if "t5" not in str(model_type):
                continue
        if all(len(paths) == 1 for paths in found):
            return [paths[0] for paths in found]
    raise VocabularyError(
        f"{folder} has no tokenizer: expected one {', '.join(' with '.join(names) for names in _LAYOUTS)}. "
        "Name the file, or pass the object from transformers.AutoTokenizer.from_pretrained."
    )


def _configured(table: Table, folder: Path, size: int | None) -> Table:
    """The table with the folder's added tokens, stop tokens and chat template, at its width or `size`."""
    model, generation, tokenizer, roles, extra = (_settings(folder, name) for name in _SETTINGS)
    model |= model.get("text_config") or {}
    tokenizer = roles | {key: value for key, value in tokenizer.items() if value is not None}
    added = {token: Added(content, False) for content, token in extra.items()}
    for token, entry in tokenizer.get("added_tokens_decoder", {}).items():
        added[int(token)] = Added(entry["content"], entry.get("special", False))
    table = _with_listed(table, added, folder)

    named = {role: _find(table, tokenizer.get(f"{role}_token")) for role in _ROLES}
    others = (_find(table, entry) for entry in tokenizer.get("additional_special_tokens", ()))
    special = (token for token in (*named.values(), *others) if token is not None)
    table = table.with_roles({token: table.pieces[token].decode().strip() for token in special})
    table = table.adjusted(size or model.get("vocab_size"), None)

    def role_id(role: str, default: int | None) -> int | None:
        given = (named[role], generation.get(f"{role}_token_id"), model.get(f"{role}_token_id"), default)
        return next((token for token in given if isinstance(token, int)), None)

    stated = generation.get("eos_token_id", model.get("eos_token_id"))
    stops: set[Any] = {*(stated if isinstance(stated, list) else [stated]), named["eos"]} - {None, -1}
    return replace(
        table,
        eos_ids=frozenset(stops) or table.eos_ids,
        eos_id=role_id("eos", stated[0] if isinstance(stated, list) and stated else table.eos_id),
        bos_id=role_id("bos", table.bos_id),
        pad_id=role_id("pad", table.pad_id),
        adds_bos=tokenizer.get("add_bos_token", table.adds_bos),
        chat_template=_template(folder, tokenizer, "default") or table.chat_template,
        tool_template=_template(folder, tokenizer, "tool_use") or table.tool_template,
        role_tokens=table.role_tokens | _role_tokens(tokenizer),
    )


def _settings(folder: Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    content = fetch(str(path)).json() if path.exists() else {}
    if not isinstance(content, dict):
        raise VocabularyError(f"{path} is not a JSON object.")
    return content


def _with_listed(table: Table, added: dict[int, Added], folder: Path) -> Table:
    """The table with the added tokens that the configuration lists, if they agree with its own."""
    unread = {}
    for token, (content, _) in added.items():
        piece = table.pieces[token] if 0 <= token < len(table) else b""
        if not piece:
            unread[content] = token
        elif piece.strip() != content.encode().strip() and table.tokenize(content) != [token]:
            raise VocabularyError(
                f"{folder} is inconsistent: its configuration gives {content!r} the id {token}, which is "
                f"{piece!r} in {table.name}. Pass the object from transformers.AutoTokenizer instead."
            )
    return replace(table.with_added(added), unread=table.unread | unread)


def _find(table: Table, entry: Any) -> int | None:
    """The id of a token as the configuration gives it: a spelling, or an object with its `content`."""
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    if not spelling:
        return None
    piece = spelling.encode()
    return table.markers.get(spelling, table.pieces.index(piece) if piece in table.pieces else None)


def _template(folder: Path, tokenizer: dict[str, Any], name: str) -> str | None:
    if (path := folder / _TEMPLATES[name]).exists():
        return path.read_text(encoding="utf-8")
    listed = tokenizer.get("chat_template")
    listed = listed if isinstance(listed, list) else [{"name": "default", "template": listed}]
    template = next((entry["template"] for entry in listed if entry["name"] == name), None)
    return template if isinstance(template, str) else None


def _role_tokens(tokenizer: dict[str, Any]) -> dict[str, str]:
    extra = tokenizer.get("extra_special_tokens")
    entries = tokenizer | (extra if isinstance(extra, dict) else {})
    texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in entries.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
