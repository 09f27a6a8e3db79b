"""One library serving requests, in a process of its own: `contenders.py NAME MODEL THREADS`.

Every library gets the same prompt, our separators, closed objects, greedy sampling, a warm compiled
grammar, and the reuse of its cached prompt prefix.
"""

import json
import re
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from http.client import HTTPConnection

import llama_cpp

from llama_server import llama_server

MAX_TOKENS = 400
_servers = ExitStack()
SEPARATORS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def open_llama(path, threads):
    return llama_cpp.Llama(path, n_ctx=4096, n_threads=threads, n_threads_batch=threads, verbose=False)


def one_by_one(llm, options_for):
    def complete(task):
        options = options_for(task["schema"])
        return llm(task["ids"], max_tokens=MAX_TOKENS, temperature=0, **options)["choices"][0]["text"]

    return lambda tasks: list(map(complete, tasks))


def with_bytegate(path, threads, **options):
    import bytegate

    model = bytegate.load(path, n_threads=threads, **options)

    def run(tasks):
        output, options = json.loads(tasks[0]["schema"]), {"max_tokens": MAX_TOKENS, "allow_repeats": True}
        if tool := tasks[0].get("tool"):
            result = model.chat(tasks[0]["text"], tools=[tool], tool_choice=tool["name"], **options)
            return [result.tool_calls[0].json]
        if len(tasks) > 1:
            return [
                result.text for result in model.batch([task["text"] for task in tasks], output, **options)
            ]
        try:
            return [model.generate(tasks[0]["text"], output, **options).text]
        except bytegate.Truncated as error:
            return [error.text]

    return run


def with_no_speculation(path, threads):
    return with_bytegate(path, threads, speculate=False)


def with_server(path, threads, *arguments):
    """All of a round's requests at once, with our separators."""
    url = _servers.enter_context(llama_server(path, *arguments, slots=16, threads=threads))

    def complete(task):
        body = {
            "prompt": task["ids"],
            "grammar": gbnf_of(task["schema"]),
            "temperature": 0,
            "n_predict": MAX_TOKENS,
        }
        with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("POST", "/completion", json.dumps(body))
            return json.load(connection.getresponse())["content"]

    pool = ThreadPoolExecutor(16)
    return lambda tasks: list(pool.map(complete, tasks))


def with_ngram_server(path, threads):
    return with_server(
        path,
        threads,
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        3,
        "--spec-ngram-simple-size-m",
        7,
    )


@cache
def gbnf_of(schema):
    rules = llama_cpp.llama_grammar.json_schema_to_gbnf(schema)
    rules = re.sub(r"(?m)^space ::=.*", "", rules)
    return re.sub(r" space\b", "", re.sub(r'"([,:])" space\b', r'"\1 "', rules))


def with_built_in(path, threads):
    llm = open_llama(path, threads)

    @cache
    def options(schema):
        vocab, rules = llama_cpp.llama_model_get_vocab(llm.model), gbnf_of(schema)
        if not (sampler := llama_cpp.llama_sampler_init_grammar(vocab, rules.encode(), b"root")):
            raise ValueError("llama.cpp refuses its own grammar, and would crash on it.")
        llama_cpp.llama_sampler_free(sampler)
        return {"grammar": llama_cpp.LlamaGrammar.from_string(rules, verbose=False)}

    return one_by_one(llm, options)


def with_llguidance(path, threads):
    import llguidance.llamacpp
    import llguidance.numpy as helpers

    llm = open_llama(path, threads)
    tokenizer = llguidance.llamacpp.lltokenizer_from_vocab(llama_cpp.llama_model_get_vocab(llm.model))
    bitmask = helpers.allocate_token_bitmask(1, tokenizer.vocab_size)

    @cache
    def compiled(schema):
        return llguidance.LLMatcher(
            tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema, SEPARATORS)
        )

    def options(schema):
        matcher, calls = compiled(schema).deep_copy(), []

        def process(ids, scores):
            if calls:
                matcher.consume_token(ids[-1])
            calls.append(None)
            helpers.fill_next_token_bitmask(matcher, bitmask)
            helpers.apply_token_bitmask_inplace(scores, bitmask)
            return scores

        return {"logits_processor": llama_cpp.LogitsProcessorList([process])}

    return one_by_one(llm, options)


def with_outlines(path, threads):
    import outlines
    from outlines_core.json_schema import build_regex_from_schema

    llm = open_llama(path, threads)
    model = outlines.from_llamacpp(llm, chat_mode=False)

    @cache
    def processor(schema):
        pattern = build_regex_from_schema(schema, "~").replace("~,~", ", ").replace("~:~", ": ")
        pattern = pattern.replace(",~", ", ").replace("~", "")
        return outlines.Generator(model, outlines.types.Regex(pattern)).logits_processor

    def options(schema):  # Its own call would drop the cached prompt after each request.
        processor(schema).reset()
        return {"logits_processor": llama_cpp.LogitsProcessorList([processor(schema)])}

    return one_by_one(llm, options)


def with_guidance(path, threads):
    import guidance

    model = guidance.models.LlamaCpp(open_llama(path, threads), echo=False, enable_monitoring=False)

    @cache
    def grammar(schema):
        options = {"separators": (", ", ": "), "temperature": 0, "max_tokens": MAX_TOKENS}
        return guidance.json("out", schema=json.loads(schema), **options)

    def complete(task):
        prompted = model.copy()
        prompted._interpreter.state.prompt = task["prompt"]  # With `+`, it would compute the prompt twice.
        return (prompted + grammar(task["schema"]))["out"]

    return lambda tasks: list(map(complete, tasks))


def count_passes(totals):
    decode = llama_cpp.llama_decode

    def counted(context, batch):
        start = time.perf_counter()
        status = decode(context, batch)
        totals.update(model_seconds=time.perf_counter() - start, passes=1, tokens=batch.n_tokens)
        return status

    llama_cpp.llama_decode = llama_cpp.llama_cpp.llama_decode = counted


def serve(name, path, threads):
    warnings.simplefilter("ignore")
    totals = Counter()
    count_passes(totals)
    run = globals()[f"with_{name}"](path, int(threads))
    print(flush=True)
    for tasks in map(json.loads, sys.stdin):
        totals.clear()
        start = time.perf_counter()
        texts = run(tasks)
        print(json.dumps({"seconds": time.perf_counter() - start, "texts": texts, **totals}), flush=True)


if __name__ == "__main__":
    with _servers:
        serve(*sys.argv[1:])
