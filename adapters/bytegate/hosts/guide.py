"""What every host's loop needs from us: logits that lead only to valid text, and a way to report failure."""

from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np

from bytegate.matching.cursor import DeadEnd
from bytegate.matching.masks import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.respelling import Respeller, spell_exactly
from bytegate.matching.sampling import top
from bytegate.vocabulary import Vocabulary
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import GenerationError, TokenRejected, Truncated, UsageError
from bytegate_grammars.types import as_constraint

T = TypeVar("T")

# Deferred checks run on one token at a time, so only the likely ones can be offered. These bounds are
# no tighter than the default filters of llama.cpp (top-k 40, min-p 0.05) and transformers (top-k 50).
_CHECKED_TOKENS = 50
_CHECKED_LOGITS = 10.0


def steer(matcher: Matcher, logits: Logits) -> None:
    """Leaves only tokens that `matcher` would advance over. Raises if none are left."""
    matcher.apply(logits)
    if matcher.watched:
        tokens = _likely_allowed(matcher, logits)
        kept = logits[tokens]
        logits.fill(-np.inf)
        logits[tokens] = kept


def force(token: int, logits: Logits) -> None:
    logits.fill(-np.inf)
    logits[token] = 0


def _likely_allowed(matcher: Matcher, logits: Logits) -> list[int]:
    for count in (2 * _CHECKED_TOKENS, len(logits)):
        allowed: list[int] = []
        floor = -np.inf
        candidates = top(logits, count)
        for token, logit in zip(candidates.tolist(), logits[candidates].tolist(), strict=True):
            if logit < floor or len(allowed) == _CHECKED_TOKENS:
                break
            if matcher.allows(token):
                allowed.append(token)
                floor = max(floor, logit - _CHECKED_LOGITS)
        if allowed:
            return allowed
    text = matcher.text
    raise DeadEnd(
        f"No token may follow {text[-60:]!r}: {matcher.violation}. This loop cannot go back and take "
        "another path. Try again with another seed, or use bytegate.load(model), whose loop can.",
        text,
    )


def follow(matcher: Matcher, token: int) -> None:
    """Advances over a token that the host chose."""
    try:
        matcher.advance(token)
    except TokenRejected as error:
        raise GenerationError(
            f"The host chose a token that was banned. {error} "
            "Remove whatever changes the logits after bytegate or adds tokens without asking it, "
            "such as an assistant model with another tokenizer.",
            matcher.text,
        ) from None


def _place(tokens: list[int]) -> tuple[int, ...]:
    return len(tokens), *tokens[-16:]


class Guide(Generic[T]):
    """A constraint inside someone else's loop. Leaving its `with` block raises what went wrong in there."""

    _NEVER_CALLED: str

    def __init__(self, vocab: Vocabulary, constraint: object) -> None:
        self.vocab = vocab
        self.constraint: Constraint[T] = as_constraint(constraint)
        self._start = vocab.matcher(self.constraint)  # A bad constraint fails here, before any token.
        self._stop = min(vocab.eos_ids)
        self._called = False
        self._error: BaseException | None = None
        self._prompts: list[list[int]] = []  # Of each row, where the host shows them.
        self._respellers: dict[int, Respeller] = {}
        self._owed: dict[tuple[int, ...], int] = {}  # The rest of a respelling, by the tokens before it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # An error in the block most often follows from ours, as when json.loads gets cut-off text.
        if error is None or (self._error is not None and isinstance(error, Exception)):
            self.check()

    def check(self) -> None:
        """Raises if the host's output cannot be trusted: something failed, or the host never asked."""
        if self._error is not None:
            raise self._error
        if not self._called:
            raise UsageError(f"The output was not constrained: {self._NEVER_CALLED}")

    def _steer(self, matcher: Matcher, logits: Logits, row: int = 0) -> None:
        """`steer`, after giving the odds of the model's favourite to the way that JSON spells it."""
        best = int(logits.argmax())
        if self._owes(matcher):
            force(self._owed[_place(matcher.tokens)], logits)
        elif ways := self._respellings(matcher, best, row):
            tokens = max(ways, key=lambda tokens: logits[tokens[0]])
            logits[best], logits[tokens[0]] = -np.inf, logits[best]
            self._owed |= {_place(matcher.tokens + tokens[:i]): tokens[i] for i in range(1, len(tokens))}
        steer(matcher, logits)

    def _owes(self, matcher: Matcher) -> bool:
        return bool(self._owed) and _place(matcher.tokens) in self._owed

    def _respellings(self, matcher: Matcher, best: int, row: int) -> list[list[int]]:
        """Those that need no going back, as tokens."""
        if row not in self._respellers:
            prompt = self._prompts[row] if self._prompts else []
            self._respellers[row] = Respeller(self.constraint, partial(self.vocab.decode_bytes, prompt))
        respeller, table = self._respellers[row], matcher.table
        if matcher.stopped or (meant := respeller.meaning(matcher, best)) is None:
            return []
        text = b"".join(map(table.pieces.__getitem__, matcher.tokens))
        wholes = (
            text[: way.start] + way.text
            for way in respeller.respellings(matcher, text, *meant)
            if not way.is_hidden
        )
        ways = (spell_exactly(matcher, whole[len(text) :]) for whole in wholes if whole.startswith(text))
        ends = [[self._stop]] * (meant.is_refused and matcher.can_stop)
        return [each for tokens in ways if tokens is not None for each in ([tokens] if tokens else ends)]

    def _value(self, matcher: Matcher, ended: bool) -> T:
        """The value of a matcher's text, where `ended` tells whether the model chose to stop there."""
        text = matcher.text
        if not (matcher.must_stop or (ended and matcher.can_stop)):
            raise Truncated(
                f"The host stopped after {text[-60:]!r}, before the value was whole. "
                "Raise its limit on tokens, or drop its stop strings.",
                text,
                self.constraint.partial(text),
            )
        return self.constraint.parse(text)
