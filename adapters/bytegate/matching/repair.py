r"""Working out what a model means, once the mask has refused its favourite token.

    ["a","b     ->  ["a", "b        {"n": 1,234}  ->  {"n": 1234}        {"n": None  ->  {"n": null
    "Click "Sa  ->  "Click \"Sa     150, if le=120  ->  120              [1, 2, 1]   ->  [1, 2], for a set

The refused token begins a lookahead. Our own loop makes that longer until its meaning is clear. A host's
loop has only its first token, and cannot go back.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from bytegate.matching import readings
from bytegate.matching.masks import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.places import JsonFollower, Place, has_open_quotation
from bytegate.matching.rewriting import BLANKS, Lookahead, Repair, Rewriter, before_comma, spell_exactly
from bytegate.vocab.table import TokenKind
from bytegate_grammars.json_text import BRACE, BRACKET, JsonScan, OpenValue, Path, Rope
from bytegate_grammars.quotes import Quoting, Source
from bytegate_grammars.schema.domains import Array

Attempts = Iterator[list[Repair]]  # The most faithful first. Each has a repair for each reading, or none.

_WORDS = {b"none": b"null", b"null": b"null", b"nil": b"null", b"true": b"true", b"false": b"false"}
_LONGEST_DATE, _LONGEST_PATH = 32, 256  # Bytes.
_LONGEST_CLOSING = 48  # Bytes of the brackets and tags that end a call.
_MOST_REPEATS = 24  # More than a container has members. A model that repeats more has nothing new to say.
_MOST_SPELLINGS = 8  # Of one quote. Only the schema's own limits can refuse one.
_OUT_OF_REACH = 1e4  # In logits. Not a ban, since the constraint may leave no other way.

_UNTIL_QUOTE = re.compile(rb'(?:[^"\\]|\\.?)*', re.DOTALL)
_LAST_WORD = re.compile(rb"\S*\Z")
_DATE_START = re.compile(rb"(?:\d|[A-Z][a-z]*\b)[\w ,./:-]*")
# What may follow a string, by the first byte of the container around it.
_AFTER_STRING = {
    BRACE: re.compile(rb'\s*(?:\}|,\s*["}])'),
    BRACKET: re.compile(rb'\s*(?:\]|,\s*(?:[\]\["{\d-]|true|false|null))'),
    0: re.compile(rb" *[}\n]"),
}


class Repairer:
    """For one output."""

    def __init__(self, follower: JsonFollower) -> None:
        self._follower, constraint = follower, follower.constraint
        self._quoting = constraint if isinstance(constraint, Quoting) else None
        self._source = self._quoting.source if self._quoting else None
        self._repeats = Counter[int]()  # How many were left out, by where their container begins.

    def repairs(self, matcher: Matcher, text: bytes, lookahead: Lookahead, floor: int) -> list[Repair]:
        """One for each reading of `lookahead` after the output `text`. The first `floor` tokens stay.

        Raises `Unclear`, unless the lookahead is final.
        """
        return next(filter(None, self._attempts(Rewriter(matcher, text, lookahead, floor))), [])

    def without_wrong_turns(self, matcher: Matcher, text: bytes, refused: int, logits: Logits) -> Logits:
        """The logits for the mask to choose from, where a refusal has no repair.

        Prose is never taken for the start of a call, nor a line break after `[` for an empty list.
        """
        if matcher.table.pieces[refused].isspace() and text.endswith((b"[", b"{")):
            turns: Sequence[bytes] = [b"]", b"}"]
        elif self._follower.at(text) is None and not matcher.table.kinds[refused]:
            turns = self._follower.constraint.call_openings
        else:
            return logits
        if turns:
            logits, ids = logits.copy(), np.flatnonzero(matcher.mask()[: len(logits)])
            for token in ids[np.argsort(-logits[ids])[:64]].tolist():
                piece = matcher.table.pieces[token].strip()
                if piece and any(piece.startswith(turn) or turn.startswith(piece) for turn in turns):
                    logits[token] -= _OUT_OF_REACH
        return logits

    def may_force_typography(self, text: bytes) -> bool:
        """Whether the text that a quote is forced to go on with may not be how the model would write it."""
        if not (
            self._source and (self._source.has_broken_words or text.endswith((rb"\n", rb"\r", rb"\t", b" ")))
        ):
            return False
        return bool((place := self._follower.at(text)) and place.is_quote)

    def settled(self, text: bytes) -> int:
        """How many bytes of the output no repair will take back."""
        held = self._follower.unsure_end(text) or len(text)
        if (place := self._follower.at(text[:held])) is None:
            return held
        scan, value = place.scan, place.scan.open
        start = place.start_of(value)
        if scan.inside == "scalar" or (
            scan.inside == "string" and place.has_format and (held - start < _LONGEST_DATE or place.is_quote)
        ):
            held = start
        elif scan.inside == "string":
            held = _start_of_path(text[:held], start)
            if place.part.closing:
                held = min(held, max(start, len(text) - _LONGEST_CLOSING))
        else:
            held = before_comma(text, held)
        while value.parent is not None:
            if value.parent.closed and (value.is_key or place.is_set(value.parent)):
                held = before_comma(text, place.start_of(value))
            value = value.parent
        return held

    def _attempts(self, out: Rewriter) -> Attempts:
        if (place := self._follower.at(out.text)) is None:
            yield from _in_text(out)
            return
        yield self._without_repeat(out, place)
        if place.scan.inside in ("string", "key"):
            yield from self._in_string(out, place)
            return
        yield _with_comma(out, place)
        if place.scan.inside == "scalar" and place.scan.open.first in b"-0123456789":
            yield from _in_number(out, place)
        else:
            yield from _in_layout(out)
            unsure = self._follower.unsure_end(out.text)
            if unsure and (inner := self._follower.at(out.text[:unsure])):
                yield from (
                    self._in_string(out, inner) if inner.scan.inside == "string" else _in_number(out, inner)
                )
            elif place.scan.inside == "between":
                yield from _in_number(out, place)
                yield from _in_word(out, place)

    def _in_string(self, out: Rewriter, place: Place) -> Attempts:
        opening, marker, table = place.start_of(place.scan.open), out.lookahead.marker, out.matcher.table
        start = _start_of_path(out.text[: place.end], opening)
        raw = out.text[start:] + out.lookahead.text
        if marker is not None and table.kinds[marker] == TokenKind.USER_DEFINED:
            raw, marker = raw + table.pieces[marker], None  # In a string, a tag such as <think> is text.
        if marker is not None and place.part.closing:
            yield _before_end_of_call(out, place, b"" if marker in table.eos_ids else table.pieces[marker])

        def written(value: bytes, rest: bytes, is_whole: bool = True) -> list[Repair]:
            """`rest` is empty, or begins with the closing mark."""
            value += rest[:1]
            found = out.write(start, value, rest[1:], is_changed=not raw.startswith(value))
            return [each._replace(is_whole=each.is_whole and is_whole) for each in found]

        body, rest = first, after_first = _split_at_quote(raw)
        while rest and _is_text(out.lookahead, place, out.text[opening:start] + body, rest[1:]):
            more, rest = _split_at_quote(rest[1:])
            body += rb"\"" + more
        if marker is not None and not rest:  # The model stops inside the string.
            body, rest = body + b"\\" * place.scan.escaped, b'"'

        # After a stray backslash the model reads our spelling, and so it escapes the next one by itself.
        has_stray = readings.has_stray_backslash(body)
        if has_stray and (path := readings.WINDOWS_PATH.search(body)):
            out.lookahead.read_on_if(path.end() == len(raw))
            before, _, after = map(readings.with_valid_escapes, body.partition(path[0]))
            yield written(before + readings.escaped(path[0]) + after, rest, is_whole=False)
        yield written(readings.with_valid_escapes(body), rest, is_whole=not has_stray)
        if self._source and place.scan.inside == "string":
            yield written(readings.escaped(first), after_first, is_whole=False)  # The source has C:\temp.
        if self._source and place.is_quote:
            yield from _as_in_source(
                self._source, out, opening + 1, out.text[opening + 1 : start] + body, rest
            )
        if place.has_format:
            yield _in_format(out, opening)
        for case in () if b"\\" in first else dict.fromkeys([first.lower(), first.title(), first.upper()]):
            yield written(case, after_first)
        yield written(readings.with_valid_escapes(first), after_first, is_whole=False)

    def _without_repeat(self, out: Rewriter, place: Place) -> list[Repair]:
        """Leaves out a member that a set, an object or a list of quotes cannot have again."""
        whole, value = out.text + out.lookahead.text, place.scan.open
        if place.scan.inside == "between" and (member := re.match(rb"[,\s]*[^,\s\]}]", out.lookahead.text)):
            value = place.scan.after(member[0]).open
        while (container := value.parent) is not None:
            is_set = place.is_set(container)
            if container.closed and (is_set or value.is_key or self._may_list_quotes(place, container)):
                start = place.start_of(value)
                comma = before_comma(whole, start)
                earlier = whole[place.start_of(container) : comma]
                quoting = self._quoting if self._quoting and self._quoting.is_answer(place.part) else None
                size = _size_of_repeat(out.lookahead, earlier, whole[start:], quoting, container.path)
                if size and comma <= len(out.text):
                    rest = whole[start + size :]
                    out.lookahead.read_on_if(not rest.strip())
                    self._repeats[place.start_of(container)] += 1
                    is_looping = self._repeats[place.start_of(container)] > _MOST_REPEATS + container.closed
                    # If none of the rest fits, the model is back where it was, and writes the same again.
                    if is_looping or (rest.strip() and not out.lay_out(comma, rest)):
                        found = out.write(comma, b"]" if container.first == BRACKET else b"}")
                        return [
                            each._replace(is_whole=False, overruled=True, leaves_out=True) for each in found
                        ]
                    found = out.write(comma, b"", rest)
                    return [each._replace(overruled=not is_set, leaves_out=True) for each in found]
            value = container
        return []

    def _may_list_quotes(self, place: Place, container: OpenValue) -> bool:
        domains = place.domains(container.path) if self._source and container.first == BRACKET else []
        return any(isinstance(each, Array) and not each.prefix for each in domains)


def follows_lone_space(matcher: Matcher) -> bool:
    """A space is part of the next token unless that is a digit, so the model is about to write a number."""
    return bool(matcher.tokens) and matcher.table.pieces[matcher.tokens[-1]] == b" "


def _in_text(out: Rewriter) -> Attempts:
    """Outside JSON, only white space and the marks between a number's thousands are repaired."""
    if digits := re.search(rb"\d+\Z", out.text[-_LONGEST_DATE:]):
        number = readings.find_number(digits[0] + out.lookahead.text, in_array=False)
        out.lookahead.read_on_if(number.may_go_on)
        for whole in filter(str.isdigit, readings.read_digits(number.digits)):
            if len(number.text) > len(digits[0]) and whole.encode().startswith(digits[0]):
                yield out.write(len(out.text) - len(digits[0]), whole.encode(), number.after)
    out.lookahead.read_on_if(out.lookahead.text.isspace())
    yield out.lay_out(len(out.text), out.lookahead.text)
    if out.text and out.lookahead.text[:1].isspace() and out.matcher.can_stop:
        yield [Repair(len(out.matcher.tokens), [min(out.matcher.table.eos_ids)])]


def _before_end_of_call(out: Rewriter, place: Place, marker: bytes) -> list[Repair]:
    """Closes a string that the model left open before it ended the call, as in `"a}}</tool_call>`."""
    closers, value = b"", place.scan.open.parent
    while value.parent is not None:
        closers, value = closers + (b"}" if value.first == BRACE else b"]"), value.parent
    brackets, bracket, tags = (closers + place.part.closing).translate(None, BLANKS).partition(b"<")
    gap = rb"(?:\s|\\[nrt])*"
    pattern = b"(?:%s)" % b"".join(gap + re.escape(bytes([byte])) for byte in brackets)
    if tags:  # Then the brackets may be missing too. A control token ends the text at the first tag.
        pattern += b"?" + gap + re.escape(bracket + tags.partition(b">")[0]) + rb">(?:%s<[^<>]+>)*" % gap
    start = max(place.start_of(place.scan.open) + 1, len(out.text) - _LONGEST_CLOSING)
    found = re.compile(pattern + gap + rb"\Z").search(out.text + out.lookahead.text + marker, start)
    if not found or found.start() > len(out.text):
        return []
    return [each._replace(is_whole=False) for each in out.write(found.start(), b'"', brackets)]


def _with_comma(out: Rewriter, place: Place) -> list[Repair]:
    """Where only white space parts two members."""
    container = place.scan.open if place.scan.inside == "between" else place.scan.open.parent
    rest = b" " * out.text[-1:].isspace() + out.lookahead.text
    if not (container.parent and rest[:1].isspace() and spell_exactly(out.matcher, b",")):
        return []
    out.lookahead.read_on_if(rest.isspace())
    begins_member = re.match(rb'\s+[-\d"{\[]' if container.first == BRACKET else rb'\s+"', rest)
    return out.write(len(out.text), b",", out.lookahead.text) if begins_member else []


def _in_layout(out: Rewriter) -> Attempts:
    end, comma, lookahead = len(out.text), before_comma(out.text, len(out.text)), out.lookahead.text
    out.lookahead.read_on_if(lookahead.isspace())
    yield out.lay_out(end, lookahead)
    if lookahead.isspace() and comma == end and not out.text.endswith((b"[", b"{")):
        # People put white space before a closing bracket, and never before a comma.
        yield out.lay_out(end, b"]") or out.lay_out(end, b"}")
    if lookahead.lstrip().startswith((b"]", b"}")) and b"," in out.text[comma:]:
        yield out.lay_out(comma, lookahead)


def _in_word(out: Rewriter, place: Place) -> Attempts:
    """Where a value must begin: one of Python's words, or a string without its opening mark."""
    if not (word := re.match(rb"\s*([\w\x80-\xff']+)(.*)", out.lookahead.text, re.DOTALL)):
        return
    lower, after = word[1].lower(), word[2]
    out.lookahead.read_on_if(not after and any(known.startswith(lower) for known in _WORDS.keys() - {lower}))
    if lower in _WORDS:
        yield out.write(len(out.text), _WORDS[lower], after)
    if place.scan.open.parent:  # At the very start, a word begins a sentence about the value.
        yield [each._replace(is_whole=False) for each in out.write(len(out.text), b'"')]


def _in_number(out: Rewriter, place: Place) -> Attempts:
    is_begun = place.scan.inside == "scalar"
    start = place.start_of(place.scan.open) if is_begun else place.end
    container = place.scan.open.parent if is_begun else place.scan.open
    number = readings.find_number(out.text[start:] + out.lookahead.text, in_array=container.first == BRACKET)
    out.lookahead.read_on_if(number.may_go_on)
    if not number.text:
        return
    # A unit or a remark may stand between the number and what follows it.
    rest = re.sub(rb"\A[^,}\]\n]+", b"", number.after) if container.parent else number.after.lstrip(b".eE+-")
    repairs = []
    for reading in number.readings(place.domains()):
        for spelling, is_same in readings.spellings(reading, place.domains()):
            if found := out.write(start, spelling, rest, is_changed=spelling != number.text, is_number=True):
                is_overruled = found[0].overruled or number.is_cut or not is_same
                whole_part = re.sub(r"(?<=\.).*", "", reading).encode()  # Any decimal would do.
                telling = out.text[:start].rstrip() + b" " * bool(start) + whole_part
                repairs.append(found[0]._replace(overruled=is_overruled, reading=telling))
                break
    yield repairs
    if not is_begun and not number.text.startswith(b'"'):  # A string is wanted.
        if re.match(rb"\s*[,}\]]", number.after):
            yield out.write(start, b'"%s"' % number.text, number.after)
        begun = b'"' + _split_at_quote(number.text + number.after)[0]
        yield [each._replace(is_whole=False) for each in out.write(start, begun)]


def _as_in_source(source: Source, out: Rewriter, start: int, body: bytes, rest: bytes) -> Attempts:
    """For a quote that differs from the source in its typography. Its `body` begins at byte `start`."""
    try:
        quote = json.loads(b'"%s"' % readings.with_valid_escapes(body))
    except ValueError:  # It stops inside a character or an escape.
        out.lookahead.read_on_if(not rest)
        return
    out.lookahead.read_on_if(not rest and (quote[-1:].isspace() or not quote))
    found = {
        readings.escaped(own.encode()): is_cut for own, is_cut in source.spellings(quote, bool(rest)).items()
    }
    for own in sorted(found, key=lambda own: not own.startswith(out.text[start:]))[:_MOST_SPELLINGS]:
        out.lookahead.read_on_if(found[own])
        yield out.write(start, own + rest[:1], rest[1:])


def _in_format(out: Rewriter, opening: int) -> list[Repair]:
    """A date, a time or a decimal number in a string."""
    body, rest = _split_at_quote(out.text[opening + 1 :] + out.lookahead.text)
    if len(body) >= _LONGEST_DATE or not _DATE_START.fullmatch(body):
        return []
    out.lookahead.read_on_if(not rest)
    found = [*readings.read_date_or_time(body.decode()), *readings.read_digits(body.decode())] if rest else []
    return [
        each._replace(reading=out.text[: opening + 1] + reading)
        for reading in map(str.encode, found)
        for each in out.write(opening + 1, reading + b'"', rest[1:])
    ]


def _is_text(lookahead: Lookahead, place: Place, string: bytes, after: bytes) -> bool:
    """Whether the quotation mark between `string` and `after` is part of the string."""
    if place.scan.inside == "key" or _AFTER_STRING[place.scan.open.parent.first].match(after):
        return False
    is_open = has_open_quotation(string)
    if re.fullmatch(rb"\s*(?:,\s*)?", after) or (
        re.fullmatch(rb",\s*(?:tr?u?|fa?l?s?|nu?l?)", after) and is_open
    ):
        lookahead.read_on_if(is_open or not after.strip(b" "))
        return False
    if is_open or re.match(rb'[\w"\x80-\xff]', after):
        return True
    # What follows may be a remark after the string. It is not, if the string then ends on the same line.
    more, rest = _split_at_quote(after)
    if b"\n" in more:
        return False
    lookahead.read_on_if(not rest)
    return bool(rest) and not re.search(rb"(?:^|[,:])\s*\Z", more)


def _size_of_repeat(
    lookahead: Lookahead, earlier: bytes, text: bytes, quoting: Quoting | None, path: Path
) -> int:
    """The bytes of the member that begins `text`, if the unclosed container `earlier` has it. Else 0."""
    opener, ends = earlier[:1], list[int]()
    closer, parts = (b"]", 1) if opener == b"[" else (b"}", 2)  # An object's member is a key and a value.

    def note(value: OpenValue, _: Rope, end: int) -> None:
        if value.depth == 2:
            ends.append(end - len(opener))

    JsonScan().after(opener + text, listener=note)
    if not ends:
        lookahead.read_on_if(text.translate(None, BLANKS) in earlier.translate(None, BLANKS))
        return 0
    try:
        is_repeat = json.loads(text[: ends[0]]) in json.loads(earlier + closer)
        if quoting and not is_repeat and opener == b"[":  # It may be there in another spelling.
            is_repeat = quoting.repeats(path, f"{earlier.decode()},", text[: ends[0]].decode()) > 0
    except ValueError:
        return 0
    lookahead.read_on_if(is_repeat and len(ends) < parts)
    return ends[parts - 1] if is_repeat and len(ends) >= parts else 0


def _start_of_path(text: bytes, opening: int) -> int:
    """Where the string's last word begins if it has a backslash, as a path does. Else the text's end."""
    start = max(opening + 1, len(text) - _LONGEST_PATH)
    if text.find(b"\\", start) < 0 or not (word := _LAST_WORD.search(text, start)) or b"\\" not in word[0]:
        return len(text)
    is_whole = word.start() > start or start == opening + 1
    return word.start() if is_whole else len(text) - (len(text) - len(text.rstrip(b"\\"))) % 2


def _split_at_quote(text: bytes) -> tuple[bytes, bytes]:
    """Before the first quotation mark that has no backslash, and from there on."""
    end = found.end() if (found := _UNTIL_QUOTE.match(text)) else len(text)
    return text[:end], text[end:]
