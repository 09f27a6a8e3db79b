"""A tool's parameters one by one, for syntaxes that do not write them as one JSON object."""

from collections.abc import Iterable
from functools import lru_cache

from bytegate_grammars import limits
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.schema import json_schema
from bytegate_grammars.schema.forms import Form
from bytegate_grammars.schema.plan import Plan
from bytegate_grammars.schema.shapes import Constants, Object, String
from bytegate_grammars.schema.terms import Term
from bytegate_grammars.toolcalls.tools import Tool


class Value:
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
            (form, form.shape) for form in plan.forms[plan.root] if isinstance(form.shape, Object)
        ]
        extras = [term for form, _ in self.objects for _, term in form.extras]
        keys = dict.fromkeys(key for _, shape in self.objects for key in shape.properties)
        self.values = {key: Value(plan, (shape.child(key) for _, shape in self.objects)) for key in keys}
        self.extra = Value(plan, extras)

    def __getitem__(self, key: str) -> Value:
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
    if isinstance(form.shape, Constants):
        return set(map(kind_of, form.shape.values.values()))
    return {"text" if isinstance(form.shape, String) else "other"}
