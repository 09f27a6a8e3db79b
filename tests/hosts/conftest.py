import pytest

from convert_model import DEFAULT_REPO
from tiny_models import transformers_model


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
    return transformers_model


@pytest.fixture(scope="session")
def tiny(make_tiny):
    return make_tiny()
