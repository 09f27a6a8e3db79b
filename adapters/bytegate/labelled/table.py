"""A result as one flat row of a table.

The value {"name": "Ana", "home": {"city": "Faro"}, "pets": ["cat"]} has the columns `name`, `home.city` and
`pets`. A list stays whole, and a value that is no object has the one column `value`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from bytegate.results import Result
from bytegate_grammars.json_text import pointer_to

Keys = tuple[str, ...]  # Those that lead to a part of a value.
REMARKS = ("overruled", "error")  # The columns that follow those of the value.


def flat_row(result: Result[Any], columns: Mapping[Keys, str] | None = None) -> dict[str, Any]:
    """The parts of a result's value, their confidence if it is known, and the `REMARKS`, as plain data.

    `columns` names the parts that get a column. By default every member of every object does.
    """
    if result.error:
        return dict.fromkeys(REMARKS) | {"error": str(result.error)}
    value = to_jsonable_python(result.value, by_alias=True)
    if columns is None:
        columns = name_columns(keys for keys, _ in _parts(value, (), None))
    row = {columns[keys]: part for keys, part in _parts(value, (), columns)}

    known = {at: field.confidence for at, field in result.fields.items() if field.confidence is not None}
    for keys, name in columns.items() if known else ():
        inside = [known[at] for at in known if f"{at}/".startswith(f"{pointer_to(*keys)}/")]
        row[confidence_column(name)] = min(inside, default=None)
    overruled = [at or "value" for at, field in result.fields.items() if field.overruled]
    return row | {"overruled": " ".join(overruled) or None, "error": None}


def name_columns(parts: Iterable[Keys], taken: Collection[str] = ()) -> dict[Keys, str]:
    """Each part's keys, joined by dots. A name that is in use gets `value.` before it."""
    columns, used = {}, {*taken, *REMARKS}
    for keys in parts:
        name = ".".join(keys) or "value"
        while name in used or confidence_column(name) in used:
            name = f"value.{name}"
        columns[keys] = name
        used |= {name, confidence_column(name)}
    return columns


def confidence_column(name: str) -> str:
    return f"{name}:confidence"


def _parts(value: Any, keys: Keys, columns: Collection[Keys] | None) -> Iterator[tuple[Keys, Any]]:
    """Splits objects into their members. Those that have no column stay together, under the object's keys."""
    if not isinstance(value, dict):
        yield keys, value
        return
    rest = {}
    for key, member in value.items():
        inner = (*keys, key)
        if columns is None or inner in columns or any(each[: len(inner)] == inner for each in columns):
            yield from _parts(member, inner, columns)
        else:
            rest[key] = member
    if rest or (not value and (columns is None or keys in columns)):
        yield keys, rest
