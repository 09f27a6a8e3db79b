"""`table` turns results into flat rows.

The value {"name": "Ana", "home": {"city": "Faro"}, "pets": ["cat"]} has the columns `name`, `home.city` and
`pets`. A list stays whole, and a value that is no object has the one column `value`.
"""

import datetime
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import SchemaSerializer, to_jsonable_python

from bytegate.requests.results import Field, Result
from bytegate_grammars.json_text import pointer_to

Keys = tuple[str, ...]  # Those that lead to a part of a value.
REMARKS = ("overruled", "repaired", "error")  # The columns that follow those of the value.

_SEQUENCES = (list, tuple, set, frozenset)
_ANY = SchemaSerializer({"type": "any"})


class Masked(str):
    """The stars that stand for a secret. Only a comparison looks at the `secret`."""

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
    """The confidence of a part of the value, which is the lowest among its leaves."""
    fields = _fields_in(result, pointer_to(*_as_written(result, keys)))
    known = [each.confidence for each in fields if each.confidence is not None]
    tags = result.probabilities if known and isinstance(result.value, _SEQUENCES) else None
    if tags and result.text.strip() not in tags:  # Else the list is one option of several.
        # A set of tags is as sure as the least sure tag, whether that is in it or out.
        return min(*(known if result.value else [1]), *(max(odds, 1 - odds) for odds in tags.values()))
    return min(known, default=None)


def _as_written(result: Result[Any], keys: Keys) -> Keys:
    """The keys that the model wrote for these. Pydantic may read a field under another name than it dumps."""
    value, path = result.value, list[str]()
    for key in keys:
        fields = _fields_of(value)
        name = next((name for name in fields if (fields[name].serialization_alias or name) == key), key)
        alias = fields[name].validation_alias if name in fields else None
        names = [each for each in (*getattr(alias, "choices", [alias]), name) if isinstance(each, str)]
        used = (each for each in names if _fields_in(result, pointer_to(*path, each)))
        path.append(next(used, names[0]) if names[1:] else name)
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return (*path,)


def _fields_in(result: Result[Any], pointer: str) -> list[Field]:
    """The leaves at or under a pointer, or the null that stands in its place."""
    own = f"{pointer}/"
    return [
        each for at, each in result.fields.items() if f"{at}/".startswith(own) or own.startswith(f"{at}/")
    ]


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


def plain(value: Any, with_excluded: bool = False) -> Any:
    """As JSON would have it, but that dates, times and decimals keep their types.

    `with_excluded`, it has the fields too that Pydantic leaves out of a dump.
    """
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal):
        return value
    if (secret := revealed(value)) is not value:
        masked = Masked(value)
        masked.secret = secret
        return masked
    if isinstance(value, Mapping):
        return {str(to_jsonable_python(key)): plain(member, with_excluded) for key, member in value.items()}
    if isinstance(value, _SEQUENCES):
        items = [plain(item, with_excluded) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    try:
        dumped = _ANY.to_python(value, by_alias=True)
    except TypeError:  # It has a set of models, and Pydantic would make a set of dicts.
        dumped = to_jsonable_python(value, by_alias=True)
    for name, field in _fields_of(value).items() if with_excluded and isinstance(dumped, dict) else ():
        key, member = field.serialization_alias or name, getattr(value, name)
        may_exclude = _fields_of(member) or isinstance(member, (Mapping, *_SEQUENCES))
        if field.exclude or getattr(field, "exclude_if", None) or (may_exclude and key in dumped):
            dumped[key] = member
    if isinstance(dumped, dict | list):
        return plain(dumped, with_excluded)
    return to_jsonable_python(value, by_alias=True)


def _fields_of(value: Any) -> dict[str, Any]:
    """Those of a Pydantic model or dataclass. Any other value has none."""
    return getattr(type(value), "__pydantic_fields__", {})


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
