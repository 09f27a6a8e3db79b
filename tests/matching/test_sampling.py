from collections import Counter

import numpy as np
import pytest

import bytegate
from bytegate import UsageError
from bytegate.matching.sampling import top
from support import byte_vocab

DRAWS = 3000
LETTERS = bytegate.regex("[a-z]+")


def mask_then_sample(logits, mask, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """The odds of each token, worked out the slow and obvious way."""
    ranked = sorted(np.flatnonzero(mask), key=lambda token: -logits[token])[: top_k or None]
    odds = np.exp(logits[ranked] - logits[ranked[0]]).astype(float)
    odds /= odds.sum()
    keep = (odds.cumsum() - odds < top_p) & (odds >= min_p * odds[0])
    weights = odds[keep] ** (1 / temperature)
    return dict(zip(np.array(ranked)[keep].tolist(), weights / weights.sum(), strict=True))


def assert_drawn_from(odds, counts):
    assert counts.keys() <= odds.keys()
    # Rare tokens share one bin, so that the chi-squared bound holds.
    rare = [token for token, share in odds.items() if share * DRAWS < 10]
    bins = [[token] for token in odds.keys() - {*rare}] + [rare] * bool(rare)
    expected = np.array([DRAWS * sum(odds[token] for token in group) for group in bins])
    seen = np.array([sum(counts[token] for token in group) for group in bins])
    assert ((seen - expected) ** 2 / expected).sum() < len(bins) + 5 * (2 * len(bins)) ** 0.5


@pytest.mark.parametrize("banned_boost", [-3, 1.5], ids=["checks hit", "checks miss"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 0.8, "top_k": 8, "top_p": 0.8, "min_p": 0.1},
        {"temperature": 1.0, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_check_first_has_the_distribution_of_mask_then_sample(options, banned_boost):
    matcher, random = byte_vocab().matcher(LETTERS), np.random.default_rng(1)
    logits = (random.normal(size=257) * 1.5 + banned_boost * ~matcher.mask()).astype(np.float32)
    counts = Counter(matcher.pick(logits, seed=random, **options) for _ in range(DRAWS))
    assert_drawn_from(mask_then_sample(logits, matcher.mask(), **options), counts)


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"temperature": 1.0, "top_k": 20}], ids=str)
def test_the_distribution_holds_over_a_real_vocabulary(vocab, options):
    matcher, random = vocab.matcher(LETTERS), np.random.default_rng(2)
    logits = (random.normal(size=len(vocab)) * 4).astype(np.float32)
    counts = Counter(matcher.pick(logits, seed=random, **options) for _ in range(DRAWS))
    assert_drawn_from(mask_then_sample(logits, matcher.mask(), **options), counts)


def test_top_k_chooses_among_allowed_tokens():
    logits = np.zeros(257)
    logits[[ord("!"), ord("q")]] = 9, 1
    assert byte_vocab().matcher(LETTERS).pick(logits, temperature=1, top_k=1) == ord("q")


def test_penalties_and_bias_move_the_choice_and_leave_the_logits_alone():
    matcher = byte_vocab().matcher(LETTERS)
    matcher.advance(ord("a"))
    matcher.advance(ord("a"))
    logits = np.zeros(257)
    logits[[ord("a"), ord("b")]] = 3, 2
    for options, letter in [
        ({}, "a"),
        ({"repeat_penalty": 1.4}, "a"),
        ({"repeat_penalty": 1.6}, "b"),
        ({"presence_penalty": 0.6}, "a"),
        ({"frequency_penalty": 0.6}, "b"),
        ({"logit_bias": {ord("z"): 5, ord("!"): 50}}, "z"),
    ]:
        assert chr(matcher.pick(logits, **options)) == letter
    assert logits.sum() == 5


def test_a_bare_seed_reproduces_without_repeating_one_draw():
    def letters():
        matcher = byte_vocab().matcher(bytegate.regex("[a-z]{12}"))
        while not matcher.must_stop:
            matcher.advance(matcher.pick(np.zeros(257), temperature=1, seed=7))
        return matcher.tokens

    assert letters() == letters() and len(set(letters())) > 4


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"top_p": 1.5}, {"top_k": 2.5}, {"min_p": float("nan")}, {"tempreature": 1}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        byte_vocab().matcher(LETTERS).pick(np.zeros(257), **options)


@pytest.mark.parametrize("count", [1, 40, 512, 600])
def test_top_agrees_with_sorting(count):
    logits = np.random.default_rng(count).normal(size=50_001).astype(np.float32)
    logits[-1] = 9
    assert top(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()
