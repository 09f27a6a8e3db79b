"""llama.cpp's grammars, with llama.cpp's meaning."""

import os
import re
from functools import lru_cache
from typing import TYPE_CHECKING

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.guards import compiling
from bytegate_grammars.regexes import charsets
from bytegate_grammars.regexes.tree import (
    ANY,
    EMPTY,
    Node,
    Repeat,
    character,
    chars,
    either,
    repeat,
    sequence,
)
from bytegate_grammars.rules import MOST_ITEMS, MOST_REPEATS, Grammar, GrammarParser, as_lark, source_text
from bytegate_grammars.rules.lexemes import split_into_lexemes
from bytegate_grammars.rules.tree import TOP, Rule, Rules, Token, forces_little

if TYPE_CHECKING:
    from llama_cpp.llama_grammar import LlamaGrammar

_WORD = re.compile(
    r"""(?P<blank>(?:[ \t]|\#[^\r\n]*)+) | (?P<newline>[\r\n]+) | (?P<head>[\w-]+)[ \t]*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)*+)\] | (?P<token>!?<[^>]+>)
    | (?P<count>[*+?] | \{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\}) | (?P<mark>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(
    r"""\\(?:x[0-9a-fA-F]{2}|(?:u|U0010|U000[0-9a-fA-F])[0-9a-fA-F]{4}|[trn\\"\[\]-])|(\\.)|.""",
    re.DOTALL,
)
_STRAYS = {
    '"': ("this string is never closed", 'add a "'),
    "[": ("this class is never closed", "add a ]"),
    "{": ("this count is malformed", "write {2}, {2,} or {2,5}"),
    ")": ("this ) closes nothing", "remove it"),
}
_USE_A_COUNT = "use a count such as {0,100}"
_DEEPEST = 10  # A deeper group becomes a rule, as the engine limits the nesting of parentheses.
_WIDEST = 100  # So does a wider one, which each group around it would copy.


def gbnf(grammar: "str | os.PathLike[str] | LlamaGrammar", root: str = "root") -> Constraint[str]:
    """Text that a GBNF grammar derives from its rule `root`. Takes text, a path or a `LlamaGrammar`."""
    return _gbnf(source_text(getattr(grammar, "_grammar", grammar), "GBNF"), root)


class Gbnf(Grammar):
    @compiling()
    def __init__(self, text: str, root: str) -> None:
        rules = split_into_lexemes(_GbnfParser(text).read(root))
        super().__init__((gbnf, text, root), as_lark(rules), forces_little(rules))
        self._show("GBNF grammar" if root == "root" else f"GBNF grammar, from its rule {root}")


_gbnf = lru_cache(maxsize=limits.CACHED_GRAMMARS)(Gbnf)


class _GbnfParser(GrammarParser):
    """It keeps a stack of its own, because generated grammars nest thousands deep."""

    syntax = "GBNF"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.rules: Rules = {}
        self.uses: dict[str, int] = {}
        self.name = ""
        self.items = 0
        # For the rule and each open group in it: where it starts, and the items of each option so far.
        self.open: list[tuple[int, list[list[Node]]]] = []

    def read(self, root: str) -> Rules:
        line_ended, heads = False, 0
        for word in _WORD.finditer(self.text):
            kind = word.lastgroup
            if kind == "blank":
                continue
            if kind == "newline":
                line_ended = len(self.open) == 1 and bool(self.open[0][1][-1])
            elif kind == "head":
                self._close_rule()
                self.name, self.open, line_ended = word["head"], [(word.start(), [[]])], False
                heads += 1
                if heads > limits.GBNF_RULES:
                    self.fail(word.start(), f"there are over {limits.GBNF_RULES:,} rules", "merge some")
            elif not self.open or (line_ended and word[0] != "|"):
                fix = "write `name ::= ...`, and put a rule that spans lines in parentheses"
                self.fail(word.start(), f"a rule should start here, not {excerpt(word[0], 20)}", fix)
            else:
                line_ended = False
                self._add(word)
        self._close_rule()
        for name, offset in {**self.uses, root: self.uses.get(root, 0)}.items():
            if name not in self.rules:
                self.fail(offset, f"there is no rule {excerpt(name)}", "define it with ::=")
        return {TOP: Rule(root), **self.rules}

    def _close_rule(self) -> None:
        if len(self.open) > 1:
            self.fail(self.open[-1][0], "this ( is never closed", "add a )")
        if self.open:
            self.rules[self.name] = self._close_group()

    def _close_group(self) -> Node:
        start, options = self.open.pop()
        if any(sum(isinstance(item, Repeat) for item in items) > MOST_REPEATS for items in options):
            self.fail(start, f"this has over {MOST_REPEATS:,} repeats in a row", _USE_A_COUNT)
        return either(*(sequence(*items) for items in options))

    def _add(self, word: re.Match[str]) -> None:
        start, items = word.start(), self.open[-1][1][-1]
        self.items += len(word[0]) if word.lastgroup in ("text", "set") else 1
        if self.items > 2 * MOST_ITEMS:
            self.fail(start, f"there are over {2 * MOST_ITEMS:,} characters and items", "shorten the grammar")
        match word.lastgroup, word[0]:
            case "name", name:
                self.uses.setdefault(name, start)
                items.append(Rule(name))
            case "text", _:
                items.append(sequence(*map(character, self._points(word, "text"))))
            case "set", _:
                items.append(self._set(word))
            case "token", _:
                items.append(self._token(word))
            case "count", _ if items:
                items[-1] = self._shallow(self._repeated(items[-1], word))
            case "count", mark:
                self.fail(start, f"{mark} has nothing to repeat", "put it after an item")
            case _, ".":
                items.append(ANY)
            case _, "|":
                self.open[-1][1].append([])
            case _, "(":
                self.open.append((start, [[]]))
            case _, ")" if len(self.open) > 1:
                group = self._shallow(self._close_group())
                self.open[-1][1][-1].append(group)
            case _, mark:
                unknown = f"{mark!r} means nothing here", "put text in double quotes"
                self.fail(start, *_STRAYS.get(mark, unknown))

    def _shallow(self, tree: Node) -> Node:
        if tree.depth < _DEEPEST and len(tree.children) < _WIDEST:
            return tree
        if len(self.rules) > limits.LARK_RULES:
            self.fail(self.open[-1][0], "groups nest too deeply", _USE_A_COUNT)
        name = f"{self.name}.{len(self.rules)}"
        self.rules[name] = tree
        return Rule(name)

    def _repeated(self, body: Node, word: re.Match[str]) -> Node:
        least, most = self.counts(word)
        if least > limits.PATTERN_REPEATS:
            self.fail(word.start(), f"the minimum count is over {limits.PATTERN_REPEATS:,}", "lower it")
        match least, most, body.parts:
            case 0, 1, (*head, Repeat(again, 0, int(count))) if tuple(head) == again.parts:
                return repeat(again, 0, count + 1)  # `(x (x)?)?`, as llama-cpp-python writes `x{0,2}`.
        return repeat(body, least, most)

    def _points(self, word: re.Match[str], group: str) -> list[int]:
        if "\\" not in word[group]:
            return [*map(ord, word[group])]
        return [self._point(found) for found in _CHARACTER.finditer(self.text, *word.span(group))]

    def _point(self, found: re.Match[str]) -> int:
        if found[1]:
            self.fail(found.start(), f"{found[1]!r} is not a whole escape", r"write \\, \n, \xFF or \uFFFF")
        if len(found[0]) > 2:
            return int(found[0][2:], 16)
        return ord({"\\t": "\t", "\\r": "\r", "\\n": "\n"}.get(found[0], found[0][-1]))

    def _set(self, word: re.Match[str]) -> Node:
        negated = word["set"].startswith("^")
        members = [*_CHARACTER.finditer(self.text, word.start("set") + negated, word.end("set"))]
        if not members:
            return EMPTY  # llama.cpp skips an empty class.
        spans, index = [], 0
        while index < len(members):
            last = index + 2 if index + 2 < len(members) and members[index + 1][0] == "-" else index
            low, high = self._point(members[index]), self._point(members[last])
            spans.append(charsets.span(low, high) if low <= high else ())
            index = last + 1
        listed = charsets.union(spans)
        return chars(charsets.inverse(listed) if negated else listed)

    def _token(self, word: re.Match[str]) -> Node:
        if word[0].startswith("!"):
            # A run of other tokens is any text, as control tokens are written only where they are named.
            if self.text[word.end() : word.end() + 99].lstrip(" \t")[:1] not in ("*", "+"):
                self.fail(word.start(), "any one token could be a control token", "follow it with * or +")
            return ANY
        number = re.fullmatch(r"<\[([0-9]{1,9})\]>", word[0])
        return Token(int(number[1]) if number else word[0], word.start())
