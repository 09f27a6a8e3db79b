"""`bytegate vocab`: what a vocabulary holds, and how two differ."""

from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import bytegate
from bytegate.cli.terminal import Status, count, ranges, report, spell, write_json

if TYPE_CHECKING:
    from bytegate.matching.vocabulary import Vocabulary

_SHOWN = 20


def vocab(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A GGUF or tokenizer file, a folder, a URL or a hub id.")
    ],
    other: Annotated[str | None, Argument(metavar="OTHER", help="A second one, to compare it with.")] = None,
    encode: Annotated[
        str | None, Option(metavar="TEXT", help="Show the tokens that spell this text.")
    ] = None,
    all: Annotated[bool, Option("--all", help=f"List every token, not the first {_SHOWN}.")] = False,
    json: Annotated[bool, Option("--json", help="Write it all as one line of JSON.")] = False,
) -> Status:
    """Describe a vocabulary, or compare two.

    \b
      bytegate vocab model.gguf
      bytegate vocab model.gguf tokenizer.json
      bytegate vocab model.gguf --encode 'Hello, world'
    """
    sources = [source] if other is None else [source, other]
    loaded = [bytegate.Vocabulary.load(each) for each in sources]
    limit = None if all else _SHOWN
    if encode is not None:
        splits = [[_token(each, token) for token in each.encode(encode)] for each in loaded]
        facts, differ = {"tokens": splits[0] if other is None else splits}, splits[0] != splits[-1]
        lines = [
            line
            for name, split in zip(sources, splits, strict=True)
            for line in [f"{name}: {count(len(split), 'token')}", *map(_row, split)]
        ]
    elif other is None:
        facts, differ = _summary(loaded[0]), False
        lines = _summary_lines(loaded[0].table.name, facts, limit)
    else:
        facts = _difference(*loaded)
        differ, lines = not facts["same"], _difference_lines(sources, facts, limit)
    write_json(facts) if json else report(*lines)
    return Status.FAILED if differ else Status.OK


def _token(vocab: "Vocabulary", token: int) -> dict[str, Any]:
    piece = vocab[token]
    text = piece.decode(errors="backslashreplace")
    return {"id": token, "kind": vocab.kind(token).name.lower(), "text": text, "hex": piece.hex()}


def _summary(vocab: "Vocabulary") -> dict[str, Any]:
    from bytegate.vocab.spelling import UTF8_BYTES

    kinds = Counter(vocab.table.kinds)
    markers = [token for token in vocab.table.non_text_ids if vocab.kind(token) != bytegate.TokenKind.UNUSED]
    return {
        "size": len(vocab),
        "kinds": {kind.name.lower(): kinds[kind] for kind in bytegate.TokenKind},
        "stop": [_token(vocab, token) for token in sorted(vocab.eos_ids)],
        "bos": None if vocab.bos_id is None else _token(vocab, vocab.bos_id),
        "adds_bos": vocab.adds_bos,
        "chat_template": vocab.chat_template is not None,
        "missing_bytes": sorted(vocab.table.missing_bytes.intersection(UTF8_BYTES)),
        "markers": [_token(vocab, token) for token in markers],
    }


def _summary_lines(name: str, facts: dict[str, Any], limit: int | None) -> list[str]:
    kinds = ", ".join(
        f"{number:,} {kind.replace('_', '-')}" for kind, number in facts["kinds"].items() if number
    )
    bos = facts["bos"] and _brief([facts["bos"]]) + (", added to prompts" if facts["adds_bos"] else "")
    runs = ranges(facts["missing_bytes"])
    missing = " ".join(f"{run[0]:02x}-{run[-1]:02x}" if run[1:] else f"{run[0]:02x}" for run in runs)
    return [
        name,
        f"Tokens         {facts['size']:,}: {kinds}",
        f"Stop tokens    {_brief(facts['stop'])}",
        f"Start token    {bos or 'none'}",
        f"Chat template  {'yes' if facts['chat_template'] else 'no'}",
        f"Missing bytes  {missing or 'none: it can spell any text'}",
        *(
            ["               With no token of its own, a byte can be written only inside a longer token."]
            * bool(missing)
        ),
        *_listing("Control and user-defined tokens", map(_row, facts["markers"]), limit),
    ]


def _difference(first: "Vocabulary", second: "Vocabulary") -> dict[str, Any]:
    pair = first, second
    entries = [zip(each.table.pieces, each.table.kinds, strict=True) for each in pair]
    changed = [token for token, (one, two) in enumerate(zip_longest(*entries)) if one != two]
    texts = [{piece for piece, kind in zip(each, each.table.kinds, strict=True) if not kind} for each in pair]
    return {
        "same": not changed and first.eos_ids == second.eos_ids,
        "sizes": [len(each) for each in pair],
        "stop": [[_token(each, token) for token in sorted(each.eos_ids)] for each in pair],
        "shared_text": len(texts[0] & texts[1]),
        "own_text": [len(texts[0] - texts[1]), len(texts[1] - texts[0])],
        "changed": [
            [_token(each, token) if token < len(each) else None for each in pair] for token in changed
        ],
    }


def _difference_lines(names: list[str], facts: dict[str, Any], limit: int | None) -> list[str]:
    if facts["same"]:
        return [f"The same: {facts['sizes'][0]:,} ids with equal bytes and kinds, and equal stop tokens."]
    own, changed = facts["own_text"], facts["changed"]
    rows = (f"{(one or two)['id']:>9}  A {_cell(one):<34}  B {_cell(two)}" for one, two in changed)
    return [
        *(
            f"{letter}: {name} has {count(size, 'token')}, and stops at {_brief(stop)}"
            for letter, name, size, stop in zip("AB", names, facts["sizes"], facts["stop"], strict=True)
        ),
        f"Text tokens, whatever their ids: {facts['shared_text']:,} in both, "
        f"{own[0]:,} only in A, {own[1]:,} only in B",
        *(_listing(f"Ids that differ: {len(changed):,}", rows, limit) or ["Only the stop tokens differ."]),
    ]


def _listing(title: str, rows: Iterable[str], limit: int | None) -> list[str]:
    lines = list(rows)
    more = [f"      ... and {len(lines) - limit:,} more; --all lists them"] if limit and lines[limit:] else []
    return [title, *lines[:limit], *more] if lines else []


def _row(token: dict[str, Any]) -> str:
    return f"{token['id']:>9}  {_cell(token)}"


def _cell(token: dict[str, Any] | None) -> str:
    if token is None:
        return "has no such id"
    return f"{token['kind'].replace('_', '-'):<13}{spell(bytes.fromhex(token['hex']))}"


def _brief(tokens: list[dict[str, Any]]) -> str:
    return ", ".join(f"{token['id']} {spell(bytes.fromhex(token['hex']))}" for token in tokens) or "none"
