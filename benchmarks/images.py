"""Typed values from scanned receipts, beside llama-server with the same files, schema, question and threads.

    python benchmarks/images.py [fields] [timings] [--edge PIXELS] [--threads N]

The model is SmolVLM-256M. The scans and their labels are from ICDAR 2019 SROIE.
"""

import argparse
import base64
import json
import re
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from urllib.request import Request, urlopen

import bytegate
from convert_model import cached_vision_model
from llama_server import llama_server
from timing import print_table, ratio, spread
from workloads import CORPUS, answers

SCANS = sorted((CORPUS.parent / "answers" / "receipts").glob("*.jpg"))
FIELDS = ["company", "date", "address", "total"]
QUESTION = "Give the company, date, address and total on this receipt as JSON."
MAX_TOKENS = 200


def record(*keys):
    properties = {key: {"type": "string", "maxLength": 120} for key in keys}
    return {"type": "object", "properties": properties, "required": [*keys], "additionalProperties": False}


@contextmanager
def contenders(edge, threads):
    """Functions from a scan, a question and a schema to a dict, which is empty if the answer was cut off."""
    folder = cached_vision_model(edge=edge)
    server = llama_server(folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", slots=4, threads=threads)

    def ours(scan, question, schema):
        try:
            return model([scan, question], schema, max_tokens=MAX_TOKENS)
        except bytegate.Truncated:
            return {}

    def theirs(scan, question, schema):
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(scan.read_bytes()).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
        body = {
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": MAX_TOKENS,
        }
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        request = Request(
            f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urlopen(request) as response:
            [choice] = json.load(response)["choices"]
        return json.loads(choice["message"]["content"]) if choice["finish_reason"] == "stop" else {}

    with server as url, bytegate.load(folder, n_threads=threads) as model:
        assert model.reads_images  # The server has opened its projector too.
        yield {"bytegate": ours, "llama-server": theirs}


def labels():
    return {
        case["id"]: case["expected"]
        for part in ("tune", "report")
        for case in answers("receipts", part, 10**6)
    }


def is_right(key, value, label):
    """Letter case, spaces and punctuation aside, and for a total its currency."""
    kept = r"[\d.]" if key == "total" else r"[^\W_]"
    return re.findall(kept, value.casefold()) == re.findall(kept, label.casefold())


def fields(asks):
    expected, rows = labels(), []
    for name, ask in asks.items():
        right, start = Counter(), time.perf_counter()
        for scan in SCANS:
            value = ask(scan, QUESTION, record(*FIELDS))
            right.update(key for key in value if is_right(key, value[key], expected[scan.stem][key]))
        seconds = time.perf_counter() - start
        rows.append([name, *(right[key] for key in FIELDS), right.total(), f"{seconds:.0f} s"])
    print_table(f"Fields right on {len(SCANS)} scans", ["", *FIELDS, "All", "Time"], rows)


def timings(asks, count=3):
    """Three questions about each scan in turn, and then each question about several other scans in turn."""
    questions = [(f"What is the {key} on this receipt?", record(key)) for key in ("total", "date", "company")]
    seconds = defaultdict(lambda: defaultdict(list))

    def timed(name, scan, question):
        start = time.perf_counter()
        asks[name](scan, *question)
        return time.perf_counter() - start

    for scan in SCANS[:count]:
        for name in asks:
            each = [timed(name, scan, question) for question in questions]
            seconds["The first question"][name].append(each[0])
            seconds["The second question"][name].append(each[1])
            seconds["Three questions, scan by scan"][name].append(sum(each))
    for name in asks:
        others = SCANS[count : 2 * count]
        each = [[timed(name, scan, question) for scan in others] for question in questions]
        seconds["Three questions, question by question"][name] = [*map(sum, zip(*each, strict=True))]
    print_table(
        f"Time for a scan, of {count}",
        ["", *asks, "Their time against ours"],
        (
            [title, *map(spread, each.values()), ratio(each["llama-server"], each["bytegate"])]
            for title, each in seconds.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["fields", "timings"])
    parser.add_argument("--edge", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    for part in given.parts:
        with contenders(given.edge, given.threads) as asks:
            {"fields": fields, "timings": timings}[part](asks)
