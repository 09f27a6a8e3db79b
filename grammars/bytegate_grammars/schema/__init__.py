"""JSON Schema of any draft as a grammar, plus checks for what no grammar can say.

A schema goes through: intake, document (one draft, references resolved), expansion and solver (unions of
domains), grammar_plan (what a grammar can say of each), and then json_grammar, watcher and sketch.
"""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint, Markers, Watcher
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.json_text import PartialJson, Path, dump_json, load_json, partial_json
from bytegate_grammars.lark_writer import LarkWriter
from bytegate_grammars.quoting import excerpt
from bytegate_grammars.schema.document import read
from bytegate_grammars.schema.grammar_plan import Plan
from bytegate_grammars.schema.intake import to_document
from bytegate_grammars.schema.json_grammar import WHITESPACE, JsonGrammar
from bytegate_grammars.schema.sketch import sketch
from bytegate_grammars.schema.watcher import JsonWatcher


class JsonConstraint(Constraint[Any]):
    """Made by `json_schema`. The grammar, the sketch and the validator are each built on first use."""

    def __init__(
        self,
        text: str,
        whitespace: str = "spaced",
        extra_keys: bool = False,
        any_order: bool | None = None,
        pointer: str = "",
        document: Any = None,
    ) -> None:
        if whitespace not in WHITESPACE:
            raise ConstraintError(
                f"whitespace={whitespace!r} is not one of {', '.join(map(repr, WHITESPACE))}."
            )
        self.whitespace, self.extra_keys, self.any_order = whitespace, extra_keys, any_order
        self._text, self._pointer = text, pointer
        self._document = to_document(text) if document is None else document
        self._root = read(self._document, pointer)
        self.plan = Plan(self._root, extra_keys, any_order)
        self.deferred = self.plan.deferred

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonConstraint, (self._text, self.whitespace, self.extra_keys, self.any_order, self._pointer)

    def __repr__(self) -> str:
        return f"JsonConstraint({excerpt(self.shape, 100)})"

    @property
    def schema(self) -> Any:
        """A copy of the JSON Schema that this was made from."""
        return json.loads(json.dumps(self._root.raw))

    @cached_property
    def shape(self) -> str:  # type: ignore[override]
        return sketch(self._root)

    @cached_property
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
        return JsonConstraint(self._text, *options, self._pointer + pointer, self._document)

    def watcher(self) -> Watcher | None:
        return JsonWatcher.of(self.plan) if self.deferred or self.plan.has_free_keys else None

    def parse(self, text: str) -> Any:
        try:
            value = load_json(text)
            if "\\u" in text or not text.isascii():
                dump_json(value).encode()  # Refuses a lone surrogate.
        except ValueError as error:
            raise GenerationError(f"The output is not valid JSON: {error}.", text) from None
        if not self.plan.validator.accepts(self._root, value):
            reason = self.plan.validator.explain(self._root, value)
            raise GenerationError(f"The output does not satisfy the schema: {reason}.", text)
        return value

    def partial(self, text: str) -> Any:
        return partial_json(text)

    def partial_reader(self) -> Callable[[str], Any]:
        return PartialJson()

    def json_start(self, output: bytes) -> int | None:
        return 0

    def is_bounded(self, path: Path) -> bool:
        """Whether the user's own bounds may end or steer the value at `path`, where a model means to go on.

        A plain type, a list of options and a format do not count.
        """
        return self.plan.is_bounded(path)


from_text = lru_cache(limits.CACHED_GRAMMARS)(JsonConstraint)
