"""Whatever a user passes as a constraint, as a `Constraint`."""

from functools import lru_cache
from typing import Any

from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.python_types import TypeConstraint
from bytegate_grammars.schema import json_schema

_from_type = lru_cache(128)(TypeConstraint)


def as_constraint(source: Any) -> Constraint[Any]:
    if isinstance(source, Constraint):
        return source
    if isinstance(source, dict):
        return json_schema(source)
    if isinstance(source, str):
        raise ConstraintError("A str is not a constraint: wrap it in regex, choice, lark, gbnf or json_schema.")
    if type(source).__name__ == "Pattern":
        from bytegate_grammars.text import regex

        return regex(source)
    return _from_type(source)
