"""Whole requests, prompts included: bytegate beside every peer that runs on llama-cpp-python."""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles

import jsonschema

import bytegate
from chart import draw
from convert_model import cached_gguf
from timing import print_table
from vocabularies import widened_gguf
from workloads import large_tasks, small_tasks, unseen_tasks

HERE = Path(__file__).parent
PYTHONS = dict.fromkeys(["bytegate", "built_in", "llguidance", "outlines"], sys.executable)
PYTHONS["guidance"] = HERE.parent / ".venv-guidance" / "bin" / "python"
HEADER = [
    "Library",
    "Time",
    "bytegate is faster by",
    "Outside the model",
    "Passes",
    "Tokens fed",
    "Characters",
    "Valid",
]


class Race:
    """A process for each library. They take turns at each request, and only one runs at a time."""

    def __init__(self, stack, path, threads, names):
        vocab = bytegate.Vocabulary.load(path)
        self.format, self.workers = bytegate.ChatFormat(vocab.chat_template, vocab), {}
        for name in names:
            command = [PYTHONS[name], HERE / "contenders.py", name, path, str(threads)]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self.workers[name] = stack.enter_context(worker)
            worker.stdout.readline()

    def run(self, tasks):
        requests, outcomes = [], {}
        for text, schema in tasks:
            ids = self.format.turn(text, output=schema).prompt
            prompt = self.format.vocab.decode(ids, special=True)
            requests.append({"text": text, "ids": ids, "prompt": prompt, "schema": json.dumps(schema)})
        for name, worker in self.workers.items():
            print(json.dumps(requests), file=worker.stdin, flush=True)
            outcome = outcomes[name] = json.loads(worker.stdout.readline())
            outcome["valid"] = [
                is_valid(text, task[1]) for text, task in zip(outcome["texts"], tasks, strict=True)
            ]
        return outcomes


def is_valid(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def report(title, rounds):
    """Prints a table, and returns how many times faster than each peer bytegate is."""
    rows, speedups = [], {}
    for name in rounds[0]:
        runs = [outcomes[name] for outcomes in rounds]
        ratios = [outcomes[name]["seconds"] / outcomes["bytegate"]["seconds"] for outcomes in rounds]
        low, _, high = quantiles(ratios, method="inclusive")
        valid = [flag for run in runs for flag in run["valid"]]
        outside = 1 - sum(run["model_seconds"] for run in runs) / sum(run["seconds"] for run in runs)
        label = name.replace("built_in", "built-in grammar")
        speedups[label] = median(ratios)
        rows.append(
            [
                label,
                f"{median(run['seconds'] for run in runs):.2f} s",
                "" if name == "bytegate" else f"{median(ratios):.2f}x ({low:.2f} to {high:.2f})",
                f"{outside:.1%}",
                *(f"{sum(run[key] for run in runs) / len(valid):.0f}" for key in ("passes", "tokens")),
                f"{sum(len(text) for run in runs for text in run['texts']) / len(valid):.0f}",
                f"{sum(valid)}/{len(valid)}",
            ]
        )
    print_table(title, HEADER, rows)
    del speedups["bytegate"]
    return speedups


def compare(path, label, threads, workloads, names=tuple(PYTHONS)):
    speedups = {}
    with ExitStack() as stack:
        race = Race(stack, path, threads, names)
        for workload in workloads:
            if workload == "batch":
                title, groups = (
                    "32 requests",
                    [list(small_tasks(size, seed)) for seed, size in enumerate((1, 32, 32), 1)],
                )
            else:
                tasks = {"small": small_tasks(13), "large": large_tasks(6), "unseen": unseen_tasks(9)}[
                    workload
                ]
                title, groups = f"{workload} schema", [[task] for task in tasks]
            if groups:
                rounds = [race.run(group) for group in groups][1:]  # The first warms up.
                title = f"{label}, {threads} thread{'s' * (threads > 1)}, {title}"
                speedups[title] = report(title, rounds)
    return speedups


def main():
    everything = ["small", "large", "unseen", "batch"]
    q4, q8 = (cached_gguf(quantization=name) for name in ("Q4_0", "Q8_0"))
    draw(
        compare(q4, "Q4_0", 1, everything)
        | compare(q4, "Q4_0", 2, ["small", "large", "batch"])
        | compare(widened_gguf(), "Q4_0 at 128k", 1, ["small"])
        | compare(q8, "Q8_0", 1, ["small", "large"])
        | compare(q8, "Q8_0", 2, ["small"])
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a GGUF file, in place of the whole set")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--workloads", nargs="+", default=["small", "large", "unseen", "batch"])
    parser.add_argument("--libraries", nargs="+", default=list(PYTHONS))
    given = parser.parse_args()
    if given.model:
        compare(given.model, Path(given.model).stem, given.threads, given.workloads, given.libraries)
    else:
        main()
