"""Every argument and option of the command, each written once.

A subcommand is a dataclass that inherits its groups of options, and whose docstring is its help.
"""

# ruff: noqa: RUF009 - Typer takes a field's default for its description, and passes a value for each.

import os
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from typer import Argument, Option

import bytegate
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    from bytegate.model import Model


def argument(metavar: str, text: str, default: Any = ...) -> Any:
    return Argument(default, metavar=metavar, help=text)


def option(metavar: str, text: str, default: Any = None, **more: Any) -> Any:
    return Option(default, metavar=metavar, help=text, **more)


def flag(name: str, text: str, **more: Any) -> Any:
    return Option(False, name, help=text, **more)


@dataclass
class InlineFlags:
    """The constraint's options that name no file. `check` has them too."""

    regex: str | None = option("PATTERN", "A regular expression, in Python's syntax.")
    choice: list[str] | None = option("TEXT", "One possible answer; repeat it for each.")
    stock: str | None = option("NAME", "A built-in grammar: arithmetic, csv, json, jsonl or sqlite.")
    extra_keys: bool = flag("--extra-keys", "Allow keys that the schema does not list.")


@dataclass
class ConstraintFlags(InlineFlags):
    schema: str | None = option("FILE", "A JSON Schema in JSON or YAML, or models.py:Type.")
    whitespace: Literal["spaced", "compact", "flexible"] = option(
        "STYLE", "Of JSON: spaced, compact or flexible.", "spaced", show_default=False
    )
    grammar: str | None = option("FILE", "A Lark or GBNF grammar.")


@dataclass
class SamplingFlags:
    temperature: float | None = option("X", "By default 0, which takes the likeliest token.")
    top_k: int | None = option("N", "Draw from the N likeliest allowed tokens.")
    top_p: float | None = option("X", "Draw from the likeliest, up to this probability.")
    min_p: float | None = option("X", "Drop tokens below this share of the best one's odds.")
    repeat_penalty: float | None = option("X", "Above 1, discourages recent tokens.")


@dataclass
class CallFlags(SamplingFlags):
    seed: int | None = option("N", "Makes sampling repeatable.", min=0)
    system: str | None = option("TEXT", "A system message, for every prompt.")
    no_describe: bool = flag("--no-describe", "Add no words to the prompt.")
    no_repair: bool = flag("--no-repair", "Only mask: do not repair what the model meant.")
    thinking: int | None = option("N", "The most tokens of reasoning; 0 for none.", min=0)
    max_tokens: int | None = option("N", "By default, the room in the context.", min=1)

    def call_options(self) -> dict[str, Any]:
        """These flags as the library's options, checked before the model loads."""
        from bytegate.matching.sampling import Sampling

        refuse_file_name("--system", self.system, 'give its text, as in --system "$(cat FILE)"')
        sampling = given(**{each.name: getattr(self, each.name) for each in fields(SamplingFlags)})
        Sampling(**sampling)
        return sampling | given(
            seed=self.seed,
            system=self.system,
            describe=False if self.no_describe else None,
            repair=False if self.no_repair else None,
            thinking=False if self.thinking == 0 else self.thinking,
            max_tokens=self.max_tokens,
        )


@dataclass
class ModelFlags:
    model: str = argument("MODEL", "A GGUF file, org/repo:file.gguf, or a transformers folder or id.")
    n_ctx: int | None = option("N", "Tokens of context, which all prompts share.", min=1)
    parallel: int | None = option("N", "Prompts to run at once.", min=1)
    n_threads: int | None = option("N", "CPU threads.", min=1)
    n_gpu_layers: int | None = option("N", "Layers of a GGUF on the GPU; -1 for all.")
    cache: str | None = option("FOLDER", "Keep the state after a system prompt or examples, for later runs.")
    mmproj: str | None = option("FILE", "A vision model's projector, with which it reads images.")
    image_max_tokens: int | None = option("N", "For each image, in models that can scale one.", min=1)

    def load(self, **more: Any) -> "Model":
        options = given(**{each.name: getattr(self, each.name) for each in fields(ModelFlags)}, **more)
        return bytegate.load(options.pop("model"), **options)


@dataclass
class JobFlags(ModelFlags, CallFlags, ConstraintFlags):
    """What `generate` and `evaluate` share. Help lists the last base's options first."""

    on_limit: Literal["raise", "close"] | None = option("raise|close", "Out of tokens: fail, or end validly.")
    allow_repeats: bool = flag("--allow-repeats", "Do not stop a model that is in a loop.")
    examples: str | None = option(
        "FILE", 'Labelled rows: a "prompt", and its "value" or a column for each field.'
    )
    nearest: int | None = option("K", "Give each prompt its K most similar examples.", min=1)
    field: list[str] | None = option("KEY", "The key with each row's prompt; repeatable.")
    encoding: str | None = option("NAME", "Of prompts, examples and the source: cp1252, say.")
    quoted: bool | None = Option(
        None, "--quoted/--unquoted", help="Whether quotes enclose the cells of a table."
    )
    no_progress: bool = flag("--no-progress", "Show no progress bar.")

    def call_options(self) -> dict[str, Any]:
        ending = given(on_limit=self.on_limit, allow_repeats=self.allow_repeats or None)
        return super().call_options() | ending

    def as_examples(self, rows: list[tuple[Any, Any]]) -> Any:
        return bytegate.nearest(rows, self.nearest) if self.nearest else rows


@dataclass
class Generate(JobFlags):
    """Write an output that satisfies a constraint.

    \b
      bytegate generate model.gguf "Ana is 31." --schema person.json
      bytegate generate model.gguf --choice spam --choice ham < mail.txt
      bytegate generate model.gguf --schema person.json --input prompts.jsonl --output people.jsonl
      bytegate generate model.gguf "What is the total?" --mmproj mmproj.gguf --input scans/
    """

    prompt: str | None = argument("PROMPT", "The user's message. Piped text is added to it.", None)
    image: list[str] | None = option("FILE", "An image to put before the prompt; repeatable.")
    input: str | None = option("FILE", "Run each row of JSON Lines, a list or a table, or a folder's files.")
    keep: list[str] | None = option("KEY", "Copy this key of each row to its result; repeatable.")
    output: str | None = option("FILE", "A new .jsonl, .csv or .tsv for the results of --input.")
    resume: bool = flag("--resume", "Go on after the results that --output holds.")
    tools: str | None = option("FILE", "A list of OpenAI or MCP tools. Implies --json.")
    tool_choice: str | None = option("NAME", "auto, required, none, or a tool's name.")
    source: str | None = option("FILE", "What quotes come from. By default, the prompt.")
    raw: bool = flag("--raw", "Continue the prompt, without the chat template.")
    json: bool = flag("--json", "Write the whole result as one line of JSON.")
    logprobs: bool = flag("--logprobs", "Add each field's confidence. Implies --json.")
    show: bool = flag("--show", "Show the quotes in their source, and each field's confidence.")
    show_prompt: bool = flag("--show-prompt", "Show all that the model read.")
    trace: bool = flag("--trace", "Show each token: sampled, forced or refused.")


@dataclass
class Evaluate(JobFlags):
    """Measure how often each field is right.

    \b
      bytegate evaluate model.gguf labels.csv --schema person.json
      bytegate evaluate model.gguf labels.csv --choice spam --choice ham --nearest 4
    """

    labels: str = argument("LABELS", "Labelled rows, as for --examples.")
    prompt: str | None = argument("PROMPT", "With --input, the question about each file.", None)
    input: str | None = option("FOLDER", "The texts or images that the rows name as their id.")
    precision: float = option("X", "The share right that a threshold must give.", 0.95)
    ignore_case: bool = flag("--ignore-case", "Text in another letter case is right.")
    json: bool = flag("--json", "Write the report, with every mistake, as JSON.")


@dataclass
class Serve(CallFlags, ModelFlags):
    """Serve OpenAI's and Anthropic's APIs.

    The options from --temperature to --max-tokens are defaults, for requests that set none.

    \b
      bytegate serve model.gguf
      BYTEGATE_API_KEY=secret bytegate serve model.gguf --host 0.0.0.0
    """

    host: str = option("ADDRESS", "Where to listen. Beyond loopback, it needs an API key.", "127.0.0.1")
    port: int = option("N", "0 takes a free one.", 8000, min=0, max=65535)
    api_key: str | None = option("KEY", "What clients must send.", envvar="BYTEGATE_API_KEY")
    allow_host: list[str] | None = option("NAME", "Another name of this server; repeat it for each.")
    allow_origin: list[str] | None = option("URL", "Let pages from there call it; repeat it for each.")
    max_requests: int | None = option("N", "In flight at once; 256.", min=1)
    max_body_bytes: int | None = option("N", "Of one request; 8 MB, or 32 for a vision model.", min=1)
    chat_template: str | None = option("FILE", "In place of the model's.")


@dataclass
class Check(InlineFlags):
    """Check a schema, grammar or tool list, without a model.

    \b
      bytegate check person.json
      bytegate check query.lark --sample query.txt
      bytegate check --regex '\\d{4}-\\d{2}' --text 2024-1x
    """

    file: str | None = argument("FILE", "A JSON Schema, models.py:Type, a grammar, or a list of tools.", None)
    sample: str | None = option("FILE", "An output to match; - is stdin.")
    text: str | None = Option(None, "--text", metavar="TEXT", help="A sample, given as it is.")
    vocab: str | None = option("SOURCE", "Compile for this model's vocabulary, too.")
    print_grammar: bool = flag("--print-grammar", "Write only the grammar, as llguidance takes it.")


@dataclass
class Vocab:
    """Describe a vocabulary, or compare two.

    \b
      bytegate vocab model.gguf
      bytegate vocab model.gguf tokenizer.json
      bytegate vocab model.gguf --encode 'Hello, world'
    """

    source: str = argument("SOURCE", "A GGUF or tokenizer file, a folder, a URL or a hub id.")
    other: str | None = argument("OTHER", "A second one, to compare it with.", None)
    encode: str | None = option("TEXT", "Show the tokens that spell this text.")
    all: bool = flag("--all", "List every token, not the first 20.")
    json: bool = flag("--json", "Write it all as one line of JSON.")


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def at_most_one(**options: object) -> None:
    names = [name if name.isupper() else f"--{name.replace('_', '-')}" for name in given(**options)]
    if len(names) > 1:
        raise UsageError(f"{' and '.join(names)} do not go together: give one of them.")


def needs(name: str, value: object, other: str, other_value: object) -> None:
    if value and other_value is None:
        raise UsageError(f"{name} does nothing without {other}: add that, or leave it out.")


def refuse_file_name(name: str, text: str | None, fix: str) -> None:
    """The model would read the name, and make up the rest. A bare word may be a folder's name by chance."""
    if text and (os.path.isfile(text) or (os.sep in text and os.path.isdir(text))):
        raise UsageError(f"{name} is text for the model, and {text} is a file's name: {fix}.")
