"""OpenAI's HTTP API without the HTTP: a method, a path and a body in, a status and bytes out."""

import json
from contextlib import closing
from typing import Any, NamedTuple

from bytegate.decoding.streams import Polls, Stream, Wait
from bytegate.model import Model
from bytegate.openai.completion import Completion, Json
from bytegate.openai.parameters import ParameterError
from bytegate.openai.variants import with_function_call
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
    "prompt": ["messages"],
    "output": ["grammar", "response_format"],
    "tools": ["tools", "functions"],
    "tool_choice": ["tool_choice", "function_call"],
    "max_tokens": ["max_tokens", "max_completion_tokens"],
    "thinking": ["thinking", "reasoning_effort"],
}


class Head(NamedTuple):
    status: int
    content_type: str = "application/json"

    @property
    def headers(self) -> dict[str, str]:
        # The same request would fail in the same way, whatever `max_retries` a framework sets.
        return {"content-type": self.content_type, "x-should-retry": "false"}


class Exchange(Stream[Head | bytes]):
    """One request. Making it does the checks and never raises. It streams a `Head`, and then the body."""

    def __init__(self, model: Model, method: str, path: str, body: bytes) -> None:
        self._body: Json = {}
        self._completion: Completion | None = None
        self._answer = 200, self._body
        match method, path.removeprefix("/v1"):
            case "POST", "/chat/completions":
                try:
                    self._body = _read_body(body)
                    self._completion = Completion(model, self._body)
                except Exception as error:
                    self._answer = self._failure(error)
            case "GET", "/models":
                card = {"id": model.vocab.table.name, "object": "model", "created": 0, "owned_by": "bytegate"}
                self._answer = 200, {"object": "list", "data": [card]}
            case _:
                message = f"bytegate does not serve {method} {path}: use client.chat.completions."
                self._answer = 404, _error(message, "invalid_request_error", None, "unknown_url")

    def polls(self) -> Polls[Head | bytes]:
        if self._completion is not None and self._body.get("stream"):
            yield Head(200, "text/event-stream")
            try:
                for event in self._replies(self._completion):
                    yield event if isinstance(event, Wait) else _server_sent(event)
                yield b"data: [DONE]\n\n"
            except Exception as error:
                yield _server_sent(self._failure(error)[1])
            return
        status, answer = self._answer
        try:
            for event in self._replies(self._completion) if self._completion else ():
                if isinstance(event, Wait):
                    yield event
                else:
                    answer = event
        except Exception as error:
            status, answer = self._failure(error)
        yield Head(status)
        yield json.dumps(answer).encode()

    def cancel(self) -> None:
        """Frees the model. Any thread may call it."""
        if self._completion is not None:
            self._completion.cancel()

    def _replies(self, completion: Completion) -> Polls[Json]:
        is_old = self._body.get("functions") is not None
        with closing(completion.polls()) as polls:
            for event in polls:
                yield with_function_call(event) if is_old and not isinstance(event, Wait) else event

    def _failure(self, error: Exception) -> tuple[int, Json]:
        if not isinstance(error, UsageError | ConstraintError | VocabularyError):
            message = str(error) if isinstance(error, BytegateError) else repr(error)
            return 500, _error(message, "server_error", None, None)
        if isinstance(error, ParameterError):
            return 400, _error(str(error), "invalid_request_error", error.parameter, error.code)
        names = _WIRE_NAMES.get(error.parameter or "", [error.parameter or ""])
        name = next((name for name in names if self._body.get(name) is not None), None)
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return 400, _error(str(error), "invalid_request_error", name, code)


def _read_body(body: bytes) -> Json:
    try:
        return dict(load_json(body.decode(), finite=False, unique=False).items())
    except (ValueError, AttributeError) as error:
        raise UsageError(f"The request's body must be a JSON object: {error}.") from None


def _error(message: str, kind: str, parameter: str | None, code: str | None) -> Json:
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _server_sent(data: Any) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()
