import pytest

from convert_model import DEFAULT_REPO


@pytest.fixture(scope="session")
def hf_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(DEFAULT_REPO, padding_side="left")


@pytest.fixture(scope="session")
def hf_model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(DEFAULT_REPO, dtype="float32")


@pytest.fixture(scope="session")
def make_tiny():
    """Makes a model with random weights, by default a Llama that fits SmolLM2's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def make(kind="llama", seed=0, **settings):
        small = {
            "vocab_size": 49_152,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "max_position_embeddings": 512,
            "initializer_range": 0.4,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "pad_token_id": 0,
        }
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **small | settings)).eval()

    return make


@pytest.fixture(scope="session")
def tiny(make_tiny):
    return make_tiny()
