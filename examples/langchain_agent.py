"""LangChain on a local model: structured output and a tool call. Needs `pip install langchain-openai`."""

import os

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

import bytegate
from convert_model import cached_gguf

model = bytegate.load(os.environ.get("MODEL") or cached_gguf())
client, async_client = bytegate.openai_client(model), bytegate.async_openai_client(model)

# Give it all four: for any that is missing, LangChain makes a client of its own, which talks to OpenAI.
chat = ChatOpenAI(
    model="local",
    api_key="unused",
    root_client=client,
    client=client.chat.completions,
    root_async_client=async_client,
    async_client=async_client.chat.completions,
)


class Person(BaseModel):
    name: str
    age: int


print(repr(chat.with_structured_output(Person).invoke("Ana is 31.")))


@tool
def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


reply = chat.bind_tools([multiply], tool_choice="multiply").invoke("What is 12 times 7?")
for call in reply.tool_calls:
    print(call["name"], call["args"], "=", multiply.invoke(call).content)
