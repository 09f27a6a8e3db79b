"""The parameters that all wire formats share, in `Model`'s terms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bytegate.chat.probe import EFFORTS
from bytegate.decoding.prompt_logprobs import PromptLogprobs
from bytegate.model import Model
from bytegate.serving.constraints import ANY_OBJECT, check_keys, read_output
from bytegate.serving.errors import Json, ParameterError, invalid
from bytegate.serving.names import OPTIONS, ignore, meant
from bytegate.serving.names import by_our_names as by_our_names
from bytegate_grammars.constraint import Constraint

_THINKING_WORDS = {"none": False, "disabled": False, "enabled": True, "adaptive": True, "between_tools": True}


@dataclass
class Service:
    """A model, and the options that it takes where a request gives none."""

    model: Model
    defaults: Mapping[str, Any] = field(default_factory=dict)
    last_scored: PromptLogprobs | None = None


@dataclass(frozen=True)
class Parameters:
    output: Constraint[Any] | None
    options: Json  # For `Model.start`.
    n: int
    stream: bool
    include_usage: bool
    include_reasoning: bool
    explain: bool
    truncate: bool


def read_parameters(body: Mapping[str, Any], n_vocab: int) -> Parameters:
    """`body` is without its prompt, which each format reads in its own way."""
    named = by_our_names(body)
    output = read_output(**named.pop("output", {}))
    options = read_tools(named.pop("tools", {}) | named.pop("tool_choice", {}))
    if thinking := named.pop("thinking", None):
        options["thinking"] = _thinking(thinking)
    shown = named.pop("include_reasoning", {})
    is_hidden = shown.get("reasoning.exclude") or shown.get("thinking.display") == "omitted"
    given = {ours: _agreed(values) for ours, values in named.items()}
    options = {name: given[name] for name in given.keys() & OPTIONS} | options

    # Other servers say "no limit" and "at random" with -1.
    for name, off in (("max_tokens", None), ("top_k", 0), ("seed", None)):
        if options.get(name) == -1:
            options[name] = off
    if options.get("seed"):
        options["seed"] %= 2**64  # OpenAI's may be negative.
    if "logit_bias" in given:
        options["logit_bias"] = read_bias(given["logit_bias"], n_vocab)
    if output is ANY_OBJECT:  # There is nothing to tell the model about.
        options.setdefault("describe", False)
    if given.get("truncation", "auto") not in ("auto", "disabled"):
        raise invalid("truncation", given["truncation"], "use auto or disabled")
    return Parameters(
        output,
        options,
        n=given.get("n", 1),
        stream=given.get("stream", False),
        include_usage=given.get("include_usage", False),
        include_reasoning=bool(shown.get("include_reasoning", True)) and not is_hidden,
        explain=given.get("explain", False),
        truncate=given.get("truncation") == "auto",
    )


def read_bias(bias: Any, n_vocab: int) -> dict[int, float]:
    """From OpenAI's object, or llama-server's pairs. There, false forbids a token."""
    try:
        pairs = dict(bias).items()
        read = {int(token): -math.inf if amount is False else float(amount) for token, amount in pairs}
        if all(0 <= token < n_vocab and amount < math.inf for token, amount in read.items()):
            return read
    except (TypeError, ValueError, OverflowError):
        pass
    raise invalid("logit_bias", bias, f"map token ids from 0 to {n_vocab - 1} to finite numbers")


def read_tools(given: Mapping[str, Any]) -> Json:
    """`Model`'s options for the tools, from either of OpenAI's forms."""
    options: Json = {}
    tools = _agreed({name: given.get(name) for name in ("tools", "functions")})
    choice = _agreed({name: given.get(name) for name in ("tool_choice", "function_call")})
    if given.get("functions") is not None:
        tools = [{"type": "function", "function": function} for function in tools]
        options["parallel_tool_calls"] = False  # That older form has room for one call.
    if isinstance(given.get("function_call"), Mapping):
        choice = {"type": "function", "function": choice}
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        tools, choice = _allowed(tools or [], choice.get("allowed_tools"))
    if tools is not None:
        options["tools"] = _without_hosted(tools)
    if choice is not None:
        options["tool_choice"] = choice
    return options


def _agreed(values: Json) -> Any:
    """The value of a parameter that may have come under several names."""
    used = [name for name, value in values.items() if value is not None]
    for other in used[1:]:
        if values[other] != values[used[0]]:
            raise ParameterError(f"{used[0]} and {other} set the same thing: drop {other}.", other)
    return values[used[0]] if used else None


def _thinking(given: Json) -> bool | int | str:
    """Clients send a switch beside an effort or a budget. Off wins, and otherwise the most exact."""
    values: list[Any] = []
    for name, value in given.items():
        if isinstance(value, str) and value not in EFFORTS and value not in _THINKING_WORDS:
            raise invalid(name, value, f"use one of {', '.join([*EFFORTS, *_THINKING_WORDS])}")
        values.append(True if value == -1 else _THINKING_WORDS.get(value, value))
    return values[0] if all(values) else False


def _without_hosted(tools: list[Any]) -> list[Any]:
    """Leaves out the kinds of tool that a provider defines or runs itself, such as `web_search`."""
    kept = []
    for tool in tools:
        match tool:
            case {"type": str(kind)} if "function" not in tool and not meant(kind, ["function", "custom"]):
                ignore("tool of the type", kind)
            case _:
                kept.append(tool)
    return kept


def _allowed(tools: list[Any], allowed: Any) -> tuple[list[Any], Any]:
    check_keys("tool_choice.allowed_tools", allowed, "mode", "tools")
    listed = allowed.get("tools")
    names = {_name(tool) for tool in listed} if isinstance(listed, list) else {None}
    if None in names or not names <= {*map(_name, tools)}:
        raise invalid("tool_choice", listed, "list functions that are among tools")
    if allowed.get("mode") not in ("auto", "required"):
        raise invalid("tool_choice", allowed.get("mode"), "use the mode auto or required")
    return [tool for tool in tools if _name(tool) in names], allowed["mode"]


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
