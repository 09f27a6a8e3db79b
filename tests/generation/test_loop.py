"""What the loop feeds, streams, shares and frees, seen through scripted models."""

import asyncio
import gc
import itertools
import pickle
import sys
import weakref
from typing import Literal

import numpy as np
import pytest

import bytegate
from bytegate import GenerationError, Truncated, UsageError
from bytegate.decoding.streams import blocking
from bytegate.decoding.task import Task
from bytegate_grammars.engine import make_tokenizer
from scripted import preferring, random_model, saying, scripted_model
from support import ROOT, byte_vocab, run_python

PAIR = {"type": "object", "properties": {"first": {"type": "boolean"}, "second": {"type": "boolean"}}}
PAIR["required"] = ["first", "second"]
COLOURS = {"type": "array", "items": {"enum": ["red", "blue"]}, "uniqueItems": True, "minItems": 2}
LONG = bytegate.regex("[a-z]{1000}")


def fed(model):
    return [[bytes(feed.tokens) for feed in feeds] for feeds in model.runtime.passes]


def test_forced_text_rides_along_and_no_pass_follows_the_last_choice():
    model = saying('{"first": true, "second": false}')
    result = model.generate([*b"Go"], PAIR)
    assert result.value == {"first": True, "second": False}
    assert fed(model) == [[b'Go{"first": '], [b'true, "second": ']]
    assert result.usage.forced_tokens == len(result.tokens) - 2


def test_an_output_that_is_all_forced_needs_no_pass():
    model = random_model(0)
    assert model("Hi", {"const": "yes"}) == "yes" and fed(model) == []


def test_steps_tell_what_was_forced_and_what_the_model_wanted():
    result = preferring("!f").generate("Hi", bytegate.regex("true!|false"))
    assert [(chr(step.token), step.source, step.refused) for step in result.steps[:2]] == [
        ("f", "sampled", ord("!")),
        ("a", "forced", None),
    ]


def test_a_number_at_the_limit_is_not_passed_off_as_whole():
    assert saying("123")("Hi", int, max_tokens=3) == 123
    with pytest.raises(Truncated):
        saying("1234")("Hi", int, max_tokens=3)


def test_running_out_of_context_names_n_ctx():
    with pytest.raises(Truncated, match=r"after 48 tokens.*raise n_ctx"):
        random_model(0, n_ctx=50)("Hi", LONG, raw=True)


def test_a_stream_never_splits_a_character():
    chunks = list(saying('"a🌧é"').stream("Hi", str))
    assert [chunk.text for chunk in chunks if chunk.text] == ['"a', "🌧", "é", '"']
    assert chunks[-1].result.value == "a🌧é"


def test_long_tokens_keep_their_text():
    assert saying(f'"{"=" * 48}"', byte_vocab(b"=" * 48)).generate("Hi", str, max_tokens=3).value == "=" * 48


def test_a_nan_fails_one_output_and_not_the_batch():
    model = scripted_model(lambda ids: np.full(257, np.nan if ids[0] == 1 else 0.0))
    results = model.batch([[0], [1], [2]], bool)
    assert [type(result.error) for result in results] == [type(None), GenerationError, type(None)]


@pytest.mark.parametrize("slots", [1, 4])
def test_an_abandoned_or_unread_stream_holds_nobody_up(slots):
    model, alone = random_model(0, n_slots=slots), random_model(0)("Hi", LONG)
    for _ in model.stream("Ho", LONG):
        break
    unread = model.stream("Hi", LONG)
    text = next(unread).text
    assert len(model("Hu", bytegate.regex("[a-z]{100}"))) == 100
    assert len(model.runtime.passes) < 170
    assert text + "".join(chunk.text for chunk in unread) == alone


@pytest.mark.parametrize(
    "options", [{}, {"n_ctx": 90}, {"n_batch": 7}, {"can_trim": False}, {"n_slots": 1}], ids=str
)
def test_a_batch_gives_what_single_calls_give(options):
    prompts = [[*b"A shared beginning, then ", n] for n in range(12)]
    outputs = [bytegate.regex(f"[a-z]{{{1 + n * 7 % 30}}}") for n in range(12)]
    expected = [random_model(0)(prompt, output) for prompt, output in zip(prompts, outputs, strict=True)]
    assert [result.value for result in random_model(0, **options).batch(prompts, outputs)] == expected


def test_a_batch_computes_its_prefix_once_and_keeps_its_slots_busy():
    model = random_model(0)
    lengths = [40, *[3] * 30]
    model.batch(
        [[*b"A shared beginning: ", n] for n in range(31)], [bytegate.regex(f"[a-z]{{{n}}}") for n in lengths]
    )
    assert sum(b"shared" in text for feeds in fed(model) for text in feeds) == 1
    assert [len(feeds) for feeds in fed(model)][1:31] == [4] * 30


def test_a_crowded_batch_keeps_its_passes_even_where_the_runtime_wants_that():
    prompts = [[n] * 20 for n in range(12)]
    even, plain = random_model(0, n_slots=12, even=True), random_model(0, n_slots=12)
    assert [r.text for r in even.batch(prompts, PAIR)] == [r.text for r in plain.batch(prompts, PAIR)]
    words = bytegate.regex("[a-z](x|yy|zzz)[a-z](x|yy|zzz)[a-z]")
    even.runtime.passes.clear()
    assert [r.text for r in even.batch(prompts, words)] == [r.text for r in plain.batch(prompts, words)]
    assert {len(text) for feeds in fed(even) if len(feeds) >= 8 for text in feeds} == {1}


def test_an_endless_supply_of_prompts_is_read_as_needed():
    numbers = itertools.count()
    results = random_model(0).iter_batch((str(n) for n in numbers), bool)
    assert len(list(itertools.islice(results, 50))) == 50 and next(numbers) <= 50 + 8


def test_each_sequence_of_a_seeded_batch_has_its_own_random_numbers():
    def run(**options):
        model = scripted_model(lambda ids: np.zeros(257), **options)
        return [r.value for r in model.batch(["Hi"] * 6, bytegate.regex("[a-z]{8}"), temperature=1, seed=5)]

    assert run() == run(n_slots=1) and len({*run()}) == 6


def test_the_progress_bar_goes_to_stderr(capsys):
    random_model(0).batch(["a", "b"], bool, progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "2/2" in err


def test_the_same_prompt_again_needs_no_pass_of_its_own():
    model = random_model(0)
    first, second = (model("Hi", bytegate.regex("[0-9]x"), repair=False) for _ in range(2))
    assert first == second and len(model.runtime.passes) == 1


def test_a_long_prefix_outlives_another_conversation():
    model, rules = random_model(0), "Rules. " * 100
    model(rules + "One", bool, raw=True)
    model("Something else", bool)
    assert model.generate(rules + "Two", bool, raw=True).usage.cached_tokens == len(rules)


def test_cancelling_a_task_frees_the_model():
    model = random_model(0, n_slots=1)

    async def main():
        task = asyncio.create_task(model.agenerate("Hi", LONG))
        while len(model.runtime.passes) < 3:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        passes = len(model.runtime.passes)
        texts = [chunk.text async for chunk in model.astream("Ho", bytegate.regex("[a-z]{3}"))]
        assert task.cancelled() and len("".join(texts)) == 3 and len(model.runtime.passes) <= passes + 4
        with pytest.raises(Truncated):
            await model.achat("Hi", output=LONG, max_tokens=3)

    asyncio.run(main())


def test_a_cancelled_output_is_never_passed_off_as_whole():
    generation = saying('"1234567"').start([0], str)
    next(iter(generation))
    with pytest.raises(GenerationError, match="cancelled"):
        _ = list(generation)[-1].result.value


def test_many_tasks_compute_no_more_than_a_batch():
    prompts, words = [[n] for n in range(40)], bytegate.regex("[a-z]{60}")
    by_tasks, by_batch = random_model(0), random_model(0)

    async def main():
        return await asyncio.gather(*(by_tasks.agenerate(prompt, words, repair=False) for prompt in prompts))

    assert [r.text for r in asyncio.run(main())] == [
        r.text for r in by_batch.batch(prompts, words, repair=False)
    ]
    assert sum(len(text) for feeds in fed(by_tasks) for text in feeds) == 40 * 60


def test_interrupts_at_any_moment_never_hang_a_model():
    source = """
        import random, signal, sys
        sys.path.append(sys.argv[1])
        import bytegate
        from scripted import random_model
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        model, short, long = random_model(0), bytegate.regex("[a-z]{4}"), bytegate.regex("[a-z]{3000}")
        model.start([1], long)
        expected, dice, same = model([0], short), random.Random(0), 0
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0002, 0.002))
                model([1], long)
            except KeyboardInterrupt:
                pass
            same += model([0], short) == expected
        print(same)
    """
    assert run_python(source, ROOT / "tests", timeout=30) == "300"


def test_an_interrupt_in_the_tokenizer_that_the_engine_calls_is_still_an_interrupt():
    def interrupted(text):
        if text == "now":
            raise KeyboardInterrupt
        return list(text.encode())

    def work():
        yield make_tokenizer(
            [*(bytes([n]) for n in range(255)), b"\xffend"], [255], interrupted, []
        ).tokenize_bytes(b"now")

    with pytest.raises(KeyboardInterrupt):
        Task(work())


def test_an_interrupt_never_changes_another_callers_output():
    letters = bytegate.regex("[a-z]{6}")
    expected = random_model(0)([1, 2], letters)
    for moment in itertools.count():
        model, calls = random_model(0), itertools.count()
        bystander = model.start([1, 2], letters).polls()
        next(bystander)

        def interrupt(frame, event, function, moment=moment, calls=calls):
            inside = event == "c_return" and frame.f_code.co_filename.endswith("scheduler.py")
            if inside and function.__name__ != "__exit__" and next(calls) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            model([1, 3], letters)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert list(blocking(bystander))[-1].result.value == expected
    assert moment > 50


@pytest.fixture
def without_collection():
    """What only a collection frees may hold logits and whole models for long."""
    gc.disable()
    yield
    gc.enable()


def test_finished_and_abandoned_jobs_are_let_go(without_collection):
    model, jobs = random_model(0), []
    for n in range(20):
        generation = model.start(str(n), bytegate.regex("[a-z]{9}"))
        jobs.append(weakref.ref(generation._task))
        list(itertools.islice(generation, 2 if n % 2 else None))
    assert sum(job() is not None for job in jobs) == 1


@pytest.mark.parametrize("items", [COLOURS["items"], {"type": "integer"}], ids=["scored", "refused"])
def test_a_set_leaves_no_transcript_behind(without_collection, items):
    model = saying("[1, 1, 2]")
    generation = model.start("Hi", COLOURS | {"items": items}, repair=False, max_tokens=30, on_limit="close")
    transcript = weakref.ref(generation._task.transcript)
    matcher = weakref.ref(transcript().matcher)
    list(generation)
    del generation
    model("Bye", bool)
    assert transcript() is matcher() is None


def test_a_dead_end_from_a_deferred_check_pickles():
    vocab = byte_vocab()
    matcher = vocab.matcher(COLOURS | {"items": {"type": "string", "pattern": "^(red|blue)$"}})
    with pytest.raises(GenerationError) as caught:
        for token in vocab.encode('["red", "red"]'):
            matcher.advance(matcher.pick(np.eye(len(vocab))[token]))
    twin = pickle.loads(pickle.dumps(caught.value))
    assert caught.value.violation and (type(twin), str(twin)) == (caught.type, str(caught.value))


def test_failed_rows_keep_no_model_alive(without_collection):
    model, outputs = random_model(0), [LONG, bytegate.regex(r"([ab])(?!\1)\1")]
    results, runtime = model.batch(["a", "b"], outputs, max_tokens=9), weakref.ref(model.runtime)
    del model
    assert all(result.error for result in results) and runtime() is None


@pytest.mark.parametrize(
    "vocab", [byte_vocab(), byte_vocab(b"red", b"re", b'"red', b"rust", b'", "')], ids=["bytes", "words"]
)
def test_the_loop_goes_back_when_a_duplicate_is_forced(vocab):
    colours = {
        "type": "array",
        "items": {"enum": ["red", "rust", "blue"]},
        "uniqueItems": True,
        "minItems": 3,
    }
    chunks = list(preferring("red,", vocab).stream("Hi", colours, logit_bias={0: -1}))  # So it is not scored.
    assert sorted(chunks[-1].result.value) == ["blue", "red", "rust"]
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].result.text


def test_a_set_ends_when_its_options_are_used_up():
    assert preferring(",r")("Hi", tuple[set[Literal["red", "blue"]]]) == ({"red", "blue"},)


def test_a_check_that_nothing_passes_ends_in_an_error():
    with pytest.raises(bytegate.BytegateError):
        random_model(0)("Hi", bytegate.regex(r"([ab])(?!\1)\1"))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Hi", {"max_token": 3}, "use max_tokens"),
        ("Hi", {"max_tokens": 0}, "max_tokens=0"),
        ("Hi", {"seed": -1}, "seed=-1"),
        ("Hi", {"logit_bias": {"49": 5}}, "int ids"),
        ("Hi", {"logit_bias": {49: float("nan")}}, "int ids"),
        ("Hi", {"raw": True, "tool_choice": "required"}, "tool_choice needs the chat template"),
        ("Hi", {"on_limit": "cut"}, "'raise' or 'close'"),
        ("Hi", {"temperature": "hot"}, "temperature='hot'"),
        ("Hi", {"raw": True, "thinking": True}, "thinking needs the chat template"),
        ("Hi", {"tools": [len]}, "use model.chat"),
        ([{"role": "user", "content": "Hi"}], {"raw": True}, "cannot take messages"),
        ([1, 999], {}, "999"),
        (None, {}, "The prompt is None"),
        ("", {"raw": True}, "empty"),
    ],
)
def test_a_bad_request_is_named(prompt, options, message):
    with pytest.raises(bytegate.BytegateError, match=message):
        random_model(0)(prompt, bool, **options)


def test_a_bad_batch_is_named():
    with pytest.raises(UsageError, match=r"write \[prompt\]"):
        random_model(0).batch("Hi", bool)
    for prompts in (["a", "b"], iter("ab")):
        with pytest.raises(UsageError, match="one for each"):
            random_model(0).batch(prompts, [bool])


def test_a_vocabulary_without_braces_gives_a_bare_number():
    tokens = [bytes([byte]) for byte in range(128) if byte not in b"{}"]
    vocab = bytegate.Vocabulary.from_tokens([*tokens, b"<stop>"], eos="<stop>")
    model = random_model(0, vocab, chat_template="{{ messages[0].content }}")
    assert model("How old is Ana?", {"type": "integer", "minimum": 1, "maximum": 9}) in range(1, 10)
