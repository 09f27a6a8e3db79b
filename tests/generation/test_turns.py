"""Requests take turns as wholes. Time here is a count of what the model has read."""

from types import SimpleNamespace

import pytest

from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.task import Query, Task
from scripted import ScriptedRuntime

PASS = 6  # What any pass takes beside its tokens, in tokens.
SECONDS = 0.005  # For one token.


class Timed:
    """A scheduler, and a clock that only work moves."""

    def __init__(self, monkeypatch, **options):
        self.runtime = ScriptedRuntime(lambda ids: [sum(ids)], **{"n_slots": 32, "full_speed": 64} | options)
        self.now, forward = 0, self.runtime.forward

        def timed_forward(feeds):
            rows = forward(feeds)
            self.now += SECONDS * (PASS + sum(len(feed.tokens) for feed in feeds))
            return rows

        self.runtime.forward = timed_forward
        for module in ("scheduler", "batching"):
            monkeypatch.setattr(
                f"bytegate.decoding.{module}.time", SimpleNamespace(monotonic=lambda: self.now)
            )
        self.scheduler = Scheduler(self.runtime)

    def start(self, prompt, tokens, group=None, thinks=0, branches=1):
        def work(ids):
            for n in range(tokens):
                queries = [Query([*ids, branch], [len(ids) + 1]) for branch in range(branches)]
                answers = yield queries
                assert [answer.rows[0][0] for answer in answers] == [sum(query.ids) for query in queries]
                self.now += thinks
                ids = [*ids, 0, n]

        task = Task(work(prompt))
        task.group = group
        self.scheduler.submit(task)
        return task

    def finish(self, *tasks):
        began = self.now
        for task in tasks:
            while not task.done:
                self.scheduler.step(task)
            assert task.error is None
        return self.now - began


LARGE = {
    "128 choices": lambda timed: [timed.start([1, n], 40, group="one") for n in range(128)],
    "a long prompt": lambda timed: [timed.start([1] * 4000, 2)],
    "long prompts": lambda timed: [timed.start([n] * 1000, 9, group="one") for n in range(9)],
    "a long output": lambda timed: [timed.start([1], 1000)],
    "many options": lambda timed: [timed.start([1] * 30, 1, branches=2000)],
    "a slow grammar": lambda timed: [timed.start([1], 60, thinks=1)],
}


@pytest.mark.parametrize("n_slots", [4, 32])
@pytest.mark.parametrize("head_start", [0, 1, 20])
@pytest.mark.parametrize("large", LARGE)
def test_a_small_request_is_not_held_up_by_a_large_one(monkeypatch, large, head_start, n_slots):
    timed = Timed(monkeypatch, n_slots=n_slots)
    alone = timed.finish(timed.start([201] * 40, 12))
    others = LARGE[large](timed)
    for _ in range(head_start):
        timed.scheduler.step()
    assert timed.finish(timed.start([202] * 40, 12)) <= 4 * alone
    assert not all(task.done for task in others)
    timed.finish(*others)


@pytest.mark.parametrize("large", LARGE)
def test_a_large_request_is_not_starved_by_small_ones(monkeypatch, large):
    timed = Timed(monkeypatch, n_ctx=16384)
    alone = timed.finish(*LARGE[large](timed))
    timed = Timed(monkeypatch, n_ctx=16384)
    tasks = LARGE[large](timed)
    while not all(task.done for task in tasks):
        timed.finish(timed.start([int(timed.now * 1000)] * 10, 12))
        assert timed.now < 3 * alone + 1


def test_requests_of_one_size_share_every_pass(monkeypatch):
    timed = Timed(monkeypatch)
    timed.finish(*[timed.start([n], 10) for n in range(16)])
    assert [len(feeds) for feeds in timed.runtime.passes] == [16] * 10


def test_two_large_requests_get_half_of_the_slots_each(monkeypatch):
    timed = Timed(monkeypatch, n_slots=8)
    for group in (1, 2):
        for n in range(20):
            timed.start([group, n], 50, group)
        timed.scheduler.step()
    assert sorted(tokens[0] for tokens in timed.runtime.slots) == [1] * 4 + [2] * 4


def test_with_one_slot_a_request_waits_for_one_sequence_of_another(monkeypatch):
    timed = Timed(monkeypatch, n_slots=1)
    choices = [timed.start([1, n], 5, group="one") for n in range(20)]
    timed.scheduler.step()
    timed.finish(timed.start([2], 5))
    assert sum(task.done for task in choices) == 1
