"""A JSON Schema of any draft becomes a grammar here, with checks for what no grammar can say.

A schema goes through: intake (plain JSON within the limits), document (one draft, references resolved),
solver (unions of domains), grammar_plan (what a grammar can say of each), and then json_grammar, watcher,
validator and sketch.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

from typing_extensions import TypeVar

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint, JsonPart, Markers, Watcher
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.escaping import bare_labels, excerpt
from bytegate_grammars.guards import compiling
from bytegate_grammars.json_text import (
    PartialJson,
    Path,
    dump_json,
    has_lone_surrogate,
    load_json,
    partial_json,
)
from bytegate_grammars.lark_writer import LarkWriter
from bytegate_grammars.schema.document import OWN_FORMAT, QUOTED_KEY, Schema, reached, read
from bytegate_grammars.schema.domains import Array, Constants, Object, String
from bytegate_grammars.schema.formats import Format
from bytegate_grammars.schema.grammar_plan import Plan
from bytegate_grammars.schema.intake import to_document
from bytegate_grammars.schema.json_grammar import WHITESPACE, JsonGrammar, forces_little
from bytegate_grammars.schema.sketch import list_items, sketch
from bytegate_grammars.schema.watcher import JsonWatcher

T_co = TypeVar("T_co", covariant=True, default=Any)


class TagSet(NamedTuple):
    """An output that is a set of listed values."""

    members: dict[str, Any]  # By their JSON.
    least: int
    most: int
    comma: str
    schema: Schema

    def write(self, texts: Sequence[str]) -> str:
        return f"[{self.comma.join(texts)}]"

    def listing(self, more: str, room: int) -> str:
        """Its strings with what the user wrote of them, and one `more`."""
        return list_items(self.schema, [*map(json.loads, self.members), more], room)


class JsonConstraint(Constraint[T_co]):
    """Made by `json_schema`. The grammar, the sketch and the validator are each built on first use."""

    is_json = True
    _formats: Sequence[Format] = ()  # Those of a Python type,
    _members: Mapping[str, Any] = {}  # and its enum members by their JSON.
    _whole_sketch = ""

    @compiling()
    def __init__(
        self,
        text: str,
        whitespace: str = "spaced",
        extra_keys: bool = False,
        any_order: bool | None = None,
        whole: "JsonConstraint | None" = None,
        pointer: str = "",
    ) -> None:
        if whitespace not in WHITESPACE:
            known = ", ".join(map(repr, WHITESPACE))
            raise ConstraintError(f"whitespace={whitespace!r} is not one of {known}.")
        self.whitespace, self.extra_keys, self.any_order = whitespace, extra_keys, any_order
        self._text, self._whole, self._pointer = text, whole, pointer
        self._document: Any = whole._document if whole else to_document(text)
        self._formats = whole._formats if whole else self._formats
        self._root = read(self._document, pointer, self._formats)
        self.plan = Plan(self._root, extra_keys, any_order)
        self.deferred = self.plan.deferred

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.whitespace, self.extra_keys, self.any_order
        return JsonConstraint, (self._text, *options, self._whole, self._pointer)

    def __repr__(self) -> str:
        return f"JsonConstraint({excerpt(self.shape, 100)})"

    @property
    def schema(self) -> Any:
        """A copy of the JSON Schema that this was made from."""

        def standard(part: dict[str, Any]) -> dict[str, Any]:
            hint = self._formats[part.pop(OWN_FORMAT)].hint if OWN_FORMAT in part else ""
            if " " in hint:  # One word would only repeat the type.
                part.setdefault("description", hint)
            return part

        text = re.sub(r'"\(\?#(?:rust|python)\)', '"', json.dumps(self._root.raw))
        return json.loads(text, object_hook=standard if self._formats else None)

    @cached_property
    def shape(self) -> str:  # type: ignore[override]
        return self.sketch(limits.SKETCH_CHARACTERS) or ""

    def sketch(self, room: int) -> str | None:
        if self._whole_sketch and len(self._whole_sketch) <= room:
            return self._whole_sketch
        text, is_whole = sketch(self._root, max(room, 0))
        self._whole_sketch = text if is_whole else self._whole_sketch
        return text or None

    @cached_property
    @compiling()
    def grammar(self) -> str:
        return JsonGrammar(self.plan, WHITESPACE[self.whitespace], LarkWriter()).write()

    @cached_property
    def forces_little(self) -> bool:  # type: ignore[override]
        return forces_little(self.plan)

    def grammar_for(self, vocab: Markers) -> str:
        return self.grammar

    def at(
        self, pointer: str = "", whitespace: str | None = None, any_order: bool | None = None
    ) -> "JsonConstraint":
        """The constraint for the subschema at a JSON pointer, with all of this one's references in reach."""
        any_order = self.any_order if any_order is None else any_order
        options = whitespace or self.whitespace, self.extra_keys, any_order
        return JsonConstraint(self._text, *options, self._whole or self, self._pointer + pointer)

    def watcher(self) -> Watcher | None:
        return JsonWatcher(self.plan) if self.deferred or self.plan.has_free_keys else None

    def parse(self, text: str) -> T_co:
        try:
            value = load_json(text)
            if has_lone_surrogate(text, value):
                raise ValueError("it holds a lone surrogate")
        except ValueError as error:
            raise GenerationError(f"The output is not valid JSON: {error}.", text) from None
        if not self.plan.validator.accepts(self._root, value):
            reason = self.plan.validator.explain(self._root, value)
            raise GenerationError(f"The output does not satisfy the schema: {reason}.", text)
        return cast(T_co, value)

    def partial(self, text: str) -> Any:
        return partial_json(text)

    def partial_reader(self) -> Callable[[str], Any]:
        return PartialJson()

    def json_at(self, output: bytes) -> JsonPart:
        return JsonPart(0, self.plan)

    @cached_property
    def labels(self) -> dict[str, Any]:
        return {} if self.deferred else self._listed(())

    @cached_property
    def tags(self) -> TagSet | None:
        """What the output is drawn from, if it is a set of listed values and nothing else needs checking."""
        array, *others = self.plan.domains_at(())
        if others or not (isinstance(array, Array) and array.unique) or array.prefix or array.contains:
            return None
        members = self._listed((0,))
        if not members or any(check.keyword != "uniqueItems" for check in self.deferred):
            return None
        comma = "," if self.whitespace == "compact" else ", "
        return TagSet(members, array.least, array.most, comma, self._root)

    def _listed(self, path: Path) -> dict[str, Any]:
        """If only listed values may stand at `path`: each, by its JSON."""
        listed: dict[str, Any] = {}
        for domain in self.plan.domains_at(path):
            if not isinstance(domain, Constants):
                return {}
            listed |= {dump_json(value): value for value in domain.values.values()}
        return {text: self._members.get(text, value) for text, value in listed.items()}

    @cached_property
    def is_scalar(self) -> bool:
        return not any(isinstance(domain, Array | Object) for domain in self.plan.domains_at(()))

    def listing(self, room: int) -> str | None:
        labels, sketch = [*map(json.loads, self.labels)], self.sketch(room) or ""
        quoted = " | ".join(self.labels)
        if all(isinstance(each, str) for each in labels) and sketch.startswith(quoted):
            return ", ".join(bare_labels(labels)) + sketch.removeprefix(quoted)
        return sketch

    def write(self, value: Any) -> str:
        separators = (",", ":") if self.whitespace == "compact" else None
        return json.dumps(self._arranged(value, ()), ensure_ascii=False, separators=separators)

    def _arranged(self, value: Any, path: Path) -> Any:
        """Plain data, with keys in the schema's order."""
        from pydantic_core import to_jsonable_python

        if hasattr(value, "model_dump"):
            value = _as_input(value, value.model_dump(by_alias=True))
        elif is_dataclass(value):
            value = _as_input(value, to_jsonable_python(value))
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._arranged(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list | tuple) else sorted(items, key=dump_json)
        if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
            return to_jsonable_python(value)
        orders = [domain.keys for domain in self.plan.domains_at(path) if isinstance(domain, Object)]
        order = max(orders, key=lambda keys: len(value.keys() & keys), default=[])
        return {key: self._arranged(value[key], (*path, key)) for key in (*order, *value) if key in value}

    @cached_property
    def quoted(self) -> list[Schema]:
        """The subschemas whose dates, times or numbers must come from a source."""
        schemas = reached([self._root], Schema.children) if QUOTED_KEY in self._text else []
        return [schema for schema in schemas if schema.is_quoted]

    @cached_property
    def needs_source(self) -> bool:  # type: ignore[override]
        domains = (each for form in self.plan.all_forms for each in (form.domain, *form.names))
        return bool(self.quoted) or any(isinstance(each, String) and each.is_quote for each in domains)

    def quotes_at(self, path: Path) -> list[bool]:
        """For each kind of string that may stand at `path`, whether it is a quote."""
        domains = self.plan.domains_at(path)
        listed = [False for each in domains if isinstance(each, Constants) and str in map(type, each.values)]
        return listed + [each.is_quote for each in domains if isinstance(each, String)]

    def is_set(self, path: Path) -> bool:
        return self.plan.is_set(path)

    def is_list(self, path: Path) -> bool:
        """Whether an array may stand at `path` that is no tuple."""
        return any(isinstance(each, Array) and not each.prefix for each in self.plan.domains_at(path))

    @cached_property
    def has_lists(self) -> bool:
        return any(isinstance(form.domain, Array) for form in self.plan.all_forms)


def _as_input(value: Any, dumped: Any) -> Any:
    """Turns what Pydantic `dumped` of `value` into what it reads: with excluded fields, and input aliases."""
    if getattr(value, "__pydantic_root_model__", False):
        return _as_input(value.root, dumped)
    fields = getattr(type(value), "__pydantic_fields__", None)
    if isinstance(dumped, dict) and (fields is not None or is_dataclass(value)):
        restored = {}
        for name in fields or [name for name in dumped if hasattr(value, name)]:
            field = fields and fields[name]
            own, alias = getattr(value, name, None), field and field.validation_alias
            key = (field and field.serialization_alias) or name
            if key in dumped:
                restored[alias if isinstance(alias, str) else key] = _as_input(own, dumped.pop(key))
            elif field and (field.exclude or field.exclude_if):
                restored[alias if isinstance(alias, str) else name] = own
        return restored | dumped
    if isinstance(value, Mapping) and isinstance(dumped, dict) and len(value) == len(dumped):
        return dict(zip(dumped, map(_as_input, value.values(), dumped.values()), strict=True))
    if isinstance(value, list | tuple) and isinstance(dumped, list | tuple) and len(value) == len(dumped):
        return [*map(_as_input, value, dumped)]
    return dumped


from_text: Callable[..., JsonConstraint] = lru_cache(limits.CACHED_GRAMMARS)(JsonConstraint)
