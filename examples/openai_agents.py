"""The OpenAI Agents SDK on a local model, with no server. Needs `pip install openai-agents`."""

import os

import agents

import bytegate
from convert_model import cached_gguf

model = bytegate.load(os.environ.get("MODEL") or cached_gguf("HuggingFaceTB/SmolLM2-360M-Instruct"))
agents.set_tracing_disabled(True)  # Its traces would go to OpenAI.
agents.set_default_openai_client(bytegate.async_openai_client(model), use_for_tracing=False)


@agents.function_tool
def order_status(order_id: int) -> str:
    """Gets the status of an order."""
    return "shipped"


agent = agents.Agent(name="Shop", tools=[order_status])
print(agents.Runner.run_sync(agent, "What is the status of order 42?").final_output)
