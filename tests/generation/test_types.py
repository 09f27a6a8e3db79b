from mypy import api

from support import ROOT

PROGRAM = """
from typing import Any, assert_type

import bytegate

class Person: ...

async def use(model: bytegate.Model) -> None:
    assert_type(model("Hi", Person), Person)
    assert_type(model("Hi", bytegate.regex("a")), str)
    assert_type(model("Hi", {"type": "string"}), Any)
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
