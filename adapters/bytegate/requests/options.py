"""The options of a call, and the checks on them that need no prompt."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict, runtime_checkable

from bytegate.chat import as_tools
from bytegate.checks import check_counts, check_names, out_of_range
from bytegate.matching.sampling import SamplingOptions as SamplingOptions
from bytegate_grammars import limits
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import Option, UsageError, blaming

_MOST_ALTERNATIVES = 256  # For top_logprobs. Each step keeps them all.


@runtime_checkable
class ExamplePicker(Protocol):
    """For `examples=`: it gives each text its own. `bytegate.nearest` makes one."""

    def rows_for(self, text: str, output: Constraint[Any] | None) -> Sequence[tuple[str, Any]]: ...

    def votes_for(self, text: str, output: Constraint[Any]) -> Mapping[str, float]:
        """For each of the output's `labels`, what to multiply its odds by. With any, no rows are shown."""


class ChatOptions(TypedDict, total=False):
    """The options that `ChatFormat.turn` takes."""

    tools: Iterable[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    thinking: bool | int | str | None
    describe: bool
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool


class Options(SamplingOptions, ChatOptions, total=False):
    max_tokens: int | None
    on_limit: Literal["raise", "close"]
    stop: str | Sequence[str] | None
    allow_repeats: bool
    repair: bool
    logprobs: bool
    top_logprobs: int
    seed: int | None
    raw: bool
    system: str | None
    examples: Iterable[tuple[str, Any]] | ExamplePicker | None
    source: str | None


class BatchOptions(Options, total=False):
    progress: bool


class RunOptions(Options, total=False):
    max_turns: int


def checked(options: Options) -> dict[str, Any]:
    """A checked copy, with `tools`, `examples` and `stop` as lists.

    The options for sampling and for the chat are left to `Sampling` and `ChatFormat.turn` to check.
    """
    given: dict[str, Any] = dict(options)
    check_names(given, Options.__annotations__)
    check_counts(max_tokens=given.get("max_tokens"))
    check_counts(0, seed=given.get("seed"), top_logprobs=given.get("top_logprobs"))
    if (given.get("top_logprobs") or 0) > _MOST_ALTERNATIVES:
        raise out_of_range("top_logprobs", given["top_logprobs"], f"at most {_MOST_ALTERNATIVES}")
    if given.get("on_limit", "raise") not in ("raise", "close"):
        raise out_of_range("on_limit", given["on_limit"], "'raise' or 'close'")
    if given.get("repair", True) not in (True, False):
        raise out_of_range("repair", given["repair"], "True or False")
    for name in ("system", "source"):
        if not isinstance(given.get(name), str | None):
            raise out_of_range(name, given[name], "a str")
    if not isinstance(examples := given.get("examples") or (), Iterable | ExamplePicker):
        raise out_of_range("examples", examples, "a list of pairs of a text and its value")
    with blaming("tools"):
        given["tools"] = as_tools(given.get("tools") or ())
    for tool in given["tools"]:
        if tool.json.quoted:
            fix = "use Quote, and parse it in the tool"
            raise UsageError(
                f"The tool {tool.name!r} has a Quoted argument, which only an output may have: {fix}.",
                parameter="tools",
            )
    if given.get("on_limit") == "close" and may_call(given):
        fix = " would shorten a tool call into one that the model did not mean: leave it out, or pass "
        raise UsageError([Option("on_limit", "close"), fix, Option("tool_choice", "none"), "."])
    examples = examples if isinstance(examples, ExamplePicker) else list(examples)
    return given | {"examples": examples, "stop": _stop_strings(given.get("stop"))}


def among(options: Mapping[str, Any], group: type) -> dict[str, Any]:
    """The options that a TypedDict such as `ChatOptions` names."""
    return {name: options[name] for name in options.keys() & group.__annotations__}


def may_call(options: Mapping[str, Any]) -> bool:
    """Whether the model may call a tool."""
    return bool(options["tools"]) and options.get("tool_choice") != "none"


def _stop_strings(given: Any) -> Sequence[str]:
    strings = [given] if isinstance(given, str) else given or []
    if isinstance(strings, list | tuple) and len(strings) > limits.STOP_STRINGS:
        raise out_of_range("stop", given, f"at most {limits.STOP_STRINGS} strings, and not {len(strings):,}")
    if not (isinstance(strings, list | tuple) and all(each and isinstance(each, str) for each in strings)):
        raise out_of_range("stop", given, "strings that are not empty")
    if max(map(len, strings), default=0) > limits.STOP_CHARACTERS:
        raise out_of_range("stop", given, f"strings of at most {limits.STOP_CHARACTERS:,} characters")
    return strings
