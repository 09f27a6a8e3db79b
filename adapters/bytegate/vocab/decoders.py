"""The ways in which tokenizers write bytes as token strings: `Ġa`, `▁a`, `<0x20>`, `##a`, `a</w>`.

A decoder takes every token's string and gives its bytes in the middle of a text.
"""

import codecs
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

from bytegate_grammars.errors import VocabularyError

Decoder = Callable[[list[str]], list[bytes]]

# GPT-2 writes a visible byte as itself, and the others as the letters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = {byte: chr(0x100 + n) for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
_LETTERS = codecs.charmap_build("".join(_HIDDEN.get(byte, chr(byte)) for byte in range(256)))
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CLEANUPS = [" .", " ?", " !", " ,", " n't", " 'm", " 's", " 've", " 're"]  # WordPiece drops these spaces.


def byte_level(tokens: list[str]) -> list[bytes]:
    try:
        data = codecs.charmap_encode("".join(tokens), "strict", _LETTERS)[0]
    except UnicodeEncodeError:  # A token with any other character stands for itself.
        if len(tokens) == 1:
            return [tokens[0].encode()]
        return byte_level(tokens[: len(tokens) // 2]) + byte_level(tokens[len(tokens) // 2 :])
    return [data[start:end] for start, end in pairwise(accumulate(map(len, tokens), initial=0))]


def replacing(
    tokens: list[str], changes: Iterable[tuple[str, str]] = (), bytes_too: bool = False
) -> list[bytes]:
    for old, new in changes:
        tokens = [token.replace(old, new) for token in tokens]
    pieces = list(map(str.encode, tokens))
    if bytes_too:
        for index, token in enumerate(tokens):
            if len(token) == 6 and _BYTE_TOKEN.fullmatch(token):
                pieces[index] = bytes.fromhex(token[3:5])
    return pieces


def word_piece(tokens: list[str], prefix: str = "##", cleanup: bool = False) -> list[bytes]:
    words = [
        token.removeprefix(prefix) if token.startswith(prefix) or not token else " " + token
        for token in tokens
    ]
    return replacing(words, [(spaced, spaced[1:]) for spaced in _CLEANUPS] if cleanup else ())


def one_byte_each(tokens: list[str]) -> list[bytes]:
    return [token.encode("latin-1" if len(token) == 1 and ord(token) < 256 else "utf-8") for token in tokens]


def from_json(decoder: dict[str, Any], falls_back: bool, name: str) -> Decoder:
    """A decoder of `tokenizer.json`. `falls_back`: the model writes `<0x..>`."""
    steps = _steps(decoder)
    types = [step["type"] for step in steps]
    if types == ["WordPiece"]:
        return partial(word_piece, prefix=steps[0]["prefix"], cleanup=steps[0]["cleanup"])
    changes, joined = [], False
    for step in steps:
        match step:
            case {"type": "Replace", "pattern": {"String": old}} if not joined or len(old) == 1:
                changes.append((old, step["content"]))
            case {"type": "Metaspace"}:
                changes.append((step["replacement"], " "))
            case {"type": "BPEDecoder"}:
                changes.append((step["suffix"], " "))
            case {"type": "Fuse" | "ByteLevel"}:
                joined = True
            case {"type": "ByteFallback"} if "ByteLevel" not in types:
                pass
            case {"type": "Strip"} if joined:
                pass  # It trims only the ends of the whole text.
            case _:
                raise VocabularyError(
                    f"{name} has no exact bytes for its tokens: what its decoder step {step} makes of one "
                    "token depends on the others. If you know the bytes, use Vocabulary.from_tokens."
                )
    if "ByteLevel" not in types:
        return partial(replacing, changes=changes, bytes_too=falls_back or "ByteFallback" in types)
    if changes:
        return lambda tokens: [_replace_all(piece, changes) for piece in byte_level(tokens)]
    return byte_level


def by_trial(tokens: list[str], tokenize: Callable[[str], list[int]], name: str) -> Decoder:
    """For a tokenizer that does not say: the decoder with which its own tokenization spells the text."""
    words = list(islice((token for token in tokens if token.isascii() and token.isalpha()), 2000))[-3:]
    samples = [" ".join([*words, "".join(words)]).lower(), "a é雨"]
    spelled = [[tokens[token] for token in tokenize(text) if token < len(tokens)] for text in samples]
    candidates: list[Decoder] = [
        partial(replacing, changes=[("▁", " ")], bytes_too=True),
        byte_level,
        one_byte_each,
        word_piece,
        partial(replacing, changes=[("</w>", " ")]),
    ]

    def spells(decode: Decoder) -> list[bool]:
        pairs = zip(spelled, samples, strict=True)
        return [b"".join(decode(found)).strip() == text.encode() for found, text in pairs]

    best = max(candidates, key=spells)
    if not words or not spells(best)[0]:
        raise VocabularyError(
            f"{name} has no exact bytes for its tokens: it reads {samples[0]!r} as {spelled[0]}, which does "
            "not spell that in any known notation. Give it a decoder, or use Vocabulary.from_tokens."
        )
    return best


def without_affixes(model: dict[str, Any], tokens: list[str]) -> dict[str, str]:
    """Each token of a BPE model without its subword prefix and word suffix, or empty if that is ambiguous.

    With the prefix `##`, the token `###` may be a later `#` or a first `###`. The merges tell.
    """
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    letter = re.compile(f"(?:{re.escape(prefix)})?(.)(?:{re.escape(suffix)})?", re.DOTALL)
    bare = {token: match[1] for token in tokens if (match := letter.fullmatch(token))}
    for left, right in model["merges"]:
        parts = bare.get(left), bare.get(right)
        meaning = parts[0] + parts[1] if parts[0] and parts[1] else ""
        merged = left + right[len(prefix) :]
        bare[merged] = meaning if bare.get(merged, meaning) == meaning else ""
    return {token: bare.get(token, token) for token in tokens}


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _steps(inner)]


def _replace_all(piece: bytes, changes: list[tuple[str, str]]) -> bytes:
    for old, new in changes:
        piece = piece.replace(old.encode(), new.encode())
    return piece
