"""This file turns errors into what clients get. One body suits both OpenAI's SDKs and Anthropic's."""

import reprlib
from collections.abc import Callable
from typing import Any

from bytegate_grammars.errors import (
    BytegateError,
    ConstraintError,
    Option,
    PromptTooLong,
    UsageError,
    VocabularyError,
    Wording,
)

Json = dict[str, Any]

SEND_ALL = "bytegate stores nothing, so leave it out and send the whole conversation"
NO_THREADS = "thread_unsupported_request"  # At this code, Anthropic's SDK sends all messages instead.


class ParameterError(UsageError):
    """A parameter of a request cannot be used. `code` is OpenAI's name for the fault."""

    def __init__(self, message: Wording, parameter: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message, parameter=parameter)
        self.code = code


def invalid(parameter: str, value: object, fix: str, code: str = "invalid_value") -> ParameterError:
    return ParameterError([Option(parameter, value), f" cannot be used: {fix}."], code=code)


def as_list(parameter: str, value: Any) -> list[Any]:
    """`value`, which must be a list. None is an empty one."""
    if not isinstance(value, list | None):
        raise invalid(parameter, value, "pass a list", "invalid_type")
    return value or []


class HttpError(Exception):
    """Why a request gets no answer. Only `message` may quote the request, so only that is never logged."""

    def __init__(self, status: int, code: str | None, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.parameter = status, code, parameter

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}
        details = {"details": {"error_code": self.code}} if self.code == NO_THREADS else {}
        return {"type": "error", "error": error | details}

    @property
    def reason(self) -> str:
        """A few words for the log."""
        return f"{self.code} in {reprlib.repr(self.parameter)}" if self.parameter else str(self.code)


def as_http_error(error: Exception, wire_name: Callable[[str], str]) -> HttpError:
    """Any error, with its status. `wire_name` gives the client's name for one of `Model`'s arguments."""
    if isinstance(error, HttpError):
        return error
    if not isinstance(error, BytegateError):
        return HttpError(500, type(error).__name__, repr(error))
    if isinstance(error, ParameterError):
        return HttpError(400, error.code, str(error), error.parameter)
    message = error.spelled(lambda option: str(option._replace(name=wire_name(option.name))))
    if not isinstance(error, UsageError | ConstraintError | VocabularyError):
        return HttpError(500, "generation_failed", message)
    code = "invalid_value"
    if isinstance(error, PromptTooLong):  # Frameworks look for the code, or for these first words.
        code, message = "context_length_exceeded", f"prompt is too long. {message}"
    return HttpError(400, code, message, error.parameter and wire_name(error.parameter))
