"""Messages as users write them, checked and brought to one shape."""

import hashlib
import reprlib
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple, cast

from bytegate.chat.images import Image, is_image, is_image_part
from bytegate_grammars import limits
from bytegate_grammars.errors import UsageError, blaming
from bytegate_grammars.json_text import load_json
from bytegate_grammars.toolcalls.reply import Reply, to_json

ROLES = ("system", "developer", "user", "assistant", "tool", "function")  # The last is OpenAI's older "tool".

# Where some clients put media beside a message's content. To ignore them would have the model make it up.
_MEDIA_KEYS = ("image", "audio", "audios", "video", "videos", "files", "attachments")


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class Message(NamedTuple):
    role: str  # Never "developer", which few templates know.
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # For a tool's result.
    name: str = ""  # Of the speaker.
    is_prefix: bool = False  # The assistant's next words go on with this text.
    images: tuple[Image, ...] = ()  # The text has the placeholder of each.

    @property
    def words(self) -> str:
        """The text without its images."""
        text = self.text
        for image in self.images:
            text = text.replace(image.placeholder, "")
        return text


def is_content(given: object) -> bool:
    """Whether this is what one message says: a text, an image, or a list of those with an image in it."""
    if isinstance(given, list | tuple):
        return any(is_image(part) or is_image_part(part) for part in given)
    return isinstance(given, str) or is_image(given)


def as_messages(prompt: Any) -> list[Any]:
    """A prompt as a list of messages, unread."""
    return [{"role": "user", "content": prompt}] if is_content(prompt) else list(prompt)


@blaming("messages")
def read_messages(messages: Any) -> list[Message]:
    """Takes one user message's content, or dicts in OpenAI's shape, the SDK's objects and replies."""
    if is_content(messages):
        text, images = _content(messages, "The prompt" if isinstance(messages, str) else "prompt")
        return _checked([Message("user", text, images=images)])
    if isinstance(messages, Mapping | bytes) or not isinstance(messages, Iterable):
        raise UsageError(f"messages is {reprlib.repr(messages)}: pass a string or a list of messages.")
    found: list[Message] = []
    calls = _CallLog()
    for index, given in enumerate(messages):
        found.append(_message(given, f"messages[{index}]", calls))
    if not found:
        raise UsageError("messages is empty: pass at least one message.")
    if all(message.role == "tool" for message in found):
        lost = f"the result of the call {reprlib.repr(calls.lost_id)}"
        raise UsageError(f"messages has nothing before {lost}: send the whole conversation each time.")
    return _checked(_with_names(found))


def _checked(messages: list[Message]) -> list[Message]:
    if (count := sum(len(message.images) for message in messages)) > limits.IMAGES:
        raise UsageError(f"The prompt has {count:,} images: pass at most {limits.IMAGES}.")
    return messages


def check_text(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.start + 1]
        raise UsageError(
            f"{place} has a lone surrogate, which is no character, at the end of {near!r}: remove it."
        ) from None


def _with_names(messages: list[Message]) -> list[Message]:
    """Hardly any template shows names. A sole assistant is the model, which would copy its label."""
    is_alone = len({each.name for each in messages if each.role == "assistant"} - {""}) < 2
    return [
        each._replace(text=f"{each.name}: {each.text}")
        if each.name and each.text and not (each.role == "assistant" and is_alone)
        else each
        for each in messages
    ]


class _CallLog:
    """Pairs results with calls. Clients leave ids out, repeat them and trim calls away."""

    def __init__(self) -> None:
        self.lost_id = ""  # Of the last result whose call is not there.
        self._ids: set[str] = set()
        # The calls that have no result yet, each with the id that the client gave it.
        self._waiting: list[tuple[str, Call]] = []
        self._interrupted: list[tuple[str, Call]] = []  # The user has spoken since these.

    def add(self, call: Call, place: str) -> Call:
        """The call, with an id that no other has."""
        given_id = call.id
        if not given_id or given_id in self._ids:
            call = call._replace(id=hashlib.sha256(place.encode()).hexdigest()[:9])
        self._ids.add(call.id)
        self._waiting.append((given_id, call))
        return call

    def interrupt(self) -> None:
        self._waiting, self._interrupted = [], self._waiting + self._interrupted

    def answer(self, call_id: str, name: str, place: str) -> Call:
        """The call that a result belongs to: without an id, the first of its name. A lost one has no id."""
        for calls in (self._waiting, self._interrupted):
            fitting = [entry for entry in calls if not call_id or entry[0] == call_id]
            if fitting:
                entry = next((entry for entry in fitting if entry[1].name == name), fitting[0])
                calls.remove(entry)
                return entry[1]
        if self._waiting:
            raise UsageError(
                f"{place} answers the call {reprlib.repr(call_id)}, but the calls that wait for a result are "
                f"{[given_id for given_id, _ in self._waiting]}: answer each call once, with its id."
            )
        self.lost_id = call_id
        return Call("", name, {})


def _message(given: Any, place: str, log: _CallLog) -> Message:
    given = _fields(given.message if isinstance(given, Reply) else given, place)
    role = given.get("role")
    if role not in ROLES:
        raise UsageError(f"{place} has the role {reprlib.repr(role)}: use one of {', '.join(ROLES)}.")
    for key in _MEDIA_KEYS:
        if given.get(key):
            fix = "put an image in its content, and leave other media out"
            raise UsageError(f"{place} has {key!r}, which the model would not read: {fix}.")
    if role != "assistant" and "content" not in given and not given.get("images"):
        raise UsageError(f"{place} has only the keys {reprlib.repr([*given])}: put its text under 'content'.")
    content, name = given.get("content"), _text(given.get("name") or given.get("tool_name"), f"{place}.name")
    is_result = role in ("tool", "function")
    if is_result and isinstance(content, dict):
        content = to_json(content)
    text, images = _content(content, f"{place}.content")
    beside = _ollama_images(given.get("images") or (), f"{place}.images")
    text, images = "".join(image.placeholder for image in beside) + text, beside + images
    if is_result:
        return Message(
            "tool", text, answers=log.answer(_id(given.get("tool_call_id")), name, place), images=images
        )
    text = text or _text(given.get("refusal"), f"{place}.refusal")
    if role == "user":
        log.interrupt()
    if role != "assistant":
        return Message("system" if role == "developer" else role, text, name=name, images=images)
    reasoning = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
    calls = given.get("tool_calls") or [*filter(None, [given.get("function_call")])]
    if not isinstance(calls, list | tuple):
        raise UsageError(f"{place}.tool_calls is {reprlib.repr(calls)}: pass a list of calls.")
    places = (f"{place}.tool_calls[{index}]" for index in range(len(calls)))
    return Message(
        role,
        text,
        _text(reasoning, f"{place}.reasoning_content"),
        tuple(log.add(_call(call, place), place) for call, place in zip(calls, places, strict=True)),
        name=name,
        is_prefix=given.get("prefix") is True,
        images=images,
    )


def _fields(given: Any, place: str, wanted: str = "a dict in OpenAI's shape") -> Mapping[str, Any]:
    given = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping):
        raise UsageError(f"{place} is {reprlib.repr(given)}: pass {wanted}.")
    return given


def _text(given: Any, place: str) -> str:
    text, images = _content(given, place)
    if images:
        raise UsageError(f"{place} has an image: pass a string.")
    return text


def _content(content: Any, place: str) -> tuple[str, tuple[Image, ...]]:
    """The parts as one text, with a line break between two texts and a placeholder for each image."""
    if content is None or isinstance(content, str):
        check_text(content or "", place)
        return content or "", ()
    if is_image(content):
        content = [content]
    if not isinstance(content, list | tuple):
        raise UsageError(f"{place} is {reprlib.repr(content)}: pass a string, or a list of texts and images.")
    parts = [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]
    texts = [
        "\n".join(map(str, run)) if is_text else "".join(cast(Image, image).placeholder for image in run)
        for is_text, run in groupby(parts, lambda part: isinstance(part, str))
    ]
    return "".join(texts), tuple(part for part in parts if isinstance(part, Image))


def _part(part: Any, place: str) -> str | Image:
    if is_image(part):
        return Image(part, place)
    if isinstance(part, str):
        return _text(part, place)
    fields = _fields(part, place, "a str, a PIL image, a Path, or a part in OpenAI's shape")
    if is_image_part(fields):
        return Image(fields, place)
    text = fields.get("text", fields.get("refusal"))
    if not isinstance(text, str):
        raise UsageError(
            f"{place} is {reprlib.repr(part)}, and only text and images are supported: "
            'pass {"type": "text", "text": ...}.'
        )
    return _text(text, place)


def _ollama_images(given: Any, place: str) -> tuple[Image, ...]:
    if not isinstance(given, list | tuple):
        raise UsageError(f"{place} is {reprlib.repr(given)}: pass a list of images.")
    return tuple(Image(image, f"{place}[{index}]") for index, image in enumerate(given))


def _call(given: Any, place: str) -> Call:
    given = _fields(given, place)
    function = _fields(given.get("function") or given.get("custom") or given, f"{place}.function")
    name, arguments = function.get("name"), function.get("arguments") or {}
    arguments = {"input": function["input"]} if "input" in function else arguments
    if not isinstance(name, str) or not name:
        raise UsageError(f"{place} has the name {reprlib.repr(name)}: give the name of the tool.")
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    try:
        parsed = load_json(text, finite=False, unique=False)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):  # Another model may have written anything, and templates need a dict.
        parsed = {"arguments": text}
    return Call(_id(given.get("id")), name, parsed)


def _id(given: Any) -> str:
    return "" if given is None else str(given)
