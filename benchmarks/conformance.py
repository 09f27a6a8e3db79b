"""How many real schemas work, by keyword and beside the engine alone, and how fast they compile.

A schema passes if a matcher accepts all its valid instances and none of its invalid ones.

    python benchmarks/conformance.py [--sample N] [--corpus FOLDER] [--vocab SOURCE] [--failures]
"""

import argparse
import gc
import json
import lzma
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import jsonschema_rs
import numpy as np
from llguidance import LLMatcher, LLTokenizer

import bytegate
from timing import print_table

CORPUS = Path(__file__).parents[2] / "shared" / "corpus"
STOP = 256
DIALECTS = {
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
KEYWORDS = [
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependencies", "uniqueItems", "contains"),
    *("propertyNames", "minProperties", "maxProperties", "patternProperties", "unevaluatedProperties"),
    *("pattern", "format", "multipleOf", "nullable"),
]


@dataclass
class Outcome:
    """What one contender did with one schema."""

    seconds: float | None = None  # CPU time to the first mask, if it compiled.
    error: str = ""
    deferred: tuple[Any, ...] = ()
    refused: list[str] = field(default_factory=list)  # Valid instances.
    accepted: list[str] = field(default_factory=list)  # Invalid instances.

    @property
    def passes(self) -> bool:
        return not (self.error or self.refused or self.accepted)


Judge = Callable[[list[int]], bool]


def start_ours(vocab: bytegate.Vocabulary, schema: Any, outcome: Outcome) -> Judge:
    constraint = bytegate.json_schema(schema, extra_keys=True)
    outcome.deferred = constraint.deferred
    matcher = vocab.matcher(constraint)
    matcher.bitmask()
    return lambda tokens: matcher.count_allowed(tokens) == len(tokens)


@cache
def engine_tokenizer(vocab: bytegate.Vocabulary) -> LLTokenizer:
    return vocab.to_llguidance()


def start_engine(vocab: bytegate.Vocabulary, schema: Any, outcome: Outcome) -> Judge:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    matcher = LLMatcher(engine_tokenizer(vocab), grammar, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise bytegate.ConstraintError(matcher.get_error())
    return lambda tokens: matcher.deep_copy().validate_tokens(tokens) == len(tokens)


def run(start: Callable[..., Judge], vocab: bytegate.Vocabulary, case: dict[str, Any]) -> Outcome:
    outcome = Outcome()
    try:
        began = time.process_time()
        accepts = start(vocab, case["schema"], outcome)
        outcome.seconds = time.process_time() - began
    except bytegate.ConstraintError as error:
        outcome.error, accepts = str(error), lambda tokens: False
    for test in case["tests"]:
        text = json.dumps(test["data"], ensure_ascii=False)
        try:
            is_accepted = accepts([*vocab.encode(text), min(vocab.eos_ids)])
        except bytegate.BytegateError as error:
            outcome.error, is_accepted = str(error), False
        if is_accepted != test["valid"]:
            (outcome.accepted if is_accepted else outcome.refused).append(text)
    return outcome


def load(path: Path, sample: int | None = None) -> list[dict[str, Any]]:
    with lzma.open(path) as file:
        lines = list(file)
    if sample and sample < len(lines):
        lines = random.Random(0).sample(lines, sample)
    cases = [json.loads(line) for line in lines]
    for case in cases:
        if isinstance(case["schema"], dict) and (dialect := DIALECTS.get(case["name"].split("/")[0])):
            case["schema"].setdefault("$schema", dialect)
    return cases


def keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key, item in value.items() if item is not False)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from keys_in(item)


def share(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})"


def report_keywords(cases: list[dict[str, Any]], engine: list[Outcome], ours: list[Outcome]) -> None:
    used = [{"all schemas", *keys_in(case["schema"])} for case in cases]
    rows = []
    for keyword in "all schemas", *KEYWORDS:
        if chosen := [i for i, keys in enumerate(used) if keyword in keys]:
            passes = [
                sum(engine[i].passes for i in chosen),
                sum(ours[i].passes for i in chosen),
                sum(ours[i].passes and not ours[i].deferred for i in chosen),
            ]
            rows.append([keyword, f"{len(chosen):,}", *(share(count, len(chosen)) for count in passes)])
    print_table(
        "MaskBench: schemas that pass",
        ["Uses", "Schemas", "Engine alone", "bytegate", "Nothing deferred"],
        rows,
    )


def report_instances(title: str, cases: list[dict[str, Any]], outcomes: dict[str, list[Outcome]]) -> None:
    verdicts = [test["valid"] for case in cases for test in case["tests"]]
    valid, invalid = verdicts.count(True), verdicts.count(False)
    rows = [
        [
            name,
            share(valid - sum(len(o.refused) for o in results), valid),
            sum(len(o.accepted) for o in results),
        ]
        for name, results in outcomes.items()
    ]
    print_table(
        f"{title}: instances",
        ["", f"Valid accepted, of {valid:,}", f"Invalid accepted, of {invalid:,}"],
        rows,
    )


def report_times(engine: list[Outcome], ours: list[Outcome]) -> None:
    pairs = [(a.seconds, b.seconds) for a, b in zip(engine, ours, strict=True) if a.seconds and b.seconds]
    series = {
        "Engine alone": [a for a, _ in pairs],
        "bytegate, the same schemas": [b for _, b in pairs],
        "bytegate, all schemas": [outcome.seconds for outcome in ours if outcome.seconds],
    }
    rows = [
        [name, *(f"{1000 * value:.2f}" for value in (median(times), quantiles(times, n=100)[98], max(times)))]
        for name, times in series.items()
    ]
    print_table(
        "MaskBench: CPU time from a new schema to its first mask, ms", ["", "Median", "p99", "Most"], rows
    )


def random_output(matcher: bytegate.Matcher, random: np.random.Generator) -> bytes | None:
    """Bytes picked from random logits that lean towards closing things, if they end in time."""
    bias = np.zeros(STOP + 1, np.float32)
    bias[[*b'"]}', STOP]] = 5
    for _ in range(1_000):
        matcher.advance(matcher.pick(bias + random.gumbel(size=STOP + 1).astype(np.float32)))
        if matcher.stopped:
            return bytes(matcher.tokens[:-1])
    return None


def report_random_outputs(cases: list[dict[str, Any]]) -> int:
    """Generates with the default options, and returns how many outputs the untouched schema refuses."""
    vocab = bytegate.Vocabulary.from_tokens([*(bytes([i]) for i in range(STOP)), b"<stop>"], eos=STOP)
    random = np.random.default_rng(0)
    counts = dict.fromkeys(["Valid", "Invalid", "Not finished", "Dead end", "Schema refused"], 0)
    for case in cases:
        try:
            validator = jsonschema_rs.validator_for(case["schema"], validate_formats=True, offline=True)
        except ValueError:
            continue
        try:
            text = random_output(vocab.matcher(bytegate.json_schema(case["schema"])), random)
            verdict = (
                "Not finished" if not text else "Valid" if validator.is_valid(json.loads(text)) else "Invalid"
            )
        except bytegate.ConstraintError:
            verdict = "Schema refused"
        except bytegate.GenerationError:
            verdict = "Dead end"
        counts[verdict] += 1
        if verdict == "Invalid":
            print(case["name"], text)
    print_table("MaskBench: one output a schema from random logits", [*counts], [[*counts.values()]])
    return counts["Invalid"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sample", type=int, help="how many schemas to draw from each corpus")
    parser.add_argument("--corpus", type=Path, default=CORPUS)
    parser.add_argument("--vocab", help="a vocabulary; the corpus's GPT-2 by default")
    parser.add_argument("--eos", type=int, help="its stop token, if it names none")
    parser.add_argument("--failures", action="store_true", help="list the schemas that fail")
    options = parser.parse_args()
    if not options.corpus.is_dir():
        raise SystemExit(f"There is no corpus at {options.corpus}: pass --corpus.")
    vocab = bytegate.Vocabulary.load(
        options.vocab or options.corpus / "vocabs" / "ggml-vocab-gpt-2.gguf", eos=options.eos
    )
    engine_tokenizer(vocab)
    vocab.matcher({"pattern": "^a"})  # Neither contender is timed on its imports.
    wrongly_accepted = 0
    for title, name in ("MaskBench", "maskbench"), ("JSON Schema Test Suite", "json-schema-test-suite"):
        cases = load(options.corpus / f"{name}.jsonl.xz", options.sample)
        gc.freeze()  # Or the collector's walks over the corpus would count as our time.
        pairs = [(run(start_engine, vocab, case), run(start_ours, vocab, case)) for case in cases]
        engine, ours = map(list, zip(*pairs, strict=True))
        if name == "maskbench":
            report_keywords(cases, engine, ours)
            report_times(engine, ours)
            wrongly_accepted += report_random_outputs(cases)
        report_instances(title, cases, {"Engine alone": engine, "bytegate": ours})
        wrongly_accepted += sum(len(outcome.accepted) for outcome in ours)
        for case, outcome in zip(cases, ours, strict=True):
            if options.failures and not outcome.passes:
                print(case["name"], ascii(outcome.error or outcome.accepted or outcome.refused)[:200])
    if wrongly_accepted:
        raise SystemExit(f"{wrongly_accepted} invalid instances were accepted.")


if __name__ == "__main__":
    main()
