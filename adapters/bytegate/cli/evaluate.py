"""`bytegate evaluate` reports how often each field is right."""

import sys
from typing import Any

from pydantic_core import to_jsonable_python

from bytegate.cli import constraints, terminal
from bytegate.cli.files import one_stdin
from bytegate.cli.options import Evaluate, needs, refuse_file_name
from bytegate.cli.rows import Reader
from bytegate.cli.terminal import Status
from bytegate.labelled.evaluation import Report, Score, check_precision
from bytegate_grammars.errors import UsageError


def run(flags: Evaluate) -> Status:
    check_precision(flags.precision)
    one_stdin(flags.labels, flags.schema, flags.grammar, flags.examples)
    needs("PROMPT", flags.prompt, "--input FOLDER", flags.input)
    refuse_file_name("PROMPT", flags.prompt, "give the question itself")
    options = flags.call_options()
    constraint, _ = constraints.chosen(flags)
    if constraint is None:
        raise UsageError("Say what the labels are: add --schema, --choice, --regex, --grammar or --stock.")
    reader = Reader(flags.field or (), (), flags.encoding, flags.quoted, flags.prompt)
    lines, rows = zip(*reader.labelled(flags.labels, constraint, flags.input), strict=True)
    if flags.examples is not None:
        options["examples"] = flags.as_examples(reader.examples(flags.examples, constraint))
    elif flags.nearest:
        options["examples"] = flags.as_examples([*rows])

    options["progress"] = sys.stderr.isatty() and not flags.no_progress
    options["normalize"] = str.casefold if flags.ignore_case else None
    with flags.load() as model:
        report = model.evaluate(rows, constraint, **options)
    if flags.json:
        terminal.write_json(_as_json(report, lines, flags.precision))
    else:
        terminal.report(report.text(flags.precision, [f"line {line}" for line in lines]))
    return Status.OK


def _as_json(report: Report, lines: tuple[int, ...], precision: float) -> Any:
    def figures(score: Score) -> dict[str, Any]:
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
