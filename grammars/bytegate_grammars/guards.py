"""What keeps a constraint from hanging or crashing the process: a deadline, and room on the stack.

Each step that may be taken very often calls `check_deadline`. The deadline counts processor time, so that a
busy machine refuses nothing that an idle one would take.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic, thread_time
from typing import TypeVar

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError


class _TimeIsUp(Exception):
    """Not yet a `ConstraintError`: a reader that catches one tries another way, and caches the result."""


class _Deadline:
    def __init__(self) -> None:
        self.end = thread_time() + limits.COMPILE_SECONDS
        self.next_look = 0.0  # By the wall clock, which is far cheaper to read and never runs slower.

    def check(self) -> None:
        if monotonic() > self.next_look:
            if (left := self.end - thread_time()) < 0:
                raise _TimeIsUp
            self.next_look = monotonic() + left


_current: ContextVar[_Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def compiling() -> Iterator[None]:
    """Starts the deadline, unless this is part of a larger constraint. Also a decorator."""
    if _current.get():
        yield
        return
    outer = _current.set(_Deadline())
    try:
        yield
    except _TimeIsUp:
        raise ConstraintError(
            f"The constraint takes over {limits.COMPILE_SECONDS:g} s to compile, which is the limit. "
            "Use fewer nested unions, counts and look-arounds, or split it up."
        ) from None
    finally:
        _current.reset(outer)


def check_deadline() -> None:
    if deadline := _current.get():
        deadline.check()


def seconds_left() -> float:
    deadline = _current.get()
    return deadline.end - thread_time() if deadline else limits.COMPILE_SECONDS


def count_seconds(seconds: float) -> None:
    """Counts work that another thread or process did for this one."""
    if deadline := _current.get():
        deadline.end -= seconds
        deadline.next_look -= seconds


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
