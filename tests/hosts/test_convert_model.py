import json

import gguf
import llama_cpp
import numpy as np
import pytest
import torch

import convert_model
from convert_model import cached_gguf, convert

TEXT = "<|im_start|>user\nWhat is the capital of France? Café, 1234 🌧<|im_end|>\n<|im_start|>assistant\nIt is"


def logits_of(path, tokens):
    llm = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    llm.eval(tokens)
    logits = torch.tensor(llm.scores[: len(tokens)])
    llm.close()
    return logits


@pytest.fixture
def folder(make_tiny, hf_tokenizer, tmp_path):
    model = make_tiny(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
    model.save_pretrained(tmp_path / "model", max_shard_size="15MB")
    hf_tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_the_tokenizer_and_template_carry_over(llm, hf_tokenizer):
    assert llm.tokenize(TEXT.encode(), special=True) == hf_tokenizer(TEXT).input_ids
    assert llm.metadata["tokenizer.chat_template"] == hf_tokenizer.chat_template
    assert llm.token_eos() == hf_tokenizer.eos_token_id


@pytest.mark.parametrize(("quantization", "tolerance"), [("Q8_0", 0.01), ("Q4_0", 0.4)])
@torch.no_grad()
def test_the_real_model_predicts_as_it_does_in_transformers(hf_model, hf_tokenizer, quantization, tolerance):
    tokens = hf_tokenizer(TEXT).input_ids
    theirs = hf_model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    ours = logits_of(cached_gguf(quantization=quantization), tokens).log_softmax(-1)
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    assert divergence < tolerance


@torch.no_grad()
def test_granite_predicts_as_it_does_in_transformers(granite_path, granite):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    repo, text = convert_model.GRANITE_REPO, "<|start_of_role|>user<|end_of_role|>Café, 1234 🌧 It is"
    tokens = AutoTokenizer.from_pretrained(repo)(text).input_ids
    assert granite.vocab.tokenize(text) == tokens
    model = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    theirs = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    ours = logits_of(granite_path, tokens).log_softmax(-1)
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.05


@torch.no_grad()
def test_unquantized_logits_match_for_a_sharded_model_with_its_own_head(folder, hf_tokenizer, tmp_path):
    from transformers import AutoModelForCausalLM

    tokens = hf_tokenizer(TEXT).input_ids
    theirs = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]
    ours = logits_of(convert(folder, tmp_path / "tiny.gguf", "F32"), tokens)
    np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_an_interrupted_conversion_leaves_nothing_and_a_finished_one_is_kept(folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(convert_model, "snapshot_download", lambda *_, **__: folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gguf.GGUFWriter, "write_tensors_to_file", interrupt)
        cached_gguf("org/tiny")
    assert list((tmp_path / "cache/bytegate").iterdir()) == []

    path = cached_gguf("org/tiny")
    monkeypatch.setattr(convert_model, "snapshot_download", interrupt)
    assert list((tmp_path / "cache/bytegate").iterdir()) == [path] == [cached_gguf("org/tiny")]


def test_what_it_cannot_convert_exactly_is_refused(folder, tmp_path):
    for name, change, message in [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "splits text"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("config.json", {"model_type": "gpt2"}, "gpt2"),
    ]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | change))
        with pytest.raises(ValueError, match=message):
            convert(folder, tmp_path / "tiny.gguf")
