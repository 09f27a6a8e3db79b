"""Checking finished text against a grammar, by running the engine over its bytes."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from time import thread_time

from llguidance import LLMatcher

from bytegate_grammars import limits
from bytegate_grammars.engine import byte_tokenizer, compile_grammar
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.quoting import excerpt, place

_STOP = 256
FIRST_MARKER = 257
_GUESSES = 10_000
_STRETCH = 128  # Bytes that count as one step.


class Recognizer:
    """`markers[i]` matches the spelling of the token that the grammar calls `<[FIRST_MARKER + i]>`."""

    def __init__(self, grammar: str, subject: str, markers: Sequence[bytes] = ()) -> None:
        self.grammar = grammar
        self.subject = subject
        self.markers = [*map(re.compile, markers)]
        self._start = self._compile()

    def start(self) -> LLMatcher:
        return self._start.deep_copy()

    def read(self, text: str) -> LLMatcher:
        """The engine at the end of `text`. Raises `GenerationError` unless that is a whole output."""
        data = text.encode(errors="surrogatepass")
        furthest = 0
        for _ in range(2):
            for matcher, offset in self._readings(data):
                furthest = max(furthest, offset)
                if offset == len(data) and (ended := self._ended(matcher)):
                    return ended
                if matcher.is_error():
                    break
            else:
                read = len(data[:furthest].decode(errors="ignore"))
                what = (
                    f"has {excerpt(text[read:], 20)} at {place(text, read)}" if text[read:] else "ends early"
                )
                raise GenerationError(
                    f"The output {excerpt(text)} does not match {self.subject}: it {what}.", text
                )
            self._start = self._compile()  # Copies share a lexer, which earlier texts may have filled up.
        raise self._too_complex(text)

    def matches(self, text: str, partial: bool) -> bool:
        """Whether `text`, which has no markers, is a whole output or, if `partial`, the start of one."""
        matcher, data = self.start(), text.encode(errors="surrogatepass")
        found = self._consume(matcher, data, 0, len(data)) == len(data) and (
            partial or matcher.is_accepting()
        )
        if matcher.is_error():
            self._start = self._compile()
            raise self._too_complex(text)
        return found

    def _consume(self, matcher: LLMatcher, data: bytes, offset: int, stop: int) -> int:
        """How far it gets. An ambiguous grammar is slower at every byte, so the clock is read on the way."""
        while stretch := data[offset : min(offset + _STRETCH, stop)]:
            start = thread_time()
            offset += (count := matcher.try_consume_tokens(list(stretch)))
            if thread_time() - start > limits.STEP_SECONDS:
                raise self._too_complex(data.decode(errors="replace"))
            if count < len(stretch):
                break
        return offset

    def _too_complex(self, text: str) -> GenerationError:
        return GenerationError(
            f"The output is too complex to check against {self.subject}: simplify that.", text
        )

    def _compile(self) -> LLMatcher:
        try:
            return compile_grammar(self.grammar, byte_tokenizer(len(self.markers)))
        except ConstraintError as error:
            if "NoExtension" not in str(error):
                raise
        raise ConstraintError(f"Nothing can be written, as {self.subject} matches no text: loosen it.")

    def _readings(self, data: bytes) -> Iterator[tuple[LLMatcher, int]]:
        """How far each reading gets. A marker's spelling may be the marker or mere text, in that order."""
        spelled: dict[int, list[tuple[int, int]]] = {}
        for token, marker in enumerate(self.markers, FIRST_MARKER):
            for found in marker.finditer(data):
                spelled.setdefault(found.start(), []).append((token, found.end()))
        stops = [*sorted(spelled), len(data)]
        pending = [(self.start(), 0)]
        for _ in range(_GUESSES + 2 * len(stops)):
            if not pending:
                return
            matcher, offset = pending.pop()
            branches = []
            for token, end in spelled.get(offset, ()):
                if (branch := matcher.deep_copy()).try_consume_tokens([token]):
                    branches.append((branch, end))
            stop = stops[bisect_right(stops, offset)] if offset < len(data) else offset
            reached = self._consume(matcher, data, offset, stop)
            if reached == stop < len(data):
                pending.append((matcher, stop))
            else:
                yield matcher, reached
            pending += branches

    def _ended(self, matcher: LLMatcher) -> LLMatcher | None:
        if not matcher.is_accepting():
            # A last marker may be a stop token, which is never part of the text.
            for token in range(FIRST_MARKER, FIRST_MARKER + len(self.markers)):
                if (longer := matcher.deep_copy()).try_consume_tokens([token]) and longer.is_accepting():
                    return longer
            return None
        matcher.consume_token(_STOP)  # Closes the last lexeme, and so the last capture.
        return None if matcher.is_error() else matcher
