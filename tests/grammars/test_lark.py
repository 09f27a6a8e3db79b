import json
import os
import pickle
import random

import llguidance
import pytest

import bytegate
from bytegate import ConstraintError, GenerationError
from bytegate_grammars.constraint import Violation
from bytegate_grammars.rules import Grammar
from support import STOP, accepts, byte_vocab, random_walk

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
MARKERS = ["[TOOL_CALLS]", "[/INST]", "<think>", "<two words>"]


@pytest.fixture(scope="module")
def marked():
    """Bytes, a stop token, and MARKERS from id 257 on."""
    pieces = [*(bytes([i]) for i in range(256)), b"<stop>", *(name.encode() for name in MARKERS)]
    return bytegate.Vocabulary.from_tokens(pieces, eos=STOP, control=MARKERS[:2], user_defined=MARKERS[2:])


def test_everyday_lark():
    constraint = bytegate.lark("""
        // A comment with <think>, ~ and %json in it.
        ?start: item ("," item)~0..2 [END] -> items
        item: WORD | "<b>" | /<[0-9]~>/ | "x".."z" INT
        END: "."
        %import common (WORD, INT)
        %ignore " "
    """)
    assert accepts(constraint, "ab, <b> ,<1~>.") and not accepts(constraint, "a,b,c,d")
    assert constraint.parse("ab,c") == "ab,c"
    with pytest.raises(GenerationError, match="ends early"):
        constraint.parse("ab,")


@pytest.mark.parametrize(
    ("written", "token"),
    [
        ("[TOOL_CALLS]", 257),
        ("<[TOOL_CALLS]>", 257),
        ("[/INST]", 258),
        ("<think>", 259),
        ('<"<two words>">', 260),
    ],
)
def test_a_named_token_is_that_token_and_not_its_text(marked, written, token):
    constraint = bytegate.lark(f'start: {written} "x"')
    assert marked.matcher(constraint).mask().nonzero()[0].tolist() == [token]
    assert f"<[{token}]>" in constraint.grammar_for(marked)
    assert constraint.parse(marked[token].decode() + "x")
    with pytest.raises(GenerationError):
        constraint.parse("x")
    with pytest.raises(ConstraintError, match="grammar_for"):
        constraint.grammar  # noqa: B018
    with pytest.raises(ConstraintError, match=r"line 1, column 8.*no control or user-defined token"):
        byte_vocab().matcher(constraint)


def test_a_spelling_in_finished_text_may_be_the_token_or_text():
    constraint = bytegate.lark("start: /[a-z<>]*/ <think> /[0-9]+/")
    assert constraint.parse("a<think>b<think>1")
    with pytest.raises(GenerationError):
        constraint.parse("a<think>1<think>1")


def test_a_named_stop_token_ends_the_grammar(model):
    assert model("Say yes.", bytegate.lark('start: "yes" <|im_end|>')) == "yes"
    assert accepts(bytegate.lark('start: "yes" <stop>\n%ignore " "'), "yes ")


@pytest.mark.parametrize(
    "grammar",
    [
        'start: ~"a"',
        "start: T\nT: ~/a/+",
        'start: T\nT: ~~~("a" | U) & ~ U\nU: "b"',
        'start: ~["a"] | ~"a".."c"',
    ],
)
def test_negation_lets_no_control_token_in(marked, grammar):
    matcher = marked.matcher(bytegate.lark(grammar))
    for _ in range(2):
        assert not matcher.mask()[257:].any() and not matcher.mask()[0x80]
        matcher.advance(ord("z"))


CALLS = """
    start: call* TEXT
    TEXT: /(.|\\n)*/
    head[lazy]: TEXT "<call"
    call: head ">" %json {"type": "integer"} "</call>"
"""
ORDERS = """
    start: order::0x0
    order::_: "" %if is_ones([0:2])
        | "a" order::set_bit(0) %if bit_clear(0)
        | "ab" order::set_bit(1) %if and(bit_clear(1), true)
    %ignore " "
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (CALLS, ["Hi <call>1</call> there", "<cal"], ["Hi <call>x", "<call"]),
        ('start: a "!"\na[capture="x", suffix="b"]: /.*/', ["ab!"], ["abb!"]),
        (ORDERS, ["aab", "aba", " a ab "], ["a", "aa"]),
        ('start: T "s" | "(" start ")"\nT: /[a-z]+/ & ~"if"', ["(cats)"], ["ifs"]),
        ('start: S "."\nS: %regex {"substring_words": "a b c"}', ["a b.", "."], ["a c."]),
        ('start: "<" %lark {\nstart: a+\na: "a"\n%ignore " "\n} a\na: ">"', ["<a a>"], ["<>"]),
        ('%llguidance {"ignore_once": true}\nstart: "a" "b"\n%ignore / {1,2}/', ["a  b"], ["a   b"]),
        ('start: my-rule{2,} "b"{,1} "c"{2}\nmy-rule: "a"', ["aacc", "aaabcc"], ["acc"]),
        (r"start: /^[[:alpha:]]\p{Greek}[a-z&&[^b]]\x{21}$/ /(?i-u:s\w)/", ["aαc!Sa"], ["aαb!sa", "aαc!ſa"]),
        ('start: /a{2}{2}/ /x|xy/ "\\ud83c\\udf27"', ["aaaaxy🌧"], ["aax🌧"]),
        ('start: W (", " W)* ", and " %json {"const": 1}\nW: /[a-z]+/', ["a, ant, and 1"], ["a, 1"]),
    ],
)
def test_llguidances_additions(grammar, good, bad):
    assert [text for text in good + bad if accepts(bytegate.lark(grammar), text)] == good


def test_negation_keeps_its_meaning():
    constraint = bytegate.lark('start: T\nT: /[a-z]+/ & ~"if" & ~("x" ~"y")')
    assert [accepts(constraint, text) for text in ["if", "iff", "xa", "xy"]] == [False, True, False, True]


def test_an_embedded_schema_is_read_like_any_other():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    constraint = bytegate.lark(f'start: ("=" %json {json.dumps(schema, indent=1)})+')
    assert accepts(constraint, '={"n": 1}={"n": 2}') and not accepts(constraint, '={"n": 1, "z": 2}')
    compact = json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})
    assert accepts(bytegate.lark(f"start: %json {compact}"), '{"n":1}')


@pytest.mark.parametrize("ending", ["", ";"])
def test_an_embedded_schema_keeps_its_deferred_checks(ending):
    schema = json.dumps({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    constraint = bytegate.lark(f'start: "x" %json {schema} "{ending}"')
    assert [check.keyword for check in constraint.deferred] == ["uniqueItems"]
    assert accepts(constraint, f"x[1, 2]{ending}") and not accepts(constraint, f"x[1, 1]{ending}")
    with pytest.raises(GenerationError, match="schema at line 1, column 12"):
        constraint.parse(f"x[1, 1]{ending}")


COUNTS = 'start: "Counts: " %json {"type": "object", "additionalProperties": {"type": "integer"}} "."'


def test_an_embedded_object_repeats_no_key():
    constraint = bytegate.lark(COUNTS)
    assert accepts(constraint, 'Counts: {"a": 1, "b": 1}.')
    assert not accepts(constraint, 'Counts: {"a": 1, "a": 1}.')
    watcher = constraint.watcher().after(b'Counts: {"a": 1, ')
    assert watcher.settled == len("Counts: ")
    assert watcher.after(b'"b": 1}.').settled == len('Counts: {"a": 1, "b": 1}.')
    with pytest.raises(Violation) as caught:
        watcher.after(b'"a": 1}.')
    assert caught.value.start == len('Counts: {"a": 1, ')


def test_a_model_is_steered_away_from_a_repeated_key(model):
    schema = {"type": "object", "propertyNames": {"pattern": "^[a-z]$"}, "additionalProperties": {"const": 1}}
    constraint = bytegate.lark(
        f"start: %json {json.dumps(schema | {'minProperties': 2, 'maxProperties': 2})}"
    )
    text = model('Copy this: {"a": 1, "a": 1}', constraint, max_tokens=60)
    assert len(json.loads(text)) == 2


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start: "é" item', "line 1, column 12.*no rule or terminal 'item'"),
        ('start: %json {"type": "null"} <think> ~"a"\n\nx: "é" : "b"', "line 3, column 8"),
        ('start: ("a"', "column 8.*never closed"),
        ('start: "a")', "column 11.*closes nothing"),
        (r"start: /(a|b)\1/", "column 8.*back-reference.*list the cases"),
        ("start: /a(/", "column 8.*unterminated"),
        ("start: 'a'", "column 8.*double quotes"),
        ('start ::= "a"', "column 7.*GBNF"),
        ('start: "b".."a"', "column 8.*no range"),
        ('start: "a"~3..2', "column 11.*out of order"),
        ('start: "a"\nstart: "b"', "line 2, column 1.*defined twice"),
        ('start: T\nT: "a" T?', "line 2, column 8.*part of itself"),
        ('start: T\nT: a\na: "a"', "line 2, column 4.*lower case"),
        ("start: _INDENT\n%declare _INDENT", "column 8.*only declared"),
        ("start: A\n%import .other.A", "line 2, column 9.*cannot be imported.*paste"),
        ('start: t{"a"}\nt{x, y}: x y', "column 8.*takes 2 arguments"),
        ('start: t{"a"}\nt{x}: x | t{t{x}}', "line 2.*without end"),
        ('start: "(" /.+/ %json {"type": "object"} ")"', "column 12.*takes in"),
        ('start: /a(?!\\{")/ %json {"type": "object"}', "column 8.*look-arounds"),
        ("start: /[a-z]{1,20}.*?;/", "column 8.*lazy.*with a class"),
        ('start: p::0\np::_: "a" %if odd(_)', "odd.*parametric"),
        ('start: %regex {"substring": 1}', "column 8.*substring"),
        ('main: "a"', "no rule 'start'"),
        ('start: %json {"type": }', "column 23.*not JSON"),
        ('start: %json {"type": "string", "pattern": "("}', "schema at line 1, column 8"),
        ('start: %json {"x-guidance": {"lenient": true}}', "x-guidance"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: /.*/', "allow_invalid_utf8"),
        ("start: <[*]>", "control tokens"),
        ("start: <[^5]>", "control tokens"),
        ('start[stop="x"]: /.*/', "suffix="),
        ("start[max_tokens=3]: /.*/", "bound the length"),
        ("start: start", "matches no text"),
    ],
)
def test_errors_give_line_and_column(grammar, message):
    with pytest.raises(ConstraintError, match=message):
        bytegate.lark(grammar)


def test_garbage_is_refused_or_lets_no_control_token_in(marked):
    rng, read = random.Random(0), 0
    bits = [
        *'()[]{}|*+?"/~~~&<>#\n:2',
        '"a"',
        '"a"',
        "/[^a]/",
        "T",
        "T",
        "\nT: ",
        "%lark {start: ",
        "..",
        "%json ",
    ]
    for _ in range(1000 * ROUNDS):
        text = "start: " + " ".join(rng.choices(bits, k=rng.randint(1, 6))) + '\nT: "b"'
        try:
            matcher = marked.matcher(bytegate.lark(text))
        except ConstraintError:
            continue
        assert not matcher.mask()[257:].any(), text
        read += 1
    assert read > 20


@pytest.mark.parametrize(
    "constraint",
    [
        lambda: bytegate.regex(r"(?=.*a)[a}{/]{0,3}"),
        lambda: bytegate.regex(r"a?"),
        lambda: bytegate.choice(["}", "", "a", "ab"]),
        lambda: bytegate.lark('start: "}" %json {"type": "boolean"} // no line break after this'),
        lambda: bytegate.gbnf('root ::= "{" root? "}"'),
        lambda: bytegate.stock("arithmetic"),
    ],
)
def test_each_kind_pickles_and_nests_in_another_grammar(constraint):
    inner = pickle.loads(pickle.dumps(constraint()))
    assert inner is constraint()
    outer = Grammar((), [f'start: "<" %lark {{\n{inner.grammar}}} ">"'], forces_little=False)
    assert llguidance.grammar_from("ebnf", inner.grammar) == llguidance.grammar_from("lark", inner.grammar)
    walks = [random_walk(byte_vocab().matcher(outer), 257, seed) for seed in range(10)]
    texts = [bytes(tokens[1:-2]).decode() for tokens in walks if tokens]
    assert texts and [*map(inner.parse, texts)] == texts


def test_a_short_grammar_is_its_own_shape_unless_it_names_a_token():
    constraint = bytegate.lark("""
        start: INT ("," INT)*
        %import common.INT
    """)
    assert (
        constraint.shape == 'text that matches this Lark grammar:\nstart: INT ("," INT)*\n%import common.INT'
    )
    assert bytegate.gbnf('a ::= "x"', root="a").shape.endswith('grammar, from its rule a:\na ::= "x"')
    assert bytegate.lark('start: <think> "a"').shape is None
    assert bytegate.gbnf('root ::= <[7]> "a"').shape is None
    assert bytegate.gbnf('root ::= "\x1b"').shape is None
