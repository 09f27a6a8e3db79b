"""Tools with a real model."""

import pytest

import bytegate
from agent_tasks import TASKS, parallel
from chat_formats import SOURCES, SYNTAXES
from templates import ARGUMENTS, TOOLS, accepts, rendered


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


def order_status(order_id: int) -> str:
    """Gets the status of an order."""
    return "shipped"


@pytest.mark.parametrize("make", TASKS)
def test_a_model_does_a_task_in_its_own_syntax(granite, make):
    task = make()
    result = granite.run(
        task.request, tools=task.tools, output=task.output, parallel_tool_calls=task.in_parallel
    )
    task.check(result.value if task.output else result.text)
    assert len(result.messages[1]["tool_calls"]) == (2 if make is parallel else 1)
    assert result.format == "native"


def test_a_tool_loop_ends_in_plain_words(agent_model):
    result = agent_model.run("What is the status of order 42?", tools=[order_status], max_tokens=60)
    assert [message["role"] for message in result.messages] == ["user", "assistant", "tool", "assistant"]
    assert "shipped" in result.text and "<" not in result.text and result.format == "fallback"
    first = agent_model.chat_format.render(result.messages[:1], tools=[order_status])
    assert result.usage.cached_tokens > len(first)


def test_a_tool_loop_ends_in_a_value(agent_model):
    result = agent_model.run("Multiply 61 and 83.", tools=[multiply], tool_choice="multiply", output=int)
    assert (result.value, len(result.messages)) == (5063, 4)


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
