"""OpenAI's batch files. Each line is a request, which is read as the server would read it."""

import sys
from typing import Any, NamedTuple

from bytegate.serving.formats.responses.request import as_chat_body
from bytegate.serving.parameters import read_parameters
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import BytegateError, UsageError

# The prompt, and labels that have no bearing on the reply.
_MAY_DIFFER = {"messages", "model", "metadata", "user", "safety_identifier", "prompt_cache_key"}


class Request(NamedTuple):
    prompt: Any
    settings: dict[str, Any]  # The rest of its body,
    output: Constraint[Any] | None  # and that in the library's terms.
    options: dict[str, Any]


def is_request(record: Any) -> bool:
    return isinstance(record, dict) and "custom_id" in record and isinstance(record.get("body"), dict)


def read_request(record: dict[str, Any], where: str, first: Request | None) -> Request:
    """A job has one constraint and one set of options, so a request must have those of the `first`."""
    url, body = str(record.get("url", "/v1/chat/completions")), record["body"]
    try:
        if url.endswith("/responses"):
            body = as_chat_body(body)
        elif not url.endswith("/chat/completions"):
            raise UsageError(f"its url is {url!r}: give requests for /v1/chat/completions or /v1/responses.")
        parameters = read_parameters(
            body, sys.maxsize
        )  # The model checks the ids of a bias, once it is loaded.
        if parameters.n > 1:
            raise UsageError(f"n={parameters.n} asks for several results: repeat the line instead.")
    except BytegateError as error:
        raise UsageError(f"{where}: {error}") from None
    settings = {key: value for key, value in body.items() if key not in _MAY_DIFFER and value is not None}
    for key in settings | first.settings if first else ():
        if first and settings.get(key) != first.settings.get(key):
            raise UsageError(
                f"{where} has another {key} than the first request: give each kind its own file."
            )
    return Request(parameters.prompt, settings, parameters.output, parameters.options)
