"""Choosing one of a list by the odds of whole options, and not token by token.

The options' tokens make a tree, and logits are needed only where it branches:

    card ─┬─ _declined        One pass reads the prompt. If `apr` beats `card` there, that is all.
          └─ _lost            Otherwise one more reads the paths to the branches that could win.
    apr
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from bytegate.decoding.policies import Policy
from bytegate.decoding.policies.healing import take_healed
from bytegate.decoding.task import Query, Work
from bytegate.decoding.transcript import FinishReason, LogitsCache, Step, Transcript
from bytegate.vocab.table import Table, TokenKind
from bytegate_grammars import limits
from bytegate_grammars.errors import GenerationError, VocabularyError

Scores = NDArray[np.float64]  # Log-probabilities, one for each option.
Trees = Callable[[tuple[str, ...], str], "OptionTree"]  # For options, and the text that stands before each.

_END = -1
_YES_AND_NO = {"Yes": "true", "yes": "true", "No": "false", "no": "false"}  # How a model says a boolean.
_WHOLE_TREE = 128  # Branches. Of a larger tree only the likeliest are read,
_ROUND, _WIDE_ROUNDS, _MOST_ROUNDS = 16, 6, 24  # so many at a time at first, and then one at a time,
_FAR_BEHIND = 3.0  # until the rest is this far behind a whole option.


@dataclass(eq=False)
class _Branch:
    path: list[int]
    ways: dict[int, "_Branch | int"] = field(default_factory=dict)  # By token, a branch or an option.
    options: list[int] = field(default_factory=list)


class OptionTree:
    """`enders` are the tokens that may follow an option, which tell it from a longer one."""

    def __init__(self, sequences: Sequence[list[int]], enders: list[int]) -> None:
        self.depth = max(map(len, sequences))
        self._enders, self._size = enders, len(sequences)
        self._branches: list[_Branch] = []
        groups: list[tuple[_Branch | None, int, list[int], int]] = [(None, 0, [*range(len(sequences))], 0)]
        for parent, token, options, depth in groups:
            ways: dict[int, list[int]] = {}
            while len(options) > 1 and len(ways) < 2:
                ways = {}
                for option in options:
                    ways.setdefault([*sequences[option][depth : depth + 1], _END][0], []).append(option)
                depth += 1
            branch = _Branch(sequences[options[0]][: depth - 1], options=options) if ways else None
            if parent:
                parent.ways[token] = branch or options[0]
            if branch:
                self._branches.append(branch)
                groups += [(branch, token, group, depth) for token, group in ways.items()]

    def score(
        self, model: LogitsCache, prompt: list[int], margin: float = math.inf, bonus: Scores | None = None
    ) -> Work[Scores]:
        """Each option's log-probability, plus its `bonus`.

        A branch is read only if an option in it could come within `margin` of the best. The options in any
        other share its odds evenly.
        """
        scores = np.zeros(self._size)
        bonus = scores.copy() if bonus is None else bonus
        is_whole = margin == math.inf and len(self._branches) <= _WHOLE_TREE
        margin = margin if is_whole else min(margin, _FAR_BEHIND)
        waiting = self._branches if is_whole else self._branches[:1]
        for count in range(_MOST_ROUNDS):
            best = self._assured(scores, bonus, waiting)
            bounds = {branch: scores[branch.options[0]] + bonus[branch.options].max() for branch in waiting}
            due = [branch for branch in waiting if bounds[branch] >= best - margin]
            if not due:
                break
            if not is_whole:
                due.sort(key=bounds.__getitem__, reverse=True)
                del due[_ROUND if count < _WIDE_ROUNDS else 1 :]
            yield from self._read(model, prompt, due, scores)
            waiting = [branch for branch in waiting if branch not in due]
            if not is_whole:
                waiting += [way for branch in due for way in branch.ways.values() if isinstance(way, _Branch)]
        for branch in waiting:
            scores[branch.options] -= math.log(len(branch.options))
        return scores + bonus

    def _assured(self, scores: Scores, bonus: Scores, unread: list[_Branch]) -> float:
        """A score that some option is sure to reach: one in an unread branch has at least an even share."""
        least = scores + bonus
        for branch in unread:
            least[branch.options] = least[branch.options].min() - math.log(len(branch.options))
        return float(least.max())

    def _read(
        self, model: LogitsCache, prompt: list[int], branches: list[_Branch], scores: Scores
    ) -> Work[None]:
        """Adds the odds at these branches. Those on one path share a sequence."""
        chains: list[list[_Branch]] = []
        for branch in sorted(branches, key=lambda branch: branch.path):
            if chains and branch.path[: len(chains[-1][-1].path)] == chains[-1][-1].path:
                chains[-1].append(branch)
            else:
                chains.append([branch])
        queries = [
            Query(prompt + each[-1].path, [len(prompt) + len(b.path) for b in each]) for each in chains
        ]
        for chain, answer in zip(chains, (yield from model.ask(queries)), strict=True):
            for branch, row in zip(chain, answer.rows, strict=True):
                logits = [row[self._tokens(branch, way)] for way in branch.ways]
                if not all(each.max(initial=0) < np.inf for each in logits):
                    raise GenerationError(
                        "An option's logit is no number. Check the model and its precision."
                    )
                odds = np.array([np.logaddexp.reduce(each) for each in logits], float)
                odds = np.maximum(odds, -1e4)  # A runtime may ban a token outright.
                for way, odd in zip(branch.ways.values(), odds - np.logaddexp.reduce(odds), strict=True):
                    scores[way.options if isinstance(way, _Branch) else way] += odd

    def _tokens(self, branch: _Branch, way: int) -> list[int]:
        return [token for token in self._enders if token not in branch.ways] if way == _END else [way]


class Scoring(Policy):
    """Writes one of `options`, by their odds as wholes."""

    def __init__(
        self,
        transcript: Transcript,
        options: tuple[str, ...],
        votes: Mapping[str, float],
        trees: Trees,
        heals: bool,
    ) -> None:
        """With `heals`, the prompt's last token may be the start of the option's first.

        `votes`, if there are any, multiply the odds of each option.
        """
        super().__init__(transcript)
        self._options, self._votes, self._trees, self._heals = options, votes, trees, heals

    def on_start(self) -> Work[FinishReason | None]:
        return (yield from self._write_option())

    def _write_option(self) -> Work[FinishReason | None]:
        """Gives None if the options do not fit in the context, and so must be written token by token."""
        transcript, table = self.transcript, self.transcript.matcher.table
        stem, tail = split_tail(table, transcript.ids) if self._heals else (transcript.ids, "")
        spellings = _YES_AND_NO if {*self._options} == {*_YES_AND_NO.values()} else {}
        try:
            tree = self._trees((*self._options, *spellings), tail)
        except VocabularyError:  # The matcher avoids an option that the vocabulary cannot spell.
            return None
        if len(stem) + tree.depth > transcript.n_ctx:
            return None
        # Only a draw, a sum of spellings, or a user who asks for odds needs those of options that cannot win.
        needs_all = transcript.sampling.temperature or spellings or transcript.top_logprobs is not None
        votes = np.log(
            [self._votes.get(spellings.get(text, text), 1) for text in (*self._options, *spellings)]
        )
        scores = yield from tree.score(transcript.logits, stem, math.inf if needs_all else 0, votes)
        for index, option in enumerate(spellings.values(), len(self._options)):
            same = self._options.index(option)
            scores[same] = np.logaddexp(scores[same], scores[index])
        scores = scores[: len(self._options)]
        odds = np.exp(scores - np.logaddexp.reduce(scores))
        transcript.probabilities = dict(zip(self._options, odds.tolist(), strict=True))

        chosen = self._options[transcript.draw(scores)]
        tokens, (first, *rest) = table.encode(chosen), table.encode(tail + chosen) or [-1]
        if tail and len(table.pieces[first]) > len(tail.encode()):
            logits = None if transcript.top_logprobs is None else (yield from transcript.logits.after(stem))
            added = transcript.matcher.spell(table.pieces[first][len(tail.encode()) :])
            take_healed(transcript, first, added, logits)
            tokens = added[len(transcript) :] + rest
        return take_scored(transcript, tokens)


class ScoringAfterReasoning(Scoring):
    """Lets the model reason and answer token by token, and then scores the options in the answer's place."""

    def __init__(
        self, transcript: Transcript, options: tuple[str, ...], votes: Mapping[str, float], trees: Trees
    ) -> None:
        super().__init__(transcript, options, votes, trees, heals=False)
        self._longest = max(len(option.encode()) for option in options)

    def on_start(self) -> Work[None]:
        yield from ()

    def on_finish(self, reason: FinishReason) -> Work[FinishReason]:
        transcript = self.transcript
        written = [option for option in self._options if transcript.text.endswith(option.encode())]
        if reason != "stop" or not written:
            return reason
        answer = max(written, key=len)
        other = transcript.matcher.table.encode(next(each for each in self._options if each != answer))
        length = transcript.step_at(len(transcript.text) - len(answer.encode()))
        if length < transcript.floor or not transcript.matcher_at(length).completes(other):
            return reason
        return (yield from score_in_place(transcript, length, self._write_option)) or reason

    def settled(self, length: int) -> int:
        return min(length, self.transcript.step_at(max(len(self.transcript.text) - self._longest, 0)))


def score_in_place(
    transcript: Transcript, length: int, write: Callable[[], Work[FinishReason | None]]
) -> Work[FinishReason | None]:
    """Has `write` replace the steps from `length` on. If it cannot, they are put back."""
    steps = transcript.steps[length:]
    transcript.rewind(length)
    if reason := (yield from write()):
        return reason
    for step in steps:
        transcript.take(step)
    return None


def split_tail(table: Table, prompt: list[int]) -> tuple[list[int], str]:
    """The prompt without its last token, and that token's text, which may be the start of an option's."""
    if len(prompt) > 1 and table.kinds[prompt[-1]] == TokenKind.TEXT:
        with suppress(UnicodeDecodeError):
            return prompt[:-1], table.pieces[prompt[-1]].decode()
    return prompt, ""


def take_scored(transcript: Transcript, tokens: list[int]) -> FinishReason:
    room = transcript.max_tokens - len(transcript)
    for token in tokens[:room]:
        transcript.take(Step(token, "forced" if transcript.matcher.forced()[:1] == [token] else "sampled"))
    return "stop" if len(tokens) <= room else "length"


def option_trees(table: Table) -> Trees:
    """A cache of trees for one vocabulary."""

    @cache
    def enders() -> list[int]:
        pieces, kinds = table.pieces, table.kinds
        marks = (token for token, piece in enumerate(pieces) if piece[:1] in b'".,}]\n' and not kinds[token])
        return [*marks, *table.eos_ids]

    @lru_cache(limits.CACHED_GRAMMARS)
    def tree(options: tuple[str, ...], tail: str) -> OptionTree:
        return OptionTree([table.encode(tail + option) for option in options], enders())

    return tree
