"""This is the far end of the `openai` SDK's HTTP client. It answers each request with a function call."""

import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from typing import Any

import httpx2
import openai

from bytegate.decoding.streams import Polls, Wait, awaiting, blocking, in_thread
from bytegate.model import Model
from bytegate.serving.exchange import Exchange, Head
from bytegate.serving.handler import Service, service_for

# No name under .invalid exists, so a copy of these settings cannot send a conversation anywhere.
_URL = "http://bytegate.invalid/v1"
_SETTINGS: dict[str, Any] = {"base_url": _URL, "api_key": "unused", "timeout": None, "max_retries": 0}


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, model: Model) -> None:
        self._service = service_for(model)

    def client(self) -> openai.OpenAI:
        return openai.OpenAI(http_client=httpx2.Client(transport=self), **_SETTINGS)

    def async_client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=self), **_SETTINGS)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        body = _Body(self._service, request)
        return body.response(next(body.parts))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        body = await in_thread(_Body, self._service, request)
        await body.encode_images()
        return body.response(await anext(body.async_parts))


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A response's body, which runs the model as it is read."""

    def __init__(self, service: Service, request: httpx2.Request) -> None:
        self._request, self._closed = request, False
        self._exchange = Exchange(service, request.method, request.url.path, request.content)
        self.parts: Iterator[Any] = blocking(self._polls())
        self.async_parts: AsyncIterator[Any] = awaiting(self._polls())

    async def encode_images(self) -> None:
        """Does in a thread what the first poll would do in the event loop."""
        handler = self._exchange.handler
        try:
            for choice in handler.choices if handler else ():
                if min(choice.generation.prompt) < 0:  # Only an image has such ids.
                    await in_thread(choice.generation.encode_images)
        except BaseException:  # The task was cancelled.
            self.close()
            raise

    def response(self, head: Head) -> httpx2.Response:
        return httpx2.Response(head.status, headers=head.headers, stream=self)

    def __iter__(self) -> Iterator[bytes]:
        return self.parts

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self.async_parts

    def close(self) -> None:
        self._closed = True
        self._exchange.cancel()

    async def aclose(self) -> None:
        self.close()

    def _polls(self) -> Polls[Head | bytes]:
        limit = self._request.extensions.get("timeout", {}).get("read") or math.inf
        deadline = time.monotonic() + limit
        with closing(self._exchange.polls()) as polls:
            for event in polls:
                if self._closed:  # By another thread. What was cut short must not pass for finished.
                    return
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout(f"The model took more than {limit:g} s.", request=self._request)
                yield event
                if not isinstance(event, Wait):
                    deadline = time.monotonic() + limit
