"""Log-probabilities on the wire are `Model`'s own, for the tokens of the text alone."""

import pytest

import bytegate
from scripted import saying
from templates import format_for
from wire_support import ADD, ASK, BOOLEAN, CALL_ADD, create, speaker, strict_client

pytest.importorskip("openai")


def odds(entries):
    """As one flat list, which `approx` can compare."""
    return [
        part
        for entry in entries
        for each in (entry, *entry["top_logprobs"])
        for part in (bytes(each["bytes"]), each["logprob"])
    ]


def odds_of(result, vocab):
    pairs = (pair for step in result.steps for pair in ((step.token, step.logprob), *step.top))
    return pytest.approx([part for token, logprob in pairs for part in (vocab[token], logprob)], abs=1e-4)


def every_way(model, tools=(), **extra):
    """The entries from both APIs, whole and streamed."""
    request = {"top_logprobs": 2, "extra_body": extra}
    chat = request | {"logprobs": True, "tools": tools}
    yield create(model, **chat).to_dict()["choices"][0]["logprobs"]["content"]
    parts = [chunk.to_dict()["choices"][0]["logprobs"] for chunk in create(model, stream=True, **chat)]
    yield [entry for part in parts if part for entry in part["content"]]
    request |= {"model": "local", "input": ASK, "include": ["message.output_text.logprobs"]}
    request["tools"] = [{"type": "function", **tool["function"]} for tool in tools]
    output = strict_client(model).responses.create(**request).to_dict()["output"]
    yield next(item for item in output if item["type"] == "message")["content"][0]["logprobs"]
    events = strict_client(model).responses.create(stream=True, **request)
    yield [
        entry for e in events if e.type == "response.output_text.delta" for entry in e.to_dict()["logprobs"]
    ]


def test_they_equal_the_models_own():
    model = speaker("Sí, 雨.")
    expected = odds_of(model.generate(ASK, logprobs=True, top_logprobs=2), model.vocab)
    assert [odds(entries) for entries in every_way(model)] == [expected] * 4
    assert create(model).choices[0].logprobs is None


@pytest.mark.parametrize(
    ("said", "extra", "text"),
    [
        (f"<think>a</think>\n\na\n{CALL_ADD}", {"tools": [ADD]}, "a"),
        ("<think>1</think>12", {"tools": [ADD], "json_schema": {"enum": [12, 130]}}, "12"),
        ("a.b.STOP c", {"stop": ".S"}, "a.b"),
    ],
)
def test_only_the_text_has_them(said, extra, text):
    for entries in every_way(speaker(said), **extra):
        assert "".join(entry["token"] for entry in entries) == text


@pytest.mark.parametrize(("max_tokens", "text"), [(1, ""), (2, ""), (4, "雨"), (5, "雨")])
def test_part_of_a_character_has_them(max_tokens, text):
    for entries in every_way(speaker("雨雪"), max_tokens=max_tokens):
        assert [bytes(entry["bytes"]) for entry in entries] == [
            bytes([b]) for b in "雨雪".encode()[:max_tokens]
        ]
        assert entries[0]["token"] == r"\xe9"
    assert create(speaker("雨雪"), max_tokens=max_tokens).choices[0].message.content == text


def test_a_header_that_spells_the_text_is_not_taken_for_it():
    source = "{% for m in messages %}{{ m.role }}:{{ '<|on|>final<|go|>' * (m.role == 'assistant') }}"
    chat = format_for(source + "{{ m.content }}</s>{% endfor %}{{ 'assistant:' * add_generation_prompt }}")
    model = saying("<|on|>final<|go|>a", chat.vocab, chat.template)
    score = model.runtime.score
    model.runtime.score = lambda ids: score(ids) * len(ids) / 100  # So that no two steps are as likely.
    expected = pytest.approx([model.generate(ASK, logprobs=True).steps[-1].logprob])
    assert [[entry["logprob"] for entry in entries] for entries in every_way(model)] == [expected] * 4


def test_a_llama_gives_them_without_logits_all(llm):
    model, llm = bytegate.load(llm), bytegate.attach(llm)
    request = {"response_format": BOOLEAN, "logprobs": True, "top_logprobs": 2, "temperature": 0}
    expected = odds_of(model.generate(ASK, bool, top_logprobs=2), model.vocab)
    llm.reset()
    assert odds(llm.create_chat_completion(ASK, **request)["choices"][0]["logprobs"]["content"]) == expected

    prompt, request = "One, two, three,", {"logprobs": 1, "temperature": 0, "max_tokens": 9, "stop": " six"}
    steps = model.generate(prompt, raw=True, logprobs=True, stop=" six").steps[:4]
    whole = llm(prompt, **request)["choices"][0]["logprobs"]
    assert (whole["tokens"], whole["text_offset"]) == ([" four", ",", " five", ","], [16, 21, 22, 27])
    assert whole["token_logprobs"] == pytest.approx([step.logprob for step in steps], abs=0.1)
    assert whole["top_logprobs"][0] == {" four": whole["token_logprobs"][0]}
    parts = [chunk["choices"][0]["logprobs"] for chunk in llm(prompt, stream=True, **request)]
    assert [offset for part in parts if part for offset in part["text_offset"]] == whole["text_offset"]


@pytest.mark.parametrize("stream", [False, True])
def test_white_space_before_an_answer_that_could_have_been_a_call_has_no_entry(stream):
    request = {"tools": [ADD], "response_format": BOOLEAN, "logprobs": True, "stream": stream}
    reply = create(speaker("\n\ntrue"), **request)
    odds = [part.choices[0].logprobs for part in (reply if stream else [reply])]
    assert "".join(entry.token for each in odds if each for entry in each.content) == "true"
