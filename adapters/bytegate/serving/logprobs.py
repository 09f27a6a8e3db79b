"""The log-probabilities of the tokens that spell a reply's text."""

from collections import deque
from typing import Any

from bytegate.chat import Reader
from bytegate.decoding.prompt_logprobs import Logprob
from bytegate.matching.vocabulary import Vocabulary
from bytegate.requests.results import Chunk
from bytegate.serving.errors import Json

_IMPOSSIBLE = -9999.0  # As at OpenAI: JSON has no infinity.


class TextLogprobs:
    """Leaves out the tokens of reasoning, of markup, of calls and of a stop string."""

    def __init__(self, vocab: Vocabulary, reader: Reader) -> None:
        self._vocab, self._reader = vocab, reader
        self._waiting: deque[Logprob] = deque()
        self._due: int | None = None  # How many bytes of the waiting tokens lie before the end of the text.
        self._has_text = False

    def of(self, chunk: Chunk[Any]) -> list[Logprob]:
        for step in chunk.steps:
            self._waiting.append(Logprob(step.token, step.logprob, step.top))
            if self._due is None:  # Only token by token can one see where the text begins.
                self._find_start(self._reader.read([step.token]).text)
        if self._due is None:
            self._find_start(chunk.text)
        elif chunk.text and not self._has_text:  # The reader's text may begin with white space that is cut.
            self._skip_to(max(self._waiting_bytes().find(chunk.text.encode(), self._due), self._due))
        self._has_text |= bool(chunk.text)
        found = []
        if self._due is not None and chunk.text:
            self._due += len(chunk.text.encode())
            while self._waiting and self._due > 0:
                found.append(self._waiting.popleft())
                self._due -= len(self._vocab[found[-1].token])
        is_cut = chunk.result and chunk.result.finish_reason == "length"
        if is_cut and not self._waiting_bytes().decode(errors="ignore"):
            found += self._waiting  # The tokens ran out in the middle of a character.
        return found

    def _waiting_bytes(self) -> bytes:
        return b"".join(self._vocab[each.token] for each in self._waiting)

    def _find_start(self, text: str) -> None:
        if text:
            self._skip_to(max(self._waiting_bytes().rfind(text.encode()), 0))

    def _skip_to(self, start: int) -> None:
        while start >= (size := len(self._vocab[self._waiting[0].token])):
            start -= size
            self._waiting.popleft()
        self._due = start


def as_entries(vocab: Vocabulary, logprobs: list[Logprob]) -> list[Json]:
    """In the form of OpenAI's Chat Completions and Responses."""

    def entry(token: int, logprob: float | None) -> Json:
        text = vocab[token].decode(errors="backslashreplace")
        return {"token": text, "bytes": [*vocab[token]], "logprob": finite(logprob)}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
        for token, logprob, top in logprobs
    ]


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)
