"""The far end of the `openai` SDK's HTTP client: it answers each request with a function call."""

import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from typing import Any

import httpx2

from bytegate.decoding.streams import Polls, Wait, awaiting, blocking, in_thread
from bytegate.serving.exchange import Exchange, Head
from bytegate.serving.parameters import Service

# No name under .invalid exists, so a copy of these settings cannot send a conversation anywhere.
SETTINGS: dict[str, Any] = {
    "base_url": "http://bytegate.invalid/v1",
    "api_key": "unused",
    "timeout": None,
    "max_retries": 0,
}


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, service: Service) -> None:
        self._service = service

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        body = _Body(self._service, request)
        return body.response(next(body.parts))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        body = await in_thread(_Body, self._service, request)
        return body.response(await anext(body.async_parts))


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, service: Service, request: httpx2.Request) -> None:
        self._request, self._closed = request, False
        self._exchange = Exchange(service, request.method, request.url.path, request.content)
        self.parts: Iterator[Any] = blocking(self._polls())
        self.async_parts: AsyncIterator[Any] = awaiting(self._polls())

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
        patience, asked = (
            self._request.extensions.get("timeout", {}).get("read") or math.inf,
            time.monotonic(),
        )
        with closing(self._exchange.polls()) as polls:
            for event in polls:
                if self._closed:  # By another thread. What was cut short must not pass for finished.
                    return
                if time.monotonic() > asked + patience:
                    raise httpx2.ReadTimeout(
                        f"The model took more than {patience:g} s.", request=self._request
                    )
                yield event
                asked = asked if isinstance(event, Wait) else time.monotonic()
