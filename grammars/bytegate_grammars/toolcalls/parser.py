"""Parsing a reply as it grows: reasoning, then an answer or calls. Subclasses listen in `on_` methods."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NoReturn

import regex

from bytegate_grammars.errors import GenerationError
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.argument_values import (
    KEY,
    Parameter,
    escaped,
    from_raw,
    parameters_of,
    translate,
)
from bytegate_grammars.toolcalls.syntax import FALLBACK, Fields, Notation, ReplySpec
from bytegate_grammars.toolcalls.tools import Tool

State = Callable[[Any], bool]
Pattern = Any  # The regex module has no types. These can tell a mismatch from a match that is not over.


class Scanner:
    """Runs `state`, a method that looks at the unread bytes and returns False if it needs more.

    All state is in immutable attributes, so a shallow copy is a fork.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.unread = b""
        self.offset = 0  # Of `unread` in the output, where a marker counts as its spelling.
        self.final = False

    def feed(self, piece: bytes, marker: bool = False) -> None:
        self.unread += b"\xff" + piece + b"\xfe" if marker else piece
        while self.unread and self.state(self):
            pass

    def end(self) -> None:
        """Reads what was held back because it might have been the start of something else."""
        self.final = True
        self.feed(b"")

    def fail(self, message: str) -> NoReturn:
        raise GenerationError(message)

    def _go(self, state: State, length: int = 0) -> bool:
        self._take(length)
        self.state = state
        return True

    def _take(self, length: int) -> bytes:
        data, self.unread = self.unread[:length], self.unread[length:]
        self.offset += length - 2 * data.count(0xFF)
        return data

    def _skip_space(self) -> bool:
        self._take(len(self.unread) - len(self.unread.lstrip()))
        return bool(self.unread)

    def _pass_until(self, pattern: Pattern, listener: Callable[[bytes], None]) -> bytes:
        """Hands over all that comes before a match, or before what may become one. Returns the match."""
        found = pattern.search(self.unread, partial=not self.final)
        if length := found.start() if found else len(self.unread):
            listener(self.unread[:length])
            self._take(length)
        return found[0] if found and not found.partial else b""

    def _expect(self, pattern: Pattern, what: str) -> Any:
        """The match, or None if it is not over yet."""
        found = pattern.match(self.unread, partial=True)
        if found is None:
            seen = excerpt(marked_text.spelled(marked_text.from_bytes(self.unread)))
            self.fail(f"Expected {what} at byte {self.offset} of the reply, but found {seen}.")
        return None if found.partial else found


_LONGEST_WORD = len("false")


class ArgumentsParser(Scanner):
    tool: Tool
    value: Parameter
    arguments: bytes  # As JSON, so far.
    key: str | None

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        """A key or a value begins. Its JSON may be its own bytes, and may come before its end."""

    def on_arguments(self, data: bytes) -> None: ...
    def on_value(self, text: bytes) -> None: ...
    def on_arguments_end(self) -> None: ...

    def _arguments_read(self) -> bool:
        raise NotImplementedError

    def _start_arguments(self, fields: Fields | None) -> State:
        self._fields, self._notation = fields, fields.notation if fields else Notation()
        self.key, self.arguments = None, b""
        return ArgumentsParser._field if fields else ArgumentsParser._value

    def _field(self) -> bool:
        fields, parameters, is_first = self._fields, parameters_of(self.tool), not self.arguments
        assert fields
        found = self._expect(_field_start(fields, tuple(parameters.values), is_first), "an argument")
        if not found:
            return False
        if not found["end"]:  # With the key "xml:lang", "xml:" is not yet a key and its colon.
            begun = self.unread[found.start("key") :]
            if any(key.encode().startswith(begun) for key in parameters.values):
                return False
        self.key = None
        self._add(b"{" if is_first else b"" if found["end"] else b", ")
        self.on_stretch(is_json=False, is_streamed=True)
        self._add(b"}" if found["end"] else b'"%s": ' % escaped(found["key"]))
        self._take(found.end())
        if found["end"]:
            self.on_arguments_end()
            return self._arguments_read()
        self.key = found["key"].decode(errors="replace")
        self.value, self._start = parameters[self.key], len(self.arguments)
        if not self.value.kinds:
            self.fail(f"The model gave {self.tool.name!r} the unknown argument {self.key!r}.")
        is_declared = fields.before_text != fields.before
        if fields.after and found["text"] and (is_declared or "text" in self.value.kinds):
            return self._go(ArgumentsParser._unquoted)
        return self._go(ArgumentsParser._value)

    # A value in the notation

    def _value(self) -> bool:
        if not self._skip_space():
            return False
        quote, first = self._notation.quote, self.unread[:1]
        if len(quote) > 1 and (found := _until(quote).match(self.unread, partial=True)):
            return not found.partial and self._start_raw(quote, True, found.end())
        is_nested = first in b"[{\"'"
        self._written, self._depth, self._quote = b"", 0, b""
        self._is_streamed = is_nested and self._notation.is_json
        self.on_stretch(self._is_streamed, self._is_streamed)
        return self._go(ArgumentsParser._nested if is_nested else ArgumentsParser._scalar)

    def _scalar(self) -> bool:
        found = self._expect(_SCALAR, "a value")
        return bool(found) and self._keep(found.end()) and self._end_value()

    def _nested(self) -> bool:
        pattern = _string_end(self._quote) if self._quote else _structure(self._notation.quote)
        found = pattern.search(self.unread, partial=True)
        if not found or found.partial:
            self._keep(found.start() if found else len(self.unread))
            return False
        if self._quote:
            self._quote = b"" if found[0] == self._quote else self._quote
        elif found[0] in b"[]{}":
            self._depth += 1 if found[0] in b"[{" else -1
        else:
            self._quote = found[0]
        return self._keep(found.end()) and (bool(self._depth or self._quote) or self._end_value())

    def _keep(self, length: int) -> bool:
        if self._is_streamed:
            self._add(self._take(length))
        else:
            self._written += self._take(length)
        return True

    def _end_value(self) -> bool:
        if not self._is_streamed:
            self._add(marked_text.to_bytes(translate(marked_text.from_bytes(self._written), self._notation)))
        if not self._fields:
            self.on_arguments_end()
            return self._arguments_read()
        self.on_value(self.arguments[self._start :])
        return self._go(ArgumentsParser._field_end if self._fields.after else ArgumentsParser._field)

    def _field_end(self) -> bool:
        assert self._fields
        found = self._expect(_one_of(end=(self._fields.after,)), "the end of the argument")
        return bool(found) and self._go(ArgumentsParser._field, found.end())

    # A value without escapes, which may have to end before it is known to be a string

    def _unquoted(self) -> bool:
        fields = self._fields
        assert fields
        is_text = fields.before_text != fields.before or self.value.kinds == {"text"}
        for opening, closing in fields.wrappers:
            if found := _until(opening).match(self.unread, partial=True):
                is_text = is_text or not opening.isspace()
                return not found.partial and self._start_raw(closing + fields.after, is_text, found.end())
        return self._start_raw(fields.after, is_text)

    def _start_raw(self, closer: str, is_text: bool, skip: int = 0) -> bool:
        self._written, self._closer, self._is_streamed = b"", _until(closer), is_text
        self.on_stretch(False, is_text)
        self._add(b'"' * is_text)
        return self._go(ArgumentsParser._raw, skip)

    def _raw(self) -> bool:
        found = self._pass_until(self._closer, self._keep_raw)
        if not found:
            return False
        if self._is_streamed:
            self._add(b'"')
        else:
            self._add(
                marked_text.to_bytes(
                    from_raw(marked_text.from_bytes(self._written), self._notation, self.value.accepts)
                )
            )
        self.on_value(self.arguments[self._start :])
        return self._go(ArgumentsParser._field, len(found))

    def _keep_raw(self, data: bytes) -> None:
        if self._is_streamed:
            self._add(escaped(data))
            return
        self._written += data
        if len(self._written) > _LONGEST_WORD and "other" not in self.value.kinds:
            self._is_streamed = True
            self._add(b'"' + escaped(self._written))

    def _add(self, json: bytes) -> None:
        self.arguments += json
        self.on_arguments(json)


class ReplyParser(ArgumentsParser):
    def __init__(self, spec: ReplySpec) -> None:
        super().__init__(ReplyParser._open if spec.block == "open" else ReplyParser._begin)
        self.spec, self.calls = spec, spec.calls or FALLBACK
        self.heads = self.calls.heads if spec.tools else ()
        trigger = spec.inline_trigger if self.heads else None
        self.answer_end = _until(trigger or "", spec.frame.suffix, last=spec.wrapper[1], space=bool(trigger))
        self.thinking = self.has_thought = spec.block == "open"
        self.in_call = self.has_called = False

    @property
    def is_in_head(self) -> bool:
        """Whether the unread bytes may be the start of a call, up to its arguments."""
        return self.state in (ReplyParser._begin, ReplyParser._head, ReplyParser._between_calls) and bool(
            self.unread.strip()
        )

    def on_thought_start(self) -> None: ...
    def on_head(self, name: bytes, name_offset: int, is_in_block: bool) -> None:
        """A call begins at `offset`. It `is_in_block` if it shares a list or a tag with the one before."""

    def on_thought(self, data: bytes) -> None: ...
    def on_text(self, data: bytes) -> None: ...
    def on_call(self, written_id: bytes | None) -> None: ...
    def on_call_end(self) -> None: ...

    # Reasoning and the answer

    def _begin(self) -> bool:
        block, prefix = self.spec.thinking, self.spec.frame.prefix
        opening = (block.open,) if block and not self.has_thought else ()
        # A call that may follow text is found as the text ends.
        heads = () if self.spec.inline_trigger and not prefix else self.heads
        call = _one_of(call=heads).match(self.unread, partial=not self.final)
        if call and call.partial:
            return False
        # An answer may begin like a call: in JSON, or with a prefix in the place of a tool's name.
        if call and (
            call["name"].decode(errors="replace") in self.spec.by_alias or not (self.spec.output or prefix)
        ):
            return self._start_call(call)
        starts = _one_of(think=opening, answer=(prefix,) if prefix else ())
        found = starts.match(self.unread, partial=not self.final)
        if found and found.partial:
            return False
        groups = found.groupdict() if found else {}
        if groups.get("think"):
            self.thinking = self.has_thought = True
            self._go(ReplyParser._thought_start, found.end())
            self.on_thought_start()
            return True
        if groups.get("answer"):
            return self._go(ReplyParser._answer_start, found.end())
        return self._go(ReplyParser._answer_start)

    def _open(self) -> bool:
        trigger = (self.calls.trigger,) if self.spec.skips_thought else ()
        found = _one_of(call=trigger).match(self.unread, partial=not self.final)
        if found and not found.partial:
            self.thinking = False
            return self._go(ReplyParser._head)
        return not found and self._go(ReplyParser._thought_start)

    def _thought_start(self) -> bool:
        return self._skip_space() and self._go(ReplyParser._thought)

    def _thought(self) -> bool:
        assert self.spec.thinking
        found = self._pass_until(_until(self.spec.thinking.close.strip(), space=True), self.on_thought)
        self.thinking = not found
        return bool(found) and self._go(ReplyParser._begin, len(found))

    def _answer_start(self) -> bool:
        spec = self.spec
        if spec.exact_start:
            gap = marked_text.to_bytes(spec.gap(self.has_thought))
            if len(self.unread) < len(gap) and not self.final:
                return False
            return self._go(ReplyParser._answer, len(gap) if self.unread.startswith(gap) else 0)
        if opening := spec.wrapper[0]:
            found = _one_of(wrapper=(opening,)).match(self.unread, partial=not self.final)
            if found:
                return not found.partial and self._go(ReplyParser._answer_after_space, found.end())
        follows = self.has_thought or spec.output or spec.frame.prefix
        return self._go(ReplyParser._answer_after_space if follows else ReplyParser._answer)

    def _answer_after_space(self) -> bool:
        return self._skip_space() and self._go(ReplyParser._answer)

    def _answer(self) -> bool:
        found = self._pass_until(self.answer_end, self.on_text)
        is_last = marked_text.to_bytes(self.spec.wrapper[1]) == self.unread.strip()
        return bool(found) and not is_last and self._go(ReplyParser._head)

    def _over(self) -> bool:
        if self.has_called and self.spec.has_text_between_calls:
            return bool(self.unread.strip()) and self._go(ReplyParser._answer)
        return self._skip_space() and bool(self._expect(_one_of(), "the end of the reply"))

    # Calls

    def _head(self) -> bool:
        suffix, later = self.spec.frame.suffix, self.calls.after_answer
        heads = (*self.heads, later) if self.heads and later else self.heads
        call = _one_of(call=heads).match(self.unread, partial=not self.final)
        # The answer's suffix may also be how a call begins.
        found = call or self._expect(_one_of(call=heads, end=(suffix,) if suffix else ()), "a call")
        if not found or found.partial:
            self.in_call = self.unread.strip() != marked_text.to_bytes(suffix)
            return False
        self.in_call = False
        return self._start_call(found) if call else self._go(ReplyParser._over, found.end())

    def _start_call(self, head: Any) -> bool:
        name = head["name"].decode(errors="replace")
        if name not in self.spec.by_alias:
            self.fail(f"The model called {name!r}, but the tools are {list(self.spec.by_alias)}.")
        before_name = self.unread[: head.start("name")].translate(None, b"\xff\xfe")
        self.on_head(head["name"], self.offset + len(before_name), self.state is ReplyParser._between_calls)
        self.tool, self.in_call, self.has_called = self.spec.by_alias[name], True, True
        self._go(self._start_arguments(self.calls.fields), head.end())
        self.on_call(head.groupdict().get("id"))
        return True

    def _arguments_read(self) -> bool:
        return self._go(ReplyParser._call_end) if self.calls.end.strip() else self._end_call()

    def _call_end(self) -> bool:
        found = self._expect(_one_of(end=(self.calls.end,)), "the end of the call")
        return bool(found) and self._end_call(found.end())

    def _end_call(self, length: int = 0) -> bool:
        self.in_call = False
        self.on_call_end()
        return self._go(ReplyParser._between_calls, length)

    def _between_calls(self) -> bool:
        again, finish = self.calls.again, self.calls.finish.strip()
        if self.spec.has_text_between_calls and self.calls.repeats_trigger:
            return self._go(ReplyParser._over)
        ways = _one_of(call=(again,) if again else (), finish=(finish,) if finish else ())
        found = self._expect(ways, "another call or the end of the reply")
        if not found:
            self.in_call = bool(self.unread.strip())
            return False
        self.in_call = False
        return (
            self._start_call(found)
            if found.groupdict().get("call")
            else self._go(ReplyParser._over, found.end())
        )


_SLOTS = {
    marked_text.NAME: "(?P<name>[\\w./\\-\\x80-\\xf7]++)(?=[^\\w./\\-\\x80-\\xf7])",
    marked_text.ID: "(?P<id>[\\w-]++)",
}


@lru_cache(1024)
def _one_of(**groups: tuple[str, ...]) -> Pattern:
    """Matches any of the texts, with any whitespace before and within it, as the group that lists it."""
    ways = (f"(?P<{group}>{'|'.join(map(_loose, texts))})" for group, texts in groups.items() if texts)
    return _compiled(rf"\s*+(?:{'|'.join(ways) or '(?!)'})")


@lru_cache(1024)
def _until(*texts: str, last: str = "", space: bool = False) -> Pattern:
    """Finds any of the texts, or `last` at the very end. With `space`, the whitespace before it too."""
    ways = [re.escape(text) for text in texts if text]
    if last:
        ways.append(rf"{re.escape(last)}\s*\Z")
    return _compiled(r"\s{0,16}" * space + f"(?:{'|'.join(ways) or '(?!)'})")


@lru_cache(1024)
def _field_start(syntax: Fields, keys: tuple[str, ...], first: bool) -> Pattern:
    """Matches up to the next value, or the `end` of the arguments."""
    joint, end = (syntax.first, syntax.empty) if first else (syntax.next, syntax.last)
    key = "|".join([*map(re.escape, sorted(keys, key=len, reverse=True)), KEY])
    before = f"(?P<text>{_loose(syntax.before_text)})|{_loose(syntax.before)}"
    return _compiled(rf"\s*+(?:(?P<end>{_loose(end)})|{_loose(joint)}\s*?(?P<key>{key})(?:{before}))")


@lru_cache(64)
def _structure(quote: str) -> Pattern:
    """Finds the next bracket, or the start of a string."""
    return _compiled(rf"[\[\]{{}}]|{'|'.join(map(re.escape, _quotes(quote)))}")


@lru_cache(64)
def _string_end(quote: bytes) -> Pattern:
    """Finds the closing quote, or an escape."""
    return regex.compile(regex.escape(quote) + (rb"|\\." if len(quote) == 1 else b""), regex.DOTALL)


_SCALAR = regex.compile(rb"[\w.+-]++(?=[^\w.+-])")


def _quotes(quote: str) -> Iterable[str]:
    return "'\"" if quote == "'" else [quote]


def _loose(text: str) -> str:
    parts = marked_text.with_gaps(text).lstrip(marked_text.GAP).split(marked_text.GAP)
    pattern = r"\s*+".join(re.escape(part.strip()) for part in parts)
    for slot, group in _SLOTS.items():
        pattern = pattern.replace(slot, group)
    return pattern


def _compiled(pattern: str) -> Pattern:
    return regex.compile(marked_text.to_bytes(pattern))
