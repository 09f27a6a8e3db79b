"""Whatever a user passes as a constraint becomes a `Constraint` here. The other files know Pydantic."""

import re
import sys
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, cast, get_origin, overload

from typing_extensions import TypeForm

from bytegate_grammars.constraint import Constraint, Output
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import excerpt
from bytegate_grammars.quotes import Source, quoting
from bytegate_grammars.schema import JsonConstraint, from_text
from bytegate_grammars.schema.intake import to_text

T = TypeVar("T")
Whitespace = Literal["spaced", "compact", "flexible"]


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
    if not _is_annotation(source):
        message = f"{excerpt(repr(source))} is not a constraint. Pass a type, a function or a JSON Schema."
        if isinstance(source, list | tuple | set):
            message += " For one of several strings, use bytegate.choice([...])."
        raise ConstraintError(message)
    return json_schema(source)


def _is_a(value: Any, module: str, name: str) -> bool:
    """Nothing is an instance of a class whose module was never imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


@overload
def json_schema(
    schema: Output[T],
    whitespace: Whitespace = ...,
    extra_keys: bool = ...,
    *,
    any_order: bool | None = ...,
    source: str | None = ...,
) -> JsonConstraint[T]: ...
@overload
def json_schema(
    schema: TypeForm[T],
    whitespace: Whitespace = ...,
    extra_keys: bool = ...,
    *,
    any_order: bool | None = ...,
    source: str | None = ...,
) -> JsonConstraint[T]: ...
@overload
def json_schema(
    schema: object,
    whitespace: Whitespace = ...,
    extra_keys: bool = ...,
    *,
    any_order: bool | None = ...,
    source: str | None = ...,
) -> JsonConstraint: ...
def json_schema(
    schema: object,
    whitespace: Whitespace = "spaced",
    extra_keys: bool = False,
    *,
    any_order: bool | None = None,
    source: str | None = None,
) -> JsonConstraint:
    """JSON that satisfies `schema`: a dict or its JSON text, perhaps in OpenAI's envelope, or a Python type.

    An object that lists its properties gets no others unless `extra_keys`. Its required keys come in the
    schema's order, and an optional one in its place or later. `any_order=False` holds every key to its place,
    and `True` none. That is the default with `extra_keys`, where a fixed order would turn a key that comes
    late into a misspelled one. `source` is the text that quotes come from, for a matcher or a processor.
    Raises `ConstraintError`, which lists every problem.
    """
    if source is not None:
        is_made = isinstance(schema, JsonConstraint)
        inner: Any = schema if is_made else json_schema(schema, whitespace, extra_keys, any_order=any_order)
        return cast(JsonConstraint, quoting(inner, Source(source)))
    options = whitespace, extra_keys, True if extra_keys and any_order is None else any_order
    if isinstance(schema, Mapping):
        return from_text(to_text(dict(schema)), *options)
    if not _is_annotation(schema):
        return from_text(to_text(schema), *options)
    from bytegate_grammars.types.type_constraint import from_type

    return from_type(schema, options)


def _is_annotation(source: object) -> bool:
    """Whether `source` is a type or a function."""
    return callable(source) or get_origin(source) is not None or type(source).__name__ == "TypeAliasType"
