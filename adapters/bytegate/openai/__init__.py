"""OpenAI's Chat Completions, offered on a `Llama` and through the `openai` SDK, with no server."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from bytegate.runtimes.live_models import is_llama
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    from llama_cpp import Llama
    from openai import AsyncOpenAI, OpenAI

    from bytegate.model import Model

L = TypeVar("L", bound="Llama")


def attach(llm: L) -> L:
    """Makes `llm` enforce `response_format`, `tools` and `grammar` through bytegate, and returns it."""
    if not is_llama(llm):
        raise UsageError(
            f"attach() takes a llama_cpp.Llama, not a {type(llm).__name__}: for a Model, use openai_client()."
        )
    from bytegate.openai.attached import attached_class

    llm.__class__ = attached_class(type(llm))
    return llm


def openai_client(model: "Model") -> "OpenAI":
    """An `openai.OpenAI` whose chat completions `model` writes, in this process."""
    _check(model)
    import httpx2
    import openai

    from bytegate.openai.transport import SETTINGS, Transport

    return openai.OpenAI(http_client=httpx2.Client(transport=Transport(model)), **SETTINGS)


def async_openai_client(model: "Model") -> "AsyncOpenAI":
    """An `openai.AsyncOpenAI` that `model` answers. Requests in flight together share its passes."""
    _check(model)
    import httpx2
    import openai

    from bytegate.openai.transport import SETTINGS, Transport

    return openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=Transport(model)), **SETTINGS)


def _check(model: Any) -> None:
    from bytegate.model import Model

    if not isinstance(model, Model):
        raise UsageError(f"The client takes a Model, not a {type(model).__name__}: pass bytegate.load(...).")
    if not (find_spec("openai") and find_spec("httpx2")):
        raise UsageError("The client needs openai 3 or later: install bytegate's [openai] extra.")
