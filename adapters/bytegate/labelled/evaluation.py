"""`evaluate` runs labelled rows, and a `Report` compares each field of each result with its label."""

import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from bytegate.chat.messages import read_messages
from bytegate.labelled import Row, checked_rows, views, with_scalars, written
from bytegate.labelled.nearest import Nearest, folded
from bytegate.labelled.table import Keys, Masked, confidence, plain, revealed, split
from bytegate.requests.results import Result
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import PromptTooLong, UsageError
from bytegate_grammars.json_text import Path, pointer_to
from bytegate_grammars.quotes.source import PLAIN_MARKS, Source
from bytegate_grammars.schema import JsonConstraint
from bytegate_grammars.types import as_constraint

Normalize = Callable[[str], str]

_Z = 1.96  # For intervals of 95%.
_WORD_WITH_BREAK = re.compile(r"\b(\w*[^\W\d])-[ \t]*[\r\n]\s*(?=([^\W\d]\w*))")
_INVISIBLE = re.compile(r"\xad\s*|[\u200b\u200e\u200f\u2060\ufeff]")


def evaluate(
    batch: Callable[..., list[Result[Any]]],
    rows: Iterable[Row],
    output: object,
    normalize: Normalize | None,
    options: Mapping[str, Any],
) -> "Report":
    """Runs the rows through a model's `batch`, each with no example that has its own prompt."""
    rows, constraint = checked_rows(rows), as_constraint(output)
    for index, (prompt, value) in enumerate(rows):  # Before the model has spent any time.
        written(value, constraint, f"rows[{index}]")
        if isinstance(prompt, str) and not prompt.strip():
            raise UsageError(f"rows[{index}] has no text: give it some, or leave it out.")
    options, results = {"logprobs": True, **options}, dict[int, Result[Any]]()
    for indexes, examples in _by_examples(rows, options.pop("examples", None)):
        found = batch([rows[index][0] for index in indexes], constraint, examples=examples, **options)
        results |= dict(zip(indexes, found, strict=True))
        options["progress"] = False  # The batches after the first are of a row or two.
    for result in results.values():
        if isinstance(result.error, UsageError) and not isinstance(result.error, PromptTooLong):
            raise result.error  # It says nothing of the model.
    return Report(rows, [results[index] for index in range(len(rows))], constraint, normalize)


def _by_examples(rows: list[Row], examples: Any) -> list[tuple[list[int], Any]]:
    """The indexes of the rows that may have the same examples, with those. The largest group is first."""
    if isinstance(examples, Nearest):
        examples = examples.without_own()
    if not (isinstance(examples, Iterable) and (examples := list(examples))):
        return [([*range(len(rows))], examples)]
    asked = [_last_message(prompt) for prompt, _ in checked_rows(examples)]
    groups = defaultdict(list)
    for index, (prompt, _) in enumerate(rows):
        own = _last_message(prompt)
        groups[own if own in asked else None].append(index)
    return [
        (groups[own], [example for example, each in zip(examples, asked, strict=True) if each != own])
        for own in sorted(groups, key=lambda own: -len(groups[own]))
    ]


def _last_message(prompt: Any) -> Hashable:
    """Equal for two prompts that end with the same words and images."""
    last = read_messages(prompt)[-1]
    return folded(last.words), *(image.digest for image in last.images)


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
        values = [None if each.error else plain(each.value, with_excluded=True) for each in self.results]
        parts, by_row = split([*labels, *values]), []
        for row, result in enumerate(self.results):
            comparison = _Comparison(row, result, constraint, normalize or str)
            expected, found = parts[row], parts[len(labels) + row]
            by_row.append([comparison.answer(keys, expected[keys], found[keys]) for keys in expected])
        self.fields = {answers[0].pointer: Score(answers) for answers in zip(*by_row, strict=True)}
        self.overall = Score(answer for answers in by_row for answer in answers)
        self.whole_rows = Score(map(_whole_row, by_row, labels, values))
        self.mistakes = [answer for answer in self.overall.answers if not answer.is_right]

    def text(self, precision: float = 0.95, names: Sequence[object] | None = None) -> str:
        """`names` stand for the rows, in the place of their indexes."""
        return views.as_text(self, precision, names)

    def html(self, precision: float = 0.95, names: Sequence[object] | None = None) -> str:
        return views.as_html(self, precision, names)

    __repr__, _repr_html_ = text, html


def _label(value: Any, output: Constraint[Any], where: str) -> Any:
    """A row's value as a result would have it: plain data gets the type's defaults and its validators."""
    if not (hasattr(value, "model_dump") or hasattr(value, "__dataclass_fields__")):
        value = output.parse(written(with_scalars(value, revealed), output, where))
    return plain(value, with_excluded=True)


def _whole_row(answers: Sequence["Answer"], label: Any, value: Any) -> "Answer":
    """A row is right if all its fields are, and as sure as the least sure."""
    sureness = min((each.confidence for each in answers if each.confidence is not None), default=None)
    is_right = all(each.is_right for each in answers)
    names = "matched", "swapped", "missed", "invented"
    counts: dict[str, Any] = {name: sum(getattr(each, name) for each in answers) for name in names}
    return Answer(answers[0].row, "", label, value, sureness, is_right, error=answers[0].error, **counts)


@dataclass
class _Comparison:
    """Compares the fields of one result with those of its label."""

    row: int
    result: Result[Any]
    output: Constraint[Any]
    normalize: Normalize

    def answer(self, keys: Keys, expected: Any, found: Any) -> "Answer":
        error, both = self.result.error, f"{expected} {found}"
        wanted, given = self._items(expected, keys, both), self._items(found, keys, both)
        matched = (wanted & given).total()
        missed, invented = wanted.total() - matched, given.total() - matched
        is_list = isinstance(expected, list) or isinstance(found, list)
        swapped = 0 if is_list else min(missed, invented)
        counts = matched, swapped, missed - swapped, invented - swapped
        is_right = not error and self._meaning(expected, keys, both) == self._meaning(found, keys, both)
        sureness = None if error else confidence(self.result, keys)
        return Answer(self.row, pointer_to(*keys), expected, found, sureness, is_right, *counts, error)

    def _items(self, part: Any, path: Path, both: str) -> Counter[Hashable]:
        if isinstance(part, list):
            return Counter(self._meaning(item, (*path, index), both) for index, item in enumerate(part))
        return Counter([] if part is None else [self._meaning(part, path, both)])

    def _meaning(self, part: Any, path: Path, both: str) -> Hashable:
        """Equal for parts that say the same. A missing key is a null, and a set has no order."""
        output = self.output if isinstance(self.output, JsonConstraint) else None
        if isinstance(part, Masked):
            return self._meaning(plain(part.secret), path, both)
        if isinstance(part, str):
            if output and self._source and any(output.quotes_at(path)):
                part = self._source.own_text(part)  # No result could have a label's other spelling.
            return " ".join(self.normalize(_without_typography(part, both)).split())
        if isinstance(part, dict):
            known = (key for key in part if part[key] is not None)
            return frozenset((key, self._meaning(part[key], (*path, key), both)) for key in known)
        if isinstance(part, list):
            items = [self._meaning(item, (*path, index), both) for index, item in enumerate(part)]
            return list, frozenset(items) if output and output.is_set(path) else tuple(items)
        return isinstance(part, bool), part

    @cached_property
    def _source(self) -> Source | None:
        return Source(self.result.source) if self.result.source else None


def _without_typography(text: str, both: str) -> str:
    """With plain marks, letters for a ligature, and words whole that the margin broke. 10² is not 102.

    A hyphen at the margin may be the word's own, and stays as either of `both` values has it.
    """

    def unbroken(word: re.Match[str]) -> str:
        kept = (f"{word[1]}-", f"{word[1]}- ")
        return next((each for each in kept if (each + word[2]).casefold() in both.casefold()), word[1])

    runs = groupby(text.translate(PLAIN_MARKS), lambda character: unicodedata.category(character) == "No")
    parts = (
        "".join(run) if is_kept else unicodedata.normalize("NFKC", "".join(run)) for is_kept, run in runs
    )
    return _WORD_WITH_BREAK.sub(unbroken, _INVISIBLE.sub("", "".join(parts)))


class Answer(NamedTuple):
    """One field of one row, beside its label. The counts are of values, or of a list's items."""

    row: int
    pointer: str
    expected: Any
    found: Any
    confidence: float | None
    is_right: bool
    matched: int = 0
    swapped: int = 0  # Found in the place of another.
    missed: int = 0
    invented: int = 0
    error: BaseException | None = None  # If the row has no value at all.


class Cut(NamedTuple):
    """The answers whose confidence is `threshold` or more."""

    threshold: float
    kept: int
    right: int


class Score:
    """How often some answers were right, and how far their confidence can be trusted."""

    def __init__(self, answers: Iterable[Answer]) -> None:
        self.answers = list(answers)
        self.missed = sum(answer.missed for answer in self.answers)
        self.invented = sum(answer.invented for answer in self.answers)
        self._rated = [
            (each.confidence, each.is_right) for each in self.answers if each.confidence is not None
        ]

    @property
    def accuracy(self) -> float:
        return sum(answer.is_right for answer in self.answers) / len(self.answers)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, in which the accuracy on more rows of this kind lies 19 times in 20."""
        size, share = len(self.answers), self.accuracy
        middle = share + _Z**2 / (2 * size)
        spread = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
        scale = 1 + _Z**2 / size
        return max((middle - spread) / scale, 0.0), min((middle + spread) / scale, 1.0)

    @property
    def f1(self) -> float | None:
        """Of the values that are not null, and the items of lists. None if there are none."""
        matched = sum(answer.matched for answer in self.answers)
        swapped = sum(answer.swapped for answer in self.answers)
        total = 2 * (matched + swapped) + self.missed + self.invented
        return 2 * matched / total if total else None

    @property
    def auroc(self) -> float | None:
        """The odds that a right answer has more confidence than a wrong one. None without both."""
        right = [confidence for confidence, is_right in self._rated if is_right]
        wrong = sorted(confidence for confidence, is_right in self._rated if not is_right)
        twice_the_wins = sum(bisect_left(wrong, each) + bisect_right(wrong, each) for each in right)
        return twice_the_wins / (2 * len(right) * len(wrong)) if right and wrong else None

    @cached_property
    def cuts(self) -> list[Cut]:
        """One for each confidence that an answer has, from the highest down."""
        cuts, kept, right = [], 0, 0
        for threshold, ties in groupby(sorted(self._rated, reverse=True), key=lambda pair: pair[0]):
            for _, is_right in ties:
                kept, right = kept + 1, right + is_right
            cuts.append(Cut(threshold, kept, right))
        return cuts

    def threshold(self, precision: float = 0.95) -> float | None:
        """The confidence from which that share of answers is right. None if these rows show none."""
        return cut.threshold if (cut := self.cut(precision)) else None

    def kept(self, precision: float = 0.95) -> int:
        """How many answers reach the `threshold`."""
        return cut.kept if (cut := self.cut(precision)) else 0

    def cut(self, precision: float, unseen: int = 1) -> Cut | None:
        """The widest cut of that precision. It counts `unseen` more mistakes, or luck would prove it."""
        check_precision(precision)
        return next((c for c in reversed(self.cuts) if c.right / (c.kept + unseen) >= precision), None)

    def __repr__(self) -> str:
        return f"<Score: {self.accuracy:.0%} of {len(self.answers):,} right>"


def check_precision(precision: float) -> None:
    if not 0 < precision < 1:
        raise UsageError(f"No rows can show a precision of {precision}: give a share below 1, such as 0.95.")
