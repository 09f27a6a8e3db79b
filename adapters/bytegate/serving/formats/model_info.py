"""These endpoints tell clients about the model: its card, and its tokenizer as vLLM offers it."""

from typing import Any

from bytegate.serving.errors import Json, invalid
from bytegate.serving.handler import Service
from bytegate_grammars import limits


def model_card(service: Service, body: Json) -> Json:
    """The model's card, with the keys of both OpenAI and Anthropic. The model answers to any name."""
    name = body.get("model") or service.name
    openai = {"object": "model", "created": 0, "owned_by": "bytegate"}
    anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    # As vLLM, OpenRouter and Anthropic call it.
    context = dict.fromkeys(["max_model_len", "context_length", "max_input_tokens"], service.model.n_ctx)
    return {"id": name, "display_name": name, **openai, **anthropic, **context}


def models(service: Service, body: Json) -> Json:
    return {"object": "list", "data": [model_card(service, body)], "has_more": False}


def tokenizer_info(service: Service, body: Json) -> Json:
    vocab = service.model.vocab
    ids = {"eos_token": vocab.eos_id, "bos_token": vocab.bos_id, "pad_token": vocab.pad_id}
    info = {name: None if id is None else vocab.decode([id], special=True) for name, id in ids.items()}
    return info | {"chat_template": service.model.chat_format.template}


def tokenize(service: Service, body: Json) -> Json:
    vocab = service.model.vocab
    tokens = vocab.tokenize(_input(body, "prompt", str))
    bos = [vocab.bos_id] if vocab.adds_bos and vocab.bos_id is not None else []
    if body.get("add_special_tokens", True) and tokens[:1] != bos:
        tokens = bos + tokens
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.model.n_ctx}


def detokenize(service: Service, body: Json) -> Json:
    return {"prompt": service.model.vocab.decode(_input(body, "tokens", list), special=True)}


def _input(body: Json, name: str, kind: type[str] | type[list[Any]]) -> Any:
    value, most = body.get(name), limits.TOKENIZER_INPUT
    if not isinstance(value, kind) or len(value) > most:
        raise invalid(name, value, f"pass a {kind.__name__} whose length is at most {most:,}")
    return value


ENDPOINTS = {
    "GET /models": models,
    "GET /models/NAME": model_card,
    "GET /tokenizer_info": tokenizer_info,
    "POST /tokenize": tokenize,
    "POST /detokenize": detokenize,
}
