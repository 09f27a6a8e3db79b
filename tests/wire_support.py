"""Requests and a scripted chat model for the tests of the wire formats."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection

import numpy as np

import bytegate
from scripted import saying, scripted_model

ASK = [{"role": "user", "content": "Is the sky blue?"}]
CHAT = {"messages": ASK}
BOOLEAN = {"type": "json_schema", "json_schema": {"name": "r", "strict": True, "schema": {"type": "boolean"}}}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {"type": "object", "properties": {"a": {"enum": [12, 13]}}, "required": ["a"]},
    },
}
NOW = {"type": "function", "function": {"name": "now"}}
NAMED_ADD = {"type": "function", "function": {"name": "add"}}
CALL_ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 12}}\n</tool_call>'
CALL_NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'

TEMPLATE = """\
{%- if tools %}<|turn|>system
{{ tools | tojson }}<stop>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<stop>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% endif %}"""


@cache
def chat_vocab():
    """Token i is the byte i, and the template's markers follow."""
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    pieces = [*(bytes([i]) for i in range(256)), b"<stop>", b"<|turn|>", *map(str.encode, markers)]
    return bytegate.Vocabulary.from_tokens(pieces, eos=256, control=["<|turn|>"], user_defined=markers)


def speaker(text, **options):
    """A chat model that wants to reply with `text`."""
    return saying(text, chat_vocab(), TEMPLATE, **options)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}


def joined(chunks, index=0):
    """The text, reasoning, calls as (name, arguments) and finish reason that chunks add up to."""
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    calls = {}
    for choice in choices:
        for call in choice["delta"].get("tool_calls") or ():
            name, arguments = calls.get(call["index"], ("", ""))
            function = call["function"]
            calls[call["index"]] = (name + (function.get("name") or ""), arguments + function["arguments"])
    *going, reason = [choice["finish_reason"] for choice in choices]
    assert not any(going)
    texts = ("".join(c["delta"].get(key) or "" for c in choices) for key in ("content", "reasoning_content"))
    return *texts, list(calls.values()), reason


def said(response, index=0):
    """The same, of a whole response."""
    choice = response["choices"][index]
    message = choice["message"]
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    return message["content"] or "", message.get("reasoning_content") or "", calls, choice["finish_reason"]


def strict_client(model):
    """It checks each response against OpenAI's types."""
    client = bytegate.openai_client(model)
    client._strict_response_validation = True
    return client


def create(model, messages=ASK, **request):
    return strict_client(model).chat.completions.create(model="local", messages=messages, **request)


def both(model, **request):
    """What the model says, which must be the same streamed and whole."""
    whole = said(create(model, **request).to_dict())
    assert joined([chunk.to_dict() for chunk in create(model, stream=True, **request)]) == whole
    return whole


def prompt_of(model):
    return model.vocab.decode(model.runtime.passes[0][0].tokens, special=True)


def endless(step=lambda ids: None, **options):
    """Writes letters at random and never stops. `step(ids)` runs before each token."""
    logits = np.full(len(chat_vocab()), -100.0)
    logits[ord("a") : ord("z") + 1] = 0
    return scripted_model(lambda ids: step(ids) or logits, chat_vocab(), TEMPLATE, **options)


def failing(error):
    """Writes "aa", and then raises `error`. `failures` has it for each time."""

    def step(ids):
        if bytes(ids[-2:]) == b"aa":
            model.failures.append(error)
            raise error

    model = endless(step)
    model.failures = []
    return model


def poster(model):
    """A function that posts a body to a path, in this process, and gives the HTTP response."""
    client = bytegate.openai_client(model)._client
    return lambda path, body: client.post(f"http://bytegate.invalid/v1/{path}", content=json.dumps(body))


def sent(url, body=CHAT, path="/v1/chat/completions", method="POST", **headers):
    """A connection whose request is on its way. Without a body, that is a GET."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=30)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else method, path, data, headers)
    return connection


def status(*arguments, **headers):
    with closing(sent(*arguments, **headers)) as connection:
        return connection.getresponse().status


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(model, **options):
    """The URL of a server for `model`, on loopback."""
    import uvicorn

    from bytegate.serving.listening import Uvicorn

    server = Uvicorn(uvicorn.Config(bytegate.asgi_app(model, **options), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as door:
        thread = threading.Thread(target=server.run, args=[[door]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{door.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)
