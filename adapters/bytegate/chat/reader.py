"""Reading a reply from its tokens, as they come."""

import codecs
import hashlib
from collections.abc import Container, Iterable, Sequence
from typing import Any

from bytegate.vocab.table import Table
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import GenerationError
from bytegate_grammars.toolcalls.collector import Collector
from bytegate_grammars.toolcalls.reply import Delta, Reply
from bytegate_grammars.toolcalls.syntax import ReplySpec


class TextReader:
    """For a reply that is all answer."""

    def __init__(self, table: Table, output: Constraint[Any] | None) -> None:
        self._table, self._output = table, output
        self._texts: list[str] = []
        self._rest = b""

    def read(self, token_ids: Iterable[int]) -> Delta:
        table, data = self._table, self._rest
        for token in _checked(table, token_ids):
            if token not in table.eos_ids:
                data += table.pieces[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._rest = data[used:]
        self._texts.append(text)
        return Delta(text)

    def reply(self, complete: bool = True) -> Reply:
        text = "".join(self._texts)
        value = self._output.parse(text) if complete and self._output is not None else None
        return Reply(text, value=value, complete=complete)


class SpecReader:
    """For a reply that may hold reasoning or calls. Ids follow from `seed`, so a run can be repeated."""

    def __init__(
        self, table: Table, spec: ReplySpec, seed: Sequence[int], taken: Container[str] = ()
    ) -> None:
        self._table, self._seed, self._taken = table, seed, taken
        self._collector = Collector(spec, self._call_id)

    def read(self, token_ids: Iterable[int]) -> Delta:
        table, collector = self._table, self._collector
        for token in _checked(table, token_ids):
            if token in table.eos_ids:
                collector.end()
            else:
                collector.feed(table.pieces[token], table.kinds[token] != 0)
        return collector.delta()

    def reply(self, complete: bool = True) -> Reply:
        return self._collector.reply(complete)

    def reply_so_far(self) -> Reply:
        """For tokens without a stop token, which may or may not be the whole reply."""
        collector = self._collector
        if collector.thinking or collector.in_call:
            return collector.reply(complete=False)
        try:
            return collector.reply(complete=True)
        except GenerationError:
            if collector.has_called:
                raise
            return collector.reply(complete=False)

    def _call_id(self, index: int, written: str | None) -> str:
        """The model's own id where it can be kept, so that the next prompt repeats its tokens."""
        if written and not written.isdigit() and written not in self._taken:
            return written
        return hashlib.sha256(repr((index, self._seed)).encode()).hexdigest()[:9]


def _checked(table: Table, token_ids: Iterable[int]) -> list[int]:
    size = len(table.pieces)
    return [
        token if type(token) is int and 0 <= token < size else table.resolve(token) for token in token_ids
    ]
