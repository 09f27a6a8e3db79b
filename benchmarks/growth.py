"""How bytegate's own time grows when a job is ten times as large. The model is a table lookup."""

import asyncio
import sys
import threading
import time
from pathlib import Path

import numpy as np

import bytegate
from timing import print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scripted import scripted_model

ITEM = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
DIGITS = np.random.default_rng(0).integers(ord("1"), ord("9"), 10**6)


def counting(**options):
    """Writes one digit for a number, and never closes an array by choice."""

    def score(ids):
        logits = np.zeros(257)
        logits[[ord(","), ord("{"), ord("}"), ord("a")]] = 1
        logits[DIGITS[len(ids)]] = 2 * (ids[-1] == ord(" "))
        return logits

    return scripted_model(score, **{"n_ctx": 10**6, **options})


def awaited_calls(size):
    async def main(model=counting(n_slots=32)):  # noqa: B008
        await asyncio.gather(*(model.agenerate([n % 250, n // 250], ITEM) for n in range(2 * size)))

    asyncio.run(main())


def closed_array(size, least=0):
    schema = {"type": "array", "items": ITEM, "minItems": least}
    assert len(counting()([1], schema, max_tokens=10 * size + 5, on_limit="close")) == size


def partial_values(size):
    for chunk in counting().stream([1], {"type": "array", "items": ITEM, "minItems": size, "maxItems": size}):
        _ = chunk.partial


def batch_rows(size):
    counting(n_slots=32).batch([[n % 250, n // 250] for n in range(size)], ITEM)


def beside_long_calls(size):
    """Only the short call is timed."""
    model, long = counting(n_ctx=4 * size, n_slots=8), bytegate.regex(f"[1-9a]{{{4 * size - 5}}}")
    threads = [threading.Thread(target=model, args=([n], long)) for n in range(4)]
    forward = model.runtime.forward
    model.runtime.forward = lambda feeds: (time.sleep(0.001), forward(feeds))[1]
    for thread in threads:
        thread.start()
    while len(model.runtime.passes) < size + 20:
        time.sleep(0.001)
    start = time.perf_counter()
    model([9] * 10, bool)
    seconds = time.perf_counter() - start
    for thread in threads:
        thread.join()
    return seconds


def seconds(job, size):
    start = time.perf_counter()
    return job(size) or time.perf_counter() - start


def main():
    jobs = {
        "200 concurrent `agenerate` calls": awaited_calls,
        "A batch of 100 rows": batch_rows,
        '`on_limit="close"`, 100 objects': closed_array,
        "The same, all of them required": lambda size: closed_array(size, size),
        "`chunk.partial` on each chunk of 100 objects": partial_values,
        "A yes/no call beside four that fill a context of 400": beside_long_calls,
    }
    rows = []
    for name, job in jobs.items():
        small, large = (min(seconds(job, size) for _ in range(runs)) for size, runs in ((100, 3), (1000, 1)))
        rows.append([name, f"{small * 1e3:.1f} ms", f"{large * 1e3:.1f} ms", f"{large / small:.1f}x"])
    print_table("Growth", ["Job", "Time", "Ten times the size", "Ratio"], rows)


if __name__ == "__main__":
    main()
