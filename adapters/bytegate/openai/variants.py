"""A reply or a chunk in the forms that differ a little from today's OpenAI. Each changes it in place."""

from bytegate.openai.completion import Json


def with_function_call(reply: Json) -> Json:
    """OpenAI's older form, for a request with `functions`."""
    for choice in reply["choices"]:
        said = choice.get("message") or choice["delta"]
        if "tool_calls" in said:
            said["function_call"] = said.pop("tool_calls")[0]["function"]
        if choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "function_call"
    return reply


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


def as_llama_text(reply: Json) -> Json:
    """The continuation of a prompt that went through no template."""
    [choice] = as_llama_chat(reply, is_named=False)["choices"]
    choice["text"] = (choice.pop("message", None) or choice.pop("delta")).get("content", "")
    return reply | {"id": reply["id"].removeprefix("chat"), "object": "text_completion"}
