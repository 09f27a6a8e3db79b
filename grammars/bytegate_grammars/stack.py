"""Room for native code that recurses. Overflowing the C stack kills the process, with no exception."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import thread_time
from typing import TypeVar

from bytegate_grammars.deadline import count_seconds

T = TypeVar("T")

_MAIN_STACK_BYTES = 2**20  # What the main thread can spare on any system.
_SIZE_LOCK = threading.Lock()  # The size for new threads is one setting for the whole process.


def with_stack(size: int, work: Callable[[], T]) -> T:
    """Runs `work` with at least `size` bytes of stack: if need be, on a thread of its own."""
    if size <= _MAIN_STACK_BYTES and threading.current_thread() is threading.main_thread():
        return work()
    outcome: Future[tuple[T, float]] = Future()

    def run() -> None:
        try:
            outcome.set_result((work(), thread_time()))
        except BaseException as error:
            outcome.set_exception(error)

    with _SIZE_LOCK:
        usual = threading.stack_size((size // 2**20 + 8) * 2**20)
        try:
            threading.Thread(target=run, daemon=True).start()
        finally:
            threading.stack_size(usual)
    result, seconds = outcome.result()
    count_seconds(seconds)
    return result
