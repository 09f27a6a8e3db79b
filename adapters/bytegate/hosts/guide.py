"""What every host needs from us. A host is a library that runs the generation loop itself.

`Steering` turns one output's logits into logits that lead only to valid text. `Guide` keeps what went wrong
inside the loop, and raises it outside.
"""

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
from bytegate.matching.rewriting import Lookahead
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
    """Leaves only `token` to choose."""
    logits.fill(-np.inf)
    logits[token] = 0


def _likely_allowed(matcher: Matcher, logits: Logits) -> list[int]:
    """The likeliest tokens that pass the deferred checks too."""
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
    text, violation = matcher.text, matcher.violation_in([masks.argmax(logits)])
    raise DeadEnd(
        f"No token may follow {text[-60:]!r}: {violation}. This loop cannot go back and take "
        "another path. Try again with another seed, or use bytegate.load(model), whose loop can.",
        text,
    )


class Steering:
    """One output in a host's loop. It cannot read ahead or go back, so a repair has one token to go by."""

    def __init__(self, matcher: Matcher, constraint: Constraint[Any]) -> None:
        self.matcher = matcher
        self._repairer = Repairer(JsonFollower(constraint))
        self._repair: list[int] = []  # The tokens of the repair that was offered last,
        self._repair_start = 0  # and how many tokens the output had then.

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
        """Writes `logits` to `out`, less all that may not come next. Raises if nothing is left.

        `out` may be `logits`.
        """
        matcher = self.matcher
        mask = matcher.prepared(len(logits))
        is_forced = mask.only is not None and not follows_lone_space(matcher)
        best: Any = mask.only if is_forced else masks.argmax(logits)
        if self._repair and (owed := self._owed()) is not None and logits[owed] > -np.inf:
            force(owed, out)
            masks.write(mask, out, out)
        elif is_forced or matcher.stopped or matcher.allows(best):
            masks.write(mask, logits, out)
        else:
            self._write_repaired(mask, best, logits, out)
        if not math.isfinite(out.item(best)):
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
        count = len(self.matcher.tokens) - self._repair_start
        if 0 < count < len(self._repair) and self.matcher.tokens[-count:] == self._repair[:count]:
            return self._repair[count]
        return None

    def _write_repaired(self, mask: masks.Prepared, refused: int, logits: Logits, out: Logits) -> None:
        """Gives the logit of the model's refused favourite to the first token of its valid spelling."""
        matcher, table = self.matcher, self.matcher.table
        text = b"".join(map(table.pieces.__getitem__, matcher.tokens))
        lookahead = Lookahead(b"", refused) if table.kinds[refused] else Lookahead(table.pieces[refused])
        repairs = self._repairer.repairs(matcher, text, lookahead, len(matcher.tokens))
        spellings = [each.tokens for each in repairs if each.tokens]
        self._repair = max(spellings, key=lambda tokens: logits[tokens[0]], default=[])
        self._repair_start = len(matcher.tokens)
        if not self._repair:
            masks.write(mask, self._repairer.without_wrong_turns(matcher, text, refused, logits), out)
            return
        first, logit = self._repair[0], logits[refused]
        masks.write(mask, logits, out)
        if out[first] > -np.inf:  # What another filter has banned stays banned.
            out[first] = logit


class Guide(Generic[T]):
    """A constraint inside someone else's loop. Leaving its `with` block raises what went wrong in there."""

    _NEVER_CALLED: str  # How to make this host call us.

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
