"""Choices, patterns and GBNF: the time to compile one and mask each token of a text, beside the peers."""

import ctypes
import json
import os

import llama_cpp
import llguidance
import numpy as np

import bytegate
from bytegate.vocab.llamacpp import quiet
from convert_model import cached_gguf
from timing import print_table, race, ratio, spread

RECORD = json.dumps(
    {"name": "Ana Lima", "age": 31, "note": "Moved to Porto and teaches maths.", "tags": ["a"]}
)
SCHEMA = {
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "note": {"type": "string"},
        "tags": {"type": "array"},
    },
    "required": ["name", "age", "note", "tags"],
}
PROGRAM = "int main(){int total = 0;while(total<100){total = total+step(total);}return total;}"
WORDS = [f"{number * 7919:x} item" for number in range(2_000)]
GRAMMARS = llama_cpp.llama_grammar

# For each: how bytegate takes it, how llguidance does, the same as GBNF, and a text.
CASES = {
    "GBNF, any JSON": (bytegate.gbnf, "gbnf", GRAMMARS.JSON_GBNF, GRAMMARS.JSON_GBNF, RECORD),
    "GBNF, from a schema": (
        bytegate.gbnf,
        "gbnf",
        *[GRAMMARS.json_schema_to_gbnf(json.dumps(SCHEMA))] * 2,
        RECORD,
    ),
    "GBNF, C": (bytegate.gbnf, "gbnf", GRAMMARS.C_GBNF, GRAMMARS.C_GBNF, PROGRAM),
    "Pattern": (bytegate.regex, "regex", "[a-z.]+@[a-z]+", 'root ::= [a-z.]+ "@" [a-z]+', "ana.lima@example"),
    "2,000 options": (
        bytegate.choice,
        "choice",
        WORDS,
        "root ::= " + " | ".join(map(json.dumps, WORDS)),
        WORDS[-1],
    ),
}


def contenders(case, vocab, native_vocab):
    make, kind, source, as_gbnf, text = case
    tokens, tokenizer = vocab.encode(text), vocab.to_llguidance()
    fresh = np.zeros(len(vocab), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    fresh["id"] = range(len(vocab))

    def ours():
        matcher = vocab.matcher(make(source))
        for token in tokens:
            matcher.bitmask()
            matcher.advance(token)

    def engine():
        matcher = llguidance.LLMatcher(tokenizer, llguidance.grammar_from(kind, source), log_level=0)
        for token in tokens:
            matcher.compute_bitmask()
            matcher.consume_token(token)
        return not matcher.is_error()

    def native():
        sampler = llama_cpp.llama_sampler_init_grammar(native_vocab, as_gbnf.encode(), b"root")
        for token in tokens:
            data = fresh.copy()
            array = llama_cpp.llama_token_data_array(
                data.ctypes.data_as(llama_cpp.llama_token_data_p), len(data)
            )
            llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
            llama_cpp.llama_sampler_accept(sampler, token)
        llama_cpp.llama_sampler_free(sampler)

    return {"bytegate": ours, "llguidance": engine, "llama.cpp": native}


def main():
    path = cached_gguf()
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    with quiet():
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), options)
    vocab, rows = bytegate.Vocabulary.load(path), []
    # A vocabulary builds its slices once masks have been slow. llguidance is handed its own ready-made.
    warm = vocab.matcher(bytegate.gbnf("root ::= .{0,500}"))
    for token in vocab.encode("a " * 200):
        warm.bitmask()
        warm.advance(token)
    for name, case in CASES.items():
        runs = contenders(case, vocab, llama_cpp.llama_model_get_vocab(model))
        first = race({"bytegate": runs["bytegate"]}, rounds=1)["bytegate"]
        seconds = race(runs, rounds=5)
        peers = [
            f"{spread(seconds[peer])} ({ratio(seconds[peer], seconds['bytegate'])})"
            for peer in list(runs)[1:]
        ]
        if not runs["llguidance"]():
            peers[0] = "fails at its default limits"
        rows.append([name, f"{first[0] * 1e3:.3g} ms", spread(seconds["bytegate"]), *peers])
    header = ["Constraint", "bytegate, first use", "bytegate", "llguidance", "llama.cpp"]
    print_table("Compiling a text constraint and masking each token", header, rows)
    llama_cpp.llama_model_free(model)


if __name__ == "__main__":
    main()
