"""The transformers processor sees only the decoder's tokens, and every row has the same prompt."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BartConfig

import bytegate


@pytest.fixture(scope="module")
def t5():
    name = "google/flan-t5-small"
    return AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 1}], ids=str)
def test_each_row_answers_its_own_input(t5, options):
    model, tokenizer = t5
    reviews = ["I loved this film, it is wonderful.", "Awful."]
    prompts = [f"Review: {review} Is this review positive or negative?" for review in reviews]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    constraint = bytegate.choice([" positive", " negative"])
    with bytegate.logits_processor(model, constraint, tokenizer) as processor:
        rows = model.generate(**inputs, logits_processor=processor, max_new_tokens=12, **options)
    assert list(map(processor.parse, rows)) == [" positive", " negative"]


def test_json_is_refused_by_a_model_that_cannot_spell_it(t5):
    model, tokenizer = t5
    with (
        pytest.raises(bytegate.VocabularyError, match=r"cannot spell '\{'"),
        bytegate.logits_processor(model, dict[str, int], tokenizer) as processor,
    ):
        model.generate(**tokenizer("Hi", return_tensors="pt"), logits_processor=processor, max_new_tokens=5)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_forced_first_token_counts_as_prompt(hf_tokenizer, beams):
    sizes = {
        f"{side}_{size}": 2
        for side in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "ffn_dim")
    }
    torch.manual_seed(0)
    config = BartConfig(vocab_size=len(hf_tokenizer), d_model=8, pad_token_id=0, **sizes)
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    options = {"forced_bos_token_id": 1, "num_beams": beams, "max_new_tokens": 9}
    with bytegate.logits_processor(model, bytegate.regex(r"\d{3}"), hf_tokenizer) as processor:
        rows = model.generate(torch.tensor([[50, 60], [70, 80]]), logits_processor=processor, **options)
    assert rows[:, :2].tolist() == [[2, 1], [2, 1]]
    assert [processor.parse(row) for row in rows] == hf_tokenizer.batch_decode(rows, skip_special_tokens=True)
