"""Agent frameworks on a real model, which is told neither to call nor to answer."""

import asyncio

import pytest
from pydantic import BaseModel

import bytegate
from wire_support import serving

REQUEST, FACT = "What is the status of order 42?", "shipped"


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture
def order_status():
    calls = []

    def order_status(order_id: int) -> str:
        """Gets the status of an order."""
        calls.append(order_id)
        return FACT

    yield order_status
    assert calls == [42]


@pytest.mark.parametrize(
    ("api", "stream"), [("responses", False), ("responses", True), ("chat_completions", False)]
)
def test_the_openai_agents_sdk_on_its_defaults(agent_model, order_status, api, stream):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(bytegate.async_openai_client(agent_model), use_for_tracing=False)
    agents.set_default_openai_api(api)
    agent = agents.Agent(name="Helper", tools=[agents.function_tool(order_status)])

    async def run():
        if not stream:
            return (await agents.Runner.run(agent, REQUEST)).final_output
        result = agents.Runner.run_streamed(agent, REQUEST)
        assert [event async for event in result.stream_events()]
        return result.final_output

    assert FACT in asyncio.run(run())


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(agent_model, order_status, api):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=bytegate.async_openai_client(agent_model))
    agent = pydantic_ai.Agent(
        getattr(models, api)("local", provider=provider), tools=[order_status], retries=0
    )

    async def run():
        async with agent.run_stream(REQUEST) as result:
            return await result.get_output()

    assert FACT in asyncio.run(run())


def test_langchain_through_the_base_url_alone(agent_model, order_status):
    pytest.importorskip("uvicorn")
    create_agent = pytest.importorskip("langchain.agents").create_agent
    from langchain_openai import ChatOpenAI

    with serving(agent_model) as url:
        chat = ChatOpenAI(model="local", base_url=f"{url}/v1", api_key="unused")
        _, first, _, last = create_agent(chat, [order_status]).invoke({"messages": [REQUEST]})["messages"]
        assert chat.with_structured_output(Person).invoke("Ana is 31.") == Person(name="Ana", age=31)
    assert FACT in last.content
    assert last.usage_metadata["input_token_details"]["cache_read"] > first.usage_metadata["input_tokens"]


def test_instructor(agent_model):
    client = pytest.importorskip("instructor").from_openai(bytegate.openai_client(agent_model))
    messages = [{"role": "user", "content": "Ana is 31."}]
    person = client.create(model="local", messages=messages, response_model=Person, max_retries=0)
    assert (person.name, person.age) == ("Ana", 31)
