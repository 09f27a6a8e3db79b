"""A report shows as a table of its fields and its surest mistakes, in text, or in HTML with a plot."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_DOWN, Context, Decimal
from html import escape
from itertools import cycle
from typing import TYPE_CHECKING, Any

from bytegate_grammars.errors import UsageError
from bytegate_grammars.escaping import printable, shortened

if TYPE_CHECKING:
    from bytegate.labelled.evaluation import Cut, Report, Score

Cells = Sequence[Sequence[str]]  # Of a table, under its header.

_MOST_MISTAKES = 10  # With the table of fields, they fill a small terminal.
_TEXT_CELL, _HTML_CELL = 26, 200  # Characters of a value or a name.
_TOO_FEW = "too few rows"
_COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
)  # Okabe and Ito's, safe for all eyes.
_DASHES = ("none", "8 3", "2 3")
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 10, 400, 220  # Of the plot's frame.
_MOST_POINTS = 200  # Of a line: one for two pixels.


def as_text(report: Report, precision: float, names: Sequence[object] | None) -> str:
    blocks = [_aligned(_fields(report, precision), str.rjust), "\n".join(_notes(report, precision))]
    if mistakes := _mistakes(report, names, _TEXT_CELL):
        blocks.append(f"{_mistakes_title(report)}\n{_aligned(mistakes, str.ljust)}")
    return "\n\n".join(blocks)


def as_html(report: Report, precision: float, names: Sequence[object] | None) -> str:
    body = _html_table(_fields(report, precision), "right")
    body += f"<p>{escape(' '.join(_notes(report, precision)))}</p>{_plot(report, precision)}"
    if mistakes := _mistakes(report, names, _HTML_CELL):
        body += f"<p>{_mistakes_title(report)}</p>{_html_table(mistakes, 'left')}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # Or dollar signs would be typeset.


def _scores(report: Report) -> dict[str, Score]:
    named = {printable(pointer) or "value": score for pointer, score in report.fields.items()}
    return named | {"whole row": report.whole_rows} if len(named) > 1 else named


def _fields(report: Report, precision: float) -> Cells:
    rows = [["field", "right", "interval", "F1", "missed", "invented", "threshold", "keeps"]]
    for name, score in _scores(report).items():
        interval = "-".join(map(_percent, score.interval)).replace("%", "", 1)
        f1 = "" if score.f1 is None else f"{score.f1:.2f}"
        counts = f"{score.missed:,}", f"{score.invented:,}"
        rows.append([name, _percent(score.accuracy), interval, f1, *counts, *_threshold(score, precision)])
    return rows


def _threshold(score: Score, precision: float) -> tuple[str, str]:
    size = len(score.answers)
    if cut := score.cut(precision):
        return _shortest(score, cut), f"{cut.kept:,} ({_percent(cut.kept / size)})"
    if not score.cuts:
        return "no confidence", ""
    # More rows could show one, if a fair part of these are right enough.
    seen = score.cut(precision, unseen=0)
    is_open = size < _rows_needed(precision) or (seen is not None and seen.kept >= size / 10)
    return _TOO_FEW if is_open else "none", ""


def _shortest(score: Score, cut: Cut) -> str:
    """The threshold with the fewest digits that keep the same rows."""
    below = next((each.threshold for each in score.cuts if each.kept > cut.kept), -1)
    rounded = (Context(digits, ROUND_DOWN).plus(Decimal(cut.threshold)) for digits in range(2, 18))
    return str(next((each for each in rounded if each > below), cut.threshold))


def _rows_needed(precision: float) -> int:
    return math.ceil(precision / (1 - precision) - 1e-9)


def _notes(report: Report, precision: float) -> Iterator[str]:
    size, failed = len(report.rows), sum(result.error is not None for result in report.results)
    yield f"{size:,} row{'s' if size > 1 else ''}" + (f", of which {failed:,} failed." if failed else ".")
    yield f"A threshold is the confidence from which {precision * 100:g}% of answers are right."
    if any(_threshold(score, precision)[0] == _TOO_FEW for score in _scores(report).values()):
        yield f"Too few rows to tell: a threshold must keep at least {_rows_needed(precision):,}. Label more."


def _mistakes_title(report: Report) -> str:
    count = len(report.mistakes)
    return f"The surest {_MOST_MISTAKES} of {count:,} mistakes:" if count > _MOST_MISTAKES else "Mistakes:"


def _mistakes(report: Report, names: Sequence[object] | None, room: int) -> Cells:
    """The surest come first, since no threshold stops them, and they often show a wrong label."""
    names = range(len(report.rows)) if names is None else [*names]
    if len(names) != len(report.rows):
        raise UsageError(f"There are {len(report.rows)} rows and {len(names)} names: give each row one.")
    rows = []
    for each in sorted(report.mistakes, key=lambda each: -(each.confidence or 0))[:_MOST_MISTAKES]:
        expected, found = _where_they_differ(each.expected, each.found, room)
        found = shortened(printable(str(each.error)), 2 * room) if each.error else found
        name, field = printable(str(names[each.row])), printable(each.pointer) or "value"
        rows.append(
            [name, field, "" if each.confidence is None else f"{each.confidence:.4f}", expected, found]
        )
    return rows and [["row", "field", "confidence", "expected", "found"], *rows]


def _where_they_differ(expected: Any, found: Any, room: int) -> tuple[str, str]:
    """Two values as JSON of at most `room` characters, without much of a start that they share."""
    first, second = (
        printable(json.dumps(each, ensure_ascii=False, default=str)) for each in (expected, found)
    )
    same = next((at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), 0)
    if same > room // 2 and max(len(first), len(second)) > room:
        first, second = (f"...{each[same - room // 3 :]}" for each in (first, second))
    return shortened(first, room), shortened(second, room)


def _percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{share:.0%}" if round(share, 9) in (0, 1) else f"{min(max(share, 0.01), 0.99):.0%}"


def _aligned(rows: Cells, justify: Any) -> str:
    """The first column is to the left. Some characters take two cells of a terminal."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        return str((justify if column else str.ljust)(cell, widths[column] + len(cell) - cell_len(cell)))

    return "\n".join("  ".join(map(padded, range(len(row)), row)).rstrip() for row in rows)


def _html_table(rows: Cells, side: str) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        sides = ["left", *[side] * (len(row) - 1)]
        cells = zip(sides, map(escape, row), strict=True)
        return "<tr>" + "".join(f'<{tag} style="text-align: {s}">{c}</{tag}>' for s, c in cells) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _plot(report: Report, precision: float) -> str:
    """Precision against rows kept, a line for each field. It takes the page's own colour of text."""
    scores = {name: score for name, score in _scores(report).items() if score.cuts}
    if not scores:
        return ""

    def at(kept: float, right: float) -> tuple[float, float]:
        return round(_LEFT + kept * _WIDTH, 1), round(_TOP + (1 - right) * _HEIGHT, 1)

    def line(points: list[tuple[float, float]], style: str) -> str:
        return f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" fill="none" {style}/>'

    def text(x: float, y: float, words: str, anchor: str, more: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {more}>{escape(words)}</text>'

    right_edge, bottom = at(1, 0)
    parts = [line([at(0, precision), at(1, precision)], 'stroke="currentColor" stroke-dasharray="3 3"')]
    for share in 0, 0.25, 0.5, 0.75, 1:
        x, y = at(share, share)
        parts += [line([(_LEFT, y), (right_edge, y)], 'stroke="currentColor" opacity="0.15"')]
        parts += [text(_LEFT - 6, y + 4, f"{share:.0%}", "end")]
        parts += [text(x, bottom + 16, f"{share:.0%}", "middle")]
    parts += [text(at(0.5, 0)[0], bottom + 34, "rows kept, from the surest down", "middle")]
    parts += [text(-at(0, 0.5)[1], 12, "precision", "middle", 'transform="rotate(-90)"')]

    styles = cycle((colour, dashes) for dashes in _DASHES for colour in _COLOURS)
    for index, ((name, score), (colour, dashes)) in enumerate(zip(scores.items(), styles, strict=False)):
        style = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        points = {cut: at(cut.kept / len(score.answers), cut.right / cut.kept) for cut in score.cuts}
        parts += [line([*points.values()][:: -1 - len(points) // _MOST_POINTS], style)]
        if cut := score.cut(precision):
            parts += ['<circle cx="{}" cy="{}" r="4" fill="{}"/>'.format(*points[cut], colour)]
        y = _TOP + 8 + 18 * index
        parts += [line([(right_edge + 20, y), (right_edge + 44, y)], style)]
        parts += [text(right_edge + 50, y + 4, shortened(name, 26), "start")]
    size = f'width="{right_edge + 230}" height="{max(bottom + 42, 30 + 18 * len(scores))}"'
    label = 'role="img" aria-label="Precision against rows kept"'
    return f'<svg {size} {label} fill="currentColor" font-size="12">{"".join(parts)}</svg>'
