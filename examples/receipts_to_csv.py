"""Measures a model on the receipts that have labels, and then reads the others into receipts.csv.

    python examples/receipts_to_csv.py [FOLDER]

The folder has a .txt file for each receipt, and labels.csv. Those in examples/receipts are made up, and too
few to show a threshold. It needs the `quoted` extra. MODEL=path.gguf uses your own model.
"""

import csv
import datetime
import os
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

import bytegate
from convert_model import GRANITE_REPO, cached_gguf


class Receipt(BaseModel):
    shop: bytegate.Quote
    date: Annotated[datetime.date, bytegate.Quoted(locale="en_GB")]
    total: Annotated[Decimal, bytegate.Quoted(locale="en_GB")]


def as_cell(value):
    """A spreadsheet would run text that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("receipts")
texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.txt"))}
with open(folder / "labels.csv", encoding="utf-8-sig", newline="") as file:
    rows = [(texts.pop(label.pop("file")), Receipt(**label)) for label in csv.DictReader(file)]

options = {"system": "Extract the receipt.", "examples": bytegate.nearest(rows, 1), "logprobs": True}
with bytegate.load(os.environ.get("MODEL") or cached_gguf(GRANITE_REPO)) as model:
    print(model.evaluate(rows, Receipt, **options))
    results = model.batch(list(texts.values()), Receipt, **options)

table = [{"file": name} | row for name, row in zip(texts, bytegate.table(results), strict=True)]
with open("receipts.csv", "w", encoding="utf-8-sig", newline="") as file:
    writer = csv.DictWriter(file, table[0] if table else ["file"])
    writer.writeheader()
    writer.writerows({name: as_cell(value) for name, value in row.items()} for row in table)
print(f"\nreceipts.csv has the other {len(table)}.")
