"""Forced text is found a stretch at a time, however long it is, and is the same as the engine would find."""

import json

import pytest
from hypothesis import given

import bytegate
from bytegate_grammars import limits
from schema_strategies import schemas
from support import byte_vocab, random_walk, run_python


def doubling(line, count=40):
    return "".join(line.format(number, number + 1) + "\n" for number in range(count))


def after_a_boolean(schema, **more):
    return {"type": "array", "prefixItems": [{"type": "boolean"}, schema], "minItems": 2, **more}


def many(item, count=2_000_000_000):
    return {"type": "array", "items": item, "minItems": count}


def pair_of(name):
    return {"type": "array", "prefixItems": [{"$ref": f"#/$defs/{name}"}] * 2, "minItems": 2, "items": False}


PAIRS = {f"d{number}": pair_of(f"d{number + 1}") for number in range(40)} | {"d40": {"const": 1}}

# Each forces gigabytes of text, or text without end. Beside it is a piece of that text.
LONG = [
    ("lark", 'start: A r\nA: /a+/ & /[a-z]+/\nr: "a" r "b" | "a"', "a" * 600),
    ("lark", 'start: /(?U)a+/ /(?U)a+/ %json {"type": "integer"}', "a"),
    ("lark", 'start: /[xy]/ r0\nr40: "ab"\n' + doubling("r{0}: r{1} r{1}"), "ab" * 300),
    ("lark", 'start: /[xy]/ A\nA: "a"{2000000000}', "a" * 600),
    ("lark", 'start: p::0\np::_: "a" p::incr(_) | "" %if is_ones(_)', "a" * 600),
    ("gbnf", 'root ::= [xy] r0\nr40 ::= "ab"\n' + doubling("r{0} ::= r{1} r{1}"), "ab" * 300),
    ("gbnf", 'root ::= [xy] (("a"{100000}){100000} | "a" root)', "a"),
    ("json_schema", after_a_boolean(many({"const": 1})), "1, " * 200),
    ("json_schema", after_a_boolean(many({"const": "a" * 100_000}, 100_000)), "a" * 600),
    ("json_schema", after_a_boolean(many({"type": "string", "pattern": "^a{90000}$"}, 900)), "a" * 600),
    ("json_schema", after_a_boolean(pair_of("d0"), **{"$defs": PAIRS}), "[1, 1], [1, 1]"),
]

SCRIPT = """
    import json, resource, sys
    sys.path.insert(0, sys.argv[1])
    import bytegate
    from scripted import random_model

    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    for kind, source, _ in json.load(open(sys.argv[2])):
        try:
            model = random_model(0)
            text = model.generate("Go", getattr(bytegate, kind)(source), max_tokens=700, describe=False,
                                  allow_repeats=True).text
        except (bytegate.Truncated, bytegate.GenerationError) as error:
            text = error.text
        print(json.dumps(text))
"""


def test_endless_forced_text_ends_at_max_tokens(tmp_path, request):
    (cases := tmp_path / "cases.json").write_text(json.dumps(LONG))
    texts = map(json.loads, run_python(SCRIPT, request.path.parent.parent, cases).splitlines())
    for (_, source, piece), text in zip(LONG, texts, strict=True):
        assert piece in text and len(text) <= 700, str(source)[:200]


def test_long_text_is_forced_in_the_tokenizers_own_split(vocab):
    text = " ".join(f"Internationally, café number {number} was unremarkable." for number in range(40))
    matcher = vocab.matcher(bytegate.gbnf(f'root ::= "{text}" | "{text}" "x" root "x"'))
    while forced := matcher.forced():
        assert len(vocab.decode_bytes(forced)) <= limits.FORCED_BYTES
        for token in forced:
            assert matcher.mask().nonzero()[0].tolist() == [token]
            matcher.advance(token)
    assert matcher.tokens == vocab.encode(text) and matcher.can_stop


def test_named_tokens_are_forced_with_the_text_around_them(vocab):
    matcher = vocab.matcher(bytegate.lark('start: "Hello there" <|im_start|> "user\\n" /[a-z]+/'))
    assert matcher.forced() == vocab.encode("Hello there<|im_start|>user\n", special=True)


@given(schemas())
def test_reading_ahead_finds_what_the_engine_does(vocab, schema):
    grammar = bytegate.json_schema(schema).grammar
    engine, ours = vocab._matcher(grammar, None, True), vocab._matcher(grammar + "\n", None)
    assert engine.grammar.engine_forces and not ours.grammar.engine_forces
    for token in random_walk(engine.fork(), len(vocab), seed=0, limit=40) or ():
        assert ours.forced() == engine.forced()
        ours.advance(token)
        engine.advance(token)


RECORD = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}, "b": {"format": "date"}, "c": {}}}


@pytest.mark.parametrize(
    ("schema", "is_little"),
    [
        (RECORD, True),
        (many(RECORD, 3), True),
        (many(RECORD, 100_000), False),
        ({"type": "object", "minProperties": 100_000}, False),
        ({"type": "object", "propertyNames": {"pattern": "^a{90000}b*$"}}, False),
        ({"const": "a" * 300_000}, False),
        ({"properties": {"next": {"$ref": "#"}, "tail": {"const": "a" * 9_000}}}, False),
    ],
    ids=range(7),
)
def test_the_engine_looks_for_forced_text_only_where_there_is_little(schema, is_little):
    assert byte_vocab().matcher(schema).grammar.engine_forces == is_little


@pytest.mark.parametrize(
    ("kind", "source", "is_little"),
    [
        ("regex", r"Date: \d{4}(-\d\d)*", True),
        ("regex", "[xy](a{300}){300}", False),
        ("regex", "(?=(a{3})+$)(?=(a{5})+$)(a{7})+", False),
        ("choice", ["yes", "no"], True),
        ("choice", ["a" * 100_000], False),
        ("gbnf", 'root ::= "id" number\nnumber ::= [0-9]+', True),
        ("gbnf", 'root ::= [xy] ("a"{300}){300}', False),
        ("gbnf", 'root ::= "a" root', False),
        ("gbnf", 'root ::= "[" (root ("," root)*)? "]" | [0-9]+', True),
        ("gbnf", 'root ::= "a" root "b"{70} | "c"', False),
        ("gbnf", 'root ::= "a" root "b" | "c" loop\nloop ::= "d" loop "e"', False),
        ("gbnf", 'root ::= "a"{400} list "b"{400}\nlist ::= "[" list? "]"', True),
        ("lark", 'start: ("Question " T "\\nAnswer: " ("yes" | "no") | "(" start ")")+\nT: /.+/', True),
        ("lark", 'start: A r\nA: /a+/ & /[a-z]+/\nr: "a" r "b" | "a"', False),
        ("stock", "json", True),
    ],
    ids=range(15),
)
def test_so_it_does_in_text(kind, source, is_little):
    assert byte_vocab().matcher(getattr(bytegate, kind)(source)).grammar.engine_forces == is_little


def test_a_short_schema_says_nothing_of_the_grammar_around_it():
    assert not byte_vocab().matcher(bytegate.lark('start: %json {"const": 1}')).grammar.engine_forces
