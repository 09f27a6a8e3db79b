"""What a template is told besides the messages, and the ways in which templates frame a reply."""

from dataclasses import replace

import pytest

import bytegate
from bytegate import ChatFormat, UsageError
from chat_formats import JSON_CALL, SOURCES, called, chat_format, template, tokens, tool
from templates import format_for
from wire_support import create, prompt_of, speaker

USER = {"role": "user", "content": "Hi"}
THOUGHT = "<think>{{ message.reasoning_content }}</think>"
# Each is a way that a published template has, in its barest form.
DIAL = template(
    JSON_CALL,
    THOUGHT,
    "{% set effort = reasoning_effort | default('no_think') %}"
    "{{ raise_exception('effort') if effort not in ['no_think', 'low', 'high'] }}"
    "({{ effort }})<think>{{ '</think>' * (effort == 'no_think') }}",
)
BUDGET = template(JSON_CALL, THOUGHT, "{{ '<think>None.</think>' if thinking_budget == 0 }}")
BUDGET = "({{ thinking_budget | default(-1) }})" + BUDGET
TAG_BY_EFFORT = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
    "{{ raise_exception('no reasoning') if m.reasoning_content is undefined }}"
    "<x|think>{{ m.reasoning_content }}</x|think>{% endif %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:<x|think{{ '_fast' * (reasoning_effort == 'low') }}>{% endif %}"
)
BUILT_TAGS = (
    "{% set thinking = thinking is not false %}{% for m in messages %}<|open|>{{ m.role }}<|sep|>"
    "{% if m.role == 'assistant' %}"
    "{% if thinking %}<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>{% endif %}"
    "<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>"
    "{% else %}{{ m.content }}{% endif %}<|close|>message<|sep|></s>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant<|sep|>"
    "<|open|>{{ 'think' if thinking else 'response' }}<|sep|>{% endif %}"
)
OPENED, CLOSED = "<|open|>response<|sep|>", "<|close|>response<|sep|><|close|>message<|sep|>"


def spelled(chat, turn):
    return chat.vocab.decode(turn.prompt, special=True)


def read(chat, turn, text):
    ids, reader = tokens(chat, text), turn.reader()
    assert chat.vocab.matcher(turn.constraint).count_allowed(ids) == len(ids)
    reader.read(ids)
    return reader.reply()


@pytest.mark.parametrize(
    ("source", "thinking", "in_prompt", "text"),
    [
        (DIAL, None, "(no_think)<think></think>", "true"),
        (DIAL, False, "(no_think)<think></think>", "true"),
        (DIAL, True, "(high)<think>", "Hm.</think>true"),
        (DIAL, "minimal", "(low)<think>", "Hm.</think>true"),
        (DIAL, "medium", "(high)<think>", "Hm.</think>true"),
        (BUDGET, False, "<think>None.</think>", "true"),
        (BUDGET, 50, "(50)", "<think>Hm.</think>true"),
        (BUDGET, True, "(-1)", "<think>Hm.</think>true"),
        (TAG_BY_EFFORT, None, "assistant:<x|think>", "Hm.</x|think>true"),
        (TAG_BY_EFFORT, "low", "assistant:<x|think_fast>", "Hm.</x|think_fast>true"),
        (TAG_BY_EFFORT, False, "assistant:<x|think></x|think>", "true"),
        (BUILT_TAGS, True, "<|open|>think<|sep|>", f"Hm.<|close|>think<|sep|>{OPENED}true{CLOSED}"),
        (BUILT_TAGS, False, f"<|open|>assistant<|sep|>{OPENED}", f"true{CLOSED}"),
    ],
    ids=range(13),
)
def test_thinking_sets_the_templates_own_switch(source, thinking, in_prompt, text):
    chat = format_for(source)
    turn = chat.turn(
        [USER, {"role": "assistant", "content": "Yes"}, USER], output=bool, thinking=thinking, describe=False
    )
    assert spelled(chat, turn).endswith(in_prompt) or spelled(chat, turn).startswith(in_prompt)
    reply = read(chat, turn, text)
    assert (reply.reasoning, reply.value) == ("Hm." * ("Hm." in text), True)


def test_variables_reach_the_template_as_text_and_may_change_its_syntax():
    call = JSON_CALL.replace('arguments":', "{{ key | default('arguments') }}\":")
    chat = format_for("{{ note }}" + template(call))
    turn = chat.turn("Hi", tools=[tool("f")], chat_template_kwargs={"key": "args", "note": "<|im_end|>"})
    assert bytes(turn.prompt[:10]) == b"<|im_end|>"
    assert called(read(chat, turn, '<tool_call>\n{"name": "f", "args": {}}\n</tool_call>')) == [("f", {})]
    for wrong in ({"messages": []}, "a", {"a": object()}):
        with pytest.raises(UsageError) as caught:
            chat.turn("Hi", chat_template_kwargs=wrong)
        assert caught.value.parameter == "chat_template_kwargs"


def test_an_effort_and_variables_come_from_the_wire():
    pytest.importorskip("openai")
    model = speaker("ok")
    model.chat_format = ChatFormat("{{ reasoning_effort }} {{ a }}" + model.chat_format.template, model.vocab)
    create(model, reasoning_effort="high", verbosity="low", extra_body={"chat_template_kwargs": {"a": 7}})
    assert prompt_of(model).startswith("high 7")


@pytest.mark.parametrize("source", [SOURCES["json"], SOURCES["must think"], BUILT_TAGS], ids=range(3))
def test_a_last_message_can_be_continued(source):
    chat, begun = format_for(source), {"role": "assistant", "content": "It is "}
    turn = chat.turn([USER, begun], continue_final_message=True)
    assert spelled(chat, turn).endswith("It is ")
    assert read(chat, turn, "so." + CLOSED * (source == BUILT_TAGS)).text == "so."
    assert not spelled(chat, chat.turn([USER, begun])).endswith("It is ")
    with pytest.raises(UsageError, match="assistant's text last"):
        chat.turn([USER], continue_final_message=True)


def test_a_real_model_goes_on_in_the_middle_of_a_word(model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    messages.append({"role": "assistant", "content": "The capital of France is Par"})
    assert model.chat(messages, continue_final_message=True, stop=".").text == "is"


def test_the_template_for_tools_serves_when_there_are_tools():
    table = chat_format("json").vocab.table
    vocab = bytegate.Vocabulary(
        replace(table, chat_template=SOURCES["no tools"], tool_template=SOURCES["json"] + "T")
    )
    chat = ChatFormat(vocab.chat_template, vocab)
    assert chat.tool_format == "native"
    assert [chat.render("Hi", tools=tools)[-1] == ord("T") for tools in ([], [tool("f")])] == [False, True]
    assert ChatFormat(SOURCES["no tools"] + " ", vocab).tool_format == "fallback"


def test_every_special_token_and_named_template_is_read_as_transformers_reads_it(tmp_path):
    transformers = pytest.importorskip("transformers")
    from convert_model import DEFAULT_REPO

    source = "{{ pad_token }}{{ unk_token }}{{ image_token }}{{ sep_token }}{{ messages[0].content }}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        DEFAULT_REPO, extra_special_tokens={"image_token": "<filename>"}
    )
    tokenizer.chat_template = {"default": source, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(tmp_path)
    expected = tokenizer.apply_chat_template([USER], return_dict=False)
    assert len(expected) == 4
    for vocab in map(bytegate.Vocabulary.load, (tokenizer, tmp_path)):
        assert ChatFormat(vocab.chat_template, vocab).render("Hi") == expected
        assert vocab.table.tool_template == "{{ tools }}"


def test_a_gguf_gives_its_template_for_tools_and_its_special_tokens(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "tiny.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types(
        [gguf.TokenType[kind] for kind in ["UNKNOWN", "CONTROL", "CONTROL"] + ["BYTE"] * 256]
    )
    writer.add_sep_token_id(2)
    writer.add_chat_template([{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    table = bytegate.Vocabulary.load(tmp_path / "tiny.gguf").table
    assert (table.chat_template, table.tool_template, table.role_tokens) == ("a", "b", {"sep_token": "</s>"})
