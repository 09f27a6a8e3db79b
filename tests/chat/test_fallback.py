"""Calls in our own syntax."""

import pytest

from bytegate import ChatFormat, Reply, ToolCall
from chat_formats import SOURCES, called, tokens, tool
from scripted import saying, scripted_model
from templates import accepts, format_for

TOOLS = [tool("f", ["a"], a="integer") | {"description": "Fits."}, tool("g")]
ASK = {"role": "user", "content": "Hi"}
ONE = '<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>'
MADE = ToolCall("1", "f", {"a": 1})
AFTER = [ASK, Reply(tool_calls=[MADE]), MADE.answer("7")]
CHAT = format_for(SOURCES["no tools"])


def test_several_calls_are_one_list_that_the_next_prompt_repeats():
    text = (
        'So:\n<tool_call>[{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]</tool_call>'
    )
    ids = tokens(CHAT, text)
    assert accepts(CHAT, ids, tools=TOOLS) and not accepts(CHAT, ids, tools=TOOLS, parallel_tool_calls=False)
    reply = CHAT.parse(ids, tools=TOOLS)
    assert (reply.text, called(reply)) == ("So:", [("f", {"a": 1}), ("g", {})])
    assert text in CHAT.vocab.decode(CHAT.render([ASK, reply], tools=TOOLS))


def test_a_vocabulary_with_the_tag_keeps_its_usual_syntax():
    chat = ChatFormat(SOURCES["no tools"], format_for(SOURCES["json"]).vocab)
    ids = tokens(chat, '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>')
    assert chat.tool_format == "fallback" and accepts(chat, ids, tools=TOOLS)
    prompt = chat.turn([ASK], tools=TOOLS).prompt
    assert chat.render(AFTER, tools=TOOLS)[len(prompt) :][: len(ids) - 1] == ids[:-1]


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}, {}])
def test_our_tags_are_never_text(options):
    texts = ["a < b <b>tool</b>", "a</tool_call>", "<tool_response>7", "<tool_call>7", f"</tool_call>{ONE}"]
    turn = CHAT.turn(AFTER, **options)
    counts = [CHAT.vocab.matcher(turn.constraint).count_allowed(tokens(CHAT, text)) for text in texts]
    assert [count == len(tokens(CHAT, text)) for count, text in zip(counts, texts, strict=True)] == [True] + [
        False
    ] * 4


@pytest.mark.parametrize("messages", [[ASK], AFTER], ids=["first", "again after its result"])
def test_a_call_that_the_model_likes_best_is_made(messages):
    says = saying(ONE, CHAT.vocab).runtime.score

    def score(ids):
        logits = 3 * says(ids)
        if CHAT.vocab.decode(ids).endswith("assistant\n"):
            logits[ord("N")] = logits.max() - 0.5
        return logits

    result = scripted_model(score, CHAT.vocab, CHAT.template).chat(messages, tools=TOOLS)
    assert called(result) == [("f", {"a": 1})]
