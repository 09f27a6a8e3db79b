"""The main job, through real llama.cpp."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from enum import Enum
from itertools import pairwise
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter, field_validator

import bytegate
from bytegate import GenerationError, Truncated, UsageError

TEXT = "Ana Lopez is 31 and lives in Lisbon."
Short = Annotated[str, Field(max_length=24)]


class Person(BaseModel):
    name: Short
    age: int
    city: Short


class Mood(Enum):
    HAPPY = "happy"
    SAD = "sad"


@dataclass
class Visit:
    day: date
    mood: Mood
    paid: bool | None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[Short] = Field(max_length=2)


ORDER = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "total": {"enum": [1.5, 20]},
    },
    "required": ["code", "total"],
}


def test_one_line_gives_the_right_person(model):
    assert model(TEXT, Person) == Person(name="Ana Lopez", age=31, city="Lisbon")


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "top_p": 0.95, "seed": 3}], ids=["greedy", "sampled"]
)
@pytest.mark.parametrize("output", [Person, Visit, Cat | Dog, tuple[int, bool, Short], ORDER], ids=range(5))
def test_the_model_fills_schemas_validly(model, output, options):
    result = model.generate(TEXT, output, max_tokens=120, **options)
    schema = output if output is ORDER else TypeAdapter(output).json_schema()
    jsonschema.validate(json.loads(result.text), schema)
    assert result.value == (
        json.loads(result.text) if output is ORDER else TypeAdapter(output).validate_json(result.text)
    )
    assert model.vocab.decode(result.tokens) == result.text and result.finish_reason == "stop"


def test_a_seed_reproduces_whether_or_not_the_prompt_is_cached(model):
    prompt = "Invent a person. " + "Be creative and make them unusual. " * 10

    def sample(seed):
        return model.generate(prompt, bytegate.regex("[a-zA-Z ]{60}"), temperature=1.2, seed=seed)

    first, again, other = sample(1), sample(1), sample(2)
    assert first.text == again.text != other.text
    assert first.usage.cached_tokens < 60 < again.usage.cached_tokens


def test_regex_and_choice(model):
    assert model("What is the capital of France?", bytegate.choice(["Rome", "Paris", "Oslo"])) == "Paris"
    assert model("1996, 1997, 1998, ", bytegate.regex(r"\d{4}"), raw=True) == "1999"


def test_running_out_of_tokens_raises_with_what_there_is(model):
    with pytest.raises(Truncated, match=r"after 12 tokens.*raise max_tokens") as caught:
        model(TEXT, Person, max_tokens=12)
    assert caught.value.text.startswith('{"name": "Ana Lopez"') and caught.value.partial == {
        "name": "Ana Lopez"
    }


def test_close_gives_a_valid_value_within_the_budget(model):
    whole = model.generate(TEXT, Person)
    result = model.generate(TEXT, Person, max_tokens=len(whole.tokens) - 2, on_limit="close")
    assert result.finish_reason == "closed" and len(result.tokens) <= len(whole.tokens) - 2
    assert result.value.name == "Ana Lopez"


def test_a_prompt_that_does_not_fit_says_by_how_much(model):
    with pytest.raises(UsageError, match=r"4,100 tokens and the context holds 4,096\. Cut at least 5 tokens"):
        model([5] * 4100, int)


def test_a_validator_that_refuses_gives_an_error_with_the_text(model):
    class Minor(Person):
        @field_validator("age")
        @classmethod
        def under_18(cls, age):
            assert age < 0, "too old"

    with pytest.raises(GenerationError, match="too old") as caught:
        model(TEXT, Minor)
    assert json.loads(caught.value.text).keys() == {"name", "age", "city"}


def test_a_stream_joins_to_the_result_and_its_partial_grows(model, monkeypatch):
    monkeypatch.setattr(model.scheduler, "costs", None)  # A draft may bring several fields in one chunk.
    chunks = list(model.stream(TEXT, Person))
    assert (
        "".join(chunk.text for chunk in chunks) == chunks[-1].result.text == model.generate(TEXT, Person).text
    )
    sizes = [len(chunk.partial or {}) for chunk in chunks]
    assert sizes == sorted(sizes) and (sizes[0], sizes[-1]) == (1, 3)
    assert [chunk.result for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)


def test_a_batch_keeps_order_shares_its_prefix_and_survives_a_failure(model):
    ages = [21, 34, 47, 58, 63]
    prompts = [f"Ana Lopez is {age} and lives in Lisbon." for age in ages]
    results = model.batch([*prompts[:2], [5] * 5000, *prompts[2:]], Person)
    failed = results.pop(2)
    assert [result.value.age for result in results] == ages
    assert all(result.usage.cached_tokens > 30 for result in results[1:])
    with pytest.raises(UsageError, match="5,000 tokens"):
        _ = failed.value


def test_threads_and_tasks_get_their_own_answers(model):
    cities = [" Paris", " Rome", " Madrid"]
    questions = [f"The capital of {country} is" for country in ("France", "Italy", "Spain")]

    async def ask_all():
        return await asyncio.gather(
            *(model.agenerate(q, bytegate.choice(cities), raw=True) for q in questions)
        )

    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda question: model(question, bytegate.choice(cities), raw=True), questions))
            == cities
        )
    assert [result.value for result in asyncio.run(ask_all())] == cities


def test_a_raw_prompt_that_ends_inside_a_token_is_healed(model):
    prompt, word = "The capital of the United States is Wash", bytegate.regex("[a-z]{1,8}")
    result = model.generate(prompt, word, raw=True)
    assert result.text.startswith("ington") and result.text == model.vocab.decode(result.tokens)
    assert model.generate("See http:", bytegate.regex("[/a-z]{5}"), raw=True).text.startswith("//")


class TestDeferredChecksSteer:
    def test_a_set_of_five(self, model):
        fruits = model("Apple, apple, apple.", Annotated[set[Short], Field(min_length=5, max_length=5)])
        assert len(fruits) == 5

    def test_a_look_ahead(self, model):
        schema = {"type": "string", "pattern": r"^(?=.*\d)(?!.*(.)\1)[a-z\d]{6,10}$"}
        text = model("Say hello.", schema)
        assert any(map(str.isdigit, text)) and all(a != b for a, b in pairwise(text))

    def test_an_ambiguous_one_of(self, model):
        def having(kind):
            return {"type": "object", "properties": {"n": kind}, "required": ["n"]}

        schema = {
            "oneOf": [
                having({"type": "integer", "multipleOf": 3}),
                having({"type": "integer", "multipleOf": 5}),
            ]
        }
        jsonschema.validate(model("n is 15.", schema), schema)


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        ("Bob is 45. His age?", int, 45),
        ("The server listens on port 27017. Which port?", int, 27017),
        ("The town has 12,500 people. How many?", int, 12500),
        ("The lake froze at -12 degrees. What was the temperature?", int, -12),
        ("The bag weighs 0.75 kg.", float, 0.75),
        ("Call me at 555-0142 tomorrow. The number?", bytegate.regex(r"\d{3}-\d{4}"), "555-0142"),
        ("Tom bought a red bicycle. What colour is it?", bytegate.regex("[a-z]+"), "red"),
    ],
)
def test_a_bare_value_is_the_one_that_the_text_states(model, prompt, output, expected):
    result = model.generate(prompt, output, max_tokens=20, logprobs=True)
    assert (result.value, result.text) == (expected, str(expected))
    assert result.fields[""].confidence > 0.2


def test_a_regex_of_words_is_scored_as_a_choice_is(model):
    scored = model.generate("What is the capital of France?", bytegate.regex("(?:Rome|Paris)"))
    assert scored.value == "Paris" and scored.probabilities.keys() == {"Rome", "Paris"}
    assert model.generate("Is ice cold?", bytegate.regex("yes|no+"), max_tokens=9).probabilities is None


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_a_small_budget_cuts_a_bare_value_and_never_changes_it(model, max_tokens):
    prompt, city = "Ana lives in Lisbon. Which city does Ana live in?", bytegate.regex("Lisbon|Rome!?")
    assert len(model.generate(prompt, city).tokens) == 3
    with pytest.raises(bytegate.Truncated) as caught:
        model(prompt, city, max_tokens=max_tokens)
    assert "Lisbon".startswith(caught.value.text)


@pytest.mark.parametrize("value", [True, False])
def test_a_bias_reaches_the_first_token_of_a_bare_value(model, value):
    [token] = model.vocab.encode(str(value).lower())
    assert model("Is the sky blue?", bool, logit_bias={token: 100}) is value
