"""Whether a value that stands in the prompt comes back right: with repairs, a plain mask, and none.

Its kinds are those that the repairs were written for, so it finds faults and is no measure of accuracy.
All get the same prompt tokens and are greedy. Pydantic reads each output, and it is right if it equals the
value. With no mask, the reply is begun with the first key, and read up to the end of its first JSON value.
"""

import json
import random
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Annotated, Literal
from uuid import UUID

from pydantic import AnyUrl, Field, HttpUrl, MongoDsn, PostgresDsn, TypeAdapter, create_model

import bytegate
import contenders
from accuracy_common import options
from timing import print_table
from workloads import family_gguf

NAMES = ["José", "Zoë", "Müller", "Søren", "Ana", "Björk", "Renée", "Tom", "Chloé", "André"]
WORDS = ["Save", "Open", "Cancel", "Print", "Retry", "Export", "Share", "Help"]
COLOURS = ["red", "green", "blue", "black", "white"]
HOSTS = ["localhost", "db.example.com", "192.168.1.10", "files.example.org"]
MAX_TOKENS = 80


def kinds(dice):
    """For each kind of value: a key, its type, a prompt, and the right value as Pydantic would take it."""
    pick, number = dice.choice, dice.randint
    day = date(2015, 1, 1) + timedelta(number(0, 4000))
    clock = time(number(0, 23), number(0, 59), number(0, 59))
    host, word, other = pick(HOSTS), *dice.sample(WORDS, 2)
    ids, colours, names = dice.sample(range(100, 999), 3), dice.sample(COLOURS, 3), dice.sample(NAMES, 3)

    def stated(key, kind, text, value=None):
        return key, kind, f"The {key} is {text}", text if value is None else value

    def copied(text):
        return "sentence", str, f"Copy this sentence exactly: {text}", text

    def listed(key, kind, items):
        return stated(key, kind, ", ".join(map(str, [*items[:2], items[0], items[2]])), items)

    return {
        "float with an exponent": stated(
            "value", float, f"{number(11, 999) / 10}e{pick(['', '-'])}{number(1, 9)}"
        ),
        "bounded float": stated(
            "ratio", Annotated[float, Field(ge=0, le=1)], f"{number(11, 99) / 10}e-{number(1, 3)}"
        ),
        "Decimal": stated(
            "amount", Annotated[Decimal, Field(decimal_places=8)], f"{number(10**6, 10**8)}.{number(1, 9)}"
        ),
        "long int": stated("tracking_number", int, str(number(10**20, 10**22))),
        "int with commas": stated("price", int, f"{(price := number(1000, 5_000_000)):,}", price),
        "digits as a str": stated("age", str, str(number(18, 99))),
        "MongoDsn": stated("url", MongoDsn, f"mongodb://{host}:{number(20000, 29999)}/shop"),
        "PostgresDsn": stated("url", PostgresDsn, f"postgresql://app@{host}:5432/{word.lower()}"),
        "HttpUrl": stated("url", HttpUrl, f"http://{host}/{pick(['admin', 'Köln', 'a?b=1', 'x/y.html'])}"),
        "AnyUrl": stated(
            "url", AnyUrl, f"{pick(['s3', 'gs', 'ftp', 'git+ssh'])}://bucket/{word.lower()}.csv"
        ),
        "datetime": stated("timestamp", datetime, f"{day}T{clock}{pick(['', '', 'Z', '+02:00'])}"),
        "date": stated("date", date, str(day)),
        "date in another order": stated(
            "date", date, pick([f"{day.day} {day:%B %Y}", f"{day:%d.%m.%Y}"]), day
        ),
        "time": stated("time", time, str(clock)[: pick([5, 8])]),
        "timedelta": stated(
            "duration", timedelta, pick([f"PT{number(100, 999) / 100}S", f"P{number(1, 9)}DT{number(1, 9)}H"])
        ),
        "UUID": stated("id", UUID, str(UUID(int=dice.getrandbits(128), version=4))),
        "IPv4Address": stated("address", IPv4Address, str(IPv4Address(dice.getrandbits(32)))),
        "pattern": stated("name", Annotated[str, Field(pattern=r"^\w+$")], names[0]),
        "quotation marks": copied(
            pick(
                [
                    f'Click "{word}" to keep the file.',
                    f'Choose "{word}" or "{other}" now.',
                    f'"{word} it," she said.',
                ]
            )
        ),
        "line breaks": copied(f"{word} the file.\n{other} it later."),
        "backslashes": stated(
            "path", str, f"C:\\{pick(['Users', 'temp', 'new', 'data'])}\\{word.lower()}.txt"
        ),
        "set of ints": listed("list of ids", set[int], ids),
        "set of strs": listed("list of colours", set[str], colours),
        "set of Literals": listed("list of colours", set[Literal[*COLOURS]], colours),
        "dict": stated(
            "table of scores",
            dict[str, int],
            ", ".join(f"{names[i]} {ids[i]}" for i in (0, 1, 0, 2)),
            dict(zip(names, ids, strict=True)),
        ),
    }


def cases(rounds, seed):
    drawn = [kinds(random.Random(seed * 1000 + index)) for index in range(rounds)]
    for kind in drawn[0]:
        for key, annotation, prompt, value in (each[kind] for each in drawn):
            key = key.split()[-1]
            record = create_model("Record", **{key: (annotation, ...)})
            yield kind, key, record, prompt, TypeAdapter(annotation).validate_python(value)


def contestants(path, threads, peers):
    model = bytegate.load(path, n_threads=threads)

    def unmasked(key, record, prompt):
        opening, text = f'{{"{key}":', ""
        ids = model.chat_format.render(prompt, output=record) + model.vocab.encode(opening)
        for chunk in model.start(ids, max_tokens=MAX_TOKENS):
            if "}" in (text := text + chunk.text) and (opening + text).count("{") <= text.count("}"):
                break
        return (opening + text)[: (opening + text).rfind("}") + 1]

    def peer(run):
        def write(key, record, prompt):
            ids = model.chat_format.render(prompt, output=record)
            schema = record.model_json_schema()
            schema["properties"][key].pop("maxLength", None)  # llama.cpp cannot compile a URL's.
            return run([{"ids": ids, "schema": json.dumps(schema)}])[0]

        return write

    yield "bytegate", lambda key, record, prompt: model.generate(prompt, record, max_tokens=MAX_TOKENS).text
    yield "no mask", unmasked
    yield (
        "plain mask",
        lambda key, record, prompt: model.generate(prompt, record, max_tokens=MAX_TOKENS, repair=False).text,
    )
    if peers:
        contenders.MAX_TOKENS = MAX_TOKENS
        yield "built-in grammar", peer(contenders.with_built_in(str(path), threads))
        yield "llguidance", peer(contenders.with_llguidance(str(path), threads))


def measure(family, given):
    path, rows = family_gguf(family), list(cases(given.rounds, given.seed))
    right, texts = {}, {}
    for name, write in contestants(path, given.threads, given.peers):
        right[name], texts[name] = set(), {}
        for index, (_, key, record, prompt, value) in enumerate(rows):
            try:
                texts[name][index] = write(key, record, prompt)
                if getattr(record.model_validate_json(texts[name][index]), key) == value:
                    right[name].add(index)
            except Exception as error:  # A schema that a peer refuses, or an output that Pydantic does.
                texts[name].setdefault(index, repr(error))
    lost = right["no mask"] - right["bytegate"]
    for index in sorted(set(range(len(rows))) - right["bytegate"] if given.show else lost):
        print(
            "Lost:" if index in lost else "Wrong:",
            repr(rows[index][3]),
            *(texts[name][index] for name in list(right)[:2]),
            sep="\n  ",
        )
    counts = {name: Counter(rows[index][0] for index in indexes) for name, indexes in right.items()}
    table = [
        [kind, *(str(counts[name][kind]) for name in right)] for kind in dict.fromkeys(row[0] for row in rows)
    ]
    table.append([f"All {len(rows)}", *(f"{len(each) / len(rows):.1%}" for each in right.values())])
    kept = (len(each & right["no mask"]) for each in right.values())
    table.append(
        ["Kept of those right with no mask", *(f"{count}/{len(right['no mask'])}" for count in kept)]
    )
    print_table(f"Copying, {family}, right of {given.rounds}", ["Kind", *right], table)


def main():
    parser = options(__doc__, ["Granite", "SmolLM2"], has_parts=False)
    parser.add_argument("--rounds", type=int, default=2, help="prompts of each kind")
    parser.add_argument("--seed", type=int, default=1, help="0 was used for tuning")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--show", action="store_true", help="print every wrong output of bytegate's")
    given = parser.parse_args()
    for family in given.models:
        measure(family, given)


if __name__ == "__main__":
    main()
