"""What labelled rows add: each kind of output without examples, and with the nearest rows.

`model.evaluate` does the scoring, with letter case aside. The labelled rows come from the first half of a
file, and then from the end of the second. None is its own example.
"""

import argparse
import re
from statistics import mean
from typing import Literal

import dateutil.parser

import bytegate
from accuracy_answers import CHOICES, CLASSIFY, EXTRACT, INTENTS
from bytegate.labelled.evaluation import Score
from timing import print_table
from workloads import FAMILIES, answers, family_gguf

FIELDS = ["slots", "optional", "records", "receipts", "entities", "tags"]
INSTRUCTIONS = {
    "slots": EXTRACT,
    "optional": EXTRACT,  # The slots again, with keys that default to null.
    "records": EXTRACT,
    "receipts": "Extract the fields from the receipt.",
    "entities": "List the named entities of the text, in order.",
    "tags": "List the topics that the hotel guest's message is about, if any.",
}
QUOTE = {"type": "string", "format": "quote"}
DATE = {"type": "string", "format": "date", "x-quoted": {"locale": "en_GB"}}
AMOUNT = {"type": "number", "x-quoted": {"locale": "en_GB"}}
MAX_TOKENS = 400


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def output_of(kind, cases):
    """For the cases of one task."""
    first = cases[0]
    if kind == "optional":
        parts = output_of("slots", cases)["properties"].items()
        return record(**{key: part | {"default": None} for key, part in parts}) | {"required": []}
    if kind in ("slots", "records"):
        parts = first["schema"]["properties"].items()
        return record(**{key: part if "enum" in part else part | {"format": "quote"} for key, part in parts})
    if kind == "receipts":
        return record(company=QUOTE, date=DATE, address=QUOTE, total=AMOUNT)
    if kind == "entities":
        types = sorted({entity["type"] for case in cases for entity in case["expected"]})
        return {"type": "array", "items": record(text=QUOTE, type={"enum": types})}
    if kind == "tags":
        return set[Literal[*first["labels"]]]
    return bool if True in first["labels"] else Literal[*first["labels"]]


def as_on_a_receipt(text):
    """Its labels differ from its text in commas and spaces."""
    return re.sub(r"[\s,]", "", text.casefold())


def label_of(kind, case):
    """A receipt's date and total are labelled as printed, with the day first."""
    label = case["expected"]
    if kind != "receipts":
        return label
    day = dateutil.parser.parse(label["date"], dayfirst=not label["date"].isdigit()).date()
    return label | {"date": day.isoformat(), "total": float(re.sub(r"[^\d.]", "", label["total"]))}


def halves(kind):
    kind = "slots" if kind == "optional" else kind
    name = kind if kind in FIELDS else "choices" if kind in CHOICES else "labels"
    both = (answers(name, part, 10**6) for part in ("tune", "report"))
    return [[case for case in half if kind in (name, case["task"])] for half in both]


def reports(model, kind, k, given):
    """One for each of the kind's tasks, with `k` examples."""
    first, second = halves(kind)
    cases, pool = (first, first) if given.part == "tune" else (second, first + second[::-1])
    cases = cases[: given.size]
    for task in dict.fromkeys(case["task"] for case in cases):
        rows, labelled = (
            [(case["text"], label_of(kind, case)) for case in some if case["task"] == task]
            for some in (cases, pool)
        )
        alike = [case for case in first + second if case["task"] == task]
        yield model.evaluate(
            rows,
            output_of(kind, alike),
            normalize=as_on_a_receipt if kind == "receipts" else str.casefold,
            examples=bytegate.nearest(labelled[: given.labelled], k) if k else None,
            system=alike[0].get("system", INSTRUCTIONS.get(kind, CLASSIFY)),
            thinking=False,
            max_tokens=MAX_TOKENS,
        )


def figure(value):
    return "" if value is None else f"{value:.2f}"


def table_rows(model, given):
    choices = {}
    for kind in given.kinds:
        for k in given.k or [0, 1 if kind == "receipts" else 4]:
            found = list(reports(model, kind, k, given))
            score = Score(answer for report in found for answer in report.overall.answers)
            texts, how = sum(len(report.rows) for report in found), k and (k if kind in FIELDS else "votes")
            tokens = mean(each.usage.total_tokens for report in found for each in report.results)
            yield [
                kind,
                texts,
                how,
                f"{score.accuracy:.0%}",
                figure(score.f1),
                figure(score.auroc),
                round(tokens),
            ]
            for pointer, field in found[0].fields.items() if kind == "receipts" else ():
                yield [pointer, texts, how, f"{field.accuracy:.0%}", figure(field.f1), figure(field.auroc)]
            if kind not in FIELDS:
                choices.setdefault(how, []).append(score.accuracy)
            if given.mistakes:
                print(*found, sep="\n\n")
    for how, shares in choices.items():
        yield [f"mean of {len(shares)} kinds of choice", "", how, f"{mean(shares):.0%}", "", ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["Granite"], help=", ".join(FAMILIES))
    parser.add_argument("--kinds", nargs="+", default=[*FIELDS, *CHOICES, *INTENTS])
    parser.add_argument("--part", choices=["tune", "report"], default="report")
    parser.add_argument("--size", type=int, default=24, help="texts of each kind")
    parser.add_argument("--labelled", type=int, default=100, help="rows of each task")
    parser.add_argument("--k", type=int, nargs="+", help="examples: by default 0 and 4, or 1 for receipts")
    parser.add_argument("--mistakes", action="store_true", help="print each report too")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    for family in given.models:
        with bytegate.load(family_gguf(family), n_ctx=8192, n_threads=given.threads) as model:
            header = ["Kind", "Texts", "Nearest rows", "Fields right", "F1", "AUROC", "Tokens"]
            print_table(family, header, table_rows(model, given))


if __name__ == "__main__":
    main()
