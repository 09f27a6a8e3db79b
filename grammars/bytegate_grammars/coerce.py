"""Whatever a user passes as a constraint, as a `Constraint`."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.quoting import excerpt
from bytegate_grammars.schema import is_annotation, json_schema


def as_constraint(source: Any) -> Constraint[Any]:
    """A type, a function, a JSON Schema, a compiled pattern or a `LlamaGrammar`. Recent ones are cached."""
    if isinstance(source, Constraint):
        return source
    if isinstance(source, Mapping):
        return json_schema(source)
    if isinstance(source, re.Pattern) or _is_a(source, "regex", "Pattern"):
        from bytegate_grammars.text import regex

        return regex(source)
    if _is_a(source, "llama_cpp", "LlamaGrammar"):
        from bytegate_grammars.gbnf import gbnf

        return gbnf(source)
    if isinstance(source, str):
        raise ConstraintError(
            f"The str {excerpt(source)} is not a constraint. Say what it is: bytegate.regex(...), "
            "choice([...]), json_schema(...), lark(...), gbnf(...) or stock(...)."
        )
    if not is_annotation(source):
        message = f"{excerpt(repr(source))} is not a constraint. Pass a type, a function or a JSON Schema."
        if isinstance(source, list | tuple | set):
            message += " For one of several strings, use bytegate.choice([...])."
        raise ConstraintError(message)
    return json_schema(source)


def _is_a(value: Any, module: str, name: str) -> bool:
    """Nothing is an instance of a class whose module was never imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))
