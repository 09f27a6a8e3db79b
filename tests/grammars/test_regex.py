import itertools
import json
import lzma
import os
import pickle
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import regex as regex_module

import bytegate
from bytegate import ConstraintError, GenerationError
from bytegate_grammars.engine import compile_grammar
from bytegate_grammars.regexes import from_python, from_schema
from support import STOP, accepts, byte_vocab, random_walk

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
TEXTS = ["".join(letters) for size in range(5) for letters in itertools.product("aB\n-", repeat=size)]
ATOMS = ["a", "B", "b", "-", r"\n", ".", "[aB]", "[^a]", r"\w", r"\W", r"\s", "^", "$", r"\b", r"\B", r"\1"]
COUNTS = ["*", "+", "?", "{2}", "{1,3}", "{2,}", "*?", "+?", "??", "{0,2}?"]
GROUPS = ["(", "(", "(?:", "(?=", "(?!", "(?<=", "(?<!"]


def random_pattern(rng, python, depth=3):
    def item():
        groups = GROUPS + ["(?>", "(?i:", "(?s:", "(?m:", "(?(1)"] * python
        if depth and rng.random() < 0.35:
            text = rng.choice(groups) + random_pattern(rng, python, depth - 1) + ")"
        else:
            text = rng.choice(ATOMS + [r"\A", r"\Z"] * python)
        return text + rng.choice(COUNTS + ["*+", "++", "{1,2}+"] * python) * (rng.random() < 0.35)

    return "|".join(
        "".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 1, 2]))
    )


def engine_accepts(parts):
    """A test of whole strings by the engine alone."""
    try:
        start = compile_grammar("start: T\nT: " + " & ".join(f"/{part}/" for part in parts))
    except ConstraintError:  # Nothing matches.
        return lambda text: False
    return lambda text: start.validate_tokens([*text.encode(), STOP]) == len(text.encode()) + 1


def check_against(expected, meaning):
    """`expected` says which of TEXTS match. Returns whether the translation claimed to be exact."""
    for parts, exact in (
        ([meaning.engine[1:-1]], meaning.exact),
        (meaning.render_parts(), meaning.parts_exact),
    ):
        allowed = engine_accepts(parts)
        for text, matches in zip(TEXTS, expected, strict=True):
            assert allowed(text) == matches or (not exact and not matches), (meaning.pattern, text, parts)
    assert [meaning.matches(text) for text in TEXTS] == expected, meaning.pattern
    for start in {text[:end] for text in itertools.compress(TEXTS, expected) for end in range(len(text))}:
        assert meaning.matches(start, partial=True), (meaning.pattern, start)
    return meaning.parts_exact


def test_random_patterns_mean_what_they_mean_to_re():
    rng, exact = random.Random(0), []
    while len(exact) < 150 * ROUNDS:
        pattern = random_pattern(rng, python=True, depth=2)
        try:
            expected = [bool(re.fullmatch(pattern, text, re.ASCII)) for text in TEXTS]
        except re.error:
            continue
        if any(expected) and not re.search(r"\((?!\?).*\(\?\(1\)", pattern):  # Refused inside its own group.
            exact.append(check_against(expected, from_python(pattern, re.ASCII)))
    assert np.mean(exact) > 0.8


@pytest.mark.skipif(not shutil.which("node"), reason="needs a JavaScript engine")
def test_random_patterns_mean_what_they_mean_to_javascript():
    rng = random.Random(0)
    patterns = [random_pattern(rng, python=False, depth=2) for _ in range(300 * ROUNDS)]
    script = """const [patterns, texts] = JSON.parse(require("fs").readFileSync(0));
        console.log(JSON.stringify(patterns.map(pattern => {
            try { return texts.map(text => new RegExp(pattern, "u").test(text)) } catch {}
        })))"""
    answers = json.loads(
        subprocess.check_output(["node", "-e", script], input=json.dumps([patterns, TEXTS]), text=True)
    )
    exact = [
        check_against(row, from_schema(pattern))
        for pattern, row in zip(patterns, answers, strict=True)
        if row
    ]
    assert len(exact) > 100 and np.mean(exact) > 0.8


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\d{4}", ["2024", "٢٠٢٤"], ["202", "20245", "²²²²"]),
        (r"(?a)\d\w\s", ["1a "], ["٢a ", "1é ", "1a\xa0"]),
        (r"\w+", ["größe_雨", "²"], ["e\u0301", "‿"]),
        (r"\s", ["\x1c", "\x85"], ["\ufeff"]),
        (r".", ["\r", "🌧"], ["\n"]),
        (r"(?s).", ["\n"], [""]),
        (r"(?i)ski", ["SKI", "ſKİ"], ["sky"]),
        (r"(?ai)ski", ["SKI"], ["ſki"]),
        (r"(?i)[^k]", ["a"], ["K", "K"]),
        (r"(?i)a(?-i:b)", ["Ab"], ["AB"]),
        (r"a$\n?", ["a", "a\n"], ["a\n\n"]),
        (r"(?m)(^a$\n?)+", ["a\na"], ["aa"]),
        (r".*\bé\b.*", ["à é."], ["àé"]),
        ("(?x) a \\  b [ #] # a comment\n +", ["a b #"], ["ab#"]),
        (r"a{,2}{x}", ["{x}", "aa{x}"], ["aaa{x}"]),
        (r"[]a-]/[&~^]", ["]/&", "-/^"], ["b/&"]),
        (r"\101\0\N{BULLET}\U0001F327[\b]", ["A\0•🌧\b"], [""]),
        (r"a*+a?b", ["aab"], ["aa"]),
        (r"(?>a|ab)c", ["ac"], ["abc"]),
        (r"(?=.*[0-9])(?=.*[A-Z])(?!.*  ).{8,64}", ["abcdefG1"], ["abcdefgh1", "aG1", "abc  dG1"]),
        (r"(?!-)[a-z-]{1,63}(?<!-)", ["a-b"], ["-a", "a-"]),
        (r"", [""], ["a"]),
        (r"<stop>", ["<stop>"], [""]),
        (regex_module.compile(r"\p{Greek}+[[:digit:]](?<=.+)"), ["αβ1"], ["ab1"]),
        (re.compile("a.b", re.IGNORECASE | re.DOTALL), ["A\nB"], ["ab"]),
    ],
)
def test_masks_alone_give_pythons_meaning(pattern, good, bad):
    constraint = bytegate.regex(pattern)
    reference = re.compile(pattern) if isinstance(pattern, str) else pattern
    assert constraint.deferred == ()
    for text in good:
        assert reference.fullmatch(text) and accepts(constraint, text) and constraint.parse(text) == text
    for text in bad:
        assert not reference.fullmatch(text) and not accepts(constraint, text)
        with pytest.raises(GenerationError, match="does not match"):
            constraint.parse(text)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"b", ["abc", "\nb\n"], ["a"]),
        (r"^a|b$", ["ax", "xb"], ["xa", "b\n"]),
        (r"^\d\w$", ["1a"], ["٢a", "1é"]),
        (r"^[\w-.]+$", ["a-.b"], ["a,b"]),
        (r"^[^\W_]\s.$", ["a\ufeff🌧"], ["_ a", "a \r"]),
        (r"^\uD83C\uDF27\u{1F327}\cJ[^]$", ["🌧🌧\n\n"], ["🌧"]),
        (r"^\p{Lu}\P{L}$", ["É1"], ["é1"]),
        (r"^a{,2}\-\:]$", ["a{,2}-:]"], ["a-:]"]),
        (r"(?i)\Aab[[:digit:]]\z", ["Ab1"], ["Ab:"]),
        (r"^(?!\s*$).+", [" a"], ["  "]),
        (r"(?=^.{3,5}$)(?!^-)^[a-z-]+$", ["a-b"], ["-ab", "ab"]),
    ],
)
def test_schema_patterns_are_searched_for_with_ecmascripts_meaning(pattern, good, bad):
    meaning = from_schema(pattern)
    engine = compile_grammar("start: %json " + json.dumps({"type": "string", "pattern": meaning.engine}))
    assert meaning.exact
    for text in good + bad:
        tokens = [*json.dumps(text, ensure_ascii=False).encode(), STOP]
        assert meaning.matches(text) == (engine.validate_tokens(tokens) == len(tokens)) == (text in good)


def test_corpus_patterns_translate_exactly(corpus):
    with lzma.open(corpus / "maskbench.jsonl.xz", "rt") as lines:
        sample = "".join(itertools.islice(lines, 0, None, 10))
    patterns = {json.loads(found) for found in re.findall(r'"pattern": ?("(?:[^"\\]|\\.)*")', sample)}
    assert len(patterns) > 20
    assert np.mean([from_schema(pattern).parts_exact for pattern in patterns]) > 0.97


def test_a_back_reference_steers_generation():
    constraint = bytegate.regex(r"<([a-c]{3})>é?</\1>")
    assert constraint.deferred == (("", "pattern"),)
    assert accepts(constraint, "<abc>é</abc>") and not accepts(constraint, "<abc></abb>")
    with pytest.raises(GenerationError):
        constraint.parse("<abc></abb>")
    for seed in range(5):
        tokens = random_walk(byte_vocab().matcher(constraint), 257, seed)
        assert re.fullmatch(r"<([a-c]{3})>é?</\1>", bytes(tokens[:-1]).decode())


def test_parsing_takes_linear_time_where_backtracking_would_not_end():
    with pytest.raises(GenerationError, match="'b' at line 1, column 5001"):
        bytegate.regex("(a|aa)+").parse("a" * 5000 + "b")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("ab(c", "column 3.*missing \\)"),
        ("a\n[z-a]", "line 2, column 2"),
        (r"\p{L}", "regex.compile"),
        ("a^b", "matches no text"),
        ("(?=.*a)b+", "matches no text"),
        ("\ud800", "lone surrogate"),
        (b"a", "not bytes"),
        (regex_module.compile(r"(?:ab){e<=1}"), "fuzzy"),
        (regex_module.compile(r"(a(?R)?)"), "not supported"),
        (regex_module.compile(r"a|(?i)b"), "after the start"),
        (regex_module.compile(r"(?x)a{1, 2}"), "blanks"),
        (r"(a(?(1)b))+", "still open"),
        (regex_module.compile(r"\X"), "not supported"),
        (regex_module.compile(r"(?V1)[\w--a]"), "not supported"),
    ],
)
def test_refusals_say_what_and_where(pattern, message):
    with pytest.raises(ConstraintError, match=message):
        bytegate.regex(pattern)


@pytest.mark.filterwarnings("ignore:Possible")
def test_garbage_is_translated_or_refused():
    rng, refused = random.Random(0), 0
    bits = [
        *"()[]{}|*+?^$\\-,.:<>=!#019akpPuxc",
        "(?",
        "(?<",
        r"\p{",
        r"\u{",
        "[:",
        ":]",
        "(?i)",
        "(?x)",
        "(?(1)",
    ]
    for _ in range(600 * ROUNDS):
        pattern = "".join(rng.choices(bits, k=rng.randint(1, 8)))
        for translate in from_schema, from_python:
            try:
                meaning = translate(pattern)
            except ConstraintError:
                refused += 1
            else:
                assert engine_accepts(meaning.render_parts())("a") >= meaning.matches("a"), pattern
    assert refused > 300


def test_a_pattern_is_made_once_and_pickles():
    constraint = bytegate.regex("a+", re.IGNORECASE)
    assert bytegate.regex("a+", re.IGNORECASE) is constraint is not bytegate.regex("a+")
    assert pickle.loads(pickle.dumps(constraint)).parse("aA") == "aA"


@pytest.mark.parametrize("pattern", [r"(a){0}b(?(1)c|d)", r"(?:(a)[^\s\S])?bd\1?"])
def test_a_group_that_never_matches_may_be_referred_to(pattern):
    assert accepts(bytegate.regex(pattern), "bd") and not accepts(bytegate.regex(pattern), "bc")
