"""Runs labelled rows, and compares each field of each result with its label."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from bytegate.labelled.nearest import Nearest
from bytegate.labelled.rows import Row, checked_rows, with_scalars, written
from bytegate.labelled.scores import Answer, Score
from bytegate.labelled.similarity import folded
from bytegate.labelled.table import Keys, Masked, confidence, plain, revealed, split
from bytegate.requests.results import Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import PromptTooLong, UsageError
from bytegate_grammars.json_text import Path, pointer_to
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.types import as_constraint

Normalize = Callable[[str], str]


def evaluate(
    batch: Callable[..., list[Result[Any]]],
    rows: Iterable[Row],
    output: object,
    normalize: Normalize | None,
    options: Mapping[str, Any],
) -> "Report":
    """`batch` is a model's."""
    rows, constraint = checked_rows(rows), as_constraint(output)
    for index, (text, value) in enumerate(rows):  # Before the model has spent any time.
        written(value, constraint, f"rows[{index}]")
        if not text.strip():
            raise UsageError(f"rows[{index}] has no text: give it some, or leave it out.")
    options = {"logprobs": True, **options}
    if isinstance(examples := options.get("examples"), Nearest):
        options["examples"] = examples.without_own()
    elif isinstance(examples, Iterable) and (examples := list(examples)):
        options["examples"] = _WithoutOwn(checked_rows(examples))
    results = batch([text for text, _ in rows], constraint, **options)
    for result in results:
        if isinstance(result.error, UsageError) and not isinstance(result.error, PromptTooLong):
            raise result.error  # It says nothing of the model.
    return Report(rows, results, constraint, normalize)


@dataclass
class _WithoutOwn:
    """The same examples for every prompt, but for one that is the prompt."""

    rows: list[Row]

    def rows_for(self, text: str, output: Constraint[Any] | None) -> list[Row]:
        return [row for row in self.rows if folded(row[0]) != folded(text)]

    def votes_for(self, text: str, output: Constraint[Any]) -> Mapping[str, float]:
        return {}


class Report:
    """How the `results` compare with the labels of the `rows`. It shows in a terminal and in a notebook."""

    def __init__(
        self,
        rows: Iterable[Row],
        results: Iterable[Result[Any]],
        output: object,
        normalize: Normalize | None = None,
    ) -> None:
        self.rows, self.results, constraint = checked_rows(rows), list(results), as_constraint(output)
        if len(self.rows) != len(self.results):
            raise UsageError(f"There are {len(self.rows)} rows and {len(self.results)} results: pair them.")
        labels = [_label(value, constraint, f"rows[{index}]") for index, (_, value) in enumerate(self.rows)]
        values = [None if result.error else plain(result.value) for result in self.results]
        parts, comparer = split([*labels, *values]), _Comparer(constraint, normalize or str)
        by_row = [
            [comparer.answer(row, keys, label[keys], value[keys], result) for keys in label]
            for row, (label, value, result) in enumerate(
                zip(parts, parts[len(labels) :], self.results, strict=False)
            )
        ]
        self.fields = {answers[0].pointer: Score(answers) for answers in zip(*by_row, strict=True)}
        self.overall = Score(answer for answers in by_row for answer in answers)
        self.whole_rows = Score(map(_whole_row, by_row, labels, values))
        self.mistakes = [answer for answer in self.overall.answers if not answer.is_right]

    def text(self, precision: float = 0.95, names: Sequence[object] | None = None) -> str:
        """`names` are those of the rows, in the place of their indexes."""
        from bytegate.labelled.views import as_text

        return as_text(self, precision, self._names(names))

    def html(self, precision: float = 0.95, names: Sequence[object] | None = None) -> str:
        from bytegate.labelled.views import as_html

        return as_html(self, precision, self._names(names))

    def _names(self, given: Sequence[object] | None) -> Sequence[object]:
        names = range(len(self.rows)) if given is None else [*given]
        if len(names) != len(self.rows):
            raise UsageError(f"There are {len(self.rows)} rows and {len(names)} names: give each row one.")
        return names

    __repr__, _repr_html_ = text, html


def _label(value: Any, output: Constraint[Any], where: str) -> Any:
    """As a result would have it: plain data gets the type's defaults, and goes through its validators."""
    is_instance = hasattr(value, "model_dump") or hasattr(value, "__dataclass_fields__")
    return plain(
        value if is_instance else output.parse(written(with_scalars(value, revealed), output, where))
    )


def _without_typography(text: str) -> str:
    """A ligature is its letters, but 10² is not 102."""
    runs = groupby(text, lambda character: unicodedata.category(character) == "No")
    return "".join(
        "".join(run) if kept else unicodedata.normalize("NFKC", "".join(run)) for kept, run in runs
    )


def _whole_row(answers: Sequence[Answer], label: Any, value: Any) -> Answer:
    """It is right if all its fields are, and as sure as the least sure."""
    known = [each.confidence for each in answers if each.confidence is not None]
    counts = map(sum, zip(*((a.matched, a.swapped, a.missed, a.invented) for a in answers), strict=True))
    matched, swapped, missed, invented = counts
    first, is_right = answers[0], all(each.is_right for each in answers)
    sureness = min(known, default=None)
    return Answer(
        first.row, "", label, value, sureness, is_right, matched, swapped, missed, invented, first.error
    )


@dataclass
class _Comparer:
    output: Constraint[Any]
    normalize: Normalize

    def answer(self, row: int, keys: Keys, expected: Any, found: Any, result: Result[Any]) -> Answer:
        wanted, given = self._items(expected, keys), self._items(found, keys)
        matched = (wanted & given).total()
        missed, invented = wanted.total() - matched, given.total() - matched
        is_list = isinstance(expected, list) or isinstance(found, list)
        swapped = 0 if is_list else min(missed, invented)
        is_right = result.error is None and self._key(expected, keys) == self._key(found, keys)
        counts = matched, swapped, missed - swapped, invented - swapped
        sureness = None if result.error else confidence(result, keys)
        return Answer(row, pointer_to(*keys), expected, found, sureness, is_right, *counts, result.error)

    def _items(self, part: Any, path: Path) -> Counter[Hashable]:
        if isinstance(part, list):
            return Counter(self._key(item, (*path, index)) for index, item in enumerate(part))
        return Counter([] if part is None else [self._key(part, path)])

    def _key(self, part: Any, path: Path) -> Hashable:
        """Equal for parts that say the same. A missing key is a null, and a set has no order."""
        if isinstance(part, Masked):
            return self._key(plain(part.secret), path)
        if isinstance(part, str):
            return " ".join(self.normalize(_without_typography(part)).split())
        if isinstance(part, dict):
            return frozenset((key, self._key(v, (*path, key))) for key, v in part.items() if v is not None)
        if isinstance(part, list):
            items = [self._key(item, (*path, index)) for index, item in enumerate(part)]
            is_set = isinstance(self.output, JsonConstraint) and self.output.is_set(path)
            return list, frozenset(items) if is_set else tuple(items)
        return isinstance(part, bool), part
