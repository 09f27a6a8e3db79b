import pytest

import bytegate
from wire_support import (
    ASK,
    BOOLEAN,
    NAMED_ADD,
    NOW,
    create,
    endless,
    schema_format,
    speaker,
)

openai = pytest.importorskip("openai")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD_PATTERN = {"type": "string", "pattern": "("}
BAD_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"p": BAD_PATTERN}}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"top_logprobs": -1}, "top_logprobs", "from 0"),
        ({"audio": {"voice": "alloy"}}, "audio", "lacks"),
        ({"temprature": 1}, "temprature", "use temperature"),
        ({"temperature": -1}, "temperature", "from 0"),
        ({"temperature": "hot"}, "temperature", "a number"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "max_completion_tokens=0"),
        ({"max_completion_tokens": 5, "max_tokens": 6}, "max_tokens", "same thing"),
        ({"n": 10**9}, "n", "1 to 128"),
        ({"stop": [""]}, "stop", "not empty"),
        ({"logit_bias": {"999999": 1}}, "logit_bias", "token ids"),
        ({"reasoning_effort": "vast"}, "reasoning_effort", "minimal"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "json_schema", "shema": {}}}, "response_format.shema", "schema"),
        ({"response_format": schema_format("a")}, "response_format.json_schema.schema", "JSON Schema"),
        (
            {"response_format": schema_format(BOOLEAN["json_schema"])},
            "response_format.json_schema.schema",
            "wrapper",
        ),
        ({"response_format": schema_format(BAD_PATTERN)}, "response_format", "pattern"),
        ({"response_format": BOOLEAN, "grammar": 'root ::= "a"'}, "grammar", "drop one"),
        ({"response_format": BOOLEAN, "tools": [BAD_TOOL]}, "tools", "f#/properties/p"),
        ({"grammar": "root ::= missing"}, "grammar", "missing"),
        ({"tool_choice": "required"}, "tool_choice", "pass tools"),
        ({"tool_choice": NAMED_ADD, "tools": [NOW]}, "tool_choice", "now"),
        ({"on_limit": "close", "tools": [NOW]}, "on_limit", "shorten a tool call"),
        ({"messages": []}, "messages", "one or more"),
        ({"messages": [1, 2]}, "messages", "role"),
        ({"messages": IMAGE}, "messages", "only text"),
    ],
)
def test_a_bad_request_is_a_400_before_any_token(body, param, words, stream):
    model = speaker("ok")
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        create(model, stream=stream, extra_body=body)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert not model.runtime.passes


def test_a_long_prompt_has_the_code_that_frameworks_look_for():
    with pytest.raises(openai.BadRequestError) as caught:
        create(speaker("ok", n_ctx=16))
    assert caught.value.code == "context_length_exceeded"


def test_no_json_in_any_parameter_is_a_server_error():
    from bytegate.serving.names import KNOWN

    inner = [None, True, -1, 10**30, 0.5, "", "auto", [], [[]], [{}], {}, {"a": []}]
    shapes = [
        *inner,
        *(
            {"type": kind, kind: value}
            for kind in ("json_schema", "function", "allowed_tools")
            for value in inner
        ),
        *({"type": "allowed_tools", "allowed_tools": {"mode": value, "tools": value}} for value in inner),
        *([{"role": "assistant", "function_call": value}] for value in inner),
    ]
    client = bytegate.openai_client(speaker(""))._client
    for name in sorted(KNOWN):
        nested = name in ("messages", "tools", "tool_choice", "response_format", "function_call", "grammar")
        for value in shapes if nested else inner:
            body = {"messages": ASK, "max_tokens": 1, name: value}
            response = client.post("http://bytegate.invalid/v1/chat/completions", json=body)
            assert response.status_code in (200, 400), (name, value, response.text)


def test_other_endpoints_are_a_404_that_names_the_one_to_use():
    client = bytegate.openai_client(speaker("ok"))
    with pytest.raises(openai.NotFoundError, match=r"/chat/completions"):
        client.embeddings.create(model="local", input="Hi")
    [card] = client.models.list()
    assert (card.owned_by, card.max_model_len, card.context_length) == ("bytegate", 4096, 4096)
    assert client.models.retrieve("any/name").id == "any/name"


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), bytegate.GenerationError("out of memory")])
def test_a_failure_at_the_third_token_reaches_the_caller_and_is_not_retried(error):
    failures = []

    def step(ids):
        if bytes(ids[-2:]) == b"aa":
            failures.append(error)
            raise error

    client = bytegate.openai_client(endless(step)).with_options(max_retries=3)
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        client.chat.completions.create(model="local", messages=ASK)
    assert len(failures) == 1
    text = ""
    with pytest.raises(openai.APIError, match="out of memory"):
        for chunk in create(endless(step), stream=True):
            assert chunk.choices[0].finish_reason is None
            text += chunk.choices[0].delta.content or ""
    assert text == "aa"
