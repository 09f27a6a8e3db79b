import copy
import random
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLParserLimits

import bytegate
from bytegate import GenerationError, TokenRejected, UsageError, Vocabulary
from bytegate_grammars import limits
from support import STOP, byte_vocab

BRANCHES = bytegate.lark('start: "a" S "x" | "b" S "y"\nS: /[0-9]+/')


def matcher_after(constraint, text, vocab=None):
    matcher = (vocab or byte_vocab()).matcher(constraint)
    for byte in text.encode():
        matcher.advance(byte)
    return matcher


def allowed(matcher):
    return set(np.flatnonzero(matcher.mask()).tolist())


def test_a_rejected_token_changes_nothing_and_is_named():
    matcher = matcher_after(BRANCHES, "a1")
    before = allowed(matcher)
    with pytest.raises(TokenRejected, match=r"Token 121 \(b'y'\) may not come after 'a1'"):
        matcher.advance(ord("y"))
    for token in (-1, 257, 2**40, STOP):
        assert not matcher.allows(token)
        with pytest.raises(TokenRejected):
            matcher.advance(token)
    assert allowed(matcher) == before == {*b"0123456789x"}
    assert matcher.tokens == [*b"a1"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_fork(duplicate):
    matcher = byte_vocab().matcher(BRANCHES)
    duplicate(matcher).advance(np.int64(ord("a")))
    assert allowed(matcher) == {*b"ab"}


def test_can_stop_and_must_stop():
    pattern = bytegate.regex("ab{1,2}")
    states = [matcher_after(pattern, text) for text in ("a", "ab", "abb")]
    assert [(m.can_stop, m.must_stop) for m in states] == [(False, False), (True, False), (True, True)]
    assert byte_vocab().matcher(bytegate.choice([""])).must_stop


def test_every_stop_token_is_allowed_at_the_end_and_none_before():
    vocab = Vocabulary.from_tokens([*(bytes([i]) for i in range(256)), b"<a>", b"stop"], eos=[256, 257])
    assert allowed(matcher_after(bool, "true", vocab)) == {256, 257}
    assert not allowed(matcher_after(str, '"a', vocab)) & {256, 257}


def test_only_stop_tokens_follow_a_stop_token():
    matcher = matcher_after(bytegate.regex("a+"), "a")
    assert matcher.count_allowed([97, STOP, STOP, 97]) == 3
    matcher.advance(STOP)
    assert matcher.stopped and matcher.must_stop and matcher.forced() == []
    assert allowed(matcher) == {STOP} and not matcher.allows(97)


def test_a_grammar_may_name_a_stop_token_only_as_its_last():
    assert allowed(matcher_after(bytegate.lark('start: "a" <stop>'), "a")) == {STOP}
    assert matcher_after(bytegate.lark('start: "a" <stop>'), "a").can_stop
    middle = matcher_after(bytegate.lark('start: "a" (<stop> "b" | "c")'), "a")
    assert allowed(middle) == {ord("c")} and not middle.allows(STOP)


def test_rollback_does_not_keep_the_engines_stale_mask():
    matcher = matcher_after(BRANCHES, "a0")
    matcher.mask()
    matcher.rollback(2)
    matcher.advance(ord("b"))
    matcher.advance(ord("0"))
    assert allowed(matcher) == {*b"0123456789y"}


def test_rollback_counts_a_stop_token_like_any_other():
    matcher = matcher_after(bytegate.regex("ab"), "ab")
    matcher.advance(STOP)
    matcher.rollback(1)
    assert matcher.tokens == [*b"ab"] and not matcher.stopped and allowed(matcher) == {STOP}
    with pytest.raises(UsageError, match="3 tokens: 2 have been"):
        matcher.rollback(3)


@given(st.integers(0, 2**32))
def test_rollback_and_fork_give_the_masks_of_a_fresh_matcher(seed):
    dice = random.Random(seed)
    constraint = dice.choice([list[int | dict[str, bool]], BRANCHES, set[int], list[str]])
    matcher = byte_vocab().matcher(constraint)
    for _ in range(12):
        for _ in range(dice.choice([1, 5, 90])):
            options = [token for token in allowed(matcher) if token < 128 and matcher.allows(token)]
            if options and not matcher.stopped:
                matcher.advance(dice.choice([token for token in options if token not in b"]xy"] or options))
        twin = matcher.fork()
        twin.rollback(dice.randint(0, min(len(twin.tokens), dice.choice([3, 200]))))
        for each in (matcher, twin):
            fresh = matcher_after(constraint, bytes(each.tokens).decode())
            assert allowed(each) == allowed(fresh) and each.settled == fresh.settled
        matcher = twin


def test_the_mask_narrows_forced_text_but_any_split_is_accepted(vocab):
    matcher = vocab.matcher(bytegate.regex(r"the quick brown fox \d"))
    assert matcher.forced()[:4] == vocab.encode("the quick brown fox")
    assert allowed(matcher) == {matcher.forced()[0]}
    letters = [vocab.encode(letter)[0] for letter in "the quick brown fox 1"]
    assert matcher.count_allowed(letters) == len(letters)


def test_a_dead_end_raises_and_is_no_end_of_text():
    digits = Vocabulary.from_tokens([b"1", b"2", b"<stop>"], eos=2)
    matcher = digits.matcher(bytegate.regex("[12][ab]"))
    matcher.advance(0)
    for attempt in (matcher.mask, lambda: matcher.pick(np.zeros(3)), lambda: matcher.apply(np.zeros(3))):
        with pytest.raises(bytegate.BytegateError):
            attempt()
    assert not matcher.can_stop
    matcher.rollback(1)
    assert allowed(matcher) == {0, 1}


def test_a_worn_out_lexer_is_replaced_unseen(monkeypatch):
    monkeypatch.setattr("bytegate_grammars.engine._LIMITS", LLParserLimits(max_lexer_states=1500))
    vocab = Vocabulary.from_tokens([b"a", b"b", b"<stop>"], eos=2)
    pattern, dice, grammars = bytegate.regex("[ab]*a[ab]{30}"), random.Random(0), set()
    for _ in range(40):
        matcher = vocab.matcher(pattern)
        for _ in range(60):
            assert allowed(matcher) >= {0, 1}
            matcher.advance(dice.randrange(2))
        grammars.add(matcher.grammar)
    assert len(grammars) > 1
    with pytest.raises(GenerationError, match="Simplify the constraint"):
        for _ in range(5000):
            matcher.mask()
            matcher.advance(dice.randrange(2))


def test_an_ambiguous_grammar_ends_in_an_error_and_not_in_a_hang(monkeypatch):
    monkeypatch.setattr(limits, "STEP_SECONDS", 0.001)
    with pytest.raises(GenerationError, match="less ambiguous"):
        matcher_after(bytegate.lark('start: s\ns: s s | "a"'), "a" * 400)


def test_masks_stay_the_same_when_slices_are_added(gguf_path):
    vocab = Vocabulary.load(gguf_path)
    matcher = vocab.matcher(list[str])
    matcher.advance(vocab.encode('["')[0])
    before, plain = matcher.mask(), matcher.grammar.tokenizer
    matcher.grammar.cache.note_slow_mask(10.0, matcher.grammar)
    sliced = vocab.matcher(list[str])
    sliced.advance(vocab.encode('["')[0])
    assert sliced.grammar.tokenizer is not plain
    assert (sliced.mask() == before).all() and (matcher.mask() == before).all()


def test_threads_share_a_compiled_grammar(vocab):
    tokens = vocab.encode('{"a": ["one", "two"], "b": []}')

    def masks():
        matcher = vocab.matcher(dict[str, list[str]])
        return [(matcher.bitmask().tobytes(), matcher.advance(token)) for token in tokens]

    seen = []
    threads = [threading.Thread(target=lambda: seen.append(masks())) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [masks()] * 4


@pytest.mark.parametrize("whitespace", ["spaced", "compact", "flexible"])
def test_sliced_masks_in_open_keys_and_searched_strings_are_exact(gguf_path, whitespace):
    vocab = Vocabulary.load(gguf_path)
    grammar = vocab.matcher(int).grammar
    grammar.cache.note_slow_mask(10.0, grammar)
    listed = {"name": {"type": "string", "pattern": "ab+c"}, "age": {"type": "null"}}
    constraint = bytegate.json_schema({"properties": listed}, extra_keys=True, whitespace=whitespace)
    matcher = vocab.matcher(constraint)
    plain = LLMatcher(vocab.to_llguidance([]), constraint.grammar)
    for token in vocab.encode(constraint.write({"name": 'a "ab" abbc.', "names": 1, "ag": 2})):
        assert matcher.bitmask().tobytes() == plain.compute_bitmask()[: len(vocab) // 8]
        matcher.advance(token)
        assert plain.consume_token(token)
