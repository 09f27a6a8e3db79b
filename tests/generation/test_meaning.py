"""The mask never changes what the model means: other spellings, repeats, refusals and loops."""

import datetime
import json
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field, create_model

import bytegate
from bytegate import Repeating
from bytegate.decoding.runtime import PassCosts
from bytegate.hosts.llama_processor import LlamaProcessor
from scripted import meaning, random_model, saying, scripted_model, writing
from support import byte_vocab

AGE = Annotated[int, Field(le=120)]
COLOUR = Literal["red", "green", "blue"]
SENTENCES = [
    'Click "Save" to keep the file.',
    '"Hello," she said.',
    '"This is by far the longest thing that I have said," she said.',
    'She said "yes", then "no"',
    'A 5" disk, and a 3" one.',
    'Run f("x") or g(y="z").',
    "Roses are red\nViolets are\tblue",
    r"C:\Users\ana\new.txt",
    r"C:\temp\bin",
    r"Match \d+ or \w.",
    r"\\server\files\new",
    r"Open docs\new.py or src\test.",
    r"It's \frac{a}{b} \times \nu",
    'Er sagte "Grüße" und ging.',
]


def record(**fields):
    return create_model("Record", **{name: (kind, ...) for name, kind in fields.items()})


def answer(model, prompt, output, **options):
    """A stream and a whole call must agree."""
    result, chunks = model.generate(prompt, output, **options), list(model.stream(prompt, output, **options))
    assert "".join(chunk.text for chunk in chunks) == result.text == model.vocab.decode(result.tokens)
    return result


def overruled(result):
    return [pointer for pointer, field in result.fields.items() if field.overruled]


@pytest.mark.parametrize("sentence", SENTENCES)
@pytest.mark.parametrize("frame", ['{"s": "%s"}', '{"s": "%s", "n": 1}', '["%s", "b"]', '"%s"'])
def test_text_that_the_model_does_not_escape_is_escaped_for_it(vocab, sentence, frame):
    output = {"{": record(s=str, n=int) if "n" in frame else record(s=str), "[": list[str], '"': str}[
        frame[0]
    ]
    result = answer(meaning(frame % sentence, vocab), f"Copy this: {sentence}\n", output)
    assert json.loads(result.text) == json.loads(frame % json.dumps(sentence)[1:-1])
    assert overruled(result) == []


PARTS = [
    "Click",
    '"Save"',
    '5"',
    r"C:\temp\new",
    r"\d",
    "\n",
    "\r\n",
    "\t",
    "é",
    "x:",
    "a=",
    "(",
    "it's",
    "007",
]
PROMPTS = [
    json.dumps,
    repr,
    "\n".join,
    lambda texts: json.dumps(json.dumps(texts)),
    lambda texts: " and ".join(f'"{text}"' for text in texts),
    lambda texts: ",".join('"' + text.replace('"', '""') + '"' for text in texts),
]


@pytest.mark.parametrize("show", PROMPTS)
@given(texts=st.lists(st.lists(st.sampled_from(PARTS), max_size=4).map(" ".join), min_size=1, max_size=3))
def test_a_model_that_escapes_by_itself_is_left_alone(vocab, show, texts):
    model = writing(json.dumps(texts, ensure_ascii=False), vocab, costs=PassCosts(0.6, 1.05, 0.1))
    result = answer(model, f"Copy: {show(texts)}", list[str], max_tokens=200)
    assert (result.value, overruled(result)) == (texts, [])


@pytest.mark.parametrize(
    ("prompt", "value"),
    [
        (r"Copy: 'one\ntwo\tthree'", "one\ntwo\tthree"),
        (r'{"code": "for i in x:\nprint(i)"}', "for i in x:\nprint(i)"),
        (r'{"text": "A:\nThe end"}', "A:\nThe end"),
        (r"Reply with hello\nworld", "hello\nworld"),
        (r"Indent the notes of C:\temp", "\t notes"),
        (r"Write caf\u00e9", "café"),
        ('He said "5" " today', '5" '),
        ('Row: "a","""Click"', '"Click'),
    ],
)
def test_what_only_looks_like_a_slip_is_left_alone(vocab, prompt, value):
    assert answer(writing(json.dumps(value), vocab), prompt, str, max_tokens=40).value == value


@pytest.mark.parametrize(
    ("prompt", "text", "fields", "value"),
    [
        ("It is 12,500.", '{"n": 12,500}', {"n": int}, {"n": 12500}),
        ("It is 1,234,567.5", '{"n": 1,234,567.5, "m": 2}', {"n": float, "m": int}, {"n": 1234567.5, "m": 2}),
        ("12,500", '{"n": 12, "m": 500}', {"n": int, "m": int}, {"n": 12, "m": 500}),
        ("1,200 and 3,450", '{"n": [1,200, 3,450]}', {"n": list[int]}, {"n": [1200, 3450]}),
        ("101,205,307", '{"n": [101,205,307]}', {"n": list[int]}, {"n": [101, 205, 307]}),
        ("It is -250.", '{"n": -250"}', {"n": str}, {"n": "-250"}),
        ("9,876,543,210,123", '{"n": 9,876,543,210,123}', {"n": int}, {"n": 9876543210123}),
        ("Agent 007", '{"n": 007}', {"n": int}, {"n": 7}),
        ("At 09:00, none", '{"n": 0}', {"n": int}, {"n": 0}),
        ("Hi", '{"n": None}', {"n": int | None}, {"n": None}),
        ("Hi", '{"n": False}', {"n": bool}, {"n": False}),
        ("Hi", '{"n": 31\n}', {"n": int}, {"n": 31}),
        ("Hi", '{"ids": [101, 205, 101, 307]}', {"ids": set[int]}, {"ids": [101, 205, 307]}),
        ("Hi", '{"ids": [1, 2, 1]}', {"ids": set[int]}, {"ids": [1, 2]}),
        ("Hi", '{"ids": [1, 1, 10, 1, 2]}', {"ids": set[int]}, {"ids": [1, 10, 2]}),
        ("Hi", '{"ids": [1, 1, 2]}', {"ids": list[int]}, {"ids": [1, 1, 2]}),
        ("Hi", '{"c": ["red", "blue", "red", "green"]}', {"c": set[str]}, {"c": ["red", "blue", "green"]}),
        ("Hi", '{"c": ["red", "blue", "red"]}', {"c": set[COLOUR]}, {"c": ["red", "blue"]}),
        ("Hi", '{"c": ["red", "red", "blue"]}', {"c": set[COLOUR]}, {"c": ["red", "blue"]}),
        ("Hi", '{"c": [[1, 2], [1, 2], [1, 3]]}', {"c": set[tuple[int, int]]}, {"c": [[1, 2], [1, 3]]}),
        ("Hi", '{"d": {"Ana": 3, "Ana": 5, "Eve": 6}}', {"d": dict[str, int]}, {"d": {"Ana": 3, "Eve": 6}}),
        ("Hi", '{"d": {"a": [1], "a": [2, 3]}}', {"d": dict[str, list[int]]}, {"d": {"a": [1]}}),
    ],
)
def test_the_value_is_the_one_that_the_model_means(vocab, prompt, text, fields, value):
    result = answer(meaning(text, vocab), prompt, record(**fields))
    assert (json.loads(result.text), overruled(result)) == (value, [])


def test_a_full_stop_after_a_number_is_no_decimal_point(vocab):
    assert answer(meaning("31.", vocab), "Hi", float).value == 31


def test_the_model_reads_no_mark_twice_after_a_repeat(vocab):
    model = writing('{"c": ["a", "a"], "n": 1}', vocab)
    assert model.generate("Hi", record(c=set[str], n=int)).text == '{"c": ["a"], "n": 1}'
    assert vocab.decode(max(model.runtime.slots, key=len)).endswith('["a", "a"], "n": 1')


@pytest.mark.parametrize("date", ["7 July 2021", "07/07/2021", "July 7, 2021"])
def test_a_date_in_another_order_begins_with_its_year(vocab, date):
    own, iso = (writing(json.dumps(text), vocab).runtime.score for text in (date, "2021-07-07"))
    model = scripted_model(
        lambda ids: (iso if '"2021-' in vocab.decode(ids) else own)(ids), vocab, vocab.chat_template
    )
    assert answer(model, f"Invoice 2041 of {date}", datetime.date).text == '"2021-07-07"'
    assert answer(model, date, Annotated[str, Field(max_length=6)]).value[:5] != "2021-"


def test_the_arguments_of_a_call_are_mended_too(vocab):
    def save(path: str, ids: set[int]): ...

    text = '<tool_call>[{"name": "save", "arguments": {"path": "C:\\Users", "ids": [7, 7, 8]}}]</tool_call>'
    model = meaning(text, vocab)
    [call] = model.chat("Save it.", tools=[save], tool_choice="save").tool_calls
    assert call.arguments == {"path": "C:\\Users", "ids": {7, 8}}


@pytest.mark.parametrize(
    ("text", "fields", "pointers"),
    [
        ('{"age": 150}', {"age": AGE}, ["/age"]),
        ('{"age": 31}', {"age": AGE}, []),
        ('{"a": 1, "age": 150, "b": 2}', {"a": int, "age": AGE, "b": int}, ["/age"]),
        ('{"a": 1, "age": -4}', {"a": int, "age": Annotated[int, Field(ge=0)]}, ["/age"]),
        ('{"n": 12.5, "b": 2}', {"n": int, "b": int}, ["/n"]),
        ('{"s": "one two three", "b": 2}', {"s": Annotated[str, Field(max_length=7)], "b": int}, ["/s"]),
        ('{"s": "one two"}', {"s": Annotated[str, Field(max_length=7)]}, []),
        ('{"c": "purple"}', {"c": COLOUR}, ["/c"]),
        ('{"l": [1, 2, 3]}', {"l": Annotated[list[int], Field(max_length=2)]}, ["/l/1"]),
        ('{"l": ["a", "b", "c"]}', {"l": Annotated[list[str], Field(max_length=2)]}, ["/l/1"]),
        ('{"l": ["a"\n]\n}', {"l": list[str]}, []),
    ],
)
def test_the_result_says_where_the_constraint_overruled_the_model(vocab, text, fields, pointers):
    result = answer(meaning(text, vocab), "Hi", record(**fields), max_tokens=60, on_limit="close")
    assert overruled(result)[:1] == pointers  # After that, this model has lost its place.


@pytest.mark.parametrize(("text", "most", "value"), [("150", 100, 15), ("85", 1, 0.85), ("100e-6", 1, 1e-4)])
@pytest.mark.parametrize("frame", ["%s", "[%s]"])
def test_a_number_out_of_bounds_gets_no_exponent_of_ours(vocab, frame, text, most, value):
    number = Annotated[float, Field(ge=0, le=most)]
    result = answer(meaning(frame % text, vocab), "Hi", number if frame == "%s" else tuple[number])
    [field] = result.fields.values()
    assert (field.value, field.overruled) == (value, value != float(text)) and len(result.text) < 9


def test_a_bare_value_is_overruled_too(vocab):
    assert meaning("150", vocab).generate("Hi", AGE).fields[""].overruled
    assert meaning("150", vocab).generate("It is 150.", bytegate.regex(r"\d\d")).fields[""].overruled
    assert not meaning("15 years", vocab).generate("Hi", AGE).fields[""].overruled


def test_fields_has_every_leaf():
    result = saying('{"a/b": [1, {"c": "x"}], "d": []}').generate("Hi", {"type": "object"})
    assert {key: field.value for key, field in result.fields.items()} == {
        "/a~1b/0": 1,
        "/a~1b/1/c": "x",
        "/d": [],
    }


@pytest.mark.parametrize(
    ("prompt", "fields", "value"),
    [
        ('Copy this sentence exactly: Click "Save" to keep the file.', {"sentence": str}, SENTENCES[0]),
        ("Ana is 31.", {"age": str}, "31"),
        ("Date: 28.02.2024", {"date": datetime.date}, datetime.date(2024, 2, 28)),
        ("The order ids are 101, 205, 101, 307.", {"ids": set[int]}, {101, 205, 307}),
    ],
)
def test_a_real_model_gets_what_it_copies(model, prompt, fields, value):
    assert dict(model(prompt, record(**fields))) == dict.fromkeys(fields, value)


def test_a_value_that_was_begun_wrongly_is_begun_again():
    odds = {
        b"": {"7": 0.8, "2": 0.2},
        b"7": {" ": 0.99},
        b"2": {"0": 0.9},
        b"20": {"2": 0.9},
        b"202": {"1": 0.9},
    }

    def score(ids):
        logits = np.full(257, -15.0)
        for character, odd in odds.get(bytes(ids[1:]), {}).items():
            logits[ord(character)] = np.log(odd)
        return logits

    result = answer(scripted_model(score), [0], bytegate.regex(r"\d{4}"))
    assert (result.value, overruled(result)) == ("2021", [""])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('"Click "Save" now"', 'Click "Save" now'),
        ('"a\nb"', "a\nb"),
        ('"C:\\Users\\temp"', "C:\\Users\\temp"),
    ],
)
def test_a_hosts_loop_gets_the_escapes_too(llm, vocab, text, value):
    score = meaning(text, vocab).runtime.score
    ids = vocab.encode(f"Copy: {value}\n<|im_start|>", special=True)
    start = len(ids)
    with LlamaProcessor(llm, vocab, str) as processor:
        while ids[-1] not in vocab.eos_ids:
            ids.append(int(processor(np.array(ids, np.intc), score(ids).astype(np.float32)).argmax()))
    assert processor.parse(ids[start:]) == value


def looping(start, round, **options):
    text = (start + round * 1000).encode()
    return scripted_model(lambda ids: np.eye(257)[text[len(ids) - ids.index(0) - 1]] * 20, **options)


@pytest.mark.parametrize(
    ("output", "start", "round"),
    [
        (list[str], '["a", ', '"museum", '),
        (str, '"', "It is big. It is old. "),
        (list[dict], "[", '{"id": 1, "ok": true}, '),
        (None, "Well: ", "ha"),
    ],
)
def test_a_loop_is_noticed_quickly(output, start, round):
    model = looping(start, round)
    with pytest.raises(Repeating, match="allow_repeats=True") as raised:
        model.generate([1, 0], output)
    assert len(raised.value.text) < 200 and round.strip('", ')[:2] in str(raised.value)
    assert isinstance(raised.value, bytegate.Truncated)
    with pytest.raises(bytegate.Truncated, match="400 tokens"):
        model.generate([1, 0], output, allow_repeats=True, max_tokens=400)


def test_closing_cuts_the_loop_out():
    result = answer(looping('["a", ', '"museum", '), [1, 0], list[str], on_limit="close")
    assert (result.value, result.finish_reason) == (["a", "museum"], "closed")


def test_repetition_that_the_prompt_holds_is_no_loop():
    text = json.dumps([{"name": "pear", "n": 12}] * 20)
    model = scripted_model(lambda ids: np.eye(257)[text.encode()[len(ids) - ids.index(0) - 1]] * 20)
    assert len(model([*b"12 pear; " * 20, 0], list[dict])) == 20
    with pytest.raises(Repeating):
        model([*b"12 pear", 0], list[dict])


@pytest.mark.parametrize(
    "output",
    [
        {"type": "array", "items": {"type": "integer"}, "minItems": 150, "maxItems": 150},
        bytegate.regex(r"\[(7, ){200}"),
    ],
)
def test_repetition_that_the_constraint_demands_is_no_loop(output):
    assert looping("[", "7, ").generate([1, 0], output).text.count("7") >= 150


def test_an_output_that_needs_no_repair_takes_no_more_passes():
    model = saying('{"s": "ab", "n": 12}', byte_vocab())
    result = model.generate([0], record(s=str, n=int))
    assert len(model.runtime.passes) == sum(step.source == "sampled" for step in result.steps)
    assert random_model(0)("Hi", bytegate.regex("[a-z]{500}"))
