"""llama.cpp's grammars, with llama.cpp's meaning: `reading`, then `lexemes`, and then written as Lark."""

import os
import re
from functools import cache, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING

from bytegate_grammars import limits
from bytegate_grammars.constraint import HEADER, Constraint
from bytegate_grammars.gbnf.lexemes import split_into_lexemes
from bytegate_grammars.gbnf.reading import read_rules
from bytegate_grammars.gbnf.rules import TOP, Lexeme, Named, Rule, Token
from bytegate_grammars.lark_writer import LarkWriter
from bytegate_grammars.quoting import literal
from bytegate_grammars.regexes.tree import Chars, Either, Node, Repeat, Sequence, items_of, sequence
from bytegate_grammars.regexes.writing import write, write_count
from bytegate_grammars.user_grammar import Grammar, Marker, Pieces, source_text

if TYPE_CHECKING:
    from llama_cpp.llama_grammar import LlamaGrammar


def gbnf(grammar: "str | os.PathLike[str] | LlamaGrammar", root: str = "root") -> Constraint[str]:
    """Text that a GBNF grammar derives from its rule `root`. Takes text, a path or a `LlamaGrammar`."""
    return _gbnf(source_text(getattr(grammar, "_grammar", grammar), "GBNF"), root)


@lru_cache(maxsize=limits.CACHED_GRAMMARS)
def _gbnf(text: str, root: str) -> Grammar:
    return Grammar(_as_lark(split_into_lexemes(read_rules(text, root))), (gbnf, (text, root)))


def _as_lark(rules: dict[str, Node]) -> Pieces:
    writer = LarkWriter()
    names = {name: writer.reserve(_kind(name)) for name in rules}
    markers: list[Marker] = []

    @cache
    def written(tree: Node) -> str:
        match tree:
            case _ if not tree.features:
                return _plain(tree)
            case Rule(name):
                return names[name]
            case Token(marker):
                markers.append(marker)
                return f"\0{len(markers) - 1}\0"
            case Lexeme(body) if isinstance(body, Named) or not body.features:
                return written(body)
            case Lexeme(body):
                return writer.rule(written(body), "TEXT")
            case Named(body, name):
                return writer.rule(written(body), _kind(name).upper())
            case Repeat(body, least, most):
                return grouped(body) + write_count(least, most)
            case Either(items):
                return " | ".join(map(written, items))
        runs = groupby(tree.children, lambda item: not item.features)
        parts = [part for plain, run in runs for part in ([sequence(*run)] if plain else run)]
        return " ".join(written(part) if isinstance(part, Repeat) else grouped(part) for part in parts)

    def grouped(tree: Node) -> str:
        is_compound = tree.features and isinstance(tree, Sequence | Either | Repeat)
        return f"({written(tree)})" if is_compound else written(tree)

    for name, body in rules.items():
        writer.define(names[name], written(body))
    pieces = writer.grammar(names[TOP]).removeprefix(HEADER).split("\0")
    return [markers[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]


def _kind(name: str) -> str:
    return "_".join(re.findall("[a-z][a-z0-9]*", name.lower())) or "rule"


def _plain(tree: Node) -> str:
    sets = [item.charset if isinstance(item, Chars) else () for item in items_of(tree)]
    if all(len(charset) == 2 and charset[1] - charset[0] == 1 for charset in sets):
        return literal("".join(chr(charset[0]) for charset in sets))
    return f"/{write(tree)}/"
