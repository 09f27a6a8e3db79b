"""Constraints on plain text: a regular expression, and a choice among options."""

import codecs
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property, lru_cache
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER, Constraint, Deferred, Markers, Violation, Watcher
from bytegate_grammars.errors import ConstraintError, GenerationError
from bytegate_grammars.escaping import bare_labels, excerpt, listing, pattern_for, require_unicode
from bytegate_grammars.guards import compiling
from bytegate_grammars.regexes import SHORT, Translated, from_python

T = TypeVar("T")

_WORDS = re.compile(r"(\((?:\?:)?)?(\w[\w -]*(?:\|\w[\w -]*)+)(?(1)\))")  # yes|no, or (yes|no)


def regex(pattern: str | re.Pattern[str], flags: int = 0) -> Constraint[str]:
    """Text that `re.fullmatch(pattern, text, flags)` accepts. Takes a compiled pattern too."""
    module = "re"
    if type(pattern).__name__ == "Pattern" and not isinstance(pattern, str):
        if flags:
            raise ConstraintError("A compiled pattern has its flags already: give them to compile().")
        module = "re" if isinstance(pattern, re.Pattern) else "regex"
        flags, pattern = pattern.flags, pattern.pattern
    if not isinstance(pattern, str):
        raise ConstraintError(f"A pattern is a str, plain or compiled, and not {type(pattern).__name__}.")
    return _regex(pattern, int(flags), module)


def choice(options: Iterable[T]) -> Constraint[T]:
    """One of `options`, written bare, with no quotes. They may be strings, numbers or enum members.

    The values of a dict describe its keys to the model.
    """
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise ConstraintError(f"A choice takes a list of options, not one {type(options).__name__}.")
    listed = tuple(islice(options, limits.OPTIONS + 1))
    if not 0 < len(listed) <= limits.OPTIONS:
        count = "more" if listed else "0"
        raise ConstraintError(f"A choice takes 1 to {limits.OPTIONS:,} options, and this has {count}.")
    kinds = tuple(map(type, listed))
    for kind in set(kinds):
        if not issubclass(kind, str | int | float | Enum):
            raise ConstraintError(
                f"Option {kinds.index(kind)} is a {kind.__name__}, which has no one spelling: "
                "give strings, numbers or enum members."
            )
    notes = [options[option] for option in listed] if isinstance(options, Mapping) else [""] * len(listed)
    return _choice(listed, kinds, tuple(note if isinstance(note, str) else "" for note in notes))


class Regex(Constraint[str]):
    @compiling()
    def __init__(self, pattern: str, flags: int, module: str) -> None:
        self._arguments = pattern, flags, module
        self._meaning = from_python(pattern, flags, import_module(module))
        self._recognizer = self._meaning.recognizer
        self.forces_little = self._meaning.forces_little
        if not self._meaning.parts_exact:
            self.deferred = (Deferred("", "pattern"),)
        if len(pattern) <= limits.SHOWN_CHARACTERS and pattern.isprintable():
            self.shape = f"text that matches the regular expression {pattern}"

    @cached_property
    def labels(self) -> dict[str, str]:
        pattern, flags, _ = self._arguments
        found = None if flags & ~re.UNICODE else _WORDS.fullmatch(pattern)
        return {word: word for word in (found[2].split("|") if found else ())}

    def listing(self, room: int) -> str | None:
        return choice(self.labels).listing(room)

    def grammar_for(self, vocab: Markers) -> str:
        return self._recognizer.grammar

    def parse(self, text: str) -> str:
        self._recognizer.read(text)  # Takes linear time, where a backtracking match may take for ever.
        if self.deferred and not self._meaning.matches(text):
            raise GenerationError(_mismatch(self._meaning, text), text)
        return text

    def watcher(self) -> Watcher | None:
        return _PatternWatcher(self._meaning) if self.deferred else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _regex, self._arguments

    def __repr__(self) -> str:
        return f"regex({excerpt(self._meaning.pattern)})"


class _PatternWatcher(NamedTuple):
    """Refuses each token after which a deferred pattern can no longer match."""

    meaning: Translated
    text: str = ""
    unfinished: bytes = b""  # The start of a character.
    settled: int = 0

    def after(self, piece: bytes, marker: bool = False) -> Watcher:
        more, used = codecs.utf_8_decode(data := self.unfinished + piece)
        if more and not self.meaning.matches(self.text + more, partial=True):
            raise Violation(_mismatch(self.meaning, self.text + more), 0)
        return _PatternWatcher(self.meaning, self.text + more, data[used:])

    def finish(self) -> None:
        if not self.meaning.matches(self.text):
            raise Violation(_mismatch(self.meaning, self.text), 0)


class Choice(Constraint[T]):
    def __init__(self, options: tuple[T, ...], notes: tuple[str, ...]) -> None:
        self._arguments = options, tuple(map(type, options)), notes
        self._options: dict[str, T] = {}
        self._notes: dict[str, str] = {}
        for option, note in zip(options, notes, strict=True):
            text = self.write(option)
            if (other := self._options.setdefault(text, option)) is not option and other != option:
                raise ConstraintError(f"The options {other!r} and {option!r} are spelled alike: drop one.")
            self._notes[text] = " ".join(note.split()).removesuffix(".")
        size, most = sum(map(len, self._options)), limits.GRAMMAR_BYTES
        if size > most:
            raise ConstraintError(f"The options have {size:,} characters; the limit is {most:,}.")
        for text in *self._options, *self._notes.values():
            require_unicode(text)
        self._grammar = f"{HEADER}start: /(?:{'|'.join(map(pattern_for, self._options))})/\n"
        self.forces_little = max(map(len, self._options)) <= SHORT

    @cached_property
    def shape(self) -> str | None:  # type: ignore[override]
        return self.sketch(limits.SKETCH_CHARACTERS)

    @property
    def labels(self) -> dict[str, T]:
        return self._options

    def sketch(self, room: int) -> str | None:
        labels = self.listing(room - len("one of: "))
        return labels and f"one of: {labels}"

    def listing(self, room: int) -> str | None:
        labels = listing(bare_labels([*self._options]), [*self._notes.values()], ", ", room)
        return labels if labels != "..." or "..." in self._options else None

    def write(self, value: Any) -> str:
        return str(value.value if isinstance(value, Enum) else value)

    def grammar_for(self, vocab: Markers) -> str:
        return self._grammar

    def parse(self, text: str) -> T:
        if text not in self._options:
            raise GenerationError(f"The output {excerpt(text)} is not an option of {self!r}.", text)
        return self._options[text]

    def __reduce__(self) -> tuple[Any, ...]:
        return _choice, self._arguments

    def __repr__(self) -> str:
        shown = ", ".join(map(excerpt, islice(self._options, 5)))
        return f"choice([{shown}, ...])" if len(self._options) > 5 else f"choice([{shown}])"


def _mismatch(meaning: Translated, text: str) -> str:
    return f"The output {excerpt(text)} does not match the pattern {excerpt(meaning.pattern)}."


@lru_cache(maxsize=limits.CACHED_GRAMMARS)
def _regex(pattern: str, flags: int, module: str) -> Regex:
    return Regex(pattern, flags, module)


@lru_cache(maxsize=limits.CACHED_GRAMMARS)
def _choice(options: tuple[Any, ...], kinds: tuple[type, ...], notes: tuple[str, ...]) -> Choice[Any]:
    return Choice(options, notes)  # `kinds` keeps 1, 1.0 and True apart in the cache.
