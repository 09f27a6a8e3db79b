"""`write` gives the text that a model should have written for a value, as examples show it."""

import dataclasses
from typing import Literal

import pydantic
import pytest
from pydantic import BaseModel, Field, RootModel

from bytegate import json_schema
from support import accepts


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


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
        (Cat, Cat(), '{"kind": "cat", "lives": 9}'),
        (Secret, SECRET, SECRET_TEXT),
        (
            Vault,
            Vault({"a": RootModel[tuple[Secret, ...]]([SECRET])}),
            f'{{"secrets": {{"a": [{SECRET_TEXT}]}}}}',
        ),
    ],
    ids=range(3),
)
def test_a_typed_value_is_written_whole_and_reads_back(kind, value, text):
    constraint = json_schema(kind)
    assert constraint.write(value) == text
    assert accepts(constraint, text) and constraint.parse(text) == value


def test_keys_take_the_schemas_order_and_white_space():
    assert json_schema(Cat, "compact").write({"lives": 1, "kind": "cat"}) == '{"kind":"cat","lives":1}'
