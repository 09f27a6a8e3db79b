"""Fuzzing the readers of Lark, GBNF, patterns and schemas, under caps on time and memory.

    python tests/fuzzing.py lark --seconds 900      # Prints each fault with its seed, and then a count.
    python tests/fuzzing.py lark --show 1234        # Prints that seed's input.

Any input must be refused with one of our errors, or else give masks whose outputs it parses.
"""

import argparse
import faulthandler
import json
import mmap
import os
import random
import re
import resource
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
import regex

import bytegate
from bytegate_grammars import limits
from support import STOP, byte_vocab

CASE_SECONDS = 6  # Of processor time. Our own deadlines are set far below it.
CASE_BYTES = 2**30
PIECES = b"aa", b"ab", b"aaaa", b'": ', b'", "', b"10", "é".encode(), b" a"
SMALL = [0, 1, 1, 2, 2, 3, 5, 9]
LARGE = [30, 64, 200, 1_000, 8_000, 99_999, 10**6, 2**31 - 1, 2**31, 2**64]
NOISE = [*"()[]{}|&~*+?\\/\"'<>:=,.-^$#%!_ \n\t\r\0é🌧\ud800", "::=", "->", "..", "%if", "(?", "\\u", "9" * 30]
CHARACTERS = [*"aaabbc01 ,é", ".", r"\w", r"\d", r"\s", r"\W", "[a-c]", "[^a]", "[ab]", r"\n", r"[\s\S]"]
ODD_ATOMS = [
    r"\b",
    r"\B",
    "^",
    "$",
    r"\Z",
    r"\1",
    r"\p{L}",
    r"[^\s\S]",
    r"\x00",
    r"\ud800",
    "[[:alpha:]]",
    "",
]
GROUPS = ["(", "(?:"] * 5 + ["(?=", "(?!", "(?<=", "(?<!", "(?>", "(?i:", "(?s:", "(?m:", "(?(1)", "(?x:"]
VALUES = [None, True, False, 0, 1, -1, 0.5, 1e308, 5e-324, 2**53, "", "a", "é", '"\\', [], {}, [1], {"a": 1}]
NUMBERS = [0, 1, -1, 7, 100, 0.1, -2.5, 1e-7, 1e-300, 1e18, -1e308, 99_991, 2**53 + 1, 10**100, 1 / 3]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
FORMATS = ["date", "date-time", "email", "uri", "uuid", "ipv6", "hostname", "duration", "regex"]


class Inputs(random.Random):
    """Mostly well formed. Some are blown up, as by huge counts or rules that double, or are damaged."""

    def chance(self, odds):
        return self.random() < odds

    def count(self):
        return self.choice(LARGE if self.chance(0.08) else SMALL)

    def several(self, make, most=3):
        if self.chance(0.004):
            return [make()] * self.choice([30, 300, 3_000])
        return [make() for _ in range(self.randint(1, most))]

    def repeat(self):
        low, high = sorted([self.count(), self.count()])
        return self.choice([*[""] * 8, *"*+?*+?", f"{{{low}}}", f"{{{low},}}", f"{{{low},{high}}}"])

    def expression(self, atom, depth, space=" ", group=lambda: "("):
        def item():
            if depth and self.chance(0.3):
                return f"{group()}{self.expression(atom, depth - 1, space, group)}){self.repeat()}"[:100_000]
            return atom() + self.repeat()

        return f"{space}|{space}".join(self.several(lambda: space.join(self.several(item))[:100_000], 2))

    def damaged(self, text):
        while self.chance(0.15):
            start = self.randint(0, len(text))
            end = start + self.choice(SMALL)
            middle = self.choice(["", self.choice(NOISE), text[start:end] * min(self.count(), 8_000)])
            text = text[:start] + middle + text[end:]
        return text

    def pattern(self, depth=1):
        def atom():
            if self.chance(0.08):
                return f"(?:{self.choice(ODD_ATOMS)})"
            return self.choice(CHARACTERS) + self.choice([*[""] * 20, "(?:a*?)", "(?:[ab]++)", "(?:.+?)"])

        return self.expression(atom, depth, "", lambda: self.choice(GROUPS))

    def searched(self):
        return f".*{self.pattern(0)}.*"

    def chain(self, name, sign, last):
        """Rules that each name the next, often more than once."""
        body = self.choice(
            ["@ @", "@ @", "@? @", "@ | @ @", '"a" @ | @ "b"', "@*", "(@ @)+", "@{2}", '"a" @']
        )
        length = self.choice([3, 8, 12, 14, 16, 40, 400])
        lines = [f"{name}{n}{sign} {body.replace('@', f'{name}{n + 1}')}" for n in range(length)]
        return [*lines, f"{name}{length}{sign} {last}"]

    def regex(self):
        flags = self.choice(["", "", "", "", "(?i)", "(?s)", "(?a)"])
        looks = (f"(?{self.choice('==!')}{self.searched()})" for _ in range(self.choice([*[0] * 20, 3, 25])))
        return self.damaged(flags + "".join(looks) + self.pattern(self.randint(0, 3)))

    def gbnf(self):
        def atom():
            texts = ['"a"', '"b"', '"ab"', '""', '"é"', '" "', "[a-z]", "[^a]", "[0-9]", ".", r'"\x00"']
            return self.choice(["<stop>", "!<stop>*", "[]"] if self.chance(0.02) else [*texts, *names])

        names, lines = ["root", "x", "y"][: self.randint(1, 3)], []
        defined = names.copy()
        if self.chance(0.1):
            lines += self.chain("c", " ::=", self.expression(atom, 0))
            names += ["c0"] * 5
        lines += [f"{name} ::= {self.expression(atom, 2)}" for name in defined]
        return self.damaged("\n".join(lines))

    def lark(self):
        def text():
            if self.chance(0.1):
                pattern = self.pattern(self.randint(0, 1)).replace("(?(1)", "(").replace(r"\1", "b")
                return f"/{pattern}/{self.choice(['', '', '', 'i', 's'])}"
            if self.chance(0.02):
                return f"({' & '.join(f'/{self.searched()}/' for _ in range(self.choice([2, 3, 8, 30])))})"
            if self.chance(0.05):
                return self.choice(
                    ["(/a+/ & /[a-z]+/)", "(~/.*b/)", "/(?U)a+/", "/[a-z&&[^b]]+/", substrings]
                )
            return self.choice(
                ['"a"', '"b"', '"ab"', '"é"i', '" "', '"a".."f"', "INT", "/[a-z]+/", *terminals]
            )

        def atom():
            if self.chance(0.02):
                return f"%json {json.dumps(self.subschema(1))}"
            if self.chance(0.04):
                return self.choice(
                    ["<stop>", "pair{start}", 'pair{"a"}', "bits::0", "lazy", '%lark {start: "a"+}']
                )
            return self.choice(rules) if self.chance(0.3) else text()

        substrings = '%regex {"substring_words": "a b ab a"}'
        rules, terminals = ["start", "x", "y"][: self.randint(1, 3)], []
        lines, defined = ["%import common (INT, WS, ESCAPED_STRING)"], rules.copy()
        if self.chance(0.1):
            name = self.choice("cC")
            lines += self.chain(name, ":", text() + self.repeat())
            (rules if name == "c" else terminals).extend([f"{name}0"] * 5)
        for name in "AB"[: self.randint(0, 2)]:
            lines.append(f"{name}: {self.expression(text, 1)}")
            terminals.append(name)
        lines += [f"{name}: {self.expression(atom, self.randint(0, 2))}" for name in defined]
        lines += [
            "pair{t}: " + self.choice(["t t", 't ("," t)*', "t | pair{pair{t}}"]),
            f"bits::_: {text()} bits::incr([0:{self.count()}]) | {text()} %if is_ones([0:2])",
            f"lazy[{self.choice(['lazy', 'suffix=' + text()])}]: {text()}",
        ]
        if self.chance(0.2):
            lines.append(f"%ignore {self.choice(['WS', text()])}")
        return self.damaged("\n".join(lines))

    def subschema(self, depth, targets=("#",)):
        def inner():
            return self.subschema(depth - 1, targets)

        def key():
            return self.choice(["a", "b", "c", "é", "", f"k{self.randrange(10**6)}"])

        def some(make):
            return [make() for _ in range(self.choice([20, 70]) if self.chance(0.02) else self.randint(1, 3))]

        def searched():
            return self.choice(["", "^"]) + self.pattern() + self.choice(["", "$"])

        def table(key, value):
            return lambda: dict(some(lambda: (key(), value())))

        scalars = {
            "string": {"minLength maxLength": self.count, "pattern": searched},
            "number": {"minimum maximum exclusiveMinimum": lambda: self.choice(NUMBERS)},
            "": {"const": lambda: self.choice(VALUES), "enum": lambda: some(lambda: self.choice(VALUES))},
            "$ref": {"$ref": lambda: self.choice(targets)},
        }
        scalars["number"]["multipleOf"] = lambda: abs(self.choice(NUMBERS)) or 3
        scalars["string"]["format"], scalars["integer"] = lambda: self.choice(FORMATS), scalars["number"]
        nested = {
            "array": {
                "items contains unevaluatedItems": inner,
                "prefixItems": lambda: some(inner),
                "minItems maxItems minContains maxContains": self.count,
                "uniqueItems": lambda: True,
            },
            "object": {
                "properties dependentSchemas": table(key, inner),
                "patternProperties": table(searched, inner),
                "required": lambda: some(key),
                "additionalProperties propertyNames unevaluatedProperties": inner,
                "minProperties maxProperties": self.count,
            },
            "logic": {"anyOf oneOf allOf": lambda: some(inner), "not if then else": inner},
        }
        schema = {}
        for _ in range(self.choice([1, 1, 1, 2])):
            kind, groups = self.choice([*(nested if depth > 0 and self.chance(0.8) else scalars).items()])
            makers = [(keyword, make) for names, make in groups.items() for keyword in names.split()]
            schema |= {"type": kind} if kind in TYPES and self.chance(0.9) else {}
            schema |= {keyword: make() for keyword, make in self.choices(makers, k=self.randint(1, 3))}
        if self.chance(0.02):
            schema[self.choice([*schema, "$id", "$schema", "$anchor", "nullable"])] = self.choice(VALUES)
        return schema

    def json_schema(self):
        definitions = {"d0": self.subschema(1)}
        if self.chance(0.15):
            link = json.dumps(self.subschema(self.randint(1, 2), ["@"]) | self.choice([{}, self.doubled()]))
            length = self.choice([3, 12, 40, 150])
            definitions = {f"d{n}": json.loads(link.replace("@", f"#/$defs/d{n + 1}")) for n in range(length)}
            definitions[f"d{length}"] = self.subschema(0)
        schema = self.subschema(self.randint(0, 3), ["#", *["#/$defs/d0"] * 4])
        schema = {"$ref": "#/$defs/d0"} if len(definitions) > 1 and self.chance(0.6) else schema
        return self.damaged(json.dumps(schema | {"$defs": definitions}))

    def doubled(self):
        pair = [{"$ref": "@"}, {"$ref": "@", "minLength": 1}]
        keyword = self.choice(["allOf", "anyOf", "oneOf", "prefixItems"])
        return self.choice([{keyword: pair}, {"properties": dict(zip("ab", pair, strict=True))}])


def make_input(kind, seed):
    return getattr(Inputs(seed), kind)()


def check(kind, seed):
    """How far the input got. Raises if it shows a fault."""
    source, vocab = make_input(kind, seed), byte_vocab(*PIECES)
    try:
        constraint = getattr(bytegate, kind)(source)
        start, shape = vocab.matcher(constraint), constraint.shape
    except bytegate.BytegateError as error:
        assert "panic" not in str(error) and "compile: at" not in str(error), error  # We wrote bad Lark.
        return "refused"
    assert len(shape or "") <= limits.SKETCH_CHARACTERS
    matcher, noise = start.fork(), np.random.default_rng(seed)
    bias, end = np.zeros(len(vocab)), time.process_time() + 1
    bias[[*b'ab"]}', STOP]] = 3, 3, 4, 4, 4, 6
    try:
        while len(matcher.tokens) < 60 and not matcher.stopped and time.process_time() < end:
            matcher.advance(matcher.pick((noise.gumbel(size=len(vocab)) + bias).astype(np.float32)))
    except bytegate.GenerationError as error:
        assert "panic" not in str(error), error
        return "stuck"
    if not matcher.stopped:
        return "unfinished"
    constraint.parse(matcher.text)
    if kind == "regex":
        with suppress(TimeoutError, regex.error):  # `re` has no timeout, so `regex` goes first.
            assert regex.fullmatch(source, matcher.text, timeout=0.1) or re.fullmatch(source, matcher.text)
    return "parsed"


def work(kind, seeds, seconds, progress):
    """In a child, which the caps kill even inside native code."""
    resource.setrlimit(resource.RLIMIT_DATA, (CASE_BYTES, CASE_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for seed in seeds:
        if time.process_time() > seconds:
            break
        progress[0] = seed
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            progress[1 + OUTCOMES.index(check(kind, seed))] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"FAULT {kind} {seed}: {ascii(error)[:200]} in {place.name}:{place.lineno}", flush=True)


OUTCOMES = "refused", "stuck", "unfinished", "parsed"


def fuzz(kind, first, last, seconds):
    warnings.simplefilter("ignore")  # Those of `re`, about odd classes.
    limits.COMPILE_SECONDS = limits.STEP_SECONDS = limits.PATTERN_SECONDS = 0.5
    check(kind, 0)  # So that no child has to import anything.
    progress = memoryview(mmap.mmap(-1, 64)).cast("q")  # The current seed, and a count for each outcome.
    seed, spent = first, 0.0
    while seed < last and spent < seconds:
        if not (child := os.fork()):
            work(kind, range(seed, min(seed + 300, last)), seconds - spent, progress)
            os._exit(0)
        _, status, usage = os.wait4(child, 0)
        if status:
            print(f"FAULT {kind} {progress[0]}: {signal.strsignal(status & 127) or status}", flush=True)
        seed, spent = max(progress[0], seed) + 1, spent + usage.ru_utime + usage.ru_stime
    counts = Counter(dict(zip(OUTCOMES, progress[1:], strict=False)))
    print(json.dumps({"kind": kind, "cases": seed - first, "seconds": round(spent, 1), **counts}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["lark", "gbnf", "regex", "json_schema"])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=sys.maxsize // 2)
    parser.add_argument("--seconds", type=float, default=900, help="of processor time")
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.show is None:
        fuzz(options.kind, options.first, options.first + options.cases, options.seconds)
    else:
        print(make_input(options.kind, options.show).encode(errors="backslashreplace").decode())
