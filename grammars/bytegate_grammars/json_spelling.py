r"""How JSON spells what a model means, where the model spells it otherwise.

    "Click "Save   ->  "Click \"Save        1,234  ->  1234        None  ->  null
    "C:\temp       ->  "C:\\temp            007    ->  7           31    ->  "31

Where bytes can mean two things, the prompt tells which: a model that goes on as the prompt does is copying.
These are proposals. Whoever uses one checks it against the constraint.
"""

import re
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from bytegate_grammars.json_text import BRACKET, JsonScan, between, dump_json

_CONTEXT = 16  # Bytes of a value that must stand in the prompt for it to count as a copy.
_LONGEST_QUOTATION = 400
_UNTIL_QUOTE = re.compile(rb'(?:[^"\\]|\\.?)*', re.DOTALL)
_ESCAPE = re.compile(
    rb'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}|(?:u[0-9a-fA-F]{0,3})?$)|(\\.?|[\x00-\x1f])', re.DOTALL
)
_STRUCTURE = re.compile(rb'"\s*(?:$|[}\]:]|,\s*(?:$|["{\[}\]]))')  # What may follow the end of a string.
_OPENER = re.compile(rb'[\s(\[=]"')
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?")
_LETTER, _DIGIT, _WORD_NEXT = map(re.compile, [rb"\w", rb"\d", rb" ?[\w\x80-\xff]"])
_ENDS = (b",", b"}", b"]", b"")
_WORDS = {b"none": b"null", b"null": b"null", b"nil": b"null", b"true": b"true", b"false": b"false"}


class Respelling(NamedTuple):
    """`text` in place of the JSON from byte `start` on. It is `exact` if nothing of the meaning is lost."""

    start: int
    text: bytes
    exact: bool = True
    is_hidden: bool = False  # The model should go on from its own spelling, or it would write that again.


class Speller:
    def __init__(self, prompt: bytes) -> None:
        self.prompt = prompt

    def respell(self, scan: JsonScan, meant: bytes, is_refused: bool) -> list[Respelling]:
        """Ways to write `meant` after the text so far. No bytes mean the end of the output."""
        if scan.inside in ("string", "key"):
            return self._in_string(scan, meant, is_refused)
        if not is_refused:
            return []
        return self._in_number(scan, meant) if scan.inside == "scalar" else self._at_value(scan.offset, meant)

    def is_ambiguous(self, scan: JsonScan, piece: bytes) -> bool:
        """Whether only the model's next token can tell if `piece` ends the value."""
        if scan.inside == "string":
            end = _quote_in(piece, scan.escaped)
            if end == len(piece):
                return False
            before = _plain(_tail(scan) + piece[:end])
            is_copy = self.goes_on(before + piece[end:], _WORD_NEXT)
            return is_copy or bool(_OPENER.fullmatch(before[-1:] + piece[end:]))
        if scan.inside == "scalar":
            return piece == b"," and self._is_grouped(scan, _value(scan))
        return piece.strip() == b'""' or (piece.strip(b" -") == b"0" and self._has_leading_zeros)

    def goes_on(self, text: bytes, how: re.Pattern[bytes] = _LETTER) -> bool:
        """Whether the prompt has `text`, and then what `how` matches."""
        at = self.prompt.find(text)
        while at >= 0 and not how.match(self.prompt, at + len(text)):
            at = self.prompt.find(text, at + 1)
        return at >= 0

    def held_from(self, scan: JsonScan) -> int:
        """The first byte that a respelling may yet replace."""
        if scan.inside == "scalar" or (scan.inside == "string" and self._is_quotation(scan, b"")):
            return scan.open.start
        return scan.offset - scan.escaped

    def _in_string(self, scan: JsonScan, meant: bytes, is_refused: bool) -> list[Respelling]:
        start = scan.offset - scan.escaped
        if not meant:
            return [Respelling(start, b"\\\\" * scan.escaped + b'"')]
        tail, text = _tail(scan).removesuffix(b"\\" * scan.escaped), b"\\" * scan.escaped + meant
        end = _quote_in(text, False)

        def escape(found: re.Match[bytes]) -> bytes:
            before = _plain(tail + text[: found.start()])
            is_text = self._is_backslash(before, text[found.start() : end])
            if found[0] == b"\\'" and not is_text:
                return b"'"
            return _escaped(found[0]) if found[1] or is_text else found[0]

        body, rest = _ESCAPE.sub(escape, text[:end]), text[end:]
        if rest and self._is_quote_text(scan, body[scan.escaped :], rest, is_refused):
            rest = re.split(rb'(?<=.)["\\}\]]', rest)[0]  # What follows is for the model to say again.
            if self._is_quotation(scan, body + b'"'):  # The model took the first mark for the string's own.
                whole = _value(scan)[1 : start - scan.open.start] + body
                return [Respelling(scan.open.start + 1, b'\\"' + whole + _escaped(rest))]
            return [Respelling(start, body + _escaped(rest))]
        if (written := body + (rest[:1] if is_refused else rest)) != text:
            return [Respelling(start, written)]
        if is_refused and text[:1] == b" ":  # A quote keeps the line breaks of its source.
            found = re.search(re.escape(_plain(tail)) + rb"(\s+)" + re.escape(text[1:]), self.prompt)
            if found and found[1] != b" ":
                return [Respelling(start, _escaped(found[1]) + text[1:])]
        cases = dict.fromkeys([text.lower(), text.title(), text.upper()]) if is_refused else ()
        return [Respelling(start, case, exact=False) for case in cases if case != text and b"\\" not in case]

    def _is_backslash(self, before: bytes, escape: bytes) -> bool:
        r"""Whether the prompt has a backslash here that is no escape, as in C:\new."""
        if escape[1:2] in b'"\\' or (line := self._line_before(before, escape)) is None:
            return False
        return not _is_in_quotes(line) or bool(re.search(rb'\b[A-Za-z]:(\\[^\\"]+)*$', line))

    def _is_quote_text(self, scan: JsonScan, body: bytes, rest: bytes, is_refused: bool) -> bool:
        before, written, line = _plain(_tail(scan) + body), _value(scan) + body, None
        if (
            re.search(rb"\w", before)
            and _OPENER.fullmatch(before[-1:] + b'"')
            and written + b'"' not in self.prompt
        ):
            line = self._line_before(before, rest)
        if line is not None and not _is_in_quotes(line):
            return True  # It opens a quotation in the prompt,
        if written.count(b'\\"') % 2 and (inner := written.rpartition(b'\\"')[2]):
            line = self._line_before(b'"' + _plain(inner), b'"')
            if line is not None and _is_in_quotes(line) and b'\\"' + inner not in self.prompt:
                return True  # or closes one that the value has opened.
        if not is_refused or _STRUCTURE.match(rest):
            return False
        is_copy = before + rest in self.prompt and re.search(rb"\w", rest)
        return bool(is_copy) or rest[1:2].isalnum() or rest[1:2] > b"\x7f"

    def _line_before(self, copied: bytes, rest: bytes) -> bytes | None:
        """The prompt's line up to the end of `copied`, where `rest` follows that."""
        at = self.prompt.rfind(copied + rest)
        return None if at < 0 else self.prompt[self.prompt.rfind(b"\n", 0, at) + 1 : at + len(copied)]

    def _is_quotation(self, scan: JsonScan, more: bytes) -> bool:
        """Whether the string so far, its opening mark included, stands in the prompt."""
        is_short = 1 < scan.offset - scan.open.start + len(more) - more.endswith(b'"') < _LONGEST_QUOTATION
        return is_short and _value(scan) + more in self.prompt

    def _at_value(self, start: int, meant: bytes) -> list[Respelling]:
        word = meant.lstrip(b" ")
        space = meant.removesuffix(word)
        if word.lower() in _WORDS:
            return [Respelling(start, space + _WORDS[word.lower()])]
        if word in (b".", b"-."):
            return [Respelling(start, space + word[:-1] + b"0.")]
        if word.startswith(b'""') and _WORD_NEXT.match(word, 2) and word[1:] in self.prompt:
            return [Respelling(start, space + b'"' + _escaped(word[1:]))]
        if word.startswith(b"[") and not word.strip(b'["'):  # One list too many.
            return [Respelling(start, space + text) for text in (b'["', b'"') if text != word]
        return [Respelling(start, space + b'"')] if _WORD_NEXT.match(word) else []

    def _in_number(self, scan: JsonScan, meant: bytes) -> list[Respelling]:
        start, text = scan.open.start, _value(scan) + meant
        if (found := re.fullmatch(rb"(-?)0+(\d+)", text)) and self._has_leading_zeros:
            return [Respelling(start, found[1] + found[2], is_hidden=True)]
        if (found := re.fullmatch(rb"(-?\d+),(\d*)", text)) and self._is_grouped(scan, found[1]):
            return [Respelling(start, found[1] + found[2], is_hidden=True)]
        if not (number := _NUMBER.match(_value(scan))):
            return []
        # The number is over, and no other digit may take the place of what the model wanted.
        rest = text[number.end() :].lstrip()
        goes_on = rest[:1].isdigit() or self.goes_on(text, _DIGIT)
        exact = rest[:1] in b",}]" or not (goes_on or scan.open.depth > 1)
        is_counted = scan.open.parent.first == BRACKET and rest[:1] in (
            b",",
            b"]",
        )  # It tells if more items come.
        ways = [
            Respelling(start + number.end(), end, end == rest[:1] if is_counted else exact) for end in _ENDS
        ]
        # Out of bounds, only an exponent that the model never meant could save it.
        shorter = (start + size for size in range(number.end() - 1, 0, -1) if _NUMBER.fullmatch(text[:size]))
        ways += [Respelling(cut, end, exact=False) for cut in islice(shorter, 24) for end in _ENDS]
        return ways + [
            Respelling(start, b"0." + number[0] + end, exact=False) for end in _ENDS if number[0].isdigit()
        ]

    def _is_grouped(self, scan: JsonScan, digits: bytes) -> bool:
        return scan.open.parent.first != BRACKET and digits.lstrip(b"-") in self._groups

    @cached_property
    def _groups(self) -> set[bytes]:
        """The digits before each comma of a number such as 1,234,567."""
        numbers = (
            each.split(b",") for each in re.findall(rb"(?<![\d,])\d{1,3}(?:,\d{3})+(?!\d)", self.prompt)
        )
        return {b"".join(groups[:count]) for groups in numbers for count in range(1, len(groups))}

    @cached_property
    def _has_leading_zeros(self) -> bool:
        return bool(re.search(rb"(?<![\d.])0\d", self.prompt))


def _is_in_quotes(line: bytes) -> bool:
    return re.sub(rb'\\[\\"]', b"", line).count(b'"') % 2 == 1


def _quote_in(text: bytes, escaped: bool) -> int:
    """Where the first quotation mark without a backslash is, or else the length."""
    found = _UNTIL_QUOTE.match(text, escaped)
    return found.end() if found else len(text)


def _value(scan: JsonScan) -> bytes:
    return between(scan.text, scan.open.start, scan.offset).encode()


def _tail(scan: JsonScan) -> bytes:
    text = between(scan.text, max(scan.open.start + 1, scan.offset - _CONTEXT), scan.offset)
    return text.lstrip("\ufffd").encode()


def _plain(written: bytes) -> bytes:
    """The usual escapes undone."""
    return re.sub(rb'\\(["\\nt])', lambda found: {b"n": b"\n", b"t": b"\t"}.get(found[1], found[1]), written)


def _escaped(text: bytes) -> bytes:
    return dump_json(text.decode("latin-1"))[1:-1].encode("latin-1")
