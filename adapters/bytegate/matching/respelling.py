"""Finding tokens that a constraint allows for what the model means. Our loop and the hosts' both ask here."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from bytegate.matching.matcher import Matcher
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.json_spelling import Respelling, Speller
from bytegate_grammars.json_text import JsonScan

# Though it is allowed, it may not mean what JSON takes it for.
_MAY_MISLEAD = re.compile(rb'["\\]|^ $').search
_MAY_BEGIN_JSON = re.compile(rb'[{\["]').search


class Meant(NamedTuple):
    piece: bytes  # Empty for a stop token.
    is_refused: bool


class Respeller:
    """Offsets count the bytes of the whole output, of which the JSON may be a part."""

    def __init__(self, constraint: Constraint[Any], prompt: Callable[[], bytes]) -> None:
        self._constraint, self._prompt = constraint, prompt
        self._text = b""
        self.start = constraint.json_start(b"")  # Of the JSON that the last `scan` was of.
        self._scans = [JsonScan()]  # Of ever more of it.

    @cached_property
    def speller(self) -> Speller:
        return Speller(self._prompt())

    def scan(self, text: bytes) -> JsonScan | None:
        """Where an output stands in its JSON, if it is in any. It is quick for one much like the last."""
        known, scans = self._text, self._scans
        while not text.startswith(known) and self.start is not None and len(scans) > 1:
            scans.pop()
            known = known[: self.start + scans[-1].offset]
        is_same = text.startswith(known)
        is_open = self.start is not None and not (scans[-1].open.parent is None and scans[-1].open.closed)
        if not is_same or (not is_open and _MAY_BEGIN_JSON(text, len(known))):
            start = self._constraint.json_start(text)
            if start != self.start or not is_same:
                self.start, scans[:] = start, [JsonScan()]
        self._text = text
        if self.start is None:
            return None
        if more := text[self.start + scans[-1].offset :]:
            scans.append(scans[-1].after(more))
        return scans[-1]

    def meaning(self, matcher: Matcher, token: int) -> Meant | None:
        """What the model's favourite stands for, unless it can be taken as it is."""
        table, tokens = matcher.table, matcher.tokens
        if table.kinds[token] and token not in table.eos_ids:
            return None
        piece = b"" if table.kinds[token] else table.pieces[token]
        if not matcher.allows(token):
            return Meant(piece, is_refused=True)
        follows_backslash = tokens and table.pieces[tokens[-1]].endswith(b"\\")
        return Meant(piece, is_refused=False) if follows_backslash or _MAY_MISLEAD(piece) else None

    def respellings(
        self, matcher: Matcher, text: bytes, meant: bytes, is_refused: bool
    ) -> Iterator[Respelling]:
        """Of `meant` after `text`, which is all or most of what `matcher` has taken."""
        if (scan := self.scan(text)) is None:
            return
        if meant == b" " and not is_refused and scan.inside == "between":
            # Before all else, a space is part of the token. So alone it means a digit.
            spell = matcher.spell
            digits = (spell(b" ") + spell(b"%d" % digit) for digit in range(10))
            if len(spell(b' "')) == 1 and all(matcher.count_allowed(each) < len(each) for each in digits):
                yield Respelling(len(text), b' "')
            return
        if is_refused and scan.inside == "between" and meant.strip() and spell_exactly(matcher, b" " + meant):
            yield Respelling(len(text), b" " + meant)
            return
        for found in self.speller.respell(scan, meant, is_refused):
            yield found._replace(start=found.start + len(text) - scan.offset)


def spell_exactly(matcher: Matcher, text: bytes) -> list[int] | None:
    """The tokenizer's own tokens for `text`, if `matcher` would take them."""
    tokens = matcher.spell(text)
    is_exact = b"".join(matcher.table.pieces[token] for token in tokens) == text
    return tokens if is_exact and matcher.count_allowed(tokens) == len(tokens) else None
