"""The wire formats. To add one, subclass `Handler` in a new file here, and give it a line in `ENDPOINTS`."""

from collections.abc import Callable

from bytegate.serving.errors import Json
from bytegate.serving.formats import chat, completions, messages, model_info
from bytegate.serving.formats.responses.events import ResponsesHandler
from bytegate.serving.handler import Handler
from bytegate.serving.parameters import Service

# By method and path, without "/v1". Each takes a request's body, and gives a handler or else the whole reply.
ENDPOINTS: dict[str, Callable[[Service, Json], Handler | Json]] = {
    "POST /chat/completions": chat.ChatHandler,
    "POST /completions": completions.CompletionsHandler,
    "POST /responses": ResponsesHandler,
    "POST /messages": messages.MessagesHandler,
    "POST /messages/count_tokens": messages.count_tokens,
    "GET /models": model_info.models,
    "GET /models/NAME": model_info.model_card,
    "GET /tokenizer_info": model_info.tokenizer_info,
    "POST /tokenize": model_info.tokenize,
    "POST /detokenize": model_info.detokenize,
}
