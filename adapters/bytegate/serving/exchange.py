"""This file answers a request without a socket: a method, a path and a body in, a status and bytes out."""

import json
import re
from contextlib import closing
from functools import partial
from typing import NamedTuple

from bytegate.decoding.streams import Polls, Wait
from bytegate.serving.errors import HttpError, Json, as_http_error
from bytegate.serving.formats import ENDPOINTS
from bytegate.serving.handler import Handler, Service
from bytegate.serving.parameters import wire_name
from bytegate_grammars.json_text import load_json


class Head(NamedTuple):
    status: int
    is_stream: bool = False

    @property
    def headers(self) -> dict[str, str]:
        if self.is_stream:
            unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # For proxies.
            return {"content-type": "text/event-stream", **unbuffered}
        # Unless the server is busy, the same request would fail again, whatever `max_retries` says.
        retry = {"retry-after": "1"} if self.status in (408, 429) else {"x-should-retry": "false"}
        return {"content-type": "application/json", **retry}


class Exchange:
    """One request. Making it does the checks and never raises. `polls` gives a `Head`, and then the body."""

    def __init__(self, service: Service, method: str, path: str, data: bytes) -> None:
        self.handler: Handler | None = None
        self.error: HttpError | None = None
        self._body: Json = {}
        self._reply: Json = {}
        # Anthropic's SDK adds "/v1" to the address that it is given, and OpenAI's does not.
        route = re.sub("^(/v1)+", "", path)
        if route.startswith("/models/"):
            route, self._body = "/models/NAME", {"model": route.removeprefix("/models/")}
        try:
            if (endpoint := ENDPOINTS.get(f"{method} {route}")) is None:
                message = f"bytegate does not serve {method} {path}, and stores nothing. Under /v1, it has "
                raise HttpError(404, "unknown_url", message + ", ".join(ENDPOINTS) + ".")
            if method == "POST":
                self._body = _read_body(data)
            answer = endpoint(service, self._body)
            if isinstance(answer, Handler):
                self.handler = answer
            else:
                self._reply = answer
        except Exception as error:
            self._reply = self._fail(error)

    def polls(self) -> Polls[Head | bytes]:
        if self.handler and self.handler.parameters.stream:
            return self._streamed(self.handler)
        return self._whole()

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        if self.handler:
            self.handler.cancel()

    def _whole(self) -> Polls[Head | bytes]:
        try:
            if self.handler:
                with closing(self.handler.polls()) as polls:
                    yield from (event for event in polls if isinstance(event, Wait))
                self._reply = self.handler.whole()
        except Exception as error:
            self._reply = self._fail(error)
        yield Head(self.error.status if self.error else 200)
        yield json.dumps(self._reply).encode()

    def _streamed(self, handler: Handler) -> Polls[Head | bytes]:
        yield Head(200, is_stream=True)
        try:
            with closing(handler.polls()) as polls:
                for event in polls:
                    yield event if isinstance(event, Wait) else server_sent(event)
            yield handler.end_of_stream
        except Exception as error:
            yield from map(server_sent, handler.failure_events(self._fail(error)))

    def _fail(self, error: Exception) -> Json:
        self.error = as_http_error(error, partial(wire_name, self._body))
        return self.error.body


def server_sent(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _read_body(data: bytes) -> Json:
    try:
        return dict(load_json(data.decode(), finite=False, unique=False).items())
    except (ValueError, AttributeError) as error:
        raise HttpError(400, "invalid_json", f"The request's body must be a JSON object: {error}.") from None
