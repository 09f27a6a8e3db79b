"""Thinking freely, and then answering under the constraint."""

import pytest

import bytegate
from chat_formats import called, chat_format, tokens, tool
from templates import MARKER_KINDS, accepts, random_reply

pytestmark = pytest.mark.parametrize("markers", MARKER_KINDS)
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def read(chat, text, messages="Hi", **options):
    """The reply, or None if the turn's constraint refuses the text."""
    turn, ids = chat.turn(messages, **options), tokens(chat, text)
    if chat.vocab.matcher(turn.constraint).count_allowed(ids) < len(ids):
        return None
    reader = turn.reader()
    deltas = [reader.read([token]) for token in ids]
    reply = reader.reply()
    assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
    assert "".join(delta.text for delta in deltas) == reply.text
    return reply


@pytest.mark.parametrize(
    ("name", "opening"), [("may think", "<think>"), ("must think", ""), ("only opens", "")]
)
@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_reasoning_comes_back_apart_from_the_answer(markers, name, opening, gap):
    chat = chat_format(name, markers)
    reply = read(chat, f"{opening}\nhm </b> é\n</think>{gap}true", output=bool)
    assert (reply.reasoning, reply.text, reply.value) == ("hm </b> é", "true", True)
    assert read(chat, f"{opening}hm</think>{gap}Sure", output=bool) is None


def test_only_a_block_that_the_prompt_has_not_opened_may_be_skipped(markers):
    assert read(chat_format("may think", markers), "true", output=bool).value is True
    assert read(chat_format("must think", markers), "true", output=bool) is None


@pytest.mark.parametrize("name", ["may think", "must think"])
@pytest.mark.parametrize("off", [False, 0])
def test_with_thinking_off_the_first_token_is_constrained(markers, name, off):
    chat = chat_format(name, markers)
    earlier = [
        {"role": "user", "content": "<think>"},
        bytegate.Reply("a", "b"),
        {"role": "user", "content": "<think>"},
    ]
    turn = chat.turn(earlier, output=bool, thinking=off, describe=False)
    assert chat.vocab.decode(turn.prompt, special=True).endswith("<think>\n\n</think>\n\n")
    assert chat.vocab.matcher(turn.constraint).mask().nonzero()[0].tolist() == list(b"ft")


def test_an_answer_keeps_whitespace_that_its_constraint_asks_for(markers):
    reply = read(chat_format("must think", markers), "hm</think>\n\n\n x", output=bytegate.regex(r"\n x"))
    assert reply.value == "\n x"


def test_reasoning_before_text_and_calls(markers):
    chat, tools = chat_format("may think", markers), [tool("now")]
    reply = read(chat, f"<think>⟦{CALL}⟧?</think>\n\nYes.\n{CALL}", tools=tools)
    assert (reply.reasoning, reply.text, called(reply)) == (f"{CALL}?", "Yes.", [("now", {})])
    assert read(chat, "<think>hm</think>No.", tools=tools, tool_choice="required") is None
    assert called(read(chat_format("must think", markers), CALL, tools=tools)) == [("now", {})]


@pytest.mark.parametrize(("name", "opening"), [("may think", "<think>"), ("must think", "")])
@pytest.mark.parametrize("text", ["a", "é", "雨", "🌧", "</thinxy"])
@pytest.mark.parametrize("budget", [1, 6, 7])
def test_a_budget_forces_the_close_and_cuts_no_character(markers, name, opening, text, budget):
    chat = chat_format(name, markers)
    turn = chat.turn("Hi", output=bool, thinking=budget)
    matcher, wanted = chat.vocab.matcher(turn.constraint), (text * 9).encode()
    start = list(opening.encode()) if markers == "text" else tokens(chat, opening, stop=False)
    fits = len(wanted[:budget].decode(errors="ignore").encode())
    assert matcher.count_allowed([*start, *wanted]) == len(start) + fits
    for token in [*start, *wanted[:fits], *b"." * (budget - fits)]:
        matcher.advance(token)
    assert all(b"</think>".startswith(chat.vocab[token]) for token in matcher.mask().nonzero()[0])
    for token in tokens(chat, "</think>true"):
        matcher.advance(token)
    reader = turn.reader()
    reader.read(matcher.tokens)
    assert (reader.reply().reasoning, reader.reply().value) == (
        wanted[:fits].decode() + "." * (budget - fits),
        True,
    )


def test_a_budget_binds_neither_a_short_thought_nor_the_answer(markers):
    reply = read(chat_format("may think", markers), "<think>a</think>" + "b" * 50, thinking=12)
    assert (reply.reasoning, reply.text) == ("a", "b" * 50)


def test_random_thoughts_end_within_their_budget(markers):
    chat = chat_format("must think", markers)
    for seed in range(12):
        ids = random_reply(chat, seed, output=bool, thinking=5)
        reply = chat.parse(ids, output=bool)
        assert isinstance(reply.value, bool) and "\ufffd" not in reply.reasoning
        assert "</think>" not in chat.vocab.decode(ids[5 + len("</think>") :], special=True)


def test_thinking_that_is_cut_off_has_no_value(markers):
    chat = chat_format("must think", markers)
    reply = chat.parse(tokens(chat, "true", stop=False), output=bool)
    assert (reply.reasoning, reply.value, reply.complete) == ("true", None, False)


def test_a_model_that_does_not_reason_just_answers(markers):
    chat, output = chat_format("json", markers), bytegate.choice(["a"])
    assert chat.turn("Hi", output=output, thinking=256).constraint is output
    assert not accepts(chat, tokens(chat, "<think>"), output=output)
    with pytest.raises(bytegate.UsageError, match="thinking is -1"):
        chat.turn("Hi", thinking=-1)


@pytest.mark.parametrize("thinking", [None, False, 5])
@pytest.mark.parametrize("name", ["may think", "must think"])
def test_a_grammar_that_names_the_tags_governs_the_reasoning(markers, name, thinking):
    chat, text = chat_format(name, markers), "<think>abcdefgh</think>42"
    tags = '"<think>" /[a-z]+/ "</think>"' if markers == "text" else "<think> /[a-z]+/ </think>"
    options = {"output": bytegate.lark(f"start: {tags} /[0-9]+/"), "thinking": thinking}
    assert chat.vocab.decode(chat.render("Hi", **options), special=True).endswith("assistant\n")
    assert read(chat, text, **options).value == chat.parse(tokens(chat, text), **options).value == text
    assert read(chat, f"<think>a</think>{text}", **options) is read(chat, "42", **options) is None


@pytest.mark.parametrize(
    "output", [bytegate.regex(r"[a-z]+<\/think>\d+"), bytegate.gbnf('root ::= [a-z]+ "</think>" [0-9]+')]
)
def test_an_output_that_only_closes_the_block_goes_on_from_the_prompts_opening(markers, output):
    chat = chat_format("must think", markers)
    assert chat.vocab.decode(chat.render("Hi", output=output), special=True).endswith("<think>\n")
    assert read(chat, "hm⟦</think>⟧42", output=output).value == "hm</think>42"


def test_a_value_that_merely_spells_the_tag_comes_after_the_reasoning(markers):
    chat, output = chat_format("must think", markers), bytegate.json_schema({"const": ["</think>"]})
    assert read(chat, 'hm</think>["⟦</think>⟧"]', output=output).reasoning == "hm"
