"""The logits processor for llama-cpp-python.

That host calls us from C, where an exception is dropped and the token is sampled unmasked. So a failure
forces a stop token, and is raised when the `with` block ends.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from bytegate.hosts.guide import force
from bytegate.hosts.processor import REUSED, Processor
from bytegate.matching.masks import Logits
from bytegate.matching.vocabulary import Vocabulary
from bytegate.runtimes.llamacpp.internals import has_grammar
from bytegate.vocab.table import TokenKind
from bytegate_grammars.errors import GenerationError, UsageError

T = TypeVar("T")
HostProcessor = Callable[[NDArray[np.intc], Logits], Logits]

_LONGEST_PIECE = 32  # The host leaves longer tokens out of its text, silently.
_long_tokens: WeakKeyDictionary[Vocabulary, NDArray[np.intp]] = WeakKeyDictionary()


class LlamaProcessor(Processor[T]):
    _NEVER_CALLED = (
        "the host never called the processor. Pass it as `logits_processor=processor`, not inside a list "
        "(`logit_bias` drops lists), and read a stream or a generator inside the `with` block."
    )

    def __init__(self, llm: Any, vocab: Vocabulary, constraint: object) -> None:
        super().__init__(vocab, constraint)
        self._llm = llm
        self._refuse_drafts()
        if vocab not in _long_tokens:
            long = [token for token, piece in enumerate(vocab) if len(piece) > _LONGEST_PIECE]
            _long_tokens[vocab] = np.array([i for i in long if vocab.kind(i) == TokenKind.TEXT], np.intp)
        self._long = _long_tokens[vocab]

    def _restart(self) -> None:
        super()._restart()
        self._output = self._new_output()
        self._matcher = self._output.matcher
        self._seen = b""
        self._beside_grammar = False

    def __call__(self, input_ids: NDArray[np.intc], scores: Logits) -> Logits:
        return self._step((), input_ids, scores)

    def extend(self, others: Iterable[HostProcessor]) -> list[HostProcessor]:
        """A list that runs `others` and then this processor. The host adds its `logit_bias` this way."""
        return [partial(self._step, list(others))]

    def _step(self, others: Iterable[HostProcessor], input_ids: NDArray[np.intc], scores: Logits) -> Logits:
        try:
            self._catch_up(input_ids)
            if self._error is None:
                for other in others:
                    scores[:] = other(input_ids, scores)
                self._mask(scores)
                return scores
        except BaseException as error:
            self._error = self._error or error
        if not self._beside_grammar:  # llama.cpp aborts the process if we force what its grammar bans.
            force(self._stop, scores)
        if not self._in_block and self._error is not None:
            raise self._error  # No block will raise it, but ctypes prints it.
        return scores

    def _catch_up(self, input_ids: NDArray[np.intc]) -> None:
        seen = input_ids.tobytes()
        # A host that was offered only a stop has taken it. If it asks there again, that is a new prompt.
        is_repeat = seen == self._seen and not (self._matcher.tokens and self._matcher.must_stop)
        if self._called and not is_repeat and seen[: -input_ids.itemsize] != self._seen:
            if self._in_block:
                self._beside_grammar = has_grammar(self._llm)
                raise UsageError(REUSED)
            self._restart()
        grew = self._called and seen != self._seen
        self._seen = seen
        if not grew:
            self._called = True
            self._prompts = self._prompts or [input_ids.tolist()]
            self._beside_grammar = has_grammar(self._llm)
        if self._beside_grammar:
            raise UsageError(
                "This call has a second constraint, which may contradict the processor's: "
                "drop `grammar`, `response_format` and a named `tool_choice`."
            )
        self._refuse_drafts()
        if grew and self._error is None:
            self._output.follow(int(input_ids[-1]))

    def _mask(self, scores: Logits) -> None:
        if len(scores) != len(self.vocab):
            raise UsageError(
                f"The processor got {len(scores):,} logits, but its Llama has {len(self.vocab):,} tokens: "
                "make it from the Llama that uses it."
            )
        scores[self._long] = -np.inf
        try:
            self._output.steer(scores, scores)
        except GenerationError:
            forced = self._matcher.forced()
            if not (forced and forced[0] in self._long and self._matcher.allows(forced[0])):
                raise
            force(self._shorter(forced[0]), scores)

    def _shorter(self, token: int) -> int:
        """The longest token that the host can print and that `token` starts with."""
        start = self.vocab[token][:_LONGEST_PIECE]
        fitting = (
            i for i, piece in enumerate(self.vocab) if start.startswith(piece) and self._matcher.allows(i)
        )
        return max(fitting, key=lambda i: (self.vocab.kind(i) == TokenKind.TEXT, len(self.vocab[i])))

    def _refuse_drafts(self) -> None:
        if self._llm.draft_model is not None:
            raise UsageError(
                "This Llama has a `draft_model`, and the host does not tell a processor which drafted token "
                "it is sampling. Set llm.draft_model = None, or use bytegate.load(llm)."
            )

    def _was_at(self, text: bytes) -> bool:
        return text == self._matcher.text.encode()
