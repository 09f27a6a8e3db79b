"""Tools as users give them."""

import asyncio
import itertools
from functools import partial

import pytest
from pydantic import BaseModel

from bytegate import ConstraintError, Reply, ToolCall, UsageError
from bytegate.chat import as_tools
from chat_formats import SYNTAXES, called, chat_format, tool
from support import accepts
from templates import accepts as takes
from templates import rendered

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


class Place(BaseModel):
    """Somewhere."""

    title: str


class Tree(BaseModel):
    children: list["Tree"]


def visit(place: Place, days: int = 1):
    """Plans a visit.

    Args:
        days: How long to stay.
    """


@pytest.mark.parametrize(
    "given",
    [
        {"type": "function", "function": {"name": "f", "description": "D", "parameters": SCHEMA}},
        {"type": "function", "name": "f", "description": "D", "parameters": SCHEMA},
        {"name": "f", "title": "F", "description": "D", "inputSchema": SCHEMA, "outputSchema": {}},
        {"name": "f", "description": "D", "input_schema": SCHEMA},
    ],
)
def test_every_shape_of_dict_gives_the_same_tool(given):
    assert as_tools([given])[0].declared == {"name": "f", "description": "D", "parameters": SCHEMA}


def test_a_function_is_shown_with_its_docstring_and_its_types_in_place():
    declared = as_tools([visit])[0].declared
    place = {"description": "Somewhere.", "properties": {"title": {"type": "string"}}, "required": ["title"]}
    assert (declared["name"], declared["description"]) == ("visit", "Plans a visit.")
    assert declared["parameters"]["properties"]["place"] == place | {"type": "object"}
    assert declared["parameters"]["properties"]["days"]["description"] == "How long to stay."
    assert list(as_tools([partial(visit, days=2)])[0].declared["parameters"]["properties"]) == ["place"]


def test_a_recursive_model_keeps_its_definitions():
    (tree,) = as_tools([Tree])
    assert "Tree" in tree.declared["parameters"]["$defs"]
    assert tree.arguments('{"children": [{"children": []}]}') == {"children": [{"children": []}]}


def test_every_problem_is_listed_with_its_tool_place_keyword_and_fix():
    tools = [tool(f"t{index}", a="string") for index in range(30)]
    tools[7] = tool("t7", a={"type": "string", "pattern": "("})
    tools[19] = tool("t19", ["b"], b={"$ref": "#/nowhere"})
    tools += [tool("t0"), {"name": " "}, lambda: 0, 5, {"name": "n", "parameters": {"type": "array"}}]
    with pytest.raises(ConstraintError) as caught:
        as_tools(tools)
    assert [problem[:2] for problem in caught.value.problems] == [
        ("t7#/properties/a", "pattern"),
        ("t19#/properties/b", "$ref"),
        ("t0#", "name"),
        ("tools[31]#", "name"),
        ("tools[32]#", "name"),
        ("tools[33]#", "tool"),
        ("n#", "type"),
    ]
    assert all(problem.fix in str(caught.value) for problem in caught.value.problems)


def test_a_check_that_masks_cannot_make_is_listed_with_its_tool():
    tools = [tool(f"t{index}", a="string") for index in range(29)]
    tools.append(tool("tag", tags={"type": "array", "uniqueItems": True}))
    assert chat_format("json").constraint(tools=tools).deferred == (("tag#/properties/tags", "uniqueItems"),)


def test_a_tool_that_holds_itself_is_refused():
    schema = {"type": "object"}
    schema["properties"] = {"again": schema}
    with pytest.raises(ConstraintError, match="it is not JSON"):
        as_tools([{"name": "f", "parameters": schema}])


def test_a_function_is_run_whatever_kinds_of_parameter_it_has():
    def spread(a: int, b: int = 2, c: int = 3, /, *, d: int = 4):
        return [a, b, c, d]

    assert (
        ToolCall("1", "spread", {"d": 0, "c": 9, "a": 1}, function=spread).run()["content"] == "[1, 2, 9, 0]"
    )


def test_an_async_function_needs_arun():
    async def later():
        return 1

    assert asyncio.run(ToolCall("1", "later", {}, function=later).arun())["content"] == "1"
    with pytest.raises(UsageError, match="is async"):
        ToolCall("1", "later", {}, function=later).run()
    with pytest.raises(UsageError, match=r"use call.answer\(result\)"):
        ToolCall("1", "f", {}).run()


def test_too_many_tools_are_refused_before_any_is_read():
    with pytest.raises(ConstraintError, match="more than 1,000 tools") as caught:
        as_tools(itertools.repeat("no tool"))
    assert not caught.value.problems


@pytest.mark.parametrize("misplaced", [{"params": SCHEMA}, {"properties": SCHEMA["properties"]}])
def test_parameters_under_another_key_are_not_taken_for_none(misplaced):
    assert as_tools([{"name": "f", **misplaced}])[0].arguments('{"city": "Rome"}') == {"city": "Rome"}
    with pytest.raises(ConstraintError, match='under "parameters"'):
        as_tools([{"name": "f", "other": SCHEMA, **misplaced}])
    assert as_tools([{"name": "f", "outputSchema": SCHEMA}])[0].arguments("{}") == {}


def test_a_tool_in_any_form_can_be_the_choice():
    def greet(name: str, times: int): ...

    tools = [partial(greet, times=2), Place, *as_tools([tool("made")]), tool("given")]
    specs = [chat_format("json").constraint(tools=tools, tool_choice=each).spec for each in tools]
    assert [[*spec.by_alias] for spec in specs] == [["greet"], ["Place"], ["made"], ["given"]]


def having(schema, **more):
    return {"type": "object", "properties": {"a": schema}, **more}


INTEGER, NOWHERE = {"type": "integer"}, {"$ref": "#/$defs/Gone"}


@pytest.mark.parametrize(
    ("sloppy", "allowed", "refused"),
    [
        (having(INTEGER, required=None), ["{}", '{"a": 1}'], ['{"a": "1"}']),
        (having(INTEGER, required="a"), ['{"a": 1}'], ["{}"]),
        (having(INTEGER | {"required": False}), ["{}", '{"a": 1}'], ['{"a": "1"}']),
        (having(INTEGER | {"required": "true"}), ['{"a": 1}'], ["{}"]),
        ({"properties": {"a": INTEGER, "required": ["a"]}}, ['{"a": 1}'], ["{}"]),
        ({"properties": having(INTEGER, required=["a"])}, ['{"a": 1}'], ["{}"]),
        ({"type": "object", "properties": []}, ["{}"], ['{"a": 1}']),
        ({"type": "dict", "properties": None}, ["{}"], ['{"a": 1}']),
        ([], ["{}"], ['{"a": 1}']),
        ([{"name": "a", "type": "int", "required": True}], ['{"a": 1}'], ["{}", '{"a": "1"}']),
        ({"a": INTEGER}, ['{"a": 1}'], ['{"a": "1"}']),
        ('{"properties": {"a": "int"}}', ['{"a": 1}'], ['{"a": "1"}']),
        (having({"type": "integer, string"}), ['{"a": 1}', '{"a": "b"}'], ['{"a": null}']),
        (having({"type": "Optional[Float]"}), ['{"a": 1.5}', '{"a": null}'], ['{"a": "b"}']),
        (having({"type": ["str", None]}), ['{"a": "b"}', '{"a": null}'], ['{"a": 1}']),
        (having({"type": "list[int]"}), ['{"a": [1]}'], ['{"a": ["b"]}']),
        (having({"type": "any"}), ['{"a": [1]}', '{"a": "b"}'], ['{"b": 1}']),
        (having({"type": "array", "items": "string", "enum": ["x"]}), ['{"a": ["x"]}'], ['{"a": ["y"]}']),
        (having({"type": "string", "enum": []}), ['{"a": "b"}'], ['{"a": 1}']),
        (having(INTEGER | {"enum": ["1", "2"]}), ['{"a": 2}'], ['{"a": "2"}', '{"a": 3}']),
        (having({"type": "string", "enum": [1, 2]}), ['{"a": "2"}'], ['{"a": 2}']),
        (having({"enum": "x, y"}), ['{"a": "y"}'], ['{"a": "x, y"}']),
        (having(INTEGER | {"maximum": "5", "minimum": None}), ['{"a": -5}'], ['{"a": 6}']),
        (having({"anyOf": INTEGER}), ['{"a": 1}'], ['{"a": "b"}']),
        (having(NOWHERE), ["{}"], ['{"a": 1}']),
        (having(NOWHERE, definitions={"Gone": INTEGER}), ['{"a": 1}'], ['{"a": "b"}']),
        (
            having({"$ref": "#/$defs/B"}, **{"$defs": {"B": having(NOWHERE, required=["a"])}}),
            ["{}"],
            ['{"a": {}}'],
        ),
    ],
)
def test_a_mistake_is_read_by_its_evident_meaning(sloppy, allowed, refused):
    [read] = as_tools([{"name": "f", "inputSchema": sloppy}])
    assert [text for text in allowed + refused if accepts(read.json, text)] == allowed
    assert read.corrections
    assert not as_tools([read.declared])[0].corrections


@pytest.mark.parametrize("sloppy", [{"type": "Invoice"}, {"minimum": "few"}, 7])
def test_a_mistake_without_an_evident_meaning_is_refused(sloppy):
    with pytest.raises(ConstraintError, match="f#/properties/a"):
        as_tools([{"name": "f", "inputSchema": having(sloppy)}])


def test_a_sound_schema_is_left_as_it_is():
    names = ["required", "type", "properties", "enum", "minimum"]
    schema = having({"const": None, "default": {"required": None}, "max_results": "5"}, required=["type"])
    schema["properties"] |= {name: {"type": ["string", "null"], "enum": ["", None]} for name in names}
    [read] = as_tools([{"name": "f", "parameters": schema}])
    assert (read.declared["parameters"], read.corrections) == (schema, ())


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_any_name_can_be_called_and_the_user_sees_no_alias(syntax):
    names = ["Add Numbers", "Add_Numbers", "calendar:list_events", "मौसम", 'a"<|im_end|>', "x" * 200]
    chat, tools = chat_format(syntax), [tool(name) for name in names]
    for name in names:
        turn = chat.turn("Hi", tools=tools, tool_choice=name)
        [alias] = turn.constraint.spec.by_alias
        ids, reader = rendered(chat, (alias, {})), turn.reader()
        assert takes(chat, ids, tools=tools) and called(chat.parse(ids, tools=tools)) == [(name, {})]
        assert reader.read(ids).tool_calls[0].name == name
        following = chat.render([{"role": "user", "content": "Hi"}, reader.reply()], tools=tools)
        assert following[len(turn.prompt) :][: len(ids) - 1] == ids[:-1]
    assert chat.constraint(tools=tools) is chat.constraint(tools=tools)
    assert "Add Numbers" not in chat.vocab.decode(
        chat.render([Reply(tool_calls=[ToolCall("1", names[0], {})])])
    )


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("key", ["xml:lang", "a=b", "a>b", "a, b", "$filter", "a[0]"])
def test_a_key_may_hold_the_syntaxs_own_marks(syntax, key):
    chat, tools = chat_format(syntax), [tool("f", **{key: "string", key[0]: "integer", "xml": "string"})]
    arguments = {key: "en", key[0]: 1, "xml": "lang"}
    ids = rendered(chat, ("f", arguments))
    assert takes(chat, ids, tools=tools) and called(chat.parse(ids, tools=tools)) == [("f", arguments)]


def test_a_langchain_tool_is_shown_and_run():
    as_langchain = pytest.importorskip("langchain_core.tools").tool

    def stay(place: Place, days: int = 1):
        """Plans a stay."""
        return [place.title, days]

    async def wait(days: int):
        """Waits."""
        return days

    first, second = as_tools([as_langchain(stay), as_langchain(wait)])
    assert first.declared["parameters"]["properties"]["place"]["required"] == ["title"]
    call = ToolCall("1", "stay", first.arguments('{"place": {"title": "Rome"}}'), function=first.function)
    assert call.run()["content"] == '["Rome", 1]'
    assert asyncio.run(ToolCall("1", "wait", {"days": 2}, function=second.function).arun())["content"] == "2"
