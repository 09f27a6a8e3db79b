import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bytegate.cli.output import OutputFile
from bytegate.cli.rows import read_rows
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
        left = OutputFile(str(OUT)).open(read_rows("rows.jsonl", None), resume=True)
        kept = data[:size].count(b"\n")
        assert ([row.prompt for row in left], results()) == (["a", "b"][kept:], whole[:kept]), size
    for cut in data[:5], data[:-1], data[:-9] + b"\0" * 9, data:
        OUT.write_bytes(cut)
        assert (generate_with(saying("é"), *arguments).status, results()) == (0, whole)


@pytest.mark.parametrize(("size", "kept"), [(190, 1), (400, 2), (-1, 3), (None, 4)])
def test_it_goes_on_from_the_lines_of_version_1(generate_with, size, kept):
    """Release 0.1.0 wrote that file, from the first five of these lines."""
    ages = {"id": "a", "prompt": "José is 31."}, None, {"id": 7, "prompt": None}, "Omar is 45."
    write_rows(*ages, {"id": "d", "prompt": "Eve is 9."}, "Bo is 1.")
    stored = Path(__file__).with_name("results_v1.jsonl").read_bytes()
    OUT.write_bytes(stored[:size])
    model = saying('{"name": "Bo", "age": 1}')
    status, _, err = generate_with(model, *JOB, "--schema", "person.json", "--resume")
    assert OUT.read_bytes().splitlines()[:kept] == stored.splitlines()[:kept]
    assert [record["line"] for record in results()] == [1, 3, 4, 5, 6]
    assert (status, results()[-1]["value"]["name"]) == (1, "Bo") and f"{kept} result" in err
    write_rows({"id": "b", "prompt": "José is 31."})
    assert "has another id" in generate_with(model, *JOB, "--resume").err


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
    first.write({"line": 1})
    with pytest.raises(UsageError, match="other job"):
        second.write({"line": 1})
    assert OUT.read_text() == '{"line": 1}\n'
