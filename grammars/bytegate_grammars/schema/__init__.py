"""JSON Schema of any draft as a grammar, plus checks for what no grammar can say.

A schema goes through: intake, document (one draft, references resolved), expansion and solver (unions of
shapes), closing, forms and plan (what a grammar can say of each), and then grammar, watcher and sketch.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, get_origin

from bytegate_grammars import limits
from bytegate_grammars.schema.constraint import JsonConstraint as JsonConstraint
from bytegate_grammars.schema.intake import to_text

_from_text = lru_cache(limits.CACHED_GRAMMARS)(JsonConstraint)


def json_schema(
    schema: object,
    whitespace: Literal["spaced", "compact", "flexible"] = "spaced",
    extra_keys: bool = False,
    *,
    any_order: bool | None = None,
) -> JsonConstraint:
    """JSON that satisfies `schema`: a dict or its JSON text, perhaps in OpenAI's envelope, or a Python type.

    An object that lists its properties gets no others unless `extra_keys`, and has them in the schema's
    order unless `any_order`. That follows `extra_keys` by default: in an open object, a fixed order turns
    a key that comes late into a misspelled one. Raises `ConstraintError`, which lists every problem.
    """
    options = whitespace, extra_keys, extra_keys if any_order is None else any_order
    if isinstance(schema, Mapping):
        return _from_text(to_text(dict(schema)), *options)
    if not is_annotation(schema):
        return _from_text(to_text(schema), *options)
    from bytegate_grammars.python_types import from_type

    return from_type(schema, options)


def is_annotation(source: object) -> bool:
    """Whether `source` is a type or a function."""
    return callable(source) or get_origin(source) is not None or type(source).__name__ == "TypeAliasType"
