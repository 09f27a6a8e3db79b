"""Rules whose leaves are lexemes, as the engine's Lark."""

import re
from functools import cache
from itertools import groupby

from bytegate_grammars.constraint import FORCES_LITTLE, HEADER
from bytegate_grammars.errors import ConstraintError
from bytegate_grammars.escaping import literal
from bytegate_grammars.lark_writer import LarkWriter, all_of
from bytegate_grammars.regexes.effort import forces_little, is_too_dear
from bytegate_grammars.regexes.tree import Chars, Either, Node, Repeat, Sequence, items_of, sequence
from bytegate_grammars.regexes.writing import write, write_count
from bytegate_grammars.rules import Marker, Pieces
from bytegate_grammars.rules.tree import (
    IRREGULAR,
    OPAQUE,
    PARAMETRIC,
    TOP,
    Guarded,
    Lexeme,
    Named,
    Opaque,
    Rule,
    Sealed,
    Terminal,
    Token,
    calls,
)

_LONGEST_UNNAMED = 60  # Of a plain lexeme.


def as_lark(rules: dict[str, Node]) -> Pieces:
    writer = LarkWriter()
    names = {name: writer.reserve(_kind(name)) for name in rules}
    markers: list[Marker] = []

    @cache
    def written(tree: Node) -> str:
        match tree:
            case _ if not tree.features:
                return _plain(tree)
            case Rule(name, argument):
                return names[name] + argument
            case Guarded(body, condition):
                return f"{grouped(body) if isinstance(body, Either) else written(body)} %if {condition}"
            case Token(marker):
                markers.append(marker)
                return f"\0{len(markers) - 1}\0"
            case Opaque(items, ("", " & ", *_)) if sum(not _is_negation(item) for item in items) > 1:
                return writer.rule(all_of([*map(grouped, items)]), "TEXT")
            case Opaque(items, words):
                text = words[0] + "".join(map(str.__add__, map(grouped, items), words[1:]))
                if isinstance(tree, Sealed):
                    return writer.rule(text, options=tree.options)
                return writer.rule(text, "TEXT")
            case Terminal(body):
                return grouped(body)
            case Lexeme(body) if is_too_dear(body):
                raise ConstraintError(
                    "The grammar has thousands of optional parts in a row, once its names are filled in, "
                    "which is too many for the engine: use a count such as {0,100}."
                )
            case Lexeme(body) if isinstance(body, Named | Opaque):
                return written(body)
            case Lexeme(body):
                is_short = not body.features and len(written(body)) <= _LONGEST_UNNAMED
                return written(body) if is_short else writer.rule(written(body), "TEXT")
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
        text = written(tree)
        if not (tree.features and isinstance(tree, Sequence | Either | Repeat | Guarded)):
            return text
        if tree.features & PARAMETRIC:
            return f"({text})"
        return writer.rule(text, "group" if tree.features & IRREGULAR else "TEXT")

    parametric = {call.name for body in rules.values() for call in calls(body) if call.argument}
    for name, body in rules.items():
        writer.define(names[name] + "::_" * (name in parametric), written(body))
    top = rules[TOP]  # With several lexemes, one may take in what should end it, and force text for ever.
    is_short = isinstance(top, Lexeme) and not top.features & OPAQUE and forces_little(top)
    pieces = (writer.grammar(names[TOP]).removeprefix(HEADER) + FORCES_LITTLE * is_short).split("\0")
    return [markers[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]


def _is_negation(tree: Node) -> bool:
    return isinstance(tree, Opaque) and tree.words[0].endswith("~")


def _kind(name: str) -> str:
    return "_".join(re.findall("[a-z][a-z0-9]*", name.lower())) or "rule"


def _plain(tree: Node) -> str:
    sets = [item.charset if isinstance(item, Chars) else () for item in items_of(tree)]
    if all(len(charset) == 2 and charset[1] - charset[0] == 1 for charset in sets):
        return literal("".join(chr(charset[0]) for charset in sets))
    return f"/{write(tree)}/"
