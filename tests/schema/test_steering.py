"""With a real model, what no plain grammar says still comes back valid."""

import re
from typing import Annotated

import pytest
from pydantic import Field

SAMPLING = pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "seed": 1}], ids=["greedy", "sampled"]
)


@SAMPLING
def test_a_set_of_five(model, options):
    words = Annotated[set[Annotated[str, Field(max_length=12)]], Field(min_length=5, max_length=5)]
    assert len(model('Write the word "red" five times.', words, max_tokens=100, **options)) == 5


@SAMPLING
@pytest.mark.parametrize("pattern", [r"^(?=.*[0-9])(?=.*[A-Z])[a-zA-Z0-9]{6,8}$", r"^([a-z]{3})-\1$"])
def test_a_pattern_that_looks_around_or_back(model, pattern, options):
    assert re.search(pattern, model("Make up a password.", {"type": "string", "pattern": pattern}, **options))


@SAMPLING
def test_an_ambiguous_one_of(model, options):
    schema = {"type": "integer", "minimum": 1, "maximum": 99, "oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}
    number = model("What is 2 times 3? Answer 6.", schema, **options)
    assert (number % 2 == 0) != (number % 3 == 0)
