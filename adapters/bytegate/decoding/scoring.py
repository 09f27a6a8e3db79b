"""Choosing one of a list by the odds of whole options, and not token by token.

The options' tokens make a tree, and logits are needed only where it branches:

    card ─┬─ _declined        One pass reads the prompt, and one more reads all the paths to a branch.
          └─ _lost
    apr

A model likes some labels and places in a list whatever the text says. That liking is measured on prompts
with no content, once for all that share the rest of the prompt, and divided out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bytegate.decoding.task import Oracle, Query, Task, Work
from bytegate.decoding.transcript import Step
from bytegate.decoding.writing import FinishReason, Writing
from bytegate_grammars.errors import GenerationError

Scores = NDArray[np.float64]  # Log-probabilities, one for each option.

_CORRECTION = 0.8  # Under 1, so that an answer that the instructions dictate still wins.
_END = -1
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

    @property
    def is_small(self) -> bool:
        return len(self._branches) <= _WHOLE_TREE

    def score(self, oracle: Oracle, prompt: list[int]) -> Work[Scores]:
        """Below a branch that is not read, options are even."""
        scores = np.zeros(self._size)
        waiting = self._branches[: None if self.is_small else 1]
        for count in range(_MOST_ROUNDS):
            waiting.sort(key=lambda branch: -scores[branch.options[0]])
            if not waiting or (
                not self.is_small and scores[waiting[0].options[0]] < scores.max() - _FAR_BEHIND
            ):
                break
            size = _ROUND * (4 if self.is_small else 1) if count < _WIDE_ROUNDS else 1
            now, waiting = waiting[:size], waiting[size:]
            yield from self._read(oracle, prompt, now, scores)
            if not self.is_small:
                waiting += [way for branch in now for way in branch.ways.values() if isinstance(way, _Branch)]
        for branch in waiting:
            scores[branch.options] -= np.log(len(branch.options))
        return scores

    def _read(self, oracle: Oracle, prompt: list[int], branches: list[_Branch], scores: Scores) -> Work[None]:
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
        for chain, answer in zip(chains, (yield from oracle.ask(queries)), strict=True):
            for branch, row in zip(chain, answer.rows, strict=True):
                odds = np.array(
                    [np.logaddexp.reduce(row[self._tokens(branch, t)]) for t in branch.ways], float
                )
                odds = np.maximum(odds, -1e4)  # A runtime may ban a token outright.
                for way, odd in zip(branch.ways.values(), odds - np.logaddexp.reduce(odds), strict=True):
                    scores[way.options if isinstance(way, _Branch) else way] += odd

    def _tokens(self, branch: _Branch, way: int) -> list[int]:
        return [token for token in self._enders if token not in branch.ways] if way == _END else [way]


class Baseline(Task):
    """The mean scores after prompts that have no content."""

    def __init__(self, tree: OptionTree, prompts: list[list[int]]) -> None:
        self.scores: Scores | float = 0.0
        super().__init__(self._measure(tree, prompts))

    def _measure(self, tree: OptionTree, prompts: list[list[int]]) -> Work[None]:
        for prompt in prompts:
            self.scores = self.scores + (yield from tree.score(Oracle(), prompt)) / len(prompts)


class Ballot(NamedTuple):
    values: dict[str, Any]  # By their texts.
    tree: OptionTree
    stem: list[int] | None  # What they are scored after. None if the model has to reason first.
    baseline: Baseline | None = None


class Scoring(Writing):
    """Writes the likeliest option."""

    def __init__(self, ballot: Ballot, *arguments: Any, **keywords: Any) -> None:
        self._ballot = ballot
        if ballot.stem is not None:
            keywords |= {"heals": False, "habits": None}
        super().__init__(*arguments, **keywords)
        self.needs = ballot.baseline

    def _write_freely(self) -> Work[FinishReason]:
        transcript, stem = self._transcript, self._ballot.stem
        if stem is None:
            reason = yield from super()._write_freely()
            if reason != "stop" or not self._take_back_answer():
                return reason
        tokens = self.table.encode((yield from self._likeliest(stem or transcript.ids)))
        room = transcript.max_tokens - len(transcript)
        for token in tokens[:room]:
            transcript.take(Step(token, "forced" if self._matcher.forced()[:1] == [token] else "sampled"))
        return "stop" if len(tokens) <= room else "length"

    def _likeliest(self, stem: list[int]) -> Work[str]:
        values, tree, _, baseline = self._ballot
        scores = yield from tree.score(self._oracle, stem)
        if baseline:
            if baseline.error:
                raise baseline.error
            scores -= _CORRECTION * baseline.scores
        if not np.isfinite(scores.max()):
            raise GenerationError("An option's logit is no number. Check the model and its precision.")
        odds = np.exp(scores - np.logaddexp.reduce(scores))
        ranked = sorted(zip(values, odds.tolist(), strict=True), key=lambda pair: -pair[1])
        self.probabilities = {values[text]: odd for text, odd in ranked}
        return ranked[0][0]

    def _take_back_answer(self) -> bool:
        """The one that followed the reasoning token by token, if the others can stand in its place."""
        transcript, (texts, tree, *_) = self._transcript, self._ballot
        answer = max((text for text in texts if transcript.text.endswith(text.encode())), key=len, default="")
        other = self.table.encode(next(text for text in texts if text != answer))
        length = transcript.step_at(len(transcript.text) - len(answer.encode()))
        has_room = length >= transcript.floor and transcript.has_room(length + tree.depth)
        if not (has_room and transcript.matcher_at(length).completes(other)):
            return False
        transcript.rewind(length)
        return True

    def _settled(self) -> int:
        start = len(self._transcript.text) - self._longest
        return min(super()._settled(), self._transcript.step_at(max(start, 0)))

    @cached_property
    def _longest(self) -> int:
        return max(len(text.encode()) for text in self._ballot.values)
