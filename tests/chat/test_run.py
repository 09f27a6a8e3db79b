"""`model.run` and `arun`."""

import asyncio
import pickle
import threading
from datetime import date

import numpy as np
import pytest

import bytegate
from chat_formats import agent, call, results


def halve(n: int) -> int:
    if n % 2:
        raise ValueError(f"{n} is odd")
    return n // 2


async def double(n: int) -> int:
    await asyncio.sleep(0)
    return 2 * n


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


def test_a_tool_that_raises_stop_iteration_has_failed_like_any_other(run):
    def first():
        return next(iter([]))

    result = run(agent(call("first"), "None."), "Go.", tools=[first])
    assert results(result.messages) == ["RuntimeError: first raised StopIteration"]


class Seat:
    def __init__(self):
        self.row, self._key = np.int8(4), "secret"


class Table:
    def to_dict(self):
        return {"n": np.arange(2)}


ITSELF = []
ITSELF.append(ITSELF)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (ValueError("No such city"), "ValueError: No such city"),
        ({"mean": np.float32(0.1), "ok": np.True_, "n": np.int64(3)}, '{"mean": 0.1, "ok": true, "n": 3}'),
        (np.array([[1.5, 2], [3, 4]], np.float16), "[[1.5, 2.0], [3.0, 4.0]]"),
        ({np.int64(1): {date(2030, 1, 2)}}, '{"1": ["2030-01-02"]}'),
        (np.array(["2030-01-02T03"], "datetime64[ns]"), '["2030-01-02T03:00:00.000000000"]'),
        ([Seat(), Table(), range(2), np.dtype(int)], '[{"row": 4}, {"n": [0, 1]}, "range(0, 2)", "int64"]'),
        ({"content": ["Sun"]}, '{"content": ["Sun"]}'),
        (b"\xff", "b'\\xff'"),
        ("caf\udce9", "caf\\udce9"),
        (ITSELF, "[[...]]"),
    ],
    ids=range(10),
)
def test_whatever_a_tool_returns_reaches_the_model(result, text):
    assert bytegate.ToolCall("1", "f", {}).answer(result)["content"] == text


def read(size: int) -> str:
    return "".join(f"{line} é\n" for line in range(size))[:size]


def test_a_result_that_the_context_cannot_hold_is_cut_and_says_so(run):
    model = agent(call("read", size=900_000) + call("read", size=50), call("read", size=5000), "Done.")
    result = run(model, "Go.", tools=[read])
    long, short, later = results(result.messages)
    assert (result.text, short) == ("Done.", read(50))
    for text, size in ((long, 900_000), (later, 5000)):
        start, _, note = text.rpartition("\n")
        assert len(start) > 300 and read(size).startswith(start)
        assert note == f"[Cut here: this is the first {len(start):,} of {size:,} characters.]"


def test_a_result_is_whole_if_it_leaves_room_for_the_reply():
    def outcome(size):
        result = agent(call("read", size=size), "Done. " * 9).run("Go.", tools=[read])
        return results(result.messages) == [read(size)]

    kept = [outcome(size) for size in range(2000, 3600, 100)]
    assert kept[0] and not kept[-1] and kept == sorted(kept, reverse=True)
