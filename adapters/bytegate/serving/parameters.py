"""This file reads the parameters that all wire formats share, under whichever server's names they come.

    read_parameters({"n_predict": 5, "cache_prompt": True}, n_vocab).options == {"max_tokens": 5}

A parameter that asks for something we lack is refused, and so is a typo of one of ours. Any other is ignored.
"""

import logging
import math
import reprlib
import sys
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_type_hints

import regex

from bytegate.chat.probe import EFFORTS
from bytegate.requests.options import Options
from bytegate.serving.errors import Json, ParameterError, as_list, invalid
from bytegate_grammars import limits, text
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import blaming
from bytegate_grammars.gbnf import gbnf
from bytegate_grammars.json_text import load_json
from bytegate_grammars.lark import lark
from bytegate_grammars.schema.intake import ENVELOPE_KEYS, envelope_of
from bytegate_grammars.toolcalls.tools import name_of
from bytegate_grammars.types import as_constraint, json_schema

log = logging.getLogger("bytegate.serving")

# A kind of value is its Python types, and what an error calls it.
_NUMBER = (int, float), "a number"
_WHOLE = (int,), "a whole number"
_FLAG = (bool,), "true or false"
_TEXT = (str,), "a string"
_ANY = (object,), ""  # Its reader checks it.
_KIND_OF_TYPE = {float: _NUMBER, int: _WHOLE, int | None: _WHOLE, bool: _FLAG, str | None: _TEXT}

# Each option of `Model` is a parameter, and `Model` checks its range. Only the endpoint decides on `raw`.
_OPTIONS = {name: hint for name, hint in get_type_hints(Options).items() if name != "raw"}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **{name: _KIND_OF_TYPE.get(hint, _ANY) for name, hint in _OPTIONS.items()},
    **dict.fromkeys(["stream", "include_usage", "explain"], _FLAG),
    **dict.fromkeys(["model", "truncation", "on_limit"], _TEXT),
    **dict.fromkeys(["output", "include_reasoning"], _ANY),
    **dict.fromkeys(["tools", "examples"], ((list, tuple), "a list")),
    "n": _WHOLE,
    "chat_template_kwargs": ((Mapping,), "an object"),
    "stop": ((str, list, tuple), "a string or a list of strings"),
    "tool_choice": ((str, Mapping), "a string or an object"),
    "thinking": ((bool, int, str), "true, false, an effort or a number of tokens"),
}
# The names that OpenAI, Anthropic, llama-server, vLLM, SGLang, Ollama and OpenRouter have for ours.
_WIRE_NAMES = {name: name for name in _KINDS} | {
    "max_tokens": "max_completion_tokens max_tokens max_output_tokens max_new_tokens n_predict num_predict",
    "repeat_penalty": "repeat_penalty repetition_penalty",
    "stop": "stop stop_sequences",
    "n": "n n_cmpl",
    "top_logprobs": "top_logprobs n_probs",
    "system": "system system_prompt",
    "tools": "tools functions",
    "tool_choice": "tool_choice function_call",
    "include_usage": "stream_options.include_usage",
    "include_reasoning": "include_reasoning reasoning.exclude thinking.display",
    # The more exact come first.
    "thinking": "thinking.budget_tokens thinking_budget thinking_budget_tokens thinking_token_budget "
    "reasoning.max_tokens reasoning_budget reasoning_budget_tokens reasoning_effort reasoning.effort "
    "output_config.effort thinking think reasoning thinking.type reasoning.enabled enable_thinking",
    "output": "response_format text.format output_config.format output_format format json_schema guided_json "
    "structured_outputs.json structured_outputs.json_object grammar guided_grammar ebnf regex guided_regex "
    "guided_choice structured_outputs.grammar structured_outputs.regex structured_outputs.choice",
}
OUR_NAMES = {name: ours for ours, names in _WIRE_NAMES.items() for name in names.split()}

# Objects whose keys go by dotted names here.
_GROUPS = ("reasoning", "thinking", "text", "output_config", "structured_outputs", "stream_options")
# Objects whose keys are parameters like any other.
_BAGS = ("options", "extra_body", "extra_params", "sampling_params", "nvext")
# Wherever one of these stands, it is meant to constrain the answer, so it is never ignored.
_CONSTRAINT_KEYS = {name.rpartition(".")[2] for name in _WIRE_NAMES["output"].split()}
_CONSTRAINT_KEYS |= {"schema", "response_schema", "guided_decoding", "lark", "gbnf"}

# Features that we lack, each with the values that do not ask for it.
_LACKING: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["audio", "moderation", "prediction", "web_search_options", "container"], ()),
    **dict.fromkeys(["previous_response_id", "conversation", "compaction"], ()),
    **dict.fromkeys(["structural_tag", "structured_outputs.structural_tag", "chat_template"], ()),
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids"], ()),
    **dict.fromkeys(["mcp_servers", "documents", "images", "image_data", "lora", "grammar_triggers"], ([],)),
    **dict.fromkeys(["stop_token_ids", "stop_regex", "bad_words", "logits_processors"], ([],)),
    **dict.fromkeys(["ignore_eos", "use_beam_search", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a"], (0,)),
    **dict.fromkeys(["dynatemp_range", "no_repeat_ngram_size", "min_tokens", "min_new_tokens"], (0,)),
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "best_of"], (1,)),
    "grammar_lazy": (False,),
    "top_n_sigma": (-1, 0),
    "modalities": (["text"],),
    "suffix": ("",),
    "add_generation_prompt": (True,),
}
# The format that has one of these takes it out of the body, so any that is left came to the wrong place.
_OF_ONE_FORMAT = ("messages", "input", "instructions", "prompt", "echo")
# Hints, and labels for a provider's books. Clients send them by default, so they are not worth a warning.
_IDLE = (
    "user metadata safety_identifier store service_tier speed verbosity text.verbosity include "
    "cache_control prompt_cache_key prompt_cache_retention prompt_cache_options max_tool_calls "
    "reasoning.summary reasoning.generate_summary reasoning.context stream_options.include_obfuscation "
    "mode models"  # Other servers have these, so they are no typos.
)
KNOWN = {*OUR_NAMES, *_GROUPS, *_BAGS, *_LACKING, *_OF_ONE_FORMAT, *_IDLE.split()}

_TYPO_LENGTHS = (4, 6)  # Names this long may be one edit off, and two. In shorter ones, too much would match.
_THINKING_WORDS = {"none": False, "disabled": False, "enabled": True, "adaptive": True, "between_tools": True}
_ANY_OBJECT = json_schema({"type": "object"})
_GBNF_RULE = regex.compile(r"^[ \t]*[\w-]+[ \t]*::=", regex.MULTILINE)


@dataclass(frozen=True)
class Parameters:
    output: Constraint[Any] | None
    options: Json  # For `Model.start`.
    include_reasoning: bool
    model: str = ""
    n: int = 1
    stream: bool = False
    include_usage: bool = False
    explain: bool = False
    truncation: str = "disabled"


def read_parameters(body: Mapping[str, Any], n_vocab: int) -> Parameters:
    """Reads a request's body. That must be without its prompt, which each format reads in its own way."""
    named = by_our_names(body)
    output = read_output(**named.pop("output", {}))
    options = read_tools(named.pop("tools", {}) | named.pop("tool_choice", {}))
    if thinking := named.pop("thinking", None):
        options["thinking"] = _thinking(thinking)
    shown = named.pop("include_reasoning", {})
    is_hidden = shown.get("reasoning.exclude") or shown.get("thinking.display") == "omitted"
    given = {ours: _agreed(values) for ours, values in named.items()}
    options |= {name: given.pop(name) for name in given.keys() & _OPTIONS}

    # Other servers say "no limit" and "at random" with -1.
    for name, off in (("max_tokens", None), ("top_k", 0), ("seed", None)):
        if options.get(name) == -1:
            options[name] = off
    if options.get("seed"):
        options["seed"] %= 2**64  # OpenAI's may be negative.
    if "logit_bias" in options:
        options["logit_bias"] = read_bias(options["logit_bias"], n_vocab)
    if output is _ANY_OBJECT:  # There is nothing to tell the model about.
        options.setdefault("describe", False)
    if given.get("truncation", "auto") not in ("auto", "disabled"):
        raise invalid("truncation", given["truncation"], "use auto or disabled")
    return Parameters(output, options, bool(shown.get("include_reasoning", True)) and not is_hidden, **given)


def by_our_names(body: Mapping[str, Any]) -> dict[str, Json]:
    """For each of our names that the request sets, its values by their names on the wire."""
    given = _flattened(body)
    if len(given) > limits.PARAMETERS:
        raise ParameterError(f"The request has {len(given):,} parameters; the limit is {limits.PARAMETERS}.")
    if given.get("continue_final_message") and given.get("add_generation_prompt") is False:
        del given["add_generation_prompt"]  # vLLM's clients say the same thing twice.
    for name, value in given.items():
        _check(name, value)
    found: dict[str, Json] = {}
    for name, ours in OUR_NAMES.items():
        if name in given:
            found.setdefault(ours, {})[name] = given[name]
    return found


def wire_name(body: Mapping[str, Any], ours: str) -> str:
    """The name under which `body` has one of `Model`'s arguments."""
    names = "messages input prompt" if ours in ("messages", "prompt") else _WIRE_NAMES.get(ours, "")
    given = _flattened(body)
    return next((name for name in names.split() if name in given), ours)


def meant(name: str, known: Iterable[str]) -> str | None:
    """The known name that is a letter or two from `name`, if there is one."""
    name = name.lower()
    for each in known:
        edits = bisect_right(_TYPO_LENGTHS, len(each))
        if abs(len(each) - len(name)) > edits:
            continue
        if sorted(each) == sorted(name) or regex.fullmatch(f"(?:{regex.escape(each)}){{e<={edits}}}", name):
            return each
    return None


@lru_cache(limits.PARAMETERS * 4)  # Bounded, as clients choose the names.
def _warn_once(what: str) -> None:
    log.warning("Ignoring the %s, which bytegate does not have.", what)


def _flattened(body: Mapping[str, Any]) -> Json:
    """The parameters that are not null, with {"reasoning": {"effort": ...}} as "reasoning.effort"."""
    flat: Json = {}
    for name, value in body.items():
        if name in _BAGS and isinstance(value, Mapping):
            flat = {key: each for key, each in value.items() if each is not None} | flat
        elif value is not None:
            flat[name] = value
    for name in _GROUPS:
        if isinstance(flat.get(name), Mapping):
            flat |= {f"{name}.{key}": value for key, value in flat.pop(name).items()}
    return {name: value for name, value in flat.items() if value is not None}


def _check(name: str, value: object) -> None:
    if name in OUR_NAMES:
        kinds, wanted = _KINDS[OUR_NAMES[name]]
        is_flag_for_number = isinstance(value, bool) and int in kinds and bool not in kinds
        if is_flag_for_number or not isinstance(value, kinds):
            raise invalid(name, value, f"pass {wanted}", "invalid_type")
    elif name in _GROUPS or name in _BAGS:
        raise invalid(name, value, "pass an object", "invalid_type")
    elif name in _LACKING and value not in _LACKING[name]:
        raise invalid(name, value, "bytegate lacks this feature, so leave it out", "unsupported_parameter")
    elif name in _OF_ONE_FORMAT and value:
        message = f"{name} is a parameter of another endpoint: leave it out, or send the request there."
        raise ParameterError(message, name, "unknown_parameter")
    elif name not in KNOWN:
        if ours := meant(name, [*OUR_NAMES, *_GROUPS, *_BAGS, *_OF_ONE_FORMAT]):
            raise ParameterError(f"There is no parameter {name!r}: use {ours}.", name, "unknown_parameter")
        if value and name.rpartition(".")[2] in _CONSTRAINT_KEYS:
            fix = "pass the constraint as json_schema, grammar, regex or guided_choice"
            raise ParameterError(f"There is no parameter {name!r}: {fix}.", name, "unknown_parameter")
        _warn_once(f"parameter {reprlib.repr(name)}")


def read_bias(bias: Any, n_vocab: int) -> dict[int, float]:
    """Reads OpenAI's object of biases, or llama-server's pairs, in which false forbids a token."""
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
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        tools, choice = _allowed(tools or [], choice.get("allowed_tools"))
    if tools is not None:
        options["tools"] = [tool for tool in tools if not _is_hosted(tool)]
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


def _is_hosted(tool: Any) -> bool:
    """Whether it is a kind of tool that a provider runs itself, such as `web_search`. Those are logged."""
    match tool:
        case {"type": str(kind)} if "function" not in tool and not meant(kind, ["function", "custom"]):
            _warn_once(f"tool of the type {reprlib.repr(kind)}")
            return True
    return False


def _allowed(tools: list[Any], allowed: Any) -> tuple[list[Any], Any]:
    """The tools and the choice that an `allowed_tools` choice comes down to."""
    _check_keys("tool_choice.allowed_tools", allowed, "mode", "tools")
    listed = allowed.get("tools")
    names = {_name(tool) for tool in listed} if isinstance(listed, list) else {None}
    if None in names or not names <= {*map(_name, tools)}:
        raise invalid("tool_choice", listed, "list functions that are among tools")
    if allowed.get("mode") not in ("auto", "required"):
        raise invalid("tool_choice", allowed.get("mode"), "use the mode auto or required")
    return [tool for tool in tools if _name(tool) in names], allowed["mode"]


def _name(tool: Any) -> str | None:
    name = name_of(tool)
    return name if isinstance(name, str) else None


def read_output(**given: Any) -> Constraint[Any] | None:
    """What the answer must satisfy, from parameters under their names on the wire."""
    found = {}
    for name, value in given.items():
        with blaming(name):
            output = None if value in (None, "") else _constraint(name, value)
        if output is not None:
            found[name] = output
    if len(found) > 1:
        first, second, *_ = found
        raise ParameterError(f"{first} and {second} both constrain the answer: drop one.", second)
    return next(iter(found.values()), None)


def _check_keys(parameter: str, value: Any, *known: str) -> None:
    """Refuses other keys than `known`, where to ignore one could be to drop a constraint."""
    if not isinstance(value, Mapping):
        raise invalid(parameter, value, f"pass an object with the keys {', '.join(known)}", "invalid_type")
    for key in value:
        if key not in known and value[key] is not None:
            message = f"{parameter} has no key {key!r}: its keys are {', '.join(known)}."
            raise ParameterError(message, f"{parameter}.{key}", "unknown_parameter")


def _constraint(name: str, value: Any) -> Constraint[Any] | None:
    match name.removeprefix("guided_").removeprefix("structured_outputs."):
        case "json_object":
            return _ANY_OBJECT if value else None
        case "format" if value == "json":
            return _ANY_OBJECT
        case "json" | "json_schema" | "format":
            return _schema(name, value)
        case "grammar" | "ebnf":
            return _grammar(value)
        case "regex":
            return text.regex(value)
        case "choice":
            return text.choice(as_list(name, value))
    return _response_format(name, value)


def _response_format(parameter: str, given: Any) -> Constraint[Any] | None:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind == "text":
        _check_keys(parameter, given, "type")
        return None
    if kind not in ("json_object", "json_schema"):
        raise invalid(parameter, given, "pass an object whose type is text, json_object or json_schema")
    given = {**given, "type": "json_schema"}  # The other type may have a schema in the same places.
    envelope = envelope_of(given)
    if envelope is given:
        _check_keys(parameter, envelope, "type", *ENVELOPE_KEYS)
    else:
        _check_keys(parameter, given, "type", "json_schema", "strict")
        parameter = f"{parameter}.json_schema"
        _check_keys(parameter, envelope, *ENVELOPE_KEYS)
    if envelope.get("schema") is None:
        return _ANY_OBJECT
    return _schema(f"{parameter}.schema", envelope["schema"], envelope.get("description"))


def _schema(parameter: str, schema: Any, description: Any = None) -> Constraint[Any]:
    if isinstance(schema, str):  # As SGLang and vLLM take it.
        try:
            schema = load_json(schema)
        except ValueError as error:
            raise invalid(parameter, schema, f"pass a JSON Schema; this is no JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise invalid(parameter, schema, "pass a JSON Schema, as an object")
    if isinstance(schema, dict):
        # As a schema, OpenAI's wrapper would be all unknown keywords, and allow anything.
        if "schema" in schema and schema.keys() <= {*ENVELOPE_KEYS, "type"}:
            raise invalid(parameter, schema, "pass the schema that is inside this wrapper")
        if description:
            schema = {"description": description, **schema}
    return json_schema(schema)


def _grammar(grammar: Any) -> Constraint[Any]:
    """GBNF or Lark as text. Through `attach`, also a `LlamaGrammar` or any constraint."""
    llama_cpp = sys.modules.get("llama_cpp")  # Nobody has a LlamaGrammar before that is imported.
    if llama_cpp is not None and isinstance(grammar, llama_cpp.LlamaGrammar):
        from bytegate.hosts.llamacpp import root_of

        return gbnf(grammar, root_of(grammar))
    if not isinstance(grammar, str):
        return as_constraint(grammar)
    return gbnf(grammar) if _GBNF_RULE.search(grammar) else lark(grammar)
