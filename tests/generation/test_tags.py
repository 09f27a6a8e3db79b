"""A whole output that is a set of tags is scored."""

import enum
import json
import re
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import Field

import bytegate
from chat_formats import chat_format
from scripted import random_model, saying, scripted_model, writing

NAMES = ["spa", "space", "gym", "wifi"]
Tags = set[Literal[*NAMES]]


class Room(enum.Enum):
    SPA = "spa"
    GYM = "gym"


def reader(vocab, liking=None):
    """Knows the tags that stand between stars in its prompt, and has no favourite among them."""

    def score(ids):
        asked, reply = vocab.decode(ids, special=True).rsplit("assistant\n", 1)
        begun = reply.rpartition(":")[2]
        named = re.findall(r": (\w+)\.", reply)
        left = [tag for tag in re.findall(r"\*(\w+)\*", asked) if tag not in named] or ["none"]
        logits = np.zeros(len(vocab))
        for tag in left:
            if f" {tag}".startswith(begun):
                logits[vocab.encode(f" {tag}".removeprefix(begun) or ".")[0]] += 20
        for tag, logit in (liking or {}).items():
            if not named and f" {tag}".startswith(begun) and begun == " ":
                logits[vocab.encode(tag)[0]] += logit
        return logits

    return scripted_model(score, vocab, vocab.chat_template)


@pytest.mark.parametrize("tags", [[], ["spa"], ["space"], ["gym", "wifi"], ["spa", "gym", "wifi"]])
def test_a_set_may_be_empty_or_hold_several_and_each_tag_has_a_probability(vocab, tags):
    result = reader(vocab).generate(" ".join(["Hi", *(f"*{tag}*" for tag in tags)]), Tags, logprobs=True)
    assert result.value == set(tags) == set(json.loads(result.text))
    assert result.probabilities.keys() == set(NAMES)
    assert all(odds > 0.6 if tag in tags else odds < 0.01 for tag, odds in result.probabilities.items())
    for field in result.fields.values():
        assert field.confidence == (result.probabilities[field.value] if tags else pytest.approx(1, abs=0.01))


@pytest.mark.parametrize("text", ["Hi", "*spa*", "*spa* *gym*"])
def test_in_a_table_a_set_is_as_sure_as_its_least_sure_tag_in_or_out(vocab, text):
    score = reader(vocab).runtime.score
    unsure = scripted_model(lambda ids: score(ids) / 8, vocab, vocab.chat_template)
    result = unsure.generate(text, Tags, logprobs=True)
    sureness = [odds if tag in result.value else 1 - odds for tag, odds in result.probabilities.items()]
    assert bytegate.table(result)[0]["value:confidence"] == min(sureness) < 0.99


def test_a_liking_for_a_tags_name_is_taken_out(vocab):
    model = reader(vocab, {"gym": 20.5})
    assert model("Hi", Tags) == set() and model("Hi *wifi*", Tags) == {"wifi"}


@pytest.mark.parametrize("tags", [[], ["space"], ["wifi", "spa"], ["gym", "wifi", "spa", "space"]])
@pytest.mark.parametrize("options", [{"describe": False}, {"examples": [("Yo", ["gym"])]}])
def test_without_our_lead_in_the_models_own_list_comes_back(vocab, tags, options):
    result = writing(json.dumps(tags), vocab).generate("Hi", Tags, **options)
    assert result.text == json.dumps(tags)
    assert {tag for tag, odds in result.probabilities.items() if odds > 0.99} == set(tags)


def test_tags_are_scored_after_reasoning():
    chat = chat_format("may think")
    model = writing('<think>\n["spa"]\n</think>\n\n["gym", "wifi"]', chat.vocab, chat.template)
    chunks = list(model.stream("Hi", Tags))
    assert "".join(chunk.text for chunk in chunks) == '["gym", "wifi"]'
    assert [*chunks[-1].result.probabilities][:2] == ["gym", "wifi"]


def test_other_spellings_of_a_set_of_tags(vocab):
    options = [{"const": "spa", "description": "massages"}, {"const": "gym"}]
    schema = {"type": "array", "items": {"oneOf": options}, "uniqueItems": True, "description": "Rooms"}
    result = reader(vocab).generate("*gym*", schema)
    assert result.value == ["gym"] and "spa (massages), gym, none (Rooms)" in result.prompt_text
    assert "spa, None, none of these" in reader(vocab).generate("Hi", set[Literal["spa", "None"]]).prompt_text
    assert [*reader(vocab).generate("*gym*", frozenset[Room]).probabilities] == [Room.GYM, Room.SPA]
    numbers = writing("[12, 1]", vocab).generate("Hi", set[Literal[1, 12, 3]])
    assert numbers.value == {1, 12} and numbers.probabilities[3] < 0.01
    assert saying('["gym"]').generate("Hi", list[Literal[*NAMES]]).probabilities is None


def test_tags_that_could_be_named_alike_are_told_apart(vocab):
    names = ["", '""', "a,b", '"a,b"', "none", "none of these"]
    assert random_model(0, vocab).generate("Hi", set[Literal[*names]]).probabilities.keys() == {*names}


def test_a_branch_of_tags_that_cannot_win_is_not_read(vocab):
    def tokens_read(**options):
        model = reader(vocab)
        model("Yo", Tags)  # It measures the likings.
        before = len(model.runtime.passes)
        assert model("Hi", Tags, **options) == set()
        return len(model.runtime.passes) - before

    assert tokens_read() == 1 < tokens_read(logprobs=True)


@pytest.mark.parametrize("seed", range(6))
def test_bounds_on_the_number_of_tags_hold(vocab, seed):
    output = Annotated[Tags, Field(min_length=2, max_length=2)]
    assert len(random_model(seed)("Hi", output, temperature=seed % 2, seed=seed)) == 2
    assert len(reader(vocab)("*spa* *gym* *wifi*" if seed % 2 else "Hi", output)) == 2


def test_too_few_tokens_for_the_tags_are_an_error(vocab):
    with pytest.raises(bytegate.Truncated):
        reader(vocab)("*gym* *wifi*", Tags, max_tokens=3)
