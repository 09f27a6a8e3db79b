"""Sealed objects, key order, whitespace, digits, and the rest of what a JSON constraint offers."""

import pickle

import pytest
from llguidance import LLMatcher

from bytegate import ConstraintError, GenerationError, json_schema
from bytegate_grammars.schema.intake import with_subschemas
from support import accepts, byte_vocab, run_python

INT, STR = {"type": "integer"}, {"type": "string"}
A = {"type": "object", "properties": {"a": INT}, "required": ["a"]}
B = {"type": "object", "properties": {"b": INT}}


def allowed_after(constraint, text):
    matcher = byte_vocab().matcher(constraint)
    for byte in text.encode():
        matcher.advance(byte)
    return bytes(byte for byte in range(256) if matcher.mask()[byte])


def test_objects_are_sealed_unless_asked_and_then_need_no_watcher():
    assert not accepts(json_schema(A), '{"a": 1, "z": 2}')
    assert json_schema(A).watcher() is None
    assert accepts(json_schema(A, extra_keys=True), '{"a": 1, "z": 2}')
    assert not accepts(json_schema(A, extra_keys=True), '{"a": 1, "z": 2, "z": 3}')


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"allOf": [A, B]}, '{"a": 1, "b": 2}'),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, '{"a": 1, "b": 2}'),
        (B | {"required": ["c"]}, '{"b": 1, "c": []}'),
        (A | {"anyOf": [B, {"properties": {"c": INT}}]}, '{"a": 1, "b": 2, "c": 3}'),
        (A | {"dependentRequired": {"a": ["c"]}}, '{"a": 1, "c": 3}'),
        (A | {"if": {"properties": {"a": {"const": 1}}}, "then": B}, '{"a": 1, "b": 2}'),
        (A | {"not": B}, '{"a": 1, "b": "x"}'),
    ],
)
def test_sealing_keeps_every_key_that_the_schema_names(schema, text):
    assert accepts(json_schema(schema), text)
    assert not accepts(json_schema(schema), text[:-1] + ', "z": 0}')


@pytest.mark.parametrize(
    "schema",
    [
        A | {"additionalProperties": INT},
        A | {"additionalProperties": True},
        A | {"patternProperties": {"^z": INT}},
        A | {"minProperties": 2},
        {"type": "object", "properties": {"a": INT, "next": {"$ref": "#"}}, "minProperties": 2},
        {"type": "object", "properties": {}},
        {"type": "object", "if": A, "then": {"minProperties": 1}},
    ],
)
def test_what_speaks_of_other_keys_or_needs_them_stays_open(schema):
    assert accepts(json_schema(schema), '{"a": 1, "z": 2}')


def test_tagged_branches_do_not_share_keys():
    cat, dog = ({"properties": {"kind": {"const": k}, k: INT}, "required": ["kind"]} for k in ("cat", "dog"))
    assert accepts(json_schema({"oneOf": [cat, dog]}), '{"kind": "cat", "cat": 1}')
    assert not accepts(json_schema({"anyOf": [cat, dog]}), '{"kind": "cat", "cat": 1, "dog": 1}')


def test_no_comma_where_no_key_can_follow():
    schema = A | {"additionalProperties": False, "patternProperties": {"^a$": {"minimum": 1}}}
    assert allowed_after(json_schema(schema), '{"a": 2') == b"0123456789}"


def test_key_order():
    schema = {"properties": {"offset": INT, "limit": INT}, "required": ["offset"]}
    assert not accepts(json_schema(schema), '{"limit": 2, "offset": 1}')
    for constraint in json_schema(schema, any_order=True), json_schema(schema, extra_keys=True):
        assert accepts(constraint, '{"limit": 2, "offset": 1}')
        assert not accepts(constraint, '{"limit": 2}')
        assert allowed_after(constraint, '{"limit": 2, "') == b"o"


def test_whitespace():
    texts = ['{"a": 1}', '{"a":1}', '{\n  "a" : 1\n}', '{"a":' + " " * 41 + "1}"]
    table = {
        name: [accepts(json_schema(A, name), text) for text in texts]
        for name in ("spaced", "compact", "flexible")
    }
    assert table == {
        "spaced": [True, False, False, False],
        "compact": [False, True, False, False],
        "flexible": [True, True, True, False],
    }
    with pytest.raises(ConstraintError, match="'compact'"):
        json_schema(A, "tight")


def test_runs_of_digits_end():
    assert allowed_after(json_schema({"type": "number", "minimum": 0}), "1." + "0" * 100) == b"Ee"
    assert allowed_after(json_schema(INT), "9" * 100) == b""
    assert not accepts(json_schema({"type": "number"}), "1e999")
    assert not accepts(json_schema({"type": "number", "exclusiveMaximum": 1}), "0." + "9" * 18)


def test_a_large_length_is_kept_in_the_grammar():
    assert "65536" in json_schema(STR | {"maxLength": 65536}).grammar
    assert json_schema(STR | {"maxLength": 10**6}).deferred == (("", "maxLength"),)


def test_the_grammar_suits_a_host_with_default_limits():
    grammar = json_schema({"items": {"oneOf": [A, STR | {"format": "email"}]}}, extra_keys=True).grammar
    assert LLMatcher.validate_grammar(grammar) == ""


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"a": 1, "a": 2}', "'a' is repeated"),
        ('{"a": 1e999}', "not a finite number"),
        ('{"a": NaN}', "not a finite number"),
        ('{"a": 1', "not valid JSON"),
        (r'{"a": 1, "b": "\ud800"}', "surrogate"),
        ('{"a": "1"}', '"1" at /a fails type at #/properties/a'),
        ("{}", "at the root fails required"),
        ("[" * 300 + "]" * 300, "nests over 200"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_parse_says_what_is_wrong_and_carries_the_text(text, reason):
    with pytest.raises(GenerationError, match=reason) as caught:
        json_schema(A).parse(text)
    assert caught.value.text == text


def test_partial():
    assert json_schema({}).partial('{"a": [1, 2], "b": "he') == {"a": [1, 2], "b": "he"}
    assert json_schema({}).partial("") is None


def test_a_part_keeps_its_references_and_pickles():
    schema = {
        "properties": {"a/b": {"$ref": "#/$defs/p"}},
        "$defs": {"p": {"items": INT, "uniqueItems": True}},
    }
    part = pickle.loads(pickle.dumps(json_schema(schema).at("/properties/a~1b", whitespace="compact")))
    assert [accepts(part, text) for text in ("[1,2]", "[1, 2]", "[1,1]")] == [True, False, False]
    with pytest.raises(ConstraintError, match="/properties/z"):
        json_schema(schema).at("/properties/z")


def test_a_schema_is_cached_by_its_content():
    schema = {"enum": [1]}
    first = json_schema(schema)
    assert json_schema({"enum": [1]}) is first
    schema["enum"][0] = True
    assert first.parse("1") == 1
    assert not accepts(json_schema(schema), "1")


def test_the_shape_is_one_line_with_descriptions():
    properties = {
        "name": STR | {"description": "As on the\npassport."},
        "age": INT | {"minimum": 0, "maximum": 150},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}},
        "boss": {"$ref": "#"},
    }
    assert json_schema({"properties": properties, "required": ["name", "pets"]}).shape == (
        '{"name": string (As on the passport), "age"?: integer from 0 to 150, '
        '"pets": list of strings (allowed: cat, dog), "boss"?: {...}}'
    )


def test_a_plain_schema_loads_no_heavy_library():
    source = """
        import sys, bytegate
        bytegate.json_schema({"properties": {"a": {"type": "string"}}}).grammar
        print([name for name in ("pydantic", "jsonschema_rs", "regex") if name in sys.modules])
    """
    assert run_python(source) == "[]"


def test_a_cached_constraint_is_out_of_the_callers_reach():
    schema = {"const": 1}
    json_schema(schema).schema["const"] = 2
    assert json_schema(schema).schema == {"const": 1}
    schema["const"] = True
    assert accepts(schema, "true") and not accepts(schema, "1")


def test_an_open_object_of_64_keys_takes_them_in_any_order():
    schema = {"properties": {f"k{i}": {"type": "null"} for i in range(64)}}
    assert accepts(json_schema(schema, extra_keys=True), '{"k63": null, "other": 1, "k0": null}')


QUOTE = {"type": "string", "format": "quote"}


@pytest.mark.parametrize(
    ("schema", "needs_source"),
    [
        ({"items": QUOTE}, True),
        ({"type": "object", "propertyNames": QUOTE}, True),
        ({"properties": {"a": INT | {"x-quoted": True}}}, True),
        (A | {"description": "x-quoted", "$defs": {"unused": QUOTE}}, False),
    ],
)
def test_a_constraint_knows_whether_it_has_quotes(schema, needs_source):
    assert json_schema(schema).needs_source == needs_source


LONG = {"const": "a" * 9_000}
SELF = {"$ref": "#"}


@pytest.mark.parametrize(
    ("schema", "is_little"),
    [
        ({"properties": {"below": {"items": SELF}, "tail": LONG}}, True),
        ({"properties": {"below": {"items": SELF, "maxItems": 1}, "tail": LONG}}, False),
        ({"properties": {"next": SELF, "tail": LONG}, "additionalProperties": INT}, True),
        (
            {"properties": {"next": SELF, "tail": LONG}, "additionalProperties": INT, "maxProperties": 2},
            False,
        ),
        ({"prefixItems": [SELF, LONG], "items": False}, False),
        ({"items": {"items": LONG, "minItems": 100}}, False),
        ({"properties": dict.fromkeys(map(str, range(100)), LONG)}, True),
        ({"required": [*map(str, range(100))], "additionalProperties": LONG}, False),
        ({"pattern": "^a{300}$"}, True),
        ({"pattern": "^(a{300}){300}$"}, False),
        ({"pattern": "^(?=(a{3})+$)(?=(a{5})+$)a+$", "maxLength": 30}, True),
    ],
    ids=range(11),
)
def test_forced_text_is_short_if_a_choice_or_the_end_is_always_near(schema, is_little):
    assert json_schema(schema).forces_little == is_little


def test_each_subschema_is_found_with_its_pointer_and_data_is_left_alone():
    schema = {"properties": {"a/b": A}, "items": [INT], "not": STR, "anyOf": [B], "const": {"not": A}}
    assert with_subschemas(schema, lambda _, pointer: pointer) == {
        "properties": {"a/b": "/properties/a~1b"},
        "items": ["/items/0"],
        "not": "/not",
        "anyOf": ["/anyOf/0"],
        "const": {"not": A},
    }
