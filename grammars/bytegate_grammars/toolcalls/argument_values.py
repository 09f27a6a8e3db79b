"""Arguments that are not written as one JSON object: what each may be, and its JSON text."""

import ast
import re
import warnings
from collections.abc import Callable, Iterable
from functools import cache, lru_cache

from bytegate_grammars import limits
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.json_text import dump_json
from bytegate_grammars.schema.domains import Constants, Object, String, Term
from bytegate_grammars.schema.grammar_plan import Form, Plan
from bytegate_grammars.toolcalls import marked_text
from bytegate_grammars.toolcalls.syntax import Notation
from bytegate_grammars.toolcalls.tools import Tool
from bytegate_grammars.types import json_schema

KEY = r"""[^\s{}\[\](),:<>='"][^\n{}\[\](),:<>='"]*"""  # One that can stand without quotes.

_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPED = r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'"


def escaped(data: bytes) -> bytes:
    """Part of a string, even part of a character, as it stands between JSON's quotes."""
    return dump_json(data.translate(None, b"\xff\xfe").decode("latin-1"))[1:-1].encode("latin-1")


def from_raw(text: str, notation: Notation, accepts: Callable[[str], bool]) -> str:
    """JSON for a value written without quotes. It is a string unless it reads as another valid value."""
    other = translate(text, notation)
    is_other = other == other.strip() and not other.startswith('"') and accepts(other)
    return other if is_other else dump_json(marked_text.spelled(text))


def translate(text: str, notation: Notation) -> str:
    """JSON for marked text in a notation. It goes token by token, so digits and repeated keys are kept."""
    if notation.is_json:
        return _WORDS.get(text, text)
    width = len(notation.quote)

    def token(found: re.Match[str]) -> str:
        if found["string"]:
            return dump_json(found[0][width:-width] if width > 1 else _unescaped(found[0]))
        return dump_json(found["key"]) if found["key"] else _WORDS.get(found[0]) or found[0][0] + " "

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
        self.kinds = {kind for term in self._terms for form in plan.forms[term] for kind in kinds_of(form)}

    def accepts(self, text: str) -> bool:
        try:
            value = json_schema({}).parse(text)
        except GenerationError:
            return False
        return any(self._plan.validator.satisfies(term, value) for term in self._terms)


class Parameters:
    def __init__(self, tool: Tool) -> None:
        self.plan = plan = tool.json.plan
        self.objects = [
            (form, form.domain) for form in plan.forms[plan.root] if isinstance(form.domain, Object)
        ]
        extras = [term for form, _ in self.objects for _, term in form.extras]
        keys = dict.fromkeys(key for _, domain in self.objects for key in domain.properties)
        self.values = {
            key: Parameter(plan, (domain.child(key) for _, domain in self.objects)) for key in keys
        }
        self.extra = Parameter(plan, extras)

    def __getitem__(self, key: str) -> Parameter:
        return self.values.get(key, self.extra)


parameters_of = lru_cache(limits.BRANCHES)(Parameters)


def kind_of(constant: object) -> str:
    """Without quotes, a value can be told only as "text", a "word" such as null, or "other"."""
    return (
        "text"
        if isinstance(constant, str)
        else "word"
        if constant is None or isinstance(constant, bool)
        else "other"
    )


def kinds_of(form: Form) -> set[str]:
    if isinstance(form.domain, Constants):
        return set(map(kind_of, form.domain.values.values()))
    return {"text" if isinstance(form.domain, String) else "other"}
