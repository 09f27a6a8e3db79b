"""Random schemas under random logits."""

import json

import jsonschema
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import bytegate
from schema_strategies import schemas
from scripted import random_model
from support import STOP, byte_vocab

VOCAB = byte_vocab(b'{"', b'":', b' "', b'", "', b"true", b"null", b'"}', b"ab", b"[]", b"\xc3\xa9x", b"")
CLOSERS = np.array([3.0 * (piece[:1] in b'"]}') + 3.0 * (piece == b"<stop>") for piece in VOCAB])


@given(st.booleans().flatmap(schemas), st.integers(0, 2**32))
def test_pick_allows_and_mask_agree(schema, seed):
    try:
        matcher = VOCAB.matcher(schema)
    except bytegate.ConstraintError:
        return
    random = np.random.default_rng(seed)
    while not matcher.stopped and len(matcher.tokens) < 40:
        mask, forced = matcher.mask(), matcher.forced()
        allows = np.array([matcher.allows(token) for token in range(len(VOCAB))])
        if forced:
            assert np.flatnonzero(mask).tolist() == forced[:1]
        elif matcher.watched:
            assert not (allows & ~mask).any()
        else:
            assert (mask == allows).all()
            assert matcher.must_stop == (np.flatnonzero(mask).tolist() == [STOP])
        assert matcher.can_stop == allows[STOP]
        if not (mask & allows).any():
            assert matcher.watched
            return
        logits = random.gumbel(size=len(VOCAB)) + CLOSERS
        assert matcher.pick(logits) == np.where(mask & allows, logits, -np.inf).argmax()
        matcher.advance(matcher.pick(logits))


def test_every_finished_output_is_valid():
    finished = []

    @given(st.booleans().flatmap(schemas), st.integers(0, 2**32))
    def check(schema, seed):
        try:
            result = random_model(seed, VOCAB, CLOSERS).batch(["Hi"], schema, max_tokens=400)[0]
        except bytegate.ConstraintError:
            return
        finished.append(result.error is None)
        if result.finish_reason == "stop":  # Whether or not our own last check passed it.
            jsonschema.validate(json.loads(result.text), schema)

    check()
    assert sum(finished) > 0.7 * len(finished)
