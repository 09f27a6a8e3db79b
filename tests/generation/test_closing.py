"""`on_limit="close"`: a valid value within the budget."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import bytegate
from bytegate import Truncated, UsageError
from bytegate.decoding.ending_search import find_ending
from schema_strategies import schemas
from scripted import preferring, random_model, saying, writing
from support import byte_vocab

NOTE = {
    "type": "object",
    "properties": {"s": {"type": "string"}, "ok": {"type": "boolean"}},
    "required": ["s", "ok"],
}
WORDY = byte_vocab(b'{"', b'":', b' "', b'", "', b"true", b"null", b'"}', b"ab", b"[]", b"\xc3\xa9x")


def test_the_default_raises_and_close_writes_the_required_rest():
    with pytest.raises(Truncated) as caught:
        preferring("at")("Hi", NOTE, max_tokens=26)
    assert caught.value.partial == {"s": "a" * 19}
    result = preferring("at").generate("Hi", NOTE, max_tokens=26, on_limit="close")
    assert result.finish_reason == "closed" and len(result.tokens) <= 26
    assert result.value["s"].startswith("aaaa") and result.value["ok"] is True


def test_the_model_is_left_alone_if_its_own_output_fits():
    text = '{"s": "hello", "ok": true}'
    result = saying(text).generate("Hi", NOTE, max_tokens=len(text), on_limit="close")
    assert (result.text, result.finish_reason) == (text, "stop")


@pytest.mark.parametrize(
    "value",
    [
        ["+"] * 9,
        ["a", "", "", "", "", ""],
        [7, 8, 9, 1, 2],
        {"x": 1, "yy": 2, "a b c": 3},
        [[1], [2], [3], [4]],
    ],
)
def test_closing_neither_drops_nor_invents_a_member(vocab, value):
    def members(each):
        return [*each.items()] if isinstance(each, dict) else each

    kind = dict[str, int] if isinstance(value, dict) else list[list[int] | str | int]
    model, counts = writing(json.dumps(value), vocab), []
    for budget in range(2, len(vocab.encode(json.dumps(value))) + 1):
        closed = model("Hi", kind, max_tokens=budget, on_limit="close")
        assert members(closed) == members(value)[: len(closed)]
        assert [*model.stream("Hi", kind, max_tokens=budget, on_limit="close")][-1].result.value == closed
        counts.append(len(closed))
    assert counts == sorted(counts) and counts[-1] == len(value) and counts[-2] >= len(value) - 2


def test_a_budget_that_nothing_fits_is_refused_before_any_pass():
    model = random_model(0)
    with pytest.raises(UsageError, match="within 20 tokens"):
        model("Hi", NOTE, max_tokens=20, on_limit="close")
    assert model.runtime.passes == []
    assert model("Hi", NOTE, max_tokens=21, on_limit="close") == {"s": "", "ok": True}


@pytest.mark.parametrize(
    ("pattern", "shortest"),
    [
        (r"[a-z}]+@[a-z]+\.(com|org)", 7),
        (r"(\d+\.)+x", 3),
        (r"(?s).*THE END", 7),
        (r"(ab|cd)*é{3}", 6),
        (r"\w{40,}!", 41),
        (r"(0[a-z]{30}|9)", 1),
    ],
)
@pytest.mark.parametrize("slack", [0, 9])
def test_a_regex_closes_even_with_nothing_to_spare(pattern, shortest, slack):
    result = random_model(slack).generate(
        "Hi", bytegate.regex(pattern), max_tokens=shortest + slack, on_limit="close"
    )
    assert re.fullmatch(pattern, result.text) and len(result.tokens) <= shortest + slack


def test_a_recursive_grammar_unwinds():
    nested = bytegate.lark('start: item\nitem: "(" item ("+" item)* ")" | "begin " item " end" | "x"')
    assert (
        preferring("(").generate("Hi", nested, max_tokens=61, on_limit="close").text
        == "(" * 30 + "x" + ")" * 30
    )
    assert preferring("b")("Hi", nested, max_tokens=25, on_limit="close") == "begin begin x end end"


def test_free_text_is_left_by_the_words_that_end_it():
    reasoning = bytegate.lark('start: thought "yes"\nthought[lazy]: /(?s:.*)/ "</think>"')
    assert preferring("a")("Hi", reasoning, max_tokens=14, on_limit="close") == "aaa</think>yes"


def test_a_search_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr("bytegate_grammars.limits.ENDING_SECONDS", -1)
    with pytest.raises(UsageError, match="found no valid output"):
        random_model(0)("Hi", NOTE, max_tokens=100, on_limit="close")


def test_a_named_token_can_be_part_of_an_ending():
    vocab = bytegate.Vocabulary.from_tokens([b"a", b"<done>", b"<stop>"], eos=2, control=[1])
    result = preferring("a", vocab).generate(
        [0], bytegate.lark("start: /a*/ <done>"), max_tokens=4, on_limit="close"
    )
    assert result.tokens == [0, 0, 0, 1]


def test_deferred_checks_hold_in_an_ending():
    words = {"type": "array", "items": {"type": "string"}, "uniqueItems": True, "minItems": 4}
    assert len({*preferring("a")("Hi", words, max_tokens=40, on_limit="close")}) >= 4


@given(
    schemas(deferred=False),
    st.integers(0, 2**32),
    st.integers(1, 120),
    st.sampled_from([byte_vocab(), WORDY]),
)
def test_any_budget_that_is_accepted_gives_a_valid_value(schema, seed, budget, vocab):
    try:
        stream = random_model(seed, vocab).stream("Hi", schema, max_tokens=budget, on_limit="close")
    except bytegate.ConstraintError:
        reject()
    except UsageError:  # It may refuse only a budget that is too small for the first ending that it finds.
        assert budget < len(find_ending(vocab.matcher(schema), 4000))
        reject()
    chunks = list(stream)
    result = chunks[-1].result
    jsonschema.validate(json.loads(result.text), schema)
    assert len(result.tokens) <= budget and "".join(chunk.text for chunk in chunks) == result.text
