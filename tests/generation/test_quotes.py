"""Strings that are stretches of a source, and their spans."""

import datetime
import json
import pickle
from decimal import Decimal
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

import bytegate
from bytegate import GenerationError, Quote, Quoted, UsageError
from bytegate.hosts.guide import Steering
from chat_formats import chat_format
from scripted import meaning, random_model, saying, scripted_model, writing
from support import accepts, byte_vocab, random_walk


class Person(BaseModel):
    name: str


class Mention(BaseModel):
    text: Quote
    kind: Literal["person", "city"]


class Found(BaseModel):
    words: Quote
    more: bool


SOURCE = 'Zoë said "hi\\there"\nto Ana 👩‍👩‍👧 in 東京都, Straße 5.\tAna left.'


@pytest.mark.parametrize(
    "quote", ["Zoë", '"hi\\there"\nto', "Ana 👩‍👩‍👧", "東京", "京都, Straße", "5.\tAna", SOURCE]
)
def test_a_quote_is_allowed_and_has_its_span(vocab, quote):
    result = saying(json.dumps(quote, ensure_ascii=False), vocab).generate([1], Quote, source=SOURCE)
    assert result.value == SOURCE[slice(*result.fields[""].span)] == quote


@pytest.mark.parametrize("text", ["Zo", "aid", "", " said", "said ", "\nto", "Ana said", "zoë", "👩"])
def test_what_is_no_stretch_of_whole_words_is_refused(text):
    constraint = bytegate.json_schema({"type": "string", "format": "quote"}, source=SOURCE)
    assert not accepts(constraint, json.dumps(text, ensure_ascii=False))
    if text not in (" said", "said ", "\nto"):
        with pytest.raises(GenerationError, match="not in the source"):
            constraint.parse(json.dumps(text))


@given(st.text('ab é"\\\n\x01/東', min_size=1, max_size=30).filter(str.strip), st.integers(0, 99))
def test_the_mask_alone_keeps_quotes_in_the_source(source, seed):
    constraint = pickle.loads(pickle.dumps(bytegate.json_schema(tuple[Quote, Quote | None], source=source)))
    matcher = byte_vocab().matcher(constraint)
    for quote in filter(None, constraint.parse(bytes(random_walk(matcher, 257, seed)[:-1]).decode())):
        assert quote in source and quote == quote.strip()


def test_a_repeated_mention_gets_the_next_place_and_no_more(vocab):
    text = json.dumps([{"text": name, "kind": "person"} for name in ("Ana", "Bob", "Ana", "Ana", "Eve")])
    result = meaning(text, vocab).generate("Ana met Bob. Banana? Then Ana met Eve.", list[Mention])
    spans = [field.span for pointer, field in result.fields.items() if pointer.endswith("text")]
    assert spans == [(0, 3), (8, 11), (26, 29), (34, 37)]


def test_a_list_of_quotes_after_reasoning_ends_with_its_mentions():
    chat = chat_format("may think")
    model = writing(
        '<think>\n["Ana", "Ana"]\n</think>\n\n["Ana", "Zoë", "Ana", "Ana"]', chat.vocab, chat.template
    )
    chunks = list(model.stream("Zoë met Ana. Ana left.", list[Quote]))
    assert [field.span for field in chunks[-1].result.fields.values()] == [(8, 11), (0, 3), (13, 16)]
    assert "".join(chunk.text for chunk in chunks) == '["Ana", "Zoë", "Ana"]'


def test_a_quote_keeps_a_carriage_return_that_the_model_leaves_out(vocab):
    model = writing('"New\nYork"', vocab)
    assert model("In New\r\nYork today", Quote) == "New\r\nYork"


def test_a_calls_source_replaces_that_of_its_constraint():
    assert random_model(0)("Hi", bytegate.json_schema(Quote, source="one"), source="two") == "two"


def test_a_quote_goes_on_over_a_line_break_that_the_model_reads_as_a_space():
    vocab = byte_vocab(b" York")
    logits = {b'"': b"N", b"N": b"e", b"e": b"w", b"w": b" York", b"k": b'"'}

    def score(ids):
        return np.array(
            [20.0 * (piece == logits.get(vocab[ids[-1]][-1:])) + (piece == b'"') for piece in vocab]
        )

    assert scripted_model(score, vocab)("In New\nYork today", Quote, describe=False) == "New\nYork"


def test_a_quote_may_be_null_or_bounded():
    assert saying("null")("Ana is here.", Quote | None) is None
    assert random_model(0)("Alexandra is here", Annotated[Quote, Field(max_length=3)]) == "is"


@pytest.mark.parametrize("syntax", ["json", "tags", "quoted"])
def test_a_tools_argument_may_be_a_quote(syntax):
    def find(name: Quote): ...

    chat = chat_format(syntax)
    model = random_model(1, chat.vocab, chat_template=chat.template)
    [call] = model.chat('Say "Ana" now', tools=[find], tool_choice="find").tool_calls
    assert call.arguments["name"] in 'Say "Ana" now'


def test_quotes_need_a_source():
    with pytest.raises(UsageError, match="source=text"):
        byte_vocab().matcher(Mention)
    with pytest.raises(UsageError, match="no text to quote"):
        random_model(0)("Hi", Mention, source=" ")


def test_many_sources_evict_no_other_grammar():
    model = random_model(0, byte_vocab(b"!!"))
    kept = model.vocab.matcher(Person).grammar
    model.batch([f"Row {n} is here" for n in range(200)], Quote, repair=False)
    assert model.vocab.matcher(Person).grammar.text == kept.text and len(kept.cache._grammars) == 1
    assert len(kept.cache._passing) <= 4


TYPOGRAPHY = [
    ("Pay Acme\nHoldings LLC now", "Acme Holdings LLC", "Acme\nHoldings LLC"),
    ("Pay Acme \r\n   Holdings\tLLC now", "Acme Holdings LLC", "Acme \r\n   Holdings\tLLC"),
    ("Pay Acme Holdings now", "Acme\nHoldings", "Acme Holdings"),
    ("Pay Acme Holdings now", " Acme  Holdings ", "Acme Holdings"),
    ("Acme Holdings, or Acme\nHoldings LLC", "Acme Holdings LLC", "Acme\nHoldings LLC"),
    ("At LOT 3,\n40300 SHAH ALAM.", "LOT 3, 40300 SHAH ALAM", "LOT 3,\n40300 SHAH ALAM"),
    ("At NO.53 Elm Road", "NO. 53 Elm Road", "NO.53 Elm Road"),
    ("He has cystic ﬁbrosis.", "cystic fibrosis", "cystic ﬁbrosis"),
    ("An eﬃcient oﬃce chair", "efficient office", "eﬃcient oﬃce"),
    ("Ask Ana\xa0Lopez.", "Ana Lopez", "Ana\xa0Lopez"),
    ("Ask Ana\u200e Lopez.", "Ana Lopez", "Ana\u200e Lopez"),
    ("He has hyper-\ntension.", "hypertension", "hyper-\ntension"),
    ("He has hyper\xadtension.", "hypertension", "hyper\xadtension"),
    ("It is well-\nknown here.", "well-known", "well-\nknown"),
    ("The **fee** rose today.", "The fee rose", "The **fee** rose"),
    ("See O’Neil’s book.", "O'Neil's book", "O’Neil’s book"),
    ("He said “no” twice.", 'said "no" twice', "said “no” twice"),
    ("From 1990–1995 or so…", "1990-1995 or so...", "1990–1995 or so…"),
    ("Ask Jose\u0301 Lo\u0301pez.", "José López", "Jose\u0301 Lo\u0301pez"),
    ("From Łódź to Tromsø.", "Lodz to Tromso", "Łódź to Tromsø"),
    ("在东京\n大学读书", "东京大学", "东京\n大学"),
]


@pytest.mark.parametrize(("source", "written", "own"), TYPOGRAPHY)
def test_typography_is_forgiven_and_costs_no_confidence(vocab, source, written, own):
    model = writing(json.dumps({"words": written, "more": True}, ensure_ascii=False), vocab)
    assert model(source, Found) == Found(words=own, more=True)
    chunks = list(model.stream(source, Found, logprobs=True))
    result, field = chunks[-1].result, chunks[-1].result.fields["/words"]
    assert result.value.words == source[slice(*field.span)] == own
    assert field.confidence > 0.99 and not field.overruled
    assert "".join(chunk.text for chunk in chunks) == result.text


@pytest.mark.parametrize(("source", "written", "own"), TYPOGRAPHY)
def test_an_example_is_shown_as_its_source_has_it(vocab, source, written, own):
    rows = [(source, Found(words=written, more=True))]
    for examples in (rows, bytegate.nearest(rows)):
        result = writing('{"words": "Hi", "more": true}', vocab).generate("Hi", Found, examples=examples)
        assert json.dumps({"words": own, "more": True}, ensure_ascii=False) in result.prompt_text


@pytest.mark.parametrize(
    ("source", "written"),
    [("Ana said", "Anas"), ("2 5", "25"), ("2*3", "23"), ("25", "2 5"), ("½ cup", "1"), ("a-b", "ab")],
)
def test_other_words_or_numbers_are_no_typography(source, written):
    with pytest.raises(UsageError, match="not in the source"):
        random_model(0)("Hi", Quote, examples=[(source, written)])


def host_loop(model, constraint, prompt):
    """What a greedy host makes of the model under our processors."""
    output, ids = Steering(model.vocab.matcher(constraint), constraint), model.chat_format.render(prompt)
    while not output.matcher.stopped:
        logits = model.runtime.score(ids + output.matcher.tokens)
        output.steer(logits.copy(), logits)
        output.follow(int(logits.argmax()))
    return constraint.parse(output.matcher.text)


def test_a_host_gets_the_line_break_for_a_space(vocab):
    source, model = "Pay Acme\nHoldings LLC now", writing('{"words": "Acme Holdings", "more": true}', vocab)
    model.runtime.score = lambda ids, score=model.runtime.score: score(
        vocab.encode(vocab.decode(ids, special=True).replace("\\n", " "), special=True)
    )
    assert host_loop(model, bytegate.json_schema(Found, source=source), source).words == "Acme\nHoldings"


@pytest.mark.parametrize(
    ("source", "quote"),
    [("TOTAL RM2.10", "2.10"), ("Take 50mg", "50"), ("جاء علي وأحمد", "أحمد"), ("a _fee_", "fee")],
)
def test_a_number_or_a_name_may_be_attached_to_more(source, quote):
    assert accepts(bytegate.json_schema(Quote, source=source), json.dumps(quote, ensure_ascii=False))


class Priced(BaseModel):
    name: Quote
    price: Annotated[float, Quoted()]


class Line(BaseModel):
    quantity: Quote
    name: Quote


@pytest.mark.parametrize(
    ("marked", "output", "value"),
    [
        ("Was on 2.5 mg. Now takes warfarin [5 mg].", Quote, "5 mg"),
        ("1,200 or 200.5 or -200 or 3/200 or [200]", Quote, "200"),
        ("[Paris Hilton] met [Tom] in [Paris].", list[Quote], ["Paris Hilton", "Tom", "Paris"]),
        (".5 mg (.5 mg) or [5 mg]", Quote, "5 mg"),
        ("-5, (-5), 5’000 or [5]", Quote, "5"),
        ("-$250 or 250 million or [250]", Annotated[int, Quoted()], 250),
        ("[Tea] 2 [100.00]\nTotal 100.00", Priced, {"name": "Tea", "price": 100.0}),
        ("1 250, 1\u202f250.50, 250 000 or [250]", Quote, "250"),
        ("1 250 or [1]", Annotated[int, Quoted()], 1),
        ("1 250.50 or [250.50]", Quote, "250.50"),
        ("In 2021 [250], then 250", Quote, "250"),
        ("PARIS HILTON flew to [PARIS].", Quote, "PARIS"),
        ("Ana McDonald met [Ana].", Quote, "Ana"),
        ("Ask Paris\xa0Hilton, or Paris\nHilton, in [Paris].", Quote, "Paris"),
        ("Ask Paris\r\n  Hilton at the [Hilton].", Quote, "Hilton"),
        ("Name: [Ana]\nCity: Faro, says Ana", Quote, "Ana"),
        ("hyper-\ntension and [tension]", Quote, "tension"),
        ("Paris Hilton flew to [Paris].", Quote, "Paris"),
        ("Ana Lopez met Mary-Lopez and [Lopez].", Quote, "Lopez"),
        ("Then [Ana] left, and [Ana] came.", list[Quote], ["Ana", "Ana"]),
        ("[the red fox] saw [red]", list[Quote], ["the red fox", "red"]),
        ("[東京]都と[東京]。", set[Quote] | list[Quote], ["東京", "東京"]),
        ("No. 2 Elm Road\nTel 555\n[Tea] [2]", Line, {"quantity": "2", "name": "Tea"}),
        (
            "No. 2 Elm Road\n[2] [Tea]\n[1] [Bun]\n[2] [Jam]",
            list[Line],
            [{"quantity": count, "name": name} for count, name in [["2", "Tea"], ["1", "Bun"], ["2", "Jam"]]],
        ),
    ],
)
def test_a_span_is_the_right_occurrence(marked, output, value):
    source = marked.replace("[", "").replace("]", "")
    marks = [at - count for count, at in enumerate(at for at, c in enumerate(marked) if c in "[]")]
    spans = bytegate.json_schema(output, source=source).spans(json.dumps(value))
    assert sorted(spans.values()) == list(zip(marks[::2], marks[1::2], strict=True))


@pytest.mark.parametrize(
    ("marked", "written"),
    [
        ("Was on 2.5 mg; now [5\xa0mg].", ["5 mg"]),
        ("[Ana Lopez] and [Ana\nLopez]", ["Ana Lopez"] * 2),
        ("[Ana Lopez] and [Ana\nLopez]", ["Ana Lopez"] * 3),
        ("[O'Neil], [O’Neil] and [O’Neil]", ["O'Neil"] * 3),
        ("[Will] Smith will come", ["Will"] * 2),
    ],
)
def test_places_that_differ_in_typography_are_places_of_one_text(vocab, marked, written):
    source = marked.replace("[", "").replace("]", "")
    marks = [at - count for count, at in enumerate(at for at, c in enumerate(marked) if c in "[]")]
    chunks = list(writing(json.dumps(written), vocab).stream(source, list[Quote], logprobs=True))
    result, spans = chunks[-1].result, list(zip(marks[::2], marks[1::2], strict=True))
    assert [field.span for field in result.fields.values()] == spans
    assert result.value == [source[slice(*span)] for span in spans]
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert all(field.confidence > 0.99 for field in result.fields.values())


def test_a_host_copies_quoted_values_and_parse_reads_them(vocab):
    output = tuple[Annotated[datetime.date, Quoted()], Annotated[Decimal, Quoted()]]
    source, model = "28-01-18 Tea 2.10\nTOTAL RM1,208.70", writing('["28-01-18", "1,208.70"]', vocab)
    found = host_loop(model, bytegate.json_schema(output, source=source), source)
    assert found == (datetime.date(2018, 1, 28), Decimal("1208.70"))
