import ctypes
import json
import os
import pickle
import random

import llama_cpp
import numpy as np
import pytest

import bytegate
from bytegate import ConstraintError
from bytegate.vocab.llamacpp import quiet
from bytegate_grammars.rules import lexemes
from support import accepts, byte_vocab

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
TOKEN_DATA = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


@pytest.fixture(scope="module")
def agree(gguf_path, vocab):
    """Walks at random through a grammar, asserting that llama.cpp's own sampler allows the same of `ids`."""
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    with quiet():
        model = llama_cpp.llama_model_load_from_file(os.fsencode(gguf_path), options)

    def agree(grammar, ids, walks, steps):
        with quiet():
            start = llama_cpp.llama_sampler_init_grammar(
                llama_cpp.llama_model_get_vocab(model), grammar.encode(), b"root"
            )
        if not start:
            return False
        rng, stop, constraint = random.Random(0), min(vocab.eos_ids), bytegate.gbnf(grammar)
        for _ in range(walks):
            sampler, matcher, text = llama_cpp.llama_sampler_clone(start), vocab.matcher(constraint), b""
            for _ in range(steps):
                data = np.zeros(len(ids) + 1, TOKEN_DATA)
                data["id"] = [*ids, stop]
                pointer = data.ctypes.data_as(llama_cpp.llama_token_data_p)
                array = llama_cpp.llama_token_data_array(pointer, len(data), -1, False)
                llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
                theirs = set(data["id"][data["logit"] == 0].tolist())
                ours = set(filter(matcher.allows, [*ids, stop]))
                assert ours == theirs, (grammar, text, [vocab[token] for token in ours ^ theirs])
                if not (choices := sorted(theirs - {stop})):
                    break
                # Letters are most of any vocabulary, and would keep a walk inside one string.
                token = rng.choices(choices, [1 if vocab[token].isalnum() else 5 for token in choices])[0]
                llama_cpp.llama_sampler_accept(sampler, token)
                matcher.advance(token)
                text += vocab[token]
            llama_cpp.llama_sampler_free(sampler)
        llama_cpp.llama_sampler_free(start)
        return True

    yield agree
    llama_cpp.llama_model_free(model)


@pytest.fixture(scope="module")
def everyday_ids(vocab):
    words = [
        "é",
        "雨",
        "int",
        "while(",
        "if(",
        "return",
        "else",
        "true",
        "null",
        '":',
        '",',
        '"}',
        "[]",
        '{"',
        "/*",
        "*/",
        "//",
        "){",
        ");",
        "12",
        "\\u",
    ]
    pieces = [*map(chr, range(32, 127)), "\n", "\t", "  ", *words]
    return sorted({token for piece in pieces for token in vocab.encode(piece) if token not in vocab.eos_ids})[
        :400
    ]


def random_grammar(rng):
    def options(depth):
        return " | ".join(
            " ".join(item(depth) for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2))
        )

    def item(depth):
        atoms = [
            '"a"',
            '"b"',
            '"ab"',
            '"aab"',
            '"é"',
            '"è"',
            '""',
            "[ab]",
            "[^a]",
            '"c" root',
            "x",
            "y",
            "x",
            "y",
        ]
        text = f"({options(depth - 1)})" if depth and rng.random() < 0.2 else rng.choice(atoms)
        return text + rng.choice(["*", "+", "?", "{2}", "{1,3}", "{2,}"]) * (rng.random() < 0.3)

    # Each rule has a way out, as llama.cpp would walk into one that has none.
    x, y = options(1).replace("x", "y"), options(0).replace("x", '"b"').replace("y", '"a"')
    y = y.replace('"c" root', rng.choice(['"c"', '"c" y', '"c" root "c"']))
    return f'root ::= {options(1)} | "cc"\nx ::= {x} | "ba"\ny ::= {y} | "c"\n'


def test_random_grammars_mean_what_they_mean_to_llama_cpp(agree, vocab):
    rng = random.Random(0)
    ids = [token for piece in ["a", "b", "c", "ab", "ba", "é", "è"] for token in vocab.encode(piece)]
    compared = sum(agree(random_grammar(rng), ids, walks=6, steps=7) for _ in range(80 * ROUNDS))
    assert compared > 40


@pytest.mark.parametrize("name", ["arithmetic", "c", "english", "json", "list"])
def test_llama_cpps_sample_files(agree, everyday_ids, corpus, name):
    assert agree((corpus / "gbnf" / f"{name}.gbnf").read_text(), everyday_ids, walks=3 * ROUNDS, steps=50)


@pytest.mark.parametrize("name", ["JSON_GBNF", "JSON_ARR_GBNF", "CHESS_GBNF", "JAPANESE_GBNF", "C_GBNF"])
def test_llama_cpp_pythons_own_grammars(agree, everyday_ids, name):
    assert agree(getattr(llama_cpp.llama_grammar, name), everyday_ids, walks=2 * ROUNDS, steps=40)


@pytest.mark.parametrize(
    "properties",
    [
        {"name": {"type": "string", "maxLength": 80}, "age": {"type": "integer"}, "ok": {"type": "boolean"}},
        {"any": {"type": "object"}, "list": {"type": "array", "items": {"type": "number"}, "maxItems": 3}},
        {
            "day": {"type": "string", "format": "date"},
            "code": {"type": "string", "pattern": "^[a-c]{2,4}-x+$"},
        },
        {
            "kind": {"enum": ["a", "ab", 1, 12, None]},
            "more": {"anyOf": [{"type": "array"}, {"type": "null"}]},
        },
    ],
)
def test_grammars_that_llama_cpp_python_makes_from_schemas(agree, everyday_ids, properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    grammar = llama_cpp.LlamaGrammar.from_json_schema(json.dumps(schema))
    assert bytegate.gbnf(grammar) is bytegate.gbnf(grammar._grammar)
    assert agree(grammar._grammar, everyday_ids, walks=2 * ROUNDS, steps=50)


@pytest.mark.parametrize(
    "grammar",
    [
        r'root ::= [-a] [a-] [^^] [\]\[] [z-ab] "\x41\u00e9\t\\\"" []',
        'root ::= "ab"{2} "c"{1,2}{2} .  # a comment\r\n',
        'root ::=\n  ("a" # one\n  | "b") |\n  "c"\nroot ::= "d" | 1st-X\n1st-X ::= | "e"',
        'root ::= "#" "::=" "/" "<x>" "%json"',
    ],
)
def test_corners_of_the_syntax(agree, everyday_ids, grammar):
    assert agree(grammar, everyday_ids, walks=4, steps=12)


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= [a-z]+ tail\ntail ::= "s" | "(" tail ")"', "cats"),
        ('root ::= "é"+ tail\ntail ::= "è" | "(" tail ")"', "ééè"),
        ('root ::= "a" tail | "abc"\ntail ::= "bd" | "(" tail ")"', "abd"),
        ('root ::= root "+" "1" | "1"', "1+1+1"),
        ('root ::= "a" root | "b"', "a" * 30_000 + "b"),
    ],
    ids=["greedy", "shared first byte", "no going back", "left recursion", "long right recursion"],
)
def test_text_that_a_greedy_lexer_would_lose(grammar, text):
    assert accepts(bytegate.gbnf(grammar), text) and not accepts(bytegate.gbnf(grammar), text + "!")


def test_strings_stay_whole_lexemes():
    grammar = bytegate.gbnf(
        llama_cpp.LlamaGrammar.from_json_schema('{"properties": {"a": {"type": "object"}}}')
    )
    rules = [line for line in grammar.grammar.splitlines() if line[0].islower()]
    assert len(rules) > 2 and not any("[^" in line or "CHAR" in line for line in rules)


def test_single_characters_are_the_lexemes_when_choosing_takes_too_long(agree, everyday_ids, monkeypatch):
    monkeypatch.setattr(lexemes, "_STEPS", -(10**6))
    grammar = llama_cpp.llama_grammar.JSON_GBNF + "\n# not in the cache"
    assert agree(grammar, everyday_ids, walks=1, steps=30)
    assert '"t" "r" "u" "e"' in bytegate.gbnf(grammar).grammar


def test_tokens(vocab):
    constraint = bytegate.gbnf('root ::= <|im_start|> !<[3]>* <[3]> "a"')
    matcher = vocab.matcher(constraint)
    matcher.advance(vocab.marker_id("<|im_start|>"))
    assert [token for token in vocab.markers.values() if matcher.mask()[token]] == [3]
    text = f"<|im_start|>hm{vocab[3].decode()}a"
    assert constraint.parse(text) == text


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('root ::= "a" b', "line 1, column 14.*no rule 'b'"),
        ('main ::= "a"', "no rule 'root'"),
        ('root ::= "a"\n  "b"', "line 2, column 3.*should start"),
        ('root ::= ("a"\nb ::= "b"', "line 1, column 10.*never closed"),
        ('root ::= "a', "column 10.*never closed"),
        (r'root ::= "a\d"', "column 12.*escape"),
        ('root ::= "a"{3,2}', "out of order"),
        ("root ::= * 'a'", "nothing to repeat"),
        ("root ::= !<a>", "control token"),
        ("json.gbnf", "pathlib.Path"),
        (7, "not int"),
    ],
)
def test_errors_give_line_and_column(grammar, message):
    with pytest.raises(ConstraintError, match=message):
        bytegate.gbnf(grammar)


def test_garbage_is_read_or_refused():
    rng, read = random.Random(0), 0
    bits = [
        *'()[]{}|*+?"\\-^.,#<>!\n 12',
        "root?",
        '"a"',
        "[a-z]",
        "x?",
        "\nx ::= ",
        "\\x",
        "\\U",
        "{2}",
        " ",
    ]
    for _ in range(1500 * ROUNDS):
        try:
            constraint = bytegate.gbnf("root ::= " + "".join(rng.choices(bits, k=rng.randint(0, 6))))
            read += byte_vocab().matcher(constraint).mask().any()
        except ConstraintError as error:
            assert error.problems or "matches no text" in str(error), error
    assert read > 100


def test_a_path_another_root_and_pickling(tmp_path):
    (tmp_path / "g.gbnf").write_text('answer ::= "größe"', encoding="utf-16")
    assert (
        pickle.loads(pickle.dumps(bytegate.gbnf(tmp_path / "g.gbnf", root="answer"))).parse("größe")
        == "größe"
    )
