"""The openai SDK on a local model, with no server: a parsed answer, and a tool loop of four turns."""

import os
from typing import Literal

import openai
from pydantic import BaseModel

import bytegate
from convert_model import cached_gguf

model = bytegate.load(os.environ.get("MODEL") or cached_gguf())
client = bytegate.openai_client(model)


class Person(BaseModel):
    name: str
    age: int


messages = [{"role": "user", "content": "Ana is 31."}]
completion = client.chat.completions.parse(model="local", messages=messages, response_format=Person)
print(repr(completion.choices[0].message.parsed))


class Weather(BaseModel):
    """Get the temperature in a city."""

    city: Literal["Oslo", "Lima"]


class Report(BaseModel):
    degrees: int


TEMPERATURES = {"Oslo": "4 degrees", "Lima": "22 degrees"}
request = {"model": "local", "tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}

messages = []
for question in ["How warm is it in Oslo?", "How warm is it in Lima?"]:
    print(f"\n> {question}")
    messages.append({"role": "user", "content": question})

    # A model this small must be told when to call and when to answer. A larger one can choose: "auto".
    completion = client.chat.completions.parse(messages=messages, tool_choice="required", **request)
    messages.append(completion.choices[0].message)
    for call in completion.choices[0].message.tool_calls:
        weather = call.function.parsed_arguments  # Its city is always one of the two.
        print(repr(weather))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": TEMPERATURES[weather.city]})

    completion = client.chat.completions.parse(
        messages=messages, tool_choice="none", response_format=Report, **request
    )
    messages.append({"role": "assistant", "content": completion.choices[0].message.content})
    print(repr(completion.choices[0].message.parsed))
