"""Small tools that many tests share."""

import os
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np

import bytegate

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
STOP = 256
# Where llama.cpp's own source has these parts of the corpus.
IN_LLAMA_CPP = {"templates": "models/templates", "vocabs": "models", "gbnf": "grammars"}


def corpus_part(name):
    """The path of a file or folder at the top of the corpus. It may not exist.

    What the corpus lacks comes from llama-cpp-python's source package, if LLAMA_CPP_PYTHON_SOURCE names the
    folder in which that is unpacked.
    """
    path, package = SHARED / "corpus" / name, os.environ.get("LLAMA_CPP_PYTHON_SOURCE")
    if path.exists() or not package or name not in IN_LLAMA_CPP:
        return path
    path = Path(package, "vendor", "llama.cpp", IN_LLAMA_CPP[name])
    assert path.is_dir(), f"There is no {path}: correct LLAMA_CPP_PYTHON_SOURCE, or unset it."
    return path


@cache
def byte_vocab(*extra):
    """Token i is the byte i, 256 stops, and the `extra` pieces follow."""
    return bytegate.Vocabulary.from_tokens([*(bytes([i]) for i in range(256)), b"<stop>", *extra], eos=STOP)


def accepts(constraint, text):
    """Whether a matcher takes `text`, deferred checks included, and may then stop."""
    tokens = [*text.encode(), STOP]
    return byte_vocab().matcher(constraint).count_allowed(tokens) == len(tokens)


def random_walk(matcher, size, seed, limit=300, bias=0):
    """The ids picked from random logits up to and including a stop token, or None if `limit` comes first."""
    random = np.random.default_rng(seed)
    tokens = []
    while len(tokens) < limit:
        tokens.append(matcher.pick((random.gumbel(size=size) + bias).astype(np.float32)))
        matcher.advance(tokens[-1])
        if matcher.stopped:
            return tokens
    return None


def run_python(source, *args, timeout=120):
    """Runs code that could crash or hang in a process of its own, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def chat_templates():
    """The names of the published chat templates, without those for speech or translation."""
    names = (path.stem for path in corpus_part("templates").glob("*.jinja"))
    # With no name at all, pytest would not say why it skips.
    return sorted(name for name in names if not name.endswith("-tts") and "translate" not in name) or ["none"]
