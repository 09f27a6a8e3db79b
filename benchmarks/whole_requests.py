"""Whole requests, prompts included: bytegate beside every peer that runs on llama.cpp."""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import quantiles

import jsonschema

import bytegate
import workloads
from convert_model import cached_gguf
from passes import Costs
from timing import print_table

HERE = Path(__file__).parent
NAMES = {
    "bytegate": "bytegate",
    "no_speculation": "`speculate=False`",
    "built_in": "llama-cpp-python's grammar",
    "llguidance": "llguidance",
    "outlines": "outlines",
    "guidance": "guidance",
    "server": "llama-server",
    "ngram_server": "llama-server, n-grams",
}
WARM_UPS = 2


def singly(tasks):
    return [[task] for task in tasks]


def in_sixteens(tasks):
    return [tasks[:1], tasks[1:2], tasks[2:18], tasks[18:34]]


WORKLOADS = {
    "record": lambda: singly(workloads.record_tasks(14)),
    "paragraph": lambda: singly(workloads.paragraph_tasks(6)),
    "unseen": lambda: singly(workloads.unseen_tasks(7)),
    "call": lambda: singly(workloads.call_tasks(8)),
    "choice": lambda: singly(workloads.label_tasks(14)),
    "receipt": lambda: singly(workloads.receipt_tasks(6)),
    "slots": lambda: singly(workloads.slot_tasks(10)),
    "bfcl": lambda: singly(workloads.bfcl_tasks(10)),
    "conversation": lambda: singly(workloads.conversation_tasks(8)),
    "batch": lambda: in_sixteens(list(workloads.record_tasks(60))[20:]),
}


class Race:
    """A process for each library. They take turns at each request, and only one runs at a time."""

    def __init__(self, stack, path, threads, names):
        vocab = bytegate.Vocabulary.load(path)
        self.format, self.workers = bytegate.ChatFormat(vocab.chat_template, vocab), {}
        for name in names:
            python = HERE.parent / ".venv-guidance/bin/python" if name == "guidance" else sys.executable
            command = [python, HERE / "contenders.py", name, path, str(threads)]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self.workers[name] = stack.enter_context(worker)
            worker.stdout.readline()

    def request(self, text, schema, tool=None):
        ids = self.format.render(text, tools=[tool]) if tool else self.format.render(text, output=schema)
        if tool:  # The peers read the start of the call with the prompt, and write only its arguments.
            ids += self.format.vocab.encode(self.opening(tool), special=True)
        prompt = self.format.vocab.decode(ids, special=True)
        return {"text": text, "ids": ids, "prompt": prompt, "schema": json.dumps(schema), "tool": tool}

    def opening(self, tool):
        """A call of `tool` up to its arguments, as the template writes one."""
        call = {"id": "call00000", "type": "function", "function": {"name": tool["name"], "arguments": "{}"}}
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Done."})
        before, after = (self.format.render(part, tools=[tool]) for part in (messages[:1], messages))
        return self.format.vocab.decode(after[len(before) :], special=True).partition("{}")[0]

    def run(self, tasks):
        requests, outcomes = [self.request(*task) for task in tasks], {}
        for name, worker in self.workers.items():
            print(json.dumps(requests), file=worker.stdin, flush=True)
            outcome = outcomes[name] = json.loads(worker.stdout.readline())
            outcome["valid"] = [
                is_valid(text, task[1]) for text, task in zip(outcome["texts"], tasks, strict=True)
            ]
        outcomes["bytegate"]["prompts"] = [request["ids"] for request in requests]
        return outcomes


def is_valid(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def floor(rounds, vocab, costs):
    """Seconds if every draft were right: each token that is not cached, in one pass with all its logits."""
    seconds, before = 0, []
    for index, outcome in enumerate(rounds):
        tokens = written = 0
        for ids, text in zip(outcome["prompts"], outcome["texts"], strict=True):
            cached = next(
                (i for i, (a, b) in enumerate(zip(ids, before, strict=False)) if a != b), len(before)
            )
            tokens, written, before = tokens + len(ids) - cached, written + len(vocab.encode(text)), ids
        seconds += (index >= WARM_UPS) * costs.of(tokens + written, written // 2)
    return seconds


def report(title, rounds, least):
    rows, total = [], sum(outcomes["bytegate"]["seconds"] for outcomes in rounds)
    for name in rounds[0]:
        runs = [outcomes[name] for outcomes in rounds]
        ratios = [outcomes[name]["seconds"] / outcomes["bytegate"]["seconds"] for outcomes in rounds]
        low, _, high = quantiles(ratios, method="inclusive")
        seconds, valid = sum(run["seconds"] for run in runs), [flag for run in runs for flag in run["valid"]]
        counts = (sum(run.get(key, 0) for run in runs) / len(valid) for key in ("passes", "tokens"))
        inside = sum(run.get("model_seconds", 0) for run in runs)
        rows.append(
            [
                NAMES[name],
                f"{seconds / len(runs):.2f} s",
                f"{seconds / total:.2f}x ({low:.2f} to {high:.2f})" * (name != "bytegate"),
                f"{seconds / least:.2f}x",
                f"{1 - inside / seconds:.1%}" * bool(inside),
                *(f"{count:.0f}" * bool(count) for count in counts),
                f"{sum(len(text) for run in runs for text in run['texts']) / len(valid):.0f}",
                f"{sum(valid)}/{len(valid)}",
            ]
        )
    header = [
        "Library",
        "Time",
        "Over bytegate's",
        "Over the floor",
        "Outside the model",
        "Passes",
        "Tokens fed",
    ]
    print_table(title, [*header, "Characters", "Valid"], rows)


def compare(path, threads, chosen=tuple(WORKLOADS), names=tuple(NAMES)):
    costs = Costs(path, threads)
    with ExitStack() as stack:
        race = Race(stack, path, threads, names)
        for workload in chosen:
            rounds = [race.run(group) for group in WORKLOADS[workload]()]
            least = floor([outcomes["bytegate"] for outcomes in rounds], race.format.vocab, costs)
            report(f"{Path(path).stem}, threads: {threads}, {workload}", rounds[WARM_UPS:], least)


def main():
    for_agents = ["bfcl", "conversation"]  # Granite has a tool syntax of its own.
    others = [name for name in WORKLOADS if name not in for_agents]
    compare(cached_gguf("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_0"), 2, others)
    compare(workloads.family_gguf("Granite"), 2, for_agents)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a GGUF file, in place of the whole set")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS))
    parser.add_argument("--libraries", nargs="+", default=list(NAMES))
    given = parser.parse_args()
    if given.model:
        compare(given.model, given.threads, given.workloads, given.libraries)
    else:
        main()
