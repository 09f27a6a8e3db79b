r"""How JSON spells what a model means, where the model spells it otherwise.

    "Click "Save   ->  "Click \"Save        1,234  ->  1234        None  ->  null
    "C:\temp       ->  "C:\\temp            007    ->  7           31    ->  "31

Where bytes can mean two things, the prompt tells which: a model that goes on as the prompt does is copying.
Valid JSON is respelled only on such evidence. These are proposals, to be checked against the constraint.
"""

import re
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from bytegate_grammars.json_text import BRACKET, JsonScan, between, dump_json

_CONTEXT = 16  # Bytes of a value that must stand in the prompt for it to count as a copy.
_LONGEST_QUOTATION = 400
_ENDS = (b",", b"}", b"]", b"")
_WORDS = {b"none": b"null", b"null": b"null", b"nil": b"null", b"true": b"true", b"false": b"false"}
_UNESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}

_LETTER, _DIGIT, _WORD_NEXT = map(re.compile, [rb"\w", rb"\d", rb" ?[\w\x80-\xff]"])
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(rb"(?<![\d,])\d{1,3}(?:,\d{3})+(?!\d)")
_UNTIL_QUOTE = re.compile(rb'(?:[^"\\]|\\.?)*', re.DOTALL)
# An escape that is valid so far, or else as a group what needs one.
_ESCAPE = re.compile(
    rb'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}|(?:u[0-9a-fA-F]{0,3})?$)|(\\.?|[\x00-\x1f])', re.DOTALL
)
_STRUCTURE = re.compile(rb'"\s*(?:$|[}\]:]|,\s*(?:$|["{\[}\]]))')  # What may follow the end of a string.
_OPENER = re.compile(rb'[\s(\[=]"')
_OPEN_QUOTATION = re.compile(rb'(?:^"|[\s(\[=]|\\[nt])\\"([\w\x80-\xff][^"]*)$')  # In a JSON string.
# A line up to inside a string of JSON or of Python. An apostrophe opens none.
_IN_LITERAL = re.compile(
    rb"""(?:[^"']|(?<=\w)'|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')*+["'](.*)""", re.DOTALL
)
_DRIVE_PATH = rb'[A-Za-z]:(?:\\[^\\"]+)*$'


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
            return self._in_string(scan, meant, is_refused) + (self._near(scan, meant) if is_refused else [])
        if not is_refused:
            return []
        return self._in_number(scan, meant) if scan.inside == "scalar" else self._at_value(scan.offset, meant)

    def is_ambiguous(self, scan: JsonScan, piece: bytes) -> bool:
        """Whether only the model's next token can tell if `piece` ends the value."""
        if scan.inside == "scalar":
            return piece == b"," and self._is_grouped(scan, _value(scan))
        if scan.inside != "string":
            return piece.strip() == b'""' or (piece.strip(b" -") == b"0" and self._has_leading_zeros)
        body, rest = _split_at_quote(piece, scan.escaped)
        before = _plain(_tail(scan) + body)
        return bool(
            rest and (_OPENER.fullmatch(before[-1:] + rest) or self.goes_on(before + rest, _WORD_NEXT))
        )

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

    def _line(self, copied: bytes, rest: bytes) -> tuple[bytes, bytes] | None:
        """The prompt's last line that has `copied` and then `rest`, cut between the two."""
        if (at := self.prompt.rfind(copied + rest)) < 0:
            return None
        start, cut = self.prompt.rfind(b"\n", 0, at) + 1, at + len(copied)
        return self.prompt[start:cut], self.prompt[cut : cut + _LONGEST_QUOTATION].partition(b"\n")[0]

    # Strings

    def _in_string(self, scan: JsonScan, meant: bytes, is_refused: bool) -> list[Respelling]:
        start, pending = scan.offset - scan.escaped, b"\\" * scan.escaped
        if not meant:
            return [Respelling(start, pending * 2 + b'"')]
        if scan.offset - scan.open.start == 3 and _tail(scan) == rb"\\" and self._is_server(meant):
            return [Respelling(start, rb"\\" + meant)]
        body, rest = _split_at_quote(pending + meant)
        body = self._with_escapes(_tail(scan).removesuffix(pending), body)
        if not (rest and self._is_quote_text(scan, body[scan.escaped :], rest, is_refused)):
            written = body + (rest[:1] if is_refused else rest)
            return [Respelling(start, written)] if written != pending + meant else []
        rest = _escaped(re.split(rb'(?<=.)["\\}\]]', rest)[0])  # What follows is for the model to say again.
        if self._is_quotation(scan, body + b'"'):  # The model took the first mark for the string's own.
            so_far = _value(scan)[1:].removesuffix(pending)
            return [Respelling(scan.open.start + 1, rb"\"" + so_far + body + rest)]
        return [Respelling(start, body + rest)]

    def _near(self, scan: JsonScan, meant: bytes) -> list[Respelling]:
        """For text that a quote, a list of options or a format refuses."""
        if scan.escaped or not meant or b"\\" in meant:
            return []
        word, tail = meant.lstrip(), _tail(scan)
        if tail and word != meant:  # A quote keeps the line breaks of its source.
            found = re.search(re.escape(_plain(tail)) + rb"(\s+)" + re.escape(word), self.prompt)
            if found and found[1].strip(b" ") and found[1] + word != meant:
                return [Respelling(scan.offset, _escaped(found[1]) + word)]
        cases = dict.fromkeys([meant.lower(), meant.title(), meant.upper()])
        ways = [Respelling(scan.offset, case, exact=False) for case in cases if case != meant]
        if re.fullmatch(rb"\d{0,2}", tail) and len(tail + meant) > 1:  # 7 July 2021 must begin with its year.
            date = rb"(?<![\w./-])" + re.escape(tail + meant) + rb"[\w ./,-]{0,14}?(?<!\d)(\d{4})(?!\d)"
            if len(years := set(re.findall(date, self.prompt))) == 1:
                ways.append(Respelling(scan.open.start + 1, years.pop() + b"-", exact=False))
        return ways

    def _with_escapes(self, tail: bytes, body: bytes) -> bytes:
        def escape(found: re.Match[bytes]) -> bytes:
            if self._is_backslash(_plain(tail + body[: found.start()]), body[found.start() :]):
                return _escaped(found[0])
            return b"'" if found[0] == rb"\'" else _escaped(found[0]) if found[1] else found[0]

        return _ESCAPE.sub(escape, body)

    def _is_backslash(self, before: bytes, escape: bytes) -> bool:
        r"""Whether the prompt has a backslash here that is no escape, as in C:\new and \times."""
        is_telling = before.strip() or escape[1:2] in b"bf" or escape[2:3].isalpha()
        if escape[1:2] in b'"\\' or not is_telling or not (line := self._line(before, escape)):
            return False
        left, right = line
        is_word = not re.match(rb"\\(?:[nrtu](?![a-z])|u[0-9a-fA-F]{4})", right)
        if literal := _IN_LITERAL.match(left):
            return is_word and bool(re.match(_DRIVE_PATH, literal[1]))
        if re.search(rb"(?<![\w\\])" + _DRIVE_PATH, left):
            return True
        if (
            escape[1:2] == b"n" and left[-1:] not in b" $({"
        ):  # "one\ntwo" is two lines, and "a\new.py" a path.
            return is_word and bool(
                re.search(rb"\\[^n]|\\n\w*\.\w", b"".join(left.split()[-1:] + right.split()[:1]))
            )
        return is_word

    def _is_server(self, name: bytes) -> bool:
        r"""Whether two backslashes that open a string are two in the prompt too, as in \\server\share."""
        line = self._line(b"", rb"\\" + name) if name[:1].isalnum() else None
        if line is None or line[0].endswith(b"\\") or _IN_LITERAL.match(line[0]):
            return False
        return bool(re.match(rb"\\\\[\w.$-]+\\\w", line[1]))

    def _is_quote_text(self, scan: JsonScan, body: bytes, rest: bytes, is_refused: bool) -> bool:
        """Whether the quotation mark that begins `rest` belongs to the value, and does not end it."""
        before, written = _plain(_tail(scan) + body), _value(scan) + body
        if _LETTER.search(before) and _OPENER.fullmatch(before[-1:] + b'"'):
            line = self._line(before, rest) if written + b'"' not in self.prompt else None
            if line and not _is_in_quotes(line[0]) and re.match(rb'"[^\s,:;)\]}"].*"', line[1]):
                return True  # It opens a quotation in the prompt,
        if written.count(rb"\"") % 2 and (opened := _OPEN_QUOTATION.search(written)):
            line = self._line(b'"' + _plain(opened[1]), b'"')
            is_escaped = any(mark in self.prompt for mark in (rb"\"" + opened[1], b'""' + _plain(opened[1])))
            if line and _is_in_quotes(line[0]) and not is_escaped:
                return True  # or closes one that the value has opened.
        if not is_refused or _STRUCTURE.match(rest):
            return False
        is_copy = before + rest in self.prompt and _LETTER.search(rest)
        return bool(is_copy) or rest[1:2].isalnum() or rest[1:2] > b"\x7f"

    def _is_quotation(self, scan: JsonScan, more: bytes) -> bool:
        """Whether the string so far, its opening mark included, stands in the prompt."""
        size = scan.offset - scan.open.start + len(more.removesuffix(b'"'))
        return 1 < size < _LONGEST_QUOTATION and _value(scan) + more in self.prompt

    # Words and numbers

    def _at_value(self, start: int, meant: bytes) -> list[Respelling]:
        word = meant.lstrip(b" ")
        if word.lower() in _WORDS:
            texts = [_WORDS[word.lower()]]
        elif word in (b".", b"-."):
            texts = [word[:-1] + b"0."]
        elif word.startswith(b'""') and _WORD_NEXT.match(word, 2) and word[1:] in self.prompt:
            texts = [b'"' + _escaped(word[1:])]
        elif word.startswith(b"[") and not word.strip(b'["'):  # One list too many.
            texts = [text for text in (b'["', b'"') if text != word]
        elif word in (b"-", b"+", b"$") and self.goes_on(word, _DIGIT):  # A number, for a string.
            texts = [b'"' + word]
        else:
            texts = [b'"'] if _WORD_NEXT.match(word) else []
        return [Respelling(start, meant.removesuffix(word) + text) for text in texts]

    def _in_number(self, scan: JsonScan, meant: bytes) -> list[Respelling]:
        start, text = scan.open.start, _value(scan) + meant
        if (found := re.fullmatch(rb"(-?)0+(\d+)", text)) and self._has_leading_zeros:
            return [Respelling(start, found[1] + found[2], is_hidden=True)]
        if (found := re.fullmatch(rb"(-?\d+),(\d*)", text)) and self._is_grouped(scan, found[1]):
            return [Respelling(start, found[1] + found[2], is_hidden=True)]
        if not (number := _NUMBER.match(_value(scan))):
            return []
        # The number is over, and no other digit may take the place of what the model wanted.
        after = text[number.end() :].lstrip()[:1]
        if scan.open.parent.first == BRACKET and after in (b",", b"]"):  # That tells if more items come.
            exact = [after]
        else:
            is_cut = after.isdigit() or scan.open.depth > 1 or self.goes_on(text, _DIGIT)
            exact = [] if is_cut and after not in b",}]" else list(_ENDS)
        ways = [Respelling(start + number.end(), end, end in exact) for end in _ENDS]
        # Out of bounds, only an exponent that the model never meant could save it.
        shorter = (size for size in range(number.end() - 1, 0, -1) if _NUMBER.fullmatch(text[:size]))
        others = [(start + size, b"") for size in islice(shorter, 24)]
        others += [(start, b"0." + number[0])] if number[0].isdigit() else []
        return ways + [Respelling(at, digits + end, exact=False) for at, digits in others for end in _ENDS]

    def _is_grouped(self, scan: JsonScan, digits: bytes) -> bool:
        is_apart = self._groups.get(digits.lstrip(b"-"))
        return is_apart is not None and (is_apart or scan.open.parent.first != BRACKET)

    @cached_property
    def _groups(self) -> dict[bytes, bool]:
        """The digits before each comma of 1,234,567. With them, whether it is surely not three items."""
        groups: dict[bytes, bool] = {}
        for found in _GROUPED.finditer(self.prompt):
            start, end = found.span()
            before, after = self.prompt[max(start - 8, 0) : start], self.prompt[end : end + 8]
            is_apart = re.search(rb"(?:\$|\d[,;] |\d and )$", before) or re.match(rb"(?:[,;]| and) \d", after)
            parts = found[0].split(b",")
            groups |= {b"".join(parts[:count]): bool(is_apart) for count in range(1, len(parts))}
        return groups

    @cached_property
    def _has_leading_zeros(self) -> bool:
        return bool(re.search(rb"(?<![\d.])0\d", self.prompt))


def _is_in_quotes(line: bytes) -> bool:
    return re.sub(rb'\\[\\"]', b"", line).count(b'"') % 2 == 1


def _split_at_quote(text: bytes, escaped: bool = False) -> tuple[bytes, bytes]:
    """Before the first quotation mark that has no backslash, and from there on."""
    end = found.end() if (found := _UNTIL_QUOTE.match(text, escaped)) else len(text)
    return text[:end], text[end:]


def _value(scan: JsonScan) -> bytes:
    return between(scan.text, scan.open.start, scan.offset).encode()


def _tail(scan: JsonScan) -> bytes:
    text = between(scan.text, max(scan.open.start + 1, scan.offset - _CONTEXT), scan.offset)
    return text.lstrip("\ufffd").encode()


def _plain(written: bytes) -> bytes:
    """The usual escapes undone."""
    return re.sub(rb'\\(["\\nrt])', lambda found: _UNESCAPED.get(found[1], found[1]), written)


def _escaped(text: bytes) -> bytes:
    return dump_json(text.decode("latin-1"))[1:-1].encode("latin-1")
