"""A reply or a chunk in the forms that differ a little from today's OpenAI. Each changes it in place."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from bytegate.serving.formats.chat import Json


def as_llama_chat(reply: Json, is_named: bool) -> Json:
    """There, a call that was asked for by name comes in both forms, and its deltas have every key."""
    reply.get("usage", {}).pop("prompt_tokens_details", None)
    for choice in reply["choices"]:
        said = choice.get("message") or choice["delta"]
        for call in said.get("tool_calls", ()):
            call |= {"id": call.get("id"), "type": "function", "function": {"name": None} | call["function"]}
        if is_named and "tool_calls" in said:
            said["function_call"] = dict(said["tool_calls"][0]["function"])
        if is_named and "delta" in choice:
            choice["delta"] = dict.fromkeys(["role", "content", "function_call", "tool_calls"]) | said
    return reply


def as_llama_text(replies: Iterable[Json], offset: int) -> Iterator[Json]:
    """The continuation of a prompt that went through no template, and has `offset` characters."""
    for reply in replies:
        [choice] = as_llama_chat(reply, is_named=False)["choices"]
        if choice.get("delta", {}).get("role"):
            continue
        choice["text"] = (choice.pop("message", None) or choice.pop("delta")).get("content", "")
        if choice["logprobs"]:
            entries = choice["logprobs"]["content"]
            texts = [_spelled(entry) for entry in entries]
            *starts, offset = accumulate(map(len, texts), initial=offset)
            choice["logprobs"] = {
                "tokens": texts,
                "text_offset": starts,
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [
                    {_spelled(each): each["logprob"] for each in [*entry["top_logprobs"], entry]}
                    for entry in entries
                ],
            }
        yield reply | {"id": reply["id"].removeprefix("chat"), "object": "text_completion"}


def _spelled(entry: Json) -> str:
    return bytes(entry["bytes"]).decode(errors="ignore")
