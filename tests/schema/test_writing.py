"""`write` gives the text that a model should have written for a value, as examples show it."""

import dataclasses
import datetime as dt
from typing import Annotated, Literal, NotRequired

import pydantic
import pytest
from pydantic import BaseModel, Field, RootModel
from typing_extensions import TypedDict

from bytegate import json_schema
from support import accepts


class Slots(BaseModel):
    name: str
    city: str | None = None
    guests: int | bool = 1
    day: dt.date = dt.date(2024, 1, 2)
    tags: list[str] = Field(default_factory=list)
    below: list["Slots"] = []


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Seat(BaseModel):
    row: int = 1


class Berth(BaseModel):
    deck: int = 1


class Row(TypedDict):
    notes: NotRequired[list[str]]


class Secret(BaseModel):
    key: str = Field(exclude=True, alias="Key")
    level: int = Field(0, exclude=True)
    shown: pydantic.Base64Str = Field("", validation_alias="in", serialization_alias="out")


@dataclasses.dataclass
class Vault:
    secrets: dict[str, RootModel[tuple[Secret, ...]]]


SECRET = Secret.model_validate({"Key": "k", "level": 2, "in": "YQ=="})
SECRET_TEXT = '{"Key": "k", "level": 2, "in": "YQ=="}'


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (Slots, Slots(name="a"), '{"name": "a"}'),
        (Slots, Slots(name="a", guests=True, tags=["x"]), '{"name": "a", "guests": true, "tags": ["x"]}'),
        (Slots, Slots(name="a", below=[Slots(name="b")]), '{"name": "a", "below": [{"name": "b"}]}'),
        (Annotated[Cat, Field(description="A tag stays.")], Cat(), '{"kind": "cat"}'),
        (Seat | Berth, Berth(), '{"deck": 1}'),
        (Row, {"notes": []}, '{"notes": []}'),
        (Secret, SECRET, SECRET_TEXT),
        (
            Vault,
            Vault({"a": RootModel[tuple[Secret, ...]]([SECRET])}),
            f'{{"secrets": {{"a": [{SECRET_TEXT}]}}}}',
        ),
    ],
    ids=range(8),
)
def test_a_typed_value_is_written_as_briefly_as_reads_back(kind, value, text):
    constraint = json_schema(kind)
    assert constraint.write(value) == text
    assert accepts(constraint, text) and constraint.parse(text) == value
    assert "x-bytegate" not in str(constraint.schema)


def test_dump_keeps_every_key():
    assert json_schema(Cat, "compact").dump(Cat()) == '{"kind":"cat","lives":9}'


def test_plain_data_for_a_type_loses_its_defaults_too():
    assert json_schema(Slots).write({"city": None, "day": "2024-01-02", "name": "a"}) == '{"name": "a"}'
    assert json_schema(Slots).write({"city": None}) == '{"city": null}'  # Invalid, and shown as it is.


@pytest.mark.parametrize(
    ("more", "text"),
    [
        ({}, '{"b": 1, "c": null}'),
        ({"required": ["a"]}, '{"a": null, "b": 1, "c": null}'),
        ({"minProperties": 3}, '{"a": null, "b": 1, "c": null}'),
    ],
)
def test_a_plain_schema_fills_in_nothing_so_only_a_null_default_goes(more, text):
    schema = {"properties": {"a": {"default": None}, "b": {"default": 1}, "c": {}}} | more
    assert json_schema(schema).write({"c": None, "b": 1, "a": None}) == text
