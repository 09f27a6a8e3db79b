import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bytegate
from bytegate.cli.check import mismatch

UNIQUE = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


def save(name, content):
    Path(name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return name


def test_a_good_schema_compiles_and_lists_what_is_deferred(run):
    said = "person.json: the JSON Schema compiles.\nNothing is deferred: masks alone enforce it.\n"
    assert run("check", "person.json") == (0, said, "")
    status, out, _ = run("check", save("a.json", {"properties": {"tags": UNIQUE}}))
    assert (status, out.splitlines()[-1]) == (0, "  uniqueItems at /properties/tags")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.json", {"properties": {"a": {"$ref": "#/absent"}}}, "/properties/a"),
        ("a.json", '{\n  "é": "string",\n,}', "line 3, column 1"),
        ("a.json", '{"type": "string", "type": "null"}', "the key 'type' is repeated"),
        ("a.json", '{"maximum": NaN}', "/maximum"),
        ("a.json", "[" * 100_000, "nests too deeply"),
        ("a.json", "type: string", ".yaml"),
        ("a.yaml", "type: string\n  format: date", "line 2, column 9"),
        ("a.yaml", "type: string\ntype: 'null'", "duplicate key"),
        ("a.yaml", "const: !!python/name:os.getcwd", "not plain YAML"),
        ("a.json", {"name": "Ana", "age": 31}, "constrains nothing"),
        ("a.json", {"propertys": {"a": {"type": "string"}}}, "'propertys'"),
        ("a.json", [{"name": "f"}, {"name": "f", "description": "Other"}], "another tool has this name"),
        ("a.json", [], "holds no tools"),
        ("a.json", "3", "3"),
        ("a.json", "", "is empty"),
        ("a.json", '"{}"', "string"),
        ("a.lark", 'start: "a"\n  | missing', "missing"),
        ("a.gbnf", 'root ::= "a" missing', "missing"),
        ("a.lark", "", "a.lark"),
    ],
)
def test_what_is_wrong_is_named_with_its_file(run, name, content, said):
    status, out, err = run("check", save(name, content))
    assert (status, out) == (2, "")
    assert err.startswith(f"bytegate: {name}")
    assert said in err


@pytest.mark.parametrize("schema", [{}, True, {"$schema": "https://json-schema.org/draft/2020-12/schema"}])
def test_a_schema_may_allow_anything_on_purpose(run, schema):
    assert run("check", save("a.json", schema), "--text", "[1]").status == 0


def test_a_sample_may_be_indented_and_its_fault_is_shown_in_place(run):
    sample = '\ufeff\r\n{\r\n%s"name" : "日 本",\r\n  "age": %s\r\n}\r\n'
    assert run("check", "person.json", "--sample", save("good", sample % (" " * 99, 31))).status == 0
    status, out, _ = run("check", "person.json", "--sample", save("bad", sample % ("", 311)))
    assert status == 1
    assert out.splitlines()[2:5] == [
        "bad does not match. At line 4, column 12, found '1', but expected '}'.",
        '    "age": 311',
        "             ^",
    ]
    assert "maximum" in out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--regex", r"\d+", "--text", ""], "At line 1, column 1, found the end"),
        (["--regex", "[0-9]+", "--text", "12x"], "column 3, found 'x', but expected '0' to '9' or the end."),
        (["--regex", "[0-9]+", "--text", "12\n"], r"found '\n'"),
        (["--regex", "日本û", "--text", "日本ù"], "column 3, found 'ù', but expected 'û'.\n  日本ù\n      ^"),
        (["--choice", "red", "--choice", "rose", "--text", "ra"], "found 'a', but expected 'e' or 'o'."),
        (["--regex", r"(a+)b\1", "--text", "aabaaa"], "column 6, a deferred check fails"),
        (["person.json", "--text", '{"name": "A", "age": 1 2}'], "not valid JSON"),
        (["person.json", "--text", '{"name": "A", "age": 1, "x": 1}'], "--extra-keys"),
        (["person.json", "--text", '{"age": 1.0, "name": "A"}'], "The schema allows this"),
        (["unique.json", "--text", '["a", "b",\n "a"]'], "line 2, column 2, a deferred check fails"),
        (["tools.json", "--text", '{"name": "get_weather", "arguments": {"city": 3}}'], "found '3'"),
        (["tools.json", "--text", '{"name": "other"}'], "There is no tool 'other'"),
        (["tools.json", "--text", "[]"], "one call"),
    ],
)
def test_the_place_where_a_sample_stops_matching(run, arguments, said):
    save("unique.json", UNIQUE)
    status, out, err = run("check", *arguments)
    assert (status, err) == (1, "")
    assert said in out


@pytest.mark.parametrize(
    "arguments",
    [
        ["person.json", "--extra-keys", "--text", '{"name": "A", "age": 1, "x": 1}'],
        ["person.json", "--text", json.dumps({"name": "José \U0001f642", "age": 1})],
        [
            "tools.json",
            "--text",
            '{"function": {"name": "get_weather", "arguments": "{\\"city\\": \\"A\\"}"}}',
        ],
        ["person.json", "--text", '{"age": 1, "name": "A"}'],
        ["--stock", "sqlite", "--text", "SELECT a FROM b"],
    ],
)
def test_samples_that_match(run, arguments):
    status, out, _ = run("check", *arguments)
    assert (status, out.splitlines()[-1]) == (0, "The text matches.")


@pytest.mark.parametrize(
    ("pattern", "sample", "status"),
    [
        (r"a\nb", "a\r\nb\r\n", 0),
        (r"a\r\nb\r\n", "a\r\nb\r\n", 0),
        (r"a\nb\n", "a\nb\n", 0),
        (r"a\nb", "a\nb\n\n", 1),
    ],
)
def test_a_saved_sample_may_have_its_editors_line_endings(run, pattern, sample, status):
    assert run("check", "--regex", pattern, "--sample", save("sample", sample)).status == status


def test_a_flood_of_problems_is_cut_short(run):
    status, _, err = run("check", save("a.json", list(range(500))))
    assert (status, len(err.splitlines()), err.splitlines()[-1]) == (2, 52, "  ... and 450 more.")


def test_an_option_that_would_do_nothing_is_refused(run):
    status, _, err = run("check", "tools.json", "--extra-keys")
    assert status == 2
    assert "--extra-keys is for a JSON Schema" in err


def test_a_tool_list_may_be_an_mcp_servers_answer(run):
    tools = [{"name": "tag", "inputSchema": {"properties": {"tags": UNIQUE}}}, {"name": "stop"}]
    status, out, _ = run("check", save("a.json", {"tools": tools}))
    assert status == 0
    assert "2 tools: tag, stop" in out
    assert "uniqueItems at tag#/properties/tags" in out


def test_named_tokens_are_checked_by_spelling_or_against_a_vocabulary(run, gguf_path):
    save("a.lark", 'start: <|im_start|> "a"')
    assert run("check", "a.lark", "--text", "<|im_start|>a").status == 0
    assert "column 13" in run("check", "a.lark", "--text", "<|im_start|>b").out
    assert "<[1]>" in run("check", "a.lark", "--vocab", gguf_path, "--print-grammar").out
    assert "--vocab" in run("check", "a.lark", "--print-grammar").err
    status, _, err = run("check", save("b.lark", "start: <|absent|>"), "--vocab", gguf_path)
    assert status == 2
    assert "<|absent|>" in err


def test_the_printed_grammar_comes_with_what_it_leaves_out(run):
    status, out, err = run("check", save("a.json", UNIQUE), "--print-grammar")
    assert (status, out) == (0, bytegate.json_schema(UNIQUE).grammar)
    assert "uniqueItems" in err


@settings(max_examples=150)
@given(st.text("abéè\n", max_size=6))
def test_the_place_is_the_first_character_that_no_match_could_have(text):
    pattern = "(aé|b\n)*"
    fault = mismatch(bytegate.regex(pattern), text)
    assert bool(fault) == (re.fullmatch(pattern, text) is None)
    if fault:
        read = re.match(pattern + "[ab]?", text)[0].split("\n")
        assert fault[0].startswith(f"At line {len(read)}, column {len(read[-1]) + 1},")


@settings(max_examples=150)
@given(st.lists(st.sampled_from(['"a"', '"é"', '"\\u00e9"', *'[],"\\ \n1']), max_size=7).map("".join))
def test_a_json_sample_matches_only_if_it_is_valid(text):
    try:
        value = json.loads(f"[{text}]")
        valid = all(isinstance(item, str) for item in value) and len(set(value)) == len(value)
    except ValueError:
        valid = False
    assert bool(mismatch(bytegate.json_schema(UNIQUE), f"[{text}]")) != valid


def test_the_mistakes_in_a_list_of_tools_are_listed(run):
    tools = [{"name": "Add Numbers", "inputSchema": {"properties": {"a": {"type": "int"}}, "required": None}}]
    status, out, _ = run("check", save("a.json", tools))
    assert status == 0
    assert 'Add Numbers#/properties/a: type "int" is read as {"type": "integer"}' in out
    assert "Add Numbers#: required null is ignored" in out


def test_keys_that_are_no_keywords_are_named(run):
    name = {"type": "string", "maxlength": 5, "x-order": 1, "default": {"requried": 1}}
    schema = {"$comment": "", "properties": {"requried": name}, "requried": ["a"], "widget": "list"}
    status, out, _ = run("check", save("a.json", schema))
    assert (status, out.splitlines()[1:-1]) == (
        0,
        [
            "3 unknown keywords, ignored:",
            "  'requried' at the root: did you mean 'required'?",
            "  'widget' at the root",
            "  'maxlength' at /properties/requried: did you mean 'maxLength'?",
        ],
    )
    assert (
        "'maxlength' at f#/properties/"
        in run("check", save("b.json", [{"name": "f", "parameters": schema}])).out
    )
    err = run("generate", "absent.gguf", "Go", "--schema", "a.json").err
    assert "did you mean 'maxLength'?" in err and "widget" not in err
