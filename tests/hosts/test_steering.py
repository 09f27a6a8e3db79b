import numpy as np
import pytest

import bytegate
from bytegate.hosts.guide import Steering
from bytegate.matching.masks import argmax
from scripted import meaning
from support import STOP, byte_vocab

FEW, HALF, MOST = "[a-c]", "[ -~]", r'[^"]+'


def steer(matcher, logits):
    Steering(matcher, bytegate.regex("a")).steer(logits, logits)


@pytest.mark.parametrize("pattern", [FEW, "[a-z ]+", MOST])
def test_steering_leaves_exactly_the_masked_logits(vocab, pattern):
    matcher = vocab.matcher(bytegate.regex(pattern))
    logits = np.random.default_rng(0).normal(size=(len(vocab), 3)).astype(np.float32)[:, 1]
    logits[~matcher.mask() & (logits > 2)] = np.nan  # A banned NaN does no harm.
    expected = np.where(matcher.mask(), logits, -np.inf)
    steer(matcher, logits)
    np.testing.assert_array_equal(logits, expected)


@pytest.mark.parametrize("pattern", [FEW, HALF, MOST])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_that_cannot_be_sampled_raises(vocab, pattern, bad):
    vocab = byte_vocab() if pattern == HALF else vocab
    matcher, logits = vocab.matcher(bytegate.regex(pattern)), np.zeros(len(vocab), np.float32)
    logits[matcher.mask() if bad < 0 else vocab.encode("b")] = bad
    with pytest.raises(bytegate.GenerationError, match=str(bad)):
        steer(matcher, logits)


def test_under_deferred_checks_the_likeliest_allowed_tokens_are_left():
    matcher = byte_vocab().matcher(bytegate.regex(r"([ -~])(?!\1)[ -~]"))
    matcher.advance(ord("~"))
    for slope, left in [(0.01, range(76, 126)), (3, range(122, 126))]:
        logits = np.arange(STOP + 1, dtype=np.float32) * slope
        steer(matcher, logits)
        assert np.isfinite(logits).nonzero()[0].tolist() == list(left)


def test_an_unlikely_token_is_found_when_deferred_checks_refuse_the_rest():
    matcher = byte_vocab().matcher(bytegate.regex(r"([\x00-\x7f])\1"))
    matcher.advance(1)
    logits = np.arange(STOP + 1, dtype=np.float32)
    steer(matcher, logits)
    assert np.isfinite(logits).nonzero()[0].tolist() == [1]


@pytest.mark.parametrize("shift", [-100, 100])
def test_the_favourite_is_found_among_llama_cpps_records(shift):
    records = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    records[:, 1] += shift
    assert argmax(records[:, 1]) == np.argmax(records[:, 1].copy())


def test_a_prompt_may_hold_ids_of_images_that_are_in_no_vocabulary(tiny, hf_tokenizer):
    import torch

    processor, scores = bytegate.logits_processor(tiny, str, tokenizer=hf_tokenizer), torch.zeros(1, 49_152)
    scores[0, hf_tokenizer.encode("Ana")[0]] = 9
    assert hf_tokenizer.decode(processor(torch.tensor([[-1, 49_160, 5]]), scores).argmax()) == '"'


def test_the_rows_of_a_hosts_batch_are_repaired_apart(tiny, hf_tokenizer, vocab):
    import torch

    texts = [r'"C:\temp\a"', r'"C:\Users\a"', r'"C:\Apps\a"']
    scores = [meaning(text, vocab).runtime.score for text in texts]
    rows = [[vocab.marker_id("<|im_start|>")] for _ in texts]
    with bytegate.logits_processor(tiny, str, tokenizer=hf_tokenizer) as processor:
        for _ in range(16):
            logits = torch.tensor(np.array([score(row) for score, row in zip(scores, rows, strict=True)]))
            for row, token in zip(
                rows, processor(torch.tensor(rows), logits).argmax(-1).tolist(), strict=True
            ):
                row.append(token)
    assert [processor.parse(row) for row in rows] == ["C:\temp\\a", r"C:\Users\a", r"C:\Apps\a"]


def test_a_repair_offers_no_token_that_another_filter_has_banned(vocab):
    constraint, (wanted,), (repair,) = bytegate.json_schema(bool), vocab.encode("True"), vocab.encode("true")
    for logit, expected in [(-5, 9), (-np.inf, -np.inf)]:
        logits = np.zeros(len(vocab), np.float32)
        logits[[wanted, repair]] = 9, logit
        Steering(vocab.matcher(constraint), constraint).steer(logits, logits)
        assert logits[repair] == expected


def test_a_recent_mask_comes_back_as_the_same_bytes():
    interned = byte_vocab().matcher(bool).grammar.cache.interned
    first, other = interned(bytearray(b"ab")), interned(bytearray(b"ac"))
    assert (first, other) == (b"ab", b"ac") and interned(bytearray(b"ab")) is first
