"""MCP servers as the tools of a run, through the real SDK."""

import asyncio
import sys

import pytest

import bytegate
from bytegate.chat import McpTools
from chat_formats import agent, call, results

mcp = pytest.importorskip("mcp")
types = mcp.types

SHOP = '''
import os
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop", log_level="CRITICAL")

@server.tool(name="shop:get price")
def price(item: str) -> str:
    """The price of an item."""
    if item == "poison":
        os._exit(1)
    if item != "tea":
        raise ToolError(f"No {item} here")
    return "37 euros"

server.run()
'''


def program(source):
    return mcp.StdioServerParameters(command=sys.executable, args=["-c", source])


def server(name, pages, on_call=None):
    """A client of a server in this process. `pages` maps each cursor to its tools and the next cursor."""

    async def list_tools(context, params):
        tools, cursor = pages[params and params.cursor]
        tools = [{"name": each} if isinstance(each, str) else each for each in tools]
        tools = [types.Tool(**{"input_schema": {"type": "object"}} | each) for each in tools]
        return types.ListToolsResult(tools=tools, next_cursor=cursor)

    async def call_tool(context, params):
        if on_call:
            await on_call()
        return types.CallToolResult(content=[types.TextContent(text=f"{params.name} at {name}")])

    return mcp.Client(mcp.server.Server(name, on_list_tools=list_tools, on_call_tool=call_tool))


def one_page(*tools):
    return {None: (tools, None)}


def test_an_open_client_session_or_group_gives_its_tools():
    def agent_for(name):
        return agent(call(name, item="gin") + call(name, item="tea"), "Ok")

    async def main():
        group = mcp.ClientSessionGroup(component_name_hook=lambda name, server: "cost")
        async with mcp.Client(program(SHOP)) as shop, group:
            await group.connect_with_session(shop.server_info, shop.session)
            ways = [("shop_get_price", shop), ("shop_get_price", shop.session), ("cost", group)]
            return [await agent_for(name).arun("Go.", tools=[each]) for name, each in ways]

    for result, name in zip(asyncio.run(main()), ["shop:get price"] * 2 + ["cost"], strict=True):
        failed, price = results(result.messages)
        assert (failed[:6], failed[-11:], price) == ("Error:", "No gin here", "37 euros")
        assert result.messages[1]["tool_calls"][0]["function"]["name"] == name


def test_a_client_is_opened_for_the_run_and_errors_come_out_plain():
    with pytest.raises(bytegate.TooManyTurns) as caught:
        agent(call("f")).run("Go.", tools=[server("a", one_page("f"))], max_turns=1)
    assert results(caught.value.messages) == ["f at a"]


def test_only_a_missing_cursor_ends_the_list():
    pages = {None: (["f"], ""), "": ([], "next"), "next": (["g"], None)}
    result = agent(call("f") + call("g"), "Ok").run("Go.", tools=[server("a", pages)])
    assert results(result.messages) == ["f at a", "g at a"]
    with pytest.raises(bytegate.UsageError, match="more than 1,000 pages"):
        agent("Ok").run("Go.", tools=[server("a", {None: ([], ""), "": ([], "")})])


def test_a_list_that_a_call_changes_is_read_again():
    pages = one_page("log_in")

    async def log_in():
        pages.update(one_page("pay"))

    result = agent(call("log_in"), call("pay"), "Ok").run("Go.", tools=[server("a", pages, log_in)])
    assert results(result.messages) == ["log_in at a", "pay at a"]


def test_tools_of_one_name_can_each_be_called():
    def f():
        return "ours"

    servers = [server(name, one_page("f")) for name in "abb"] + [server("c", one_page("g"))]
    model = agent("".join(map(call, ["f", "a_f", "b_f", "b_2_f", "g"])), "Ok")
    result = model.run("Go.", tools=[*servers, f])
    assert results(result.messages) == ["ours", "f at a", "f at b", "f at b", "g at c"]


def test_a_tool_that_is_excluded_or_unusable_is_left_out():
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": "("}}}
    client = server("a", one_page("keep", "wipe", {"name": "odd", "input_schema": schema}))
    model = agent(call("keep"), "Ok")
    with pytest.warns(UserWarning, match=r"(?s)tools\[0\] is left out.*odd#/properties/a"):
        result = model.run("Go.", tools=[McpTools(client, exclude=["wipe"])])
    prompt = model.vocab.decode(max(model.runtime.slots, key=len))
    assert results(result.messages) == ["keep at a"]
    assert "wipe" not in prompt and "odd" not in prompt


def test_a_call_that_times_out_is_cancelled_and_the_model_is_told():
    cancelled = []

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    tools = [McpTools(server("a", one_page("f"), hang), timeout=1)]
    (result,) = results(agent(call("f"), "Ok").run("Go.", tools=tools).messages)
    assert "Timeout" in result and cancelled


@pytest.mark.parametrize(
    ("command", "timeout", "reason"),
    [
        (program("pass"), None, "Connection closed"),
        (program("import sys; sys.stdin.read()"), 0.2, r"it took over 0\.2 s"),
        (mcp.StdioServerParameters(command="no-such-program-anywhere"), None, "FileNotFoundError"),
    ],
    ids=["exits", "is silent", "is missing"],
)
def test_a_server_that_does_not_start_is_one_error(command, timeout, reason):
    tools = [server("a", one_page("f")), McpTools(mcp.Client(command), timeout=timeout)]
    with pytest.raises(bytegate.UsageError, match=rf"MCP server at tools\[1\] .*{reason}"):
        agent("Ok").run("Go.", tools=tools)


def test_a_server_that_exits_during_a_run_is_one_error_with_the_messages():
    model = agent(call("shop_get_price", item="tea") + call("shop_get_price", item="poison"), "Ok")
    with pytest.raises(bytegate.UsageError, match=r"tools\[0\] .*Connection closed") as caught:
        model.run("Go.", tools=[mcp.Client(program(SHOP))])
    assert results(caught.value.messages)[0] == "37 euros" and len(caught.value.messages) == 4


@pytest.mark.parametrize("options", [{"client": "shop"}, {"exclude": "f"}, {"timeout": 0}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(bytegate.UsageError, match=next(iter(options))):
        McpTools(**{"client": server("a", {})} | options)


IMAGE = types.ImageContent(data="", mime_type="image/png")
LINK = types.ResourceLink(name="Menu", uri="file:///m.pdf", description="For today")


@pytest.mark.parametrize(
    ("blocks", "data", "text"),
    [
        (["Sun"], {"a": 1}, 'Sun\n{"a": 1}'),
        ([IMAGE], {"a": 1}, '[image: image/png]\n{"a": 1}'),
        ([], {"a": 1}, '{"a": 1}'),
        (["Found:", '{ "a":1 }'], {"a": 1}, 'Found:\n{ "a":1 }'),
        (["7"], {"result": "7"}, "7"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        (["1"], {"result": [1, 2]}, '1\n{"result": [1, 2]}'),
        ([LINK], None, "[resource_link: Menu, file:///m.pdf, For today]"),
    ],
)
def test_the_model_gets_all_of_a_result_once(blocks, data, text):
    content = [types.TextContent(text=each) if isinstance(each, str) else each for each in blocks]
    result = types.CallToolResult(content=content, structured_content=data)
    assert bytegate.ToolCall("1", "f", {}).answer(result)["content"] == text
