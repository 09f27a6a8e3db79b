"""The loop: each step is one pass of the model, for every query that has a slot in its cache.

Whoever waits for a task runs the next step, for all tasks, so that calls from several threads share passes
and a stream that nobody reads blocks no one. For those who `await`, a worker thread does.
"""

import os
import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Reversible, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from bytegate.decoding.batching import Group, choose_drafts, share_pass, sitting_out, weight
from bytegate.decoding.prompt_cache import PromptCache
from bytegate.decoding.runtime import CLOSED, CacheFull, Feed, Logits, Runtime, common_length
from bytegate.decoding.task import Answer, DraftToken, Query, Task, Work
from bytegate_grammars.errors import GenerationError, Option, UsageError

T = TypeVar("T")

_WORTH_WAITING = 8  # Tokens of a prompt that another task is about to compute.
_HEADER = 12  # Tokens. A reply's header, such as `<|im_start|>assistant`, has no more.
_STUCK_SECONDS = 120  # For one step. A pass of the largest models on a CPU takes under a minute.
_WORTH_KEEPING = 256  # Cached tokens that a new task should not overwrite while another slot is free.


@dataclass(slots=True)
class _Seat:
    """A query that has a slot."""

    group: Group
    task: Task
    query: Query
    reused: int
    rows: Sequence[Logits] = ()  # From earlier passes, if one could not take it all.
    drafted: Sequence[DraftToken] = ()
    stops: Sequence[int] = ()  # The lengths at which a pass must end, for a checkpoint or a file.
    to_save: int = 0  # The length at which the state goes to the prompt cache.

    def unread(self, start: int) -> int:
        """The tokens from `start` up to its next stop."""
        for stop in self.stops:
            if stop > start:
                return stop - start
        return len(self.query.ids) - start

    def draft(self) -> list[DraftToken]:
        try:
            return self.query.draft() if self.query.draft else []
        except Exception as error:  # It is this task's code, so the others in the pass go on.
            self.task.fail(error)
            return []


class _Waiting(NamedTuple):
    """A query that has no slot."""

    rank: int  # How many slots its request has, or will get before this one.
    group: Group
    task: Task
    query: Query


class Scheduler:
    def __init__(
        self, runtime: Runtime, speculate: bool = True, cache: str | os.PathLike[str] | None = None
    ) -> None:
        self.runtime = runtime
        self.prompt_cache = None if cache is None else PromptCache(cache, runtime)
        self.costs = runtime.pass_costs() if speculate and runtime.can_trim else None  # None: no speculation.
        # Ctrl-C may come between any two lines, so no fact is kept in two places.
        self._arrivals: dict[Task, None] = {}  # Any thread may change it, so loops go over a copy.
        self._groups: OrderedDict[object, Group] = OrderedDict()  # The one whose turn comes first is first.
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
        self._failure: str | None = None  # Why the last step failed, until a pass works again.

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
        if failure := self._failure:
            self.submit(Task(_one_pass()))  # If it was one request's fault, the next check will pass.
            self.run_in_background()
            raise GenerationError(f"The model's last pass failed with {failure}. If that lasts, restart it.")

    def submit(self, task: Task) -> None:
        # An output that is all forced, or dropped early, needs no step, so none may come to let go of it.
        for ended in [each for each in list(self._arrivals) if each.done]:
            self._arrivals.pop(ended, None)
        self._arrivals[task] = None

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
        for task in list(self._arrivals):
            self._groups.setdefault(_request_of(task), Group()).tasks.setdefault(task, False)
            self._arrivals.pop(task, None)
        at_stake: Iterable[int] | None = None  # Slots. If the model is closed, no task at all can go on.
        try:
            self._clear_seats()
            waiting = self._waiting()
            with self.runtime.using():
                has_work = self._admit(waiting)
                at_stake = self._seats
                if feeds := self._feeds():
                    at_stake = (feed.slot for feed in feeds)
                    self._run(feeds)
                return has_work
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            self._failure = repr(error)
            if at_stake is None:
                tasks = [task for group in self._groups.values() for task in group.tasks]
            else:
                tasks = [self._seats[slot].task for slot in at_stake if slot in self._seats]
            failed = [task for task in tasks if not task.done]
            for task in failed:
                task.fail(error)
            return bool(failed)

    def _run(self, feeds: list[Feed]) -> None:
        """One pass, and then the code of each task that it has given all its rows."""
        began = time.monotonic()
        try:
            outputs = self.runtime.forward(feeds)
        except CacheFull:
            self._make_room()
            return
        self._failure = None
        seconds: dict[Group, float] = {}
        now = time.monotonic()
        for feed, rows in zip(feeds, outputs, strict=True):
            seat, start = self._seats[feed.slot], now
            if seat.stops:
                self._keep_state(feed.slot, seat)
            if len(seat.rows) + len(rows) < len(seat.query.places):
                seat.rows = [*seat.rows, *(row.copy() for row in rows)]  # The next pass overwrites them.
            else:
                self._answer(feed.slot, [*seat.rows, *rows])
            now = time.monotonic()
            seconds[seat.group] = seconds.get(seat.group, 0) + now - start
        for group, own in seconds.items():
            group.own_seconds, group.rests_until = own, now + (now - began)

    def _keep_state(self, slot: int, seat: _Seat) -> None:
        length = len(self.runtime.held(slot))
        if length in seat.stops and self.runtime.needs_checkpoints:
            self.runtime.checkpoint(slot)
        if length == seat.to_save and self.prompt_cache:
            self.prompt_cache.save(slot)

    def _answer(self, slot: int, rows: list[Logits]) -> None:
        """Resumes a seat's task. If it asks for one sequence again, that keeps the slot."""
        seat = self._seats[slot]
        task, was_alone = seat.task, len(seat.task.queries) == 1
        if seat.query.is_opening:
            asked = Query(seat.query.ids, seat.query.places)  # Without its `draft`, which holds the task.
            self._opening = asked, Answer([row.copy() for row in rows], 0, seat.drafted)
        task.answer(seat.query, Answer(rows, seat.reused, seat.drafted))
        if was_alone and len(task.queries) == 1 and not task.done:
            self._seats[slot] = _Seat(seat.group, task, task.queries[0], len(task.queries[0].ids))

    def _clear_seats(self) -> None:
        for slot, seat in list(self._seats.items()):
            if seat.task.done or seat.task.paused or not seat.task.waits_for(seat.query):
                self._vacate(slot)
            if seat.task.done:
                self._forget(seat.task)

    def _forget(self, task: Task) -> None:
        """Lets go of a task that is done. Its request has had a turn, and goes to the back of the line."""
        task.discard()
        request = _request_of(task)
        if group := self._groups.get(request):
            if group.tasks.keys() <= {task}:
                del self._groups[request]
            else:
                group.tasks.pop(task, None)
                self._groups.move_to_end(request)

    def _waiting(self) -> list[_Waiting]:
        """The queries that want a slot: each request's first, then each one's second, and so on."""
        if self._is_all_seated():
            return []
        seated = {seat.query for seat in self._seats.values()}
        slots_of = Counter(seat.group for seat in self._seats.values())
        waiting: list[_Waiting] = []
        finished, firsts = [], 0
        for group in self._groups.values():
            rank = slots_of[group]
            for task in group.tasks:
                if task.done:
                    finished.append(task)
                elif not task.paused:
                    for query in task.queries:
                        if rank < self.runtime.n_slots and query not in seated and task.waits_for(query):
                            waiting.append(_Waiting(rank, group, task, query))
                            firsts += rank == 0
                            rank += 1
            if firsts >= self.runtime.n_slots:  # Thousands more may wait, and none of them could get one.
                break
        for task in finished:
            self._forget(task)
        return sorted(waiting, key=lambda each: each.rank)

    def _is_all_seated(self) -> bool:
        """A quick test for the usual step, in which nothing has changed since the last."""
        unseated = -len(self._seats)
        for group in self._groups.values():
            for task in group.tasks:
                unseated += len(task.queries) or 1
                if unseated > 0:
                    return False
        return True

    def _admit(self, waiting: list[_Waiting]) -> bool:
        """Seats queries in order. After one that waits for room, only much smaller ones may come."""
        free, longest = self.runtime.n_slots - len(self._seats), self.runtime.n_ctx
        for rank, group, task, query in waiting:
            if len(query.ids) > longest:
                continue
            if group.tasks[task] and self._seats and self._load() + len(query.ids) >= self._overflow:
                longest = len(query.ids) // 2
                continue
            if free:
                free -= 1
            elif not self._preempt(rank):
                break
            self._seat(group, task, query)
        return free < self.runtime.n_slots

    def _preempt(self, rank: int) -> bool:
        """Frees a slot for a request that has `rank` of them, if another would still have more than that."""
        slots_of = Counter(seat.group for seat in self._seats.values())
        richest = max(slots_of, key=slots_of.__getitem__, default=None)
        if richest is None or slots_of[richest] <= rank + 1:
            return False
        slots = [slot for slot, seat in self._seats.items() if seat.group is richest]
        self._vacate(min(reversed(slots), key=lambda slot: len(self.runtime.held(slot))))  # Least is lost.
        return True

    def _seat(self, group: Group, task: Task, query: Query) -> None:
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
        self._seats[slot] = _Seat(group, task, query, len(query.ids))
        if runtime.needs_checkpoints:
            # Where it parts from another sequence, and before the reply's header, which a template may drop.
            stops = {max(common), query.places[0] - _HEADER}
            self._seats[slot].stops = sorted(stop for stop in stops if stop >= max(shared) + _WORTH_WAITING)
        try:
            if self.prompt_cache and self._restore(self.prompt_cache, slot, wanted, max(shared)):
                return
            if shared[slot] < max(shared):
                runtime.copy(shared.index(max(shared)), slot, max(shared))
            elif runtime.needs_checkpoints and not opening:
                runtime.trim(slot, shared[slot])  # A restore may fail, and the next query needs to know.
        except Exception as error:
            task.fail(error)
            return
        if opening and common_length(runtime.held(slot), wanted) == len(wanted):
            self._seats[slot].drafted = drafted = opening[1].drafted
            # Leave the cache as the first call had it, so that the passes that follow are the same too.
            read = query.ids + [each.token for each in drafted]
            runtime.trim(slot, common_length(runtime.held(slot), read))
            self._answer(slot, list(opening[1].rows))

    def _restore(self, cache: PromptCache, slot: int, ids: list[int], known: int) -> bool:
        """Fills a slot from disk, if that has more than memory. What neither has is saved once read."""
        seat = self._seats[slot]
        prefix = cache.wanted(ids[: common_length(ids, seat.task.prefix)], known)
        if prefix:
            cache.restore(slot, prefix, known, self._drop_idle)
        restored = common_length(self.runtime.held(slot), prefix)
        if cache.wanted(prefix, restored):
            seat.stops, seat.to_save = sorted([*seat.stops, len(prefix)]), len(prefix)
        return restored > known

    def _feeds(self) -> list[Feed]:
        """What the next pass reads."""
        runtime, seats = self.runtime, self._seats
        starts, wanted = {}, {}
        for slot, seat in seats.items():
            if seat.task.waits_for(seat.query):
                held = runtime.held(slot)
                kept = min(common_length(held, seat.query.ids), seat.query.places[len(seat.rows)] - 1)
                if kept < len(held):
                    runtime.trim(slot, kept)
                    kept = len(runtime.held(slot))
                starts[slot], wanted[slot], seat.reused = kept, seat.unread(kept), min(seat.reused, kept)
        if len(self._groups) > 1:
            wanted = {slot: wanted[slot] for slot in self._in_turn(starts)}
        sizes, drafts = share_pass(wanted, runtime), {}
        if self.costs and sizes == wanted and (runtime.packs or len(sizes) == 1):
            ending = (
                slot for slot, size in sizes.items() if starts[slot] + size == len(seats[slot].query.ids)
            )
            drafters = {slot: seats[slot].draft for slot in ending if seats[slot].query.draft}
            tokens = sum(sizes.values())
            room = min(runtime.n_batch - tokens, runtime.n_ctx - self._load())
            context = max((len(seats[slot].query.ids) for slot in drafters), default=0)
            drafts = choose_drafts(drafters, tokens, max(room, 0), self.costs, context)
        return [self._feed(slot, starts[slot], size, drafts.get(slot, ())) for slot, size in sizes.items()]

    def _in_turn(self, starts: dict[int, int]) -> list[int]:
        """The slots, without those of the requests that sit this pass out."""
        unread: dict[Group, float] = defaultdict(float)
        for slot, start in starts.items():
            seat = self._seats[slot]
            unread[seat.group] += weight(len(seat.query.ids) - start, start)
        resting = sitting_out(unread)
        return [slot for slot in starts if self._seats[slot].group not in resting]

    def _feed(self, slot: int, start: int, size: int, draft: Sequence[DraftToken]) -> Feed:
        seat = self._seats[slot]
        seat.drafted, tokens, outputs = draft, seat.query.ids[start : start + size], []
        for place in seat.query.places[len(seat.rows) :]:
            if place <= start + size:
                outputs.append(place - start - 1)
        for each in draft:
            if each.needs_logits:
                outputs.append(len(tokens))
            tokens.append(each.token)
        return Feed(slot, tokens, outputs)

    def _make_room(self) -> None:
        """Drops an idle slot's cache, or else puts out a long sequence."""
        if self._drop_idle():
            return
        slot = self._slot_to_put_out()
        seat = self._seats[slot]
        if len(self._seats) == 1:
            fix = "The model's cache is full: load it with a larger "
            seat.task.fail(GenerationError([fix, Option("n_ctx"), "."]))
        seat.group.tasks[seat.task], self._overflow = True, self._load()
        self._vacate(slot)
        self.runtime.trim(slot, 0)

    def _drop_idle(self) -> bool:
        """Empties the idle slot that was used longest ago. False if none holds anything."""
        for slot in self._slots:
            if slot not in self._seats and self.runtime.held(slot):
                self.runtime.trim(slot, 0)
                return True
        return False

    def _slot_to_put_out(self) -> int:
        """Takes the newest of the large requests, and the newest of its long sequences."""
        loads: Counter[Group] = Counter()
        for seat in self._seats.values():
            loads[seat.group] += len(seat.query.ids)
        group = _newest_of_large(self._groups.values(), loads)
        seats = {seat.task: slot for slot, seat in self._seats.items() if seat.group is group}
        lengths = {task: len(self._seats[slot].query.ids) for task, slot in seats.items()}
        return seats[_newest_of_large(group.tasks, lengths)]

    def _load(self) -> int:
        return sum(len(seat.query.ids) for seat in self._seats.values())

    def _vacate(self, slot: int) -> None:
        self._slots = [*(other for other in self._slots if other != slot), slot]
        del self._seats[slot]


def _one_pass() -> Work[None]:
    yield [Query([0], [1])]


def _request_of(task: Task) -> object:
    return task if task.group is None else task.group


def _newest_of_large(oldest_first: Reversible[T], sizes: Mapping[T, int]) -> T:
    """Large is at least half of the largest. Always sparing the oldest lets it finish."""
    large = max(sizes.values()) / 2
    return next(each for each in reversed(oldest_first) if sizes.get(each, 0) >= large)
