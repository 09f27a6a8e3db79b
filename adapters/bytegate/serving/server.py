"""This is the ASGI app. It has only what a socket adds: access, bounds, the log, and clients that leave.

The event loop only moves bytes. All other work on a request runs in a thread, and holds up no other.
"""

import asyncio
import ipaddress
import json
import re
import secrets
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from bytegate.checks import out_of_range
from bytegate.decoding.streams import Polls, Wait, until_it_ran
from bytegate.serving.errors import HttpError, Json
from bytegate.serving.exchange import Exchange, Head, server_sent
from bytegate.serving.handler import Service
from bytegate.serving.parameters import log
from bytegate_grammars import limits
from bytegate_grammars.errors import BytegateError, UsageError

_ORIGIN = re.compile(r"\*|[\w+.-]+://[^/*\s]+/?")
_KEEP_ALIVE_SECONDS = 2  # httpx gives up after 5 s of silence, unless it is told otherwise.
_MOST_PARTS = 64  # Of a reply, in one write. A model that is never waited for must stream too.
_GONE = 499  # As nginx logs a client that left.


class Access:
    """Who may call the server. A page in the user's browser can reach a port on loopback too."""

    def __init__(self, api_key: str | None, hosts: Collection[str], origins: Collection[str]) -> None:
        if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
            raise UsageError("The API key fits in no header: use one or more ASCII letters and digits.")
        if isinstance(hosts, str):
            raise out_of_range("hosts", hosts, "a list of names")
        if isinstance(origins, str) or not all(map(_ORIGIN.fullmatch, origins)):
            raise out_of_range("origins", origins, "a list, with each as in http://localhost:3000, or *")
        self.api_key = api_key
        self.hosts = {host.lower() for host in hosts}
        self.origins = {origin.lower().rstrip("/") for origin in origins}

    def check_address(self, request: Request) -> None:
        """Refuses a page of another origin, and one that has pointed its own name at this address."""
        local, port = request.scope.get("server") or ("", None)
        if port and not (self.api_key or is_loopback(local)):
            raise HttpError(403, "key_required", "This server has no API key, so it serves only on loopback.")
        host = request.headers.get("host", "").lower()
        name = (host if host.endswith("]") else host.rpartition(":")[0] or host).strip("[]")
        if not (is_loopback(name) or name in self.hosts or name == local):
            fix = "use its address, or allow that name with --allow-host or hosts="
            raise HttpError(403, "foreign_host", f"This server is not {name[:100]!r}: {fix}.")
        origin = request.headers.get("origin", f"http://{host}").lower()
        if not (origin.partition("://")[2] == host or origin in self.origins or "*" in self.origins):
            fix = "allow that origin with --allow-origin or origins="
            message = f"Pages of {origin[:100]!r} may not call this server: {fix}."
            raise HttpError(403, "foreign_origin", message)

    def check_key(self, request: Request) -> None:
        if not self.api_key:
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if not any(secrets.compare_digest(key.encode(), self.api_key.encode()) for key in keys):
            fix = "send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise HttpError(401, "invalid_api_key", f"The API key is wrong: {fix}.")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Server:
    def __init__(self, service: Service, access: Access, max_requests: int, max_body_bytes: int) -> None:
        self._service, self._access = service, access
        self._max_requests, self._max_body_bytes = max_requests, max_body_bytes
        self._in_flight = 0
        self._uploads: dict[asyncio.Timeout, None] = {}  # Oldest first.
        self._threads = ThreadPoolExecutor(max_requests, "bytegate-request")  # No request waits for one.

    def app(self) -> Starlette:
        app = Starlette(routes=[Route("/{path:path}", self)])
        if self._access.origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=self._access.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["retry-after", "x-should-retry"],
            )
        return app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), _Reply(send)
        path = "/" + request.path_params["path"]
        try:
            await self._serve(request, path, reply)
        except HttpError as error:
            await reply.fail(error)
        except asyncio.CancelledError:  # That is how uvicorn ends what is left at shutdown.
            await reply.fail(HttpError(503, "shutting_down", "The server is shutting down."))
        except (ClientDisconnect, OSError):
            reply.error = HttpError(_GONE, "client_gone", "")
        finally:
            log.info("%s %s %s", request.method, quote(path[:100]), reply.summary())

    async def _serve(self, request: Request, path: str, reply: "_Reply") -> None:
        self._access.check_address(request)
        if path == "/health":
            return await reply.send_json(200, self._health())
        self._access.check_key(request)
        body = await self._read(request)
        if self._in_flight >= self._max_requests:
            raise HttpError(429, "server_busy", f"{self._in_flight:,} requests are in flight: try again.")
        self._in_flight += 1
        try:
            making = self._threads.submit(Exchange, self._service, request.method, path, body)
            reply.exchange = await asyncio.wrap_future(making)
            await self._answer(reply.exchange, request.receive, reply)
        finally:
            self._in_flight -= 1

    def _health(self) -> Json:
        try:
            self._service.model.check_health()
        except BytegateError as error:
            raise HttpError(503, "model_unavailable", str(error)) from None
        return {"status": "ok"}

    async def _read(self, request: Request) -> bytes:
        """An upload takes no request's place, so those that stall lock nobody out. The oldest give way."""
        body = bytearray()
        try:
            async with asyncio.timeout(limits.STALL_SECONDS) as deadline:
                self._uploads[deadline] = None
                if len(self._uploads) > self._max_requests + limits.SPARE_UPLOADS:
                    oldest = next(iter(self._uploads))
                    del self._uploads[oldest]
                    if not oldest.expired():
                        oldest.reschedule(0)
                async for part in request.stream():
                    body += part
                    if len(body) > self._max_body_bytes:
                        fix = "send less, or raise the server's --max-body-bytes or max_body_bytes="
                        message = f"A body may have {self._max_body_bytes:,} bytes: {fix}."
                        raise HttpError(413, "body_too_large", message)
        except TimeoutError:
            message = "The request's body came too slowly: send it again."
            raise HttpError(408, "body_too_slow", message) from None
        finally:
            self._uploads.pop(deadline, None)
        return bytes(body)

    async def _answer(self, exchange: Exchange, receive: Receive, reply: "_Reply") -> None:
        async def watch() -> None:
            """Ends when the client leaves. Starlette's responses notice that only once they have a status."""
            while (await receive())["type"] != "http.disconnect":
                pass
            exchange.cancel()

        watching, pinging = asyncio.create_task(watch()), asyncio.create_task(reply.keep_alive())
        try:
            polls = exchange.polls()
            while parts := await asyncio.wrap_future(self._threads.submit(_until_wait, polls)):
                if watching.done():
                    raise ClientDisconnect
                await reply.send(*(part for part in parts if not isinstance(part, Wait)))
                if isinstance(parts[-1], Wait):
                    await until_it_ran(*parts[-1])
            reply.error = exchange.error
            await reply.send(is_last=True)
        finally:
            exchange.cancel()
            watching.cancel()
            pinging.cancel()


def _until_wait(polls: Polls[Head | bytes]) -> list[Head | bytes | Wait]:
    """The next parts of a reply. It gives none once the reply is whole."""
    parts = []
    for part in islice(polls, _MOST_PARTS):
        parts.append(part)
        # A stream's head goes out at once, since its images may take minutes to encode.
        if isinstance(part, Wait) or (isinstance(part, Head) and part.is_stream):
            break
    return parts


class _Reply:
    """What one client has been sent so far."""

    def __init__(self, send: Send) -> None:
        self.exchange: Exchange | None = None
        self.error: HttpError | None = None
        self._send, self._head = send, Head(0)
        self._began = time.monotonic()

    async def send(self, *parts: Head | bytes, is_last: bool = False) -> None:
        """Raises `TimeoutError` if the client has stopped reading, so that it cannot keep its place."""
        data = b"".join(part for part in parts if isinstance(part, bytes))
        async with asyncio.timeout(limits.STALL_SECONDS):
            if parts and isinstance(head := parts[0], Head):
                headers = [(name.encode(), value.encode()) for name, value in head.headers.items()]
                if head.status == 408:  # The rest of its body may never come.
                    headers.append((b"connection", b"close"))
                await self._send({"type": "http.response.start", "status": head.status, "headers": headers})
                self._head = head
            if data or is_last:
                await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def send_json(self, status: int, body: Json) -> None:
        await self.send(Head(status), json.dumps(body).encode(), is_last=True)

    async def fail(self, error: HttpError) -> None:
        self.error = error
        with suppress(OSError):
            if not self._head.status:
                await self.send_json(error.status, error.body)
            elif self._head.is_stream:
                await self.send(server_sent(error.body), is_last=True)

    async def keep_alive(self) -> None:
        """A stream is silent while the model reads a long prompt, and clients and proxies would give up."""
        with suppress(OSError):
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if self._head.is_stream:
                    await self.send(b": keep-alive\n\n")

    def summary(self) -> str:
        """The status, time and tokens, and why it failed. It has nothing of the request's text."""
        line = f"{(self.error or self._head).status} in {time.monotonic() - self._began:.2f} s"
        if self.exchange and self.exchange.handler:
            counts = self.exchange.handler.token_counts()
            line += f", {counts.prompt} tokens read ({counts.cached} cached), {counts.completion} written"
        return f"{line}: {self.error.reason}" if self.error else line
