"""What every host's loop needs from us: logits that lead only to valid text, and a way to report failure."""

import math
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np

from bytegate.matching import masks
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.masks import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.respelling import Respeller, spell_exactly
from bytegate.matching.sampling import top
from bytegate.vocab.table import Table, TokenKind
from bytegate.vocabulary import Vocabulary
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import GenerationError, TokenRejected, Truncated, UsageError
from bytegate_grammars.types import as_constraint

T = TypeVar("T")

# Deferred checks run on one token at a time, so only the likely ones can be offered. These bounds are
# no tighter than the default filters of llama.cpp (top-k 40, min-p 0.05) and transformers (top-k 50).
_CHECKED_TOKENS = 50
_CHECKED_LOGITS = 10.0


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


def _text_of(prompt: list[int], table: Table) -> bytes:
    """Without control tokens, and an image's ids, which may be in no vocabulary."""
    pieces, kinds, size, control = table.pieces, table.kinds, len(table), TokenKind.CONTROL.value
    return b"".join([pieces[token] for token in prompt if 0 <= token < size and kinds[token] != control])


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

    def _steer(self, matcher: Matcher, logits: Logits, out: Logits, row: int = 0) -> None:
        """Leaves in `out` only tokens that `matcher` would advance over. Raises if none are left."""
        mask = matcher.prepared(len(logits))
        is_forced = mask.allowed is not None and len(mask.allowed) == 1
        best = mask.allowed[0] if is_forced else masks.argmax(logits)  # type: ignore[index]
        if self._owes(matcher):
            force(self._owed[_place(matcher.tokens)], logits := out)
        elif not is_forced and (ways := self._respellings(matcher, best, row)):
            # The odds of the model's favourite go to the way that JSON spells it.
            tokens, out[:], logits = max(ways, key=lambda tokens: logits[tokens[0]]), logits, out
            logits[best], logits[tokens[0]] = -np.inf, logits[best]
            self._owed |= {_place(matcher.tokens + tokens[:i]): tokens[i] for i in range(1, len(tokens))}
        masks.write(mask, logits, out)
        if not math.isfinite(out[best]):
            matcher.check_logit(masks.highest(mask, out))
        if matcher.watched:
            tokens = _likely_allowed(matcher, out)
            masks.write(masks.Prepared(allowed=np.array(tokens)), out, out)

    def _owes(self, matcher: Matcher) -> bool:
        return bool(self._owed) and _place(matcher.tokens) in self._owed

    def _respellings(self, matcher: Matcher, best: int, row: int) -> list[list[int]]:
        """Those that need no going back, as tokens."""
        if row not in self._respellers:
            prompt = self._prompts[row] if self._prompts else []
            self._respellers[row] = Respeller(self.constraint, partial(_text_of, prompt, matcher.table))
        respeller, table = self._respellers[row], matcher.table
        if matcher.stopped or (meant := respeller.meaning(matcher, best)) is None:
            return []
        text, ways = b"".join(map(table.pieces.__getitem__, matcher.tokens)), []
        for way in respeller.respellings(matcher, text, *meant):
            whole = text[: way.start] + way.text
            if not way.is_hidden and whole.startswith(text):
                if tokens := spell_exactly(matcher, whole[len(text) :]):
                    ways.append(tokens)
                elif tokens is not None and meant.is_refused and matcher.can_stop:
                    ways.append([self._stop])
        return ways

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
