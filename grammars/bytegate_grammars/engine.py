"""Compiling a grammar with llguidance, and checking finished text against one.

The engine reports failure by going quiet, and recurses on the C stack.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from time import thread_time
from types import SimpleNamespace
from typing import Any, cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from bytegate_grammars import limits
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.guards import check_deadline, compiling, with_stack

# The engine cannot be interrupted. Grammars of more characters than these go to another process first.
_LARGE = 250_000
_LARGE_IF_FOREIGN = 500
_STACK_PER_LEVEL = 6_000
_MOST_STACK = 240 * 2**20  # With the margin that is added, under the 256 MiB at which Windows refuses.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=20_000_000,
    step_max_items=5_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)


def compile_grammar(
    grammar: str, tokenizer: LLTokenizer | None = None, forcing: bool = False, is_foreign: bool = False
) -> LLMatcher:
    """A matcher at the start of `grammar`. Without a tokenizer, it reads bytes.

    With `forcing`, the engine follows forced text to its end in one call, even if there is no end.
    A grammar `is_foreign` if it has a user's text that no reader of ours has checked.
    """
    check_deadline()
    try_if_large(grammar, is_foreign)
    matcher = _build(grammar + _NO_FORCING * (not forcing), tokenizer or byte_tokenizer())
    if matcher.is_error():
        raise ConstraintError(f"The grammar does not compile: {failure(matcher)}")
    return matcher


def try_if_large(grammar: str, is_foreign: bool) -> None:
    if len(grammar) > (_LARGE_IF_FOREIGN if is_foreign else _LARGE):
        _try_first(grammar)


def _build(grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    def build() -> LLMatcher:
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some grammars fail only here.
        return matcher

    depth = sum(map(grammar.count, "\n({["))  # Each rule or bracket may take the engine one level down.
    return with_stack(min(depth * _STACK_PER_LEVEL, _MOST_STACK), build)


@compiling()
def _try_first(grammar: str) -> None:
    from bytegate_grammars.trial import survives  # Slow to import, and seldom needed.

    if not survives(_build_for_bytes, grammar):
        raise ConstraintError(
            f"The grammar does not compile: it is too big for the {limits.COMPILE_BYTES:,} bytes of memory "
            "that the engine may use. Split it up."
        )


def _build_for_bytes(grammar: str) -> None:
    _build(re.sub(r"<\[\d+\]>", "<[257]>", grammar) + _NO_FORCING, byte_tokenizer(markers=1))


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
    return make_tokenizer(tokens, [256], lambda text: list(text.encode()), slices=[])


_STOP = 256
FIRST_MARKER = 257
_GUESSES = 10_000
_STRETCH = 128  # Bytes that count as one step.


class Recognizer:
    """`markers[i]` matches the spelling of the token that the grammar calls `<[FIRST_MARKER + i]>`."""

    def __init__(self, grammar: str, subject: str, markers: Sequence[bytes] = ()) -> None:
        self.grammar = grammar
        self.subject = subject
        self.markers = [*map(re.compile, markers)]
        self._start = self._compile()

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
                what = (
                    f"has {excerpt(text[read:], 20)} at {place(text, read)}" if text[read:] else "ends early"
                )
                raise GenerationError(
                    f"The output {excerpt(text)} does not match {self.subject}: it {what}.", text
                )
            self._start = self._compile()  # Copies share a lexer, which earlier texts may have filled up.
        raise self._too_complex(text)

    def matches(self, text: str, partial: bool) -> bool:
        """Whether `text`, which has no markers, is a whole output or, if `partial`, the start of one."""
        matcher, data = self.start(), text.encode(errors="surrogatepass")
        found = self._consume(matcher, data, 0, len(data)) == len(data) and (
            partial or matcher.is_accepting()
        )
        if matcher.is_error():
            self._start = self._compile()
            raise self._too_complex(text)
        return found

    def _consume(self, matcher: LLMatcher, data: bytes, offset: int, stop: int) -> int:
        """How far it gets. An ambiguous grammar is slower at every byte, so the clock is read on the way."""
        while stretch := data[offset : min(offset + _STRETCH, stop)]:
            start = thread_time()
            offset += (count := matcher.try_consume_tokens(list(stretch)))
            if thread_time() - start > limits.STEP_SECONDS:
                raise self._too_complex(data.decode(errors="replace"))
            if count < len(stretch):
                break
        return offset

    def _too_complex(self, text: str) -> GenerationError:
        return GenerationError(
            f"The output is too complex to check against {self.subject}: simplify that.", text
        )

    def _compile(self) -> LLMatcher:
        try:
            return compile_grammar(self.grammar, byte_tokenizer(len(self.markers)))
        except ConstraintError as error:
            if "NoExtension" not in str(error):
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
        for _ in range(_GUESSES + 2 * len(stops)):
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
