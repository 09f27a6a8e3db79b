"""OpenAI's HTTP API without the HTTP: a method, a path and a body in, a status and bytes out."""

import json
from contextlib import closing
from itertools import count
from typing import NamedTuple

from bytegate.decoding.streams import Polls, Stream, Wait
from bytegate.model import Model
from bytegate.serving.formats.chat import Completion, Json, name_of, with_function_call
from bytegate.serving.formats.responses.events import Response
from bytegate.serving.formats.responses.request import NAMES
from bytegate.serving.parameters import ParameterError
from bytegate_grammars.errors import (
    BytegateError,
    ConstraintError,
    PromptTooLong,
    UsageError,
    VocabularyError,
)
from bytegate_grammars.json_text import load_json

# The names on the wire of the arguments that `Model` may blame.
_WIRE_NAMES = {
    "prompt": ["messages", "input"],
    "messages": ["messages", "input"],
    "output": ["grammar", "response_format", "text"],
    "tools": ["tools", "functions"],
    "tool_choice": ["tool_choice", "function_call"],
    "max_tokens": ["max_tokens", "max_completion_tokens", "max_output_tokens"],
    "thinking": ["thinking", "reasoning_effort", "reasoning"],
}


class Head(NamedTuple):
    status: int
    content_type: str = "application/json"

    @property
    def headers(self) -> dict[str, str]:
        # Unless the server is busy, the same request would fail again, whatever `max_retries` says.
        retry = {"retry-after": "1"} if self.status == 429 else {"x-should-retry": "false"}
        return {"content-type": self.content_type, **retry}


class Exchange(Stream[Head | bytes]):
    """One request. Making it does the checks and never raises. It streams a `Head`, and then the body."""

    def __init__(self, model: Model, method: str, path: str, body: bytes) -> None:
        self._body: Json = {}
        self._reply: Completion | Response | None = None
        self._answer = 200, self._body
        route, card = path.removeprefix("/v1"), {"object": "model", "created": 0, "owned_by": "bytegate"}
        self._is_response = route == "/responses"
        if method == "POST" and route in ("/chat/completions", "/responses"):
            try:
                self._body = _read_body(body)
                self._reply = (Response if self._is_response else Completion)(model, self._body)
            except Exception as error:
                self._answer = self._failure(error)
        elif method == "GET" and route == "/models":
            self._answer = 200, {"object": "list", "data": [{"id": name_of(model), **card}]}
        elif method == "GET" and route.startswith("/models/"):  # It answers to any name.
            self._answer = 200, {"id": route.removeprefix("/models/"), **card}
        else:
            message = (
                f"bytegate does not serve {method} {path}, and stores nothing: "
                "use chat.completions.create, responses.create or models.list."
            )
            self._answer = 404, error_body(message, code="unknown_url")

    def polls(self) -> Polls[Head | bytes]:
        if self._reply is not None and self._body.get("stream"):
            yield from self._server_sent()
            return
        status, answer = self._answer
        try:
            for event in self._events():
                if isinstance(event, Wait):
                    yield event
                else:
                    answer = event.get("response", event)
        except Exception as error:
            status, answer = self._failure(error)
        yield Head(status)
        yield json.dumps(answer).encode()

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        if self._reply is not None:
            self._reply.cancel()

    def _server_sent(self) -> Polls[Head | bytes]:
        numbers = count()

        def sent(data: Json) -> bytes:
            if not self._is_response:
                return f"data: {json.dumps(data)}\n\n".encode()
            data = data | {"sequence_number": next(numbers)}
            return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n".encode()

        yield Head(200, "text/event-stream")
        try:
            for event in self._events():
                yield event if isinstance(event, Wait) else sent(event)
            if not self._is_response:
                yield b"data: [DONE]\n\n"
        except Exception as error:
            failure = self._failure(error)[1]  # The SDK raises for its "error", whatever else it has.
            yield sent(failure | failure["error"] | {"type": "error"} if self._is_response else failure)

    def _events(self) -> Polls[Json]:
        if self._reply is None:
            return
        is_old = self._body.get("functions") is not None
        with closing(self._reply.polls()) as polls:
            for event in polls:
                yield with_function_call(event) if is_old and not isinstance(event, Wait) else event

    def _failure(self, error: Exception) -> tuple[int, Json]:
        if not isinstance(error, UsageError | ConstraintError | VocabularyError):
            message = str(error) if isinstance(error, BytegateError) else repr(error)
            return 500, error_body(message, kind="server_error")
        if isinstance(error, ParameterError):
            if self._is_response and error.parameter not in self._body:
                error = error.renamed(NAMES)
            return 400, error_body(str(error), error.parameter, error.code)
        names = _WIRE_NAMES.get(error.parameter or "", [error.parameter or ""])
        name = next((name for name in names if self._body.get(name) is not None), None)
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return 400, error_body(str(error), name, code)


def error_body(
    message: str, parameter: str | None = None, code: str | None = None, kind: str = "invalid_request_error"
) -> Json:
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _read_body(body: bytes) -> Json:
    try:
        return dict(load_json(body.decode(), finite=False, unique=False).items())
    except (ValueError, AttributeError) as error:
        raise UsageError(f"The request's body must be a JSON object: {error}.") from None
