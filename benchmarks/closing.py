"""How many of MaskBench's schemas `on_limit="close"` turns into a valid value, under random logits."""

import argparse
import json
import lzma
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import jsonschema
import jsonschema_rs
import numpy as np

import bytegate
from convert_model import cached_gguf
from timing import print_table

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from scripted import scripted_model
from support import SHARED

BUDGETS = (128, 512, 2048)  # Each is tried if the one before is refused at the start.


def verdict(schema, value):
    """By the `jsonschema` package, which bytegate does not use, unless its regexes or floats mislead it."""
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    with suppress(Exception):  # It cannot read every pattern.
        if validator(schema).is_valid(value):
            return "valid"
    # To it, \s lacks U+FEFF, which ECMAScript has, and 2.3 is no multiple of 0.01.
    unfit = any(keyword in json.dumps(schema) for keyword in ("pattern", "multipleOf"))
    passes = unfit and jsonschema_rs.is_valid(schema, value, offline=True)
    return "valid by jsonschema-rs only" if passes else "INVALID"


def outcome(model, schema):
    for budget in BUDGETS:
        try:
            result = model.generate([0], bytegate.json_schema(schema), max_tokens=budget, on_limit="close")
        except bytegate.UsageError:
            continue
        except bytegate.BytegateError as error:
            return type(error).__name__
        return verdict(schema, json.loads(result.text)) if len(result.tokens) <= budget else "TOO LONG"
    return "no ending found"


def main(every=1, first=0):
    vocab = bytegate.Vocabulary.load(cached_gguf())
    random = np.random.default_rng(0)
    noise = random.gumbel(size=4 * len(vocab)).astype(np.float32)
    model = scripted_model(lambda ids: noise[random.integers(3 * len(vocab)) :][: len(vocab)], vocab)
    counts, seconds = Counter(), []
    with lzma.open(SHARED / "corpus" / "maskbench.jsonl.xz", "rt") as lines:
        for case in map(json.loads, list(lines)[first::every]):
            start = time.process_time()
            counts[found := outcome(model, case["schema"])] += 1
            seconds.append(time.process_time() - start)
            model.runtime.passes.clear()
            if found != "valid" or seconds[-1] > 2:
                print(f"{case['name']}: {found}, {seconds[-1]:.1f} s", file=sys.stderr)
    rows = [(name, count, f"{count / counts.total():.1%}") for name, count in counts.most_common()]
    print_table(f"Closing {counts.total():,} schemas", ["Outcome", "Schemas", "Share"], rows)
    print(
        "\nSeconds each: median {:.3f}, p99 {:.2f}, most {:.2f}".format(
            *np.percentile(seconds, [50, 99, 100])
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take every nth schema")
    parser.add_argument("--first", type=int, default=0, help="start at this one")
    main(**vars(parser.parse_args()))
