"""Parsing one call's arguments, in any syntax, into JSON text that grows with them."""

from bytegate_grammars.toolcalls import patterns, wire
from bytegate_grammars.toolcalls.parameters import Value, parameters_of
from bytegate_grammars.toolcalls.scanner import Scanner, Step
from bytegate_grammars.toolcalls.syntax import Fields, Notation
from bytegate_grammars.toolcalls.tools import Tool
from bytegate_grammars.toolcalls.values import escaped, from_raw, translate

_LONGEST_WORD = len("false")


class ArgumentsParser(Scanner):
    tool: Tool
    value: Value
    arguments: bytes  # As JSON, so far.
    key: str | None

    def on_stretch(self, is_json: bool, is_streamed: bool) -> None:
        """A key or a value begins. Its JSON may be its own bytes, and may come before its end."""

    def on_arguments(self, data: bytes) -> None: ...
    def on_value(self, text: bytes) -> None: ...
    def on_arguments_end(self) -> None: ...

    def _arguments_read(self) -> bool:
        raise NotImplementedError

    def _start_arguments(self, fields: Fields | None) -> Step:
        self._fields, self._notation = fields, fields.notation if fields else Notation()
        self.key, self.arguments = None, b""
        return ArgumentsParser._field if fields else ArgumentsParser._value

    def _field(self) -> bool:
        fields, parameters, is_first = self._fields, parameters_of(self.tool), not self.arguments
        assert fields
        found = self._expect(patterns.field(fields, tuple(parameters.values), is_first), "an argument")
        if not found:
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
            return self._start_raw(fields.after, is_declared or self.value.kinds == {"text"})
        return self._go(ArgumentsParser._value)

    # A value in the notation

    def _value(self) -> bool:
        if not self._skip_space():
            return False
        quote, first = self._notation.quote, self.unread[:1]
        if len(quote) > 1 and (found := patterns.until(quote).match(self.unread, partial=True)):
            return not found.partial and self._start_raw(quote, True, found.end())
        is_nested = first in b"[{\"'"
        self._written, self._depth, self._quote = b"", 0, b""
        self._is_streamed = is_nested and self._notation.is_json
        self.on_stretch(self._is_streamed, self._is_streamed)
        return self._go(ArgumentsParser._nested if is_nested else ArgumentsParser._scalar)

    def _scalar(self) -> bool:
        found = self._expect(patterns.SCALAR, "a value")
        return bool(found) and self._keep(found.end()) and self._end_value()

    def _nested(self) -> bool:
        pattern = (
            patterns.string_end(self._quote) if self._quote else patterns.structure(self._notation.quote)
        )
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
            self._add(wire.to_bytes(translate(wire.from_bytes(self._written), self._notation)))
        if not self._fields:
            self.on_arguments_end()
            return self._arguments_read()
        self.on_value(self.arguments[self._start :])
        return self._go(ArgumentsParser._field_end if self._fields.after else ArgumentsParser._field)

    def _field_end(self) -> bool:
        assert self._fields
        found = self._expect(patterns.one_of(end=(self._fields.after,)), "the end of the argument")
        return bool(found) and self._go(ArgumentsParser._field, found.end())

    # A value without escapes, which may have to end before it is known to be a string

    def _start_raw(self, closer: str, is_text: bool, skip: int = 0) -> bool:
        self._written, self._closer, self._is_streamed = b"", patterns.until(closer), is_text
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
                wire.to_bytes(from_raw(wire.from_bytes(self._written), self._notation, self.value.accepts))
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
