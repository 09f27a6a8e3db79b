"""`bytegate check`: whether a constraint compiles, what it defers, and whether a sample matches it."""

import json
from typing import Annotated, Any

from typer import Argument, Option

import bytegate
from bytegate.cli import constraints
from bytegate.cli.constraints import Choice, ExtraKeys, Regex, Stock, at_most_one
from bytegate.cli.files import name_of, parse_document, read_text
from bytegate.cli.terminal import Status, count, report, say, write
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError


def check(
    file: Annotated[
        str | None,
        Argument(metavar="FILE", help="A JSON Schema, models.py:Type, a grammar, or a list of tools."),
    ] = None,
    regex: Regex = None,
    choice: Choice = None,
    stock: Stock = None,
    sample: Annotated[str | None, Option(metavar="FILE", help="An output to match; - is stdin.")] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="A sample, given as it is.")] = None,
    vocab: Annotated[
        str | None, Option(metavar="SOURCE", help="Compile for this model's vocabulary, too.")
    ] = None,
    extra_keys: ExtraKeys = False,
    print_grammar: Annotated[
        bool, Option("--print-grammar", help="Write only the grammar, as llguidance takes it.")
    ] = False,
) -> Status:
    """Check a schema, grammar or tool list, without a model.

    \b
      bytegate check person.json
      bytegate check query.lark --sample query.txt
      bytegate check --regex '\\d{4}-\\d{2}' --text 2024-1x
    """
    from bytegate.cli import samples

    at_most_one(FILE=file, regex=regex, choice=choice or None, stock=stock)
    at_most_one(sample=sample, text=text, **{"print-grammar": print_grammar or None})
    constraints.one_stdin(file, sample)
    name, kind, parts, slips = _read(file, constraints.inline(regex, choice, stock), extra_keys)
    if extra_keys and kind not in ("JSON Schema", "Python type"):
        raise UsageError(f"--extra-keys is for a JSON Schema, and {name} is a {kind}: leave it out.")
    vocabulary = None if vocab is None else bytegate.Vocabulary.load(vocab)
    for label, constraint in parts.items():
        with constraints.naming(f"{name} {label}".strip()):
            samples.start(constraint, vocabulary)
    deferred = [
        f"  {keyword} at {constraints.located(label, pointer)}"
        for label, constraint in parts.items()
        for pointer, keyword in constraint.deferred
    ]
    if print_grammar:
        _print_grammar(parts, vocabulary, deferred)
        return Status.OK

    given = text if sample is None else read_text(sample, newline="")
    report(f"{name}: the {kind} compiles{'' if vocab is None else f' for {vocab}'}.")
    if "" not in parts:
        report(f"{count(len(parts), 'tool')}: {', '.join(parts)}")
    if slips:
        report(f"{count(len(slips), 'slip')} read by the evident meaning:", *slips)
    if kind != "Python type" and (
        unknown := [line for label, part in parts.items() for line in constraints.unknown_keys(part, label)]
    ):
        report(f"{count(len(unknown), 'unknown keyword')}, ignored:", *unknown)
    if deferred:
        report(f"{count(len(deferred), 'check')} deferred, to run as the output is written:", *deferred)
    else:
        report("Nothing is deferred: masks alone enforce it.")
    if given is None:
        return Status.OK
    source = "The text" if sample is None else name_of(sample)
    if "" in parts:
        fault = samples.mismatch(parts[""], given, saved=sample is not None)
    else:
        fault = _wrong_call(parts, parse_document(given, source))
    report(*([f"{source} does not match. {fault[0]}", *fault[1:]] if fault else [f"{source} matches."]))
    return Status.FAILED if fault else Status.OK


def _read(
    file: str | None, inline: Constraint[Any] | None, extra_keys: bool
) -> tuple[str, str, dict[str, Constraint[Any]], list[str]]:
    """A name, a kind, the constraints (one for each tool, or else one with no label), and any slips."""
    if file is None:
        if inline is None:
            raise UsageError("There is nothing to check: give FILE, --regex, --choice or --stock.")
        return repr(inline), "constraint", {"": inline}, []
    if constraints.is_python(file):
        return file, "Python type", {"": constraints.python_type(file, extra_keys=extra_keys)[1]}, []
    text = read_text(file)
    kind = constraints.kind_of(file, text)
    if kind == "tool list":
        tools = constraints.tools(file, text)
        slips = [f"  {tool.name}#{slip}" for tool in tools for slip in tool.slips]
        return name_of(file), kind, {tool.name: tool.json for tool in tools}, slips
    if kind == "JSON Schema":
        return name_of(file), kind, {"": constraints.schema(file, text, extra_keys=extra_keys)}, []
    return name_of(file), kind, {"": constraints.grammar(file, text)}, []


def _print_grammar(parts: dict[str, Constraint[Any]], vocabulary: Any, deferred: list[str]) -> None:
    from bytegate.cli.samples import start

    if "" not in parts:
        raise UsageError("A tool list has no grammar without a chat template: leave out --print-grammar.")
    if vocabulary is None and start(parts[""]) is None:
        raise UsageError("This grammar names a model's tokens: give that model to --vocab.")
    write(parts[""].grammar if vocabulary is None else parts[""].grammar_for(vocabulary))
    if deferred:
        say("\n".join(["This grammar alone does not enforce:", *deferred]))


def _wrong_call(tools: dict[str, Constraint[Any]], call: Any) -> list[str]:
    from bytegate.cli.samples import mismatch

    call = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ['A sample for tools is one call: {"name": ..., "arguments": {...}}.']
    if call["name"] not in tools:
        return [f"There is no tool {call['name']!r}."]
    arguments = call.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    fault = mismatch(tools[call["name"]], text)
    return fault and ["The fault is in its arguments.", *fault]
