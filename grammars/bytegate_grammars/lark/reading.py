"""A user's Lark as Lark that is safe to compile. This reads only words; the engine checks the syntax."""

import json
import re
from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, Problem
from bytegate_grammars.json_text import load_json_at
from bytegate_grammars.quoting import excerpt, place
from bytegate_grammars.user_grammar import MOST_ITEMS, MOST_REPEATS, Marker, with_stand_ins

if TYPE_CHECKING:
    from bytegate_grammars.schema import JsonConstraint

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_WORD = re.compile(
    rf"""(?P<blank>[ \t\r]+|(?:\#|//)[^\n]*) | (?P<string>{_STRING}i?(?:[ \t]*\.\.[ \t]*{_STRING})?)
    | <(?P<quoted>{_STRING})> | (?P<bracketed>\[/?[A-Z][A-Z0-9_]*\]) | (?P<regex>/(?:[^/\\]|\\.)++/[imslux]*)
    | (?P<token><[^<>\s]+>) | (?P<directive>%\w+) | (?P<name>_?[A-Za-z][\w-]*)
    | (?P<number>[0-9]+) | ::|(?s:.)""",
    re.VERBOSE,
)
_REFUSED_ATTRIBUTES = {
    "stop": ("would take text back from the model", "use suffix= or lazy"),
    "max_tokens": ("cannot be checked on text", "bound the length, as in /.{1,200}/"),
    "temperature": ("would be ignored", "pass temperature= when generating"),
}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Embedded(NamedTuple):
    place: str
    schema: "JsonConstraint"


class LarkParser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.pieces: list[str | Marker] = []
        self.schemas: dict[str, Embedded] = {}  # By the name under which the engine captures their values.
        self._origins: list[int] = []
        self._open: list[tuple[str, int]] = []  # Brackets, and each ~ that still lacks its operand.
        self._definitions = self._repeats = self._options = 0
        imports = " ".join(re.findall(r"^[ \t]*%import.*", text, re.MULTILINE))
        defined = re.findall(r"(?:^|\{)[ \t]*([\w-]+)(?:\.-?\d+)?[ \t]*:", text, re.MULTILINE)
        self._names = {*defined, *re.findall(r"[\w-]+", imports)}
        offset = 0
        while word := _WORD.match(text, offset):
            offset = self._read(word)
        for mark, start in self._open:
            self.fail(
                start, f"this {mark} is never closed" if mark != "~" else "~ negates nothing", "finish it"
            )
        self._emit("\n", len(text))

    def fail(self, offset: int, message: str, fix: str) -> NoReturn:
        problem = Problem(place(self.text, offset), "Lark", message, fix)
        raise ConstraintError("The grammar cannot be used.", [problem]) from None

    def explain(self, error: ConstraintError) -> NoReturn:
        """Raises the engine's complaint with its place in the user's text."""
        found = re.search(r"(\d+)\((\d+)\): (.*?)(?:\n +\d+ \||\Z)", str(error), re.DOTALL)
        if "no start rule" in str(error):
            self.fail(0, "there is no rule 'start'", "define it, as in `start: ...`")
        if not found:
            raise error from None
        pieces = [piece.encode() for piece in with_stand_ins(self.pieces)]
        lines = b"".join(pieces).split(b"\n")[: int(found[1]) - 1]
        position = sum(map(len, lines)) + len(lines) + int(found[2]) - 1
        index = min(bisect_right([*accumulate(map(len, pieces))], position), len(pieces) - 1)
        offset = self._origins[index]
        if unknown := re.search(r'unknown name: "([\w-]+)"', found[3]):
            if use := re.compile(rf"(?<![\w\"-]){unknown[1]}(?![\w\"-])").search(self.text, offset):
                offset = use.start()
            self.fail(
                offset, f"there is no rule or terminal {unknown[1]!r}", "define it, or quote it as text"
            )
        if "fuel" in found[3] or "too big" in found[3]:
            self.fail(
                offset, "this is too large for the engine", "lower its counts, or make terminals into rules"
            )
        message = "".join(filter(str.isprintable, " ".join(found[3].split())))[:300]
        self.fail(offset, message, "correct the syntax; terminals are UPPERCASE and text is in double quotes")

    def _emit(self, piece: str | Marker, origin: int) -> None:
        self.pieces.append(piece)
        self._origins.append(origin)

    def _read(self, word: re.Match[str]) -> int:
        """Emits one word, and says where the next begins."""
        kind, text, start, end = word.lastgroup, word[0], word.start(), word.end()
        piece: str | Marker = text
        if kind == "bracketed" and text[1:-1] not in self._names:  # Else it is an optional terminal.
            piece = Marker(text, self.text, start)
        elif kind in ("quoted", "token"):
            piece = Marker(self._token(word), self.text, start)
        elif kind == "regex":
            self._check_regex(word)
        elif text in ("%json", "%llguidance", "%regex"):
            value, end = self._json(end)
            piece = self._directive(text, value, start) or self.text[start:end]
        elif text in _REFUSED_ATTRIBUTES and self.text[end : end + 99].lstrip(" \t").startswith("="):
            message, fix = _REFUSED_ATTRIBUTES[text]
            self.fail(start, f"{text}= {message}", fix)
        elif text in ('"', "/"):
            self.fail(start, f"this {text} is never closed", f"add a {text}")
        elif text == "~" and not re.match(r"[ \t]*[0-9]", self.text[end : end + 99]):
            # A bare negation matches any bytes, and so any control token. This one matches only UTF-8.
            piece = "~(~/(?s:.*)/ | "
            self._push(text, start)
        elif text in _CLOSERS:
            self._push(text, start)
        elif text in _CLOSERS.values() and not (self._open and _CLOSERS.get(self._open.pop()[0]) == text):
            self.fail(start, f"this {text} closes nothing", "remove it")
        self._count(text, start)
        self._emit(piece, start)
        if kind != "blank" and text not in ("~", *_CLOSERS):
            while self._open and self._open[-1][0] == "~":
                self._emit(")", self._open.pop()[1])
        return end

    def _count(self, text: str, start: int) -> None:
        if text == ":":
            self._definitions += 1
            self._repeats = self._options = 0
            if self._definitions > limits.LARK_RULES:
                self.fail(start, f"there are over {limits.LARK_RULES:,} rules and terminals", "merge some")
        self._repeats += text in ("?", "*", "[", "{")
        self._options += text == "|"
        if self._repeats > MOST_REPEATS:
            self.fail(start, f"this rule has over {MOST_REPEATS:,} repeats", "use a count such as {0,100}")
        if self._options >= limits.OPTIONS:
            self.fail(start, f"this rule has over {limits.OPTIONS:,} options", "write them as one /a|b|c/")
        if len(self.pieces) > MOST_ITEMS:
            self.fail(start, f"there are over {MOST_ITEMS:,} words and blanks", "shorten the grammar")

    def _push(self, mark: str, start: int) -> None:
        self._open.append((mark, start))
        if len(self._open) > limits.LARK_NESTING:
            self.fail(start, f"groups nest over {limits.LARK_NESTING} deep", "move the inner ones to a rule")

    def _token(self, word: re.Match[str]) -> str | int:
        if word["quoted"]:
            return str(self._json(word.start("quoted"))[0])
        if number := re.fullmatch(r"<\[([0-9]{1,9})\]>", word[0]):
            return int(number[1])
        if re.fullmatch(r"<\[[0-9^*,-]+\]>", word[0]):
            message = f"the range {excerpt(word[0])} could let control tokens in"
            self.fail(word.start(), message, "name each token, or write /(?s:.*)/ for any text")
        return word[0][1:-1] if word[0].startswith("<[") else word[0]

    def _check_regex(self, word: re.Match[str]) -> None:
        if len(word[0]) > limits.PATTERN_LENGTH and re.search(r"[?*+{]", word[0].replace("(?", "")):
            message = f"this pattern has repeats and over {limits.PATTERN_LENGTH:,} characters"
            self.fail(word.start(), message, "split it into terminals")

    def _json(self, offset: int) -> tuple[Any, int]:
        try:
            return load_json_at(self.text, offset, unique=False)
        except json.JSONDecodeError as error:
            self.fail(error.pos, f"this is not JSON ({error.msg})", "correct it")
        except ValueError:
            self.fail(offset, "this JSON nests too deeply or has too long a number", "simplify it")

    def _directive(self, name: str, value: Any, start: int) -> str | None:
        """What to write in its place, if it cannot stay as it is."""
        if name == "%json":
            return self._schema(value, start)
        if name == "%llguidance" and isinstance(value, dict):
            for option in value.keys() - {"ignore_once", "allow_initial_skip"}:
                if value[option]:
                    self.fail(start, f"the option {excerpt(option)} is not supported", "remove it")
        return None

    def _schema(self, value: Any, start: int) -> str:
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
            heading = str(error).partition("\n")[0]
            raise ConstraintError(
                f"In the schema at {here} of the grammar: {heading}", error.problems
            ) from None
        self.schemas[name := f"json at {start}"] = Embedded(here, schema)
        return f'%lark {{\nstart[capture="{name}"]: %lark {{\n{schema.grammar}\n}}\n}}'
