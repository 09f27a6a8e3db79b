import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

import bytegate
from bytegate import TokenKind, Vocabulary, VocabularyError

BYTES = [bytes([byte]) for byte in range(256)]
STRING = {"type": "string"}


def allowed(matcher):
    return set(np.flatnonzero(matcher.mask()).tolist())


def after(vocab, constraint, ids):
    matcher = vocab.matcher(constraint)
    for token in ids:
        matcher.advance(token)
    return matcher


@pytest.fixture(scope="module")
def small():
    tokens = [*BYTES, b"<stop>", b"[CALL]", b"<think>", b"", b"ab"]
    return Vocabulary.from_tokens(tokens, eos="<stop>", control=[257], user_defined=["<think>"])


def test_each_id_has_bytes_and_a_kind(small):
    assert (len(small), small[260], small[np.int64(257)]) == (261, b"ab", b"[CALL]")
    kinds = [small.kind(token).name for token in range(256, 261)]
    assert kinds == ["CONTROL", "CONTROL", "USER_DEFINED", "UNUSED", "TEXT"]
    assert small.markers == {"<stop>": 256, "[CALL]": 257, "<think>": 258}
    assert (small.marker_id("[CALL]"), small.marker_id("ab")) == (257, None)


def test_control_tokens_show_only_when_asked(small):
    ids = [258, 260, 257, 256]
    assert small.decode(ids) == "<think>ab"
    assert small.decode(ids, special=True) == "<think>ab[CALL]<stop>"
    assert small.encode("<think>ab[CALL]<stop>", special=True) == ids
    assert small.encode("ab<stop>") == [260, *b"<stop>"]


def test_decode_takes_lists_arrays_tensors_and_batches(small):
    import torch

    rows = [[260, 99], [0xC3, 0xA9]]
    for make in (list, np.array, torch.tensor):
        assert small.decode(make(rows[0])) == "abc"
        assert small.decode_batch(make(rows)) == ["abc", "é"]
    assert (small.decode([0xC3]), small.decode_bytes([0xC3])) == ("\ufffd", b"\xc3")


@pytest.mark.parametrize("ids", [[-1], [261], [1.0], [[1]], 5, "ab"])
def test_decode_refuses_what_is_no_list_of_ids(small, ids):
    with pytest.raises(VocabularyError, match="ids"):
        small.decode(ids)


def test_a_lone_surrogate_is_refused_with_its_place(vocab):
    for convert in (vocab.encode, vocab.tokenize):
        with pytest.raises(VocabularyError, match=r"surrogate.*index 2"):
            convert("ab\ud800")


@given(st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=8), st.data())
def test_any_text_that_tokens_can_spell_is_encoded(words, data):
    vocab = Vocabulary.from_tokens(map(str.encode, words))
    chosen = data.draw(st.lists(st.sampled_from(words), max_size=8))
    ids = vocab.encode("".join(chosen))
    assert vocab.decode(ids) == "".join(chosen)
    assert len(ids) <= len(chosen)


def test_changing_a_result_does_not_change_the_next(small):
    small.encode("ab").append(1)
    assert small.encode("ab") == [260]


def test_every_stop_token_ends_the_output():
    vocab = Vocabulary.from_tokens([*BYTES, b"<a>", b"<b>"], eos=[257, 256])
    assert allowed(after(vocab, bool, b"true")) == {256, 257}
    assert vocab.eos_id == 257


def test_a_stop_token_never_matches_text(gpt2):
    (stop,) = gpt2.encode("stop")
    vocab = Vocabulary.load(gpt2, eos=stop)
    matcher = after(vocab, STRING, vocab.encode('"a'))
    logits = np.zeros(len(vocab), np.float32)
    logits[stop] = 9
    assert not matcher.mask()[stop] and matcher.pick(logits) != stop
    assert stop not in vocab.encode("stop") and vocab.decode(vocab.encode("stop")) == "stop"


def test_matching_asks_for_a_stop_token_instead_of_guessing():
    vocab = Vocabulary.from_tokens([*BYTES, b"</s>"], control=[256])
    with pytest.raises(VocabularyError, match=r"eos=.*'</s>'"):
        vocab.matcher(bool)


@pytest.mark.parametrize("eos", [256, -1, "</s>", 1.5])
def test_a_stop_token_must_exist(eos):
    with pytest.raises(VocabularyError, match="The stop token"):
        Vocabulary.from_tokens(BYTES, eos=eos)


def test_ids_past_the_tokens_are_banned(small):
    wide = Vocabulary.load(small, size=320)
    assert (wide.to_llguidance().vocab_size, wide.kind(300)) == (320, TokenKind.UNUSED)
    for vocab in (small, wide):
        logits = np.zeros(320, np.float32)
        logits[300] = 9
        after(vocab, STRING, b'"').apply(logits)
        assert np.isneginf(logits[261:]).all() and logits[260] == 0


def test_a_narrower_size_spells_without_the_lost_tokens(vocab):
    narrow = Vocabulary.load(vocab, size=1000)
    ids = narrow.encode("information")
    assert max(ids) < 1000 and narrow.decode(ids) == "information"
    with pytest.raises(VocabularyError, match="cut to 1000"):
        narrow.tokenize("information")


@pytest.mark.parametrize("size", [0, -1, 2**31, 2.5, 100])
def test_a_size_that_cannot_work_is_refused(small, size):
    with pytest.raises(VocabularyError, match=str(size)):
        Vocabulary.load(small, size=size)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [([], "0 token ids"), (["a"], "as bytes"), ([b"a", b"b" * 1025], "token 1 has 1,025 bytes")],
)
def test_a_bad_token_list_is_refused(tokens, cause):
    with pytest.raises(VocabularyError, match=cause):
        Vocabulary.from_tokens(tokens)


def test_tokens_at_the_length_limit_reach_the_engine():
    vocab = Vocabulary.from_tokens([*BYTES, b"<" * 1024, b"a" * 1024], eos=256)
    assert 257 in allowed(after(vocab, STRING, b'"'))


def test_tokens_may_hold_part_of_a_character():
    vocab = Vocabulary.from_tokens([b"\xe9\x9b", b"\xa8", b"\xe9", b"\x9b", b'"', b"</s>"], eos=5)
    assert allowed(after(vocab, {"const": "雨"}, [4, 0])) == {1}
    assert allowed(after(vocab, STRING, [4, 0])) == {1, 3}


def test_a_marker_spelled_in_a_string_is_text(small):
    matcher = small.matcher({"const": "<think>"})
    while not matcher.stopped:
        matcher.advance(min(allowed(matcher)))
    assert matcher.tokens == [*b'"<think>"', 256]


def test_a_grammar_names_a_marker_of_any_spelling(small):
    assert allowed(small.matcher(bytegate.lark('start: <think> "x"'))) == {258}
    matcher = small.matcher(bytegate.lark(f'start: <[{small.marker_id("[CALL]")}]> "x"'))
    assert allowed(matcher) == {257}
    assert matcher.count_allowed([257, *b"x", 256]) == 3
    with pytest.raises(bytegate.ConstraintError, match="<CALL>"):
        small.matcher(bytegate.lark('start: <CALL> "x"'))


def test_the_engine_sees_no_token_with_its_marker_byte():
    vocab = Vocabulary.from_tokens(
        [*BYTES, b"<stop>", b"\xff", b"a\xff", b"", b"<m>"], eos=256, control=[259, 260]
    )
    matcher = LLMatcher(vocab.to_llguidance(), "start: /a*/ <[260]>")
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    assert np.flatnonzero(bits).tolist() == [ord("a"), 260]


def test_slices_change_no_mask(vocab):
    matchers = [
        LLMatcher(vocab.to_llguidance(slices), r'start: /[^"]*/') for slices in (None, [], ["[a-z]+"])
    ]
    assert len({matcher.compute_bitmask() for matcher in matchers}) == 1
    with pytest.raises(VocabularyError, match="slices"):
        vocab.to_llguidance(["("])


def test_a_used_vocabulary_pickles(small):
    before = allowed(after(small, STRING, b'"'))
    copy = pickle.loads(pickle.dumps(small))
    assert (allowed(after(copy, STRING, b'"')), copy.markers) == (before, small.markers)
