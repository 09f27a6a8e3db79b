"""This package puts a model behind OpenAI's and Anthropic's APIs: on a port, in the SDK, or on a `Llama`.

A request comes through `server` or `transport` to an `Exchange`, which finds its handler among the `formats`.
The functions here import those only when they are called, since most need an optional library.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from bytegate.checks import check_counts, require_extra
from bytegate.runtimes.live_models import is_llama
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    from llama_cpp import Llama
    from openai import AsyncOpenAI, OpenAI
    from starlette.applications import Starlette

    from bytegate.model import Model

L = TypeVar("L", bound="Llama")

_BODY_BYTES = 8_000_000  # More text than a context holds.
_BODY_BYTES_WITH_IMAGES = 32_000_000  # As at Anthropic. A phone's photo takes 4 to 16 MB as base64.


def attach(llm: L) -> L:
    """Makes `llm` enforce `response_format`, `tools` and `grammar` through bytegate, and returns it."""
    if not is_llama(llm):
        raise UsageError(
            f"attach() takes a llama_cpp.Llama, not a {type(llm).__name__}: for a Model, use openai_client()."
        )
    from bytegate.serving.attached import attached_class

    llm.__class__ = attached_class(type(llm))
    return llm


def openai_client(model: "Model") -> "OpenAI":
    """An `openai.OpenAI` that `model` answers, in this process."""
    require_extra("openai", "openai", "httpx2")
    from bytegate.serving.transport import Transport

    return Transport(model).client()


def async_openai_client(model: "Model") -> "AsyncOpenAI":
    """An `openai.AsyncOpenAI` that `model` answers. Requests in flight together share its passes."""
    require_extra("openai", "openai", "httpx2")
    from bytegate.serving.transport import Transport

    return Transport(model).async_client()


def asgi_app(
    model: "Model",
    *,
    api_key: str | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    max_requests: int = 256,
    max_body_bytes: int | None = None,
) -> "Starlette":
    """What `bytegate serve` runs.

    `hosts` are this server's names, besides its address and loopback's. Pages from `origins` may call it.
    `defaults` are options of `Model`, for the requests that do not set them. A body may have 8 MB by
    default, or 32 MB if the model reads images.
    """
    require_extra("serve", "starlette")
    from bytegate.serving.handler import service_for
    from bytegate.serving.server import Access, Server

    service = service_for(model, defaults)
    check_counts(max_requests=max_requests, max_body_bytes=max_body_bytes)
    if max_body_bytes is None:
        max_body_bytes = _BODY_BYTES_WITH_IMAGES if model.reads_images else _BODY_BYTES
    return Server(service, Access(api_key, hosts, origins), max_requests, max_body_bytes).app()
