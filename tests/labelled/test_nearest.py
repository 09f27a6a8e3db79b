import asyncio
import pickle
import random
from enum import Enum
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

import bytegate
from scripted import saying, scripted_model


class Trip(BaseModel):
    city: bytegate.Quote


TRIPS = [
    ("We flew to Lisbon by night.", {"city": "Lisbon"}),
    ("The ferry docks in Oslo.", {"city": "Oslo"}),
    ("A slow train took us to Rome.", {"city": "Rome"}),
]
TICKETS = [
    (text.format(thing), team)
    for text, team in [("I was charged for the {}.", "billing"), ("My {} never arrived.", "delivery")]
    for thing in ["lamp", "desk", "book", "coat", "sofa", "bike", "ring", "vase"]
]
TEAM = Literal["billing", "delivery"]


def undecided():
    return scripted_model(lambda ids: np.zeros(len(saying("").vocab)))


@pytest.mark.parametrize(
    ("texts", "text"),
    [
        (["the card was lost", "the card was declined", "the bill"], "LOST\nCARD"),
        (["我的卡丢了", "明天天气怎么样"], "卡丢了怎么办"),
        (["Где моя посылка", "Верните деньги"], "посылки нет"),
        (["Łódź", "Lode", "Lodi"], "Lodz"),
        (["Tromso", "Trøm", "Tromsa"], "TROMSØ"),
        (["a", "", "b \udcff"], "a"),
    ],
)
def test_the_most_similar_row_is_found_in_any_script(texts, text):
    rows = [(each, each) for each in [*texts[1:], texts[0]]]
    assert bytegate.nearest(rows, 1).rows_for(text, None) == rows[-1:]


def test_many_long_rows_still_find_themselves():
    dice = random.Random(0)
    words = ["".join(dice.choices("abcdefgh", k=5)) for _ in range(300)]
    rows = [(" ".join(dice.choices(words, k=100)), str(index)) for index in range(2000)]
    assert bytegate.nearest(rows, 1).rows_for(rows[1234][0][20:], None) == [rows[1234]]


def test_each_prompt_reads_its_own_rows_with_the_nearest_last():
    model, texts = saying('{"city": "Faro"}'), ["The ferry docks in Faro by night.", "A train to Faro docks."]
    examples = pickle.loads(pickle.dumps(bytegate.nearest(iter(TRIPS), 2)))
    results = model.batch(texts, Trip, examples=examples)
    for text, result, shown in zip(texts, results, [TRIPS[:2], TRIPS[1:]], strict=True):
        assert result.prompt == model.generate(text, Trip, examples=shown).prompt
    chat = [{"role": "user", "content": "ferry"}, {"role": "assistant", "content": "?"}]
    chat += [{"role": "user", "content": "A slow train took us to Faro."}]
    result = asyncio.run(model.agenerate(chat, Trip, examples=bytegate.nearest(TRIPS, 1)))
    assert "Rome" in result.prompt_text and "Oslo" not in result.prompt_text


def test_a_row_whose_quote_is_not_in_its_text_gives_way_to_the_next():
    rows, output = [("The ferry docks in 0slo.", {"city": "Oslo"}), TRIPS[0]], bytegate.json_schema(Trip)
    assert bytegate.nearest(rows, 1).rows_for("The ferry docks.", output) == [TRIPS[0]]
    with pytest.raises(bytegate.UsageError, match=r"rows\[0\] .* quotes"):
        bytegate.nearest(rows[:1]).rows_for("The ferry docks.", output)


class Team(Enum):
    BILLING = "billing"
    DELIVERY = "delivery"


@pytest.mark.parametrize(
    ("output", "values"),
    [
        (TEAM, ["billing", "delivery"]),
        (bytegate.choice(["billing", "delivery", "other"]), ["billing", "delivery"]),
        (Team, [*Team]),
        (bool, [True, False]),
        ({"enum": [1.0, 2.0]}, [1, 2]),
    ],
)
def test_among_options_the_rows_vote_and_cost_no_tokens(output, values):
    model, texts = undecided(), ["I was charged for the hat.", "My hat never arrived."]
    rows = [(text, values[team == "delivery"]) for text, team in TICKETS]
    results = model.batch(texts, output, examples=bytegate.nearest(rows), logprobs=True)
    assert [result.value for result in results] == values
    assert [result.prompt for result in results] == [result.prompt for result in model.batch(texts, output)]
    for result in results:
        assert sum(result.probabilities.values()) == pytest.approx(1)
        assert 0.8 < result.fields[""].confidence == result.probabilities[result.value] < 1


def test_rows_that_say_nothing_of_each_other_hardly_vote():
    dice = random.Random(0)
    rows = [(f"Question {dice.random()}", dice.choice("ABCD")) for _ in range(200)]
    examples, output = bytegate.nearest(rows), bytegate.choice([*"ABCD"])
    for _ in range(20):
        votes = examples.votes_for(f"Question {dice.random()}", output).values()
        assert max(votes) < 2 * min(votes)


def test_a_label_that_no_row_has_can_still_win():
    output = bytegate.choice(["billing", "delivery", "other"])
    assert (
        saying("other")("Who are you?", output, examples=bytegate.nearest(TICKETS), describe=False) == "other"
    )


def test_where_options_are_not_scored_the_rows_are_shown():
    result = undecided().generate("My hat?", TEAM, examples=bytegate.nearest(TICKETS), logit_bias={0: 0})
    assert result.prompt_text.count("never arrived") == 4


@pytest.mark.parametrize(
    ("rows", "k", "said"),
    [
        ([], 4, "no rows"),
        (["ab"], 4, r"rows\[0\] is 'ab'"),
        ({"a": "b"}, 4, "one dict"),
        (TICKETS, 0, "k=0"),
        ([*TICKETS, ("Hi", "biling")], 4, r"rows\[16\] has a value"),
    ],
)
def test_bad_rows_are_named(rows, k, said):
    with pytest.raises(bytegate.UsageError, match=said):
        undecided()("Hello", TEAM, examples=bytegate.nearest(rows, k))


def test_a_real_model_learns_labels_whose_names_say_nothing(model):
    rows = [(text, "red" if team == "billing" else "blue") for text, team in TICKETS]
    texts = ["Why was I charged for the hat?", "The hat I ordered never arrived."]
    results = model.batch(texts, Literal["red", "blue"], examples=bytegate.nearest(rows))
    assert [result.value for result in results] == ["red", "blue"]
