"""Extraction tasks. The texts are put together at random, so that no request repeats an earlier one."""

import json
import lzma
import random
from pathlib import Path

from convert_model import GRANITE_REPO, cached_gguf

CORPUS = Path(__file__).parents[2] / "shared" / "corpus" / "maskbench.jsonl.xz"
FAMILIES = {
    "Granite": (GRANITE_REPO, "Q8_0"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-360M-Instruct", "Q8_0"),
    "SmolLM3": ("HuggingFaceTB/SmolLM3-3B", "Q4_0"),
}

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
NAMES = ["Ana Lopez", "Tom Becker", "Priya Nair", "Wei Zhang", "Olga Petrova", "Sam Okafor", "Lena Fischer"]
CITIES = ["Lisbon", "Berlin", "Chennai", "Toronto", "Nairobi", "Melbourne", "Krakow", "Osaka", "Denver"]
JOBS = ["nurse", "civil engineer", "teacher", "pastry chef", "bus driver", "data analyst"]
GOODS = ["desk lamp", "coffee grinder", "wool blanket", "bicycle pump", "garden hose", "chess set"]
STATES = ["pending", "shipped", "delivered", "cancelled"]


def family_gguf(name):
    return cached_gguf(*FAMILIES[name])


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SMALL = record(name=TEXT, age=WHOLE, city=TEXT, occupation=TEXT, is_married=FLAG)
LARGE = record(
    order_number=WHOLE,
    status={"enum": STATES},
    customer=record(full_name=TEXT, email_address=TEXT, is_business=FLAG),
    shipping_address=record(street=TEXT, city=TEXT, postal_code=TEXT),
    items={"type": "array", "items": record(product_name=TEXT, quantity=WHOLE), "minItems": 1, "maxItems": 3},
    total_price=NUMBER,
    currency={"enum": ["EUR", "USD", "GBP"]},
    gift_wrapped=FLAG,
)


def small_tasks(count, seed=0):
    dice = random.Random(seed)
    for _ in range(count):
        name, city, job = dice.choice(NAMES), dice.choice(CITIES), dice.choice(JOBS)
        married = dice.choice(["is married", "has never married"])
        yield f"{name}, {dice.randint(19, 80)}, works as a {job} in {city} and {married}.", SMALL


def large_tasks(count, seed=0):
    dice = random.Random(seed)
    for _ in range(count):
        name, (first, second) = dice.choice(NAMES), dice.sample(GOODS, 2)
        text = (
            f"Order {dice.randint(1000, 9999)} is {dice.choice(STATES)}. It was placed by {name} "
            f"({name.split()[0].lower()}@example.com) for {dice.randint(1, 5)} of the {first} and one "
            f"{second}, {dice.randint(20, 400)}.50 EUR in all. It goes to {dice.randint(1, 99)} "
            f"Station Road, {dice.choice(CITIES)} {dice.randint(10000, 99999)}, with no gift wrap."
        )
        yield text, LARGE


def corpus_cases(prefix):
    """MaskBench's schemas named `prefix`..., each with a valid value, if the corpus is there."""
    if not CORPUS.exists():
        return
    with lzma.open(CORPUS, "rt") as lines:
        for case in (json.loads(line) for line in lines if line.startswith(f'{{"name": "{prefix}')):
            for test in case["tests"][:1]:
                if test["valid"]:
                    yield case["schema"], test["data"]


def unseen_tasks(count):
    """A new schema for every request, in the plain form that all peers read alike."""
    for _, value in list(corpus_cases("JME"))[:count]:
        yield f"Notes: {_in_words(value)}.", _schema_of(value)


def _in_words(value):
    if isinstance(value, dict):
        return "; ".join(f"{key} is {_in_words(item)}" for key, item in value.items())
    return " and ".join(map(_in_words, value)) if isinstance(value, list) else str(value)


def _schema_of(value):
    if isinstance(value, dict):
        return record(**{key: _schema_of(item) for key, item in value.items()})
    if isinstance(value, list):
        return {"type": "array", "items": _schema_of(value[0] if value else ""), "maxItems": len(value) + 1}
    return {bool: FLAG, int: WHOLE, float: NUMBER}.get(type(value), TEXT)


def answers(name, part, count):
    """Labelled cases. The first half of a file is for tuning, and the second for reporting."""
    with lzma.open(CORPUS.parent / "answers" / f"{name}.jsonl.xz", "rt") as lines:
        cases = list(map(json.loads, lines))
    return cases[len(cases) // 2 * (part == "report") :][: min(count, len(cases) // 2)]


def record_tasks(count, part="report"):
    for case in answers("records", part, count):
        yield case["text"], case["schema"] | {"additionalProperties": False}


def paragraph_tasks(count, part="report"):
    texts = [case["text"] for case in answers("records", part, 4 * count)]
    for start in range(0, len(texts), 4):
        yield f"Copy this text exactly:\n{' '.join(texts[start : start + 4])}", record(text=TEXT)


def receipt_tasks(count):
    for case in answers("receipts", "report", count):
        yield case["text"], record(company=TEXT, date=TEXT, address=TEXT, total=TEXT)


def slot_tasks(count):
    for case in answers("slots", "report", count):
        yield case["text"], case["schema"] | {"additionalProperties": False}


def label_tasks(count):
    cases = [case for case in answers("labels", "report", 300) if case["task"] == "credit_cards"]
    for case in cases[:count]:
        yield case["text"], {"enum": case["labels"]}


def call_tasks(count):
    """One tool, asked for by name. Its arguments are the schema."""
    for text, schema in record_tasks(count):
        yield text, schema, {"name": "save_venue", "description": "Saves a venue.", "parameters": schema}


def bfcl_tasks(count):
    """Another tool each time, with only its required arguments, so that every library writes the same."""
    cases = [case for case in answers("calls", "report", 300) if case["task"] == "simple_python"]
    for case in cases[:count]:
        tool = case["tools"][0]["function"]
        properties = tool["parameters"]["properties"]
        schema = record(**{name: properties[name] for name in tool["parameters"]["required"]})
        yield case["messages"], schema, tool | {"parameters": schema}


def conversation_tasks(count, earlier=12):
    """One conversation that has had `earlier` calls already, and gets one more at each turn."""
    messages = []
    cases = answers("records", "report", earlier + count)
    for index, (case, (text, schema, tool)) in enumerate(zip(cases, call_tasks(len(cases)), strict=True)):
        messages.append({"role": "user", "content": text})
        if index >= earlier:
            yield list(messages), schema, tool
        function = {"name": tool["name"], "arguments": json.dumps(case["expected"])}
        call = {"id": f"call{index}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Saved."})
        messages.append({"role": "assistant", "content": "I have saved it."})
