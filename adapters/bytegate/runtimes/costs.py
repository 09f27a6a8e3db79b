"""Measuring what a model's passes cost, which tells speculation how long a draft may be.

The size of a pass shifts its logits a little. So that outputs do not follow the noise of a clock, costs are
measured once for each model, machine and number of threads, and kept in the user's cache folder.
"""

import hashlib
import json
import os
import platform
import re
import threading
import time
from bisect import insort
from contextlib import suppress
from pathlib import Path
from statistics import mean

from platformdirs import user_cache_path

from bytegate.decoding.runtime import CacheFull, Feed, PassCosts, Runtime

_SIZES = range(1, 9)
# Tokens and rows of logits. The pass of one token is the unit, and comes before each size: timed only in a
# slow spell, it would make every draft look cheap.
_PASSES = [*(each for size in _SIZES for each in ((1, 1), (size, 1), (size, size))), (16, 1)]
_ROUNDS = 5  # The fastest time of each counts, since other programs can only add to it.
_SECONDS = 1.0  # No round begins after this.
_STEADY = 1.2  # On an idle machine, the two fastest times of a pass are closer than this on average.
_BUSY_SECONDS = 3600  # For so long, costs from a busy machine are kept. For ever, they could slow every call.


def measured_costs(runtime: Runtime, *setup: object) -> PassCosts | None:
    """`setup` is all that decides the runtime's speed on a given machine. None if it has no room to try."""
    name = hashlib.sha256(repr((setup, _processor(), _PASSES)).encode()).hexdigest()[:32]
    path = user_cache_path("bytegate") / "pass-costs" / f"{name}.json"
    if costs := _read(path):
        return costs
    try:
        costs, was_busy = _measure_in_thread(runtime)
    except CacheFull:
        return None
    with suppress(OSError):  # Without a cache folder, each process measures.
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _read(path):  # Another process may have been quicker, and both should use the same.
            path.write_text(json.dumps([*costs, was_busy]))
    return _read(path) or costs


def _measure_in_thread(runtime: Runtime) -> tuple[PassCosts, bool]:
    """OpenMP's workers end with the thread that began them. Any left would hang a forked child."""
    outcome: list[tuple[PassCosts, bool] | BaseException] = []

    def work() -> None:
        try:
            outcome.append(measure(runtime))
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=work, name="bytegate")
    thread.start()
    thread.join()
    if isinstance(outcome[0], tuple):
        return outcome[0]
    raise outcome.pop()  # type: ignore[misc]


def measure(runtime: Runtime) -> tuple[PassCosts, bool]:
    """The costs, and whether other programs disturbed them. The runtime's cache stays as it was."""
    times: dict[tuple[int, int], list[float]] = {size: [] for size in _PASSES}
    with runtime.using():
        length = len(runtime.held(0))
        if min(runtime.n_batch, runtime.n_ctx - length) < max(_PASSES)[0]:
            raise CacheFull

        def run(tokens: int, rows: int) -> float:
            start = time.perf_counter()
            # Different tokens, since a mixture of experts would give equal ones the same weights.
            runtime.forward([Feed(0, list(range(tokens)), range(tokens - rows, tokens))])
            taken = time.perf_counter() - start
            runtime.trim(0, length)
            return taken

        run(1, 1)  # It may have to fetch the weights from disk.
        end = time.perf_counter() + _SECONDS
        for _ in range(_ROUNDS):
            for size in _PASSES:
                insort(times[size], run(*size))
            if time.perf_counter() > end:
                break
    cost = {size: seconds[0] / times[1, 1][0] for size, seconds in times.items()}
    # More rows cannot be quicker, so the pass with all of them is a second sample of the pass with one.
    sizes = [max(min(cost[size, 1], cost[size, size]), 1) for size in _SIZES]
    costs = PassCosts(
        sizes=sizes,
        token=max(cost[16, 1] - sizes[3], 0) / 12,
        rows=[max(cost[size, size] - cost[size, 1], 0) for size in _SIZES],
    )
    spread = mean(seconds[1] / seconds[0] for seconds in times.values() if len(seconds) > 1)
    # A busy machine may allow one round only. It then shows in a pass that took longer with fewer rows.
    is_out_of_order = any(cost[size, 1] > _STEADY * cost[size, size] for size in _SIZES)
    return costs, spread > _STEADY or is_out_of_order


def _read(path: Path) -> PassCosts | None:
    with suppress(OSError, ValueError, TypeError):
        sizes, token, rows, was_busy = json.loads(path.read_bytes())
        is_stale = was_busy and time.time() > path.stat().st_mtime + _BUSY_SECONDS
        if not is_stale and len(sizes) == len(rows) == len(_SIZES) and min(*sizes, token, *rows) >= 0:
            return PassCosts(sizes, token, rows)
    return None


def _processor() -> object:
    """Several machines may share a home folder, and a container has a new host name each time."""
    try:
        kinds = re.findall(r"(?m)^(?:model|cpu family|CPU part).*", Path("/proc/cpuinfo").read_text())
    except OSError:
        kinds = [platform.node()]
    return sorted(set(kinds)), os.cpu_count()
