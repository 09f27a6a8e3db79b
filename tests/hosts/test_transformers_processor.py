import copy
import re
import runpy

import numpy as np
import pytest
import torch
from pydantic import BaseModel

import bytegate
from bytegate import GenerationError, Truncated, UsageError, logits_processor
from bytegate.runtimes.live_models import vocabulary_of
from support import ROOT

PATTERN = r"(no|id-[a-z]{2,9}-\d{1,4}\.)"
PROMPTS = ["Hi", "id-ab-1. id-ab-1. And then, once more: id-ab", "One, two,"]


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture
def generate(tiny, hf_tokenizer):
    def run(processor, prompts=PROMPTS[:1], model=tiny, **options):
        torch.manual_seed(0)
        inputs = hf_tokenizer(prompts, return_tensors="pt", padding=True)
        return model.generate(**inputs, logits_processor=processor, **{"max_new_tokens": 30, **options})

    return run


@pytest.fixture
def processor_for(tiny, hf_tokenizer):
    return lambda constraint, model=tiny: logits_processor(model, constraint, tokenizer=hf_tokenizer)


def texts_of(rows, prompts, tokenizer):
    width = max(map(len, tokenizer(prompts).input_ids))
    return tokenizer.batch_decode(rows[:, width:], skip_special_tokens=True)


def offered(processor, rows, dtype=torch.float32):
    """For each row of ids, the ids that the processor leaves."""
    masked = processor(torch.tensor(rows), torch.ones(len(rows), len(processor.vocab), dtype=dtype))
    return [set(row.isfinite().nonzero()[:, 0].tolist()) for row in masked]


def test_the_real_model_fills_a_left_padded_batch(hf_model, generate, processor_for):
    turn = "<|im_start|>user\nGive the name and age as JSON: {}<|im_end|>\n<|im_start|>assistant\n"
    prompts = [turn.format("Maria is 31."), turn.format("Bob is 45 years old.")]
    with processor_for(Person, hf_model) as processor:
        rows = generate(processor, prompts, hf_model)
    assert list(map(processor.parse, rows)) == [Person(name="Maria", age=31), Person(name="Bob", age=45)]


@pytest.mark.parametrize("pattern", [PATTERN, r"([a-z]{2})-(?!\1)[a-z]{2}-\1"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_k": 0, "temperature": 3.0, "num_return_sequences": 2, "pad_token_id": 5},
        {"num_beams": 3, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2, "do_sample": True},
        {"repetition_penalty": 1.5, "use_cache": False},
    ],
    ids=str,
)
def test_every_row_is_valid(generate, processor_for, hf_tokenizer, options, pattern):
    with processor_for(bytegate.regex(pattern)) as processor:
        rows = generate(processor, PROMPTS, **options)
    texts = texts_of(rows, PROMPTS, hf_tokenizer)
    assert len(texts) == len(PROMPTS) * options.get("num_return_sequences", 1)
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    assert list(map(processor.parse, rows)) == list(map(processor.parse, texts)) == texts


@pytest.mark.parametrize("sample", [False, True])
def test_more_beams_than_answers(generate, processor_for, sample):
    with processor_for(bytegate.choice(["ax", "by"])) as processor:
        rows = generate(processor, PROMPTS[:2], num_beams=6, num_return_sequences=2, do_sample=sample)
    assert set(map(processor.parse, rows)) <= {"ax", "by"}


def test_a_dead_end_costs_beam_search_one_beam_and_makes_greedy_search_raise(generate, processor_for):
    processor = processor_for(bytegate.regex(r"([12])-(?!\1)1"))
    with pytest.raises(GenerationError, match="cannot go back"), processor:
        generate(processor, sequence_bias=[[processor.vocab.encode("2"), -15.0]])
    with processor:
        rows = generate(processor, num_beams=3, sequence_bias=[[processor.vocab.encode("2"), -2.0]])
    assert processor.parse(rows[0]) == "2-1"


@pytest.mark.parametrize("helper", ["assistant_model", "prompt_lookup_num_tokens"])
def test_assisted_decoding_gives_the_greedy_answer(generate, processor_for, make_tiny, helper):
    constraint = bytegate.regex(r"(-1\. id-[a-c]{2}){2}[a-z ]{20}\d")
    with processor_for(constraint) as processor:
        plain = generate(processor, PROMPTS[1:2], max_new_tokens=50)
    options = {helper: make_tiny(seed=1) if helper == "assistant_model" else 4, "max_new_tokens": 50}
    with processor:
        assert generate(processor, PROMPTS[1:2], **options).tolist() == plain.tolist()
    with processor:
        sampled = generate(processor, PROMPTS[1:2], do_sample=True, **options)
    assert processor.parse(sampled[0]) != constraint.parse(
        processor.vocab.decode(plain[0])[len(PROMPTS[1]) :]
    )


@pytest.mark.parametrize("sample", [False, True])
def test_an_assistant_with_another_tokenizer_is_refused(
    generate, processor_for, make_tiny, hf_tokenizer, sample
):
    other = copy.deepcopy(hf_tokenizer)
    other.add_tokens(["<extra>"])
    options = {"assistant_model": make_tiny(vocab_size=len(other)), "assistant_tokenizer": other}
    with pytest.raises(bytegate.BytegateError, match="assistant"), processor_for(Person) as processor:
        generate(processor, tokenizer=hf_tokenizer, do_sample=sample, **options)


def test_rows_are_masked_by_their_own_history(processor_for):
    with processor_for(bytegate.regex("[ab][0-9]x|a[0-9]z|c[0-9]y")) as processor:
        a, c, x, y, z, one = (processor.vocab.encode(char)[0] for char in "acxyz1")
        offered(processor, [[9], [9], [9]])
        offered(processor, [[9, a], [9, c], [9, c]])
        assert offered(processor, [[9, c, one], [9, a, one], [9, a, one]]) == [{y}, {x, z}, {x, z}]


def test_a_finished_row_keeps_a_finite_logit_whatever_pads_it(processor_for):
    with processor_for(bytegate.regex("1|2222")) as processor:
        one, two = processor.vocab.encode("12")
        rows = [[9, one, 2, 777], [9, two, two, two]]
        steps = [offered(processor, [row[:length] for row in rows]) for length in range(1, 5)]
    assert steps[1:] == [[{2}, {two}]] * 3


def test_going_back_over_a_rejected_stop_token(processor_for):
    with processor_for(bytegate.regex("123?")) as processor:
        row = [9, *processor.vocab.encode("12"), 2]
        steps = [offered(processor, [row[:length]]) for length in (1, 2, 3, 4, 3, 2)]
    assert steps[2] == steps[4] == [{2, *processor.vocab.encode("3")}]
    assert steps[1] == steps[5] != steps[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("way", ["_mask_with_numpy", "_mask_on_device"])
def test_both_ways_of_masking_keep_the_dtype_and_leave_the_input_alone(processor_for, dtype, way):
    processor = processor_for(bytegate.regex("[a-z]+"))
    matcher, mask = processor.vocab.matcher(processor.constraint), getattr(processor, way)
    scores = torch.randn(2, len(processor.vocab), generator=torch.manual_seed(0)).to(dtype)
    scores[0, processor.vocab.encode("a")] = 9  # A favourite that needs no repair.
    processor(torch.tensor([[9, 9], [9, 9]]), scores)
    before, processor._rows[1].is_open = scores.clone(), False
    masked = mask(scores)
    assert masked.dtype == dtype and torch.equal(scores, before)
    assert torch.equal(masked[0], torch.where(torch.from_numpy(matcher.mask()), scores[0], -np.inf))
    assert masked[1].isfinite().nonzero().tolist() == [[2]]
    with pytest.raises(GenerationError, match="nan"):
        mask(scores * np.nan)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models(generate, processor_for, make_tiny, dtype):
    model = make_tiny().to(dtype)
    with processor_for(bytegate.regex(PATTERN), model) as processor:
        out = generate(processor, model=model, output_logits=True, return_dict_in_generate=True)
    assert re.fullmatch(PATTERN, processor.parse(out.sequences[0]))
    assert all(logits.isfinite().all() for logits in out.logits)


@pytest.mark.parametrize("sample", [False, True])
def test_a_minimum_length_that_cannot_be_met_raises(generate, processor_for, sample):
    with pytest.raises(GenerationError, match="minimum length"):
        generate(processor_for(bool), min_new_tokens=20, do_sample=sample)


def test_a_later_processor_that_overrides_one_row_is_reported(generate, processor_for):
    def insist(input_ids, scores):
        scores[0, 1000] = 100
        return scores

    with pytest.raises(GenerationError, match="banned"), processor_for(bool) as processor:
        generate([processor, insist], do_sample=True, num_return_sequences=2)


def test_rows_that_were_cut_are_truncated(generate, processor_for, hf_tokenizer):
    with processor_for(bytegate.regex(r"1\d{2,}")) as processor:
        rows = generate(processor, max_new_tokens=3)
    for output in (rows[0], texts_of(rows, PROMPTS[:1], hf_tokenizer)[0]):
        with pytest.raises(Truncated):
            processor.parse(output)

    with processor_for(bytegate.regex(r"\d{4}")) as processor:
        rows = generate(processor, PROMPTS[:2], stopping_criteria=[lambda *_: torch.tensor([True, False])])
    assert len(processor.parse(rows[1])) == 4
    with pytest.raises(Truncated):
        processor.parse(rows[0])


def test_reuse_raises_in_one_block_and_starts_afresh_outside(tiny, processor_for):
    def answer(prompt):
        return tiny.generate(torch.tensor([prompt]), logits_processor=processor, max_new_tokens=9)[0].tolist()

    processor = processor_for(bool)
    first = answer([505, 606])
    for prompt in ([7], [*first, 808], [505, 606, 707, 808]):
        assert isinstance(processor.parse(answer(prompt)), bool)
        with pytest.raises(UsageError, match="another generation"), processor:
            answer([505, 606])
            answer(prompt)


def test_a_processor_that_generate_never_called_raises(generate, processor_for):
    with pytest.raises(UsageError, match="never called"), processor_for(bool):
        generate(None, max_new_tokens=1)


def test_embeddings_as_the_prompt(tiny, processor_for):
    with processor_for(bytegate.regex(PATTERN)) as processor:
        rows = tiny.generate(
            inputs_embeds=torch.ones(1, 3, 16), logits_processor=processor, max_new_tokens=30
        )
    assert re.fullmatch(PATTERN, processor.parse(rows[0]))


def test_logits_wider_than_the_tokenizer_and_a_stop_token_of_the_models_own(
    generate, processor_for, make_tiny
):
    model = make_tiny(vocab_size=60_000, eos_token_id=[7])
    with processor_for(bytegate.regex(r"[^\n]{12}"), model) as processor:
        rows = generate(processor, PROMPTS, model, do_sample=True)
    assert rows.max() < 49_152 and rows.shape[1] < 40 and all(7 in row for row in rows)
    assert [len(processor.parse(row)) for row in rows] == [12] * 3


def test_the_vocabulary_is_kept_until_the_tokenizer_changes(make_tiny, hf_tokenizer):
    model, tokenizer = make_tiny(vocab_size=49_200), copy.deepcopy(hf_tokenizer)
    assert vocabulary_of(model, tokenizer) is vocabulary_of(model, tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<new>"]})
    assert vocabulary_of(model, tokenizer).marker_id("<new>") == 49_152
    with pytest.raises(UsageError, match="tokenizer="):
        logits_processor(model, bool)


def test_an_output_that_begins_like_its_prompt_keeps_its_beginning(processor_for):
    with processor_for(bytegate.regex("(12)+")) as processor:
        row = [*processor.vocab.encode("121212"), 2]
        for length in range(2, len(row)):
            offered(processor, [row[:length]])
    assert processor.parse(row) == processor.parse(row[2:]) == "1212"


@pytest.mark.parametrize("beams", [1, 2])
def test_one_inputs_dead_end_raises_though_another_has_the_same_prompt(generate, processor_for, beams):
    processor = processor_for(bytegate.regex(r"([123])-(?!\1)[13]-(?!\1)1"))
    one, two, three = processor.vocab.encode("123")

    def lead_the_first_input_astray(input_ids, scores):
        scores = scores.log_softmax(-1)  # As low as T5's logits, or as beam search's scores.
        if input_ids.shape[1] == 1:
            scores[:beams, [two, three]] = scores[beams:, one] = -np.inf
        return scores

    with pytest.raises(GenerationError, match="cannot go back"):
        generate([lead_the_first_input_astray, processor], ["Hi", "Hi"], num_beams=beams)


def test_a_vision_model_reads_an_image_into_a_type(capsys):
    runpy.run_path(str(ROOT / "examples/image_extraction.py"))
    assert capsys.readouterr().out == "Sign(text='GATE 42', color='blue')\n"
