"""A chat template over one vocabulary: data in, token ids out, and no data ever becomes a marker.

Before rendering, a random number goes after each character of the data that could begin a marker, and after
an opening that could continue one, as in `'<' + key + '>'`. So the markers in the rendered text are the
template's own. They are marked, and the number is taken out again.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any, NamedTuple

from bytegate.chat.messages import ROLES, Call, Message, check_text
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars.toolcalls import marked_text

_NONCE = str(10**23 + secrets.randbelow(10**23))  # Digits pass through every filter unchanged.
_WORD = re.compile(r"[^\W_]+")
_OUR_TAGS = "<tool_call> <tool_response> <|tool_call_start|> <|tool_call_end|>"
_OUR_WORDS = " ".join([*ROLES, *map(str.upper, ROLES), *map(str.title, ROLES), _OUR_TAGS])
# Templates look these up in a tool, so they must arrive unchanged.
_TOOL_WORDS = {"name", "description", "parameters", "type", "properties", "required", "items", "enum"}
_TOOL_WORDS |= {"object", "array", "string", "integer", "number", "boolean", "null"}
_PLAIN = "{{ messages | map(attribute='content') | join('\n\n') }}"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")

Data = list[dict[str, Any]]  # A template's `messages`.


class CallStyle(NamedTuple):
    """What a template needs in order to render calls."""

    text_arguments: bool = False  # JSON text in place of a dict.
    no_text: str | None = ""  # The content of a message that only calls.
    ids: str = "given"  # Or "short": nine letters and digits. Or "named": functions.NAME:0.
    parallel: bool = True
    with_text: bool = True  # Whether the message's own text comes before its calls.

    def id_of(self, call: Call, index: int) -> str:
        if self.ids == "named":
            return f"functions.{call.name}:{index}"
        if self.ids == "short" and not (len(call.id) == 9 and call.id.isascii() and call.id.isalnum()):
            return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]
        return call.id


class Template:
    def __init__(self, source: str | None, vocab: Vocabulary) -> None:
        from bytegate.chat.sandbox import compile_template

        self.source = source or _PLAIN
        self.vocab = vocab
        self._render = compile_template(self.source)
        ends = {"bos_token": vocab.bos_id, "eos_token": vocab.eos_id, "pad_token": vocab.pad_id}
        self._tokens = vocab.table.role_tokens | {
            key: "" if token is None else vocab[token].decode(errors="replace") for key, token in ends.items()
        }
        # A template may assemble a marker, as in '<|' + role + '|>', but only from words that it has.
        used = (text for key, text in self._tokens.items() if key in self.source)
        known = " ".join([self.source, _OUR_WORDS, *used])
        markers = [name for name in vocab.markers if all(word in known for word in _WORD.findall(name))]
        markers.sort(key=len, reverse=True)
        self._markers = re.compile(f"({_any_of(markers)})(?!{_NONCE})")
        starts = {name[0] for name in markers if not name[0].isalnum() and not name[0].isspace()}
        others = [f"{re.escape(m[0])}(?={re.escape(m[1:])})" for m in markers if m[0] not in starts]
        self._starts = re.compile("|".join([*map(re.escape, starts), *others]) or "(?!)")
        middles = {re.sub(r"^\W+|\W+$", "", name) or name[1:-1].strip() for name in markers} - {""}
        self._middles = re.compile(
            rf"\s*+[^\w\s]{{0,4}}(?:{_any_of(sorted(middles, key=len))})(?!\w)", re.IGNORECASE
        )

    def guard(self, data: Any) -> Any:
        """A copy of JSON data that can neither begin a marker nor continue one."""
        if isinstance(data, str):
            if data in _TOOL_WORDS:
                return data
            check_text(data, "A tool or a call")
            if middle := self._middles.match(data):
                data = middle[0] + _NONCE + data[middle.end() :]
            return self._starts.sub(rf"\g<0>{_NONCE}", data)
        if isinstance(data, dict):
            return {self.guard(key): self.guard(value) for key, value in data.items()}
        return [self.guard(item) for item in data] if isinstance(data, list | tuple) else data

    def plain(self, message: Message) -> dict[str, Any]:
        """A message as guarded data, without its calls."""
        data = {"role": message.role, "content": self.guard(message.text)}
        if message.reasoning:
            data |= dict.fromkeys(_REASONING_KEYS, self.guard(message.reasoning))
        return data

    def with_calls(self, messages: list[Message], style: CallStyle) -> Data:
        """A conversation as guarded data, for a template that renders calls."""
        calls = [call for message in messages for call in message.calls]
        ids = {call.id: style.id_of(call, index) for index, call in enumerate(calls)}

        def written(call: Call) -> dict[str, Any]:
            arguments = self.guard(call.arguments)
            if style.text_arguments:
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": self.guard(call.name), "arguments": arguments}
            return {"id": self.guard(ids[call.id]), "type": "function", "function": function}

        conversation = [self.plain(message) for message in messages]
        for message, data in zip(messages, conversation, strict=True):
            if message.calls:
                data["content"] = (data["content"] if style.with_text else "") or style.no_text
                data["tool_calls"] = [written(call) for call in message.calls]
            if message.answers:
                data |= self.guard({"tool_call_id": ids[message.answers.id], "name": message.answers.name})
        return conversation

    def render(self, messages: Data, variables: dict[str, Any]) -> str:
        """Marked text, from guarded data."""
        today = date.today().isoformat()
        return self.mark(self._render({"messages": messages, "datetime": today, **self._tokens, **variables}))

    def mark(self, text: str) -> str:
        """Marked text, from text whose unguarded markers are meant."""
        return self._markers.sub(marked_text.marked(r"\1"), text).replace(_NONCE, "")

    def tokenize(self, text: str, images: Mapping[str, list[int]]) -> list[int]:
        """The ids of a prompt in marked text. `images` has those that stand for each placeholder."""
        ids, bos = [], self.vocab.bos_id
        for index, part in enumerate(re.split(f"({_any_of(images)})", text)):
            ids += images[part] if index % 2 else self._tokenize_marked(part)
        return [bos, *ids] if self.vocab.adds_bos and bos is not None and ids[:1] != [bos] else ids

    def _tokenize_marked(self, text: str) -> list[int]:
        """The model's own tokenization, except where it would read a marker into data."""
        table, parts = self.vocab.table, marked_text.MARKER.split(text)
        parts[::2] = map(table.spaced, parts[::2])
        markers = [table.markers[name] for name in parts[1::2]]
        ids = self._tokenize("".join(parts), markers)
        if ids is None:
            ids = self._tokenize(parts[0], []) or table.encode(parts[0])
            for marker, name, rest in zip(markers, parts[1::2], parts[2::2], strict=True):
                ids += self._tokenize(name + rest, [marker]) or [marker, *table.encode(rest)]
        return ids

    def encode(self, text: str) -> list[int]:
        """Marked text as a model could write it."""
        ids = []
        for index, part in enumerate(marked_text.MARKER.split(text)):
            ids += [self.vocab.markers[part]] if index % 2 else self.vocab.encode(part)
        return ids

    def _tokenize(self, text: str, markers: list[int]) -> list[int] | None:
        ids, kinds = self.vocab.tokenize(text), self.vocab.table.kinds
        return ids if [token for token in ids if kinds[token]] == markers else None


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
