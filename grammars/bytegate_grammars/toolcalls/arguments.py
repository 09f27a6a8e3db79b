"""A call's arguments: their grammar, and their JSON text where the model writes them in another way.

They are one JSON object, or fields such as `<parameter=city>Paris</parameter>`. A field's value may have no
quotes, or be in a model's own notation, such as Python's or `{city:<|"|>Paris<|"|>}`.
"""

import ast
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.constraint import Markers
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.escaping import literal
from bytegate_grammars.json_text import dump_json
from bytegate_grammars.lark_writer import LarkWriter, Shuffle
from bytegate_grammars.schema.domains import UNBOUNDED, Constants, Object, String, Term
from bytegate_grammars.schema.grammar_plan import Form, Plan, write_constant
from bytegate_grammars.schema.json_grammar import JsonGrammar, Punctuation
from bytegate_grammars.schema.strings import RAW, write_string
from bytegate_grammars.toolcalls.marked_text import (
    ANY,
    BLANKS,
    GAP,
    MARKS,
    MarkedWriter,
    from_bytes,
    to_bytes,
    with_gaps,
)
from bytegate_grammars.toolcalls.syntax import Fields, Notation
from bytegate_grammars.toolcalls.tools import Tool
from bytegate_grammars.types import json_schema

KEY = r"""[^\s{}\[\](),:<>='"][^\n{}\[\](),:<>='"]*"""  # One that can stand without quotes.

_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPED = r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'"
_ESCAPE = r"""\\([\\'"nrt]|x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3})"""
_ANY_LAYOUT = Punctuation(
    comma=f"/ ?,{BLANKS}?/",
    colon="/ ?: ?/",
    braces=(rf"/\{{{BLANKS}?/", rf"/{BLANKS}?\}}/"),
    brackets=(rf"/\[{BLANKS}?/", rf"/{BLANKS}?\]/"),
)


def escaped(data: bytes) -> bytes:
    """Part of a string, even part of a character, as it stands between JSON's quotes."""
    return dump_json(data.translate(None, MARKS).decode("latin-1"))[1:-1].encode("latin-1")


def translate(text: str, notation: Notation) -> str:
    """JSON for marked text in a notation. It goes token by token, so digits and repeated keys are kept."""
    if notation.is_json:
        return _WORDS.get(text, text)
    width = len(notation.quote)

    def token(found: re.Match[str]) -> str:
        if found["string"]:
            return dump_json(found[0][width:-width] if width > 1 else _unescaped(found[0]))
        if found["key"]:
            return dump_json(found["key"])
        return _WORDS.get(found[0]) or found[0][0] + " "

    return _tokens(notation).sub(token, text)


def _unescaped(quoted: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(quoted.replace("\n", r"\n")))
    except (SyntaxError, ValueError):
        return quoted[1:-1]


@cache
def _tokens(notation: Notation) -> re.Pattern[str]:
    quote = re.escape(notation.quote)
    string = _ESCAPED if len(notation.quote) == 1 else f"{quote}.*?{quote}"
    key = f"{KEY}(?=:)" if notation.bare_keys else "(?!)"
    return re.compile(rf"(?P<string>{string})|(?P<key>{key})|True|False|None|[,:] ?", re.DOTALL)


class Parameter:
    """What an argument may be: a value that satisfies any one of `terms`."""

    def __init__(self, plan: Plan, terms: Iterable[Term]) -> None:
        self._plan = plan
        self._terms = [term for term in dict.fromkeys(terms) if term in plan.forms]
        self.kinds = {kind for term in self._terms for form in plan.forms[term] for kind in _kinds_of(form)}

    def accepts(self, text: str) -> bool:
        try:
            value = json_schema({}).parse(text)
        except GenerationError:
            return False
        return any(self._plan.validator.satisfies(term, value) for term in self._terms)

    def from_raw(self, data: bytes, notation: Notation) -> bytes:
        """JSON for a value written without quotes. It is a string unless it reads as another valid value."""
        other = translate(from_bytes(data), notation)
        is_other = other == other.strip() and not other.startswith('"') and self.accepts(other)
        return to_bytes(other) if is_other else b'"%s"' % escaped(data)


class Parameters:
    """The objects that a tool's arguments may be, and what the `listed` keys and any `other` may hold."""

    def __init__(self, tool: Tool) -> None:
        self.plan = plan = tool.json.plan
        forms = plan.forms[plan.root]
        self.objects = [(form, form.domain) for form in forms if isinstance(form.domain, Object)]
        domains = [domain for _, domain in self.objects]
        keys = dict.fromkeys(key for domain in domains for key in domain.properties)
        self.listed = {key: Parameter(plan, (domain.child(key) for domain in domains)) for key in keys}
        self.other = Parameter(plan, (term for form, _ in self.objects for _, term in form.extras))


parameters_of = lru_cache(limits.BRANCHES)(Parameters)


def _kind_of(constant: object) -> str:
    """Without quotes, a value can be told only as "text", a "word" such as null, or "other"."""
    if isinstance(constant, str):
        return "text"
    return "word" if constant is None or isinstance(constant, bool) else "other"


def _kinds_of(form: Form) -> set[str]:
    if isinstance(form.domain, Constants):
        return set(map(_kind_of, form.domain.values.values()))
    return {"text" if isinstance(form.domain, String) else "other"}


@lru_cache(limits.BRANCHES)
def object_grammar(tool: Tool) -> str:
    """For arguments that are one JSON object: compact, spaced or indented."""
    return JsonGrammar(tool.json.plan, _ANY_LAYOUT, LarkWriter()).write()


class FieldsGrammar:
    """The `expression` for one tool's fields. `loose` has the keywords that it cannot enforce and JSON's can.

    They are listed by key, or under None where only the whole call can be checked.
    """

    def __init__(self, tool: Tool, syntax: Fields, writer: MarkedWriter) -> None:
        parameters = parameters_of(tool)
        self._plan, self._syntax, self._writer = parameters.plan, syntax, writer
        self.loose: dict[str | None, list[str]] = {None: []}
        self.expression = writer.either([self._object(*each) for each in parameters.objects])
        if len(parameters.objects) > 1:  # Which of them holds may turn on how a bare 7 or null is read.
            self.loose[None] += ["anyOf"]

    def _object(self, form: Form, domain: Object) -> str:
        syntax, writer, whole = self._syntax, self._writer, self.loose[None]
        members = [
            (writer.rule(self._field(key, term, self.loose.setdefault(key, []))), key in domain.required)
            for key, term in domain.properties.items()
            if term in self._plan.forms
        ]
        extras = [self._field("", term, whole) for _, term in form.extras if term in self._plan.forms]
        extra = f"{writer.terminal(_other_key(domain, whole))} {writer.either(extras)}" if extras else ""
        empty, first, comma, last = map(writer.loosely, syntax[:4])
        if syntax.next.strip().endswith(","):
            comma += f" {writer.text(GAP)}"
        if not members and not extra:
            return empty
        if not form.shuffle and (domain.least or domain.most < UNBOUNDED):
            whole.append("minProperties" if domain.least else "maxProperties")
        shuffle = (form.shuffle or Shuffle(len(domain.required), False))._replace(others_wait=False)
        some = f"{first} {writer.shuffled(members, extra, comma, shuffle)} {last}"
        return some if domain.required or domain.least else writer.either([some, empty])

    def _field(self, key: str, term: Term, loose: list[str]) -> str:
        syntax, writer, forms = self._syntax, self._writer, self._plan.forms[term]
        before = writer.text(key + with_gaps(syntax.before).lstrip(GAP))
        before_text = writer.text(key + with_gaps(syntax.before_text).lstrip(GAP))
        if not syntax.after:
            return f"{before} {writer.text(GAP)} {self._written(forms, loose)}"
        lists = [form.domain.values.values() for form in forms if isinstance(form.domain, Constants)]
        constants = [value for values in lists for value in values]
        others = [form for form in forms if "other" in _kinds_of(form) and not form.is_decimal]
        texts = [_characters(form.domain, loose) for form in forms if isinstance(form.domain, String)]
        if others and set(texts) - {ANY} and not syntax.declares_text:
            texts = [ANY]  # The lexer would follow a string that begins like a list, and never come back.
            loose.append("type")
        if listed := [literal(value) for value in constants if isinstance(value, str)]:
            texts.append(" | ".join(listed))
        ways = [f"{before_text} {way}" for text in texts for way in self._unquoted(text)]
        for opening, closing in syntax.paddings:
            # A word is one lexeme with its end, or a string that begins alike would win.
            for word in _words(constants, syntax.notation):
                ways.append(f"{before} {writer.text(opening + word + closing + syntax.after)}")
            if others:
                value = self._written([*map(_only_numbers, others)], loose)
                ways.append(f"{before} {writer.text(opening)} {value} {writer.text(closing + syntax.after)}")
        return " | ".join(ways) if key else writer.either(ways)

    def _unquoted(self, text: str) -> list[str]:
        """The ways to write the terminal `text` and end its field. What begins like a wrapper is one."""
        wrappers, after, writer = self._syntax.wrappers, self._syntax.after, self._writer
        bare = " & ".join([f"({text})", *(f"~({literal(opening)} {ANY})" for opening, _ in wrappers)])
        wrapped = [
            writer.through(f"{literal(opening)} ({text})", closing + after) for opening, closing in wrappers
        ]
        return [*wrapped, writer.through(bare if wrappers else text, after)]

    def _written(self, forms: list[Form], loose: list[str]) -> str:
        grammar = _NotationGrammar(self._plan, self._syntax.notation, self._writer, loose)
        return self._writer.inline(grammar.write(forms))


def _only_numbers(form: Form) -> Form:
    if not isinstance(form.domain, Constants):
        return form
    numbers = {mark: value for mark, value in form.domain.values.items() if _kind_of(value) == "other"}
    return replace(form, domain=Constants(numbers), text=" | ".join(map(write_constant, numbers.values())))


class _NotationGrammar(JsonGrammar):
    """JSON's structure with other scalars and keys. `loose` gathers the keywords that it leaves out."""

    writer: MarkedWriter

    def __init__(self, plan: Plan, notation: Notation, vocab: Markers, loose: list[str]) -> None:
        super().__init__(plan, _ANY_LAYOUT, MarkedWriter(vocab))
        self._notation, self._loose = notation, loose

    def key(self, key: str) -> str:
        if self._notation.is_json:
            return super().key(key)
        is_bare = self._notation.bare_keys and re.fullmatch(KEY, key)
        spellings = [key] if is_bare else self._quoted(key)
        keys = self.writer.either([self.writer.text(text + ":") for text in spellings])
        return f"{keys} {self.writer.text(GAP)}"

    def other_key(self, text: str) -> str:
        if self._notation.is_json:
            return super().other_key(text)
        with_colon = self.writer.terminal(f'{text} ":"')
        return f"{with_colon} {self.writer.text(GAP)}"

    def form(self, form: Form) -> str:
        domain, writer = form.domain, self.writer
        if self._notation.is_json:
            return super().form(form)
        if isinstance(domain, String):
            return writer.rule(self._string(_characters(domain, self._loose)))
        if isinstance(domain, Constants):
            return writer.either([self._constant(value) for value in domain.values.values()])
        if form.members:
            self._loose.append("uniqueItems")
        if isinstance(domain, Object) and form.extras:
            key = _other_key(domain, self._loose) if self._notation.bare_keys else f"({_python_string(ANY)})"
            if not self._notation.bare_keys and (domain.properties or domain.names or domain.patterns):
                self._loose.append("additionalProperties")
            form = replace(form, extras=tuple((key, term) for _, term in form.extras))
        return super().form(replace(form, members=()))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return " | ".join(map(self.writer.text, self._quoted(value)))
        return " | ".join(map(literal, _words([value], self._notation))) or write_constant(value)

    def _quoted(self, text: str) -> list[str]:
        quote = self._notation.quote
        return [quote + text + quote] if len(quote) > 1 else [repr(text), dump_json(text)]

    def _string(self, body: str) -> str:
        quote, writer = self._notation.quote, self.writer
        if len(quote) > 1:
            return f"{writer.text(quote)} {writer.through(body, quote)}"
        return writer.terminal(_python_string(body))


def _words(values: Iterable[Any], notation: Notation) -> list[str]:
    """Each spelling of the true, false and null among these values."""
    theirs = dict(zip((True, False, None), notation.words, strict=True))
    words = [value for value in values if _kind_of(value) == "word"]
    return list(dict.fromkeys(text for word in words for text in (dump_json(word), theirs[word])))


def _characters(domain: String, loose: list[str]) -> str:
    """A terminal for a string's own characters, with no quotes and no escapes."""
    terminal, in_json = write_string(domain, RAW), write_string(domain)
    assert terminal and in_json
    loose += [keyword for keyword, value in terminal.deferred if (keyword, value) not in in_json.deferred]
    return terminal.text


def _other_key(domain: Object, loose: list[str]) -> str:
    """A terminal for a key without quotes that the schema does not list."""
    if domain.names or domain.patterns:
        loose.append("propertyNames" if domain.names else "patternProperties")
    return f"({' & '.join([f'/{KEY}/', *(f'~{literal(key)}' for key in domain.properties)])})"


def _python_string(body: str) -> str:
    ways = []
    for quote in "'\"":
        plain = rf"[^{quote}\\\x00-\x09\x0b-\x1f]"  # Some templates leave line breaks as they are.
        inside = f"/({plain}|{_ESCAPE})*/" if body == ANY else f"({body} & /{plain}*/)"
        ways.append(f"{literal(quote)} {inside} {literal(quote)}")
    return " | ".join(ways)
