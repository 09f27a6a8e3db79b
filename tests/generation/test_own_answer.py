"""If what the model would write with no mask is valid, white space aside, that very value comes back."""

import json
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_cpp import Llama
from pydantic import BaseModel

from bytegate import Quote, Reply, ToolCall
from bytegate.hosts.guide import Steering
from bytegate.hosts.llamacpp import LlamaProcessor
from chat_formats import called, chat_format, tool
from scripted import FOURS, scripted_model, writing

# What a repair could take for invalid: code, escapes, marks after quotes, and numbers with commas.
PARTS = [
    'name = "',
    '"Ana"',
    "log.info(msg=",
    '")',
    r"C:\temp\new",
    r"\t",
    "\t",
    "\n",
    "\r\n",
    '",',
    '"}',
    '"]',
]
PARTS += ["ok", "é", "東京", "it's", "007", "12,500", " ", ",", "None", "7 July", "{", "\\"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=4).map("".join)
LEAVES = [
    ({"type": "string"}, TEXTS),
    ({"type": "string", "maxLength": 80}, TEXTS),
    ({"type": "integer"}, st.sampled_from([0, 7, 12, 80, 255, 443, 500, 8080, -1, 1_000_000])),
    ({"type": "integer", "minimum": 0, "maximum": 120}, st.integers(0, 120)),
    ({"type": "number"}, st.sampled_from([0, 12, 12.5, 0.001, -3.25, 1234.56, 1e-07, 500])),
    ({"type": "boolean"}, st.booleans()),
    ({"type": ["string", "null"]}, st.none() | TEXTS),
    ({"enum": ["ok", "okay", "error", 'a"b']}, st.sampled_from(["ok", "okay", "error", 'a"b'])),
    ({"type": "string", "format": "date"}, st.dates().map(str)),
]
KEYS = st.sampled_from(["a", "name", "old text", "n2"])


def as_object(fields):
    properties = {key: schema for key, (schema, _) in fields.items()}
    schema = {"type": "object", "properties": properties, "required": [*fields]}
    return schema, st.tuples(*(values for _, values in fields.values())).map(
        lambda each: dict(zip(fields, each, strict=True))
    )


def containers(inner):
    """Each is a schema, and a strategy for its values."""

    def with_repeats(items):
        return st.lists(items, max_size=3).flatmap(
            lambda some: st.sampled_from([some, some * 2, some[:1] * 3])
        )

    return st.one_of(
        inner.map(lambda each: ({"type": "array", "items": each[0]}, with_repeats(each[1]))),
        inner.map(lambda each: ({"type": "array", "items": each[0], "maxItems": 6}, with_repeats(each[1]))),
        inner.map(
            lambda each: (
                {"type": "object", "additionalProperties": each[0]},
                st.dictionaries(TEXTS, each[1], max_size=2),
            )
        ),
        st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(as_object),
    )


def drawn(kinds):
    return kinds.flatmap(lambda kind: st.tuples(st.just(kind[0]), kind[1]))


KINDS = st.recursive(st.sampled_from(LEAVES), containers, max_leaves=4)
CASES, ARGUMENTS = drawn(KINDS), drawn(st.dictionaries(KEYS, KINDS, min_size=1, max_size=2).map(as_object))
LAYOUTS = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
# Prompts in which the value stands in another spelling, which must not sway what is written.
PROMPTS = st.sampled_from(
    [
        lambda text: "Hi",
        lambda text: f"Copy: {text}",
        lambda text: "Copy: " + text.replace("\\\\", "\\").replace('\\"', '"').replace(" ", ""),
        lambda text: "Copy: " + text.replace('"', '""').replace(", ", ","),
        lambda text: f"Copy: {json.dumps(text)} 80,443 and 12,500",
    ]
)


def is_untouched(result):
    return not any(field.overruled or field.repaired for field in result.fields.values())


@settings(max_examples=150)
@given(
    CASES, LAYOUTS, PROMPTS, st.sampled_from([{}, {"logprobs": True}, {"temperature": 0.7}]), st.booleans()
)
def test_a_valid_value_comes_back(vocab, case, layout, prompt, options, streams):
    (schema, value), text = case, json.dumps(case[1], ensure_ascii=False, **layout)
    model = writing(text, vocab, costs=FOURS)
    if streams:
        result = [*model.stream(prompt(text), schema, max_tokens=600, **options)][-1].result
    else:
        result = model.generate(prompt(text), schema, max_tokens=600, **options)
    assert result.value == value and is_untouched(result)


@given(ARGUMENTS, LAYOUTS, PROMPTS, st.sampled_from([None, int]))
def test_valid_arguments_come_back(vocab, case, layout, prompt, output):
    (schema, value), text = case, json.dumps(case[1], ensure_ascii=False, **layout)
    model = writing(f'<tool_call>[{{"name": "f", "arguments": {text}}}]</tool_call>', vocab)
    result = model.chat(
        prompt(text), tools=[{"name": "f", "parameters": schema}], output=output, max_tokens=600
    )
    assert called(result) == [("f", value)]


def in_a_hosts_loop(llm, vocab, score, prompt, output):
    ids = vocab.encode(f"{prompt}\n<|im_start|>assistant\n", special=True)
    start = len(ids)
    with LlamaProcessor(llm, vocab, output) as processor:
        while ids[-1] not in vocab.eos_ids and len(ids) < start + 600:
            ids.append(int(processor(np.array(ids, np.intc), score(ids).astype(np.float32)).argmax()))
    return processor.parse(ids[start:])


@settings(max_examples=100)
@given(CASES, LAYOUTS, PROMPTS)
def test_a_valid_value_comes_back_in_a_hosts_loop(llm, vocab, case, layout, prompt):
    (schema, value), text = case, json.dumps(case[1], ensure_ascii=False, **layout)
    # A host cannot read on past a refused line break, so there the model's second choice has to count.
    own, on_one_line = (
        writing(each, vocab).runtime.score for each in (text, json.dumps(value, ensure_ascii=False))
    )
    score = (lambda ids: own(ids) + on_one_line(ids) / 2) if "indent" in layout else own
    assert in_a_hosts_loop(llm, vocab, score, prompt(text), schema) == value


class Edit(BaseModel):
    old: str
    new: str


REAL_CASES = [
    ('Copy this list exactly: ["ok","ok","fail"]', list[str]),
    ("Ports 80,443 and 8080. List them.", list[int]),
    ("Give a 3x3 matrix filled with zeros.", list[list[int]]),
    ('The file has: username = "Ana Lopez". Rename username to user.', Edit),
    (r"Replace name\tage by name\tyears.", Edit),
]


@pytest.mark.parametrize(("path", "fixture"), [("gguf_path", "model"), ("granite_path", "granite")])
def test_a_real_model_writes_what_plain_llama_cpp_would(request, path, fixture):
    """Each token is plain llama.cpp's favourite, or ties with it, wherever the grammar allows that one."""
    model, compared = request.getfixturevalue(fixture), 0
    llm = Llama(
        str(request.getfixturevalue(path)), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False
    )
    for prompt, output in REAL_CASES:
        *_, last = model.start(prompt, output, max_tokens=40)
        result, matcher = last.result, model.vocab.matcher(output)
        llm.reset()
        llm.eval(result.prompt + result.tokens)
        for token, row in zip(result.tokens, llm.scores[len(result.prompt) - 1 :], strict=False):
            if matcher.allows(best := int(row.argmax())):
                is_same_text = model.vocab[best].startswith(model.vocab[token]) and matcher.forced()
                assert is_same_text or row[token] > row[best] - 1, result.text
                compared += 1
            matcher.advance(token)
    assert compared > 40


def test_two_fields_may_quote_the_same_words(vocab):
    class Order(BaseModel):
        bill_to: Quote | None
        ship_to: Quote | None

    score = writing('{"bill_to": "Lisbon", "ship_to": "Lisbon"}', vocab).runtime.score
    unsure = scripted_model(lambda ids: score(ids) / 2.5, vocab, vocab.chat_template)  # Odds of 77%.
    assert unsure("Bill and ship to Lisbon.", Order) == Order(bill_to="Lisbon", ship_to="Lisbon")


@pytest.mark.parametrize("value", [["ok"] * 60, [[0] * 8] * 8, ["....\n" * 40]])
@pytest.mark.parametrize("options", [{}, {"on_limit": "close"}])
def test_repetition_may_be_right(vocab, value, options):
    assert writing(json.dumps(value), vocab)("Hi", list, **options) == value


def test_a_model_without_fields_is_no_open_object(vocab):
    class Seat(BaseModel):
        row: int
        letter: Literal["A", "B"]

    class Nothing(BaseModel):
        pass

    assert writing('{"row": 45}', vocab)("Hi", Seat | Nothing).row == 45
    assert writing("{}", vocab)("Hi", Seat | Nothing) == Nothing()


TOOLS = [tool("delete", ["a"], a="integer"), tool("final", ["a"], a="integer")]


def call_of(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"a": 1}}}}\n</tool_call>'


def by_rank(chat, rank):
    """`rank(prompt)` gives the replies that the model would write, the likeliest first."""
    vocab = chat.vocab

    def score(ids):
        prompt, _, said = vocab.decode(ids, special=True).rpartition("assistant\n")
        logits = np.zeros(len(vocab), np.float32)
        for index, reply in reversed([*enumerate(rank(prompt))]):
            if reply.startswith(said):
                logits[[*vocab.encode(reply[len(said) :], special=True), vocab.eos_id][0]] = 30 - 5 * index
        return logits

    return scripted_model(score, vocab, chat.template)


@pytest.mark.parametrize(("syntax", "thought"), [("json", ""), ("may think", "<think>\nHm.\n</think>\n\n")])
@pytest.mark.parametrize(
    "rank",
    [
        lambda prompt: ["Hello!", call_of("delete"), "7"],
        lambda prompt: [call_of("delete"), "7"] if "this form" in prompt else ["Hello!"],
    ],
    ids=["a call is second to prose", "the sketch leads to a call"],
)
def test_an_output_starts_no_call_that_the_model_would_not_make_without(syntax, thought, rank):
    model = by_rank(chat_format(syntax), lambda prompt: [thought + each for each in rank(prompt)])
    chunks = list(model.stream("Hello!", int, tools=TOOLS))
    result = chunks[-1].result
    assert (result.value, result.tool_calls, result.reasoning) == (7, [], thought[8:-11])
    assert "".join(chunk.text for chunk in chunks) == "7" and "this form" in result.prompt_text


def test_an_output_takes_away_no_call():
    model = by_rank(
        chat_format("json"), lambda prompt: ["7"] if "this form" in prompt else [call_of("delete")]
    )
    result = model.chat("Delete it.", tools=TOOLS, output=int)
    assert called(result) == [("delete", {"a": 1})]
    assert result.prompt == model.chat_format.turn("Delete it.", tools=TOOLS, output=int).prompt


def test_an_answer_that_begins_like_a_bare_call_is_an_answer():
    class Named(BaseModel):
        name: str

    for reply, calls in ('{"name": "Ana"}', 0), ('{"name": "final", "parameters": {"a": 1}}', 1):
        result = by_rank(chat_format("bare"), lambda _, reply=reply: [reply]).chat(
            "Hi", tools=TOOLS, output=Named
        )
        assert (len(result.tool_calls), result.value) == (calls, None if calls else Named(name="Ana"))
    prose = by_rank(chat_format("bare"), lambda _: ["Hi", '{"name": "final", "parameters": {"a": 1}}', "7"])
    assert prose.chat("Hi", tools=TOOLS, output=int).value == 7


def test_refused_prose_is_no_call_in_a_hosts_loop():
    chat = chat_format("json")
    turn, score = (
        chat.turn("Hello!", tools=TOOLS, output=int),
        by_rank(chat, lambda _: ["Hi", call_of("delete"), "7"]).runtime.score,
    )
    output, logits = Steering(chat.vocab.matcher(turn.constraint), turn.constraint), score(turn.prompt)
    output.steer(logits, logits)
    assert chat.vocab[int(logits.argmax())] == b"7"


@pytest.mark.parametrize(
    ("first", "expected"), [(["Done."], "final"), ([], "delete")], ids=["wants prose", "wants to"]
)
def test_a_required_call_repeats_one_only_if_the_model_wants_to(first, expected):
    made = ToolCall("1", "delete", {"a": 1})
    messages = [{"role": "user", "content": "Delete it."}, Reply(tool_calls=[made]), made.answer("Gone.")]
    model = by_rank(chat_format("json"), lambda _: [*first, call_of("delete"), call_of("final")])
    chunks = list(model.stream(messages, tools=TOOLS, tool_choice="required"))
    assert [call.name for chunk in chunks for call in chunk.tool_calls if call.name] == [expected]


def test_invalid_text_inside_a_required_call_is_no_wish_for_prose():
    made = ToolCall("1", "delete", {"a": 1})
    messages = [{"role": "user", "content": "Delete it."}, Reply(tool_calls=[made]), made.answer("Busy.")]
    chat = chat_format("no tools")
    call = '[{"name": "delete", "arguments": {"a": 1}}]</tool_call>'
    model = by_rank(chat, lambda _: ["<tool_call>{", f"<tool_call>{call}"])
    assert model.chat(messages, tools=TOOLS, tool_choice="required").tool_calls[0].name == "delete"


@pytest.mark.parametrize("text", ["Hello!", "Thanks, that is all."])
def test_a_greeting_runs_no_tool_on_a_real_model(granite, text):
    class Answer(BaseModel):
        text: str

    def delete_file(path: str):
        """Delete a file."""

    def send_email(to: str, body: str):
        """Send an email."""

    without = granite.start(text, tools=[delete_file, send_email], max_tokens=4)
    result = granite.chat(text, tools=[delete_file, send_email], output=Answer, max_tokens=100)
    assert bool(result.tool_calls) == (granite.vocab.marker_id("<tool_call>") in [*without][-1].result.tokens)
    assert text != "Hello!" or isinstance(result.value, Answer)
