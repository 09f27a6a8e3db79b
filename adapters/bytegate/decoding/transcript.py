"""The record of one output: its tokens so far, and what the model reads to go on from them."""

from bisect import bisect_right
from functools import cached_property
from typing import Literal, NamedTuple

from bytegate.decoding.runtime import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.respelling import spell_exactly
from bytegate.matching.sampling import log_softmax, top

Source = Literal["sampled", "forced", "closing"]


class Step(NamedTuple):
    """One token of the output. `refused` is the token that the model liked best, if that was not allowed."""

    token: int
    source: Source
    refused: int | None = None
    overruled: bool = False  # The model was sure of another value here.
    logprob: float | None = None  # Of the model's own softmax, before any mask, bias or temperature.
    top: tuple[tuple[int, float], ...] = ()  # The likeliest ids there, allowed or not, with theirs.


_CHOSEN = Step(0, "sampled")


class Transcript:
    """Read its fields, and change them only through its methods."""

    def __init__(self, prompt: list[int], matcher: Matcher, max_tokens: int, n_ctx: int) -> None:
        self.prompt, self.matcher, self.max_tokens = prompt, matcher, max_tokens
        self.steps: list[Step] = []
        self.text = b""
        self.ends = [0]  # The length in bytes after each number of steps.
        self.floor = 0  # Nothing may go back to before this many steps.
        self._n_ctx = n_ctx
        self._readings = [(0, prompt)]  # A number of steps, and what the model reads up to there.

    def __len__(self) -> int:
        return len(self.steps)

    @cached_property
    def prompt_text(self) -> bytes:
        return b"".join(map(self.matcher.table.pieces.__getitem__, self.prompt))

    @property
    def ids(self) -> list[int]:
        """What the model has to read before it gives the next logits."""
        length, ids = self._readings[-1]
        ids = ids + self.matcher.tokens[length:]
        return ids if len(ids) <= self._n_ctx else self.prompt + self.matcher.tokens

    def ids_around(self, index: int) -> list[int]:
        """Like `ids`, but sure to end with the steps from `index` on."""
        return self.ids if index >= self._readings[-1][0] else self.prompt + self.matcher.tokens

    def step_at(self, offset: float) -> int:
        """The index of the step that holds this byte, which is the number of steps wholly before it."""
        return bisect_right(self.ends, offset) - 1

    def keep(self, length: int) -> None:
        self.floor = max(self.floor, length)

    def has_room(self, length: int, ids: list[int] | None = None) -> bool:
        return length <= self.max_tokens and len(ids or ()) < self._n_ctx

    def take(self, step: Step) -> None:
        """A stop token ends the output and is no step of it."""
        self.matcher.advance(step.token)
        if not self.matcher.stopped:
            self.steps.append(step)
            self.text += self.matcher.table.pieces[step.token]
            self.ends.append(len(self.text))
        elif step.overruled and self.steps:
            self.overrule(-1)

    def overrule(self, index: int) -> None:
        self.steps[index] = self.steps[index]._replace(overruled=True)

    def note_odds(self, index: int, logits: Logits, alternatives: int, read: int | None = None) -> None:
        """From the logits that came before a step. `read` is the token that the model chose in its place."""
        odds, step = log_softmax(logits), self.steps[index]
        likeliest = top(odds, alternatives).tolist() if alternatives else []
        self.steps[index] = step._replace(
            logprob=float(odds[step.token if read is None else read]),
            top=tuple((token, float(odds[token])) for token in likeliest),
        )

    def read_as(self, ids: list[int]) -> None:
        """Has the model read `ids` in place of the prompt and the steps so far."""
        self._readings.append((len(self), ids))

    def rewind(self, length: int) -> None:
        if length < len(self.matcher.tokens):
            self.matcher.rollback(len(self.matcher.tokens) - length)
        del self.steps[length:], self.ends[length + 1 :]
        self.text = self.text[: self.ends[-1]]
        while self._readings[-1][0] > length:
            self._readings.pop()

    def replace(self, start: int, text: bytes, like: Step = _CHOSEN, own: list[int] | None = None) -> bool:
        """Puts `text` in place of the bytes from `start` on, if that is allowed. The first step is `like`.

        The model goes on from `own`, if given. Otherwise no text, or a whole bare number, ends the output.
        """
        length, kinds = self.step_at(start), self.matcher.table.kinds
        if length < self.floor or any(kinds[token] for token in self.matcher.tokens[length:]):
            return False
        matcher = self.matcher_at(length) if length < len(self) else self.matcher
        tokens = spell_exactly(matcher, self.text[self.ends[length] : start] + text)
        if tokens is None or not self.has_room(length + len(tokens), own):
            return False
        is_last = not own and (not text or (not start and text[-1:].isdigit()))
        if is_last and not matcher.completes(tokens):
            return False
        self.rewind(length)
        for index, token in enumerate(tokens):
            source: Source = "forced" if self.matcher.forced()[:1] == [token] else "sampled"
            self.take(Step(token, source) if index else like._replace(token=token))
        if own:
            self.read_as(own)
        elif is_last:
            self.take(like._replace(token=min(matcher.table.eos_ids)))
        return True

    def matcher_at(self, length: int) -> Matcher:
        earlier = self.matcher.fork()
        earlier.rollback(len(earlier.tokens) - length)
        return earlier
