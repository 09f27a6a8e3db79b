"""Loading, borrowing, closing and interrupting real llama.cpp."""

import gc
import os

import gguf
import llama_cpp
import numpy as np
import pytest

import bytegate
from bytegate import UsageError
from support import run_python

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
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name: asked.append(name) or gguf_path)
    with bytegate.load("org/repo:q8/model-00001-of-00002.gguf", n_ctx=256) as model:
        assert len(model.vocab) == 49152
    assert asked == [("org/repo", f"q8/model-0000{part}-of-00002.gguf") for part in (1, 2)]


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

    assert [result.value for result in model.batch(["Once upon a"] * 2, WORDS, raw=True)] == [alone.text] * 2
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
    context = model._desks[-1].scheduler.runtime._context
    del model
    gc.collect()
    assert context.ctx is None and llm.ctx is not None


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


def test_a_batch_larger_than_the_cache_takes_turns(gguf_path):
    prompts = [f"{n} " * 30 + "Once upon a" for n in range(4)]
    with bytegate.load(gguf_path, n_ctx=256, n_batch=32, n_threads=1) as model:
        together = [result.value for result in model.batch(prompts, WORDS, raw=True)]
        assert len({*together}) > 1 and all(len(text) == 60 for text in together)


def write_mamba(path, vocabulary_from):
    """A recurrent model with random weights, small enough to run in no time."""
    reader, writer = gguf.GGUFReader(vocabulary_from), gguf.GGUFWriter(path, "mamba")
    for name, field in reader.fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), field.types[0])
    width, inner, state, rank, random = 32, 64, 16, 4, np.random.default_rng(0)
    for name, value in {
        "context_length": 1024, "embedding_length": width, "feed_forward_length": 0, "block_count": 1,
        "attention.head_count": 0, "ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state,
        "ssm.time_step_rank": rank,
    }.items():  # fmt: skip
        writer.add_uint32(f"mamba.{name}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, shape in {
        "token_embd.weight": (49152, width), "output.weight": (49152, width), "output_norm.weight": (width,),
        "blk.0.attn_norm.weight": (width,), "blk.0.ssm_in.weight": (2 * inner, width),
        "blk.0.ssm_conv1d.weight": (inner, 4), "blk.0.ssm_conv1d.bias": (inner,),
        "blk.0.ssm_x.weight": (rank + 2 * state, inner), "blk.0.ssm_dt.weight": (inner, rank),
        "blk.0.ssm_dt.bias": (inner,), "blk.0.ssm_a": (inner, state), "blk.0.ssm_d": (inner,),
        "blk.0.ssm_out.weight": (width, inner),
    }.items():  # fmt: skip
        weights = random.normal(size=shape).astype(np.float32) / 2
        writer.add_tensor(name, -abs(weights) / 50 if name.endswith("ssm_a") else weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_recurrent_model_works_though_its_cache_cannot_be_cut(gguf_path, tmp_path):
    path = tmp_path / "mamba.gguf"
    write_mamba(path, gguf_path)
    llm = llama_cpp.Llama(str(path), verbose=False, n_threads=1, n_threads_batch=1)

    def from_scratch(ids):
        matcher = model.vocab.matcher(WORDS)
        while not matcher.must_stop:
            llm.reset()
            llm.eval([*ids, *matcher.tokens])
            matcher.advance(
                matcher.pick(np.ctypeslib.as_array(llama_cpp.llama_get_logits(llm.ctx), (49152,)))
            )
        return matcher.tokens

    prompts = [[*range(100, 130), last] for last in (200, 201, 200, 202, 203)]
    for model in (bytegate.load(path, n_threads=1), bytegate.load(llm)):
        expected = [from_scratch(ids) for ids in prompts]
        assert len({*map(tuple, expected)}) > 1
        assert [model.generate(ids, WORDS).tokens for ids in prompts] == expected
        longer = [*prompts[-1], *expected[-1], 300]
        next_turn = model.generate(longer, WORDS)
        assert next_turn.usage.cached_tokens > 30 and next_turn.tokens == from_scratch(longer)
        assert [result.tokens for result in model.batch(prompts, WORDS)] == expected
        assert (
            len(model.generate(prompts[0], bytegate.regex("[a-z ]+!"), max_tokens=6, on_limit="close").tokens)
            <= 6
        )
        model.close()
