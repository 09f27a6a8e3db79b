"""Where Python's `re`, the `regex` module, ECMAScript and Rust read the same text differently."""

import re
import unicodedata
from functools import cache
from types import ModuleType

import regex

from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.charsets import Charset
from bytegate_grammars.regexes.reading import PatternParser
from bytegate_grammars.regexes.tree import (
    ANY,
    EMPTY,
    END,
    Capture,
    Chars,
    Look,
    Node,
    either,
    repeat,
    sequence,
)
from bytegate_grammars.regexes.writing import write_charset

_ECMA_CLASSES = {
    "d": charsets.of("0123456789"),
    "w": charsets.of("".join(re.findall(r"\w", bytes(range(128)).decode()))),
    "s": charsets.union(
        [charsets.of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200B)]
    ),
}


class PythonParser(PatternParser):
    """Reads a pattern that `module` has compiled, so it meets no syntax errors."""

    module: ModuleType = re
    newlines = charsets.of("\n")
    counted = r"\{(?:[0-9]+|[0-9]*,[0-9]*)\}"

    def named_class(self, escape: str) -> Charset:
        if escape in (r"\D", r"\S", r"\W"):
            return charsets.inverse(self.named_class(escape.lower()))
        return charsets.matched_by(self.module, f"(?a:{escape})" if "a" in self.flags else escape)

    def posix_class(self) -> Charset | None:
        return None

    def ignoring_case(self, source: str, listed: Charset, negated: bool) -> Charset:
        atom = f"(?{'a' * ('a' in self.flags)}i){source}"
        return charsets.ignoring_case(self.module, atom, charsets.inverse(listed) if negated else listed)

    def escaped_point(self) -> int | None:
        if found := self.take(r"U([0-9a-fA-F]{8})"):
            return int(found[1], 16)
        if found := self.take(r"N\{([^}]+)\}"):
            return ord(unicodedata.lookup(found[1]))
        if re.match(r"(?![abfnrtuvx])[A-Za-z]", self.peek()):
            self.fail(f"\\{self.peek()} is not supported", "list the characters in a class", self.at - 1)
        return None

    def class_is_empty(self) -> bool:
        return False

    def numbered_reference(self) -> str | None:
        found = self.take(r"(?![0-7]{3})[1-9][0-9]?")
        return found and found[0]

    def dollar(self) -> Node:
        return Look(sequence(repeat(Chars(self.newlines), 0, 1), END))

    def not_boundary(self, same_sides: Node) -> Node:
        if self.module.match(r"\B", ""):  # Only from Python 3.14 on.
            return same_sides
        return sequence(either(Look(ANY, behind=True), Look(ANY)), same_sides)


class RegexModuleParser(PythonParser):
    module = regex

    def read(self) -> Node:
        if fuzzy := re.search(r"(?<![\\pPN])\{[0-9<=+,]*[eids][0-9<=+,eids]*[:}]", self.pattern):
            self.fail("fuzzy matching is not supported", r"write \{ for the character", fuzzy.start())
        # The module applies some of these to what came before them.
        leading = re.match(r"(?:\(\?[a-z]+\)(?![*+?{]))*", self.pattern)
        if late := re.compile(r"(?<!\\)\(\?[aimsux-]+\)").search(
            self.pattern, leading.end() if leading else 0
        ):
            self.fail("flags are set after the start", "write a group such as (?i:...)", late.start())
        if "x" in self.initial_flags and (
            spaced := re.search(r"(?<!\\)\{[0-9,]*\s[0-9,\s]*\}", self.pattern)
        ):
            self.fail("this count has blanks in it", "remove them", spaced.start())
        return super().read()

    def posix_class(self) -> Charset | None:
        found = self.take(r"\[:\^?[\w =]+:\]")
        return self.named_class(f"[{found[0]}]") if found else None


class EcmaParser(PatternParser):
    r"""Reads code points, as the `u` flag does, and forgives what browsers forgive without it.

    Schemas also borrow `(?i)`, `(?P<name>`, `\A`, `\z` and `[:alpha:]` from other dialects.
    """

    newlines = charsets.of("\n\r\u2028\u2029")
    counted = r"\{[0-9]+(?:,[0-9]*)?\}"

    def named_class(self, escape: str) -> Charset:
        if len(escape) == 2:
            return _ecma_class(escape[1])
        try:
            return charsets.matched_by(regex, escape if escape[0] == "\\" else f"(?a:[{escape}])")
        except regex.error:
            self.fail(f"{escape!r} names no class", r"use one such as \p{L}", self.at - len(escape))

    def ignoring_case(self, source: str, listed: Charset, negated: bool) -> Charset:
        atom = f"(?{'a' * ('a' in self.flags)}i){write_charset(listed)}"
        folded = listed and charsets.ignoring_case(regex, atom, listed)
        folded = charsets.union([listed, charsets.without(folded, charsets.of("İı"))])
        return charsets.inverse(folded) if negated else folded

    def escaped_point(self) -> int | None:
        if found := self.take(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self.take(r"[ux]\{0*((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\}"):
            return int(found[1], 16)
        if found := self.take(r"c([A-Za-z])"):
            return ord(found[1]) % 32
        return None

    def class_is_empty(self) -> bool:
        return True

    def numbered_reference(self) -> str | None:
        found = self.take(r"[1-9][0-9]*")
        return found and found[0]

    def entering(self, groups_before: int, body: Node) -> Node:
        # A group that has not matched in this round counts as empty.
        inside = sorted(group for group in self.referenced if groups_before < group <= self.groups)
        return sequence(*(Capture(EMPTY, group) for group in inside), body) if inside else body


class RustParser(EcmaParser):
    """For the engine's own patterns, and for Pydantic's."""

    newlines = charsets.of("\n")
    class_operator = "&&|--|~~"

    def named_class(self, escape: str) -> Charset:
        if len(escape) > 2:
            return super().named_class(escape)
        if "a" in self.flags:
            return charsets.matched_by(re, f"(?a:{escape})")
        members = charsets.matched_by(
            regex, r"\p{White_Space}" if escape in (r"\s", r"\S") else escape.lower()
        )
        return _long_assigned(members) if escape.islower() else charsets.inverse(members)

    def _escape(self, start: int) -> Node:
        if not (found := self.take(r"[<>]|b\{(?:start|end)\}")):
            return super()._escape(start)
        word, is_start = Chars(self.named_class(r"\w")), found[0] in ("<", "b{start}")
        return sequence(Look(word, behind=True, negated=is_start), Look(word, negated=not is_start))

    def posix_class(self) -> Charset | None:
        """A class may also stand in a class."""
        if (named := super().posix_class()) is not None:
            return named
        self.at += 1
        inner = self._class(self.at - 1)
        assert isinstance(inner, Chars)
        return inner.charset

    def _members(self, start: int) -> Charset:
        members = super()._members(start)
        while found := self.take(self.class_operator):
            other = super()._members(start)
            only, only_other = charsets.without(members, other), charsets.without(other, members)
            ways = {
                "--": only,
                "&&": charsets.without(members, only),
                "~~": charsets.union([only, only_other]),
            }
            members = ways[found[0]]
        return members

    def escaped_point(self) -> int | None:
        found = self.take(r"U([0-9a-fA-F]{8})")
        return int(found[1], 16) if found else super().escaped_point()

    def class_is_empty(self) -> bool:
        return False


@cache
def _ecma_class(letter: str) -> Charset:
    return _ECMA_CLASSES[letter] if letter.islower() else charsets.inverse(_ECMA_CLASSES[letter.lower()])


@cache
def _long_assigned(charset: Charset) -> Charset:
    """The `regex` module knows newer characters than Rust's tables do, and Python only older ones."""
    points = (point for span in charsets.spans(charset) for point in range(*span))
    return charsets.without(
        charset, charsets.of("".join(c for c in map(chr, points) if unicodedata.category(c) == "Cn"))
    )
