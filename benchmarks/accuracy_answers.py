"""Right answers on labelled data: one of many labels, slots, records, and what confidence tells.

The peers get the same model and instruction, alone and with the schema in the prompt. All are greedy.
"""

import argparse
import json
import random
from functools import cache
from typing import Literal

import numpy as np

import bytegate
import contenders
from convert_model import cached_gguf
from timing import print_table
from workloads import answers

INSTRUCTIONS = {
    "labels": "Classify the intent of the message.",
    "many-labels": "Classify the intent of the message.",
    "slots": "Extract the fields from the text. Use null for what it does not say.",
    "records": "Extract the fields from the text. Use null for what it does not say.",
}
MAX_TOKENS = 250
# Model-labelled questions, to see that scoring options does not harm plain ones.
CAPITALS = """
France Paris, Italy Rome, Spain Madrid, Germany Berlin, Japan Tokyo, Egypt Cairo, Canada Ottawa,
Kenya Nairobi, Peru Lima, Norway Oslo, Greece Athens, Cuba Havana, Austria Vienna, Poland Warsaw,
Ireland Dublin, Portugal Lisbon, Russia Moscow, China Beijing, Sweden Stockholm, Thailand Bangkok
"""
TRUTHS = """
Is ice cold?, Can birds fly?, Is the sun a star?, Do fish swim?, Is two an even number?,
Is Paris in France?, Do cows give milk?, Is sugar sweet?, Is a week longer than a day?, Do cats have tails?,
Is water wet?, Is snow white?, Are lemons sour?, Is an elephant bigger than a mouse?, Do bees make honey?
"""
FALSEHOODS = """
Is fire cold?, Can pigs fly?, Is the moon a star?, Do stones swim?, Is three an even number?,
Is Rome in Japan?, Do dogs lay eggs?, Is salt sweet?, Is an hour longer than a day?, Do snakes have legs?,
Is the sky green?, Is coal white?, Are bananas blue?, Is an ant bigger than a horse?, Do cows make honey?
"""


def questions():
    pairs, dice = [pair.split() for pair in CAPITALS.split(",")], random.Random(0)
    for country, city in pairs:
        cities = dice.sample([city, *dice.sample([other for _, other in pairs if other != city], 3)], 4)
        yield "capitals", f"What is the capital of {country}?", Literal[*cities], city
    for texts, truth in (TRUTHS, True), (FALSEHOODS, False):
        for text in map(str.strip, texts.split(",")):
            yield "bool", text, bool, truth
            yield "yes or no", text, bytegate.choice(["yes", "no"]), "yes" if truth else "no"


def quoted(schema):
    """The schema with each free string as a quote."""
    parts = schema["properties"].items()
    return schema | {
        "properties": {key: part if "enum" in part else part | {"format": "quote"} for key, part in parts}
    }


def ours(model, name, cases, output, shots=0, system=True):
    """The results, in the order of the cases. Examples come from the end of the half for tuning."""
    results = {}
    for task in dict.fromkeys(case["task"] for case in cases):
        rows = {index: case for index, case in enumerate(cases) if case["task"] == task}
        shown = [case for case in answers(name, "tune", 10**6)[::-1] if case["task"] == task][:shots]
        options = {"examples": [(case["text"], case["expected"]) for case in shown], "max_tokens": MAX_TOKENS}
        options |= {"system": INSTRUCTIONS[name] if system else None, "logprobs": "schema" in cases[0]}
        found = model.batch(
            [case["text"] for case in rows.values()], output(next(iter(rows.values()))), **options
        )
        results |= dict(zip(rows, found, strict=True))
    return [results[index] for index in range(len(cases))]


def peers(path, threads):
    """By name, a function from an instruction, a text and a schema to a value."""
    llm, outlines = contenders.open_llama(str(path), threads), contenders.with_outlines(str(path), threads)
    vocab = bytegate.Vocabulary.load(path)
    render = bytegate.ChatFormat(vocab.chat_template, vocab).render

    def built_in(messages, schema):
        wanted = {"type": "json_object", "schema": schema}
        reply = llm.create_chat_completion(
            messages, response_format=wanted, temperature=0, max_tokens=MAX_TOKENS
        )
        return reply["choices"][0]["message"]["content"]

    def asked(write, shows_schema):
        def answer(instruction, text, schema):
            instruction += f" Answer in JSON with this schema: {json.dumps(schema)}" * shows_schema
            try:
                return json.loads(
                    write(
                        [{"role": "system", "content": instruction}, {"role": "user", "content": text}],
                        schema,
                    )
                )
            except ValueError:
                return None

        return answer

    writers = {
        "llama-cpp-python": built_in,
        "outlines": lambda messages, schema: outlines(
            [{"ids": render(messages), "schema": json.dumps(schema)}]
        )[0],
    }
    return {
        name + ", schema in the prompt" * shows: asked(write, shows)
        for name, write in writers.items()
        for shows in (0, 1)
    }


def is_same(found, expected):
    return str(found).strip().lower() == str(expected).lower()


def f1(values, cases):
    """Over the fields that are not null."""
    pairs = [
        ((value or {}).get(key), wanted)
        for value, case in zip(values, cases, strict=True)
        for key, wanted in case["expected"].items()
    ]
    right = sum(wanted is not None and is_same(found, wanted) for found, wanted in pairs)
    return 2 * right / sum((found is not None) + (wanted is not None) for found, wanted in pairs)


def not_in_text(values, cases):
    found = [
        item in case["text"]
        for value, case in zip(values, cases, strict=True)
        for key, item in (value or {}).items()
        if isinstance(item, str) and "enum" not in case["schema"]["properties"].get(key, {})
    ]
    return f"{found.count(False)} of {len(found)}"


def auroc(pairs):
    """The odds that a right answer has more confidence than a wrong one."""
    right, wrong = (
        np.array([odds for odds, is_right in pairs if is_right == side]) for side in (True, False)
    )
    return (
        f"{((right[:, None] > wrong) + (right[:, None] == wrong) / 2).mean():.2f}"
        if len(right) and len(wrong)
        else ""
    )


def label_rows(model, name, cases, others):
    outputs = {
        "choice": lambda case: bytegate.choice(case["labels"]),
        "Literal": lambda case: Literal[*case["labels"]],
    }
    runs = [("choice", True, 0)] + [("Literal", True, 0), ("choice", False, 0)] * (name == "labels")
    for kind, system, shots in runs:
        results = ours(model, name, cases, outputs[kind], shots, system)
        pairs = [
            (r.probabilities[r.value], r.value == c["expected"]) for r, c in zip(results, cases, strict=True)
        ]
        label = f"bytegate, `{kind}`" + ", no instruction" * (not system)
        yield [label, f"{np.mean([is_right for _, is_right in pairs]):.0%}", auroc(pairs)]
    for peer, answer in others.items():
        right = [answer(INSTRUCTIONS[name], c["text"], {"enum": c["labels"]}) == c["expected"] for c in cases]
        yield [peer, f"{np.mean(right):.0%}", ""]


def field_rows(model, name, cases, others):
    runs = [("bytegate", dict, 0), ("bytegate, quotes", quoted, 0)]
    for label, change, shots in runs + [("bytegate, quotes, four examples", quoted, 4)] * (name == "slots"):
        results = ours(model, name, cases, lambda case, change=change: change(case["schema"]), shots)
        values = [None if result.error else result.value for result in results]
        pairs = [
            (field.confidence, is_same(field.value, case["expected"][pointer[1:]]))
            for result, case in zip(results, cases, strict=True)
            for pointer, field in result.fields.items()
        ]
        yield [label, f"{f1(values, cases):.2f}", not_in_text(values, cases), auroc(pairs)]
    for peer, answer in others.items():
        values = [answer(INSTRUCTIONS[name], case["text"], case["schema"]) for case in cases]
        yield [peer, f"{f1(values, cases):.2f}", not_in_text(values, cases), ""]


def question_rows(model):
    for kind in ("capitals", "bool", "yes or no"):
        _, texts, outputs, expected = zip(*(each for each in questions() if each[0] == kind), strict=True)
        # A bias turns scoring off.
        runs = (model.batch(texts, list(outputs), logit_bias=bias) for bias in (None, {0: 0}))
        yield [
            kind,
            *(
                f"{sum(r.value == e for r, e in zip(run, expected, strict=True))} of {len(texts)}"
                for run in runs
            ),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*INSTRUCTIONS, "questions"])
    parser.add_argument("--sizes", nargs="+", default=["1.7B", "360M"])
    parser.add_argument("--part", choices=["tune", "report"], default="report")
    parser.add_argument("--scale", type=float, default=1, help="of the sample: 150 labels and 40 of the rest")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    for size in given.sizes:
        path = cached_gguf(f"HuggingFaceTB/SmolLM2-{size}-Instruct", "Q4_0")
        others = cache(lambda path=path: {} if given.no_peers else peers(path, given.threads))
        with bytegate.load(path, n_threads=given.threads) as model:
            for name in given.sets:
                if name == "questions":
                    print_table(
                        f"SmolLM2-{size}, plain questions",
                        ["Kind", "Scored", "Token by token"],
                        question_rows(model),
                    )
                elif size == given.sizes[0] or name == "labels":
                    cases = answers(name, given.part, round((150 if name == "labels" else 40) * given.scale))
                    cases.sort(key=lambda case: case["task"])  # So that each library reuses its prompt.
                    rows, header = (
                        (field_rows, ["F1", "Values not in the text", "AUROC"])
                        if "schema" in cases[0]
                        else (label_rows, ["Right", "AUROC"])
                    )
                    print_table(
                        f"SmolLM2-{size}, {name}, {len(cases)} texts",
                        ["", *header],
                        rows(model, name, cases, others()),
                    )


if __name__ == "__main__":
    main()
