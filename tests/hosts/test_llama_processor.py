import gc
import json
import re
import weakref
from itertools import islice, takewhile

import numpy as np
import pytest
from llama_cpp import Llama, LogitsProcessorList
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from pydantic import BaseModel

import bytegate
from bytegate import GenerationError, Truncated, UsageError, logits_processor
from bytegate.runtimes.live_models import vocabulary_of
from support import run_python

PROMPT = 'Bob is 45. {"name": "Bob", "age": 45}\nMaria is 31. '


class Person(BaseModel):
    name: str
    age: int


def complete(llm, processor, prompt=PROMPT, **options):
    options = {"max_tokens": 40, "temperature": 0, **options}
    return llm.create_completion(prompt, logits_processor=processor, **options)["choices"][0]["text"]


def test_completion(llm):
    with logits_processor(llm, Person) as processor:
        text = complete(llm, processor)
    assert processor.parse(text) == Person(name="Maria", age=31) == Person(**json.loads(text))


def test_streamed_chat_completion(llm):
    messages = [{"role": "user", "content": "Ana is 31."}]
    with logits_processor(llm, Person) as processor:
        chunks = llm.create_chat_completion(messages, logits_processor=processor, stream=True, seed=1)
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert processor.parse(text).age == 31


def test_generate_gives_ids_and_only_stop_tokens_after_the_value(llm):
    with logits_processor(llm, bytegate.regex(r"\d{2,3}")) as processor:
        prompt = llm.tokenize(PROMPT.encode())
        ids = list(islice(llm.generate(prompt, temp=0, logits_processor=processor), 6))
    value = list(takewhile(lambda token: token not in processor.vocab.eos_ids, ids))
    assert set(ids[len(value) :]) <= processor.vocab.eos_ids
    assert processor.parse(ids) == processor.parse(prompt + ids) == llm.detokenize(value).decode()


def test_top_k_chooses_among_allowed_tokens(llm):
    with logits_processor(llm, bytegate.choice(["zebra", "quokka"])) as processor:
        assert complete(llm, processor, top_k=1, temperature=1) in ("zebra", "quokka")


@pytest.mark.parametrize("word", ["true", "false"])
def test_logit_bias_and_the_constraint_both_hold(llm, word):
    bias = {llm.tokenize(word.encode())[0]: 50, llm.tokenize(b"maybe")[0]: 100}
    with logits_processor(llm, bool) as processor:
        assert complete(llm, processor, logit_bias=bias) == word


def test_a_list_that_logit_bias_drops_is_reported(llm):
    with pytest.raises(UsageError, match="never called"), logits_processor(llm, bool) as processor:
        complete(llm, LogitsProcessorList([processor]), logit_bias={5: 1}, max_tokens=2)
    with pytest.raises(UsageError, match="never called"):
        processor.parse("true")


def test_a_bad_logit_bias_is_reported(llm):
    with pytest.raises(IndexError), logits_processor(llm, bool) as processor:
        assert complete(llm, processor, logit_bias={10**6: 1}) == ""


def test_a_filter_that_bans_all_we_allow_is_reported(llm):
    def never_stop(input_ids, scores):
        scores[list(vocabulary_of(llm).eos_ids)] = -np.inf
        return scores

    with pytest.raises(GenerationError, match="other filters"), logits_processor(llm, bool) as processor:
        text = complete(llm, LogitsProcessorList([never_stop, processor]))
    assert text in ("true", "false")


def test_a_later_filter_that_overrides_the_mask_is_reported(llm):
    def insist(input_ids, scores):
        scores[llm.tokenize(b"hello")[0]] = 100
        return scores

    with pytest.raises(GenerationError, match="banned"), logits_processor(llm, bool) as processor:
        complete(llm, [processor, insist], max_tokens=3)


def test_a_bad_constraint_fails_before_any_token(llm):
    with pytest.raises(bytegate.ConstraintError):
        logits_processor(llm, {"type": "string", "pattern": "("})


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_an_exception_inside_stops_generation_and_reaches_the_caller(llm, monkeypatch, failure):
    prepared = bytegate.Matcher.prepared

    def fail_at_the_third_step(matcher, width):
        if len(matcher.tokens) == 2:
            raise failure
        return prepared(matcher, width)

    monkeypatch.setattr(bytegate.Matcher, "prepared", fail_at_the_third_step)
    with pytest.raises(failure), logits_processor(llm, Person) as processor:
        text = complete(llm, processor)
        json.loads(text)  # Our error wins over this one, which it caused.
    assert text == '{"name'


def test_a_draft_model_is_refused(llm, monkeypatch):
    early = logits_processor(llm, Person)
    monkeypatch.setattr(llm, "draft_model", LlamaPromptLookupDecoding())
    with pytest.raises(UsageError, match="draft_model"):
        logits_processor(llm, Person)
    with pytest.raises(UsageError, match="draft_model"), early:
        text = complete(llm, early)
    assert text == ""


def later_prompts(llm, answer):
    """Another prompt, and the first one with its answer and a new turn."""
    return [[7], [505, 606, *llm.tokenize(answer.encode()), 2, 808]]


def test_a_second_generation_in_one_block_is_refused(llm):
    for which in range(2):
        with pytest.raises(UsageError, match="another generation"), logits_processor(llm, bool) as processor:
            first = complete(llm, processor, [505, 606])
            second = complete(llm, processor, later_prompts(llm, first)[which])
        assert second == ""


def test_a_processor_starts_afresh_in_a_new_block_or_outside_any(llm):
    processor = logits_processor(llm, bool)
    with processor:
        first = complete(llm, processor, [505, 606])
    for prompt in later_prompts(llm, first):
        with processor:
            assert complete(llm, processor, prompt) in ("true", "false")
    for prompt in later_prompts(llm, first):
        assert isinstance(processor.parse(complete(llm, processor, prompt)), bool)


@pytest.mark.parametrize("cut", [{"max_tokens": 6}, {"stop": [","]}])
def test_text_that_the_host_cut_is_truncated(llm, cut):
    with logits_processor(llm, Person) as processor:
        text = complete(llm, processor, **cut)
    with pytest.raises(Truncated) as raised:
        processor.parse(text)
    assert raised.value.text == text
    assert raised.value.partial["name"].startswith("Mar")


def test_a_number_that_was_cut_is_not_taken_for_a_shorter_one(llm):
    prompt = "One million is 1000000. Again: "
    with logits_processor(llm, bytegate.regex(r"\d{1,7}")) as processor:
        text = complete(llm, processor, prompt, max_tokens=3)
    with pytest.raises(Truncated):
        processor.parse(text)
    with processor:
        text = complete(llm, processor, prompt, logit_bias={2: 100})
    assert re.fullmatch(r"\d", processor.parse(text))


def test_parse_refuses_other_text(llm):
    with logits_processor(llm, bool) as processor:
        text = complete(llm, processor)
    with pytest.raises(GenerationError, match="not valid"):
        processor.parse(PROMPT + text)
    with pytest.raises(UsageError, match="one row"):
        processor.parse([[1, 2]])


def test_tokens_too_long_for_the_host_to_print_are_avoided(llm):
    vocab = vocabulary_of(llm)
    long = max(range(len(vocab)), key=lambda i: len(vocab[i]) * (set(vocab[i]) == {ord("-")}))
    rule = vocab.decode([long])
    assert len(rule) > 32 and llm.detokenize([long]) == b""
    with logits_processor(llm, bytegate.choice([f"a{rule}b"])) as processor:
        assert complete(llm, processor) == f"a{rule}b"
    with logits_processor(llm, bytegate.regex(f"-{{{len(rule)}}}|x")) as processor:
        assert complete(llm, processor, logit_bias={long: 100, vocab.encode("x")[0]: -100}) == rule


def test_deferred_checks_steer_the_host(llm):
    prompt, pattern = "1 1\n2 2\n3 3\n", r"(\d) (?!\1)\d"
    with logits_processor(llm, bytegate.regex(r"\d \d")) as processor:
        assert complete(llm, processor, prompt) == "4 4"
    for options in ({}, {"seed": 1, "temperature": 2, "top_k": 0, "min_p": 0, "top_p": 1}):
        with logits_processor(llm, bytegate.regex(pattern)) as processor:
            text = complete(llm, processor, prompt, **options)
        assert processor.constraint.deferred and re.fullmatch(pattern, text)


def test_a_repeated_item_is_steered_around(llm):
    prompt = '["red", "red"]\n' * 3
    pair = {"type": "array", "items": {"type": "string", "maxLength": 8}, "minItems": 2, "maxItems": 2}
    with logits_processor(llm, pair) as processor:
        assert json.loads(complete(llm, processor, prompt)) == ["red", "red"]
    with logits_processor(llm, pair | {"uniqueItems": True}) as processor:
        first, second = json.loads(complete(llm, processor, prompt))
    assert first == "red" != second


def test_a_dead_end_that_the_host_cannot_leave_is_reported(llm):
    processor = logits_processor(llm, bytegate.regex(r"([12])-(?!\1)1"))
    with pytest.raises(GenerationError, match="cannot go back") as raised, processor:
        text = complete(llm, processor, logit_bias={llm.tokenize(b"1")[0]: 100})
    assert text == raised.value.text == "1-"


def test_one_vocabulary_serves_a_llama_and_goes_with_it(gguf_path):
    llm = Llama(str(gguf_path), vocab_only=True, verbose=False)
    assert logits_processor(llm, bool).vocab is logits_processor(llm, int).vocab
    vocab = weakref.ref(vocabulary_of(llm))
    del llm
    gc.collect()
    assert vocab() is None


def test_misuse_is_named(llm):
    with pytest.raises(UsageError, match="not str"):
        logits_processor("model.gguf", bool)
    with pytest.raises(UsageError, match="own tokenizer"):
        logits_processor(llm, bool, tokenizer=object())
    with pytest.raises(UsageError, match="50,000 logits"):
        logits_processor(llm, bool)(np.array([5], np.intc), np.zeros(50_000, np.float32))


def test_a_second_grammar_or_a_closed_model_never_kills_the_process(gguf_path):
    printed = run_python(
        """
        import sys, numpy, bytegate
        from llama_cpp import Llama, LlamaGrammar

        llm = Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False)
        grammar = LlamaGrammar.from_string('root ::= "hello there"')
        try:
            with bytegate.logits_processor(llm, bool) as processor:
                llm.create_completion("Hi", logits_processor=processor, grammar=grammar)
        except bytegate.UsageError as error:
            print(error)

        llm.create_completion("Hi", max_tokens=1)
        processor = bytegate.logits_processor(llm, {"const": "hello"})
        llm.close()
        scores = processor(numpy.array([5], numpy.intc), numpy.zeros(49152, numpy.float32))
        print(processor.vocab[scores.argmax()])
        """,
        gguf_path,
    )
    assert "second constraint" in printed
    assert printed.endswith("""b'"'""")


def test_a_prompt_that_ends_where_the_last_answer_did_is_a_new_generation(llm):
    processor, prompt = logits_processor(llm, bytegate.choice([" yes"])), "Say yes:"

    def answer_twice():
        options = {"logits_processor": processor, "temperature": 0}
        first = llm.create_completion(prompt, **options)["choices"][0]["text"]
        return first, llm.create_completion(prompt + first, **options)["choices"][0]["text"]

    assert answer_twice() == (" yes", " yes")
    with pytest.raises(UsageError, match="another generation"), processor:
        answer_twice()


def test_the_hosts_loop_keeps_apart_what_a_missing_byte_divides(gguf_path):
    from llama_cpp import Llama

    llm = bytegate.attach(Llama(str(gguf_path), n_threads=1, n_threads_batch=1, verbose=False))
    only_the_host_has = {"typical_p": 0.9, "grammar": bytegate.regex("a"), "max_tokens": 4}
    llm.create_completion("qty 12\x1d34", **only_the_host_has)
    assert b"qty 12 34" in llm.detokenize(llm.input_ids[: llm.n_tokens].tolist())
    llm.create_chat_completion([{"role": "user", "content": "qty 56\x1d78"}], **only_the_host_has)
    assert b"qty 56 78" in llm.detokenize(llm.input_ids[: llm.n_tokens].tolist())
