"""What a model said in one turn, whole or piece by piece."""

import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from bytegate_grammars.errors import UsageError
from bytegate_grammars.toolcalls.results import result_text

MessageDict = dict[str, Any]


def to_json(value: Any) -> str:
    """JSON for plain data, and for models, dataclasses, dates and the like."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"A {type(value).__name__} cannot be written as JSON: {error}.") from None


def _plain(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


@dataclass(frozen=True)
class ToolCall:
    """A valid call. For a Python function, `arguments` has the types that its signature asks for."""

    id: str
    name: str
    arguments: dict[str, Any]
    json: str = field(default="", repr=False, compare=False)  # The arguments as JSON text.
    function: Callable[..., Any] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.json:
            object.__setattr__(self, "json", to_json(self.arguments))

    def answer(self, result: Any) -> MessageDict:
        """The message that hands back a string, an exception, an MCP result, or else JSON."""
        return {"role": "tool", "tool_call_id": self.id, "content": result_text(result)}

    def run(self) -> MessageDict:
        """Calls the tool's Python function, and answers with what it returns."""
        result = self._call()
        if inspect.iscoroutine(result):
            result.close()
            raise UsageError(f"The tool {self.name!r} is async: use await call.arun().")
        return self.answer(result)

    async def arun(self) -> MessageDict:
        """`run` for any function. A plain one gets a thread, so that it does not stall the event loop."""
        import asyncio

        is_async = inspect.iscoroutinefunction(self.function)
        result = self._call() if is_async else await asyncio.to_thread(self._call)
        return self.answer(await result if inspect.isawaitable(result) else result)

    def _call(self) -> Any:
        if self.function is None:
            raise UsageError(
                f"The tool {self.name!r} is no Python function: run it yourself and use call.answer(result)."
            )
        keywords, parameters = dict(self.arguments), inspect.signature(self.function).parameters.values()
        placed = [keywords.pop(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY]
        try:
            return self.function(*placed, **keywords)
        except StopIteration as error:  # No future can carry it, so whoever awaited one would wait for ever.
            raise RuntimeError(f"{self.name} raised StopIteration") from error


@dataclass(frozen=True)
class Reply:
    """One turn of the model. It can be appended to the messages as it is."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    value: Any = None  # The parsed `output`, if one was asked for and the model answered in full.
    format: Literal["native", "fallback"] | None = None  # The syntax of calls, if tools were given.
    complete: bool = True  # False if the tokens ran out.

    @property
    def message(self) -> MessageDict:
        """This reply as an assistant message in OpenAI's shape."""
        message: MessageDict = {
            "role": "assistant",
            "content": self.text or (None if self.tool_calls else ""),
        }
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.json}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, slots=True)
class CallDelta:
    """More of call number `index`. Its first delta has `id` and `name`; `arguments` join to JSON text."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class Delta:
    """What some tokens added to the reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[CallDelta] = field(default_factory=list)


class Reader(Protocol):
    def read(self, token_ids: Iterable[int]) -> Delta:
        """What these tokens add, in whole characters. A stop token adds what was held back, if anything."""

    def reply(self, complete: bool = True) -> Reply:
        """All that was read. If the tokens ran out, it has no value and no call that was cut off."""
