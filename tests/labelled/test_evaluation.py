import datetime
import json
import random
from decimal import Decimal
from xml.etree import ElementTree

import numpy as np
import pytest
from pydantic import AliasChoices, BaseModel, Field, SecretStr

import bytegate
from bytegate.labelled.evaluation import Answer, Score
from bytegate.requests.results import Failure
from scripted import saying


class Home(BaseModel):
    city: str
    zip: str | None = None


class Person(BaseModel):
    name: str
    age: int | None = None
    home: Home | None = None
    pets: list[str] = []


def report_of(output, *pairs, **options):
    results = [found if isinstance(found, Failure) else bytegate.Result(value=found) for _, found in pairs]
    return bytegate.Report([("text", label) for label, _ in pairs], results, output, **options)


def score_of(*pairs):
    return Score(Answer(0, "", None, None, confidence, is_right) for confidence, is_right in pairs)


def test_each_field_counts_what_is_right_missed_and_invented():
    faro = Home(city="Faro")
    report = report_of(
        Person,
        ({"name": "Ana", "age": 31, "pets": ["cat", "dog"]}, Person(name="Ana", pets=["cat", "eel", "eel"])),
        (Person(name="Bo"), Person(name="Bob", age=2, home=faro)),
        (Person(name="Eve", home=faro), Person(name="Eve", home=faro)),
        (Person(name="Omar"), Failure(error=bytegate.Truncated("Too long."))),
    )
    assert {at: (s.accuracy, s.missed, s.invented, s.f1) for at, s in report.fields.items()} == {
        "/name": (0.5, 1, 0, 4 / 7),
        "/age": (0.25, 1, 1, 0),
        "/home/city": (0.5, 0, 1, 2 / 3),
        "/home/zip": (0.75, 0, 0, None),
        "/pets": (0.5, 1, 2, 2 / 5),
    }
    assert [*report.fields] == ["/name", "/age", "/home/city", "/home/zip", "/pets"]
    assert (report.overall.accuracy, report.whole_rows.accuracy) == (0.5, 0.25)
    assert report.mistakes[0][:4] == (0, "/age", 31, None) and len(report.mistakes) == 10
    assert "4 rows, of which 1 failed" in str(report) and "Too long." in str(report)


@pytest.mark.parametrize(
    ("output", "label", "found", "is_right"),
    [
        (str, "Acme Holdings fibre", "Acme\nHoldings\xa0ﬁbre", True),
        (str, "Acme", "ACME", False),
        (str, "102", "10²", False),
        (str, 'O\'Neil said "no", 1-2', "O’Neil said “no”, 1–2", True),
        (str, "5'", '5"', False),
        (str, "hypertension", "hyper-\ntension", True),
        (str, "hypertension", "hyper\xadtension", True),
        (list[str], ["well-known", "an-\r\n  other"], ["well-\nknown", "another"], True),
        (str, "well- known", "well-\nknown", True),
        (str, "resign", "re-sign", False),
        (str, "1213", "12-\n13", False),
        (Decimal, 9.1, Decimal("9.10"), True),
        (datetime.date, "2024-01-31", datetime.date(2024, 1, 31), True),
        (int | bool, 1, True, False),
        (int, np.int64(3), 3, True),
        (bool, np.True_, True, True),
        (list[float], np.array([0.1], np.float32), [0.1], True),
        (SecretStr, SecretStr("a"), SecretStr("a"), True),
        (SecretStr, SecretStr("a"), SecretStr("b"), False),
        (int | str, 1, "1", False),
        (set[str], ["b", "a"], {"a", "b"}, True),
        ({"type": "array", "uniqueItems": True}, ["b", "a"], ["a", "b"], True),
        (tuple[int, int], (255, 0), (0, 255), False),
        ({"type": "array"}, [{"a": 1, "b": None}], [{"a": 1.0}], True),
        (bytegate.regex("[a-z]+"), "a", "a", True),
    ],
)
def test_values_that_say_the_same_are_right(output, label, found, is_right):
    assert report_of(output, (label, found)).fields[""].accuracy == is_right


@pytest.mark.parametrize(("label", "is_right"), [("The fee rose", True), ("The fee", False)])
def test_a_quotes_label_may_differ_from_its_source_as_an_example_may(label, is_right):
    report = saying('"The **fee** rose"').evaluate([("The **fee** rose today.", label)], bytegate.Quote)
    assert report.overall.accuracy == is_right


def test_a_field_that_a_dump_excludes_is_scored_and_stays_out_of_the_table():
    class Pet(BaseModel):
        kind: str = Field(exclude=True)

    class Owner(BaseModel):
        age: int = Field(exclude=True)
        name: str
        pets: list[Pet]

    label = {"age": 3, "name": "Ana", "pets": [{"kind": "cat"}]}
    rows = [("a", label), ("b", label | {"age": 4}), ("c", label | {"pets": [{"kind": "dog"}]})]
    report = saying(json.dumps(label)).evaluate(rows, Owner)
    assert [each[:2] for each in report.mistakes] == [(1, "/age"), (2, "/pets")]
    assert report.mistakes[0].confidence and "age" not in bytegate.table(report.results)[0]


def test_secrets_are_compared_and_never_shown():
    class Login(BaseModel):
        key: SecretStr

    rows = [("a", {"key": "hunter2"}), ("b", Login(key="hunter2")), ("c", Login(key="hunter3"))]
    report = saying('{"key": "hunter2"}').evaluate(rows, Login)
    assert [each.row for each in report.mistakes] == [2]
    assert "hunter" not in f"{report} {report.html()} {bytegate.table(report.results)}"


def test_a_field_with_a_one_way_alias_keeps_its_confidence():
    class Inner(BaseModel):
        age: int = Field(serialization_alias="years")

    class Outer(BaseModel):
        name: str = Field(validation_alias="Name")
        inner: Inner = Field(validation_alias=AliasChoices("In", "in"))

    label = {"Name": "Ana", "In": {"age": 3}}
    report = saying('{"Name": "Ana", "In": {"age": 3}}').evaluate([("a", label)], Outer)
    [result] = report.results
    wanted = [result.fields[at].confidence for at in ("/Name", "/In/age")]
    assert [each.confidence for each in report.overall.answers] == wanted and all(wanted)
    assert bytegate.table(result)[0]["inner.years:confidence"] == wanted[1]


def test_the_interval_and_the_auroc_are_the_textbooks():
    assert score_of(*[(None, n < 81) for n in range(263)]).interval == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )
    assert score_of((0.1, False), (0.4, False), (0.35, True), (0.8, True)).auroc == 0.75
    assert (score_of((0.5, False), (0.5, True)).auroc, score_of((0.5, True)).auroc) == (0.5, None)


def test_a_threshold_needs_enough_rows_and_never_parts_a_tie():
    wrong = [(0.1, False)] * 5
    assert score_of(*[(0.9, True)] * 18, *wrong).threshold(0.95) is None
    score = score_of(*[(0.9, True)] * 19, (0.1, True), *wrong, (None, True))
    assert (score.threshold(0.95), score.kept(0.95), score.kept(0.7)) == (0.9, 19, 25)
    with pytest.raises(bytegate.UsageError, match="share below 1"):
        score.threshold(95)


def test_a_threshold_holds_on_rows_that_it_has_not_seen():
    dice = random.Random(0)

    def rows(count):
        return [(odds, dice.random() < odds) for odds in (dice.random() ** 0.2 for _ in range(count))]

    kept = []
    for _ in range(200):
        if threshold := score_of(*rows(100)).threshold(0.9):
            kept += [is_right for odds, is_right in rows(100) if odds >= threshold]
    assert len(kept) > 10_000 and sum(kept) / len(kept) == pytest.approx(0.9, abs=0.01)


ROWS = [("Ana is 31.", {"name": "Ana"}), ("ana is  31.", {"name": "Ana"}), ("Bo is 2.", {"name": "Bo"})]


@pytest.mark.parametrize("examples", [ROWS, bytegate.nearest(ROWS)])
def test_a_row_is_never_its_own_example(examples):
    report = saying('{"name": "Eve"}').evaluate(ROWS, Person, examples=examples)
    shown = [[result.prompt_text.count(f'"{name}"') for name in ("Ana", "Bo")] for result in report.results]
    assert shown == [[0, 1], [0, 1], [2, 0]]


def test_a_row_may_have_messages_and_is_still_not_its_own_example():
    rows = [([{"role": "user", "content": text}], value) for text, value in ROWS]
    report = saying('{"name": "Bo"}').evaluate(rows, Person, examples=ROWS[1:])
    assert [each.row for each in report.mistakes] == [0, 1]
    assert ['"Bo"' in result.prompt_text for result in report.results] == [True, True, False]
    with pytest.raises(bytegate.UsageError, match=r"rows\[0\] has an image or messages"):
        bytegate.nearest(rows)


def test_a_row_never_votes_for_itself():
    rows = [(word, "ab"[index % 2]) for index, word in enumerate(["lamp", "desk", "book", "coat"] * 3)]
    report = saying("c").evaluate(rows, bytegate.choice([*"abc"]), examples=bytegate.nearest(rows))
    assert all(each.probabilities["a"] == each.probabilities["b"] for each in report.results)


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        ([*ROWS, ("Eve", {"age": 9})], {}, r"rows\[3\] has a value"),
        ([(" ", {"name": "Eve"})], {}, r"rows\[0\] has no text"),
        (ROWS, {"examples": [("Eve", 9)]}, r"examples\[0\] has a value"),
    ],
)
def test_a_fault_in_the_labels_is_an_error_and_no_score(rows, options, said):
    model = saying("{}")
    with pytest.raises(bytegate.UsageError, match=said):
        model.evaluate(rows, Person, **options)
    assert not model.runtime.passes


def test_the_views_keep_text_as_text_and_say_when_rows_are_too_few():
    key, model = "<b>\x1b", saying('{"<b>\\u001b": "x"}')
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    report = model.evaluate([("a", {key: "<script>\u202e"}), ("b", {key: "X"})], schema, normalize=str.lower)
    assert report.overall.accuracy == 0.5 and "too few rows" in str(report)
    assert str(report).replace("\n", "").isprintable()
    page = ElementTree.fromstring(report._repr_html_())
    assert page.find("svg") is not None and not {"b", "script"} & {each.tag for each in page.iter()}
    assert "<script>" in "".join(page.itertext())


def test_the_threshold_that_is_printed_keeps_the_rows_that_it_says():
    report = report_of(int, (1, 1))
    report.fields[""] = score_of(*[(0.999876, True)] * 19, (0.99981, False))
    assert str(report).splitlines()[1].split()[-3:] == ["0.99987", "19", "(95%)"]


def test_a_real_model_is_measured(model):
    class Named(BaseModel):
        name: str
        age: int

    rows = [("Ana is 31.", Named(name="Ana", age=31)), ("Omar is 45.", Named(name="Omar", age=54))]
    report = model.evaluate(rows, Named)
    assert [each[:4] for each in report.mistakes] == [(1, "/age", 54, 45)]
    assert report.mistakes[0].confidence == report.results[1].fields["/age"].confidence > 0.5


def test_the_names_of_rows_may_be_an_array_and_must_be_one_for_each():
    report = report_of(int, (1, 1), (1, 2))
    assert "b.txt" in report.text(names=np.array(["a.txt", "b.txt"]))
    with pytest.raises(bytegate.UsageError, match="2 rows and 1 names"):
        report.html(names=["a.txt"])
