"""A pydantic-ai agent on a local model. Needs `pip install "pydantic-ai-slim[openai]"`."""

import os

from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput, ToolOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import bytegate
from convert_model import cached_gguf

model = bytegate.load(os.environ.get("MODEL") or cached_gguf())
local = OpenAIChatModel("local", provider=OpenAIProvider(openai_client=bytegate.async_openai_client(model)))


class Trip(BaseModel):
    traveler_name: str
    city: str


# The first asks for the output as a tool call, the second as a response_format. Neither needs a retry.
for output_type in [ToolOutput(Trip, name="save"), NativeOutput(Trip)]:
    result = Agent(local, output_type=output_type, retries=0).run_sync("Ana flies to Lima.")
    print(repr(result.output))
