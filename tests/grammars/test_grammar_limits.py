import json
import os
import subprocess
import sys

import pytest

from bytegate import ConstraintError, GenerationError, lark
from bytegate_grammars import limits
from support import ROOT, run_python

# Each would crash, hang or exhaust memory in a dependency. None: it must work. Else, words of the refusal.
CASES = {
    "choice(range(10**12))": "1 to 20,000 options",
    "regex('a?' * 9_000)": "limit is 16,384",
    r"regex(r'\w' * 8_000)": "too many Unicode classes",
    "regex('(' * 200 + 'a' + ')' * 200).parse('a')": None,
    "regex('(' * 5_000 + 'a' + ')' * 5_000)": "nest over 200",
    "regex('(a|b' * 150 + ')*' * 150)": "nest over 120",
    "regex('((a{1000}){1000}){1000}')": "minimum counts",
    r"regex(r'(?:\w+\b.{0,50}){1,500}')": None,
    r"regex('(a' + 'b?' * 3_000 + ')' + r'\1' * 4_000)": None,
    "walk(regex('b' + 'a?' * 8_000), 'baa')": None,
    "walk(regex(''.join(f'(?=.*a{n})' for n in range(30)) + '.*'), 'a1')": None,
    "walk(json_schema({'pattern': '^' + ''.join(f'(?=.*a{n})' for n in range(30))}), '\"a1')": None,
    "walk(lark('start: ' + ' & '.join(f'/z|b.*a{n}.*/' for n in range(30))), 'ba1')": None,
    "gbnf('root ::= [xy] [xy] r0\\n' + chain('r{0} ::= r{1} r{1}', 14) + 'r14 ::= [a]?')": "optional parts",
    "lark('start: U\\nU: T T T\\nT: /(?U)' + 'a?' * 2_000 + '/')": "optional parts",
    "lark('start: /' + '(a|)' * 20_000 + '/')": "over 16,384 characters",
    r"regex(r'(a)\1\w{90000}')": "too many for one",
    r"json_schema({'pattern': r'^\p{L}{90000}$'}).parse(json.dumps('é' * 90_000))": None,
    r"json_schema({'pattern': r'^\p{L}{90000}$'}).parse(json.dumps('é' * 89_999))": "fails pattern",
    "from_schema('(' * 5_000)": "nest over 200",
    "from_schema('a{99999999999999}')": "count is over",
    r"from_schema(r'^(a|aa)+\1$').matches('a' * 80 + '!')": "backtracks for over 1 s",
    "lark('start: r0\\n' + chain('r{}: \"a\" r{}', 4_990) + 'r4990: \"b\"')": None,
    "lark('start: T0\\n' + chain('T{}: \"a\" T{}', 100) + 'T100: \"b\"').parse('a' * 100 + 'b')": None,
    "lark('start: T0\\n' + chain('T{}: \"a\" T{}', 4_990) + 'T4990: \"b\"')": "nests too deeply",
    "lark(chain('r{}: r{}', 9_000))": "over 5,000 rules",
    "lark('start: T0\\n' + chain('T{0}: T{1} T{1}', 60) + 'T60: /[ab]/')": "too large",
    "lark('start: ' + '(' * 28 + '\"a\"' + ')' * 28)": None,
    "lark('start: ' + ' | '.join(f'\"{n}\"' for n in range(19_000))).parse('18999')": None,
    "lark('start: p::0\\np::_: \"a\" (p::incr(_))?')": "changes its parameter",
    "lark('start: ' + '~' * 100_000)": "nest over 28",
    "lark('start: /' + 'a?' * 100_000 + '/')": "over 16,384 characters",
    "lark('start: T\\nT: ' + '\"a\"? ' * 100_000)": "over 8,192 repeats",
    "lark('start: ' + '\"a\" | ' * 100_000)": "over 20,000 options",
    "lark('start: %json ' + '[' * 100_000)": "nests too deeply",
    "lark(' ' * 5_000_000)": "limit is 4,000,000",
    "gbnf('root ::= r0\\n' + chain('r{} ::= \"a\" r{}', 1_990) + 'r1990 ::= ').parse('a' * 1_990)": None,
    "gbnf(chain('r{} ::= r{}', 3_000))": "over 2,000 rules",
    "gbnf('root ::= ' + '(\"a\" ' * 5_000 + ')?' * 5_000).parse('a' * 5_000)": None,
    "gbnf('root ::= ' + '(\"a\" | \"b\" ' * 300 + ')' * 300).parse('bba')": None,
    "gbnf('root ::= \"a\"' + '*' * 100_000)": "nest too deeply",
    "gbnf('root ::= ' + '\"a\"? ' * 10_000)": "over 8,192 repeats",
    "gbnf('root ::= \"' + 'a' * 3_000_000 + '\"')": "over 500,000 characters",
}

SCRIPT = """
    import json, sys, threading
    from bytegate import BytegateError, Vocabulary, choice, gbnf, json_schema, lark, regex
    from bytegate_grammars.regexes import from_schema

    def chain(line, count):
        return "".join(line.format(number, number + 1) + "\\n" for number in range(count))

    def walk(constraint, text):
        vocab = Vocabulary.from_tokens([*(bytes([byte]) for byte in range(256)), b"<stop>"], eos=256)
        matcher = vocab.matcher(constraint)
        for byte in text.encode():
            assert matcher.mask()[byte]
            matcher.advance(byte)

    def run():
        for case in json.loads(sys.argv[1]):
            try:
                eval(case)
                print("null")
            except BytegateError as error:
                print(json.dumps(str(error)))

    threading.stack_size(512 * 1024)
    threading.Thread(target=run).start()
"""


def test_oversized_input_works_or_is_refused_on_a_small_stack():
    outcomes = map(json.loads, run_python(SCRIPT, json.dumps(list(CASES))).splitlines())
    for (case, expected), outcome in zip(CASES.items(), outcomes, strict=True):
        assert outcome is None if expected is None else expected in (outcome or ""), (case, outcome)


def test_the_deadline_stops_the_engine_itself(monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.2)
    before = sum(os.times()[:4])
    with pytest.raises(ConstraintError, match=r"over 0\.2 s to compile"):
        lark("start: /(?U)" + "[ -\U0010ffff]" * 3_000 + "/i")  # Each class takes it milliseconds to fold.
    assert sum(os.times()[:4]) - before < 5


def test_parsing_under_an_ambiguous_grammar_ends(monkeypatch):
    monkeypatch.setattr(limits, "STEP_SECONDS", 0.05)
    ambiguous = lark('start: s\ns: s s | "a"')
    assert ambiguous.parse("a" * 20)
    with pytest.raises(GenerationError, match="too complex"):
        ambiguous.parse("a" * 9_000)


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer's caps are Linux's")
@pytest.mark.parametrize("kind", ["lark", "gbnf", "regex", "json_schema"])
def test_fuzzing_finds_no_fault(kind):
    command = [sys.executable, ROOT / "tests/fuzzing.py", kind, "--cases", "40"]
    *faults, counts = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()
    assert not faults
    assert json.loads(counts)["parsed"] >= 10 and json.loads(counts)["refused"] >= 3


def test_the_deadline_stops_an_intersection_that_the_engine_never_finishes():
    source = """
        import sys
        import bytegate
        from bytegate_grammars import limits
        limits.COMPILE_SECONDS = 1
        try:
            bytegate.lark(sys.argv[1])
        except bytegate.ConstraintError:
            print("refused")
    """
    parts = [r".*\s+\w.*", r".*b\sb+.*", ".*1.*", ".*" + "1*|" * 300 + "." * 300 + "*", r".*[ab],\n.*"]
    terminal = " & ".join(f"/{part}/" for part in parts)
    assert run_python(source, f'start: A\nA: "a"? ({terminal})* /[0-9]+/', timeout=60) == "refused"
