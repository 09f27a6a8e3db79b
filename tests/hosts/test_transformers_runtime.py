import numpy as np
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoConfig

import bytegate
from bytegate import UsageError
from bytegate.decoding.runtime import CacheFull, Feed
from bytegate.runtimes.transformers import TransformersRuntime, open_transformers


class Person(BaseModel):
    name: str
    age: int


@torch.no_grad()
def from_scratch(model, tokens, indexes):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, indexes].numpy()


def test_short_feeds_share_one_pass_and_an_interrupted_pass_leaves_nothing_half_done(make_tiny):
    model, passes = make_tiny(vocab_size=64), []
    runtime = TransformersRuntime(model, n_ctx=512, n_batch=128, n_slots=3)

    def interrupt_the_second(*_):
        passes.append(None)
        if len(passes) == 2:
            raise KeyboardInterrupt

    model.model.layers[1].register_forward_pre_hook(interrupt_the_second)
    with runtime.using():
        runtime.forward([Feed(0, [5, 6], [1]), Feed(1, [7], [0]), Feed(2, [8, 9, 10], [])])
        assert len(passes) == 1
        with pytest.raises(KeyboardInterrupt):
            runtime.forward([Feed(0, [11], [0]), Feed(1, [12], [0])])
        assert [list(runtime.held(slot)) for slot in range(3)] == [[], [], [8, 9, 10]]
        [logits] = runtime.forward([Feed(0, [11], [0])])
    np.testing.assert_allclose(logits, from_scratch(model, [11], [-1]), atol=1e-4)
    assert model.config._attn_implementation == "sdpa"


def test_the_owner_can_run_the_model_during_a_packed_pass(make_tiny):
    model, padded, during = make_tiny(vocab_size=64), torch.tensor([[0, 5, 6], [7, 8, 9]]), []

    def run_as_the_owner(*_):
        hook.remove()
        during.append(model(padded, attention_mask=padded != 0).logits)

    hook = model.model.layers[1].register_forward_pre_hook(run_as_the_owner)
    runtime = TransformersRuntime(model, n_ctx=64, n_batch=64, n_slots=2)
    with runtime.using():
        runtime.forward([Feed(0, [5, 6], [1]), Feed(1, [7], [0])])
        assert torch.equal(during[0], model(padded, attention_mask=padded != 0).logits)


def test_the_slots_share_n_ctx(make_tiny):
    runtime = TransformersRuntime(make_tiny(vocab_size=64), n_ctx=4, n_batch=64, n_slots=2)
    with runtime.using():
        runtime.forward([Feed(0, [5, 6, 7], [])])
        with pytest.raises(CacheFull):
            runtime.forward([Feed(1, [8, 9], [1])])
        assert [list(runtime.held(slot)) for slot in range(2)] == [[5, 6, 7], []]


@pytest.mark.parametrize(("options", "dtype"), [({}, torch.float32), ({"dtype": "auto"}, torch.bfloat16)])
def test_a_small_model_runs_in_float32_on_a_cpu_unless_told(
    make_tiny, hf_tokenizer, tmp_path, options, dtype
):
    make_tiny().bfloat16().save_pretrained(tmp_path)
    runtime, _ = open_transformers(tmp_path, hf_tokenizer, **options)
    with runtime.using():
        logits = runtime.forward([Feed(0, [5, 6], [1]), Feed(1, [7], [0])])
    assert runtime._model.dtype == dtype
    assert all(rows.dtype == np.float32 and np.isfinite(rows).all() for rows in logits)


def test_dropout_is_off_while_we_run_and_the_owner_gets_it_back(make_tiny):
    model = make_tiny("gpt2", vocab_size=64)
    expected = from_scratch(model, [5, 6, 7], [-1])
    runtime = TransformersRuntime(model.train(), n_ctx=64, n_batch=64, n_slots=1)
    with runtime.using():
        np.testing.assert_allclose(runtime.forward([Feed(0, [5, 6, 7], [2])])[0], expected, atol=1e-4)
    assert all(module.training for module in model.modules())


def test_the_real_model_through_load(hf_model, hf_tokenizer):
    with bytegate.load(hf_model, hf_tokenizer) as model:
        assert model("Peter is 31.", Person) == Person(name="Peter", age=31)
        results = model.batch(["Bob is 45.", "Maria is 28."], Person)
    assert [result.value for result in results] == [Person(name="Bob", age=45), Person(name="Maria", age=28)]
    with pytest.raises(UsageError, match="closed"):
        model("Peter is 31.", Person)


def test_a_folder_gives_the_same_answers_alone_and_in_a_batch(make_tiny, hf_tokenizer, tmp_path):
    make_tiny().save_pretrained(tmp_path)
    hf_tokenizer.save_pretrained(tmp_path)
    prompts, constraint = ["One", "Two and a half", "One"], bytegate.regex(r"([a-z]{3}), then (?!\1)[a-z]{3}")
    with bytegate.load(tmp_path, parallel=2, n_ctx=20, device="cpu", dtype="float32") as model:
        alone = [model(prompt, constraint, raw=True) for prompt in prompts]
        assert [result.value for result in model.batch(prompts, constraint, raw=True)] == alone
    assert alone[0] == alone[2] != alone[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_ctx": 513}, "512 positions"),
        ({"parallel": 0}, "parallel=0"),
        ({"n_gpu_layers": 9}, "n_gpu_layers"),
    ],
)
def test_bad_options_are_named(tiny, hf_tokenizer, options, message):
    with pytest.raises(UsageError, match=message):
        open_transformers(tiny, hf_tokenizer, **options)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(UsageError, match=tmp_path.name):
        open_transformers(tmp_path)


def test_an_option_of_llama_cpp_is_named_for_a_folder_too(tiny, hf_tokenizer, tmp_path):
    tiny.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"no option 'n_gpu_layers'.*device"):
        bytegate.load(tmp_path, hf_tokenizer, n_gpu_layers=1)


@pytest.mark.parametrize("kind", ["big_bird", "megatron-bert", "rembert", "roformer"])
def test_a_model_that_looks_ahead_is_refused_at_load(make_tiny, hf_tokenizer, kind):
    sizes = {"input_embedding_size": 8, "output_embedding_size": 8} if kind == "rembert" else {}
    with pytest.raises(UsageError, match="see those after it"):
        bytegate.load(make_tiny(kind, **sizes), hf_tokenizer)


@pytest.mark.parametrize("kind", ["xlstm", "openai-gpt"])
def test_a_model_that_cannot_use_our_cache_is_refused_at_load(make_tiny, hf_tokenizer, kind):
    with pytest.raises(UsageError, match=r"cannot run this.*logits_processor"):
        bytegate.load(make_tiny(kind), hf_tokenizer)


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_a_folder_never_loses_its_encoder(hf_tokenizer, tmp_path, kind):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=f"{kind} model has an encoder"):
        bytegate.load(tmp_path, hf_tokenizer)


def test_a_vision_model_is_sent_to_the_processor(hf_tokenizer, tmp_path):
    AutoConfig.for_model("idefics3").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"vision model.*logits_processor"):
        bytegate.load(tmp_path, hf_tokenizer)
