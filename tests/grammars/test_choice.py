import enum

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bytegate
from bytegate import ConstraintError, GenerationError
from bytegate_grammars.escaping import literal
from support import accepts

AWKWARD = st.text(
    st.sampled_from('\\"/|.*()[]{}^$&~-#<> \n\r\0\x7f\x85\u2028aé🌧') | st.characters(codec="utf-8")
)


@given(st.lists(AWKWARD, min_size=1, max_size=5), AWKWARD)
def test_any_text_stays_text(options, other):
    # To lark, JSON's \b is two characters.
    strings = (' "\\x08" '.join(map(literal, option.split("\b"))) for option in options)
    for constraint in bytegate.choice(options), bytegate.lark("start: " + " | ".join(strings)):
        for text in [*options, other, options[0] + other, options[0][:-1]]:
            assert accepts(constraint, text) == (text in options)


def test_the_option_itself_comes_back():
    color = enum.Enum("Color", {"RED": "red", "BLUE": "blue"})
    assert bytegate.choice(color).parse("red") is color.RED
    assert bytegate.choice(range(5)).parse("3") == 3
    assert bytegate.choice([1]).parse("1") == 1 and bytegate.choice([True]).parse("True") is True
    with pytest.raises(GenerationError, match="'re' is not an option"):
        bytegate.choice(color).parse("re")


def test_twenty_thousand_options(vocab):
    constraint = bytegate.choice(f"{number * 7919:x} item" for number in range(20_000))
    matcher = vocab.matcher(constraint)
    for token in vocab.encode(f"{19_999 * 7919:x} item"):
        assert matcher.mask().any()
        matcher.advance(token)
    assert matcher.must_stop and constraint.shape.endswith(", ...")


def test_the_model_is_told_a_few_options(model):
    constraint = bytegate.choice(["Berlin", "Paris", "Rome"])
    assert constraint.shape == "one of: Berlin, Paris, Rome"
    assert bytegate.choice(["a, b", "c"]).shape == 'one of: "a, b", "c"'
    assert model("What is the capital of France?", constraint) == "Paris"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("yes", "list of options"),
        ([], "this has 0"),
        (range(20_001), "1 to 20,000"),
        (["a", None], "Option 1 is a NoneType"),
        ([1, "1"], "spelled alike"),
        (["\ud800"], "lone surrogate"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ConstraintError, match=message):
        bytegate.choice(options)
