"""The body of a Chat Completions request, in `Model`'s terms. Each parameter is honoured or refused."""

import math
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from bytegate.chat.probe import EFFORTS
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError, blaming
from bytegate_grammars.gbnf import gbnf
from bytegate_grammars.types import as_constraint, json_schema

_MOST_CHOICES = 128  # As at OpenAI.
_ANY_OBJECT = json_schema({"type": "object"})

_NUMBER = (int, float), "a number"
_WHOLE = (int,), "a whole number"
_FLAG = (bool,), "true or false"
_TEXT = (str,), "a string"
_LIST = (list, tuple), "a list"
_OBJECT = (Mapping,), "an object"

# `Model` has these under the same names, and checks their values.
_PASSED_ON = {
    **dict.fromkeys(["temperature", "top_p", "min_p"], _NUMBER),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "repeat_penalty"], _NUMBER),
    **dict.fromkeys(["parallel_tool_calls", "describe", "allow_repeats", "logprobs"], _FLAG),
    "continue_final_message": _FLAG,
    "chat_template_kwargs": _OBJECT,
    **dict.fromkeys(["top_k", "max_tokens", "top_logprobs"], _WHOLE),
    "thinking": ((bool, int), "true, false or a number of tokens"),
    **dict.fromkeys(["on_limit", "system", "source"], _TEXT),
    "examples": _LIST,
    "stop": ((str, list, tuple), "a string or a list of strings"),
}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **_PASSED_ON,
    **dict.fromkeys(["messages", "tools", "functions"], _LIST),
    **dict.fromkeys(["n", "seed", "max_completion_tokens"], _WHOLE),
    **dict.fromkeys(["response_format", "logit_bias", "stream_options"], _OBJECT),
    **dict.fromkeys(["tool_choice", "function_call"], ((str, Mapping), "a string or an object")),
    **dict.fromkeys(["model", "reasoning_effort"], _TEXT),
    "stream": _FLAG,
    "grammar": ((object,), ""),
    "verbosity": _TEXT,  # A hint, which a model may ignore. Frameworks send it by default.
    # These label a request for a provider's books and caches, and have no bearing on the reply.
    **dict.fromkeys(["user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"], _TEXT),
    **dict.fromkeys(["metadata", "prompt_cache_options"], _OBJECT),
}
# Features that we lack, each with the values that do not ask for it.
_LACKING: dict[str, list[object]] = {
    "store": [False],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    **{name: [] for name in ("audio", "moderation", "prediction", "web_search_options")},
}


class ParameterError(UsageError):
    """Its `parameter` is a name on the wire, and `code` is OpenAI's for the fault."""

    def __init__(self, parameter: str, message: str, code: str = "invalid_value") -> None:
        super().__init__(message, parameter=parameter)
        self.code = code

    def __reduce__(self) -> Any:
        return ParameterError, (self.parameter, str(self), self.code)

    def renamed(self, names: Mapping[str, str]) -> "ParameterError":
        """The same, for an API that has other names for some parameters."""
        old = next((name for name in names if f"{self.parameter}.".startswith(f"{name}.")), "")
        texts = (text.replace(old, names.get(old, ""), 1) for text in (str(self.parameter), str(self)))
        return ParameterError(next(texts), next(texts), self.code)


@dataclass(frozen=True)
class Parameters:
    prompt: Any
    output: Constraint[Any] | None
    options: dict[str, Any]  # For `Model.start`.
    n: int
    stream: bool
    include_usage: bool

    @property
    def logprobs(self) -> bool:
        return bool(self.options.get("logprobs") or self.options.get("top_logprobs"))


def read_parameters(body: Mapping[str, Any], n_vocab: int, raw_prompt: Any = None) -> Parameters:
    """`raw_prompt` stands in for the messages, and goes through no template."""
    given = {name: value for name, value in body.items() if value is not None}
    if given.get("add_generation_prompt") is not bool(given.get("continue_final_message")):
        given.pop("add_generation_prompt", None)  # vLLM's clients say the same thing twice.
    for name, value in given.items():
        _check_kind(name, value)
    options = {name: given[name] for name in given.keys() & _PASSED_ON} | read_tools(given)
    if limit := _one_of(given, "max_completion_tokens", "max_tokens"):
        if given[limit] < 1:
            raise invalid(limit, given[limit], "use 1 or more")
        options["max_tokens"] = given[limit]
    if _one_of(given, "reasoning_effort", "thinking") == "reasoning_effort":
        if (effort := given["reasoning_effort"]) not in ("none", *EFFORTS):
            raise invalid("reasoning_effort", effort, f"use one of none, {', '.join(EFFORTS)}")
        options["thinking"] = effort != "none" and effort
    if "seed" in given:
        options["seed"] = given["seed"] % 2**64  # OpenAI's may be negative.
    if "logit_bias" in given:
        options["logit_bias"] = read_bias(given["logit_bias"], n_vocab)
    if not 1 <= given.get("n", 1) <= _MOST_CHOICES:
        raise invalid("n", given["n"], f"use 1 to {_MOST_CHOICES}")
    stream_options = given.get("stream_options", {})
    check_keys("stream_options", stream_options, "include_usage", "include_obfuscation")

    with blaming("output"):
        output = read_output(given.get("response_format"), given.get("grammar"))
    if output is _ANY_OBJECT:  # There is nothing to tell the model about.
        options.setdefault("describe", False)
    prompt = given.get("messages") if raw_prompt is None else raw_prompt
    if raw_prompt is not None:
        options["raw"] = True
    elif not prompt or not all(isinstance(each, Mapping) or hasattr(each, "model_dump") for each in prompt):
        raise ParameterError("messages", "messages needs one or more objects with a role and content.")
    stream, include_usage = given.get("stream", False), bool(stream_options.get("include_usage"))
    return Parameters(prompt, output, options, given.get("n", 1), stream, include_usage)


def read_output(response_format: Any, grammar: Any) -> Constraint[Any] | None:
    """What the answer must satisfy. `grammar` is GBNF, as text or a `LlamaGrammar`, or any constraint."""
    output = None if response_format is None else _format(response_format)
    if grammar is None:
        return output
    if output is not None:
        raise ParameterError("grammar", "grammar and response_format both constrain the answer: drop one.")
    llama_cpp = sys.modules.get("llama_cpp")  # Nobody has a LlamaGrammar before that is imported.
    if llama_cpp is not None and isinstance(grammar, llama_cpp.LlamaGrammar):
        from bytegate.runtimes.llamacpp.internals import root_of

        return gbnf(grammar, root_of(grammar))
    return gbnf(grammar) if isinstance(grammar, str) else as_constraint(grammar)


def read_bias(bias: Mapping[Any, Any], n_vocab: int) -> dict[int, float]:
    try:
        read = {int(token): float(amount) for token, amount in bias.items()}
        if all(0 <= token < n_vocab and amount < math.inf for token, amount in read.items()):
            return read
    except (TypeError, ValueError, OverflowError):
        pass
    raise invalid("logit_bias", bias, f"map token ids from 0 to {n_vocab - 1} to finite numbers")


def invalid(param: str, value: object, fix: str, code: str = "invalid_value") -> ParameterError:
    return ParameterError(param, f"{param}={reprlib.repr(value)} cannot be used: {fix}.", code)


def _check_kind(name: str, value: object) -> None:
    if name in _LACKING:
        if value not in _LACKING[name]:
            raise invalid(
                name, value, "bytegate lacks this feature, so leave it out", "unsupported_parameter"
            )
    elif name not in _KINDS:
        close = get_close_matches(name, _KINDS, 1)
        fix = f"use {close[0]}" if close else "leave it out"
        raise ParameterError(name, f"There is no parameter {name!r}: {fix}.", "unknown_parameter")
    else:
        kinds, wanted = _KINDS[name]
        if not isinstance(value, kinds) or (isinstance(value, bool) and int in kinds and bool not in kinds):
            raise invalid(name, value, f"pass {wanted}", "invalid_type")


def check_keys(param: str, value: Any, *known: str) -> None:
    if not isinstance(value, Mapping):
        raise invalid(param, value, f"pass an object with the keys {', '.join(known)}", "invalid_type")
    for key in value:
        if key not in known and value[key] is not None:
            message = f"{param} has no key {key!r}: its keys are {', '.join(known)}."
            raise ParameterError(f"{param}.{key}", message, "unknown_parameter")


def _one_of(given: Mapping[str, Any], first: str, second: str) -> str | None:
    """Which of two names for one thing was used."""
    used = [name for name in (first, second) if given.get(name) is not None]
    if len(used) == 2 and given[first] != given[second]:
        raise ParameterError(second, f"{first} and {second} set the same thing: drop {second}.")
    return used[0] if used else None


def _format(given: Any) -> Constraint[Any] | None:
    param = "response_format"
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind == "text":
        check_keys(param, given, "type")
        return None
    if kind == "json_object":  # llama-cpp-python's may have a schema.
        check_keys(param, given, "type", "schema")
    elif kind == "json_schema":
        check_keys(param, given, "type", "json_schema")
        param, given = f"{param}.json_schema", given.get("json_schema")
        check_keys(param, given, "name", "description", "schema", "strict")
    else:
        raise invalid(param, given, "pass an object whose type is text, json_object or json_schema")

    schema = given.get("schema")
    if schema is None:
        return _ANY_OBJECT
    if not isinstance(schema, dict | bool):
        raise invalid(f"{param}.schema", schema, "pass a JSON Schema, as an object")
    if isinstance(schema, dict):
        # As a schema, OpenAI's wrapper would be all unknown keywords, and allow anything.
        if "schema" in schema and schema.keys() <= {"name", "description", "schema", "strict"}:
            raise invalid(f"{param}.schema", schema, "pass the schema that is inside this wrapper")
        if given.get("description"):
            schema = {"description": given["description"], **schema}
    return json_schema(schema)


def read_tools(given: Mapping[str, Any]) -> dict[str, Any]:
    """`Model`'s options for the tools, in either of OpenAI's forms."""
    options: dict[str, Any] = {}
    tools, choice = given.get("tools"), given.get("tool_choice")
    if _one_of(given, "tools", "functions") == "functions":
        tools = [{"type": "function", "function": function} for function in given["functions"]]
        options["parallel_tool_calls"] = False  # That older form has room for one call.
    if _one_of(given, "tool_choice", "function_call") == "function_call":
        choice = given["function_call"]
        choice = choice if isinstance(choice, str) else {"type": "function", "function": choice}
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        tools, choice = _allowed(tools or [], choice.get("allowed_tools"))
    return options | {
        name: value for name, value in (("tools", tools), ("tool_choice", choice)) if value is not None
    }


def _allowed(tools: list[Any], allowed: Any) -> tuple[list[Any], Any]:
    param = "tool_choice.allowed_tools"
    check_keys(param, allowed, "mode", "tools")
    listed = allowed.get("tools")
    names = [_name(tool) for tool in listed] if isinstance(listed, list) else [None]
    if None in names or not {*names} <= {*map(_name, tools)}:
        raise invalid(f"{param}.tools", listed, "list functions that are among tools")
    if allowed.get("mode") not in ("auto", "required"):
        raise invalid(f"{param}.mode", allowed.get("mode"), "use auto or required")
    return [tool for tool in tools if _name(tool) in names], allowed["mode"]


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
