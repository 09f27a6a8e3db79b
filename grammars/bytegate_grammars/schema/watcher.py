"""Following JSON as it grows, to refuse a repeated key and to run the deferred checks.

The grammar has vouched for the text, so this only finds where values begin and end.
"""

import json
import re
from typing import Any

from bytegate_grammars.schema.open_values import QUOTE, OpenValue, begin
from bytegate_grammars.schema.plan import Plan

_STRING_END = re.compile(rb'(?:[^"\\]|\\.)*+("|\\|)', re.DOTALL).match
_BARE_END = re.compile(rb"[,\]}\s]").search
_SHORT = 256  # A string is checked at every token for this many bytes, and then ever more rarely.

_Text = tuple[Any, int, bytes]  # The text before, where this piece starts, and the piece.


class JsonWatcher:
    __slots__ = ("_escaped", "_open", "_plan", "_text")

    def __init__(
        self,
        plan: Plan,
        innermost: OpenValue | None = None,
        text: _Text = (None, 0, b""),
        escaped: bool = False,
    ) -> None:
        self._plan = plan
        self._open = innermost
        self._text = text
        self._escaped = escaped  # The text ends in the backslash of an escape.

    @property
    def settled(self) -> int:
        held = self._open.hold if self._open else None
        return _length(self._text) if held is None else held

    def after(self, piece: bytes, marker: bool = False) -> "JsonWatcher":
        value, escaped = self._open, self._escaped
        offset = _length(self._text)
        text = (self._text, offset, piece)
        at, size = 0, len(piece)
        while at < size:
            if value is None or value.first in b"{[":
                byte = piece[at]
                if byte not in b" \t\r\n:,]}":
                    value = begin(self._plan, value, byte, offset + at)
                elif value and byte in b"]}":
                    value = self._close(value, text, offset + at + 1)
                at += 1
            elif value.first == QUOTE:
                body = _STRING_END(piece, at + escaped)
                assert body
                at, escaped = body.end(), body[1] == b"\\"
                if body[1] == b'"':
                    value = self._close(value, text, offset + at)
            elif delimiter := _BARE_END(piece, at):
                at = delimiter.start()
                value = self._close(value, text, offset + at)
            else:
                break
        if value and value.forms and value.first == QUOTE and value.is_checked_early:
            _check_start(value, text)
        return JsonWatcher(self._plan, value, text, escaped)

    def finish(self) -> None:
        if self._open:  # Nothing but the end closes a number at the top.
            self._close(self._open, self._text, _length(self._text))

    def _close(self, value: OpenValue, text: _Text, end: int) -> OpenValue | None:
        return value.close(self._plan, _between(text, value.start, end) if value.is_read else "")


def _check_start(value: OpenValue, text: _Text) -> None:
    before, now = text[1] - value.start, _length(text) - value.start
    rarity = now.bit_length() - 5
    if now < _SHORT or before >> rarity != now >> rarity:
        try:
            start = json.loads(_between(text, value.start, _length(text)) + '"')
        except ValueError:
            return  # It stops inside a character or an escape.
        if not "\ud800" <= start[-1:] <= "\udbff":
            value.check_start(start)


def _length(text: _Text) -> int:
    return text[1] + len(text[2])


def _between(text: _Text, start: int, end: int) -> str:
    pieces = [text[2]]
    while text[1] > start:
        text = text[0]
        pieces.append(text[2])
    return b"".join(reversed(pieces))[start - text[1] : end - text[1]].decode()
