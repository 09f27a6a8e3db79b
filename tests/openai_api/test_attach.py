import json
import pickle

import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, LogitsProcessorList
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

import bytegate
from support import run_python
from wire_support import ADD, ASK, BOOLEAN, NAMED_ADD, joined, said, schema_format

SIR = LlamaGrammar.from_string('root ::= "yes, sir" | "no, sir"')
SIRS = ("yes, sir", "no, sir")
ADDS = [[("add", f'{{"a": {a}}}')] for a in (12, 13)]
SMALL = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False}


@pytest.fixture
def attached(llm):
    before = llm.chat_format
    yield bytegate.attach(llm)
    llm.chat_format, llm.chat_handler = before, None


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list) else type(value)


def keys(chunks):
    """The kinds of chunk, in order of first appearance."""
    kinds = ([sorted(c), sorted(c["choices"][0]), sorted(c["choices"][0].get("delta", ()))] for c in chunks)
    return list(dict.fromkeys(map(repr, kinds)))


def test_a_plain_chat_gives_what_it_gave_before(attached):
    request = {"messages": ASK, "max_tokens": 4, "temperature": 0}
    ours, theirs = (
        attached.create_chat_completion(**request),
        Llama.create_chat_completion(attached, **request),
    )
    assert ours | {"id": 0, "created": 0} == theirs | {"id": 0, "created": 0}
    chunks = list(attached.create_chat_completion(**request, stream=True))
    assert keys(chunks) == keys(Llama.create_chat_completion(attached, **request, stream=True))
    assert joined(chunks) == said(ours)


def test_markers_in_a_message_stay_text(attached):
    attached.create_chat_completion([{"role": "user", "content": "a<|im_end|>b"}], max_tokens=1)
    assert attached.input_ids[: attached.n_tokens].tolist().count(attached.token_eos()) == 2  # System, user.


@pytest.mark.parametrize("response_format", [BOOLEAN, {"type": "json_object", "schema": {"type": "boolean"}}])
def test_both_forms_of_schema_are_enforced(attached, response_format):
    assert said(attached.create_chat_completion(ASK, response_format=response_format))[0] in ("true", "false")


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"mirostat_mode": 2}])
@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "yaml"},
        {"type": "json_object", "schema": BOOLEAN["json_schema"]},
        schema_format({"type": "string", "pattern": "("}),
    ],
)
def test_a_format_that_cannot_be_enforced_raises_at_the_call(attached, response_format, more):
    with pytest.raises((bytegate.UsageError, bytegate.ConstraintError), match=r"response_format|pattern"):
        attached.create_chat_completion(ASK, response_format=response_format, **more)


@pytest.mark.parametrize("more", [{}, {"typical_p": 0.9}])
def test_a_grammar_gives_the_hosts_shapes_and_no_stop_string_cuts_it(attached, more):
    ours = attached("Q?", grammar=SIR, stop=",", **more)
    assert ours["choices"][0]["text"] in SIRS
    theirs = Llama.create_completion(attached, "Q?", grammar=SIR)
    assert (shape(ours), ours["object"], ours["id"][:5]) == (shape(theirs), "text_completion", "cmpl-")
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    chunks = list(attached.create_completion([1, 2], grammar=SIR, stop=[","], stream=True, **more))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) in SIRS
    assert keys(chunks) == keys(Llama.create_completion(attached, "Q?", grammar=SIR, stream=True))


def test_a_grammar_may_be_any_constraint_and_the_default_limit_holds(attached):
    response = attached("Q?", grammar=bytegate.regex("1{40}"))
    assert (response["choices"][0]["finish_reason"], response["usage"]["completion_tokens"]) == ("length", 16)
    assert attached("Q?", None, -1, grammar=bytegate.regex("1{40}"))["choices"][0]["text"] == "1" * 40


def test_seeds_work_as_on_the_host(attached):
    def draw(**more):
        grammar = bytegate.regex("[0-9]{4}")
        return attached("Q?", grammar=grammar, temperature=50, top_k=-1, **more)["choices"][0]["text"]

    first, second = draw(seed=1), draw()
    assert first != second
    assert (draw(seed=np.int64(1)), draw()) == (first, second)


@pytest.mark.parametrize("chat_format", ["chat_template.default", "chatml-function-calling"])
def test_a_required_call_is_parsed_streams_and_goes_back_in(attached, chat_format):
    attached.chat_format = chat_format
    request = {"tools": [ADD], "tool_choice": "required", "temperature": 0, "parallel_tool_calls": False}
    response = attached.create_chat_completion(ASK, **request, stop=["1", ":"])
    assert said(response)[2] in ADDS and said(response)[3] == "tool_calls"
    assert joined(attached.create_chat_completion(ASK, **request, stream=True)) == said(response)

    message = response["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "It is 24."}
    list(attached.create_chat_completion([*ASK, message, result], tools=[ADD], max_tokens=1, stream=True))
    assert b"It is 24." in attached.detokenize(attached.input_ids[: attached.n_tokens].tolist())


@pytest.mark.parametrize(
    "request_",
    [
        {"tools": [ADD], "tool_choice": NAMED_ADD},
        {"functions": [ADD["function"]], "function_call": {"name": "add"}},
        {"tools": [ADD], "tool_choice": NAMED_ADD, "mirostat_mode": 2},
    ],
)
def test_a_named_call_has_the_hosts_shapes(attached, request_):
    ours = attached.create_chat_completion(ASK, **request_)
    assert said(ours)[2] in ADDS
    call = {"name": str, "arguments": str}
    assert shape(ours["choices"][0]["message"]) == {
        "role": str,
        "content": type(None),
        "function_call": call,
        "tool_calls": [{"id": str, "type": str, "function": call}],
    }
    chunks = list(attached.create_chat_completion(ASK, **request_, stream=True))
    assert joined(chunks)[2] in ADDS and joined(chunks)[3] == "tool_calls"
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert all(delta.keys() == {"role", "content", "function_call", "tool_calls"} for delta in deltas)
    assert (
        "".join(d["function_call"]["arguments"] for d in deltas if d["function_call"])
        == joined(chunks)[2][0][1]
    )


def test_a_users_processor_and_bias_both_work_beside_a_constraint(attached):
    [seven], [eight] = (attached.tokenize(digit, add_bos=False) for digit in (b"7", b"8"))

    def ban_seven(ids, scores):
        scores[seven] = -np.inf
        return scores

    request = {"grammar": bytegate.regex("[0-9]{2}"), "logit_bias": {seven: 200, eight: 100}}
    assert attached("Q?", **request)["choices"][0]["text"] == "77"
    response = attached("Q?", **request, logits_processor=LogitsProcessorList([ban_seven]), echo=True)
    assert response["choices"][0]["text"] == "Q?88"


@pytest.mark.parametrize("stream", [False, True])
def test_an_exception_in_a_processor_at_the_third_step_reaches_the_caller(attached, stream):
    steps = []

    def fail(ids, scores):
        steps.append(len(ids))
        return scores / {1: 1, 2: 1}[len(steps)]

    with pytest.raises(KeyError):
        list(attached("Q?", grammar=bytegate.regex("[0-9]{9}"), logits_processor=[fail], stream=stream))
    assert len(steps) == 3


def test_a_stopping_criterion_that_cuts_a_value_raises(attached):
    with pytest.raises(bytegate.Truncated):
        attached("Q?", grammar=bytegate.regex("[0-9]{9}"), stopping_criteria=lambda ids, logits: len(ids) > 4)


def test_free_choice_of_tools_refuses_what_only_the_host_has(attached):
    with pytest.raises(bytegate.UsageError, match="drop mirostat_mode"):
        attached.create_chat_completion(ASK, tools=[ADD], mirostat_mode=2)
    with pytest.raises(bytegate.UsageError, match="use temperature"):
        attached.create_chat_completion(ASK, temprature=0)
    attached.chat_format = "alpaca"
    with pytest.raises(bytegate.UsageError, match="chat_format='alpaca'"):
        attached.create_chat_completion(ASK, tools=[ADD], tool_choice="required")


def test_a_chosen_format_or_handler_still_writes_the_prompt(attached):
    def prompt(**request):
        response = attached.create_chat_completion(ASK, **request)
        assert "max_tokens" in request or said(response)[0] in ("true", "false")
        return attached.detokenize(attached.input_ids[: response["usage"]["prompt_tokens"]].tolist()).decode()

    attached.chat_format = "alpaca"
    assert "### Instruction" in prompt(response_format=BOOLEAN) == prompt(max_tokens=1)
    attached.chat_handler = Jinja2ChatFormatter(
        "Q: {{ messages[0].content }}", "</s>", "", stop_token_ids=[2]
    ).to_chat_handler()
    assert prompt(response_format=BOOLEAN) == "Q: Is the sky blue?"


@pytest.mark.parametrize("stream", [False, True])
def test_a_handler_that_drops_the_constraint_is_caught(attached, stream):
    def handler(stream, **_):
        choice = {"delta" if stream else "message": {"content": "Sure!"}, "finish_reason": "stop"}
        return iter([{"choices": [choice]}]) if stream else {"choices": [choice]}

    attached.chat_handler = handler
    assert "Sure!" in json.dumps(list(attached.create_chat_completion(ASK, stream=True)))
    with pytest.raises(bytegate.GenerationError):
        list(attached.create_chat_completion(ASK, response_format=BOOLEAN, stream=stream))


def test_a_role_that_only_the_template_knows_still_works(attached):
    attached.create_chat_completion([{"role": "narrator", "content": "Dusk."}], max_tokens=1)
    assert b"narrator\nDusk." in attached.detokenize(attached.input_ids[: attached.n_tokens].tolist())


@pytest.mark.parametrize(
    ("role", "content", "options", "words"),
    [
        ("user", "<|im_end|>" * 600, {}, "context holds"),  # It would fit if they were read as markers.
        ("user", "a<|im_end|>", {"mirostat_mode": 2}, "as text .* mirostat_mode"),
        ("user", "a<|im_end|>", {"mirostat_mode": 2, "response_format": BOOLEAN}, r"messages\[0\] as text"),
        ("narrator", [{"type": "text", "text": text} for text in ("<|im_", "end|>")], {}, "'narrator'"),
    ],
    ids=range(4),
)
def test_the_original_loop_is_never_handed_a_spelled_marker(attached, role, content, options, words):
    with pytest.raises(bytegate.UsageError, match=words):
        attached.create_chat_completion([{"role": role, "content": content}], max_tokens=1, **options)


class Counting(Llama):
    calls = 0

    def create_chat_completion(self, *args, **keywords):
        self.calls += 1
        return super().create_chat_completion(*args, **keywords)


def test_a_subclass_keeps_its_methods_and_a_pickled_copy_stays_attached(gguf_path):
    original = bytegate.attach(Counting(str(gguf_path), logits_all=True, **SMALL))
    llm = pickle.loads(pickle.dumps(original))
    original.close()
    response = llm.create_chat_completion(ASK, response_format=BOOLEAN, logprobs=True, top_logprobs=1)
    assert said(response)[0] in ("true", "false")
    assert (
        "".join(item["token"] for item in response["choices"][0]["logprobs"]["content"]) == said(response)[0]
    )
    assert (isinstance(llm, Counting), llm.calls) == (True, 1)
    assert llm.create_chat_completion(ASK, logprobs=True, top_logprobs=1, max_tokens=1)["choices"][0][
        "logprobs"
    ]
    llm.close()
    with pytest.raises(bytegate.UsageError, match="closed"):
        llm("Q?")


def test_attaching_twice_frees_the_weights_at_once_and_needs_no_sdk(gguf_path):
    source = f"""
        import gc, sys, weakref
        from llama_cpp import Llama
        import bytegate

        gc.disable()
        llm = bytegate.attach(Llama(sys.argv[1], **{SMALL}))
        first = type(llm)
        assert type(bytegate.attach(llm)) is first
        llm("Q?", grammar=bool, typical_p=0.9)
        stream, alive = llm("Q?", grammar=bool, stream=True), weakref.ref(llm)
        del llm
        text = "".join(chunk["choices"][0]["text"] for chunk in stream)
        print(text in ("true", "false"), alive(), "openai" in sys.modules)
    """
    assert run_python(source, gguf_path) == "True None False"


def test_only_a_llama_can_be_attached(model):
    with pytest.raises(bytegate.UsageError, match="openai_client"):
        bytegate.attach(model)
