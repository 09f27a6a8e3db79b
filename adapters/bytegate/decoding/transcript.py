"""The state of one output: its tokens so far, and what the model reads to go on from them."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from bytegate.decoding.runtime import Logits
from bytegate.decoding.task import Answer, DraftToken, Query, Work
from bytegate.matching.matcher import Matcher
from bytegate.matching.places import JsonFollower
from bytegate.matching.sampling import Sampling, log_softmax, top
from bytegate_grammars.constraint import Constraint

FinishReason = Literal["stop", "closed", "length"]


class Step(NamedTuple):
    """One token of the output. `refused` is the token that the model liked best, if that was not allowed."""

    token: int
    source: Literal["sampled", "forced", "repaired", "closing"]
    refused: int | None = None
    overruled: bool = False  # The model meant another value here.
    logprob: float | None = None  # Of the model's own softmax, before any mask, bias or temperature.
    top: tuple[tuple[int, float], ...] = ()  # The likeliest ids there, allowed or not, with theirs.

    def is_layout(self, piece: bytes) -> bool:
        """A mark that we chose says how the model likes our layout, and nothing of the value."""
        is_ours = self.source == "forced" or (self.refused is not None and not self.overruled)
        return is_ours and not piece.strip(b' "{}[]:,')


class LogitsCache:
    """Asks the model for logits, and keeps the rows of the last pass, which may hold the next answers."""

    def __init__(self) -> None:
        self.reused: int | None = None  # The fewest tokens that any query found in the prompt cache.
        self.draft: Callable[[], list[DraftToken]] | None = None  # What may follow the output so far.
        self._read: list[int] = []
        self._rows: dict[int, Logits] = {}  # By the length of `_read` that they follow.

    def after(self, ids: list[int]) -> Work[Logits]:
        """The logits after `ids`."""
        return (yield from self.at(ids, [len(ids)]))[0]

    def at(self, ids: list[int], places: list[int], drafts: bool = False) -> Work[Sequence[Logits]]:
        """The logits after each of these lengths of `ids`. With `drafts`, a pass may go on into a draft."""
        if known := self.known(ids, places):
            return known
        ids = ids[: places[-1]] if places[-1] < len(ids) else ids  # A copy for each token would add up.
        query = Query(ids, places, self.reused is None, self.draft if drafts else None)
        [answer] = yield from self.ask([query])
        self._read = ids
        if answer.drafted:
            self._read = ids + [each.token for each in answer.drafted]
            places = places + [
                at for at, each in enumerate(answer.drafted, len(ids) + 1) if each.needs_logits
            ]
        self._rows = dict(zip(places, answer.rows, strict=True))
        return answer.rows

    def known(self, ids: list[int], places: list[int]) -> list[Logits]:
        """Like `at`, from the last pass alone. It is empty unless that had them all."""
        last = places[-1]
        if last in self._rows and self._rows.keys() >= {*places} and self._read[:last] == ids[:last]:
            return [self._rows[place] for place in places]
        return []

    def ask(self, queries: list[Query]) -> Work[list[Answer]]:
        self._rows = {}  # The next pass overwrites them.
        answers = yield queries
        for answer in answers:
            if self.reused is None or answer.reused < self.reused:
                self.reused = answer.reused
        return answers


class Transcript:
    """Policies read its fields, and change its steps only through its methods."""

    def __init__(
        self,
        prompt: list[int],
        constraint: Constraint[Any],
        matcher: Matcher,
        max_tokens: int,
        n_ctx: int,
        sampling: Sampling,
        seed: list[int] | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        self.prompt, self.constraint, self.matcher = prompt, constraint, matcher
        self.max_tokens, self.n_ctx = min(max_tokens, n_ctx - len(prompt)), n_ctx
        self.sampling = sampling
        self.top_logprobs = top_logprobs  # None if steps get no odds.
        self.logits = LogitsCache()
        self.json = JsonFollower(constraint)

        self.steps: list[Step] = []
        self.text = b""
        self.ends = [0]  # The length in bytes after each number of steps.
        self.floor = 0  # Nothing may go back to before this many steps.
        self.probabilities: dict[str, float] | None = None  # Of the options, if they were scored.
        self.repeated: bytes | None = None  # What the model went round in, if that ended the output.
        self.is_cut = False  # The tokens ran out inside a repair, so the text is only the start of a value.
        self._seed = seed
        self._ranked: tuple[Logits, Logits, int] | None = None
        self._readings = [(0, prompt)]  # A number of steps, and what the model reads up to there.

    def __len__(self) -> int:
        return len(self.steps)

    @cached_property
    def random(self) -> "np.random.Generator":
        """Going back draws numbers too, and a greedy call must give the same each time."""
        return np.random.default_rng(self._seed if self.sampling.temperature else 0)

    @cached_property
    def prompt_tokens(self) -> list[int]:
        """The prompt without the cells of its images, whose ids are negative."""
        return [token for token in self.prompt if token >= 0]

    @cached_property
    def prompt_text(self) -> bytes:
        return b"".join(map(self.matcher.table.pieces.__getitem__, self.prompt_tokens))

    @property
    def ids(self) -> list[int]:
        """What the model has to read before it gives the next logits."""
        return self.ids_at(len(self.matcher.tokens))

    def ids_at(self, length: int) -> list[int]:
        """What it reads for the first `length` steps."""
        tokens = self.matcher.tokens
        if length < len(tokens):
            tokens = tokens[:length]
        for start, ids in reversed(self._readings):
            if start <= length:
                if len(ids) + length - start <= self.n_ctx:
                    return ids + (tokens[start:] if start else tokens)
                break
        return self.prompt + tokens

    def ids_around(self, index: int) -> list[int]:
        """Like `ids`, but sure to end with the steps from `index` on."""
        return self.ids if index >= self._readings[-1][0] else self.prompt + self.matcher.tokens

    def step_at(self, offset: float) -> int:
        """The index of the step that holds this byte, which is the number of steps wholly before it."""
        return bisect_right(self.ends, offset) - 1

    def matcher_at(self, length: int) -> Matcher:
        earlier = self.matcher.fork()
        earlier.rollback(len(earlier.tokens) - length)
        return earlier

    def ranked(self, logits: Logits) -> tuple[Logits, int]:
        """The logits with the user's bias and penalties, and the best token by them, allowed or not."""
        if self._ranked is None or self._ranked[0] is not logits:  # Several policies ask about each row.
            scores = self.sampling.adjust(logits, self.matcher.tokens)
            self._ranked = logits, scores, int(scores.argmax())
        return self._ranked[1:]

    def choose(self, logits: Logits, sampling: Sampling | None = None) -> int:
        """An allowed token. Raises `DeadEnd`."""
        sampling, (scores, best) = sampling or self.sampling, self.ranked(logits)
        if sampling.temperature:
            return self.matcher.choose(scores, sampling, self.random)
        if math.isfinite(scores[best]) and self.matcher.allows(best):
            return best
        return self.matcher.choose(scores, sampling, None)

    def draw(self, scores: Logits) -> int:
        """An index into `scores`, by the user's sampling options."""
        return self.sampling.draw(scores, self.random) if self.sampling.temperature else int(scores.argmax())

    def with_odds(self, step: Step, logits: Logits, read: int | None = None) -> Step:
        """With the odds in the logits that came before it. `read` is what the model chose in its place."""
        odds = log_softmax(logits)
        likeliest = top(odds, self.top_logprobs).tolist() if self.top_logprobs else []
        return step._replace(
            logprob=float(odds[step.token if read is None else read]),
            top=tuple((token, float(odds[token])) for token in likeliest),
        )

    def take(self, step: Step) -> None:
        """Raises `DeadEnd`. A stop token is no step of the output, so the last step gets its marks."""
        if not self.matcher.allows(step.token):
            raise self.matcher.dead_end(self.matcher.violation_in([step.token]))
        self.matcher.advance(step.token)
        if not self.matcher.stopped:
            self.steps.append(step)
            self.text += self.matcher.table.pieces[step.token]
            self.ends.append(len(self.text))
        elif self.steps and (step.overruled or step.source == "repaired"):
            last = self.steps[-1]
            source = step.source if step.source == "repaired" else last.source
            self.steps[-1] = last._replace(source=source, overruled=last.overruled or step.overruled)

    def read_as(self, ids: list[int]) -> None:
        """From now on the model reads `ids` in place of the prompt and the steps so far."""
        self._readings.append((len(self), ids))

    def rewind(self, length: int) -> None:
        if length < len(self.matcher.tokens):
            self.matcher.rollback(len(self.matcher.tokens) - length)
        del self.steps[length:], self.ends[length + 1 :]
        self.text, self.is_cut = self.text[: self.ends[-1]], False
        while self._readings[-1][0] > length:
            self._readings.pop()

    def switch(self, length: int, prompt: list[int], matcher: Matcher) -> None:
        """Keeps the first `length` steps, and goes on from them with another prompt and matcher."""
        self.rewind(length)
        for token in self.matcher.tokens:
            matcher.advance(token)
        self.prompt, self.matcher, self._readings = prompt, matcher, [(0, prompt)]
        self.max_tokens = min(self.max_tokens, self.n_ctx - len(prompt))
