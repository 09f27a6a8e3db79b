"""The record of one output: its tokens so far, and what the model reads to go on from them."""

from typing import Literal, NamedTuple

from bytegate.matching.matcher import Matcher

Source = Literal["sampled", "forced", "closing"]


class Step(NamedTuple):
    """One token of the output. `refused` is the token that the model liked best, if that was not allowed."""

    token: int
    source: Source
    refused: int | None = None


class Transcript:
    """Read its fields, and change them only through its methods."""

    def __init__(self, prompt: list[int], matcher: Matcher) -> None:
        self.matcher = matcher
        self.steps: list[Step] = []
        self.ends = [0]  # The length in bytes after each number of steps.
        self._readings = [
            (0, prompt)
        ]  # A number of steps, and what the model reads for the prompt and those.

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def ids(self) -> list[int]:
        """What the model has to read before it gives the next logits."""
        length, ids = self._readings[-1]
        return ids + self.matcher.tokens[length:]

    def take(self, step: Step) -> None:
        self.matcher.advance(step.token)
        self.steps.append(step)
        self.ends.append(self.ends[-1] + len(self.matcher.table.pieces[step.token]))

    def read_as(self, ids: list[int]) -> None:
        """Has the model read `ids` in place of the prompt and the steps so far."""
        self._readings.append((len(self), ids))

    def rewind(self, length: int) -> None:
        self.matcher.rollback(len(self) - length)
        del self.steps[length:], self.ends[length + 1 :]
        while self._readings[-1][0] > length:
            self._readings.pop()

    def matcher_at(self, length: int) -> Matcher:
        earlier = self.matcher.fork()
        earlier.rollback(len(self) - length)
        return earlier
