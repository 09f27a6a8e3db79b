"""Lark text as a tree for each definition. It takes the `lark` package's syntax, and llguidance's."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple, NoReturn

import regex

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.engine import CompileError, compile_grammar
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import excerpt, pattern_for, place
from bytegate_grammars.json_text import load_json_at
from bytegate_grammars.regexes import USE_THE_REGEX_MODULE, charsets, from_python, from_rust
from bytegate_grammars.regexes.reading import PythonParser, refuse
from bytegate_grammars.regexes.tree import (
    ANYTHING,
    CAPTURES,
    EMPTY,
    END,
    START,
    Branch,
    Either,
    Node,
    character,
    chars,
    either,
    repeat,
    sequence,
)
from bytegate_grammars.rules import MOST_ITEMS, MOST_REPEATS, GrammarParser
from bytegate_grammars.rules.tree import IRREGULAR, Guarded, Opaque, Sealed, Terminal, Token

_BLANKS = r"(?:[ \t\r]|\\[ \r]*\n|(?:#|//)[^\n]*)*+"
_LINES = r"(?:\s|(?:#|//)[^\n]*)*+"
_NAME = r"_*[A-Za-z](?:\w|-(?!>))*"
_STRING = r'"((?:[^"\\\n]|\\[^\n])*+)"'
_ENDS_A_SEQUENCE = r"(?=[\n|&)\]}]|->|%if|\Z)"
_NAMES = rf"\s*{_NAME}(?:\s*,\s*{_NAME})*\s*"
_COUNT = r"[*+?]|~[ \t]*[0-9]+(?:[ \t]*\.\.[ \t]*[0-9]+)?|\{(?!\s*\})\s*[0-9]*\s*(?:,\s*[0-9]*\s*)?\}"
_FIXES = {"'": "put text in double quotes", ":": "write `name: ...`, and start each on a line of its own"}
_REFUSED_OPTIONS = {
    "stop": ("would take text back from the model", "use suffix= or lazy"),
    "max_tokens": ("cannot be checked on text", "bound the length, as in /.{1,200}/"),
    "temperature": ("would be ignored", "pass temperature= when generating"),
}
_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_DECIMAL}(?:{_EXPONENT})?|[0-9]+{_EXPONENT})"
_NUMBER = rf"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:{_EXPONENT})?"
LIBRARIES = {
    "common": {
        "DIGIT": "[0-9]",
        "HEXDIGIT": "[0-9A-Fa-f]",
        "INT": "[0-9]+",
        "DECIMAL": _DECIMAL,
        "FLOAT": _FLOAT,
        "NUMBER": _NUMBER,
        "SIGNED_INT": "[+-]?[0-9]+",
        "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
        "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
        "_EXP": _EXPONENT,
        "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
        "_STRING_INNER": ".*?",
        "_STRING_ESC_INNER": r"(?:[^\\\n]|\\.)*?",
        "LCASE_LETTER": "[a-z]",
        "UCASE_LETTER": "[A-Z]",
        "LETTER": "[A-Za-z]",
        "WORD": "[A-Za-z]+",
        "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
        "WS_INLINE": r"[ \t]+",
        "WS": r"[ \t\n\f\r]+",
        "CR": r"\r",
        "LF": r"\n",
        "NEWLINE": r"(?:\r?\n)+",
        "SH_COMMENT": "#.*",
        "CPP_COMMENT": "//.*",
        "SQL_COMMENT": "--.*",
        "C_COMMENT": r"/\*[^*]*\*+(?:[^*/][^*]*\*+)*/",
    },
    "unicode": {"WS_INLINE": r"[ \t\xa0]+", "WS": r"[ \t\n\f\r\xa0]+"},
}
_ESCAPE = re.compile(
    r'\\(?:[ntrf"\\]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U(?:000[0-9a-fA-F]|0010)[0-9a-fA-F]{4})'
)
# Python would take `[[:alpha:]]` and `[a-z&&[^x]]` for other classes.
_RUST_CLASS = re.compile(r"\[:\^?[a-z]+:\]|\[(?:\\.|[^\]\\]){1,200}?(?:&&|--|~~)")
_ENDS = (END,), (PythonParser("").dollar(),)


class Use(Branch):
    """A name where it is used, with the arguments of a template as its items."""

    name: str
    offset: int
    argument: str = ""  # Of a parametric rule.
    is_bracketed: bool = False  # `[NAME]` is a token, unless there is such a terminal.
    own_features = IRREGULAR


class Definition(NamedTuple):
    body: Node | None  # None if it is only declared.
    offset: int
    parameters: tuple[str, ...] = ()
    is_lazy: bool = False


@dataclass(eq=False)
class Scope:
    """A whole grammar, or one inside `%lark {...}`."""

    offset: int
    definitions: dict[str, Definition] = field(default_factory=dict)
    ignored: list[Terminal] = field(default_factory=list)
    ignores_once: bool = False


class Nested(Node):
    scope: Scope
    own_features = IRREGULAR


class Embedded(NamedTuple):
    """The schema of a `%json`, and its line and column."""

    place: str
    schema: Constraint[Any]


class LarkParser(GrammarParser):
    syntax = "Lark"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.schemas: dict[str, Embedded] = {}  # By the name under which the engine captures their values.
        self._words = self._definitions = self._repeats = self._depth = 0

    def read(self) -> Scope:
        scope = self._scope(0)
        if self.peek():
            self._expected("a rule or a terminal")
        return scope

    def _take(self, syntax: str) -> re.Match[str] | None:
        """Reads what comes next, if it fits, and the blanks after it."""
        if not (found := self.take(syntax)):
            return None
        self.take(_BLANKS)
        self._words += bool(found[0])
        if self._words > MOST_ITEMS:
            self.fail(found.start(), f"there are over {MOST_ITEMS:,} words", "shorten the grammar")
        return found

    def _need(self, syntax: str, what: str) -> re.Match[str]:
        return self._take(syntax) or self._expected(what)

    def _expected(self, what: str) -> NoReturn:
        mark, rest = self.peek(), self.text[self.at :].partition("\n")[0]
        if mark in (")", "]", "}"):
            self.fail(self.at, f"this {mark} closes nothing", "remove it")
        if mark in ('"', "/") and mark not in rest[1:]:
            self.fail(self.at, f"this {mark} is never closed", f"add a {mark}")
        found = excerpt(rest, 20) if rest else "the end of the line"
        self.fail(self.at, f"{what} should stand here, not {found}", _FIXES.get(mark, "correct the syntax"))

    def _scope(self, start: int) -> Scope:
        scope, changes = Scope(start), []
        while self._take(_LINES) and not self._take(r"(?=\}|\Z)"):
            start, self._repeats = self.at, 0
            match directive := (self._take(r"%\w+") or [""])[0]:
                case "":
                    self._define(scope, *self._definition())
                case "%override" | "%extend":
                    changes.append((directive, *self._definition()))
                case "%ignore":
                    scope.ignored.append(Terminal(self._options(), start))
                case "%import":
                    self._import(scope)
                case "%declare":
                    while name := self._take(_NAME):
                        self._define(scope, name[0], Definition(None, name.start()))
                case "%llguidance":
                    self._configure(scope, self._json(), start)
                case _:
                    self.fail(start, f"{directive} starts no statement", "put it in a rule, or remove it")
            self._need(r"(?=\n|\}|\Z)", "the end of the line")
        for directive, changed, new in changes:
            if not (old := scope.definitions.get(changed)):
                self.fail(new.offset, f"there is no {changed!r} to {directive[1:]}", f"remove {directive}")
            if directive == "%extend" and old.body and new.body:
                new = old._replace(body=Either((new.body, old.body)))
            scope.definitions[changed] = new
        return scope

    def _define(self, scope: Scope, name: str, definition: Definition) -> None:
        if scope.definitions.setdefault(name, definition).body != definition.body:
            self.fail(definition.offset, f"{name!r} is defined twice", "rename one, or put %override first")
        self._definitions += 1
        if self._definitions > limits.LARK_RULES:
            self.fail(self.at, f"there are over {limits.LARK_RULES:,} rules and terminals", "merge some")

    def _definition(self) -> tuple[str, Definition]:
        """Priorities, aliases, captures and the marks before a name shape only a parse tree."""
        head = self._need(rf"[!?]*({_NAME})(?:[ \t]*::[ \t]*_)?", "a rule or a terminal")
        listed = self._take(rf"\{{{_NAMES}\}}")
        self._take(r"\.[ \t]*[+-]?[0-9]+")
        is_lazy, suffix = False, EMPTY
        if self._take(r"\["):
            while option := self._take(r"(\w+)[ \t]*(=?)"):
                if option[1] not in ("capture", "stop_capture", "lazy", "suffix"):
                    message, fix = _REFUSED_OPTIONS.get(option[1], ("is no option of a rule", "remove it"))
                    self.fail(option.start(), f"{option[1]}{option[2]} {message}", fix)
                value = self._atom() if option[2] else EMPTY
                is_lazy |= option[1] in ("lazy", "suffix")
                suffix = value if option[1] == "suffix" else suffix
                self._take(",")
            self._need(r"\]", "a ]")
        if self._take("(?=::=)"):
            self.fail(self.at, "::= is not Lark's", "write a colon, or read this grammar as GBNF")
        self._need(":", "a colon")
        parameters = tuple(re.findall(_NAME, listed[0])) if listed else ()
        return head[1], Definition(sequence(self._options(), suffix), head.start(), parameters, is_lazy)

    def _import(self, scope: Scope) -> None:
        path = self._need(rf"\.?{_NAME}(?:\.{_NAME})*", "a name such as common.INT")
        if listed := self._take(rf"\({_NAMES}\)"):
            library, names = path[0], {name: name for name in re.findall(_NAME, listed[0])}
        else:
            library, _, name = path[0].rpartition(".")
            names = {self._need(_NAME, "a name")[0] if self._take("->") else name: name}
        for alias, name in names.items():
            if not (pattern := LIBRARIES.get(library, {}).get(name)):
                message = f"{library}.{name} cannot be imported, as it is not in lark's common or unicode"
                self.fail(path.start(), message, "paste its definition here")
            self._define(scope, alias, Definition(_pattern(pattern, ""), path.start()))

    def _configure(self, scope: Scope, options: Any, start: int) -> None:
        if not isinstance(options, dict):
            self.fail(start, "%llguidance takes an object", "write %llguidance {}")
        for option in options.keys() - {"ignore_once", "allow_initial_skip"}:
            if options[option]:
                self.fail(start, f"the option {excerpt(option)} is not supported", "remove it")
        scope.ignores_once = bool(options.get("ignore_once", scope.ignores_once))

    def _options(self) -> Node:
        options = [self._option()]
        while self._take(rf"{_LINES}\|"):
            options.append(self._option())
            if len(options) > limits.OPTIONS:
                self.fail(self.at, f"this has over {limits.OPTIONS:,} options", "write them as one /a|b|c/")
        return Either(tuple(options)) if options[1:] else options[0]

    def _option(self) -> Node:
        parts = [self._sequence()]
        while self._take("&"):
            parts.append(self._sequence())
        if self._take("->"):
            self._need(_NAME, "a name")
        tree = Opaque(tuple(parts), ("", *[" & "] * len(parts[1:]), ""), ANYTHING) if parts[1:] else parts[0]
        return Guarded(tree, self._formula()) if self._take("%if") else tree

    def _sequence(self) -> Node:
        items = []
        while not self._take(_ENDS_A_SEQUENCE):
            items.append(self._repeated(self._atom()))
        return sequence(*items)

    def _repeated(self, body: Node) -> Node:
        if not (count := self._take(_COUNT)):
            return body
        self._repeats += 1
        if self._repeats > MOST_REPEATS:
            self.fail(count.start(), f"this rule has over {MOST_REPEATS:,} repeats", "use a count: {0,100}")
        return repeat(body, *self.counts(count))

    def _atom(self) -> Node:
        start = self.at
        if found := self._take(_NAME):
            arguments: list[Node] = []
            if self._take(r"\{(?=\s*[^\s0-9,])"):
                while not arguments or self._take(","):
                    arguments.append(self._inner(start, self._atom))
                self._need(r"\}", "a }")
            return Use(tuple(arguments), found[0], start, "::" + self._formula() if self._take("::") else "")
        if found := self._take(rf"{_STRING}[ \t]*\.\.[ \t]*{_STRING}"):
            return self._literal(start, _span, found[1], found[2])
        if found := self._take(rf"{_STRING}(i?)"):
            return self._literal(start, _string, found[1], found[2])
        if found := self._take(r"/((?:[^/\\]|\\.)++)/([imslux]*)"):
            return self._literal(start, _pattern, found[1], found[2])
        if found := self._take(r"\[(/?[A-Z][A-Z0-9_]*)\]"):
            return Use((), found[1], start, is_bracketed=True)
        if found := self._take(rf"<{_STRING}>|<[^<>\s]+>"):
            return Token(self._token(found), start)
        if self._take("~"):
            # A bare negation matches any bytes, and so any control token. This one matches only UTF-8.
            return Opaque((self._inner(start, self._atom),), ("/(?s:.*)/ & ~", ""), ANYTHING)
        if self._take("%json"):
            return self._schema(self._json(), start)
        if self._take("%regex"):
            return self._literal(start, _unread, f"%regex {json.dumps(self._json())}")
        opening = self._need(r"[(\[]|%lark[ \t]*\{", "a name, a string or a pattern")[0][-1]
        closing = {"(": ")", "[": "]", "{": "}"}[opening]
        tree = self._inner(start, (lambda: Nested(self._scope(start))) if opening == "{" else self._options)
        if not self._take(rf"{_LINES}\{closing}"):
            self.fail(start, f"this {opening} is never closed", f"add a {closing} before the line ends")
        return repeat(tree, 0, 1) if opening == "[" else tree

    def _inner(self, start: int, read: Callable[[], Node]) -> Node:
        self._depth += 1
        if self._depth > limits.LARK_NESTING:
            self.fail(start, f"groups nest over {limits.LARK_NESTING} deep", "move the inner ones to a rule")
        tree = read()
        self._depth -= 1
        return tree

    def _literal(self, start: int, read: Callable[..., Node], *words: str) -> Node:
        try:
            tree = read(*words)
        except ConstraintError as error:
            self.fail(start, *error.problems[0][2:])
        return tree if tree is EMPTY else Terminal(tree, start)

    def _formula(self) -> str:
        """The argument or the condition of a parametric rule. The engine checks it."""
        formula = self._need(r"\w+", "a condition or a value")[0]
        while True:
            is_open = formula.count("(") > formula.count(")")
            if not (found := self._take(r"[\w:,\[\]()]" if is_open else r"(?<=\w)\(")):
                return formula
            formula += found[0]

    def _token(self, word: re.Match[str]) -> str | int:
        if word[1] is not None:
            return _unescaped(word[1])
        if number := re.fullmatch(r"<\[([0-9]{1,9})\]>", word[0]):
            return int(number[1])
        if re.fullmatch(r"<\[[0-9^*,-]+\]>", word[0]):
            message = f"the range {excerpt(word[0])} could let control tokens in"
            self.fail(word.start(), message, "name each token, or write /(?s:.*)/ for any text")
        return word[0][1:-1] if word[0].startswith("<[") else word[0]

    def _json(self) -> Any:
        try:
            value, self.at = load_json_at(self.text, self.at, unique=False)
        except json.JSONDecodeError as error:
            self.fail(error.pos, f"this is not JSON ({error.msg})", "correct it")
        except ValueError:
            self.fail(self.at, "this JSON nests too deeply or has too long a number", "simplify it")
        self._take("")
        return value

    def _schema(self, value: Any, start: int) -> Node:
        from bytegate_grammars.types import json_schema

        here = place(self.text, start)
        whitespace: Literal["spaced", "compact", "flexible"] = "spaced"
        if isinstance(value, dict) and (options := value.pop("x-guidance", None)):
            if options not in ({"whitespace_flexible": True}, {"whitespace_flexible": False}):
                self.fail(start, "x-guidance may set only whitespace_flexible", "remove the rest")
            whitespace = "flexible" if options["whitespace_flexible"] else "compact"
        try:
            schema = json_schema(value, whitespace=whitespace)
        except ConstraintError as error:
            heading = f"In the schema at {here} of the grammar: " + str(error).partition("\n")[0]
            raise ConstraintError(heading, error.problems) from None
        name, text = f"json at {start}", f"%lark {{\n{schema.grammar}\n}}"
        self.schemas[name] = Embedded(here, schema)
        return Sealed((), (text,), _outline(schema.grammar), f'[capture="{name}"]')


def _unescaped(written: str) -> str:
    """A backslash before any other character is itself."""
    text = _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), written)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # As JSON writes 🌧.


def _string(written: str, flags: str) -> Node:
    text = _unescaped(written)
    if flags or len(text) > limits.PATTERN_LENGTH:
        return _pattern(pattern_for(text), flags)
    return sequence(*map(character, map(ord, text)))


def _span(first: str, last: str) -> Node:
    ends = [*map(_unescaped, (first, last))]
    if {*map(len, ends)} != {1} or ends[1] < ends[0]:
        refuse("", 0, "this is no range", 'give two single characters in order, as in "a".."z"')
    return chars(charsets.span(*map(ord, ends)))


@lru_cache(maxsize=1024)
def _pattern(written: str, flags: str) -> Node:
    """In Python's syntax, as `lark` reads it, or else in Rust's, as llguidance does."""
    source = f"(?{flags}){written}" if flags else written
    if len(source) > limits.PATTERN_LENGTH:
        if _repeats(source):
            message = f"this pattern has repeats and over {limits.PATTERN_LENGTH:,} characters"
            refuse("", 0, message, "split it into terminals")
        return _unread(f"/{source}/")
    if _RUST_CLASS.search(source) and (tree := _as_rust(source)):
        return tree
    try:
        tree = from_python(source).tree
    except ConstraintError as error:
        if tree := _as_rust(source):
            return tree
        if error.problems[0].fix != USE_THE_REGEX_MODULE:
            raise
        tree = from_python(source, module=regex).tree  # As with lark's `regex=True`.
    if tree.features & CAPTURES:
        refuse("", 0, "no mask can enforce a back-reference", """list the cases, as in /"[^"]*"|'[^']*'/""")
    return _unanchored(tree)


def _unread(expression: str) -> Node:
    """One of the engine's expressions, for it alone to read."""
    try:
        start = _outline(f"start: {expression}\n", is_foreign=True)
    except CompileError as error:
        refuse("", 0, complaint(error), "correct it")
    repeats = _repeats(expression) if expression.startswith("/") else 0
    return Opaque((), (expression,), start, unread_repeats=repeats)


def _repeats(source: str) -> int:
    """How many parts of a pattern are repeated, or have an empty option."""
    return len(re.findall(r"[?*+{]|[(:|](?=\|)|\|\)", re.sub(r"\\.|\(\?", "x", source)))


def _outline(grammar: str, is_foreign: bool = False) -> Node:
    """Any text that starts as one of the engine's grammars may."""
    matcher = compile_grammar(grammar, is_foreign=is_foreign)
    allowed = matcher.compute_logit_bias()
    firsts = [charsets.span(byte, byte) for byte in range(128) if allowed[byte]]
    if any(allowed[128:256]):
        firsts.append(charsets.span(128, charsets.END - 1))
    text = sequence(chars(charsets.union(firsts)), ANYTHING)
    return repeat(text, 0, 1) if matcher.is_accepting() else text


def complaint(error: CompileError) -> str:
    """The engine's words, without their place in a text that the user did not write."""
    words = re.sub(r"(?s)^(?:at )?(?:\d+\(\d+\): )?|\n +\d+ \|.*", "", error.reason)
    return "".join(filter(str.isprintable, " ".join(words.split())))[:300]


def _as_rust(source: str) -> Node | None:
    """None unless the engine takes the pattern. It stays unread if our own parser does not."""
    with suppress(ConstraintError):
        tree = _unread(f"/{source}/")
        with suppress(ConstraintError):
            tree = _unanchored(from_rust(source).tree)
        return tree
    return None


def _unanchored(tree: Node) -> Node:
    """`^` and `$` around a pattern stand for its own ends."""
    options = []
    for row in (option.parts for option in tree.options):
        first = 1 if row[:1] == (START,) else 0
        last = len(row) - 1 if row[-1:] in _ENDS else len(row)
        options.append(sequence(*row[first:last]))
    return either(*options)
