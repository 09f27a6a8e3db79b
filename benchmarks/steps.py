"""The cost of one token in a loop of your own, beside llguidance's helpers, xgrammar and glrmask."""

import gc
import json
import time
from contextlib import suppress
from functools import partial
from statistics import median
from timeit import timeit

import glrmask
import llguidance
import llguidance.numpy as helpers
import numpy as np
import torch
import xgrammar

import bytegate
from conformance import load
from contenders import SEPARATORS
from convert_model import cached_gguf
from timing import print_table, ratio, spread
from vocabularies import llama3_gguf, widened_gguf
from workloads import CORPUS, large_tasks, small_tasks, unseen_tasks
from workloads import record as object_of

ROUNDS = 5
SCHEMAS = 1_000


def with_bytegate(vocab, **options):
    def step(matcher, logits, token):
        matcher.apply(logits)
        matcher.advance(token)

    def compile_schema(schema):
        return vocab.matcher(bytegate.json_schema(schema, **options)).fork

    return compile_schema, step


def with_llguidance(vocab):
    tokenizer, bitmask = vocab.to_llguidance(), helpers.allocate_token_bitmask(1, len(vocab))

    def step(matcher, logits, token):
        helpers.fill_next_token_bitmask(matcher, bitmask)
        helpers.apply_token_bitmask_inplace(logits, bitmask)
        assert matcher.consume_token(token)

    def compile_schema(schema):
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, SEPARATORS)
        return llguidance.LLMatcher(tokenizer, grammar, log_level=0).deep_copy

    return compile_schema, step


def with_xgrammar(vocab):
    pieces = [
        piece if vocab.kind(token) == bytegate.TokenKind.TEXT else b"" for token, piece in enumerate(vocab)
    ]
    info = xgrammar.TokenizerInfo(pieces, stop_token_ids=sorted(vocab.eos_ids))
    compiler = xgrammar.GrammarCompiler(info, max_threads=1)
    bitmask = xgrammar.allocate_token_bitmask(1, len(vocab))

    def step(matcher, logits, token):
        matcher.fill_next_token_bitmask(bitmask)
        xgrammar.apply_token_bitmask_inplace(torch.from_numpy(logits), bitmask)
        assert matcher.accept_token(token)

    def compile_schema(schema):
        grammar = compiler.compile_json_schema(schema, any_whitespace=False, separators=(", ", ": "))
        return lambda: xgrammar.GrammarMatcher(grammar)

    return compile_schema, step


def with_glrmask(vocab):
    pieces = {
        token: piece for token, piece in enumerate(vocab) if vocab.kind(token) == bytegate.TokenKind.TEXT
    }
    table = glrmask.Vocab.from_id_to_bytes(pieces)

    def step(state, logits, token):
        mask = state.mask()
        np.putmask(logits[: len(mask)], ~mask, -np.inf)
        assert state.commit_token(token)

    return lambda schema: glrmask.Grammar.from_json_schema(schema).compile(table).start, step


def seconds_per_token(start, step, rows, tokens):
    matcher, seconds = start(), 0.0
    for row, token in zip(rows, tokens, strict=False):
        logits = row.copy()  # As fresh from the model.
        before = time.thread_time()
        step(matcher, logits, token)
        seconds += time.thread_time() - before
    return seconds / len(tokens)


def compare_masks(label, vocab, outputs):
    libraries = {
        run.__name__[5:]: run(vocab) for run in (with_bytegate, with_llguidance, with_xgrammar, with_glrmask)
    }
    row = np.random.default_rng(0).normal(size=len(vocab)).astype(np.float32)
    times = {name: {"compile": [], "new": [], "reused": []} for name in libraries}
    for warming, (schema, text) in [(True, outputs[0])] * 20 + [(False, output) for output in outputs[1:]]:
        tokens = vocab.encode(text)
        for name, (compile_schema, step) in list(libraries.items())[: 2 if warming else None]:
            before = time.perf_counter()
            start = compile_schema(schema)
            compiled = time.perf_counter() - before
            new, *again = (seconds_per_token(start, step, [row] * len(tokens), tokens) for _ in range(ROUNDS))
            for key, seconds in (
                () if warming else (("compile", compiled), ("new", new), ("reused", median(again)))
            ):
                times[name][key].append(seconds)
    rows = [
        [name, *(f"{spread(own[key])}, {ratio(own[key], times['bytegate'][key])}" for key in own)]
        for name, own in times.items()
    ]
    print_table(
        f"Mask, apply and advance, {label}", ["Library", "Compile", "New grammar", "Reused grammar"], rows
    )


def first_masks(label, vocab, schemas):
    """Each schema is new to both. The floor is the engine's time for bytegate's Lark, with no Python."""
    tokenizer = vocab.to_llguidance()

    def start(grammar):
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        assert not matcher.is_error()

    def seconds(run):
        return timeit(run, timer=time.process_time, number=1)

    def time_each(schema):
        ours = seconds(lambda: vocab.matcher(schema).bitmask())
        theirs = seconds(lambda: start(llguidance.LLMatcher.grammar_from_json_schema(schema, SEPARATORS)))
        return ours, theirs, seconds(partial(start, bytegate.json_schema(schema).grammar))

    times = []
    for schema in schemas:
        with suppress(bytegate.ConstraintError, AssertionError):
            times.append(time_each(schema))
    ours, theirs, floor = np.median(times, axis=0)
    cells = [f"{1e3 * each:.2f} ms, {theirs / each:.2f}x" for each in (ours, floor)]
    return [label, len(times), f"{1e3 * theirs:.2f} ms", *cells]


def total_times(label, vocab, cases, **options):
    """Each case is a schema and its values. A value counts if both libraries accept it."""
    libraries = [with_bytegate(vocab, **options), with_llguidance(vocab)]
    row = np.random.default_rng(0).normal(size=len(vocab)).astype(np.float32)
    times = {"new": [], "reused": [], "other": []}  # Each library's seconds for an output, and its length.
    for schema, values in cases:
        outputs = [vocab.encode(json.dumps(value, ensure_ascii=False)) for value in values[:2]]
        try:
            runs = [partial(seconds_per_token, compile(schema), step) for compile, step in libraries]
            for key, tokens in zip(times, outputs[:1] + outputs, strict=False):
                seconds = [run([row] * len(tokens), tokens) * len(tokens) for run in runs]
                times[key].append([*seconds, len(tokens)])
        except (bytegate.ConstraintError, bytegate.TokenRejected, AssertionError):
            continue
    totals = [np.sum(each, axis=0) for each in times.values()]
    cells = [f"{1e6 * a / count:.0f} µs, {1e6 * b / count:.0f} µs, {b / a:.2f}x" for a, b, count in totals]
    return [label, len(times["new"]), f"{totals[0][2]:,.0f}", *cells]


def as_dict(value, path=""):
    """The leaves of a value, by their paths."""
    if not isinstance(value, dict | list):
        return {path.strip(): value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in members for key, leaf in as_dict(item, f"{path} {name}").items()}


def compare_totals(vocab):
    sample = load(CORPUS, SCHEMAS)
    cases = [(case["schema"], [test["data"] for test in case["tests"] if test["valid"]]) for case in sample]
    gc.freeze()
    total_times("Warming", vocab, cases[-50:])  # A vocabulary builds its slices once masks have been slow.
    records = [schema for _, schema in unseen_tasks(100)]
    print_table(
        "A new schema to its first mask at 128k, median CPU time",
        ["Schemas", "Count", "llguidance", "bytegate", "Floor"],
        [
            first_masks("Records", vocab, records),
            first_masks("MaskBench", vocab, [s for s, _ in cases[:-50]]),
        ],
    )
    rows = [total_times("`extra_keys=True`", vocab, cases, extra_keys=True)]
    for label, kind, convert in ("str", "string", str), ("int", "integer", lambda leaf: len(str(leaf))):
        items = {"type": "object", "additionalProperties": {"type": kind}}
        dicts = []
        for index, (_, values) in enumerate(cases[: SCHEMAS // 5]):
            name = f"field{index}"  # So that each grammar is a new one.
            values = [{name: {key: convert(leaf) for key, leaf in as_dict(each).items()}} for each in values]
            dicts.append((object_of(**{name: items}), values))
        rows.append(total_times(f"`dict[str, {label}]`", vocab, dicts))
    rows.append(total_times("Default options", vocab, cases))
    print_table(
        "MaskBench at 128k, mean CPU time for a token: bytegate, llguidance, ratio",
        ["Objects", "Schemas", "Tokens", "New grammar", "Reused, same output", "Reused, another output"],
        rows,
    )


def record(path, tasks):
    """For each task, the model's own output with the logits before each of its tokens."""
    from llama_cpp import Llama, llama_get_logits

    llm = Llama(str(path), n_ctx=2048, n_threads=1, n_threads_batch=1, verbose=False)
    model = bytegate.load(llm)
    for text, schema in tasks:
        matcher, rows = model.vocab.matcher(schema), []
        llm.reset()
        llm.eval(model.chat_format.turn(text, output=schema).prompt)
        while not matcher.must_stop and len(rows) < 300:
            rows.append(np.ctypeslib.as_array(llama_get_logits(llm.ctx), (len(model.vocab),)).copy())
            matcher.advance(matcher.pick(rows[-1]))
            llm.eval(matcher.tokens[-1:])
        yield model.vocab, schema, rows, matcher.tokens


def compare_picks(label, recordings):
    vocab = recordings[0][0]
    (compile_ours, _), (compile_theirs, mask_and_advance) = with_bytegate(vocab), with_llguidance(vocab)

    def ours(matcher, logits, token):
        matcher.advance(matcher.pick(logits))

    def theirs(matcher, logits, token):
        mask_and_advance(matcher, logits, token)
        logits.argmax()

    times = {ours: [], theirs: []}
    for _, schema, rows, tokens in recordings:
        for step, start in ((ours, compile_ours(schema)), (theirs, compile_theirs(schema))):
            times[step].append(median(seconds_per_token(start, step, rows, tokens) for _ in range(ROUNDS)))
    return [label, spread(times[ours]), spread(times[theirs]), ratio(times[theirs], times[ours])]


def main():
    torch.set_num_threads(1)
    tasks = [*small_tasks(1), *large_tasks(1), *unseen_tasks(12)]
    narrow = list(record(cached_gguf(quantization="Q4_0"), tasks))
    outputs = [(schema, vocab.decode(tokens)) for vocab, schema, _, tokens in narrow]
    compare_masks("SmolLM2, 49k", bytegate.Vocabulary.load(cached_gguf()), outputs)
    wide = bytegate.Vocabulary.load(llama3_gguf())
    compare_masks("Llama 3, 128k", wide, outputs)
    if CORPUS.exists():
        compare_totals(wide)
    rows = [compare_picks("49k", narrow), compare_picks("128k", list(record(widened_gguf(), tasks[:6])))]
    print_table(
        "Choose and advance, on a real model's logits",
        ["Vocabulary", "bytegate", "llguidance", "Ratio"],
        rows,
    )


if __name__ == "__main__":
    main()
