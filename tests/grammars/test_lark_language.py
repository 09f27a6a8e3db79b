"""Our Lark against the `lark` package's Earley parser."""

import itertools
import os
import random
import re

import lark
import pytest

import bytegate
from bytegate_grammars.lark.reading import LIBRARIES
from support import STOP, accepts, byte_vocab, random_walk

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
PLAIN = ['"a"', '"b"', '"ab"', '"aab"', '"a "', '"é"', '"è"', '"A"i', '"a".."b"', "/[ab]+/", "/a+b?/", "/é+/"]
LAZY = ["/a.*?b/", "/a+?/", "/b[ab ]{1,3}?a/", "/a(ab|[^b])*?bb/"]
WIDE = ["/[a-z]+/", "/.+/", "/[^b]+/", r"/a\w*/"]
LOOKING = [r"/a\b/", r"/\b[ab]+/", "/a(?!b)/", "/b(?=aa)/", "/(?<!a)b/", "/(?!ab)[ab]+/", "/(?<=b )a/"]
IGNORED = ['" "', "/ +/", '" "\n%ignore /è[^ ]*/', '/ +/\n%ignore "b"']


def drawn_grammar(rng, leaves, ignored):
    def options(names, depth):
        rows = (
            " ".join(item(names, depth) for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2))
        )
        return rng.choice([" | ", "\n  // or\n  | "]).join(rows)

    def item(names, depth):
        if depth and rng.random() < 0.15:
            return rng.choice(["({})", "[{}]"]).format(options(names, depth - 1))
        text = rng.choice(names if rng.random() < 0.4 else leaves)
        return text + rng.choice(["*", "+", "?", "~2", "~1..2"]) * (rng.random() < 0.25)

    return (
        f"start: {options(['x', 'y', 'T', 'pair{T, y}'], 1)}\n"
        f'?x.2: {options(["y", "T"], 1)} | "(" x ")" -> nested\n'
        f"y: {rng.choice(leaves)} | {rng.choice(['y T', 'T y', 'T'])}\n"
        "pair{one, other}: one other?\n"
        f"T.3: {rng.choice(leaves)} {rng.choice(['', 'U', 'U?', 'U+'])}\n"
        'U: "b" | "é"\n' + (f"%ignore {rng.choice(IGNORED)}\n" if ignored else "")
    )


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    except RuntimeError as error:  # It stumbles over finding two parses.
        assert "multiple start symbol items" in str(error)
    return True


def earley(grammar, lexer="dynamic_complete"):
    return lark.Lark(grammar, lexer=lexer, ambiguity="forest")


def drawn_cases(leaves, ignored, count):
    """Grammars with texts: all the short ones, some that a mask leads to, and those with a typo."""
    rng, bias = random.Random(0), [0 if byte in "ab ()éè".encode() else -30 for byte in range(STOP)]
    for _ in range(count * ROUNDS):
        grammar = drawn_grammar(rng, leaves, ignored)
        try:
            earley(grammar)
        except lark.GrammarError:  # It refuses two ways to write one sequence.
            continue
        try:
            constraint = bytegate.lark(grammar)
        except bytegate.ConstraintError as error:
            assert "matches no text" in str(error), grammar
            constraint = bytegate.choice(["\0"])
        walks = (
            random_walk(byte_vocab().matcher(constraint), 257, seed, 14, [*bias, 1]) for seed in range(8)
        )
        texts = {bytes(tokens[:-1]).decode() for tokens in walks if tokens} - {"\0"}
        for text in sorted(texts):
            at = rng.randint(0, len(text))
            texts |= {text[:at] + text[at + 1 :], text[:at] + rng.choice("ab éè") + text[at:]}
        texts |= {"".join(row) for size in range(4) for row in itertools.product("ab ", repeat=size)}
        yield grammar, constraint, sorted(texts)


@pytest.mark.parametrize(
    ("leaves", "ignored"), [(PLAIN, False), (PLAIN + LAZY, True), (PLAIN + LAZY + WIDE, False)]
)
def test_drawn_grammars_allow_what_lark_allows_and_nothing_else(leaves, ignored):
    outcomes = []
    for grammar, constraint, texts in drawn_cases(leaves, ignored, 20):
        parser = earley(grammar)
        for text in texts:
            outcomes.append(accepts(constraint, text))
            assert outcomes[-1] == parses(parser, text), (grammar, text)
    assert min(outcomes.count(True), outcomes.count(False)) > 40


@pytest.mark.parametrize(("leaves", "ignored"), [(PLAIN + LOOKING, False), (PLAIN + LOOKING, True)])
def test_a_look_around_sees_the_text_around_its_terminal(leaves, ignored):
    """The complete lexer hides that text from a terminal's shorter matches, so it allows more."""
    outcomes = []
    for grammar, constraint, texts in drawn_cases(leaves, ignored, 20):
        default, complete = earley(grammar, "dynamic"), earley(grammar)
        for text in texts:
            outcomes.append(accepts(constraint, text))
            assert parses(default, text) <= outcomes[-1] <= parses(complete, text), (grammar, text)
    assert min(outcomes.count(True), outcomes.count(False)) > 40


COMMON = "\n%import common (INT, NEWLINE, WS, CNAME, NUMBER, ESCAPED_STRING, C_COMMENT, CPP_COMMENT)\n"
PROGRAM = r"""
    start: statement+
    statement: "let" CNAME "=" sum ";" | "if" sum "{" statement* "}" | "int" CNAME ";" | sum ";"
    sum: sum ("+" | "/" | "in" | "..") atom | atom
    atom: NUMBER | CNAME | STRING | "(" sum ")"
    STRING: /"(\\"|[^"])*"/
    %ignore WS
    %ignore C_COMMENT
    %ignore CPP_COMMENT
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: "<t>" TEXT "</t>"\nTEXT: /.+/', ["<t>a</b></t>", "<t>a</t></t>"], ["<t></t>", "<t>a"]),
        ('start: "<t>" (/.+/ | start) "</t>"\n%ignore " "', ["<t> <t>a</t> b</t>"], ["<t>\n</t>"]),
        ("start: (INT NEWLINE)+\n%ignore WS", ["1\n", "1\n 2\r\n\n"], ["1", "1 2\n", "1 \n"]),
        ('start: W (", " W)* ", and " W\nW: /[a-z]+/', ["bee, ant, and bee", "a, and, and b"], ["a, b"]),
        ('start: W (", " W)* ", and" W | "(" start ")"\nW: CNAME\n%ignore " "', ["(a, ant, and b)"], ["a"]),
        ('start: S "ed"\nS: "list" | "listen"', ["listed", "listened"], ["listeed"]),
        (r'start: /\/\*.*?\*\//s "x"', ["/* a\n*/x", "/***/x"], ["/* a */ b */x"]),
        ('start: /".*?"/ ("," /".{0,40}?"/)*', ['"a","b"'], ['"a"b"', '"a","b" "']),
        (r'start: /".*?(?<!\\)(\\\\)*?"/', [r'"a\"b"', r'"a\\"'], [r'"a\\"b"', r'"a\"']),
        ('start: Q\nQ: "<" _STRING_ESC_INNER ">"\n%import common._STRING_ESC_INNER', [r"<\>>"], ["<a>>"]),
        ('start: "a" "b"\n%ignore WS', [" a b ", "\nab"], ["a a", " "]),
        ('start: "a" "b"\n%ignore /#[^\\n]*/\n%ignore "\\n"', ["#x\na#\nb#y"], ["a#b"]),
        ('start: A | b\nA.2: "a"\n!b.-1: "b" -> bee', ["a", "b"], ["ab"]),
        ('start: "a" // one\n\n  # two\n  | "b" \\\n "c"', ["a", "bc"], ["b"]),
        (r"start: /if\b/ CNAME | /(?!if\b)\w+/ INT" + "\n%ignore WS", ["if x", "iffy 1"], ["ifx", "if 1"]),
        ('start: /[0-9]+(?=px)/ CNAME | "-" /(?<![0-9])e/', ["12px", "-e"], ["12em"]),
        (
            'start: l{INT, ","} l{"x", s}\ns: ";"\nl{it, by}: "[" it (by it)* "]"',
            ["[1,2][x;x]"],
            ["[1][x,x]"],
        ),
        ('start: two{one, "a"}\none{x}: x\ntwo{f, x}: f{x} f{"b"}', ["ab"], ["aa"]),
        ('start: a B\na: "a"\nB: "b"\n%extend a: "c"\n%override B: "d"', ["ad", "cd"], ["ab"]),
        ("start: N WS\n%import common.DIGIT -> N", ["1 "], ["1"]),
        (r'start: "\x41\u00e9\t\\\"\d\/\b" "\U0001F327"', ['Aé\t\\"\\d\\/\\b🌧'], ["A"]),
        ('start: /a  b # c\n c/x /d/i "E"i', ["abcDe"], ["a b"]),
        ('start: "a" | "b" loop\nloop: "c" loop', ["a"], ["bc"]),
        (
            PROGRAM,
            ['let x = 1.5e3 / y; // a\nif x in 1 ..2 { /* b */ "c\\"" + iffy; }', "int integer;"],
            ["let x = // 1;", "x y;", "/* a */ b */;"],
        ),
    ],
)
def test_grammars_written_for_lark(grammar, good, bad):
    parser, constraint = earley(grammar + COMMON), bytegate.lark(grammar + COMMON)
    for text in good + bad:
        assert (parses(parser, text), accepts(constraint, text)) == (text in good,) * 2, text


@pytest.mark.parametrize("library", LIBRARIES)
def test_imported_terminals_match_what_larks_own_do(library):
    texts = [
        "".join(row) for size in range(1, 4) for row in itertools.product('1.e-_Z"\\ \n\r#/', repeat=size)
    ]
    texts += ["/***/", "/* a */*/", "1.e-1", "+.1E1", '"\\""', '"\\\\""', '"\n"', "\xa0", "\t", "\f"]
    for name in LIBRARIES[library].keys() - {"_STRING_INNER", "_STRING_ESC_INNER"}:
        grammar = f"start: {name}\n%import {library}.{name}"
        pattern = re.compile(earley(grammar).terminals[0].pattern.to_regexp())
        theirs = [text for text in texts if (found := pattern.match(text)) and found[0] == text]
        assert theirs and [text for text in texts if accepts(bytegate.lark(grammar), text)] == theirs, name


def test_a_rule_that_can_never_end_is_not_entered():
    matcher = byte_vocab().matcher(bytegate.lark('start: "a" | "b" loop\nloop: "c" loop'))
    assert not matcher.allows(ord("b"))


@pytest.mark.parametrize(
    ("grammar", "whole"),
    [
        (PROGRAM + COMMON, ["/[A-Z_a-z][0-9A-Z_a-z]*/", r"/\/\/[^\n]*/", r'/"(?:\\"|[^"])*"/']),
        ('start: "<a>" (/[^<]+/ | start)* "</a>"', ["/[^<]+/"]),
        ('start: /[^,()]+/ | "(" start ("," start)* ")"\n%ignore " "', [r"/[^\(\),]+/"]),
        ('start: "<t>" /.+/ "</t>"', [r"/<t>[^\n]+<\/t>/"]),
    ],
)
def test_names_strings_and_free_text_stay_whole_lexemes(grammar, whole):
    assert [lexeme for lexeme in whole if lexeme not in bytegate.lark(grammar).grammar] == []
