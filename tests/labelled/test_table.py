import datetime
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, StrEnum
from uuid import UUID

from pydantic import BaseModel, Field

import bytegate
from bytegate import Result
from scripted import saying

NO_REMARKS = {"overruled": None, "repaired": None, "error": None}


class Home(BaseModel, frozen=True):
    city: str


class Person(BaseModel):
    home: Home | None
    age: int


def test_a_failed_row_stays_and_every_row_has_every_column():
    results = saying('{"home": null, "age": 3}').batch(["", "a"], Person, logprobs=True)
    results += saying('{"home": {"city": "Faro"}, "age": 4}').batch(["a"], Person)
    failed, homeless, housed = bytegate.table(iter(results))
    names = ["home.city", "age", "home.city:confidence", "age:confidence", *NO_REMARKS]
    assert [*failed] == [*homeless] == [*housed] == names
    assert failed == dict.fromkeys(names) | {"error": "The prompt is empty: give it some text."}
    assert (homeless["home.city"], housed["home.city"], housed["age"]) == (None, "Faro", 4)
    assert homeless["home.city:confidence"] == results[1].fields["/home"].confidence
    assert bytegate.table(results[:1]) == [NO_REMARKS | {"error": failed["error"]}]
    assert bytegate.table([]) == []


def test_no_column_hides_another():
    [row] = bytegate.table([Result(value={"a": {"b": 1}, "error": "x", "c": [2], "a.b": 3})])
    assert row == {"a.b": 1, "value.error": "x", "c": [2], "value.a.b": 3} | NO_REMARKS


def test_cells_have_types_that_a_data_frame_knows():
    @dataclass
    class Box:
        size: Enum

    class Bill(BaseModel):
        day: datetime.date = Field(datetime.date(2024, 1, 31), alias="Day")
        net: Decimal = Decimal("1.50")
        key: UUID = UUID(int=0)
        tags: set[str] = {"b", "a"}
        box: Box = Box(Enum("Size", {"S": 1}).S)

    [row] = bytegate.table([Result(value=Bill())])
    assert [*row.values()][:5] == [
        datetime.date(2024, 1, 31),
        Decimal("1.50"),
        str(UUID(int=0)),
        ["a", "b"],
        1,
    ]
    assert [*row][:5] == ["Day", "net", "key", "tags", "box.size"]
    rows = bytegate.table([Result(value=StrEnum("Team", "bug").bug), Result(value={Home(city="Faro")})])
    assert [(row["value"], type(row["value"])) for row in rows] == [("bug", str), ([{"city": "Faro"}], list)]


def test_free_text_and_calls_are_not_lost():
    assert bytegate.table(saying("Hi").batch(["a"])) == [{"text": "Hi"} | NO_REMARKS]
    assert bytegate.table(saying("null").batch(["a"], int | None)) == [{"value": None} | NO_REMARKS]

    def ping(host: str): ...

    results = saying('{"host": "a"}').batch(["a"], tools=[ping], tool_choice="ping")
    assert bytegate.table(results)[0]["tool_calls"] == [{"name": "ping", "arguments": {"host": "a"}}]
