"""OpenAI's APIs, offered on a `Llama`, through the `openai` SDK with no socket, and as a server."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, TypeVar

from bytegate.extras import require_extra
from bytegate.options import check_counts, out_of_range
from bytegate.runtimes.live_models import is_llama
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    from llama_cpp import Llama
    from openai import AsyncOpenAI, OpenAI
    from starlette.applications import Starlette

    from bytegate.model import Model

L = TypeVar("L", bound="Llama")


def attach(llm: L) -> L:
    """Makes `llm` enforce `response_format`, `tools` and `grammar` through bytegate, and returns it."""
    if not is_llama(llm):
        raise UsageError(
            f"attach() takes a llama_cpp.Llama, not a {type(llm).__name__}: for a Model, use openai_client()."
        )
    from bytegate.serving.attached.llama import attached_class

    llm.__class__ = attached_class(type(llm))
    return llm


def openai_client(model: "Model") -> "OpenAI":
    """An `openai.OpenAI` that `model` answers, in this process."""
    _check(model)
    require_extra("openai", "openai", "httpx2")
    import httpx2
    import openai

    from bytegate.serving.transport import SETTINGS, Transport

    return openai.OpenAI(http_client=httpx2.Client(transport=Transport(model)), **SETTINGS)


def async_openai_client(model: "Model") -> "AsyncOpenAI":
    """An `openai.AsyncOpenAI` that `model` answers. Requests in flight together share its passes."""
    _check(model)
    require_extra("openai", "openai", "httpx2")
    import httpx2
    import openai

    from bytegate.serving.transport import SETTINGS, Transport

    return openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=Transport(model)), **SETTINGS)


def asgi_app(
    model: "Model",
    *,
    api_key: str | None = None,
    hosts: Collection[str] = (),
    max_requests: int = 256,
    max_body_bytes: int = 8_000_000,
) -> "Starlette":
    """What `bytegate serve` runs. `hosts` are this server's names, besides its address and loopback's."""
    _check(model)
    require_extra("serve", "starlette")
    check_counts(max_requests=max_requests, max_body_bytes=max_body_bytes)
    if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
        raise UsageError("The API key cannot be sent in a header: use one or more ASCII letters and digits.")
    if isinstance(hosts, str):
        raise out_of_range("hosts", hosts, "a list of names")
    from bytegate.serving.server import Server

    return Server(model, api_key, hosts, max_requests, max_body_bytes).app()


def _check(model: Any) -> None:
    from bytegate.model import Model

    if not isinstance(model, Model):
        raise UsageError(f"This takes a Model, not a {type(model).__name__}: pass bytegate.load(...).")
