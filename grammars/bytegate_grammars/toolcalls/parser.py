"""Parsing a reply as it grows: reasoning, then an answer or calls.

`ReplyParser` tells its subclasses what it finds through `on_` methods, as `html.parser` does. Whatever syntax
a call has, they get its arguments as JSON. `Collector` is the subclass that makes deltas and a `Reply`.
"""

import codecs
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import regex

from bytegate_grammars.errors import GenerationError
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.toolcalls.arguments import KEY, Parameter, escaped, parameters_of, translate
from bytegate_grammars.toolcalls.marked_text import GAP, ID, MARKS, NAME, from_bytes, to_bytes, with_gaps
from bytegate_grammars.toolcalls.reply import CallDelta, Delta, Reply, ToolCall
from bytegate_grammars.toolcalls.syntax import FALLBACK, Fields, Notation, ReplySpec
from bytegate_grammars.toolcalls.tools import Tool

State = Callable[[Any], "State"]  # A method that reads some bytes, and returns the one that reads on.
Pattern = Any  # The regex module has no types. It can tell a mismatch from a match that is not over.
Match = Any

_SCALAR = regex.compile(rb"[\w.+-]++(?=[^\w.+-])")
_LONGEST_WORD = len("false")
_NAME_BYTES = r"\w./\-\x80-\xf7"


class _NeedsMore(Exception):
    """The unread bytes do not tell yet what they are."""


class ReplyParser:
    """All its state is in immutable attributes, so a shallow copy is a fork."""

    tool: Tool  # Of the last call.
    arguments: bytes  # Its arguments so far, as JSON.
    key: str | None  # Of the field that is being read, if the syntax has fields.
    value: Parameter

    def __init__(self, spec: ReplySpec) -> None:
        self.spec, self.calls = spec, spec.calls or FALLBACK
        self.state: State = ReplyParser._in_open_block if spec.block == "open" else ReplyParser._begin
        self.unread = b""  # A marker stands between `MARKS` here.
        self.offset = 0  # Of `unread` in the output, where a marker counts as its spelling.
        self.thinking = self.has_thought = spec.block == "open"
        self.in_call = self.has_called = self._is_over = False
        self._heads = self.calls.heads if spec.tools else ()
        self._notation = self.calls.fields.notation if self.calls.fields else Notation()
        trigger = spec.inline_trigger if self._heads else None
        self._answer_end = _until(trigger or "", spec.frame.suffix, last=spec.wrapper[1], space=bool(trigger))

    @property
    def is_in_head(self) -> bool:
        """Whether the unread bytes may be the start of a call, up to its arguments."""
        states = ReplyParser._begin, ReplyParser._head, ReplyParser._between_calls
        return self.state in states and bool(self.unread.strip())

    def feed(self, piece: bytes, marker: bool = False) -> None:
        self.unread += b"\xff" + piece + b"\xfe" if marker else piece
        try:
            while self.unread:
                self.state = self.state(self)
        except _NeedsMore:
            return

    def end(self) -> None:
        """Reads what was held back because it might have been the start of something else."""
        self._is_over = True
        self.feed(b"")

    def fail(self, message: str) -> NoReturn:
        raise GenerationError(message)

    def on_head(self, name: bytes, name_offset: int, is_in_block: bool) -> None:
        """A call begins at `offset`. It `is_in_block` if it shares a list or a tag with the one before."""

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        """A key or a value begins. It may be written as JSON, and may be handed over before its end."""

    def on_thought_start(self) -> None: ...
    def on_thought(self, data: bytes) -> None: ...
    def on_text(self, data: bytes) -> None: ...
    def on_call(self, written_id: bytes | None) -> None: ...
    def on_arguments(self, data: bytes) -> None: ...
    def on_value(self, text: bytes) -> None: ...
    def on_arguments_end(self) -> None: ...
    def on_call_end(self) -> None: ...

    # Reading bytes

    def _take(self, length: int) -> bytes:
        data, self.unread = self.unread[:length], self.unread[length:]
        self.offset += length - 2 * data.count(0xFF)
        return data

    def _skip_space(self) -> None:
        self._take(len(self.unread) - len(self.unread.lstrip()))
        if not self.unread:
            raise _NeedsMore

    def _peek(self, pattern: Pattern, is_due: bool = False) -> Match:
        """None for a mismatch. So is half a match at the end of the reply, unless more `is_due`."""
        found = pattern.match(self.unread, partial=is_due or not self._is_over)
        if found and found.partial:
            raise _NeedsMore
        return found

    def _skip(self, pattern: Pattern, is_due: bool = False) -> bool:
        if found := self._peek(pattern, is_due):
            self._take(found.end())
        return bool(found)

    def _expect(self, pattern: Pattern, what: str) -> Match:
        if not (found := self._peek(pattern, is_due=True)):
            seen = excerpt(from_bytes(self.unread.translate(None, MARKS)))
            self.fail(f"Expected {what} at byte {self.offset} of the reply, but found {seen}.")
        return found

    def _pass_until(self, pattern: Pattern, listener: Callable[[bytes], None]) -> int:
        """Hands over all that comes before a match, or before what may become one. Gives its length."""
        found = pattern.search(self.unread, partial=not self._is_over)
        if length := found.start() if found else len(self.unread):
            listener(self.unread[:length])
            self._take(length)
        if not found or found.partial:
            raise _NeedsMore
        return len(found[0])

    # Reasoning and the answer

    def _begin(self) -> State:
        spec, prefix = self.spec, self.spec.frame.prefix
        is_found_later = spec.inline_trigger and not prefix  # As the text before it ends.
        if not is_found_later and (call := self._peek(_one_of(*self._heads))):
            # An answer may begin like a call: in JSON, or with a prefix in the place of a tool's name.
            is_tool = call["name"].decode(errors="replace") in spec.by_alias
            if is_tool or not (spec.output or prefix):
                return self._start_call(call)
        if spec.thinking and not self.has_thought and self._skip(_one_of(spec.thinking.open)):
            self.thinking = self.has_thought = True
            self.on_thought_start()
            return ReplyParser._thought_start
        self._skip(_one_of(prefix))
        return ReplyParser._answer_start

    def _in_open_block(self) -> State:
        if self.spec.skips_thought and self._peek(_one_of(self.calls.trigger)):
            self.thinking = False
            return ReplyParser._head
        return ReplyParser._thought_start

    def _thought_start(self) -> State:
        self._skip_space()
        return ReplyParser._thought

    def _thought(self) -> State:
        assert self.spec.thinking
        self._take(self._pass_until(_until(self.spec.thinking.close.strip(), space=True), self.on_thought))
        self.thinking = False
        return ReplyParser._begin

    def _answer_start(self) -> State:
        spec = self.spec
        if spec.exact_start:
            self._skip(_until(spec.gap(self.has_thought)))
            return ReplyParser._answer
        is_wrapped = self._skip(_one_of(spec.wrapper[0]))
        if is_wrapped or self.has_thought or spec.output or spec.frame.prefix:
            return ReplyParser._answer_after_space
        return ReplyParser._answer

    def _answer_after_space(self) -> State:
        self._skip_space()
        return ReplyParser._answer

    def _answer(self) -> State:
        self._pass_until(self._answer_end, self.on_text)
        if self.unread.strip() == to_bytes(self.spec.wrapper[1]):  # It is text, if more follows.
            raise _NeedsMore
        return ReplyParser._head

    def _after_all(self) -> State:
        if self.has_called and self.spec.has_text_between_calls:
            if not self.unread.strip():
                raise _NeedsMore
            return ReplyParser._answer
        self._skip_space()
        self._expect(_one_of(), "the end of the reply")
        raise _NeedsMore

    # Calls

    def _head(self) -> State:
        suffix = self.spec.frame.suffix  # It may also be how a call begins.
        heads = (*self._heads, self.calls.after_answer) if self._heads else ()
        self.in_call = self.unread.strip() != to_bytes(suffix)
        found = self._peek(_one_of(*heads)) or self._expect(_one_of(*heads, suffix), "a call")
        return self._call_or_end(found)

    def _between_calls(self) -> State:
        if self.spec.has_text_between_calls and self.calls.repeats_trigger:
            return ReplyParser._after_all
        self.in_call = bool(self.unread.strip())
        ways = _one_of(self.calls.again, self.calls.finish.strip())
        return self._call_or_end(self._expect(ways, "another call or the end of the reply"))

    def _call_or_end(self, found: Match) -> State:
        if found.groupdict().get("name"):
            return self._start_call(found)
        self.in_call = False
        self._take(found.end())
        return ReplyParser._after_all

    def _start_call(self, head: Match) -> State:
        name = head["name"].decode(errors="replace")
        if name not in self.spec.by_alias:
            self.fail(f"The model called {name!r}, but the tools are {list(self.spec.by_alias)}.")
        before_name = self.unread[: head.start("name")].translate(None, MARKS)
        self.on_head(head["name"], self.offset + len(before_name), self.state is ReplyParser._between_calls)
        self.tool, self.arguments, self.key = self.spec.by_alias[name], b"", None
        self.in_call = self.has_called = True
        self._take(head.end())
        self.on_call(head.groupdict().get("id"))
        return ReplyParser._field if self.calls.fields else ReplyParser._value

    def _end_arguments(self) -> State:
        self.on_arguments_end()
        return ReplyParser._call_end if self.calls.end.strip() else self._call_end()

    def _call_end(self) -> State:
        if self.calls.end.strip():
            self._take(self._expect(_one_of(self.calls.end), "the end of the call").end())
        self.in_call = False
        self.on_call_end()
        return ReplyParser._between_calls

    # Arguments as fields

    @property
    def _fields(self) -> Fields:
        assert self.calls.fields
        return self.calls.fields

    def _field(self) -> State:
        fields, parameters, is_first = self._fields, parameters_of(self.tool), not self.arguments
        found = self._expect(_field_start(fields, tuple(parameters.listed), is_first), "an argument")
        if not found["end"]:  # With the key "xml:lang", "xml:" is not yet a key and its colon.
            begun = self.unread[found.start("key") :]
            if any(key.encode().startswith(begun) for key in parameters.listed):
                raise _NeedsMore
        self.key = None
        if is_first or not found["end"]:
            self._add(b"{" if is_first else b", ")
        self.on_stretch(is_json=False, is_streamed=True)
        self._add(b"}" if found["end"] else b'"%s": ' % escaped(found["key"]))
        self._take(found.end())
        if found["end"]:
            return self._end_arguments()
        self.key = found["key"].decode(errors="replace")
        self.value = parameters.listed.get(self.key, parameters.other)
        self._value_start = len(self.arguments)
        if not self.value.kinds:
            self.fail(f"The model gave {self.tool.name!r} the unknown argument {self.key!r}.")
        may_be_text = found["text"] and (fields.declares_text or "text" in self.value.kinds)
        return ReplyParser._unquoted if fields.after and may_be_text else ReplyParser._value

    def _field_end(self) -> State:
        self._take(self._expect(_one_of(self._fields.after), "the end of the argument").end())
        return ReplyParser._field

    def _unquoted(self) -> State:
        """A value without quotes, which may have to end before it is known to be a string."""
        fields = self._fields
        is_text = fields.declares_text or self.value.kinds == {"text"}
        for opening, closing in fields.wrappers:
            if found := self._peek(_until(opening), is_due=True):
                return self._start_raw(found.end(), closing + fields.after, is_text or not opening.isspace())
        return self._start_raw(0, fields.after, is_text)

    def _start_raw(self, opening_length: int, closing: str, is_text: bool) -> State:
        self._written, self._closing, self._is_streamed = b"", _until(closing), is_text
        self.on_stretch(False, is_text)
        if is_text:
            self._add(b'"')
        self._take(opening_length)
        return ReplyParser._raw

    def _raw(self) -> State:
        """Text without escapes, up to `_closing`."""
        length = self._pass_until(self._closing, self._keep_raw)
        self._add(b'"' if self._is_streamed else self.value.from_raw(self._written, self._notation))
        self.on_value(self.arguments[self._value_start :])
        self._take(length)
        return ReplyParser._field

    def _keep_raw(self, data: bytes) -> None:
        if self._is_streamed:
            self._add(escaped(data))
            return
        self._written += data
        if len(self._written) > _LONGEST_WORD and "other" not in self.value.kinds:
            self._is_streamed = True
            self._add(b'"' + escaped(self._written))

    # A value in the notation: one field's, or all the arguments as a JSON object

    def _value(self) -> State:
        self._skip_space()
        quote = self._notation.quote
        if len(quote) > 1 and (found := self._peek(_until(quote), is_due=True)):
            return self._start_raw(found.end(), quote, is_text=True)
        is_nested = self.unread[:1] in b"[{\"'"
        self._written, self._depth, self._quote = b"", 0, b""
        self._is_streamed = is_nested and self._notation.is_json
        self.on_stretch(self._is_streamed, self._is_streamed)
        return ReplyParser._nested if is_nested else ReplyParser._scalar

    def _scalar(self) -> State:
        self._keep(self._expect(_SCALAR, "a value").end())
        return self._end_value()

    def _nested(self) -> State:
        pattern = _string_end(self._quote) if self._quote else _bracket_or_quote(self._notation.quote)
        found = pattern.search(self.unread, partial=True)
        if not found or found.partial:
            self._keep(found.start() if found else len(self.unread))
            raise _NeedsMore
        if found[0] in b"[]{}":
            self._depth += 1 if found[0] in b"[{" else -1
        elif not found[0].startswith(b"\\"):
            self._quote = b"" if self._quote else found[0]
        self._keep(found.end())
        return ReplyParser._nested if self._depth or self._quote else self._end_value()

    def _keep(self, length: int) -> None:
        if self._is_streamed:
            self._add(self._take(length))
        else:
            self._written += self._take(length)

    def _end_value(self) -> State:
        if not self._is_streamed:
            self._add(to_bytes(translate(from_bytes(self._written), self._notation)))
        if not self.calls.fields:
            return self._end_arguments()
        self.on_value(self.arguments[self._value_start :])
        return ReplyParser._field_end if self._fields.after else ReplyParser._field

    def _add(self, json: bytes) -> None:
        self.arguments += json
        self.on_arguments(json)


class Collector(ReplyParser):
    """`namer` gives a call its id, from its number and the id that the model wrote, if any."""

    def __init__(self, spec: ReplySpec, namer: Callable[[int, str | None], str]) -> None:
        super().__init__(spec)
        self._namer = namer
        self._text, self._reasoning, self._json = _Text(), _Text(), _JsonText()
        self._ids: list[str] = []
        self._deltas: list[CallDelta] = []
        self._finished: list[tuple[str, Tool, str]] = []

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
        for call_id, tool, json in self._finished:
            try:
                calls.append(ToolCall(call_id, tool.name, tool.arguments(json), json, tool.function))
            except Exception:  # A user's validator may raise anything. An unfinished reply omits the call.
                if complete:
                    raise
        value = spec.output.parse(text) if complete and spec.output and not calls else None
        return Reply(text, self._reasoning.whole(), calls, value, spec.format, complete)

    def on_thought(self, data: bytes) -> None:
        self._reasoning.add(data)

    def on_text(self, data: bytes) -> None:
        self._text.add(data)

    def on_call(self, written_id: bytes | None) -> None:
        written = written_id.decode() if written_id else None
        self._ids.append(self._namer(len(self._ids), None if written in self._ids else written))
        self._deltas.append(CallDelta(len(self._ids) - 1, self._ids[-1], self.tool.name))
        self._json = _JsonText()

    def on_arguments(self, data: bytes) -> None:
        self._json.add(data)

    def on_call_end(self) -> None:
        self._flush_arguments()
        self._finished.append((self._ids[-1], self.tool, self._json.whole()))

    def _flush_arguments(self) -> None:
        if text := self._json.take():
            self._deltas.append(CallDelta(len(self._ids) - 1, arguments=text))


class _Text:
    """Gathers bytes, and hands them on in whole characters."""

    def __init__(self) -> None:
        self._waiting = b""
        self._taken: list[str] = []

    def add(self, data: bytes) -> None:
        self._waiting += data.translate(None, MARKS)

    def take(self) -> str:
        if not self._waiting:
            return ""
        text, used = codecs.utf_8_decode(self._waiting, "replace", False)
        self._waiting = self._waiting[used:]
        self._taken.append(text)
        return text

    def whole(self) -> str:
        self.take()
        return "".join(self._taken)


class _JsonText(_Text):
    """Takes JSON in any layout, and puts it on one line, spaced as `json.dumps` does."""

    _in_string = _is_escaped = False

    def add(self, data: bytes) -> None:
        spaced = bytearray()
        for byte in data:
            if self._in_string or byte not in b" \t\r\n":
                spaced.append(byte)
            if not self._in_string and byte in b",:":
                spaced += b" "
            if byte == ord('"') and not self._is_escaped:
                self._in_string = not self._in_string
            self._is_escaped = byte == ord("\\") and not self._is_escaped
        super().add(bytes(spaced))


@lru_cache(1024)
def _one_of(*texts: str | None) -> Pattern:
    """Matches any of the marked texts that is not empty, with any white space before and within it."""
    ways = "|".join(_in_any_layout(text) for text in texts if text) or "(?!)"
    return regex.compile(to_bytes(rf"\s*+(?:{ways})"))


@lru_cache(1024)
def _until(*texts: str, last: str = "", space: bool = False) -> Pattern:
    """Finds any of the texts, or `last` at the very end. With `space`, the white space before it too."""
    ways = [re.escape(text) for text in texts if text]
    if last:
        ways.append(rf"{re.escape(last)}\s*\Z")
    before = r"\s{0,16}" if space else ""
    return regex.compile(to_bytes(f"{before}(?:{'|'.join(ways) or '(?!)'})"))


@lru_cache(1024)
def _field_start(fields: Fields, keys: tuple[str, ...], is_first: bool) -> Pattern:
    """Matches up to the next value, or the `end` of the arguments."""
    joint, end = map(_in_any_layout, (fields.first, fields.empty) if is_first else (fields.next, fields.last))
    key = "|".join([*map(re.escape, sorted(keys, key=len, reverse=True)), KEY])
    before = f"(?P<text>{_in_any_layout(fields.before_text)})|{_in_any_layout(fields.before)}"
    return regex.compile(to_bytes(rf"\s*+(?:(?P<end>{end})|{joint}\s*?(?P<key>{key})(?:{before}))"))


@lru_cache(64)
def _bracket_or_quote(quote: str) -> Pattern:
    quotes = "['\"]" if quote == "'" else re.escape(quote)
    return regex.compile(to_bytes(rf"[\[\]{{}}]|{quotes}"))


@lru_cache(64)
def _string_end(quote: bytes) -> Pattern:
    """Finds the closing quote, or an escape."""
    return regex.compile(regex.escape(quote) + (rb"|\\." if len(quote) == 1 else b""), regex.DOTALL)


def _in_any_layout(text: str) -> str:
    pattern = r"\s*+".join(re.escape(part.strip()) for part in with_gaps(text).lstrip(GAP).split(GAP))
    pattern = pattern.replace(NAME, f"(?P<name>[{_NAME_BYTES}]++)(?=[^{_NAME_BYTES}])")
    return pattern.replace(ID, r"(?P<id>[\w-]++)")
