"""Schemas that are refused, and the words that say why."""

import json

import pytest

from bytegate import ConstraintError, json_schema
from support import run_python

INT = {"type": "integer"}


def problems(schema):
    with pytest.raises(ConstraintError) as caught:
        json_schema(schema)
    assert all(problem.fix for problem in caught.value.problems)
    return [(problem.pointer, problem.keyword) for problem in caught.value.problems]


def needing(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def test_every_problem_is_listed_with_its_place():
    properties = {
        "a": 3,
        "b/": {"type": "str", "minLength": -1},
        "c": {"pattern": "("},
        "d": {"required": True},
        "e\x1b": {"multipleOf": 0},
    }
    assert problems({"properties": properties}) == [
        ("/properties/a", "schema"),
        ("/properties/b~1", "minLength"),
        ("/properties/b~1", "type"),
        ("/properties/c", "pattern"),
        ("/properties/d", "required"),
        ("/properties/e\\x1b", "multipleOf"),
    ]


@pytest.mark.parametrize(
    "schema",
    [
        INT | {"minimum": 1.2, "maximum": 1.8},
        INT | {"minimum": 1, "maximum": 6, "multipleOf": 7},
        {"type": "string", "pattern": "^a{3}$", "maxLength": 2},
        {"type": "string", "enum": [1]},
        {"oneOf": [INT, INT]},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
        {"type": "array", "items": INT, "contains": {"type": "string"}},
        {"type": "object", "propertyNames": {"enum": ["a"]}, "minProperties": 2},
        {"type": "object", "required": ["a"], "additionalProperties": False},
    ],
)
def test_what_nothing_satisfies_is_refused_if_needed_and_else_left_out(schema):
    assert [pointer for pointer, _ in problems(needing(schema))] == ["/properties/a"]
    assert '\\"a\\"' not in json_schema({"type": "object", "properties": {"a": schema, "b": INT}}).grammar


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        (False, ("", "false")),
        ({"$ref": "#"}, ("", "$ref")),
        ({"anyOf": [INT, {"$ref": "#"}]}, ("", "$ref")),
        (needing({"$ref": "#"}), ("", "$ref")),
        ({"minimum": float("nan")}, ("/minimum", "schema")),
        ({"const": "\ud800"}, ("/const", "schema")),
        ({"enum": [{1, 2}]}, ("/enum/0", "schema")),
        ({"type": "json_schema", "json_schema": {"name": "r"}}, ("", "json_schema")),
        ({"type": "yaml"}, ("", "type")),
        ({"name": "f", "parameters": {}}, ("", "parameters")),
        ({"name": "f", "inputSchema": {}, "annotations": {}}, ("", "inputSchema")),
        ({"name": "string", "age": "integer"}, ("", "schema")),
        ({"title": {"type": "string"}}, ("", "schema")),
        ({"json_schema": {"name": "r", "schema": INT}}, ("", "schema")),
        ({"type": "json_object", "schema": False}, ("", "false")),
        ({"enum": [*range(20_001)]}, ("", "enum")),
        ({"anyOf": [INT] * 1001}, ("", "anyOf")),
        ({"properties": dict.fromkeys(map(str, range(2001)), True)}, ("", "properties")),
        ({"description": "x" * 4_000_001}, ("", "schema")),
        ({"examples": [0] * 200_001}, ("", "schema")),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_refused(schema, problem):
    assert problems(schema) == [problem]


def test_nothing_is_fetched(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(INT))
    address = (tmp_path / "other.json").as_uri()
    assert problems({"$ref": address}) == [("", "$ref")]
    assert json_schema({"$schema": address, "$defs": {"unused": {"$ref": address}}}).parse('"text"') == "text"


def test_deep_and_exploding_schemas_end_well_on_a_small_stack():
    source = """
        import threading, bytegate
        vocab = bytegate.Vocabulary.from_tokens([bytes([i]) for i in range(256)] + [b"<stop>"], eos=256)

        def chain(length, link):
            parts = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
            return {"$ref": "#/$defs/0", "$defs": parts | {str(length): {"type": "integer"}}}

        loop, deep = {}, {}
        loop["items"] = loop
        for _ in range(20_000):
            deep = {"items": deep}
        shared = {}
        for _ in range(40):
            shared = {"anyOf": [shared, shared]}
        schemas = [
            shared,
            {"examples": ["x" * 1_000_000] * 50},
            loop,
            deep,
            chain(3000, lambda ref: ref),
            chain(240, lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]}),
            chain(30, lambda ref: {"anyOf": [ref | {"minimum": 1}, ref | {"maximum": 5}]}),
            chain(30, lambda ref: {"allOf": [ref, ref], "not": {"const": 1}}),
            {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]},
            {"oneOf": [{"items": {"not": {"$ref": "#"}}}, {"items": {"$ref": "#"}, "minItems": 1}]},
            {"properties": {str(i): {"type": "integer"} for i in range(2000)}},
            {"enum": [f"w{i}" for i in range(20_000)]},
            {"patternProperties": {f"^a{i}": {"const": i} for i in range(500)}},
            {"allOf": [{"pattern": f"a{i}"} for i in range(64)]},
            {"type": "array", "minItems": 10**6, "maxItems": 2**31 - 2},
        ]

        def run():
            for schema in schemas:
                try:
                    constraint = bytegate.json_schema(schema)
                    print("ok" if vocab.matcher(constraint).mask().any() and constraint.shape else "empty")
                    constraint.parse('"text"')
                except bytegate.ConstraintError:
                    print("refused")
                except bytegate.GenerationError:
                    pass

        threading.stack_size(512 * 1024)
        threading.Thread(target=run).start()
    """
    assert run_python(source, timeout=60).split() == ["refused"] * 5 + ["ok"] * 10


def test_branches_that_contradict_each_other_name_the_property():
    assert problems({"allOf": [needing(INT), needing({"type": "string"})]}) == [("/properties/a", "type")]
