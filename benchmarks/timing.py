"""Timing contenders side by side, and printing the outcome as Markdown."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median


def race(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, list[float]]:
    """Seconds for each round. Contenders take turns, so a slow spell of the machine hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def spread(seconds: Sequence[float]) -> str:
    """The median and half the range, as in `12.3 ms ±4%`."""
    middle = median(seconds)
    scale, unit = (1, "s") if middle >= 1 else (1e3, "ms") if middle >= 1e-3 else (1e6, "µs")
    return f"{middle * scale:.3g} {unit} ±{(max(seconds) - min(seconds)) / 2 / middle:.0%}"


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    return f"{median(theirs) / median(ours):.2f}x"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
