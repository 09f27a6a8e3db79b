"""Requests that cannot be served get an error that says why, and never a 500 for their own fault."""

import pytest

import bytegate
from bytegate.serving.parameters import KNOWN
from wire_support import ASK, BOOLEAN, NAMED_ADD, NOW, create, failing, poster, schema_format, speaker

openai = pytest.importorskip("openai")

BAD_PATTERN = {"type": "string", "pattern": "("}
BAD_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"p": BAD_PATTERN}}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"top_logprobs": -1}, "top_logprobs", "from 0"),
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
    ],
)
def test_a_bad_request_is_a_400_before_any_token(body, param, words, stream):
    model = speaker("ok")
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        create(model, stream=stream, extra_body=body)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert not model.runtime.passes


VALUES = [None, True, -1, 10**30, 0.5, "", "auto", [], [[]], [{}], {}, {"a": []}]


def objects(kinds, keys):
    """An object of each type with each value under all `keys`, alone and in a list."""
    found = [
        {"type": kind} | dict.fromkeys(keys.split(), value) for kind in kinds.split() for value in VALUES
    ]
    return [*VALUES, *found, *([each] for each in found)]


def chat_faults():
    yield from ({name: value} for name in sorted(KNOWN) for value in VALUES)
    shapes = objects("json_schema function allowed_tools", "json_schema function allowed_tools")
    shapes += [{"type": "allowed_tools", "allowed_tools": {"mode": each, "tools": each}} for each in VALUES]
    shapes += [[{"role": "assistant", "function_call": value}] for value in VALUES]
    for name in ("messages", "tools", "tool_choice", "response_format", "function_call", "grammar"):
        yield from ({name: value} for value in shapes)


def responses_faults():
    kinds = "function custom allowed_tools function_call custom_tool_call reasoning namespace"
    shapes = objects(kinds, "name tools format effort content call_id input description namespace")
    bare = [{key: value} for key in ("format", "effort", "role") for value in VALUES]
    for name in ("input", "instructions", "tools", "tool_choice", "text", "reasoning", "include"):
        yield from ({name: value} for value in [*shapes, *bare, *([each] for each in bare)])


def messages_faults():
    kinds = "text thinking tool_use tool_result tool any enabled json_schema image"
    for value in objects(
        kinds, "name id input tool_use_id content is_error thinking input_schema format source"
    ):
        yield from ({name: value} for name in ("system", "tools", "tool_choice", "thinking"))
        yield from ({"messages": [{"role": role, "content": value}]} for role in ("user", "assistant", []))


@pytest.mark.parametrize(
    ("path", "prompt", "faults"),
    [
        ("chat/completions", "messages", chat_faults),
        ("responses", "input", responses_faults),
        ("messages", "messages", messages_faults),
    ],
)
def test_no_json_in_any_parameter_is_a_server_error(path, prompt, faults):
    post, statuses = poster(speaker("")), set()
    for fault in faults():
        response = post(path, {prompt: ASK, "max_tokens": 1} | fault)
        assert response.status_code in (200, 400), (fault, response.text)
        statuses.add(response.status_code)
    assert statuses == {200, 400}


def test_other_endpoints_are_a_404_that_names_the_one_to_use():
    client = bytegate.openai_client(speaker("ok"))
    with pytest.raises(openai.NotFoundError, match=r"/chat/completions"):
        client.embeddings.create(model="local", input="Hi")
    [card] = client.models.list()
    assert (card.owned_by, card.max_model_len, card.context_length) == ("bytegate", 4096, 4096)
    assert client.models.retrieve("any/name").id == "any/name"


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), bytegate.GenerationError("out of memory")])
def test_a_failure_at_the_third_token_reaches_the_caller_and_is_not_retried(error):
    model = failing(error)
    client = bytegate.openai_client(model).with_options(max_retries=3)
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        client.chat.completions.create(model="local", messages=ASK)
    assert len(model.failures) == 1
    text = ""
    with pytest.raises(openai.APIError, match="out of memory"):
        for chunk in create(model, stream=True):
            assert chunk.choices[0].finish_reason is None
            text += chunk.choices[0].delta.content or ""
    assert text == "aa"
