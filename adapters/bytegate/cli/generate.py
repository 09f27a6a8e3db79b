"""`bytegate generate`: its options, checked before the model loads."""

import os
import sys
import threading
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import bytegate
from bytegate.cli import constraints
from bytegate.cli.constraints import Choice, ExtraKeys, Regex, Stock, at_most_one
from bytegate.cli.files import STDIN, read_text, separator_of
from bytegate.cli.terminal import Status, say
from bytegate_grammars.errors import UsageError

_PATIENCE_SECONDS = 5


def _option(metavar: str, text: str, **more: Any) -> Any:
    return Option(metavar=metavar, help=text, show_default=False, **more)


def generate(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A GGUF file, org/repo:file.gguf, or a transformers folder or id."),
    ],
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="The user's message. Piped text is added to it.")
    ] = None,
    schema: Annotated[
        str | None, _option("FILE", "A JSON Schema in JSON or YAML, or models.py:Type.")
    ] = None,
    regex: Regex = None,
    grammar: Annotated[str | None, _option("FILE", "A Lark or GBNF grammar.")] = None,
    choice: Choice = None,
    stock: Stock = None,
    tools: Annotated[str | None, _option("FILE", "A list of OpenAI or MCP tools. Implies --json.")] = None,
    tool_choice: Annotated[str | None, _option("NAME", "auto, required, none, or a tool's name.")] = None,
    input: Annotated[
        str | None, _option("FILE", "Run each row of JSON Lines, a list, a table or a folder.")
    ] = None,
    field: Annotated[list[str] | None, _option("KEY", "The key with each row's prompt; repeatable.")] = None,
    keep: Annotated[
        list[str] | None, _option("KEY", "Copy this key of each row to its result; repeatable.")
    ] = None,
    encoding: Annotated[
        str | None, _option("NAME", "Of prompts, examples and the source: cp1252, say.")
    ] = None,
    quoted: Annotated[
        bool | None, Option("--quoted/--unquoted", help="Whether quotes enclose the cells of a table.")
    ] = None,
    output: Annotated[
        str | None, _option("FILE", "A new .jsonl, .csv or .tsv for the results of --input.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on after the results that --output holds.")] = False,
    no_progress: Annotated[bool, Option("--no-progress", help="Show no progress bar for --input.")] = False,
    json: Annotated[bool, Option("--json", help="Write the whole result as one line of JSON.")] = False,
    trace: Annotated[bool, Option("--trace", help="Show each token: sampled, forced or refused.")] = False,
    system: Annotated[str | None, _option("TEXT", "A system message, for every prompt.")] = None,
    examples: Annotated[
        str | None, _option("FILE", 'Rows as for --input, each with a "prompt" and its "value".')
    ] = None,
    source: Annotated[str | None, _option("FILE", "What quotes come from. By default, the prompt.")] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Add each field's confidence. Implies --json.")
    ] = False,
    show: Annotated[
        bool, Option("--show", help="Show the quotes in their source, and each field's confidence.")
    ] = False,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    no_describe: Annotated[
        bool, Option("--no-describe", help="Do not tell the model the shape of the output.")
    ] = False,
    thinking: Annotated[int | None, _option("N", "The most tokens of reasoning; 0 for none.", min=0)] = None,
    whitespace: Annotated[
        Literal["spaced", "compact", "flexible"], _option("STYLE", "Of JSON: spaced, compact or flexible.")
    ] = "spaced",
    extra_keys: ExtraKeys = False,
    max_tokens: Annotated[int | None, _option("N", "By default, the room in the context.", min=1)] = None,
    on_limit: Annotated[
        Literal["raise", "close"] | None, _option("raise|close", "Out of tokens: fail, or end validly.")
    ] = None,
    allow_repeats: Annotated[
        bool, Option("--allow-repeats", help="Do not stop a model that is in a loop.")
    ] = False,
    temperature: Annotated[
        float | None, _option("X", "By default 0, which takes the likeliest token.")
    ] = None,
    top_k: Annotated[int | None, _option("N", "Draw from the N likeliest allowed tokens.")] = None,
    top_p: Annotated[float | None, _option("X", "Draw from the likeliest, up to this probability.")] = None,
    min_p: Annotated[
        float | None, _option("X", "Drop tokens below this share of the best one's odds.")
    ] = None,
    repeat_penalty: Annotated[float | None, _option("X", "Above 1, discourages recent tokens.")] = None,
    seed: Annotated[int | None, _option("N", "Makes sampling repeatable.", min=0)] = None,
    n_ctx: Annotated[int | None, _option("N", "Tokens of context, which a batch shares.", min=1)] = None,
    parallel: Annotated[int | None, _option("N", "Prompts of a batch to run at once.", min=1)] = None,
    n_threads: Annotated[int | None, _option("N", "CPU threads.", min=1)] = None,
    n_gpu_layers: Annotated[int | None, _option("N", "Layers of a GGUF on the GPU; -1 for all.")] = None,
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
    from bytegate.matching.sampling import Sampling

    at_most_one(schema=schema, regex=regex, grammar=grammar, choice=choice or None, stock=stock)
    at_most_one(PROMPT=prompt, input=input)
    at_most_one(raw=raw or None, system=system)
    for option, value in ("--field", field), ("--keep", keep), ("--output", output):
        _needs(option, value, "--input", input)
    _needs("--resume", resume, "--output FILE", None if output == STDIN else output)
    _needs("--tool-choice", tool_choice, "--tools", tools)
    _needs("--whitespace", whitespace != "spaced", "--schema", schema)
    _needs("--extra-keys", extra_keys, "--schema", schema)
    prompts = STDIN if input is None and prompt in (None, STDIN) else input
    constraints.one_stdin(*(paths := (schema, grammar, tools, examples, source)), prompts)
    _refuse_file_name("PROMPT", prompt, "pipe in its text with < FILE, or run its rows with --input")
    _refuse_file_name("--system", system, 'give its text, as in --system "$(cat FILE)"')

    options = _given(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repeat_penalty=repeat_penalty
    )
    Sampling(**options)
    options |= _given(max_tokens=max_tokens, on_limit=on_limit, seed=seed, system=system, raw=raw or None)
    options |= _given(allow_repeats=allow_repeats or None, logprobs=logprobs or show or None)
    options |= _given(describe=False if no_describe else None, thinking=False if thinking == 0 else thinking)
    if source is not None:
        options["source"] = read_text(source, newline="", encoding=encoding)
    constraint, python_type = constraints.inline(regex, choice, stock), None
    manner: dict[str, Any] = {"whitespace": whitespace, "extra_keys": extra_keys}
    if schema is not None and constraints.is_python(schema):
        python_type, constraint = constraints.python_type(schema, **manner)
    elif schema is not None:
        constraint = constraints.schema(schema, read_text(schema), **manner)
        if slips := [line for line in constraints.unknown_keys(constraint) if line.endswith("?")]:
            say("\n".join([f"These keys of {schema} are not keywords, and are ignored:", *slips]))
    elif grammar is not None:
        constraint = constraints.grammar(grammar, read_text(grammar))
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
    if examples is not None:
        options["examples"] = reader.examples(examples, constraint)
    if input is not None and output is not None and output != STDIN:
        if Path(output).resolve().is_relative_to(Path(input).resolve()):
            raise UsageError(f"{output} would be read as part of --input {input}: write it elsewhere.")
        if trace and separator_of(output):
            raise UsageError(f"{output} has no column for --trace: give --output a .jsonl file.")
        file, unread = open_output(output, unread, resume, reader.labels, constraint, python_type, options)

    runtime = _given(n_ctx=n_ctx, parallel=parallel, n_threads=n_threads, n_gpu_layers=n_gpu_layers)
    with bytegate.load(model, **runtime) as loaded:
        run = running.Run(loaded, constraint, options, show, trace, python_type is not None)
        if input is not None:
            return run.batch(unread, total, file, sys.stderr.isatty() and not no_progress)
        return run.whole(text) if json or logprobs or tools is not None else run.stream(text)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse_file_name(option: str, text: str | None, fix: str) -> None:
    """The model would read the name, and make up the rest. A bare word may be a folder's name by chance."""
    if text and (os.path.isfile(text) or (os.sep in text and os.path.isdir(text))):
        raise UsageError(f"{option} is text for the model, and {text} is a file's name: {fix}.")


def _needs(option: str, value: object, other: str, other_value: object) -> None:
    if value and other_value is None:
        raise UsageError(f"{option} does nothing without {other}: add that, or leave it out.")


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
