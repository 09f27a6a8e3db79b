"""mlx-lm as a runtime and as a host. tests/generation/test_caches.py holds its caches to the contract."""

import json

import pytest
from pydantic import BaseModel

import bytegate
from bytegate import GenerationError, Truncated, UsageError
from convert_model import DEFAULT_REPO
from tiny_models import SIZE, byte_tokenizer, mlx_model

mlx_lm = pytest.importorskip("mlx_lm")
DIGITS = bytegate.regex(r"\d{3,4}")


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def small():
    return mlx_model(), mlx_lm.tokenizer_utils.TokenizerWrapper(byte_tokenizer())


def runtime_of(model):
    return type(model.scheduler.runtime).__name__


def test_the_real_model_in_our_loop_and_in_its_own():
    model, tokenizer = mlx_lm.load(DEFAULT_REPO)
    results = bytegate.load(model, tokenizer).batch(["Bob is 45.", "Maria is 28."], Person)
    assert [result.value for result in results] == [Person(name="Bob", age=45), Person(name="Maria", age=28)]
    prompt = 'Bob is 45. {"name": "Bob", "age": 45}\nMaria is 31. '
    with bytegate.logits_processor(model, Person, tokenizer=tokenizer) as processor:
        text = mlx_lm.generate(model, tokenizer, prompt, logits_processors=processor)
    assert processor.parse(text) == Person(name="Maria", age=31)


def test_a_quantized_folder_or_hub_id_goes_to_mlx_and_keeps_its_stop_tokens(tmp_path, monkeypatch):
    from mlx_lm.utils import quantize_model, save_model

    model = mlx_model(hidden_size=32)
    model, config = quantize_model(model, vars(model.args) | {"eos_token_id": [1, 2]}, 32, 8)
    expected = bytegate.load(model, byte_tokenizer())("Count.", DIGITS)
    save_model(tmp_path, model)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    asked = []
    monkeypatch.setattr(
        "bytegate.runtimes.mlx.snapshot_download",
        lambda name, allow_patterns, **how: asked.append((name, how)) or str(tmp_path),
    )
    for loaded in (bytegate.load(tmp_path), bytegate.load("mlx-community/Tiny-8bit", revision="v2")):
        assert runtime_of(loaded) == "MlxRuntime" and loaded("Count.", DIGITS) == expected
        assert loaded.vocab.eos_ids == {1, 2} and loaded.n_ctx == 2048
    assert asked == [("mlx-community/Tiny-8bit", {"revision": "v2"})]
    assert bytegate.Vocabulary.load(mlx_lm.load(str(tmp_path))[1]).eos_ids == {1, 2}
    with pytest.raises(UsageError, match="no option 'n_gpu_layers'"):
        bytegate.load(tmp_path, n_gpu_layers=1)


def test_a_model_in_training_is_given_back_so():
    model, seen = mlx_model().train(), []
    norm = model.model.norm
    loaded = bytegate.load(model, byte_tokenizer())
    model.model.norm = lambda x: seen.append(model.layers[0].training) or norm(x)
    loaded("Count.", DIGITS)
    assert set(seen) == {False} and model.layers[0].training


def test_a_missing_tokenizer_and_a_late_option_are_named(small):
    with pytest.raises(UsageError, match="needs its tokenizer"):
        bytegate.load(small[0])
    with pytest.raises(UsageError, match="drop adapter_path"):
        bytegate.load(*small, adapter_path="lora")
    assert len(bytegate.load(mlx_model(vocab_size=SIZE + 12), small[1]).vocab) == SIZE + 12


@pytest.mark.parametrize("temperature", [0, 2])
def test_each_output_is_valid(small, temperature):
    sampler = mlx_lm.sample_utils.make_sampler(temp=temperature)
    processor = bytegate.logits_processor(small[0], bytegate.regex(r"([a-z]{2}), \1"), tokenizer=small[1])
    for prompt in ("One", "Two"):
        with processor:
            text = mlx_lm.generate(*small, prompt, logits_processors=[processor], sampler=sampler)
        assert processor.parse(text) == f"{text[:2]}, {text[:2]}"


def test_a_cut_is_told_from_a_stop_though_the_host_works_ahead(small):
    def run(bias, **options):
        biases = mlx_lm.sample_utils.make_logits_processors(logit_bias={2: bias})
        with bytegate.logits_processor(small[0], DIGITS, tokenizer=small[1]) as processor:
            text = mlx_lm.generate(*small, "Go", logits_processors=[*biases, processor], **options)
        return processor.parse(text)

    assert len(run(100.0)) == 3 and len(run(-100.0)) == 4
    with pytest.raises(Truncated):
        run(-100.0, max_tokens=3)


@pytest.mark.parametrize("seed", [0, 1])
def test_drafts_change_nothing(small, seed):
    def run(**options):
        with bytegate.logits_processor(
            small[0], bytegate.regex("([a-c]{2},){6}"), tokenizer=small[1]
        ) as ours:
            steps = list(mlx_lm.stream_generate(*small, "Go on", logits_processors=ours, **options))
        return ours.parse([step.token for step in steps])

    assert run(draft_model=mlx_model(seed=seed), num_draft_tokens=3) == run()


def test_misuse_raises(small):
    processor = bytegate.logits_processor(small[0], DIGITS, tokenizer=small[1])
    with pytest.raises(UsageError, match="never called"), processor:
        mlx_lm.generate(*small, "Go", max_tokens=2)
    with pytest.raises(UsageError, match="another generation"), processor:
        mlx_lm.batch_generate(*small, [[5, 6], [7, 8, 9]], logits_processors=[processor])
    with pytest.raises(GenerationError, match="banned"), processor:
        mlx_lm.generate(*small, "Go", logits_processors=processor, sampler=lambda rows: rows.argmin(-1))


def test_weights_are_wired_and_freed_buffers_are_given_back(small, monkeypatch):
    import mlx.core as mx

    wired = []
    monkeypatch.setattr("bytegate.runtimes.mlx.maybe_set_recommended_wired_limit", lambda: wired.append(True))
    with bytegate.load(*small) as model:
        mx.clear_cache()
        model("A long prompt. " * 100, DIGITS)
        assert wired and mx.get_cache_memory() < 2**20
    assert not mx.get_cache_memory()


def test_the_first_space_that_the_host_drops_is_part_of_the_value():
    model, tokenizer = mlx_lm.load(DEFAULT_REPO)
    with bytegate.logits_processor(model, bytegate.regex(" ?Paris"), tokenizer=tokenizer) as processor:
        text = mlx_lm.generate(model, tokenizer, "The capital of France is", logits_processors=processor)
    assert (text, processor.parse(text)) == ("Paris", " Paris")
