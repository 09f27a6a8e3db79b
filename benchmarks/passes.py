"""What llama.cpp charges for a pass, by its size. This bounds what any loop around it can gain."""

import time

import bytegate
from bytegate.decoding.runtime import Feed
from convert_model import cached_gguf
from timing import print_table

SIZES = (1, 2, 3, 4, 5, 8, 16, 64)
CACHED = 120


class Costs:
    """Measured seconds, by tokens and by whether each gives logits or only the last."""

    def __init__(self, path, threads):
        self.seconds = {}
        with bytegate.load(path, n_threads=threads) as model:
            runtime = model.scheduler.runtime
            runtime.forward([Feed(0, range(100, 100 + CACHED), [])])
            for _ in range(5):
                for size in SIZES:
                    for rows in (1, size):
                        runtime.trim(0, CACHED)
                        start = time.perf_counter()
                        runtime.forward([Feed(0, range(500, 500 + size), range(size - rows, size))])
                        seconds = time.perf_counter() - start
                        self.seconds[size, rows] = min(seconds, self.seconds.get((size, rows), seconds))

    def of(self, tokens, rows):
        """At the rates of the largest pass."""
        size = SIZES[-1]
        return (
            tokens * self.seconds[size, 1] + rows * (self.seconds[size, size] - self.seconds[size, 1])
        ) / size


def rows():
    for size, quantization in (
        ("1.7B", "Q4_0"),
        ("360M", "Q4_0"),
        ("360M", "Q8_0"),
        ("135M", "Q4_0"),
        ("135M", "Q8_0"),
    ):
        for threads in (2, 1):
            seconds = Costs(
                cached_gguf(f"HuggingFaceTB/SmolLM2-{size}-Instruct", quantization), threads
            ).seconds
            cells = (f"{seconds[n, 1] * 1e3:.1f} / {seconds[n, n] * 1e3:.1f}" for n in SIZES)
            yield [f"{size}, {quantization}", threads, *cells]


if __name__ == "__main__":
    title = "Milliseconds for a pass of n tokens, with logits for the last / for all"
    print_table(title, ["Weights", "Threads", *map(str, SIZES)], rows())
