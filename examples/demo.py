"""Extracts a typed record from a paragraph. `MODEL=path.gguf` uses your own model."""

import os
import time
from typing import Literal

from pydantic import BaseModel

import bytegate
from convert_model import cached_gguf

PARAGRAPH = (
    "Marie Curie was born in Warsaw in 1867 and moved to Paris to study. "
    "She worked there as a physicist, and won the Nobel Prize twice."
)


class Person(BaseModel):
    name: str
    birth_city: str
    birth_year: int
    profession: Literal["painter", "physicist", "poet", "politician"]


with bytegate.load(os.environ.get("MODEL") or cached_gguf()) as model:
    start = time.perf_counter()
    result = model.generate(PARAGRAPH, Person)
    seconds = time.perf_counter() - start

print(PARAGRAPH, end="\n\n")
print(repr(result.value), end="\n\n")
print(f"{seconds:.2f} s for {len(result.tokens)} tokens, {result.usage.forced_tokens} of them forced")
