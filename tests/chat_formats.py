"""Small chat templates, one for each way of writing calls, and tools for testing them."""

import json
import re

from scripted import scripted_model
from templates import format_for
from wire_support import TEMPLATE, chat_vocab, speaker

TURNS = """
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}THOUGHT{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}
{%- set name, arguments = call.function.name, call.function.arguments %}CALL
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
OPENING{% endif %}"""
GEMMA_VALUE = """
{%- macro show(value) %}
{%- if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{{ '{' }}
{%- for k, v in value.items() %}{{ k }}:{{ show(v) }}{{ ',' * (not loop.last) }}
{%- endfor %}}
{%- elif value is sequence %}[{% for v in value %}{{ show(v) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}"""
RAW = "{{ value if value is string else value | tojson }}"
EACH = "{% for key, value in arguments.items() %}"


def template(call, thought="", opening="", macros=""):
    return macros + TURNS.replace("CALL", call).replace("THOUGHT", thought).replace("OPENING", opening)


JSON_CALL = '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</tool_call>'
THOUGHT = "<think>\n{{ message.reasoning_content }}\n</think>\n\n"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
SOURCES = {
    "json": template(JSON_CALL),
    "bare": template(
        '{{ raise_exception("one call") if loop.index0 }}'
        '{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}'
    ),
    "tags": template(
        f"<tool_call><function={{{{ name }}}}>{EACH}<parameter={{{{ key }}}}>\n{RAW}\n</parameter>"
        "{% endfor %}</function></tool_call>"
    ),
    "marked tags": template(
        f"<tool_call>{{{{ name }}}}{EACH}<arg_key>{{{{ key }}}}</arg_key><arg_value>{RAW}</arg_value>"
        "{% endfor %}</tool_call>"
    ),
    "quoted": template("<|tool_call>call:{{ name }}{{ show(arguments) }}<tool_call|>", macros=GEMMA_VALUE),
    "python": template(
        "{{ '<|calls_begin|>[' if loop.first else ', ' }}{{ name }}("
        + EACH
        + "{{ key }}={{ '%r' % (value,) }}"
        "{{ ', ' * (not loop.last) }}{% endfor %}){{ ']<|calls_end|>' * loop.last }}"
    ),
}
SYNTAXES = list(SOURCES)
SOURCES |= {
    "may think": template(JSON_CALL, THOUGHT, SWITCH),
    "must think": template(JSON_CALL, THOUGHT, "<think>\n"),
    "only opens": template(JSON_CALL, opening="<think>"),
    "no tools": template("").replace("{{ tools | tojson }}", ""),
}


def chat_format(name, markers="control"):
    return format_for(SOURCES[name], markers)


def tool(name, required=(), /, **properties):
    schemas = {key: {"type": value} if isinstance(value, str) else value for key, value in properties.items()}
    return {"name": name, "parameters": {"type": "object", "properties": schemas, "required": list(required)}}


def tokens(chat, text, stop=True):
    """`text` with its markers read, except between ⟦ and ⟧."""
    parts = re.split("[⟦⟧]", text)
    ids = [token for i, part in enumerate(parts) for token in chat.vocab.encode(part, special=i % 2 == 0)]
    return ids + [chat.vocab.eos_id] * stop


def called(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>\n"


def agent(*turns):
    """A model that says these in turn, and then the last one for ever."""
    scores, vocab = [speaker(text.strip()).runtime.score for text in turns], chat_vocab()

    def score(ids):
        turn = vocab.decode_bytes(ids, special=True).count(b"<|turn|>assistant")
        return scores[min(turn, len(scores)) - 1](ids)

    return scripted_model(score, vocab, TEMPLATE)


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]
