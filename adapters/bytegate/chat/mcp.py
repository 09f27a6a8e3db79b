"""MCP servers as tools: opening them, listing their tools, and calling those within a timeout."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Self

from bytegate.checks import out_of_range
from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, UsageError
from bytegate_grammars.toolcalls.tools import Tool, as_tools

DEFAULT_TIMEOUT = 60.0  # Seconds, as in MCP's TypeScript SDK, so servers are written to meet it.


@dataclass(frozen=True)
class McpTools:
    """The tools of an `mcp.Client`, an open `ClientSession` or a `ClientSessionGroup`, for `model.run`.

    `exclude` names tools to leave out. `timeout` is in seconds, for connecting, listing and each call.
    """

    client: Any
    _: KW_ONLY
    exclude: Collection[str] = ()
    timeout: float | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.client, "call_tool"):
            raise out_of_range("client", self.client, "an mcp.Client, ClientSession or ClientSessionGroup")
        if isinstance(self.exclude, str) or not isinstance(self.exclude, Collection):
            raise out_of_range("exclude", self.exclude, "a list of names")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise out_of_range("timeout", self.timeout, "a number of seconds above 0")


def is_server(given: Any) -> bool:
    return isinstance(given, McpTools) or hasattr(given, "call_tool")


class Toolbox:
    """The tools of one run. It opens the clients among them that are not open, and closes those on exit."""

    def __init__(self, given: list[Any]) -> None:
        self._own = as_tools(each for each in given if not is_server(each))
        self._servers = [_Server(each, index) for index, each in enumerate(given) if is_server(each)]
        self._listings: list[list[dict[str, Any]]] = []
        self._tools = self._own
        self._opened = AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with _as_one_error("An MCP connection broke"):
            await self._opened.aclose()  # If it were handed our own error, that would come out in a group.

    async def tools(self) -> tuple[Tool, ...]:
        """The tools as they are now. A call may have changed a server's list, or ended the server."""
        listings = [await server.list_tools(self._opened) for server in self._servers]
        if listings != self._listings:  # Grammars are cached by their tools' identity.
            self._listings = listings
            self._tools = (*self._own, *self._served_tools())
        return self._tools

    def _served_tools(self) -> Iterator[Tool]:
        """A name that several tools have gets its server's name before it."""
        uses = Counter(tool.name for tool in self._own)
        uses.update(listed["name"] for listing in self._listings for listed in listing)
        for server, listing in zip(self._servers, self._listings, strict=True):
            for listed in listing:
                name = own_name = listed["name"]
                if uses[own_name] > 1:
                    numbers = (f"_{number}" if number > 1 else "" for number in count(1))
                    names = (f"{server.name}{number}_{own_name}" for number in numbers)
                    name = next(name for name in names if name not in uses)
                    uses[name] = 1
                description = listed["description"] or listed["title"]
                try:
                    (tool,) = as_tools([listed | {"name": name, "description": description}])
                except ConstraintError as error:
                    warnings.warn(f"A tool of {server} is left out. {error}", stacklevel=1)
                else:
                    yield replace(tool, function=partial(server.call, own_name))


class _Server:
    def __init__(self, given: Any, index: int) -> None:
        options = given if isinstance(given, McpTools) else McpTools(given)
        self.name = "server"  # Until it has told its own.
        self._client, self._exclude, self._index = options.client, options.exclude, index
        clients_timeout = getattr(self._client, "read_timeout_seconds", None)
        self._timeout = options.timeout or clients_timeout or DEFAULT_TIMEOUT

    def __str__(self) -> str:
        return f"the MCP server at tools[{self._index}]"

    async def list_tools(self, opened: AsyncExitStack) -> list[dict[str, Any]]:
        import asyncio

        with _as_one_error(f"There is no answer from {self}", self._timeout):
            async with asyncio.timeout(self._timeout):
                sessions = await self._sessions(opened)
                tools = [(tool.name, tool) for session in sessions for tool in await _all_pages(session)]
        if _is_group(self._client):  # It has names of its own for them.
            tools = [*self._client.tools.items()]
        elif sessions[0].server_info:
            self.name = sessions[0].server_info.name
        return [
            tool.model_dump(by_alias=True) | {"name": name}
            for name, tool in tools
            # One that must run as a task refuses an ordinary call.
            if name not in self._exclude
            and not (tool.execution and tool.execution.task_support == "required")
        ]

    async def call(self, name: str, /, **arguments: Any) -> Any:
        """When the time is up, the SDK also tells the server to stop."""
        return await self._client.call_tool(name, arguments, read_timeout_seconds=self._timeout)

    async def _sessions(self, opened: AsyncExitStack) -> list[Any]:
        if _is_group(self._client):
            return [*self._client.sessions]
        try:
            return [getattr(self._client, "session", self._client)]
        except RuntimeError:  # It is a client that is not open.
            return [(await opened.enter_async_context(self._client)).session]


def _is_group(client: Any) -> bool:
    return hasattr(client, "sessions")


async def _all_pages(session: Any) -> list[Any]:
    """Only a missing cursor ends the list: an empty cursor or page does not."""
    from mcp.types import PaginatedRequestParams

    if session.server_capabilities and session.server_capabilities.tools is None:
        return []
    tools: list[Any] = []
    params = None
    for _ in range(limits.BRANCHES):
        page = await session.list_tools(params=params)
        tools += page.tools
        if page.next_cursor is None:
            return tools
        params = PaginatedRequestParams(cursor=page.next_cursor)
    raise ValueError(f"its list of tools has more than {limits.BRANCHES:,} pages")


@contextmanager
def _as_one_error(problem: str, timeout: float | None = None) -> Iterator[None]:
    """The SDK's errors come in nested groups, which name neither the server nor the fix."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        reason, fix = f"{type(cause).__name__}: {cause}", "check its command or address, and its log"
        if timeout and isinstance(cause, TimeoutError):
            reason, fix = f"it took over {timeout:g} s", "pass McpTools(client, timeout=...) if it needs more"
        raise UsageError(f"{problem} ({reason}): {fix}.", parameter="tools") from cause
