"""Which chat templates give tool calls in their own syntax: the table in docs/agents.md.

    python benchmarks/templates.py [FOLDER OF .jinja FILES]

A template comes without its vocabulary, so each gets one of single bytes and its own tags.
"""

import re
import sys
from functools import cache
from pathlib import Path

import numpy as np

import bytegate
from bytegate.chat import ChatFormat
from bytegate.chat.messages import Call
from timing import print_table

FOLDER = Path(__file__).parents[2] / "shared" / "corpus" / "templates"
MARKER_KINDS = ("control", "user_defined", "text")
TAGS = re.compile(
    r"""<\|(?:ifm\|)?[^\s<>|']+\|?>|<[a-z_]+\|>|<｜[^\s<>]+｜>|\[/?[A-Z_]{4,}\]|｜DSML｜|<(?:start|end)_of_turn>"""
    r"|</?(?:think|tool_call|arg_key|arg_value|tool_response)>"
)
LFM2_TAGS = "<|tool_call_start|><|tool_call_end|>"  # Its vocabulary has them, and its template does not.
STOPS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<end_of_turn>", "<|assistant_end|>"),
    *("<|end|>", "<|calls|>", "<|end_of_msg|>", "<|ifm|im_end|>", "<|eot|>", "<seed:eos>", "[e~[", "<sep>"),
    *("<end_of_sentence>", "<SPECIAL_12>", "<|end_of_text|>", "<|role_end|>", "</assistant>"),
    "<|content_model_end_sampling|>",
}
# Text tokens that straddle the parts of a call, as real ones do.
WORDS = [
    '{"',
    '":',
    '",',
    '"}',
    '"}}',
    "}}",
    ">\n",
    "\n<",
    "\n</",
    "</",
    "\n\n",
    "\n</parameter>",
    "]}",
    '": "',
    "</｜DSML｜parameter>",
]

PLACE = {
    "type": "object",
    "properties": {"lat": {"type": "number"}, "near": {"type": "string"}},
    "required": ["lat"],
}
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "For how long."},
    "unit": {"type": "string", "enum": ["C", "F"], "description": "Of temperature."},
    "hourly": {"type": "boolean", "description": "Whether by the hour."},
    "stops": {"type": "array", "items": PLACE, "maxItems": 2, "description": "On the way."},
}
FORECAST = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
TOOLS = [{"name": "forecast", "description": "The weather.", "parameters": FORECAST}, {"name": "now"}]
ARGUMENTS = {
    "days": 3,
    "stops": [{"lat": -1.5, "near": "a, b"}],
    "hourly": False,
    "city": 'São "P"\n雨',
    "unit": "C",
}


def vocabulary_for(source, markers="control"):
    tags = set(TAGS.findall(source + LFM2_TAGS * ("List of tools: " in source)))
    ends = STOPS - {"<|end|>"} if tags & {"<|call|>", "<|calls|>"} else STOPS
    stops = ["</s>", *sorted(stop for stop in ends if stop in source)]
    others = sorted(tags - set(stops))
    tokens = [*(bytes([byte]) for byte in range(256)), *(text.encode() for text in stops + others + WORDS)]
    return bytegate.Vocabulary.from_tokens(
        tokens, eos=stops, **({} if markers == "text" else {markers: others})
    )


@cache
def format_for(source, markers="control"):
    return ChatFormat(source, vocabulary_for(source, markers))


def rendered(chat, *calls):
    """The tokens of these (name, arguments) calls as the template renders them, and a stop token."""
    probe = chat._probe()
    if style := probe.syntax.style:
        text = probe.syntax.written(tuple(Call(f"callid00{i}", *call) for i, call in enumerate(calls)), style)
    else:  # It only asks for calls.
        text = probe.syntax.calls.write(calls)
    return [*probe.template.encode(text), chat.vocab.eos_id]


def accepts(chat, tokens, **options):
    return chat.vocab.matcher(chat.constraint(**options)).count_allowed(tokens) == len(tokens)


def random_reply(chat, seed, limit=3000, **options):
    """Tokens picked from random logits that lean towards markers and closing text, or None if they go on."""
    vocab, random = chat.vocab, np.random.default_rng(seed)
    bias = np.where(np.arange(len(vocab)) > 255, 3.0, 0.0)
    bias[list(b"\"'}]),>")] = 3
    matcher = vocab.matcher(chat.constraint(**options))
    while not matcher.stopped and len(matcher.tokens) < limit:
        matcher.advance(matcher.pick((random.gumbel(size=len(vocab)) + bias).astype(np.float32)))
    return matcher.tokens if matcher.stopped else None


def faults(chat, walks):
    """The names of the checks that a native format fails."""
    import jsonschema_rs

    options = {"tools": TOOLS, "thinking": False}
    syntax = chat._probe().syntax.calls
    # Templates in Python's notation may put quotation marks around a string without escaping those in it.
    is_python = syntax.fields and syntax.fields.notation.quote == "'" and not syntax.fields.after
    arguments = ARGUMENTS | {"city": "São P\n雨"} if is_python else ARGUMENTS
    calls = [("forecast", arguments), ("now", {})][: 1 + bool(syntax.again)]
    tokens = rendered(chat, *calls)
    replies = [random_reply(chat, seed, tool_choice="required", **options) for seed in range(walks)]
    drawn = [call for reply in replies if reply for call in chat.parse(reply, **options).tool_calls]
    schemas = {"forecast": FORECAST | {"additionalProperties": False}, "now": {"const": {}}}
    checks = {
        "accepted": accepts(chat, tokens, **options),
        "parsed": [(call.name, call.arguments) for call in chat.parse(tokens, **options).tool_calls] == calls,
        "unknown name": not accepts(chat, rendered(chat, ("nowhere", {})), **options),
        "wrong type": not accepts(
            chat, rendered(chat, ("forecast", {"city": "Rome", "days": "x"})), **options
        ),
        "random": len(drawn) >= len([*filter(None, replies)]) > 0
        and all(jsonschema_rs.is_valid(schemas[c.name], c.arguments) for c in drawn),
    }
    return [name for name, passed in checks.items() if not passed]


def row(path, walks=10):
    source = path.read_text()
    chat = format_for(source)
    try:
        chat.render("Hi")
    except bytegate.UsageError:
        return path.stem, "no chat", "", "", "", ""
    listed_by = "the template" if chat._probe().syntax.shows_tools else "bytegate"
    reasoning = "yes" if chat.reasons else "no"
    if chat.tool_format == "fallback":
        return path.stem, "fallback", listed_by, "JSON", "yes", reasoning
    formats = (format_for(source, kind) for kind in MARKER_KINDS)
    failed = {fault for each in formats if each.tool_format == "native" for fault in faults(each, walks)}
    calls = chat._probe().syntax.calls
    arguments = "JSON" if not calls.fields else "tags" if calls.fields.after else "own notation"
    verdict = f"FAILS: {', '.join(sorted(failed))}" if failed else "native"
    return path.stem, verdict, listed_by, arguments, "yes" if calls.again else "no", reasoning


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER
    paths = sorted(folder.glob("*.jinja"), key=lambda path: path.name.lower())
    if not paths:
        return print(f"There are no .jinja files in {folder}: pass a folder of chat templates.")
    rows = [row(path) for path in paths]
    print_table(
        "Templates", ["Template", "Format", "Tools listed by", "Arguments", "Parallel", "Reasoning"], rows
    )
    return print(f"\n{sum(row[1] == 'native' for row in rows)} of {len(rows)} work natively.")


if __name__ == "__main__":
    main()
