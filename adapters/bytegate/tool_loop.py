"""`model.run`: asking, running the tools that were called, and asking again until the model answers."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from inspect import iscoroutinefunction
from itertools import islice
from typing import Any, TypeVar

from bytegate.chat import Tool, as_tools
from bytegate.options import check_counts
from bytegate.results import Result
from bytegate_grammars import limits
from bytegate_grammars.errors import BytegateError, Option, TooManyTurns, UsageError

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Run(Result[T_co]):
    """The last turn, and the whole conversation up to its end."""

    messages: list[Any] = field(default_factory=list, repr=False)


Chat = Callable[..., Result[Any]]
AsyncChat = Callable[..., Awaitable[Result[Any]]]


def run(chat: Chat, achat: AsyncChat, messages: Any, max_turns: int, options: dict[str, Any]) -> Run[Any]:
    """Plain tools run in the caller's thread. With any other, the whole run has an event loop."""
    loop = _Loop(messages, max_turns, options)
    if loop.is_async:
        import asyncio

        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise UsageError("Some tools are async, and an event loop is running: use await model.arun(...).")
        return asyncio.run(arun(achat, messages, max_turns, options | {"tools": loop.tools}))
    with loop.keeping_messages():
        while (reply := loop.add(chat(loop.messages, **loop.options()))).tool_calls:
            for call in reply.tool_calls:
                try:
                    loop.messages.append(call.run())
                except Exception as error:
                    loop.messages.append(call.answer(error))
    return loop.ended(reply)


async def arun(chat: AsyncChat, messages: Any, max_turns: int, options: dict[str, Any]) -> Run[Any]:
    loop = _Loop(messages, max_turns, options)
    async with AsyncExitStack() as sessions:
        try:
            loop.tools = [tool for given in loop.tools for tool in await _tools_of(given, sessions)]
            with loop.keeping_messages():
                while (reply := loop.add(await chat(loop.messages, **loop.options()))).tool_calls:
                    for call in reply.tool_calls:
                        try:
                            loop.messages.append(await call.arun())
                        except Exception as error:
                            loop.messages.append(call.answer(error))
            return loop.ended(reply)
        except BytegateError as error:  # Through a session's exit, it would come out inside a group.
            failure = error
    raise failure


class _Loop:
    """What the two ways to run share."""

    def __init__(self, messages: Any, max_turns: int, options: dict[str, Any]) -> None:
        check_counts(max_turns=max_turns)
        if not isinstance(messages, str | list | tuple):
            raise UsageError(f"messages is a {type(messages).__name__}: pass a string or a list of messages.")
        self.messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else [*messages]
        tools = options.get("tools") or ()
        if isinstance(tools, str | dict) or not isinstance(tools, Iterable):
            raise UsageError([Option("tools"), f" is a {type(tools).__name__}: pass a list of tools."])
        self.tools = [*islice(tools, limits.BRANCHES + 1)]
        self._max_turns, self._options, self._turns = max_turns, options, 0

    @property
    def is_async(self) -> bool:
        return any(map(_is_server, self.tools)) or any(
            iscoroutinefunction(tool.function) for tool in as_tools(self.tools)
        )

    def options(self) -> dict[str, Any]:
        """For the next turn."""
        if self._turns == self._max_turns:
            raise TooManyTurns(
                [
                    f"The model was still calling tools after {self._turns} turns: raise ",
                    Option("max_turns"),
                    ".",
                ]
            )
        tools = self.tools = [*as_tools(self.tools)]
        if idle := [tool.name for tool in tools if tool.function is None]:
            fix = "pass functions or an MCP client, or answer their calls yourself with model.chat"
            raise UsageError(f"Nothing would run the tools {idle}: {fix}.", parameter="tools")
        # Asked of every turn, a call would leave no turn for the answer.
        later = {"tool_choice": "auto", "continue_final_message": False} if self._turns else {}
        return self._options | {"tools": tools} | later

    def add(self, reply: Result[Any]) -> Result[Any]:
        self._turns += 1
        self.messages.append(reply.message)
        return reply

    def ended(self, reply: Result[Any]) -> Run[Any]:
        return Run(**{each.name: getattr(reply, each.name) for each in fields(reply)}, messages=self.messages)

    @contextmanager
    def keeping_messages(self) -> Iterator[None]:
        """Tools have had their effects, so whatever ends the loop says how far it got."""
        try:
            yield
        except BytegateError as error:
            error.messages = self.messages  # type: ignore[attr-defined]
            raise


def _is_server(given: Any) -> bool:
    return hasattr(given, "list_tools") and hasattr(given, "call_tool")


async def _tools_of(given: Any, sessions: AsyncExitStack) -> list[Any]:
    """An MCP client stands for all its server's tools. One that is not open is opened for the run."""
    if not _is_server(given):
        return [given]
    try:
        session = getattr(given, "session", given)
    except RuntimeError:
        session = (await sessions.enter_async_context(given)).session
    from mcp.types import PaginatedRequestParams

    listed = [*(page := await session.list_tools()).tools]
    while page.next_cursor and page.tools and len(listed) <= limits.BRANCHES:
        listed += (
            page := await session.list_tools(params=PaginatedRequestParams(cursor=page.next_cursor))
        ).tools

    def runnable(tool: Tool) -> Tool:
        async def call(**arguments: Any) -> Any:
            return await given.call_tool(tool.name, arguments)

        return replace(tool, function=call)

    return [*map(runnable, as_tools(listed))]
