"""Random schemas, values and logits, judged by validators that share no code with the grammar."""

import json
import math
from collections import Counter
from contextlib import suppress
from itertools import product

import jsonschema
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import conformance
from bytegate import ConstraintError, GenerationError, json_schema
from bytegate_grammars.schema.formats import PATTERNS
from schema_strategies import VALUES, any_schemas
from support import STOP, accepts, byte_vocab, random_walk

ORDERS = [None, True, False]
BIAS = np.zeros(STOP + 1)
BIAS[[*b'ab"]},[{', STOP]] = 4
BIAS[ord("\\")] = -99  # Python's `$`, unlike ECMAScript's, matches before a final newline.


def outputs(constraint, count, bias=BIAS):
    for seed in range(count):
        with suppress(GenerationError):  # A deferred check can leave no way on, and this cannot go back.
            if tokens := random_walk(byte_vocab().matcher(constraint), STOP + 1, seed, 120, bias):
                yield bytes(tokens[:-1]).decode()


def test_what_is_valid_is_accepted_and_nothing_else_is_accepted_or_generated():
    counts = Counter()

    @settings(max_examples=200)
    @given(any_schemas(), st.lists(VALUES, min_size=8, max_size=8), st.booleans(), st.sampled_from(ORDERS))
    def check(schema, values, extra_keys, any_order):
        is_valid = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid
        try:
            constraint = json_schema(schema, extra_keys=extra_keys, any_order=any_order)
        except ConstraintError:
            assert not any(map(is_valid, values))
            return
        for value in values:
            is_accepted = accepts(constraint, json.dumps(value, ensure_ascii=False))
            assert is_valid(value) or not is_accepted
            counts.update(valid=int(is_valid(value)), accepted=int(is_accepted))
        generated = [*outputs(constraint, 2)]
        assert all(is_valid(constraint.parse(text)) for text in generated)
        counts.update(walks=2, generated=len(generated))

    check()
    assert counts["generated"] > 0.8 * counts["walks"] > 200
    assert counts["accepted"] > 0.9 * counts["valid"] > 100


BOUNDS = (
    st.integers(-1200, 1200) | st.integers(-(2**65), 2**65) | st.floats(-50, 50).map(lambda x: round(x, 3))
)


@settings(max_examples=100)
@given(BOUNDS, BOUNDS, st.sampled_from(["integer", "number"]), st.booleans())
def test_a_range_holds_just_its_numbers(a, b, kind, exclusive):
    low, high = min(a, b), max(a, b) + 2
    assume(kind == "integer" or not exclusive or max(-low, high) < 2**52)  # Floats are sparse above.
    names = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    schema = {"type": kind, names[0]: low, names[1]: high}
    is_valid, constraint = jsonschema.Draft4Validator({"type": kind}).is_valid, json_schema(schema)
    for bound in low, high:
        near = [
            bound,
            math.floor(bound) - 1,
            math.ceil(bound) + 1,
            round(bound + 0.001, 3),
            round(bound - 0.1, 3),
        ]
        for number in near if abs(bound) < 1e12 else near[:3]:
            inside = is_valid(number) and (low < number < high if exclusive else low <= number <= high)
            if accepts(constraint, repr(number)) != inside:
                assert inside and (abs(number) > 2**53 or repr(number) == "-0.0")  # Floats are sparse there.
    assert [low <= json.loads(text) <= high for text in outputs(constraint, 3)] == [True] * 3


@pytest.mark.parametrize("name", sorted(PATTERNS.keys() - {"quote"}))
def test_a_format_writes_only_what_the_validator_takes(name):
    constraint = json_schema({"type": "string", "format": name})
    bias = np.zeros(STOP + 1)
    bias[[*b':/.-@"']] = 3
    assert len([constraint.parse(text) for text in outputs(constraint, 40, bias)]) > 3


def test_the_official_suite(corpus):
    cases = conformance.load(corpus / "json-schema-test-suite.jsonl.xz")
    outcomes = [conformance.run(conformance.start_ours, byte_vocab(), case) for case in cases]
    valid = sum(test["valid"] for case in cases for test in case["tests"])
    assert [outcome.accepted for outcome in outcomes if outcome.accepted] == []
    assert sum(len(outcome.refused) for outcome in outcomes) < 0.05 * valid


def test_a_sample_of_real_schemas(corpus):
    cases = conformance.load(corpus / "maskbench.jsonl.xz", sample=300)
    outcomes = [conformance.run(conformance.start_ours, byte_vocab(), case) for case in cases]
    assert [outcome.accepted for outcome in outcomes if outcome.accepted] == []
    assert sum(outcome.passes for outcome in outcomes) >= 0.98 * len(cases)
    assert sum(outcome.passes and not outcome.deferred for outcome in outcomes) >= 0.93 * len(cases)


@pytest.mark.parametrize(
    "pattern", ["ab", "a+b$", "^ab", "^a|b", ".*a", '^[^"]*a', "(?<!.)a", r"\ba", "a(?!b)"]
)
@pytest.mark.parametrize("lengths", [{}, {"minLength": 3}, {"maxLength": 3}], ids=str)
def test_a_pattern_is_searched_for_after_quotes_too(pattern, lengths):
    schema = {"type": "string", "pattern": pattern} | lengths
    is_valid, constraint = jsonschema.Draft202012Validator(schema).is_valid, json_schema(schema)
    as_key = json_schema({"propertyNames": schema})
    for value in ("".join(each) for size in range(5) for each in product('ab"\\', repeat=size)):
        assert accepts(constraint, json.dumps(value)) == is_valid(value), value
        assert accepts(as_key, json.dumps({value: 1})) == is_valid(value), value


@pytest.mark.parametrize("whitespace", ["spaced", "compact", "flexible"])
def test_an_unlisted_key_is_any_but_a_listed_one(whitespace):
    listed = ["a", "ab", 'a": ', r'"\u0022"']
    schema = {"properties": {key: {"type": "null"} for key in listed}, "patternProperties": {"^x": False}}
    constraint = json_schema(schema, whitespace=whitespace)
    for key in (*listed, "x", "xa", "", "b", "abc", 'a"', 'a":', '"""', "ax"):
        assert accepts(constraint, constraint.write({key: None})) == (key not in ("x", "xa"))
        assert accepts(constraint, constraint.write({key: 1})) == (key not in (*listed, "x", "xa"))
