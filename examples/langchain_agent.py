"""A LangChain agent on `bytegate serve`. Needs the [serve] extra, langchain and langchain-openai."""

import os
import subprocess
import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from convert_model import cached_gguf


def order_status(order_id: int) -> str:
    """Gets the status of an order."""
    return "shipped"


path = os.environ.get("MODEL") or cached_gguf("HuggingFaceTB/SmolLM2-360M-Instruct")
command = [sys.executable, "-m", "bytegate", "serve", path, "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = server.stderr.readline().split()[-1]  # "Serving MODEL at URL"
        agent = create_agent(ChatOpenAI(model="local", base_url=url, api_key="unused"), [order_status])
        print(agent.invoke({"messages": ["What is the status of order 42?"]})["messages"][-1].content)
    finally:
        server.terminate()
