"""The openai SDK on a local model, with no server: a parsed answer, and a tool loop."""

import os

import openai
from pydantic import BaseModel

import bytegate
from convert_model import cached_gguf

model = bytegate.load(os.environ.get("MODEL") or cached_gguf("HuggingFaceTB/SmolLM2-360M-Instruct"))
client = bytegate.openai_client(model)


class Person(BaseModel):
    name: str
    age: int


print(repr(client.responses.parse(model="local", input="Ana is 31.", text_format=Person).output_parsed))


class Order(BaseModel):
    """Gets the status of an order."""

    order_id: int


STATES = {42: "shipped"}
tools = [openai.pydantic_function_tool(Order, name="order_status")]
messages = [{"role": "user", "content": "What is the status of order 42?"}]
for _ in range(5):
    reply = client.chat.completions.parse(model="local", messages=messages, tools=tools).choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        state = STATES.get(call.function.parsed_arguments.order_id, "unknown")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": state})
print(reply.content)
