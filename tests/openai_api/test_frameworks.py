"""Tool loops that agent frameworks run on the clients, with a model that calls once and then answers."""

import asyncio
from typing import Literal

import pytest

import bytegate
from scripted import scripted_model
from wire_support import CALL_ADD, TEMPLATE, chat_vocab, speaker


def add(a: Literal[12, 13]) -> str:
    """Doubles a number."""
    return f"Sum: {a + a}"


@pytest.fixture
def caller():
    calling, answering = (speaker(text).runtime.score for text in (CALL_ADD, "It is 24."))

    def score(ids):
        return (answering if "Sum: 24" in chat_vocab().decode(ids) else calling)(ids)

    return scripted_model(score, chat_vocab(), TEMPLATE)


@pytest.mark.parametrize("stream", [False, True])
def test_a_pydantic_ai_agent_runs_its_tool_and_answers(caller, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=bytegate.async_openai_client(caller))
    agent = pydantic_ai.Agent(OpenAIChatModel("local", provider=provider), tools=[add], retries=0)

    async def run():
        if not stream:
            return (await agent.run("Double 12.")).output
        async with agent.run_stream("Double 12.") as result:
            return await result.get_output()

    assert asyncio.run(run()) == "It is 24."


@pytest.mark.parametrize("stream", [False, True])
def test_langchain_runs_a_tool_and_reuses_the_cache(caller, stream):
    langchain_openai = pytest.importorskip("langchain_openai")
    from langchain_core.tools import tool

    client, async_client = bytegate.openai_client(caller), bytegate.async_openai_client(caller)
    chat = langchain_openai.ChatOpenAI(
        model="local",
        api_key="unused",
        root_client=client,
        client=client.chat.completions,
        root_async_client=async_client,
        async_client=async_client.chat.completions,
        streaming=stream,
        stream_usage=True,
    ).bind_tools([add])
    messages = [("user", "Double 12.")]
    first = chat.invoke(messages)
    [call] = first.tool_calls
    second = chat.invoke([*messages, first, tool(add).invoke(call)])
    assert (second.content, second.tool_calls) == ("It is 24.", [])
    assert (
        second.usage_metadata["input_token_details"]["cache_read"] >= first.usage_metadata["total_tokens"] - 1
    )
