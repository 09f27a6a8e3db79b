"""Where a sample stops matching a constraint, found by a matcher whose tokens are single bytes."""

import re
from functools import cache
from typing import Any, NamedTuple

from rich.cells import cell_len

from bytegate.cli.terminal import escape, ranges
from bytegate.matching.matcher import Matcher
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, GenerationError, UsageError
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.rules import Grammar
from bytegate_grammars.schema import JsonConstraint

_STOP = 256
_MARGIN = 36  # Characters shown on each side of a fault.
_NOT_JSON_SPACE = re.compile(rb'(?s)"(?:[^"\\]|\\.?)*+"?|[^" \t\r\n]+')
_UNWRITABLE = (
    "The schema allows this, but the model is held to a stricter form: "
    "plainly written numbers, and no unlisted keys without --extra-keys."
)


class _Fault(NamedTuple):
    reached: tuple[int, int]  # A line and a column.
    lines: list[str]


def start(constraint: Constraint[Any], vocab: Vocabulary | None = None) -> Matcher | None:
    """Compiles the constraint. None if it names a model's own tokens, which no byte stands for."""
    try:
        if vocab is None and isinstance(constraint, Grammar) and re.search(r"<\[\^?\d", constraint.grammar):
            return None
    except ConstraintError:
        return None
    vocab = vocab or _bytes()
    return vocab._matcher(constraint.grammar_for(vocab), constraint.watcher())  # A quote may be any string.


def mismatch(constraint: Constraint[Any], text: str, saved: bool = False) -> list[str]:
    """Lines that show the fault, or none. A `saved` sample may have its editor's line endings."""
    if text != text.encode(errors="ignore").decode():
        raise UsageError(f"The sample {excerpt(text)} is not UTF-8.")
    readings = [text]
    if isinstance(constraint, JsonConstraint):
        constraint = constraint.at(whitespace="compact", any_order=True)
    elif saved:
        plain = text.replace("\r\n", "\n")
        readings = [plain.removesuffix("\n"), plain, text.removesuffix("\n"), text.removesuffix("\r\n"), text]
    faults = []
    for reading in dict.fromkeys(readings):
        if (fault := _fault(constraint, reading)) is None:
            return []
        faults.append(fault)
    return max(faults, key=lambda fault: fault.reached).lines


def _fault(constraint: Constraint[Any], text: str) -> _Fault | None:
    try:
        constraint.parse(text)
        invalid = None
    except GenerationError as error:
        invalid = _Fault((0, 0), [str(error)])
    if (matcher := start(constraint)) is None:
        return invalid
    data, is_json = text.encode(), isinstance(constraint, JsonConstraint)
    spans = [found.span() for found in _NOT_JSON_SPACE.finditer(data)] if is_json else [(0, len(data))]
    offsets = [offset for span in spans for offset in range(*span)]  # Of the bytes that count.
    ids = [data[offset] for offset in offsets]
    reached = matcher.count_allowed([*ids, _STOP])
    if reached > len(ids):
        return invalid

    offsets.append(spans[-1][1] if spans else 0)
    while reached < len(ids) and 0x80 <= ids[reached] < 0xC0:  # Back to the start of the character.
        reached -= 1
    violation = matcher.violation
    index = len(
        data[: offsets[violation.start if violation and is_json else reached]].decode(errors="ignore")
    )
    if violation is not None:
        what, more = f"a deferred check fails: {str(violation).rstrip('.')}", []
    else:
        for byte in ids[:reached]:
            matcher.advance(byte)
        what = f"found {repr(text[index]) if ids[reached:] else 'the end'}, but expected {_expected(matcher)}"
        more = [] if not is_json else invalid.lines if invalid else [_UNWRITABLE]
    position = text.count("\n", 0, index), index - text.rfind("\n", 0, index)
    return _Fault(position, [f"At {place(text, index)}, {what}.", *_pointer(text, index), *more])


def _expected(matcher: Matcher) -> str:
    if forced := bytes(matcher.forced()).decode(errors="ignore"):
        return excerpt(forced, _MARGIN)
    allowed = [byte for byte in range(_STOP) if matcher.allows(byte)]
    shown = []
    for run in ranges([byte for byte in allowed if byte < 0x80]):
        shown += [f"{chr(run[0])!r} to {chr(run[-1])!r}"] if len(run) > 3 else [repr(chr(c)) for c in run]
    shown += ["a character beyond ASCII"] * (max(allowed, default=0) >= 0x80) + ["the end"] * matcher.can_stop
    return " or ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "nothing that could be written"


def _pointer(text: str, index: int) -> list[str]:
    """The line around `index`, and a caret under that place."""
    before = text[:index].rpartition("\n")[2].replace("\t", " ")
    after = text[index:].partition("\n")[0].removesuffix("\r")
    before = escape("..." * (len(before) > _MARGIN) + before[-_MARGIN:])
    return [f"  {before}{after[:_MARGIN]}{'...' * (len(after) > _MARGIN)}", f"  {' ' * cell_len(before)}^"]


@cache
def _bytes() -> Vocabulary:
    return Vocabulary.from_tokens([*(bytes([byte]) for byte in range(_STOP)), b"<stop>"], eos=_STOP)
