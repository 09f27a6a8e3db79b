"""Real tokenizers of every kind, each loaded once, and small ones written to order."""

import base64
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from bytegate import Vocabulary


@pytest.fixture(scope="session")
def hub():
    """The folder of a hub model's tokenizer files."""
    patterns = {"allow_patterns": ["*.json", "*.txt", "*.model"], "ignore_patterns": ["*/*"]}
    return cache(lambda repo: Path(snapshot_download(repo, **patterns)))


@pytest.fixture(scope="session")
def gpt2_folder(hub):
    return hub("openai-community/gpt2")


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    return Vocabulary.load(gpt2_folder)


@pytest.fixture(scope="session")
def mistral_data():
    return Path(find_spec("mistral_common").origin).parent / "data"


@pytest.fixture(scope="session")
def llama_data():
    return Path(find_spec("llama_models").submodule_search_locations[0])


def add_weights(writer, size, width=32):
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], width)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (width, width)
    for name, shape in (shapes | {"token_embd": (size, width)}).items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))


@pytest.fixture
def write_gguf(tmp_path):
    """Writes a GGUF file. `tokens` are pairs of a spelling and a `gguf.TokenType` name."""

    def write(model, tokens, merges=None, scores=None, name="tiny.gguf", pre="gpt-2", weights=False, **ids):
        writer = gguf.GGUFWriter(tmp_path / name, "llama")
        writer.add_tokenizer_model(model)
        writer.add_token_list([spelling for spelling, _ in tokens])
        writer.add_token_types([gguf.TokenType[kind] for _, kind in tokens])
        writer.add_token_scores(scores or [-float(token) for token in range(len(tokens))])
        if merges:
            writer.add_tokenizer_pre("gemma4" if model == "gemma4" else pre)
            writer.add_token_merges(merges)
        for role, token in ids.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
        if weights:
            add_weights(writer, len(tokens))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def byte_level_tokens():
    letters = gguf.vocab.bytes_to_unicode()
    return [(letters[byte], "NORMAL") for byte in range(256)]


@pytest.fixture(scope="session")
def sentencepiece_tokens():
    """`<unk>`, `<s>`, `</s>` and the 256 byte tokens."""
    start = [("<unk>", "UNKNOWN"), ("<s>", "CONTROL"), ("</s>", "CONTROL")]
    return start + [(f"<0x{byte:02X}>", "BYTE") for byte in range(256)]


@pytest.fixture(scope="session")
def small_ranks():
    pieces = [*(bytes([byte]) for byte in range(256)), b"he", b"ll", b"hell", b"hello", b" 1"]
    return {piece: rank for rank, piece in enumerate(pieces)}


@pytest.fixture
def rank_file(tmp_path, small_ranks):
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in small_ranks.items())
    (tmp_path / "small.tiktoken").write_bytes(b"".join(lines))
    return tmp_path / "small.tiktoken"


@pytest.fixture
def tekken_entries(small_ranks):
    return [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for piece, rank in small_ranks.items()
    ]


@pytest.fixture
def write_json(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return write
