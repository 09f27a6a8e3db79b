"""Keep llama-cpp-python's own loop, and constrain it with a logits processor."""

import os

from llama_cpp import Llama
from pydantic import BaseModel

import bytegate
from convert_model import cached_gguf


class Person(BaseModel):
    name: str
    age: int


llm = Llama(os.environ.get("MODEL") or str(cached_gguf()), verbose=False)
messages = [{"role": "user", "content": "Give the name and age as JSON: Maria is 31."}]

# Leaving the block raises anything that went wrong inside, which llama-cpp-python would swallow.
with bytegate.logits_processor(llm, Person) as processor:
    reply = llm.create_chat_completion(messages, logits_processor=processor, temperature=0)

print(repr(processor.parse(reply["choices"][0]["message"]["content"])))
