"""Loading, borrowing, closing and interrupting real llama.cpp."""

import gc
import os
import tomllib
import weakref

import llama_cpp
import pytest

import bytegate
from bytegate import UsageError
from bytegate.runtimes.llamacpp.opening import open_gguf
from support import ROOT, run_python
from tiny_gguf import CHATML, write, write_lora

YEAR = bytegate.regex(r"\d{4}")
WORDS = bytegate.regex("(?s).{60}")


def test_loading_is_silent_and_the_context_is_useful(gguf_path, capfd):
    with bytegate.load(gguf_path, n_threads=1) as model:
        model("Hi", bool)
        assert model.n_ctx == 8192 and capfd.readouterr() == ("", "")
    with pytest.raises(UsageError, match="closed"):
        model("Hi", bool)
    bytegate.load(gguf_path, n_ctx=256, verbose=True).close()
    assert "llama_context" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing.gguf", {}, "no file 'missing.gguf'"),
        (7, {}, "Cannot load a int"),
        (None, {"n_thread": 1}, "use n_threads"),
        (None, {"seed": 1}, "pass it to each call"),
        (None, {"chat_format": "llama-2"}, "pass chat_template="),
        (None, {"n_gpu_layers": "all"}, "cannot load"),
        (None, {"clip_model_path": "eyes.gguf"}, "vision model.*logits_processor"),
        (None, {"mmproj": "eyes.gguf"}, "eyes.gguf, which cannot be read"),
        (None, {"model_path": "other.gguf"}, "no option 'model_path'"),
        (None, {"revision": "main"}, "no option 'revision'"),
        (None, {"parallel": 0}, "parallel=0"),
        (None, {"parallel": 5000}, "parallel=5000"),
        (None, {"n_ctx": -1}, "n_ctx=-1"),
        (None, {"n_ctx": 10**11}, "at most 16,777,216"),
        (os.path.dirname(__file__), {}, "holds no transformers model"),
    ],
)
def test_a_bad_source_or_option_is_named(gguf_path, source, options, message):
    with pytest.raises(UsageError, match=message):
        bytegate.load(source or gguf_path, **options)


@pytest.mark.parametrize(("processors", "quota", "threads"), [(64, 2, 2), (64, 64, 32), (6, 6, 4), (2, 2, 2)])
def test_the_default_threads_keep_within_a_quota(tmp_path, monkeypatch, processors, quota, threads):
    monkeypatch.setattr("os.cpu_count", lambda: processors)
    monkeypatch.setattr("loky.cpu_count", lambda: quota)
    llm, _ = open_gguf(str(write(tmp_path / "tiny.gguf", "llama")))
    assert llm.n_threads == llm.n_threads_batch == threads


def test_a_folder_with_one_gguf_and_a_quantized_cache(gguf_path, tmp_path):
    (tmp_path / "only.gguf").symlink_to(gguf_path)
    with bytegate.load(tmp_path, n_ctx=256, n_threads=1, type_k=8, type_v=8) as model:
        assert model("1996, 1997, 1998, ", bytegate.regex(r"\d{4}"), raw=True) == "1999"


def test_a_file_cut_off_in_its_weights_is_refused(gguf_path, tmp_path):
    with gguf_path.open("rb") as whole:
        (tmp_path / "cut.gguf").write_bytes(whole.read(5_000_000))
    with pytest.raises(UsageError, match=r"cannot load .*cut\.gguf"):
        bytegate.load(tmp_path / "cut.gguf")


def test_a_file_on_the_hub_is_downloaded(gguf_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *name, **how: asked.append((*name, how)) or gguf_path
    )
    how = {"revision": "v2", "token": False, "cache_dir": "here"}
    with bytegate.load("org/repo:q8/model-00001-of-00002.gguf", n_ctx=256, **how) as model:
        assert len(model.vocab) == 49152
    assert asked == [("org/repo", f"q8/model-0000{part}-of-00002.gguf", how) for part in (1, 2)]


def test_a_borrowed_llama_still_works_for_its_owner(llm):
    def owner():
        return llm("Once upon a time", max_tokens=8, temperature=0)["choices"][0]["text"]

    before, model = owner(), bytegate.load(llm)
    alone = model.generate("Once upon a", WORDS, raw=True)
    assert alone.usage.cached_tokens > 0 and owner() == before

    stream = model.stream("Once upon a", WORDS, raw=True)
    text = next(stream).text + next(stream).text
    llm("Something else entirely", max_tokens=2)
    assert text + "".join(chunk.text for chunk in stream) == alone.text

    assert [result.value for result in model.batch(["1997, 1998, "] * 2, YEAR, raw=True)] == ["1999"] * 2
    model.close()
    assert owner() == before


@pytest.mark.parametrize("logits_all", [False, True])
def test_a_borrowed_cache_is_not_trusted_after_others_used_it(gguf_path, logits_all):
    llm = llama_cpp.Llama(
        str(gguf_path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=logits_all, verbose=False
    )
    first, second = bytegate.load(llm), bytegate.load(llm)
    for disturb in (
        lambda: second("1886, 1887, 1888, ", YEAR, raw=True),
        lambda: (llm("Two dogs and a cat went to the old town hall today", max_tokens=1), llm.reset()),
        llm._ctx.kv_cache_clear,
    ):
        assert first("1996, 1997, 1998, ", YEAR, raw=True) == "1999"
        disturb()
        assert first("1996, 1997, 1998, 1999, ", YEAR, raw=True) == "2000"


def test_a_dropped_model_frees_its_second_context(llm):
    model = bytegate.load(llm, parallel=2)
    model.batch([[5]], bool)
    context = model._backends[-1].scheduler.runtime._context
    del model
    gc.collect()
    assert context.ctx is None and llm.ctx is not None


@pytest.fixture
def adapted(tmp_path):
    """The arguments for a tiny model with a LoRA, which puts its `Llama` in a reference cycle."""
    path = write(tmp_path / "tiny.gguf", "llama", CHATML)
    return str(path), {"lora_path": str(write_lora(tmp_path / "lora.gguf")), "verbose": False}


def test_a_dropped_model_with_a_lora_is_freed(adapted):
    path, options = adapted
    model = bytegate.load(path, **options)
    llm, vocab = weakref.ref(model.scheduler.runtime._llm), model.vocab
    del model
    gc.collect()
    assert llm() is None and vocab.decode(vocab.encode("Hi")) == "Hi"


@pytest.mark.parametrize(("is_model_first", "count"), [(True, 0), (False, 1)])
def test_a_lora_is_not_freed_again_after_its_model(adapted, monkeypatch, is_model_first, count):
    path, options = adapted
    llm, freed = llama_cpp.Llama(path, **options), []
    bytegate.load(llm)
    gc.collect()
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_adapter_lora_free", freed.append)
    if is_model_first:  # The garbage collector finalizes a cycle in any order.
        llm._model.close()
    llm.close()
    assert len(freed) == count


def test_a_closed_llama_gives_an_exception_and_no_crash(gguf_path):
    printed = run_python(
        """
        import sys, threading, bytegate, llama_cpp
        llm = llama_cpp.Llama(sys.argv[1], verbose=False, n_threads=1, n_threads_batch=1)
        model, long = bytegate.load(llm), bytegate.regex("[a-z ]{900}")
        model.batch(["Hi"], bool)
        stream = model.stream("Hi", long)
        next(stream)
        threading.Timer(0.1, llm.close).start()
        for call in (lambda: list(stream), lambda: model("a", bool), lambda: model.batch(["a"], bool),
                     lambda: bytegate.load(llm)):
            try:
                call()
            except bytegate.BytegateError as error:
                print("closed" in str(error))
        """,
        gguf_path,
    )
    assert printed.split() == ["True"] * 4


def test_ctrl_c_at_any_moment_leaves_the_model_usable(gguf_path):
    printed = run_python(
        """
        import signal, sys, bytegate, llama_cpp
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        llm = llama_cpp.Llama(sys.argv[1], verbose=False, n_threads=1, n_threads_batch=1, flash_attn=True)
        for model in (bytegate.load(sys.argv[1], n_threads=1), bytegate.load(llm)):
            ask = lambda length: model("Once upon a", bytegate.regex("[a-z ]{%d}" % length), raw=True)
            before = ask(20)
            for delay in (0.001, 0.004, 0.02, 0.05, 0.11):
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    ask(900)
                except KeyboardInterrupt:
                    print(ask(20) == before)
        """,
        gguf_path,
    )
    assert printed.split() == ["True"] * 10


@pytest.mark.parametrize("borrowed", [False, True])
def test_learned_positions_end_in_an_error_and_no_abort(tmp_path, borrowed):
    printed = run_python(
        """
        import sys, bytegate, llama_cpp
        path, options = sys.argv[1], {"n_ctx": 2048, "n_threads": 1}
        if sys.argv[2] == "True":
            path, options = llama_cpp.Llama(path, verbose=False, n_threads_batch=1, **options), {}
        model, endless = bytegate.load(path, **options), bytegate.regex("[a-z]{500}")
        results = model.batch([[50] * 1100, [50] * 990], endless, allow_repeats=True)
        print(model.n_ctx, *(type(result.error).__name__ for result in results))
        """,
        write(tmp_path / "gpt2.gguf", "gpt2", context=1000),
        borrowed,
    )
    assert printed == "1000 PromptTooLong Truncated"


@pytest.mark.parametrize("options", [{"n_batch": 2048}, {"n_ubatch": 2048}, {"n_batch": 64}])
def test_a_pass_is_as_large_as_asked(tmp_path, options):
    with bytegate.load(write(tmp_path / "tiny.gguf", "llama"), n_threads=1, **options) as model:
        assert [model.scheduler.runtime.n_batch] == [*options.values()]
        assert len(model([50] * 3000, YEAR)) == 4


@pytest.mark.parametrize("template", ["{% broken", "{{ messages | no_such_filter }}"])
def test_a_broken_template_can_be_replaced(tmp_path, template):
    path = write(tmp_path / "tiny.gguf", "llama", template)
    with bytegate.load(path, n_threads=1, chat_template=CHATML) as model:
        assert len(model("When?", YEAR)) == 4
    with bytegate.load(path, n_threads=1) as model, pytest.raises(UsageError, match="chat_template"):
        assert len(model("When?", YEAR, raw=True)) == 4
        model("When?", YEAR)


@pytest.mark.parametrize("release", [None, "0.3.16", "0.3.9", "0.4.0"])
def test_without_a_fitting_llama_cpp_python_one_error_says_what_to_install(gguf_path, release):
    printed = run_python(
        """
        import sys, types, importlib.machinery
        path, release = sys.argv[1:]
        old = sys.modules["llama_cpp"] = None if release == "None" else types.ModuleType("llama_cpp")
        calls = [lambda: load(path), lambda: load("org/repo:a.gguf"), lambda: Vocabulary.load(path),
                 lambda: llama_sampler(path, bool), lambda: llama_sampler(vocab, bool)]
        if old:
            old.__version__, old.Llama = release, type("Llama", (), {"__module__": "llama_cpp"})
            old.__spec__ = importlib.machinery.ModuleSpec("llama_cpp", None)
            calls += [lambda: load(old.Llama()), lambda: attach(old.Llama()),
                      lambda: Vocabulary.load(old.Llama()), lambda: logits_processor(old.Llama(), bool)]
        from bytegate import *
        import bytegate.cli
        vocab = Vocabulary.from_tokens([b"true", b"false", b"<end>"], eos=2)
        assert vocab.matcher(bool).allows(1)
        for call in calls:
            try:
                call()
            except UsageError as error:
                print(error)
            else:
                print("It worked.")
        """,
        gguf_path,
        release,
    )
    [message] = set(printed.splitlines())
    [required] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "llamacpp"
    ]
    assert "[llamacpp] extra" in message and required in message and (release or "not installed") in message
