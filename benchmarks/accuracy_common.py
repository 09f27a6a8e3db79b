"""What the accuracy benchmarks share: their options, the corpus's kinds of task, and pooled scores."""

import argparse
from typing import Literal

from bytegate.labelled.evaluation import Score
from workloads import FAMILIES, answers

# Five kinds from choices.jsonl, and two domains of intents from labels.jsonl.
CHOICES = ["sentiment", "spam", "language", "exam", "routing", "credit_cards", "kitchen_and_dining"]
_EXTRACT = "Extract the fields from the text. Use null for what it does not say."
FIELDS = {  # Each is a file, and has this instruction.
    "slots": _EXTRACT,
    "records": _EXTRACT,
    "receipts": "Extract the fields from the receipt.",
    "entities": "List the named entities of the text, in order.",
    "tags": "List the topics that the hotel guest's message is about, if any.",
}


def options(description, models=None, has_parts=True):
    """A parser with the common options. `models` are the families that run by default."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if models:
        parser.add_argument("models", nargs="*", default=models, help=", ".join(FAMILIES))
    if has_parts:
        parser.add_argument("--part", choices=["tune", "report"], default="report", help="a half of the data")
    parser.add_argument("--threads", type=int, default=2)
    return parser


def cases_of(kind, part):
    """All of that half, each with its `system` text."""
    name = kind if kind in FIELDS else "choices" if kind in CHOICES[:5] else "labels"
    system = FIELDS.get(kind, "Classify the intent of the message.")
    return [{"system": system} | case for case in answers(name, part, 10**6) if kind in (name, case["task"])]


def choice_of(case):
    return bool if True in case["labels"] else Literal[*case["labels"]]


def pooled(reports):
    return Score(answer for report in reports for answer in report.overall.answers)
