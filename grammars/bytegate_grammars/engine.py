"""Compiling a grammar with llguidance, which reports failure by going quiet and recurses on the C stack."""

import re
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from bytegate_grammars import limits
from bytegate_grammars.deadline import check_deadline, compiling
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.stack import with_stack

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
