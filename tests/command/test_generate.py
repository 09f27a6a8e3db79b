import json
import re
import sys
from pathlib import Path

import pytest

from scripted import meaning, preferring, saying

ANA = {"name": "Ana", "age": 31}


def write_lines(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "--input", "rows.jsonl"


def test_the_output_alone_goes_to_stdout_and_the_trace_to_stderr(generate, vocab):
    status, out, err = generate("Ana is 31.", "--schema", "person.json", "--trace")
    assert (status, out) == (0, json.dumps(ANA) + "\n")
    *lines, tally = err.splitlines()
    steps = [line.split()[:2] for line in lines]
    assert vocab.decode([int(token) for _, token in steps]) == json.dumps(ANA)
    forced = sum(source == "forced" for source, _ in steps)
    assert tally.startswith(f"{len(steps)} tokens: {forced} forced, {len(steps) - forced} sampled.")


def test_the_trace_names_what_the_model_wanted(generate_with):
    status, out, err = generate_with(preferring("\x1b7"), "Go", "--regex", r"n=\d", "--trace")
    assert (status, out) == (0, "n=7\n")
    assert [line.split() for line in err.splitlines()[:3]] == [
        ["forced", "110", "'n'"],
        ["forced", "61", "'='"],
        ["sampled", "55", "'7'", "refused", r"'\x1b'"],
    ]
    [record] = generate_with(preferring("x7"), "Go", "--regex", r"\d", "--trace", "--json").records
    assert record["trace"] == [
        {"id": 55, "text": "7", "source": "sampled", "refused": {"id": 120, "text": "x"}}
    ]


@pytest.mark.parametrize(
    ("arguments", "wanted", "written"),
    [
        (["--choice", "red", "--choice", "a,b"], "a,b", "a,b\n"),
        (["--stock", "arithmetic"], "(2 + 3) * 4", "(2 + 3) * 4\n"),
        (["--grammar", "line.gbnf"], "é\n", "é\n"),
        (["--grammar", "line.txt"], "é\n", "é\n"),
        (["--regex", r"\x1b\[2J"], "", "\x1b[2J\n"),
        (
            ["--schema", "person.json", "--whitespace", "compact"],
            '{"name":"A","age":1}',
            '{"name":"A","age":1}\n',
        ),
        (["--regex", "a?"], "", "\n"),
        ([], "free text", "free text\n"),
    ],
)
def test_each_kind_of_constraint(generate_with, arguments, wanted, written):
    Path("line.gbnf").write_text('root ::= [èé] "\\n"', encoding="utf-8")
    Path("line.txt").write_text('start: /[èé]/ "\\n"', encoding="utf-8")
    assert generate_with(saying(wanted), "Go", *arguments) == (0, written, "")


def test_running_out_of_tokens_has_its_own_status_and_names_our_options(generate_with):
    wanted = json.dumps({"name": "max_tokens n_ctx and more and more", "age": 1})
    arguments = "Go", "--schema", "person.json", "--max-tokens", 27
    status, out, err = generate_with(saying(wanted), *arguments)
    assert (status, out) == (3, wanted[:27] + "\n")
    assert "raise --max-tokens" in err
    assert "--on-limit close" in err
    assert '"max_tokens n_ctx' in err

    outcome = generate_with(saying(wanted), *arguments, "--json")
    assert outcome.status == 3
    assert "value" not in outcome.records[0]

    status, out, err = generate_with(saying(wanted), *arguments, "--on-limit", "close")
    assert (status, set(json.loads(out))) == (0, {"name", "age"})
    assert "closed early" in err


def test_a_dead_end_is_a_failure(generate_with):
    model = preferring("a")
    model.runtime.score = lambda ids: [float("nan")] * len(model.vocab)
    status, out, err = generate_with(model, "Go", "--regex", "[ab]")
    assert (status, out, err.count("\n")) == (1, "", 1)


def test_the_prompt_options_reach_the_model(generate_with):
    def prompt(*arguments):
        model = saying("a")
        assert generate_with(model, "Go", "--regex", "[ab]", *arguments).status == 0
        return model.vocab.decode(model.runtime.passes[0][0].tokens)

    assert re.search(r"Be brief.*regular expression.*Go", prompt("--system", "Be brief"), re.DOTALL)
    assert "regular" not in prompt("--no-describe")
    assert prompt("--raw") in ("G", "Go")  # The last token may be held back, to be healed.


def test_a_later_run_starts_from_the_cache_folder(generate):
    job = "Is water wet?", "--regex", "yes|no", "--system", "Answer with care. " * 20, "--json"
    first, second = (generate(*job, "--cache", "states").records[0] for _ in range(2))
    assert first["usage"]["cached_tokens"] == 0 and second["usage"]["cached_tokens"] > 80
    assert first["value"] == second["value"]
    status, _, err = generate(*job, "--cache", "person.json")
    assert status == 2 and "--cache person.json is no folder" in err


def test_a_seed_repeats_a_sample(generate_with):
    def sample(seed):
        return generate_with(
            preferring(""), "Go", "--regex", r"\d{12}", "--temperature", 1, "--seed", seed
        ).out

    assert sample(1) == sample(1) != sample(2)


def test_reasoning_is_a_message_and_only_the_answer_is_data(generate_with):
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<stop>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    arguments = "Go", "--choice", "yes", "--choice", "no"
    wanted = "<think>Hm\x1b.</think>no"
    assert generate_with(saying(wanted, chat_template=template), *arguments) == (0, "no\n", "Hm\\u001b.\n")
    [record] = generate_with(saying(wanted, chat_template=template), *arguments, "--json").records
    assert (record["reasoning"], record["value"]) == ("Hm\x1b.", "no")
    assert generate_with(saying(wanted, chat_template=template), *arguments, "--thinking", 0).err == ""


def test_a_tool_call_is_written_as_json(generate):
    outcome = generate("Weather in Oslo?", "--tools", "tools.json", "--tool-choice", "get_weather")
    call = outcome.records[0]["tool_calls"][0]
    assert (outcome.status, call["name"], call["arguments"]) == (0, "get_weather", {"city": "Oslo"})


def test_a_batch_keeps_order_and_ids_and_outlives_a_failed_row(generate):
    rows = write_lines(
        "Ana is 31.",
        {"id": "long", "prompt": "word " * 600},
        {"id": 7, "messages": [{"role": "user", "content": "Ana is 31."}]},
        [{"role": "user", "content": "Ana is 31."}],
    )
    outcome = generate("--schema", "person.json", *rows)
    found = [(record["line"], record.get("id"), record.get("value")) for record in outcome.records]
    assert found == [(1, None, ANA), (2, "long", None), (3, 7, ANA), (4, None, ANA)]
    assert "value" not in outcome.records[1]
    assert "--n-ctx" in outcome.records[1]["error"]
    assert outcome.status == 1
    assert "1 failed" in outcome.err


def test_a_missing_value_fails_its_row_alone_and_is_not_made_up(generate_with):
    rows = write_lines(
        {"prompt": None}, " ", "Go", {"prompt": None, "messages": [{"role": "user", "content": "Go"}]}
    )
    outcome = generate_with(saying("a"), "--regex", "[ab]", "--system", "Hi", *rows)
    found = [record.get("value") or record["error"] for record in outcome.records]
    assert (outcome.status, found) == (1, ["The prompt is empty: give it some text."] * 2 + ["a"] * 2)


def test_a_file_without_prompts_is_remarked_on(generate_with):
    status, out, err = generate_with(saying("a"), *write_lines())
    assert (status, out) == (0, "")
    assert err.startswith("0 results")


def test_a_field_names_the_prompt(generate_with):
    model = saying("a")
    outcome = generate_with(
        model, "--regex", "[ab]", *write_lines({"body": "Hi!", "prompt": 3}), "--field", "body"
    )
    assert (outcome.status, outcome.records[0]["value"], outcome.err) == (0, "a", "")
    assert "Hi!" in model.vocab.decode(model.runtime.passes[0][0].tokens)


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_openais_batch_file_runs_with_its_own_format_and_options(generate_with):
    schema = {"name": "person", "schema": json.loads(Path("person.json").read_text())}
    messages, model = [{"role": "user", "content": "Hi!"}], saying(json.dumps(ANA))
    chat = {"messages": messages, "response_format": {"type": "json_schema", "json_schema": schema}}
    responses = {
        "url": "/v1/responses",
        "input": "Hi!",
        "text": {"format": {"type": "json_schema", **schema}},
    }
    records = generate_with(model, *write_lines(request("a", **chat), request("b", **responses))).records
    assert [(record["id"], record["value"]) for record in records] == [("a", ANA), ("b", ANA)]
    assert "Hi!" in model.vocab.decode(model.runtime.passes[0][0].tokens)

    rows = write_lines(request("a", **chat, max_tokens=25))
    assert generate_with(saying(json.dumps(ANA)), *rows).records[0]["finish_reason"] == "length"
    assert generate_with(saying(json.dumps(ANA)), *rows, "--max-tokens", 99).records[0]["value"] == ANA
    assert generate_with(saying("a"), *rows, "--regex", "a").records[0]["value"] == "a"


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (request("b", "/v1/responses", input="Go", temperature=1), "line 2 has another temperature"),
        (request("b", "/v1/responses", input="Go", guided_regex="a"), "line 2 has another format"),
        (request("b", "/v1/responses", input="Go", json_schema={}), "line 2 has another format"),
        (request("b", "/v1/embeddings", input="Go"), "line 2: its url is '/v1/embeddings'"),
        (request("b", messages=[{"role": "user", "content": "Go"}], n=2), "n=2 asks for several"),
        (request("b"), "line 2: messages"),
        ("Go", "line 2 is no request"),
    ],
)
def test_a_request_that_the_job_cannot_honour_is_refused(run, second, said):
    status, _, err = run(
        "generate", "absent.gguf", *write_lines(request("a", "/v1/responses", input="Go"), second)
    )
    assert status == 2 and said in err


def test_what_would_fail_every_row_is_said_once(generate_with):
    Path("marked.lark").write_text("start: <|absent|>")
    status, out, err = generate_with(saying("a"), "--grammar", "marked.lark", *write_lines("a", "b"))
    assert (status, out) == (2, "")
    assert "<|absent|>" in err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["Go", "--regex", "a", "--schema", "person.json"], "--schema and --regex do not go together"),
        (["Go", "--input", "x.jsonl"], "PROMPT and --input do not go together"),
        (["Go", "--raw", "--system", "Hi"], "--raw and --system"),
        (["--choice", "yes", "no"], "'yes' is the only choice"),
        (["Go", "--field", "text"], "--field does nothing without --input"),
        (["Go", "--output", "a"], "--output does nothing without --input"),
        (["--input", "a", "--resume"], "--resume does nothing without --output"),
        (["Go", "--extra-keys"], "without --schema"),
        (["Go", "--top-p", "3"], "--top-p 3.0 is out of range"),
        (["Go", "--max-tokens", "0"], "--max-tokens"),
        (["Go", "--shema", "x"], "--schema"),
        (["Go", "--schema", "absent.json"], "Cannot read absent.json: No such file"),
        (["Go", "--schema", "."], "Cannot read .: Is a directory"),
        (["Go", "--schema", "tools.json"], "give it to --tools"),
        (["Go", "--grammar", "person.json"], "give it to --schema"),
        (["Go", "--tools", "person.json"], "holds no tools"),
        (["Go", "--stock", "yaml"], "sqlite"),
        (["--schema", "-"], "only once"),
        (["--input", ""], "Cannot read"),
        (["person.json"], "PROMPT is text for the model, and person.json is a file's name"),
        (["./"], "is a file's name"),
        (["Go", "--system", "person.json"], "--system is text"),
        (["--input", "person.json", "--encoding", "ansi-ish"], "--encoding ansi-ish is unknown"),
        (["--input", "/dev/null", "--output", "a.csv", "--trace"], "no column for --trace"),
        ([" "], "The prompt is empty"),
        (["Go"], "There is no file 'absent.gguf'"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_loads(run, arguments, said):
    status, out, err = run("generate", "absent.gguf", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert said in err


def test_quotes_confidence_and_examples_reach_the_result(generate_with):
    quote = {"type": "string", "format": "quote"}
    Path("who.json").write_text(
        json.dumps({"type": "object", "properties": {"who": quote}, "required": ["who"]})
    )
    Path("shots.jsonl").write_text('{"prompt": "Call Eve.", "value": {"who": "Eve"}}\n\n')
    model = saying('{"who": "Ana"}')
    arguments = "Ask Ana.", "--schema", "who.json", "--examples", "shots.jsonl", "--logprobs", "--show"
    status, out, err = generate_with(model, *arguments)
    field = json.loads(out)["fields"]["/who"]
    assert (status, field["span"]) == (0, [4, 7]) and 0.5 < field["confidence"] <= 1
    assert "Ask Ana." in err and "%" in err
    assert 'Call Eve.\n\n{"who": "Eve"}' in model.vocab.decode(model.runtime.passes[0][0].tokens)


def test_an_overruled_field_is_named_on_stderr(generate_with):
    age = {"type": "integer", "maximum": 120}
    Path("age.json").write_text(
        json.dumps({"type": "object", "properties": {"age": age}, "required": ["age"]})
    )
    status, out, err = generate_with(saying('{"age": 150}'), "Go", "--schema", "age.json")
    assert (status, out) == (0, '{"age": 120}\n') and "overruled the model at /age" in err
    assert generate_with(saying('{"age": 15}'), "Go", "--schema", "age.json").err == ""


def test_a_repaired_field_is_marked_and_no_repair_only_masks(generate_with, vocab):
    model, job = meaning('{"name": "Ana "Bo" Li", "age": 31}', vocab), ["--schema", "person.json"]
    [record] = generate_with(model, "Go", *job, "--json").records
    assert record["value"] == {"name": 'Ana "Bo" Li', "age": 31}
    assert record["fields"] == {"/name": {"repaired": True}, "/age": {}}
    Path("a.jsonl").write_text('"Go"')
    generate_with(model, *job, "--input", "a.jsonl", "--output", "a.csv")
    assert Path("a.csv").read_text().endswith(",31,,/name,,stop\n")
    [record] = generate_with(model, "Go", *job, "--json", "--no-repair", "--max-tokens", 30).records
    assert "Bo" not in record["value"]["name"] and "repaired" not in str(record)


def test_a_choice_has_its_probabilities(generate_with):
    record = json.loads(generate_with(saying("b"), "Go", "--choice", "a", "--choice", "b", "--json").out)
    assert [each["value"] for each in record["probabilities"]] == ["b", "a"]


MODELS = """
from __future__ import annotations
import datetime, enum, pydantic
from neighbour import Code
print("Loading")

class Kind(enum.Enum):
    BILL = "bill"
    NOTE = "note"

class Invoice(pydantic.BaseModel):
    code: Code
    day: datetime.date = pydantic.Field(alias="on")
    kind: Kind = Kind.BILL
"""


def test_a_python_type_gives_its_value_as_json(generate_with, run, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("shop").mkdir()
    Path("shop/types.py").write_text(MODELS)
    Path("shop/neighbour.py").write_text(
        "import pydantic, typing\nCode = typing.Annotated[str, pydantic.AfterValidator(str.upper)]"
    )
    wanted, value = '{"code": "a", "on": "2024-01-31"}', {"code": "A", "on": "2024-01-31", "kind": "bill"}
    schema = "--schema", "shop/types.py:Invoice"
    assert generate_with(saying(wanted), "Go", *schema) == (0, json.dumps(value) + "\n", "Loading\n")
    assert generate_with(saying(wanted), *schema, *write_lines("Go")).records[0]["value"] == value
    [record] = generate_with(saying('"note"'), "Go", "--schema", "shop.types:Kind", "--json").records
    assert [record["value"], *(each["value"] for each in record["probabilities"])] == ["note", "note", "bill"]
    assert run("check", "shop/types.py:Invoice", "--text", wanted).status == 0
    for name, said in (
        ("shop/types.py:Bill", "Bill"),
        ("shop/types.py", ":Invoice"),
        ("no.py:A", "No such file"),
    ):
        status, _, err = run("check", name)
        assert status == 2 and said in err


def test_kept_keys_come_through_and_hide_no_key_of_the_result(generate_with):
    rows = write_lines({"text": "Go", "shop": [1], "other": 2}, {"text": "Go"})
    arguments = "--regex", "a", *rows, "--field", "text", "--keep", "shop", "--keep", "text"
    first, second = generate_with(saying("a"), *arguments).records
    assert (first["shop"], first["input_text"], second["input_text"]) == ([1], "Go", "Go")
    assert not {"other", "text"} & first.keys() and "shop" not in second
    assert "has the key 'shpo'" in generate_with(saying("a"), *arguments, "--keep", "shpo").err
