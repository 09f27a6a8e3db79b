"""The log-probabilities of the tokens that spell a reply's text, in OpenAI's form."""

from collections import deque
from typing import Any

from bytegate.chat import Reader
from bytegate.decoding.transcript import Step
from bytegate.results import Chunk
from bytegate.vocabulary import Vocabulary

_IMPOSSIBLE = -9999.0  # As at OpenAI: JSON has no infinity.


class Logprobs:
    """Leaves out the tokens of reasoning, of markup, of calls and of a stop string."""

    def __init__(self, vocab: Vocabulary, reader: Reader) -> None:
        self._vocab, self._reader = vocab, reader
        self._waiting: deque[Step] = deque()
        self._due: int | None = None  # How many bytes of the waiting steps lie before the end of the text.

    def of(self, chunk: Chunk[Any]) -> list[dict[str, Any]]:
        for step in chunk.steps:
            self._waiting.append(step)
            if self._due is None:  # Only token by token can one see where the text begins.
                self._find_start(self._reader.read([step.token]).text)
        if self._due is None:
            self._find_start(chunk.text)
        if self._due is None or not chunk.text:
            return []
        self._due += len(chunk.text.encode())
        entries = []
        while self._waiting and self._due > 0:
            step = self._waiting.popleft()
            self._due -= len(self._vocab[step.token])
            top = [self._entry(*each) for each in step.top]
            entries.append(self._entry(step.token, step.logprob) | {"top_logprobs": top})
        return entries

    def _find_start(self, text: str) -> None:
        if text:
            written = b"".join(self._vocab[step.token] for step in self._waiting)
            self._due = max(written.rfind(text.encode()), 0)
            while self._due >= (size := len(self._vocab[self._waiting[0].token])):
                self._due -= size
                self._waiting.popleft()

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        assert logprob is not None
        piece = self._vocab[token]
        return {
            "token": piece.decode(errors="replace"),
            "bytes": [*piece],
            "logprob": max(logprob, _IMPOSSIBLE),
        }
