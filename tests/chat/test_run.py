"""`model.run` and `arun`."""

import asyncio
import json
import pickle
import sys
import threading

import pytest

import bytegate
from scripted import scripted_model
from wire_support import TEMPLATE, chat_vocab, speaker

SERVER = '''
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop", log_level="CRITICAL")

@server.tool(name="shop:get price")
def price(item: str) -> str:
    """The price of an item."""
    if item != "tea":
        raise ToolError(f"No {item} here")
    return "37 euros"

server.run()
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>\n"


def agent(*turns):
    """Says these in turn, and then the last one for ever."""
    scores, vocab = [speaker(text.strip()).runtime.score for text in turns], chat_vocab()

    def score(ids):
        turn = vocab.decode_bytes(ids, special=True).count(b"<|turn|>assistant")
        return scores[min(turn, len(scores)) - 1](ids)

    return scripted_model(score, vocab, TEMPLATE)


def halve(n: int) -> int:
    if n % 2:
        raise ValueError(f"{n} is odd")
    return n // 2


async def double(n: int) -> int:
    await asyncio.sleep(0)
    return 2 * n


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


@pytest.fixture(params=["run", "arun"])
def run(request):
    if request.param == "run":
        return bytegate.Model.run
    return lambda *arguments, **options: asyncio.run(bytegate.Model.arun(*arguments, **options))


def test_calls_are_run_in_order_and_an_exception_goes_to_the_model(run):
    model = agent(call("halve", n=3) + call("double", n=3), call("halve", n=6), "3")
    given = [{"role": "user", "content": "Go."}]
    result = run(model, given, tools=iter([halve, double]), output=int, tool_choice="required")
    assert (result.value, results(result.messages)) == (3, ["ValueError: 3 is odd", "6", "3"])
    assert (result.messages[-1], len(given)) == ({"role": "assistant", "content": "3"}, 1)


def test_max_turns_raises_with_messages_that_a_run_can_go_on_from(run):
    model = agent(call("halve", n=8), call("halve", n=4), call("halve", n=2), "One.")
    with pytest.raises(bytegate.TooManyTurns, match="after 2 turns: raise max_turns") as caught:
        run(model, "Go.", tools=[halve], max_turns=2)
    messages = pickle.loads(pickle.dumps(caught.value)).messages
    assert results(messages) == ["4", "2"]
    assert run(model, messages, tools=[halve], max_turns=2).text == "One."


def test_any_other_failure_has_the_messages_too(run):
    with pytest.raises(bytegate.Truncated) as caught:
        run(agent(call("halve", n=8), "".join(map(str, range(99)))), "Go.", tools=[halve], max_tokens=60)
    assert results(caught.value.messages) == ["4"]


def test_a_tool_that_nothing_would_run_is_refused_at_once(run):
    model = agent("Hi.")
    with pytest.raises(bytegate.UsageError, match=r"Nothing would run the tools \['f'\]"):
        run(model, "Go.", tools=[halve, {"name": "f"}])
    assert not model.runtime.passes


def test_a_plain_tool_has_the_callers_thread_but_never_the_event_loops():
    def where():
        return threading.current_thread() is threading.main_thread()

    async def main():
        with pytest.raises(bytegate.UsageError, match=r"await model\.arun"):
            model.run("Go.", tools=[double])
        return model.run("Go.", tools=[where]), await model.arun("Go.", tools=[where])

    model = agent(call("where"), "Done.")
    assert [results(each.messages) for each in asyncio.run(main())] == [["true"], ["false"]]


@pytest.fixture
def shop():
    mcp = pytest.importorskip("mcp")
    return mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=["-c", SERVER]))


def test_an_open_mcp_client_or_session_gives_its_servers_tools(shop):
    model = agent(
        call("shop_get_price", item="gin") + call("shop_get_price", item="tea") + call("halve", n=2), "Ok"
    )

    async def main():
        async with shop:
            return [await model.arun("Go.", tools=[each, halve]) for each in (shop, shop.session)]

    for result in asyncio.run(main()):
        failed, *others = results(result.messages)
        assert (failed[:6], failed[-11:], others) == ("Error:", "No gin here", ["37 euros", "1"])
        assert result.messages[1]["tool_calls"][0]["function"]["name"] == "shop:get price"


def test_an_mcp_client_is_opened_for_the_run_and_errors_come_out_plain(shop):
    with pytest.raises(bytegate.TooManyTurns) as caught:
        agent(call("shop_get_price", item="tea")).run("Go.", tools=[shop], max_turns=1)
    assert results(caught.value.messages) == ["37 euros"]
