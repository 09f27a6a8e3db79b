"""The loop: each step is one pass of the model, for every job that has a slot.

There is no worker thread. Whoever waits for a job runs the next step, for all jobs, so that calls from
several threads share passes and a stream that nobody reads blocks no one.
"""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bytegate.decoding.job import Job
from bytegate.decoding.runtime import CacheFull, Feed, Logits, Runtime
from bytegate_grammars.errors import BytegateError, GenerationError

if TYPE_CHECKING:
    from asyncio import Future

_CROWD = 8
_WORTH_WAITING = 8  # Tokens of a prompt that another job is about to compute.
_WORTH_KEEPING = 256  # Cached tokens that a new job should not overwrite while another slot is free.


class Scheduler:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        # Ctrl-C may come between any two lines, so no fact is kept in two places.
        self._jobs: list[Job] = []  # Waiting or running, oldest first.
        self._running: dict[int, Job] = {}  # By slot, oldest first.
        self._slots = list(range(runtime.n_slots))  # Longest unused first.
        self._crowded = False
        # The last prompt and its logits. A pass of another size would give slightly different ones, and so
        # the same call with the same seed could write something else.
        self._opening: tuple[list[int], Logits] | None = None
        # Bare locks, because Ctrl-C cannot split their `with`. The second is held for one step only, so that
        # those who wait for it get their turn though the first is taken again at once.
        self._busy, self._this_step = threading.Lock(), threading.Lock()
        self._awaited: Future[None] | None = None

    @property
    def _free(self) -> list[int]:
        return [slot for slot in self._slots if slot not in self._running]

    def submit(self, job: Job) -> None:
        self._jobs.append(job)

    def step(self, job: Job | None = None) -> None:
        """Runs a step, or waits for the one that another thread runs. Does nothing if `job` is done."""
        if self._busy.locked():
            with self._this_step:
                return
        with (this_step := threading.Lock()), self._busy:
            self._this_step = this_step
            if job is None or not job.done:
                self._step()

    async def astep(self) -> None:
        """All tasks of a loop await the same step, so that they take one worker thread between them."""
        import asyncio

        loop, step = asyncio.get_running_loop(), self._awaited
        if step is None or step.done() or step.get_loop() is not loop:
            step = self._awaited = loop.run_in_executor(None, self.step)
        await asyncio.shield(step)

    def _step(self) -> None:
        with self.runtime.using() as disturbed:
            for slot, job in list(self._running.items()):
                if job.done or job.paused:
                    self._vacate(slot)
                    self._crowded = False
                elif disturbed:
                    job.fed = common_length(self.runtime.held(slot), job.ids[:-1])
            self._admit()
            feeds = self._feeds()
            try:
                outputs = self.runtime.forward(feeds) if feeds else []
            except CacheFull:
                self._make_room()
                return
            except BytegateError as error:
                for feed in feeds:
                    self._running[feed.slot].error = error
                return
            for feed, rows in zip(feeds, outputs, strict=True):
                job = self._running[feed.slot]
                job.fed += len(feed.tokens)
                if feed.outputs:
                    if not job.has_begun:
                        self._opening = job.ids.copy(), rows[0].copy()
                    _advance(job, rows[0])

    def _admit(self) -> None:
        seated = set(self._running.values())
        for job in self._jobs.copy():
            has_room = len(self._running) < (1 if self._crowded else self.runtime.n_slots)
            if job.done:
                self._jobs.remove(job)
            elif has_room and job not in seated and not job.paused:
                self._seat(job)

    def _seat(self, job: Job) -> None:
        """Gives `job` a slot that holds as much of its prompt as any does, unless more is about to come."""
        runtime, opening = self.runtime, self._opening
        wanted = job.ids if opening and opening[0] == job.ids else job.ids[:-1]
        held = [runtime.held(slot) for slot in range(runtime.n_slots)]
        shared = [common_length(tokens, wanted) for tokens in held]
        if runtime.can_trim:
            coming = (common_length(other.ids, wanted) for other in self._running.values() if not other.done)
            if max(coming, default=0) >= max(shared) + _WORTH_WAITING:
                return
        else:
            shared = [length * (length == len(tokens)) for length, tokens in zip(shared, held, strict=True)]
        slot = max(reversed(self._free), key=shared.__getitem__)
        if len(held[slot]) - shared[slot] > _WORTH_KEEPING:
            slot = self._free[0]
        if shared[slot] < max(shared):
            runtime.copy(shared.index(max(shared)), slot, max(shared))
        job.fed = common_length(runtime.held(slot), wanted)
        job.reused = job.fed if job.reused is None else job.reused
        self._running[slot] = job
        if opening and job.fed == len(job.ids):
            _advance(job, opening[1])

    def _feeds(self) -> list[Feed]:
        feeds, room = [], self.runtime.n_batch
        for slot, job in self._running.items():
            if len(self.runtime.held(slot)) != job.fed:
                self.runtime.trim(slot, job.fed)
                job.fed = len(self.runtime.held(slot))
            tokens = job.ids[job.fed : job.fed + room]
            if tokens and not job.done:
                feeds.append(Feed(slot, tokens, outputs=int(job.fed + len(tokens) == len(job.ids))))
                room -= len(tokens)
        if len(feeds) < _CROWD or not self.runtime.wants_even_passes:
            return feeds
        # Prompts go apart, and forced text a token at a time. The pass is full enough without.
        prompts = [feed for feed in feeds if len(feed.tokens) > _CROWD]
        return prompts or [
            Feed(slot, tokens[:1], outputs * (len(tokens) == 1)) for slot, tokens, outputs in feeds
        ]

    def _make_room(self) -> None:
        """Drops an idle slot's cache, or else has the newest job wait until another has finished."""
        slot = next((slot for slot in self._free if self.runtime.held(slot)), None)
        if slot is None:
            slot, job = next(reversed(self._running.items()))
            if len(self._running) == 1:
                job.error = GenerationError("The model's cache is full: load it with a larger n_ctx.")
            self._vacate(slot)
            self._crowded = True
        self.runtime.trim(slot, 0)

    def _vacate(self, slot: int) -> None:
        self._slots = [*(other for other in self._slots if other != slot), slot]
        del self._running[slot]


def _advance(job: Job, logits: Logits) -> None:
    try:
        job.step(logits)
    except Exception as error:
        job.error = error
    except BaseException:
        job.error = GenerationError("This output was interrupted halfway through a token.")
        raise


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the start that both share."""
    length, stride = 0, 256
    while stride:  # Comparing slices is many times faster than comparing tokens.
        part = first[length : length + stride]
        if len(part) == stride and part == second[length : length + stride]:
            length += stride
        else:
            stride //= 4
    return length
