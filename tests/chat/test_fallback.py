"""Calls in our own syntax, and when the model is made to answer instead."""

import numpy as np
import pytest

from bytegate import ChatFormat, Reply, ToolCall
from chat_formats import SOURCES, called, tokens, tool
from scripted import saying, scripted_model
from templates import accepts, format_for

TOOLS = [tool("f", ["a"], a="integer") | {"description": "Fits."}, tool("g")]
ASK = {"role": "user", "content": "Hi"}
ONE, TWO = (f'<tool_call>[{{"name": "f", "arguments": {{"a": {a}}}}}]</tool_call>' for a in (1, 2))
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


def torn(text, odds, fitting_odds=0, lead=""):
    """Begins `text` with these log-odds, and otherwise says "No". A tool's own description has the others."""
    vocab = CHAT.vocab
    calls, declines = (saying(lead + each, vocab).runtime.score for each in (text, "No"))

    def score(ids):
        prompt, _, said = vocab.decode(ids).rpartition("assistant\n")
        if said != lead:
            return 3 * (declines if said.startswith(f"{lead}N") else calls)(ids)
        logits = np.full(len(vocab), -20.0)
        logits[[ord("N"), ord("<")]] = 0, fitting_odds if prompt.endswith("user\nFits.\n") else odds
        return logits

    return scripted_model(score, vocab, CHAT.template)


@pytest.mark.parametrize(
    ("messages", "model", "options", "expected"),
    [
        ([ASK], torn(ONE, 1, 2), {}, [1]),
        ([ASK], torn(ONE, 1, 4), {}, "No"),
        ([ASK], torn(ONE, 1, 4), {"tool_choice": "required"}, [1]),
        ([ASK], torn(ONE, 6, 12), {}, [1]),
        ([ASK], torn("<b>7</b>", 1, 4), {}, "<b>7</b>"),
        ([ASK], torn(ONE, 6), {"tool_choice": "none"}, "No"),
        (AFTER, torn(ONE, 3), {}, "No"),
        (AFTER, torn(ONE, 3, lead="So: "), {}, "So: No"),
        (AFTER, torn(ONE, 6), {}, [1]),
        (AFTER, torn(TWO, 1, 4), {}, [2]),
        ([*AFTER, Reply("7"), ASK], torn(ONE, 3), {}, [1]),
    ],
    ids=[
        *("fits", "fits far worse", "is required", "is sure", "is no call", "is forbidden"),
        *("repeats", "repeats after text", "polls", "goes on", "is asked again"),
    ],
)
def test_a_call_is_weighed(messages, model, options, expected):
    result = model.chat(messages, tools=TOOLS, max_tokens=80, logprobs=True, **options)
    assert ([call.arguments["a"] for call in result.tool_calls] or result.text) == expected
    if expected == "No":  # The odds that are reported stay the model's own.
        assert result.steps[0].logprob < np.log(0.5)
