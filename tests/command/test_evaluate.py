import json
from pathlib import Path

import pytest
from pydantic import BaseModel

import bytegate
from bytegate.cli.rows import Reader
from bytegate_grammars.errors import UsageError
from scripted import saying

LABELS = "Text;Name;Age\nAna is 31.;ana;31\nOmar is 45.;Omar;45\n"
JOB = "labels.csv", "--schema", "person.json", "--field", "text"


class Home(BaseModel):
    city: str
    zip: str | None


class Guest(BaseModel):
    id: str
    paid: bool | None
    home: Home | None
    pets: list[str]
    note: str = "none"


class Amount(BaseModel):
    value: int


def labels(text, output):
    Path("a.csv").write_text(text)
    return [value for _, value in Reader().examples("a.csv", bytegate.json_schema(output))]


def test_a_table_may_have_a_column_for_each_field():
    text = (
        'prompt,ID,paid,home.city,home.zip,pets,note,mine\na,007,TRUE,Faro,,"[""cat""]",\'Tis,x\nb,12,,,,,,'
    )
    assert labels(text, Guest) == [
        {"id": "007", "paid": True, "home": {"city": "Faro", "zip": None}, "pets": ["cat"], "note": "'Tis"},
        {"id": "12", "paid": None, "home": None, "pets": []},
    ]


@pytest.mark.parametrize(
    ("text", "output", "value"),
    [
        ("prompt,value\na,3", Amount, {"value": 3}),
        ('prompt,value\na,"{""value"": 3}"', Amount, {"value": 3}),
        ("prompt,value\na,", int | None, None),
        ("prompt,city,value.city,zip\na,x,'=Faro,8000", Home, {"city": "=Faro", "zip": "8000"}),
        ('prompt,value\na,"{""city"": ""Faro"", ""zip"": null}"', Home, {"city": "Faro", "zip": None}),
    ],
)
def test_other_forms_of_a_label(text, output, value):
    assert labels(text, output) == [value]


@pytest.mark.parametrize(
    ("text", "output", "said"),
    [
        ("prompt,city,postcode\na,Faro,8000", Home, r"line 2 .* no column for \['zip'\]"),
        ("prompt,city,zip\na,Faro", Home, "line 2 .* ends before its 'zip'"),
        ('prompt,value\na,3\nb,"1,5"', Amount, "line 3 has a value .*1,5"),
    ],
)
def test_a_label_that_could_be_misread_is_refused(text, output, said):
    with pytest.raises(UsageError, match=said):
        labels(text, output)


def test_a_table_of_results_reads_back_as_labels(generate_with):
    value = {"id": "=1", "paid": False, "home": None, "pets": ["cat"], "note": ""}
    Path("guest.json").write_text(json.dumps(Guest.model_json_schema()))
    Path("rows.csv").write_text("id,prompt\n7,Hello")
    job = "--schema", "guest.json", "--input", "rows.csv", "--keep", "prompt", "--output", "out.csv"
    assert generate_with(saying(json.dumps(value)), *job).status == 0
    assert Reader().examples("out.csv", bytegate.json_schema(Guest)) == [("Hello", value)]


@pytest.fixture
def evaluate(run, monkeypatch):
    Path("labels.csv").write_text(LABELS)
    monkeypatch.setattr(bytegate, "load", lambda *_, **__: saying('{"name": "Ana", "age": 31}'))
    return lambda *arguments: run("evaluate", "scripted", *arguments)


def test_the_report_names_the_lines_of_its_mistakes(evaluate):
    status, out, _ = evaluate(*JOB)
    assert status == 0 and "too few rows" in out
    assert [line.split()[:3] for line in out.splitlines() if '"ana"' in line] == [["line", "2", "/name"]]
    [report] = evaluate(*JOB, "--json", "--ignore-case", "--nearest", 1, "--precision", 0.5).records
    assert [(each["line"], each["expected"], each["found"]) for each in report["mistakes"]] == [
        (3, "Omar", "Ana"),
        (3, 45, 31),
    ]
    assert (report["rows"], report["fields"]["/age"]["accuracy"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (JOB[:1], "Say what the labels are"),
        ([*JOB, "--precision", "95"], "share below 1"),
        ([*JOB, "Who?"], "PROMPT does nothing without --input"),
        (JOB[:3], "no column 'prompt'"),
    ],
)
def test_what_cannot_be_measured_is_refused(evaluate, arguments, said):
    status, _, err = evaluate(*arguments)
    assert status == 2 and said in err


def test_labels_may_name_the_texts_of_a_folder(evaluate):
    Path("notes").mkdir()
    Path("notes/-a.txt").write_text("Ana is 31.")
    Path("a.csv").write_text("file,name,age\n'-a.txt,Ana,32")
    job = "a.csv", "Who?", "--schema", "person.json", "--input", "notes", "--field", "file", "--json"
    assert [each["field"] for each in evaluate(*job).records[0]["mistakes"]] == ["/age"]
    Path("notes/-a.txt").write_text("\n")
    assert "line 2 names notes/-a.txt, which is empty" in evaluate(*job).err


def test_the_prompt_that_is_shown_has_the_nearest_example(generate_with):
    Path("labels.csv").write_text(LABELS)
    model, job = saying('{"name": "Bo", "age": 45}'), ["Bo is 45.", "--examples", *JOB, "--show-prompt"]
    _, out, err = generate_with(model, *job, "--nearest", 1)
    assert out == '{"name": "Bo", "age": 45}\n' and '{"name": "Omar", "age": 45}' in err and "Ana" not in err
    assert generate_with(model, *job, "--nearest", 1, "--json").records[0]["prompt_text"] + "\n" == err
    assert "does nothing without --examples" in generate_with(model, "Go", "--nearest", 1).err
