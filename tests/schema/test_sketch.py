"""The sketch carries what the user wrote for the model, within the room that there is."""

import datetime as dt
import enum
import pickle
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from bytegate import choice, json_schema

LABELS = tuple(f"label_{i:03}" for i in range(900))


class Level(enum.IntEnum):
    """How urgent."""

    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    """A small pet."""

    name: str = Field(description="As on its collar.")


class Dog(BaseModel):
    name: str = Field(description="What it answers to.")


class Ticket(BaseModel):
    """A request
    for help."""

    code: str = Field(examples=["XY-1234"])
    pet: Cat | Dog | None = Field(description="Whom it is about.")
    level: Level


def described(value, text):
    return Annotated[value, Field(description=text)]


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        (
            Ticket,
            '{"code": string (same format as XY-1234), "pet": {"name": string (As on its collar)} '
            '(A small pet) | {"name": string (What it answers to)} | null (Whom it is about), '
            '"level": 1 (LOW) | 2 (HIGH; How urgent)} (A request for help)',
        ),
        (described(int, "a count") | described(str, "a name"), "integer (a count) | string (a name)"),
        (described(Literal["a"], "first") | described(Literal["b"], "second"), '"a" (first) | "b" (second)'),
        ({"oneOf": [{"const": 1, "title": "one"}, {"const": 2}]}, "1 (one) | 2"),
        (list[described(int, "a year")], "[integer (a year), ...]"),
        (set[Literal["a", "b"]], "list of strings (allowed: a, b)"),
        (dict[dt.date, described(bool, "open")], "{date string (YYYY-MM-DD): boolean (open), ...}"),
        (dt.datetime, "date-time string (YYYY-MM-DDThh:mm:ss)"),
        ({"type": "string", "format": "time"}, "time string (hh:mm:ss, then Z or +hh:mm)"),
        (Annotated[dt.date, Field(ge=dt.date(2020, 1, 2))], "date string (YYYY-MM-DD; from 2020-01-02)"),
        (Annotated[Decimal, Field(decimal_places=2)] | None, "number with up to 2 decimal places | null"),
        (Annotated[str, Field(pattern=r"^\w+$")], r"string matching /^\w+$/"),
        (
            enum.IntFlag("Access", "READ WRITE"),
            "integer from 0 to 3 (the sum of any of 1 for READ, 2 for WRITE)",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_shape_has_all_that_was_written(source, shape):
    assert json_schema(source).shape == shape


def test_a_dict_describes_the_options_of_a_choice():
    team = pickle.loads(
        pickle.dumps(choice({"billing": "Charges and\nrefunds.", "bug": "something is broken"}))
    )
    assert team.parse("billing") == "billing"
    assert team.shape == "one of: billing (Charges and refunds), bug (something is broken)"
    assert [team.sketch(room) for room in (30, 5)] == ["one of: billing, bug", None]


@pytest.mark.parametrize(
    "make",
    [choice, lambda labels: json_schema(set[Literal[labels]]), lambda labels: json_schema(Literal[labels])],
)
def test_every_label_that_fits_is_shown(make):
    assert all(label in make(LABELS[:77]).shape for label in LABELS[:77])
    constraint = make(LABELS)
    assert LABELS[-1] not in constraint.shape and LABELS[-1] in constraint.sketch(20_000)
    for room in 300, 1000, 5000:
        assert 0.9 * room < len(constraint.sketch(room)) <= room


def test_a_long_list_gives_way_before_short_notes_do():
    properties = {
        "kind": {"enum": [*LABELS]},
        "note": {"type": "string", "description": "in the writer's words"},
    }
    constraint = json_schema({"properties": properties})
    assert constraint.sketch(500).endswith("""...), "note"?: string (in the writer's words)}""")
    assert all(len(constraint.sketch(room) or "") <= room for room in range(0, 200, 7))


def test_a_small_model_does_not_answer_with_the_sketch(model):
    class Event(BaseModel):
        day: dt.date
        code: str = Field(examples=["XY-1234"])

    event = model("Order AB-7731 was shipped on 2022-11-05.", Event)
    assert event.day == dt.date(2022, 11, 5) and "7731" in event.code


def test_a_step_beyond_any_float_is_left_out():
    steps = [{"multipleOf": 1e308}, {"multipleOf": 7}]
    assert json_schema({"type": "integer", "allOf": steps}).shape == "integer"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (["red", "blue"], "string (allowed: red, blue)"),
        (["red", None, "blue"], "string (allowed: red, blue) | null"),
        (["a, b", "c"], 'string (allowed: "a, b", "c")'),
        (["cat"], '"cat"'),
        (["1", 2], '"1" | 2'),
    ],
)
def test_a_fields_options_do_not_look_like_its_answer(options, shown):
    schema = {"type": "object", "properties": {"a": {"enum": options}}, "required": ["a"]}
    assert json_schema(schema).shape == f'{{"a": {shown}}}'
