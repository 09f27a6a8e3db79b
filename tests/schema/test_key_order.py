"""Which orders of keys an object takes."""

import json
from itertools import permutations, product

import pytest

from bytegate import ConstraintError, json_schema
from scripted import saying
from support import STOP, accepts, byte_vocab

NULL = {"type": "null"}


def is_in_order(keys, required, any_order):
    listed = [key for key in keys if key in "abc"]
    if "z" in keys and not set(required) <= set(keys[: keys.index("z")]):
        return False
    if any_order is False:
        return list(keys) == sorted(keys)
    return any_order or all(
        before in listed[: listed.index(key)] for key in listed for before in required if before < key
    )


@pytest.mark.parametrize("any_order", [None, True, False])
@pytest.mark.parametrize("counts", [(0, 9), (1, 9), (2, 9), (0, 1), (0, 2), (2, 2), (3, 3), (0, 0)], ids=str)
def test_every_order_of_a_small_object(any_order, counts):
    for required, is_open in product(["", "a", "b", "c", "ac", "bc", "abc"], [False, True]):
        schema = {"type": "object", "properties": dict.fromkeys("abc", NULL), "required": [*required]}
        schema |= {"minProperties": counts[0], "additionalProperties": is_open and NULL}
        schema |= {"maxProperties": counts[1]} if counts[1] < 9 else {}
        if len(required) > counts[1]:
            with pytest.raises(ConstraintError):
                json_schema(schema, any_order=any_order)
            continue
        constraint, texts = json_schema(schema, any_order=any_order), []
        for keys in (keys for size in range(5) for keys in permutations("abcz", size)):
            is_valid = set(required) <= set(keys) and counts[0] <= len(keys) <= counts[1]
            wanted = is_valid and (is_open or "z" not in keys) and is_in_order(keys, required, any_order)
            text = json.dumps(dict.fromkeys(keys))
            assert accepts(constraint, text) == wanted, (schema, text)
            texts += [text] * wanted
        for start in {text[:-1] for text in texts if text != "{}"} if not is_open else ():
            has_more = any(text.startswith(start + ",") for text in texts)
            count = byte_vocab().matcher(constraint).count_allowed([*start.encode(), ord(",")])
            assert (count > len(start)) == has_more, (schema, start)


def test_required_keys_are_still_forced():
    schema = {"type": "object", "properties": dict.fromkeys("abcd", NULL), "required": ["a", "b"]}
    assert bytes(byte_vocab().matcher(schema).forced()) == b'{"a": null, "b": null'


def test_a_key_that_was_passed_over_is_not_lost():
    schema = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    assert saying('{"age": 3, "name": "Ana"}')("Go.", schema) == {"age": 3, "name": "Ana"}


def test_more_optional_keys_than_a_rule_has_bits():
    keys = [f"k{i:03}" for i in range(300)]
    constraint = json_schema(
        {"type": "object", "properties": dict.fromkeys(keys, NULL), "required": keys[:1]}
    )
    assert constraint.deferred == (("", "properties"),)
    assert accepts(constraint, json.dumps(dict.fromkeys([keys[0], *reversed(keys[1:])])))
    for key in "k001", "k299":
        tokens = [*f'{{"k000": null, "{key}": null, "{key}": null}}'.encode(), STOP]
        # Before its last digit, while there is a way on.
        assert byte_vocab().matcher(constraint).count_allowed(tokens) == len(
            '{"k000": null, "k001": null, "k00'
        )
