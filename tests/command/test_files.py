import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bytegate
from bytegate.cli.files import parse_document
from bytegate.cli.rows import Reader
from bytegate_grammars.errors import UsageError
from scripted import saying

SAVED = {
    "plain": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "no last newline": str.rstrip,
}


def read_rows(path, field, keep=()):
    return Reader([field] if field else [], keep).rows(path)


def save(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{\n"const": "é"\n}\n'),
        ("a", '// A letter.\n{"enum": ["é",], /* and no other */\n}\n'),
        ("a.yml", "# A letter.\nenum:\n- é\n"),
        ("a.lark", '// A letter.\nstart: quote "é" quote\nquote: "\\""\n'),
        ("a.gbnf", '# A letter.\nroot ::= quote "é" quote\nquote ::= "\\""\n'),
        ("a", '# A letter.\nroot ::= quote "é" quote\nquote ::= "\\""\n'),
    ],
)
def test_constraints_are_read_as_people_save_them(run, saved, name, text):
    save(name, saved(text) if (name, saved) != ("a.yml", SAVED["blank lines"]) else text)  # YAML has no tabs.
    assert run("check", name, "--text", '"é"').status == 0
    assert run("check", name, "--text", '"e"').status == 1


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_prompts_are_read_as_people_save_them(saved):
    rows = read_rows(save("a.jsonl", saved('"é\u2028\x85"\n{"prompt": "b\\r\\n"}\n')), None)
    assert [row.prompt for row in rows] == ["é\u2028\x85", "b\r\n"]


def test_lines_are_numbered_as_an_editor_shows_them_in_joined_files():
    rows = read_rows(save("a.jsonl", '\ufeff"a"\r\n\r\n\ufeff"b"\r\n'), None)
    assert [(row.prompt, row.labels["line"]) for row in rows] == [("a", 1), ("b", 3)]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"prompt": "a",}', "line 3, column 16: this is not JSON"),
        (b'{"prompt": "a"\n"b"\n', "line 3, column 15: this is not JSON"),
        (b'{"prompt": "a", "prompt": "b"}', "the key 'prompt' is repeated"),
        (b'"caf\xe9"', "line 3: the byte 0xe9 is not UTF-8"),
        (
            b'{"text": "a"}',
            "line 3 has no 'prompt' or 'messages': name one of its keys ['text'] with --field",
        ),
        (b'{"prompt": "a", "messages": []}', "line 3 has both"),
        (b'{"prompt": 3}', "line 3 has the prompt 3"),
        (b'["a", "b"]', "one prompt on each line"),
        (b'[{"prompt": "a"}]', "one prompt on each line"),
        pytest.param(b"[" * 100_000, "nests over 200 deep", id="deep"),
        pytest.param(b'"' + b"a" * 16_000_000, "past the limit", id="long"),
    ],
)
def test_a_bad_line_stops_a_job_before_the_model_loads(run, line, said):
    status, out, err = run("generate", "absent.gguf", "--input", save("a.jsonl", b'"a"\n\n' + line))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert said in err


def test_a_file_without_end_is_refused(run):
    status, _, err = run("check", "/dev/zero")
    assert status == 2
    assert "past the limit" in err


RECORDS = [{"id": "x", "prompt": 'é, "a"\nb', "value": "1"}, {"id": "y", "prompt": "c;", "value": "z"}]
FORMS = {
    "a.jsonl": ("\n".join(map(json.dumps, RECORDS)), [1, 2]),
    "lines.json": ("\n".join(map(json.dumps, RECORDS)), [1, 2]),
    "list.json": (json.dumps(RECORDS), [1, 2]),
    "indented.json": (json.dumps(RECORDS, indent=1), [1, 2]),
    "jq": ("\n".join(json.dumps(record, indent=1) for record in RECORDS), [1, 6]),
    "a.yaml": ('- {id: x, prompt: "é, \\"a\\"\\nb", value: "1"}\n- id: y\n  prompt: c;\n  value: z', [1, 2]),
    "a.csv": ('ID,Prompt,Value\nx, "é, ""a""\nb",1\n,,\ny,c;,z\n', [2, 5]),
    "semicolons.CSV": ('\nid; prompt;value;;\nx;"é, ""a""\nb";1;;\ny;"c;";z', [3, 5]),
    "a.tsv": ('id\tprompt\tvalue\nx\t"é, ""a""\nb"\t1\ny\tc;\tz', [2, 4]),
}


@pytest.mark.parametrize("saved", ["plain", "UTF-16"])
@pytest.mark.parametrize("name", FORMS)
def test_prompts_and_examples_come_in_the_same_forms(name, saved):
    text, lines = FORMS[name]
    rows = list(read_rows(save(name, SAVED[saved](text)), None))
    assert [(row.labels["id"], row.prompt) for row in rows] == [(r["id"], r["prompt"]) for r in RECORDS]
    assert [row.labels["line"] for row in rows] == lines
    assert Reader().examples(name, None) == [(r["prompt"], r["value"]) for r in RECORDS]


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        (dict[str, int], '"{""n"": 1}"', {"n": 1}),
        (str, "word", "word"),
        (str, "90210", "90210"),
        (str, "null", "null"),
        (str, '"""a"""', "a"),
        (str, "", ""),
        (int, "90210", 90210),
        (int | str, "007", "007"),
        (bool, "TRUE", True),
        (str, "TRUE", "TRUE"),
    ],
)
def test_the_constraint_says_what_an_examples_cell_holds(kind, cell, value):
    [(text, found)] = Reader(["text"]).examples(
        save("a.csv", f"Text,Value\na,{cell}"), bytegate.json_schema(kind)
    )
    assert (text, found, type(found)) == ("a", value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", "prompt,value\nb", "line 2 is no example"),
        ("a.csv", "value,prompt\n1", "line 2 is no example"),
        ("a.jsonl", '"a"', "line 1 is no example"),
        ("a.csv", "prompt,value\n", "has no examples"),
        ("a.jsonl", "", "has no examples"),
        ("a.json", "[]", "has no examples"),
    ],
)
def test_bad_examples_are_refused(run, name, text, said):
    status, _, err = run(
        "generate", "absent.gguf", "Go", "--schema", "person.json", "--examples", save(name, text)
    )
    assert status == 2 and said in err


def test_yaml_has_the_words_and_numbers_of_version_1_2():
    texts = ["no", "2024-01-31", "=", "12:30", "2024_01_15", "0b11", "1_0.5", "-0x1f", "0x_f"]
    numbers = {"12": 12, "-3": -3, "0x1F": 31, "0o17": 15, "1.5e3": 1500, ".5": 0.5, "010": 10}
    assert parse_document(f"[{', '.join([*texts, *numbers])}]", "a.yaml") == [*texts, *numbers.values()]


@pytest.mark.parametrize(
    "value",
    ["!!binary aGk=", "&a [*a]", "&a {x: *a}", "!!set {a}", "!!bool maybe", "!!int [1]", "{[a]: 1}"],
)
@pytest.mark.parametrize("option", ["--schema", "--input"])
def test_yaml_that_json_cannot_hold_is_refused(run, option, value):
    text = f"prompt: a\nid: {value}"
    status, _, err = run(
        "generate", "absent.gguf", option, save("a.yaml", text), *["Go"] * (option == "--schema")
    )
    assert (status, err.count("\n")) == (2, 1) and err.startswith("bytegate: a.yaml")


def test_yaml_aliases_are_shared_but_cannot_swell_without_end():
    assert parse_document("a: &x [1]\nb: *x", "a.yaml") == {"a": [1], "b": [1]}
    lines = [f"k0: &k0 {'a' * 1000}", *(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]" for n in range(60))]
    with pytest.raises(UsageError, match="aliases written out"):
        parse_document("\n".join(lines), "a.yaml")


def test_a_folder_has_a_row_for_each_file(generate_with, run):
    Path("mail/old").mkdir(parents=True)
    for name, text in {
        "b.txt": "  B\r\n",
        "a.md": "",
        "old/c": "é".encode("utf-16"),
        ".DS_Store": b"\xff",
    }.items():
        save(f"mail/{name}", text)
    rows = [(row.labels["id"], row.prompt) for row in Reader().rows("mail")]
    assert rows == [("a.md", None), ("b.txt", "  B"), ("old/c", "é")]
    records = generate_with(saying("a"), "--input", "mail", "--regex", "a").records
    assert [record.get("value") for record in records] == [None, "a", "a"]
    assert (
        "write it elsewhere"
        in run("generate", "absent.gguf", "--input", "mail", "--output", "mail/o.csv").err
    )
    save("mail/scan.pdf", b"%PDF\n\xe2\xe3")
    assert "scan.pdf, line 2: the byte 0xe2" in run("generate", "absent.gguf", "--input", "mail").err


def test_several_fields_make_one_prompt():
    save(
        "a.jsonl",
        '{"Subject": "Hi", "body": "Text", "stars": 5}\n{"subject": null, "body": "B", "stars": " "}',
    )
    rows = Reader(["subject", "body", "stars"]).rows("a.jsonl")
    assert [row.prompt for row in rows] == ["subject: Hi\nbody: Text\nstars: 5", "body: B"]
    with pytest.raises(UsageError, match="line 1 has no 'bdy'"):
        list(Reader(["subject", "bdy"]).rows("a.jsonl"))


def test_a_list_of_records_with_roles_is_not_one_conversation():
    def prompts(roles, field=None, lines=1):
        text = json.dumps([{"role": role, "content": role[0]} for role in roles])
        return [row.prompt for row in read_rows(save("a.json", f"{text}\n" * lines), field)]

    assert prompts(["user", "assistant"], "content") == ["u", "a"]
    assert [*map(len, prompts(["system", "user"]))] == [2]
    assert [*map(len, prompts(["user", "user"], lines=2))] == [2, 2]
    for roles in ["user"] * 3, ["nurse", "cook"]:
        with pytest.raises(UsageError, match=r"item 1 has no 'prompt'.*--field.*\"messages\""):
            prompts(roles)


def test_a_message_is_passed_on_with_all_its_keys():
    messages = [{"role": "user", "content": "Who is this?", "images": ["aGk="]}]
    assert [row.prompt for row in read_rows(save("a.jsonl", json.dumps({"messages": messages})), None)] == [
        messages
    ]


def test_nan_is_a_missing_value():
    text = '{"prompt": "a", "id": NaN, "x": -Infinity, "y": [1e999]}\n{"prompt": NaN}'
    first, second = read_rows(save("a.jsonl", text), None, ["y"])
    assert (first.prompt, first.labels["id"], first.labels["y"], second.prompt) == ("a", None, [None], None)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", "prompt\nHello, you", "line 2: it has 2 cells"),
        ("a.csv", 'prompt\na\n"b\nc', "line 3: unexpected end"),
        ("a.csv", "prompt,prompt\na,b", "same name"),
        ("a.csv", "Text\na", "keys ['Text'] with --field"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4, column 1"),
        ("a.json", '["a", 3]', "item 2 has the prompt 3"),
        ("a.json", '"a"\n'.encode("utf-16")[:-1], "not utf-16"),
    ],
)
def test_a_bad_list_or_table_is_refused_with_its_place(run, name, text, said):
    status, _, err = run("generate", "absent.gguf", "--input", save(name, text))
    assert status == 2 and said in err


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["prompt", "messages", "role", "id"]), inner)
    ),
    max_leaves=6,
)


@given(st.binary(max_size=12) | VALUES.map(json.dumps))
def test_any_line_gives_a_prompt_or_a_clear_error(content):
    try:
        rows = list(read_rows(save("a.jsonl", content), None))
    except UsageError as error:
        assert str(error).startswith("a.jsonl")
    else:
        assert all(isinstance(row.prompt, str | list | None) for row in rows)
        json.dumps([row.labels for row in rows], allow_nan=False)
