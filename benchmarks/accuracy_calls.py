"""Right tool calls from a model whose template has no tools, and plain answers once a tool has run.

All are greedy. As in BFCL, a case is right if the calls are the expected ones in any order, with strings
compared without case, spaces or punctuation. An error or an empty reply counts as wrong.
"""

import argparse
import json
import re
from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import permutations

import llama_cpp
import openai

import bytegate
from convert_model import cached_gguf
from llama_server import llama_server
from timing import print_table
from workloads import answers

MAX_TOKENS = 300
KINDS = {
    "simple_python": "One call",
    "multiple": "One call",
    "parallel": "Several",
    "irrelevance": "None fits",
}


def tool(name, description, /, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": [*types]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


# BFCL has no small talk, hints or results. These cases are model-labelled, and no wording was tuned on them.
DESK = [
    tool("stock_price", "The latest price of a share.", ticker="string"),
    tool("find_booking", "Finds the number of a guest's booking.", guest="string"),
    tool("get_room", "The room of a booking.", booking="integer"),
    tool(
        "convert", "Converts an amount of dollars to another currency.", dollars="number", currency="string"
    ),
    tool("local_time", "The time in a city.", city="string"),
]
# A request, the call that it needs, the result, and the fact that an answer must hold.
RESULTS = [
    ("What does AAPL trade at?", "stock_price", ["AAPL"], "231.4", "231.4"),
    ("Get me the price of MSFT.", "stock_price", ["MSFT"], '{"price": 418, "currency": "USD"}', "418"),
    ("How much is one NVDA share?", "stock_price", ["NVDA"], "127 dollars", "127"),
    ("price of IBM please", "stock_price", ["IBM"], '{"ticker": "IBM", "last": 264.9}', "264.9"),
    ("Find the booking of Lena Fischer.", "find_booking", ["Lena Fischer"], "7731", "7731"),
    ("What is Sam's booking number?", "find_booking", ["Sam"], '{"booking": 904}', "904"),
    ("Does Priya Nair have a booking? Give its number.", "find_booking", ["Priya Nair"], "Booking 66", "66"),
    ("I need the booking number for Wei.", "find_booking", ["Wei"], "[518]", "518"),
    ("Which room is booking 12 in?", "get_room", [12], "Room 305", "305"),
    ("Look up the room of booking 880.", "get_room", [880], '{"room": "Lilac", "floor": 2}', "Lilac"),
    ("Booking 41: what room?", "get_room", [41], "17B", "17B"),
    ("Tell me the room for booking 9.", "get_room", [9], "the Garden Suite", "Garden"),
    ("Convert 50 dollars to euros.", "convert", [50, "EUR"], "46.2", "46.2"),
    ("How many yen is $3?", "convert", [3, "JPY"], '{"amount": 447, "currency": "JPY"}', "447"),
    ("What are 200 dollars in pounds?", "convert", [200, "GBP"], "158 GBP", "158"),
    ("Change 10 dollars into rupees.", "convert", [10, "INR"], "836", "836"),
    ("What time is it in Tokyo?", "local_time", ["Tokyo"], "09:42", "9:42"),
    ("Give me the local time in Lisbon.", "local_time", ["Lisbon"], '{"time": "11:15"}', "11:15"),
    ("Time in Denver?", "local_time", ["Denver"], "It is 4:05 pm.", "4:05"),
    ("Do you know the time in Nairobi?", "local_time", ["Nairobi"], "2025-03-02T10:30:00", "10:30"),
]
# The same, with the tool that must come next.
CHAINS = [
    ("Which room is Lena Fischer in?", "find_booking", ["Lena Fischer"], "7731", "get_room"),
    ("Find Sam's booking, and then its room.", "find_booking", ["Sam"], '{"booking": 904}', "get_room"),
    ("What is the room of the guest Wei?", "find_booking", ["Wei"], "Booking 518", "get_room"),
    ("What does one AAPL share cost in euros?", "stock_price", ["AAPL"], "231 dollars", "convert"),
    ("Get the price of IBM and convert it to yen.", "stock_price", ["IBM"], "264", "convert"),
    ("Tell me the time in Oslo and the price of MSFT.", "local_time", ["Oslo"], "09:42", "stock_price"),
]
HINTS = {
    "Is it too late to phone my aunt in Sydney?": "local_time",
    "are the shops in rome open yet": "local_time",
    "How is my TSLA doing?": "stock_price",
    "I have 80 dollars and I am off to Mexico. What will I get?": "convert",
    "Olga Petrova is at the desk and has lost her confirmation.": "find_booking",
    "Where do I send the bags for booking 77?": "get_room",
}
SMALL_TALK = [
    "Hi there.",
    "Thank you!",
    "Who wrote Hamlet?",
    "Tell me a joke.",
    "Why is the sky blue?",
    "Bye.",
]


def desk_cases():
    """Each is a kind, messages, tools, and a check of the text and the calls."""

    def history(request, name, values, result):
        keys = next(each["function"] for each in DESK if each["function"]["name"] == name)["parameters"][
            "required"
        ]
        function = {"name": name, "arguments": json.dumps(dict(zip(keys, values, strict=True)))}
        return [
            {"role": "user", "content": request},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "1", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "1", "content": result},
        ]

    def says(fact):
        return lambda text, calls: not calls and fact in text and not re.search(r"[{<]|functions\.", text)

    def reaches(name):
        return lambda text, calls: name in dict(calls)

    for *turn, fact in RESULTS:
        yield "Answers after a result", history(*turn), DESK, says(fact)
    for *turn, name in CHAINS:
        yield "Goes on to the next tool", history(*turn), DESK, reaches(name)
    for request, name, *_ in RESULTS[::2]:
        yield "Calls when asked", [{"role": "user", "content": request}], DESK, reaches(name)
    for request, name in HINTS.items():
        yield "Calls on a hint", [{"role": "user", "content": request}], DESK, reaches(name)
    for request in SMALL_TALK:
        yield "Answers small talk", [{"role": "user", "content": request}], DESK, says("")


def bfcl_cases(part, count):
    def check(expected):
        return lambda text, calls: (
            len(calls) == len(expected)
            and any(
                all(
                    name in want and fits(given, want[name])
                    for (name, given), want in zip(order, expected, strict=True)
                )
                for order in permutations(calls)
            )
        )

    for case in answers("calls", part, count):
        yield KINDS[case["task"]], case["messages"], case["tools"], check(case["expected"])


def fits(value, wanted):
    """In `wanted`, an object lists the right values of each key, and "" if it may be left out."""
    if isinstance(wanted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= wanted.keys()
            and all(
                any(fits(value.get(key, ""), each) for each in options) for key, options in wanted.items()
            )
        )
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(fits, value, wanted))
    if isinstance(wanted, str) and isinstance(value, str):
        return re.sub(r"[ ,./\-_*^]", "", value).lower() == re.sub(r"[ ,./\-_*^]", "", wanted).lower()
    return value == wanted


@contextmanager
def with_bytegate(path, threads):
    with bytegate.load(path, n_threads=threads) as model:
        create = bytegate.openai_client(model).chat.completions.create
        yield lambda **request: create(**request).to_dict()


@contextmanager
def with_llama_cpp_python(path, threads):
    options = {"n_ctx": 4096, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    llm = llama_cpp.Llama(str(path), chat_format="chatml-function-calling", **options)
    yield llm.create_chat_completion
    llm.close()


@contextmanager
def with_llama_server(path, threads):
    with llama_server(path, "--jinja", threads=threads) as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).chat.completions.create
        yield lambda **request: create(**request).to_dict()


CONTENDERS = {
    "bytegate": with_bytegate,
    "llama-cpp-python": with_llama_cpp_python,
    "llama-server": with_llama_server,
}


def marks(create, cases, max_tokens, verbose):
    found = defaultdict(list)
    for kind, messages, tools, check in cases:
        said, is_right = None, False
        with suppress(ValueError, RuntimeError, KeyError, openai.APIError):
            request = {"messages": messages, "tools": tools, "tool_choice": "auto", "temperature": 0}
            said = create(model="local", max_tokens=max_tokens, **request)["choices"][0]["message"]
            calls = [call["function"] for call in said.get("tool_calls") or ()]
            calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
            is_right = bool(calls or said["content"]) and check(said["content"] or "", calls)
        found[kind].append(is_right)
        if verbose and not is_right:
            print(f"{kind}: {messages[0]['content']!r}\n  {said}", flush=True)
    return found


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a GGUF; by default SmolLM2-1.7B-Instruct as Q4_0")
    parser.add_argument("--cases", type=int, default=20, help="how many of BFCL's, up to 260")
    parser.add_argument("--part", choices=["tune", "report"], default="report")
    parser.add_argument("--only", choices=CONTENDERS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="print each wrong answer")
    options = parser.parse_args(arguments)
    path = options.model or cached_gguf("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_0")
    sets = {
        "BFCL": ([*bfcl_cases(options.part, options.cases)], MAX_TOKENS),
        "A hotel desk": ([*desk_cases()], 48),
    }
    found = {title: {} for title, (cases, _) in sets.items() if cases}
    for name in [options.only] if options.only else CONTENDERS:
        with CONTENDERS[name](path, options.threads) as create:
            for title, rows in found.items():
                rows[name] = marks(create, *sets[title], options.verbose)
    for title, rows in found.items():
        kinds = [*next(iter(rows.values()))]
        print_table(f"Tool calls: {title}", ["Library", *kinds, "All"], (row(*each) for each in rows.items()))


def row(name, by_kind):
    everything = [mark for each in by_kind.values() for mark in each]
    return (
        name,
        *(f"{sum(each)}/{len(each)}" for each in by_kind.values()),
        f"{sum(everything) / len(everything):.0%}",
    )


if __name__ == "__main__":
    main(None)
