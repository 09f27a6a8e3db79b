"""Quotes, their spans, and dates and numbers that are held to a source."""

import datetime
import json
import math
import pickle
import sys
from decimal import Decimal
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

import bytegate
from bytegate import ConstraintError, GenerationError, Quote, Quoted, UsageError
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


class Receipt(BaseModel):
    date: Annotated[datetime.date, Quoted()]
    total: Annotated[Decimal, Quoted()]
    tip: Annotated[float, Quoted(), Field(gt=5000)] | None


RECEIPT = "No. 2 Elm Road\nDATE: 28-01-18 11:19\nDUE: 15-02-18\nTea 2.10\nTOTAL RM1,208.70"
PAID = Receipt(date=datetime.date(2018, 1, 28), total=Decimal("1208.70"), tip=None)


@pytest.mark.parametrize("date", ["28-01-18", "2018-01-28"])
@pytest.mark.parametrize(
    "total", ['"1,208.70"', '"RM1,208.70"', "1208.70", "1208.7", '"1208.70"', "1,208.70"]
)
def test_a_quoted_value_is_copied_and_parsed(vocab, date, total):
    model = writing(f'{{"date": "{date}", "total": {total}, "tip": null}}', vocab)
    assert model(RECEIPT, Receipt) == PAID
    chunks = list(model.stream(RECEIPT, Receipt, logprobs=True))
    result, text = chunks[-1].result, "".join(chunk.text for chunk in chunks)
    assert text == result.text == '{"date": "2018-01-28", "total": 1208.70, "tip": null}'
    fields = [result.fields["/date"], result.fields["/total"]]
    assert [RECEIPT[slice(*field.span)] for field in fields] == ["28-01-18", "1,208.70"]
    assert all(field.confidence > 0.99 and not field.overruled for field in fields)


def test_a_quoted_value_has_the_odds_of_what_the_model_wrote(vocab):
    score = writing('{"date": "28-01-18", "total": "2.10", "tip": null}', vocab).runtime.score
    unsure = scripted_model(lambda ids: score(ids) / 2.5, vocab, vocab.chat_template)  # Odds of 77%.
    fields = unsure.generate(RECEIPT, Receipt, logprobs=True).fields
    odds = math.exp(12) / (math.exp(12) + len(vocab) - 1)
    for pointer, printed in ("/date", "28-01-18"), ("/total", "2.10"):
        count = len(vocab.encode(printed))  # A quotation mark that the model chose counts too.
        assert odds ** (count + 2.1) < fields[pointer].confidence < odds ** (count - 0.1)


def read(kind, source, printed, locale=None):
    return bytegate.json_schema(Annotated[kind, Quoted(locale)], source=source).parse(json.dumps(printed))


@pytest.mark.parametrize(
    ("kind", "marked", "locale", "value"),
    [
        (datetime.date, "[03/04/2021]", "en_GB", "2021-04-03"),
        (datetime.date, "[03/04/2021]", "en-US", "2021-03-04"),
        (datetime.date, "[28/04/2021]", "en_US", "2021-04-28"),
        (datetime.date, "[21/03/04]", "ja_JP", "2021-03-04"),
        (datetime.date, "[03/04/2021], due 28/04/2021", None, "2021-04-03"),
        (datetime.date, "[03/04/2021], due 04/28/2021", None, "2021-03-04"),
        (datetime.date, "[03/04/2021], that is 3 April 2021", None, "2021-04-03"),
        (datetime.date, "On [04/04/21].", None, "2021-04-04"),
        (datetime.date, "DATE:[2021-03-04]T10:00", "en_GB", "2021-03-04"),
        (datetime.date, "No [20180304] 12", None, "2018-03-04"),
        (datetime.date, "12 [05-JAN-2017] 10:15", None, "2017-01-05"),
        (datetime.date, "On [March 3rd, 2021].", None, "2021-03-03"),
        (datetime.date, "On the [3rd of\nMay 2021]", None, "2021-05-03"),
        (datetime.date, "Due [5MARCH21]", None, "2021-03-05"),
        (datetime.date, "Le [1er mars 2021]", "fr_FR", "2021-03-01"),
        (datetime.date, "Am [3. März 2021]", None, "2021-03-03"),
        (datetime.date, "El [3 de abril de 2021]", "es", "2021-04-03"),
        (datetime.date, "Den [28 april 21]", "sv_SE", "2021-04-28"),
        (datetime.date, "于[2021年3月4日]", None, "2021-03-04"),
        (datetime.time, "At [9:05].", None, "09:05:00"),
        (datetime.time, "At [9 p.m.] sharp", None, "21:00:00"),
        (datetime.time, "Open [9:00]-12:30", None, "09:00:00"),
        (datetime.time, "Open 9:00-[12:30]", None, "12:30:00"),
        (datetime.time, "At [3:30\u202fPM]", None, "15:30:00"),
        (datetime.time, "At [3:30\nPM] sharp", None, "15:30:00"),
        (datetime.time, "At [3:30  P.M] sharp", None, "15:30:00"),
        (datetime.time, "A las [12:30\xa0a.\xa0m.]", None, "00:30:00"),
        (datetime.time, "[12:30]\nAm Markt 5", None, "12:30:00"),
        (datetime.time, "At [3:30 PM UTC]", None, "15:30:00+00:00"),
        (datetime.time, "At [10:30 GMT+0200]", None, "10:30:00+02:00"),
        (datetime.time, "At [10:30 GMT +2]", None, "10:30:00+02:00"),
        (datetime.time, "[10:30:00.123456789Z]", None, "10:30:00.123456+00:00"),
        (datetime.datetime, "Thu, [04 Mar 2021 10:30:00 -0500]", None, "2021-03-04 10:30:00-05:00"),
        (datetime.datetime, "[2021-03-04T10:30-05:00]", None, "2021-03-04 10:30:00-05:00"),
        (datetime.datetime, "Open from 09:00\n[28/04/2021 10:30]", None, "2021-04-28 10:30:00"),
        (datetime.time, "Um [14.30] Uhr", None, "14:30:00"),
        (datetime.datetime, "[28-01-18\n11:19 PM]", None, "2018-01-28 23:19:00"),
        (datetime.datetime, "[9am on 3 May 2021]", None, "2021-05-03 09:00:00"),
        (datetime.datetime, "[2021-03-04T10:00:00+02:00]", None, "2021-03-04 10:00:00+02:00"),
        (Decimal, "[1,250]", "en_GB", "1250"),
        (Decimal, "[1,250]", "de_DE", "1.250"),
        (Decimal, "[1,250] and 3.50", None, "1250"),
        (Decimal, "[1,250] and 3,50", None, "1.250"),
        (Decimal, "[12,50 €]", "en_US", "12.50"),
        (Decimal, "[1 234,56]", None, "1234.56"),
        (Decimal, "[1'234.50]", "de_CH", "1234.50"),
        (Decimal, "[12,34,567.00]", None, "1234567.00"),
        (Decimal, "[٣٤٫٥]", None, "34.5"),
        (Decimal, "[12345678901234567890.12]", None, "12345678901234567890.12"),
        (float, "Change [-$0.05]", None, "-0.05"),
        (float, "Rounding [-RM0.02]", None, "-0.02"),
        (float, "Refund [-$ 5.00]", None, "-5.0"),
        (int, "It was [–5] °C", None, "-5"),
        (int, "Worth [$5B]", None, "5000000000"),
        (int, "Worth [£2.5m]", None, "2500000"),
        (int, "Worth [3 Million]", None, "3000000"),
        (int, "It is [5m] long", None, "5"),
        (float, "Pages 3-[5]", None, "5.0"),
        (int, "[1,250] people", None, "1250"),
        (int, "[$2.5 million]", None, "2500000"),
        (int, "Take [50mg]", None, "50"),
        (int, "Ports 80,[443],8080", None, "443"),
        (Decimal, "Discount [12.50-]\n3.00", None, "-12.50"),
        (Decimal, "From [12.50]-13.50", None, "12.50"),
        (Decimal, "Loss [(1,250.00)]", None, "-1250.00"),
        (Decimal, "Loss [($3.50)]", None, "-3.50"),
        (Decimal, "The fee ([3.50])", None, "3.50"),
        (int, "About [1e6] cells", None, "1000000"),
        (Decimal, "Is [-2.5E-3].", None, "-0.0025"),
        (int, "合計[１，２５０]円", None, "1250"),
        (int, "约[3万]人", None, "30000"),
        (int, "约[1.5千万]人", None, "15000000"),
        (int, "重[3]千克", None, "3"),
        (datetime.time, "[2:00]-3:00 pm", None, "14:00:00"),
        (datetime.time, "[11:00] to 1:00 pm", None, "11:00:00"),
        (datetime.time, "[10:00] – 2 am", None, "22:00:00"),
        (datetime.time, "Um [12:30] am Montag", None, "12:30:00"),
        (datetime.time, "Um [12:30] am Bahnhof", "de", "12:30:00"),
        (datetime.time, "At [12:30 am] Monday", None, "00:30:00"),
        (datetime.time, "在[下午3:30]", None, "15:30:00"),
        (datetime.time, "下午2:00-[3:30]", None, "15:30:00"),
        (datetime.time, "晚上[１２：３０]", None, "00:30:00"),
        (datetime.date, "[98/04/21]", None, "1998-04-21"),
    ],
)
def test_how_a_printed_value_is_read(kind, marked, locale, value):
    source, printed = marked.replace("[", "").replace("]", ""), marked.partition("[")[2].partition("]")[0]
    found = read(kind, source, printed, locale)
    assert type(found) is kind and str(found) == value
    assert accepts(
        bytegate.json_schema(Annotated[kind, Quoted(locale)], source=source),
        json.dumps(printed, ensure_ascii=False),
    )


@pytest.mark.parametrize(
    ("kind", "source", "written"),
    [
        (datetime.date, "03/04/2021", "03/04/2021"),
        (datetime.date, "03/04/2021", "2021-04-03"),
        (datetime.date, "03/04/2021, 28/04/2021, 04/28/2021", "03/04/2021"),
        (float, "1,250", "1,250"),
        (float, "1.250", 1.25),
    ],
)
def test_a_value_with_two_readings_is_an_error(kind, source, written):
    with pytest.raises(GenerationError, match=r"may mean .* or .*locale"):
        read(kind, source, written)


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        (datetime.date, "On 7 July we paid 2500 euros for 12 items 2018, 1 a 12, 31/31/2021 at 10.0.0.12"),
        (datetime.datetime, "3 May 2021, and much later in the day 10:15"),
        (datetime.date, "31 April 21, or 30 Feb 21"),
        (datetime.time, "25:10, or 3:1"),
        (int, "2.5 mg"),
        (int, "3万5, 1億2000万 or 1e999"),
        (datetime.date, "31/04/21, or 30.02.21"),
        (datetime.time, "Um 12:30 am Bahnhof"),
        (Decimal, "none"),
    ],
)
def test_with_none_in_the_source_an_optional_field_is_null_and_a_required_one_an_error(kind, source):
    assert random_model(0)(source, Annotated[kind, Quoted()] | None) is None
    assert random_model(0)(source, Annotated[kind | None, Quoted()]) is None
    assert random_model(0)(source, list[Annotated[kind, Quoted()]]) == []
    [result] = random_model(0).batch([source], Annotated[kind, Quoted()])
    assert isinstance(result.error, GenerationError) and "The source has no" in str(result.error)


@pytest.mark.parametrize("seed", range(12))
def test_any_model_and_the_mask_alone_give_only_the_sources_values(seed):
    constraint = pickle.loads(pickle.dumps(bytegate.json_schema(Receipt, source=RECEIPT)))
    walked = bytes(random_walk(byte_vocab().matcher(constraint), 257, seed)[:-1]).decode()
    result = random_model(seed).generate(RECEIPT, Receipt, temperature=seed % 2, seed=seed)
    assert Receipt.model_validate_json(result.text) == result.value
    for receipt in (constraint.parse(walked), result.value):
        assert str(receipt.date) in ("2018-01-28", "2018-02-15") and receipt.tip is None
        assert str(receipt.total) in ["2", "28", "1", "18", "11", "19", "15", "2.10", "1208.70"]


@pytest.mark.parametrize("text", ['"2022-01-28"', "1208", '"1,208"', "-1", "true", '"x"'])
def test_a_value_that_is_not_in_the_source_is_refused(text):
    for kind in (datetime.date, Decimal):
        constraint = bytegate.json_schema(Annotated[kind, Quoted()], source=RECEIPT)
        assert not accepts(constraint, text)
        with pytest.raises(GenerationError, match="not in the source"):
            constraint.parse(text)


def test_json_schema_has_quoted_values_too(vocab):
    properties = {
        "date": {"$ref": "#/$defs/day"},
        "time": {"type": "string", "format": "time", "x-quoted": True},
        "total": {"type": ["number", "null"], "minimum": 100, "x-quoted": True},
    }
    day = {"type": "string", "format": "date", "x-quoted": {"locale": "en_GB"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "$defs": {"day": day}}
    result = writing('{"date": "28-01-18", "time": "11:19", "total": "1,208.70"}', vocab).generate(
        RECEIPT, schema
    )
    assert (
        result.value == json.loads(result.text) == {"date": "2018-01-28", "time": "11:19:00", "total": 1208.7}
    )
    assert '"date": exact date from the text' in result.prompt_text
    model = writing('{"date": "28-01-18", "total": "RM1,208.70", "tip": null}', vocab)
    assert Receipt.model_validate(model(RECEIPT, Receipt.model_json_schema())) == PAID


def test_a_host_copies_quoted_values_and_parse_reads_them(vocab):
    model = writing('{"date": "28-01-18", "total": "1,208.70", "tip": null}', vocab)
    assert host_loop(model, bytegate.json_schema(Receipt, source=RECEIPT), RECEIPT) == PAID


def test_quoted_values_after_reasoning_and_at_the_root():
    chat = chat_format("may think")
    for answer, output, text in [
        (
            '["28-01-18", "15-02-18"]',
            list[Annotated[datetime.date, Quoted()]],
            '["2018-01-28", "2018-02-15"]',
        ),
        ('"1,208.70"', Annotated[float, Quoted()], "1208.70"),
    ]:
        model = writing(f"<think>\n{answer}\n</think>\n\n{answer}", chat.vocab, chat.template)
        assert "".join(chunk.text for chunk in model.stream(RECEIPT, output)) == text


@pytest.mark.parametrize("repeat", ["28-01-18", "2018-01-28"])
def test_a_set_of_quoted_values_loses_a_repeat(vocab, repeat):
    model = writing(f'["28-01-18", "{repeat}", "15-02-18"]', vocab)
    assert (
        model.generate(RECEIPT, set[Annotated[datetime.date, Quoted()]]).text
        == '["2018-01-28", "2018-02-15"]'
    )


@pytest.mark.parametrize("repeat", ['"1250.00"', "1250"])
def test_a_repeat_in_another_spelling_is_left_out_and_not_swapped_for_another_value(vocab, repeat):
    model = writing(f'["1,250.00", {repeat}, "3.50"]', vocab)
    assert model("1,250.00 7 3.50", set[Annotated[Decimal, Quoted()]]) == {1250, Decimal("3.5")}


@pytest.mark.parametrize("max_tokens", range(24, 60, 5))
def test_a_closed_or_cut_output_with_quoted_values_is_valid_or_an_error(vocab, max_tokens):
    output = list[Annotated[datetime.date, Quoted()]]
    model = writing(json.dumps(["28-01-18", "15-02-18"] * 2), vocab)
    closed = model.generate(RECEIPT, output, max_tokens=max_tokens, on_limit="close")
    assert closed.value and len(closed.steps) <= max_tokens
    [cut] = model.batch([RECEIPT], output, max_tokens=max_tokens)
    assert (
        isinstance(cut.error, bytegate.Truncated) or json.loads(cut.text) == ["2018-01-28", "2018-02-15"] * 2
    )


def test_an_example_shows_its_values_as_printed(vocab):
    model = writing('{"date": "28-01-18", "total": "2.10", "tip": null}', vocab)
    examples = [("04/03/2021: $1,250", {"date": "2021-03-04", "total": 1250, "tip": None})]
    prompt = model.generate(RECEIPT, Receipt, examples=examples).prompt_text
    assert '{"date": "04/03/2021", "total": "1,250", "tip": null}' in prompt
    with pytest.raises(UsageError, match=r"examples\[0\].*not in the source"):
        model(RECEIPT, Receipt, examples=[(examples[0][0], PAID)])


def test_mistakes_with_quoted_name_their_fix(monkeypatch):
    def pay(total: Annotated[float, Quoted()]): ...

    with pytest.raises(UsageError, match="source=text"):
        byte_vocab().matcher(Receipt)
    with pytest.raises(UsageError, match="use Quote"):
        random_model(0).chat("Pay 5", tools=[pay])
    with pytest.raises(ConstraintError, match="use Quote"):
        read(str, "5", "5")
    with pytest.raises(ConstraintError, match="'xx_YY' is not known"):
        read(int, "5", "5", "xx_YY")
    monkeypatch.delitem(sys.modules, "bytegate_grammars.quotes.mentions")
    monkeypatch.setitem(sys.modules, "babel", None)
    with pytest.raises(UsageError, match=r"needs babel.*\[quoted\]"):
        read(int, "5", "5")
