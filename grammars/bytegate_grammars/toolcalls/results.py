"""What a tool returned, as the text that the model reads. The tool has run, so this never fails."""

import json
from contextlib import suppress
from typing import Any

_MCP_KEYS = {"isError", "structuredContent", "resultType", "_meta"}
_MCP_BLOCKS = ("text", "image", "audio", "resource", "resource_link")
# How tables and arrays give plain data: pandas and polars, numpy and torch, a polars column, and Arrow.
_TO_PLAIN = ("to_dict", "tolist", "to_list", "to_pylist")


def result_text(result: Any) -> str:
    """A string as it is, an exception's type and message, an MCP result's content, and the rest as JSON."""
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
    from pydantic_core import to_jsonable_python

    try:
        return json.dumps(to_jsonable_python(value, fallback=_plain), ensure_ascii=False)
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
