import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bytegate.cli.output import OutputFile
from bytegate.cli.rows import Reader
from bytegate_grammars.errors import UsageError
from scripted import random_model, saying

JOB = ["--input", "rows.jsonl", "--output", "out.jsonl"]
SAMPLING = ["--regex", "[é0-9]{8}", "--temperature", "1", "--seed", "5"]
OUT = Path("out.jsonl")


def write_rows(*rows):
    Path("rows.jsonl").write_text("".join((json.dumps(row) if row else "") + "\n" for row in rows))


def results():
    """Less the counts of cached tokens, which depend on what ran before."""
    return [json.loads(line) | {"usage": None} for line in OUT.read_bytes().splitlines()]


def test_a_killed_job_goes_on_to_the_results_of_one_that_was_not(generate_with):
    write_rows(*({"id": number, "prompt": "Go" if number != 1 else None} for number in range(40)))
    assert generate_with(random_model(0), *JOB, *SAMPLING)[:2] == (1, "")
    whole = results()
    assert len({record.get("value") for record in whole}) == 40
    OUT.unlink()
    slow = """if True:
        import sys, time, bytegate, scripted
        from bytegate.cli import main
        model = scripted.random_model(0)
        score = model.runtime.score
        model.runtime.score = lambda ids: time.sleep(0.01) or score(ids)
        bytegate.load = lambda *_: model
        main(sys.argv[1:])
    """
    command = [sys.executable, "-c", slow, "generate", "scripted", *JOB, *SAMPLING, "--resume"]
    for lines in 3, 9:
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as job:
            while job.poll() is None and not (OUT.exists() and OUT.read_bytes().count(b"\n") >= lines):
                time.sleep(0.005)
            job.kill()
        assert lines <= OUT.read_bytes().count(b"\n") < 40
    status, _, err = generate_with(random_model(0), *JOB, *SAMPLING, "--resume")
    assert (status, results()) == (1, whole) and "1 failed in all" in err


def test_a_cut_at_any_byte_loses_and_doubles_no_row(generate_with):
    write_rows("a", {"id": "é\n", "prompt": "b"})
    arguments = *JOB, "--regex", "é", "--resume"
    generate_with(saying("é"), *arguments)
    whole, data = results(), OUT.read_bytes()
    for size in range(len(data) + 1):
        OUT.write_bytes(data[:size])
        left = OutputFile(str(OUT)).open(Reader().rows("rows.jsonl"), True, lambda _: None)
        kept = data[:size].count(b"\n")
        assert ([row.prompt for row in left], results()) == (["a", "b"][kept:], whole[:kept]), size
    for cut in data[:5], data[:-1], data[:-9] + b"\0" * 9, data:
        OUT.write_bytes(cut)
        assert (generate_with(saying("é"), *arguments).status, results()) == (0, whole)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("size", "kept"), [(230, 1), (490, 2), (-1, 3), (None, 4)])
def test_it_goes_on_from_the_lines_of_earlier_releases(generate_with, version, size, kept):
    """Commits 3d30b2d and ea61f23 wrote these files, from the first five of these lines."""
    ages = {"id": "a", "prompt": "José is 31."}, None, {"id": 7, "prompt": None}, "Omar is 45."
    write_rows(*ages, {"id": "d", "prompt": "Eve is 9."}, "Bo is 1.")
    stored = Path(__file__).with_name(f"results_v{version}.jsonl").read_bytes()
    OUT.write_bytes(stored[:size])
    model = saying('{"name": "Bo", "age": 1}')
    status, _, err = generate_with(model, *JOB, "--schema", "person.json", "--resume")
    assert OUT.read_bytes().splitlines()[:kept] == stored.splitlines()[:kept]
    assert [record["line"] for record in results()] == [1, 3, 4, 5, 6]
    assert (status, results()[-1]["value"]["name"]) == (1, "Bo") and f"{kept} result" in err
    write_rows({"id": "b", "prompt": "José is 31."})
    assert "has another id" in generate_with(model, *JOB, "--resume").err


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_it_goes_on_from_what_version_2_made_of_a_table(generate_with, name):
    """Commit ea61f23 passed over the empty cell, dropped the indent, and wrote JSON Lines under any name."""
    Path("a.csv").write_bytes(
        'Prompt\nJosé is 31.\n""\n  Omar is 45.\n"Eve,\nmy niece, is 9."\nBo is 1.'.encode()
    )
    stored = Path(__file__).with_name("results_v2_of_table.jsonl").read_bytes()
    Path(name).write_bytes(stored)
    job = "--input", "a.csv", "--output", name, "--schema", "person.json", "--resume"
    assert generate_with(saying('{"name": "Bo", "age": 1}'), *job).status == 0
    assert json.loads(Path(name).read_bytes().removeprefix(stored))["line"] == 7


SCHEMAS = {
    "young": {"type": "object", "properties": {"name": {"type": "string"}, "age": {"maximum": 30}}},
    "other": {"type": "object", "properties": {"city": {"type": "string"}}},
    "wider": {"type": "object", "properties": {"name": {}, "age": {"type": "number"}, "city": {}}},
}
PERSON = ["--schema", "person.json"]


@pytest.mark.parametrize(
    ("before", "now", "said"),
    [
        (PERSON, ["--schema", "young.json"], "/age"),
        (PERSON, ["--schema", "other.json"], "does not list /name"),
        (PERSON, ["--regex", ".*"], "It is JSON"),
        (PERSON, [], "It is a value"),
        ([], PERSON, "It is free text"),
        (["--regex", "yes"], ["--choice", "a", "--choice", "b"], "is not an option"),
        (["--regex", "yes"], PERSON, "does not satisfy"),
        (PERSON, ["--schema", "wider.json"], None),
        (PERSON, ["--schema", "other.json", "--extra-keys"], None),
        (["--regex", "yes"], ["--choice", "yes", "--choice", "no"], None),
    ],
)
def test_earlier_results_must_fit_the_present_constraint(generate_with, before, now, said):
    for name, schema in SCHEMAS.items():
        Path(f"{name}.json").write_text(json.dumps(schema))
    write_rows("a")
    assert generate_with(saying('{"name": "Ana", "age": 31}'), *JOB, *before).status == 0
    data = OUT.read_bytes()
    status, _, err = generate_with(saying("a"), *JOB, *now, "--resume")
    assert (status, OUT.read_bytes()) == (2 if said else 0, data) and (said or "1 result already") in err


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_earlier_calls_must_fit_the_present_tools(generate, name):
    write_rows("Weather in Oslo?")
    job = "--input", "rows.jsonl", "--output", name, "--tools", "tools.json", "--resume"
    assert generate(*job, "--tool-choice", "get_weather").status == generate(*job).status == 0
    tools = Path("tools.json").read_text()
    for old, new, said in (
        ("get_weather", "get_time", "tool that the job lacks"),
        ("city", "town", "is not valid"),
    ):
        Path("tools.json").write_text(tools.replace(old, new))
        status, _, err = generate(*job)
        assert status == 2 and said in err


TYPES = """
import datetime, decimal, pydantic, typing

class Bill(pydantic.BaseModel):
    code: typing.Annotated[str, pydantic.Field(pattern="^[a-z]+$"), pydantic.AfterValidator(str.upper)]
    net: decimal.Decimal = pydantic.Field(serialization_alias="before_tax")
    at: datetime.datetime = datetime.datetime(2024, 1, 31, 9)
    note: str | None = None

    @pydantic.computed_field
    def doubled(self) -> float:
        return float(self.net) * 2

class Other(pydantic.BaseModel):
    city: str = ""
"""


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_python_type_may_store_what_it_would_not_read(generate_with, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("bills.py").write_text(TYPES)
    job = "--input", "rows.jsonl", "--output", name, "--resume", "--schema"
    for rows in ["a"], ["a", "b"]:
        write_rows(*rows)
        outcome = generate_with(saying('{"code": "ab", "net": -1.50}'), *job, "bills.py:Bill")
        assert outcome.status == 0, outcome.err
    if name == "out.csv":
        assert Path(name).read_text().splitlines()[2].endswith(",AB,-1.50,2024-01-31T09:00:00,,-3.0,,,,stop")
    assert generate_with(saying("a"), *job, "bills.py:Other").status == 2


@pytest.mark.parametrize(
    ("rows", "change", "said"),
    [
        (["a", "c"], bytes, "line 2 has another digest"),
        (["a", None, "b"], bytes, "line 2 has another line"),
        (["a"], bytes, "line 2 is a result after the input's last row"),
        (["a", "b", "c"], lambda data: data + data, "line 3 has another line"),
        (["a", "b", "c"], lambda data: data + b"my notes", "line 3 is not the next result"),
        (["a", "b"], lambda data: data[:20] + b"\n" + data, "line 1 is not the next result"),
        (["a", "b"], lambda _: b'{"name": "Ana"}', "line 1 is not a result"),
        (["a", "b"], lambda data: data.decode().encode("utf-16"), "in UTF-8"),
    ],
)
def test_another_jobs_file_is_refused_and_left_as_it_is(generate_with, run, rows, change, said):
    write_rows("a", "b")
    generate_with(saying("a"), *JOB)
    OUT.write_bytes(data := change(OUT.read_bytes()))
    write_rows(*rows)
    for more, words in ([], "exists: add --resume"), (["--resume"], said):
        status, _, err = run("generate", "absent.gguf", *JOB, *more)
        assert (status, OUT.read_bytes()) == (2, data) and words in err


def test_of_two_jobs_on_one_file_the_later_to_write_stops():
    first, second = OutputFile(str(OUT)), OutputFile(str(OUT))
    first.write({"line": 1}, None)
    with pytest.raises(UsageError, match="other job"):
        second.write({"line": 1}, None)
    assert OUT.read_text() == '{"line": 1}\n'
