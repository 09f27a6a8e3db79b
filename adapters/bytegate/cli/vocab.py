"""`bytegate vocab` shows what a vocabulary holds, or how two differ.

Each of its reports is a pair: the facts for `--json`, and lines for people.
"""

from collections import Counter
from itertools import zip_longest
from typing import Any

from bytegate.cli.options import Vocab
from bytegate.cli.terminal import Status, count, ranges, report, spell, write_json
from bytegate.matching.vocabulary import Vocabulary
from bytegate.vocab.encoder import UTF8_BYTES
from bytegate.vocab.table import TokenKind

Facts = dict[str, Any]

_SHOWN = 20  # Tokens of a list, so that a report fits a screen.


def run(flags: Vocab) -> Status:
    names = [name for name in (flags.source, flags.other) if name is not None]
    vocabs = [Vocabulary.load(name) for name in names]
    facts: Facts
    if flags.encode is not None:
        splits = [[_token(vocab, token) for token in vocab.encode(flags.encode)] for vocab in vocabs]
        facts, lines = {"tokens": splits[0] if flags.other is None else splits}, []
        for name, split in zip(names, splits, strict=True):
            lines += [f"{name}: {count(len(split), 'token')}", *map(_row, split)]
        is_same = splits[0] == splits[-1]
    else:
        facts, lines = _difference(vocabs, names, flags.all) if names[1:] else _summary(vocabs[0], flags.all)
        is_same = facts.get("same", True)
    if flags.json:
        write_json(facts)
    else:
        report(*lines)
    return Status.OK if is_same else Status.FAILED


def _summary(vocab: Vocabulary, is_whole: bool) -> tuple[Facts, list[str]]:
    counts = Counter(vocab.table.kinds)
    markers = [token for token in vocab.table.non_text_ids if vocab.kind(token) != TokenKind.UNUSED]
    facts: Facts = {
        "size": len(vocab),
        "kinds": {kind.name.lower(): counts[kind] for kind in TokenKind},
        "stop": [_token(vocab, token) for token in sorted(vocab.eos_ids)],
        "bos": None if vocab.bos_id is None else _token(vocab, vocab.bos_id),
        "adds_bos": vocab.adds_bos,
        "chat_template": vocab.chat_template is not None,
        "missing_bytes": sorted(vocab.table.missing_bytes.intersection(UTF8_BYTES)),
        "markers": [_token(vocab, token) for token in markers],
    }
    kinds = [f"{number:,} {kind.replace('_', '-')}" for kind, number in facts["kinds"].items() if number]
    bos = facts["bos"] and _brief([facts["bos"]]) + (", added to prompts" if vocab.adds_bos else "")
    spans = ranges(facts["missing_bytes"])
    missing = " ".join(f"{span[0]:02x}-{span[-1]:02x}" if span[1:] else f"{span[0]:02x}" for span in spans)
    if missing:
        missing += f"\n{'':15}With no token of its own, a byte can be written only inside a longer token."
    return facts, [
        vocab.table.name,
        f"Tokens         {len(vocab):,}: {', '.join(kinds)}",
        f"Stop tokens    {_brief(facts['stop'])}",
        f"Start token    {bos or 'none'}",
        f"Chat template  {'yes' if facts['chat_template'] else 'no'}",
        f"Missing bytes  {missing or 'none: it can spell any text'}",
        *_listing("Control and user-defined tokens", [*map(_row, facts["markers"])], is_whole),
    ]


def _difference(pair: list[Vocabulary], names: list[str], is_whole: bool) -> tuple[Facts, list[str]]:
    entries = [list(zip(each.table.pieces, each.table.kinds, strict=True)) for each in pair]
    changed = [token for token, (a, b) in enumerate(zip_longest(*entries)) if a != b]
    first, second = ({piece for piece, kind in each if kind == TokenKind.TEXT} for each in entries)
    facts: Facts = {
        "same": not changed and pair[0].eos_ids == pair[1].eos_ids,
        "sizes": [len(each) for each in pair],
        "stop": [[_token(each, token) for token in sorted(each.eos_ids)] for each in pair],
        "shared_text": len(first & second),
        "own_text": [len(first - second), len(second - first)],
        "changed": [[_token(each, at) if at < len(each) else None for each in pair] for at in changed],
    }
    if facts["same"]:
        return facts, [f"The same: {len(pair[0]):,} ids with equal bytes and kinds, and equal stop tokens."]
    lines = [
        f"{letter}: {name} has {count(size, 'token')}, and stops at {_brief(stop)}"
        for letter, name, size, stop in zip("AB", names, facts["sizes"], facts["stop"], strict=True)
    ]
    texts = "Text tokens, whatever their ids: {:,} in both, {:,} only in A, {:,} only in B"
    rows = [f"{(a or b)['id']:>9}  A {_cell(a):<34}  B {_cell(b)}" for a, b in facts["changed"]]
    listing = _listing(f"Ids that differ: {len(rows):,}", rows, is_whole) or ["Only the stop tokens differ."]
    return facts, [*lines, texts.format(facts["shared_text"], *facts["own_text"]), *listing]


def _token(vocab: Vocabulary, token: int) -> Facts:
    text = vocab[token].decode(errors="backslashreplace")
    return {"id": token, "kind": vocab.kind(token).name.lower(), "text": text, "hex": vocab[token].hex()}


def _listing(title: str, rows: list[str], is_whole: bool) -> list[str]:
    if len(rows) > _SHOWN and not is_whole:
        rows = [*rows[:_SHOWN], f"      ... and {len(rows) - _SHOWN:,} more; --all lists them"]
    return rows and [title, *rows]


def _row(token: Facts) -> str:
    return f"{token['id']:>9}  {_cell(token)}"


def _cell(token: Facts | None) -> str:
    if token is None:
        return "has no such id"
    return f"{token['kind'].replace('_', '-'):<13}{spell(bytes.fromhex(token['hex']))}"


def _brief(tokens: list[Facts]) -> str:
    return ", ".join(f"{token['id']} {spell(bytes.fromhex(token['hex']))}" for token in tokens) or "none"
