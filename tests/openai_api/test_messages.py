"""Anthropic's Messages API, through its own SDK, which checks each reply against its types."""

from contextlib import contextmanager

import pytest
from pydantic import BaseModel

from wire_support import ADD, ASK, CALL_ADD, CALL_NOW, NOW, create, failing, prompt_of, serving, speaker

anthropic = pytest.importorskip("anthropic")
pytest.importorskip("uvicorn")

TOOLS = [
    {"name": "add", "input_schema": ADD["function"]["parameters"], "cache_control": {"type": "ephemeral"}},
    {"name": "now", "input_schema": {"type": "object", "properties": {}}},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}
ADDED, ASKED = ("tool_use", "add", {"a": 12}), ("tool_use", "now", {})
REQUEST = {"model": "local", "max_tokens": 500, "messages": ASK}


@contextmanager
def client_of(model, key="secret"):
    with (
        serving(model, api_key="secret") as url,
        anthropic.Anthropic(base_url=url, api_key=key, _strict_response_validation=True) as client,
    ):
        yield client


def summary(message):
    blocks = [
        (each.type, each.name, each.input)
        if each.type == "tool_use"
        else (each.type, getattr(each, each.type))
        for each in message.content
    ]
    return blocks, message.stop_sequence or message.stop_reason


def both(model, **request):
    """The blocks and why they ended, which must be the same whole and streamed."""
    with client_of(model) as client:
        whole = client.messages.create(**REQUEST | request)
        with client.messages.stream(**REQUEST | request) as stream:
            streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return summary(whole)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello é.", ([("text", "Hello é.")], "end_turn")),
        ("", ([("text", "")], "end_turn")),
        ("<think>Hm.</think>Yes.", ([("thinking", "Hm."), ("text", "Yes.")], "end_turn")),
        (f"Adding.\n{CALL_ADD}\n{CALL_NOW}", ([("text", "Adding."), ADDED, ASKED], "tool_use")),
        (f"{CALL_ADD}\n{CALL_ADD}", ([ADDED, ADDED], "tool_use")),
    ],
)
def test_thinking_text_and_calls_are_blocks(text, expected):
    assert both(speaker(text), tools=TOOLS, thinking=THINKING) == expected


def test_the_events_come_in_anthropics_order():
    with client_of(speaker("<think>a</think>b")) as client:
        events = list(client.messages.create(**REQUEST, thinking={"type": "adaptive"}, stream=True))
    assert [event.delta.type if event.type == "content_block_delta" else event.type for event in events] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[0].message.usage.input_tokens > 0


def test_there_is_no_thinking_unless_it_is_asked_for():
    for request in ({}, {"thinking": {"type": "disabled"}}, {"output_config": {"effort": "high"}}):
        assert {kind for kind, _ in both(speaker("<think>Hm.</think>Yes."), **request)[0]} == {"text"}


def test_a_stop_sequence_is_named_and_the_limit_is_too():
    assert both(speaker("one two, three"), stop_sequences=["ee", ", "]) == ([("text", "one two")], ", ")
    assert both(speaker("Hello."), max_tokens=3) == ([("text", "Hel")], "max_tokens")


def test_a_call_that_is_cut_off_is_left_out_and_its_block_never_ends():
    request = REQUEST | {"tools": TOOLS, "max_tokens": 74}
    with client_of(speaker(f"{CALL_NOW}\n{CALL_ADD}")) as client:
        assert summary(client.messages.create(**request)) == ([ASKED], "max_tokens")
        kinds = [event.type for event in client.messages.create(**request, stream=True)]
    assert (kinds.count("content_block_start"), kinds.count("content_block_stop")) == (2, 1)


@pytest.mark.parametrize(
    ("choice", "blocks"),
    [
        ({"type": "auto"}, [ADDED, ASKED]),
        ({"type": "any", "disable_parallel_tool_use": True}, [ADDED]),
        ({"type": "tool", "name": "now"}, [ASKED]),
    ],
)
def test_the_choice_of_tools_is_enforced(choice, blocks):
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    assert both(speaker(f"{CALL_ADD}\n{CALL_NOW}"), tools=tools, tool_choice=choice)[0] == blocks


def test_blocks_go_back_in_as_the_same_conversation():
    text, here, in_chat = f"<think>Hm.</think>Adding.\n{CALL_ADD}\n{CALL_NOW}", speaker("ok"), speaker("ok")
    with client_of(speaker(text)) as client:
        first = client.messages.create(**REQUEST, tools=TOOLS, thinking=THINKING)
    added, asked = ({"type": "tool_result", "tool_use_id": block.id} for block in first.content[2:])
    results = [
        added | {"content": [{"type": "text", "text": "24"}]},
        asked | {"content": "No clock.", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    messages = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    with client_of(here) as client:
        system = [{"type": "text", "text": "Be brief."}]
        client.messages.create(**REQUEST | {"messages": messages}, system=system, thinking=THINKING)

    said = create(speaker(text), tools=[ADD, NOW]).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": content}
        for call, content in zip(said.tool_calls, ["24", "Error: No clock."], strict=True)
    ]
    system, last = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go on."}
    create(in_chat, [system, *ASK, said, *results, last])
    assert prompt_of(here) == prompt_of(in_chat)
    assert text in prompt_of(here)


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_learns_to_send_the_whole_conversation(stream):
    @anthropic.beta_tool
    def now() -> str:
        """The time."""
        return "Noon"

    model = speaker(CALL_NOW)
    with client_of(model) as client:
        client.beta.messages.tool_runner(**REQUEST, tools=[now], stream=stream, max_iterations=2).until_done()
    read = max((model.vocab.decode(ids) for ids in model.runtime.slots), key=len)
    assert "Is the sky blue?" in read and "Noon" in read


def test_a_last_message_of_the_assistant_is_continued():
    messages = [*ASK, {"role": "assistant", "content": "Yes,"}]
    assert both(speaker("Yes, it is."), messages=messages)[0] == [("text", " it is.")]


def test_a_real_model_gives_a_typed_answer(model):
    class Person(BaseModel):
        name: str
        age: int

    request = REQUEST | {"messages": [{"role": "user", "content": "Ana is 31."}], "output_format": Person}
    with client_of(model) as client:
        assert client.messages.parse(**request).parsed_output == Person(name="Ana", age=31)
        with client.messages.stream(**request) as stream:
            assert stream.get_final_message().parsed_output == Person(name="Ana", age=31)


def test_count_tokens_is_what_a_request_then_reads():
    model, request = speaker("ok"), {"model": "local", "messages": ASK, "system": "Be brief.", "tools": TOOLS}
    with client_of(model) as client:
        count = client.messages.count_tokens(**request).input_tokens
        assert not model.runtime.passes
        first, second = (client.messages.create(**request, max_tokens=9).usage for _ in range(2))
    assert count == first.input_tokens == second.input_tokens + second.cache_read_input_tokens
    assert second.cache_read_input_tokens > count / 2
    with client_of(speaker("ok", n_ctx=count - 1)) as client:
        assert client.messages.count_tokens(**request).input_tokens == count
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            client.messages.create(**request, max_tokens=9)


def test_the_key_the_models_and_errors_reach_the_sdk():
    with client_of(speaker("ok"), "wrong") as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(**REQUEST)
    with client_of(failing(RuntimeError("out of memory"))) as client:
        assert [card.max_input_tokens for card in client.models.list()] == [4096]
        for stream in (False, True):
            with pytest.raises(anthropic.APIStatusError, match="out of memory"):
                list(client.messages.create(**REQUEST, stream=stream))
