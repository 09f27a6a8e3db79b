import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import bytegate
from bytegate.requests.generation import StopStrings
from wire_support import (
    ADD,
    ASK,
    BOOLEAN,
    CALL_ADD,
    CALL_NOW,
    NAMED_ADD,
    NOW,
    both,
    create,
    endless,
    joined,
    prompt_of,
    said,
    schema_format,
    speaker,
)

openai = pytest.importorskip("openai")

ADDED = ("add", '{"a": 12}')


def test_parse_gives_the_real_models_answer_as_an_object(model):
    class Person(BaseModel):
        name: str
        age: int

    completion = bytegate.openai_client(model).chat.completions.parse(
        model="local", messages=[{"role": "user", "content": "Ana is 31."}], response_format=Person
    )
    assert completion.choices[0].message.parsed == Person(name="Ana", age=31)
    assert completion.model == "local"


def test_the_real_model_runs_a_tool_loop_and_reuses_its_cache(model):
    class Weather(BaseModel):
        city: Literal["Oslo", "Lima"]

    completions = bytegate.openai_client(model).chat.completions
    request = {"model": "local", "tools": [openai.pydantic_function_tool(Weather)]}
    messages = [{"role": "user", "content": "How warm is it in Oslo?"}]
    with completions.stream(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **request
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Oslo")
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "4 degrees"}]
    second = completions.create(messages=messages, tool_choice="none", response_format=BOOLEAN, **request)
    assert second.choices[0].message.content in ("true", "false")
    assert second.usage.prompt_tokens_details.cached_tokens > second.usage.prompt_tokens / 3


def test_json_object_is_any_object_and_leaves_the_prompt_alone():
    model = speaker('{"x": [1, {"y": null}]}')
    assert json.loads(both(model, response_format={"type": "json_object"})[0]) == {"x": [1, {"y": None}]}
    assert prompt_of(model).startswith("<|turn|>user\nIs the sky blue?<stop>")
    request = {"response_format": {"type": "json_object"}, "max_tokens": 1, "reasoning_effort": "none"}
    assert both(speaker("[1]"), **request) == ("{", "", [], "length")


def test_text_is_free():
    assert both(speaker("Sure 🌧"), response_format={"type": "text"}) == ("Sure 🌧", "", [], "stop")


def test_a_sentence_and_a_call_stream_as_text_then_name_then_arguments():
    model = speaker(f"Adding.\n{CALL_ADD}")
    assert both(model, tools=[ADD, NOW]) == ("Adding.", "", [ADDED], "tool_calls")
    deltas = [chunk.choices[0].delta for chunk in create(model, tools=[ADD, NOW], stream=True)]
    kinds = "".join(
        "t" if d.content else "-" if not d.tool_calls else "n" if d.tool_calls[0].function.name else "a"
        for d in deltas
    )
    assert (deltas[0].role, deltas[0].content) == ("assistant", "")
    assert kinds.replace("t", "").replace("a", "") == "-n-"
    assert kinds.rindex("t") < kinds.index("n") < kinds.index("a") < kinds.rindex("a")


@pytest.mark.parametrize(
    ("request_", "names"),
    [
        ({}, ["add", "now"]),
        ({"parallel_tool_calls": False}, ["add"]),
        ({"tool_choice": {"type": "function", "function": {"name": "now"}}}, ["now"]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [NOW]},
                },
                "parallel_tool_calls": False,
            },
            ["now"],
        ),
    ],
)
def test_the_choice_of_tools_is_enforced(request_, names):
    _, _, calls, reason = both(speaker(f"{CALL_ADD}\n{CALL_NOW}"), tools=[ADD, NOW], **request_)
    assert ([name for name, _ in calls], reason) == (names, "tool_calls")


def test_the_older_functions_form_goes_both_ways():
    choice = create(speaker(f"{CALL_ADD}\n{CALL_ADD}"), functions=[ADD["function"]]).choices[0]
    assert (choice.message.function_call.name, choice.message.function_call.arguments) == ADDED
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    chunks = create(
        speaker(CALL_ADD), functions=[ADD["function"]], function_call={"name": "add"}, stream=True
    )
    calls = [call for chunk in chunks if (call := chunk.choices[0].delta.function_call)]
    assert (calls[0].name, "".join(call.arguments for call in calls)) == ADDED

    model = speaker("24")
    create(model, [*ASK, choice.message, {"role": "function", "name": "add", "content": "It is 24."}])
    assert f"{CALL_ADD}<stop><|turn|>tool\nIt is 24." in prompt_of(model)


def test_a_call_that_is_cut_off_is_not_returned():
    response = create(speaker(CALL_ADD), tools=[ADD], max_completion_tokens=36)
    assert said(response.to_dict()) == ("", "", [], "length")
    assert response.usage.completion_tokens == 36


def test_a_value_that_is_cut_off_is_the_sdks_length_error_unless_it_may_be_closed():
    class Note(BaseModel):
        text: str

    request = {"model": "local", "messages": ASK, "response_format": Note, "max_tokens": 20}
    completions = bytegate.openai_client(endless()).chat.completions
    with pytest.raises(openai.LengthFinishReasonError):
        completions.parse(**request)
    assert completions.parse(**request, extra_body={"on_limit": "close"}).choices[0].message.parsed.text


def test_reasoning_comes_apart_and_its_effort_is_a_budget():
    assert both(speaker("<think>hm, so</think>true"), response_format=BOOLEAN) == (
        "true",
        "hm, so",
        [],
        "stop",
    )
    assert both(speaker("<think>hm</think>true"), response_format=BOOLEAN, reasoning_effort="none")[1] == ""
    long = " ".join(map(str, range(100)))
    reply = create(speaker(f"<think>{long}</think>true"), response_format=BOOLEAN, reasoning_effort="minimal")
    assert 120 <= len(said(reply.to_dict())[1]) <= 128


@pytest.mark.parametrize(
    ("stop", "text"),
    [("two", "one "), (["ee", ", "], "one two"), (["two!", "three!"], "one two, three"), ("o", "")],
)
def test_a_stop_string_ends_free_text(stop, text):
    assert both(speaker("one two, three"), stop=stop) == (text, "", [], "stop")


def test_a_stop_string_ends_the_work_too():
    model = endless()
    assert create(model, stop="aaa").usage.completion_tokens == len(model.runtime.passes) == 3


def test_a_stop_string_never_cuts_a_value_a_call_or_reasoning():
    assert both(speaker(""), response_format=schema_format({"const": "a, b"}), stop=",")[0] == '"a, b"'
    assert both(speaker(f"So\n{CALL_ADD}"), tools=[ADD], stop=["1", "o!"]) == (
        "So",
        "",
        [ADDED],
        "tool_calls",
    )
    assert both(speaker(f"So\n{CALL_ADD}"), tools=[ADD], tool_choice=NAMED_ADD, stop="S")[2] == [ADDED]
    assert both(speaker("<think>a, b</think>c, d"), stop=",") == ("c", "a, b", [], "stop")


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_where_text_stops_does_not_depend_on_how_it_is_split(pieces, strings):
    text, stops, passed = "".join(pieces), StopStrings(strings), ""
    for piece in pieces:
        passed += "" if stops.hit else stops.feed(piece)
    cuts = (
        text[:end].removesuffix(max(ends, key=len))
        for end in range(len(text) + 1)
        if (ends := [s for s in strings if text[:end].endswith(s)])
    )
    assert passed + stops.release() == next(cuts, text)


def test_usage_counts_tokens_and_ends_a_stream_when_asked():
    model = speaker("Hello")
    usage = create(model).usage
    prompt = len(model.chat_format.render(ASK))
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 5, prompt + 5)
    *rest, last = create(model, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], prompt + 5)
    assert last.usage.prompt_tokens_details.cached_tokens >= prompt - 1
    assert not any(chunk.usage for chunk in rest)


def test_content_may_be_parts_and_stays_text():
    model = speaker("ok")
    parts = [{"type": "text", "text": "a<stop>"}, {"type": "text", "text": "b"}]
    create(model, [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}])
    assert "system\nBe brief.<stop><|turn|>user\na<stop>\nb<stop>" in prompt_of(model)
    assert model.runtime.passes[0][0].tokens.count(256) == 2


def test_choices_differ_share_passes_and_repeat_with_a_seed():
    model, request = endless(), {"n": 3, "temperature": 1, "seed": -7, "max_tokens": 20}
    response = create(model, **request).to_dict()
    assert len({said(response, index)[0] for index in range(3)}) == 3
    assert response["usage"]["completion_tokens"] == 60
    assert len(model.runtime.passes) < 30
    chunks = [chunk.to_dict() for chunk in create(endless(n_slots=1), stream=True, **request)]
    assert [joined(chunks, index) for index in range(3)] == [said(response, index) for index in range(3)]


def test_sampling_parameters_reach_the_sampler():
    assert both(endless(), logit_bias={str(ord("q")): 5}, max_tokens=3)[0] == "qqq"
    assert both(endless(), presence_penalty=1, max_tokens=3)[0] == "abc"
    assert len({*both(endless(), temperature=1, seed=1, max_tokens=30, extra_body={"top_k": 2})[0]}) == 2


def test_a_system_message_examples_and_a_source_reach_the_model():
    here, there, quote = speaker('"fig"'), speaker('"fig"'), {"type": "string", "format": "quote"}
    options = {"system": "Find the fruit.", "examples": [["a plum", "plum"]], "source": "the fig"}
    response = create(here, response_format=schema_format(quote), extra_body=options)
    assert response.choices[0].message.content == there.generate(ASK, quote, **options).text == '"fig"'
    assert prompt_of(here) == prompt_of(there) and "plum" in prompt_of(here)


@pytest.mark.parametrize("stream", [False, True])
def test_a_timeout_is_honoured(stream):
    with pytest.raises(openai.APITimeoutError):
        list(create(endless(lambda ids: time.sleep(0.03)), timeout=0.02, max_tokens=50, stream=stream))


def test_closing_a_stream_frees_the_model():
    model = endless(n_slots=1)
    with create(model, stream=True) as stream:
        next(stream), next(stream)
    create(model, max_tokens=2)
    assert len(model.runtime.passes) <= 4


def test_threads_share_one_client():
    client, words = bytegate.openai_client(endless(n_slots=2)), [f"word {n}" for n in range(8)]

    def ask(word):
        response_format = schema_format({"type": "string", "pattern": f"^[ab]{{9}}{word}$"})
        response = client.chat.completions.create(
            model="local", messages=ASK, response_format=response_format
        )
        return json.loads(response.choices[0].message.content)[9:]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, words)) == words


def test_the_async_client_streams_calls_and_raises_alike():
    async def main():
        completions = bytegate.async_openai_client(speaker(f"Adding.\n{CALL_ADD}")).chat.completions
        request = {"model": "local", "messages": ASK, "tools": [ADD]}
        chunks = [chunk.to_dict() async for chunk in await completions.create(**request, stream=True)]
        assert joined(chunks) == said((await completions.create(**request)).to_dict())
        with pytest.raises(openai.BadRequestError):
            await completions.create(**request, n=0)
        return joined(chunks)

    assert asyncio.run(main()) == ("Adding.", "", [ADDED], "tool_calls")


def test_async_requests_share_passes():
    model = endless(lambda ids: time.sleep(0.002))

    async def main():
        create = bytegate.async_openai_client(model).chat.completions.create
        return await asyncio.gather(*(create(model="local", messages=ASK, max_tokens=60) for _ in range(4)))

    assert [response.usage.completion_tokens for response in asyncio.run(main())] == [60] * 4
    assert max(map(len, model.runtime.passes)) > 1


def test_waiting_requests_leave_the_applications_threads_alone():
    running, release = threading.Event(), threading.Event()
    model = endless(lambda ids: running.set() or (release.wait(30) and None))

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        create = bytegate.async_openai_client(model).chat.completions.create
        task = asyncio.create_task(create(model="local", messages=ASK, max_tokens=1))
        while not running.is_set():
            await asyncio.sleep(0.002)
        await asyncio.wait_for(asyncio.to_thread(release.set), 10)  # The only thread is free for it.
        return await task

    assert asyncio.run(main()).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_a_task_frees_the_model(stream):
    model = endless(lambda ids: time.sleep(0.002), n_slots=1)

    async def main():
        create = bytegate.async_openai_client(model).chat.completions.create

        async def read():
            async for _ in await create(model="local", messages=ASK, stream=stream):
                pass

        task = asyncio.create_task(read())
        while len(model.runtime.passes) < 3:
            await asyncio.sleep(0.002)
        task.cancel()
        await asyncio.wait([task])
        before = len(model.runtime.passes)
        await create(model="local", messages=ASK, max_tokens=2)
        return len(model.runtime.passes) - before

    assert asyncio.run(main()) <= 5


def test_no_socket_is_opened_whatever_the_environment_says(monkeypatch):
    def refuse(*args, **keywords):
        raise AssertionError("a socket was wanted")

    monkeypatch.setattr("socket.socket", refuse)
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://elsewhere.invalid")
    assert both(speaker("ok"))[0] == "ok"


def test_a_client_needs_a_model():
    with pytest.raises(bytegate.UsageError, match=r"bytegate\.load"):
        bytegate.openai_client("model.gguf")
