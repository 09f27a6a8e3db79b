"""Collecting what the parser finds into deltas and a reply."""

import codecs
from collections.abc import Callable

from bytegate_grammars.errors import GenerationError
from bytegate_grammars.toolcalls.parser import ReplyParser
from bytegate_grammars.toolcalls.reply import CallDelta, Delta, Reply, ToolCall
from bytegate_grammars.toolcalls.syntax import ReplySpec
from bytegate_grammars.toolcalls.tools import Tool

# From a call's number and the id that the model wrote, if any, the id to give it.
Namer = Callable[[int, str | None], str]


class _Channel:
    """Bytes in, whole characters out."""

    def __init__(self) -> None:
        self.waiting = b""
        self.texts: list[str] = []

    def take(self) -> str:
        if not self.waiting:
            return ""
        data = self.waiting.translate(None, b"\xff\xfe")
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.waiting = data[used:]
        self.texts.append(text)
        return text

    def whole(self) -> str:
        self.take()
        return "".join(self.texts)


class _Respacer:
    """JSON in any layout in, piece by piece, and the same on one line out, spaced as `json.dumps` does."""

    def __init__(self) -> None:
        self._in_string = self._is_escaped = False

    def __call__(self, data: bytes) -> bytes:
        spaced = bytearray()
        for byte in data:
            if self._in_string or byte not in b" \t\r\n":
                spaced.append(byte)
            if not self._in_string and byte in b",:":
                spaced += b" "
            if byte == ord('"') and not self._is_escaped:
                self._in_string = not self._in_string
            self._is_escaped = byte == ord("\\") and not self._is_escaped
        return bytes(spaced)


class Collector(ReplyParser):
    def __init__(self, spec: ReplySpec, namer: Namer) -> None:
        super().__init__(spec)
        self._namer = namer
        self._text, self._reasoning, self._json = _Channel(), _Channel(), _Channel()
        self._respaced = _Respacer()
        self._ids: list[str] = []
        self._deltas: list[CallDelta] = []
        self._finished: list[tuple[Tool, bytes]] = []

    def delta(self) -> Delta:
        """All that was found since the last delta."""
        self._flush_arguments()
        deltas, self._deltas = self._deltas, []
        return Delta(self._text.take(), self._reasoning.take(), deltas)

    def reply(self, complete: bool) -> Reply:
        if complete:
            self.end()
        text, spec = self._text.whole(), self.spec
        if complete and self.in_call:
            raise GenerationError("The reply ends in the middle of a call.", text)
        if complete and spec.required and not self._finished:
            raise GenerationError("The reply has no call, and one is required.", text)
        calls = []
        for call_id, (tool, data) in zip(self._ids, self._finished, strict=False):
            json = data.decode(errors="replace")
            try:
                calls.append(ToolCall(call_id, tool.name, tool.arguments(json), json, tool.function))
            except Exception:  # A user's validator may raise anything. An unfinished reply omits the call.
                if complete:
                    raise
        value = spec.output.parse(text) if complete and spec.output and not calls else None
        return Reply(text, self._reasoning.whole(), calls, value, spec.format, complete)

    def on_thought(self, data: bytes) -> None:
        self._reasoning.waiting += data

    def on_text(self, data: bytes) -> None:
        self._text.waiting += data

    def on_call(self, written_id: bytes | None) -> None:
        self._flush_arguments()
        written = written_id.decode() if written_id else None
        self._ids.append(self._namer(len(self._ids), None if written in self._ids else written))
        self._deltas.append(CallDelta(len(self._ids) - 1, self._ids[-1], self.tool.name))

    def on_arguments(self, data: bytes) -> None:
        self._json.waiting += self._respaced(data)

    def on_call_end(self) -> None:
        self._finished.append((self.tool, _Respacer()(self.arguments)))

    def _flush_arguments(self) -> None:
        if text := self._json.take():
            self._deltas.append(CallDelta(len(self._ids) - 1, arguments=text))
