"""Limits on what one call may ask for, which keep it from holding up others."""

import pytest

import bytegate
from bytegate import PromptTooLong, Quote, UsageError
from bytegate_grammars import limits
from scripted import saying


def test_the_number_of_stop_strings_is_limited():
    stops = [f"stop {n}" for n in range(limits.STOP_STRINGS - 1)] + ["b"]
    result = saying("abc").generate([0], stop=stops)
    assert (result.text, result.stop_string) == ("a", "b")
    with pytest.raises(UsageError, match=f"at most {limits.STOP_STRINGS} strings"):
        saying("abc").generate([0], stop=[*stops, "c"])


def test_the_start_of_an_options_name_is_answered_with_that_option():
    with pytest.raises(UsageError, match=r"no option 'temp': use temperature\.$"):
        saying("abc").generate([0], temp=0.1)


def test_the_length_of_a_stop_string_is_limited():
    assert saying("abc").generate([0], stop="a" * limits.STOP_CHARACTERS).text == "abc"
    with pytest.raises(UsageError, match=f"at most {limits.STOP_CHARACTERS:,} characters"):
        saying("abc").generate([0], stop="a" * (limits.STOP_CHARACTERS + 1))


def test_the_length_of_a_source_is_limited():
    source = "Ana " + "x" * (limits.SOURCE_CHARACTERS - 4)
    assert bytegate.json_schema(Quote, source=source).parse('"Ana"') == "Ana"
    with pytest.raises(UsageError, match="split it"):
        bytegate.json_schema(Quote, source=source + "x")


@pytest.mark.parametrize("raw", [False, True])
def test_a_prompt_that_cannot_fit_is_refused_before_it_is_all_tokenized(vocab, monkeypatch, raw):
    model, sizes, tokenize = saying("a", vocab, vocab.chat_template), [], type(vocab).tokenize
    monkeypatch.setattr(
        type(vocab), "tokenize", lambda self, text: sizes.append(len(text)) or tokenize(self, text)
    )
    with pytest.raises(PromptTooLong, match="has about") as raised:
        model.generate("word " * 1_000_000, raw=raw)
    assert sum(sizes) < 100_000 and raised.value.prompt_tokens == pytest.approx(1_000_000, rel=0.01)


def test_a_prompt_of_long_tokens_is_not_taken_for_too_long(vocab):
    result = saying("a", vocab, vocab.chat_template).generate(" international" * 4000, max_tokens=5)
    assert result.usage.prompt_tokens > 4000
