"""Tools as users give them."""

import itertools
from functools import partial

import pytest
from pydantic import BaseModel

from bytegate import ConstraintError, ToolCall, UsageError
from bytegate.chat import as_tools
from chat_formats import chat_format, tool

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
    tools[19] = tool("t19", b={"$ref": "#/nowhere"})
    tools += [tool("t0"), {"name": "a b"}, lambda: 0, 5, {"name": "n", "parameters": {"type": "array"}}]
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


def test_only_a_plain_function_can_be_run():
    async def later(): ...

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
    with pytest.raises(ConstraintError, match='under "parameters"'):
        as_tools([{"name": "f", **misplaced}])
    assert as_tools([{"name": "f", "outputSchema": SCHEMA}])[0].arguments("{}") == {}


def test_a_tool_in_any_form_can_be_the_choice():
    def greet(name: str, times: int): ...

    tools = [partial(greet, times=2), Place, *as_tools([tool("made")]), tool("given")]
    specs = [chat_format("json").constraint(tools=tools, tool_choice=each).spec for each in tools]
    assert [[*spec.by_name] for spec in specs] == [["greet"], ["Place"], ["made"], ["given"]]
