"""Tasks of any kind, their failures and their turns."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

import bytegate
from bytegate import GenerationError, UsageError
from bytegate.decoding.scheduler import Scheduler
from bytegate.decoding.task import Query, Task
from scripted import CHEAP, ScriptedRuntime, preferring, random_model, saying, scripted_model
from support import ROOT, run_python


def letters(count):
    return bytegate.regex(f"[a-z]{{{count}}}")


def tokens_fed(model):
    return sum(len(feed.tokens) for feeds in model.runtime.passes for feed in feeds)


@pytest.mark.parametrize(
    "options", [{}, {"n_slots": 1}, {"n_batch": 3}, {"n_ctx": 50}, {"can_trim": False}], ids=str
)
def test_a_task_gets_every_row_of_every_sequence(options):
    stem, got = [*range(20)], []
    queries = [Query([*stem, n, n + 1, n + 2], [20, 21, 23]) for n in range(9)]

    def work():
        for round in (queries, [Query([7, 8], [1, 2])]):
            answers = yield round
            got.append([[row.tolist() for row in answer.rows] for answer in answers])

    scheduler, task = Scheduler(ScriptedRuntime(lambda ids: [len(ids), sum(ids)], **options)), Task(work())
    scheduler.submit(task)
    while not task.done:
        scheduler.step(task)
    assert task.error is None
    assert got[0] == [[[at, sum(query.ids[:at])] for at in query.places] for query in queries]
    assert got[1] == [[[1, 7], [2, 15]]]


class Panic(BaseException):
    pass


@pytest.mark.parametrize("kind", [RuntimeError, MemoryError, Panic])
def test_a_failed_pass_fails_only_its_own_tasks(kind):
    def score(ids):
        if ids == [5]:
            raise kind("out of memory")
        return np.zeros(257)

    results = scripted_model(score, n_slots=2).batch([[n] for n in range(10)], bool)
    assert [n for n, result in enumerate(results) if result.error] == [4, 5]
    assert isinstance(results[5].error, kind)


def submitted(scheduler, draft=None):
    def work():
        yield [Query([1, 2], [2], draft=draft)]

    scheduler.submit(task := Task(work()))
    return task


def test_a_failed_draft_fails_only_its_own_task():
    scheduler = Scheduler(ScriptedRuntime(lambda ids: [0], costs=CHEAP))
    faulty, other = submitted(scheduler, lambda: 1 / 0), submitted(scheduler)
    scheduler.step()
    assert isinstance(faulty.error, ZeroDivisionError) and other.done and not other.error
    scheduler.check_health()


def test_a_model_is_unhealthy_while_it_is_stuck(monkeypatch):
    inside, released = threading.Event(), threading.Event()
    scheduler = Scheduler(ScriptedRuntime(lambda ids: (inside.set(), released.wait(), [0])[2]))
    step = threading.Thread(target=scheduler.step, args=[submitted(scheduler)])
    step.start()
    try:
        inside.wait()
        scheduler.check_health()  # It is only busy.
        monkeypatch.setattr("bytegate.decoding.scheduler._STUCK_SECONDS", -1)
        with pytest.raises(GenerationError, match="stuck"):
            scheduler.check_health()
    finally:
        released.set()
        step.join()
    scheduler.check_health()  # It is only idle.


def test_a_model_is_unhealthy_while_its_passes_fail():
    def broken(ids):
        raise OSError("The device is lost")

    scheduler = Scheduler(runtime := ScriptedRuntime(broken))
    scheduler.run_in_background = scheduler.step
    scheduler.step(submitted(scheduler))
    for score in (broken, broken, lambda ids: [0]):
        runtime.score = score
        with pytest.raises(GenerationError, match="device is lost"):
            scheduler.check_health()
    scheduler.check_health()  # No request had to come to show that.
    runtime.close()
    with pytest.raises(UsageError, match="closed"):
        scheduler.check_health()


def test_a_source_that_raises_loses_no_result():
    def prompts():
        yield from ([n] for n in range(50))
        raise OSError("The disk is gone.")

    results = []
    with pytest.raises(OSError, match="disk"):
        results.extend(random_model(0, n_slots=32).iter_batch(prompts(), letters(5)))
    assert [result.value for result in results] == [random_model(0)([n], letters(5)) for n in range(50)]


@pytest.mark.parametrize("head_start", [60, 99, 100, 101, 150, 250])
def test_a_short_call_gets_its_turn_beside_long_ones_that_fill_the_cache(head_start):
    model = random_model(0, n_ctx=400, n_slots=8)
    long = [model.start([n], letters(380)).polls(whole=True) for n in range(4)]
    waits = [next(polls) for polls in long]
    for _ in range(head_start):
        waits[0].scheduler.step()
    before = len(model.runtime.passes)
    model([9] * 20, bool)
    assert len(model.runtime.passes) - before <= 2
    while waits[0].scheduler.step():
        pass
    assert [next(polls).result.value for polls in long] == [
        random_model(0)([n], letters(380)) for n in range(4)
    ]
    assert tokens_fed(model) < 2 * 4 * 380


@pytest.mark.parametrize(("group", "waits"), [("one", False), (None, True)])
def test_a_call_gets_a_slot_at_once_if_one_request_has_them_all(group, waits):
    model = random_model(0, n_slots=4)
    choices = [model.start([n], letters(50), group=group).polls(whole=True) for n in range(4)]
    for polls in choices:
        next(polls).scheduler.step()
    assert model([99], letters(3)) == random_model(0)([99], letters(3))
    assert (len(model.runtime.passes) > 50) == waits


def test_a_long_call_that_was_put_out_is_not_passed_over_for_ever():
    model = random_model(0, n_ctx=100, n_slots=3)
    prompts = itertools.chain([[1] * 30, [2] * 30], ([n % 250] * 30 for n in itertools.count(3)))
    outputs = itertools.chain([letters(60)] * 2, itertools.repeat(letters(10)))
    assert [len(result.value) for result in itertools.islice(model.iter_batch(prompts, outputs), 2)] == [
        60,
        60,
    ]
    assert len(model.runtime.passes) < 200


def test_waiting_coroutines_share_one_thread():
    threads, before = set(), threading.active_count()

    def score(ids):
        threads.add(threading.active_count())
        return np.zeros(257)

    async def main():
        model = scripted_model(score)
        return await asyncio.gather(*(model.agenerate([n % 250], letters(3)) for n in range(300)))

    assert [result.value for result in asyncio.run(main())] == ["aaa"] * 300
    assert max(threads) - before < 40  # The loop's own pool has at most 32.


def test_a_forked_child_is_told_and_does_not_hang():
    source = """
        import os, sys, threading
        sys.path.append(sys.argv[1])
        import numpy as np, bytegate
        from scripted import scripted_model

        inside, done = threading.Event(), threading.Event()
        model = scripted_model(lambda ids: (inside.set(), done.wait(), np.zeros(257))[2])
        threading.Thread(target=model, args=([1], bool)).start()
        inside.wait()
        if not os.fork():
            for call in (lambda: model([2], bool), lambda: model.batch([[2]], bool)):
                try:
                    call()
                except bytegate.UsageError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        done.set()
    """
    assert run_python(source, ROOT / "tests", timeout=30).count("load it after the fork") == 2


def test_going_back_is_the_same_each_time_when_greedy():
    output = bytegate.regex(r"([a-z])-(?!\1)[a-z]-\1(?<=[w-z])")
    assert len({preferring("a")("Hi", output) for _ in range(6)}) == 1


def test_a_table_is_no_list_of_prompts():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": ["one", "two"]})
    for table in (frame, frame.to_dict("list")):
        with pytest.raises(UsageError, match="one column"):
            random_model(0).batch(table, bool)
    assert len(random_model(0).batch(frame["text"], bool)) == 2


def test_an_empty_prompt_fails_its_row():
    results = random_model(0).batch(["", "Hi", " \n"], bool)
    assert [result.error and result.error.parameter for result in results] == ["prompt", None, "prompt"]


def test_stop_strings_end_free_text_in_every_kind_of_call():
    model, options = saying("one, two. three"), {"stop": ["two.", "zzz"]}
    results = [
        model.generate("Hi", **options),
        list(model.stream("Hi", **options))[-1].result,
        model.batch(["Hi"], **options)[0],
        asyncio.run(model.agenerate("Hi", **options)),
    ]
    assert {(r.text, r.finish_reason, r.usage.completion_tokens) for r in results} == {("one, ", "stop", 9)}
    assert model("Hi", bytegate.regex(".*"), **options) == "one, two. three"


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"top_p": 3}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"tools": [{"name": 3}]}, "tools"),
        ({"on_limit": "close", "max_tokens": 1}, "on_limit"),
    ],
)
def test_an_error_names_its_parameter(options, parameter):
    with pytest.raises(bytegate.BytegateError) as raised:
        random_model(0).generate("Hi", bool, **options)
    assert raised.value.parameter == parameter
