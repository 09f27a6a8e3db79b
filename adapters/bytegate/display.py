"""A result for people: the source with its quotes marked, and a row for each field."""

import html
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from bytegate_grammars.quoting import printable

_CONTEXT = 200  # Characters kept on each side of a quote.
_MOST_OPTIONS = 5


def as_html(result: Any) -> str:
    parts = (
        f'<mark title="{html.escape(pointers)}">{html.escape(text)}</mark>' if pointers else html.escape(text)
        for text, pointers in _stretches(result)
    )
    rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in _rows(result))
    table = "".join(f'<tr style="text-align: left">{row}</tr>' for row in rows)
    body = f'<pre style="white-space: pre-wrap">{"".join(parts)}</pre><table>{table}</table>'
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # Or dollar signs would be typeset.


def as_rich(result: Any) -> Any:
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in _rows(result):
        table.add_row(*(Text(printable(cell)) for cell in row))
    parts = [
        ("\n".join(map(printable, text.split("\n"))), "reverse" if pointers else "")
        for text, pointers in _stretches(result)
    ]
    return Group(Text.assemble(*parts), table) if parts else table


def _stretches(result: Any) -> Iterator[tuple[str, str]]:
    """The source in pieces, each with the fields that quote it. Without fields, the text."""
    if not result.fields:
        yield result.text, ""
    spans = {pointer: field.span for pointer, field in result.fields.items() if field.span}
    for start, end in pairwise(
        sorted({0, len(result.source or ""), *(at for span in spans.values() for at in span)})
    ):
        pointers = " ".join(
            pointer or "value" for pointer, span in spans.items() if span[0] <= start < span[1]
        )
        text = result.source[start:end]
        is_long = not pointers and len(text) > 3 * _CONTEXT
        yield f"{text[:_CONTEXT]} [...] {text[-_CONTEXT:]}" if is_long else text, pointers


def _rows(result: Any) -> Iterator[list[str]]:
    if result.error:
        yield ["error", str(result.error)]
    for call in result.tool_calls:
        yield [call.name, call.json]
    for option, odds in list((result.probabilities or {}).items())[:_MOST_OPTIONS]:
        yield [str(option), f"{odds:.0%}"]
    for pointer, field in result.fields.items() if not result.probabilities else ():
        value = json.dumps(field.value, ensure_ascii=False) if pointer else result.text
        confidence = "" if field.confidence is None else f"{field.confidence:.0%}"
        yield [
            pointer or "value",
            value,
            confidence,
            "overruled" if field.overruled else "repaired" * field.repaired,
        ]
