"""Telling what a source is, from its type or its content, and calling its reader.

Each reader is imported where it is used, because it imports its library.
"""

import ctypes
import hashlib
import inspect
import operator
import os
import re
import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bytegate.checks import require_llama_cpp
from bytegate.vocab.readers import gguf
from bytegate.vocab.readers.files import File, check_hash, fetch, refuse_placeholder, refusing
from bytegate.vocab.table import Table, check_size
from bytegate_grammars.errors import VocabularyError

HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<file>\w[\w./-]*))?")
_FILE_ENDING = re.compile(r".*\.(gguf|json|model|tiktoken|txt|bpe)")
_RANK_LINE = re.compile(rb"\s*[A-Za-z0-9+/=]+ +-?\d+\s")
_SOURCES = (
    "a GGUF file, tokenizer.json, a tiktoken, Tekken or NeMo rank file, a SentencePiece model, "
    "or a pair such as ('vocab.json', 'merges.txt')"
)


@dataclass
class Request:
    """The keywords of `Vocabulary.load` that a reader may need. `options` go to the reader as they are."""

    size: int | None = None
    stop_ids: list[int] = field(default_factory=list)
    hashes: Sequence[str] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def call(self, reader: Callable[..., Table], *arguments: Any) -> Table:
        accepted = list(inspect.signature(reader).parameters)[len(arguments) :]
        if unknown := [option for option in self.options if option not in accepted]:
            takes = ", ".join(["size", "eos", *accepted])
            raise VocabularyError(f"{unknown[0]}= does not apply to this source, which takes {takes}.")
        return reader(*arguments, **self.options)

    def hashes_for(self, locations: Sequence[str]) -> Sequence[str | None]:
        if self.hashes and len(self.hashes) != len(locations):
            raise VocabularyError(
                f"sha256= needs one hash for each file read, and those are {list(locations)}."
            )
        return self.hashes or [None] * len(locations)


def take_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns those that say how to download."""
    names = ("revision", "token", "cache_dir", "local_files_only", "force_download")
    return {name: options.pop(name) for name in names if name in options}


def read(source: Any, size: int | None, eos: Any, sha256: Any, options: dict[str, Any]) -> Table:
    if size is not None:
        check_size(size, "The vocabulary asked for")
    if not _is_list_of_text(special := options.get("special_tokens", ())):
        raise VocabularyError(f"special_tokens is {special!r}: give a list of names, or a dict of their ids.")
    hashes = [] if sha256 is None else [sha256] if isinstance(sha256, str) else sha256
    if not _is_list_of_text(hashes):
        raise VocabularyError(f"sha256 is {sha256!r}: give a hash in hexadecimal, or a list of them.")
    stop_ids = [operator.index(token) for token in eos or () if hasattr(token, "__index__")]
    request = Request(size, stop_ids, list(hashes), options)
    if isinstance(source, str | os.PathLike):
        return _read_location(source, request)
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    if is_pair and all(isinstance(part, str | os.PathLike) for part in source):
        return _read_files([_location(part) for part in source], request)
    request.hashes_for([])
    if isinstance(source, bytes):
        refuse_placeholder(source[:4096], "The data")
        return _read_content(File("The data", source), request)
    return request.call(_read_object, source)


def _from_llamacpp(reader: str, source: Any) -> Table:
    require_llama_cpp()
    from bytegate.vocab.readers import llamacpp

    table: Table = getattr(llamacpp, reader)(source)
    return table


def _is_list_of_text(value: object) -> bool:
    if not isinstance(value, Collection) or isinstance(value, str):
        return False
    return all(isinstance(item, str) and item for item in value)


def _read_object(source: Any) -> Table:
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(source).__mro__}
    libraries = {library for library, _ in classes}
    if ("mlx_lm", "TokenizerWrapper") in classes:
        return _read_object(source._tokenizer).adjusted(None, sorted(source.eos_token_ids) or None)
    if isinstance(source, Table):
        return source
    if classes & {("llama_cpp", "Llama"), ("llama_cpp", "LlamaModel")}:
        return _from_llamacpp("read_model", getattr(source, "_model", source))
    if type(source) is int or isinstance(source, ctypes.c_void_p):
        return _from_llamacpp("read_pointer", source if isinstance(source, int) else source.value or 0)
    if ("tiktoken", "Encoding") in classes:
        from bytegate.vocab.readers import tiktoken

        return tiktoken.read_encoding(source)
    if classes & {("tokenizers", name) for name in ("Tokenizer", "CompiledTokenizer", "BaseTokenizer")}:
        from bytegate.vocab.readers import huggingface

        return huggingface.read_tokenizer(getattr(source, "_tokenizer", source))
    if ("sentencepiece", "SentencePieceProcessor") in classes:
        from bytegate.vocab.readers import sentencepiece

        return sentencepiece.read_processor(source)
    from bytegate.vocab.readers import transformers

    if ("transformers", "PreTrainedTokenizerBase") in classes:
        return transformers.read_tokenizer(source)
    if "mistral_common" in libraries:
        with refusing(f"This {type(source).__name__} is not one of mistral-common's tokenizers"):
            return transformers.read_mistral(source)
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


def _read_location(source: str | os.PathLike[str], request: Request) -> Table:
    location = _location(source)
    if os.path.isdir(location):
        return _read_folder(Path(location), request)
    hub = HUB_ID.fullmatch(location) if isinstance(source, str) and not os.path.exists(location) else None
    if hub is None or _FILE_ENDING.fullmatch(hub["repo"]):
        return _read_files([location], request)

    import tiktoken as library

    if location in library.list_encoding_names():
        from bytegate.vocab.readers import tiktoken

        request.hashes_for([])
        return request.call(tiktoken.read_name, location)
    from huggingface_hub import hf_hub_download

    from bytegate.vocab.readers import folders

    names = ", ".join(library.list_encoding_names())
    with refusing(f"{location!r} is no file, folder or tiktoken encoding ({names}), and the hub says"):
        where = take_hub_options(request.options)
        file = hub["file"]
        path = (
            Path(hf_hub_download(hub["repo"], file, **where)) if file else folders.download(location, **where)
        )
    return _read_location(path, request)


def _read_folder(folder: Path, request: Request) -> Table:
    from bytegate.vocab.readers import folders

    table = _read_files([str(path) for path in folders.tokenizer_files(folder)], request)
    return folders.configured(table, folder, request.size)


def _read_files(locations: list[str], request: Request) -> Table:
    hashes = request.hashes_for(locations)
    if len(locations) == 1 and os.path.isfile(path := locations[0]):
        with refusing(f"Cannot read {path}"), open(path, "rb") as file:
            is_gguf = file.read(4) == gguf.MAGIC  # It may be too big to read whole.
            if is_gguf and hashes[0] is not None:
                file.seek(0)
                check_hash(hashlib.file_digest(file, "sha256").hexdigest(), hashes[0], path)
        if is_gguf:
            return request.call(_from_llamacpp, "read_file", path)

    def attempt(cached: bool) -> Table:
        files = [fetch(location, sha256, cached) for location, sha256 in zip(locations, hashes, strict=True)]
        if len(files) == 1:
            return _read_content(files[0], request)
        from bytegate.vocab.readers import merges

        return request.call(merges.read_pair, *files)

    try:
        return attempt(cached=True)
    except VocabularyError:
        if request.hashes or not any("://" in location for location in locations):
            raise
    return attempt(cached=False)  # The cache may hold a bad download.


def _read_content(file: File, request: Request) -> Table:
    start = file.data[:4096].removeprefix(b"\xef\xbb\xbf")
    if start.startswith(gguf.MAGIC):
        return request.call(_from_llamacpp, "read_content", file)
    if re.match(rb"\n[\x05-\x7f]\n[\x01-\x7f][^\x15]+\x15", start):  # A first piece, and its score.
        from bytegate.vocab.readers import sentencepiece

        return request.call(sentencepiece.read_model, file)
    if _RANK_LINE.match(start + b"\n"):
        from bytegate.vocab.readers import tiktoken

        table = request.call(tiktoken.read_ranks, file)
        # A rank file ends before its stop token.
        return table.adjusted(max([len(table), *(token + 1 for token in request.stop_ids)]), None)
    if start.lstrip().startswith((b"{", b"[")):
        return _read_json(file, request)
    raise VocabularyError(
        f"{file.name} starts with {start[:24]!r} and is no vocabulary: expected {_SOURCES}."
    )


def _read_json(file: File, request: Request) -> Table:
    if re.search(rb'"model"\s*:\s*\{', file.data):
        from bytegate.vocab.readers import huggingface

        return request.call(huggingface.read_json, file)
    content = file.json()
    if isinstance(content, list) or isinstance(content.get("vocab"), list):
        from bytegate.vocab.readers import tekken

        return request.call(tekken.read_json, file.name, content, request.size)
    raise VocabularyError(f"{file.name} is JSON, but not a whole tokenizer: expected {_SOURCES}.")
