"""Right answers on public data, for three families of model: with bytegate, a plain mask, and no mask.

All are greedy and do not reason.

- Plain mask: the best allowed token each time, after a prompt with a sketch. No lead-in, scoring or repair.
- No mask: after bytegate's prompt. The text counts if it begins with the option, or holds a JSON object.
- With --peers, llama-cpp-python's grammar and outlines too, with the schema in their prompt.
"""

import json
import re
from contextlib import suppress
from statistics import mean

import bytegate
from accuracy_common import CHOICES, cases_of, choice_of, options, pooled
from timing import print_table
from workloads import FAMILIES, family_gguf

MAX_TOKENS = 200
OWN = ["bytegate", "Plain mask", "No mask"]


def sample(kind, part, count):
    """Cases with an output and its schema. Those of one task come together, to share their prompts."""
    cases = sorted(cases_of(kind, part)[:count], key=lambda case: case["task"])
    if kind in CHOICES:
        return [case | {"output": choice_of(case), "schema": {"enum": case["labels"]}} for case in cases]
    return [case | {"output": case["schema"]} for case in cases]


def own_values(model, case):
    asked = {"system": case["system"], "thinking": False, "max_tokens": MAX_TOKENS}
    *_, ours = model.start(case["text"], case["output"], **asked)
    free = unmasked(model, ours.result.prompt_text, case)
    # A bias, even of nothing, turns off scoring and the lead-in.
    *_, plain = model.start(case["text"], case["output"], repair=False, logit_bias={0: 0}, **asked)
    values = [None if last.result.error else last.result.value for last in (ours, plain)]
    return dict(zip(OWN, [*values, free], strict=True))


def unmasked(model, prompt, case):
    text, is_choice = "", "labels" in case
    # As text, so that the model may begin its answer in the prompt's last token.
    for chunk in model.start(prompt, raw=True, max_tokens=12 if is_choice else MAX_TOKENS):
        text += chunk.text
        if is_choice and (word := re.match(r"\W*(\w+)\W", text + " " * bool(chunk.result))):
            said = {"yes": True, "no": False}.get(word[1].lower(), word[1])
            return next((each for each in case["labels"] if is_same(said, each)), None)
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return None


def peers(path, threads):
    """By name, a function from a case to a value."""
    import contenders

    llm, outlines = contenders.open_llama(str(path), threads), contenders.with_outlines(str(path), threads)
    vocab = bytegate.Vocabulary.load(path)
    render = bytegate.ChatFormat(vocab.chat_template, vocab).render

    def built_in(messages, schema):
        wanted = {"type": "json_object", "schema": schema}
        reply = llm.create_chat_completion(
            messages, response_format=wanted, temperature=0, max_tokens=MAX_TOKENS
        )
        return reply["choices"][0]["message"]["content"]

    def with_outlines(messages, schema):
        return outlines([{"ids": render(messages, thinking=False), "schema": json.dumps(schema)}])[0]

    def asked(write):
        def answer(case):
            system = f"{case['system'] or ''} Answer in JSON with this schema: {json.dumps(case['schema'])}"
            messages = [
                {"role": "system", "content": system.strip()},
                {"role": "user", "content": case["text"]},
            ]
            with suppress(ValueError):
                return json.loads(write(messages, case["schema"]))

        return answer

    return {"llama-cpp-python": asked(built_in), "outlines": asked(with_outlines)}


def is_same(found, expected):
    return str(found).strip().lower() == str(expected).lower()


def score(values, cases):
    """The share of right options, or else F1 over the fields that are not null."""
    reports = (
        bytegate.Report(
            [(case["text"], case["expected"])], [bytegate.Result(value=value)], case["output"], str.casefold
        )
        for value, case in zip(values, cases, strict=True)
    )
    total = pooled(reports)
    return total.accuracy if "labels" in cases[0] else total.f1


def rows(model, others, names, kinds, size, given):
    scores = {}
    for kind in kinds:
        cases = sample(kind, given.part, size if kind in CHOICES else size // 3)
        found = [
            own_values(model, case) | {name: peer(case) for name, peer in others.items()} for case in cases
        ]
        scores[kind] = [score([each[name] for each in found], cases) for name in names]
        yield [kind, len(cases), *(f"{each:.0%}" for each in scores[kind])]
    if choices := [scores[kind] for kind in CHOICES if kind in scores]:
        means = (f"{mean(each):.1%}" for each in zip(*choices, strict=True))
        yield [f"Mean of {len(choices)} kinds of choice", "", *means]


def main():
    parser = options(__doc__, [*FAMILIES])
    parser.add_argument("--kinds", nargs="+", help="by default all, but no fields for SmolLM3, which is slow")
    parser.add_argument("--size", type=int, help="texts of each kind of choice; fields get a third of that")
    parser.add_argument("--peers", action="store_true")
    given = parser.parse_args()
    for family in given.models:
        path, size = family_gguf(family), given.size or (24 if family == "SmolLM3" else 48)
        kinds = given.kinds or CHOICES + ["records", "slots"] * (family != "SmolLM3")
        others = peers(path, given.threads) if given.peers else {}
        names = [*OWN, *others]
        with bytegate.load(path, n_ctx=2048, n_threads=given.threads) as model:
            print_table(family, ["Kind", "Texts", *names], rows(model, others, names, kinds, size, given))


if __name__ == "__main__":
    main()
