"""`/v1/completions`, and the tokenizer's endpoints that evaluation harnesses use with it."""

import json

import numpy as np
import pytest

import bytegate
from bytegate.matching.sampling import log_softmax
from scripted import random_model
from wire_support import chat_vocab, endless, prompt_of, speaker

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # So the SDK calls this API.


def complete(model, prompt="Q:", **request):
    return bytegate.openai_client(model).completions.create(model="local", prompt=prompt, **request)


def both(model, **request):
    """The choices, which must be the same whole and as the chunks add up."""
    whole = complete(model, **request).to_dict()["choices"]
    chunks = complete(model, stream=True, **request)
    parts = [choice for chunk in chunks for choice in chunk.to_dict()["choices"]]
    for choice in whole:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert [part["finish_reason"] for part in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        for column, cells in (choice["logprobs"] or {}).items():
            assert [cell for part in own for cell in part["logprobs"][column]] == cells
    return whole


def test_a_prompt_goes_through_no_template():
    model = speaker("one two, three")
    [choice] = both(model, prompt="<|turn|>Q:", stop=",")
    assert (choice["text"], choice["finish_reason"], choice["logprobs"]) == ("one two", "stop", None)
    assert prompt_of(model) == "<|turn|>Q:"
    assert [(c["text"], c["finish_reason"]) for c in both(model, max_tokens=3, echo=True)] == [
        ("Q:one", "length")
    ]


@pytest.mark.parametrize(
    "body", [{"guided_regex": "7"}, {"json_schema": {"const": 7}}, {"grammar": 'root ::= "7"'}]
)
def test_constraints_are_enforced(body):
    assert both(speaker("Sure!"), extra_body=body)[0]["text"] == "7"


@pytest.mark.parametrize("prompts", [["A", "BB", "CCC"], [[65], [66, 66], [67, 67, 67]]])
def test_each_of_several_prompts_gets_n_choices_in_order(prompts):
    request = {"prompt": prompts, "n": 2, "max_tokens": 1, "echo": True}
    assert [choice["text"] for choice in both(endless(), **request)] == [
        "Aa",
        "Aa",
        "BBa",
        "BBa",
        "CCCa",
        "CCCa",
    ]
    usage = complete(endless(), **request).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (6, 6)


@pytest.mark.parametrize("options", [{}, {"n_batch": 7, "n_slots": 2}, {"can_trim": False}])
@pytest.mark.parametrize("length", [1, 2, 32, 33, 100])
def test_the_prompts_logprobs_are_the_models_own(length, options):
    model = random_model(1, chat_vocab(), **options)
    prompts = np.random.default_rng(0).integers(97, 123, (3, length)).tolist()
    for ids, choice in zip(
        prompts, both(model, prompt=prompts, echo=True, logprobs=2, max_tokens=0), strict=True
    ):
        rows = [log_softmax(np.float32(model.runtime.score(ids[:end]))) for end in range(1, length)]
        odds = choice["logprobs"]
        assert (choice["text"], odds["tokens"]) == (bytes(ids).decode(), [*map(chr, ids)])
        assert (odds["token_logprobs"][0], odds["top_logprobs"][0]) == (None, None)
        assert odds["token_logprobs"][1:] == pytest.approx([r[i] for r, i in zip(rows, ids[1:], strict=True)])
        assert [max(top.values()) for top in odds["top_logprobs"][1:]] == pytest.approx([*map(max, rows)])
        assert odds["text_offset"] == [*range(length)]


def test_a_start_that_was_just_scored_is_not_read_again():
    def odds(client, prompt, logprobs):
        request = {"prompt": prompt, "echo": True, "logprobs": logprobs, "max_tokens": 0}
        return client.completions.create(model="local", **request).choices[0].logprobs

    model, question = random_model(1, chat_vocab()), "Is it? " * 10
    client, fed = bytegate.openai_client(model), []
    for ending, logprobs in ("yes", 1), ("no", 1), ("n", 1), ("no", 2):
        model.runtime.passes.clear()
        fresh = bytegate.openai_client(random_model(1, chat_vocab()))
        assert odds(client, question + ending, logprobs) == odds(fresh, question + ending, logprobs)
        fed.append(sum(len(feed.tokens) for feeds in model.runtime.passes for feed in feeds))
    assert fed == [73, 3, 1, 72]


@pytest.mark.parametrize(("said", "last"), [("a", "a"), ("", "<stop>"), ("é", r"bytes:\xc3")])
def test_one_token_more_is_always_one_entry_more(said, last):
    """Harnesses cut the last entry off, whatever it is."""
    [choice] = both(speaker(said), prompt=[*b"Q:"], echo=True, logprobs=1, max_tokens=1)
    assert choice["logprobs"]["tokens"] == ["Q", ":", last]


def test_offsets_count_characters():
    [choice] = both(speaker("éa"), prompt="雨:", echo=True, logprobs=0)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("雨:éa", [0, 0, 0, 1, 2, 2, 3])
    assert both(speaker("éa"), prompt="雨:", logprobs=0)[0]["logprobs"]["text_offset"] == [2, 2, 3]


def test_a_real_model_scores_a_text_as_it_would_have_written_it(model):
    *_, last = model.start(model.vocab.tokenize("One, two, three,"), logprobs=True, max_tokens=4)
    written = last.result
    ids = model.vocab.tokenize("One, two, three,") + written.tokens
    odds = complete(model, ids, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs
    assert odds.tokens[-4:] == [" four", ",", " five", ","]
    assert odds.token_logprobs[-4:] == pytest.approx([step.logprob for step in written.steps], abs=0.1)


@pytest.mark.parametrize(
    "body",
    [
        *({"prompt": prompt} for prompt in (None, [], [[]], ["a", 1], [True], {"a": 1})),
        {"suffix": "b"},
        {"best_of": 3},
        {"echo": "yes"},
        {"max_tokens": 0},
        {"logprobs": -1},
        {"messages": [{}]},
    ],
)
def test_a_bad_request_is_a_400(body):
    with pytest.raises(openai.BadRequestError, match=next(iter(body))):
        complete(speaker("ok"), extra_body=body)


def test_the_tokenizer_gives_the_ids_that_a_prompt_gets(model):
    client, text = bytegate.openai_client(model)._client, "Hé<|im_end|>"
    url = "http://bytegate.invalid"
    assert client.get(f"{url}/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    tokens = client.post(f"{url}/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens == model.start(text, raw=True).prompt
    assert client.post(f"{url}/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    for path, body in [
        ("tokenize", {}),
        ("tokenize", {"prompt": "\ud800"}),
        ("detokenize", {"tokens": [-1]}),
    ]:
        assert client.post(f"{url}/{path}", content=json.dumps(body)).status_code == 400
