"""What comes back where the model's own text is not valid: other spellings, repeats, refusals and loops."""

import datetime
import json
from decimal import Decimal
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import Field, create_model

import bytegate
from bytegate import Repeating
from bytegate.hosts.llamacpp import LlamaProcessor
from chat_formats import called, chat_format, tokens, tool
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
    "make \\\nall",
    r"Match \d+ or \w.",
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
    assert overruled(result) == [] and next(iter(result.fields.values())).repaired


@pytest.mark.parametrize(
    ("prompt", "value"),
    [
        (r"Copy: 'one\ntwo\tthree'", "one\ntwo\tthree"),
        (r'{"code": "for i in x:\nprint(i)"}', "for i in x:\nprint(i)"),
        (r'{"text": "A:\nThe end"}', "A:\nThe end"),
        (r"Reply with hello\nworld", "hello\nworld"),
        (r"Indent the notes of C:\temp", "\t notes"),
        (r"Write a.tsv with name\tage\nana\t31", "name\tage\nana\t31"),
        ('The file has username = "Ana Lopez"', "name = "),
        ('Change log.info(msg="Hi")', "log.info(msg="),
        (r"Write caf\u00e9", "café"),
        ('He said "5" " today', '5" '),
        ('Row: "a","""Click"', '"Click'),
    ],
)
def test_what_only_looks_invalid_is_left_alone(vocab, prompt, value):
    assert answer(writing(json.dumps(value), vocab), prompt, str, max_tokens=40).value == value


@pytest.mark.parametrize(
    ("prompt", "text", "fields", "value"),
    [
        ("It is 12,500.", '{"n": 12,500}', {"n": int}, {"n": 12500}),
        ("It is 1,234,567.5", '{"n": 1,234,567.5, "m": 2}', {"n": float, "m": int}, {"n": 1234567.5, "m": 2}),
        ("12,500", '{"n": 12, "m": 500}', {"n": int, "m": int}, {"n": 12, "m": 500}),
        ("Ports 80,443 and 8080", '{"n": [80,443,8080]}', {"n": list[int]}, {"n": [80, 443, 8080]}),
        ("101,205,307", '{"n": [101,205,307]}', {"n": list[int]}, {"n": [101, 205, 307]}),
        ("It is -250.", '{"n": -250"}', {"n": str}, {"n": "-250"}),
        ("9,876,543,210,123", '{"n": 9,876,543,210,123}', {"n": int}, {"n": 9876543210123}),
        ("Hi", '{"n": $1,250.50}', {"n": float}, {"n": 1250.5}),
        ("Hi", '{"n": "1,250.50"}', {"n": Decimal}, {"n": "1250.50"}),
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
    ],
)
def test_the_value_is_the_one_that_the_model_means(vocab, prompt, text, fields, value):
    result = answer(meaning(text, vocab), prompt, record(**fields))
    assert (json.loads(result.text), overruled(result)) == (value, [])


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        *[("1,000,000", int, 1_000_000), ("1 234", int, 1234), ("1e6", int, 1_000_000), ("1'234", int, 1234)],
        *[("1.000.000", int, 1_000_000), ("1.5e3", int, 1500)],
        *[("12,50", float, 12.5), ("1.234,56", float, 1234.56), ("1,250.50", float, 1250.5)],
    ],
)
@pytest.mark.parametrize("frame", ["%s", '{"n": %s}', '{"n": %s, "m": 2}'])
def test_a_number_is_read_to_its_end(vocab, frame, text, kind, value):
    output = kind if frame == "%s" else record(n=kind, m=int) if "m" in frame else record(n=kind)
    result = answer(writing(frame % text, vocab), "Hi", output)
    first, *others = result.fields.values()
    assert (first.value, first.overruled, first.repaired) == (value, False, text != "1e6")
    assert [(each.value, each.repaired) for each in others] == [(2, False)] * len(others)


@pytest.mark.parametrize(("liked", "value"), [("12.5", 12.5), ("12500", 12500)])
def test_the_models_odds_decide_between_two_readings(vocab, liked, value):
    own, other = (writing(f'{{"n": {text}}}', vocab).runtime.score for text in ("12,500", liked))
    model = scripted_model(lambda ids: own(ids) + other(ids) / 2, vocab, vocab.chat_template)
    assert answer(model, "Hi", record(n=float)).value.n == value


@pytest.mark.parametrize(
    ("text", "kind", "value", "pointer"),
    [
        ("[255, 0, 0, 128]", tuple[int, int, int], [255, 0, 0], "/2"),
        ('{"Ana": 3, "Ana": 5, "Eve": 6}', dict[str, int], {"Ana": 3, "Eve": 6}, "/Ana"),
        ("[true, false, true]", tuple[bool, bool], [True, False], "/1"),
        ('{"a": [1], "a": [2, 3]}', dict[str, list[int]], {"a": [1]}, "/a/0"),
        ('["Ana", "Bob", "Bob"]', list[bytegate.Quote], ["Ana", "Bob"], "/1"),
    ],
)
def test_only_a_set_drops_a_repeat_without_a_flag(vocab, text, kind, value, pointer):
    result = answer(writing(text, vocab), "Ana met Bob.", kind)
    assert (json.loads(result.text), overruled(result)) == (value, [pointer])


@pytest.mark.parametrize(
    ("text", "output", "repaired"),
    [
        ("1,000,000", bytegate.regex(r"\d+"), "1000000"),
        ("[1 234]", bytegate.json_schema(list[int], whitespace="flexible"), "[1 ,234]"),
        ('{"n": 1 234}', bytegate.json_schema(record(n=int), whitespace="flexible"), '{"n": 1234}'),
        ('["a"\n"b"]', list[str], '["a", "b"]'),
        ('{"s": "a "b", 3 times", "m": 2}', record(s=str, m=int), r'{"s": "a \"b\", 3 times", "m": 2}'),
    ],
)
def test_a_repair_keeps_all_that_the_model_wrote(vocab, text, output, repaired):
    result = answer(writing(text, vocab), "Hi", output, max_tokens=40)
    assert (result.text, overruled(result)) == (repaired, [])


@pytest.mark.parametrize(("text", "kind", "value"), [("12.9", int, 13), ("10", Literal[1, 2, 5], 5)])
def test_forced_text_cuts_no_number(vocab, text, kind, value):
    result = answer(writing(f'{{"n": {text}, "k": 1}}', vocab), "Hi", record(n=kind, k=int))
    assert (dict(result.value), overruled(result)) == ({"n": value, "k": 1}, ["/n"])


def test_a_limit_inside_a_repair_passes_off_no_shorter_number(vocab):
    with pytest.raises(bytegate.Truncated, match="max_tokens"):
        writing("1,000,000", vocab)("Hi", int, max_tokens=4)
    room = len(writing("", vocab).chat_format.render("Hi")) + 5
    with pytest.raises(bytegate.Truncated, match="n_ctx"):
        writing("1,000,000", vocab, n_ctx=room)("Hi", int, describe=False)


def test_a_drawn_token_is_repaired_as_the_favourite_is(vocab):
    one, two = (writing(text, vocab).runtime.score for text in ('["a"]', '["a","b"]'))

    def score(ids):
        return two(ids) if '"a",' in vocab.decode(ids) else np.maximum(one(ids) + 0.2, two(ids))

    results = scripted_model(score, vocab, vocab.chat_template).batch(
        ["Hi"] * 40, list[str], temperature=1, seed=0
    )
    assert {each.text for each in results} == {'["a"]', '["a", "b"]'}
    assert 10 <= sum(len(each.value) == 2 for each in results) <= 26


@pytest.mark.parametrize("text", ['{"s":"a","n":12}', r'{"s": "C:\Users", "n": 1,200}'])
def test_a_repaired_value_has_the_odds_of_the_models_own_text(vocab, text):
    result = meaning(text, vocab).generate("Hi", record(s=str, n=int), top_logprobs=1)
    assert all(step.top for step in result.steps) and result.fields["/n"].confidence > 0.9


def test_without_repair_there_is_only_the_mask(vocab):
    result = answer(writing("1,000", vocab), "Hi", Annotated[int, Field(le=9999)], repair=False)
    assert result.value != 1000 and {step.source for step in result.steps} <= {"sampled", "forced"}


def test_a_stray_backslash_makes_a_whole_path_literal(vocab):
    assert answer(writing(r'"\\server\share\new"', vocab), "Hi", str).value == r"\\server\share\new"


def test_a_full_stop_after_a_number_is_no_decimal_point(vocab):
    assert answer(meaning("31.", vocab), "Hi", float).value == 31


@pytest.mark.parametrize(
    ("text", "output", "start"),
    [
        ('{"a": "x", "b": "y" ,"a": "Leeds" ,"a": "York"}', record(a=str, b=str), '{"a": "x", "b": "y"}'),
        ('{"a": "x" ,"a": "Leeds"}', record(a=str, b=int), '{"a": "x", "b": '),
        ('["Ana" ,"Ana" ,"Bob"]', Annotated[list[bytegate.Quote], Field(max_length=1)], '["Ana"]'),
        ('["Ana", "Ana"]', Annotated[set[Literal["Ana", "Bob"]], Field(min_length=2)], '["Ana", "Bob"]'),
    ],
)
def test_a_repeat_is_read_once_where_nothing_after_it_fits(vocab, text, output, start):
    model = writing(text, vocab)
    assert model.generate("Ana met Bob.", output, max_tokens=20, on_limit="close").text.startswith(start)
    assert len(model.runtime.passes) < 2 * len(vocab.encode(text)) + 10


def test_what_fits_after_many_repeats_is_kept(vocab):
    model = writing('{"a": "x"%s, "b": "y"}' % (', "a": "Main Street 17, Leeds"' * 20), vocab)
    assert model.generate("Hi", dict[str, str]).value == {"a": "x", "b": "y"}


def test_the_model_reads_no_mark_twice_after_a_repeat(vocab):
    model = writing('{"c": ["a", "a"], "n": 1}', vocab)
    assert model.generate("Hi", record(c=set[str], n=int)).text == '{"c": ["a"], "n": 1}'
    assert vocab.decode(max(model.runtime.slots, key=len)).endswith('["a", "a"], "n": 1')


@pytest.mark.parametrize("date", ["7 July 2021", "07/07/2021", "July 7, 2021", "7 Jul 21"])
def test_a_date_in_another_order_is_read_whole(vocab, date):
    result = answer(writing(json.dumps(date), vocab), f"Invoice 2041 of {date}", datetime.date)
    assert (result.value, overruled(result)) == (datetime.date(2021, 7, 7), [])


def test_a_date_gets_no_year_from_the_prompt(vocab):
    result = answer(writing('"7 July"', vocab), "On 7 July we paid 2500 euros", datetime.date)
    assert result.value.year != 2500 and overruled(result) == [""]


def test_the_arguments_of_a_call_are_repaired_too(vocab):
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


@pytest.mark.parametrize(
    ("text", "most", "value"), [("150", 120, 120), ("7", 1, 1), ("-3", 1, 0), ("100e-6", 1, 1e-4)]
)
@pytest.mark.parametrize("frame", ["%s", "[%s]"])
def test_a_number_out_of_bounds_becomes_the_nearest_allowed(vocab, frame, text, most, value):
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


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('"a\nb"', "a\nb"),
        ('"C:\\Users\\ana"', "C:\\Users\\ana"),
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
    text = (start + round * 2000).encode()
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
def test_a_loop_is_noticed_after_a_thousand_tokens(output, start, round):
    model = looping(start, round)
    with pytest.raises(Repeating, match="allow_repeats=True") as raised:
        model.generate([1, 0], output)
    assert 1000 <= len(raised.value.text) < 1100 and round.strip('", ')[:2] in str(raised.value)
    assert isinstance(raised.value, bytegate.Truncated)
    with pytest.raises(bytegate.Truncated, match="1,200 tokens"):
        model.generate([1, 0], output, max_tokens=1200)
    with pytest.raises(bytegate.Truncated, match="n_ctx"):
        looping(start, round, n_ctx=1200).generate([1, 0], output, allow_repeats=True)


def test_closing_a_loop_keeps_its_items_and_adds_none():
    result = answer(looping('["a", ', '"museum", '), [1, 0], list[str], on_limit="close")
    assert result.finish_reason == "closed" and result.value[0] == "a" and len(result.value) > 90
    assert set(result.value[1:-1]) == {"museum"} and "museum".startswith(result.value[-1] or "-")


def test_repetition_that_the_prompt_holds_is_no_loop():
    text = json.dumps([{"name": "pear", "n": 12}] * 60)
    model = scripted_model(lambda ids: np.eye(257)[text.encode()[len(ids) - ids.index(0) - 1]] * 20)
    assert len(model([*b"12 pear; " * 60, 0], list[dict])) == 60
    with pytest.raises(Repeating):
        model([*b"12 pear", 0], list[dict])


@pytest.mark.parametrize(
    "output",
    [
        {"type": "array", "items": {"type": "integer"}, "minItems": 400, "maxItems": 400},
        bytegate.regex(r"\[(7, ){400}"),
    ],
)
def test_repetition_that_the_constraint_demands_is_no_loop(output):
    assert looping("[", "7, ").generate([1, 0], output).text.count("7") >= 400


def test_an_output_that_needs_no_repair_takes_no_more_passes():
    model = saying('{"s": "ab", "n": 12}', byte_vocab())
    result = model.generate([0], record(s=str, n=int))
    assert len(model.runtime.passes) == sum(step.source == "sampled" for step in result.steps)
    assert random_model(0)("Hi", bytegate.regex("[a-z]{500}"))


@pytest.mark.parametrize("output", [list[bytegate.Quote], set[str]])
def test_a_repeat_that_is_left_out_costs_the_item_before_it_no_confidence(vocab, output):
    result = writing('["Ana", "Ana"]', vocab).generate("Ana left.", output, logprobs=True)
    assert result.text == '["Ana"]' and result.fields["/0"].confidence > 0.99


@pytest.mark.parametrize("markers", ["control", "user_defined", "text"])
@pytest.mark.parametrize(
    ("syntax", "written", "value"),
    [
        ("json", '<tool_call>\n{"name": "f", "arguments": {"s": "abc}}\n</tool_call>', "abc"),
        ("json", '<tool_call>\n{"name": "f", "arguments": {"s": "f() {}}}</tool_call>\n', "f() {}"),
        ("json", '<tool_call>\n{"name": "f", "arguments": {"s": "abc\n</tool_call>', "abc"),
        ("json", '<tool_call>\n{"name": "f", "arguments": {"s": "a}}"}}\n</tool_call>', "a}}"),
        ("no tools", '<tool_call>[{"name": "f", "arguments": {"s": "abc}}]</tool_call>', "abc"),
        ("bare", '{"name": "f", "parameters": {"s": "abc}}', "abc"),
    ],
)
def test_a_string_that_is_left_open_does_not_swallow_the_end_of_its_call(markers, syntax, written, value):
    chat = chat_format(syntax, markers)
    vocab, ending = chat.vocab, '"}}' + written.rpartition("}}")[2].rpartition("abc")[2]
    wanted, closed = (
        vocab.decode_bytes(tokens(chat, text, False), special=True) for text in (written, ending)
    )

    def score(ids):
        """It writes its text, and once a string has been closed for it, the rest of the call."""
        text = vocab.decode_bytes(ids, special=True).rpartition(b"assistant\n")[2]
        rest = wanted[len(text) :] if wanted.startswith(text) else closed[len(text) - text.rfind(b'"') :]
        logits = np.zeros(len(vocab))
        logits[tokens(chat, rest.decode())[0]] = 30
        return logits

    model, tools = scripted_model(score, vocab, chat.template), [tool("f", ["s"], s="string")]
    assert called(model.chat("Hi", tools=tools, max_tokens=200)) == [("f", {"s": value})]
    deltas = [call for chunk in model.stream("Hi", tools=tools) for call in chunk.tool_calls]
    assert json.loads("".join(call.arguments for call in deltas)) == {"s": value}
