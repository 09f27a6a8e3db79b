"""The loop: each step is one pass of the model, for every query that has a slot in its cache.

Whoever waits for a task runs the next step, for all tasks, so that calls from several threads share passes
and a stream that nobody reads blocks no one. For those who `await`, a worker thread does.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bytegate.decoding.pass_sizes import choose_guesses, share_pass
from bytegate.decoding.runtime import CLOSED, CacheFull, Feed, Logits, Runtime
from bytegate.decoding.task import Answer, Guess, Query, Task
from bytegate_grammars.errors import GenerationError, Option, UsageError

_WORTH_WAITING = 8  # Tokens of a prompt that another task is about to compute.
_HEADER = 12
_STUCK_SECONDS = 120  # For one step. A pass of the largest models on a CPU takes under a minute.
_WORTH_KEEPING = 256  # Cached tokens that a new task should not overwrite while another slot is free.


@dataclass(slots=True)
class _Seat:
    task: Task
    query: Query
    reused: int
    rows: list[Logits] = field(default_factory=list)  # From earlier passes, if one could not take it all.
    guessed: Sequence[Guess] = ()
    stops: Sequence[int] = ()  # The lengths at which to make a checkpoint.

    def next_stop(self, start: int) -> int:
        return min((stop for stop in self.stops if stop > start), default=len(self.query.ids))


class Scheduler:
    def __init__(self, runtime: Runtime, speculate: bool = True) -> None:
        self.runtime = runtime
        self.speculates = speculate and runtime.can_trim and runtime.costs is not None
        # Ctrl-C may come between any two lines, so no fact is kept in two places.
        self._arrivals: deque[Task] = deque()
        self._tasks: dict[Task, bool] = {}  # Oldest first, each with whether a full cache put it out.
        self._seats: dict[int, _Seat] = {}  # By slot, oldest first.
        self._slots = list(range(runtime.n_slots))  # Longest unused first.
        self._overflow = 0  # The tokens that were seated when the cache was last full.
        # The last prompt and its logits. A pass of another size would give slightly different ones, and so
        # the same call with the same seed could write something else.
        self._opening: tuple[Query, Answer] | None = None
        # Bare locks, because Ctrl-C cannot split their `with`. The second is held for one step only, so that
        # those who wait for it get their turn though the first is taken again at once.
        self._busy, self._this_step = threading.Lock(), threading.Lock()
        self._has_worker, self._wants_worker = threading.Lock(), False
        self._process: int | None = None
        self._step_began = time.monotonic()

    def check_process(self) -> None:
        """A fork copies locks as they are, and none of the threads that hold them or compute passes."""
        if self._process not in (None, os.getpid()):
            raise UsageError(
                "This model ran in another process before a fork, and would hang in this one: "
                "load it after the fork, or use multiprocessing's 'spawn' method."
            )
        self._process = os.getpid()

    def check_health(self) -> None:
        """Raises if a new task would fail or hang. It waits for nothing."""
        self.check_process()
        if self.runtime.closed:
            raise UsageError(CLOSED)
        if self._busy.locked() and (seconds := time.monotonic() - self._step_began) > _STUCK_SECONDS:
            raise GenerationError(f"The model has been stuck in one step for {seconds:.0f} s: restart it.")

    def submit(self, task: Task) -> None:
        if not task.done:  # If all its output is forced, no step may ever come to let go of it.
            self._arrivals.extend(filter(None, [task.needs, task]))

    def step(self, task: Task | None = None) -> bool:
        """Runs a step unless `task` is done, or waits for another thread's. False if there was no work."""
        if self._busy.locked():
            with self._this_step:
                return True
        self._step_began = time.monotonic()
        with (this_step := threading.Lock()), self._busy:
            self._this_step = this_step
            return not (task and task.done) and self._step()

    def run_in_background(self) -> None:
        """Has a thread run steps for as long as there is work."""
        self._wants_worker = True
        if self._has_worker.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name="bytegate").start()
            except RuntimeError:  # The process is out of threads. The next caller may have more luck.
                self._has_worker.release()
                raise

    def _work(self) -> None:
        self._wants_worker = False
        try:
            while self.step():
                self._wants_worker = False
        except (KeyboardInterrupt, SystemExit):  # From one task's own code. The others still wait.
            self._wants_worker = True
        finally:
            self._has_worker.release()
        if self._wants_worker:  # Someone asked as this thread was leaving.
            self.run_in_background()

    def _step(self) -> bool:
        while self._arrivals:
            self._tasks.setdefault(self._arrivals[0], False)
            self._arrivals.popleft()
        self._clear_seats()
        at_stake: Iterable[Task] = self._tasks  # If the model is closed, none can go on.
        try:
            with self.runtime.using():
                has_work = self._admit()
                at_stake = [seat.task for seat in self._seats.values()]
                if feeds := self._feeds():
                    at_stake = [self._seats[feed.slot].task for feed in feeds]
                    self._run(feeds)
                return has_work
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            failed = [task for task in at_stake if not task.done]
            for task in failed:
                task.fail(error)
            return bool(failed)

    def _run(self, feeds: list[Feed]) -> None:
        try:
            outputs = self.runtime.forward(feeds)
        except CacheFull:
            self._make_room()
            return
        for feed, rows in zip(feeds, outputs, strict=True):
            seat = self._seats[feed.slot]
            if seat.stops and len(self.runtime.held(feed.slot)) in seat.stops:
                self.runtime.checkpoint(feed.slot)
            if len(seat.rows) + len(rows) < len(seat.query.places):
                seat.rows += [row.copy() for row in rows]
            else:
                self._answer(feed.slot, [*seat.rows, *rows])

    def _answer(self, slot: int, rows: list[Logits]) -> None:
        seat = self._seats[slot]
        task, was_alone = seat.task, len(seat.task.queries) == 1
        if seat.query.is_opening:
            asked = Query(seat.query.ids, seat.query.places)  # Without its guesser, which holds the task.
            self._opening = asked, Answer([row.copy() for row in rows], 0, seat.guessed)
        task.answer(seat.query, Answer(rows, seat.reused, seat.guessed))
        if was_alone and len(task.queries) == 1 and not task.done:
            self._seats[slot] = _Seat(task, task.queries[0], len(task.queries[0].ids))

    def _clear_seats(self) -> None:
        for slot, seat in list(self._seats.items()):
            if seat.task.done or seat.task.paused or not seat.task.waits_for(seat.query):
                self._vacate(slot)

    def _admit(self) -> bool:
        """Seats the oldest queries. After a task that waits for room, only much smaller ones may come."""
        seated = {seat.query for seat in self._seats.values()}
        free, longest, finished = self.runtime.n_slots - len(seated), self.runtime.n_ctx, []
        for task, was_put_out in self._tasks.items():
            if task.done:
                finished.append(task)
            elif not free:
                break
            elif not task.paused and (task.needs is None or task.needs.done):
                for query in [query for query in task.queries if task.waits_for(query)]:
                    if query in seated or len(query.ids) > longest or not free:
                        continue
                    if was_put_out and self._seats and self._load() + len(query.ids) >= self._overflow:
                        longest = len(query.ids) // 2
                    else:
                        self._seat(task, query)
                        free -= 1
        for task in finished:
            task.discard()
            del self._tasks[task]
        return free < self.runtime.n_slots

    def _seat(self, task: Task, query: Query) -> None:
        """Gives `query` a slot that holds as much of it as any does, unless more is about to come."""
        runtime, opening = self.runtime, self._opening
        if opening and (opening[0].ids, opening[0].places) != (query.ids, query.places):
            opening = None
        wanted = query.ids[: query.places[0] - (not opening)]
        held = [runtime.held(slot) for slot in range(runtime.n_slots)]
        common = [common_length(tokens, wanted) for tokens in held]
        shared = [runtime.resumable(slot, length) for slot, length in enumerate(common)]
        for slot, seat in self._seats.items():
            coming = common_length(seat.query.ids, wanted)
            if coming >= max(shared) + _WORTH_WAITING and coming > common[slot]:
                return
        free = [slot for slot in self._slots if slot not in self._seats]
        slot = max(reversed(free), key=shared.__getitem__)
        if len(held[slot]) - shared[slot] > _WORTH_KEEPING:
            slot = free[0]
        self._seats[slot] = _Seat(task, query, len(query.ids))
        if runtime.needs_checkpoints:
            # Where it parts from another sequence, and before the reply's header, which a template may drop.
            stops = {max(common), query.places[0] - _HEADER}
            self._seats[slot].stops = [stop for stop in stops if stop >= max(shared) + _WORTH_WAITING]
        if shared[slot] < max(shared):
            try:
                runtime.copy(shared.index(max(shared)), slot, max(shared))
            except Exception as error:
                task.fail(error)
                return
        if opening and common_length(runtime.held(slot), wanted) == len(wanted):
            self._seats[slot].guessed = guessed = opening[1].guessed
            # Leave the cache as the first call had it, so that the passes that follow are the same too.
            read = query.ids + [guess.token for guess in guessed]
            runtime.trim(slot, common_length(runtime.held(slot), read))
            self._answer(slot, list(opening[1].rows))

    def _feeds(self) -> list[Feed]:
        """What the next pass reads."""
        runtime, starts = self.runtime, {}
        for slot, seat in self._seats.items():
            if seat.task.waits_for(seat.query):
                kept = common_length(runtime.held(slot), seat.query.ids)
                kept = min(kept, seat.query.places[len(seat.rows)] - 1)
                if kept < len(runtime.held(slot)):
                    runtime.trim(slot, kept)
                starts[slot] = len(runtime.held(slot))
                seat.reused = min(seat.reused, starts[slot])
        wanted = {slot: self._seats[slot].next_stop(start) - start for slot, start in starts.items()}
        sizes, guesses = share_pass(wanted, runtime), {}
        if runtime.costs and self.speculates and sizes == wanted:
            ending = {slot: self._seats[slot].query for slot in sizes}
            guessers = {
                slot: query.guess
                for slot, query in ending.items()
                if query.guess and starts[slot] + sizes[slot] == len(query.ids)
            }
            room = min(runtime.n_batch - sum(sizes.values()), runtime.n_ctx - self._load())
            guesses = choose_guesses(guessers, sum(sizes.values()), max(room, 0), runtime.costs)
        return [self._feed(slot, starts[slot], size, guesses.get(slot, [])) for slot, size in sizes.items()]

    def _feed(self, slot: int, start: int, size: int, guesses: list[Guess]) -> Feed:
        seat = self._seats[slot]
        places, seat.guessed = seat.query.places[len(seat.rows) :], guesses
        outputs = [place - start - 1 for place in places if place <= start + size]
        outputs += [size + index for index, guess in enumerate(guesses) if guess.needs_logits]
        return Feed(slot, seat.query.ids[start : start + size] + [guess.token for guess in guesses], outputs)

    def _make_room(self) -> None:
        """Drops an idle slot's cache, or else puts out the newest of the long sequences."""
        runtime = self.runtime
        slot = next((slot for slot in self._slots if slot not in self._seats and runtime.held(slot)), None)
        if slot is None:
            long = max(len(seat.query.ids) for seat in self._seats.values()) / 2
            slots = {seat.task: slot for slot, seat in self._seats.items() if len(seat.query.ids) >= long}
            task = next(task for task in reversed(self._tasks) if task in slots)
            slot = slots[task]
            if len(self._seats) == 1:
                task.fail(
                    GenerationError(
                        ["The model's cache is full: load it with a larger ", Option("n_ctx"), "."]
                    )
                )
            self._tasks[task], self._overflow = True, self._load()
            self._vacate(slot)
        runtime.trim(slot, 0)

    def _load(self) -> int:
        return sum(len(seat.query.ids) for seat in self._seats.values())

    def _vacate(self, slot: int) -> None:
        self._slots = [*(other for other in self._slots if other != slot), slot]
        del self._seats[slot]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the start that both share."""
    if second[: len(first)] == first:
        return len(first)
    length, stride = 0, 256
    while stride:  # Comparing slices is many times faster than comparing tokens.
        part = first[length : length + stride]
        if len(part) == stride and part == second[length : length + stride]:
            length += stride
        else:
            stride //= 4
    return length
