"""The templates that models ship with."""

import pytest

from bytegate import ChatFormat, Reply, ToolCall
from chat_formats import called, tokens, tool
from support import byte_vocab, chat_templates
from templates import TOOLS, accepts, faults, format_for, rendered

NAMES = chat_templates()
TOOL = [tool("f", ["s"], s="string", b="boolean")]
JSON = '{"b": true, "s": "x"}'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
QWEN_TAGS = (
    "<tool_call>\n<function=f>\n<parameter=b>\n%s\n</parameter>\n"
    "<parameter=s>\nx\n</parameter>\n</function>\n</tool_call>"
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# What the models write, independent of how we read their templates.
WIRE = [
    (
        "Qwen-Qwen3-0.6B",
        f'<think>\nHm.\n</think>\n\n<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>',
    ),
    ("Qwen3-Coder", QWEN_TAGS % "True"),
    ("Qwen3.5-4B", "Hm.\n</think>\n\n" + QWEN_TAGS % "true"),
    ("meta-llama-Llama-3.1-8B-Instruct", f'{{"name": "f", "parameters": {JSON}}}'),
    (
        "mistralai-Mistral-Nemo-Instruct-2407",
        f'[TOOL_CALLS][{{"name": "f", "arguments": {JSON}, "id": "a1B2c3D4e"}}]',
    ),
    ("Mistral-Small-3.2-24B-Instruct-2506", f"[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{JSON}"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", f"[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{JSON}"),
    (
        "llama-cpp-deepseek-r1",
        "Hm.\n</think>\n\n" + DEEPSEEK % f"function<｜tool▁sep｜>f\n```json\n{JSON}\n```",
    ),
    ("deepseek-ai-DeepSeek-V3.1", DEEPSEEK % f"f<｜tool▁sep｜>{JSON}"),
    (
        "deepseek-ai-DeepSeek-V4",
        '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="b" string="false">true'
        '</｜DSML｜parameter>\n<｜DSML｜parameter name="s" string="true">x</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    (
        "GLM-4.6",
        "\n<think>Hm.</think>\n<tool_call>f\n<arg_key>b</arg_key>\n<arg_value>true</arg_value>\n"
        "<arg_key>s</arg_key>\n<arg_value>x</arg_value>\n</tool_call>",
    ),
    ("openai-gpt-oss-120b", f"{ANALYSIS} to=functions.f<|channel|>commentary json<|message|>{JSON}"),
    (
        "openai-gpt-oss-120b",
        f"{ANALYSIS}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
    ),
    ("google-gemma-4-31B-it", '<|tool_call>call:f{b:true,s:<|"|>x<|"|>}<tool_call|>'),
]


@pytest.fixture
def load(corpus):
    return lambda name, markers="control": format_for(
        (corpus / "templates" / f"{name}.jinja").read_text(), markers
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_template_that_renders_calls_works_natively(load, name):
    chat = load(name)
    # MiroThinker's macros read their caller's variables, which Jinja does not allow. M3 nests XML.
    has_syntax = "tool_calls" in chat.template or name.startswith(("LFM2", "ibm-granite"))
    assert (chat.tool_format == "native") == (has_syntax and name not in ("MiroThinker", "MiniMax-M3"))
    assert chat.tool_format == "fallback" or faults(chat, walks=3) == []


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_holds_the_whole_conversation_and_no_marker_from_it(load, name):
    chat = load(name)

    def render(suffix, tools):
        calls = [ToolCall(f"call_{n}", "forecast", {"city": f"Argument{n}{suffix}"}) for n in (1, 2)]
        messages = [
            {"role": "developer", "content": f"Rules{suffix}"},
            {"role": "user", "content": f"Question{suffix}"},
            Reply("Well.", "Hm.", calls),
            *(call.answer(f"Result{call.id[-1]}{suffix}") for call in calls),
            Reply(f"Answer{suffix}"),
            {"role": "user", "content": "Thanks"},
        ]
        return chat.render(messages, tools=tools)

    words = ["Rules", "Question", "Argument1", "Argument2", "Result1", "Result2", "Answer", "Thanks"]
    for tools, more in (([], []), (TOOLS, ["The weather."])):
        text = chat.vocab.decode(render("", tools))
        assert [word for word in words + more if word not in text] == []
    hostile, plain = render("".join(chat.vocab.markers), TOOLS), render("", TOOLS)
    assert list(filter(chat.vocab.kind, hostile)) == list(filter(chat.vocab.kind, plain))


@pytest.mark.parametrize("markers", ["control", "text"])
@pytest.mark.parametrize(("name", "text"), WIRE, ids=[name for name, _ in WIRE])
def test_what_a_model_writes_is_accepted_and_parsed(load, name, text, markers):
    chat = load(name, markers)
    assert accepts(chat, tokens(chat, text), tools=TOOL)
    reply = chat.parse(tokens(chat, text), tools=TOOL)
    assert (reply.text, reply.reasoning) == ("", "Hm." * ("Hm." in text))
    assert called(reply) == [("f", {"b": True, "s": "x"})]


@pytest.mark.parametrize(
    ("name", "thinking", "text"),
    [
        ("openai-gpt-oss-120b", None, f"{ANALYSIS}<|channel|>final<|message|>true"),
        ("openai-gpt-oss-120b", False, "<|channel|>final<|message|>true"),
        ("google-gemma-4-31B-it", None, "true"),
        ("google-gemma-4-31B-it", 9, "<|channel>thought\nHm.\n<channel|>true"),
        ("deepseek-ai-DeepSeek-V3.1", True, "Hm.</think>true"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", False, "true"),
        ("Cohere2MoE", None, "Hm.<|END_THINKING|><|START_TEXT|>true<|END_TEXT|>"),
        ("meetkai-functionary-medium-v3.2", None, "all\ntrue"),
    ],
)
def test_an_answer_follows_its_reasoning_and_its_header(load, name, thinking, text):
    chat = load(name)
    turn, ids = chat.turn("Hi", output=bool, thinking=thinking), tokens(chat, text)
    assert chat.vocab.matcher(turn.constraint).count_allowed(ids) == len(ids)
    assert not accepts(chat, tokens(chat, text.replace("true", "Sure")), output=bool, thinking=thinking)
    reader = turn.reader()
    reader.read(ids)
    assert (reader.reply().reasoning, reader.reply().value) == ("Hm." * ("Hm." in text), True)


@pytest.mark.parametrize("name", [name for name in NAMES if "R1-Distill" in name])
def test_one_call_ends_where_the_template_ends_it(load, name):
    chat = ChatFormat(load(name).template, byte_vocab())
    ids = rendered(chat, ("now", {}))
    assert accepts(chat, ids, tools=TOOLS, thinking=False)
    assert "sentence" not in chat.vocab.decode(ids)


def test_a_tool_that_is_named_as_answers_begin_gets_an_alias(load):
    chat, tools = load("meetkai-functionary-medium-v3.2"), [tool("all")]
    assert called(chat.parse(tokens(chat, "all_2\n{}"), tools=tools)) == [("all", {})]
    assert called(chat.parse(tokens(chat, "allot\n{}"), tools=[tool("allot")])) == [("allot", {})]
    assert chat.parse(tokens(chat, "all\n{}"), tools=tools).text == "{}"


def test_an_effort_reaches_the_template(load):
    chat = load("openai-gpt-oss-120b")
    for effort, shown in {
        "minimal": "low",
        "low": "low",
        "high": "high",
        "max": "high",
        None: "medium",
    }.items():
        assert f"Reasoning: {shown}\n" in chat.vocab.decode(chat.render("Hi", thinking=effort))


def test_an_id_that_the_model_wrote_is_kept_unless_it_is_taken(load):
    chat = load("Mistral-Small-3.2-24B-Instruct-2506")
    messages = [{"role": "user", "content": "Hi"}]
    for _ in range(2):
        reader = chat.turn(messages, tools=TOOL).reader()
        reader.read(tokens(chat, dict(WIRE)["Mistral-Small-3.2-24B-Instruct-2506"]))
        messages += [reader.reply(), reader.reply().tool_calls[0].answer("Done")]
    assert messages[2]["tool_call_id"] == "a1B2c3D4e" != messages[4]["tool_call_id"]
