"""OpenAI's batch files. Each line is a request, which is read as the server would read it."""

import sys
from typing import Any, NamedTuple

from bytegate.serving.formats.responses.request import read_request as read_responses
from bytegate.serving.handler import check_messages
from bytegate.serving.names import by_our_names
from bytegate.serving.parameters import read_parameters
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import BytegateError, UsageError
from bytegate_grammars.schema import JsonConstraint


class Request(NamedTuple):
    prompt: Any
    settings: dict[str, Any]  # Its constraint and options, in a form that can be compared.
    output: Constraint[Any] | None
    options: dict[str, Any]


def is_request(record: Any) -> bool:
    return isinstance(record, dict) and "custom_id" in record and isinstance(record.get("body"), dict)


def read_request(record: dict[str, Any], where: str, first: Request | None) -> Request:
    """A job has one constraint and one set of options, so a request must have those of the `first`."""
    url, body = str(record.get("url", "/v1/chat/completions")), record["body"]
    try:
        if url.endswith("/responses"):
            messages, body = read_responses(body)
        elif url.endswith("/chat/completions"):
            messages, body = check_messages(body.get("messages")), body | {"messages": None}
        else:
            raise UsageError(f"its url is {url!r}: give requests for /v1/chat/completions or /v1/responses.")
        parameters = read_parameters(body, sys.maxsize)  # The model checks a bias's ids, once it is loaded.
        if parameters.n > 1:
            raise UsageError(f"n={parameters.n} asks for several results: repeat the line instead.")
    except BytegateError as error:
        raise UsageError(f"{where}: {error}") from None
    output = parameters.output
    form = output.schema if isinstance(output, JsonConstraint) else output and by_our_names(body)["output"]
    settings = parameters.options | {"format": form}
    for key in settings | first.settings if first else ():
        if first and settings.get(key) != first.settings.get(key):
            raise UsageError(
                f"{where} has another {key} than the first request: give each kind its own file."
            )
    return Request(messages, settings, output, parameters.options)
