"""`bytegate generate`: its options, checked before the model loads."""

import sys
import threading
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bytegate.cli import constraints
from bytegate.cli.constraints import at_most_one
from bytegate.cli.files import STDIN, read_text, separator_of
from bytegate.cli.options import (
    CallOptions,
    ConstraintOptions,
    Encoding,
    Fields,
    LoadOptions,
    ModelName,
    NoProgress,
    Quoted,
    given,
    needs,
    option,
    refuse_file_name,
    with_groups,
)
from bytegate.cli.terminal import Status, say
from bytegate_grammars.errors import UsageError

_PATIENCE_SECONDS = 5


@with_groups
def generate(
    model: ModelName,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="The user's message. Piped text is added to it.")
    ] = None,
    *,
    wanted: ConstraintOptions,
    tools: Annotated[str | None, option("FILE", "A list of OpenAI or MCP tools. Implies --json.")] = None,
    tool_choice: Annotated[str | None, option("NAME", "auto, required, none, or a tool's name.")] = None,
    input: Annotated[
        str | None, option("FILE", "Run each row of JSON Lines, a list, a table or a folder.")
    ] = None,
    field: Fields = None,
    keep: Annotated[
        list[str] | None, option("KEY", "Copy this key of each row to its result; repeatable.")
    ] = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    output: Annotated[
        str | None, option("FILE", "A new .jsonl, .csv or .tsv for the results of --input.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on after the results that --output holds.")] = False,
    no_progress: NoProgress = False,
    json: Annotated[bool, Option("--json", help="Write the whole result as one line of JSON.")] = False,
    trace: Annotated[bool, Option("--trace", help="Show each token: sampled, forced or refused.")] = False,
    show_prompt: Annotated[bool, Option("--show-prompt", help="Show all that the model read.")] = False,
    source: Annotated[str | None, option("FILE", "What quotes come from. By default, the prompt.")] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Add each field's confidence. Implies --json.")
    ] = False,
    show: Annotated[
        bool, Option("--show", help="Show the quotes in their source, and each field's confidence.")
    ] = False,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    call: CallOptions,
    loading: LoadOptions,
) -> Status:
    """Write an output that satisfies a constraint.

    \b
      bytegate generate model.gguf "Ana is 31." --schema person.json
      bytegate generate model.gguf --choice spam --choice ham < mail.txt
      bytegate generate model.gguf --schema person.json --input prompts.jsonl --output people.jsonl
    """
    from bytegate.cli import running
    from bytegate.cli.output import open_output
    from bytegate.cli.rows import Reader

    at_most_one(PROMPT=prompt, input=input)
    at_most_one(raw=raw or None, system=call.system)
    needs("--field", field, "--input or --examples", input or call.examples)
    needs("--keep", keep, "--input", input)
    needs("--output", output, "--input", input)
    needs("--resume", resume, "--output FILE", None if output == STDIN else output)
    needs("--tool-choice", tool_choice, "--tools", tools)
    needs("--nearest", call.nearest, "--examples", call.examples)
    prompts = STDIN if input is None and prompt in (None, STDIN) else input
    constraints.one_stdin(*(paths := (wanted.schema, wanted.grammar, tools, call.examples, source)), prompts)
    refuse_file_name("PROMPT", prompt, "pipe in its text with < FILE, or run its rows with --input")

    options = call.read() | given(raw=raw or None, logprobs=logprobs or show or None)
    if source is not None:
        options["source"] = read_text(source, newline="", encoding=encoding)
    python_type, constraint = wanted.read()
    if tools is not None:
        options |= {"tools": constraints.tools(tools), "tool_choice": tool_choice or "auto"}

    reader, file = Reader(field or (), keep or (), encoding, quoted), None
    if input is None:
        piped = "" if STDIN in paths else _piped(prompt, encoding)
        text = piped if prompt is None or prompt == STDIN else prompt
        if prompts is None and piped.strip():
            text, options["source"] = f"{text}\n\n{piped}", options.get("source") or piped
        if prompt is None and sys.stdin.isatty():
            raise UsageError("There is no prompt: give it after MODEL, pipe it in, or use --input FILE.")
        if not (text.strip() or raw):
            raise UsageError("The prompt is empty: give some text after MODEL, or pipe it in.")
    else:
        total, unread = reader.count(input), reader.rows(input)
        firsts = [*islice(unread, 1)]
        unread = chain(firsts, unread)
        if firsts and (request := firsts[0].request):  # The command's own options win over the file's.
            constraint, options = constraint or request.output, request.options | options
    if call.examples is not None:
        options["examples"] = call.as_examples(reader.examples(call.examples, constraint))
    if input is not None and output is not None and output != STDIN:
        if Path(output).resolve().is_relative_to(Path(input).resolve()):
            raise UsageError(f"{output} would be read as part of --input {input}: write it elsewhere.")
        if (trace or show_prompt) and separator_of(output):
            flag = "--trace" if trace else "--show-prompt"
            raise UsageError(f"{output} has no column for {flag}: give --output a .jsonl file.")
        file, unread = open_output(output, unread, resume, reader.labels, constraint, python_type, options)

    with loading.load(model) as loaded:
        run = running.Run(loaded, constraint, options, show, trace, show_prompt, python_type is not None)
        if input is not None:
            return run.batch(unread, total, file, sys.stderr.isatty() and not no_progress)
        return run.whole(text) if json or logprobs or tools is not None else run.stream(text)


def _piped(prompt: str | None, encoding: str | None) -> str:
    """Without its last newline, so that `echo` gives the same text as an argument does."""
    if sys.stdin.isatty() and prompt != STDIN:
        return ""
    # A parent process may have left a pipe open that it never writes to.
    hint = threading.Timer(_PATIENCE_SECONDS, say, ["Waiting for piped text. For none, add < /dev/null."])
    if prompt not in (None, STDIN):
        hint.start()
    try:
        return read_text(STDIN, encoding=encoding).removesuffix("\n")
    finally:
        hint.cancel()
