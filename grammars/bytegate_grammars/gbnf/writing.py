"""Rules and their lexemes as Lark."""

import re
from collections.abc import Iterator
from itertools import groupby

from bytegate_grammars.gbnf.rules import TOP, Lexeme, Named, Rule, Token
from bytegate_grammars.grammar import Marker, Pieces
from bytegate_grammars.quoting import literal
from bytegate_grammars.regexes.tree import Chars, Either, Node, Repeat, Sequence, items_of, sequence
from bytegate_grammars.regexes.writing import write, write_count


def write_lark(rules: dict[str, Node]) -> Pieces:
    return list(_Writer(rules).definitions())


class _Writer:
    def __init__(self, rules: dict[str, Node]) -> None:
        self.names = {
            name: "start" if name == TOP else _name(name, number) for number, name in enumerate(rules)
        }
        self.terminals: dict[Node, str] = {}
        self.pending = [(self.names[name], body) for name, body in rules.items()]

    def definitions(self) -> Iterator[str | Marker]:
        for name, body in self.pending:
            yield f"{name}: "
            yield from self._written(body)
            yield "\n"

    def _written(self, tree: Node) -> Iterator[str | Marker]:
        match tree:
            case _ if not tree.features:
                yield _plain(tree)
            case Rule(name):
                yield self.names[name]
            case Token(marker):
                yield marker
            case Lexeme(body) if isinstance(body, Named) or not body.features:
                yield from self._written(body)
            case Lexeme(body):
                yield self._terminal("text", body)
            case Named(body, name):
                yield self._terminal(name, body)
            case Repeat(body, least, most):
                yield from self._grouped(body)
                yield write_count(least, most)
            case Either(items):
                for index, item in enumerate(items):
                    yield " | " if index else ""
                    yield from self._written(item)
            case Sequence(items):
                runs = groupby(items, lambda item: not item.features)
                parts = [part for plain, run in runs for part in ([sequence(*run)] if plain else run)]
                for index, part in enumerate(parts):
                    yield " " if index else ""
                    yield from self._written(part) if isinstance(part, Repeat) else self._grouped(part)

    def _grouped(self, tree: Node) -> Iterator[str | Marker]:
        compound = tree.features and isinstance(tree, Sequence | Either | Repeat)
        yield from ["(", *self._written(tree), ")"] if compound else self._written(tree)

    def _terminal(self, name: str, body: Node) -> str:
        if body not in self.terminals:
            self.terminals[body] = _name(name, len(self.terminals)).upper()
            self.pending.append((self.terminals[body], body))
        return self.terminals[body]


def _name(name: str, number: int) -> str:
    words = re.findall("[a-z][a-z0-9]*", name.lower()) or ["rule"]
    return f"{'_'.join(words)}_{number}"


def _plain(tree: Node) -> str:
    sets = [item.charset if isinstance(item, Chars) else () for item in items_of(tree)]
    if all(len(charset) == 2 and charset[1] - charset[0] == 1 for charset in sets):
        return literal("".join(chr(charset[0]) for charset in sets))
    return f"/{write(tree)}/"
