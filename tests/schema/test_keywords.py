"""Accept and refuse tables for each keyword, with objects open as the specification has them."""

import json

import pytest

from bytegate import GenerationError, json_schema
from support import accepts

INT, STR, NUM = {"type": "integer"}, {"type": "string"}, {"type": "number"}
DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"


def obj(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


EXACT = {
    "not nothing": (obj(n={"anyOf": [{"not": {}}, INT]}), [{"n": 1}], [{"n": "text"}]),
    "not an enum": (STR | {"not": {"enum": ["a", "\n"]}}, ["", "ab"], ["a", "\n"]),
    "not a number": (INT | {"not": {"enum": [0, 3]}}, [-1, 1, 4], [0, 3]),
    "not a pattern": (STR | {"not": {"pattern": "^x"}}, ["ax"], ["xa"]),
    "not both keys": ({"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, 3]),
    "oneOf numbers": ({"oneOf": [INT, NUM | {"minimum": 2}]}, [1, 2.5], [3, 1.5]),
    "oneOf lengths": (STR | {"oneOf": [{"minLength": 2}, {"maxLength": 3}]}, ["a", "abcd"], ["ab"]),
    "oneOf keys": (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 2}],
    ),
    "oneOf arrays": (
        {"type": "array", "oneOf": [{"items": INT}, {"items": STR}]},
        [[1], ["a", "b"]],
        [[], [1, "a"]],
    ),
    "oneOf titled constants": ({"oneOf": [{"const": i, "title": "t"} for i in range(900)]}, [899], [900]),
    "if": (
        {"properties": {"kind": STR}, "if": obj(kind={"const": "a"}) | {"additionalProperties": True}}
        | {"then": {"required": ["x"]}, "else": {"required": ["y"]}},
        [{"kind": "a", "x": 1}, {"kind": "b", "y": 1}, {"y": 1}],
        [{"kind": "a", "y": 1}, {"kind": "b", "x": 1}],
    ),
    "dependencies": (
        {"dependencies": {"a": ["b"], "b": {"properties": {"c": INT}}}},
        [{}, {"a": 1, "b": 1}, {"c": "x"}],
        [{"a": 1}, {"b": 1, "c": "x"}],
    ),
    "names of any string": (
        {"type": "object", "propertyNames": STR, "additionalProperties": INT},
        [{"a": 1}],
        [{"a": "x"}],
    ),
    "names": ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, [{"ab": 1}], [{"b": 1}, {"abc": 1}]),
    "counts": (
        {"properties": dict.fromkeys("abc", INT), "minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}, {"b": 1, "z": 1}, {"y": 1, "z": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "z": 1}],
    ),
    "overlapping patterns": (
        {"patternProperties": {"^a": INT, "b$": {"maximum": 3}}, "additionalProperties": False},
        [{"ab": 3, "a": 9, "b": "x"}],
        [{"ab": 4}, {"ab": "x"}, {"c": 1}],
    ),
    "contains": ({"type": "array", "contains": INT}, [["a", 1, "b"]], [[], ["a"]]),
    "small set": (
        {"items": {"enum": ["red", "blue", 1]}, "uniqueItems": True, "minItems": 2},
        [["blue", "red"], [1, "red", "blue"]],
        [["red"], ["red", "red"]],
    ),
    "tuple": (
        {"prefixItems": [INT, STR], "items": {"type": "null"}, "minItems": 1, "maxItems": 3},
        [[1], [1, "a", None]],
        [[], ["a"], [1, "a", 1], [1, "a", None, None]],
    ),
    "old tuple": ({"items": [INT], "additionalItems": False}, [[1]], [[1, 2]]),
    "old bounds": ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
    "old reference hides siblings": (
        {"$schema": DRAFT_7, "$ref": "#/definitions/a", "maximum": 1, "definitions": {"a": INT}},
        [5],
        ["a"],
    ),
    "new reference joins siblings": ({"$ref": "#/$defs/a", "maximum": 1, "$defs": {"a": INT}}, [1], [5]),
    "ids and anchors": (
        {
            "$id": "https://example.com/root",
            "prefixItems": [{"$ref": "inner#word"}, {"$ref": "#/$defs/a~1b%25"}],
            "$defs": {"i": {"$id": "inner", "$defs": {"w": STR | {"$anchor": "word"}}}, "a/b%": INT},
        },
        [["a", 1]],
        [[1, 1], ["a", "a"]],
    ),
    "recursion": (obj(next={"anyOf": [{"$ref": "#"}, INT]}), [{"next": {"next": 1}}], [{"next": {}}]),
    "nullable": (
        obj(a=INT | {"nullable": True}, b={"nullable": True, "allOf": [STR]}),
        [{"a": None, "b": None}, {"a": 1, "b": "x"}],
        [{"a": "x", "b": None}],
    ),
    "look-ahead": (STR | {"pattern": "^(?!-)[a-z-]+$"}, ["a-b"], ["-a"]),
    "escapes in a pattern": (STR | {"pattern": r'^["\\\n]+$'}, ['"\\\n'], ["n"]),
    "escapes in a length": (STR | {"maxLength": 3}, ["a\nb", '"', "🌧🌧🌧"], ["abcd"]),
    "length and pattern": (STR | {"pattern": "^[0-9]+$", "maxLength": 2}, ["12"], ["123"]),
    "long length": (
        obj(o=obj(s=STR | {"maxLength": 2000})),
        [{"o": {"s": "a" * 2000}}],
        [{"o": {"s": "a" * 2001}}],
    ),
    "other scripts": ({"enum": ["größe", "雨"]}, ["größe", "雨"], ["grosse"]),
    "grammar as text": ({"const": '" | /.*/ <|x|> %json\x7f'}, ['" | /.*/ <|x|> %json\x7f'], ["", "a"]),
    "unknown format": (STR | {"format": "password"}, ["anything"], [1]),
    "date": (STR | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
    "huge bounds": (INT | {"minimum": -(2**63), "maximum": 2**64 - 1}, [2**64 - 1, -(2**63)], [2**64]),
    "huge constant": ({"const": 2**53 + 1}, [2**53 + 1], [2**53]),
    "tiny bounds": (NUM | {"exclusiveMinimum": 0, "maximum": 1e-90}, [1e-100], [0, 1e-80]),
    "multiples": (
        obj(a=INT | {"multipleOf": 7}, b=NUM | {"multipleOf": 0.25}),
        [{"a": -14, "b": 2.0}],
        [{"a": 8, "b": 2}, {"a": 7, "b": 0.3}],
    ),
}
DEFERRED = {
    "uniqueItems": (
        {"uniqueItems": True},
        [["a", "b"], [1, True], [[1], [2]]],
        [["a", "a"], [1, 1.0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]],
    ),
    "pattern": (STR | {"pattern": r"^(.)x*\1$"}, ["axa"], ["axb"]),
    "contains": ({"contains": INT, "minContains": 2, "maxContains": 2}, [[1, "a", 2]], [[1], [1, 2, 3]]),
    "oneOf": ({"oneOf": [NUM | {"multipleOf": 2}, NUM | {"multipleOf": 3}]}, [4, 9], [6, 5]),
    "not": (STR | {"not": {"format": "ipv4"}}, ["1.1.1"], ["1.1.1.1"]),
    "multipleOf": (NUM | {"multipleOf": 0.07}, [0.21, 7], [0.22]),
    "format": (STR | {"format": "regex"}, ["a+"], ["(a", "(?i)a", "a}"]),
    "maxLength": (STR | {"pattern": r"^(?:\S+\s+){0,49}\S+$", "maxLength": 9}, ["some word"], ["some words"]),
    "propertyNames": ({"propertyNames": {"pattern": r"^(.)\1$"}}, [{"aa": 1}], [{"ab": 1}]),
    "patternProperties": ({"patternProperties": {r"^(.)\1$": INT}}, [{"aa": 1, "ab": "x"}], [{"aa": "x"}]),
    "unevaluatedProperties": (
        {"allOf": [{"properties": {"a": INT}}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"a": 1, "b": 1}],
    ),
    "unevaluatedItems": ({"allOf": [{"prefixItems": [INT]}], "unevaluatedItems": STR}, [[1, "a"]], [[1, 2]]),
}


def verdicts(constraint, values):
    return [accepts(constraint, json.dumps(value, ensure_ascii=False)) for value in values]


@pytest.mark.parametrize("name", EXACT)
def test_rewritten_exactly(name):
    schema, valid, invalid = EXACT[name]
    constraint = json_schema(schema, extra_keys=True)
    assert constraint.deferred == ()
    assert verdicts(constraint, valid + invalid) == [True] * len(valid) + [False] * len(invalid)


@pytest.mark.parametrize("keyword", DEFERRED)
def test_deferred_and_still_enforced(keyword):
    schema, valid, invalid = DEFERRED[keyword]
    constraint = json_schema(obj(v=schema), extra_keys=True)
    assert constraint.deferred == (("/properties/v", keyword),)
    values = [{"v": value} for value in valid + invalid]
    assert verdicts(constraint, values) == [True] * len(valid) + [False] * len(invalid)


@pytest.mark.parametrize(
    "envelope",
    [
        {"name": "r", "strict": True, "schema": {"type": "boolean"}},
        {"type": "json_schema", "json_schema": {"name": "r", "schema": {"type": "boolean"}}},
        {"type": "json_object", "schema": {"type": "boolean"}},
        '{"type": "boolean"}',
    ],
)
def test_envelopes_are_opened(envelope):
    assert verdicts(json_schema(envelope), [True, "anything"]) == [True, False]
    assert json_schema(envelope).schema == {"type": "boolean"}


def test_free_strings_take_every_escape_but_a_lone_surrogate():
    constraint = json_schema(STR | {"maxLength": 2})
    texts = [r'"\u00e9\/"', r'"a\ud83c\udf27"', r'"\ud83c"', '"\t"']
    assert [accepts(constraint, text) for text in texts] == [True, True, False, False]


def test_an_escape_cannot_disguise_a_key_or_a_banned_string():
    assert not accepts(json_schema({"properties": {"a": INT}}, extra_keys=True), r'{"\u0061": "x"}')
    assert not accepts(json_schema({"not": {"const": "a"}}), r'"\u0061"')


def test_too_many_combinations_are_deferred_under_the_name_that_was_written():
    constraint = json_schema({"dependencies": {f"a{i}": [f"b{i}"] for i in range(9)}})
    assert constraint.deferred == (("", "dependencies"),)
    assert verdicts(constraint, [{"a8": 1, "b8": 1}, {"a8": 1}]) == [True, False]


@pytest.mark.parametrize("pattern", [r"^(a|\.)\1$", r"^(?:a|\.){2,2147483647}$", r"(?<=^[a.]+)[a.]$"])
def test_a_key_pattern_that_the_validator_cannot_read_is_still_checked(pattern):
    constraint = json_schema({"items": {"patternProperties": {pattern: {"type": "integer"}}}})
    assert constraint.parse('[{"aa": 1, "xx": "text"}, {"..": 2}]')
    for wrong in '[{"aa": "text"}]', '[{"aa": 1}, {"..": "text"}]':
        with pytest.raises(GenerationError, match="does not satisfy"):
            constraint.parse(wrong)
