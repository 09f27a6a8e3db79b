"""One generator, read with `for` or `async for`. It yields a `Wait` wherever the model must run first."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.task import Task

T = TypeVar("T")

_MOST_THREADS = 256  # They are made only as they are needed.


class Wait(NamedTuple):
    """A stream has nothing more until `scheduler` has run a step for `task`."""

    scheduler: Scheduler
    task: Task


Polls = Generator[T | Wait, None, None]  # A stream's items, with a `Wait` wherever the model must run.


class Stream(ABC, Generic[T]):
    @abstractmethod
    def polls(self) -> Polls[T]: ...

    def __iter__(self) -> Generator[T, None, None]:
        return blocking(self.polls())

    def __aiter__(self) -> AsyncGenerator[T, None]:
        return awaiting(self.polls())


def blocking(polls: Polls[T]) -> Generator[T, None, None]:
    """The items alone. At each `Wait`, this thread runs the model."""
    with closing(polls):
        for item in polls:
            if isinstance(item, Wait):
                item.scheduler.step(item.task)
            else:
                yield item


async def awaiting(polls: Polls[T]) -> AsyncGenerator[T, None]:
    """The items alone. At each `Wait`, the scheduler's own thread runs the model."""
    with closing(polls):
        for item in polls:
            if isinstance(item, Wait):
                await until_it_ran(*item)
            else:
                yield item


async def in_thread(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """For what comes before a stream and would stall the event loop, such as compiling its constraint."""
    import asyncio

    call = partial(copy_context().run, function, *arguments, **keywords)
    return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), call)


@cache
def _threads(process: int) -> Any:
    """asyncio's own pool is so small that a few calls that wait for an image would hold up all others."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MOST_THREADS, "bytegate")


async def until_it_ran(scheduler: Scheduler, task: Task) -> None:
    """Only the caller whose task ran wakes up, and all callers share one thread."""
    import asyncio

    loop, ran = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(ran.set)

    task.listen(wake)
    if not (task.done or task.paused):
        scheduler.run_in_background()
        await ran.wait()
