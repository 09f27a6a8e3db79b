"""Python types and functions as constraints."""

import collections
import dataclasses
import datetime as dt
import enum
import functools
import ipaddress
import json
import math
import pickle
import re
import sys
import threading
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, NotRequired, Required, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest
from pydantic import AfterValidator, AliasChoices, AliasPath, BaseModel, Field, Json

from bytegate import ConstraintError, GenerationError, json_schema
from bytegate_grammars.types import as_constraint, type_constraint
from support import STOP, accepts, byte_vocab, random_walk

T = TypeVar("T")
WEI = "0.123456789012345678"
UUID_4 = "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    label: bool = Field(alias="is-leaf")
    below: list["Tree"] = []


class Row(TypedDict):
    n: int
    note: NotRequired[str]


class LongRow(Row):
    more: bool


class Pathed(BaseModel):
    city: bool = Field(validation_alias=AliasPath("at", "city"))
    zip: bool = Field(False, validation_alias=AliasChoices(AliasPath("at", "zip")))
    second: bool = Field(validation_alias=AliasPath("names", 1))
    last: bool = Field(validation_alias=AliasPath("names", -1))


class Hex(BaseModel, val_json_bytes="hex"):
    data: bytes


PATHED = {"at": {"city": True, "zip": True}, "names": [None, True, False]}


@dataclasses.dataclass
class Visit:
    day: dt.date
    rows: list[Row]


class Even(BaseModel):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def is_even(cls, n):
        assert n % 2 == 0, "it is odd"
        return n


def book(city: str, day: "dt.date", size: Size = Size.SMALL, *extra, **more):
    """Books a room.

    Args:
        city: Where to
            stay.
        day (date): When.
    """
    raise AssertionError("A constraint never calls its function.")


# The type, valid JSON, what it parses to, and JSON that must be refused.
TYPES = [
    (set[int], [2, 1], {1, 2}, [1, 1]),
    (frozenset[Size], ["l"], {Size.LARGE}, ["l", "l"]),
    (dict[Literal["a", "b"], int], {"b": 1}, {"b": 1}, {"c": 1}),
    (dict[pydantic.PositiveInt, bool], {"3": True}, {3: True}, {"0": True}),
    (dict[Annotated[str, Field(pattern="^a")], bool], {"ab": True}, {"ab": True}, {"b": 1}),
    (Path, "a/b", Path("a/b"), 1),
    (bytes, "ab", b"ab", 1),
    (pydantic.SecretStr, "x", pydantic.SecretStr("x"), 1),
    (pydantic.UUID4, UUID_4, UUID(UUID_4), UUID_4.replace("-4", "-1")),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, Dog(), {}),
    (tuple[int, str], [1, "a"], (1, "a"), [1]),
    (int | None, None, None, "1"),
    (Annotated[float, Field(gt=0, lt=1)], 0.5, 0.5, 1),
    (Tree, {"is-leaf": True}, Tree(**{"is-leaf": True}), {"label": True}),
    (Visit, {"day": "2024-02-29", "rows": [{"n": 1}]}, Visit(dt.date(2024, 2, 29), [{"n": 1}]), {"rows": []}),
    (Annotated[dt.date, Field(gt=dt.date(2020, 3, 15))], "2020-03-16", dt.date(2020, 3, 16), "2020-03-15"),
    (pydantic.NaiveDatetime, "2024-01-02T03:04:05", dt.datetime(2024, 1, 2, 3, 4, 5), "2024-01-02T03:04:05Z"),
    (dt.time, "09:30:00", dt.time(9, 30), "24:00:00"),
    (dt.timedelta, "P1DT2H", dt.timedelta(days=1, hours=2), "a day"),
    (Decimal, "1.10", Decimal("1.10"), "ten"),
    (Decimal, WEI, Decimal(WEI), "0.1.2"),
    (pydantic.condecimal(gt=0, decimal_places=18), WEI, Decimal(WEI), WEI + "1"),
    (pydantic.condecimal(max_digits=3, ge=0), "123", Decimal(123), "1.234"),
    (Annotated[float, Field(le=math.inf, examples=[math.nan], json_schema_extra={"format": []})], 1, 1, "1"),
    (pydantic.condecimal(max_digits=4, decimal_places=2), 12.5, Decimal("12.5"), 123.5),
    (
        pydantic.HttpUrl,
        "https://example.com/a",
        pydantic.HttpUrl("https://example.com/a"),
        "ftp://example.com",
    ),
    (
        book,
        {"city": "Oslo", "day": "2024-01-02"},
        {"city": "Oslo", "day": dt.date(2024, 1, 2)},
        {"city": "Oslo"},
    ),
    (functools.partial(book, "Oslo", day=None), {"size": "l"}, {"size": Size.LARGE}, {"city": "Oslo"}),
    (lambda: None, {}, {}, {"a": 1}),
    (LongRow, {"n": 1, "more": True}, {"n": 1, "more": True}, {"more": True}),
    (Pathed, PATHED, Pathed(**PATHED), {"city": True, "second": True, "last": True}),
    (Json[list[pydantic.PositiveInt]], "[1, 20]", [1, 20], "[0]"),
    (Json[Cat], '{"kind": "cat", "lives": 3}', Cat(lives=3), "{"),
    (Json, '{"a": ["b\\"", null]}', {"a": ['b"', None]}, ""),
    (Json[dt.time], '"09:30"', dt.time(9, 30), '"9"'),
    (pydantic.Base64Str, "SGVsbG8sIH5+fiE=", "Hello, ~~~!", "/w=="),
    (Hex, {"data": "00ff"}, Hex(data=b"\0\xff"), {"data": "0"}),
    (Annotated[int | float, Field(gt=5)], 5.5, 5.5, 5),
    (Annotated[int, AfterValidator(int), Field(le=3, multiple_of=3)], 3, 3, 2),
    (Annotated[str, AfterValidator(str), Field(pattern="^a$")], "a", "a", "b"),
    (Annotated[str, Field(pattern=re.compile("^a[^b]$", re.IGNORECASE))], "Ac", "Ac", "aB"),
    (
        Annotated[dt.time, Field(ge=dt.time(9), lt=dt.time(17, 30))],
        "17:29:59",
        dt.time(17, 29, 59),
        "17:30:00",
    ),
    (set, [1, "a"], {1, "a"}, [[]]),
    (collections.OrderedDict[int, bool], {"-1": True}, {-1: True}, {"a": True}),
    (dict[int | bool, None], {"true": None}, {True: None}, {"a": None}),
    (dict[Annotated[float, Field(gt=0, lt=1)], None], {"0.5": None}, {0.5: None}, {"7": None}),
    (ipaddress.IPv4Network, "172.16.0.0/12", ipaddress.ip_network("172.16.0.0/12"), "172.17.0.0/12"),
    (pydantic.IPvAnyNetwork, "2001:db8::/32", ipaddress.ip_network("2001:db8::/32"), "2001:db8::/16"),
    (pydantic.IPvAnyInterface, "::1/64", ipaddress.ip_interface("::1/64"), "::1/129"),
    (ZoneInfo, "Europe/Oslo", ZoneInfo("Europe/Oslo"), "Europe/Osaka"),
    (pydantic.ByteSize, "2 KiB", 2048, "2 cups"),
]


@pytest.mark.parametrize(
    ("source", "valid", "value", "invalid"), TYPES, ids=[str(row[1])[:30] for row in TYPES]
)
def test_what_a_type_allows_it_parses(source, valid, value, invalid):
    constraint = as_constraint(source)
    assert accepts(constraint, json.dumps(valid))
    assert constraint.parse(json.dumps(valid)) == value
    assert not accepts(constraint, json.dumps(invalid))
    bias = np.zeros(STOP + 1)
    bias[[*b'"]}', STOP]] = 3
    texts = []
    for seed in range(12):
        try:
            tokens = random_walk(byte_vocab().matcher(constraint), STOP + 1, seed, bias=bias)
            texts += [bytes(tokens[:-1]).decode()] if tokens else []
        except GenerationError:  # Only a deferred check may leave no way on.
            assert constraint.deferred
    assert [*map(constraint.parse, texts)]


@pytest.mark.parametrize("text", ['{"n": "2"}', '{"n": 2, "n": 4}', '{"n": 1e999}', '{"n": true}'])
def test_parsing_is_no_looser_than_the_schema(text):
    with pytest.raises(GenerationError):
        as_constraint(Even).parse(text)


def test_a_validator_of_the_users_own_has_the_last_word():
    with pytest.raises(GenerationError, match=r"Even refuses the output: at /n, .*it is odd") as caught:
        as_constraint(Even).parse('{"n": 3}')
    assert caught.value.text == '{"n": 3}'


def test_a_function_is_described_by_its_docstring():
    constraint = as_constraint(book)
    assert constraint.schema["description"] == "Books a room."
    assert (
        constraint.shape == '{"city": string (Where to stay), "day": date string (YYYY-MM-DD; When), '
        '"size"?: string (allowed: s, l)} (Books a room)'
    )


def test_types_are_cached_and_pickle():
    assert as_constraint(list[Cat]) is as_constraint(list[Cat])
    assert as_constraint(Literal[1, 2]).shape != as_constraint(Literal[2, 1]).shape
    assert pickle.loads(pickle.dumps(as_constraint(Cat))).parse("{}") == Cat()


def test_a_future_date_moves_with_the_calendar(monkeypatch):
    tomorrow = dt.date.today() + dt.timedelta(days=1)
    assert accepts(pydantic.FutureDate, f'"{tomorrow}"')
    later = type("later", (dt.date,), {"today": staticmethod(lambda: tomorrow)})
    monkeypatch.setattr(type_constraint, "date", later)
    monkeypatch.setattr("bytegate_grammars.types.formats.date", later)
    assert not accepts(pydantic.FutureDate, f'"{tomorrow}"')


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Pydantic takes typing.TypedDict")
def test_other_threads_see_pydantic_unchanged_while_a_typed_dict_is_read():
    codes = []

    def elsewhere():
        try:
            pydantic.TypeAdapter(Row)
        except pydantic.PydanticUserError as error:
            codes.append(error.code)

    def meanwhile(source, handler):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return handler(source)

    assert as_constraint(tuple[Row, Annotated[int, pydantic.GetPydanticSchema(meanwhile)]]).parse(
        '[{"n": 1}, 2]'
    )
    elsewhere()
    assert codes == ["typed-dict-version"] * 2


def test_a_compiled_pattern_is_a_constraint():
    assert as_constraint(re.compile("a+")).parse("aa") == "aa"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("[0-9]+", "bytegate.regex"),
        (["a", "b"], "bytegate.choice"),
        (Cat(), "not a constraint"),
        (type("Opaque", (), {}), "Opaque cannot be written as JSON"),
        (dict[Literal[1, 2], int], "keys are strings"),
        (dict[tuple[int, int], int], "an array cannot be a key"),
        (set[Cat], "must be hashable"),
        (enum.Enum("Day", {"FIRST": dt.date.min}), "cannot read the option"),
        (Literal[b"a"], "cannot read the option"),
        (type[int], "cannot hold the class"),
        (pydantic.ImportString, "run any module"),
        (list[pydantic.ImportString[int]], "run any module"),
        (Json[set[int]], "uniqueItems cannot be enforced inside Json"),
        (Json[pydantic.PastDate], "cannot be enforced inside Json"),
        (Json[Tree], "nests too deeply"),
        (Annotated[int, Field(gt=1, lt=2)], "no value satisfies"),
    ],
)
def test_what_cannot_be_a_constraint_says_why(source, words):
    with pytest.raises(ConstraintError, match=words):
        as_constraint(source)


def test_a_type_takes_the_options_of_a_schema():
    constraint = pickle.loads(pickle.dumps(json_schema(Cat, whitespace="compact")))
    assert accepts(constraint, '{"lives":3}')
    assert constraint.parse('{"lives":3}') == Cat(lives=3)


class Node(TypedDict, total=False):
    """A node."""

    below: "list[Node]"
    row: Required[Row]


class Box(TypedDict, Generic[T]):
    item: T


class Pair(NamedTuple):
    box: Box[Node]


def test_typed_dicts_may_recur_be_generic_and_stand_anywhere():
    constraint = as_constraint(Pair)
    node = {"below": [{"row": {"n": 2}}], "row": {"n": 1}}
    assert constraint.parse(json.dumps([{"item": node}])) == Pair({"item": node})
    assert not accepts(constraint, '[{"item": {}}]')
    assert as_constraint(Node).schema["$defs"]["Node"]["description"] == "A node."
    assert not any(hasattr(kind, "__get_pydantic_core_schema__") for kind in (Node, Box, Row))


@pytest.mark.filterwarnings("ignore:Mixing V1")
def test_a_model_of_pydantic_v1_is_refused_with_a_fix_that_works():
    from pydantic import v1

    class Old(v1.BaseModel):
        age: int = v1.Field(ge=0)

    for kind in (Old, list[Old], dataclasses.make_dataclass("Outer", [("old", Old | None)])):
        with pytest.raises(ConstraintError, match=r"Old is from pydantic\.v1.*schema\(\)"):
            json_schema(kind)
    assert Old.parse_obj(json_schema(Old.schema()).parse('{"age": 3}')) == Old(age=3)
