import os

import pytest
from hypothesis import HealthCheck, settings

from bytegate.runtimes import costs
from scripted import FOURS
from support import corpus_part

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=HealthCheck,
)
settings.load_profile("quick")
os.environ.setdefault("GGML_NO_BACKTRACE", "1")
# No framework may report what the tests do.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _same_costs_everywhere(tmp_path_factory):
    """Measured costs would give each machine other passes, and leave files in the user's cache folder."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "user_cache_path", lambda name: folder)
        patch.setattr(costs, "measure", lambda runtime: (FOURS, False))
        yield


class Corpus:
    def __truediv__(self, path):
        name, _, rest = str(path).partition("/")
        if not (found := corpus_part(name) / rest).exists():
            pytest.skip(f"{path} of the public test data is missing: see CONTRIBUTING.md")
        return found


@pytest.fixture(scope="session")
def corpus():
    """`corpus / "templates"` is the path of that part of the public test data, or skips the test."""
    return Corpus()


@pytest.fixture(scope="session")
def gguf_path():
    """SmolLM2-135M-Instruct as Q8_0."""
    from convert_model import cached_gguf

    return cached_gguf()


@pytest.fixture(scope="session")
def model(gguf_path):
    import bytegate

    with bytegate.load(gguf_path, n_ctx=4096, n_threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def agent_path():
    """SmolLM2-360M-Instruct as Q8_0, the smallest that chooses to call a tool and then answers."""
    from convert_model import cached_gguf

    return cached_gguf("HuggingFaceTB/SmolLM2-360M-Instruct")


@pytest.fixture(scope="session")
def agent_model(agent_path):
    import bytegate

    with bytegate.load(agent_path, n_ctx=4096, n_threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def granite_path():
    """granite-4.0-350m as Q8_0: another family, trained on a tool syntax of its own."""
    from convert_model import GRANITE_REPO, cached_gguf

    return cached_gguf(GRANITE_REPO)


@pytest.fixture(scope="session")
def granite(granite_path):
    import bytegate

    with bytegate.load(granite_path, n_ctx=4096, n_threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def vocab(gguf_path):
    """SmolLM2's 49,152 tokens."""
    import bytegate

    return bytegate.Vocabulary.load(gguf_path)


@pytest.fixture(scope="module")
def llm(gguf_path):
    from llama_cpp import Llama

    llm = Llama(str(gguf_path), n_ctx=2048, n_threads=1, n_threads_batch=1, verbose=False)
    yield llm
    llm.close()
