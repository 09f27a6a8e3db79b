"""Llama 3's 128,256 tokens in three formats, built once from Meta's `llama-models` package."""

import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import tiktoken

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bytegate"
BOS, EOS = "<|begin_of_text|>", "<|eot_id|>"


@cache
def llama3_tiktoken() -> tiktoken.Encoding:
    """It has no `<|endoftext|>`, so load it with `eos=EOS`."""
    from llama_models.llama3.tokenizer import Tokenizer

    return Tokenizer.get_instance().model


def llama3_huggingface() -> Path:
    """A folder with `tokenizer.json` and `tokenizer_config.json`."""

    def write(folder: Path) -> None:
        from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        encoding = llama3_tiktoken()
        tokens, merges = _tokens_and_merges(encoding)
        ids = {token: index for index, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(encoding._pat_str), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(list(encoding._special_tokens))
        wrapper = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS)
        wrapper.save_pretrained(folder)

    return _built("llama3-tokenizer", write)


def llama3_gguf() -> Path:
    """A GGUF file without weights."""

    def write(path: Path) -> None:
        import gguf

        encoding = llama3_tiktoken()
        tokens, merges = _tokens_and_merges(encoding)
        special = encoding._special_tokens
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("llama-bpe")
        writer.add_token_list([*tokens, *special])
        writer.add_token_types(
            [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(special)
        )
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_bos_token_id(special[BOS])
        writer.add_eos_token_id(special[EOS])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return _built("llama3-vocab.gguf", write)


def widened_gguf() -> Path:
    """SmolLM2-135M in Q4_0, filled up to 128,256 tokens with Llama 3's, whose logits are always 0.

    It writes the same text, at the cost of a large vocabulary in both the model and the masks.
    """
    import gguf
    import numpy as np

    from convert_model import cached_gguf

    def write(path: Path) -> None:
        reader, writer = gguf.GGUFReader(cached_gguf(quantization="Q4_0")), gguf.GGUFWriter(path, "llama")
        values = {name: field.contents() for name, field in reader.fields.items()}
        known = set(values["tokenizer.ggml.tokens"])
        extra = [token for token in _tokens_and_merges(llama3_tiktoken())[0] if token not in known]
        extra = extra[: 128_256 - len(known)]
        values["tokenizer.ggml.tokens"] += extra
        values["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL)] * len(extra)
        values["llama.vocab_size"] = 128_256
        for name, field in reader.fields.items():
            if not name.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(name, values[name], field.types[0])
        for tensor in reader.tensors:
            data = tensor.data
            if tensor.name in ("token_embd.weight", "output.weight"):
                data = np.pad(data, ((0, len(extra)), (0, 0)))
            writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return _built("SmolLM2-135M-widened-Q4_0.gguf", write)


def _built(name: str, write: Callable[[Path], None]) -> Path:
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            write(Path(scratch, name))
            if not (CACHE / name).exists():
                Path(scratch, name).rename(CACHE / name)
    return CACHE / name


def _tokens_and_merges(encoding: tiktoken.Encoding) -> tuple[list[str], list[tuple[str, str]]]:
    """In GPT-2's spelling. Each way to cut a token into two others is a merge, as in Meta's own release."""
    import gguf

    letters = gguf.vocab.bytes_to_unicode()
    ranks = encoding._mergeable_ranks
    tokens = ["".join(letters[byte] for byte in piece) for piece in sorted(ranks, key=ranks.__getitem__)]
    ids = {token: index for index, token in enumerate(tokens)}
    cuts = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return tokens, sorted(merges, key=lambda pair: (ids[pair[0] + pair[1]], ids[pair[0]]))
