"""Templates that list tools and render no calls, or whose replies are several messages."""

import pytest

from bytegate import Reply, ToolCall
from chat_formats import called, tokens, tool
from templates import accepts, format_for

TOOLS = [tool("f", ["a"], a="integer") | {"description": "Fits."}]
USER = {"role": "user", "content": "Hi"}
TURNS = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' * add_generation_prompt }}"""
IN_TAGS = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
# What the prompt says after the tools, and two calls as the model then writes them.
ASKED = {
    "an example": (
        'Write <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>',
        f"{IN_TAGS}\n{IN_TAGS}",
    ),
    "an example of a list": (
        'Write <calls>[{"name": NAME, "parameters": {...}}]</calls>',
        '<calls>[{"name": "f", "parameters": {"a": 1}}, {"name": "f", "parameters": {"a": 1}}]</calls>',
    ),
    "words": (
        "Respond with <|tool_call|> followed by a JSON list of tools used.",
        '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "arguments": {"a": 1}}]',
    ),
    "its vocabulary": ("List of tools: above.", "<|tool_call_start|>[f(a=1), f(a=1)]<|tool_call_end|>"),
}


def listing(words, turns=TURNS):
    each = "{% for tool in tools %}<tool>{{ tool.function | tojson }}</tool>\n{% endfor %}"
    return format_for("{% if tools %}" + each + words + "{% endif %}" + turns)


def shown(chat, messages, **options):
    return chat.vocab.decode(chat.turn(messages, **options).prompt, special=True)


@pytest.mark.parametrize(("words", "text"), ASKED.values(), ids=ASKED)
def test_the_model_gets_its_own_prompt_and_the_syntax_that_it_asks_for(words, text):
    chat = listing(words)
    prompt, ids = shown(chat, [USER], tools=TOOLS), tokens(chat, text)
    assert prompt.endswith(f"{words}<|im_start|>user\nHi<|im_end|><|im_start|>assistant\n")
    assert accepts(chat, ids, tools=TOOLS) and not accepts(
        chat, tokens(chat, text.replace("1", "x")), tools=TOOLS
    )
    reply = chat.parse(ids, tools=TOOLS)
    assert (reply.format, called(reply)) == ("native", [("f", {"a": 1})] * 2)

    following = [USER, reply, *(call.answer("Done") for call in reply.tool_calls)]
    assert shown(chat, following, tools=TOOLS).startswith(prompt + text)
    assert shown(chat, following, tools=TOOLS).count("<|im_start|>tool\nDone<|im_end|>") == 2


def test_results_that_the_template_would_drop_are_the_users():
    chat, call = (
        listing(ASKED["an example"][0], TURNS.replace("messages", "messages if m.role != 'tool'")),
        ToolCall("1", "f", {"a": 1}),
    )
    assert "user\nYou called f, and it returned: Done" in shown(
        chat, [USER, Reply(tool_calls=[call]), call.answer("Done")], tools=TOOLS
    )


def test_a_template_that_asks_for_no_syntax_keeps_its_list_and_gets_ours():
    chat = listing("")
    text = shown(chat, [USER], tools=TOOLS)
    assert chat.tool_format == "fallback" and text.count("Fits.") == 1
    assert text.startswith("<tool>") and "<tool_call>[" in text


@pytest.mark.parametrize("text", ["<think>Hm.</think><response>Yes.</response>", "<think>Hm.</think>Yes."])
def test_tags_that_the_prompt_asks_for_are_not_part_of_the_answer(text):
    chat = format_for(
        "{{ 'Think in <think></think>, answer in <response></response>.' if thinking }}" + TURNS
    )
    assert accepts(chat, tokens(chat, text), thinking=True)
    reply = chat.parse(tokens(chat, text), thinking=True)
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")
    assert chat.parse(tokens(chat, text.replace("Yes.", "true")), output=bool, thinking=True).value is True


BLOCKS = """{{ tools | tojson if tools }}{% for m in messages %}
{%- if m.content is string %}{{ '<|message_model|>' if m.role == 'assistant' else '<|message_user|>' -}}
<|text|>{{ m.content }}<|done|>{% endif %}
{%- for call in m.tool_calls %}<|message_model|>{{ call.function.name -}}
<|json|>{{ call.function.arguments | tojson }}<|done|>
{%- endfor %}{{ '</s>' * (m.role == 'assistant') }}{% endfor %}"""


@pytest.mark.parametrize("is_asked", [True, False], ids=["after a header", "with no header"])
@pytest.mark.parametrize(("answer", "has_call"), [("Well.", False), ("", True), ("Well.", True)])
def test_an_answer_and_a_call_may_each_be_a_message(is_asked, answer, has_call):
    chat = format_for(BLOCKS + "{{ '<|message_model|>' * add_generation_prompt }}" * is_asked)
    blocks = [f"<|text|>{answer}"] * bool(answer) + ['f<|json|>{"a": 1}'] * has_call
    text = "".join(f"<|message_model|>{block}<|done|>" for block in blocks)
    ids = tokens(chat, text.removeprefix("<|message_model|>" * is_asked))
    assert accepts(chat, ids, tools=TOOLS)
    reply = chat.parse(ids, tools=TOOLS)
    assert (reply.text, called(reply)) == (answer, [("f", {"a": 1})] * has_call)
    assert accepts(chat, ids, tools=TOOLS, tool_choice="none") != has_call
