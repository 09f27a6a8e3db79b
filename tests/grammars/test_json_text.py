"""Following JSON text as it grows."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bytegate
from bytegate_grammars.json_text import JsonScan, leaves, load_json, pointer_to
from chat_formats import chat_format, tool

TEXTS = st.text(st.sampled_from('ab"\\/~\n\x01é😀[{,: u'), max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=12,
)
STYLES = st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1])})


def flattened(value, *path):
    if not value or not isinstance(value, list | dict):
        return [(pointer_to(*path), value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, item in items for leaf in flattened(item, *path, key)]


@pytest.mark.parametrize(
    ("text", "inside", "path", "depth", "value", "member"),
    [
        ("", "between", (), 0, "", ""),
        ('{"é": [1, -2', "scalar", ("é", 1), 3, "-2", "-2"),
        ('{"é": [1, ', "between", ("é", 1), 2, "[1, ", '"é": [1, '),
        ('{"a": {}, "b\\"', "key", (), 2, '"b\\"', '"b\\"'),
        ('{"a": {}, "b\\"": ', "between", ('b"',), 1, None, None),
        ('[{"a": "x\\\\", "b": "]}', "string", (0, "b"), 3, '"]}', '"b": "]}'),
        ("[[]]", "between", (), 0, None, None),
    ],
)
def test_a_scan_tells_where_the_text_stands(text, inside, path, depth, value, member):
    data, bytewise = text.encode(), JsonScan()
    for byte in data:
        bytewise.after(b'"]')  # A fork leaves it as it was.
        bytewise = bytewise.after(bytes([byte]))
    for scan in bytewise, JsonScan().after(data):
        assert (scan.inside, scan.path, scan.open.depth, scan.offset) == (inside, path, depth, len(data))
        assert data[scan.open.start :].decode() == (text if value is None else value)
        assert data[scan.open.member_start :].decode() == (text if member is None else member)


@given(VALUES, STYLES)
def test_leaves_have_their_pointers_and_spans(value, style):
    data = json.dumps(value, **style).encode()
    found = [(leaf.pointer, json.loads(data[leaf.start : leaf.end])) for leaf in leaves(data)]
    assert found == flattened(value)


@settings(max_examples=300)
@given(VALUES, STYLES, st.integers(1, 7))
def test_a_partial_reader_gives_what_partial_gives(value, style, size):
    text, constraint = json.dumps(value, **style), bytegate.json_schema({})
    read, seen = constraint.partial_reader(), []
    for end in range(size, len(text) + size, size):
        snapshot = read(text[end - size : end])
        assert repr(snapshot) == repr(constraint.partial(text[:end]))
        seen.append((snapshot, copy.deepcopy(snapshot)))
    assert all(snapshot == as_it_was for snapshot, as_it_was in seen)


def test_a_partial_reader_shares_what_is_finished():
    read = bytegate.json_schema({}).partial_reader()
    assert read('[{"a": 1}, ')[0] is read("2")[0]
    read = bytegate.regex("a+").partial_reader()
    assert [read("a"), read("a")] == ["a", "aa"]


def test_json_ats_where_the_constraint_has_it():
    assert bytegate.json_schema(int).json_at(b"").start == bytegate.stock("json").json_at(b"[\n1").start == 0
    assert bytegate.stock("jsonl").json_at(b'[1]\n{"a').start == 4
    assert bytegate.stock("csv").json_at(b"[") is bytegate.regex(".*").json_at(b"[") is None


@pytest.mark.parametrize(
    ("syntax", "output", "before", "inside"),
    [
        ("json", None, 'Well: {"a', None),
        ("json", None, '<tool_call>\n{"name": "ad', None),
        ("json", None, 'So.<tool_call>\n{"name": "add", "arguments": ', '{"a": [1'),
        ("json", None, '<tool_call>\n{"name": "add", "arguments": {"a": []}', None),
        ("json", list, " ", '["a'),
        ("json", bytegate.regex(".*"), '["a', None),
    ],
)
def test_json_in_a_reply(syntax, output, before, inside):
    constraint = chat_format(syntax).constraint(tools=[tool("add", ["a"], a="array")], output=output)
    part = constraint.json_at((before + (inside or "")).encode())
    assert (part and part.start) == (inside and len(before))


def test_only_the_users_own_bounds_count():
    bounded = {
        "age": {"type": "integer", "maximum": 120},
        "even": {"type": ["integer", "null"], "multipleOf": 2},
        "code": {"type": "string", "pattern": "^a$"},
        "short": {"maxLength": 3},
        "few": {"type": "array", "maxItems": 2},
        "set": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
    }
    plain = {"int": {"type": "integer"}, "day": {"format": "date"}, "one": {"enum": [1]}, "any": {}}
    plan = bytegate.json_schema({"items": {"properties": bounded | plain}}).plan
    assert [key for key in bounded | plain if plan.is_bounded((3, key))] == [*bounded]
    assert plan.is_bounded((0, "set", 1)) and not plan.is_bounded((0, "few", 1))
    assert not plan.is_bounded(()) and not plan.is_bounded((0, "unknown", "x"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[1, NaN]", "not a finite number: line 1 column 5"),
        ('{"a": 1, "a": 2}', "'a' is repeated"),
        ("1 2", "Extra data: line 1 column 3"),
        ("[" * 202 + "]" * 202, "nests over 200"),
        ("[" * 100_000, "nests over 200"),
    ],
    ids=lambda value: value[:12],
)
def test_strict_loading(text, words):
    with pytest.raises(ValueError, match=words):
        load_json(text)
