import numpy as np
import pytest

import bytegate
from bytegate import GenerationError, UsageError
from bytegate.matching import masks
from support import byte_vocab


@pytest.fixture(params=["few allowed", "most allowed"])
def matcher(request, vocab):
    return vocab.matcher(bytegate.regex("[0-9]+" if request.param == "few allowed" else "[^0]+"))


def expected(matcher, logits):
    mask = np.zeros(logits.shape[-1], bool)
    mask[: len(matcher.mask())] = matcher.mask()[: len(mask)]
    return np.where(mask, logits, -np.inf)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(49152,), (49300,), (40001,), (3, 49152), (2, 2, 50000)])
@pytest.mark.parametrize("stride", [1, 3])
def test_apply_masks_any_layout_in_place(matcher, dtype, shape, stride):
    whole = np.random.default_rng(0).normal(size=(*shape, stride)).astype(dtype)
    others, logits = whole[..., 1:].copy(), whole[..., 0]
    wanted = expected(matcher, logits)
    matcher.apply(logits)
    assert (logits == wanted).all() and (whole[..., 1:] == others).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_logit_is_an_error_only_where_it_is_allowed(matcher, bad):
    logits = np.where(matcher.mask(), 0.0, bad).astype(np.float32)
    for options in ({}, {"temperature": 1}, {"temperature": 1, "top_k": 5}):
        assert matcher.allows(matcher.pick(logits, **options))
    matcher.apply(logits)
    assert np.isfinite(logits).sum() == matcher.mask().sum()
    logits[np.flatnonzero(matcher.mask())[3]] = bad
    for call in (matcher.apply, matcher.pick, lambda row: matcher.apply(np.stack([np.zeros_like(row), row]))):
        with pytest.raises(GenerationError, match=f"has the logit {bad}"):
            call(logits.copy())


def test_a_row_with_nothing_left_is_an_error(matcher):
    logits = np.where(matcher.mask(), -np.inf, 0.0)
    for call in (matcher.apply, matcher.pick, lambda row: matcher.apply(row[:10])):
        with pytest.raises(GenerationError, match="every allowed token is at -inf"):
            call(logits.copy())


def test_what_cannot_be_changed_in_place_is_refused(matcher):
    for logits in ([0.0] * 10, np.zeros(10, int), np.broadcast_to(0.0, 10)):
        with pytest.raises(UsageError, match="writable numpy array"):
            matcher.apply(logits)


def test_bitmasks_have_the_layout_that_other_engines_apply(vocab):
    from llguidance.numpy import apply_token_bitmask_inplace

    matchers = [vocab.matcher(constraint) for constraint in (int, bool, list[str])]
    packed = bytegate.bitmasks(matchers)
    assert packed.dtype == np.int32 and packed.shape == (3, len(vocab) // 32)
    theirs, ours = np.zeros((2, 3, len(vocab)), np.float32)
    apply_token_bitmask_inplace(theirs, packed)
    bytegate.apply_masks(matchers, ours)
    assert (theirs == ours).all() and (np.isfinite(ours) == [m.mask() for m in matchers]).all()


def test_bitmasks_fill_a_wider_buffer():
    out = np.full((2, 12), -1, np.int32)
    bytegate.bitmasks([byte_vocab().matcher(bytegate.regex("[!A]"))], out)
    assert out.tolist() == [[0, 2, 2, *[0] * 9], [-1] * 12]
    with pytest.raises(UsageError, match=r"at least \(1, 9\)"):
        bytegate.bitmasks([byte_vocab().matcher(int)], out[:, :4])


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("width", [1, 63, 64, 999, 1000, 1024, 1025, 1100])
def test_a_mask_fits_a_row_of_any_width(share, width):
    mask = np.random.default_rng(0).random(1000) < share
    logits = np.arange(width, dtype=np.float32)
    wanted = np.where(np.append(mask, [False] * 100)[:width], logits, -np.inf)
    assert masks.apply(np.packbits(mask, bitorder="little").tobytes(), logits) == wanted.max()
    assert (logits == wanted).all()
