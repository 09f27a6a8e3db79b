"""Compiling a grammar with llguidance, and checking finished text against one.

The engine reports failure by going quiet, recurses on the C stack and cannot be interrupted. So it gets a
stack of its own, and a large grammar is first compiled in a child process that the limits can stop.
"""

import math
import os
import pickle
import re
import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from time import process_time, thread_time
from types import SimpleNamespace
from typing import Any, cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.guards import check_deadline, compiling, count_seconds, seconds_left, with_stack

FIRST_MARKER = 257  # In `byte_tokenizer`, after the stop token.
_STOP = 256

# Characters of a grammar past which it goes to a child first. A child takes too long to start for all.
_LARGE = 250_000
_LARGE_IF_FOREIGN = 500
_STACK_PER_LEVEL = 6_000  # Bytes. The engine takes about half of that.
_MOST_STACK = 240 * 2**20  # With the margin that is added, under the 256 MiB at which Windows refuses.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=20_000_000,
    step_max_items=5_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
_SPARE_READINGS = 10_000  # Of a text whose markers may also be mere text, which doubles them each time.
_STRETCH = 128  # Bytes that count as one step.

_tried: deque[int] = deque(maxlen=limits.CACHED_GRAMMARS)  # By hash. A grammar is compiled many times.


class CompileError(ConstraintError):
    """The engine refused a grammar, for this `reason`."""

    reason: str


def compile_grammar(
    grammar: str, tokenizer: LLTokenizer | None = None, forcing: bool = False, is_foreign: bool = False
) -> LLMatcher:
    """A matcher at the start of `grammar`. Without a tokenizer, it reads bytes.

    With `forcing`, the engine follows forced text to its end in one call, even if there is no end.
    A grammar `is_foreign` if it has a user's text that no parser of ours has checked.
    """
    check_deadline()
    if len(grammar) > (_LARGE_IF_FOREIGN if is_foreign else _LARGE):
        _try_in_a_child(grammar)
    matcher = _build(grammar if forcing else grammar + _NO_FORCING, tokenizer or byte_tokenizer())
    if matcher.is_error():
        raise _refusal(failure(matcher))
    return matcher


def _refusal(reason: str) -> CompileError:
    error = CompileError(f"The grammar does not compile: {reason}")
    error.reason = reason
    return error


def _build(grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    def build() -> LLMatcher:
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some grammars fail only here.
        return matcher

    depth = sum(map(grammar.count, "\n({["))  # Each rule or bracket may take the engine one level down.
    return with_stack(min(depth * _STACK_PER_LEVEL, _MOST_STACK), build)


@compiling()
def _try_in_a_child(grammar: str) -> None:
    """Raises if compiling crashes, or runs out of memory or time. The time counts against the deadline."""
    import subprocess  # Slow to import, and seldom needed.

    if hash(grammar) in _tried or not sys.executable or hasattr(sys, "frozen"):
        return  # A frozen program would start itself, and not Python.
    allowed, memory = seconds_left() / 2, limits.COMPILE_BYTES  # The work is then done again.
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((grammar, allowed, memory)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    _, has_begun, ending = child.stdout.partition(b"Begun.")
    if has_begun and not ending:
        raise _refusal(
            f"it is too big for the {memory:,} bytes of memory that the engine may use. Split it up."
        )
    seconds = float(ending or 0)
    count_seconds(seconds if seconds <= allowed else math.inf)
    check_deadline()
    _tried.append(hash(grammar))


def _run_as_child(grammar: str, seconds: float, memory: int) -> None:
    """Prints how long compiling took, or has taken when time is up. It prints no time if it dies."""
    with suppress(ImportError, ValueError):  # Windows has no such limits, and a lower one may be set.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    print("Begun.", end="", flush=True)
    grammar = re.sub(r"<\[\d+\]>", f"<[{FIRST_MARKER}]>", grammar) + _NO_FORCING
    start = process_time()
    worker = threading.Thread(target=lambda: _build(grammar, byte_tokenizer(markers=1)), daemon=True)
    worker.start()
    while worker.is_alive() and process_time() - start <= seconds:
        worker.join(0.05)
    print(process_time() - start, flush=True)
    os._exit(0)


def failure(matcher: LLMatcher) -> str:
    """Why the engine stopped, without the backtrace of a panic."""
    error = matcher.get_error().replace("<non-verbose/>", "").strip()
    if "symbols.len()" in error:
        return "it is too big, with over 65,000 rules as the engine counts them. Split it up"
    if error.startswith("fuel exhausted"):
        return "the engine ran out of fuel looking for a text that matches. Use fewer counts and look-arounds"
    return error.partition("\n")[0] if error.startswith("panic") else error


def make_tokenizer(
    tokens: list[bytes], eos_ids: list[int], encode: Any, slices: list[str] | None
) -> LLTokenizer:
    """The engine's view of a vocabulary. A token that starts with 0xFF never matches text."""

    class Source(SimpleNamespace):
        __call__ = staticmethod(encode)

    source = Source(
        tokens=tokens,
        eos_token_id=eos_ids[0],
        bos_token_id=None,
        special_token_ids=[],
        is_tokenizer_wrapper=True,
    )
    return LLTokenizer(cast(Any, source), eos_token=eos_ids, slices=slices)


@cache
def byte_tokenizer(markers: int = 0) -> LLTokenizer:
    """Token `i` is the byte `i`, 256 stops, and the markers follow."""
    specials = [b"\xff<%d>" % index for index in range(markers + 1)]
    tokens = [*(bytes([byte]) for byte in range(255)), b"", *specials]
    return make_tokenizer(tokens, [_STOP], lambda text: list(text.encode()), slices=[])


class Recognizer:
    """Checks finished text against a grammar. Errors call that `subject`.

    `markers[i]` matches the spelling of the token that the grammar calls `<[FIRST_MARKER + i]>`.
    """

    def __init__(self, grammar: str, subject: str, markers: Sequence[bytes] = (), is_foreign: bool = False):
        self.grammar = grammar
        self.subject = subject
        self.markers = [*map(re.compile, markers)]
        self._start = self._compile(is_foreign)

    def start(self) -> LLMatcher:
        return self._start.deep_copy()

    def read(self, text: str) -> LLMatcher:
        """The engine at the end of `text`. Raises `GenerationError` unless that is a whole output."""
        data = text.encode(errors="surrogatepass")
        furthest = 0
        for _ in range(2):
            for matcher, offset in self._readings(data):
                furthest = max(furthest, offset)
                if offset == len(data) and (ended := self._ended(matcher)):
                    return ended
                if matcher.is_error():
                    break
            else:
                read = len(data[:furthest].decode(errors="ignore"))
                rest = text[read:]
                fault = f"it has {excerpt(rest, 20)} at {place(text, read)}" if rest else "it ends early"
                message = f"The output {excerpt(text)} does not match {self.subject}: {fault}."
                raise GenerationError(message, text)
            self._start = self._compile()  # Copies share a lexer, which earlier texts may have filled up.
        raise self._too_complex(text)

    def matches(self, text: str, partial: bool) -> bool:
        """Whether `text`, which has no markers, is a whole output or, if `partial`, the start of one."""
        matcher, data = self.start(), text.encode(errors="surrogatepass")
        is_read = self._consume(matcher, data, 0, len(data)) == len(data)
        found = is_read and (partial or matcher.is_accepting())
        if matcher.is_error():
            self._start = self._compile()
            raise self._too_complex(text)
        return found

    def _consume(self, matcher: LLMatcher, data: bytes, offset: int, stop: int) -> int:
        """How far it gets. An ambiguous grammar is slower at every byte, so the clock is read on the way."""
        while stretch := data[offset : min(offset + _STRETCH, stop)]:
            start = thread_time()
            count = matcher.try_consume_tokens(list(stretch))
            offset += count
            if thread_time() - start > limits.STEP_SECONDS:
                raise self._too_complex(data.decode(errors="replace"))
            if count < len(stretch):
                break
        return offset

    def _too_complex(self, text: str) -> GenerationError:
        message = f"The output is too complex to check against {self.subject}: simplify that."
        return GenerationError(message, text)

    def _compile(self, is_foreign: bool = False) -> LLMatcher:
        try:
            return compile_grammar(self.grammar, byte_tokenizer(len(self.markers)), is_foreign=is_foreign)
        except CompileError as error:
            if "NoExtension" not in error.reason:
                raise
        raise ConstraintError(f"Nothing can be written, as {self.subject} matches no text: loosen it.")

    def _readings(self, data: bytes) -> Iterator[tuple[LLMatcher, int]]:
        """How far each reading gets. A marker's spelling may be the marker or mere text, in that order."""
        spelled: dict[int, list[tuple[int, int]]] = {}
        for token, marker in enumerate(self.markers, FIRST_MARKER):
            for found in marker.finditer(data):
                spelled.setdefault(found.start(), []).append((token, found.end()))
        stops = [*sorted(spelled), len(data)]
        pending = [(self.start(), 0)]
        for _ in range(_SPARE_READINGS + 2 * len(stops)):
            if not pending:
                return
            matcher, offset = pending.pop()
            branches = []
            for token, end in spelled.get(offset, ()):
                if (branch := matcher.deep_copy()).try_consume_tokens([token]):
                    branches.append((branch, end))
            stop = stops[bisect_right(stops, offset)] if offset < len(data) else offset
            reached = self._consume(matcher, data, offset, stop)
            if reached == stop < len(data):
                pending.append((matcher, stop))
            else:
                yield matcher, reached
            pending += branches

    def _ended(self, matcher: LLMatcher) -> LLMatcher | None:
        if not matcher.is_accepting():
            # A last marker may be a stop token, which is never part of the text.
            for token in range(FIRST_MARKER, FIRST_MARKER + len(self.markers)):
                if (longer := matcher.deep_copy()).try_consume_tokens([token]) and longer.is_accepting():
                    return longer
            return None
        matcher.consume_token(_STOP)  # Closes the last lexeme, and so the last capture.
        return None if matcher.is_error() else matcher


if __name__ == "__main__":
    _run_as_child(*pickle.load(sys.stdin.buffer))
