"""What every host's loop needs from us: logits that lead only to valid text, and a way to report failure."""

import math
from copy import copy
from typing import Any, Generic, Self, TypeVar

import numpy as np

from bytegate.matching import masks
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.masks import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.places import JsonFollower
from bytegate.matching.repair import Repairer, follows_lone_space
from bytegate.matching.rewriting import Draft
from bytegate.matching.sampling import top
from bytegate.matching.vocabulary import Vocabulary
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


class Steering:
    """One output in a host's loop. It cannot read ahead or go back, so a repair has one token to go by."""

    def __init__(self, matcher: Matcher, constraint: Constraint[Any]) -> None:
        self.matcher = matcher
        self._repairer = Repairer(JsonFollower(constraint))
        self._repair: tuple[int, list[int]] = (
            0,
            [],
        )  # The last one offered: after how many tokens, and its own.

    def fork(self) -> Self:
        twin = copy(self)
        twin.matcher = self.matcher.fork()
        return twin

    def follow(self, token: int) -> None:
        """Advances over a token that the host chose."""
        try:
            self.matcher.advance(token)
        except TokenRejected as error:
            raise GenerationError(
                f"The host chose a token that was banned. {error} "
                "Remove whatever changes the logits after bytegate or adds tokens without asking it, "
                "such as an assistant model with another tokenizer.",
                self.matcher.text,
            ) from None

    def steer(self, logits: Logits, out: Logits) -> None:
        """Leaves in `out` only tokens that the matcher would advance over. Raises if none are left."""
        matcher = self.matcher
        mask = matcher.prepared(len(logits))
        is_forced = mask.allowed is not None and len(mask.allowed) == 1 and not follows_lone_space(matcher)
        best = mask.allowed[0] if is_forced else masks.argmax(logits)  # type: ignore[index]
        if (owed := self._owed()) is not None:
            force(owed, logits := out)
        elif not (is_forced or matcher.stopped or matcher.allows(best)):
            logits = self._repaired(logits, best)
        masks.write(mask, logits, out)
        if not math.isfinite(out[best]):
            matcher.check_logit(masks.highest(mask, out))
        if matcher.watched:
            tokens = _likely_allowed(matcher, out)
            masks.write(masks.Prepared(allowed=np.array(tokens)), out, out)

    def needs_only_mask(self, best: int) -> bool:
        """Whether `steer` would do no more than mask, if `best` is the model's favourite."""
        matcher = self.matcher
        is_forced = bool(matcher.forced()) and not follows_lone_space(matcher)
        return self._owed() is None and (is_forced or matcher.allows(best))

    def _owed(self) -> int | None:
        """The next token of a repair that the host has begun."""
        (start, tokens), taken = self._repair, self.matcher.tokens
        count = len(taken) - start
        return tokens[count] if 0 < count < len(tokens) and taken[start:] == tokens[:count] else None

    def _repaired(self, logits: Logits, refused: int) -> Logits:
        """The odds of the model's favourite go to the first token of its valid spelling."""
        matcher, table = self.matcher, self.matcher.table
        text = b"".join(map(table.pieces.__getitem__, matcher.tokens))
        draft = Draft(b"", refused) if table.kinds[refused] else Draft(table.pieces[refused])
        ways = [each.tokens for each in self._repairer.repairs(matcher, text, draft, len(matcher.tokens))]
        self._repair = (
            len(matcher.tokens),
            max(filter(None, ways), key=lambda way: logits[way[0]], default=[]),
        )
        if not self._repair[1]:
            return self._repairer.without_wrong_turns(matcher, text, refused, logits)
        logits = logits.copy()
        logits[self._repair[1][0]] = logits[refused]
        return logits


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

    def _new_output(self) -> Steering:
        return Steering(self._start.fork(), self.constraint)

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
