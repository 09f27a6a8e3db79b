"""What the logits processors share: their life cycle, and reading the host's output."""

import operator
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, Self, SupportsIndex, TypeVar

from bytegate.hosts.guide import Guide
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars.errors import GenerationError, UsageError

T = TypeVar("T")

REUSED = (
    "This processor has served another generation, or the host skipped a step. "
    "Use a `with bytegate.logits_processor(...)` block for each generation."
)


class Processor(Guide[T], ABC):
    """Both a logits processor and a list that holds only itself, so hosts take it either way."""

    _RETURNS_STOP_TOKEN = False

    def __init__(self, vocab: Vocabulary, constraint: object) -> None:
        super().__init__(vocab, constraint)
        self._in_block = False
        self._restart()

    @abstractmethod
    def __call__(self, input_ids: Any, scores: Any) -> Any: ...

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
        text = output if isinstance(output, str) else None
        tokens = self._generated(output) if text is None else self._spelling(text)
        matcher = self._start.fork()
        for token in tokens:
            if matcher.stopped:
                break
            if matcher.allows(token):
                matcher.advance(token)
            elif token in self._padding():
                return self._value(matcher, ended=False)
            else:
                before = matcher.text
                raise GenerationError(
                    f"The output is not valid: {self.vocab[token]!r} may not follow {before[-60:]!r}"
                    f"{f' ({matcher.violation})' if matcher.violation else ''}. "
                    "Pass the text that was generated and nothing else, or its ids.",
                    text or self.vocab.decode(tokens),
                )
        hides_stop = text is not None or not self._RETURNS_STOP_TOKEN
        ended = matcher.stopped or (hides_stop and self._ended_at(matcher.text.encode()))
        return self._value(matcher, ended)

    def _spelling(self, text: str) -> list[int]:
        return self.vocab.encode(text, special=bool(self._start.grammar.named_ids))

    def _generated(self, row: Any) -> list[int]:
        try:
            tokens = list(map(operator.index, row.tolist() if hasattr(row, "tolist") else row))
        except TypeError:
            raise UsageError(
                f"parse() takes text or one row of token ids, not {reprlib.repr(row)}."
            ) from None
        prompt = next((prompt for prompt in self._prompts if tokens[: len(prompt)] == prompt), [])
        # An output can begin by repeating its prompt. Then we were asked about all that is before its stop.
        padding = self._padding()
        body = list(takewhile(lambda token: token not in padding, tokens))
        if len(body) >= len(prompt) and self._was_at(self.vocab.decode_bytes(body, special=True)):
            return tokens
        return tokens[len(prompt) :]

    def _padding(self) -> frozenset[int]:
        """What a host puts after an output that it has cut."""
        return self.vocab.eos_ids

    def _restart(self) -> None:
        self._called = False
        self._error = None
        self._prompts: list[list[int]] = []  # Of each row.

    def _ended_at(self, text: bytes) -> bool:
        """Hosts do not show us the last token. If we were asked for the one after `text`, that was a stop."""
        return self._was_at(text)

    @abstractmethod
    def _was_at(self, text: bytes) -> bool:
        """Whether the host asked for the token after exactly this text."""
