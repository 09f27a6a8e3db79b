"""What labelled rows add: each kind of output without examples, and with the nearest rows.

`model.evaluate` does the scoring, with letter case aside. The labelled rows come from the first half of a
file, and then from the end of the second. None is its own example. The kind `optional` is the slots again,
with keys that default to null.
"""

import re
from statistics import mean
from typing import Literal

import dateutil.parser

import bytegate
from accuracy_common import CHOICES, FIELDS, cases_of, choice_of, options, pooled
from timing import print_table
from workloads import family_gguf, record

QUOTE = {"type": "string", "format": "quote"}
DATE = {"type": "string", "format": "date", "x-quoted": {"locale": "en_GB"}}
AMOUNT = {"type": "number", "x-quoted": {"locale": "en_GB"}}
MAX_TOKENS = 400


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
    return choice_of(first)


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


def reports(model, kind, k, given):
    """One for each of the kind's tasks, with `k` examples."""
    first, second = (cases_of("slots" if kind == "optional" else kind, part) for part in ("tune", "report"))
    cases, pool = (first, first) if given.part == "tune" else (second, first + second[::-1])
    cases, most = cases[: given.size], given.labelled or (80 if kind in CHOICES else 100)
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
            examples=bytegate.nearest(labelled[:most], k) if k else None,
            system=alike[0]["system"],
            thinking=False,
            max_tokens=MAX_TOKENS,
        )


def figures(score):
    return f"{score.accuracy:.0%}", *(
        "" if each is None else f"{each:.2f}" for each in (score.f1, score.auroc)
    )


def table_rows(model, given):
    choices = {}
    for kind in given.kinds:
        for k in given.k or [0, 1 if kind == "receipts" else 4]:
            found = list(reports(model, kind, k, given))
            tokens = [each.usage.total_tokens for report in found for each in report.results]
            how = "votes" if k and kind in CHOICES else k
            yield [kind, len(tokens), how, *figures(pooled(found)), round(mean(tokens))]
            for pointer, field in found[0].fields.items() if kind == "receipts" else ():
                yield [pointer, len(tokens), how, *figures(field), ""]
            if kind in CHOICES:
                choices.setdefault(how, []).append(pooled(found).accuracy)
            if given.mistakes:
                print(*found, sep="\n\n")
    for how, shares in choices.items():
        yield [f"mean of {len(shares)} kinds of choice", "", how, f"{mean(shares):.0%}", "", "", ""]


def main():
    parser = options(__doc__, ["Granite"])
    parser.add_argument("--kinds", nargs="+", default=[*FIELDS, "optional", *CHOICES])
    parser.add_argument("--size", type=int, default=24, help="texts of each kind")
    parser.add_argument("--labelled", type=int, help="rows of each task: by default 100, or 80 for choices")
    parser.add_argument("--k", type=int, nargs="+", help="examples: by default 0 and 4, or 1 for receipts")
    parser.add_argument("--mistakes", action="store_true", help="print each report too")
    given = parser.parse_args()
    for family in given.models:
        with bytegate.load(family_gguf(family), n_ctx=8192, n_threads=given.threads) as model:
            header = ["Kind", "Texts", "Nearest rows", "Fields right", "F1", "AUROC", "Tokens"]
            print_table(family, header, table_rows(model, given))


if __name__ == "__main__":
    main()
