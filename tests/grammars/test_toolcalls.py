"""What the chat formats' tests do not reach of `toolcalls`."""

import json
from enum import Enum

import jsonschema_rs

from bytegate.chat import as_tools
from chat_formats import called, chat_format, tokens, tool


def test_a_shown_schema_refers_to_no_definition_that_it_lacks():
    Size = Enum("Size", {"SMALL": "small", "LARGE": "large"})

    def order(counts: dict[Size, int]): ...

    shown = as_tools([order])[0].declared["parameters"]
    assert "$ref" not in json.dumps(shown)
    assert jsonschema_rs.is_valid(shown, {"counts": {"small": 1}})
    assert not jsonschema_rs.is_valid(shown, {"counts": {"huge": 1}})


def test_a_marker_in_an_unconstrained_string_is_its_spelling():
    chat, tools = chat_format("json"), [tool("f", s="string")]
    ids = tokens(chat, '<tool_call>\n{"name": "f", "arguments": {"s": "a<tool_call>b"}}\n</tool_call>')
    assert called(chat.parse(ids, tools=tools)) == [("f", {"s": "a<tool_call>b"})]
