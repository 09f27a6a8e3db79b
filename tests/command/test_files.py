import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bytegate.cli.files import read_rows
from bytegate_grammars.errors import UsageError

SAVED = {
    "plain": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "no last newline": str.rstrip,
}


def save(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{\n"const": "é"\n}\n'),
        ("a.lark", '// A letter.\nstart: quote "é" quote\nquote: "\\""\n'),
        ("a.gbnf", '# A letter.\nroot ::= quote "é" quote\nquote ::= "\\""\n'),
        ("a", '# A letter.\nroot ::= quote "é" quote\nquote ::= "\\""\n'),
    ],
)
def test_constraints_are_read_as_people_save_them(run, saved, name, text):
    save(name, saved(text))
    assert run("check", name, "--text", '"é"').status == 0
    assert run("check", name, "--text", '"e"').status == 1


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_prompts_are_read_as_people_save_them(saved):
    rows = read_rows(save("a.jsonl", saved('"é\u2028\x85"\n{"prompt": "b\\r\\n"}\n')), None)
    assert [row.prompt for row in rows] == ["é\u2028\x85", "b\r\n"]


def test_lines_are_numbered_as_an_editor_shows_them_in_joined_files():
    rows = read_rows(save("a.jsonl", '\ufeff"a"\r\n\r\n\ufeff"b"\r\n'), None)
    assert [(row.prompt, row.labels) for row in rows] == [("a", {"line": 1}), ("b", {"line": 3})]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"prompt": "a",}', "line 3, column 16: this is not JSON"),
        (b'{"prompt": "a", "id": NaN}', "line 3, column 23: this is not JSON"),
        (b'{"prompt": "a", "id": 1e999}', "line 3, column 23: this is not JSON"),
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


def test_utf16_is_refused_with_the_fix(run):
    status, _, err = run("check", save("a.json", '{"type": "null"}'.encode("utf-16")))
    assert status == 2
    assert "Save the file as UTF-8" in err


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
        assert str(error).startswith("a.jsonl, ")
    else:
        assert all(isinstance(row.prompt, str | list | None) for row in rows)
        json.dumps(rows, allow_nan=False)
