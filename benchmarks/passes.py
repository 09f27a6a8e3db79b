"""What llama.cpp charges for a pass, by its size. This bounds what any loop around it can gain."""

import time

import bytegate
from bytegate.decoding.runtime import Feed
from convert_model import cached_gguf
from timing import print_table

SIZES = (1, 2, 3, 4, 5, 8, 16, 64)
CACHED = 120


def milliseconds(runtime, size, outputs):
    seconds = []
    for _ in range(7):
        runtime.trim(0, CACHED)
        start = time.perf_counter()
        runtime.forward([Feed(0, range(500, 500 + size), range(size - outputs, size))])
        seconds.append(time.perf_counter() - start)
    return f"{sorted(seconds)[3] * 1e3:.1f}"


def rows():
    for quantization in ("Q4_0", "Q8_0"):
        for threads in (1, 2):
            with bytegate.load(cached_gguf(quantization=quantization), n_threads=threads) as model:
                runtime = model._desks[0].scheduler.runtime
                runtime.forward([Feed(0, range(100, 100 + CACHED), [])])
                yield [quantization, threads, "last token", *(milliseconds(runtime, n, 1) for n in SIZES)]
                yield [quantization, threads, "every token", *(milliseconds(runtime, n, n) for n in SIZES)]


def main():
    print_table(
        "Milliseconds for a pass of n tokens", ["Weights", "Threads", "Logits for", *map(str, SIZES)], rows()
    )


if __name__ == "__main__":
    main()
