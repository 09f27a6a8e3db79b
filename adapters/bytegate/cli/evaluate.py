"""`bytegate evaluate`: a report of how often each field is right."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bytegate.cli import constraints, terminal
from bytegate.cli.options import (
    CallOptions,
    ConstraintOptions,
    Encoding,
    Fields,
    LoadOptions,
    ModelName,
    NoProgress,
    Quoted,
    option,
    with_groups,
)
from bytegate.cli.terminal import Status
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    from bytegate.labelled.evaluation import Report
    from bytegate.labelled.scores import Score


@with_groups
def evaluate(
    model: ModelName,
    labels: Annotated[str, Argument(metavar="LABELS", help="Labelled rows, as for --examples.")],
    *,
    wanted: ConstraintOptions,
    field: Fields = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    precision: Annotated[float, option("X", "The share right that a threshold must give: 0.95.")] = 0.95,
    ignore_case: Annotated[
        bool, Option("--ignore-case", help="Text in another letter case is right.")
    ] = False,
    json: Annotated[bool, Option("--json", help="Write the report, with every mistake, as JSON.")] = False,
    no_progress: NoProgress = False,
    call: CallOptions,
    loading: LoadOptions,
) -> Status:
    """Measure how often each field is right.

    \b
      bytegate evaluate model.gguf labels.csv --schema person.json
      bytegate evaluate model.gguf labels.csv --choice spam --choice ham --nearest 4
    """
    from bytegate.cli.rows import Reader
    from bytegate.labelled.scores import check_precision

    check_precision(precision)
    constraints.one_stdin(labels, wanted.schema, wanted.grammar, call.examples)
    options, (_, constraint) = call.read(), wanted.read()
    if constraint is None:
        raise UsageError("Say what the labels are: add --schema, --choice, --regex, --grammar or --stock.")
    reader = Reader(field or (), (), encoding, quoted)
    lines, rows = zip(*reader.labelled(labels, constraint), strict=True)
    if call.examples is not None:
        options["examples"] = call.as_examples(reader.examples(call.examples, constraint))
    elif call.nearest:
        options["examples"] = call.as_examples([*rows])

    options["progress"] = sys.stderr.isatty() and not no_progress
    with loading.load(model) as loaded:
        report = loaded.evaluate(rows, constraint, normalize=str.casefold if ignore_case else None, **options)
    if json:
        terminal.write_json(_as_json(report, lines, precision))
    else:
        terminal.report(report.text(precision, [f"line {line}" for line in lines]))
    return Status.OK


def _as_json(report: "Report", lines: tuple[int, ...], precision: float) -> Any:
    from pydantic_core import to_jsonable_python

    def figures(score: "Score") -> dict[str, Any]:
        names = "accuracy", "interval", "f1", "missed", "invented", "auroc"
        kept = {"threshold": score.threshold(precision), "kept": score.kept(precision)}
        return {name: getattr(score, name) for name in names} | kept

    mistakes = [
        {"line": lines[each.row], "field": each.pointer, "expected": each.expected}
        | ({"error": terminal.explain(each.error)} if each.error else {"found": each.found})
        | {"confidence": each.confidence}
        for each in report.mistakes
    ]
    fields = {pointer: figures(score) for pointer, score in report.fields.items()}
    whole = {"rows": len(lines), "fields": fields, "whole_rows": figures(report.whole_rows)}
    return to_jsonable_python(whole | {"mistakes": mistakes})
