"""Results as the flat rows of a table.

The value {"name": "Ana", "home": {"city": "Faro"}, "pets": ["cat"]} has the columns `name`, `home.city` and
`pets`. A list stays whole, and a value that is no object has the one column `value`.
"""

import datetime
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import SchemaSerializer, to_jsonable_python

from bytegate.requests.results import Result
from bytegate_grammars.json_text import pointer_to

Keys = tuple[str, ...]  # Those that lead to a part of a value.
REMARKS = ("overruled", "repaired", "error")  # The columns that follow those of the value.

_ANY = SchemaSerializer({"type": "any"})


class Masked(str):
    """How a secret shows. Only a comparison looks at the `secret`."""

    secret: Any


def revealed(value: Any) -> Any:
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value


def table(results: Result[Any] | Iterable[Result[Any]]) -> list[dict[str, Any]]:
    """A dict for each result, all with the same keys, for `pandas.DataFrame` or `polars.DataFrame`."""
    results = [results] if isinstance(results, Result) else list(results)
    parts = split(map(_content, results))
    is_valid = any(result.error is None for result in results)
    columns = name_columns(parts[0] if is_valid else ())
    rows = [flat_row(result, own, columns) for result, own in zip(results, parts, strict=True)]
    used = {name for row in rows for name in row}
    confidences = [name for name in map(confidence_column, columns.values()) if name in used]
    return [{name: row.get(name) for name in (*columns.values(), *confidences, *REMARKS)} for row in rows]


def _content(result: Result[Any]) -> Any:
    if result.error:
        return None
    if result.tool_calls:
        calls = [{"name": call.name, "arguments": plain(call.arguments)} for call in result.tool_calls]
        return {"text": result.text, "tool_calls": calls}
    is_free_text = result.value is None and not result.fields
    return {"text": result.text} if is_free_text else plain(result.value)


def flat_row(result: Result[Any], parts: Mapping[Keys, Any], columns: Mapping[Keys, str]) -> dict[str, Any]:
    """The `parts` of a result's value under their names, their confidence if known, and the `REMARKS`."""
    if result.error:
        return {"error": str(result.error)}
    row = {columns[keys]: part for keys, part in parts.items()}
    for keys, name in columns.items():
        if (known := confidence(result, keys)) is not None:
            row[confidence_column(name)] = known
    for remark in "overruled", "repaired":
        if pointers := [at or "value" for at, field in result.fields.items() if getattr(field, remark)]:
            row[remark] = " ".join(pointers)
    return row


def confidence(result: Result[Any], keys: Keys) -> float | None:
    """Of a part of the value: the lowest of the leaves in it, or that of a null which stands in its place."""
    own = f"{pointer_to(*_as_written(result, keys))}/"
    known = (
        field.confidence
        for at, field in result.fields.items()
        if field.confidence is not None and (f"{at}/".startswith(own) or own.startswith(f"{at}/"))
    )
    return min(known, default=None)


def _as_written(result: Result[Any], keys: Keys) -> Keys:
    """Pydantic may read a field under one name and dump it under another."""
    value, written = result.value, list[str]()
    for key in keys:
        fields = getattr(type(value), "__pydantic_fields__", {})
        name = next((name for name in fields if (fields[name].serialization_alias or name) == key), None)
        if name is None:
            value = value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
            written.append(key)
            continue
        value, alias = getattr(value, name), fields[name].validation_alias
        names = [each for each in (*getattr(alias, "choices", [alias]), name) if isinstance(each, str)]
        starts = {f"{pointer_to(*written, each)}/": each for each in names} if names != [key] else {}
        used = (each for start, each in starts.items() for at in result.fields if f"{at}/".startswith(start))
        written.append(next(used, names[0]))
    return (*written,)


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


def plain(value: Any) -> Any:
    """As JSON would have it, but that dates, times and decimals keep their types."""
    if isinstance(value, str | datetime.date | datetime.time | datetime.timedelta | Decimal):
        return to_jsonable_python(value) if isinstance(value, str) else value
    if (secret := revealed(value)) is not value:
        masked = Masked(value)
        masked.secret = secret
        return masked
    if isinstance(value, Mapping):
        return {str(to_jsonable_python(key)): plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    try:
        dumped = _ANY.to_python(value, by_alias=True)
    except TypeError:  # It has a set of models, and Pydantic would make a set of dicts.
        dumped = value
    return plain(dumped) if isinstance(dumped, dict | list) else to_jsonable_python(value, by_alias=True)


def split(values: Iterable[Any]) -> list[dict[Keys, Any]]:
    """The parts of plain values, each under the same keys, with None for a part that it lacks."""
    rows = [dict(_parts(value, ())) for value in values]
    every = dict.fromkeys(keys for row in rows for keys in row)
    objects = {keys[:depth] for keys in every for depth in range(len(keys))}
    filled = {keys for row in rows for keys, part in row.items() if part not in (None, {})}
    # An object that is null or empty in some rows needs no column beside those of its members.
    columns = [keys for keys in every if keys in filled or keys not in objects]
    order = [*dict.fromkeys(keys[: depth + 1] for keys in every for depth in range(len(keys)))]
    place = {keys: index for index, keys in enumerate(order)}
    columns.sort(key=lambda keys: [place[keys[: depth + 1]] for depth in range(len(keys))])
    return [{keys: row.get(keys) for keys in columns} for row in rows]


def _parts(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict) and value:
        for key, member in value.items():
            yield from _parts(member, (*keys, key))
    else:
        yield keys, value
