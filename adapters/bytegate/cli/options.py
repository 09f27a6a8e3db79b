"""The options that `generate` and `evaluate` share, in groups, and what each group means to the library."""

import inspect
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import bytegate
from bytegate.cli import constraints
from bytegate.cli.constraints import Choice, ExtraKeys, Regex, Stock, at_most_one
from bytegate.cli.files import read_text
from bytegate.cli.terminal import Status, say
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError

if TYPE_CHECKING:
    from bytegate.model import Model


def option(metavar: str, text: str, **more: Any) -> Any:
    return Option(metavar=metavar, help=text, show_default=False, **more)


ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A GGUF file, org/repo:file.gguf, or a transformers folder or id.")
]
Fields = Annotated[list[str] | None, option("KEY", "The key with each row's prompt; repeatable.")]
Encoding = Annotated[str | None, option("NAME", "Of prompts, examples and the source: cp1252, say.")]
Quoted = Annotated[
    bool | None, Option("--quoted/--unquoted", help="Whether quotes enclose the cells of a table.")
]
NoProgress = Annotated[bool, Option("--no-progress", help="Show no progress bar.")]


@dataclass
class ConstraintOptions:
    schema: Annotated[str | None, option("FILE", "A JSON Schema in JSON or YAML, or models.py:Type.")] = None
    regex: Regex = None
    grammar: Annotated[str | None, option("FILE", "A Lark or GBNF grammar.")] = None
    choice: Choice = None
    stock: Stock = None
    whitespace: Annotated[
        Literal["spaced", "compact", "flexible"], option("STYLE", "Of JSON: spaced, compact or flexible.")
    ] = "spaced"
    extra_keys: ExtraKeys = False

    def __post_init__(self) -> None:
        choice = self.choice or None
        at_most_one(
            schema=self.schema, regex=self.regex, grammar=self.grammar, choice=choice, stock=self.stock
        )
        needs("--whitespace", self.whitespace != "spaced", "--schema", self.schema)
        needs("--extra-keys", self.extra_keys, "--schema", self.schema)

    def read(self) -> tuple[Any, Constraint[Any] | None]:
        """The Python type, if it is one, and the constraint."""
        manner: dict[str, Any] = {"whitespace": self.whitespace, "extra_keys": self.extra_keys}
        if self.grammar is not None:
            return None, constraints.grammar(self.grammar, read_text(self.grammar))
        if self.schema is None:
            return None, constraints.inline(self.regex, self.choice, self.stock)
        if constraints.is_python(self.schema):
            return constraints.python_type(self.schema, **manner)
        constraint = constraints.schema(self.schema, read_text(self.schema), **manner)
        if slips := [line for line in constraints.unknown_keys(constraint) if line.endswith("?")]:
            say("\n".join([f"These keys of {self.schema} are not keywords, and are ignored:", *slips]))
        return None, constraint


@dataclass
class CallOptions:
    system: Annotated[str | None, option("TEXT", "A system message, for every prompt.")] = None
    examples: Annotated[
        str | None, option("FILE", 'Labelled rows: a "prompt", and its "value" or a column for each field.')
    ] = None
    nearest: Annotated[int | None, option("K", "Give each prompt its K most similar examples.", min=1)] = None
    no_describe: Annotated[bool, Option("--no-describe", help="Add no words to the prompt.")] = False
    no_repair: Annotated[
        bool, Option("--no-repair", help="Only mask: do not respell what the model meant.")
    ] = False
    thinking: Annotated[int | None, option("N", "The most tokens of reasoning; 0 for none.", min=0)] = None
    max_tokens: Annotated[int | None, option("N", "By default, the room in the context.", min=1)] = None
    on_limit: Annotated[
        Literal["raise", "close"] | None, option("raise|close", "Out of tokens: fail, or end validly.")
    ] = None
    allow_repeats: Annotated[
        bool, Option("--allow-repeats", help="Do not stop a model that is in a loop.")
    ] = False
    temperature: Annotated[float | None, option("X", "By default 0, which takes the likeliest token.")] = None
    top_k: Annotated[int | None, option("N", "Draw from the N likeliest allowed tokens.")] = None
    top_p: Annotated[float | None, option("X", "Draw from the likeliest, up to this probability.")] = None
    min_p: Annotated[float | None, option("X", "Drop tokens below this share of the best one's odds.")] = None
    repeat_penalty: Annotated[float | None, option("X", "Above 1, discourages recent tokens.")] = None
    seed: Annotated[int | None, option("N", "Makes sampling repeatable.", min=0)] = None

    def read(self) -> dict[str, Any]:
        """As the library takes them, but for the examples. They are checked before the model loads."""
        from bytegate.matching.sampling import Sampling

        refuse_file_name("--system", self.system, 'give its text, as in --system "$(cat FILE)"')
        options = given(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p)
        options |= given(repeat_penalty=self.repeat_penalty)
        Sampling(**options)
        return options | given(
            system=self.system,
            describe=False if self.no_describe else None,
            repair=False if self.no_repair else None,
            thinking=False if self.thinking == 0 else self.thinking,
            max_tokens=self.max_tokens,
            on_limit=self.on_limit,
            allow_repeats=self.allow_repeats or None,
            seed=self.seed,
        )

    def as_examples(self, rows: list[tuple[str, Any]]) -> Any:
        return bytegate.nearest(rows, self.nearest) if self.nearest else rows


@dataclass
class LoadOptions:
    n_ctx: Annotated[int | None, option("N", "Tokens of context, which a batch shares.", min=1)] = None
    parallel: Annotated[int | None, option("N", "Prompts of a batch to run at once.", min=1)] = None
    n_threads: Annotated[int | None, option("N", "CPU threads.", min=1)] = None
    n_gpu_layers: Annotated[int | None, option("N", "Layers of a GGUF on the GPU; -1 for all.")] = None

    def load(self, model: str) -> "Model":
        return bytegate.load(model, **given(**asdict(self)))


def with_groups(command: Callable[..., Status]) -> Callable[..., Status]:
    """Typer sees the fields of each parameter that is a dataclass, and the command gets an instance."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    members = {name: inspect.signature(groups[name]).parameters if name in groups else {} for name in own}

    @wraps(command)
    def run(**values: Any) -> Status:
        for name, group in groups.items():
            values[name] = group(**{member: values.pop(member) for member in members[name]})
        return command(**values)

    flat = [each for name in own for each in members[name].values() or [own[name]]]
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def needs(name: str, value: object, other: str, other_value: object) -> None:
    if value and other_value is None:
        raise UsageError(f"{name} does nothing without {other}: add that, or leave it out.")


def refuse_file_name(name: str, text: str | None, fix: str) -> None:
    """The model would read the name, and make up the rest. A bare word may be a folder's name by chance."""
    if text and (os.path.isfile(text) or (os.sep in text and os.path.isdir(text))):
        raise UsageError(f"{name} is text for the model, and {text} is a file's name: {fix}.")
