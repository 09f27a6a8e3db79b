"""Histories as clients send them: trimmed, interrupted, out of order, and with ids that say nothing."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bytegate import PromptTooLong, UsageError
from chat_formats import JSON_CALL, SOURCES, chat_format, template, tool
from support import chat_templates
from templates import TOOLS, format_for

# The rules of Gemma's and Mistral's templates together.
RULES = """
{%- set seen = namespace(turns=0, waiting=[]) %}
{%- for m in messages if not (m.role == 'system' and m == messages[0]) %}
{%- if m.role == 'tool' %}
{{- raise_exception('a result needs its call') if [m.tool_call_id] != seen.waiting[:1] }}
{%- set seen.waiting = seen.waiting[1:] %}
{%- else %}
{{- raise_exception('a call needs its result') if seen.waiting }}
{{- raise_exception('a reply cannot be empty') if m.role == 'assistant' and not (m.content or m.tool_calls) }}
{{- raise_exception('roles must alternate') if m.role != ['user', 'assistant'][seen.turns % 2] }}
{%- set seen.turns = seen.turns + (not m.tool_calls) %}
{%- set seen.waiting = m.tool_calls | default([]) | map(attribute='id') | list %}
{%- endif %}{% endfor %}"""
STRICT = {name: format_for(RULES + SOURCES[name]) for name in ("json", "bare", "no tools")}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def said(text, **calls):
    """Each keyword is a call's argument, with its id."""
    functions = (
        (call_id, {"name": "forecast", "arguments": {"city": city}}) for city, call_id in calls.items()
    )
    made = [{"id": call_id, "type": "function", "function": function} for call_id, function in functions]
    return {"role": "assistant", "content": text, "tool_calls": made}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


# The words from W1 on must reach the prompt, and in that order.
HISTORIES = {
    "two users": [user("W1"), user("W2")],
    "two assistants": [user("W1"), said("W2"), said("W3"), user("W4")],
    "a greeting": [system("W1"), said("W2"), user("W3")],
    "an empty reply": [user("W1"), said(""), user("W2")],
    "only a system message": [system("W1")],
    "a user after a result": [user("W1"), said(None, W2="a"), result("a", "W3"), user("W4")],
    "a user before a result": [user("W1"), said(None, W2="a"), user("W4"), result("a", "W3")],
    "no result": [user("W1"), said(None, W2="a"), user("W3")],
    "empty ids": [user("W1"), said(None, W2=""), result("", "W3"), said(None, W4=""), result("", "W5")],
    "results last": [
        user("W1"),
        said(None, W2="a"),
        said(None, W4="b"),
        result("b", "W5"),
        result("a", "W3"),
    ],
    "cut before a result": [result("a", "W1"), said("W2"), user("W3")],
    "cut before a call": [said(None, W1="a"), result("a", "W2")],
}


def shown(chat, messages, **options):
    return chat.vocab.decode(chat.turn(messages, **options).prompt, special=True)


def words(text):
    return re.findall(r"W\d+", str(text))


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("name", STRICT)
def test_a_strict_template_gets_a_form_that_it_takes(name, history):
    found = dict.fromkeys(words(shown(STRICT[name], HISTORIES[history], tools=TOOLS)))
    assert [*found] == sorted(words(HISTORIES[history]))


@pytest.mark.parametrize("name", chat_templates())
def test_no_published_template_refuses_or_drops_a_message(corpus, name):
    chat = format_for((corpus / "templates" / f"{name}.jinja").read_text())
    for label, messages in HISTORIES.items():
        assert set(words(shown(chat, messages, tools=TOOLS))) == set(words(messages)), label


@given(
    kinds=st.lists(st.sampled_from("suacr"), min_size=1, max_size=9).filter(
        lambda kinds: set(kinds) != {"r"}
    ),
    name=st.sampled_from([*STRICT]),
)
def test_roles_may_come_in_any_order(kinds, name):
    messages, waiting = [], []
    for number, kind in enumerate(kinds):
        word = f"W{number}"
        if kind == "c":
            waiting.append(word)
            messages.append(said(None, **{word: word}))
        elif kind == "r":
            messages.append(result(waiting.pop() if waiting else "lost", word))
        else:
            messages.append({"s": system, "u": user, "a": said}[kind](word))
    assert set(words(shown(STRICT[name], messages, tools=TOOLS))) == set(words(messages))


def test_a_template_without_rules_gets_the_history_as_it_is():
    text = shown(chat_format("json"), [said("A"), user("B"), user("C")])
    assert re.findall(r"\|>(\w+)\n(\w*)", text) == [
        *(("assistant", "A"), ("user", "B"), ("user", "C"), ("assistant", ""))
    ]


def test_text_between_a_call_and_its_result_leaves_the_result_last():
    text = shown(chat_format("json"), [user("W1"), said(None, W3="a"), said("W2"), result("a", "W4")])
    assert words(text) == ["W1", "W2", "W3", "W4"] and text.count("assistant") == 2


def test_the_fallback_tells_two_calls_of_one_tool_apart():
    messages = [user("Hi"), said(None, Oslo="a", Rome="b"), result("b", "Sun"), result("a", "Snow")]
    text = shown(chat_format("no tools"), messages, tools=TOOLS)
    assert re.findall(r'forecast\(\{"city": "(\w+)"\}\), and it returned: (\w+)', text) == [
        *(("Oslo", "Snow"), ("Rome", "Sun"))
    ]


def test_a_result_for_another_call_than_those_that_wait_is_refused():
    with pytest.raises(UsageError, match=r"messages\[2\] answers the call 'b'.*\['a'\]"):
        shown(chat_format("json"), [user("Hi"), said(None, Oslo="a"), result("b", "Sun")])


def test_a_template_that_takes_no_form_has_its_own_complaint_raised():
    chat = format_for(
        "{{ raise_exception('Only French.') if 'Hi' in messages[-1].content }}" + template(JSON_CALL)
    )
    with pytest.raises(UsageError, match="Only French"):
        chat.turn("Hi", tools=[tool("f")])


@pytest.mark.parametrize("key", ["image", "audio"])
def test_media_beside_the_content_is_never_dropped(key):
    with pytest.raises(UsageError, match=rf"messages\[0\] has '{key}'"):
        shown(chat_format("json"), [user("Who is this?") | {key: ["aGk="]}])
    assert shown(chat_format("json"), [user("Hi") | {key: None}]) == shown(chat_format("json"), "Hi")


def test_a_prefix_is_continued_and_is_then_one_message_with_the_reply():
    chat, begun = chat_format("json"), [user("Hi"), said("It is ") | {"prefix": True}]
    assert shown(chat, begun).endswith("assistant\nIt is ")
    assert shown(chat, [*begun, said("so."), user("Oh")]) == shown(
        chat, [user("Hi"), said("It is so."), user("Oh")]
    )
    assert shown(chat, [user("Hi"), said("It is ") | {"prefix": False}]).endswith("assistant\n")


def test_a_history_of_too_many_short_turns_is_too_long():
    with pytest.raises(PromptTooLong):
        chat_format("json").turn([user("a")] * 3000, n_ctx=4096)
