"""Reading a pattern into a tree, in the dialect of ECMAScript, Rust, Python's `re` or the `regex` module."""

import re
import unicodedata
from functools import cache, partial
from types import ModuleType
from typing import NoReturn

import regex

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset
from bytegate_grammars.regexes.tree import (
    ANY,
    COUNTS,
    EMPTY,
    END,
    START,
    Atomic,
    Capture,
    Chars,
    Conditional,
    Look,
    Node,
    Reference,
    chars,
    either,
    repeat,
    sequence,
)

_MOST_RANGES = 300_000  # Each is written out for the engine, and `\w` has over 700.
_CONTROLS = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_ECMA_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_ECMA_CLASSES = {
    "d": charsets.of("0123456789"),
    "w": charsets.of("".join(re.findall(r"\w", bytes(range(128)).decode()))),
    "s": charsets.union([charsets.of(_ECMA_SPACES), charsets.span(0x2000, 0x200A)]),
}
_ECMA_CLASSES |= {letter.upper(): charsets.inverse(members) for letter, members in _ECMA_CLASSES.items()}

_compiled = cache(partial(re.compile, flags=re.ASCII | re.DOTALL))


def refuse(pattern: str, offset: int, message: str, fix: str) -> NoReturn:
    problem = Problem(place(pattern, offset), "pattern", message, fix)
    raise ConstraintError(f"The pattern {excerpt(pattern)} cannot be used.", [problem]) from None


class TextParser:
    """What the parsers of patterns and of grammars share. It has read `text` up to the offset `at`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def fail(self, offset: int, message: str, fix: str) -> NoReturn:
        refuse(self.text, offset, message, fix)

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, syntax: str) -> re.Match[str] | None:
        """Reads on past the regular expression `syntax`, if that is what comes next."""
        found = _compiled(syntax).match(self.text, self.at)
        if found:
            self.at = found.end()
        return found

    def counts(self, word: re.Match[str]) -> tuple[int, int | None]:
        """The least and the most rounds of `*`, `+`, `?`, `{2,5}` or Lark's `~2..5`."""
        if word[0] in COUNTS:
            return COUNTS[word[0]]
        low, comma, high = re.sub(r"[{}~\s]", "", word[0]).replace("..", ",").partition(",")
        if any(len(digits) > 10 or int(digits or 0) > limits.LENGTH for digits in (low, high)):
            self.fail(word.start(), f"a count is over {limits.LENGTH:,}", "use * or +")
        least = int(low or 0)
        if not high:
            return least, None if comma else least
        if int(high) < least:
            written = " ".join(word[0].split())
            self.fail(word.start(), f"the counts in {written} are out of order", "put the smaller first")
        return least, int(high)


class EcmaParser(TextParser):
    r"""Reads code points, as the `u` flag does, and forgives what browsers forgive without it.

    It also takes what schemas borrow from other dialects, such as `(?i)`, `(?P<name>`, `\z` and `[:alpha:]`.
    The other dialects override its attributes and public methods.
    """

    newlines = charsets.of("\n\r\u2028\u2029")
    count = r"[*+?]|\{[0-9]+(?:,[0-9]*)?\}"
    numbered_reference = r"[1-9][0-9]*"
    class_operator = "(?!)"
    has_empty_classes = True  # If not, a `]` at the start of a class is a member.
    resets_groups = True  # A group that has not matched in this round of a repeat counts as empty.

    def __init__(self, pattern: str, flags: str = "") -> None:
        super().__init__(pattern)
        self.initial_flags = frozenset(flags)
        self.has_references = False
        self.referenced: set[int] = set()
        self.names: dict[str, int] = {}
        self.group_count: int | None = None

    def read(self) -> Node:
        tree = self._read_once()
        if self.has_references:
            # Only now is it known which groups exist, and after a second reading which of them matter.
            self.group_count = self.groups
            self._read_once()
            tree = self._with_groups_reset(0, self._read_once())
        return tree

    def named_class(self, escape: str) -> Charset:
        r"""What `\d`, `\W`, `\p{L}`, `[:alpha:]` and the like match."""
        if len(escape) == 2:
            return _ECMA_CLASSES[escape[1]]
        try:
            return charsets.matched_by(regex, escape if escape[0] == "\\" else f"(?a:[{escape}])")
        except regex.error:
            self.fail(self.at - len(escape), f"{escape!r} names no class", r"use one such as \p{L}")

    def inner_class(self) -> Charset | None:
        """What a `[` inside a class begins, or None if it is just that character."""
        found = self.take(r"\[:\^?[a-z]+:\]")
        return self.named_class(found[0]) if found else None

    def ignoring_case(self, source: str, listed: Charset, negated: bool) -> Charset:
        """What the atom written `source`, which lists those characters, matches under the `i` flag."""
        folded = listed and charsets.ignoring_case(regex, charsets.write(listed), "a" in self.flags, listed)
        folded = charsets.union([listed, charsets.without(folded, charsets.of("İı"))])
        return charsets.inverse(folded) if negated else folded

    def escaped_point(self) -> int | None:
        """The character that an escape of this dialect's own stands for, reading on from the backslash."""
        if found := self.take(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self.take(r"[ux]\{0*((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\}"):
            return int(found[1], 16)
        if found := self.take(r"c([A-Za-z])"):
            return ord(found[1]) % 32
        return None

    def anchor(self) -> Node | None:
        r"""An escape that reads no text, such as `\A` or `\b`, reading on from the backslash."""
        if found := self.take(r"[AZz]"):
            return START if found[0] == "A" else END
        if found := self.take(r"[bB]"):
            word = Chars(self._counted(self.named_class(r"\w")))
            is_boundary = found[0] == "b"
            return either(_between(word, True, not is_boundary), _between(word, False, is_boundary))
        return None

    def dollar(self) -> Node:
        return END

    def _read_once(self) -> Node:
        self.at = self.groups = self.ranges = 0
        self.inside: list[int] = []  # The number of each open group, or 0 if it has none.
        self.flags = self.initial_flags
        tree = either(*self._options())
        if self.peek():
            self.fail(self.at, "this ) closes nothing", r"write \) for the character")
        return tree

    def _options(self) -> list[Node]:
        options: list[list[Node]] = [[]]
        while (mark := self._next_mark()) not in ("", ")"):
            if mark == "|":
                self.at += 1
                options.append([])
            else:
                options[-1].append(self._repeated(self.groups, self._atom()))
        return [sequence(*items) for items in options]

    def _next_mark(self) -> str:
        """The next character, once comments and any ignored blanks are skipped."""
        if "x" in self.flags:
            self.take(r"(?:[ \t-\r]|#(?:\\.|[^\n])*|\(\?#(?:\\.|[^)])*\))*")
        elif self.text.startswith("(?#", self.at):
            self.take(r"(?:\(\?#(?:\\.|[^)])*\))*")
        return self.peek()

    def _repeated(self, groups_before: int, atom: Node) -> Node:
        if self._next_mark() not in "*+?{" or not (count := self.take(self.count)):
            return atom
        body = self._with_groups_reset(groups_before, atom)
        if self.take(r"\+"):
            return Atomic(repeat(body, *self.counts(count)))
        return repeat(body, *self.counts(count), lazy=bool(self.take(r"\?")))

    def _with_groups_reset(self, groups_before: int, body: Node) -> Node:
        inside = sorted(group for group in self.referenced if groups_before < group <= self.groups)
        if not (inside and self.resets_groups):
            return body
        return sequence(*(Capture(EMPTY, group) for group in inside), body)

    def _atom(self) -> Node:
        start, mark = self.at, self.peek()
        if mark in "*+?{" and self.take(self.count):
            self.fail(start, f"{mark} has nothing to repeat", f"write \\{mark} for the character")
        self.at += 1
        match mark:
            case "(":
                return self._group(start)
            case "[":
                return chars(self._class(start))
            case ".":
                return ANY if "s" in self.flags else Chars(charsets.inverse(self.newlines))
            case "^" | "$" if "m" in self.flags:
                return Look(Chars(charsets.inverse(self.newlines)), behind=mark == "^", negated=True)
            case "^":
                return START
            case "$":
                return self.dollar()
            case "\\":
                return self.anchor() or self._escape(start)
        return chars(self._matched(start, ord(mark)))

    def _group(self, start: int) -> Node:
        if found := self.take(r"\?P=([^)]+)\)"):
            return self._reference(found[1], start)
        outer_flags, group = self.flags, 0
        opening = self.take(r"\?(?:<?[=!]|>|\((?P<if>(?u:\w+))\)|P?<(?P<name>[^>]+)>)")
        if not opening and (found := self.take(r"\?([aimsux]*)(?:-([imsux]+))?([:)])")):
            on, off = found[1], found[2] or ""
            if "u" in on + off:  # It is the opposite of `a`, for ASCII.
                on, off = (on + "a", off) if "u" in off else (on, off + "a")
            self.flags = (self.flags - set(off)) | set(on)
            if found[3] == ")":
                return EMPTY
        elif not opening and self.peek() in ("?", "*"):
            self.fail(start, f"{self.text[start : start + 3]!r} is not supported", "use a plain group")
        elif not opening or opening["name"]:
            self.groups = group = self.groups + 1
            if opening and self.names.setdefault(opening["name"], group) != group:
                self.fail(start, f"two groups are named {opening['name']!r}", "rename one")
        self.inside.append(group)
        if len(self.inside) > limits.PATTERN_NESTING:
            self.fail(start, f"groups nest over {limits.PATTERN_NESTING} deep", "flatten them")
        options = self._options()
        if not self.take(r"\)"):
            self.fail(start, "this ( is never closed", r"add a ), or write \( for the character")
        self.inside.pop()
        self.flags = outer_flags
        body = either(*options)
        if group or not opening:
            return Capture(body, group) if group in self.referenced else body
        if opening["if"]:
            if (group := self._group_number(opening["if"], start)) and group in self.inside:
                self.fail(start, "this condition asks about a group that is still open", "move it after that")
            return Conditional((*options, EMPTY)[:2], group)
        return Atomic(body) if opening[0] == "?>" else Look(body, "<" in opening[0], "!" in opening[0])

    def _reference(self, name: str, start: int) -> Node:
        group = self._group_number(name, start)
        return EMPTY if group in self.inside else Reference(group, "i" in self.flags)

    def _group_number(self, name: str, start: int) -> int:
        self.has_references = True
        if self.group_count is None:
            return 0
        group = int(name[:9]) if name.isdecimal() else self.names.get(name, 0)
        if not 0 < group <= self.group_count:
            self.fail(start, f"there is no group {excerpt(name)}", "refer to one that exists")
        self.referenced.add(group)
        return group

    def _escape(self, start: int) -> Node:
        if found := self.take(rf"[kg]<([^>]+)>|{self.numbered_reference}"):
            return self._reference(found[1] or found[0], start)
        return chars(self._matched(start, self._escaped_member()))

    def _escaped_member(self) -> int | Charset:
        if found := self.take(r"[dDsSwW]|[pP](?:\{[^}]*\}|[A-Z])"):
            return self._counted(self.named_class("\\" + found[0]))
        if (point := self.escaped_point()) is not None:
            return point
        if found := self.take(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"):
            return int(found[0][1:], 16)
        if found := self.take(r"[0-3][0-7]{2}|[0-7]{1,2}"):
            return int(found[0], 8)
        if not (found := self.take(r".")):
            self.fail(self.at - 1, "the pattern ends in a backslash", r"write \\ for the character")
        return _CONTROLS.get(found[0], ord(found[0]))

    def _class(self, start: int) -> Charset:
        negated = bool(self.take(r"\^"))
        members = self._members(start)
        while operator := self.take(self.class_operator):
            other = self._members(start)
            only, only_other = charsets.without(members, other), charsets.without(other, members)
            if operator[0] == "&&":
                members = charsets.without(members, only)
            else:
                members = only if operator[0] == "--" else charsets.union([only, only_other])
        self.at += 1
        return self._matched(start, members, negated)

    def _members(self, start: int) -> Charset:
        members: list[Charset] = []
        while self.peek() != "]" or not (members or self.has_empty_classes):
            if members and self.take(f"(?={self.class_operator})"):
                break
            member_start, first = self.at, self._member(start)
            if not self.take(rf"(?!{self.class_operator})-(?!\])"):
                members.append(_as_charset(first))
            elif isinstance(last := self._member(start), int) and isinstance(first, int):
                if last < first:
                    written = self.text[member_start : self.at]
                    self.fail(member_start, f"the range {written!r} is out of order", r"write \- for a dash")
                members.append(charsets.span(first, last))
            else:
                members += _as_charset(first), charsets.of("-"), _as_charset(last)
        return charsets.union(members)

    def _member(self, class_start: int) -> int | Charset:
        mark = self.peek()
        if not mark:
            self.fail(class_start, "this [ is never closed", r"add a ], or write \[ for the character")
        if mark == "[" and (charset := self.inner_class()) is not None:
            return charset
        self.at += 1
        return self._escaped_member() if mark == "\\" else ord(mark)

    def _matched(self, start: int, member: int | Charset, negated: bool = False) -> Charset:
        """What the atom that has just been read, from `start`, matches under the flags."""
        listed = _as_charset(member)
        if "i" in self.flags:
            listed = self.ignoring_case(self.text[start : self.at], listed, negated)
        elif negated:
            listed = charsets.inverse(listed)
        return self._counted(listed)

    def _counted(self, charset: Charset) -> Charset:
        self.ranges += len(charset) // 2
        if self.ranges > _MOST_RANGES:
            fix = r"use a count, as in \w{50}, or ASCII classes"
            self.fail(self.at, "there are too many Unicode classes", fix)
        return charset


class RustParser(EcmaParser):
    """For the engine's own patterns, and for Pydantic's."""

    newlines = charsets.of("\n")
    class_operator = "&&|--|~~"
    has_empty_classes = False

    def named_class(self, escape: str) -> Charset:
        if len(escape) > 2:
            return super().named_class(escape)
        if "a" in self.flags:
            return charsets.matched_by(re, f"(?a:{escape})")
        members = charsets.matched_by(regex, escape.lower().replace(r"\s", r"\p{White_Space}"))
        return _long_assigned(members) if escape.islower() else charsets.inverse(members)

    def inner_class(self) -> Charset | None:
        if (named := super().inner_class()) is not None:
            return named
        self.at += 1
        return self._class(self.at - 1)

    def escaped_point(self) -> int | None:
        found = self.take(r"U([0-9a-fA-F]{8})")
        return int(found[1], 16) if found else super().escaped_point()

    def anchor(self) -> Node | None:
        if not (found := self.take(r"[<>]|b\{(?:start|end)\}")):
            return super().anchor()
        is_start = found[0] in ("<", "b{start}")
        return _between(Chars(self.named_class(r"\w")), not is_start, is_start)


class PythonParser(EcmaParser):
    """Reads a pattern that `module` has compiled, so it meets no syntax errors."""

    module: ModuleType = re
    newlines = charsets.of("\n")
    count = r"[*+?]|\{(?:[0-9]+|[0-9]*,[0-9]*)\}"
    numbered_reference = r"(?![0-7]{3})[1-9][0-9]?"
    has_empty_classes = resets_groups = False

    def named_class(self, escape: str) -> Charset:
        if escape in (r"\D", r"\S", r"\W"):
            return charsets.inverse(self.named_class(escape.lower()))
        return charsets.matched_by(self.module, f"(?a:{escape})" if "a" in self.flags else escape)

    def inner_class(self) -> Charset | None:
        found = self.take(r"\[:\^?(?u:[\w =]+):\]") if self.module is regex else None
        return self.named_class(f"[{found[0]}]") if found else None

    def ignoring_case(self, source: str, listed: Charset, negated: bool) -> Charset:
        matched = charsets.inverse(listed) if negated else listed
        return charsets.ignoring_case(self.module, source, "a" in self.flags, matched)

    def escaped_point(self) -> int | None:
        if found := self.take(r"U([0-9a-fA-F]{8})"):
            return int(found[1], 16)
        if found := self.take(r"N\{([^}]+)\}"):
            return ord(unicodedata.lookup(found[1]))
        if found := self.take(r"(?![abfnrtuvx])[A-Za-z]"):
            self.fail(self.at - 2, f"\\{found[0]} is not supported", "list the characters in a class")
        return None

    def anchor(self) -> Node | None:
        if self.peek() == "B" and not self.module.match(r"\B", ""):  # In `re`, until Python 3.14.
            return sequence(either(Look(ANY, behind=True), Look(ANY)), super().anchor() or EMPTY)
        return super().anchor()

    def dollar(self) -> Node:
        return Look(sequence(repeat(Chars(self.newlines), 0, 1), END))


class RegexModuleParser(PythonParser):
    module = regex

    def read(self) -> Node:
        if fuzzy := re.search(r"(?<![\\pPN])\{[0-9<=+,]*[eids][0-9<=+,eids]*[:}]", self.text):
            self.fail(fuzzy.start(), "fuzzy matching is not supported", r"write \{ for the character")
        # The module applies some late flags to what came before them.
        self.take(r"(?:\(\?[a-z]+\)(?![*+?{]))*")
        if late := _compiled(r"(?<!\\)\(\?[aimsux-]+\)").search(self.text, self.at):
            self.fail(late.start(), "flags are set after the start", "write a group such as (?i:...)")
        spaced = re.search(r"(?<!\\)\{[0-9,]*\s[0-9,\s]*\}", self.text)
        if spaced and "x" in self.initial_flags:
            self.fail(spaced.start(), "this count has blanks in it", "remove them")
        return super().read()


def _between(word: Node, follows_word: bool, precedes_word: bool) -> Node:
    return sequence(Look(word, behind=True, negated=not follows_word), Look(word, negated=not precedes_word))


def _as_charset(member: int | Charset) -> Charset:
    return charsets.span(member, member) if isinstance(member, int) else member


@cache
def _long_assigned(charset: Charset) -> Charset:
    """The `regex` module knows newer characters than Rust's tables do, and Python only older ones."""
    members = (chr(point) for span in charsets.spans(charset) for point in range(*span))
    unassigned = "".join(member for member in members if unicodedata.category(member) == "Cn")
    return charsets.without(charset, charsets.of(unassigned))
