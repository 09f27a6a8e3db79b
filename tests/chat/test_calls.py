"""Tool calls in every syntax: what the grammar takes, and what the reader makes of it."""

import json
import pickle
from datetime import date
from enum import Enum
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel

import bytegate
from chat_formats import SYNTAXES, called, chat_format, tokens, tool
from templates import ARGUMENTS, MARKER_KINDS, TOOLS, accepts, faults, random_reply, rendered

every_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
every_kind = pytest.mark.parametrize("markers", MARKER_KINDS)
ADD, NOW = tool("add", ["a"], a="integer"), {"name": "now"}
ADD_12 = '<tool_call>\n{"name": "add", "arguments": {"a": 12}}\n</tool_call>'
NOW_CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def takes(chat, tools, name, arguments):
    """Whether the grammar takes the call as the template renders it. If so, it must parse back equal."""
    ids = rendered(chat, (name, arguments))
    if taken := accepts(chat, ids, tools=tools):
        assert called(chat.parse(ids, tools=tools)) == [(name, arguments)]
    return taken


def stream(chat, ids, size=1, **options):
    reader = chat.turn("Hi", **options).reader()
    return [reader.read(ids[start : start + size]) for start in range(0, len(ids), size)], reader.reply()


@every_syntax
@pytest.mark.parametrize("markers", ["user_defined", "text"])
def test_calls_round_trip_and_random_ones_are_valid(syntax, markers):
    chat = chat_format(syntax, markers)
    assert chat.tool_format == "native"
    assert faults(chat, walks=2) == []


@every_kind
def test_a_sentence_and_then_two_calls(markers):
    chat = chat_format("json", markers)
    ids = tokens(chat, f"Let me see.\n{ADD_12}{NOW_CALL}")
    assert accepts(chat, ids, tools=[ADD, NOW])
    reply = chat.parse(ids, tools=[ADD, NOW])
    assert (reply.text, reply.format) == ("Let me see.", "native")
    assert called(reply) == [("add", {"a": 12}), ("now", {})]
    assert reply.tool_calls[0].id != reply.tool_calls[1].id


@pytest.mark.parametrize("arguments", ["7", '{"a": 1}', "[]", "null"])
def test_a_tool_without_parameters_takes_only_an_empty_object(arguments):
    chat = chat_format("json")
    assert not accepts(chat, tokens(chat, NOW_CALL.replace("{}", arguments)), tools=[NOW])


@every_kind
@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, {"text", "add", "now", "both"}),
        ({"parallel_tool_calls": False}, {"text", "add", "now"}),
        ({"tool_choice": "required"}, {"add", "now", "both"}),
        ({"tool_choice": "none"}, {"text"}),
        ({"tool_choice": "now"}, {"now"}),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, {"add"}),
    ],
)
def test_tool_choice(markers, options, allowed):
    chat = chat_format("json", markers)
    replies = {"text": "Hello <b>.", "add": ADD_12, "now": NOW_CALL, "both": ADD_12 + NOW_CALL}
    taken = {
        key for key, text in replies.items() if accepts(chat, tokens(chat, text), tools=[ADD, NOW], **options)
    }
    assert taken == allowed


@pytest.mark.parametrize(
    ("tools", "choice"), [([ADD], "sub"), ([], "required"), ([ADD], 3), ([ADD], {"type": "x"})]
)
def test_a_choice_that_cannot_be_met_is_an_error(tools, choice):
    with pytest.raises(bytegate.UsageError, match="tool_choice is"):
        chat_format("json").constraint(tools=tools, tool_choice=choice)


@every_syntax
@pytest.mark.parametrize("markers", ["control", "text"])
def test_tools_and_an_output_allow_a_call_or_an_answer(syntax, markers):
    chat = chat_format(syntax, markers)
    output = tool("", ["name", "up"], name="string", up="boolean")["parameters"]
    options = {"tools": [tool("ping", host="string")], "output": output}
    call, answer = rendered(chat, ("ping", {"host": "a"})), tokens(chat, '{"name": "ping", "up": true}')
    assert accepts(chat, call, **options) and accepts(chat, answer, **options)
    assert not accepts(chat, tokens(chat, "It is up."), **options)
    first, second = chat.parse(call, **options), chat.parse(answer, **options)
    assert (called(first), first.value) == ([("ping", {"host": "a"})], None)
    assert (called(second), second.value) == ([], {"name": "ping", "up": True})


def test_a_bare_call_counts_only_at_the_start():
    chat, call = chat_format("bare"), '{"name": "add", "parameters": {"a": 1}}'
    for text in (f"Write {call}", '{"a": 1}', '{"na'):
        assert accepts(chat, tokens(chat, text), tools=[ADD])
        assert chat.parse(tokens(chat, text), tools=[ADD]).text == text
    assert not accepts(chat, tokens(chat, " " * 9 + call.replace("add", "sub")), tools=[ADD])
    assert not accepts(chat, tokens(chat, call), tools=[ADD], tool_choice="none")


@every_syntax
def test_each_tool_keeps_its_own_definitions(syntax):
    tools = [tool(name, ["p"], p={"$ref": "#/$defs/P"}) for name in "fg"]
    for each, kind in zip(tools, ({"type": "integer"}, {"enum": ["x"]}), strict=True):
        each["parameters"]["$defs"] = {"P": kind}
    taken = [takes(chat_format(syntax), tools, name, {"p": value}) for name in "fg" for value in (1, "x")]
    assert taken == [True, False, False, True]


@every_syntax
def test_arguments_come_in_any_order_once_each(syntax):
    chat, tools = chat_format(syntax), [tool("page", ["offset"], offset="integer", limit="integer")]
    assert takes(chat, tools, "page", {"limit": 2, "offset": 1})
    assert takes(chat, tools, "page", {"offset": 1, "limit": 2})
    assert not takes(chat, tools, "page", {"limit": 2})
    assert not takes(chat, tools, "page", {"offset": 1, "offset_": 2})
    text = chat.vocab.decode(rendered(chat, ("page", {"offset": 1, "limit": 2}))[:-1], special=True)
    assert not accepts(chat, tokens(chat, text.replace("limit", "offset")), tools=tools)


@pytest.mark.parametrize("syntax", ["tags", "quoted"])
def test_more_arguments_than_a_rule_has_bits(syntax):
    chat, keys = chat_format(syntax), [f"k{index}" for index in range(70)]
    tools = [tool("wide", keys, **dict.fromkeys(keys, "integer"))]
    assert takes(chat, tools, "wide", dict.fromkeys(keys, 1))
    assert not takes(chat, tools, "wide", dict.fromkeys(keys[:-1], 1))
    tools = [tool("wide", keys[:2], **dict.fromkeys(keys, "integer"))]
    assert takes(chat, tools, "wide", dict.fromkeys(reversed(keys), 1))


OPTIONAL = {"type": ["string", "null"]}
VALUES = [
    (OPTIONAL, [None, "nul", "nullable", ""], []),
    (OPTIONAL | {"minLength": 9}, [None, "long enough"], ["short"]),
    ({"type": "string"}, ["7", "null", " a ", "\nb\n", "[1]", "it's", "a\\n"], []),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "soon"]),
    ({"type": "string", "pattern": r"^(\w)\1$"}, ["aa"], ["ab"]),
    ({"anyOf": [{"type": "integer"}, {"const": "auto"}]}, [3, "auto"], ["manual", 1.5]),
    ({"type": ["string", "array"], "maxLength": 2}, ["ab", [1, 2, 3]], ["abc"]),
    ({"type": ["string", "number"]}, [1.5, "NaN", "1e999", "1 "], []),
    ({"enum": [1, "a", None, [2]]}, [1, "a", None, [2]], [2, "b", True]),
    ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, [[], ["]", "}"]], [["a", "a"]]),
    ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, [["b", "a"]], [["a", "a"]]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, [{}, {"New York": 1}], [{"a": "b"}]),
    ({"type": "object", "properties": {"a:b": {"const": True}}}, [{"a:b": True}], [{"a:b": False}]),
]


@every_syntax
def test_values_keep_their_schema_and_their_type(syntax):
    chat = chat_format(syntax)
    for schema, valid, invalid in VALUES[
        : -1 if syntax == "quoted" else None
    ]:  # Its template cannot write that key.
        taken = [value for value in valid + invalid if takes(chat, [tool("f", v=schema)], "f", {"v": value})]
        assert taken == valid


@every_syntax
def test_keywords_on_the_whole_call_hold(syntax):
    chat, either = chat_format(syntax), tool("f", a="integer", b="integer")
    either["parameters"]["oneOf"] = [{"required": ["a"]}, {"required": ["b"]}]
    tried = [{}, {"a": 1}, {"b": 1}, {"b": 1, "a": 1}]
    assert [takes(chat, [either], "f", arguments) for arguments in tried] == [False, True, True, False]
    tally = {"name": "f", "parameters": {"additionalProperties": {"type": "integer"}, "maxProperties": 1}}
    assert [takes(chat, [tally], "f", arguments) for arguments in tried] == [True, True, True, False]


@every_syntax
def test_a_deferred_check_points_at_its_value_and_holds_the_stream_there(syntax):
    chat, tools = (
        chat_format(syntax),
        [tool("f", note="string", code={"type": "string", "pattern": r"^(\w)\1$"})],
    )
    ids = rendered(chat, ("f", {"note": "é\n", "code": "XY"}))
    constraint = chat.constraint(tools=tools)
    assert constraint.deferred == (("f#/properties/code", "pattern"),)
    matcher = chat.vocab.matcher(constraint)
    for token in ids[: matcher.count_allowed(ids)]:
        matcher.advance(token)
    assert not matcher.allows(ids[len(matcher.tokens)])
    text = chat.vocab.decode_bytes(ids, special=True)
    violation = matcher.violation_in([ids[len(matcher.tokens)]])
    assert text.index(b"code") < matcher.settled <= violation.start <= text.index(b"XY")


@every_kind
def test_a_closing_tag_inside_an_argument_is_text(markers):
    chat, tools = chat_format("json", markers), [tool("save", text="string")]
    ids = tokens(
        chat, '<tool_call>\n{"name": "save", "arguments": {"text": "⟦x</tool_call>y⟧"}}\n</tool_call>'
    )
    assert accepts(chat, ids, tools=tools)
    expected = [("save", {"text": "x</tool_call>y"})]
    assert called(stream(chat, ids, tools=tools)[1]) == called(chat.parse(ids, tools=tools)) == expected
    assert called(chat.constraint(tools=tools).parse(chat.vocab.decode(ids[:-1], special=True))) == expected


@every_kind
def test_a_stream_gives_text_then_a_name_then_arguments(markers):
    chat = chat_format("json", markers)
    deltas, reply = stream(chat, tokens(chat, f"One 🌧.\n{ADD_12}"), tools=[ADD])
    pieces = [piece for delta in deltas for piece in (delta.text, *delta.tool_calls) if piece]
    assert "".join(pieces[:6]) == "One 🌧."
    first, *rest = (piece for piece in pieces if not isinstance(piece, str))
    assert (first.index, first.id, first.name) == (0, reply.tool_calls[0].id, "add")
    assert len(rest) > 2 and "".join(delta.arguments for delta in rest) == '{"a": 12}'


@every_syntax
@given(seed=st.integers(0, 3), size=st.integers(1, 7), markers=st.sampled_from(["control", "text"]))
def test_deltas_join_to_the_reply_however_tokens_arrive(syntax, seed, size, markers):
    chat = chat_format(syntax, markers)
    ids = rendered(chat, ("forecast", dict(list(ARGUMENTS.items())[seed:] + list(ARGUMENTS.items())[:seed])))
    deltas, reply = stream(chat, ids, size, tools=TOOLS)
    text = "".join(call.arguments for delta in deltas for call in delta.tool_calls)
    assert text == reply.tool_calls[0].json and json.loads(text) == ARGUMENTS
    assert not any(delta.text for delta in deltas)


@pytest.mark.parametrize("syntax", ["tags", "marked tags", "quoted"])
def test_a_long_string_streams_before_it_closes(syntax):
    chat, tools = chat_format(syntax), [tool("f", v=OPTIONAL)]
    ids = rendered(chat, ("f", {"v": "0123456789X"}))
    delta = chat.turn("Hi", tools=tools).reader().read(ids[: ids.index(ord("X"))])
    assert delta.tool_calls[-1].arguments == '{"v": "0123456789'


@every_syntax
def test_a_call_that_is_cut_off_is_no_call(syntax):
    chat = chat_format(syntax)
    ids = rendered(chat, ("add", {"a": 12}))
    for end in range(ids.index(ord("2")) + 2):
        reader = chat.turn("Hi", tools=[ADD]).reader()
        reader.read(ids[: min(end, len(ids) - 2)])
        assert reader.reply(complete=False).tool_calls == []
    cut = chat.parse(ids[: ids.index(ord("2"))], tools=[ADD])
    assert (cut.tool_calls, cut.text, cut.complete) == ([], "", False)


def test_calls_before_the_one_that_is_cut_off_are_kept():
    chat = chat_format("json")
    reply = chat.parse(tokens(chat, NOW_CALL + ADD_12[:-20], stop=False), tools=[ADD, NOW])
    assert (called(reply), reply.complete) == ([("now", {})], False)


@pytest.mark.parametrize("stop", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("add", "sub", "called 'sub'"),
        ("12", '"x"', "'add' is not valid"),
        ('"arguments"', "args", "Expected a call"),
    ],
)
def test_unconstrained_tokens_that_are_no_valid_call_are_an_error(old, new, message, stop):
    chat = chat_format("json")
    with pytest.raises(bytegate.GenerationError, match=message):
        chat.parse(tokens(chat, ADD_12.replace(old, new), stop), tools=[ADD])


@every_syntax
@given(data=st.data())
def test_damaged_tokens_give_valid_calls_or_an_error(syntax, data):
    chat = chat_format(syntax)
    ids = rendered(chat, ("forecast", ARGUMENTS))
    start = data.draw(st.integers(0, len(ids) - 1))
    ids[start : start + data.draw(st.integers(0, 3))] = data.draw(
        st.lists(st.integers(0, len(chat.vocab) - 1), max_size=3)
    )
    try:
        reply = chat.parse(ids, tools=TOOLS)
    except bytegate.GenerationError:
        assert not accepts(chat, ids, tools=TOOLS)
    else:
        assert all(1 <= call.arguments["days"] <= 9 for call in reply.tool_calls)


@pytest.mark.parametrize("name", [*SYNTAXES, "may think", "must think"])
@pytest.mark.parametrize("markers", ["control", "text"])
def test_whatever_the_grammar_allows_is_read_the_same_streamed_or_whole(name, markers):
    chat = chat_format(name, markers)
    for seed in range(6):
        options = {"tools": [ADD, NOW], "output": [None, list[bool]][seed % 2], "thinking": 9}
        ids = random_reply(chat, seed, **options)
        deltas, reply = stream(chat, ids, **options)
        assert reply == stream(chat, ids, len(ids), **options)[1]
        assert "".join(delta.text for delta in deltas) == reply.text


class Size(Enum):
    SMALL = "small"


class Guest(BaseModel):
    """Someone to invite."""

    name: str
    born: date


def book(day: date, guest: Guest, size: Size = Size.SMALL):
    return {"weekday": day.weekday(), "year": guest.born.year, "size": size}


@every_syntax
def test_a_function_gets_the_types_that_it_asks_for(syntax):
    chat, guest = chat_format(syntax), {"name": "Ana", "born": "1990-01-02"}
    ids = rendered(chat, ("book", {"day": "2030-01-01", "guest": guest, "size": "small"}))
    assert accepts(chat, ids, tools=[book, Guest])
    (call,) = chat.parse(ids, tools=[book, Guest]).tool_calls
    content = '{"weekday": 1, "year": 1990, "size": "small"}'
    assert call.run() == {"role": "tool", "tool_call_id": call.id, "content": content}
    assert takes(chat, [book, Guest], "Guest", guest)


def test_a_call_that_the_users_validator_refuses_is_never_returned():
    def add(a: Annotated[int, AfterValidator(lambda a: int("no"))]): ...

    chat = chat_format("json")
    reader = chat.turn("Hi", tools=[add]).reader()
    reader.read(tokens(chat, ADD_12))
    with pytest.raises(bytegate.GenerationError, match="'add' is not valid"):
        reader.reply(complete=True)
    assert reader.reply(complete=False).tool_calls == []


def test_a_later_turn_reuses_the_constraint_and_it_pickles():
    chat = chat_format("tags")
    constraint = chat.turn("Hi", tools=[book, ADD]).constraint
    assert chat.turn("Hello", tools=[book, dict(ADD)]).constraint is constraint
    assert pickle.loads(pickle.dumps(constraint)).grammar_for(chat.vocab) == constraint.grammar_for(
        chat.vocab
    )


@every_kind
def test_a_template_without_tools_falls_back(markers):
    chat = chat_format("no tools", markers)
    reply = chat.parse(random_reply(chat, 0, tools=[ADD], tool_choice="add"), tools=[ADD])
    assert reply.format == "fallback" and isinstance(reply.tool_calls[0].arguments["a"], int)
    prompt = chat.vocab.decode(
        chat.render([{"role": "user", "content": "Hi"}, reply, reply.tool_calls[0].answer(5)], tools=[ADD]),
        special=True,
    )
    assert prompt.index('"name": "add"') < prompt.index("Hi") < prompt.index(reply.tool_calls[0].json)
    assert "<|im_start|>user\nYou called add, and it returned: 5\n\nUnless a step is left" in prompt


QWEN = "<tool_call><function=f><parameter=s>%s</parameter><parameter=n>%s</parameter></function></tool_call>"
LAYOUTS = [
    ("json", '<tool_call>{"name":"f","arguments":{"s":"a, b","n":[1,2]}}</tool_call>'),
    ("json", '<tool_call> { "name" : "f" , "arguments" : { "s" : "a, b" , "n" : [ 1 , 2 ] } } </tool_call> '),
    ("json", '<tool_call>\r\n{\n\t"name": "f",\n"arguments": {\n"s": "a, b",\n"n": [\n1,2]}\n}</tool_call>'),
    ("no tools", '<tool_call>\n[\n  {"name":"f","arguments":{"s":"a, b","n":[1,2]}}\n]\n</tool_call>'),
    ("bare", '{"name":"f","parameters":{"s":"a, b","n":[1,2]}}'),
    ("bare", '{\n  "name" : "f",\n  "parameters": {"s": "a, b", "n": [1, 2]}\n}'),
    ("tags", QWEN % ("a, b", "[1,2]")),
    ("tags", QWEN.replace("><", ">\n<") % ("\na, b\n", "\n[\n  1,\n  2\n]\n")),
    (
        "marked tags",
        "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>a, b</arg_value>\n"
        "<arg_key>n</arg_key> <arg_value>[1,2]</arg_value>\n</tool_call>",
    ),
    ("quoted", '<|tool_call>call:f{ s: <|"|>a, b<|"|>, n: [1, 2] }\n<tool_call|>'),
    ("python", '<|calls_begin|> [f(s="a, b",n=[1,2])]\n<|calls_end|>'),
    ("python", "<|calls_begin|>[\n  f(\n    s='a, b',\n    n=[1, 2]\n  )\n]<|calls_end|>"),
]


@pytest.mark.parametrize("markers", ["control", "text"])
@pytest.mark.parametrize(("syntax", "text"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_a_call_is_taken_in_the_layout_that_the_model_writes(syntax, text, markers):
    chat, tools = chat_format(syntax, markers), [tool("f", s="string", n={"type": "array"})]
    ids = tokens(chat, text)
    assert accepts(chat, ids, tools=tools) and accepts(chat, ids, tools=tools, tool_choice="f")
    deltas, reply = stream(chat, ids, tools=tools)
    assert (reply.text, called(reply)) == ("", [("f", {"s": "a, b", "n": [1, 2]})])
    streamed = "".join(call.arguments for delta in deltas for call in delta.tool_calls)
    assert streamed == reply.tool_calls[0].json == '{"s": "a, b", "n": [1, 2]}'
    assert not accepts(chat, ids, tools=[tool("f", s="string", n={"type": "array", "maxItems": 1})])


@every_kind
def test_text_may_stand_between_calls_and_after_them(markers):
    chat = chat_format("json", markers)
    ids = tokens(chat, f"First.\n{ADD_12}\nNext.\n{NOW_CALL} Wait.")
    assert accepts(chat, ids, tools=[ADD, NOW])
    reply = stream(chat, ids, tools=[ADD, NOW])[1]
    assert (reply.text, called(reply)) == ("First.\nNext. Wait.", [("add", {"a": 12}), ("now", {})])
    assert not accepts(chat, tokens(chat, f"{NOW_CALL} Next. {ADD_12.replace('12', 'x')}"), tools=[ADD, NOW])
    assert not accepts(chat, tokens(chat, f"{NOW_CALL} Wait."), tools=[NOW], tool_choice="required")
