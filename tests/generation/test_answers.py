"""Odds, options, quotes and examples."""

import datetime
import enum
import itertools
import math
import pickle
import random
from typing import Annotated, Literal

import numpy as np
import pytest
from llama_cpp import Llama
from pydantic import AfterValidator, BaseModel, Field
from rich.console import Console

import bytegate
from bytegate import Quote, UsageError
from chat_formats import chat_format
from scripted import meaning, random_model, saying, scripted_model, writing


class Person(BaseModel):
    name: str
    age: int


class Mention(BaseModel):
    text: Quote
    kind: Literal["person", "city"]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def test_logprobs_are_those_of_a_plain_forward_pass(gguf_path, model):
    result = model.generate("Ana is 31.", Person, top_logprobs=3)
    prompt = model.chat_format.render("Ana is 31.", output=Person)
    llm = Llama(str(gguf_path), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    llm.eval(prompt + result.tokens)
    rows = Llama.logits_to_logprobs(llm.scores[len(prompt) - 1 : llm.n_tokens - 1])
    for step, row in zip(result.steps, rows, strict=True):
        assert math.exp(step.logprob) == pytest.approx(math.exp(row[step.token]), abs=0.08)
        assert [math.exp(odds) for _, odds in step.top] == pytest.approx(
            np.exp(np.sort(row)[:-4:-1]), abs=0.08
        )
    assert {step.source for step in result.steps} == {"forced", "sampled"}
    assert result.fields["/age"].confidence > 0.5


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 1, "logit_bias": {34: 3}}])
def test_every_step_has_exactly_the_models_own_odds(options):
    model = random_model(3)
    options |= {"logprobs": True, "repair": False, "max_tokens": 40, "on_limit": "close"}
    chunks = list(model.stream([1], Person, **options))
    result = chunks[-1].result
    for index, step in enumerate(result.steps):
        logits = model.runtime.score([1, *result.tokens[:index]])
        assert step.logprob == pytest.approx(logits[step.token] - np.logaddexp.reduce(logits), abs=1e-4)
    assert [step for chunk in chunks for step in chunk.steps] == result.steps
    start = result.text.encode().index(b'"age": ') + 7
    digits = result.steps[start:-1]
    assert result.fields["/age"].confidence == pytest.approx(
        math.exp(sum(s.logprob for s in digits)), rel=1e-4
    )


def test_without_logprobs_no_further_logits_are_asked_for():
    model = saying('{"name": "Ana", "age": 31}')
    result = model.generate("Hi", Person)
    assert result.fields["/age"].confidence is None and {step.logprob for step in result.steps} == {None}
    assert max(len(feed.outputs) for feeds in model.runtime.passes for feed in feeds) <= 2


def with_odds(odds, **options):
    """The odds of each next byte of an option."""

    def score(ids):
        text = bytes(ids).decode()
        logits = np.full(257, -30.0)
        for character, odd in odds.get(text.rpartition('is "')[2].lstrip('\0"'), {}).items():
            logits[256 if character is None else ord(character)] = math.log(odd)
        return logits

    return scripted_model(score, **options)


def test_whole_options_are_compared_and_not_first_tokens():
    model = with_odds({"": {"a": 0.6, "b": 0.4}, "a": {"x": 0.3, "y": 0.25, None: 0.45}})
    result = model.generate([0], bytegate.choice(["a", "ax", "ay", "bzzz"]))
    assert result.value == "bzzz"
    assert result.probabilities == pytest.approx({"bzzz": 0.4, "a": 0.27, "ax": 0.18, "ay": 0.15})
    assert list(result.probabilities) == ["bzzz", "a", "ax", "ay"]


def test_a_branch_that_cannot_win_is_read_only_for_logprobs():
    model, options = (
        with_odds({"": {"a": 0.1, "b": 0.9}, "a": {"x": 0.8, "y": 0.2}}),
        bytegate.choice(["ax", "ay", "b"]),
    )
    assert model.generate([0], options).probabilities == pytest.approx({"b": 0.9, "ax": 0.05, "ay": 0.05})
    assert [feed.tokens for feeds in model.runtime.passes for feed in feeds] == [[0]]
    exact = model.generate([0], options, logprobs=True).probabilities
    assert exact == pytest.approx({"b": 0.9, "ax": 0.08, "ay": 0.02})


@pytest.mark.parametrize("has_votes", [False, True])
def test_skipping_branches_never_changes_the_winner(has_votes):
    labels = ["".join(letters) for size in (1, 2, 3) for letters in itertools.product("abc", repeat=size)]
    fed = [0, 0]
    for seed in range(40):
        dice, output = random.Random(seed), bytegate.choice(labels)
        rows = [(f"text {n}", dice.choice(labels)) for n in range(8)]
        options = {"examples": bytegate.nearest(rows)} if has_votes else {}
        bias = np.random.default_rng(seed).normal(size=257) * 8
        models = [random_model(seed, bias=bias, chat_template="{{ messages[-1].content }}") for _ in fed]
        quick, exact = (
            model.generate("text", output, logprobs=bool(n), **options) for n, model in enumerate(models)
        )
        assert quick.value == exact.value
        assert has_votes or quick.probabilities[quick.value] == pytest.approx(
            exact.probabilities[exact.value]
        )
        fed = [count + sum(map(len, model.runtime.passes)) for count, model in zip(fed, models, strict=True)]
    assert fed[0] < fed[1] / 2


@pytest.mark.parametrize(
    ("output", "value"),
    [(bytegate.choice(["red", "blue"]), "blue"), (Literal["red", "blue"], "blue"), (Colour, Colour.BLUE)],
)
def test_the_models_own_odds_decide_whatever_it_says_of_other_texts(output, value):
    model = with_odds({"": {"r": 0.3, "b": 0.7}}, chat_template="{{ messages[-1].content }}")
    result = model.generate("text", output, logprobs=True)
    assert result.value == value
    assert result.probabilities[value] == result.fields[""].confidence == pytest.approx(0.7)


def test_a_temperature_draws_from_the_same_scores_after_the_same_prompt():
    model = with_odds({"": {"r": 0.3, "b": 0.7}}, chat_template="{{ messages[-1].content }}")
    greedy = model.generate("text", Colour)
    drawn = model.batch(["text"] * 200, Colour, temperature=1, seed=0, logprobs=True)
    assert all((each.prompt, each.probabilities) == (greedy.prompt, greedy.probabilities) for each in drawn)
    assert all(each.fields[""].confidence == each.probabilities[each.value] for each in drawn)
    assert 40 < sum(each.value is Colour.RED for each in drawn) < 80


def test_a_yes_or_a_no_counts_for_a_boolean():
    odds = {"": {"N": 0.4, "n": 0.2, "t": 0.3, "f": 0.1}}
    assert with_odds(odds).generate([0], bool).probabilities == pytest.approx({False: 0.7, True: 0.3})


def test_a_validator_sees_only_the_option_that_wins():
    seen = []
    merged = Annotated[Literal["a", "b", "c"], AfterValidator(lambda option: seen.append(option) or "same")]
    result = with_odds({"": {"a": 0.5, "b": 0.3, "c": 0.2}}).generate([0], merged, describe=False)
    assert (result.value, seen) == ("same", ["a"]) and sum(result.probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("output", "request_", "lead_in"),
    [
        (Colour, "Choose from these labels: red, blue", "The best label for this is "),
        (bytegate.choice(["yes", "no"]), "Answer yes or no.", 'The answer is "'),
        (bool, "user\nHi", "Answer: "),
        (Literal[1, 2], '{"answer": 1 | 2}', '{"answer": '),
        (bytegate.regex(r"\d+"), r"\d+", "Answer: "),
        (Person, '"name"', "assistant\n"),
    ],
)
def test_the_result_shows_the_prompt_that_the_model_read(vocab, output, request_, lead_in):
    model, options = (
        random_model(0, vocab, chat_template=vocab.chat_template),
        {"max_tokens": 14, "on_limit": "close"},
    )
    result = model.generate("Hi", output, **options)
    assert request_ in result.prompt_text and result.prompt_text.endswith(lead_in)
    assert result.prompt == model.chat_format.render("Hi", output=output)
    assert result.prompt_text == vocab.decode(result.prompt, special=True)
    assert model.runtime.passes[0][0].tokens[: len(result.prompt) - 1] == result.prompt[:-1]
    assert model.generate("Hi", output, describe=False, **options).prompt == model.chat_format.render("Hi")


def test_a_row_does_not_depend_on_its_batch():
    labels, texts = bytegate.choice(["ab", "abc", "b", "ba", "c"]), [f"text {n}" for n in range(9)]
    alone = [random_model(0).generate(text, labels).probabilities for text in texts]
    for options in ({}, {"n_slots": 1}, {"can_trim": False}):
        for result, expected in zip(random_model(0, **options).batch(texts, labels), alone, strict=True):
            assert result.probabilities == pytest.approx(expected)


def test_thousands_of_labels_take_few_passes():
    labels = [f"{n:04}" for n in range(9000)]
    model = with_odds(
        {"": {"7": 0.9, "1": 0.1}, "7": {"3": 1}, "73": {"5": 0.8, "6": 0.2}, "735": {"1": 1}}, n_slots=16
    )
    result = model.generate([0], bytegate.choice(labels))
    assert result.value == "7351" and len(model.runtime.passes) < 10
    assert sum(result.probabilities.values()) == pytest.approx(1) and len(result.probabilities) == 9000


def test_under_a_bias_an_option_is_written_token_by_token():
    result = random_model(0).generate("Hi", bool, logit_bias={ord("f"): 50})
    assert (result.value, result.probabilities) == (False, None)


@pytest.mark.parametrize("thought", ["<think>\nNot bzzz.\n</think>\n\n", ""])
def test_options_are_scored_after_the_reasoning(thought):
    chat = chat_format("may think")
    vocab, odds = chat.vocab, {"": {"a": 0.6, "b": 0.4}, "a": {"x": 0.55, "y": 0.45}}
    think, start = writing(thought, vocab).runtime.score, len(chat.render("Hi"))

    def score(ids):
        if len(text := vocab.decode(ids[start:], special=True)) < len(thought):
            return think(ids)
        logits = np.full(len(vocab), -30.0)
        for character, odd in odds.get(text.removeprefix(thought), {}).items():
            logits[vocab.encode(character)] = math.log(odd)
        return logits

    model = scripted_model(score, vocab, chat.template)
    chunks = list(model.stream("Hi", bytegate.choice(["ax", "ay", "bzzz"]), describe=False, logprobs=True))
    result = chunks[-1].result
    assert result.value == "".join(chunk.text for chunk in chunks) == "bzzz"
    assert result.probabilities == pytest.approx({"bzzz": 0.4, "ax": 0.33, "ay": 0.27})
    assert result.reasoning == thought[8:-11] and result.fields[""].confidence == pytest.approx(0.4)


def test_a_real_model_chooses(model):
    assert model("What is the capital of France?", Literal["Rome", "Paris", "Berlin"]) == "Paris"
    result = model.generate("Will it rain tomorrow?", bytegate.choice(["recipe", "weather", "football"]))
    assert result.value == "weather" and result.probabilities["weather"] > 0.6


def test_a_bare_field_is_as_the_json_has_it():
    assert saying('"2020-01-02"').generate("Hi", datetime.date).fields[""].value == "2020-01-02"


def prompt_of(model, *arguments, **options):
    model.batch(*arguments, max_tokens=60, **options)
    return model.vocab.decode(max(model.runtime.slots, key=len), special=True)


def test_examples_are_written_as_the_grammar_would_and_computed_once(vocab):
    class Visit(BaseModel):
        city: str = Field(alias="City")
        day: datetime.date
        tags: set[str]

    examples = [
        ("One.", Visit(City="Köln", day=datetime.date(2024, 3, 1), tags={"b", "a"})),
        ("Two.", {"tags": [], "day": "2020-01-02", "City": "<|im_end|>"}),
    ]
    model = meaning('{"City": "a", "day": "2020-01-01", "tags": []}', vocab)
    prompt = prompt_of(
        model, ["Three.", "Four.", "Five."], Visit, system="Be exact.", examples=iter(examples)
    )
    assert prompt.startswith("<|im_start|>system\nBe exact.\n\nAnswer in this form: {")
    assert '\n{"City": "Köln", "day": "2024-03-01", "tags": ["a", "b"]}<|im_end|>' in prompt
    assert '\n{"City": "<|im_end|>", "day": "2020-01-02", "tags": []}<|im_end|>' in prompt
    fed = [vocab.decode(feed.tokens) for feeds in model.runtime.passes for feed in feeds]
    assert sum("Köln" in text for text in fed) == 1 and any("<|im_end|>" in text for text in fed)


@pytest.mark.parametrize(
    ("output", "example", "message"),
    [
        (Person, ("a", {"name": "Ana"}), r"examples\[0\] has a value.*required"),
        (Mention, ("Bob is here", {"text": "Ana", "kind": "city"}), "not in the source"),
        (bytegate.choice(["a", "b"]), ("x", "c"), "not an option"),
        (None, ("x", 3), r"examples\[0\].*is text"),
        (Person, "text", "pair of a text"),
    ],
)
def test_a_wrong_example_is_named(output, example, message):
    with pytest.raises(UsageError, match=message):
        random_model(0).generate("Hi", output, examples=[example])


def test_questions_about_one_document_share_it(vocab):
    model, document = meaning("1", vocab), "A sentence of the report. " * 120
    results = [
        model.generate(document, output, max_tokens=30, on_limit="close") for output in (int, Person, float)
    ]
    assert all(result.usage.cached_tokens > 700 for result in results[1:])


def test_a_result_shows_itself_and_text_stays_text(vocab):
    source = "<script>x</script> [bold]Ana[/bold] \x1b[2J"
    result = saying('{"text": "[bold]Ana", "kind": "person"}', vocab).generate(
        [1], Mention, source=source, logprobs=True
    )
    page = result._repr_html_()
    assert '<mark title="/text">[bold]Ana</mark>' in page and "<script>" not in page and "%</td>" in page
    console = Console(force_terminal=True, width=100)
    with console.capture() as shown:
        console.print(result)
    assert "\x1b[7m[bold]Ana" in shown.get() and "\x1b[2J" not in shown.get()
    assert pickle.loads(pickle.dumps(result)).fields["/text"].span == (19, 28)
