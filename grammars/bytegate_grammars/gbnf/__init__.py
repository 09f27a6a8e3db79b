"""llama.cpp's grammars, with llama.cpp's meaning."""

import os
from functools import lru_cache
from typing import TYPE_CHECKING

from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.gbnf.reading import read_rules
from bytegate_grammars.guards import compiling
from bytegate_grammars.rules import Grammar, source_text
from bytegate_grammars.rules.lexemes import split_into_lexemes
from bytegate_grammars.rules.writing import as_lark

if TYPE_CHECKING:
    from llama_cpp.llama_grammar import LlamaGrammar


def gbnf(grammar: "str | os.PathLike[str] | LlamaGrammar", root: str = "root") -> Constraint[str]:
    """Text that a GBNF grammar derives from its rule `root`. Takes text, a path or a `LlamaGrammar`."""
    return _gbnf(source_text(getattr(grammar, "_grammar", grammar), "GBNF"), root)


class Gbnf(Grammar):
    @compiling()
    def __init__(self, text: str, root: str) -> None:
        super().__init__(as_lark(split_into_lexemes(read_rules(text, root))), (gbnf, (text, root)))
        self._show("GBNF grammar" + f", from its rule {root}" * (root != "root"), text)


_gbnf = lru_cache(maxsize=limits.CACHED_GRAMMARS)(Gbnf)
