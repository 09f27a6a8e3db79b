from mypy import api

from support import ROOT

PROGRAM = """
from typing import Any, Literal, assert_type

import bytegate

class Person: ...

async def use(model: bytegate.Model) -> None:
    assert_type(model("Hi", Person), Person)
    assert_type(model("Hi", bytegate.regex("a")), str)
    assert_type(model("Hi", {"type": "string"}), Any)
    assert_type(model("Hi", Literal["a", "b"]), Literal["a", "b"])
    assert_type(model("Hi", Person | None), Person | None)
    assert_type(model("Hi", list[Person]), list[Person])
    assert_type(model("Hi", bytegate.json_schema(Person, "compact")), Person)
    assert_type(model("Hi", bytegate.json_schema(Literal[1, 2])), Literal[1, 2])
    assert_type(model("Hi", bytegate.json_schema('{"type": "string"}')), Any)
    assert_type(model("Hi", use), Any)
    assert_type(bytegate.json_schema(Person).parse("{}"), Person)
    assert_type(bytegate.logits_processor(model, int | None).parse("1"), int | None)
    assert_type((await model.arun("Hi", output=Literal["a"] | int)).value, Literal["a"] | int)
    assert_type(next(model.stream("Hi", Person)).result.value, Person | Any)
    assert_type(model.generate("Hi", Person, seed=1).value, Person)
    assert_type(model.chat("Hi", output=Person).value, Person)
    assert_type(next(model.stream("Hi", Person)), bytegate.Chunk[Person])
    assert_type(model.batch(["Hi"], Person)[0].value, Person)
    assert_type((await model.agenerate("Hi", Person)).value, Person)
    assert_type(await anext(model.astream("Hi", Person)), bytegate.Chunk[Person])
"""


def test_a_type_checker_knows_what_comes_back(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(ROOT)
    report, _, status = api.run([str(tmp_path / "program.py")])
    assert status == 0, report
