import json

import pytest

from bytegate import json_schema
from bytegate_grammars.constraint import Violation

STR = {"type": "string"}
SET = {"type": "array", "items": STR, "uniqueItems": True}
COLOURS = ["red", "rose", "blue", "green", "grey", "black", "white", "pink"]
ODD = {"oneOf": [{"type": "integer", "multipleOf": 2}, {"type": "integer", "multipleOf": 3}]}


def tagged(tag, value):
    return {
        "properties": {"kind": {"const": tag}, "value": value},
        "required": ["kind", "value"],
        "type": "object",
    }


def watch(schema, text):
    """The text at which the watcher refuses, and the text from where it would go back."""
    watcher, data, settled = json_schema(schema).watcher(), text.encode(), 0
    for end in range(1, len(data) + 2):
        try:
            if end > len(data):
                return watcher.finish()
            watcher = watcher.after(data[end - 1 : end])
        except Violation as violation:
            assert violation.start >= settled
            return data[:end].decode(), data[violation.start : end].decode()
        assert watcher.settled >= settled
        settled = watcher.settled
    return None


@pytest.mark.parametrize(
    ("schema", "text", "refused"),
    [
        (SET, r'["é\"", "b", "é\"", "c"]', (r'["é\"", "b", "é\""', r'"é\""')),
        (SET, r'["a", "\u0061"]', (r'["a", "\u0061"', r'"\u0061"')),
        (SET | {"items": {"enum": COLOURS}}, '["red", "red"]', ('["red", "re', '"re')),
        ({}, '[{"a": {"a": 1}, "a": 2}]', ('[{"a": {"a": 1}, "a"', '"a"')),
        ({"items": ODD}, "[2, 6, 3]", ("[2, 6,", "6,")),
        (ODD, "6", ("6", "6")),
        (
            {"anyOf": [tagged("set", SET), tagged("list", {"items": STR})]},
            '{"kind": "set", "value": ["a", "a"]}',
            ('{"kind": "set", "value": ["a", "a"', '"a"'),
        ),
        ({"anyOf": [tagged("set", SET), tagged("list", {})]}, '{"kind": "list", "value": ["a", "a"]}', None),
        ({}, "[" * 202, ("[" * 201, "[")),
    ],
    ids=lambda value: str(value)[:25],
)
def test_refuses_early_and_names_the_innermost_value(schema, text, refused):
    assert watch(schema, text) == refused


def test_a_back_reference_is_refused_as_the_string_grows():
    assert watch({"items": STR | {"pattern": r"^(.)\1-"}}, '["aa-", "ab-"]') == ('["aa-", "ab', '"ab')


def test_a_branch_that_a_check_ruled_out_cannot_carry_the_value():
    first = {"properties": {"a": SET, "b": {"const": 1}}}
    second = {"properties": {"a": {"items": STR}, "b": {"const": 2}}}
    assert watch({"anyOf": [first, second]}, '{"a": ["x", "x"], "b": 2}') is None
    assert watch({"anyOf": [first, second]}, '{"a": ["x", "x"], "b": 1}')[1] == "1}"


@pytest.mark.parametrize(
    ("schema", "settled", "held"),
    [
        ({"properties": {"a": STR, "b": SET}}, '{"a": "some text', ""),
        ({"properties": {"a": STR, "b": SET}}, '{"b": ["x", ', '"y'),
        ({"anyOf": [tagged("set", SET), tagged("text", STR)]}, "", '{"kind": "te'),
        ({"anyOf": [tagged("set", SET), tagged("text", STR)]}, '{"kind": "text", "value": "so far', ""),
        ({"items": ODD}, "[2, ", "6"),
        ({}, '{"a": 1, ', '"b'),
    ],
)
def test_only_what_may_be_taken_back_is_held(schema, settled, held):
    assert json_schema(schema).watcher().after((settled + held).encode()).settled == len(settled)


def test_forks_do_not_see_each_other():
    start = json_schema(SET).watcher().after(json.dumps([str(i) for i in range(500)])[:-1].encode())
    taken = start.after(b', "x"')
    assert start.after(b', "y", "x"]').settled == start.settled + 11
    for watcher, piece in (taken, b', "x"'), (start, b', "7"'), (start, b', "499"'):
        with pytest.raises(Violation, match="already"):
            watcher.after(piece)
