"""Agent frameworks on a real model, which is told neither to call nor to answer."""

import asyncio

import pytest
from pydantic import BaseModel

import bytegate
from agent_tasks import TASKS, chain, edit, parallel, typed
from wire_support import serving


class Person(BaseModel):
    name: str
    age: int


def pydantic_ai_model(model, api):
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    return getattr(models, api)(
        "local", provider=OpenAIProvider(openai_client=bytegate.async_openai_client(model))
    )


@pytest.mark.parametrize(
    ("make", "api", "stream"),
    [
        (parallel, "responses", True),
        (edit, "chat_completions", True),
        (typed, "chat_completions", False),
    ],
)
def test_the_openai_agents_sdk_on_its_defaults(granite, make, api, stream):
    agents, task = pytest.importorskip("agents"), make()
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(bytegate.async_openai_client(granite), use_for_tracing=False)
    agents.set_default_openai_api(api)
    agent = agents.Agent(
        name="Helper", tools=[*map(agents.function_tool, task.tools)], output_type=task.output
    )

    async def run():
        if not stream:
            return (await agents.Runner.run(agent, task.request)).final_output
        result = agents.Runner.run_streamed(agent, task.request)
        assert [event async for event in result.stream_events()]
        return result.final_output

    task.check(asyncio.run(run()))


@pytest.mark.parametrize(
    ("make", "api"),
    [
        (chain, "OpenAIChatModel"),
        (parallel, "OpenAIChatModel"),
        (edit, "OpenAIResponsesModel"),
        (typed, "OpenAIResponsesModel"),
    ],
)
def test_pydantic_ai(granite, make, api):
    pydantic_ai, task = pytest.importorskip("pydantic_ai"), make()
    agent = pydantic_ai.Agent(
        pydantic_ai_model(granite, api), tools=task.tools, output_type=task.output or str, retries=0
    )

    async def run():
        settings = {"parallel_tool_calls": task.in_parallel}
        async with agent.run_stream(task.request, model_settings=settings) as result:
            return await result.get_output()

    task.check(asyncio.run(run()))


@pytest.mark.parametrize("make", TASKS)
def test_langchain_through_the_base_url_alone(granite, make):
    pytest.importorskip("uvicorn")
    create_agent, task = pytest.importorskip("langchain.agents").create_agent, make()
    from langchain_openai import ChatOpenAI

    with serving(granite) as url:
        settings = {} if task.in_parallel else {"parallel_tool_calls": False}
        chat = ChatOpenAI(model="local", base_url=f"{url}/v1", api_key="unused", model_kwargs=settings)
        state = create_agent(chat, task.tools, response_format=task.output).invoke(
            {"messages": [task.request]}
        )
    task.check(state["structured_response"] if task.output else state["messages"][-1].content)
    first, second, *_ = (message.usage_metadata for message in state["messages"] if message.type == "ai")
    assert second["input_token_details"]["cache_read"] >= first["input_tokens"]


def test_instructor(granite):
    client = pytest.importorskip("instructor").from_openai(bytegate.openai_client(granite))
    messages = [{"role": "user", "content": "Ana is 31."}]
    person = client.create(model="local", messages=messages, response_model=Person, max_retries=0)
    assert (person.name, person.age) == ("Ana", 31)
