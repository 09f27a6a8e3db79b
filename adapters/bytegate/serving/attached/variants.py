"""A reply or a chunk as llama-cpp-python has it, which differs a little from today's OpenAI."""

from bytegate.serving.errors import Json


def as_llama_text(reply: Json) -> Json:
    """There, usage has no details. Like `as_llama_chat`, it changes `reply` in place."""
    for key in ("prompt_tokens_details", "completion_tokens_details"):
        reply.get("usage", {}).pop(key, None)
    return reply


def as_llama_chat(reply: Json, is_named: bool) -> Json:
    """There, a call that was asked for by name comes in both forms, and its deltas have every key."""
    for choice in as_llama_text(reply)["choices"]:
        said = choice.get("message") or choice["delta"]
        if "delta" in choice and "role" in said:
            said.pop("content", None)
        for call in said.get("tool_calls", ()):
            call |= {"id": call.get("id"), "type": "function", "function": {"name": None} | call["function"]}
        if is_named and "tool_calls" in said:
            said["function_call"] = dict(said["tool_calls"][0]["function"])
        if is_named and "delta" in choice:
            choice["delta"] = dict.fromkeys(["role", "content", "function_call", "tool_calls"]) | said
    return reply
