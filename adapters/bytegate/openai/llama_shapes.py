"""Completions in llama-cpp-python's shapes, which differ a little from OpenAI's."""

from collections.abc import Generator, Mapping
from typing import Any

from bytegate.chat import CallDelta
from bytegate.model import Model
from bytegate.openai.completion import Completion, Json

CALL_DELTA = dict.fromkeys(["role", "content", "function_call", "tool_calls"])


class ChatCompletion(Completion):
    """A call that was asked for by name comes in both forms, and each of its deltas has every key."""

    def __init__(self, model: Model, body: Mapping[str, Any]) -> None:
        super().__init__(model, body)
        self._both_forms = self._legacy or isinstance(self._parameters.options.get("tool_choice"), Mapping)
        self._legacy = False

    def _more_arguments(self, call: CallDelta) -> Json:
        function = {"name": None, "arguments": call.arguments}
        return {"index": call.index, "id": None, "type": "function", "function": function}

    def _choice(self, index: int, key: str, said: Json, reason: str | None = None) -> Json:
        if self._both_forms:
            if "tool_calls" in said:
                said["function_call"] = dict(said["tool_calls"][0]["function"])
            said = CALL_DELTA | said if key == "delta" else said
        return super()._choice(index, key, said, reason)

    def _usage(self) -> Json:
        return {name: count for name, count in super()._usage().items() if isinstance(count, int)}


class TextCompletion(ChatCompletion):
    """The continuation of a prompt that goes through no template."""

    def __init__(self, model: Model, prompt: Any, body: Mapping[str, Any]) -> None:
        self._text = prompt
        super().__init__(model, body)

    def whole(self, deadline: float = float("inf")) -> Json:
        return _as_text(super().whole(deadline), "message")

    def chunks(self) -> Generator[Json, None, None]:
        for chunk in super().chunks():
            if "role" not in chunk["choices"][0]["delta"]:
                yield _as_text(chunk, "delta")

    def _prompt(self, body: Mapping[str, Any]) -> Any:
        self._parameters.options["raw"] = True
        return self._text or ""


def _as_text(chat: Json, key: str) -> Json:
    [choice] = chat["choices"]
    choice["text"] = choice.pop(key).get("content", "")
    return chat | {"id": chat["id"].removeprefix("chat"), "object": "text_completion"}
