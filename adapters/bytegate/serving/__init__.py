"""A model behind OpenAI's and Anthropic's APIs: as a server, in the `openai` SDK, or on a `Llama`."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from bytegate.checks import check_counts, check_names, out_of_range, require_extra
from bytegate.runtimes.live_models import is_llama
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    from llama_cpp import Llama
    from openai import AsyncOpenAI, OpenAI
    from starlette.applications import Starlette

    from bytegate.model import Model
    from bytegate.serving.parameters import Service

L = TypeVar("L", bound="Llama")

# The options that make sense for any request, whatever its prompt and constraint.
_DEFAULTS = (
    "temperature top_k top_p min_p repeat_penalty presence_penalty frequency_penalty seed max_tokens stop "
    "system thinking chat_template_kwargs describe repair allow_repeats"
)
_ORIGIN = re.compile(r"[\w+.-]+://[^/*\s]+/?")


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
    service = _service(model)
    require_extra("openai", "openai", "httpx2")
    import httpx2
    import openai

    from bytegate.serving.transport import SETTINGS, Transport

    return openai.OpenAI(http_client=httpx2.Client(transport=Transport(service)), **SETTINGS)


def async_openai_client(model: "Model") -> "AsyncOpenAI":
    """An `openai.AsyncOpenAI` that `model` answers. Requests in flight together share its passes."""
    service = _service(model)
    require_extra("openai", "openai", "httpx2")
    import httpx2
    import openai

    from bytegate.serving.transport import SETTINGS, Transport

    return openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=Transport(service)), **SETTINGS)


def asgi_app(
    model: "Model",
    *,
    api_key: str | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    max_requests: int = 256,
    max_body_bytes: int = 8_000_000,
) -> "Starlette":
    """What `bytegate serve` runs.

    `hosts` are this server's names, besides its address and loopback's. Pages from `origins` may call it.
    `defaults` are options of `Model`, for the requests that do not set them.
    """
    service = _service(model, defaults)
    require_extra("serve", "starlette")
    check_counts(max_requests=max_requests, max_body_bytes=max_body_bytes)
    if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
        raise UsageError("The API key cannot be sent in a header: use one or more ASCII letters and digits.")
    if isinstance(hosts, str):
        raise out_of_range("hosts", hosts, "a list of names")
    if isinstance(origins, str) or not all(each == "*" or _ORIGIN.fullmatch(each) for each in origins):
        raise UsageError(f"{origins!r} is no list of origins: give each as in http://localhost:3000, or *.")
    from bytegate.serving.access import Access
    from bytegate.serving.server import Server

    access = Access(api_key, {host.lower() for host in hosts}, {each.lower().rstrip("/") for each in origins})
    return Server(service, access, max_requests, max_body_bytes).app()


def _service(model: Any, defaults: Mapping[str, Any] | None = None) -> "Service":
    from bytegate.model import Model
    from bytegate.serving.parameters import Service

    if not isinstance(model, Model):
        raise UsageError(f"This takes a Model, not a {type(model).__name__}: pass bytegate.load(...).")
    if defaults:
        check_names(defaults, _DEFAULTS.split())
        model.start("Hello.", **defaults)  # A bad value should fail now, and not in every request.
    return Service(model, dict(defaults or {}))
