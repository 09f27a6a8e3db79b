"""Tools with a real model."""

import pytest

import bytegate
from chat_formats import SOURCES, SYNTAXES
from templates import ARGUMENTS, TOOLS, accepts, rendered


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def test_a_tool_loop_of_several_turns(model):
    messages = [{"role": "user", "content": "Add 2 and 3."}]
    reply = model.chat(messages, tools=[add], tool_choice="add", max_tokens=60)
    (call,) = reply.tool_calls
    assert (call.name, reply.format) == ("add", "fallback")
    messages += [reply, call.run()]
    assert messages[-1]["content"] == str(call.arguments["a"] + call.arguments["b"])
    final = model.chat(
        messages, tools=[add], tool_choice="none", output=bytegate.regex(r"\d{1,3}"), describe=False
    )
    assert final.value.isdigit() and not final.tool_calls
    assert final.usage.cached_tokens > reply.usage.prompt_tokens + reply.usage.completion_tokens // 2


def test_a_call_that_the_limit_cuts_off_is_not_returned(model):
    with pytest.raises(bytegate.Truncated):
        model.chat("Add 2 and 3.", tools=[add], tool_choice="required", max_tokens=16)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_calls_round_trip_through_a_real_tokenizer(vocab, syntax):
    chat = bytegate.ChatFormat(SOURCES[syntax], vocab)
    ids = rendered(chat, ("forecast", ARGUMENTS))
    assert accepts(chat, ids, tools=TOOLS)
    assert chat.parse(ids, tools=TOOLS).tool_calls[0].arguments == ARGUMENTS


def test_a_real_model_thinks_within_its_budget_and_then_answers(model, vocab):
    chat = bytegate.ChatFormat(
        vocab.chat_template + "{{ '<think>' * add_generation_prompt }}{# </think> #}", vocab
    )
    turn = chat.turn("Is snow white?", output=bool, thinking=6, describe=False)
    reader = turn.reader()
    tokens = model.generate(turn.prompt, turn.constraint).tokens
    reader.read(tokens)
    assert reader.reply().reasoning == vocab.decode(tokens[:6]).strip() != ""
    assert isinstance(reader.reply().value, bool)
