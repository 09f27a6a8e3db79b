"""Other servers' names are honoured, what we lack and typos are refused, and the rest is ignored."""

import json
import re

import pytest

import bytegate
from bytegate.serving.parameters import KNOWN, _warn_once, meant
from wire_support import (
    ADD,
    ASK,
    BOOLEAN,
    CALL_ADD,
    both,
    create,
    endless,
    poster,
    prompt_of,
    schema_format,
    speaker,
)

openai = pytest.importorskip("openai")

SEVEN = {"const": 7}
THINKER = "<think>Let me see.</think>Yes."


@pytest.mark.parametrize(
    "body",
    [
        *({name: SEVEN} for name in ("json_schema", "guided_json", "format")),
        {"guided_json": json.dumps(SEVEN)},
        {"response_format": schema_format(SEVEN)},
        *({"response_format": {"type": kind, "schema": SEVEN}} for kind in ("json_schema", "json_object")),
        {"response_format": {"type": "text"}, "json_schema": SEVEN, "grammar": ""},
        *({name: 'root ::= "7"'} for name in ("grammar", "guided_grammar", "ebnf")),
        {"guided_grammar": 'start: "7"'},
        {"grammar": 'start: "7"  // Not root ::= "8"'},
        {"grammar": '# Seven.\n root ::= "7"'},
        {"grammar": '%llguidance {}\nstart: "7"'},
        *({name: "[7]"} for name in ("regex", "guided_regex")),
        {"guided_choice": ["7"], "guided_decoding_backend": "outlines"},
        {"structured_outputs": {"json": SEVEN, "regex": None, "disable_fallback": False}},
        {"structured_outputs": {"regex": "7"}},
        {"structured_outputs": {"choice": ["7"]}},
        {"structured_outputs": {"grammar": 'root ::= "7"'}},
        *({bag: {"guided_choice": ["7"]}} for bag in ("extra_body", "sampling_params", "nvext")),
        {"options": {"regex": None}, "extra_body": {"regex": "7"}},
    ],
)
def test_a_constraint_is_enforced_under_any_name(body):
    assert both(speaker("Sure!"), extra_body=body | {"thinking": False})[0] == "7"


@pytest.mark.parametrize("body", [{"format": "json"}, {"structured_outputs": {"json_object": True}}])
def test_so_is_any_object(body):
    assert both(speaker("[1]"), max_tokens=1, extra_body=body | {"thinking": False})[0] == "{"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        *(({name: 2}, "aa") for name in ("n_predict", "max_new_tokens", "max_output_tokens")),
        ({"options": {"num_predict": 2, "num_ctx": 2048}}, "aa"),
        ({"n_predict": 2, "max_tokens": 2}, "aa"),
        ({"max_tokens": -1, "top_k": -1, "seed": -1, "stop_sequences": ["d"], "presence_penalty": 1}, "abc"),
        ({"max_tokens": 2, "logit_bias": [[ord("a"), False], [ord("c"), -1]]}, "bb"),
        ({"max_tokens": 2, "logit_bias": {ord("q"): 1, ord("r"): 0.9}, "repetition_penalty": 2}, "qr"),
    ],
)
def test_options_are_honoured_under_any_name(body, text):
    assert both(endless(), extra_body=body)[0] == text


@pytest.mark.parametrize(
    ("body", "reasoning"),
    [
        *(({name: False}, "") for name in ("enable_thinking", "think", "thinking")),
        *(({name: True}, "Let me see.") for name in ("enable_thinking", "think", "include_reasoning")),
        ({"reasoning": {"effort": "none"}}, ""),
        ({"reasoning": {"enabled": False}}, ""),
        ({"thinking": {"type": "disabled"}}, ""),
        ({"reasoning": {"effort": "low"}, "enable_thinking": False}, ""),
        ({"think": "high"}, "Let me see."),
        ({"reasoning_budget": 0}, ""),
        ({"thinking_budget_tokens": -1}, "Let me see."),
        ({"reasoning": {"max_tokens": 3}, "enable_thinking": True}, "Let"),
        ({"thinking": {"type": "enabled", "budget_tokens": 3}}, "Let"),
    ],
)
def test_reasoning_is_switched_under_any_name(body, reasoning):
    assert both(speaker(THINKER), extra_body=body, max_tokens=30)[1] == reasoning


@pytest.mark.parametrize("body", [{}, {"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_is_counted_whether_or_not_it_is_shown(body):
    assert both(speaker(THINKER), extra_body=body)[:2] == ("Yes.", "" if body else "Let me see.")
    assert create(speaker(THINKER), extra_body=body).usage.completion_tokens_details.reasoning_tokens == 11


def test_other_parameters_are_ignored_and_logged_once(caplog):
    _warn_once.cache_clear()
    unknown = {"cache_prompt": True, "keep_alive": "5m", "n_keep": 8, "timings_per_token": True}
    idle = {"mirostat": 0, "typ_p": 1.0, "stop_token_ids": [], "store": True, "service_tier": "flex"}
    idle |= {
        "user": "u",
        "metadata": {"a": "b"},
        "logprobs": False,
        "n": 1,
        "modalities": ["text"],
        "tools": [],
    }
    body = (
        unknown | idle | {"seed": None, "stop": None} | {"stream_options": {"continuous_usage_stats": True}}
    )
    assert both(speaker("ok"), extra_body=body)[0] == "ok"
    assert len(caplog.records) == 5
    assert all(name in caplog.text for name in unknown)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        *(({name: 2}, "lacks") for name in ("mirostat", "min_tokens", "best_of", "dry_multiplier", "lora")),
        ({"ignore_eos": True}, "lacks"),
        ({"audio": {"voice": "alloy"}}, "lacks"),
        ({"temprature": 1}, "use temperature"),
        ({"add_generation_prompt": False}, "lacks"),
        ({"structural_tag": {}}, "lacks"),
        ({"previous_response_id": "resp_1"}, "lacks"),
        ({"input": "Hi"}, "another endpoint"),
        ({"guided_choice": "ab"}, "a list"),
        ({"guided_json": "{"}, "no JSON"),
        ({"guided_regex": "("}, r"\("),
        ({"json_schema": BOOLEAN["json_schema"]}, "wrapper"),
        ({"json_schema": BOOLEAN["json_schema"] | {"type": "object"}}, "wrapper"),
        ({"guided_choice": ["a"], "json_schema": SEVEN}, "drop one"),
        ({"n_predict": 0}, "n_predict=0"),
        ({"repetition_penalty": -1}, "repetition_penalty=-1"),
        ({"guided_jsno": SEVEN}, "use guided_json"),
        ({"structured_output": {"json": SEVEN}}, "use structured_outputs"),
        ({"responseFormat": BOOLEAN}, "use response_format"),
        ({"extra_bdoy": {"regex": "7"}}, "use extra_body"),
        ({"stop_regex": "a+"}, "lacks"),
        ({"max_token": 5}, "use max_tokens"),
        ({"steram": True}, "use stream"),
        ({"stpo": "a"}, "use stop"),
        ({"topP": 1}, "use top_p"),
        ({"tool": []}, "use tools"),
    ],
)
def test_what_we_lack_and_typos_are_refused_by_their_own_name(body, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        create(speaker("ok"), extra_body=body)
    assert caught.value.param == next(iter(body))


def test_a_typo_in_a_nested_constraint_is_refused():
    with pytest.raises(openai.BadRequestError, match=r"use structured_outputs\.choice"):
        create(speaker("ok"), extra_body={"structured_outputs": {"choices": ["a"]}})


@pytest.mark.parametrize(
    "body",
    [
        *({name: SEVEN} for name in ("schema", "response_schema")),
        *({"structured_outputs": {name: SEVEN}} for name in ("json_schema", "schema")),
        *({name: {"type": "json_schema", "schema": SEVEN}} for name in ("text", "output_config")),
        {"structured_outputs": {"ebnf": 'root ::= "7"'}},
        {"text": {"response_format": BOOLEAN}},
        {"guided_decoding": {"json": SEVEN}},
    ],
)
def test_a_constraint_in_the_wrong_place_is_refused(body):
    with pytest.raises(openai.BadRequestError, match="pass the constraint as"):
        create(speaker("ok"), extra_body=body)


@pytest.mark.parametrize(("path", "body"), [("responses", {"input": "Hi"}), ("messages", {"messages": ASK})])
def test_tools_in_extra_body_reach_the_model(path, body):
    reply = poster(speaker(CALL_ADD))(path, body | {"extra_body": {"tools": [ADD]}})
    assert '"name": "add"' in reply.text


def test_no_parameter_of_the_sdks_is_taken_for_a_typo():
    anthropic = pytest.importorskip("anthropic")
    from openai.types import chat, completion_create_params, responses

    forms = [
        completion_create_params.CompletionCreateParamsBase,
        chat.completion_create_params.CompletionCreateParamsBase,
        responses.response_create_params.ResponseCreateParamsBase,
        anthropic.types.message_create_params.MessageCreateParamsBase,
    ]
    unknown = {name for form in forms for name in form.__annotations__} - KNOWN - {"image"}
    assert unknown and not {name for name in unknown if meant(name, KNOWN)}


def test_explain_adds_the_prompt_and_what_happened_to_each_field():
    schema = {"properties": {"a": {"enum": [1, 2]}, "b": {"enum": [1, 2]}}, "required": ["a", "b"]}
    options = {"thinking": False, "repair": False}
    request = {"response_format": schema_format(schema), "extra_body": options | {"explain": True}}
    result = speaker('{"a": 1, "b": 9}').generate(ASK, schema, **options)
    whole = create(speaker('{"a": 1, "b": 9}'), **request).choices[0].explanation
    assert whole["prompt_text"] == result.prompt_text and "Is the sky blue?" in result.prompt_text
    assert {key: field["overruled"] for key, field in whole["fields"].items()} == {"/a": False, "/b": True}
    assert whole["prompt"] == list(result.prompt) and not whole["repaired"]
    *_, last = create(speaker('{"a": 1, "b": 9}'), stream=True, **request)
    assert last.choices[0].explanation == whole
    assert "explanation" not in create(speaker("ok")).to_dict()["choices"][0]

    for path, body in {"responses": {"input": "Hi"}, "messages": {"messages": ASK}}.items():
        reply = poster(speaker("ok"))(path, body | {"explain": True}).json()
        assert reply["explanation"]["prompt_text"].startswith("<|turn|>user")


@pytest.mark.parametrize(("repair", "number"), [(True, 1000000), (False, 1)])
def test_a_repair_is_shown_and_can_be_turned_off(repair, number):
    options = {"thinking": False, "explain": True, "repair": repair}
    reply = create(
        speaker("1,000,000"), response_format=schema_format({"type": "integer"}), extra_body=options
    )
    [choice] = reply.choices
    assert int(choice.message.content) == number
    assert choice.explanation["repaired"] == choice.explanation["fields"][""]["repaired"] == repair


def test_a_last_message_that_is_a_prefix_is_continued():
    model, begun = speaker("Yes, it is."), {"role": "assistant", "content": "Yes,", "prefix": True}
    assert both(model, messages=[*ASK, begun])[0] == " it is."
    assert bytegate.openai_client(model).responses.create(input=[*ASK, begun]).output_text == " it is."


def test_truncation_takes_a_conversation_far_longer_than_the_context():
    messages = [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(6001)]
    assert create(speaker("ok"), messages, extra_body={"truncation": "auto"}).usage.prompt_tokens > 3000


def turns(count):
    """Each of these messages is about 100 tokens."""
    return [{"role": ("user", "assistant")[n % 2], "content": f"<{n}>".ljust(90, ".")} for n in range(count)]


def kept(messages, n_ctx, **request):
    model = speaker("ok", n_ctx=n_ctx, n_batch=4096)
    create(model, messages, extra_body={"truncation": "auto"}, **request)
    return re.findall(r"<(\w{1,2})>", prompt_of(model))


def test_truncation_drops_only_the_oldest_turns_and_leaves_room_for_the_reply():
    messages = [{"role": "system", "content": "<s>"}, *turns(7)]
    assert kept(messages, 4096) == ["s", *"0123456"]
    assert kept(messages, 560, max_tokens=10) == ["s", *"23456"]
    assert kept(messages, 560) == ["s", *"456"]
    assert kept(messages, 130) == ["s", "6"]
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        kept(messages, 100)
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as caught:
        create(speaker("ok", n_ctx=560), messages)
    assert caught.value.code == "context_length_exceeded"
    responses = bytegate.openai_client(speaker("ok", n_ctx=560)).responses
    assert responses.create(input=messages, truncation="auto").output_text == "ok"


def test_truncation_in_a_tool_loop_keeps_the_request_and_each_call_with_its_result():
    messages = [{"role": "user", "content": "<u>"}]
    for number in range(9):
        called = create(speaker(CALL_ADD), messages, tools=[ADD]).choices[0].message
        messages += [
            called,
            {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": f"<{number}>"},
        ]
    assert kept(messages, 200, max_tokens=10) == ["u", "7", "8"]


def test_the_frequency_penalty_counts_the_whole_output():
    """Within a window of 64 tokens, "a" would never lose its lead of 80 times the penalty."""
    request = {"logit_bias": {ord("a"): 10.805, ord("b"): 10}, "max_tokens": 90}
    text = both(endless(), frequency_penalty=0.01, extra_body={"allow_repeats": True}, **request)[0]
    assert text.index("b") == 81
