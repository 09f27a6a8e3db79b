import csv
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bytegate
from bytegate.cli.output import OutputFile
from bytegate.cli.rows import Reader
from bytegate.cli.tables import Table
from bytegate.requests.results import Result
from scripted import saying

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}


def record(*optional, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [k for k in properties if k not in optional],
    }


def job(schema, *rows, output="out.csv"):
    Path("schema.json").write_text(json.dumps(schema))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "--schema", "schema.json", "--input", "rows.jsonl", "--output", output


def table(name="out.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if name.endswith("tsv") else ","))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_a_real_models_fields_are_columns_and_a_failed_row_has_its_error(generate, name):
    rows = {"id": 7, "prompt": "José is 31.", "shop": "Faro"}, {"prompt": None}
    arguments = job(json.loads(Path("person.json").read_text()), *rows, output=name)
    assert generate(*arguments, "--keep", "shop", "--logprobs").status == 1
    good, bad = table(name)
    wanted = {"line": "1", "id": "7", "shop": "Faro", "name": "José", "age": "31", "error": ""}
    assert good.items() >= wanted.items()
    assert 0.5 < float(good["age:confidence"]) <= 1
    assert (bad["name"], bad["error"]) == ("", "The prompt is empty: give it some text.")
    status, _, err = generate(*arguments, "--keep", "shop", "--logprobs", "--resume")
    assert (status, table(name)) == (1, [good, bad]) and "2 results already" in err


def test_objects_are_split_and_no_column_hides_another(generate_with):
    schema = record("note", id=TEXT, home=record(city=TEXT), pets={"type": "array"}, note=TEXT, error=NULL)
    value = {"id": "90210", "home": {"city": "Faro"}, "pets": ["cat"], "error": None}
    assert generate_with(saying(json.dumps(value)), *job(schema, {"id": "a", "prompt": "Go"})).status == 0
    wanted = {
        "id": "a",
        "value.id": "90210",
        "home.city": "Faro",
        "pets": '["cat"]',
        "note": "",
        "value.error": "",
    }
    assert table()[0].items() >= wanted.items()


def test_a_bare_value_and_free_text_have_one_column(generate_with):
    job({}, "Go")
    for name, more in ("value", ["--regex", "=1"]), ("text", []):
        arguments = "--input", "rows.jsonl", "--output", f"{name}.csv", "--resume", *more
        assert [generate_with(saying("=1"), *arguments).status for _ in range(2)] == [0, 0]
        assert [row[name] for row in table(f"{name}.csv")] == ["'=1"]


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\n-A1", "＝1", "'a"]
)
def test_text_never_becomes_a_formula_and_numbers_stay_numbers(generate_with, text):
    schema, value = record(**{"=key": TEXT, "n": NUMBER}), {"=key": text, "n": -1.5}
    arguments = *job(schema, {"id": text, "prompt": "Go", "@": "-3.5"}), "--keep", "@", "--resume"
    for _ in range(2):
        assert generate_with(saying(json.dumps(value, ensure_ascii=False)), *arguments).status == 0
    [row] = table()
    assert (row["id"], row["'=key"], row["n"], row["'@"]) == (f"'{text}", f"'{text}", "-1.5", "-3.5")


TEXTS = st.sampled_from(["null", "1", "-1", "true", "{}", '"a"', " 1", "TRUE"]) | st.text(
    "a1'=-,;\"\t\r\n \0é", max_size=4
)
SCALARS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
ANY = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=3)
HOME = st.fixed_dictionaries({}, optional={"city": TEXTS | st.none()})
SHAPES = [
    (TEXT, TEXTS),
    ({}, ANY),
    ({"type": ["string", "array"]}, TEXTS | st.just([])),
    (record(a={"type": ["string", "null"]}), st.fixed_dictionaries({"a": TEXTS | st.none()})),
    (record("b", a={}, b=TEXT), st.fixed_dictionaries({"a": ANY}, optional={"b": TEXTS})),
    (
        record("home", home={"anyOf": [record("city", city={"type": ["string", "null"]}), NULL]}),
        st.fixed_dictionaries({}, optional={"home": HOME | st.none()}),
    ),
    (
        {"anyOf": [record(a=NULL), record(b=record(c=TEXT)), TEXT]},
        st.just({"a": None}) | st.builds(lambda c: {"b": {"c": c}}, TEXTS) | TEXTS,
    ),
    (
        record(a=TEXT) | {"additionalProperties": True},
        st.fixed_dictionaries({"a": TEXTS}, optional={"b": ANY}),
    ),
    (
        record("next", next={"$ref": "#"}),
        st.recursive(st.just({}), lambda inner: st.fixed_dictionaries({"next": inner})),
    ),
]


@pytest.mark.parametrize(("schema", "values"), SHAPES)
@settings(derandomize=True)
@given(data=st.data())
def test_a_row_reads_back_as_exactly_its_value(schema, values, data):
    value = data.draw(values)
    format = Table(data.draw(st.sampled_from(",\t")), ["line"], bytegate.json_schema(schema), [], False)
    read = format.read(format.write({"line": 1, "value": value}, Result()))["value"]
    assert json.dumps(read, sort_keys=True) == json.dumps(value, sort_keys=True)


def test_a_cut_at_any_byte_loses_and_doubles_no_row(generate_with):
    schema, value = record(a=TEXT), json.dumps({"a": 'é\n2,"'}, ensure_ascii=False)
    arguments = *job(schema, "a", {"id": "x\n", "prompt": None}, "c"), "--resume"
    generate_with(saying(value), *arguments)
    data = Path("out.csv").read_bytes()
    format = Table(",", Reader().labels, bytegate.json_schema(schema), [], False)
    kept = []
    for size in range(len(data) + 1):
        Path("out.csv").write_bytes(data[:size] + b"\0" * (size % 2))
        left = [
            row.prompt for row in OutputFile("out.csv", format).open(Reader().rows("rows.jsonl"), True, len)
        ]
        kept.append(len(table()))
        assert left == ["a", None, "c"][kept[-1] :] and data.startswith(Path("out.csv").read_bytes())
        if size % 20 == 0:
            generate_with(saying(value), *arguments)
            assert Path("out.csv").read_bytes() == data
    assert kept == sorted(kept) and kept[-2:] == [2, 3]


@pytest.mark.parametrize(
    ("schema", "rows", "change", "said"),
    [
        (record(b=NUMBER), ["a"], bytes, "line 1 has other columns"),
        (record(a=NUMBER | {"maximum": 4}), ["a"], bytes, "line 2 has a result that this job does not allow"),
        (record(a=NUMBER), ["b"], bytes, "line 2 has another digest"),
        (record(a=NUMBER), ["a"], lambda data: data.replace(b",5,", b",five,"), "does not allow"),
        (record(a=NUMBER), ["a", "b"], lambda data: data + b"my notes", "line 3 is not the next result"),
        (record(a=NUMBER), ["a"], lambda _: b"my notes", "line 1 has other columns"),
    ],
)
def test_another_jobs_table_is_refused_and_left_as_it_is(generate_with, run, schema, rows, change, said):
    generate_with(saying('{"a": 5}'), *job(record(a=NUMBER), "a"))
    Path("out.csv").write_bytes(data := change(Path("out.csv").read_bytes()))
    status, _, err = run("generate", "absent.gguf", *job(schema, *rows), "--resume")
    assert (status, Path("out.csv").read_bytes()) == (2, data) and said in err
