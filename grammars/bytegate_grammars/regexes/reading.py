"""Pattern text as a tree: the syntax that Python and ECMAScript share. `dialects` has what differs."""

import re
from abc import ABC, abstractmethod
from functools import cache
from typing import NoReturn

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset
from bytegate_grammars.regexes.tree import (
    ANY,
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

_COUNTS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MOST_RANGES = 300_000  # Each is written out for the engine, and `\w` has over 700.
_CONTROLS = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}


def refuse(pattern: str, offset: int, message: str, fix: str) -> NoReturn:
    problem = Problem(place(pattern, offset), "pattern", message, fix)
    raise ConstraintError(f"The pattern {excerpt(pattern)} cannot be used.", [problem]) from None


class PatternParser(ABC):
    newlines: Charset
    counted: str  # The syntax of `{2,5}`.
    class_operator = "(?!)"

    def __init__(self, pattern: str, flags: str = "") -> None:
        self.pattern = pattern
        self.initial_flags = frozenset(flags)
        self.referenced: set[int] = set()
        self.names: dict[str, int] = {}
        self.group_count: int | None = None

    def read(self) -> Node:
        self.looks_back = False
        tree = self._read_once()
        if self.looks_back:
            # Only now is it known which groups exist, and then which of them matter.
            self.group_count = self.groups
            self._read_once()
            tree = self.entering(0, self._read_once())
        return tree

    def _read_once(self) -> Node:
        self.at = self.groups = self.ranges = 0
        self.inside: list[int] = []  # The number of each open group, or 0 if it has none.
        self.flags = self.initial_flags
        tree = either(*self._options())
        if self.at < len(self.pattern):
            self.fail("this ) closes nothing", r"write \) for the character")
        return tree

    @abstractmethod
    def named_class(self, escape: str) -> Charset:
        r"""What `\d`, `\W`, `\p{L}`, `[:alpha:]` and the like match."""

    @abstractmethod
    def ignoring_case(self, source: str, listed: Charset, negated: bool) -> Charset:
        """What the atom written `source`, which lists those characters, matches under the `i` flag."""

    @abstractmethod
    def escaped_point(self) -> int | None:
        """The character that an escape of this dialect's own stands for, reading on from the backslash."""

    @abstractmethod
    def class_is_empty(self) -> bool:
        """Whether a class ends at once, or else takes a leading `]` as a member."""

    @abstractmethod
    def numbered_reference(self) -> str | None:
        r"""The digits of `\1`, unless they spell a character."""

    def posix_class(self) -> Charset | None:
        found = self.take(r"\[:\^?[a-z]+:\]")
        return self.named_class(found[0]) if found else None

    def dollar(self) -> Node:
        return END

    def not_boundary(self, same_sides: Node) -> Node:
        return same_sides

    def entering(self, groups_before: int, body: Node) -> Node:
        """`body` as the whole pattern or as one round of a repeat."""
        return body

    def take(self, syntax: str) -> re.Match[str] | None:
        found = _compiled(syntax).match(self.pattern, self.at)
        if found:
            self.at = found.end()
        return found

    def peek(self) -> str:
        return self.pattern[self.at : self.at + 1]

    def fail(self, message: str, fix: str, at: int | None = None) -> NoReturn:
        refuse(self.pattern, self.at if at is None else at, message, fix)

    def _options(self) -> list[Node]:
        options: list[list[Node]] = [[]]
        while self._skip_blanks() not in ("", ")"):
            if self.peek() == "|":
                self.at += 1
                options.append([])
            else:
                groups_before = self.groups
                options[-1].append(self._repeated(groups_before, self._atom()))
        return [sequence(*items) for items in options]

    def _skip_blanks(self) -> str:
        if "x" in self.flags:
            self.take(r"(?:[ \t-\r]|#(?:\\.|[^\n])*|\(\?#(?:\\.|[^)])*\))*")
        elif self.pattern.startswith("(?#", self.at):
            self.take(r"(?:\(\?#(?:\\.|[^)])*\))*")
        return self.peek()

    def _repeated(self, groups_before: int, atom: Node) -> Node:
        mark, start = self._skip_blanks(), self.at
        if mark in _COUNTS:
            self.at += 1
            least, most = _COUNTS[mark]
        elif mark == "{" and (found := self.take(self.counted)):
            low, comma, high = found[0][1:-1].partition(",")
            if any(len(digits) > 10 or int(digits or 0) > limits.LENGTH for digits in (low, high)):
                self.fail(f"a count is over {limits.LENGTH:,}", "use * or +", start)
            least = int(low or 0)
            most = int(high) if high else None if comma else least
            if most is not None and most < least:
                self.fail(f"the counts in {found[0]} are out of order", "put the smaller first", start)
        else:
            return atom
        manner = self.take(r"[?+]")
        tree = repeat(self.entering(groups_before, atom), least, most, bool(manner and manner[0] == "?"))
        return Atomic(tree) if manner and manner[0] == "+" else tree

    def _atom(self) -> Node:
        start, mark = self.at, self.peek()
        if mark in _COUNTS or (mark == "{" and self.take(self.counted)):
            self.fail(f"{mark} has nothing to repeat", f"write \\{mark} for the character", start)
        self.at += 1
        match mark:
            case "(":
                return self._group(start)
            case "[":
                return self._class(start)
            case ".":
                return ANY if "s" in self.flags else Chars(charsets.inverse(self.newlines))
            case "^" | "$" if "m" in self.flags:
                return Look(Chars(charsets.inverse(self.newlines)), behind=mark == "^", negated=True)
            case "^":
                return START
            case "$":
                return self.dollar()
            case "\\":
                return self._escape(start)
        return self._chars(start, ord(mark))

    def _group(self, start: int) -> Node:
        if found := self.take(r"\?P=([^)]+)\)"):
            return self._reference(found[1], start)
        outer_flags, group = self.flags, 0
        opening = self.take(r"\?(?:<?[=!]|>|\((?P<if>\w+)\)|P?<(?P<name>[^>]+)>)")
        if not opening and (found := self.take(r"\?([aimsux]*)(?:-([imsux]+))?([:)])")):
            self.flags = (self.flags - set(found[2] or "") - set("a" * ("u" in found[1]))) | set(found[1])
            self.flags |= set("a" * ("u" in (found[2] or "")))
            if found[3] == ")":
                return EMPTY
        elif not opening and self.peek() in ("?", "*"):
            self.fail(f"{self.pattern[start : start + 3]!r} is not supported", "use a plain group", start)
        elif not opening or opening["name"]:
            self.groups = group = self.groups + 1
            if opening and self.names.setdefault(opening["name"], group) != group:
                self.fail(f"two groups are named {opening['name']!r}", "rename one", start)
        self.inside.append(group)
        if len(self.inside) > limits.PATTERN_NESTING:
            self.fail(f"groups nest over {limits.PATTERN_NESTING} deep", "flatten them", start)
        options = self._options()
        if not self.take(r"\)"):
            self.fail("this ( is never closed", r"add a ), or write \( for the character", start)
        self.inside.pop()
        self.flags = outer_flags
        body = either(*options)
        if group or not opening:
            return Capture(body, group) if group in self.referenced else body
        if opening["if"]:
            if (group := self._refer(opening["if"], start)) and group in self.inside:
                self.fail("this condition asks about a group that is still open", "move it after that", start)
            return Conditional((options[0], [*options, EMPTY][1]), group)
        return Atomic(body) if opening[0] == "?>" else Look(body, "<" in opening[0], "!" in opening[0])

    def _reference(self, name: str, start: int) -> Node:
        group = self._refer(name, start)
        return EMPTY if group in self.inside else Reference(group, "i" in self.flags)

    def _refer(self, name: str, start: int) -> int:
        self.looks_back = True
        if self.group_count is None:
            return 0
        group = int(name[:9]) if name.isdecimal() else self.names.get(name, 0)
        if not 0 < group <= self.group_count:
            self.fail(f"there is no group {excerpt(name)}", "refer to one that exists", start)
        self.referenced.add(group)
        return group

    def _escape(self, start: int) -> Node:
        if found := self.take(r"[AZz]"):
            return START if found[0] == "A" else END
        if found := self.take(r"[bB]"):
            word = Chars(self._counted(self.named_class(r"\w")))
            after, not_after = Look(word, behind=True), Look(word, behind=True, negated=True)
            before, not_before = Look(word), Look(word, negated=True)
            if found[0] == "b":
                return either(sequence(after, not_before), sequence(not_after, before))
            return self.not_boundary(either(sequence(after, before), sequence(not_after, not_before)))
        if name := found[1] if (found := self.take(r"[kg]<([^>]+)>")) else self.numbered_reference():
            return self._reference(name, start)
        return self._chars(start, self._escaped_member())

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
            self.fail("the pattern ends in a backslash", r"write \\ for the character", self.at - 1)
        return _CONTROLS.get(found[0], ord(found[0]))

    def _class(self, start: int) -> Node:
        negated = bool(self.take(r"\^"))
        members = self._members(start)
        self.at += 1
        return self._chars(start, members, negated)

    def _members(self, start: int) -> Charset:
        members: list[Charset] = []
        while self.peek() != "]" or not (members or self.class_is_empty()):
            if members and _compiled(self.class_operator).match(self.pattern, self.at):
                break
            member_start, first = self.at, self._member(start)
            if not self.take(rf"(?!{self.class_operator})-(?!\])"):
                members.append(_as_charset(first))
            elif isinstance(last := self._member(start), int) and isinstance(first, int):
                if last < first:
                    written = self.pattern[member_start : self.at]
                    self.fail(f"the range {written!r} is out of order", r"write \- for a dash", member_start)
                members.append(charsets.span(first, last))
            else:
                members += _as_charset(first), charsets.of("-"), _as_charset(last)
        return charsets.union(members)

    def _member(self, class_start: int) -> int | Charset:
        mark = self.peek()
        if not mark:
            self.fail("this [ is never closed", r"add a ], or write \[ for the character", class_start)
        if mark == "[" and (charset := self.posix_class()) is not None:
            return charset
        self.at += 1
        return self._escaped_member() if mark == "\\" else ord(mark)

    def _chars(self, start: int, member: int | Charset, negated: bool = False) -> Node:
        listed = _as_charset(member)
        if "i" in self.flags:
            listed = self.ignoring_case(self.pattern[start : self.at], listed, negated)
        elif negated:
            listed = charsets.inverse(listed)
        return chars(self._counted(listed))

    def _counted(self, charset: Charset) -> Charset:
        self.ranges += len(charset) // 2
        if self.ranges > _MOST_RANGES:
            self.fail("there are too many Unicode classes", r"use a count, as in \w{50}, or ASCII classes")
        return charset


def _as_charset(member: int | Charset) -> Charset:
    return charsets.span(member, member) if isinstance(member, int) else member


@cache
def _compiled(syntax: str) -> re.Pattern[str]:
    return re.compile(syntax, re.DOTALL)
