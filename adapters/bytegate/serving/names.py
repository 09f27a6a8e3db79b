"""What each parameter of a request means here, under whichever server's name it comes.

    by_our_names({"n_predict": 5, "cache_prompt": True}) == {"max_tokens": {"n_predict": 5}}

A parameter that asks for something we lack is refused, and so is a typo of one of ours. Any other is ignored.
"""

import logging
import reprlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import regex

from bytegate.serving.errors import Json, ParameterError, invalid
from bytegate_grammars import limits

log = logging.getLogger("bytegate.serving")

_NUMBER = (int, float), "a number"
_WHOLE = (int,), "a whole number"
_FLAG = (bool,), "true or false"
_TEXT = (str,), "a string"
_LIST = (list, tuple), "a list"
_OBJECT = (Mapping,), "an object"
_ANY = (object,), ""  # Its reader checks it.

# `Model` has these under the same names, and checks their values.
OPTIONS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(["temperature", "top_p", "min_p"], _NUMBER),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "repeat_penalty"], _NUMBER),
    **dict.fromkeys(["parallel_tool_calls", "describe", "repair", "allow_repeats", "logprobs"], _FLAG),
    **dict.fromkeys(["top_k", "max_tokens", "top_logprobs", "seed"], _WHOLE),
    **dict.fromkeys(["on_limit", "system", "source"], _TEXT),
    "continue_final_message": _FLAG,
    "chat_template_kwargs": _OBJECT,
    "examples": _LIST,
    "stop": ((str, list, tuple), "a string or a list of strings"),
}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **OPTIONS,
    **dict.fromkeys(["stream", "include_usage", "explain"], _FLAG),
    **dict.fromkeys(["model", "truncation"], _TEXT),
    **dict.fromkeys(["output", "include_reasoning", "logit_bias"], _ANY),
    "n": _WHOLE,
    "tools": _LIST,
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
_OURS = {name: ours for ours, names in _WIRE_NAMES.items() for name in names.split()}

_GROUPS = ("reasoning", "thinking", "text", "output_config", "structured_outputs", "stream_options")
# Their keys are parameters like any other.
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
    **dict.fromkeys(["mcp_servers", "documents", "images", "lora", "grammar_triggers"], ([],)),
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
KNOWN = {*_OURS, *_GROUPS, *_BAGS, *_LACKING, *_OF_ONE_FORMAT, *_IDLE.split()}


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
    for name, ours in _OURS.items():
        if name in given:
            found.setdefault(ours, {})[name] = given[name]
    return found


def wire_name(body: Mapping[str, Any], ours: str) -> str:
    """The name under which `body` has one of `Model`'s arguments."""
    names = "messages input prompt" if ours in ("messages", "prompt") else _WIRE_NAMES.get(ours, "")
    given = _flattened(body)
    return next((name for name in names.split() if name in given), ours)


def meant(name: str, known: Iterable[str]) -> str | None:
    """The known name that is a letter or two from `name`. In a short name, two would match too much."""
    name = name.lower()
    for each in known:
        edits = 2 if len(each) > 5 else 1 if len(each) > 3 else 0
        if abs(len(each) - len(name)) > edits:
            continue
        if sorted(each) == sorted(name) or regex.fullmatch(f"(?:{regex.escape(each)}){{e<={edits}}}", name):
            return each
    return None


def ignore(what: str, name: str) -> None:
    """Says so in the log, the first time."""
    _warn_once(f"Ignoring the {what} {reprlib.repr(name)}, which bytegate does not have.")


@lru_cache(limits.PARAMETERS * 4)  # Bounded, as clients choose the names.
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _flattened(body: Mapping[str, Any]) -> Json:
    """Without nulls, and with {"reasoning": {"effort": ...}} as "reasoning.effort"."""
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
    if name in _OURS:
        kinds, wanted = _KINDS[_OURS[name]]
        if not isinstance(value, kinds) or (isinstance(value, bool) and int in kinds and bool not in kinds):
            raise invalid(name, value, f"pass {wanted}", "invalid_type")
    elif name in _GROUPS or name in _BAGS:
        raise invalid(name, value, "pass an object", "invalid_type")
    elif name in _LACKING and value not in _LACKING[name]:
        raise invalid(name, value, "bytegate lacks this feature, so leave it out", "unsupported_parameter")
    elif name in _OF_ONE_FORMAT and value:
        message = f"{name} is a parameter of another endpoint: leave it out, or send the request there."
        raise ParameterError(message, name, "unknown_parameter")
    elif name not in KNOWN:
        if ours := meant(name, [*_OURS, *_GROUPS, *_BAGS, *_OF_ONE_FORMAT]):
            raise ParameterError(f"There is no parameter {name!r}: use {ours}.", name, "unknown_parameter")
        if value and name.rpartition(".")[2] in _CONSTRAINT_KEYS:
            fix = "pass the constraint as json_schema, grammar, regex or guided_choice"
            raise ParameterError(f"There is no parameter {name!r}: {fix}.", name, "unknown_parameter")
        ignore("parameter", name)
