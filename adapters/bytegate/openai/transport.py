"""The far end of the `openai` SDK's HTTP client: it answers each request with a function call."""

import json
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import anyio.to_thread
import httpx2
from anyio.lowlevel import RunVar

from bytegate.model import Model
from bytegate.openai.completion import Completion, Json
from bytegate.openai.parameters import ParameterError
from bytegate_grammars.errors import (
    BytegateError,
    ConstraintError,
    PromptTooLong,
    UsageError,
    VocabularyError,
)

T = TypeVar("T")

# No name under .invalid exists, so a copy of these settings cannot send a conversation anywhere.
SETTINGS: dict[str, Any] = {
    "base_url": "http://bytegate.invalid/v1",
    "api_key": "unused",
    "timeout": None,
    "max_retries": 0,
}

_MOST_THREADS = 64
_threads: RunVar[anyio.CapacityLimiter] = RunVar("bytegate threads")


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, model: Model) -> None:
        self._model = model

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        return _Exchange(self._model, request).respond()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        exchange = _Exchange(self._model, request)
        try:
            return await _in_thread(exchange.respond)
        except BaseException:
            exchange.close()
            raise


class _Exchange(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """One request and its response. As a stream, it is the response's server-sent events."""

    def __init__(self, model: Model, request: httpx2.Request) -> None:
        self._model, self._request = model, request
        self._patience: float = request.extensions.get("timeout", {}).get("read") or math.inf
        self._body: Json = {}
        self._completion: Completion | None = None
        self._closed = False

    def respond(self) -> httpx2.Response:
        match self._request.method, self._request.url.path.removeprefix("/v1"):
            case "POST", "/chat/completions":
                try:
                    return self._complete()
                except TimeoutError:
                    raise self._timeout() from None
                except Exception as error:
                    return _response(*self._failure(error))
            case "GET", "/models":
                card = {
                    "id": self._model.vocab.table.name,
                    "object": "model",
                    "created": 0,
                    "owned_by": "bytegate",
                }
                return _response(200, {"object": "list", "data": [card]})
            case method, path:
                message = f"bytegate does not serve {method} {path}: use client.chat.completions."
                return _response(404, _error(message, "invalid_request_error", None, "unknown_url"))

    def __iter__(self) -> Iterator[bytes]:
        assert self._completion is not None
        try:
            asked = time.monotonic()
            for chunk in self._completion.chunks():
                if self._closed:  # By another thread. What was cut short must not pass for finished.
                    return
                if time.monotonic() > asked + self._patience:
                    raise TimeoutError
                yield _event(chunk)
                asked = time.monotonic()
        except TimeoutError:
            raise self._timeout() from None
        except Exception as error:
            yield _event(self._failure(error)[1])
        else:
            yield b"data: [DONE]\n\n"
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        events = iter(self)
        try:
            while event := await _in_thread(lambda: next(events, b"")):
                yield event
        finally:
            self.close()

    def close(self) -> None:
        self._closed = True
        if self._completion is not None:
            self._completion.cancel()

    async def aclose(self) -> None:
        self.close()

    def _complete(self) -> httpx2.Response:
        deadline = time.monotonic() + self._patience
        try:
            self._body = dict(json.loads(self._request.content).items())
        except (ValueError, RecursionError, AttributeError) as error:
            raise UsageError(f"The request's body must be a JSON object: {error}.") from None
        self._completion = Completion(self._model, self._body)
        if self._closed:  # The caller left while the constraint was being compiled.
            self.close()
        if self._body.get("stream"):
            return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=self)
        return _response(200, self._completion.whole(deadline))

    def _timeout(self) -> httpx2.ReadTimeout:
        return httpx2.ReadTimeout(f"The model took more than {self._patience:g} s.", request=self._request)

    def _failure(self, error: Exception) -> tuple[int, Json]:
        message = str(error) if isinstance(error, BytegateError) else repr(error)
        if not isinstance(error, UsageError | ConstraintError | VocabularyError):
            return 500, _error(message, "server_error", None, None)
        return 400, _error(message, "invalid_request_error", *self._blame(error))

    def _blame(self, error: Exception) -> tuple[str | None, str | None]:
        """The parameter at fault, and OpenAI's code for the fault."""
        message = str(error)
        if isinstance(error, ParameterError):
            return error.param, error.code
        if isinstance(error, PromptTooLong):
            return "messages", "context_length_exceeded"
        suspects = re.findall(r"^\w+", message)  # Most messages open with the option's name.
        if isinstance(error, ConstraintError):
            about_tools = message.startswith("These tools")
            suspects += ["tools", "functions"] if about_tools else ["grammar", "response_format", "tools"]
        return next((name for name in suspects if self._body.get(name) is not None), None), None


async def _in_thread(function: Callable[[], T]) -> T:
    """Waiting requests have threads of their own, so that they cannot starve the application's pool."""
    if _threads.get(None) is None:
        _threads.set(anyio.CapacityLimiter(_MOST_THREADS))
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=_threads.get())


def _error(message: str, kind: str, param: str | None, code: str | None) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _response(status: int, body: Json) -> httpx2.Response:
    # The same request would fail in the same way, whatever `max_retries` a framework sets.
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    return httpx2.Response(status, headers=headers, content=json.dumps(body).encode())


def _event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()
