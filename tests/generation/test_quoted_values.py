"""Dates, times and numbers that are held to a source."""

import datetime
import json
import math
import pickle
import sys
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import bytegate
from bytegate import ConstraintError, GenerationError, Quoted, UsageError
from chat_formats import chat_format
from scripted import random_model, scripted_model, writing
from support import accepts, byte_vocab, random_walk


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
