"""Starting up: a new process's import and first answer, and a loaded tokenizer's first mask."""

import gc
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import llguidance
import llguidance.hf
import llguidance.llamacpp
import llguidance.tiktoken
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from transformers import AutoTokenizer

import bytegate
from bytegate.vocab.llamacpp import open_vocabulary
from convert_model import DEFAULT_REPO, cached_gguf
from timing import print_table, race, ratio, spread
from vocabularies import llama3_gguf, llama3_huggingface, llama3_tiktoken

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
GRAMMAR = bytegate.json_schema(SCHEMA).grammar
FIRST_ANSWER = f"""
import sys, time
start = time.perf_counter()
from bytegate import load
print(time.perf_counter() - start)
model = load(sys.argv[1], n_threads=1)
print(time.perf_counter() - start)
assert model("Ana is 31.", {SCHEMA}) == dict(name="Ana", age=31)
print(time.perf_counter() - start)
"""
FLOOR = (
    "import time; start = time.perf_counter(); import numpy, llguidance; print(time.perf_counter() - start)"
)
Loader = Callable[[], llguidance.LLTokenizer]


def gpt2_tiktoken() -> tiktoken.Encoding:
    files = [hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json")]
    ranks = data_gym_to_mergeable_bpe_ranks(*files)
    special = {"<|endoftext|>": len(ranks)}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)


def cases() -> Iterator[tuple[str, object, int | None, Loader]]:
    """A label, the loaded tokenizer, its stop token if it names none, and llguidance's loader."""
    for label, path in (("SmolLM2, 49k", cached_gguf()), ("Llama 3, 128k", llama3_gguf())):
        model = open_vocabulary(str(path))
        theirs = partial(llguidance.llamacpp.lltokenizer_from_vocab, model.vocab)
        yield f"llama.cpp, {label}", model, None, theirs
    for label, source in (("SmolLM2, 49k", DEFAULT_REPO), ("Llama 3, 128k", llama3_huggingface())):
        tokenizer = AutoTokenizer.from_pretrained(source)
        yield f"Hugging Face, {label}", tokenizer, None, partial(llguidance.hf.from_tokenizer, tokenizer)
    for label, encoding in (("GPT-2, 50k", gpt2_tiktoken()), ("Llama 3, 128k", llama3_tiktoken())):
        eos = max(encoding._special_tokens.values())
        theirs = partial(llguidance.tiktoken.lltokenizer_from_encoding, encoding, eos_token=eos)
        yield f"tiktoken, {label}", encoding, eos, theirs


def compare(label: str, tokenizer: object, eos: int | None, loader: Loader) -> list[str]:
    kept: list[object] = []  # Freeing is not part of the wait for a mask.

    def ours() -> None:
        kept.append(matcher := bytegate.Vocabulary.load(tokenizer, eos=eos).matcher(SCHEMA))
        assert matcher.bitmask().any()

    def theirs() -> None:
        kept.append(matcher := llguidance.LLMatcher(loader(), GRAMMAR))
        assert any(matcher.compute_bitmask()) and not matcher.is_error(), matcher.get_error()

    gc.collect()
    seconds = race({"ours": ours, "theirs": theirs})
    return [
        label,
        spread(seconds["ours"]),
        spread(seconds["theirs"]),
        ratio(seconds["theirs"], seconds["ours"]),
    ]


def new_process(rounds: int = 7) -> list[list[str]]:
    """Each time counts from before the import, so that a cost which only moves to the first call shows."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package is compiled.

    def printed(source: str) -> list[float]:
        command = [sys.executable, "-c", source, str(cached_gguf())]
        return list(map(float, subprocess.check_output(command, env=environment).split()))

    runs = [printed(FLOOR) + printed(FIRST_ANSWER) for _ in range(rounds + 1)][1:]  # The first fills caches.
    steps = ["numpy and llguidance alone", "from bytegate import load", "Model loaded", "First answer"]
    return [[step, spread(seconds)] for step, seconds in zip(steps, zip(*runs, strict=True), strict=True)]


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)  # llguidance calls an old llama.cpp function.
    print_table("A new process, with SmolLM2-135M on one thread", ["Until", "Time"], new_process())
    header = ["Tokenizer", "bytegate", "llguidance's loader", "Ratio"]
    print_table("From a loaded tokenizer to the first mask", header, (compare(*case) for case in cases()))


if __name__ == "__main__":
    main()
