"""The manual's recipe for llama.cpp's own server, on a real one."""

import re
import shutil
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

import bytegate
from llama_server import listening
from support import ROOT


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=120)


def test_the_recipe_gives_values_and_never_ends_the_server(gguf_path):
    program = shutil.which("llama-server") or shutil.which(ROOT / ".venv-llama-server/bin/llama-server")
    if not program:
        pytest.skip("llama-server is not installed")
    recipe = {}
    exec(
        re.search(r"(?s)```python\n(def ask\(client.*?)```", (ROOT / "docs/constraints.md").read_text())[1],
        recipe,
    )
    command = [program, "--model", gguf_path, "--threads", 1, "--ctx-size", 512, "--offline"]
    with listening(command) as (url, _), openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:

        def ask(text, kind):
            return recipe["ask"](client, text, bytegate.json_schema(kind))

        assert ask("Ana is 31.", Person) == Person(name="Ana", age=31)
        with pytest.raises(bytegate.GenerationError, match="does not satisfy"):  # It ignores `multipleOf`.
            ask("Write 12.", {"type": "integer", "minimum": 10, "maximum": 999, "multipleOf": 997})
        assert ask("Pick one.", Literal["left", "right"]) in ("left", "right")
