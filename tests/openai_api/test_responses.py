"""The Responses API, through an SDK that checks every event against OpenAI's types."""

import re

import pytest
from pydantic import BaseModel

from bytegate.serving.parameters import _warn_once
from scripted import scripted_model
from wire_support import (
    ADD,
    CALL_ADD,
    CALL_NOW,
    NOW,
    TEMPLATE,
    chat_vocab,
    create,
    failing,
    prompt_of,
    speaker,
    strict_client,
)

openai = pytest.importorskip("openai")

TOOLS = [{"type": "function", **tool["function"]} for tool in (ADD, NOW)]
ADDED, ASKED = ("function_call", "add", '{"a": 12}'), ("function_call", "now", "{}")
SUMS = 'start: NUMBER (" + " NUMBER)* ";\\n\\"end\\""\nNUMBER: /[0-9]{1,3}/'


def custom(syntax=None, definition=None):
    form = {"type": "grammar", "syntax": syntax, "definition": definition} if syntax else {"type": "text"}
    return {"type": "custom", "name": "calculator", "description": "Adds numbers.", "format": form}


def respond(model, **request):
    return strict_client(model).responses.create(model="local", **{"input": "Hi"} | request)


def summary(item):
    if item.type.endswith("call"):
        return item.type, item.name, item.arguments if item.type == "function_call" else item.input
    return item.type, item.content[0].text


def both(model, **request):
    """The items and the status, which must be the same whole, streamed, and as the deltas add up."""
    whole, events = respond(model, **request), list(respond(model, stream=True, **request))
    items, last = [*map(summary, whole.output)], events[-1]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, last.type) == ("response.created", f"response.{whole.status}")
    assert [
        event.item for event in events if event.type == "response.output_item.done"
    ] == last.response.output
    assert [*map(summary, last.response.output)] == items
    for index, item in enumerate(last.response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert "".join(getattr(event, "delta", "") for event in own) == items[index][-1]
    return items, whole.status


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("Hello é.", [("message", "Hello é.")]),
        ("", [("message", "")]),
        ("<think>Hm.</think>Yes.", [("reasoning", "Hm."), ("message", "Yes.")]),
        (f"Adding.\n{CALL_ADD}\n{CALL_NOW}", [("message", "Adding."), ADDED, ASKED]),
    ],
)
def test_reasoning_text_and_calls_are_items(text, items):
    assert both(speaker(text), tools=TOOLS) == (items, "completed")


def test_the_usage_counts_reasoning_and_the_cache():
    model = speaker("<think>Hm.</think>Yes.")
    first, second = (respond(model).usage for _ in range(2))
    assert (first.output_tokens, first.output_tokens_details.reasoning_tokens) == (9, 3)
    assert second.input_tokens_details.cached_tokens > first.input_tokens_details.cached_tokens == 0


def test_what_the_limit_cuts_off_is_incomplete_and_no_call():
    assert both(speaker("Hello."), max_output_tokens=3) == ([("message", "Hel")], "incomplete")
    assert respond(speaker("Hello."), max_output_tokens=3).incomplete_details.reason == "max_output_tokens"
    cut = both(speaker(f"{CALL_NOW}\n{CALL_ADD}"), tools=TOOLS, max_output_tokens=74)
    assert cut == ([ASKED], "incomplete")


@pytest.mark.parametrize(
    ("choice", "items"),
    [
        ({"type": "function", "name": "now"}, [ASKED]),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]},
            [ASKED],
        ),
        ("required", [ADDED]),
    ],
)
def test_a_choice_of_tool_is_enforced(choice, items):
    assert both(speaker(CALL_ADD), tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)[0] == items


def test_output_items_go_back_in_as_the_same_conversation():
    text = f"<think>Hm.</think>Adding.\n{CALL_ADD}\n{CALL_NOW}"
    first, here, in_chat = respond(speaker(text), tools=TOOLS), speaker("ok"), speaker("ok")
    calls, question = first.output[2:], {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": c.name} for c in calls[::-1]]
    respond(here, instructions="Be brief.", input=[question, *first.output, *results])

    said = create(speaker(text), tools=[ADD, NOW]).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": c.function.name} for c in said.tool_calls]
    create(in_chat, [{"role": "system", "content": "Be brief."}, question, said, *results])
    assert prompt_of(here) == prompt_of(in_chat)
    assert text in prompt_of(here)


def test_the_sdks_helpers_parse_a_type(model):
    class Person(BaseModel):
        name: str
        age: int

    responses = strict_client(model).responses
    request = {"model": "local", "input": "Ana is 31.", "text_format": Person}
    assert responses.parse(**request).output_parsed == Person(name="Ana", age=31)
    with responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == Person(name="Ana", age=31)


def calling(draft, again):
    call = f'<tool_call>\n{{"name": "calculator", "arguments": {{"input": "{draft}"}}}}\n</tool_call>'
    first, second = (speaker(text).runtime.score for text in (f"{call}\n{CALL_NOW}", again))
    return scripted_model(
        lambda ids: (second if b"corrected input" in chat_vocab().decode_bytes(ids) else first)(ids),
        chat_vocab(),
        TEMPLATE,
    )


@pytest.mark.parametrize(
    ("tool", "draft", "again", "expected"),
    [
        (custom(), r"a \"b\"\n", "", 'a "b"\n'),
        (custom("lark", SUMS), r"1 + 2;\n\"end\"", "9", '1 + 2;\n"end"'),
        (custom("lark", SUMS), "one plus two", '1 + 2;\n"end"', '1 + 2;\n"end"'),
        (custom("regex", r"\p{L}+/\d"), "é/12", "é/1", "é/1"),
    ],
)
def test_a_custom_tools_input_follows_its_grammar(tool, draft, again, expected):
    items = [("custom_tool_call", "calculator", expected), ASKED]
    assert both(calling(draft, again), tools=[tool, TOOLS[1]]) == (items, "completed")


def test_an_input_that_cannot_be_finished_is_no_call():
    tools = [custom("regex", "[a-z]{300}"), TOOLS[1]]
    assert both(calling("1", "abc"), tools=tools, max_output_tokens=120) == ([ASKED], "incomplete")


def test_a_real_model_calls_a_custom_tool_and_takes_its_output(model):
    request = {"tools": [custom("regex", r"\d{1,3} \+ \d{1,3}")], "max_output_tokens": 100}
    question = {"role": "user", "content": "Add 17 and 25."}
    choice = {"type": "custom", "name": "calculator"}
    [call] = respond(model, input=[question], tool_choice=choice, **request).output
    assert re.fullmatch(r"\d+ \+ \d+", call.input)
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "42"}
    assert respond(model, input=[question, call, output], tool_choice="none", **request).output_text


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "stores nothing"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input[0]", "a whole message"),
        ({"input": []}, "input", "one or more"),
        ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "input", "call 'x'"),
        ({"messages": [{}]}, "messages", "another endpoint"),
        ({"n": 2}, "n", "use 1"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens=0"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort", "minimal"),
        ({"text": {"format": {"type": "json_schema", "schema": 1}}}, "text.format.schema", "JSON Schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"pattern": "("}}}}, "text.format", "pattern"),
        ({"truncation": "middle"}, "truncation", "auto or disabled"),
        ({"tools": [{"type": "functoin", "name": "f"}]}, "tools", "functoin"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "web_search",
        ),
        ({"tools": [custom("lark", "start: missing")]}, "tools", "missing"),
        ({"tools": [custom("regex", "(")]}, "tools", r"\("),
        ({"tools": [custom("peg", "a")]}, "tools", "lark or regex"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_before_any_token(body, param, words):
    model = speaker("ok")
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        respond(model, stream=True, extra_body=body)
    assert caught.value.param == param
    assert not model.runtime.passes


def test_a_stored_response_cannot_be_fetched():
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        strict_client(speaker("ok")).responses.retrieve("resp_1")


def test_a_failure_in_a_stream_raises():
    events = []
    with pytest.raises(openai.APIError, match="out of memory"):
        for event in respond(failing(RuntimeError("out of memory")), stream=True):
            events.append(event)
    assert (events[-1].type, events[-1].response.status) == ("response.failed", "failed")
    assert events[-1].sequence_number == len(events) - 1
    assert "out of memory" in events[-1].response.error.message


def test_a_request_as_codex_sends_it_runs_without_the_hosted_tools(caplog):
    _warn_once.cache_clear()
    space = {"type": "namespace", "name": "mcp__clock", "description": "Time.", "tools": [TOOLS[1]]}
    request = {
        "tools": [TOOLS[0], space, {"type": "web_search", "external_web_access": False}],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": True,
        "prompt_cache_key": "a",
        "extra_body": {"client_metadata": {"x-codex-installation-id": "b"}},
    }
    said = CALL_NOW.replace("now", "mcp__clock.now")
    [call] = respond(model := speaker(said), **request).output
    assert (call.namespace, call.name) == ("mcp__clock", "now")
    assert "web_search" not in prompt_of(model)

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"}
    request["input"] = [{"role": "user", "content": "Hi"}, call, output]
    assert respond(model := speaker("Noon."), **request).output_text == "Noon."
    assert said in prompt_of(model)
    assert [caplog.text.count(name) for name in ("web_search", "client_metadata")] == [1, 1]
