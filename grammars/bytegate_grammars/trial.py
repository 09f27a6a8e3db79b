"""Trying native code in a process of its own, where the limits on compiling can stop it."""

import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from bytegate_grammars import limits
from bytegate_grammars.guards import check_deadline, count_seconds, seconds_left

_survivors: deque[int] = deque(maxlen=limits.CACHED_GRAMMARS)  # By hash. A grammar is compiled many times.


def survives(work: Callable[[str], None], text: str) -> bool:
    """Whether `work(text)` neither crashes nor runs out of memory. Its time counts against the deadline."""
    if (key := hash((work, text))) in _survivors or not sys.executable or hasattr(sys, "frozen"):
        return True  # A frozen program would start itself, and not Python.
    allowed = seconds_left() / 2  # The work is then done again.
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((work, text, allowed, limits.COMPILE_BYTES)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    has_begun, ending = child.stdout.partition(b"Begun.")[1:]
    if has_begun and not ending:
        return False
    seconds = float(ending or 0)
    count_seconds(seconds if seconds <= allowed else math.inf)
    check_deadline()
    _survivors.append(key)
    return True


def _run(work: Callable[[str], None], text: str, seconds: float, size: int) -> None:
    """Prints how long the work took, or has taken when time is up. It prints no time if it dies."""
    with suppress(ImportError, ValueError):  # Windows has no such limits, and a lower one may be set.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    print("Begun.", end="", flush=True)
    start = time.process_time()
    worker = threading.Thread(target=work, args=[text], daemon=True)
    worker.start()
    while worker.is_alive() and time.process_time() - start <= seconds:
        worker.join(0.05)
    print(time.process_time() - start, flush=True)
    os._exit(0)


if __name__ == "__main__":
    _run(*pickle.load(sys.stdin.buffer))
