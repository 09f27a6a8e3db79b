"""`cache=`: what goes to disk, and which files a later process may use."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from llama_cpp import GGML_TYPE_F32

import bytegate
from bytegate_grammars import limits
from scripted import scripted_model
from tiny_gguf import CHATML
from tiny_models import LlamaCpp

RULES = "Follow these rules with care. " * 8
WORD = bytegate.regex("[a-z]{6}")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return LlamaCpp("dense", tmp_path_factory.mktemp("tiny"), CHATML)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def ask(tiny, folder):
    """One call on a newly loaded model."""

    def ask(text="Why?", path=None, settings=(), **options):
        with bytegate.load(path or tiny.sources[0], cache=folder, **tiny.options | dict(settings)) as model:
            return model.generate(text, WORD, **{"system": RULES, "describe": False} | options)

    return ask


def get_weather(city: str):
    """Tells the weather in a city."""


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"system": None, "examples": [(RULES, "abcdef")]},
        {"system": None, "tools": [get_weather], "tool_choice": "required", "max_tokens": 3},
    ],
    ids=["system", "examples", "tools"],
)
def test_a_later_process_reads_only_the_users_words(tiny, folder, options):
    def usage(text):
        with bytegate.load(*tiny.sources, cache=folder, **tiny.options) as model:
            return model.batch([text], None if "tools" in options else WORD, **{"system": RULES} | options)[
                0
            ].usage

    assert usage("Why?").cached_tokens == 0
    later = usage("How so?")
    assert 0 < later.prompt_tokens - later.cached_tokens < 40 < later.cached_tokens


def test_examples_of_quoted_values_and_a_reply_that_is_continued_are_saved_too(tiny, tmp_path):
    begun = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]
    total = Annotated[int, bytegate.Quoted()]
    for name, prompt, output, options in [
        ("quoted", "It costs 12.", total, {"examples": [(f"{RULES} It costs 7.", 7)]}),
        ("continued", begun, WORD, {"system": RULES, "continue_final_message": True}),
    ]:
        for is_later in (False, True):
            with bytegate.load(*tiny.sources, cache=tmp_path / name, **tiny.options) as model:
                assert (
                    model.generate(prompt, output, **options).usage.cached_tokens > len(RULES)
                ) == is_later


def test_a_borrowed_long_rope_llama_gets_no_state_from_the_other_scale(tmp_path, folder):
    tiny = LlamaCpp("longrope", tmp_path, CHATML)
    with bytegate.load(*tiny.sources, cache=folder, **tiny.options | {"n_ctx": 2048}) as model:
        model("Why?", WORD, system=RULES)
    borrowed = bytegate.load(tiny.llama(2048), cache=folder)
    assert borrowed.generate("Why?", WORD, system=RULES).usage.cached_tokens == 0


def test_the_first_and_later_processes_give_the_very_same_odds(ask):
    first, later = ask(logprobs=True), ask(logprobs=True)
    assert later.usage.cached_tokens and later.steps == first.steps


def test_no_words_of_a_user_are_saved_and_only_the_owner_can_read(ask, folder):
    secret = "My password is swordfish. " * 4
    result = ask(
        [{"role": "user", "content": secret}, {"role": "assistant", "content": "Fine."}] * 2
        + [{"role": "user", "content": "Why?"}]
    )
    [file] = folder.iterdir()
    assert int.from_bytes(file.read_bytes()[:4], "little") < len(result.prompt) - 2 * len(secret)
    assert (folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    ask(secret, system=None)
    assert list(folder.iterdir()) == [file]


def test_a_system_prompt_that_ends_otherwise_uses_what_it_shares(ask):
    ask(system=RULES + "It is Monday.")
    assert len(RULES) < ask(system=RULES + "Today is Tuesday.").usage.cached_tokens < len(RULES) + 20


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:6],
        lambda data: data[:401],
        lambda data: data[:-1],
        lambda data: data + b"x",
        lambda data: b"\xff" * 4 + data[4:],
        lambda data: data[:-99] + bytes([data[-99] ^ 64]) + data[-98:],
    ],
)
def test_a_torn_file_is_made_anew(ask, folder, spoil):
    first = ask(logprobs=True)
    [file] = folder.iterdir()
    whole = file.read_bytes()
    file.write_bytes(spoil(whole))
    again = ask(logprobs=True)
    assert (again.usage.cached_tokens, again.steps, file.read_bytes()) == (0, first.steps, whole)


@pytest.mark.parametrize(
    "settings",
    [{"rope_freq_base": 500.0}, {"type_k": GGML_TYPE_F32, "flash_attn": False}, {"kv_overrides": {"a.b": 1}}],
)
def test_another_setting_gets_a_file_of_its_own(ask, settings):
    ask()
    assert ask(settings=settings).usage.cached_tokens == 0 < ask(settings=settings).usage.cached_tokens


def test_another_llama_cpp_does_too(ask, monkeypatch):
    ask()
    monkeypatch.setattr("llama_cpp.llama_version", lambda: b"0.0.1")
    assert ask().usage.cached_tokens == 0


def test_other_weights_under_the_same_name_size_and_date_do_too(ask, tiny, tmp_path):
    path = shutil.copy(tiny.sources[0], tmp_path / "model.gguf")
    ask(path=path)
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(path=path).usage.cached_tokens == 0


def test_another_users_file_is_left_alone(ask, monkeypatch):
    ask()
    monkeypatch.setattr("os.getuid", lambda: -1)
    assert ask().usage.cached_tokens == 0


def test_the_files_used_longest_ago_make_room(ask, folder, monkeypatch):
    ask(system=f"a {RULES}")
    [first] = folder.iterdir()
    (folder / "notes.txt").write_bytes(bytes(10**6))
    monkeypatch.setattr(limits, "PROMPT_CACHE_BYTES", 2 * first.stat().st_size)
    for name in "bac":
        ask(system=f"{name} {RULES}")
    assert [bool(ask(system=f"{name} {RULES}").usage.cached_tokens) for name in "acb"] == [True, True, False]
    ask(system=RULES * 3)  # It is over the limit alone.
    assert len(list(folder.iterdir())) == 3 and (folder / "notes.txt").exists()


def test_several_models_share_a_folder_at_once(ask, folder):
    with ThreadPoolExecutor(4) as pool:
        texts = {result.text for result in pool.map(lambda _: ask(), range(8))}
    assert texts == {ask().text} and len(list(folder.iterdir())) == 1


def test_a_full_disk_fails_no_call(ask, folder, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.replace", refuse)
    assert ask().value and not list(folder.iterdir())


def test_a_borrowed_llama_has_a_cache_too(tiny, folder):
    usages = [
        bytegate.load(tiny.llama(512), cache=folder).generate("Why?", WORD, system=RULES).usage for _ in "ab"
    ]
    assert usages[0].cached_tokens == 0 < len(RULES) < usages[1].cached_tokens


def test_what_cannot_be_a_cache_is_refused(ask, folder):
    folder.write_text("A file.")
    with pytest.raises(bytegate.UsageError, match=r"cache=.* is no folder"):
        ask()
    with pytest.raises(bytegate.UsageError, match="load a GGUF file"):
        bytegate.decoding.scheduler.Scheduler(scripted_model(None).runtime, cache=folder)


def test_idle_sequences_make_room_for_a_file(tiny, folder, ask):
    first = ask(system=RULES * 2, settings={"n_ctx": 1024}, logprobs=True)
    with bytegate.load(*tiny.sources, cache=folder, n_ctx=1024, **tiny.options) as model:
        for letter in "abc":
            model.generate(letter * 300, WORD, describe=False)
        later = model.generate("Why?", WORD, system=RULES * 2, describe=False, logprobs=True)
    assert later.usage.cached_tokens > 2 * len(RULES)
    odds = [step.logprob for step in first.steps]
    assert [step.logprob for step in later.steps] == pytest.approx(odds, abs=tiny.TOLERANCE)
