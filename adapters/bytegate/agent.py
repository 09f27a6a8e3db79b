"""`model.run`: asking, running the tools that were called, and asking again until the model answers.

The loop is one coroutine. With plain tools nothing in it ever waits, so `run` needs no event loop.
"""

import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from inspect import iscoroutinefunction
from itertools import islice
from typing import Any, Protocol, TypeVar

from bytegate.chat import ToolCall, as_tools, mcp
from bytegate.chat.messages import as_messages, is_content
from bytegate.chat.wording import RESULT_CUT
from bytegate.checks import check_counts
from bytegate.matching.vocabulary import Vocabulary
from bytegate.requests.results import Result
from bytegate_grammars import limits
from bytegate_grammars.errors import BytegateError, Option, TooManyTurns, UsageError

T_co = TypeVar("T_co", covariant=True)

_REPLY_SHARE = 8  # Results are kept whole if they leave an eighth of the context for the next reply.
_TOKEN_CHARACTERS = 32  # Real text has far fewer to a token, so no more than this is worth tokenizing.


@dataclass(frozen=True)
class Run(Result[T_co]):
    """The last turn, and the whole conversation up to its end."""

    messages: list[Any] = field(default_factory=list, repr=False)


class ChatModel(Protocol):
    vocab: Vocabulary
    n_ctx: int

    def chat(self, messages: Any) -> Result[Any]: ...
    async def achat(self, messages: Any) -> Result[Any]: ...


def run(model: ChatModel, messages: Any, max_turns: int, options: dict[str, Any]) -> Run[Any]:
    """Plain tools run in the caller's thread. With any other, the whole run has an event loop."""
    tools = _listed(options.get("tools"))
    options = options | {"tools": tools}
    if any(map(mcp.is_server, tools)) or any(iscoroutinefunction(tool.function) for tool in as_tools(tools)):
        import asyncio

        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise UsageError("Some tools are async, and an event loop is running: use await model.arun(...).")
        return asyncio.run(arun(model, messages, max_turns, options))

    async def chat(messages: Any, **options: Any) -> Result[Any]:
        return model.chat(messages, **options)

    async def run_call(call: ToolCall) -> dict[str, Any]:
        return call.run()

    try:
        _loop(model, chat, run_call, messages, max_turns, options).send(None)
    except StopIteration as finished:
        result: Run[Any] = finished.value
    return result


async def arun(model: ChatModel, messages: Any, max_turns: int, options: dict[str, Any]) -> Run[Any]:
    return await _loop(model, model.achat, ToolCall.arun, messages, max_turns, options)


async def _loop(
    model: ChatModel,
    chat: Callable[..., Awaitable[Result[Any]]],
    run_call: Callable[[ToolCall], Awaitable[dict[str, Any]]],
    messages: Any,
    max_turns: int,
    options: dict[str, Any],
) -> Run[Any]:
    check_counts(max_turns=max_turns)
    if not (is_content(messages) or isinstance(messages, list | tuple)):
        raise UsageError(f"messages is a {type(messages).__name__}: pass a string or a list of messages.")
    messages = as_messages(messages)
    if options.get("continue_final_message") and messages and isinstance(messages[-1], dict):
        messages[-1] = messages[-1] | {"prefix": True}  # In later turns, it and the reply are one message.
    turns = 0
    try:
        async with mcp.Toolbox(_listed(options.get("tools"))) as toolbox:
            while turns != max_turns:  # None sets no limit.
                tools = await toolbox.tools()
                if idle := [tool.name for tool in tools if tool.function is None]:
                    fix = "pass functions or an MCP client, or answer their calls yourself with model.chat"
                    raise UsageError(f"Nothing would run the tools {idle}: {fix}.", parameter="tools")
                reply = await chat(messages, **options | {"tools": tools})
                messages.append(reply.message)
                if not reply.tool_calls:
                    last_turn = {each.name: getattr(reply, each.name) for each in fields(reply)}
                    return Run(**last_turn, messages=messages)
                for call in reply.tool_calls:
                    try:
                        messages.append(await run_call(call))
                    except Exception as error:
                        messages.append(call.answer(error))
                _cut_to_fit(messages[-len(reply.tool_calls) :], model, reply.usage.total_tokens)
                # Asked of every turn, a call would leave no turn for the answer.
                options = options | {"tool_choice": "auto", "continue_final_message": False}
                turns += 1
            problem = f"The model was still calling tools after {turns} turns: raise "
            raise TooManyTurns([problem, Option("max_turns"), "."])
    except BytegateError as error:  # Tools have had their effects, so it says how far the run got.
        error.messages = messages  # type: ignore[attr-defined]
        raise


def _listed(tools: Any) -> list[Any]:
    if isinstance(tools, str | dict) or not isinstance(tools, Iterable | None):
        raise UsageError([Option("tools"), f" is a {type(tools).__name__}: pass a list of tools."])
    return [*islice(tools or (), limits.BRANCHES + 1)]  # One too many is enough for `as_tools` to refuse.


def _cut_to_fit(results: list[dict[str, Any]], model: ChatModel, used: int) -> None:
    """Cuts the longest of one turn's results, if they would leave the model no room to reply.

    They then share half of what is left of the context, so that later turns have room too.
    """
    vocab, room = model.vocab, model.n_ctx - used
    results = [result for result in results if isinstance(result["content"], str)]  # No image can be cut.
    texts = [result["content"][: room * _TOKEN_CHARACTERS] for result in results]
    # Some templates write a result as a JSON string, which is longer.
    sizes = [len(vocab.encode(json.dumps(text, ensure_ascii=False))) for text in texts]
    is_whole = all(text == result["content"] for text, result in zip(texts, results, strict=True))
    if is_whole and sum(sizes) <= max(room - model.n_ctx // _REPLY_SHARE, room // 2):
        return
    left = room // 2
    for place, index in enumerate(sorted(range(len(results)), key=sizes.__getitem__)):
        share, whole = left // (len(results) - place), results[index]["content"]
        left -= min(share, sizes[index])
        start = vocab.decode_bytes(vocab.encode(texts[index])[:share]).decode(errors="ignore")
        cut = start + RESULT_CUT.format(kept=len(start), whole=len(whole))
        results[index]["content"] = min(whole, cut, key=len)
