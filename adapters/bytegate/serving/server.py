"""The endpoints behind a port. Here is only what a socket adds: guards, bounds and clients that leave."""

import asyncio
import ipaddress
import json
import secrets
from collections.abc import Collection
from contextlib import aclosing, suppress

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from bytegate.decoding.streams import in_thread
from bytegate.model import Model
from bytegate.serving.exchange import Exchange, Head, error_body


class _Refusal(Exception):
    """A status, a code and a message."""


class Server:
    def __init__(
        self,
        model: Model,
        api_key: str | None,
        hosts: Collection[str],
        max_requests: int,
        max_body_bytes: int,
    ) -> None:
        self._model, self._api_key, self._hosts = model, api_key, {host.lower() for host in hosts}
        self._max_requests, self._max_body_bytes = max_requests, max_body_bytes
        self._in_flight = 0

    def app(self) -> Starlette:
        return Starlette(routes=[Route("/{path:path}", self)])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = "/" + request.path_params["path"]
        try:
            self._check_address(request)
            if path == "/health":
                return await JSONResponse({"status": "ok"})(scope, receive, send)
            self._check_key(request)
            if self._in_flight >= self._max_requests:
                raise _Refusal(429, "server_busy", f"{self._in_flight:,} requests are in flight: try again.")
            self._in_flight += 1
            try:
                with suppress(ClientDisconnect):
                    body = await self._read(request)
                    exchange = await in_thread(Exchange, self._model, request.method, path, body)
                    await _while_connected(exchange, receive, send)
            finally:
                self._in_flight -= 1
        except _Refusal as refusal:
            status, code, message = refusal.args
            answer = JSONResponse(error_body(message, code=code), status, Head(status).headers)
            await answer(scope, receive, send)

    def _check_address(self, request: Request) -> None:
        """A page in the user's browser can reach this port too, under its own origin or by DNS rebinding."""
        local, port = request.scope.get("server") or ("", None)
        if port and not (self._api_key or is_loopback(local)):
            raise _Refusal(403, "key_required", "This server has no API key, so it serves only on loopback.")
        host = request.headers.get("host", "").lower()
        name = (host if host.endswith("]") else host.rpartition(":")[0] or host).strip("[]")
        if not (is_loopback(name) or name in self._hosts or name == local):
            fix = "use its address, or allow that name with --allow-host or hosts="
            raise _Refusal(403, "foreign_host", f"This server is not {name[:100]!r}: {fix}.")
        if request.headers.get("origin", f"http://{host}").lower().partition("://")[2] != host:
            raise _Refusal(403, "foreign_origin", "Pages of another origin may not call this server.")

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._api_key.encode())
        ):
            raise _Refusal(401, "invalid_api_key", "The API key is wrong: send 'Authorization: Bearer KEY'.")

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self._max_body_bytes:
                raise _Refusal(413, "body_too_large", f"A body may have {self._max_body_bytes:,} bytes.")
        return bytes(body)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def _while_connected(exchange: Exchange, receive: Receive, send: Send) -> None:
    """Starlette's own responses would notice that the client has gone only once they have a status."""

    has_begun = False

    async def answer() -> None:
        nonlocal has_begun
        async with aclosing(aiter(exchange)) as parts:
            async for part in parts:
                if isinstance(part, Head):
                    has_begun = True
                    headers = [(name.encode(), value.encode()) for name, value in part.headers.items()]
                    await send({"type": "http.response.start", "status": part.status, "headers": headers})
                else:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        answering.cancel()

    answering, watching = asyncio.create_task(answer()), asyncio.create_task(watch())
    try:
        await answering
    except asyncio.CancelledError:
        if watching.done():
            return
        message = "The server is shutting down."  # That is when uvicorn cancels a request.
        if not has_begun:
            raise _Refusal(503, "shutting_down", message) from None
        error = json.dumps(error_body(message, code="shutting_down"))
        await send({"type": "http.response.body", "body": f"data: {error}\n\n".encode()})
    finally:
        watching.cancel()
