"""JSON Schema of any draft as a grammar, plus checks for what no grammar can say.

A schema goes through: intake, document (one draft, references resolved), expansion and solver (unions of
domains), grammar_plan (what a grammar can say of each), and then json_grammar, watcher and sketch.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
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
from bytegate_grammars.schema.formats import QUOTED, Format
from bytegate_grammars.schema.grammar_plan import Plan
from bytegate_grammars.schema.intake import to_document
from bytegate_grammars.schema.json_grammar import WHITESPACE, JsonGrammar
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
            raise ConstraintError(
                f"whitespace={whitespace!r} is not one of {', '.join(map(repr, WHITESPACE))}."
            )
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
            if OWN_FORMAT in part and " " in (hint := self._formats[part.pop(OWN_FORMAT)].hint):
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

    def grammar_for(self, vocab: Markers) -> str:
        return self.grammar

    def at(
        self, pointer: str = "", whitespace: str | None = None, any_order: bool | None = None
    ) -> "JsonConstraint":
        """The constraint for the subschema at a JSON pointer, with all of this one's references in reach."""
        options = (
            whitespace or self.whitespace,
            self.extra_keys,
            self.any_order if any_order is None else any_order,
        )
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
        """If the whole output is a set of listed values."""
        match [form.domain for form in self.plan.forms_at(())]:
            case [Array(unique=True) as array] if not (array.prefix or array.contains):
                if all(check.keyword == "uniqueItems" for check in self.deferred) and (
                    members := self._listed((0,))
                ):
                    comma = "," if self.whitespace == "compact" else ", "
                    return TagSet(members, array.least, array.most, comma, self._root)
        return None

    def _listed(self, path: Path) -> dict[str, Any]:
        """If only listed values may stand at `path`: each, by its JSON."""
        forms = self.plan.forms_at(path)
        if not all(isinstance(form.domain, Constants) for form in forms):
            return {}
        values = [value for form in forms for value in cast(Constants, form.domain).values.values()]
        return {(text := dump_json(each)): self._members.get(text, each) for each in values}

    @cached_property
    def is_scalar(self) -> bool:
        return not any(isinstance(form.domain, Array | Object) for form in self.plan.forms_at(()))

    def listing(self, room: int) -> str | None:
        labels, sketch = [*map(json.loads, self.labels)], self.sketch(room) or ""
        if all(isinstance(each, str) for each in labels) and sketch.startswith(
            bare := " | ".join(self.labels)
        ):
            return ", ".join(bare_labels(labels)) + sketch.removeprefix(bare)
        return sketch

    def write(self, value: Any) -> str:
        separators = (",", ":") if self.whitespace == "compact" else None
        return json.dumps(self._arranged(value, ()), ensure_ascii=False, separators=separators)

    def _arranged(self, value: Any, path: Path) -> Any:
        """Plain data, with keys in the schema's order."""
        from pydantic_core import to_jsonable_python

        value = value.model_dump(by_alias=True) if hasattr(value, "model_dump") else value
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._arranged(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list | tuple) else sorted(items, key=dump_json)
        if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
            return to_jsonable_python(value)
        objects = (form.domain for form in self.plan.forms_at(path) if isinstance(form.domain, Object))
        order = max((each.keys for each in objects), key=lambda keys: len(value.keys() & keys), default=[])
        return {key: self._arranged(value[key], (*path, key)) for key in (*order, *value) if key in value}

    @cached_property
    def quoted(self) -> list[Schema]:
        """The subschemas whose dates, times or numbers must come from a source."""
        schemas = reached([self._root], Schema.children) if QUOTED_KEY in self._text else []
        return [schema for schema in schemas if schema.is_quoted]

    def quotes_at(self, path: Path) -> list[bool]:
        """For each kind of string that may stand at `path`, whether it is a quote."""
        domains = [form.domain for form in self.plan.forms_at(path)]
        listed = [False for each in domains if isinstance(each, Constants) and str in map(type, each.values)]
        strings = (each for each in domains if isinstance(each, String))
        return listed + [any(format.terminal == QUOTED for format in each.formats) for each in strings]

    def is_set(self, path: Path) -> bool:
        arrays = [form.domain for form in self.plan.forms_at(path) if isinstance(form.domain, Array)]
        return bool(arrays) and all(each.unique for each in arrays)

    def is_list(self, path: Path) -> bool:
        """As against a tuple."""
        return any(
            isinstance(form.domain, Array) and not form.domain.prefix for form in self.plan.forms_at(path)
        )

    @cached_property
    def has_lists(self) -> bool:
        return any(isinstance(form.domain, Array) for forms in self.plan.forms.values() for form in forms)


from_text: Callable[..., JsonConstraint] = lru_cache(limits.CACHED_GRAMMARS)(JsonConstraint)
