"""Whether loops are noticed soon, and nothing valid is taken for one."""

import json
import lzma
from statistics import median

import bytegate
from bytegate.decoding.repetition import LoopFinder
from bytegate.decoding.transcript import Step, Transcript
from convert_model import cached_gguf
from timing import print_table
from workloads import CORPUS, TEXT, record

PLACES = (
    "museum park hotel cafe beach library zoo theatre market castle gym school airport farm bakery cinema"
)


def is_taken_for_a_loop(vocab, schema, value):
    """With a prompt that holds none of it, which is the hardest case."""
    tokens = vocab.encode(json.dumps(value, ensure_ascii=False))
    matcher = vocab.matcher(bytegate.json_schema(schema, extra_keys=True) if len(tokens) > 100 else {})
    transcript = Transcript([1], matcher, 10**6, 10**6)
    loops = LoopFinder(transcript)
    for token in tokens[: matcher.count_allowed(tokens)] if len(tokens) > 100 else ():
        transcript.take(Step(token, "sampled"))
        if loops.find():
            return True
    return False


def main():
    model = bytegate.load(cached_gguf())
    review = record(summary=TEXT, keywords={"type": "array", "items": TEXT})
    results = model.batch([f"Review a {place}." for place in PLACES.split()], review, max_tokens=1000)
    noticed = [len(result.steps) for result in results if isinstance(result.error, bytegate.Repeating)]
    missed = sum(type(result.error) is bytegate.Truncated for result in results)
    rows = [["Of 16 reviews by SmolLM2-135M: loops noticed, and missed", f"{len(noticed)}, {missed}"]]
    rows.append(["Tokens of output by then: median and most", f"{median(noticed):.0f}, {max(noticed)}"])
    count, taken = 0, []
    with lzma.open(CORPUS, "rt") as lines:
        for case in map(json.loads, lines):
            for test in (test for test in case["tests"] if test["valid"]):
                try:
                    taken += [case["name"]] * is_taken_for_a_loop(model.vocab, case["schema"], test["data"])
                    count += 1
                except bytegate.BytegateError:  # The schema is refused, or the vocabulary lacks a character.
                    pass
    rows.append(
        [f"Of {count:,} valid instances of MaskBench, taken for a loop", " ".join([str(len(taken)), *taken])]
    )
    print_table("Loops", ["", ""], rows)


if __name__ == "__main__":
    main()
