"""Right tool calls: bytegate, llama-server, and the model with no mask on bytegate's prompt.

All are greedy, with thinking off. As in BFCL, a case is right if the calls are the expected ones in any
order, with strings compared without case, spaces or punctuation. An error, a call that is no JSON or an
empty reply counts as wrong.
"""

import json
import re
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import permutations
from pathlib import Path

import openai

import accuracy_common
import bytegate
from llama_server import llama_server
from timing import print_table
from workloads import answers, family_gguf

CASES = {"Granite": 40, "SmolLM3": 6}  # As many as each answers in about five minutes on two cores.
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


def through_client(client, messages, tools):
    """The reply's text, and each call's name and arguments."""
    said = client.chat.completions.create(
        model="local",
        messages=messages,
        tools=tools,
        temperature=0,
        max_tokens=MAX_TOKENS,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    calls = [call.function for call in said.choices[0].message.tool_calls or ()]
    return said.choices[0].message.content or "", [(call.name, json.loads(call.arguments)) for call in calls]


def unmasked(model, messages, tools):
    """For models that write JSON after `<tool_call>`. The reading is lenient: it needs no closing tag."""
    prompt = model.chat_format.render(messages, tools=tools, thinking=False)
    markers = [f"<[{token}]>" for token in set(model.vocab.markers.values()) - set(model.vocab.eos_ids)]
    anything = bytegate.lark(f"start: ({' | '.join(['/(?s:.+)/', *markers])})*")
    *_, last = model.start(prompt, anything, max_tokens=MAX_TOKENS)  # As on the wire, it may be cut off.
    text, *parts = last.result.text.split("<tool_call>")
    calls = []
    for part in parts:
        found = json.JSONDecoder().raw_decode(part.strip())[0]
        for call in found if isinstance(found, list) else [found]:
            arguments = call["arguments"]
            calls.append((call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    return text, calls


@contextmanager
def in_process(path, threads):
    """These two take turns, so that each prompt is read once."""
    with bytegate.load(path, n_ctx=4096, n_threads=threads) as model:
        yield {
            "bytegate": partial(through_client, bytegate.openai_client(model)),
            "No mask": partial(unmasked, model),
        }


@contextmanager
def with_llama_server(path, threads):
    with llama_server(path, "--jinja", threads=threads, n_ctx=4096) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=None)
        yield {"llama-server": partial(through_client, client)}


HOSTS = {"bytegate": in_process, "llama-server": with_llama_server}


class Replies:
    """Each is appended to a file as it comes, if there is one, and a later run asks only for the rest."""

    def __init__(self, path):
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._path, self._known = path, {json.dumps(key): reply for key, reply in map(json.loads, lines)}

    def get(self, key, ask):
        if json.dumps(key) in self._known:
            return self._known[json.dumps(key)]
        try:
            text, calls = ask()
            reply = {"text": text, "calls": calls}
        except (ValueError, KeyError, TypeError, bytegate.GenerationError, openai.APIStatusError) as error:
            reply = {"text": "", "calls": [], "error": repr(error)}
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps([key, reply]), file=file)
        return reply


def marks(path, cases, options):
    """For each contender and each kind of case, which were right."""
    found, replies = defaultdict(lambda: defaultdict(list)), Replies(options.replies)
    for host in [options.only] if options.only else HOSTS:
        with HOSTS[host](path, options.threads) as contenders:
            for kind, messages, tools, check in cases:
                for name, ask in contenders.items():
                    reply = replies.get([path.name, name, messages], partial(ask, messages, tools))
                    text, calls = reply["text"], reply["calls"]
                    is_right = bool(calls or text.strip()) and check(text, calls)
                    found[name][kind].append(is_right)
                    if options.verbose and not is_right:
                        print(f"{name}, {kind}: {messages[0]['content']!r}\n  {reply}", flush=True)
    return found


def main(arguments=()):
    parser = accuracy_common.options(__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF; by default Granite and then SmolLM3")
    parser.add_argument("--cases", type=int, help="how many of BFCL's, up to 260")
    parser.add_argument("--desk", action="store_true", help="results, chains and small talk in BFCL's place")
    parser.add_argument("--only", choices=HOSTS)
    parser.add_argument("--replies", type=Path, help="a file that keeps the replies, so a run can go on")
    parser.add_argument("--verbose", action="store_true", help="print each wrong answer")
    options = parser.parse_args(arguments)
    usual = ((family_gguf(family), count) for family, count in CASES.items())
    for path, count in [(options.model, 40)] if options.model else usual:
        cases = [*(desk_cases() if options.desk else bfcl_cases(options.part, options.cases or count))]
        found = marks(path, cases, options)
        header = ["Right", *dict.fromkeys(kind for kind, *_ in cases), "All"]
        title = f"Tool calls: {'a hotel desk' if options.desk else 'BFCL'}, {path.stem}"
        print_table(title, header, (row(*each) for each in found.items()))


def row(name, by_kind):
    everything = [mark for each in by_kind.values() for mark in each]
    return (
        name,
        *(f"{sum(each)}/{len(each)}" for each in by_kind.values()),
        f"{sum(everything)}/{len(everything)} ({sum(everything) / len(everything):.0%})",
    )


if __name__ == "__main__":
    main(None)
