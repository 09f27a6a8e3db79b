"""What speculation gains on each kind of weights, also with logprobs, and what a saved prompt gains."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import bytegate
import workloads
from convert_model import GRANITE_REPO, cached_gguf
from timing import print_table

WORKLOADS = {
    "Records": lambda: workloads.record_tasks(8),
    "New schemas": lambda: workloads.unseen_tasks(4),
    "Slots": lambda: workloads.slot_tasks(8),
    "Receipts": lambda: workloads.receipt_tasks(3),
    "Paragraphs": lambda: workloads.paragraph_tasks(3),
}
FIRST_CALL = """
import sys, time, bytegate
path, threads, system, *cache = sys.argv[1:]
model = bytegate.load(path, n_threads=int(threads), cache=cache[0] if cache else None)
start = time.perf_counter()
result = model.generate("The soup was cold.", bytegate.choice(["praise", "complaint"]), system=system)
print(time.perf_counter() - start, len(result.prompt))
"""


def gains(path, threads):
    """For each workload, the time without speculation over the time with it, and with logprobs too."""
    variants = [(False, False), (True, False), (True, True)]
    models = [bytegate.load(path, n_threads=threads, n_ctx=2048, speculate=on) for on, _ in variants]
    for tasks in WORKLOADS.values():
        seconds = [0.0] * len(variants)
        for text, schema in tasks():
            for index, (model, (_, logprobs)) in enumerate(zip(models, variants, strict=True)):
                generation = model.start(text, schema, max_tokens=150, logprobs=logprobs)  # It compiles.
                start = time.perf_counter()
                list(generation)
                seconds[index] += time.perf_counter() - start
        yield f"{seconds[0] / seconds[1]:.2f} / {seconds[0] / seconds[2]:.2f}"
    for model in models:
        model.close()


def first_call(path, threads):
    """A new process's first call after a system prompt of about 1,000 tokens, without and with `cache=`."""
    system = " ".join(case["text"] for case in workloads.answers("records", "report", 200))
    vocab = bytegate.Vocabulary.load(path)
    command = [
        sys.executable,
        "-c",
        FIRST_CALL,
        path,
        str(threads),
        vocab.decode(vocab.encode(system)[:1000]),
    ]

    def run(*cache):
        return [float(number) for number in subprocess.check_output([*command, *cache]).split()]

    with tempfile.TemporaryDirectory() as folder:
        (plain, tokens), (saving, _) = run(), run(folder)
        saved = median(run(folder)[0] for _ in range(3))
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    times = (f"{seconds:.2f} s" for seconds in (plain, saving, saved))
    return [f"{tokens:,.0f}", *times, f"{plain / saved:.1f}x", f"{size / 1e6:.0f} MB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="GGUF files, in place of SmolLM2-360M and Granite")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=["speculation", "cache"])
    given = parser.parse_args()
    repos = "HuggingFaceTB/SmolLM2-360M-Instruct", GRANITE_REPO
    paths = given.models or [cached_gguf(repo, kind) for repo in repos for kind in ("Q4_0", "Q8_0")]
    if given.only != "cache":
        rows = ([Path(path).stem, *gains(path, given.threads)] for path in paths)
        print_table(
            "Times as fast as without speculation / the same with logprobs", ["Weights", *WORKLOADS], rows
        )
    if given.only != "speculation":
        rows = ([Path(path).stem, *first_call(path, given.threads)] for path in paths)
        header = ["Weights", "Tokens", "No cache", "Saving", "From the cache", "Gain", "File"]
        print_table("A new process's first call", header, rows)
