"""Vocabularies that cannot spell every text."""

import pytest

import bytegate
from bytegate import Vocabulary, VocabularyError
from support import random_walk

FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


@pytest.fixture(scope="module")
def t5(hub):
    return Vocabulary.load(hub("google-t5/t5-small"))


@pytest.fixture(scope="module")
def bert(hub):
    return Vocabulary.load(hub("google-bert/bert-base-uncased"), eos="[SEP]")


def outputs(vocab, constraint):
    return {vocab.decode(random_walk(vocab.matcher(constraint), len(vocab), seed)) for seed in range(12)}


def test_forced_text_may_end_inside_a_character(t5):
    assert outputs(t5, bytegate.choice(["é", "è"])) == {"é", "è"}


def test_forced_text_may_end_inside_the_only_token_that_spells_it(bert):
    assert outputs(bert, FLAG) == {'{"a": true}', '{"a": false}'}


def test_encode_names_the_character(t5):
    assert ord("{") in t5.table.missing_bytes
    with pytest.raises(VocabularyError, match=r"cannot spell '\{' \(U\+007B LEFT CURLY BRACKET\)"):
        t5.encode("a {b")


@pytest.mark.parametrize(
    ("constraint", "character"),
    [(FLAG, "{"), (bytegate.regex("[ab]{3}雨"), "雨"), (bytegate.regex("a[<{]"), "<")],
)
def test_matching_names_the_character(t5, constraint, character):
    with pytest.raises(VocabularyError, match=f"cannot spell '{character}'"):
        outputs(t5, constraint)


def test_a_rare_missing_byte_is_named_and_costs_no_forced_tokens(vocab):
    assert vocab.matcher(FLAG).forced()
    with pytest.raises(VocabularyError, match=r"U\+0004"):
        outputs(vocab, bytegate.regex("[ab]{9}\x04"))


@pytest.mark.parametrize(
    ("name", "characters"),
    [("vocab", "\x1d\x04\U00040000"), ("t5", "\x1d\x01"), ("bert", "\x00\u200b\ufffd")],
)
def test_a_character_that_the_tokenizer_drops_still_parts_its_neighbours(request, name, characters):
    vocab = request.getfixturevalue(name)
    chat = bytegate.ChatFormat(vocab.chat_template, vocab)
    marker = vocab[min(vocab.eos_ids)].decode()
    for character in characters:
        assert vocab.tokenize(f"qty 12{character}34") == vocab.tokenize("qty 12 34")
        for start in "qty", marker if name == "vocab" else "":
            assert chat.render(f"{start} 12{character}34") == chat.render(f"{start} 12 34")


def test_a_character_that_the_tokenizer_reads_is_left_alone(vocab, bert):
    text = "a\tb\x00c\u200dd\xa0é雨"
    assert vocab.decode(vocab.tokenize(text)) == text
    assert bert.tokenize("cafe\u0301s") == bert.tokenize("cafes")
