"""What a model said in one turn, whole or piece by piece, and the messages that answer its calls."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from bytegate_grammars.errors import UsageError

MessageDict = dict[str, Any]

_MCP_KEYS = {"isError", "structuredContent", "resultType", "_meta"}
_MCP_BLOCKS = ("text", "image", "audio", "resource", "resource_link")
# How tables and arrays give plain data: pandas and polars, numpy and torch, a polars column, and Arrow.
_TO_PLAIN = ("to_dict", "tolist", "to_list", "to_pylist")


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
        """The message that hands back a string, an exception, an MCP result, PIL images, or else JSON."""
        return {"role": "tool", "tool_call_id": self.id, "content": _content(result)}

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
            fix = "run it yourself and use call.answer(result)"
            raise UsageError(f"The tool {self.name!r} is no Python function: {fix}.")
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
        content = None if self.tool_calls and not self.text else self.text
        message: MessageDict = {"role": "assistant", "content": content}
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


def to_json(value: Any) -> str:
    """JSON for plain data, and for models, dataclasses, dates and the like."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_jsonable)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"A {type(value).__name__} cannot be written as JSON: {error}.") from None


def _jsonable(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    from pydantic_core import to_jsonable_python  # Slow to import.

    return to_jsonable_python(value, fallback=fallback)


def _content(result: Any) -> str | list[Any]:
    """Images are copied, as a tool may draw on one again. A `Path` is only named: any file may be meant."""
    pil = sys.modules.get("PIL.Image")  # Nobody has such an image before that is imported.
    parts = result if isinstance(result, list | tuple) else [result]
    if pil and any(isinstance(part, pil.Image) for part in parts):
        return [part.copy() if isinstance(part, pil.Image) else _result_text(part) for part in parts]
    return _result_text(result)


def _result_text(result: Any) -> str:
    """What a tool returned, as the text that the model reads. The tool has run, so this never fails."""
    if type(result).__name__ == "CallToolResult":
        result = result.model_dump(by_alias=True, mode="json")
    if isinstance(result, str):
        text = result
    elif isinstance(result, BaseException):
        text = f"{type(result).__name__}: {result}".removesuffix(": ")
    else:
        text = _mcp_text(result) if _is_mcp_result(result) else _as_json(result)
    return text.encode(errors="backslashreplace").decode()  # A file's name may hold a lone surrogate.


def _as_json(value: Any) -> str:
    try:
        return json.dumps(_jsonable(value, _plain), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):  # It holds itself, or bytes that are no text.
        return repr(value)


def _plain(value: Any) -> Any:
    """For a type that Pydantic does not know."""
    if type(value).__module__ == "numpy" and hasattr(value, "astype"):
        if value.dtype.kind in "mM":  # `tolist` would give a count of nanoseconds.
            value = value.astype(str)
        elif value.dtype.kind == "f":  # It would give 0.10000000149 for a float32 of 0.1.
            value = value.astype(str).astype(float)
    for method in _TO_PLAIN:
        if hasattr(value, method):
            return getattr(value, method)()
    if str(value) != object.__repr__(value) or not hasattr(value, "__dict__"):
        return str(value)
    # Its text would be only its address.
    return {key: each for key, each in vars(value).items() if not key.startswith("_")}


def _is_mcp_result(result: Any) -> bool:
    match result:
        case {"content": [*blocks], **rest} if (blocks or rest) and rest.keys() <= _MCP_KEYS:
            return all(isinstance(block, dict) and block.get("type") in _MCP_BLOCKS for block in blocks)
    return False


def _mcp_text(result: dict[str, Any]) -> str:
    texts = [_block_text(block) for block in result["content"]]
    data = result.get("structuredContent")
    if data is not None and not _repeats(data, texts):
        texts.append(_as_json(data))
    return ("Error: " if result.get("isError") else "") + "\n".join(texts)


def _block_text(block: dict[str, Any]) -> str:
    """The model reads only text, so anything else is described: `[resource_link: Menu, file:///menu.pdf]`."""
    content = block.get("resource", block)
    if "text" in content:
        return str(content["text"])
    facts = (content.get(key) for key in ("name", "title", "uri", "mimeType", "description"))
    return f"[{block['type']}: {', '.join(map(str, filter(None, facts)))}]"


def _repeats(data: Any, texts: list[str]) -> bool:
    """Whether the texts already spell the structured content, as the specification advises servers to."""
    values: list[Any] = [*texts]
    for index, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            values[index] = json.loads(text)
    spelled = [texts, values, *texts, *values]
    # The Python SDK puts what is no object under "result", and gives each item of a list its own block.
    return any(data in (each, {"result": each}) for each in spelled)
