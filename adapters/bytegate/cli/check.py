"""`bytegate check` says whether a constraint compiles, what it defers, and whether a sample matches it.

A matcher whose tokens are single bytes finds the place where a sample stops matching.
"""

import re
from functools import cache
from typing import Any, NamedTuple

from rich.cells import cell_len

from bytegate.cli import constraints
from bytegate.cli.files import name_of, one_stdin, parse_document, read_text
from bytegate.cli.options import Check, at_most_one
from bytegate.cli.terminal import Status, count, escape, ranges, report, say, write
from bytegate.matching.matcher import Matcher
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import ConstraintError, GenerationError, UsageError
from bytegate_grammars.escaping import excerpt, place
from bytegate_grammars.json_text import dump_json
from bytegate_grammars.rules import Grammar
from bytegate_grammars.schema import JsonConstraint

Parts = dict[str, Constraint[Any]]  # One for each tool, by its name, or else one under "".

_STOP = 256  # The id after those of the bytes.
_MARGIN = 36  # Characters shown on each side of a fault, so that the line fits 80 columns.
_NOT_JSON_SPACE = re.compile(rb'(?s)"(?:[^"\\]|\\.?)*+"?|[^" \t\r\n]+')
_UNWRITABLE = (
    "The schema allows this, but the model is held to a stricter form: "
    "plainly written numbers, and no unlisted keys without --extra-keys."
)


class _Fault(NamedTuple):
    reached: tuple[int, int]  # A line and a column.
    lines: list[str]


def run(flags: Check) -> Status:
    at_most_one(FILE=flags.file, regex=flags.regex, choice=flags.choice or None, stock=flags.stock)
    at_most_one(sample=flags.sample, text=flags.text, print_grammar=flags.print_grammar or None)
    one_stdin(flags.file, flags.sample)
    kind, parts, corrections = _read(flags)
    name = repr(parts[""]) if flags.file is None else name_of(flags.file)
    if flags.extra_keys and kind not in ("JSON Schema", "Python type"):
        raise UsageError(f"--extra-keys is for a JSON Schema, and {name} is a {kind}: leave it out.")
    vocab = None if flags.vocab is None else Vocabulary.load(flags.vocab)
    deferred, unknown = [], []
    for tool, constraint in parts.items():
        with constraints.naming(f"{name} {tool}".strip()):
            _matcher(constraint, vocab)
        deferred += [f"  {keyword} at {constraints.located(tool, at)}" for at, keyword in constraint.deferred]
        if kind != "Python type":
            unknown += constraints.unknown_keys(constraint, tool)
    if flags.print_grammar:
        _print_grammar(parts, vocab, deferred)
        return Status.OK

    sample = flags.text if flags.sample is None else read_text(flags.sample, newline="")
    report(f"{name}: the {kind} compiles{'' if vocab is None else f' for {flags.vocab}'}.")
    if kind == "tool list":
        report(f"{count(len(parts), 'tool')}: {', '.join(parts)}")
    if corrections:
        report(f"{count(len(corrections), 'mistake')} read by the evident meaning:", *corrections)
    if unknown:
        report(f"{count(len(unknown), 'unknown keyword')}, ignored:", *unknown)
    if deferred:
        report(f"{count(len(deferred), 'check')} deferred, to run as the output is written:", *deferred)
    else:
        report("Nothing is deferred: masks alone enforce it.")
    if sample is None:
        return Status.OK
    source = "The text" if flags.sample is None else name_of(flags.sample)
    if kind == "tool list":
        fault = _wrong_call(parts, parse_document(sample, source))
    else:
        fault = mismatch(parts[""], sample, is_file=flags.sample is not None)
    report(f"{source} does not match. {fault[0]}" if fault else f"{source} matches.", *fault[1:])
    return Status.FAILED if fault else Status.OK


def _read(flags: Check) -> tuple[str, Parts, list[str]]:
    """The kind of thing to check, its constraints, and a line for each mistake that was read past in it."""
    path, inline = flags.file, constraints.inline(flags)
    if inline is not None:
        return "constraint", {"": inline}, []
    if path is None:
        raise UsageError("There is nothing to check: give FILE, --regex, --choice or --stock.")
    if constraints.is_python(path):
        return "Python type", {"": constraints.python_type(path, extra_keys=flags.extra_keys)[0]}, []
    text = read_text(path)
    kind = constraints.kind_of(path, text)
    if kind == "tool list":
        tools = constraints.tools(path, text)
        corrections = [f"  {tool.name}#{each}" for tool in tools for each in tool.corrections]
        return kind, {tool.name: tool.json for tool in tools}, corrections
    if kind == "JSON Schema":
        return kind, {"": constraints.schema(path, text, extra_keys=flags.extra_keys)}, []
    return kind, {"": constraints.grammar(path, text)}, []


def _print_grammar(parts: Parts, vocab: Vocabulary | None, deferred: list[str]) -> None:
    if "" not in parts:
        raise UsageError("A tool list has no grammar without a chat template: leave out --print-grammar.")
    if vocab is None and _matcher(parts[""]) is None:
        raise UsageError("This grammar names a model's tokens: give that model to --vocab.")
    write(parts[""].grammar if vocab is None else parts[""].grammar_for(vocab))
    if deferred:
        say("\n".join(["This grammar alone does not enforce:", *deferred]))


def _wrong_call(tools: Parts, call: Any) -> list[str]:
    call = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ['A sample for tools is one call: {"name": ..., "arguments": {...}}.']
    if call["name"] not in tools:
        return [f"There is no tool {call['name']!r}."]
    arguments = call.get("arguments", {})
    fault = mismatch(tools[call["name"]], arguments if isinstance(arguments, str) else dump_json(arguments))
    return fault and ["The fault is in its arguments.", *fault]


def mismatch(constraint: Constraint[Any], text: str, is_file: bool = False) -> list[str]:
    """Lines that show why `text` does not match, or none. A file may have its editor's line endings."""
    if text != text.encode(errors="ignore").decode():
        raise UsageError(f"The sample {excerpt(text)} is not UTF-8.")
    readings = [text]
    if isinstance(constraint, JsonConstraint):
        constraint = constraint.at(whitespace="compact", any_order=True)
    elif is_file:
        plain = text.replace("\r\n", "\n")
        readings = [plain.removesuffix("\n"), plain, text.removesuffix("\n"), text.removesuffix("\r\n"), text]
    faults = []
    for reading in dict.fromkeys(readings):
        if (fault := _fault(constraint, reading)) is None:
            return []
        faults.append(fault)
    return max(faults, key=lambda fault: fault.reached).lines


def _matcher(constraint: Constraint[Any], vocab: Vocabulary | None = None) -> Matcher | None:
    """Compiles the constraint. None if it names a model's own tokens, which no byte stands for."""
    try:
        if vocab is None and isinstance(constraint, Grammar) and re.search(r"<\[\^?\d", constraint.grammar):
            return None
    except ConstraintError:
        return None
    vocab = vocab or _byte_vocabulary()
    # Unlike `vocab.matcher`, this needs no source: a quote may be any string.
    return vocab._matcher(constraint.grammar_for(vocab), constraint.watcher(), constraint.forces_little)


@cache
def _byte_vocabulary() -> Vocabulary:
    return Vocabulary.from_tokens([*(bytes([byte]) for byte in range(_STOP)), b"<stop>"], eos=_STOP)


def _fault(constraint: Constraint[Any], text: str) -> _Fault | None:
    try:
        constraint.parse(text)
        invalid = None
    except GenerationError as error:
        invalid = _Fault((0, 0), [str(error)])
    if (matcher := _matcher(constraint)) is None:
        return invalid
    data, is_json = text.encode(), isinstance(constraint, JsonConstraint)
    spans = [found.span() for found in _NOT_JSON_SPACE.finditer(data)] if is_json else [(0, len(data))]
    offsets = [offset for span in spans for offset in range(*span)]  # Of the bytes that count.
    ids = [data[offset] for offset in offsets]
    reached = matcher.count_allowed([*ids, _STOP])
    if reached > len(ids):
        return invalid

    offsets.append(spans[-1][1] if spans else 0)
    while reached < len(ids) and 0x80 <= ids[reached] < 0xC0:  # Back to the start of the character.
        reached -= 1
    violation = matcher.violation_in([*ids, _STOP])
    offset = offsets[violation.start if violation and is_json else reached]
    index = len(data[:offset].decode(errors="ignore"))
    reasons = []
    if violation is not None:
        what = f"a deferred check fails: {str(violation).rstrip('.')}"
    else:
        for byte in ids[:reached]:
            matcher.advance(byte)
        what = f"found {repr(text[index]) if ids[reached:] else 'the end'}, but expected {_expected(matcher)}"
        if is_json:
            reasons = invalid.lines if invalid else [_UNWRITABLE]
    position = text.count("\n", 0, index), index - text.rfind("\n", 0, index)
    return _Fault(position, [f"At {place(text, index)}, {what}.", *_caret(text, index), *reasons])


def _expected(matcher: Matcher) -> str:
    if forced := bytes(matcher.forced()).decode(errors="ignore"):
        return excerpt(forced, _MARGIN)
    allowed = [byte for byte in range(_STOP) if matcher.allows(byte)]
    shown = []
    for span in ranges([byte for byte in allowed if byte < 0x80]):
        letters = [repr(chr(byte)) for byte in span]
        shown += [f"{letters[0]} to {letters[-1]}"] if len(span) > 3 else letters
    if max(allowed, default=0) >= 0x80:
        shown.append("a character beyond ASCII")
    if matcher.can_stop:
        shown.append("the end")
    *others, last = shown or ["nothing that could be written"]
    return f"{', '.join(others)} or {last}" if others else last


def _caret(text: str, index: int) -> list[str]:
    """The line around `index`, and a caret under that place."""
    before = text[:index].rpartition("\n")[2].replace("\t", " ")
    before = escape(f"...{before[-_MARGIN:]}" if len(before) > _MARGIN else before)
    after = text[index:].partition("\n")[0].removesuffix("\r")
    after = f"{after[:_MARGIN]}..." if len(after) > _MARGIN else after
    return [f"  {before}{after}", f"  {' ' * cell_len(before)}^"]
