"""The grammar of one value in a model's own notation, such as Python's or `{city:<|"|>Paris<|"|>}`."""

import copy
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bytegate_grammars.quoting import literal
from bytegate_grammars.schema.document import Schema
from bytegate_grammars.schema.formats import FORMATS
from bytegate_grammars.schema.forms import Form, write_constant
from bytegate_grammars.schema.grammar import Punctuation, Writer
from bytegate_grammars.schema.plan import Plan
from bytegate_grammars.schema.shapes import UNBOUNDED, Constants, Object, String, translated
from bytegate_grammars.toolcalls.parameters import kind_of
from bytegate_grammars.toolcalls.rules import ANY, Rules
from bytegate_grammars.toolcalls.syntax import Notation
from bytegate_grammars.toolcalls.values import KEY, dumps

_ROOT = (Schema({}),)
_ESCAPE = r"""\\([\\'"nrt]|x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3})"""
_LONGEST_COUNTED = 10_000  # The engine spends a state on each character that it counts.


class ValueWriter(Writer):
    """JSON's structure with other scalars and keys. `loose` gathers the keywords that it leaves out."""

    def __init__(
        self, plan: Plan, forms: list[Form], notation: Notation, outer: Rules, loose: list[str]
    ) -> None:
        plan = copy.copy(plan)
        plan.root, plan.forms = _ROOT, plan.forms | {_ROOT: forms}
        super().__init__(plan, Punctuation(literal(notation.comma), literal(notation.colon)), any_order=True)
        self._notation, self._rules, self._loose = notation, Rules(outer), loose

    def write(self) -> str:
        return super().write() + self._rules.definitions()

    def key(self, key: str) -> str:
        if self._notation.is_json:
            return super().key(key)
        is_bare = self._notation.bare_keys and re.fullmatch(KEY, key)
        spellings = [key] if is_bare else self._quoted(key)
        return self._rules.either([self._rules.text(text + self._notation.colon) for text in spellings])

    def form(self, form: Form) -> str:
        shape, rules = form.shape, self._rules
        if self._notation.is_json:
            return super().form(form)
        if isinstance(shape, String):
            return rules.rule(self._string(characters(shape, self._loose)))
        if isinstance(shape, Constants):
            return rules.either([self._constant(value) for value in shape.values.values()])
        if form.members:
            self._loose.append("uniqueItems")
        if isinstance(shape, Object) and form.extras:
            key = other_key(shape, self._loose) if self._notation.bare_keys else f"({_python_string(ANY)})"
            if not self._notation.bare_keys and (shape.properties or shape.names or shape.patterns):
                self._loose.append("additionalProperties")
            form = replace(form, extras=tuple((key, term) for _, term in form.extras))
        return super().form(replace(form, members=()))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return " | ".join(map(self._rules.text, self._quoted(value)))
        return " | ".join(map(literal, words([value], self._notation))) or write_constant(value)

    def _quoted(self, text: str) -> list[str]:
        quote = self._notation.quote
        return [quote + text + quote] if len(quote) > 1 else [repr(text), dumps(text)]

    def _string(self, body: str) -> str:
        quote, rules = self._notation.quote, self._rules
        if len(quote) > 1:
            return f"{rules.text(quote)} {rules.through(body, quote)}"
        return rules.terminal(_python_string(body))


def words(values: Iterable[Any], notation: Notation) -> list[str]:
    """Each spelling of the true, false and null among these values."""
    theirs = dict(zip((True, False, None), notation.words, strict=True))
    spellings = (
        word for value in values if kind_of(value) == "word" for word in (dumps(value), theirs[value])
    )
    return list(dict.fromkeys(spellings))


def characters(shape: String, loose: list[str]) -> str:
    """A terminal for a string's own characters, with no quotes and no escapes."""
    parts, least, most = [], shape.least, shape.most
    if least > _LONGEST_COUNTED or _LONGEST_COUNTED < most < UNBOUNDED:
        loose.append("minLength" if least > _LONGEST_COUNTED else "maxLength")
        least, most = min(least, _LONGEST_COUNTED), UNBOUNDED
    if least or most < UNBOUNDED:
        parts.append(f"/(?s:.{{{least},{most if most < UNBOUNDED else ''}}})/")
    parts += ["/" + part.replace("/", r"\/") + "/" for name in shape.formats for part in FORMATS[name]]
    unwanted = [f"~{literal(text)}" for text in shape.banned]
    for source, is_wanted in shape.patterns:
        pattern = translated(source)
        found = [f"/{part}/" if part else '""' for part in pattern.render_parts()]
        if is_wanted:
            parts += found
        elif pattern.parts_exact:
            unwanted.append(f"~({' & '.join(found)})")
    return " & ".join((parts or [ANY]) + unwanted)


def other_key(shape: Object, loose: list[str]) -> str:
    """A terminal for a key without quotes that the schema does not list."""
    if shape.names or shape.patterns:
        loose.append("propertyNames" if shape.names else "patternProperties")
    return f"({' & '.join([f'/{KEY}/', *(f'~{literal(key)}' for key in shape.properties)])})"


def _python_string(body: str) -> str:
    ways = []
    for quote in "'\"":
        plain = rf"[^{quote}\\\x00-\x09\x0b-\x1f]"  # Some templates leave line breaks as they are.
        inside = f"/({plain}|{_ESCAPE})*/" if body == ANY else f"({body} & /{plain}*/)"
        ways.append(f"{literal(quote)} {inside} {literal(quote)}")
    return " | ".join(ways)
