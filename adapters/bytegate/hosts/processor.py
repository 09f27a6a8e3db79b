"""The logits processor that the hosts share: following their rows of ids, and reading their output.

Beam search reorders and copies rows, and drafting goes back, with no word to a processor. So each call finds
every row's state from the row's own tokens, starting from the nearest row of the last call.
"""

import operator
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, Self, SupportsIndex, TypeVar
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from bytegate.hosts.guide import Guide, Steering, force
from bytegate.matching.cursor import DeadEnd
from bytegate.matching.masks import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import GenerationError, UsageError

T = TypeVar("T")
Ids = NDArray[np.integer[Any]]


class Row(Steering):
    """One row of a host's batch. Its matcher has taken as many of the row's tokens as are valid."""

    def __init__(self, matcher: Matcher, constraint: Constraint[Any]) -> None:
        super().__init__(matcher, constraint)
        self.checksums = [0]  # Of its text, at the start and after each token.
        self.is_open = True  # It has neither ended nor failed.
        self.error: GenerationError | None = None

    def fork(self) -> Self:
        twin = super().fork()
        twin.checksums = self.checksums.copy()
        return twin

    def go_back(self, length: int) -> None:
        """To just after its first `length` tokens, unless it had ended or failed by then."""
        if (extra := len(self.matcher.tokens) - length) < 0:
            return
        if extra:
            self.matcher.rollback(extra)
            del self.checksums[length + 1 :]
        self.is_open, self.error = not self.matcher.stopped, None


class Processor(Guide[T], ABC):
    """Both a logits processor and a list that holds only itself, so hosts take it either way."""

    _pads: frozenset[int] = frozenset()  # What the host appends to a row that it has ended.

    def __init__(self, vocab: Vocabulary, constraint: object) -> None:
        super().__init__(vocab, constraint)
        self._in_block = False
        self._restart()

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        try:
            return self._step(input_ids, scores)
        except BaseException as error:
            self._error = error
            raise

    def __iter__(self) -> Iterator[Self]:
        yield self

    def __len__(self) -> int:
        return 1

    def __enter__(self) -> Self:
        self._restart()
        self._in_block = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._in_block = False
        super().__exit__(kind, error, traceback)

    def parse(self, output: str | Iterable[SupportsIndex]) -> T:
        """The value of the host's output: its text, or one row of ids, with or without the prompt.

        Raises `Truncated` if the host stopped early, and `GenerationError` if the output is not valid.
        """
        self.check()
        if is_text := isinstance(output, str):
            tokens = self.vocab.encode(output, special=bool(self._start.grammar.named_ids))
        else:
            tokens = self._without_prompt(output)
        matcher = self._start.fork()
        for token in tokens:
            if matcher.stopped:
                break
            if matcher.allows(token):
                matcher.advance(token)
            elif self._is_ending(token):
                return self._value(matcher, ended=False)
            else:
                reason = f" ({violation})" if (violation := matcher.violation_in([token])) else ""
                raise GenerationError(
                    f"The output is not valid: {self.vocab[token]!r} may not follow {matcher.text[-60:]!r}"
                    f"{reason}. Pass the text that was generated and nothing else, or its ids.",
                    output if isinstance(output, str) else self.vocab.decode(tokens),
                )
        return self._value(matcher, matcher.stopped or self._stopped_after(matcher.text, is_text))

    def _without_prompt(self, row: Any) -> list[int]:
        try:
            tokens = list(map(operator.index, row.tolist() if hasattr(row, "tolist") else row))
        except TypeError:
            raise UsageError(
                f"parse() takes text or one row of token ids, not {reprlib.repr(row)}."
            ) from None
        prompt = next((prompt for prompt in self._prompts if tokens[: len(prompt)] == prompt), [])
        # An output can begin by repeating its prompt. Then we were asked about all that is before its stop.
        body = list(takewhile(lambda token: not self._is_ending(token), tokens))
        if len(body) >= len(prompt) and crc32(self.vocab.decode_bytes(body, special=True)) in self._visited:
            return tokens
        return tokens[len(prompt) :]

    def _is_ending(self, token: int) -> bool:
        return token in self.vocab.eos_ids or token in self._pads

    @abstractmethod
    def _stopped_after(self, text: str, is_text: bool) -> bool:
        """Whether the model chose to stop after `text`, though `parse` got no stop token, or only text."""

    @abstractmethod
    def _step(self, input_ids: Any, scores: Any) -> Any:
        """The scores to sample from, in the host's own type."""

    def _restart(self) -> None:
        self._called = False
        self._error = None
        self._rows: list[Row] = []
        self._prompts: list[list[int]] = []  # Of each row.
        self._seen: list[bytes] = []  # The ids of each row in the last call,
        self._seen_width = 0  # and how many a row had.
        self._visited = {0}  # The checksum of every text for which the host has asked what comes next.

    def _catch_up(self, ids: Ids) -> bool:
        """Brings the rows to where `ids` are. True if each has just grown by a token, as is usual."""
        seen, width = [row.tobytes() for row in ids], ids.shape[1]
        has_grown = (
            width == self._seen_width + 1
            and len(seen) == len(self._seen)
            and all(map(bytes.startswith, seen, self._seen))
        )
        if not has_grown:
            self._find_rows(ids, seen)
        self._seen, self._seen_width = seen, width
        if width > len(self._prompts[0]):
            self._follow(ids[:, -1].tolist())
        return has_grown

    def _find_rows(self, ids: Ids, seen: list[bytes]) -> None:
        """Puts each row just before its last token, or starts afresh if `ids` are new prompts."""
        parents = self._parents(ids, seen) if self._called else None
        if parents is None:
            if self._called and self._in_block:
                raise UsageError(
                    "This processor has served another generation, or the host skipped a step. "
                    "Use a `with bytegate.logits_processor(...)` block for each generation."
                )
            self._restart()
            self._called, self._prompts = True, ids.tolist()
            self._rows = [Row(self._start.fork(), self.constraint) for _ in seen]
            return
        # A row's last heir takes its state, and the others copy it.
        heirs = {parent: index for index, parent in enumerate(parents)}
        self._rows = [
            self._rows[parent] if heirs[parent] == index else self._rows[parent].fork()
            for index, parent in enumerate(parents)
        ]
        for row in self._rows:
            row.go_back(max(ids.shape[1] - len(self._prompts[0]) - 1, 0))

    def _parents(self, ids: Ids, seen: list[bytes]) -> list[int] | None:
        """For each row, a row of the last call that starts with all but its last token."""
        prompt = len(self._prompts[0])
        if len(seen) != len(self._seen) or ids.shape[1] < prompt:
            return None
        shared = max(ids.shape[1] - 1, prompt) * ids.itemsize
        before, now = [row[:shared] for row in self._seen], [row[:shared] for row in seen]
        if before == now:
            return list(range(len(now)))
        return list(map(before.index, now)) if set(now) <= set(before) else None

    def _follow(self, tokens: list[int]) -> None:
        """Advances each open row over its token."""
        pieces = self.vocab.table.pieces
        for row, token in zip(self._rows, tokens, strict=True):
            if not row.is_open:
                continue
            try:
                row.follow(token)
            except GenerationError as error:
                row.is_open, row.error = False, None if token in self._pads else error
                continue
            row.is_open, row.error = not row.matcher.stopped, None
            row.checksums.append(checksum := crc32(pieces[token], row.checksums[-1]))
            self._visited.add(checksum)

    def _steer(self, logits: Logits, out: Logits) -> None:
        """Writes each row's masked logits to `out`. A row at a dead end gets an `error`, and no token."""
        for row, given, masked in zip(self._rows, logits, out, strict=True):
            try:
                if row.is_open:
                    row.steer(given, masked)
                else:
                    force(self._stop, masked)
            except DeadEnd as error:
                row.error = error
                masked.fill(-np.inf)

    def _check_width(self, width: int) -> None:
        if width != len(self.vocab):
            raise UsageError(
                f"The processor got {width:,} logits, but its model has {len(self.vocab):,} tokens. Make it "
                "from the model that uses it, and drop an assistant model that has another tokenizer."
            )
