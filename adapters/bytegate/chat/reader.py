"""Reading a reply from its tokens, as they come."""

import codecs
from collections.abc import Iterable
from typing import Any, Protocol

from bytegate.vocab.table import Table
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.toolcalls.reply import Delta, Reply


class Reader(Protocol):
    def read(self, token_ids: Iterable[int]) -> Delta:
        """What these tokens add, in whole characters. A stop token adds what was held back, if anything."""

    def reply(self, complete: bool = True) -> Reply:
        """All that was read. If the tokens ran out, it has no value and no call that was cut off."""


class TextReader:
    """For a reply that is all answer."""

    def __init__(self, table: Table, output: Constraint[Any] | None) -> None:
        self._pieces, self._stops, self._output = table.pieces, table.eos_ids, output
        self._texts: list[str] = []
        self._rest = b""

    def read(self, token_ids: Iterable[int]) -> Delta:
        data = self._rest
        for token in token_ids:
            if token not in self._stops:
                data += self._pieces[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._rest = data[used:]
        self._texts.append(text)
        return Delta(text)

    def reply(self, complete: bool = True) -> Reply:
        text = "".join(self._texts)
        value = self._output.parse(text) if complete and self._output is not None else None
        return Reply(text, value=value, complete=complete)
